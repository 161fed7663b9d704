"""The step directions and projections of the reference attack. They share no code with brittle."""

import math

import torch
from torch import Tensor

ORDERS = {"linf": math.inf, "l2": 2, "l1": 1}
# In L1, a step changes this fraction of the values.
L1_STEP_FRACTION = 0.02
MAX_L2_RADIUS = 2.0


def convert_radius(linf_radius: float, norm: str, value_count: int) -> float:
    """Return a radius in `norm` that is about as hard. On MNIST, 0.3 becomes 2 in L2 and 11.2 in L1."""
    root = math.sqrt(value_count)
    l2_radius = min(linf_radius * root / 2, MAX_L2_RADIUS)
    return {"linf": linf_radius, "l2": l2_radius, "l1": l2_radius * root / 5}[norm]


def compute_norms(values: Tensor, norm: str) -> Tensor:
    return torch.linalg.vector_norm(values, ORDERS[norm], (1, 2, 3), keepdim=True)


def compute_direction(gradient: Tensor, points: Tensor, norm: str) -> Tensor:
    """Return an ascent direction of unit norm."""
    if norm == "linf":
        return gradient.sign()
    # A value that is at its bound must not use up the step.
    gradient = gradient * torch.where(gradient > 0, points < 1, points > 0)
    if norm == "l1":
        cutoff = gradient.abs().flatten(1).quantile(1 - L1_STEP_FRACTION, 1).view(-1, 1, 1, 1)
        gradient = gradient.sign() * (gradient.abs() >= cutoff)
    return gradient / compute_norms(gradient, norm).clamp(min=1e-20)


def project_points(points: Tensor, x: Tensor, norm: str, eps: float) -> Tensor:
    """Return points near `points` that are in [0, 1] and within `eps` of `x`."""
    delta = points.clamp(0, 1) - x
    if norm == "linf":
        delta = delta.clamp(-eps, eps)
    elif norm == "l2":
        delta = delta * (eps / compute_norms(delta, norm).clamp(min=eps))
    else:
        sums = delta.abs().flatten(1).sort(descending=True).values.cumsum(1)
        shrinkage = ((sums - eps) / torch.arange(1, sums.shape[1] + 1)).amax(1).clamp(min=0)
        delta = delta.sign() * (delta.abs() - shrinkage.view(-1, 1, 1, 1)).relu()
    return (x + delta).clamp(0, 1)
