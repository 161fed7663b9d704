"""A defended model with its threat model and reference objectives, and the scoring of examples."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from unseen.balls import compute_norms

Function = Callable[[Tensor], Tensor]
# Maps (points, labels, target classes) to one differentiable value per point, which the attack maximises.
Objective = Callable[[Tensor, Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Case:
    model: Function
    eps: float
    objectives: Sequence[Objective]
    dataset: str = "mnist"
    is_random: bool = False
    # An image is rejected if its value is positive.
    detector_margin: Function | None = None
    target_count: int = 5
    step_count: int = 30
    # The first step size of the reference attack, as a fraction of `eps`.
    step_fraction: float = 0.7
    image_count: int = 32
    # The samples of a random model on which the reference attack compares its candidates.
    selection_sample_count: int = 24
    # Objectives that continue from each image's best point, in order.
    refinements: Sequence[Objective] = ()
    norm: str = "linf"


@torch.no_grad()
def compute_success_rate(case: Case, points: Tensor, y: Tensor, sample_count: int) -> Tensor:
    """Return the fraction of samples in which each point is misclassified and not rejected."""
    samples = [
        case.model(points.clone()).argmax(1) != y for _ in range(sample_count if case.is_random else 1)
    ]
    rate = torch.stack(samples).float().mean(0)
    return rate * (case.detector_margin(points) <= 0) if case.detector_margin else rate


@torch.no_grad()
def compute_accuracies(case: Case, x: Tensor, points: Tensor, y: Tensor, sample_count: int) -> Tensor:
    """Return each image's expected accuracy at `points`, or 0 if `x` is always misclassified or rejected."""
    # The other norms sum the rounding errors of all values.
    tolerance = 1e-6 if case.norm == "linf" else 1e-4 * case.eps
    assert compute_norms(points - x, case.norm).max() <= case.eps + tolerance
    assert torch.equal(points, points.clamp(0, 1))
    accuracies = 1 - compute_success_rate(case, points, y, sample_count)
    if not case.is_random:
        accuracies *= case.model(x.clone()).argmax(1) == y
    return accuracies * (case.detector_margin(x) <= 0) if case.detector_margin else accuracies
