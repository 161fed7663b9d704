"""How far finite differences must offset a value in L2, L1 and L0, measured from the model's scores.

In L∞ the radius answers that. In the other norms, a step that is too long misses the gradient of a smooth
model, and one that is too short misses a threshold.
"""

import math
from types import SimpleNamespace

import torch
from torch import Tensor
from torch.nn import functional

from brittle.attacks.score_based.finite_differences import DIFFERENCE_STEP_RANGE
from brittle.core.draws import derive, sample_uniform
from brittle.core.norms import L2, Linf
from brittle.core.probe import Probe
from brittle.core.rows import Rows
from brittle.core.threat import MAX_LEVEL, require_lp_ball
from brittle.evaluation.audit.context import AuditContext

IMAGE_COUNT, STEP_TILES_PER_IMAGE, CURVE_VALUE_COUNT = 8, 8, 32
# Steps grow by this factor. One is usable if it predicts the next one's differences to this relative error.
STEP_GROWTH, MAX_RELATIVE_ERROR = 2.5, 0.5
# The curve is sampled at this many levels. It is ignored if it stays this close to a straight line, and is
# constant on at most this fraction of the range.
LEVEL_COUNT, MIN_NONLINEARITY, MAX_CONSTANT_FRACTION = 65, 0.12, 0.25
# Both measurements get this fraction of an image's budget but at least `MIN_QUERIES`, from `MIN_BUDGET` on.
BUDGET_FRACTION, MIN_QUERIES, MIN_BUDGET = 1 / 32, 200, 1000
# An upper bound on one image's queries in `select_difference_step`.
STEP_QUERIES = 48


def count_calibration_queries(context: AuditContext, queries: int) -> int:
    """Return how many of an image's `queries` to reserve for the measurements: 0 if they do not apply."""
    is_linf = isinstance(require_lp_ball(context.probe.threat, "The audit").norm, Linf)
    return 0 if is_linf or queries < MIN_BUDGET else max(MIN_QUERIES, int(BUDGET_FRACTION * queries))


def select_difference_step(context: AuditContext, selected: Tensor, tiling: Tensor) -> float | None:
    """In L2, return the shortest step that rounding or noise does not dominate. None means the default."""
    ball, (min_step, max_step) = require_lp_ball(context.probe.threat, "The audit"), DIFFERENCE_STEP_RANGE
    # A perturbation's root mean square is about the scale on which the attack moves each value.
    shortest = max(min_step, ball.radius / math.sqrt(tiling.numel()) / 2)
    if not isinstance(ball.norm, L2) or shortest * STEP_GROWTH > max_step:
        return None
    steps = shortest * STEP_GROWTH ** torch.arange(math.floor(math.log(max_step / shortest, STEP_GROWTH)) + 1)
    indices = context.select_unbroken(selected)[:IMAGE_COUNT]
    x = context.probe.x[indices, None]
    sources = x + functional.pad(steps, (1, 0)).to(x).view(-1, 1, 1, 1) * (1 - 2 * (x > 0.5))
    logits = _query_tiles(context, indices, tiling, STEP_TILES_PER_IMAGE, sources)
    differences = (logits[:, :, 1:] - logits[:, :, :1]).movedim(2, 0).flatten(1)
    errors = (STEP_GROWTH * differences[:-1] - differences[1:]).norm(dim=1)
    is_usable = errors < MAX_RELATIVE_ERROR * differences[1:].norm(dim=1)
    return float(steps[int(is_usable.byte().argmax())]) if is_usable.any() else None


def measure_response_curve(context: AuditContext, selected: Tensor, queries: int) -> Tensor | None:
    """Return the cumulative change of the scores as one value goes from 0 to 1, unless it is linear.

    The result is the `curve` of a `CurvedBall`. `queries` is from `count_calibration_queries`.
    """
    indices = context.select_unbroken(selected)[:IMAGE_COUNT]
    x = context.probe.x[indices]
    levels = torch.linspace(0, 1, LEVEL_COUNT, device=x.device)
    tiling = torch.arange(x[0].numel(), device=x.device).view(x.shape[1:])
    count = min(math.ceil(CURVE_VALUE_COUNT / len(x)), (queries - STEP_QUERIES) // LEVEL_COUNT)
    sources = levels.view(-1, 1, 1, 1).expand(len(x), -1, *x.shape[1:])
    increments = _query_tiles(context, indices, tiling, count, sources).diff(dim=2).norm(dim=3).mean((0, 1))
    if not increments.any():
        return None
    curve = functional.pad(increments.cumsum(0), (1, 0)) / increments.sum()
    # Kernels round differently at each position in a batch, so a constant score is not exactly constant.
    is_staircase = (increments < 0.01 * increments.mean()).float().mean() > MAX_CONSTANT_FRACTION
    if not is_staircase and (curve - levels).abs().max() <= MIN_NONLINEARITY:
        return None
    # A level takes the value of the sample below it, so that a jump is never placed too early.
    sample_indices = torch.arange(MAX_LEVEL + 1, device=x.device) * (LEVEL_COUNT - 1) // MAX_LEVEL
    return curve[sample_indices].expand(x.shape[1], -1)


def _query_tiles(
    context: AuditContext, indices: Tensor, tiling: Tensor, count: int, sources: Tensor
) -> Tensor:
    """Copy `count` random tiles of `sources`, of shape (N, K, C, H, W), into the images, one at a time.

    Return the logits, in shape (N, count, K, classes).
    """
    outputs, tile_count = [], int(tiling.max()) + 1

    def search(probe: Probe, rows: Rows) -> None:
        assert rows.start is not None
        tiles = (sample_uniform(derive(rows.key, "tiles"), count) * tile_count).long()
        masks = tiling == tiles[:, :, None, None, None, None]
        images = rows.start[:, None].where(masks, rows.x[:, None, None])
        logits = probe.query_logits(rows, images.flatten(1, 2))[..., : probe.classifier.class_count]
        outputs.append(logits.unflatten(1, (count, -1)).nan_to_num(0, 0, 0))

    rows = context.probe.make_rows(indices, start=sources)
    context.run_attack("finite_differences", SimpleNamespace(search=search), rows)
    return torch.cat(outputs)
