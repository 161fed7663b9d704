"""Differentiable functions from images to a traced model's internal class scores, singly and aggregated."""

from contextlib import nullcontext, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from brittle.core.norms import TINY
from brittle.models.call_signature import Function
from brittle.models.interception import SIGMOIDS
from brittle.models.search.bpda import LayerInputMode
from brittle.models.search.builder import DISABLED_LOGIT_MAGNITUDE
from brittle.models.search.score_tracing import (
    CallKey,
    ForwardTrace,
    KeyedCallMode,
    LayerInput,
    ScoreHead,
    observe_operators,
)
from brittle.models.search.unrolling import UnrollingMode

# Above this cosine similarity, one set of scores counts as a shifted and scaled copy of another.
MAX_COSINE_SIMILARITY = 0.9999
# The maximum number of members that are attacked singly.
MAX_MEMBER_COUNT = 4
# The temperature of a soft vote, as a fraction of the standard deviation of a member's scores.
VOTE_TEMPERATURE = 0.3

# Heads, and a function from their scores, of shape (images, members, classes), to one set of scores.
Reduction = tuple[list[ScoreHead], Function]


def is_affine_copy(first: Tensor, second: Tensor) -> bool:
    """Return whether two score matrices differ only by a shift per image and a common positive scale."""
    first, second = ((values - values.mean(1, keepdim=True)).flatten() for values in (first, second))
    # With two classes any centred row is a multiple of any other, so the scale must be common to all images.
    return bool(functional.cosine_similarity(first, second, dim=0, eps=1e-30) > MAX_COSINE_SIMILARITY)


def build_surrogate_scores(model: Function, trace: ForwardTrace, outputs: Tensor) -> dict[str, Function]:
    """Return functions by description, most promising first, without copies of each other or of `outputs`."""
    sources = [head for head in trace.heads if not head.is_derived]
    members = [(head, index) for head in sources for index in range(head.scores.shape[1])]
    singles: dict[str, Reduction] = {}
    for position in torch.linspace(0, len(members) - 1, min(MAX_MEMBER_COUNT, len(members))).long().tolist():
        head, index = members[position]
        name = "soft nearest-neighbour vote" if head.is_neighbour_vote else "internal scores"
        description = f"the {name}" + f" ({position + 1} of {len(members)})" * (len(members) > 1)
        singles[description] = [head], partial(torch.select, dim=1, index=index)
    aggregates: dict[str, Reduction] = {}
    if len(members) > 1:
        scales = torch.cat([head.scores for head in sources], 1).std(2).mean(0).clamp(min=TINY)[:, None]
        aggregates["the mean of the internal scores"] = sources, partial(torch.mean, dim=1)
        aggregates["a soft vote of the internal scores"] = sources, partial(_compute_soft_vote, scales)
    # The first call of a loop needs none of its iterations, so it is the cheapest.
    options = singles | aggregates if trace.has_backward_pass else aggregates | singles
    for head in [head for head in trace.heads if head.is_derived][-1:]:
        options["the scores before the last ranking"] = [head], partial(torch.mean, dim=1)
    # A majority needs only some of the members, and the others may pull in another direction.
    if 2 < len(members) <= MAX_MEMBER_COUNT and not trace.has_backward_pass:
        for index in range(len(members)):
            description = f"the mean of the internal scores without number {index + 1}"
            options[description] = sources, partial(_compute_mean_without, index)
    functions: dict[str, Function] = {}
    is_enabled = (outputs > -DISABLED_LOGIT_MAGNITUDE).all(0)
    known_scores = [outputs[:, is_enabled]]
    for description, (heads, reduce) in options.items():
        scores = reduce(torch.cat([head.scores for head in heads], 1))[:, is_enabled]
        if not any(is_affine_copy(scores, known) for known in known_scores):
            known_scores.append(scores)
            function = partial(_compute_scores, model, heads, reduce, trace.is_compiled)
            functions[description] = partial(_map_images, function) if trace.is_per_image else function
    if trace.has_scalar_heads:
        functions["the class heads before their sigmoids"] = partial(_skip_scalar_sigmoids, model)
    return functions


def _skip_scalar_sigmoids(model: Function, images: Tensor) -> Tensor:
    class SkipMode(TorchFunctionMode):
        def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            is_scalar_sigmoid = func in SIGMOIDS and args[0].numel() == len(images)
            return args[0] if is_scalar_sigmoid else func(*args, **(kwargs or {}))

    with SkipMode():
        return model(images)


def _compute_soft_vote(scales: Tensor, scores: Tensor) -> Tensor:
    """Return the logarithm of the summed probabilities, to which a member that has changed adds little."""
    # Control flow can skip members, and then the scales are not aligned with them.
    scales = scales if len(scales) == scores.shape[1] else scales.mean()
    return (scores / (VOTE_TEMPERATURE * scales)).log_softmax(2).logsumexp(1)


def _compute_mean_without(index: int, scores: Tensor) -> Tensor:
    return scores.mean(1) - scores[:, index : index + 1].sum(1) / scores.shape[1]


def build_head_function(model: Function, head: ScoreHead) -> Function:
    return partial(_compute_scores, model, [head], partial(torch.mean, dim=1), False)


@torch.no_grad()
def capture_features(model: Function, key: CallKey, images: Tensor) -> tuple[Tensor, Tensor]:
    """Return the tensor at `key` and the outputs of `model`."""
    with _CaptureMode({key}, stops_early=False) as capture:
        outputs = model(images)
    return capture.tensors[key].float(), outputs


def bypass_purification(model: Function, layer: LayerInput, keeps_values: bool, images: Tensor) -> Tensor:
    """Run `model` with `images` as the input of `layer`, or with `keeps_values` only as its gradient."""

    def replace_input(purified: Tensor) -> Tensor:
        direct = (layer.slope * images + layer.intercept).reshape(purified.shape).to(purified.dtype)
        return purified.detach() + (direct - direct.detach()) if keeps_values else direct

    with LayerInputMode(0, replace_input, layer.weight, layer.skipped_count):
        return model(images.detach().clone())


def _map_images(function: Function, images: Tensor) -> Tensor:
    return torch.cat([function(image[None].clone()) for image in images])


class _CaptureComplete(BaseException):
    """Ends a forward pass early. It is not an `Exception`, which the model might catch."""


class _CaptureMode(KeyedCallMode):
    def __init__(self, keys: set[CallKey], stops_early: bool = True) -> None:
        super().__init__()
        self._keys, self._stops_early = keys, stops_early
        self.tensors: dict[CallKey, Tensor] = {}

    def on_tensor(self, key: CallKey, tensor: Tensor, args: tuple[Any, ...]) -> None:
        if key in self._keys:
            # Below autograd, a copy would not be connected to the graph.
            self.tensors[key] = tensor if self.is_below_autograd else tensor.clone()
            if self._stops_early and len(self.tensors) == len(self._keys):
                raise _CaptureComplete


def _compute_scores(
    model: Function, heads: list[ScoreHead], reduce: Function, is_compiled: bool, images: Tensor
) -> Tensor:
    """Run `model` until all `heads` exist. Return zeros if its control flow skips them all."""
    capture = _CaptureMode({head.key for head in heads}, stops_early=not is_compiled)
    # The model may disable gradients without a `with` block, and would then not restore them.
    with (
        torch.set_grad_enabled(torch.is_grad_enabled()),
        UnrollingMode() if images.requires_grad else nullcontext(),
        suppress(_CaptureComplete),
        observe_operators(capture) if is_compiled else capture,
    ):
        model(images)
    scores = [
        head.convert(tensor.to(images.device), len(images))
        for head in heads
        if (tensor := capture.tensors.get(head.key)) is not None
        and tensor.numel() == len(images) * head.scores.shape[1] * head.key[1]
    ]
    return reduce(torch.cat(scores, 1)) if scores else images.new_zeros(len(images), heads[0].scores.shape[2])
