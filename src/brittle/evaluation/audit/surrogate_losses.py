"""Surrogate losses: margins of a model's internal class scores, with success decided by the real model."""

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from brittle.core.classifier import Classifier, SearchModel, average_outputs
from brittle.core.criterion import compute_logit_margin
from brittle.core.draws import derive, sample_uniform
from brittle.core.norms import TINY, broadcast_per_sample
from brittle.core.task_criteria import MultiLabelCriterion, TopKCriterion
from brittle.core.task_criterion import TaskCriterion
from brittle.core.verifier import predict_repeatedly
from brittle.evaluation.audit.context import AuditContext, build_calibration_sample
from brittle.evaluation.audit.gradient_selection import (
    TRUE_GRADIENT,
    GradientStrategy,
    select_gradient_strategies,
)
from brittle.models.call_signature import Function
from brittle.models.diagnostics import compute_relative_difference, has_gradient
from brittle.models.search import (
    ForwardTrace,
    build_head_function,
    build_search_model,
    build_surrogate_scores,
    bypass_purification,
    capture_features,
    configure_eot,
    fit_score_head,
    get_search_function,
    trace_forward_pass,
    unroll_model,
)

UNROLLED = "the output, differentiated through the inner loop"
CLIPPED = "the output, with a clipped gradient through the inner loop"
BYPASSED = "the classifier without its input purification"
IDENTITY_BPDA = "the output, with the identity as the gradient of the purification"
TRACE_IMAGE_COUNT = 16
# A longer forward pass is not unrolled, since its graph may not fit in memory.
MAX_UNROLLED_CALL_COUNT = 20_000
# The maximum relative difference between the unrolled model's outputs and the real ones.
UNROLLING_TOLERANCE = 1e-2
# The number of evaluations from which a stochastic model's error rate is estimated.
SAMPLE_COUNT = 8
# The number of mixed images whose predictions a head is fitted to.
FIT_IMAGE_COUNT = 1024
# Where only the real model keeps its prediction, the search margin is below this fraction of the mean margin.
MARGIN_FLOOR_FRACTION = 0.02


@dataclass(eq=False)
class SurrogateLoss:
    """The margin loss on `scores`, a classifier whose logits are the internal scores."""

    description: str
    scores: Classifier
    # Its classifier is the real model, with a search model on the internal scores.
    strategy: GradientStrategy
    clean_logits: Tensor
    # Whether the scores have the values of the model's output.
    is_output: bool = False
    # If `strategy` clips the gradient: the strategy to test, since a clipped one understates every gain.
    unclipped: GradientStrategy | None = None

    def fork_context(self, context: AuditContext, indices: Tensor) -> AuditContext:
        subcontext = context.fork(indices, classifier=self.strategy.classifier)
        subcontext.clean_logits = self.clean_logits[indices]
        return subcontext


def trace_model(context: AuditContext, original: Classifier) -> tuple[ForwardTrace, dict[str, Function]]:
    """Return the trace of `original`, and its internal scores by description."""
    x, function = context.probe.x, get_search_function(original)
    count = min(TRACE_IMAGE_COUNT, len(x))
    images = x[torch.arange(count, device=x.device) * len(x) // count]
    # User code may raise any exception when intercepted. Then only its output is attacked, but the
    # symptoms of a finished trace still count.
    trace = ForwardTrace()
    with suppress(Exception):
        trace, outputs = trace_forward_pass(function, images, original.class_count)
        context.costs.record_stage("gradient_diagnostics", forward=1 + count * (1 + trace.is_per_image))
        # Internal scores are recognized by their argmax, which decides only a top-1 classification.
        if isinstance(criterion := context.probe.criterion, TaskCriterion):
            if isinstance(criterion, TopKCriterion | MultiLabelCriterion):
                has_scores = bool(build_surrogate_scores(function, trace, outputs))
                context.costs.diagnostics.has_ignored_scores |= has_scores
            return replace(trace, feature_key=None), {}
        return trace, build_surrogate_scores(function, trace, outputs)
    return trace, {}


def build_surrogate_losses(
    context: AuditContext, original: Classifier, trace: ForwardTrace, functions: dict[str, Function]
) -> list[SurrogateLoss]:
    """Return a loss for each of `functions` that has a gradient, then those that bypass an inner loop."""
    losses = _build_score_losses(context, original, functions)
    if trace.has_backward_pass and trace.call_count <= MAX_UNROLLED_CALL_COUNT:
        losses += _build_unrolled_losses(context, original)
    if trace.classifier_input and (trace.has_backward_pass or trace.has_repeated_layers):
        model = get_search_function(original)
        for description, is_output in ((BYPASSED, False), (IDENTITY_BPDA, True)):
            function = partial(bypass_purification, model, trace.classifier_input, is_output)
            losses += _build_score_losses(context, original, {description: function}, is_output)
    return losses


def build_fitted_losses(
    context: AuditContext, original: Classifier, trace: ForwardTrace
) -> list[SurrogateLoss]:
    """Return a loss on a head fitted to the features that the model passes to other code, if any."""
    probe, model = context.probe, get_search_function(original)
    if (key := trace.feature_key) is None or not context.count_unbroken():
        return []
    # Mixtures of two images lie near the decision boundaries, which a few clean images would not determine.
    keys = derive(
        probe.keys[:1].expand(FIT_IMAGE_COUNT),
        "fit",
        context.count_unbroken(),
        torch.arange(FIT_IMAGE_COUNT).to(probe.keys),
    )
    uniform = sample_uniform(keys, 3)
    pairs = (uniform[:, :2] * len(probe.x)).long().clamp(max=len(probe.x) - 1)

    def mix_images(batch: slice) -> Tensor:
        # The best points lie where the last head was wrong, so a second fit corrects it there.
        first, second = probe.best_point[pairs[batch, 0]], probe.x[pairs[batch, 1]]
        return probe.threat.corner(
            first.lerp(second, broadcast_per_sample(uniform[batch, 2] ** 3)), keys[batch]
        )

    context.costs.record_stage("gradient_diagnostics", forward=FIT_IMAGE_COUNT)
    functions = {}
    with suppress(Exception):
        batches = probe.batching.map_batches(
            FIT_IMAGE_COUNT, lambda batch: capture_features(model, key, mix_images(batch))
        )
        features, outputs = (torch.cat(parts) for parts in zip(*batches, strict=True))
        head = fit_score_head(key, features, outputs.softmax(1))
        functions["a head fitted to the features"] = build_head_function(model, head)
    return _build_score_losses(context, original, functions)


def _build_score_losses(
    context: AuditContext, original: Classifier, functions: dict[str, Function], is_output: bool = False
) -> list[SurrogateLoss]:
    losses, x = [], context.probe.x
    selected: list[GradientStrategy] = []
    for description, function in functions.items():
        scores = replace(original, compute_logits=function, search_model=None, access="gradients")
        try:
            clean_logits = compute_mean_logits(context, scores, x)
        except Exception:  # The model's control flow differs from the trace's.
            continue
        scores = replace(scores, differentiable=has_gradient(function, x[:2]))
        # Scores mostly share whatever masks their gradient, so BPDA variants are compared only once.
        if not selected:
            subcontext = context.fork(torch.arange(len(x), device=x.device), classifier=scores)
            subcontext.clean_logits = clean_logits
            # The output's values with a substitute gradient would always fail the masking tests.
            selected = (
                [GradientStrategy(TRUE_GRADIENT, scores)]
                if is_output
                else select_gradient_strategies(subcontext, scores)
            )
            if not selected:
                continue
            sample = build_calibration_sample(subcontext, selected[0].classifier)
        context.costs.record_stage("gradient_diagnostics", forward=4 * len(sample.clean))
        scores = build_search_model(scores, sample.clean, sample.perturbed, selected[0].approximation)
        classifier = _attach_scores(context, original, scores, clean_logits)
        strategy = replace(selected[0], classifier=classifier)
        losses.append(SurrogateLoss(description, scores, strategy, clean_logits, is_output))
    return losses


def _build_unrolled_losses(context: AuditContext, original: Classifier) -> list[SurrogateLoss]:
    function, images = unroll_model(get_search_function(original)), context.probe.x[:2]
    # The search model's rewrites are omitted: they would change the inner gradients, and so the outputs.
    search_model = SearchModel(lambda batch, _: function(batch))
    context.costs.record_stage("gradient_diagnostics", forward=3 * len(images), backward=len(images))
    if not has_gradient(function, images):
        return []
    with torch.enable_grad():
        unrolled = function(images.clone().requires_grad_().clone()).detach()
    if original.is_stochastic:
        with suppress(Exception):
            search_model = configure_eot(search_model, images, original.class_count, True)
    elif compute_relative_difference(context.clean_logits[:2], unrolled) > UNROLLING_TOLERANCE:
        return []
    clipped = replace(search_model, compute_logits=lambda batch, _: function(_clip_gradient(batch)))
    strategy, clipped_strategy = (
        GradientStrategy(
            TRUE_GRADIENT, replace(original, search_model=each, differentiable=True, access="gradients")
        )
        for each in (search_model, clipped)
    )
    loss = SurrogateLoss(UNROLLED, strategy.classifier, strategy, context.clean_logits, is_output=True)
    return [loss, replace(loss, description=CLIPPED, strategy=clipped_strategy, unclipped=strategy)]


def _clip_gradient(images: Tensor) -> Tensor:
    """Return a copy of `images` whose gradient is clipped at each image's median magnitude.

    An inner optimiser that normalises its steps makes a few values' gradients huge, which L2 and L1 follow.
    """

    def clip(gradient: Tensor) -> Tensor:
        limit = broadcast_per_sample(gradient.abs().flatten(1).median(1).values)
        return gradient.clamp(-limit, limit)

    copy = images.clone()
    if copy.requires_grad:
        copy.register_hook(clip)
    return copy


def compute_mean_logits(context: AuditContext, classifier: Classifier, images: Tensor) -> Tensor:
    outputs = predict_repeatedly(classifier, images, context.probe.batching, SAMPLE_COUNT)
    context.costs.record_stage("gradient_diagnostics", forward=len(outputs) * len(images))
    return average_outputs(outputs).logits


def _attach_scores(
    context: AuditContext, original: Classifier, scores: Classifier, clean_logits: Tensor
) -> Classifier:
    """Return `original` with a search model that has the gradient of `scores` and the real predictions.

    The real model runs at every step, so a search ends at the first iterate that it misclassifies, and no
    earlier. A stochastic model's predictions would only add noise, so its search follows `scores` alone.
    """
    inner = scores.search_model or SearchModel(lambda images, _: scores.compute_logits(images))
    floor = (MARGIN_FLOOR_FRACTION * clean_logits.topk(2).values.diff().abs().mean()).clamp(min=TINY)

    def compute_logits(images: Tensor, smoothing: Tensor | None) -> Tensor:
        with torch.no_grad():
            predicted = original.compute_logits(images.detach().clone()).argmax(1)
        context.costs.record_stage("surrogate_verification", forward=len(images))
        logits = inner.compute_logits(images, smoothing)
        margin = compute_logit_margin(logits.detach(), predicted)
        # A margin below `floor` is mapped into (0, floor), which preserves the order of such points.
        shift = (floor * (floor / (2 * floor - margin)) - margin).where(margin < floor, 0.0)
        return logits.scatter_add(1, predicted[:, None], shift[:, None])

    search_model = (
        inner
        if original.is_stochastic or isinstance(context.probe.criterion, TaskCriterion)
        else replace(inner, compute_logits=compute_logits, margin_tolerance=0.0)
    )
    return replace(
        original, search_model=search_model, differentiable=scores.differentiable, access="gradients"
    )
