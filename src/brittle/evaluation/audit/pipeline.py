"""The sequence of attacks and checks on the images of one shard at one radius."""

from copy import deepcopy
from dataclasses import replace

import torch

from brittle.core.classifier import Classifier
from brittle.core.graded_criterion import GradedCriterion
from brittle.evaluation.audit.autoattack import run_autoattack
from brittle.evaluation.audit.black_box import run_query_attacks
from brittle.evaluation.audit.context import AuditContext
from brittle.evaluation.audit.curve_search import attack_through_curve, select_pixel_curve
from brittle.evaluation.audit.detector_evasion import evade_detector
from brittle.evaluation.audit.diagnostics import AuditDiagnostics
from brittle.evaluation.audit.escalation import run_gradient_attacks
from brittle.evaluation.audit.graded_search import GradedSearch
from brittle.evaluation.audit.gradient_selection import (
    TRUE_GRADIENT,
    GradientStrategy,
    build_last_layer_context,
    do_verdicts_match,
    select_gradient_strategies,
)
from brittle.evaluation.audit.loss_competition import attack_fitted_heads, run_competing_losses
from brittle.evaluation.audit.margin_symptoms import (
    count_clustered_margins,
    has_discontinuous_margin,
    has_piecewise_constant_margin,
)
from brittle.evaluation.audit.quantization import search_dequantized_copy
from brittle.evaluation.audit.query_search import run_query_search
from brittle.evaluation.audit.successive_halving import SuccessiveHalving
from brittle.evaluation.audit.surrogate_losses import build_surrogate_losses, trace_model
from brittle.models.search import ForwardTrace
from brittle.schemas.audit import AuditSettings


def run_attack_pipeline(context: AuditContext, settings: AuditSettings, is_second_pass: bool) -> None:
    """Attack the images of `context`. `is_second_pass` means that some shard detected gradient masking."""
    with search_dequantized_copy(context, settings) as search_context:
        _run_attacks(search_context, settings, is_second_pass)
    context.record_query_counts()
    context.costs.diagnostics += AuditDiagnostics(
        radius_count=1, attacked_count=len(context.probe.x), unbroken_count=context.count_unbroken()
    )


def _run_attacks(context: AuditContext, settings: AuditSettings, is_second_pass: bool) -> None:
    probe, original = context.probe, context.probe.classifier
    if settings.effort == "autoattack":
        run_autoattack(context)
        trace, functions = trace_model(context, _remove_detector(original))
        context.costs.diagnostics.has_ignored_scores |= trace.has_backward_pass or bool(functions)
    elif original.meter and original.meter.budget:
        run_query_search(context, settings, lambda: _record_margin_symptoms(context, original, None))
    elif original.detector is None:
        strategy = _run_white_box_attacks(context, settings, is_second_pass)
        if strategy is None:
            _run_black_box_attacks(context, original, settings)
        if settings.access == "gradients" and probe.classifier.has_access("scores"):
            _record_margin_symptoms(context, original, strategy)
    else:
        indices = torch.arange(len(probe.x), device=probe.x.device)
        undefended = context.fork(indices, classifier=_remove_detector(original))
        if original.has_access("gradients") and (
            strategy := _run_white_box_attacks(undefended, settings, is_second_pass)
        ):
            evade_detector(context, undefended, strategy.approximation)
        else:
            _run_black_box_attacks(context, original, settings)


def _record_margin_symptoms(
    context: AuditContext, original: Classifier, strategy: GradientStrategy | None
) -> None:
    diagnostics = context.costs.diagnostics
    # An attack on internal scores, or with a gradient that passed its tests, does not depend on continuity.
    is_gradient_tested = strategy and strategy.has_usable_gradient and not diagnostics.has_backward_pass
    if not (diagnostics.is_output_margin_replaced or is_gradient_tested or _is_graded(context)):
        diagnostics.has_discontinuous_margin |= has_discontinuous_margin(context, original)
    if strategy is None:
        diagnostics.has_piecewise_constant_margin |= has_piecewise_constant_margin(context, original)
    if context.config.escalates and not _is_graded(context):
        diagnostics.clustered_margin_count += count_clustered_margins(context)


def _is_graded(context: AuditContext) -> bool:
    """A graded margin counts parts, so it jumps, and it is near zero whenever few parts are left."""
    return isinstance(context.probe.criterion, GradedCriterion)


def _remove_detector(classifier: Classifier) -> Classifier:
    """Drop the detector, and the last output column of the search model, which is the detector's margin."""
    if classifier.detector is None:
        return classifier
    search_model = classifier.search_model
    if joint := classifier.search_model:
        search_model = replace(
            joint, compute_logits=lambda x, smoothing: joint.compute_logits(x, smoothing)[:, :-1]
        )
    return replace(classifier, detector=None, search_model=search_model)


def _run_black_box_attacks(context: AuditContext, original: Classifier, settings: AuditSettings) -> None:
    context.probe.set_classifier(original)
    if original.surrogates:
        run_query_search(context, settings)
        return
    context.costs.diagnostics += AuditDiagnostics(
        lacks_gradients=True, lacks_scores=not original.has_access("scores")
    )
    queries = settings.queries // context.config.query_divisor
    run_query_attacks(context, torch.ones_like(context.is_broken), queries)


def _run_white_box_attacks(
    context: AuditContext, settings: AuditSettings, is_second_pass: bool, is_last_layer: bool = False
) -> GradientStrategy | None:
    """Attack with the best available gradient. Return its strategy, or None if there is no gradient."""
    original, costs = context.probe.classifier, context.costs
    # A served model has no internals to trace, and each pass would cost a query.
    if settings.access != "gradients" or (original.meter and not original.differentiable):
        return None
    may_have_curve = original.has_access("gradients") and not (is_last_layer or _is_graded(context))
    if may_have_curve and (curve := select_pixel_curve(context, original)):
        attack_through_curve(context, original, curve)
    if not context.count_unbroken():
        return GradientStrategy(TRUE_GRADIENT, original)
    trace, functions = (ForwardTrace(), {}) if is_last_layer else trace_model(context, original)
    costs.diagnostics += AuditDiagnostics(
        has_backward_pass=trace.has_backward_pass, has_repeated_layers=trace.has_repeated_layers
    )
    # Comparing BPDA variants takes thousands of passes, which is too slow if each runs an inner loop.
    losses = build_surrogate_losses(context, original, trace, functions) if trace.has_backward_pass else []
    strategies = (
        select_gradient_strategies(context, original, forced=is_second_pass or trace.has_repeated_layers)
        if original.has_access("gradients") and not losses
        else []
    )
    indices, layer_strategy = context.probe.get_unbroken_indices(), None
    has_true_gradient = strategies and strategies[0].id == TRUE_GRADIENT
    skips_last_layer = is_last_layer or has_true_gradient or len(functions) > 1 or trace.has_backward_pass
    layer_context = None if skips_last_layer else build_last_layer_context(context, original)
    if not (layer_context or trace.has_backward_pass):
        losses = build_surrogate_losses(context, original, trace, functions)

    def run_full_attack(selected: list[GradientStrategy]) -> GradientStrategy:
        search_class = GradedSearch if _is_graded(context) else SuccessiveHalving
        return run_gradient_attacks(
            context, selected, settings, is_second_pass, select_gradient_strategies, search_class
        )

    if losses or (strategies and trace.has_backward_pass):
        return run_competing_losses(context, losses, strategies, trace.has_backward_pass, run_full_attack)
    if not (layer_context or (strategies and strategies[0].has_usable_gradient)):
        # A fitted head is no evidence of robustness, so the attacks on the output follow in full.
        attack_fitted_heads(context, original, trace)
    costs.diagnostics.undifferentiated_count += context.count_unbroken() * trace.has_backward_pass
    if layer_context:
        layer_strategy = _run_white_box_attacks(layer_context, settings, is_second_pass, is_last_layer=True)
        context.merge_subcontext("last_layer", layer_context, indices)
    if not (layer_context and layer_strategy and do_verdicts_match(context, layer_context, indices)):
        return run_full_attack(strategies) if strategies else None
    # Another branch of the model may also affect the prediction, so the whole model is attacked as well.
    layer_diagnostics, unbroken_count = deepcopy(costs.diagnostics), context.count_unbroken()
    if strategies:
        run_full_attack(strategies)
    else:
        _run_black_box_attacks(context, original, settings)
    # If that breaks no further image, the masking that it diagnosed has been handled through the last layer.
    if context.count_unbroken() == unbroken_count:
        costs.diagnostics = layer_diagnostics
    costs.diagnostics.is_output_margin_replaced = True
    costs.diagnostics.gradient_approximations.append("the gradient of the last layer's logits")
    return layer_strategy
