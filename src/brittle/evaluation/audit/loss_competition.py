"""Competition between the output margin and surrogate losses, and the evidence that its winner is valid.

Margins of different tensors are not comparable, so losses are ranked by the real model's predictions alone.
"""

import math
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from brittle.attacks.gradient.smoothed_pgd import SmoothedPGD
from brittle.core.classifier import Classifier, ModelOutput
from brittle.core.verifier import predict_repeatedly
from brittle.evaluation.audit.black_box import run_transfer_attacks
from brittle.evaluation.audit.context import AuditContext
from brittle.evaluation.audit.diagnostics import AuditDiagnostics
from brittle.evaluation.audit.escalation import run_successive_halving
from brittle.evaluation.audit.gradient_selection import (
    GradientStrategy,
    passes_linearity_check,
    select_trial_images,
)
from brittle.evaluation.audit.ranking import CandidateRanking, select_lowest
from brittle.evaluation.audit.sanity_checks import run_black_box_check, run_sanity_checks
from brittle.evaluation.audit.surrogate_losses import (
    SAMPLE_COUNT,
    SurrogateLoss,
    build_fitted_losses,
    compute_mean_logits,
)
from brittle.models.search import ForwardTrace

OUTPUT = "the output"
TRIAL_STEPS = 8
# A trial's perturbation is multiplied by these. The more of them the real model misclassifies, the better.
TRIAL_SCALES = (1.0, 1.15, 1.3, 1.5, 1.75, 2.0, 2.5, 3.0)
# A loss whose trial scores below this fraction of the best is dropped.
MIN_SCORE_FRACTION = 0.5
# The second-best loss and the output margin run on every unbroken image. All other losses run on the
# smallest margins: this fraction of the unbroken images, and at least this many.
FOLLOW_UP_STEPS, FOLLOW_UP_FRACTION, MIN_FOLLOW_UP_COUNT = 16, 0.05, 6
# The scores do not explain an example at which they keep this fraction of their median clean margin.
MAX_EXAMPLE_MARGIN = 0.5
MAX_FIT_COUNT = 4


def run_competing_losses(
    context: AuditContext,
    losses: list[SurrogateLoss],
    strategies: list[GradientStrategy],
    has_backward_pass: bool,
    run_full_attack: Callable[[list[GradientStrategy]], object],
) -> GradientStrategy:
    """Run the full attack with the best loss, which stays on the probe, then shorter ones with the others.

    `strategies` are those of the output margin. Return the first, or that of the best loss if there is none.
    """
    probe, original = context.probe, context.probe.classifier
    outputs = [SurrogateLoss(OUTPUT, original, each, context.clean_logits, True) for each in strategies[:1]]
    is_output_preferred = strategies and strategies[0].has_usable_gradient and not has_backward_pass
    best, *others = _rank_losses(context, outputs + losses if is_output_preferred else losses + outputs)
    probe.set_classifier(original if best in outputs else best.strategy.classifier)
    # The margins recorded so far are those of another loss.
    context.clean_logits = best.clean_logits
    probe.best_score.masked_fill_(~context.is_broken, -math.inf)
    probe.best_candidate_margins.fill_(-math.inf)
    if has_backward_pass:
        _run_bounded_attack(context, best.strategy)
    else:
        run_full_attack(strategies if best in outputs else [best.strategy])
    unbroken_count = context.count_unbroken()
    for loss in others if context.config.escalates else ():
        if loss is others[0] or loss in outputs:
            _attack_all_images(context, loss)
        else:
            _attack_smallest_margins(context, loss)
    # The margin of an optimisation's result counts only if its gradient predicts it.
    is_unverified = has_backward_pass and best.is_output and not _is_gradient_predictive(context, best)
    context.costs.diagnostics += AuditDiagnostics(
        selected_losses=[best.description],
        is_output_margin_replaced=not best.is_output,
        transfer_failure_count=0 if best.is_output else _count_transfer_failures(context, best),
        unexplained_example_count=0 if best.is_output else _count_unexplained_examples(context, best),
        other_loss_success_count=unbroken_count - context.count_unbroken(),
        undifferentiated_count=context.count_unbroken() * is_unverified,
    )
    return strategies[0] if strategies else best.strategy


def _rank_losses(context: AuditContext, losses: list[SurrogateLoss]) -> list[SurrogateLoss]:
    """Return `losses`, best first, by a short PGD run with each. The earliest wins a near tie."""
    indices = select_trial_images(context)
    if len(losses) < 2 or not len(indices):
        return losses
    scores = {loss: _score_loss(context, loss, indices) for loss in losses}
    min_score = max(scores.values()) / context.config.min_improvement_ratio
    best = next(loss for loss in losses if scores[loss] >= min_score)
    # The output margin stays, as a test of the others that is independent of the trace.
    kept = [
        loss
        for loss in losses
        if scores[loss] >= MIN_SCORE_FRACTION * min_score or loss.description == OUTPUT
    ]
    return sorted(kept, key=lambda loss: (loss is not best, -scores[loss]))


def _score_loss(context: AuditContext, loss: SurrogateLoss, indices: Tensor) -> float:
    """Return the real model's error rate on multiples of the perturbations that PGD finds with `loss`."""
    subcontext = loss.fork_context(context, indices)
    probe = subcontext.probe
    state = subcontext.make_unbroken_rows("loss selection", smoothing=probe.x.new_ones(len(indices), 2))
    subcontext.run_attack("loss_selection", SmoothedPGD(TRIAL_STEPS), state, steps=TRIAL_STEPS)
    context.merge_subcontext("loss_selection", subcontext, indices, steps=TRIAL_STEPS)
    rates = [
        _measure_error_rate(subcontext, probe.classifier, probe.x.lerp(probe.best_point, scale).clamp(0, 1))
        for scale in TRIAL_SCALES
    ]
    return float(torch.stack(rates).cummax(0).values.mean())


def _measure_error_rate(context: AuditContext, classifier: Classifier, images: Tensor) -> Tensor:
    outputs = predict_repeatedly(classifier, images, context.probe.batching, SAMPLE_COUNT)
    context.costs.record_stage("gradient_diagnostics", forward=len(outputs) * len(images))
    return torch.stack([context.probe.criterion.is_adversarial(output) for output in outputs]).float().mean(0)


def _run_bounded_attack(context: AuditContext, strategy: GradientStrategy) -> None:
    """Run successive halving and the checks without escalation, for a model whose every pass is a loop."""
    config, diagnostics = context.config, context.costs.diagnostics
    rounds = tuple(replace(each, min_count=each.min_count // 2) for each in config.rounds)
    search = run_successive_halving(
        context,
        [strategy],
        replace(config, max_failed_repeats=0, rounds=rounds, smoothing_trial_image_count=8),
    )
    diagnostics.check_results += run_sanity_checks(search) if config.escalates else []
    run_black_box_check(search)
    diagnostics.check_results += run_transfer_attacks(context, strategy.classifier)
    search.spend_remaining_budget()


def attack_fitted_heads(context: AuditContext, original: Classifier, trace: ForwardTrace) -> None:
    """Attack a head fitted to the model's features, and refit it for as long as that breaks images."""
    for _ in range(MAX_FIT_COUNT):
        unbroken_count = context.count_unbroken()
        for loss in build_fitted_losses(context, original, trace):
            _attack_all_images(context, loss)
        if context.count_unbroken() == unbroken_count:
            return


def _attack_all_images(context: AuditContext, loss: SurrogateLoss) -> None:
    """Run the first two rounds of successive halving with `loss` on the unbroken images."""
    indices, config = context.probe.get_unbroken_indices(), context.config
    if len(indices):
        rounds = tuple(replace(each, min_count=each.min_count // 2) for each in config.rounds[:2])
        subcontext = loss.fork_context(context, indices)
        run_successive_halving(
            subcontext,
            [loss.strategy],
            replace(config, max_failed_repeats=0, rounds=rounds, smoothing_trial_image_count=0),
        )
        context.merge_subcontext("internal_scores", subcontext, indices, scores=loss.description)


def _attack_smallest_margins(context: AuditContext, loss: SurrogateLoss) -> None:
    """Continue with `loss` from the best points of the images that are nearest to a success."""
    count = max(MIN_FOLLOW_UP_COUNT, math.ceil(FOLLOW_UP_FRACTION * context.count_unbroken()))
    indices = select_lowest(CandidateRanking(context).compute_image_margins(), count).nonzero()[:, 0]
    if len(indices):
        subcontext, start = loss.fork_context(context, indices), context.probe.best_point[indices]
        state = subcontext.make_unbroken_rows(start=start, smoothing=start.new_full((len(start), 2), 0.5))
        subcontext.run_attack("internal_scores", SmoothedPGD(FOLLOW_UP_STEPS), state, scores=loss.description)
        context.merge_subcontext("internal_scores", subcontext, indices, scores=loss.description)


def _is_gradient_predictive(context: AuditContext, loss: SurrogateLoss) -> bool:
    indices = context.probe.get_unbroken_indices()[: context.config.gradient_trial_image_count]
    return not loss.scores.is_stochastic and passes_linearity_check(
        context, (loss.unclipped or loss.strategy).classifier, indices
    )


def _count_transfer_failures(context: AuditContext, loss: SurrogateLoss) -> int:
    """Return the number of unbroken images whose best point is adversarial for `loss.scores` only."""
    indices = context.probe.get_unbroken_indices()
    if not len(indices):
        return 0
    subcontext, points = context.fork(indices), context.probe.best_point[indices]
    surrogate_rate, real_rate = (
        _measure_error_rate(subcontext, classifier, points)
        for classifier in (loss.scores, context.probe.classifier)
    )
    return int((surrogate_rate - real_rate > 0.5).sum())


def _count_unexplained_examples(context: AuditContext, loss: SurrogateLoss) -> int:
    """Return the number of examples that `loss.scores` classify correctly by a wide margin."""
    probe, indices = context.probe, context.is_broken.nonzero()[:, 0]
    if not len(indices):
        return 0
    logits = compute_mean_logits(context, loss.scores, probe.best_point[indices])
    margins = -probe.criterion.select(indices).compute_margin(ModelOutput(logits))
    clean_margin = -probe.criterion.compute_margin(ModelOutput(loss.clean_logits)).median()
    return int((margins > MAX_EXAMPLE_MARGIN * clean_margin).sum())
