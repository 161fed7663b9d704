"""One input's network, reduced to its unstable ReLUs, as affine functions of symbols in [-1, 1].

There is a symbol for each input value, and one for each unstable ReLU, whose output is exactly
`slope` × input + `half_gap` × (1 + symbol). The stable neurons are multiplied out once, so a bound on a
subdomain costs a few products with small matrices.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from brittle.certifying.linear_forms import LinearForm, compute_dot_products
from brittle.certifying.network import FLOAT32_EPSILON, AffineNode, ReLUNode
from brittle.certifying.propagation import evaluate_at_center, get_max_weight_count
from brittle.certifying.region import InputRegion
from brittle.certifying.relaxation import Relaxation
from brittle.certifying.sparse_matrix import SparseMatrix
from brittle.core.norms import TINY


class ZonotopeTooLargeError(Exception):
    pass


class AffineRows(NamedTuple):
    """Values within `error` of `center` + `weights`ᵀ symbols. Each tensor has one column per value."""

    weights: Tensor
    center: Tensor
    error: Tensor

    def select(self, indices: Tensor | slice) -> "AffineRows":
        return AffineRows(*(part[..., indices] for part in self))


class Neurons(NamedTuple):
    """Columns of shape (unstable ReLUs, 1). The first five describe a ReLU's input."""

    center: Tensor
    # The maximum distance from `center` over all values of the symbols, including `error`.
    radius: Tensor
    error: Tensor
    lower: Tensor
    upper: Tensor
    slope: Tensor
    half_gap: Tensor


@dataclass(frozen=True)
class ZonotopeLayer:
    # The layer's range among all unstable ReLUs, and among all symbols. It depends only on earlier symbols.
    rows: slice
    symbols: slice
    matrix: SparseMatrix
    transposed: SparseMatrix

    @property
    def columns(self) -> slice:
        return slice(self.symbols.start)

    @cached_property
    def absolute(self) -> SparseMatrix:
        return self.matrix.map_values(torch.abs)

    @cached_property
    def absolute_transposed(self) -> SparseMatrix:
        return self.transposed.map_values(torch.abs)

    @cached_property
    def squared(self) -> SparseMatrix:
        return self.matrix.map_values(torch.square)


class _Substitution(NamedTuple):
    """A node's change: `slope` × input change + `offset` + `scale` × symbol, give or take `error`."""

    slope: Tensor
    offset: Tensor
    error: Tensor
    scale: Tensor
    # The symbol's index, as a float so that windows can be cut from it like from the other fields.
    symbol: Tensor


class Zonotope:
    """Built from the `relaxation` of one input. It covers the unstable ReLUs up to node `end`.

    Raises `ZonotopeTooLargeError` once it has more than `max_entry_count` nonzero weights.
    """

    def __init__(self, relaxation: Relaxation, end: int, max_entry_count: float = math.inf) -> None:
        self.relaxation, self.layers = relaxation, list[ZonotopeLayer]()
        region = relaxation.region
        self.input_count = self.symbol_count = region.radii.shape[1]
        limits = region.box_limits and [limit / region.radii.clamp(min=TINY) for limit in region.box_limits]
        # The region of the input's symbols.
        self.region = InputRegion(
            region.norm, torch.ones_like(region.radii), (limits[0], limits[1]) if limits else None
        )
        self._substitutions: dict[int, _Substitution] = {}
        self.entry_count, self._max_entry_count = 0, max_entry_count
        tables = [region.radii.new_zeros(len(Neurons._fields), 0)]
        for index in relaxation.activations:
            node = relaxation.network.nodes[index]
            if index <= end and isinstance(node, ReLUNode):
                tables += self._add_relu_layer(index, node.source)
            elif index <= end:
                self._substitutions[index] = self._build_smooth_substitution(index)
        self.neurons = Neurons(*torch.cat(tables, 1)[..., None])

    @property
    def relative_error(self) -> float:
        """The rounding error of a bound, as a fraction of the total magnitude of its terms."""
        return 4 * (math.sqrt(self.symbol_count) + 4) * FLOAT32_EPSILON

    def express_outputs(self, objectives: Tensor) -> AffineRows:
        """Express weighted sums of the outputs. `objectives` has the shape (count, outputs)."""
        relaxation = self.relaxation
        center = evaluate_at_center(relaxation, objectives[None])[0]
        return self._express_densely(relaxation.network.output_index, LinearForm(objectives[None]), center)

    def express_neurons(self, node_index: int, indices: Tensor, signs: Tensor) -> AffineRows:
        """Express the change from the centre of the node's values at `indices`, times `signs`."""
        form = self._select_neurons(node_index, indices, signs)
        return self._express_densely(node_index, form, torch.zeros_like(signs))

    def to_inputs(self, symbols: Tensor) -> Tensor:
        """Return the network's flat inputs for the rows of `symbols`, of shape (count, `input_count`)."""
        network, changes = self.relaxation.network, symbols * self.relaxation.region.radii
        for node in reversed(network.nodes[1 : network.entry_index + 1]):
            assert isinstance(node, AffineNode)
            # These maps only scale and permute, so the inverse is the transpose over the squared factors.
            ((source, linear),) = node.terms
            squares = linear.apply_transpose(linear.apply(changes.new_ones(1, network.nodes[source].size)))
            changes = linear.apply_transpose(changes) / squares.clamp(min=TINY)
        return self.relaxation.bounds[0].center + changes

    def _express_densely(self, node_index: int, form: LinearForm, center: Tensor) -> AffineRows:
        rows, columns, values, offset, error = self._express_form(node_index, form)
        weights = values.new_zeros(self.symbol_count, len(center)).index_put_((columns, rows), values)
        center = center + offset
        return AffineRows(
            weights, center, error + self.relative_error * (weights.abs().sum(0) + center.abs())
        )

    def _select_neurons(self, node_index: int, indices: Tensor, signs: Tensor) -> LinearForm:
        node = self.relaxation.network.nodes[node_index]
        return LinearForm.from_indices(indices[None], signs[None], node.size, node.feature_shape)

    def _add_relu_layer(self, index: int, source: int) -> list[Tensor]:
        """Append a layer if the ReLU node `index` has unstable neurons, and return their `Neurons` table."""
        bounds = self.relaxation.bounds[source]
        slope, is_unstable = bounds.compute_upper_line()[0], bounds.unstable
        gap = torch.maximum(-bounds.lower * slope, bounds.upper * (1 - slope)).clamp_(min=TINY)
        half_gap = gap * is_unstable * (0.5 + 4 * FLOAT32_EPSILON)
        self._substitutions[index] = _Substitution(
            slope,
            slope * bounds.center - bounds.center.relu() + half_gap,
            slope * bounds.error,
            half_gap,
            (is_unstable.cumsum(1) + self.symbol_count - 1).float(),
        )
        if not len(indices := is_unstable[0].nonzero()[:, 0]):
            return []
        chunk_size = max(1, get_max_weight_count(indices.device) // self.relaxation.get_form_width(source))
        chunks = []
        for start in range(0, len(indices), chunk_size):
            form = self._select_neurons(source, indices[start : start + chunk_size], slope.new_ones(1))
            rows, *others = self._express_form(source, form)
            chunks.append((rows + start, *others))
            self.entry_count += len(rows)
            if self.entry_count > self._max_entry_count:
                raise ZonotopeTooLargeError
        rows, columns, values, offset, error = map(torch.cat, zip(*chunks, strict=True))
        first, self.symbol_count = self.symbol_count, self.symbol_count + len(indices)
        matrices = SparseMatrix.build_with_transpose(rows, columns, values, (len(indices), first))
        layer_rows = slice(first - self.input_count, self.symbol_count - self.input_count)
        self.layers.append(layer := ZonotopeLayer(layer_rows, slice(first, self.symbol_count), *matrices))
        center, lower, upper, own_error, slope, half_gap = torch.cat([*bounds, slope, half_gap])[:, indices]
        center, radius = center + offset, layer.absolute.multiply(values.new_ones(first, 1))[:, 0]
        error = error + own_error + self.relative_error * (radius + center.abs())
        return [torch.stack([center, radius + error + TINY, error, lower, upper, slope, half_gap])]

    def _build_smooth_substitution(self, index: int) -> _Substitution:
        """A smooth activation has no symbols: the distance between its two lines counts as an error."""
        (source,) = self.relaxation.network.nodes[index].sources
        lines, bounds = self.relaxation.activations[index], self.relaxation.bounds[source]
        max_change = torch.maximum(bounds.upper - bounds.center, bounds.center - bounds.lower) + bounds.error
        slope, offset = lines.slope + lines.slope_gap / 2, lines.offset + lines.offset_gap / 2
        error = (lines.slope_gap.abs() * max_change + lines.offset_gap.abs()) / 2
        return _Substitution(slope, offset, error, torch.zeros_like(slope), torch.zeros_like(slope))

    def _express_form(self, node_index: int, form: LinearForm) -> tuple[Tensor, ...]:
        """Return each row's change as the (rows, columns, values) of its weights, an offset and an error."""
        entries, errors = [], [form.weights.new_zeros(form.weights.shape[:2])]

        def add_entries(form: LinearForm, scale: Tensor, symbol: Tensor) -> None:
            weights, symbol = form.weights[0], form.align_values(symbol)[0]
            if not form.window:
                used = scale[0].nonzero()[:, 0]
                weights, symbol, scale = weights[:, used], symbol[:, used], scale[:, used]
            weights = weights * form.align_values(scale)[0]
            rows, positions = weights.nonzero(as_tuple=True)
            entries.append(
                (rows, symbol.expand_as(weights)[rows, positions].long(), weights[rows, positions])
            )

        def substitute(index: int, form: LinearForm) -> tuple[Tensor, Tensor]:
            slope, offset, error, scale, symbol = self._substitutions[index]
            add_entries(form, scale, symbol)
            errors.append(compute_dot_products(form.weights.abs(), form.align_values(error)))
            return form.weights * form.align_values(slope), compute_dot_products(
                form.weights, form.align_values(offset)
            )

        entry_form, offset = self.relaxation.back_substitute(node_index, form, substitute)
        radii = self.relaxation.region.radii
        add_entries(entry_form, radii, torch.arange(self.input_count, device=radii.device).float()[None])
        return *map(torch.cat, zip(*entries, strict=True)), offset[0], torch.cat(errors).sum(0)
