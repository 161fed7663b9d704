"""Gradient selection: test for gradient masking, then compare BPDA and EOT variants in a short attack.

If later operations saturate or hide the scores, the last linear layer's logits are attacked as well.
"""

from contextlib import suppress
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

from brittle.attacks.gradient.smoothed_pgd import SmoothedPGD
from brittle.attacks.losses import compute_class_loss
from brittle.core.classifier import Classifier, SearchModel
from brittle.core.norms import sum_per_sample
from brittle.core.probe import Probe
from brittle.core.rows import Rows
from brittle.core.verifier import predict_in_batches
from brittle.evaluation.audit.context import AuditContext, CalibrationSample, build_calibration_sample
from brittle.evaluation.audit.ranking import compute_progress
from brittle.models.interception import LastCallRecorder
from brittle.models.search import (
    GradientApproximation,
    Relaxation,
    StraightThrough,
    approximate_expected_curve,
    build_bpda_approximations,
    build_search_model,
    get_search_function,
    is_affine_copy,
    loses_gradient,
)

TRUE_GRADIENT = "true gradient"
AVERAGING = "neighbourhood averaging"
EXPECTED_CURVE = "expected curve"
RELAXATION_DESCRIPTION = "BPDA with relaxed steps and samplers"
# By strategy identifier. The minimum-norm search hashes the identifiers into random keys, so they are fixed.
DESCRIPTIONS = {
    "straight-through": "BPDA with a straight-through estimator",
    "softened gates": "BPDA with sigmoid gradients for masks",
    "straightened curves": "BPDA with linearized saturating functions",
    "relaxed steps": RELAXATION_DESCRIPTION,
    "identity bridge": "BPDA with the identity",
    "fitted bridge": "BPDA with a fitted network",
    EXPECTED_CURVE: "BPDA with the slope of each pixel's expected value",
    AVERAGING: "EOT over neighbouring points",
}


@dataclass(frozen=True)
class GradientStrategy:
    """A way to obtain gradients: `classifier` carries the search model that computes them."""

    id: str
    classifier: Classifier
    approximation: GradientApproximation | None = None
    # True for the true gradient of a model that passed the masking tests.
    has_usable_gradient: bool = False

    @property
    def description(self) -> str:
        return " and ".join(DESCRIPTIONS[part] for part in self.id.split(" with "))


def select_gradient_strategies(
    context: AuditContext, original: Classifier, *, forced: bool = False
) -> list[GradientStrategy]:
    """Return up to two strategies to run in full, best first, or none if no strategy yields a gradient.

    A model that passes the masking tests gets its true gradient without a comparison, unless `forced`.
    """
    sample, strategies = build_calibration_sample(context, original), []
    if original.differentiable:
        strategies.append(
            GradientStrategy(TRUE_GRADIENT, build_search_classifier(context, original, sample, None))
        )
        if not forced and not _is_gradient_masked(context, original, strategies[0].classifier, sample):
            return [replace(strategies[0], has_usable_gradient=True)]
    for strategy_id, approximation in _build_approximations(original, sample).items():
        if (classifier := build_search_classifier(context, original, sample, approximation)) is not original:
            strategies.append(GradientStrategy(strategy_id, classifier, approximation))
    indices, config = select_trial_images(context), context.config
    scores = [_score_gradient(context, strategy.classifier, indices) for strategy in strategies]
    if not any(score > 0 for score in scores):
        return []
    has_curve = any(strategy.id == EXPECTED_CURVE for strategy in strategies)
    best = _select_best_index(
        scores, config.min_ratio_over_curve if has_curve else config.min_improvement_ratio
    )
    if original.is_stochastic:
        return [strategies[best]]
    if averaged := _select_averaging(context, strategies[best], scores[best], indices):
        return [averaged, strategies[best]]
    # Strategies that yield the same gradient have the same score, and running both would add nothing.
    other_scores = [0.0 if abs(score - scores[best]) < 1e-4 else score for score in scores]
    second = _select_best_index(other_scores, config.min_improvement_ratio)
    is_close = other_scores[second] > config.second_best_ratio * scores[best]
    return [strategies[best], strategies[second]] if is_close else [strategies[best]]


def _select_averaging(
    context: AuditContext, strategy: GradientStrategy, best_score: float, indices: Tensor
) -> GradientStrategy | None:
    """Return `strategy` with EOT over neighbouring points, if that improves enough on `best_score`."""
    function, best, config = get_search_function(strategy.classifier), None, context.config
    base_model = strategy.classifier.search_model or SearchModel(lambda batch, _: function(batch))
    strategy_id = AVERAGING if strategy.id == TRUE_GRADIENT else f"{strategy.id} with {AVERAGING}"
    for pass_count in config.jitter_pass_counts:
        previous_best = best
        for jitter in config.jitters:
            classifier = replace(
                strategy.classifier, search_model=replace(base_model, pass_count=pass_count, jitter=jitter)
            )
            if (
                score := _score_gradient(context, classifier, indices)
            ) > config.min_improvement_ratio * best_score:
                best, best_score = GradientStrategy(strategy_id, classifier, strategy.approximation), score
        if best is previous_best:
            break
    return best


def build_search_classifier(
    context: AuditContext,
    original: Classifier,
    sample: CalibrationSample,
    approximation: GradientApproximation | None,
) -> Classifier:
    # The original and the search model both evaluate the clean and the perturbed sample, to check agreement.
    context.costs.record_stage("gradient_diagnostics", forward=4 * len(sample.clean))
    return build_search_model(original, sample.clean, sample.perturbed, approximation)


def _build_approximations(
    original: Classifier, sample: CalibrationSample
) -> dict[str, GradientApproximation]:
    approximations: dict[str, GradientApproximation] = {}
    model = get_search_function(original)
    # User code may raise any exception when intercepted. Then those approximations are unavailable.
    with suppress(Exception):
        # It is first, and so wins a close trial, because it is exact for noise on single pixels.
        if original.is_stochastic and (curve := approximate_expected_curve(model, sample.clean)):
            approximations[EXPECTED_CURVE] = curve
    approximations |= {
        "straight-through": StraightThrough(),
        "softened gates": StraightThrough(soften_masks=True),
        "straightened curves": StraightThrough(linearize_saturating=True),
    }
    if original.is_stochastic:
        approximations["relaxed steps"] = Relaxation()
    with suppress(Exception):
        approximations |= build_bpda_approximations(model, torch.cat([sample.clean, sample.perturbed]))
    return approximations


def _is_gradient_masked(
    context: AuditContext, original: Classifier, classifier: Classifier, sample: CalibrationSample
) -> bool:
    """Return whether `original` loses a gradient in its forward pass, or fails the linearity check."""
    # If user code raises when intercepted, the linearity check still tests the gradient itself.
    with suppress(Exception):
        if loses_gradient(get_search_function(original), sample.clean[:1]):
            return True
    # Noise would dominate the measured gains. A failed sanity check still forces the comparison.
    if original.is_stochastic:
        return False
    return not passes_linearity_check(context, classifier, sample.indices)


def passes_linearity_check(context: AuditContext, classifier: Classifier, indices: Tensor) -> bool:
    """Return whether the gradient of `classifier` predicts its gains on enough of the images `indices`."""
    subcontext = context.fork(indices, classifier=classifier)
    check = GradientLinearityCheck(context.config.min_gain_ratios, torch.ones_like(subcontext.is_broken))
    subcontext.run_attack("gradient_diagnostics", check, subcontext.make_unbroken_rows())
    return float(check.passed.float().mean()) >= context.config.min_linear_fraction


@dataclass(frozen=True)
class GradientLinearityCheck:
    """Records in `passed`, per image, whether the gradient predicts the gain of a short and a long step."""

    min_gain_ratios: tuple[tuple[float, float], ...]
    passed: Tensor

    def search(self, probe: Probe, state: Rows) -> None:
        result = probe.compute_gradient(state, state.x, compute_class_loss)
        linear_optimum = probe.threat.maximize_linear(state.x, result.gradient)
        for step_fraction, min_ratio in self.min_gain_ratios:
            point = state.x.lerp(linear_optimum, step_fraction)
            predicted_gain = sum_per_sample(result.gradient * (point - state.x)).flatten()
            # `query_logits` does not quantize its input: an 8-bit ball would round a short step to zero.
            logits = probe.query_logits(state, point[:, None])[:, 0, : probe.classifier.class_count]
            gain = compute_class_loss(result.output._replace(logits=logits), state) - result.loss
            self.passed[state.image_index] &= (predicted_gain > 0) & (gain > min_ratio * predicted_gain)


def select_trial_images(context: AuditContext) -> Tensor:
    """Select unbroken images with large margins: those that any attack breaks do not separate strategies."""
    indices, count = context.probe.get_unbroken_indices(), context.config.gradient_trial_image_count
    top = context.probe.criterion.compute_class_scores(context.clean_logits)[indices].topk(2).values
    ordered = indices[(top[:, 1] - top[:, 0]).argsort(stable=True)][: max(count, len(indices) // 2)]
    return ordered[:: max(1, len(ordered) // count)][:count]


def _score_gradient(context: AuditContext, classifier: Classifier, indices: Tensor) -> float:
    """Return the mean progress of short PGD on `classifier`, or 0 if its gradient is zero everywhere."""
    subcontext, predicted_gain = (
        context.fork(indices, classifier=classifier),
        context.probe.x.new_zeros(len(indices)),
    )
    state = subcontext.make_unbroken_rows("trial", smoothing=predicted_gain.new_ones(len(indices), 2))
    subcontext.run_attack(
        "gradient_diagnostics",
        SmoothedPGD(context.config.gradient_trial_steps, predicted_gain=predicted_gain),
        state,
    )
    context.merge_subcontext("gradient_diagnostics", subcontext, indices)
    # The offset of 1e-6 distinguishes a gradient that gains nothing from a zero gradient.
    return float(compute_progress(subcontext).mean()) + 1e-6 if (predicted_gain > 0).any() else 0.0


def _select_best_index(scores: list[float], min_ratio: float) -> int:
    """Return the index of the best score, where a later one must exceed `min_ratio` times the best so far."""
    best = 0
    for index, score in enumerate(scores):
        best = index if score > min_ratio * scores[best] else best
    return best


def build_last_layer_context(context: AuditContext, original: Classifier) -> AuditContext | None:
    """Return a subcontext on the unbroken images whose classifier ends at the last linear layer.

    Return None unless the outputs of `original` are a nonlinear, order-preserving function of that layer's.
    """
    probe, indices = context.probe, context.probe.get_unbroken_indices()

    def compute_logits(batch: Tensor) -> Tensor:
        with LastCallRecorder({functional.linear}) as recorder:
            original.compute_logits(batch)
        # A single logit represents two classes.
        return functional.pad(recorder.output.float(), (int(recorder.output.shape[-1] == 1), 0))

    if original.is_stochastic or not len(indices):
        return None
    truncated = replace(
        original,
        compute_logits=compute_logits,
        search_model=None,
        detector=None,
        differentiable=False,
        access="gradients",
    )
    try:
        logits = predict_in_batches(truncated, probe.x[indices], probe.batching).logits
    except AttributeError:  # The model calls no linear layer that can be recorded.
        return None
    context.costs.record_stage("gradient_diagnostics", forward=len(indices))
    if logits.ndim != 2 or not _is_monotone_transform(
        logits, context.clean_logits[indices, : logits.shape[1]]
    ):
        return None
    if logits.shape[1] <= probe.criterion.label.max() or not logits.std(1).any():
        return None
    subcontext = context.fork(indices, classifier=replace(truncated, class_count=logits.shape[1]))
    subcontext.clean_logits = logits
    return subcontext


def _is_monotone_transform(logits: Tensor, outputs: Tensor) -> bool:
    """Return whether `outputs` preserve the class order of `logits` without being an affine copy of them."""
    if logits.shape != outputs.shape or (outputs.gather(1, logits.argsort(1)).diff() < 0).any():
        return False
    return not is_affine_copy(logits, outputs)


def do_verdicts_match(context: AuditContext, subcontext: AuditContext, indices: Tensor) -> bool:
    """Return whether the model broke on exactly the images where the layer did, so that the layer decides."""
    return bool(subcontext.is_broken.any()) and torch.equal(context.is_broken[indices], subcontext.is_broken)
