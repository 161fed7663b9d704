"""Tests of a model's randomness, batch dependence and differentiability, and fixed test images."""

import torch
from torch import Tensor

from brittle.core import draws
from brittle.core.batching import is_out_of_memory
from brittle.core.masked_logits import zero_masked_logits
from brittle.models.call_signature import Function

# Differences below this fraction of the largest logit are nondeterminism of GPU kernels.
KERNEL_NOISE_TOLERANCE = 1e-5
# A model that samples from a few options can repeat an output several times in a row.
_REPEAT_COUNT = 16
_BISECTION_STEPS = 12
# Up to this image size, repeated calls are cheap enough even if no global generator was used.
_MAX_SMALL_IMAGE_VALUES = 3 * 64 * 64


def make_test_images(count: int, shape: tuple[int, ...]) -> Tensor:
    """Return `count` fixed noise images in [0, 1], tinted so that even pooled features differ."""
    keys = draws.make_sample_keys(0, torch.arange(count))
    tint = draws.sample_uniform(draws.derive(keys, "tint"), shape[0], 1, 1)
    return (draws.sample_uniform(keys, *shape) + tint) / 2


def compute_relative_difference(first: Tensor, second: Tensor) -> float:
    """Return the maximum absolute difference as a fraction of the largest unmasked logit in `first`."""
    first, second = (zero_masked_logits(values.float()).nan_to_num(0, 0, 0) for values in (first, second))
    return float((first - second).abs().max() / first.abs().max().clamp(min=1e-30))


def has_random_outputs(
    function: Function,
    images: Tensor,
    first_output: Tensor,
    uses_global_rng: bool,
    quick_check: bool = False,
    earlier_scores: Tensor | None = None,
) -> bool:
    """Return whether repeating `function(images)` gives a result other than `first_output`.

    `earlier_scores` are from another call of the model on `images`, which counts as a repeat if they agree.
    """
    repeat_count = (
        _REPEAT_COUNT
        if uses_global_rng or (images[0].numel() <= _MAX_SMALL_IMAGE_VALUES and not quick_check)
        else 1
    )
    if earlier_scores is not None and earlier_scores.shape == first_output.shape:
        repeat_count -= compute_relative_difference(first_output, earlier_scores) <= KERNEL_NOISE_TOLERANCE
    return any(
        compute_relative_difference(first_output, function(images.clone())) > KERNEL_NOISE_TOLERANCE
        for _ in range(repeat_count)
    )


def has_random_labels(predict_labels: Function, images: Tensor) -> bool:
    """Return whether discrete outputs are random, by bisecting to a decision boundary, where that shows."""
    inside, first_label = images[:1], predict_labels(images[:1].clone())
    noise = make_test_images(2, tuple(images.shape[1:])).to(images.device)
    others = torch.cat([images[1:], 1 - images, noise, 0 * inside, 0 * inside + 1])
    outside = others[(predict_labels(others.clone()) != first_label).any(1)][:1]
    if not len(outside):
        return False
    for _ in range(_BISECTION_STEPS):
        middle = (inside + outside) / 2
        inside, outside = (
            (middle, outside) if predict_labels(middle.clone()).equal(first_label) else (inside, middle)
        )
    boundary = torch.cat([inside, outside])
    return has_random_outputs(
        predict_labels, boundary, predict_labels(boundary.clone()), uses_global_rng=True
    )


def measure_batch_dependence(function: Function, image: Tensor) -> float:
    """Return the relative change in the logits of an image when the other image in its batch changes.

    Both batches have the same size, so that size-dependent rounding has no effect.
    """
    low_contrast = image / 2 + 0.25
    binary_noise = make_test_images(1, tuple(image.shape[1:])).to(image.device).round()
    with_copy, with_noise = (
        function(torch.cat([low_contrast, other]))[:1] for other in (low_contrast, binary_noise)
    )
    return compute_relative_difference(with_copy, with_noise)


def has_gradient(function: Function, image: Tensor) -> bool:
    """Return whether autograd reaches `image`. The gradient may still be zero or uninformative."""
    leaf = image.clone().requires_grad_()
    try:
        with torch.enable_grad():
            (gradient,) = torch.autograd.grad(function(leaf.clone()).sum(), leaf, allow_unused=True)
    except Exception as error:  # The same call works without gradients, so they caused the error.
        if is_out_of_memory(error):
            raise
        return False
    return gradient is not None
