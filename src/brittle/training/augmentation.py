"""Data augmentation: the built-in crops and flips, and the user's own function."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import pad

from brittle.core.draws import derive, sample_uniform
from brittle.core.errors import InputError
from brittle.models.errors import wrap_input_error

# Maps one float CHW image in [0, 1] to another of the same shape, as a torchvision transform does.
Augmentation = Callable[[Tensor], Tensor]
# Pixels outside [0, 1] are clamped. If they exceed it by more than this on average, they were normalised.
MAX_MEAN_OVERSHOOT = 0.15


def augment_images(x: Tensor, keys: Tensor, augmentation: str) -> Tensor:
    """Apply the "crop" and "flip" that `augmentation` contains. Each image has its own random key."""
    if augmentation in ("none", "custom"):
        return x
    height, width = x.shape[2:]
    padding = min(height, width) // 16 if "crop" in augmentation else 0
    vertical, horizontal, flip = sample_uniform(derive(keys, "augment"), 3).unbind(1)
    crops = pad(x, [padding] * 4, mode="reflect").unfold(2, height, 1).unfold(3, width, 1)
    top, left = ((fraction * (2 * padding + 1)).long() for fraction in (vertical, horizontal))
    x = crops[torch.arange(len(x), device=x.device), :, top, left]
    return torch.where(flip.view(-1, 1, 1, 1) < 0.5, x.flip(3), x) if "flip" in augmentation else x


def apply_augmentation(augmentation: Augmentation, x: Tensor) -> Tensor:
    """Call `augmentation` once per image, since a torchvision transform samples once per call."""
    with wrap_input_error("`augment` failed", "make it take one float CHW tensor in [0, 1]"):
        images = [augmentation(image) for image in x.clone()]
    for image in images:
        if not (isinstance(image, Tensor) and image.is_floating_point() and image.shape == x.shape[1:]):
            actual = f"{image.dtype} {tuple(image.shape)}" if isinstance(image, Tensor) else type(image)
            raise InputError(
                f"`augment` must return a float tensor of shape {tuple(x.shape[1:])}, got {actual}."
            )
    augmented = torch.stack(images).detach().to(x)
    clamped = augmented.clamp(0, 1)
    if not (augmented - clamped).abs().mean() <= MAX_MEAN_OVERSHOOT:
        raise InputError(
            f"`augment` must return pixels in [0, 1], got {augmented.min():.3g} to {augmented.max():.3g}: "
            "pass any normalisation to `load_model` instead."
        )
    return clamped
