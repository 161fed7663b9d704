"""Attacks that need no gradient of the audited model: score-based, decision-based, and by transfer."""

from dataclasses import replace

import torch
from torch import Tensor

from brittle.attacks import HopSkipJump, LabelOnly, RayS, Square
from brittle.attacks.gradient.smoothed_pgd import SmoothedPGD
from brittle.attacks.score_based.finite_differences import (
    build_tiling,
    is_coarse_tiling,
)
from brittle.core.classifier import Classifier, SearchModel, concatenate_output
from brittle.core.rows import Rows
from brittle.core.threat import require_lp_ball
from brittle.core.verifier import predict_in_batches
from brittle.evaluation.audit.config import AuditConfig
from brittle.evaluation.audit.context import AuditContext, calibrate_search_model
from brittle.evaluation.audit.diagnostics import SanityCheckResult
from brittle.evaluation.audit.difference_calibration import (
    count_calibration_queries,
)
from brittle.evaluation.audit.difference_search import run_difference_attacks
from brittle.evaluation.audit.ranking import CandidateRanking
from brittle.evaluation.audit.refinement import SCHEDULE_BEGIN, SCHEDULE_END

DECISION_ATTACKS = {"rays": RayS, "hop_skip_jump": HopSkipJump, "label_only": LabelOnly}


def run_query_attacks(context: AuditContext, selected: Tensor, queries: int) -> None:
    """Attack the images in the mask `selected` using scores if available, and otherwise labels."""
    if len(context.select_unbroken(selected)):
        run_attacks = (
            _run_score_attacks if context.probe.classifier.has_access("scores") else _run_decision_attack
        )
        run_attacks(context, selected, max(queries, 1))
        context.costs.diagnostics.query_unbroken_count += len(context.select_unbroken(selected))


def run_zero_gradient_attacks(context: AuditContext, selected: Tensor, queries: int) -> None:
    """Run the query attacks on growing groups of the mask `selected`, until a group makes no progress."""
    ranking, count = CandidateRanking(context), context.config.initial_query_image_count
    remaining = selected & ~context.is_broken
    while remaining.any():
        group, before = remaining & (remaining.cumsum(0) <= count), ranking.compute_progress()
        run_query_attacks(context, group, queries)
        remaining, count = remaining & ~group, 2 * count
        if not (ranking.compute_progress() > before.clamp(min=0))[group].any():
            break
    # Skipped images count as weakly attacked, which makes the result unreliable if there are many.
    context.costs.diagnostics.query_unbroken_count += int(remaining.sum())
    context.costs.diagnostics.constant_score_count += int(remaining.sum())


def _run_score_attacks(context: AuditContext, selected: Tensor, queries: int) -> None:
    """Run PGD with finite differences, then Square from the clean image and from the best point."""
    probe, config, ranking = context.probe, context.config, CandidateRanking(context)
    square_queries = max(1, min(config.max_square_queries, queries // 4))
    calibration_queries = count_calibration_queries(context, queries)
    # 8 queries are reserved for the evaluation of each run's first or last point.
    difference_queries = queries - square_queries - calibration_queries - 8
    tiling = build_tiling(probe.x.shape[1:], difference_queries // config.min_difference_steps - 1)
    tiling = tiling.to(probe.x.device)
    steps = min(config.max_difference_steps, difference_queries // (int(tiling.max()) + 2))
    has_curve = False
    if steps > 0 and not probe.classifier.is_stochastic:
        has_curve = run_difference_attacks(context, selected, tiling, steps, calibration_queries)
    refinement_queries = square_queries // 5
    context.run_attack(
        "square",
        Square(square_queries - refinement_queries, end=config.max_square_queries),
        probe.make_rows(context.select_unbroken(selected), "queries"),
    )
    if refinement_queries:
        indices = context.select_unbroken(selected)
        state = probe.make_rows(indices, "polish", start=probe.best_point[indices])
        context.run_attack(
            "square", Square(refinement_queries, begin=SCHEDULE_BEGIN, end=SCHEDULE_END), state
        )
    # Behind a curve, even differences on single values stay well short of a white-box attack.
    if has_curve or is_coarse_tiling(tiling):
        context.costs.diagnostics.coarse_tiling_count += len(context.select_unbroken(selected))
    # Scores that are constant around an image carry no more information than its label.
    context.costs.diagnostics.constant_score_count += int(
        (selected & (ranking.compute_progress() <= 0)).sum()
    )


def _run_decision_attack(context: AuditContext, selected: Tensor, queries: int) -> None:
    ball, indices = (
        require_lp_ball(context.probe.threat, "A label-only audit"),
        context.select_unbroken(selected),
    )
    # One query is reserved for the example after its projection onto the ball.
    max_queries = max(1, queries - 1)
    # RayS supports L∞ only, and no target class.
    linf_stage_id = "rays" if context.probe.criterion.target is None else "hop_skip_jump"
    stage_id = linf_stage_id if ball.norm.name == "linf" else "label_only"
    subcontext = context.fork_decision_based(indices, ball, max_queries)
    subcontext.run_attack(
        stage_id, DECISION_ATTACKS[stage_id](queries=max_queries), subcontext.make_unbroken_rows()
    )
    context.merge_subcontext(stage_id, subcontext, indices)


def count_transfer_queries(classifier: Classifier, config: AuditConfig) -> int:
    """Return the maximum number of queries per image that `run_transfer_attacks` makes to `classifier`."""
    count = len(classifier.surrogates)
    return (count + (count > 1)) * ((config.transfer_class_count + 1) * (config.transfer_steps + 1) + 1)


def run_transfer_attacks(context: AuditContext, original: Classifier) -> list[SanityCheckResult]:
    """Run PGD with each surrogate's gradient, and with that of their mean if there are several."""
    tested_count, steps = context.count_unbroken(), context.config.transfer_steps
    if not (original.surrogates and tested_count):
        return []
    surrogates = [calibrate_search_model(context, surrogate) for surrogate in original.surrogates]
    for ensemble in [[surrogate] for surrogate in surrogates] + [surrogates] * (len(surrogates) > 1):
        indices = context.probe.get_unbroken_indices()
        if not len(indices):
            break
        subcontext = context.fork(indices, classifier=_build_guided_classifier(original, ensemble))
        for random_start, class_count in ((False, context.config.transfer_class_count), (True, 1)):
            subcontext.run_attack(
                "transfer",
                SmoothedPGD(steps, random_start),
                _build_state(subcontext, ensemble[0], class_count),
                steps=steps,
            )
        context.merge_subcontext("transfer", subcontext, indices, steps=steps)
    ball, success_count = (
        require_lp_ball(context.probe.threat, "The audit"),
        tested_count - context.count_unbroken(),
    )
    return [SanityCheckResult("transfer", ball.norm.name, ball.eps, tested_count, success_count)]


def _build_guided_classifier(classifier: Classifier, ensemble: list[Classifier]) -> Classifier:
    """Return a classifier with the outputs of `classifier` and the mean gradient of `ensemble`."""

    def compute_logits(images: Tensor, smoothing: Tensor | None) -> Tensor:
        with torch.no_grad():
            output = concatenate_output(classifier.predict(images.detach().clone()))
        if not images.requires_grad:
            return output
        mean = torch.stack(
            [model.predict_for_search(images.clone(), smoothing).logits for model in ensemble]
        ).mean(0)
        return output + torch.nn.functional.pad(mean - mean.detach(), (0, output.shape[1] - mean.shape[1]))

    return replace(
        classifier, search_model=SearchModel(compute_logits), differentiable=True, access="gradients"
    )


def _build_state(context: AuditContext, surrogate: Classifier, class_count: int) -> Rows:
    """Return rows that target `class_count` classes per unbroken image. `class_count` also keys the run."""
    probe, indices = context.probe, context.probe.get_unbroken_indices()
    if probe.criterion.target is not None or not len(indices):
        state = probe.make_rows(indices, class_count)
    else:
        # The surrogate ranks the classes, since the audited model may expose labels only.
        logits = predict_in_batches(surrogate, probe.x[indices], probe.batching).logits
        state = probe.make_candidate_rows(indices, logits, class_count, class_count)
    state.smoothing = probe.x.new_ones(len(state), 2)
    return state
