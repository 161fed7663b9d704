"""Optimization of the lower slopes of unstable ReLUs (α-CROWN), for a batch of inputs.

Any slope in [0, 1] gives a valid bound, so this affects only tightness.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from brittle.certifying.linear_forms import LinearForm, compute_dot_products
from brittle.certifying.network import AffineNode, ReLUNode
from brittle.certifying.relaxation import Relaxation

LEARNING_RATE = 0.3
ADAM_BETA1, ADAM_BETA2 = 0.7, 0.95


@dataclass(frozen=True)
class _Layer:
    # The positions of its unstable ReLUs: within the layer, and in the concatenation of all layers.
    indices: Tensor
    columns: slice
    # 1 for the stable ReLUs that are active, and their rounding errors.
    stable_slopes: Tensor
    errors: Tensor


class _Substitution(NamedTuple):
    max_increase: Tensor
    entry_form: LinearForm
    # For each unstable ReLU: the weight on its output, and the slope of the line that replaced it.
    weights: Tensor
    slopes: Tensor
    # By smooth activation, a mask of the values that were replaced by their upper line.
    uses_upper_line: dict[int, Tensor]


class SlopeOptimizer:
    """Holds the unstable ReLUs that precede node `start`, concatenated over layers."""

    def __init__(self, relaxation: Relaxation, start: int) -> None:
        self.relaxation, self.start = relaxation, start
        self.layers: dict[int, _Layer] = {}
        tables, count = [relaxation.region.radii.new_zeros(5, len(relaxation), 0)], 0
        for index, node in enumerate(relaxation.network.nodes[: start + 1]):
            if isinstance(node, ReLUNode):
                bounds = relaxation.bounds[node.source]
                unstable, (upper_slope, intercept) = bounds.unstable, bounds.compute_upper_line()
                max_count = int(unstable.sum(1).max())
                # Inputs with fewer unstable ReLUs are padded with stable ones, whose slope stays fixed.
                indices = unstable.byte().argsort(dim=1, descending=True, stable=True)[:, :max_count]
                table = torch.stack([bounds.center, bounds.error, upper_slope, intercept, unstable.float()])
                tables.append(table.gather(2, indices.expand(5, -1, -1)))
                stable_slopes = upper_slope.scatter(1, indices, 0)[:, None]
                columns, count = slice(count, count + max_count), count + max_count
                self.layers[index] = _Layer(
                    indices[:, None], columns, stable_slopes, stable_slopes * bounds.error[:, None]
                )
        self.center, self.error, self.upper_slope, self.intercept, self.is_unstable = torch.cat(tables, 2)[
            :, :, None
        ]

    def minimize_increase(self, objectives: Tensor, steps: int) -> Tensor:
        """Return the lowest bound on each objective's increase that `steps` steps of Adam find."""
        slopes = self.upper_slope.round().repeat(1, objectives.shape[1], 1)
        first_moment, second_moment = torch.zeros_like(slopes), torch.zeros_like(slopes)
        result = self._substitute_slopes(objectives, slopes)
        best = result.max_increase
        for step in range(steps if slopes.numel() else 0):
            gradient = self._compute_relu_inputs(result).mul_(result.weights.clamp(max=0) * self.is_unstable)
            first_moment.lerp_(gradient, 1 - ADAM_BETA1)
            second_moment.lerp_(gradient.square_(), 1 - ADAM_BETA2)
            bias_correction = (1 - ADAM_BETA2 ** (step + 1)) ** 0.5 / (1 - ADAM_BETA1 ** (step + 1))
            step_size = LEARNING_RATE * (1 - step / steps) * bias_correction
            slopes.addcdiv_(first_moment, second_moment.sqrt().add_(1e-12), value=-step_size).clamp_(0, 1)
            result = self._substitute_slopes(objectives, slopes)
            best = best.fmin(result.max_increase)
        return best

    def _substitute_slopes(self, objectives: Tensor, lower_slopes: Tensor) -> _Substitution:
        weights, slopes, input_weights = torch.zeros(3, *lower_slopes.shape, device=lower_slopes.device)
        uses_upper_line = {}

        def substitute(index: int, form: LinearForm) -> tuple[Tensor, Tensor]:
            if index not in self.layers:
                uses_upper_line[index] = form.weights > 0
                return self.relaxation.substitute_lines(index, form)
            layer = self.layers[index]
            indices, columns = layer.indices.expand(-1, objectives.shape[1], -1), (..., layer.columns)
            weights[columns] = gathered = form.weights.gather(2, indices)
            slopes[columns] = torch.where(gathered > 0, self.upper_slope[columns], lower_slopes[columns])
            input_weights[columns] = substituted = gathered * slopes[columns]
            return (form.weights * layer.stable_slopes).scatter_(
                2, indices, substituted
            ), compute_dot_products(form.weights.abs(), layer.errors)

        entry_form, constant = self.relaxation.back_substitute(self.start, LinearForm(objectives), substitute)
        offsets = (input_weights * self.center).addcmul_(weights, self.center.relu(), value=-1)
        offsets.addcmul_(input_weights.abs(), self.error).addcmul_(weights.relu(), self.intercept)
        max_increase = constant + offsets.sum(2) + self.relaxation.region.compute_max_increase(entry_form)
        return _Substitution(max_increase, entry_form, weights, slopes, uses_upper_line)

    def _compute_relu_inputs(self, result: _Substitution) -> Tensor:
        """Return each unstable ReLU's input at the linearized network's maximum, for the gradients."""
        network, inputs = self.relaxation.network, torch.zeros_like(result.slopes)
        deltas = {network.entry_index: self.relaxation.region.compute_maximizer(result.entry_form)}
        offsets = self.intercept * (result.weights > 0) - self.center.relu()
        for index in range(network.entry_index + 1, max(self.layers) + 1):
            node = network.nodes[index]
            if isinstance(node, AffineNode):
                deltas[index] = node.apply_linear(deltas)
            elif isinstance(node, ReLUNode):
                layer, delta = self.layers[index], deltas[node.source]
                indices, columns = layer.indices.expand(-1, delta.shape[1], -1), (..., layer.columns)
                inputs[columns] = gathered = delta.gather(2, indices).add_(self.center[columns])
                deltas[index] = (delta * layer.stable_slopes).scatter_(
                    2, indices, offsets[columns].addcmul(gathered, result.slopes[columns])
                )
            else:
                lines = (part[:, None] for part in self.relaxation.activations[index])
                (slope, offset, slope_gap, offset_gap), delta = lines, deltas[node.sources[0]]
                gap = (slope_gap * delta + offset_gap) * result.uses_upper_line.get(index, 0)
                deltas[index] = slope * delta + offset + gap
        return inputs
