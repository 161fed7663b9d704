"""The attack through a nonlinear function of each pixel, such as a soft threshold, in norms other than L∞."""

from contextlib import suppress

import torch
from torch import Tensor

from brittle.attacks.gradient.smoothed_pgd import SmoothedPGD
from brittle.core.classifier import Classifier
from brittle.core.curved_ball import CurvedBall
from brittle.core.draws import derive
from brittle.core.norms import Linf
from brittle.core.threat import LpBall, require_lp_ball
from brittle.evaluation.audit.context import (
    AuditContext,
    build_calibration_sample,
    calibrate_search_model,
    get_calibration_size,
)
from brittle.evaluation.audit.gradient_selection import build_search_classifier
from brittle.evaluation.audit.ranking import CandidateRanking, compute_progress
from brittle.evaluation.audit.successive_halving import SuccessiveHalving
from brittle.models.search import (
    PixelCurve,
    estimate_pixel_curve,
    get_search_function,
    measure_pixel_curve,
)

DESCRIPTION = "steps chosen for the model's nonlinear function of each pixel"
TRIAL_IMAGE_COUNT, TRIAL_STEPS = 8, 4
# The trial must make this multiple of the progress of smoothed PGD, which handles learned ReLU thresholds.
MIN_TRIAL_RATIO = 1.15
# Small steps along the model's own gradient, which tune the amounts that the curve's few knots round.
TUNING_STEPS, TUNING_STEP_SCALE = 10, 0.4


def select_pixel_curve(context: AuditContext, original: Classifier) -> PixelCurve | None:
    """Return the model's curve, if it has one and a trial on a few unbroken images gains from it."""
    ball = context.probe.threat
    # In L∞ only the gradient's sign matters, and an increasing curve preserves it.
    if not isinstance(ball, LpBall) or isinstance(ball.norm, Linf):
        return None
    if not context.count_unbroken() or (curve := _find_curve(context, original)) is None:
        return None
    indices = context.select_unbroken(CandidateRanking(context).sample_unbroken(TRIAL_IMAGE_COUNT))
    subcontext = _fork_curved_context(context, original, curve, indices)
    if subcontext.probe.classifier is original:
        return None
    baseline = _run_trial(context.fork(indices, classifier=calibrate_search_model(context, original)))
    return curve if _run_trial(subcontext) > MIN_TRIAL_RATIO * baseline else None


def attack_through_curve(context: AuditContext, original: Classifier, curve: PixelCurve) -> None:
    """Run successive halving on the unbroken images, with steps for `curve`."""
    probe, indices = context.probe, context.probe.get_unbroken_indices()
    subcontext = _fork_curved_context(context, original, curve, indices)
    search = SuccessiveHalving(subcontext, context.config.widen_search())
    search.run_initial_steps()
    search.run_rounds()
    context.merge_subcontext("curve_search", subcontext, indices)
    start = probe.best_point[probe.get_unbroken_indices()]
    step_scale = start.new_full((len(start),), TUNING_STEP_SCALE)
    rows = context.make_unbroken_rows(start=start, step_scale=step_scale)
    context.run_attack("curve_search", SmoothedPGD(TUNING_STEPS), rows)
    context.costs.diagnostics.gradient_approximations.append(DESCRIPTION)


def _fork_curved_context(
    context: AuditContext, original: Classifier, curve: PixelCurve, indices: Tensor
) -> AuditContext:
    ball = require_lp_ball(context.probe.threat, "The audit")
    subcontext = context.fork(indices, threat=CurvedBall(ball.norm, ball.radius, curve.values))
    sample = build_calibration_sample(subcontext, original)
    subcontext.probe.set_classifier(build_search_classifier(context, original, sample, curve.approximation))
    return subcontext


def _find_curve(context: AuditContext, original: Classifier) -> PixelCurve | None:
    probe, model = context.probe, get_search_function(original)
    # User code may raise any exception on unusual images, or when intercepted.
    with suppress(Exception):
        if curve := measure_pixel_curve(model, probe.x, probe.batching.size, original.is_stochastic):
            return curve
    if not original.differentiable:
        return None
    # Most models show no curve on the first sample. Otherwise a larger one reduces the estimate's noise.
    for multiplier in (1, 8):
        count = multiplier * get_calibration_size(probe.x, context.config)
        copies, curve = torch.arange(count, device=probe.x.device), None
        context.costs.record_stage("gradient_diagnostics", forward=count, backward=count)
        x, keys = probe.x[copies % len(probe.x)], probe.keys[copies % len(probe.x)]
        with suppress(Exception):
            curve = estimate_pixel_curve(model, x, derive(keys, "curve", copies), probe.batching.size)
        if curve is None:
            break
    return curve


def _run_trial(subcontext: AuditContext) -> float:
    smoothing = subcontext.probe.x.new_ones(len(subcontext.probe.x), 2)
    rows = subcontext.make_unbroken_rows("curve trial", smoothing=smoothing)
    subcontext.run_attack("gradient_diagnostics", SmoothedPGD(TRIAL_STEPS), rows)
    return float(compute_progress(subcontext).mean())
