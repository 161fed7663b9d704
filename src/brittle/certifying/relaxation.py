"""Linear relaxations of activations, and bounds by back-substitution to the input (CROWN).

All quantities are relative to the network's values at the centre, so biases never enter a substitution.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import Tensor

from brittle.certifying.linear_forms import LinearForm, compute_dot_products
from brittle.certifying.network import ActivationNode, AffineNode, Network
from brittle.certifying.region import InputRegion

_MIN_INTERVAL_WIDTH = 1e-37


class NodeBounds(NamedTuple):
    """Bounds on a node over the input region. Each tensor has the shape (inputs, values)."""

    center: Tensor
    lower: Tensor
    upper: Tensor
    # The maximum rounding deviation from an exact affine function of the preceding activations.
    error: Tensor

    @property
    def unstable(self) -> Tensor:
        """A mask of the values on which a ReLU can be either active or inactive."""
        return (self.lower < 0) & (self.upper > 0)

    def tighten_bounds(self, max_changes: Tensor) -> "NodeBounds":
        """Intersect with `max_changes`: all maximum decreases, followed by all maximum increases."""
        decrease, increase = (max_changes.view(len(max_changes), 2, -1) + self.error[:, None]).unbind(1)
        lower, upper = self.lower.maximum(self.center - decrease), self.upper.minimum(self.center + increase)
        return NodeBounds(self.center, lower, upper, self.error)

    def compute_upper_line(self) -> tuple[Tensor, Tensor]:
        """Return the slope and the intercept of the tightest linear upper bound on a ReLU."""
        lower, upper = self.lower.clamp(max=0), self.upper.clamp(min=0)
        slope = upper / (upper - lower).clamp_(min=_MIN_INTERVAL_WIDTH)
        return slope, -lower * slope


class ActivationLines(NamedTuple):
    """Bounds a neuron's change below by slope × input change + offset, and above with both gaps added."""

    slope: Tensor
    offset: Tensor
    slope_gap: Tensor
    offset_gap: Tensor

    @staticmethod
    def from_relu(bounds: NodeBounds, parallel: bool) -> "ActivationLines":
        """Fast-Lin's lower line is `parallel` to the upper. CROWN's has the tighter slope of 0 and 1."""
        upper_slope, intercept = bounds.compute_upper_line()
        slope = upper_slope if parallel else upper_slope.round()
        offset = (bounds.center - bounds.error).mul_(slope)
        offset_gap = intercept.addcmul_(bounds.center + bounds.error, upper_slope).sub_(offset)
        return ActivationLines(slope, offset.sub_(bounds.center.relu()), upper_slope - slope, offset_gap)

    @staticmethod
    def from_lines(
        slopes: Tensor, intercepts: Tensor, bounds: NodeBounds, output: Tensor
    ) -> "ActivationLines":
        """Convert a lower and an upper line in the input itself. `output` is the value at the centre."""
        lower, upper = intercepts + slopes * bounds.center - output
        lower, upper = lower - slopes[0].abs() * bounds.error, upper + slopes[1].abs() * bounds.error
        return ActivationLines(slopes[0], lower, slopes[1] - slopes[0], upper - lower)


# Maps an activation's node index and a form on its output to weights on its input and a constant per row.
ActivationSubstitution = Callable[[int, LinearForm], tuple[Tensor, Tensor]]


@dataclass(frozen=True)
class Relaxation:
    """The linear relaxation of a network over a batch of input regions."""

    network: Network
    # The region at `network.entry_index`.
    region: InputRegion
    bounds: dict[int, NodeBounds] = field(default_factory=dict)
    activations: dict[int, ActivationLines] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.region.radii)

    def __getitem__(self, inputs: slice | Tensor) -> "Relaxation":
        if isinstance(inputs, slice) and len(range(len(self))[inputs]) == len(self):
            return self
        node_bounds = {
            index: NodeBounds(*(part[inputs] for part in bounds)) for index, bounds in self.bounds.items()
        }
        activations = {
            index: ActivationLines(*(part[inputs] for part in lines))
            for index, lines in self.activations.items()
        }
        return Relaxation(self.network, self.region[inputs], node_bounds, activations)

    def copy(self) -> "Relaxation":
        """Return a relaxation whose nodes can be tightened without affecting this one."""
        return replace(self, bounds=dict(self.bounds), activations=dict(self.activations))

    def compute_max_increase(self, node: int, form: LinearForm) -> Tensor:
        """Bound each row's increase over its value at the centre, excluding rounding error."""
        entry, constant = self.back_substitute(node, form, self.substitute_lines)
        return constant + self.region.compute_max_increase(entry)

    def substitute_lines(self, index: int, form: LinearForm) -> tuple[Tensor, Tensor]:
        slope, offset, slope_gap, offset_gap = map(form.align_values, self.activations[index])
        weights, positive_weights = form.weights, form.weights.relu()
        constant = compute_dot_products(weights, offset) + compute_dot_products(positive_weights, offset_gap)
        return positive_weights.mul_(slope_gap).addcmul_(weights, slope), constant

    def back_substitute(
        self, start: int, form: LinearForm, substitute: ActivationSubstitution
    ) -> tuple[LinearForm, Tensor]:
        """Return a form on the entry node and constants whose sum bounds `form` on node `start` above."""
        nodes, entry = self.network.nodes, self.network.entry_index
        pending, total = {start: form}, form.weights.new_zeros(form.weights.shape[:2])

        def accumulate(source: int, form: LinearForm) -> None:
            pending[source] = pending[source] + form if source in pending else form

        for index in range(start, entry, -1):
            if index not in pending:
                continue
            node, form = nodes[index], pending.pop(index)
            if isinstance(node, ActivationNode):
                weights, constant = substitute(index, form)
                total += constant
                accumulate(node.source, replace(form, weights=weights, overlaps_padding=False))
            elif isinstance(node, AffineNode):
                for source, linear in node.terms:
                    accumulate(source, form.propagate_back(linear, nodes[source].feature_shape))
        return pending[entry], total

    def get_form_width(self, node: int) -> int:
        """Return the maximum number of weights held at once while bounding one value of `node`."""
        if node not in self.network.form_widths:
            single, widths = self[:1], [1]

            def record_width(index: int, form: LinearForm) -> tuple[Tensor, Tensor]:
                widths.append(form.weights.shape[2])
                return single.substitute_lines(index, form)

            first = torch.zeros(1, 1, dtype=torch.long, device=self.network.device)
            start = self.network.nodes[node]
            form = LinearForm.from_indices(first, first.float(), start.size, start.feature_shape)
            entry, _ = single.back_substitute(node, form, record_width)
            self.network.form_widths[node] = max(*widths, form.weights.shape[2], entry.weights.shape[2])
        return self.network.form_widths[node]
