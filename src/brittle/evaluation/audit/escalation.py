"""The gradient attacks with their checks, and the steps by which a failed check escalates them.

Each step runs on a few images first, and is extended to others only while it succeeds.
"""

from collections.abc import Callable

from brittle.attacks.gradient.smoothed_pgd import SmoothedPGD
from brittle.evaluation.audit.black_box import (
    run_transfer_attacks,
    run_zero_gradient_attacks,
)
from brittle.evaluation.audit.config import AUDIT_CONFIGS, AuditConfig
from brittle.evaluation.audit.context import AuditContext
from brittle.evaluation.audit.diagnosis import confirm_pilot_diagnosis
from brittle.evaluation.audit.diagnostics import SanityCheckResult
from brittle.evaluation.audit.difference_search import run_finite_difference_search
from brittle.evaluation.audit.gradient_selection import TRUE_GRADIENT, GradientStrategy
from brittle.evaluation.audit.ranking import compute_progress, outperforms, select_lowest
from brittle.evaluation.audit.sanity_checks import (
    escalate_black_box_check,
    run_black_box_check,
    run_sanity_checks,
)
from brittle.evaluation.audit.successive_halving import SuccessiveHalving
from brittle.schemas.audit import AuditSettings


def run_gradient_attacks(
    context: AuditContext,
    strategies: list[GradientStrategy],
    settings: AuditSettings,
    is_second_pass: bool,
    select_strategies: Callable[..., list[GradientStrategy]],
    search_class: type[SuccessiveHalving] = SuccessiveHalving,
) -> GradientStrategy:
    """Run successive halving and the checks, and escalate if a check fails. Return the strategy used.

    `select_strategies` has the signature of `select_gradient_strategies`.
    """
    original, config, diagnostics = context.probe.classifier, context.config, context.costs.diagnostics
    search = run_successive_halving(context, strategies, config, search_class)
    is_diagnosed = confirm_pilot_diagnosis(
        context, strategies[0].has_usable_gradient, search.has_suspect_gradient
    )
    results = []
    if config.escalates:
        results = [search.check_final_round()] if is_diagnosed else run_sanity_checks(search)
    failed_ids, unbroken_count = _list_failed_checks(results), context.count_unbroken()
    did_square_outperform = not is_diagnosed and run_black_box_check(search)
    masking_detected = did_square_outperform or _indicates_masking(failed_ids)
    # A second pass has compared the strategies already, so Square's success alone does not repeat that.
    needs_comparison = failed_ids or (did_square_outperform and not is_second_pass)
    if config.escalates and needs_comparison and context.count_unbroken():
        selected = select_strategies(context, original, forced=True) or strategies
        if rerun_config := _select_rerun_config(search, strategies, selected[0], failed_ids):
            strategies = selected
            search = run_successive_halving(context, selected, rerun_config, search_class)
            results = run_sanity_checks(search, is_repeat=True)
        elif failed_ids:
            repeated = search.repeat_refinement()
            # Square stalls in the local optima that an inaccurate gradient leads to, so with an approximate
            # gradient a repeat without successes is no evidence of convergence.
            if strategies[0].has_usable_gradient:
                results = [*(each for each in results if each.check_id != "more_steps"), repeated]
    # An image without any progress has no usable gradient, whatever autograd returns.
    search.has_zero_gradient |= (search.ranking.compute_progress() <= 0) & (not original.is_stochastic)
    lacks_gradient = search.has_zero_gradient.clone()
    if config.escalates:
        is_masked = masking_detected or is_second_pass
        if is_masked or not strategies[0].has_usable_gradient:
            lacks_gradient |= run_finite_difference_search(context, settings.queries)
        if is_masked:
            escalate_black_box_check(search)
        min_success_count = max(
            config.min_second_pass_count, config.min_second_pass_fraction * unbroken_count
        )
        diagnostics.escalation_count += masking_detected and (
            _indicates_masking(_list_failed_checks(results))
            or unbroken_count - context.count_unbroken() >= min_success_count
        )
    results += run_transfer_attacks(context, original)
    if config.escalates:
        run_zero_gradient_attacks(context, search.has_zero_gradient, settings.queries)
    search.spend_remaining_budget()
    if strategies[0].id != TRUE_GRADIENT:
        diagnostics.gradient_approximations.append(strategies[0].description)
    diagnostics.zero_gradient_count += len(context.select_unbroken(lacks_gradient))
    diagnostics.check_results += results
    diagnostics.initially_failed_checks += failed_ids
    return strategies[0]


def run_successive_halving(
    context: AuditContext,
    strategies: list[GradientStrategy],
    config: AuditConfig,
    search_class: type[SuccessiveHalving] = SuccessiveHalving,
) -> SuccessiveHalving:
    """Run the allocation once per strategy. The best strategy runs last, so that the probe keeps it."""
    searches = []
    for strategy in reversed(strategies):
        context.probe.set_classifier(strategy.classifier)
        search = search_class(context, config if strategy.id == TRUE_GRADIENT else config.widen_search())
        search.run_initial_steps()
        search.run_rounds()
        searches.append(search)
    # `more_steps` checks the run with the most late successes: a later run only gets the images that remain.
    slowest = max(searches, key=lambda each: each.final_round_counts[1])
    search.final_round_counts = slowest.final_round_counts
    search.is_refinement_dominant = slowest.is_refinement_dominant
    return search


def _list_failed_checks(results: list[SanityCheckResult]) -> list[str]:
    return [result.check_id for result in results if result.is_failed]


def _indicates_masking(failed_ids: list[str]) -> bool:
    """Needing more steps does not indicate masking. Every other failed check does."""
    return any(check_id != "more_steps" for check_id in failed_ids)


def _select_rerun_config(
    search: SuccessiveHalving, used: list[GradientStrategy], best: GradientStrategy, failed_ids: list[str]
) -> AuditConfig | None:
    """Return the configuration with which to rerun the gradient attacks, or None if they would not gain."""
    if "more_steps" in failed_ids and not search.is_refinement_dominant:
        return AUDIT_CONFIGS["thorough"]
    is_new = best.id not in {strategy.id for strategy in used}
    return (
        search.config
        if _indicates_masking(failed_ids) or (is_new and _improves_sample(search, best))
        else None
    )


def _improves_sample(search: SuccessiveHalving, strategy: GradientStrategy) -> bool:
    """Return whether PGD with `strategy` outperforms the attacks so far on any of a few unbroken images."""
    context, ranking, config = search.context, search.ranking, search.config
    count = config.gradient_trial_image_count // 2
    selected = select_lowest(ranking.compute_image_margins(), count) | ranking.sample_unbroken(count)
    indices = selected.nonzero()[:, 0]
    if not len(indices):
        return False
    subcontext = context.fork(indices, classifier=strategy.classifier)
    rows = search.apply_smoothing(subcontext.make_unbroken_rows("rerun trial"))
    subcontext.run_attack("gradient_diagnostics", SmoothedPGD(config.rerun_trial_steps), rows)
    is_improved = outperforms(compute_progress(subcontext), ranking.compute_progress()[indices])
    context.merge_subcontext("gradient_diagnostics", subcontext, indices)
    return bool(is_improved.any())
