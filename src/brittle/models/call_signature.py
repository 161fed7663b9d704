"""Inference of how to call a model so that any batch gives one row of scores per image."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from brittle.core.batching import is_out_of_memory
from brittle.core.errors import InputError
from brittle.models.call_failure import find_failure_hint
from brittle.models.errors import format_error
from brittle.models.frozen_scope import FrozenModelScope
from brittle.models.input_adapter import call_in_fixed_batches
from brittle.models.interception import OUTPUT_ACTIVATIONS, LastCallRecorder
from brittle.models.loaded import LoadedModel, get_model_pipeline
from brittle.models.outputs import build_score_extractor, is_score_shape, to_score_matrix
from brittle.models.state import ResettingModel

Function = Callable[[Tensor], Tensor]
Role = Literal["model", "detector"]
_EXPECTED_OUTPUT = {
    "model": "labels, or scores of shape (images, classes)",
    "detector": "one score for each image",
}


@dataclass
class QueryCounter:
    """The number of images that a model has received, including padding and failed calls."""

    count: int = 0

    def add_batch(self, images: Tensor, fixed_batch_size: int | None) -> None:
        # Unlike `len`, `shape` is not an operation in the model's fingerprint.
        self.count += images.shape[0] + -images.shape[0] % (fixed_batch_size or 1)


@dataclass(frozen=True)
class ModelCall:
    """A model with its inferred input dtype, output structure and batch size constraints."""

    model: Callable[[Tensor], Any]
    device: torch.device
    dtype: torch.dtype
    extract_scores: Callable[[Any], Any]
    column_count: int
    # The scores of the test batch.
    test_scores: Tensor
    counter: QueryCounter
    # Whether the test batch reached a softmax or a sigmoid, outside TorchScript and exported graphs.
    calls_activation: bool
    # Some models accept only one image per call. Others squeeze the batch axis and need at least two.
    single_image_only: bool = False
    needs_two_images: bool = False
    # The `fixed_batch_size` of `load_model`.
    fixed_batch_size: int | None = None

    def __call__(self, images: Tensor) -> Tensor:
        self.counter.add_batch(images, self.fixed_batch_size)
        return to_score_matrix(
            self.extract_scores(self.model(images.to(self.device, self.dtype))), len(images), self.device
        )

    def select_batch(self, images: Tensor) -> Tensor:
        """Return a batch from `images` that the network processes in one pass."""
        if self.fixed_batch_size:
            return images[torch.arange(self.fixed_batch_size) % len(images)]
        return images[:1] if self.single_image_only else images

    def adapt_batch_size(self, function: Function) -> Function:
        """Wrap `function`, which uses this call, to accept the batch sizes that the model rejects."""
        if self.fixed_batch_size:
            # `function` may record the final activation, so it must see one pass of the network at a time.
            function = partial(call_in_fixed_batches, function, batch_size=self.fixed_batch_size)
        if self.single_image_only:
            # Clone, because autograd forbids in-place operations on one of several views.
            return lambda images: torch.cat([function(image.clone()) for image in images.split(1)])
        if self.needs_two_images:
            return lambda images: (
                function(images) if len(images) > 1 else function(images.repeat(2, 1, 1, 1))[:1]
            )
        return function


def infer_model_call(
    model: Callable[[Tensor], Any],
    images: Tensor,
    scope: FrozenModelScope,
    role: Role = "model",
    counter: QueryCounter | None = None,
) -> ModelCall:
    """Try `model` on a batch and on a single image, in float32 and then in each dtype of its weights."""
    dtypes, counter = [torch.float32], counter or QueryCounter()
    for dtype in dtypes:
        batched, single = (_try_call(model, batch, dtype, role, counter) for batch in (images, images[:1]))
        if isinstance(single, ModelCall):
            if isinstance(batched, ModelCall) and batched.column_count == single.column_count:
                return batched
            return replace(single, single_image_only=True)
        if isinstance(batched, ModelCall):
            if isinstance(pair := _try_call(model, images[:2], dtype, role, counter), ModelCall):
                return replace(batched, needs_two_images=True)
            raise _make_failure_error(model, images, dtype, role, pair) from pair
        # The calls may have frozen more modules, with other dtypes.
        dtypes += [other for other in scope.dtypes if other not in dtypes]
        error = single if isinstance(single, InputError) else batched
    if isinstance(error, InputError):
        raise error
    raise _make_failure_error(model, images, dtypes[-1], role, error) from error


def _make_failure_error(
    model: Callable[[Tensor], Any], images: Tensor, dtype: torch.dtype, role: Role, error: Exception
) -> InputError:
    def accepts(batch: Tensor) -> bool:
        # Normalisation by channel would fail on another layout, before the network is reached.
        network = model.network if isinstance(model, LoadedModel) else model
        return isinstance(_try_call(network, batch, dtype, role, QueryCounter()), ModelCall)

    shape, hint = "×".join(map(str, images.shape[1:])), find_failure_hint(error, images, accepts)
    return InputError(f"The {role} fails on {shape} images ({format_error(error)}): {hint}.")


def _try_call(
    model: Callable[[Tensor], Any], images: Tensor, dtype: torch.dtype, role: Role, counter: QueryCounter
) -> ModelCall | Exception:
    pipeline = get_model_pipeline(model.model if isinstance(model, ResettingModel) else model)
    fixed_batch_size = pipeline.fixed_batch_size if pipeline else None
    counter.add_batch(images, fixed_batch_size)
    try:
        with LastCallRecorder({F.linear}) as last_linear, LastCallRecorder(OUTPUT_ACTIVATIONS) as activation:
            output = model(images.to(dtype, copy=True))
        extract_scores = build_score_extractor(output, len(images), last_linear)
        if (
            not isinstance(scores := extract_scores(output), Tensor)
            and np.asarray(scores).dtype.kind in "OSU"
        ):
            return InputError(f"The {role} returns text or objects: make it return numbers.")
        scores = torch.as_tensor(scores)
    except Exception as error:  # The user's code may raise anything.
        if is_out_of_memory(error):
            raise
        return error
    if not is_score_shape(tuple(scores.shape), len(images)) or not scores.numel():
        return InputError(
            f"The {role}'s output has shape {tuple(scores.shape)} for a batch of {len(images)}: it must "
            f"return {_EXPECTED_OUTPUT[role]}."
        )
    column_count = scores.numel() // len(images)
    return ModelCall(
        model,
        images.device,
        dtype,
        extract_scores,
        column_count,
        to_score_matrix(scores, len(images), images.device),
        counter,
        activation.call_count > 0,
        fixed_batch_size=fixed_batch_size,
    )
