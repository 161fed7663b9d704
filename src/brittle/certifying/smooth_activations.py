"""Smooth activation functions, and the intervals and lines that bound them."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

SAMPLE_COUNT = 24
TANGENT_SEARCH_STEPS = 3
# A narrower interval is widened to this fraction of 1 + |z|, since its slopes would be rounding noise.
MIN_RELATIVE_WIDTH = 2**-8
# The error of evaluating a function or a line at z, in any runtime, as a fraction of 1 + |z|.
EVALUATION_ERROR = 2**-19


@dataclass(frozen=True)
class SmoothActivation:
    """A function with a continuous derivative, which decreases up to `minimizer` and increases after it."""

    function: Callable[[Tensor], Tensor]
    # |f''(z)| ≤ `max_curvature` × exp(-|z| / 2) everywhere.
    max_curvature: float
    minimizer: float = -math.inf

    def compute_range(self, lower: Tensor, upper: Tensor) -> tuple[Tensor, Tensor]:
        """Return bounds on the function over each interval from `lower` to `upper`."""
        lowest = self.function(lower.clamp(min=self.minimizer).minimum(upper))
        highest = torch.maximum(self.function(lower), self.function(upper))
        error = EVALUATION_ERROR * (1 + torch.maximum(-lower, upper))
        return lowest - error, highest + error

    def compute_lines(self, lower: Tensor, upper: Tensor) -> tuple[Tensor, Tensor]:
        """Return the slopes and intercepts of a line below, and one above, the function on each interval.

        Both results have a new first axis of length 2. The lines enclose close to the least possible area.
        """
        magnitude = 1 + torch.maximum(-lower, upper)
        padding = (MIN_RELATIVE_WIDTH * magnitude - (upper - lower)).relu_() / 2
        lower, upper = (lower - padding)[..., None], (upper + padding)[..., None]
        # The samples are densest near zero, where the curvature is.
        fractions = torch.linspace(0, 1, SAMPLE_COUNT, device=lower.device)[1:-1]
        points = torch.cat([lower, lower.asinh().lerp(upper.asinh(), fractions).sinh_(), upper], -1)
        left, right = points[..., :-1], points[..., 1:]
        # The function is within max |f''| × width² / 8 of its chord between two samples.
        distance = torch.maximum(left, -right).relu_()
        deviation = (right - left).square_().mul_(distance.mul_(-0.5).exp_()).mul_(self.max_curvature / 8)
        deviation = torch.maximum(F.pad(deviation, (1, 0)), F.pad(deviation, (0, 1)))
        values, signs = self.function(points), lower.new_tensor([-1, 1]).view(2, *[1] * magnitude.ndim)
        # The lower line is the negated upper line of the negated function.
        heights = signs[..., None] * values + deviation
        slopes = _find_envelope_slope(points.expand_as(heights), heights, (lower + upper) / 2)
        intercepts = (heights - slopes * points).amax(-1) + EVALUATION_ERROR * magnitude
        return signs * slopes[..., 0], signs * intercepts


def _find_envelope_slope(points: Tensor, heights: Tensor, middle: Tensor) -> Tensor:
    """Return the slope at `middle` of the concave envelope of the samples. Any slope would be sound."""
    is_left = points < middle
    index = torch.zeros_like(is_left[..., :1], dtype=torch.long)
    for _ in range(TANGENT_SEARCH_STEPS):
        for sign, is_same_side in ((1, is_left), (-1, ~is_left)):
            chords = (heights - heights.gather(-1, index)) / (points - points.gather(-1, index))
            slope, index = (sign * chords).masked_fill_(is_same_side, -math.inf).max(-1, keepdim=True)
    return -slope


SMOOTH_ACTIVATIONS = {
    "elu": SmoothActivation(F.elu, 1.0),
    "gelu": SmoothActivation(F.gelu, 0.9, -0.7517915),
    "gelu_tanh": SmoothActivation(partial(F.gelu, approximate="tanh"), 0.9, -0.7524614),
    "mish": SmoothActivation(F.mish, 0.8, -1.1924312),
    "sigmoid": SmoothActivation(torch.sigmoid, 0.25),
    "silu": SmoothActivation(F.silu, 0.6, -1.2784645),
    "softplus": SmoothActivation(F.softplus, 0.35),
    "tanh": SmoothActivation(torch.tanh, 1.2),
}
