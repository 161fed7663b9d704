"""Construction of a search model, and its validation against the original model."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from brittle.core.classifier import Classifier, SearchModel, concatenate_output
from brittle.models.call_signature import Function
from brittle.models.search.folding import FusedWeights
from brittle.models.search.network import Acceleration, RewrittenNetwork, get_shared_network, rewrite_network
from brittle.models.search.smoothing import Activation, ActivationSmoother, measure_channel_change
from brittle.models.search.stem import enable_fast_stem

# Maps a model to one with the same outputs and different gradients.
GradientApproximation = Callable[[Function], Function]

# Logits below minus this value mark disabled classes.
DISABLED_LOGIT_MAGNITUDE = 1e8
# The maximum error of fused weights, as a fraction of the largest logit.
TOLERANCE = 1e-3
# The maximum error of an accelerated pass, as a fraction of the change in the logits under perturbation.
MAX_ACCELERATED_ERROR = 0.005
# A margin below this fraction of the largest logit may change sign at another batch size.
MIN_MARGIN_TOLERANCE = 1e-5
# An attack on a stochastic model stops once the mean margin exceeds this many standard deviations.
RANDOM_MARGIN_STD_COUNT = 3.0
# The minimum and maximum number of samples that a stochastic model's gradient is averaged over.
EOT_SAMPLE_COUNT_RANGE = (3, 12)
# Building a search model costs about ten passes, and some milliseconds even for a tiny model.
MIN_REWRITE_STEPS, MIN_REWRITE_VALUES = 24, 2**19
# The search model is calibrated on at most this many pixel values.
MAX_CALIBRATION_VALUES = 2**14


@dataclass(frozen=True)
class RewrittenModel:
    network: RewrittenNetwork
    channel_changes: list[Tensor]
    acceleration: Acceleration | None = None

    def __call__(self, images: Tensor, smoothing: Tensor | None) -> Tensor:
        if smoothing is None:
            return self.network(images, None)
        if self.acceleration and images.requires_grad and torch.is_grad_enabled():
            return self.network.run_accelerated(self.acceleration, images, self.channel_changes, smoothing)
        return self.network(images, ActivationSmoother(self.channel_changes, smoothing))

    def with_model(self, model: Callable[[Tensor], Any]) -> "RewrittenModel":
        """Return the same rewrites for `model`, which runs the same layers but may return anything."""
        return RewrittenModel(RewrittenNetwork(model, self.network.fused_weights), self.channel_changes)


def get_search_function(classifier: Classifier) -> Function:
    """Return a function from images to the search logits, with any detector margin as the last column."""
    return lambda images: concatenate_output(classifier.predict_for_search(images))


def build_search_model(
    classifier: Classifier,
    clean: Tensor,
    perturbed: Tensor,
    approximation: GradientApproximation | None = None,
) -> Classifier:
    """Return `classifier` with a search model, calibrated on `clean` and its `perturbed` counterpart.

    Batch norm is folded, convolutions run channels-last, activations can be smoothed, and `approximation`
    replaces gradients. If the model fails under these rewrites, `classifier` is returned unchanged.
    """
    model = (
        approximation(get_search_function(classifier)) if approximation else get_search_function(classifier)
    )
    differentiable = classifier.differentiable or approximation is not None
    images, shared = torch.cat([clean, perturbed]), None if approximation else get_shared_network(classifier)
    with torch.no_grad():
        expected = model(images.clone())
        repeated = model(images.clone()) if classifier.is_stochastic else expected
        if classifier.detector:
            scales = _compute_column_scales(expected, repeated)
            model, expected, repeated = _scale_outputs(model, scales), expected * scales, repeated * scales
    # A huge negative logit may disable a class, so only the top two logits set the scale.
    top_logits = expected[:, : classifier.class_count].topk(min(2, classifier.class_count)).values
    logit_scale = _compute_max_abs(top_logits.where(top_logits > -DISABLED_LOGIT_MAGNITUDE, 0))
    # A stochastic model also varies between calls without any rewrite.
    max_error = TOLERANCE * logit_scale + 4 * _compute_max_abs(repeated - expected)
    # Several approximations exist at once, and each would hold its own Winograd weights.
    fused = shared.network if shared else rewrite_network(model, clean[:1], approximation is None)
    unfused = RewrittenNetwork(model, FusedWeights())
    for network in (fused, *([replace(fused, graph=None)] if fused.graph else []), unfused):
        # A failure only means that this model cannot be rewritten; the original still works.
        with suppress(Exception):
            rewritten, error = _calibrate_smoothing(network, images, expected, differentiable)
            if error > max_error and network is not unfused:
                continue
            if shared and network is shared.network and shared.acceleration != Acceleration():
                rewritten, error = _try_acceleration(rewritten, shared.acceleration, images, expected, error)
            if classifier.adaptation_batch_size:
                # Smoothing needs one row per image, but each call here holds the reference images.
                rewritten = replace(rewritten, channel_changes=[])
            margin_tolerance = max(
                classifier.search_model.margin_tolerance if classifier.search_model else 0.0,
                MIN_MARGIN_TOLERANCE * logit_scale,
            )
            search_model = SearchModel(
                rewritten,
                max(margin_tolerance, 4 * error),
                bool(rewritten.channel_changes),
                # An accelerator's library selects its kernels again for each new shape.
                static_shapes=not images.is_cpu,
            )
            if classifier.is_stochastic:
                search_model = configure_eot(search_model, perturbed, classifier.class_count, differentiable)
            return replace(classifier, search_model=search_model, differentiable=differentiable)
    return classifier


def _compute_column_scales(outputs: Tensor, repeated: Tensor) -> Tensor:
    """Return per-column factors that scale the last column, the detector margin, to match the logits.

    One margin tolerance applies to both, so their noise is matched, or else their response to the
    perturbation.
    """
    noise, response = (
        change.nan_to_num(0, 0, 0).square().mean(0)
        for change in (repeated - outputs, torch.sub(*outputs.chunk(2)))
    )
    variation = (noise + 1e-3 * response).sqrt()
    scales = torch.ones_like(variation)
    scales[-1] = (variation[:-1].amax() / variation[-1]).where(variation[:-1].amax() * variation[-1] > 0, 1.0)
    return scales


def _scale_outputs(model: Function, scales: Tensor) -> Function:
    return lambda images: model(images) * scales


def _compute_max_abs(values: Tensor) -> float:
    return float(values.nan_to_num(0, 0, 0).abs().max())


def _calibrate_smoothing(
    network: RewrittenNetwork, images: Tensor, expected: Tensor, differentiable: bool
) -> tuple[RewrittenModel, float]:
    """Measure the channel changes at each activation. Return the rewritten model and its maximum error."""
    channel_changes: list[Tensor] = []

    def record_change(values: Tensor, activation: Activation, in_place: bool) -> Tensor:
        channel_changes.append(measure_channel_change(values))
        return activation.forward(values, in_place)

    with torch.no_grad():
        error = _compute_max_abs(network(images.clone(), record_change) - expected)
    rewritten = RewrittenModel(network, channel_changes)
    if differentiable:
        with torch.enable_grad():
            leaf = images[:1].clone().requires_grad_()
            torch.autograd.grad(rewritten(leaf.clone(), leaf.new_ones(1, 2)).sum(), leaf)
    return rewritten, error


def _try_acceleration(
    rewritten: RewrittenModel, acceleration: Acceleration, images: Tensor, expected: Tensor, error: float
) -> tuple[RewrittenModel, float]:
    """Return the accelerated model and its error, or the arguments if it is too coarse for this radius."""
    accelerated = replace(rewritten, acceleration=acceleration)
    # A resumed run, or another worker, may lack the compiler or the number format.
    with suppress(Exception), torch.enable_grad():
        leaf = images.clone().requires_grad_()
        output = accelerated(leaf, leaf.new_ones(len(leaf), 2))
        (gradient,) = torch.autograd.grad(output[:, 0].sum(), leaf)
        is_enabled = (expected > -DISABLED_LOGIT_MAGNITUDE).all(0)
        errors = (output.detach() - expected).where(is_enabled, 0)
        changes = torch.sub(*expected.chunk(2)).where(is_enabled, 0)
        is_accurate = errors.square().mean() <= MAX_ACCELERATED_ERROR**2 * changes.square().mean()
        if is_accurate and gradient.isfinite().all():
            return accelerated, max(error, _compute_max_abs(errors))
    return rewritten, error


def configure_eot(
    search_model: SearchModel, images: Tensor, class_count: int, differentiable: bool
) -> SearchModel:
    """Set the margin tolerance and EOT sample count from the variance of a stochastic model's outputs."""
    min_count, max_count = EOT_SAMPLE_COUNT_RANGE
    margins, gradients, top_classes = [], [], None
    for _ in range(8):
        with torch.enable_grad():
            leaf = images.clone().requires_grad_(differentiable)
            logits = search_model.compute_logits(leaf.clone(), None)
            top_classes = logits[:, :class_count].topk(2).indices if top_classes is None else top_classes
            margin = logits.gather(1, top_classes).diff()
            if differentiable:
                gradients.append(torch.autograd.grad(margin.sum(), leaf)[0].nan_to_num(0, 0, 0).flatten(1))
        margins.append(torch.cat([margin, logits[:, class_count:]], 1).detach())
    similarity = 0.0
    if gradients:
        stacked = torch.stack(gradients)
        similarity = float(functional.cosine_similarity(stacked, stacked.roll(1, 0), dim=2).mean())
    # With this many samples, the mean gradient has a signal-to-noise ratio of about 2.
    sample_count = math.ceil(2 * (1 - similarity) / max(similarity, 1e-3))
    margin_std = float(torch.stack(margins).var(0).mean(0).amax().sqrt())
    return replace(
        search_model,
        margin_tolerance=RANDOM_MARGIN_STD_COUNT * margin_std,
        pass_count=max(min_count, min(max_count, sample_count)),
    )


def is_long_search(step_count: int, shape: tuple[int, ...]) -> bool:
    """Return whether `step_count`, summed over images of `shape`, justifies building a search model."""
    return step_count >= max(MIN_REWRITE_STEPS, MIN_REWRITE_VALUES // math.prod(shape))


def optimize_for_search(classifier: Classifier, sample: Tensor, is_long: bool = True) -> Classifier:
    """Return `classifier` with a search model calibrated on `sample`, or only the fast stem if not `is_long`.

    A stochastic model always gets the full search model, which averages its gradients.
    """
    if not (is_long or classifier.is_stochastic):
        return enable_fast_stem(classifier)
    clean = sample[: max(1, MAX_CALIBRATION_VALUES // sample[0].numel())]
    return build_search_model(classifier, clean, clean.lerp(1 - clean.flip(2, 3), 0.05))
