"""An Lp ball whose steps account for a nonlinear function that the model applies to each pixel.

Behind a soft threshold, a small change of a pixel does nothing and a large one does a lot. The gradient is
exact but local, so PGD in L2, L1 or L0 spends its budget on the wrong pixels and passes every check.
"""

from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import pad

from brittle.core.draws import sample_normal
from brittle.core.norms import TINY, Linf, Radius, broadcast_per_sample, sum_per_sample
from brittle.core.threat import MAX_LEVEL, LpBall, from_levels, to_levels

# A changed pixel moves to black, white or one of this many levels, which are dense where the curve is steep.
KNOT_COUNT = 10
# The range of the Lagrange multiplier below the largest gain per unit of cost.
MULTIPLIER_RANGE = 1e-4
# The weight of the gradient against the current perturbation, for a step of the whole radius.
STEP_GAIN = 6.0
MAX_OVERSHOOT = 1.25


@dataclass(frozen=True)
class CurvedBall(LpBall):
    """Its gradients must be taken with respect to the curve's output."""

    # Shape (channels, 256): the curve at each 8-bit level, with a range of 1.
    curve: Tensor = field(compare=False)
    # The bisection steps for the multiplier. With 9, gains within 2% are taken or dropped together.
    multiplier_steps: int = 9

    def maximize_linear(self, x: Tensor, gradient: Tensor) -> Tensor:
        """Solve the multiple-choice knapsack problem by its Lagrangian relaxation."""
        levels = self._knot_levels[:, None, :, None, None].expand(-1, *x.shape)
        knots = from_levels(levels.to(x))
        gains = (self.apply_curve(knots) - self.apply_curve(x)) * gradient
        changes = (knots - x).abs_()
        costs = changes**self.norm.order if self.norm.order else changes.sign()
        budget = self.eps ** (self.norm.order or 1)
        gains.masked_fill_(costs > budget, 0)

        def select_knots(multiplier: Tensor) -> tuple[Tensor, Tensor]:
            profit, indices = torch.addcmul(gains, costs, multiplier, value=-1).max(0, keepdim=True)
            return indices, profit[0] > 0

        high = (gains / costs.clamp(min=TINY)).amax((0, 2, 3, 4)).view(-1, 1, 1, 1).clamp_(min=TINY)
        low = high * MULTIPLIER_RANGE
        for _ in range(self.multiplier_steps):
            midpoint = low.sqrt() * high.sqrt()
            indices, is_changed = select_knots(midpoint)
            exceeds_budget = sum_per_sample(costs.gather(0, indices)[0] * is_changed) > budget
            low, high = midpoint.where(exceeds_budget, low), high.where(exceeds_budget, midpoint)
        # Shrinking an infeasible solution could leave every pixel just short of a threshold.
        indices, is_changed = select_knots(high)
        delta = (knots.gather(0, indices)[0] - x) * is_changed
        # The budget that is too small for another pixel moves the others further along the curve.
        scale = (self.eps / self.norm.compute_norm(delta).clamp(min=TINY)).clamp_(1, MAX_OVERSHOOT)
        return self.project(x, x + delta * broadcast_per_sample(scale))

    def take_step(self, x: Tensor, point: Tensor, gradient: Tensor, step_fraction: Radius) -> Tensor:
        change = Linf().normalize(self.apply_curve(point) - self.apply_curve(x))
        step = Linf().normalize(gradient) * (STEP_GAIN * step_fraction)
        return self.maximize_linear(x, change + step)

    def corner(self, x: Tensor, keys: Tensor) -> Tensor:
        return self.maximize_linear(x, sample_normal(keys, *x.shape[1:]))

    def apply_curve(self, images: Tensor) -> Tensor:
        channels = torch.arange(len(self.curve), device=images.device).view(-1, 1, 1)
        return self.curve[channels, to_levels(images).long()]

    @cached_property
    def _knot_levels(self) -> Tensor:
        """Levels of shape (knots, channels), at equal distances along each curve's total variation."""
        variation = self.curve.diff(prepend=self.curve[:, :1]).abs().cumsum(1)
        fractions = torch.linspace(0.02, 0.98, KNOT_COUNT, device=variation.device)
        levels = torch.searchsorted(variation, fractions * variation[:, -1:]).T
        # The lower half takes the level before, so that a jump has a knot on each side.
        levels = (levels - (fractions < 0.5).long()[:, None]).clamp_(0, MAX_LEVEL)
        # Behind a blur, a single pixel must pass the threshold by far.
        return pad(pad(levels, (0, 0, 1, 0)), (0, 0, 0, 1), value=MAX_LEVEL)
