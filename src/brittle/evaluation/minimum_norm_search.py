"""The search behind `MinDistance`: successive halving over classes, with the audit's gradient selection."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import Tensor

from brittle.attacks.minimum_norm.min_distance import MinDistance, MinimumNormAscent, MinimumNormResults
from brittle.core.classifier import Classifier, average_outputs
from brittle.core.distance_probe import DistanceProbe
from brittle.core.draws import derive
from brittle.core.norms import L2, TINY, Linf, broadcast_per_sample
from brittle.core.probe import Probe
from brittle.core.rows import Rows
from brittle.core.threat import LpBall
from brittle.core.verifier import MAJORITY_SAMPLE_COUNT, predict_repeatedly
from brittle.evaluation.audit.config import AuditConfig
from brittle.evaluation.audit.context import AuditContext, get_calibration_size
from brittle.evaluation.audit.curve_search import attack_through_curve, select_pixel_curve
from brittle.evaluation.audit.gradient_selection import (
    TRUE_GRADIENT,
    GradientStrategy,
    select_gradient_strategies,
)
from brittle.models.search import PixelCurve, build_search_model

# These estimate the distance to the boundary. The first uses unsmoothed gradients, which can overestimate it
# tenfold, so the search model is calibrated again after the second.
INITIAL_RUNS = (MinimumNormAscent(4, max_radius_change=1.0), MinimumNormAscent(10, max_radius_change=1.5))
SMOOTHING_VALUES, SMOOTHING_TRIAL_IMAGE_COUNT, SMOOTHING_TRIAL = (1.0, 2.8, 8.0), 14, MinimumNormAscent(7)
# For each round: the maximum classes per image, and their maximum distance relative to the nearest class.
SHORT_ROUND_LIMITS, FINAL_ROUND_LIMITS = (4, 1.6), (2, 1.15)
# Restarts from random points for images that still have no example.
RESTART_COUNT = 3
# Masking inflates the distances from which the radius for gradient selection is estimated, so the selection
# is repeated after each new strategy has run.
MAX_SELECTION_ROUNDS, SELECTION_IMAGE_COUNT = 3, 32
# That radius is a fraction of the median distance or, without any example, of the input space's diameter.
MEDIAN_FRACTION, DIAMETER_FRACTION = 0.5, 1 / 32
# The trial of a pixel curve needs a radius that covers several pixels.
CURVE_MEDIAN_FRACTION = 0.9
# The radii of the search through it: their range, in multiples of the trial's radius, and their ratio.
MIN_CURVE_RADIUS_RATIO, MAX_CURVE_RADIUS_RATIO, CURVE_RADIUS_DECAY = 0.01, 2.5, 0.85
SHRINK_STEPS = 8
# Each of the many radii gets a single pass through the rounds.
AUDIT_CONFIG = AuditConfig(max_failed_repeats=0)


def find_minimum_perturbation(probe: DistanceProbe, attack: MinDistance) -> None:
    """Store each image's nearest verified example in `probe`. Images on which the search fails get none."""
    original, tried_ids = probe.classifier, {TRUE_GRADIENT}
    state = probe.make_rows(_get_unfinished_indices(probe)).view_as(MinimumNormResults)
    _run_successive_halving(probe, attack, original, GradientStrategy(TRUE_GRADIENT, original), state)
    _search_through_curve(probe, original)
    for _ in range(MAX_SELECTION_ROUNDS):
        if not len(indices := _get_unfinished_indices(probe)):
            return
        radius = _estimate_selection_radius(probe, indices)
        with _open_audit_context(probe, original, _sample_indices(indices), radius) as context:
            strategies = select_gradient_strategies(context, original)
        if not (strategies := [strategy for strategy in strategies if strategy.id not in tried_ids]):
            return
        for strategy in strategies:
            tried_ids.add(strategy.id)
            state = probe.make_rows(_get_unfinished_indices(probe), strategy.id).view_as(MinimumNormResults)
            state.radius = probe.distance[state.image_index].div(2).nan_to_num_(posinf=radius)
            _run_successive_halving(probe, attack, original, strategy, state)


def _get_unfinished_indices(probe: DistanceProbe) -> Tensor:
    return (probe.distance > probe.stop_distance).nonzero()[:, 0]


def _estimate_selection_radius(
    probe: DistanceProbe, indices: Tensor, fraction: float = MEDIAN_FRACTION
) -> float:
    """Return a radius at which most images are robust, since broken images do not test a gradient."""
    median, diameter = (
        float(probe.distance[indices].median()),
        probe.norm.compute_diameter(probe.x[0].numel()),
    )
    radius = fraction * median if median < math.inf else DIAMETER_FRACTION * diameter
    return math.ceil(radius) if probe.norm.resolution else radius


@contextmanager
def _open_audit_context(
    probe: DistanceProbe, original: Classifier, indices: Tensor, radius: float
) -> Iterator[AuditContext]:
    """Yield an audit of the images `indices` at `radius`, and then charge its cost to `probe`."""
    x, ball = probe.x[indices], LpBall(probe.norm, radius)
    bounded = Probe(
        original, ball, probe.criterion.select(indices), x, probe.keys[indices], probe.batching, probe.on_step
    )
    bounded.require_full_margin = original.is_stochastic
    outputs = predict_repeatedly(original, x, probe.batching, MAJORITY_SAMPLE_COUNT)
    context = AuditContext(bounded, average_outputs(outputs).logits, config=AUDIT_CONFIG)
    yield context
    stages = context.costs.stages
    probe.forward_count[indices] += len(outputs) + sum(stage.forward for stage in stages) // len(indices)
    probe.backward_count[indices] += sum(stage.backward for stage in stages) // len(indices)


def _sample_indices(indices: Tensor) -> Tensor:
    return indices[_get_even_indices(len(indices), SELECTION_IMAGE_COUNT, indices.device)]


def _search_through_curve(probe: DistanceProbe, original: Classifier) -> None:
    """If the model has a pixel curve, run the audit's attack through it at decreasing radii."""
    if (
        isinstance(probe.norm, Linf)
        or original.detector
        or not len(indices := _get_unfinished_indices(probe))
    ):
        return
    trial_radius = _estimate_selection_radius(probe, indices, CURVE_MEDIAN_FRACTION)
    with _open_audit_context(probe, original, _sample_indices(indices), trial_radius) as context:
        curve = select_pixel_curve(context, original)
    if curve is None:
        return
    radius, has_success = MAX_CURVE_RADIUS_RATIO * trial_radius, True
    while radius > (MIN_CURVE_RADIUS_RATIO if has_success else 1) * trial_radius:
        radius = CURVE_RADIUS_DECAY * radius
        radius = math.floor(radius) if probe.norm.resolution else radius
        has_success = radius > 0 and _attack_at_radius(probe, original, curve, radius)


def _attack_at_radius(probe: DistanceProbe, original: Classifier, curve: PixelCurve, radius: float) -> bool:
    """Attack the images whose distance exceeds `radius`. Return whether any attack succeeded."""
    if not len(indices := (probe.distance > max(radius, probe.stop_distance)).nonzero()[:, 0]):
        return False
    with _open_audit_context(probe, original, indices, radius) as context:
        attack_through_curve(context, original, curve)
    rows = probe.make_rows(indices[context.is_broken], start=context.probe.best_point[context.is_broken])
    probe.run_attack(_ShrinkPerturbation(), rows)
    return bool(context.is_broken.any())


class _ShrinkPerturbation:
    """Bisects the scale of an adversarial perturbation, down to the next radius of the search."""

    def search(self, probe: Probe, rows: Rows) -> None:
        rows.step_scale = torch.ones_like(rows.margin_tolerance)
        for step in probe.steps(rows, SHRINK_STEPS):
            assert rows.start is not None
            point = rows.x.lerp(rows.start, broadcast_per_sample(rows.step_scale))
            is_adversarial = probe.scores(rows, point).margin > rows.margin_tolerance
            change = (1 - CURVE_RADIUS_DECAY) / 2**step
            rows.step_scale = (rows.step_scale + torch.where(is_adversarial, -change, change)).clamp_(max=1)


def _run_successive_halving(
    probe: DistanceProbe,
    attack: MinDistance,
    original: Classifier,
    strategy: GradientStrategy,
    state: MinimumNormResults,
) -> None:
    probe.set_classifier(strategy.classifier)
    for initial_run in INITIAL_RUNS:
        state = _run_ascent(probe, state, initial_run)
        if not _has_moved(probe, state).any():
            return
        state = _calibrate_search_model(probe, original, strategy, state)
    state.smoothing = state.smoothing * _select_smoothing(probe, state)
    short_run = MinimumNormAscent(math.ceil(attack.steps / 5), step_scale=0.8)
    final_run = MinimumNormAscent(attack.steps, step_scale=0.7, refine_boundary=True)
    if probe.criterion.target is None:
        state = _run_ascent(probe, _expand_candidates(probe, state, attack.classes), MinimumNormAscent(1))
        state = _run_ascent(probe, _select_nearest(state, *SHORT_ROUND_LIMITS), short_run)
        state = _select_nearest(state, *FINAL_ROUND_LIMITS)
    else:
        # A target must overtake every other class, so it gets the steps of the class selection too.
        state = _run_ascent(
            probe, _run_ascent(probe, state, short_run), replace(final_run, refine_boundary=False)
        )
    if probe.classifier.detector is not None:
        # Neither setting of `blend_detector_gradient` is better on every detector.
        _run_ascent(probe, state, replace(final_run, blend_detector_gradient=False))
    state = _select_nearest(_run_ascent(probe, state, final_run), 1)
    # A search that shrinks the radius can miss a nearer boundary that a search growing from inside reaches.
    inside = MinimumNormResults(
        image_index=state.image_index, key=state.key, radius=state.radius / 2, smoothing=state.smoothing
    )
    _run_ascent(probe, inside, replace(final_run, steps=math.ceil(attack.steps * 0.4)))
    _restart_failed(probe, state, replace(final_run, steps=2 * attack.steps))


def _run_ascent(
    probe: DistanceProbe, state: MinimumNormResults, ascent: MinimumNormAscent
) -> MinimumNormResults:
    """Run `ascent`. Return the state from which to continue, without images within `probe.stop_distance`."""
    state.result_index = torch.arange(len(state), device=probe.x.device)
    results = state[:]
    results.start = probe.x[state.image_index]
    results.radius, results.clean_margin = probe.x.new_zeros(2, len(state))
    probe.run_attack(replace(ascent, results=results), state)
    # A row that stopped early on a candidate that the verifier then rejected has radius 0 and is dropped.
    return results[
        ((probe.distance[state.image_index] > probe.stop_distance) & (results.radius > 0)).nonzero()[:, 0]
    ]


def _has_moved(probe: DistanceProbe, state: MinimumNormResults) -> Tensor:
    return (state.start != probe.x[state.image_index]).flatten(1).any(1)


def _get_even_indices(length: int, count: int, device: torch.device) -> Tensor:
    """Return up to `count` evenly spaced indices below `length`."""
    return torch.arange(min(count, length), device=device) * length // min(count, length)


def _calibrate_search_model(
    probe: DistanceProbe, original: Classifier, strategy: GradientStrategy, state: MinimumNormResults
) -> MinimumNormResults:
    """Calibrate the search model to the current perturbations. Return new rows with per-row smoothing."""
    sample = state[
        _get_even_indices(len(state), get_calibration_size(probe.x, AuditConfig()), probe.x.device)
    ]
    x = probe.x[sample.image_index]
    noisy = probe.norm.sample_boundary(
        x, derive(sample.key, "calibration"), broadcast_per_sample(sample.radius)
    )
    clean, perturbed = torch.cat([x, x]), torch.cat([sample.start, noisy])
    classifier = build_search_model(original, clean, perturbed, strategy.approximation)
    selected = strategy.classifier.search_model
    if classifier.search_model and selected and selected.jitter:
        search_model = replace(
            classifier.search_model, pass_count=selected.pass_count, jitter=selected.jitter
        )
        classifier = replace(classifier, search_model=search_model)
    probe.set_classifier(classifier)
    # The original and the search model both evaluate the clean and the perturbed sample, to check agreement.
    probe.forward_count[sample.image_index] += 8
    rms_size = L2().compute_norm(perturbed - clean).square().mean().sqrt().clamp(min=TINY)
    sizes = L2().compute_norm(state.start - probe.x[state.image_index])
    smoothing = (sizes / rms_size).where(sizes > 0, 1).sqrt()[:, None].expand(-1, 2)
    return MinimumNormResults(
        image_index=state.image_index, key=state.key, radius=state.radius, smoothing=smoothing
    )


def _select_smoothing(probe: DistanceProbe, state: MinimumNormResults) -> float:
    """Return the best of `SMOOTHING_VALUES` on a few images. It varies widely between models and norms."""
    if not (probe.classifier.search_model and probe.classifier.search_model.supports_smoothing):
        return 0.0
    indices, value_count = (
        _get_even_indices(len(state), SMOOTHING_TRIAL_IMAGE_COUNT, probe.x.device),
        len(SMOOTHING_VALUES),
    )
    trial = state[indices.repeat_interleave(value_count)]
    value_indices = torch.arange(len(trial), device=probe.x.device) % value_count
    trial.smoothing = trial.smoothing * probe.x.new_tensor(SMOOTHING_VALUES)[value_indices, None]
    trial = _run_ascent(probe, trial, SMOOTHING_TRIAL)
    scores = [
        trial.radius[trial.result_index % value_count == index].log().sum() for index in range(value_count)
    ]
    return SMOOTHING_VALUES[int(torch.stack(scores).argmin())]


def _expand_candidates(
    probe: DistanceProbe, state: MinimumNormResults, class_count: int
) -> MinimumNormResults:
    """Return one row for each of the `class_count` classes with the best margins so far, per image."""
    top = probe.best_candidate_margins[state.image_index].topk(
        min(class_count, probe.classifier.class_count - 1)
    )
    row_indices, ranks = (top.values > -math.inf).nonzero().unbind(1)
    state = state[row_indices]
    state.candidate_index = top.indices[row_indices, ranks]
    state.radius = torch.minimum(state.radius, probe.distance[state.image_index])
    return state


def _select_nearest(state: MinimumNormResults, count: int, max_ratio: float = math.inf) -> MinimumNormResults:
    """Keep each image's `count` rows of smallest radius, up to `max_ratio` times its smallest radius."""
    order = state.radius.argsort(stable=True)
    state = state[order[state.image_index[order].argsort(stable=True)]]
    first = torch.searchsorted(state.image_index, state.image_index)
    rank = torch.arange(len(state), device=first.device) - first
    return state[((rank < count) & (state.radius <= max_ratio * state.radius[first])).nonzero()[:, 0]]


def _restart_failed(probe: DistanceProbe, state: MinimumNormResults, ascent: MinimumNormAscent) -> None:
    """Restart the images without an example from random points, doubling the radius each time."""
    # An image with a zero gradient is skipped: a random success would report a misleadingly large distance.
    state = state[_has_moved(probe, state).nonzero()[:, 0]]
    for restart_index in range(RESTART_COUNT):
        state = state[(~probe.verification.is_adversarial[state.image_index]).nonzero()[:, 0]]
        if not len(state):
            return
        x, keys = probe.x[state.image_index], derive(state.key, "rescue", restart_index)
        state.radius = (2 * state.radius).clamp_(max=probe.norm.compute_diameter(x[0].numel()))
        state.start = probe.norm.sample_boundary(x, keys, broadcast_per_sample(state.radius / 2))
        state = _run_ascent(probe, state, ascent)
