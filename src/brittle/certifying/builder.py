"""Construction of a `Network` from operations on tensors of any shape."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import reduce

import torch
from torch import Tensor

from brittle.certifying.linear_maps import Convolution, Dense, FeatureMapShape, Gather, LinearMap, Pair, Scale
from brittle.certifying.network import ActivationNode, AffineNode, Network, Node, ReLUNode, SmoothNode
from brittle.certifying.smooth_activations import SMOOTH_ACTIVATIONS

MAX_VALUE_COUNT = 10_000_000
# A bias of -inf or the lowest float disables a class, and would make every bound NaN. Raising it to a finite
# value is sound, as that only makes the class a stronger competitor.
MAX_INFINITE_MASK, FINITE_MASK = -1e30, -1e12


class NetworkTooLargeError(Exception):
    pass


@dataclass(frozen=True)
class TracedTensor:
    """A tensor that depends on the input. `indices` has its shape, and locates each entry in the node.

    Reshaping, slicing and transposing change only `indices`, so they add no cost to the bounds.
    """

    node: int
    indices: Tensor

    @property
    def shape(self) -> torch.Size:
        return self.indices.shape

    def with_indices(self, indices: Tensor) -> "TracedTensor":
        return TracedTensor(self.node, indices)


Operand = TracedTensor | Tensor | float


class NetworkBuilder:
    def __init__(self, example: Tensor) -> None:
        self.device = example.device
        self.nodes: list[Node] = [Node(example.numel(), None)]
        self.input = TracedTensor(0, self._make_indices(*example.shape))

    def add_weighted_sum(self, *terms: tuple[Operand, Tensor | float]) -> TracedTensor:
        """Add the sum of operand × constant factor over `terms`. Shapes broadcast."""
        tensors = [
            part.indices if isinstance(part, TracedTensor) else self._to_constant(part)
            for term in terms
            for part in term
        ]
        shape = torch.broadcast_tensors(*tensors)[0].shape
        values = [
            (value.with_indices(value.indices.expand(shape)), factor)
            for value, factor in terms
            if isinstance(value, TracedTensor)
        ]
        first = self._materialize_tensor(values[0][0])
        order, feature_shape = first.indices.flatten().argsort(), self.nodes[first.node].feature_shape

        def flatten_in_order(constant: Tensor) -> Tensor:
            return constant.expand(shape).flatten()[order]

        maps = tuple(
            (
                self._reorder_node(value.node, flatten_in_order(value.indices)),
                _build_scale_map(flatten_in_order(self._to_constant(factor)), feature_shape),
            )
            for value, factor in [(first, values[0][1]), *values[1:]]
        )
        biases = [
            self._to_constant(part) * factor for part, factor in terms if not isinstance(part, TracedTensor)
        ]
        flat_bias = flatten_in_order(reduce(torch.add, biases)) if biases else None
        return TracedTensor(
            self._append_node(AffineNode(len(order), feature_shape, maps, flat_bias)), first.indices
        )

    def add_relu(self, value: TracedTensor) -> TracedTensor:
        value = self._materialize_tensor(value)
        node = self.nodes[value.node]
        return TracedTensor(
            self._append_node(ReLUNode(node.size, node.feature_shape, value.node)), value.indices
        )

    def add_smooth(self, value: TracedTensor, name: str) -> TracedTensor:
        """Add the activation `name` of `SMOOTH_ACTIVATIONS`."""
        value = self._materialize_tensor(value)
        node = self.nodes[value.node]
        smooth = SmoothNode(node.size, node.feature_shape, value.node, SMOOTH_ACTIVATIONS[name])
        return TracedTensor(self._append_node(smooth), value.indices)

    def is_sigmoid_of(self, gate: TracedTensor, value: TracedTensor) -> bool:
        node = self.nodes[gate.node]
        return (
            isinstance(node, SmoothNode)
            and node.activation is SMOOTH_ACTIVATIONS["sigmoid"]
            and node.source == value.node
            and gate.indices.equal(value.indices)
        )

    def add_maximum(self, first: Operand, second: Operand) -> TracedTensor:
        if not isinstance(first, TracedTensor) or not isinstance(second, TracedTensor):
            constant, value = (second, first) if isinstance(first, TracedTensor) else (first, second)
            return self.add_weighted_sum(
                (self.add_relu(self.add_weighted_sum((value, 1), (constant, -1))), 1), (constant, 1)
            )
        difference = self.add_weighted_sum((first, -1), (second, 1))
        maximum = self.add_weighted_sum((self.add_relu(difference), 1), (first, 1))
        pair = self.nodes[difference.node].sources
        self.nodes[maximum.node] = replace(self.nodes[maximum.node], maximum_of=pair)  # type: ignore[call-arg]
        return maximum

    def add_minimum(self, first: Operand, second: Operand) -> TracedTensor:
        return self.add_weighted_sum(
            (self.add_maximum(self._negate_operand(first), self._negate_operand(second)), -1)
        )

    def add_dense(self, value: TracedTensor, weight: Tensor, bias: Tensor | None = None) -> TracedTensor:
        """Add the product with `weight` along the last axis."""
        weight, indices = self._to_constant(weight), value.indices.flatten()
        if len(indices) == weight.shape[1] and self._is_permutation(value):
            # Permuting the columns once avoids permuting the values in every pass.
            source, weight = value.node, weight[:, indices.argsort()]
        else:
            source = self._reorder_node(value.node, indices)
        outputs = self._make_indices(*value.shape[:-1], len(weight))
        flat_bias = None if bias is None else self._to_constant(bias).expand(outputs.shape).flatten()
        return TracedTensor(
            self._append_node(AffineNode(outputs.numel(), None, ((source, Dense(weight)),), flat_bias)),
            outputs,
        )

    def add_convolution(
        self,
        value: TracedTensor,
        weight: Tensor,
        bias: Tensor | None,
        stride: Pair,
        padding: Pair = (0, 0),
        dilation: Pair = (1, 1),
        groups: int = 1,
    ) -> TracedTensor:
        if len(value.indices) > 1:
            crops = (value.with_indices(indices) for indices in value.indices.split(1))
            settings = (weight, bias, stride, padding, dilation, groups)
            return self.add_concatenation(
                torch.cat, [self.add_convolution(crop, *settings) for crop in crops]
            )
        indices = value.indices[0].permute(1, 2, 0)
        feature_shape = FeatureMapShape(*indices.shape)
        source = self._reorder_node(value.node, indices.flatten(), feature_shape)
        weight = self._to_constant(weight).contiguous(memory_format=torch.channels_last)
        linear = Convolution(weight, feature_shape, stride, padding, dilation, groups)
        outputs = self._make_indices(1, *linear.target)
        flat_bias = None if bias is None else self._to_constant(bias).expand(outputs.shape).flatten()
        node = AffineNode(outputs.numel(), linear.target, ((source, linear),), flat_bias)
        return TracedTensor(self._append_node(node), outputs.permute(0, 3, 1, 2))

    def add_gather(self, node: int, indices: Tensor) -> TracedTensor:
        """Add the sums of the node's values over the last axis of `indices`. A negative index adds zero."""
        size, outputs = self.nodes[node].size, self._make_indices(*indices.shape[:-1])
        linear = Gather(indices.where(indices >= 0, size).reshape(outputs.numel(), -1), size)
        return TracedTensor(self._append_node(AffineNode(outputs.numel(), None, ((node, linear),))), outputs)

    def add_concatenation(
        self, join: Callable[..., Tensor], parts: Sequence[TracedTensor | Tensor], axis: int = 0
    ) -> TracedTensor:
        """Add `torch.cat` or `torch.stack`, as the sum of the zero-padded `parts`."""

        def pad_part(part_index: int, content: Tensor, fill: float) -> Tensor:
            padding = [content.new_full(part.shape, fill) for part in parts]
            return join([*padding[:part_index], content, *padding[part_index + 1 :]], axis)

        terms = [
            self.add_gather(part.node, pad_part(index, part.indices, -1)[..., None])
            if isinstance(part, TracedTensor)
            else pad_part(index, part, 0)
            for index, part in enumerate(parts)
        ]
        return self.add_weighted_sum(*((term, 1) for term in terms))

    def build_network(self, output: TracedTensor) -> Network:
        """Return the network without the nodes on which `output` does not depend."""
        output_index = self._reorder_node(output.node, output.indices.flatten())
        reachable = {0, output_index}
        for index in range(output_index, 0, -1):
            if index in reachable:
                reachable.update(self.nodes[index].sources)
        new_indices = {old: new for new, old in enumerate(sorted(reachable))}
        nodes = tuple(_reindex_node(self.nodes[old], new_indices) for old in new_indices)
        return Network(nodes, tuple(self.input.shape[1:]), tuple(output.shape[1:]), self.device)

    def _negate_operand(self, operand: Operand) -> Operand:
        return self.add_weighted_sum((operand, -1)) if isinstance(operand, TracedTensor) else -operand

    def _is_permutation(self, value: TracedTensor) -> bool:
        return value.indices.flatten().sort().values.equal(self._make_indices(self.nodes[value.node].size))

    def _materialize_tensor(self, value: TracedTensor) -> TracedTensor:
        """Return an equal tensor that contains each entry of its node exactly once."""
        return value if self._is_permutation(value) else self.add_gather(value.node, value.indices[..., None])

    def _reorder_node(self, node: int, indices: Tensor, feature_shape: FeatureMapShape | None = None) -> int:
        """Return the index of a node that contains exactly `indices` of `node`, in that order."""
        if indices.equal(self._make_indices(self.nodes[node].size)) and feature_shape in (
            None,
            self.nodes[node].feature_shape,
        ):
            return node
        gathered = self.add_gather(node, indices[:, None]).node
        self.nodes[gathered] = replace(self.nodes[gathered], feature_shape=feature_shape)
        return gathered

    def _append_node(self, node: Node) -> int:
        if sum(earlier.size for earlier in self.nodes) + node.size > MAX_VALUE_COUNT:
            raise NetworkTooLargeError(
                f"more than {MAX_VALUE_COUNT:,} values for one input, over all its layers"
            )
        if isinstance(node, AffineNode) and node.bias is not None:
            node = replace(node, bias=node.bias.masked_fill(node.bias < MAX_INFINITE_MASK, FINITE_MASK))
        self.nodes.append(node)
        return len(self.nodes) - 1

    def _make_indices(self, *shape: int) -> Tensor:
        return torch.arange(math.prod(shape), device=self.device).view(shape)

    def _to_constant(self, constant: Tensor | float) -> Tensor:
        return torch.as_tensor(constant).detach().to(self.device, torch.float32, copy=True)


def _build_scale_map(factors: Tensor, feature_shape: FeatureMapShape | None) -> LinearMap:
    if (factors == 1).all():
        return Scale()
    periods = [1, feature_shape.channels] if feature_shape else [1]
    period = next((n for n in periods if (factors.view(-1, n) == factors[:n]).all()), len(factors))
    return Scale(factors[:period].clone())


def _reindex_node(node: Node, new_indices: dict[int, int]) -> Node:
    if isinstance(node, ActivationNode):
        return replace(node, source=new_indices[node.source])
    if isinstance(node, AffineNode):
        terms = tuple((new_indices[source], linear) for source, linear in node.terms)
        return replace(node, terms=terms, maximum_of=tuple(new_indices[source] for source in node.maximum_of))
    return node
