"""One forward pass that bounds every node by intervals, tightened by back-substitution at activations."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache, reduce

import torch
from torch import Tensor

from brittle.certifying.linear_forms import LinearForm, compute_dot_products
from brittle.certifying.linear_maps import WeightedMap
from brittle.certifying.network import FLOAT32_EPSILON, AffineNode, Network, ReLUNode, SmoothNode
from brittle.certifying.region import InputRegion
from brittle.certifying.relaxation import ActivationLines, NodeBounds, Relaxation
from brittle.certifying.slope_optimizer import SlopeOptimizer

# In layers up to this size, bounding every neuron is cheaper than selecting the unstable ones.
MAX_SMALL_LAYER_SIZE = 128
MAX_OPTIMIZED_LAYER_SIZE = 1024


@dataclass(frozen=True)
class BoundMethod:
    back_substitutes: bool = True
    parallel: bool = False
    # Optimization steps for the lower slopes: per output bound, and per neuron of a dense layer.
    steps: int = 0
    inner_steps: int = 0


BOUND_METHODS = {
    "interval": BoundMethod(back_substitutes=False),
    "fast-lin": BoundMethod(parallel=True),
    "crown": BoundMethod(),
    "alpha-crown": BoundMethod(steps=20, inner_steps=4),
}


def get_max_weight_count(device: torch.device) -> int:
    """Return the maximum size of one weight tensor. A CPU is fastest while a few fit in its cache."""
    return 2**20 if device.type == "cpu" else 2**26


def propagate_bounds(
    network: Network,
    center: Tensor,
    radii: Tensor,
    norm: str,
    box: tuple[Tensor, Tensor] | None,
    method: BoundMethod,
) -> Relaxation:
    """Bound every node over the ball around each row of `center`. It and `radii` are (inputs, values)."""
    lower, upper = center - radii, center + radii
    if box:
        lower, upper = lower.clamp(*box), upper.clamp(*box)
        if norm == "linf":
            center, radii = (lower + upper) / 2, (upper - lower) / 2
        else:
            # Projecting the centre onto the box does not increase its distance to any point of the box.
            center = center.clamp(*box)
    error = torch.maximum(-lower, upper).mul_(2 * FLOAT32_EPSILON)
    bounds = {0: NodeBounds(center, lower - error, upper + error, error)}
    for index, node in enumerate(network.nodes[1 : network.entry_index + 1], 1):
        assert isinstance(node, AffineNode)
        bounds[index], radii = _propagate_affine(node, bounds), node.terms[0][1].absolute.apply(radii)
    entry = bounds[network.entry_index]
    box_limits = (entry.lower - entry.center, entry.upper - entry.center) if box and norm == "l2" else None
    relaxation = Relaxation(network, InputRegion(norm, radii, box_limits), bounds)

    for index, node in enumerate(network.nodes[network.entry_index + 1 :], network.entry_index + 1):
        if isinstance(node, AffineNode):
            bounds[index] = _propagate_affine(node, bounds)
            if norm == "l2":
                _tighten_by_ellipsoid(relaxation, node, index)
        elif isinstance(node, ReLUNode):
            if method.back_substitutes:
                if box_limits or node.source not in network.exact_interval_nodes:
                    _tighten_node(relaxation, node.source)
                relaxation.activations[index] = ActivationLines.from_relu(
                    bounds[node.source], method.parallel
                )
            center, lower, upper, error = bounds[node.source]
            bounds[index] = NodeBounds(center.relu(), lower.relu(), upper.relu(), torch.zeros_like(error))
        elif isinstance(node, SmoothNode):
            _propagate_smooth(relaxation, node, index, method)
    return optimize_intermediate_bounds(relaxation, method.inner_steps) if method.inner_steps else relaxation


def optimize_intermediate_bounds(relaxation: Relaxation, steps: int) -> Relaxation:
    """Tighten each dense layer's bounds with optimized slopes: there, few neurons carry much weight."""
    relaxation = relaxation.copy()
    for index in list(relaxation.activations)[1:]:
        node = relaxation.network.nodes[index]
        if isinstance(node, ReLUNode) and not node.feature_shape and node.size <= MAX_OPTIMIZED_LAYER_SIZE:
            _tighten_sides(
                relaxation, node.source, relaxation.bounds[node.source].unstable.repeat(1, 2), steps
            )
            relaxation.activations[index] = ActivationLines.from_relu(
                relaxation.bounds[node.source], parallel=False
            )
    return relaxation


def compute_upper_bound(relaxation: Relaxation, objectives: Tensor, method: BoundMethod) -> Tensor:
    """Bound weighted sums of the outputs above. `objectives` has the shape (inputs, count, outputs)."""
    if not method.back_substitutes:
        return evaluate_at_center(relaxation, objectives) + _compute_interval_increase(relaxation, objectives)
    output_index = relaxation.network.output_index
    substituted = evaluate_at_center(relaxation, objectives) + _compute_increase_in_chunks(
        relaxation, output_index, objectives, method.steps
    )
    # Over a large region the interval bound can be the tighter one.
    node_bounds = relaxation.bounds[output_index]
    return substituted.minimum(_maximize_over_box(objectives, node_bounds.lower, node_bounds.upper))


def _compute_interval_increase(relaxation: Relaxation, objectives: Tensor) -> Tensor:
    """Merge `objectives` into the last layer, so that its common terms cancel (Gowal et al. 2018)."""
    network = relaxation.network
    index, node = network.output_index, network.nodes[-1]
    if isinstance(node, AffineNode) and len(node.terms) == 1 and node.terms[0][0] >= network.entry_index:
        ((index, linear),) = node.terms
        objectives = linear.apply_transpose(objectives)
    if index == network.entry_index:
        return relaxation.region.compute_max_increase(LinearForm(objectives))
    center, lower, upper, _ = relaxation.bounds[index]
    return _maximize_over_box(objectives, lower - center, upper - center)


def _maximize_over_box(objectives: Tensor, lower: Tensor, upper: Tensor) -> Tensor:
    return compute_dot_products(objectives.relu(), upper[:, None]) + compute_dot_products(
        objectives.clamp(max=0), lower[:, None]
    )


def evaluate_at_center(relaxation: Relaxation, objectives: Tensor) -> Tensor:
    """Return each objective's value at the centre, plus the output's rounding error."""
    node_bounds = relaxation.bounds[relaxation.network.output_index]
    return compute_dot_products(objectives, node_bounds.center[:, None]) + compute_dot_products(
        objectives.abs(), node_bounds.error[:, None]
    )


def _propagate_affine(node: AffineNode, bounds: dict[int, NodeBounds]) -> NodeBounds:
    parts = []
    for source, linear in node.terms:
        center, lower, upper, error = bounds[source]
        rounding_error, middle = (
            torch.maximum(-lower, upper).mul_(node.relative_error),
            lower.lerp(upper, 0.5),
        )
        parts.append(
            (
                linear.apply(torch.stack([center, middle])),
                linear.absolute.apply(torch.stack([upper - middle, error]).add_(rounding_error)),
            )
        )
    values, magnitudes = (reduce(torch.add, column) for column in zip(*parts, strict=True))
    if node.bias is not None:
        values, magnitudes = values + node.bias, magnitudes + node.bias_error
    (center, middle), (half_width, error) = values.unbind(), magnitudes.unbind()
    lower, upper = middle - half_width, middle + half_width
    if node.maximum_of:
        first, second = (bounds[source] for source in node.maximum_of)
        lower = torch.maximum(lower, torch.maximum(first.lower, second.lower) - error)
        upper = torch.minimum(upper, torch.maximum(first.upper, second.upper) + error)
    return NodeBounds(center, lower, upper, error)


def _propagate_smooth(relaxation: Relaxation, node: SmoothNode, index: int, method: BoundMethod) -> None:
    network, is_elementwise = relaxation.network, node.source in relaxation.network.elementwise_nodes
    is_exact = is_elementwise or (
        node.source in network.exact_interval_nodes and not relaxation.region.box_limits
    )
    if method.back_substitutes and not is_exact:
        _tighten_node(relaxation, node.source, unstable_only=False)
    source = relaxation.bounds[node.source]
    center, limits = (
        node.activation.function(source.center),
        node.activation.compute_range(source.lower, source.upper),
    )
    relaxation.bounds[index] = NodeBounds(center, *limits, torch.zeros_like(center))
    if method.back_substitutes:
        # A curve on each input value maps a box to a box, which horizontal lines describe exactly.
        slopes, intercepts = (
            (center.new_zeros(2, *center.shape), torch.stack(limits))
            if is_elementwise and relaxation.region.norm == "linf"
            else node.activation.compute_lines(source.lower, source.upper)
        )
        relaxation.activations[index] = ActivationLines.from_lines(slopes, intercepts, source, center)


def _tighten_by_ellipsoid(relaxation: Relaxation, node: AffineNode, index: int) -> None:
    """Bound the first layer over the ellipsoid itself, which is far smaller than its enclosing box."""
    source, linear = node.terms[0]
    if len(node.terms) == 1 and source == relaxation.network.entry_index and isinstance(linear, WeightedMap):
        center, lower, upper, error = relaxation.bounds[index]
        half_width = linear.squared.apply(relaxation.region.radii.square()).relu_().sqrt_() + error
        relaxation.bounds[index] = NodeBounds(
            center, lower.maximum(center - half_width), upper.minimum(center + half_width), error
        )


def _tighten_node(relaxation: Relaxation, index: int, unstable_only: bool = True) -> None:
    """Tighten an activation's input. Stable ReLUs are linear, so large layers can skip them."""
    node, bounds = relaxation.network.nodes[index], relaxation.bounds
    if max(node.size, relaxation.get_form_width(index)) <= MAX_SMALL_LAYER_SIZE:
        objectives = build_signed_identity(node.size, relaxation.network.device).expand(
            len(relaxation), -1, -1
        )
        bounds[index] = bounds[index].tighten_bounds(
            _compute_increase_in_chunks(relaxation, index, objectives, 0)
        )
    elif not unstable_only:
        _tighten_sides(relaxation, index, torch.ones_like(bounds[index].unstable).repeat(1, 2), 0)
    else:
        # The bound that faces zero is tightened first, since it alone often proves the ReLU stable.
        positive = bounds[index].center > 0
        for sides in (torch.cat([positive, ~positive], 1), torch.cat([~positive, positive], 1)):
            _tighten_sides(relaxation, index, bounds[index].unstable.repeat(1, 2) & sides, 0)


def _tighten_sides(relaxation: Relaxation, index: int, selected: Tensor, steps: int) -> None:
    """Tighten the `selected` bounds: a mask over all lower bounds followed by all upper bounds."""
    node, node_bounds = relaxation.network.nodes[index], relaxation.bounds[index]
    counts = selected.sum(1).tolist()
    order = selected.byte().argsort(dim=1, descending=True, stable=True)
    increases = node_bounds.center.new_empty(selected.shape)
    for inputs, rows in _split_into_chunks(relaxation, index, counts, 2 * node.size):
        bound_indices = order[inputs, rows]
        form = LinearForm.from_indices(
            bound_indices % node.size, 2.0 * (bound_indices >= node.size) - 1, node.size, node.feature_shape
        )
        increases[inputs].scatter_(
            1, bound_indices, _compute_increase(relaxation[inputs], index, form, steps)
        )
    # Rows that only padded a chunk are discarded, so that no bound depends on the other inputs.
    relaxation.bounds[index] = node_bounds.tighten_bounds(increases.where(selected, torch.inf))


def _compute_increase_in_chunks(relaxation: Relaxation, index: int, objectives: Tensor, steps: int) -> Tensor:
    input_count, count, _ = objectives.shape
    if input_count * count * relaxation.get_form_width(index) <= get_max_weight_count(objectives.device):
        return _compute_increase(relaxation, index, LinearForm(objectives), steps)
    increases = objectives.new_empty(input_count, count)
    for inputs, rows in _split_into_chunks(relaxation, index, [count] * input_count, count):
        increases[inputs, rows] = _compute_increase(
            relaxation[inputs], index, LinearForm(objectives[inputs, rows]), steps
        )
    return increases


def _compute_increase(relaxation: Relaxation, index: int, form: LinearForm, steps: int) -> Tensor:
    if not steps:
        return relaxation.compute_max_increase(index, form)
    return SlopeOptimizer(relaxation, index).minimize_increase(form.to_dense(), steps)


def _split_into_chunks(
    relaxation: Relaxation, index: int, counts: list[int], total_row_count: int
) -> Iterator[tuple[slice, slice]]:
    """Yield the slices of (inputs, rows) to process together. Input i needs its first `counts[i]` rows."""
    max_row_count = max(
        1, get_max_weight_count(relaxation.network.device) // relaxation.get_form_width(index)
    )
    start = 0
    while start < len(counts):
        end, row_count = start + 1, counts[start]
        while end < len(counts) and (end + 1 - start) * max(row_count, counts[end]) <= max_row_count:
            end, row_count = end + 1, max(row_count, counts[end])
        if row_count:
            chunk_size = min(
                max_row_count, round_batch_size(math.ceil(row_count / math.ceil(row_count / max_row_count)))
            )
            for first in range(0, row_count, chunk_size):
                yield slice(start, end), slice(first, min(first + chunk_size, total_row_count))
        start = end


def round_batch_size(count: int) -> int:
    """Round `count` up by at most 1/8, since a CPU compiles a convolution for each distinct batch size."""
    return count + -count % (1 << max(count.bit_length() - 4, 0))


@lru_cache(maxsize=8)
def build_signed_identity(size: int, device: torch.device) -> Tensor:
    """Return objectives of shape (2 × size, size): the negated identity, followed by the identity."""
    identity = torch.eye(size, device=device)
    return torch.cat([-identity, identity])
