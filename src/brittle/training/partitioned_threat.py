"""Training for several norms at once."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from brittle.core.norms import Linf, Radius
from brittle.core.threat import LpBall, ThreatModel

# The radius of the FGSM example in `find_start`, as a multiple of the L∞ ball's.
FGSM_RADIUS_RATIO = 4 / 3


@dataclass(frozen=True)
class PartitionedThreat(ThreatModel):
    """Divides each batch equally among `balls`. Shuffling gives an image another ball in each epoch."""

    balls: tuple[LpBall, ...]

    @property
    def linf_radius(self) -> float:
        """0 without an L∞ ball."""
        return max(ball.eps * isinstance(ball.norm, Linf) for ball in self.balls)

    def find_start(
        self, x: Tensor, y: Tensor, keys: Tensor, compute_gradient: Callable[[Tensor, Tensor], Tensor]
    ) -> Tensor:
        """Return starting points for PGD. `compute_gradient` takes points and their part of `y`.

        L∞ training makes the model flat inside that ball, which masks the gradient for other norms. So
        they start along the gradient at an FGSM example just outside it, and L∞ at a random point.
        """
        linf, radius = Linf(), self.linf_radius

        def find_part(ball: LpBall, x: Tensor, y: Tensor, keys: Tensor) -> Tensor:
            if isinstance(ball.norm, Linf) or not radius:
                return ball.sample_point(x, keys)
            gradient = compute_gradient(linf.sample_point(x, keys, radius), y)
            fgsm_point = linf.maximize_linear(x, gradient, FGSM_RADIUS_RATIO * radius)
            return ball.maximize_linear(x, compute_gradient(fgsm_point, y))

        return self._map_parts(find_part, x, y, keys)

    def compute_distance(self, x: Tensor, candidate: Tensor) -> Tensor:
        return self._map_parts(LpBall.compute_distance, x, candidate)

    def contains(self, x: Tensor, candidate: Tensor) -> Tensor:
        return self._map_parts(LpBall.contains, x, candidate)

    def project(self, x: Tensor, point: Tensor) -> Tensor:
        return self._map_parts(LpBall.project, x, point)

    def take_step(self, x: Tensor, point: Tensor, gradient: Tensor, step_fraction: Radius) -> Tensor:
        return self._map_parts(LpBall.take_step, x, point, gradient, step_fraction)

    def maximize_linear(self, x: Tensor, gradient: Tensor) -> Tensor:
        return self._map_parts(LpBall.maximize_linear, x, gradient)

    def sample_point(self, x: Tensor, keys: Tensor) -> Tensor:
        return self._map_parts(LpBall.sample_point, x, keys)

    def corner(self, x: Tensor, keys: Tensor) -> Tensor:
        return self._map_parts(LpBall.corner, x, keys)

    def _map_parts(self, method: Callable[..., Tensor], *arguments: Tensor | float) -> Tensor:
        count = len(self.balls)
        columns = [
            each.tensor_split(count) if isinstance(each, Tensor) else [each] * count for each in arguments
        ]
        parts = zip(self.balls, *columns, strict=True)
        return torch.cat([method(*part) for part in parts if len(part[1])])
