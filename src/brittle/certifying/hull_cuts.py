"""Cutting planes from the convex hull of a ReLU over the box of its symbols (Anderson et al. 2020).

Let a ReLU's input be z = c + Σ gᵢ sᵢ, with symbols sᵢ in [-1, 1], and R = Σ |gᵢ|. For any λ in [0, 1]ⁿ,

    relu(z) ≤ Σ λᵢ gᵢ sᵢ + max(M, c + R - M), where M = Σ λᵢ |gᵢ|.

Equal λᵢ give the chord from c - R to c + R. But a plane can be exact at any one vertex of the box, if M is
(c + R) / 2 and goes first to the terms that are negative there. So all ReLUs share an anchor point b in the
box, and each has three levels for λᵢ: where bᵢ sign(gᵢ) is -1 (opposed), 0 (neutral) and 1 (aligned), with
linear interpolation between them. A cut then needs only products with g and |g|, and no variable per weight.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from brittle.certifying.zonotope import Zonotope
from brittle.core.norms import TINY

# The typical magnitude of the symbols whose anchor is not neutral. It affects only the step direction.
SATURATED_LEVEL = 0.6


class HullCuts(NamedTuple):
    """Cuts relu(z) ≤ `slope` (z - c) + `even` Σ gᵢ |bᵢ| sᵢ + `odd` Σ |gᵢ| bᵢ sᵢ + intercept.

    Each tensor has the shape (unstable ReLUs, subdomains).
    """

    slope: Tensor
    even: Tensor
    odd: Tensor
    # The value of sᵢ sign(gᵢ) in the group of terms that takes the last of M, whose λ is fractional.
    level: Tensor


class CutGenerator:
    def __init__(self, zonotope: Zonotope) -> None:
        self.zonotope = zonotope
        center, radius = zonotope.neurons.center, zonotope.neurons.radius
        # M as a fraction of R.
        self.mass = ((center + radius) / (2 * radius)).clamp_(0, 1)
        self.intercept = torch.maximum(self.mass * radius, center + radius - self.mass * radius)

    def build_cuts(self, anchor: Tensor, magnitude: Tensor) -> HullCuts:
        """`anchor` has the shape (symbols, subdomains), and `magnitude` is its absolute value."""
        layers, diameter = self.zonotope.layers, 2 * self.zonotope.neurons.radius
        signed = torch.cat([layer.matrix.multiply(anchor[layer.columns]) for layer in layers])
        total = torch.cat([layer.absolute.multiply(magnitude[layer.columns]) for layer in layers])
        # Each group's fraction of R. A ReLU's rounding error counts as a neutral symbol.
        opposed = (total - signed).div_(diameter).clamp_(min=TINY)
        aligned = signed.add_(total).div_(diameter).clamp_(min=TINY)
        neutral = (1 - opposed).sub_(aligned).clamp_(min=TINY)
        remaining = self.mass - opposed
        opposed_slope, neutral_slope = (self.mass / opposed).clamp_(max=1), (remaining / neutral).clamp_(0, 1)
        aligned_slope = remaining.sub_(neutral).div_(aligned).clamp_(0, 1)
        odd = (aligned_slope - opposed_slope).mul_(0.5)
        level = aligned_slope.sign_().add_(neutral_slope.sign()).sub_(1).mul_(SATURATED_LEVEL)
        return HullCuts(neutral_slope, opposed_slope.add_(odd).sub_(neutral_slope), odd, level)

    def compute_stationary_symbols(
        self, anchor: Tensor, cuts: HullCuts, weights: Tensor, even_sums: Tensor, odd_sums: Tensor
    ) -> Tensor:
        """Return each symbol's value at which its anchor is optimal. Above it, the anchor should increase.

        `weights` is each cut's weight in the bound, and the sums are the resulting weights on |b| s and b s.
        """
        even, odd = torch.zeros_like(anchor), torch.zeros_like(anchor)
        weights = weights * cuts.level
        even_weights, odd_weights = weights * cuts.even, weights * cuts.odd
        for layer in self.zonotope.layers:
            layer.absolute_transposed.add_product(even_weights[layer.rows], even)
            layer.transposed.add_product(odd_weights[layer.rows], odd)
        signs = anchor.sign()
        derivatives = odd_sums.addcmul(signs, even_sums).clamp_(max=-TINY)
        return odd.addcmul_(signs, even).div_(derivatives).clamp_(-1, 1)
