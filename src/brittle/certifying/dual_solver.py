"""Upper bounds on subdomains of a zonotope, by primal-dual steps.

Each unstable ReLU has a lower line with a free slope (α-CROWN), a Lagrange multiplier if it is split
(β-CROWN), and an upper plane that mixes its chord with a hull cut. Every value of these dual variables gives
a valid bound. The primal variables only direct the steps, so the step sizes affect only tightness.

Tensors have one column per subdomain.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from brittle.certifying.hull_cuts import CutGenerator, HullCuts
from brittle.certifying.linear_forms import LinearForm
from brittle.certifying.zonotope import AffineRows, Zonotope
from brittle.core.norms import TINY

# Step sizes, each relative to the scale of its variable's gradient.
INPUT_STEP, POSITION_STEP = 8.0, 3.0
ANCHOR_STEP, SLOPE_STEP, CUT_STEP, MULTIPLIER_STEP = 0.25, 0.6, 0.8, 0.1
# Testing for an early stop synchronizes with the device, so it is done once in this many steps.
STOP_INTERVAL = 4


class Variables(NamedTuple):
    """Views into a state tensor. The first two have a row per symbol, and the others per unstable ReLU."""

    # The input's symbols, followed by each ReLU's position between its lower (-1) and upper (1) plane.
    primal: Tensor
    anchor: Tensor
    lower_slope: Tensor
    # The cut's weight in the upper plane, from 0 to 1.
    cut_fraction: Tensor
    multiplier: Tensor
    # 1 where the ReLU is split as active, -1 where inactive, and 0 where it is not split.
    split: Tensor


class Solution(NamedTuple):
    bounds: Tensor
    # From the last step: the weight on each ReLU's output, and its upper plane's excess at the primal point.
    weights: Tensor
    gaps: Tensor


class _Planes(NamedTuple):
    """Bounds on relu(z) - `Neurons.slope` × z. The slopes multiply z - `Neurons.center`."""

    lower_slope: Tensor
    lower_offset: Tensor
    upper_slope: Tensor
    upper_offset: Tensor
    # The upper plane also has the anchored sums of `cuts`, times `cut_fraction`.
    cuts: HullCuts | None
    cut_fraction: Tensor
    anchor_magnitude: Tensor


class _Dual(NamedTuple):
    bounds: Tensor
    # The weights on each symbol s, and the parts of them that multiply |b| s and b s for the anchor b.
    gradient: Tensor
    even_sums: Tensor
    odd_sums: Tensor
    # The weight on each ReLU's output.
    weights: Tensor


class _Primal(NamedTuple):
    symbols: Tensor
    # For each ReLU: z - `Neurons.center`, and its cut's anchored sums.
    changes: Tensor
    cut_terms: Tensor


class DualSolver:
    """`zonotope` must have at least one layer."""

    def __init__(self, zonotope: Zonotope) -> None:
        self.zonotope, self.neurons = zonotope, zonotope.neurons
        center, radius, _, lower, upper, slope, half_gap = self.neurons
        # An ellipsoid's enclosing box is too large for its cuts to help.
        self.is_box, self.generator = zonotope.region.norm == "linf", CutGenerator(zonotope)
        # A cut's height above the chord, at the centre.
        self.cut_offset = self.generator.intercept - slope * center - 2 * half_gap
        self.width, self.inverse_gap = upper - lower, 1 / half_gap
        self.rounding_error = zonotope.relative_error * (radius + center.abs() + self.width)
        self.sizes = [zonotope.symbol_count] * 2 + [len(center)] * 4

    def get_variables(self, state: Tensor) -> Variables:
        return Variables(*state.split(self.sizes))

    def init_state(self, count: int) -> Tensor:
        state = self.width.new_zeros(sum(self.sizes), count)
        variables = self.get_variables(state)
        variables.lower_slope.copy_(self.neurons.slope)
        variables.cut_fraction.fill_(0.5 * self.is_box)
        return state

    def minimize_bounds(
        self, objectives: AffineRows, state: Tensor, steps: int, stop_if_negative: bool = True
    ) -> Solution:
        """Update `state` in place, and return the lowest of `steps` upper bounds on each objective."""
        neurons, variables = self.neurons, self.get_variables(state)
        is_free, is_active = 1 - variables.split.abs(), variables.split.relu()
        # Without its cut, a ReLU's upper plane is its chord, or the ReLU itself if it is split.
        base_slope = (is_active - neurons.slope).mul_(1 - is_free)
        base_offset = (base_slope * neurons.center).addcmul_(is_free, neurons.half_gap, value=2)
        best = torch.full_like(objectives.center, torch.inf)
        for step in range(steps):
            variables.lower_slope.mul_(is_free).add_(is_active)
            planes = self._build_planes(variables, is_free, base_slope, base_offset)
            dual = self._substitute_planes(objectives, variables, planes)
            # A bound of -inf or NaN can only result from an overflow.
            best = best.minimum(dual.bounds.nan_to_num_(torch.inf, torch.inf, torch.inf))
            if not step:
                primal_step, multiplier_step = self._compute_step_sizes(objectives, variables, dual.weights)
            primal = self._propagate_symbols(
                self._update_primal(variables, dual, primal_step), variables, planes
            )
            inputs = primal.changes + neurons.center
            if step + 1 == steps or (
                stop_if_negative and (step + 1) % STOP_INTERVAL == 0 and (best < 0).all()
            ):
                break
            variables.lower_slope.addcdiv_(inputs, self.width, value=SLOPE_STEP).clamp_(0, 1)
            variables.multiplier.addcmul_(inputs, multiplier_step, value=-1).clamp_(min=0)
            self._update_cuts(variables, planes, dual, primal)
        upper = planes.upper_offset.addcmul(planes.upper_slope, primal.changes)
        upper.addcmul_(planes.cut_fraction, primal.cut_terms).addcmul_(neurons.slope, inputs)
        return Solution(best, dual.weights, upper.sub_(inputs.relu()))

    def _build_planes(self, variables: Variables, is_free: Tensor, slope: Tensor, offset: Tensor) -> _Planes:
        lower_slope, magnitude = variables.lower_slope - self.neurons.slope, variables.anchor.abs()
        cuts, fraction = None, variables.cut_fraction * is_free
        if self.is_box:
            cuts = self.generator.build_cuts(variables.anchor, magnitude)
            slope = slope.addcmul(fraction, cuts.slope - self.neurons.slope)
            offset = offset.addcmul(fraction, self.cut_offset)
        return _Planes(
            lower_slope, lower_slope * self.neurons.center, slope, offset, cuts, fraction, magnitude
        )

    def _substitute_planes(self, objectives: AffineRows, variables: Variables, planes: _Planes) -> _Dual:
        """Replace each ReLU by a plane, from the last layer to the first, and maximize over the input."""
        zonotope, neurons, anchor = self.zonotope, self.neurons, variables.anchor
        gradient, even, odd = objectives.weights.clone(), torch.zeros_like(anchor), torch.zeros_like(anchor)
        input_weights = variables.multiplier * variables.split
        constants = input_weights * neurons.center
        positive, negative = torch.empty_like(constants), torch.empty_like(constants)

        def complete_gradient(symbols: slice) -> Tensor:
            total = gradient[symbols].addcmul_(anchor[symbols], odd[symbols])
            return total.addcmul_(planes.anchor_magnitude[symbols], even[symbols])

        for layer in reversed(zonotope.layers):
            rows = layer.rows
            weights = complete_gradient(layer.symbols) * self.inverse_gap[rows]
            above = torch.clamp(weights, min=0, out=positive[rows])
            below = torch.clamp(weights, max=0, out=negative[rows])
            layer_weights = input_weights[rows].addcmul_(above, planes.upper_slope[rows])
            layer.transposed.add_product(layer_weights.addcmul_(below, planes.lower_slope[rows]), gradient)
            if planes.cuts:
                above = above * planes.cut_fraction[rows]
                layer.transposed.add_product(above * planes.cuts.even[rows], even)
                layer.absolute_transposed.add_product(above * planes.cuts.odd[rows], odd)
        input_gradient = complete_gradient(slice(zonotope.input_count))
        constants.addcmul_(positive, planes.upper_offset).addcmul_(negative, planes.lower_offset)
        constants.sub_(gradient[zonotope.input_count :]).addcmul_(input_weights.abs_(), neurons.error)
        constants.addcmul_((positive - negative).add_(variables.multiplier), self.rounding_error)
        increase = (
            input_gradient.abs().sum(0)
            if self.is_box
            else zonotope.region.compute_max_increase(LinearForm(input_gradient.T[None]))[0]
        )
        bounds = objectives.center + objectives.error + constants.sum(0) + increase
        return _Dual(bounds, gradient, even, odd, positive.add_(negative))

    def _compute_step_sizes(
        self, objectives: AffineRows, variables: Variables, weights: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return diagonal preconditioners (Pock and Chambolle 2011) for the primal and the multipliers."""
        layers, input_count = self.zonotope.layers, self.zonotope.input_count
        magnitudes, row_weights = objectives.weights.abs(), weights.abs().add_(variables.multiplier)
        for layer in layers:
            layer.absolute_transposed.add_product(row_weights[layer.rows], magnitudes)
        steps = magnitudes.add_(magnitudes.mean(0).add_(TINY), alpha=0.01).reciprocal_()
        curvature = torch.cat([layer.squared.multiply(steps[layer.columns]) for layer in layers]).add_(TINY)
        steps[:input_count] *= INPUT_STEP
        steps[input_count:] *= POSITION_STEP
        return steps, (MULTIPLIER_STEP * variables.split).div_(curvature)

    def _update_primal(self, variables: Variables, dual: _Dual, step_sizes: Tensor) -> Tensor:
        """Take a step of projected ascent, and return the point twice as far along it."""
        previous, inputs = variables.primal.clone(), slice(self.zonotope.input_count)
        variables.primal.addcmul_(dual.gradient, step_sizes).clamp_(-1, 1)
        if not self.is_box:
            maximizer = self.zonotope.region.compute_maximizer(LinearForm(dual.gradient[inputs].T[None]))
            torch.lerp(previous[inputs], maximizer[0].T, 0.5, out=variables.primal[inputs])
        return previous.lerp_(variables.primal, 2.0)

    def _propagate_symbols(self, symbols: Tensor, variables: Variables, planes: _Planes) -> _Primal:
        """Convert each ReLU's position in `symbols` to its symbol, in place, from the first layer on."""
        changes, cut_terms = torch.empty_like(planes.cut_fraction), torch.zeros_like(planes.cut_fraction)
        even, odd = symbols * planes.anchor_magnitude, symbols * variables.anchor
        for layer in self.zonotope.layers:
            rows, columns = layer.rows, layer.columns
            changes[rows] = change = layer.matrix.multiply(symbols[columns])
            lower = planes.lower_offset[rows].addcmul(planes.lower_slope[rows], change)
            upper = planes.upper_offset[rows].addcmul(planes.upper_slope[rows], change)
            if planes.cuts:
                terms = cut_terms[rows].addcmul_(planes.cuts.even[rows], layer.matrix.multiply(even[columns]))
                terms.addcmul_(planes.cuts.odd[rows], layer.absolute.multiply(odd[columns]))
                upper.addcmul_(planes.cut_fraction[rows], terms)
            own = symbols[layer.symbols].mul_(upper - lower).add_(upper.add_(lower))
            own.mul_(self.inverse_gap[rows] / 2).sub_(1)
            torch.mul(own, planes.anchor_magnitude[layer.symbols], out=even[layer.symbols])
            torch.mul(own, variables.anchor[layer.symbols], out=odd[layer.symbols])
        return _Primal(symbols, changes, cut_terms)

    def _update_cuts(self, variables: Variables, planes: _Planes, dual: _Dual, primal: _Primal) -> None:
        if not planes.cuts:
            return
        neurons, cut_weights = self.neurons, dual.weights.relu().mul_(planes.cut_fraction)
        stationary = self.generator.compute_stationary_symbols(
            variables.anchor, planes.cuts, cut_weights, dual.even_sums, dual.odd_sums
        )
        variables.anchor.sub_(stationary.sub_(primal.symbols), alpha=ANCHOR_STEP).clamp_(-1, 1)
        excess = (planes.cuts.slope - neurons.slope).mul_(primal.changes).add_(primal.cut_terms)
        scale = 2 * neurons.half_gap + 0.1 * neurons.radius
        variables.cut_fraction.addcdiv_(excess.add_(self.cut_offset), scale, value=-CUT_STEP).clamp_(0, 1)
