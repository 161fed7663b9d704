"""PGD on finite-difference gradient estimates, for models that return logits but no gradients."""

import math
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from brittle.attacks.base import evaluate_final_point
from brittle.attacks.losses import compute_class_loss, compute_joint_loss
from brittle.core.classifier import ModelOutput, concatenate_output
from brittle.core.criterion import gather_class_logits
from brittle.core.curved_ball import CurvedBall
from brittle.core.norms import L2, sum_per_sample
from brittle.core.probe import Loss, Probe
from brittle.core.rows import Rows
from brittle.core.threat import MAX_LEVEL, require_lp_ball

# By default the difference step is `eps` clamped to this range, which spans quantization steps and plateaus.
DIFFERENCE_STEP_RANGE = (2 / MAX_LEVEL, 0.3)
# The maximum number of candidates from which each step selects one.
MAX_CANDIDATES = 12
# A value is offset to its clean one if that moves it this far along a pixel curve.
MIN_CURVE_STEP = 0.1


def build_tiling(shape: torch.Size, max_tiles: int) -> Tensor:
    """Divide each channel of `shape` into square tiles. Return each value's tile index, below `max_tiles`."""
    channels, height, width = shape
    side = 1
    while channels * math.ceil(height / side) * math.ceil(width / side) > max_tiles and side < max(
        height, width
    ):
        side += 1
    tile_row, tile_column = torch.arange(height) // side, torch.arange(width) // side
    index_in_channel = tile_row[:, None] * (tile_column[-1] + 1) + tile_column
    return torch.arange(channels).view(-1, 1, 1) * (index_in_channel[-1, -1] + 1) + index_in_channel


def is_coarse_tiling(tiling: Tensor) -> bool:
    """Return whether some tile of `tiling` holds more than one value."""
    return int(tiling.max()) + 1 < tiling.numel()


@dataclass(frozen=True)
class FiniteDifferencePGD:
    """Each step makes one query per tile, which estimates the derivatives of all logits together.

    It reads the optional `rows.start`.
    """

    steps: int
    # From `build_tiling`, on the images' device.
    tiling: Tensor
    step_scale: float = 1.0
    difference_step: float | None = None

    def search(self, probe: Probe, rows: Rows) -> None:
        # Counting the tiles synchronizes with the device, so it precedes the steps.
        threat, tile_count = probe.threat, len(self._tile_sizes)
        rows.point = rows.x if rows.start is None else rows.start
        rows.direction = torch.zeros_like(rows.x)
        for step in probe.steps(rows, self.steps):
            output = probe.scores(rows, rows.point).output
            jacobian = self._estimate_jacobian(probe, rows, output, tile_count)
            if rows.criterion.target is None:
                rows.candidate_index = self._select_candidate(probe, rows, output, jacobian)
            gradient = self._compute_loss_gradient(probe, rows, output, jacobian)
            rows.direction = L2().normalize(gradient).lerp(rows.direction, 0.3)
            step_fraction = self.step_scale * 0.5 * (1.05 + math.cos(math.pi * step / self.steps))
            if step == 0 and rows.start is None:
                rows.point = threat.maximize_linear(rows.x, gradient)
            else:
                rows.point = threat.take_step(rows.x, rows.point, rows.direction, step_fraction)
        evaluate_final_point(probe, rows)

    def _compute_offsets(self, probe: Probe, rows: Rows) -> tuple[Tensor, Tensor]:
        """Return the point with every tile offset, and the signed steps, of shape (N, tiles)."""
        tiling, (min_step, max_step) = self.tiling, DIFFERENCE_STEP_RANGE
        eps = require_lp_ball(probe.threat, "Finite differences").eps
        step_size = self.difference_step or min(max(eps, min_step), max_step)
        # Each tile is offset towards the clean image or, if it is unchanged, towards 0.5.
        preferred = (rows.x - rows.point + 1e-3 * step_size * (0.5 - rows.point)).flatten(1)
        signs = preferred.new_zeros(len(rows), len(self._tile_sizes))
        signs = signs.index_add_(1, tiling.flatten(), preferred).sign_()
        steps = signs.masked_fill_(signs == 0, 1) * step_size
        return (rows.point + steps[:, tiling]).clamp_(0, 1), steps

    def _compute_change(self, probe: Probe, start: Tensor, end: Tensor) -> Tensor:
        """Return `end - start` in the coordinates of the gradient."""
        return end - start

    def _estimate_jacobian(self, probe: Probe, rows: Rows, output: ModelOutput, tile_count: int) -> Tensor:
        """Return each output's derivative with respect to each tile, of shape (N, tiles, outputs)."""
        tiling, (offset_point, steps) = self.tiling, self._compute_offsets(probe, rows)
        tile_indices = torch.arange(tile_count, device=tiling.device).view(-1, 1, 1, 1)
        offset, start = (offset_point - rows.point)[:, None], rows.point[:, None]
        outputs = [
            probe.query_logits(rows, torch.addcmul(start, offset, (tiling == indices).float()))
            for indices in tile_indices.split(max(1, 4 * probe.batching.size // len(rows)))
        ]
        differences = torch.cat(outputs, 1) - concatenate_output(output)[:, None]
        return differences.nan_to_num_(0, 0, 0) / steps[..., None]

    @cached_property
    def _tile_sizes(self) -> Tensor:
        return self.tiling.flatten().bincount()

    def _expand_tiles(self, tile_gradient: Tensor) -> Tensor:
        return (tile_gradient / self._tile_sizes)[:, self.tiling]

    def _select_candidate(self, probe: Probe, rows: Rows, output: ModelOutput, jacobian: Tensor) -> Tensor:
        """Return the class whose linearized margin has the largest maximum within the threat model."""
        margins = rows.criterion.compute_candidate_margins(output)
        margins, classes = margins.topk(min(MAX_CANDIDATES, margins.shape[1] - 1))
        for column, candidate in enumerate(classes.T):
            candidate_rows = Rows(criterion=rows.criterion, candidate_index=candidate)
            gradient = self._compute_loss_gradient(
                probe, candidate_rows, output, jacobian, compute_class_loss
            )
            optimum = probe.threat.maximize_linear(rows.x, gradient)
            change = self._compute_change(probe, rows.point, optimum)
            margins[:, column] += sum_per_sample(gradient * change).flatten()
        return gather_class_logits(classes, margins.argmax(1))

    def _compute_loss_gradient(
        self, probe: Probe, rows: Rows, output: ModelOutput, jacobian: Tensor, loss: Loss = compute_joint_loss
    ) -> Tensor:
        with torch.enable_grad():
            values = concatenate_output(output).clone().requires_grad_()
            total_loss = loss(probe.classifier.split_output(values), rows).sum()
            (output_gradient,) = torch.autograd.grad(total_loss, values)
        return self._expand_tiles((jacobian @ output_gradient[..., None])[..., 0])


@dataclass(frozen=True)
class CurveDifferencePGD(FiniteDifferencePGD):
    """Takes each difference across the pixel curve of a `CurvedBall`. Every tile must be a single value."""

    def _compute_offsets(self, probe: Probe, rows: Rows) -> tuple[Tensor, Tensor]:
        # The curve rises from 0 to 1, so this is its farther end.
        end = (self._compute_change(probe, torch.zeros_like(rows.point), rows.point) < 0.5).to(rows.point)
        is_changed = self._compute_change(probe, rows.point, rows.x).abs() > MIN_CURVE_STEP
        offset_point = rows.x.where(is_changed, end)
        return offset_point, self._compute_change(probe, rows.point, offset_point).flatten(1)

    def _compute_change(self, probe: Probe, start: Tensor, end: Tensor) -> Tensor:
        assert isinstance(probe.threat, CurvedBall)
        return probe.threat.apply_curve(end) - probe.threat.apply_curve(start)
