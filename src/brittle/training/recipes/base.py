"""The recipe interface, which maps a batch to a loss, and the attack steps that recipes share."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Annotated, ClassVar, NamedTuple, Self

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from brittle.core.norms import Linf
from brittle.core.options import UnitFraction, ValidatedOptions
from brittle.core.threat import LpBall, ThreatModel
from brittle.models.architectures.config import ArchitectureConfig
from brittle.training.partitioned_threat import PartitionedThreat

# Maps (images, labels, one random key per image, completed fraction of the phase) to a scalar loss.
LossFunction = Callable[[Tensor, Tensor, Tensor, float], Tensor]
# Maps (outputs, targets) to the scalar that an attack maximises.
AttackLoss = Callable[[Tensor, Tensor], Tensor]


class Phase(NamedTuple):
    """A stage of training with its own optimiser and schedule. The last phase trains the final weights."""

    name: str
    # Everything that this phase optimises: the model or another network, and any auxiliary modules.
    modules: nn.Module
    loss: LossFunction
    # As a multiple of the schedule's `epochs` or `minutes`.
    length: float = 1.0


class Recipe(ValidatedOptions, ABC):
    """Subclasses are frozen dataclasses, whose fields other than `threat` are the recipe's options."""

    # For "multilabel", the logits have shape (N, 2, labels), so that `cross_entropy` is the binary one.
    tasks: ClassVar[tuple[str, ...]] = ("classification", "multilabel")

    @property
    def is_adversarial(self) -> bool:
        """Whether the recipe trains on adversarial examples."""
        return False

    @abstractmethod
    def loss(self, model: nn.Module, x: Tensor, y: Tensor, keys: Tensor) -> Tensor:
        """Return the mean loss of the batch. `keys` has one random key per image."""

    def adapt_architecture(self, architecture: ArchitectureConfig) -> ArchitectureConfig:
        """Return `architecture` with any layers that the recipe requires."""
        return architecture

    def build_phases(self, model: nn.Module, sample: Tensor) -> list[Phase]:
        return [
            Phase(
                "training",
                model,
                lambda x, y, keys, progress: self.apply_schedule(progress).loss(model, x, y, keys),
            )
        ]

    def apply_schedule(self, progress: float) -> Self:
        """Return the recipe with the options that apply after the fraction `progress` of training."""
        return self


@dataclass(frozen=True)
class Adversarial(Recipe):
    """A recipe that attacks each batch within `threat`."""

    threat: ThreatModel
    # The training `eps` as a multiple of the audited `eps`.
    reach: Annotated[float, Field(gt=0, le=4)] = field(default=1.0, kw_only=True)
    # The fraction of training over which `eps` increases to its final value.
    ramp: UnitFraction = field(default=0.15, kw_only=True)

    @property
    def is_adversarial(self) -> bool:
        return True

    @property
    def linf_ball(self) -> LpBall | None:
        """`threat` if it is an L∞ ball, and otherwise None."""
        return self.threat if isinstance(self.threat, LpBall) and isinstance(self.threat.norm, Linf) else None

    def apply_schedule(self, progress: float) -> Self:
        # Starting at a large `eps`, a randomly initialised network collapses to a constant prediction.
        multiplier = self.reach * min(1, 0.1 + progress / self.ramp if self.ramp else 1)
        if isinstance(self.threat, PartitionedThreat):
            balls = tuple(replace(ball, eps=ball.eps * multiplier) for ball in self.threat.balls)
            return replace(self, threat=PartitionedThreat(balls))
        if isinstance(self.threat, LpBall):
            return replace(self, threat=replace(self.threat, eps=self.threat.eps * multiplier))
        return self


def sum_cross_entropy(logits: Tensor, y: Tensor) -> Tensor:
    """A sum, because a mean would make small gradients underflow in half precision."""
    return cross_entropy(logits, y, reduction="sum")


def compute_input_gradient(
    model: Callable[[Tensor], Tensor], point: Tensor, y: Tensor, loss: AttackLoss = sum_cross_entropy
) -> Tensor:
    """Return the gradient of `loss` at `point`. By default `y` contains labels or class probabilities."""
    leaf = point.detach().requires_grad_()
    (gradient,) = torch.autograd.grad(loss(model(leaf), y), leaf)
    return gradient


def run_pgd(
    model: nn.Module,
    threat: ThreatModel,
    x: Tensor,
    y: Tensor,
    keys: Tensor,
    steps: int,
    loss: AttackLoss = sum_cross_entropy,
) -> Tensor:
    """Return the result of `steps` PGD steps from a random start."""
    if isinstance(threat, PartitionedThreat):
        start = threat.find_start(x, y, keys, partial(compute_input_gradient, model, loss=loss))
    else:
        start = threat.sample_point(x, keys)
    return run_gradient_ascent(model, threat, x, y, start, steps, loss)


def run_gradient_ascent(
    model: nn.Module,
    threat: ThreatModel,
    x: Tensor,
    y: Tensor,
    point: Tensor,
    steps: int,
    loss: AttackLoss = sum_cross_entropy,
) -> Tensor:
    """Return the result of `steps` PGD steps from `point`, within `threat` around `x`."""
    for step in range(steps):
        # Step sizes decrease linearly and sum to 2.5 `eps` (1.25 for one step), enough to cross the ball.
        step_fraction = min(1.25, 2.5 * 2 * (steps - step) / (steps * (steps + 1)))
        point = threat.take_step(x, point, compute_input_gradient(model, point, y, loss), step_fraction)
    return point
