"""PGD with finite differences: as the check of an approximate gradient, and in place of a missing one."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from brittle.attacks.score_based.finite_differences import (
    CurveDifferencePGD,
    FiniteDifferencePGD,
    build_tiling,
    is_coarse_tiling,
)
from brittle.core.curved_ball import CurvedBall
from brittle.core.threat import require_lp_ball
from brittle.evaluation.audit.allocation import allocate_runs
from brittle.evaluation.audit.context import AuditContext
from brittle.evaluation.audit.difference_calibration import (
    measure_response_curve,
    select_difference_step,
)
from brittle.evaluation.audit.ranking import CandidateRanking, select_lowest


def run_finite_difference_search(context: AuditContext, queries: int) -> Tensor:
    """If finite differences outperform the gradient, continue with them. Return a mask of their images."""
    probe, config, ranking = context.probe, context.config, CandidateRanking(context)
    if probe.classifier.is_stochastic or not context.count_unbroken():
        return torch.zeros_like(context.is_broken)
    check_tiling = build_tiling(probe.x.shape[1:], config.difference_check_tile_count).to(probe.x.device)
    difference_step = select_difference_step(context, ~context.is_broken, check_tiling)
    if not _improves_best_points(context, FiniteDifferencePGD(1, check_tiling, 0.7, difference_step)):
        return torch.zeros_like(context.is_broken)
    tiling = build_tiling(probe.x.shape[1:], queries // config.min_difference_steps - 1).to(probe.x.device)
    attack = FiniteDifferencePGD(config.difference_run_steps, tiling, 0.8, difference_step)
    max_runs = queries // (attack.steps * (int(tiling.max()) + 2) + 1)
    budget = replace(config.difference_budget, max_runs=min(max_runs, config.difference_budget.max_runs))

    def run_attack(selected: Tensor) -> None:
        indices = context.select_unbroken(selected)
        context.run_attack(
            "finite_differences", attack, probe.make_rows(indices, start=probe.best_point[indices])
        )

    # The smallest margins have had the longest gradient runs, so a random sample also measures the gain.
    margins, sampled = (
        ranking.compute_image_margins(),
        ranking.sample_unbroken(config.difference_check_image_count),
    )
    run_attack(sampled)
    gain = float((margins - ranking.compute_image_margins().nan_to_num(posinf=0)).where(sampled, 0.0).max())
    margins = ranking.compute_image_margins()
    min_gain = float(margins.where(select_lowest(margins, budget.initial_image_count), 0.0).max())
    max_gain = max(budget.gain_multiplier * gain, min_gain + 1e-6)
    attacked = sampled | (allocate_runs(ranking, run_attack, budget, margins, max_gain) > 0)
    if is_coarse_tiling(tiling):
        context.costs.diagnostics.coarse_tiling_count += context.count_unbroken()
        return torch.ones_like(attacked)
    return attacked


def _improves_best_points(context: AuditContext, attack: FiniteDifferencePGD) -> bool:
    """Return whether `attack` clearly improves on the gradient attacks' best points.

    An approximate gradient can be inaccurate and still outperform Square, so it needs this stricter check.
    """
    probe, config, ranking = context.probe, context.config, CandidateRanking(context)
    # The images with the smallest margins have had the longest gradient runs.
    selected = select_lowest(ranking.compute_image_margins(), config.difference_check_image_count)
    indices, before = selected.nonzero()[:, 0], ranking.compute_progress()[selected]
    context.run_attack(
        "finite_differences", attack, probe.make_rows(indices, start=probe.best_point[indices])
    )
    after = ranking.compute_progress()[selected]
    # Near the boundary, closing half of the remaining margin is a clear gain too.
    limit = torch.minimum(config.difference_check_ratio * before + 0.01, (1 + before) / 2)
    return bool(((after == 1) | (after > limit.maximum(before + 0.01))).any())


def run_difference_attacks(
    context: AuditContext, selected: Tensor, tiling: Tensor, steps: int, calibration_queries: int
) -> bool:
    """Spend a third of the `steps` on every image, a third on any pixel curve, and the rest on small margins.

    Return whether the scores follow such a curve.
    """
    probe, config, third = context.probe, context.config, math.ceil(steps / 3)
    difference_step = select_difference_step(context, selected, tiling) if calibration_queries else None
    can_follow_curve = calibration_queries and steps > 2 * third and not is_coarse_tiling(tiling)
    curve = measure_response_curve(context, selected, calibration_queries) if can_follow_curve else None
    attack = FiniteDifferencePGD(third, tiling, difference_step=difference_step)
    context.run_attack("finite_differences", attack, probe.make_rows(context.select_unbroken(selected)))
    if curve is not None and len(context.select_unbroken(selected)):
        ball, indices = require_lp_ball(probe.threat, "The audit"), context.select_unbroken(selected)
        # There are too few steps for restarts to make up for an imprecise one.
        curved_ball = CurvedBall(ball.norm, ball.radius, curve, multiplier_steps=20)
        subcontext = context.fork(indices, threat=curved_ball)
        subcontext.run_attack(
            "curve_search", CurveDifferencePGD(third, tiling), subcontext.make_unbroken_rows()
        )
        context.merge_subcontext("curve_search", subcontext, indices)
        steps -= third
    is_near = CandidateRanking(context).compute_image_margins() < config.max_difference_margin
    indices = context.select_unbroken(selected & is_near)
    context.run_attack(
        "finite_differences",
        replace(attack, steps=steps - third, step_scale=0.8),
        probe.make_rows(indices, start=probe.best_point[indices]),
    )
    return curve is not None
