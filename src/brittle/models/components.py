"""Inspection of one component of a classifier: the model itself or one of its detectors."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from brittle.core.draws import get_rng_state
from brittle.core.errors import InputError
from brittle.models import diagnostics
from brittle.models.call_signature import Function, ModelCall, Role
from brittle.models.interception import call_with_forced_gradient
from brittle.models.stateless_call import validate_no_hidden_state

# Batch dependence up to this fraction of the largest logit is treated as rounding error, as in dynamic
# quantisation.
MAX_BATCH_DEPENDENCE = 0.05


@dataclass(frozen=True)
class ModelComponent:
    # Accepts images that require a gradient, even if the component is not differentiable.
    function: Function
    # The equivalent function for use inside `FrozenModelScope.use_float32_weights`.
    float32_function: Function
    clean_output: Tensor
    differentiable: bool
    is_stochastic: bool


def inspect_component(
    call: ModelCall,
    build_function: Callable[[ModelCall], Function],
    images: Tensor,
    role: Role,
    is_discrete: bool,
    quick_check: bool = False,
    is_dense: bool = False,
) -> ModelComponent:
    """Test a component on `images` for finite outputs, randomness, batch dependence and gradients.

    `build_function` creates the component's function from a `ModelCall`. `is_discrete` means that its outputs
    are decisions, not scores. `quick_check` shortens the test for randomness. `is_dense` means that there
    are too many outputs for ties to be informative.
    """
    function, rng_state = build_function(call), get_rng_state(call.device)
    clean_output = function(images.clone())
    # A logit of minus infinity is valid: it disables a class.
    if clean_output.isnan().any() or not clean_output.amax(1).isfinite().all():
        raise InputError(
            f"The {role} returns NaN or infinite outputs on clean images: check its weights, and any "
            "division by a standard deviation of zero."
        )
    uses_global_rng = get_rng_state(call.device) != rng_state
    is_stochastic = diagnostics.has_random_outputs(
        function, images, clean_output, uses_global_rng, quick_check, call.test_scores[: len(images)]
    )
    if is_stochastic and not uses_global_rng and not is_discrete:
        validate_no_hidden_state(function, images, role)
    if is_discrete and not is_stochastic:
        is_stochastic = uses_global_rng or diagnostics.has_random_labels(function, images)
    elif not is_stochastic and (uses_global_rng or (not is_dense and _has_tied_scores(clean_output))):
        # Scores such as vote counts rarely vary on clean images, but do near a decision boundary.
        is_stochastic = diagnostics.has_random_labels(function, images)
    if not is_stochastic and not call.single_image_only:
        batch_dependence = diagnostics.measure_batch_dependence(function, images[:1])
        if batch_dependence > diagnostics.KERNEL_NOISE_TOLERANCE:
            # A dependence on the previous call gives the same measurement.
            validate_no_hidden_state(function, images, role)
        if batch_dependence > MAX_BATCH_DEPENDENCE or (
            batch_dependence > diagnostics.KERNEL_NOISE_TOLERANCE and call.needs_two_images
        ):
            raise InputError(
                f"The {role}'s output for an image depends on the other images in the batch: look for batch "
                "norm without running statistics, or a softmax, mean or maximum over the batch axis."
            )
        if batch_dependence > diagnostics.KERNEL_NOISE_TOLERANCE:
            call = replace(call, single_image_only=True)
    function, differentiable = ensure_gradient(build_function(call), images[:1])
    float32_function = build_function(replace(call, dtype=torch.float32))
    return ModelComponent(
        function,
        float32_function if differentiable else torch.no_grad()(float32_function),
        clean_output,
        differentiable,
        is_stochastic,
    )


def _has_tied_scores(scores: Tensor) -> bool:
    """Return whether each image has two equal finite scores, which indicates discrete outputs."""
    return bool((scores.sort(1).values.diff() == 0).any(1).all())


def ensure_gradient(function: Function, image: Tensor) -> tuple[Function, bool]:
    """Return `function`, under `ForceGradientMode` if it needs that, and whether it is differentiable."""

    def force_gradient(images: Tensor) -> Tensor:
        return call_with_forced_gradient(function, images) if images.requires_grad else function(images)

    for candidate in (function, force_gradient):
        if diagnostics.has_gradient(candidate, image):
            return candidate, True
    return torch.no_grad()(function), False
