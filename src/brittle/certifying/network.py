"""A traced network: affine nodes and activations on flat tensors, in which all operations are expressed."""

import math
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property, reduce

import torch
from torch import Tensor

from brittle.certifying.linear_maps import FeatureMapShape, Gather, LinearMap, Scale
from brittle.certifying.smooth_activations import SmoothActivation
from brittle.core.arithmetic import use_strict_float32

# The gap between 1 and the next float32: twice the maximum relative error of one rounding.
FLOAT32_EPSILON = 2.0**-23


@dataclass(frozen=True, eq=False)
class Node:
    """The input node, and the base class of the others. Nodes refer to earlier nodes by index."""

    size: int
    feature_shape: FeatureMapShape | None

    @property
    def sources(self) -> tuple[int, ...]:
        return ()


@dataclass(frozen=True, eq=False)
class AffineNode(Node):
    terms: tuple[tuple[int, LinearMap], ...]
    bias: Tensor | None = None
    # Two nodes whose elementwise maximum this is. Interval bounds cannot infer that from `terms`.
    maximum_of: tuple[int, ...] = ()

    @property
    def sources(self) -> tuple[int, ...]:
        return (*(source for source, _ in self.terms), *self.maximum_of)

    def apply_linear(self, values: dict[int, Tensor]) -> Tensor:
        return reduce(torch.add, (linear.apply(values[source]) for source, linear in self.terms))

    @cached_property
    def relative_error(self) -> float:
        """The float32 rounding error of the sum, as a fraction of the total magnitude of its terms.

        Errors accumulate like a random walk (Higham and Mary 2019). The worst case has no square root.
        """
        return (math.sqrt(sum(linear.fan_in for _, linear in self.terms)) + 4) * FLOAT32_EPSILON

    @cached_property
    def bias_error(self) -> Tensor | float:
        return 0.0 if self.bias is None else self.bias.abs() * self.relative_error


@dataclass(frozen=True, eq=False)
class ActivationNode(Node):
    source: int

    @property
    def sources(self) -> tuple[int, ...]:
        return (self.source,)


@dataclass(frozen=True, eq=False)
class ReLUNode(ActivationNode):
    pass


@dataclass(frozen=True, eq=False)
class SmoothNode(ActivationNode):
    activation: SmoothActivation


@dataclass(frozen=True, eq=False)
class Network:
    """Node 0 is the input and the last node is the output. The weights are copies made during tracing."""

    nodes: tuple[Node, ...]
    input_shape: tuple[int, ...]
    output_shape: tuple[int, ...]
    device: torch.device
    # Cache of `Relaxation.get_form_width`, by node index.
    form_widths: dict[int, int] = field(default_factory=dict)

    def __call__(self, inputs: Tensor) -> Tensor:
        return self.evaluate_from(0, inputs.flatten(1)).reshape(len(inputs), *self.output_shape)

    def evaluate_from(self, start: int, start_values: Tensor) -> Tensor:
        """Return the flat output, given the flat values of node `start`: 0 or `entry_index`."""
        values = {start: start_values}
        for index, node in enumerate(self.nodes[start + 1 :], start + 1):
            if isinstance(node, ReLUNode):
                values[index] = values[node.source].relu()
            elif isinstance(node, SmoothNode):
                values[index] = node.activation.function(values[node.source])
            elif isinstance(node, AffineNode):
                total = node.apply_linear(values)
                values[index] = total if node.bias is None else total + node.bias
        return values[self.output_index]

    @property
    def output_index(self) -> int:
        return len(self.nodes) - 1

    @cached_property
    def relu_count(self) -> int:
        return sum(node.size for node in self.nodes if isinstance(node, ReLUNode))

    @cached_property
    def smooth_count(self) -> int:
        return sum(node.size for node in self.nodes if isinstance(node, SmoothNode))

    @cached_property
    def entry_index(self) -> int:
        """The last node that only rescales and permutes the input, where the region is still a ball."""
        consumer_counts = Counter(source for node in self.nodes for source in node.sources)
        index = 0
        while (
            index < self.output_index
            and consumer_counts[index] == 1
            and _is_one_to_one(self.nodes[index + 1])
        ):
            index += 1
        return index

    @cached_property
    def exact_interval_nodes(self) -> frozenset[int]:
        """The nodes whose interval bounds are exact over a box, and therefore cannot be tightened."""
        exact = set(range(self.entry_index + 1))
        for index, node in enumerate(self.nodes):
            if isinstance(node, AffineNode) and len(node.terms) == 1:
                ((source, _),) = node.terms
                if source == self.entry_index or (source in exact and _is_one_to_one(node)):
                    exact.add(index)
        return frozenset(exact)

    @cached_property
    def elementwise_nodes(self) -> frozenset[int]:
        """The nodes that only rescale, shift and permute the input."""
        elementwise = {0}
        for index, node in enumerate(self.nodes):
            if _is_one_to_one(node) and node.sources[0] in elementwise:
                elementwise.add(index)
        return frozenset(elementwise)


def _is_one_to_one(node: Node) -> bool:
    if not isinstance(node, AffineNode) or len(node.terms) > 1:
        return False
    ((_, linear),) = node.terms
    if isinstance(linear, Gather):
        return linear.fan_in == 1 and len(linear.indices.unique()) == len(linear.indices)
    return isinstance(linear, Scale)


@contextmanager
def use_full_precision(device: torch.device) -> Iterator[None]:
    """Disable autocast and reduced-precision matrix products (TF32), as the rounding margin assumes."""
    with use_strict_float32(), torch.autocast(device.type, enabled=False):
        yield
