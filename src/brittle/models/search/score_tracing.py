"""Tracing of a forward pass for internal tensors that act as class scores.

A tensor is recognised by its values: it has one column per class, and its argmax agrees with the model's
predictions. Distances to labelled reference points count too, after a soft nearest-neighbour relaxation.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from brittle.models.call_signature import Function
from brittle.models.interception import SIGMOIDS
from brittle.models.search.recording import flatten_tensors, get_function_name
from brittle.models.search.unrolling import BACKWARD_FUNCTIONS

# Operations whose input is ranked, and those whose output is a new set of scores whatever their input.
SELECTIONS = frozenset({"argmax", "argmin", "max", "min", "topk", "sort", "argsort", "kthvalue"})
LAYERS = frozenset({"linear", "addmm", "matmul", "mm", "bmm", "einsum", "conv2d", "convolution"})
EXPORTS = frozenset({"numpy", "array", "tolist"})
# The minimum correlation between the image and a purified version of it.
MIN_IMAGE_CORRELATION = 0.5
# A layer's bias, scale and shape may be applied by separate calls.
AFFINE_OPERATIONS = frozenset({"add", "radd", "iadd", "sub", "mul", "rmul", "div", "truediv", "batch_norm"})
# The maximum number of score vectors per image in one tensor.
MAX_STACK_SIZE = 256
MAX_DISCRETE_LEVEL_COUNT = 16
# The minimum agreement with the predictions, on a scale from 0 at chance to 1.
MIN_AGREEMENT = 0.3
# The temperatures of a soft nearest-neighbour vote, as fractions of the distance between the nearest
# reference point and the one at `NEIGHBOUR_RANK`.
NEIGHBOUR_TEMPERATURES, NEIGHBOUR_RANK = (0.25, 1.0), 20

# A function name, the length of the tensor's last axis, and the number of earlier calls with both the same.
CallKey = tuple[str, int, int]
# Maps a traced tensor and the number of images to scores of shape (images, members, classes).
ScoreConversion = Callable[[Tensor, int], Tensor]


class ScoreHead(NamedTuple):
    key: CallKey
    convert: ScoreConversion
    # Its scores on the traced images.
    scores: Tensor
    # Whether it is computed from other heads, as the input of a final argmax is.
    is_derived: bool = False
    is_neighbour_vote: bool = False


class LayerInput(NamedTuple):
    """A layer whose input is approximately `slope * images + intercept`, per channel."""

    weight: Tensor
    slope: Tensor
    intercept: Tensor
    # The earlier calls with `weight`, as when the purification itself runs the classifier's layers.
    skipped_count: int


@dataclass(frozen=True)
class ForwardTrace:
    heads: list[ScoreHead] = field(default_factory=list)
    # Whether the model processes its images one at a time, so that `heads` refer to batches of one.
    is_per_image: bool = False
    # Whether its layers were traced as ATen operators, since they run outside Python.
    is_compiled: bool = False
    has_backward_pass: bool = False
    # Whether some layer's weights are applied more than once to one image.
    has_repeated_layers: bool = False
    # The number of torch calls in a pass on one image.
    call_count: int = 0
    # Whether each class has its own scalar head that ends in a sigmoid.
    has_scalar_heads: bool = False
    # The last layer that receives a version of the image, if other layers precede it.
    classifier_input: LayerInput | None = None
    # The last features that are converted to NumPy or to a list, or whose values are ranked.
    feature_key: CallKey | None = None


class KeyedCallMode(TorchFunctionMode):
    """Pass to `on_tensor` each call's floating-point result, or the input of a selection or an export."""

    def __init__(self) -> None:
        super().__init__()
        self.is_below_autograd = False
        self._counts: Counter[tuple[str, int]] = Counter()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **(kwargs or {})), get_function_name(func).partition(".")[0].strip("_")
        tensor = args[0] if (name in SELECTIONS or name in EXPORTS) and args else result
        # `median` and its like return values and indices.
        tensor = tensor[0] if isinstance(tensor, tuple) and tensor else tensor
        if isinstance(tensor, Tensor) and tensor.ndim and tensor.is_floating_point():
            width = tensor.shape[-1]
            self.on_tensor((name, width, self._counts[name, width]), tensor, args)
            self._counts[name, width] += 1
        return result

    def on_tensor(self, key: CallKey, tensor: Tensor, args: tuple[Any, ...]) -> None:
        raise NotImplementedError


@contextmanager
def observe_operators(mode: KeyedCallMode) -> Iterator[None]:
    """Pass ATen operators to `mode` instead of Python calls, of which TorchScript makes none."""

    class OperatorMode(TorchDispatchMode):
        def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            # Enclosing function modes would intercept the operator, below autograd.
            with torch._C.DisableTorchFunction():
                return mode.__torch_function__(func, types, args, kwargs)

    mode.is_below_autograd = True
    # TorchScript's optimizer changes the sequence of operators after a few calls.
    with torch.jit.optimized_execution(False), OperatorMode():
        yield


class _TracedTensor(NamedTuple):
    values: Tensor
    # The keys of the recorded tensors from which it was computed.
    parents: list[CallKey]
    # For a selection's input: the tensors used afterwards that may hold a label for each of its columns.
    label_tables: list[Tensor]


class _Tracer(KeyedCallMode):
    def __init__(self, class_count: int, images: Tensor) -> None:
        super().__init__()
        self._class_count, self._images, self._image_count = class_count, images, len(images)
        self.has_layers, self.scalar_sigmoid_count = False, 0
        self.classifier_input: LayerInput | None = None
        self.feature_key: CallKey | None = None
        self.tensors: dict[CallKey, _TracedTensor] = {}
        self.call_count, self.has_backward_pass, self.has_repeated_layers = 0, False, False
        # Both hold the tensors too, so that their ids are not reused.
        self._keys: dict[int, tuple[CallKey, Tensor]] = {}
        self._weights: dict[int, Tensor] = {}
        self._call_counts: Counter[int] = Counter()
        # The label tables of the last selection of each width.
        self._label_tables: dict[int, list[Tensor]] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.call_count += 1
        self.scalar_sigmoid_count += func in SIGMOIDS and args[0].numel() == self._image_count
        self.has_backward_pass |= func in BACKWARD_FUNCTIONS
        if func in (torch.conv2d, torch.conv_transpose2d, functional.linear) and len(args) > 1:
            self._record_layer(*args[:2])
        for tensor in flatten_tensors(args) if self._label_tables else ():
            table = tensor.squeeze()
            is_table = table.shape[1:] == ((self._class_count,) if table.is_floating_point() else ())
            if table.ndim and is_table and len(table) in self._label_tables:
                self._label_tables[len(table)].append(table.detach().to(self._images.device))
        result = super().__torch_function__(func, types, args, kwargs)
        # The parts of a split tensor share the key of the first.
        if (parts := flatten_tensors(result)) and (first := self._keys.get(id(parts[0]))):
            self._keys |= {id(part): (first[0], part) for part in parts[1:]}
        return result

    def _record_layer(self, values: Tensor, weight: Tensor) -> None:
        is_repeated = id(weight) in self._weights
        self.has_repeated_layers |= is_repeated
        if self._weights and values.numel() == self._images.numel():
            images, values = self._images, values.detach().to(self._images).reshape(self._images.shape)
            (std, mean), (image_std, image_mean) = (
                torch.std_mean(each, (0, 2, 3), correction=0, keepdim=True) for each in (values, images)
            )
            correlation = ((values - mean) / std * (images - image_mean) / image_std).nanmean()
            if correlation > MIN_IMAGE_CORRELATION:
                slope = (std / image_std).nan_to_num(1.0, 1.0)
                layer = LayerInput(weight, slope, mean - slope * image_mean, self._call_counts[id(weight)])
                # Without an inner optimisation, a repeated layer is part of the classifier.
                self.classifier_input = None if is_repeated and not self.has_backward_pass else layer
        self._weights[id(weight)] = weight
        self._call_counts[id(weight)] += 1

    def on_tensor(self, key: CallKey, tensor: Tensor, args: tuple[Any, ...]) -> None:
        name, width, _ = key
        self.has_layers |= name in LAYERS
        if self.has_layers and tensor.shape[:-1] == (self._image_count,) and name in EXPORTS | SELECTIONS:
            self.feature_key = key if width > self._class_count else self.feature_key
        # One column fewer is a binary model's single logit, or the classes without a rejection class.
        has_class_axis = width == self._class_count or (width == self._class_count - 1 and name in LAYERS)
        if not (has_class_axis or name in SELECTIONS) or not tensor.numel():
            return
        if tensor.numel() > MAX_STACK_SIZE * width * self._image_count:
            return
        parents = [self._keys[id(value)][0] for value in flatten_tensors(args) if id(value) in self._keys]
        # The model may compute some of its scores on the CPU.
        self.tensors[key] = traced = _TracedTensor(tensor.detach().to(self._images, copy=True), parents, [])
        if name not in SELECTIONS:
            self._keys[id(tensor)] = key, tensor
        elif not has_class_axis:
            self._label_tables[width] = traced.label_tables


@torch.no_grad()
def trace_forward_pass(model: Function, images: Tensor, class_count: int) -> tuple[ForwardTrace, Tensor]:
    """Return the trace of `model` on `images`, and its outputs."""

    is_compiled = False

    def run_tracer(batch: Tensor) -> tuple[_Tracer, Tensor]:
        tracer, copy = _Tracer(class_count, batch), batch.clone()
        with observe_operators(tracer) if is_compiled else tracer:
            outputs = model(copy)
        return tracer, outputs

    single = run_tracer(images[:1])[0]
    if not single.has_layers:
        is_compiled = True
        if (compiled := run_tracer(images[:1])[0]).has_layers:
            single = compiled
        is_compiled = single is compiled
    tracer, outputs = run_tracer(images)
    tensors = tracer.tensors
    if is_per_image := len(images) > 1 and len(tensors) > len(images) * len(single.tensors) / 2 + 2:
        tracers, rows = zip(*(run_tracer(image[None]) for image in images), strict=True)
        outputs = torch.cat(rows)
        tensors = {
            key: traced._replace(values=torch.stack([each.tensors[key].values for each in tracers]))
            for key, traced in single.tensors.items()
            if all(
                key in each.tensors and each.tensors[key].values.shape == traced.values.shape
                for each in tracers
            )
        }
    heads = list(_find_heads(tensors, outputs.argmax(1), class_count))
    trace = ForwardTrace(
        heads,
        is_per_image,
        is_compiled,
        has_backward_pass=tracer.has_backward_pass,
        has_repeated_layers=single.has_repeated_layers,
        call_count=single.call_count,
        has_scalar_heads=single.scalar_sigmoid_count >= class_count,
        classifier_input=tracer.classifier_input,
        feature_key=tracer.feature_key,
    )
    return trace, outputs


def _find_heads(
    tensors: dict[CallKey, _TracedTensor], predicted: Tensor, class_count: int
) -> Iterator[ScoreHead]:
    """Yield the tensors where scores first appear, and the scores that are ranked, in call order."""
    heads: dict[CallKey, list[ScoreHead]] = {}
    score_keys: set[CallKey] = set()
    for key, traced in tensors.items():
        name, width, _ = key
        if traced.values.numel() % (width * len(predicted)) or _is_discrete(traced.values):
            continue
        is_neighbour_vote = width not in (class_count, class_count - 1)
        options = (
            _iterate_neighbour_conversions(traced, class_count)
            if is_neighbour_vote
            else _iterate_class_conversions(class_count, (1, -1) if name in SELECTIONS else (1,))
        )
        candidates = [
            [
                ScoreHead(key, convert, convert(traced.values, len(predicted)), False, is_neighbour_vote)
                for convert in option
            ]
            for option in options
        ]
        best = max(candidates, key=lambda each: _measure_agreement(each[0].scores, predicted), default=None)
        if not best or _measure_agreement(best[0].scores, predicted) < MIN_AGREEMENT:
            continue
        parents = [parent for parent in traced.parents if parent in score_keys]
        score_keys.add(key)
        # Scores that return from NumPy have no parent, and no gradient either.
        is_copy = any(torch.equal(group[0].scores, best[0].scores) for group in heads.values())
        if name in LAYERS or not (parents or is_copy):
            heads[key] = best
        elif name in SELECTIONS:
            heads[key] = [best[0]._replace(is_derived=True)]
        elif name in AFFINE_OPERATIONS and len(parents) == 1 and parents[0] in heads:
            del heads[parents[0]]
            heads[key] = best
    for group in heads.values():
        yield from group


def _is_discrete(values: Tensor) -> bool:
    """Return whether `values` are one-hot vectors or vote counts, which have no gradient."""
    return len(values.unique()) <= min(MAX_DISCRETE_LEVEL_COUNT, values.numel() // 4)


def _measure_agreement(scores: Tensor, predicted: Tensor) -> float:
    """Return how often `scores` select `predicted`: 0 at chance and for constants, and 1 if always."""
    if len(scores) > 1 and torch.equal(scores, scores[:1].expand_as(scores)):
        return 0.0
    chance = 1 / scores.shape[2]
    return (float((scores.argmax(2) == predicted[:, None]).float().mean()) - chance) / (1 - chance)


def _arrange_members(values: Tensor, image_count: int, is_image_major: bool) -> Tensor:
    """Return `values` with shape (images, members, columns)."""
    if is_image_major:
        return values.reshape(image_count, -1, values.shape[-1]).float()
    return values.reshape(-1, image_count, values.shape[-1]).transpose(0, 1).float()


def _iterate_class_conversions(class_count: int, signs: tuple[int, ...]) -> Iterator[list[ScoreConversion]]:
    def build_conversion(sign: int, is_image_major: bool) -> ScoreConversion:
        def convert(values: Tensor, image_count: int) -> Tensor:
            scores = sign * _arrange_members(values, image_count, is_image_major)
            if scores.shape[2] == class_count:
                return scores
            if class_count == 2:
                return functional.pad(scores, (1, 0))
            return torch.cat([scores, scores.amin(2, keepdim=True)], 2)

        return convert

    return ([build_conversion(sign, is_image_major)] for sign in signs for is_image_major in (True, False))


def _iterate_neighbour_conversions(
    traced: _TracedTensor, class_count: int
) -> Iterator[list[ScoreConversion]]:
    """For each label table and sign, yield soft votes: per class, the log-sum-exp of the similarities."""

    def build_conversion(labels: Tensor, scale: float) -> ScoreConversion:
        columns = [(labels == label).nonzero()[:, 0] for label in range(class_count)]

        def convert(values: Tensor, image_count: int) -> Tensor:
            similarities = scale * _arrange_members(values, image_count, True)
            # A class without reference points gets the lowest similarity, which keeps the scores finite.
            lowest = similarities.amin(2).detach()
            return torch.stack(
                [similarities[..., column].logsumexp(2) if len(column) else lowest for column in columns], 2
            )

        return convert

    for table in traced.label_tables[:4]:
        for sign in (1, -1):
            nearest = (sign * traced.values).topk(min(NEIGHBOUR_RANK, len(table))).values
            if (spread := float((nearest[..., 0] - nearest[..., -1]).median())) > 0:
                labels = table.argmax(1) if table.ndim == 2 else table
                yield [build_conversion(labels, sign / (spread * each)) for each in NEIGHBOUR_TEMPERATURES]
