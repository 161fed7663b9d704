"""Conversion of a model's scores to logits, from probabilities or from one binary score."""

import contextlib
import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from brittle.core.errors import InputError
from brittle.models.call_signature import Function, ModelCall
from brittle.models.diagnostics import make_test_images
from brittle.models.interception import LastCallRecorder, record_activation

# Large enough for probabilities in bfloat16.
_PROBABILITY_SUM_TOLERANCE = 1e-2


@dataclass(frozen=True)
class OutputActivation:
    """A final softmax or sigmoid whose input can replace the scores."""

    is_sigmoid: bool
    # It is inside TorchScript or an exported graph.
    is_compiled: bool


@dataclass(frozen=True)
class LogitConversion:
    """Maps a `ModelCall` to a function from images to float32 logits."""

    activation: OutputActivation | None
    has_probabilities: bool
    # Class 1 is predicted where its logit exceeds this value.
    logit_threshold: float

    def __call__(self, call: ModelCall) -> Function:
        activation, logit_threshold = self.activation, self.logit_threshold

        def compute_logits(images: Tensor) -> Tensor:
            values = _capture_preactivations(call, images, activation) if activation else call(images)
            values = _compute_finite_log(values) if self.has_probabilities else values.float()
            if values.shape[1] == 1:
                return F.pad(values - logit_threshold, (1, 0))
            return (
                torch.stack([values[:, 0], values[:, 1] - logit_threshold], 1) if logit_threshold else values
            )

        return call.adapt_batch_size(compute_logits)


def infer_logit_conversion(call: ModelCall, images: Tensor, threshold: float | None) -> LogitConversion:
    """Infer once whether the scores are logits or probabilities.

    `threshold` is the probability above which a binary model predicts class 1.
    """
    if isinstance(threshold, list | tuple | dict):
        raise InputError("Only a multi-label audit takes a `threshold` by label: pass one probability.")
    if threshold is not None and not 0 < threshold < 1:
        raise InputError(f"`threshold` must be a probability between 0 and 1, got {threshold}.")
    if threshold is not None and call.column_count > 2:
        raise InputError(f"`threshold` requires two classes, but the model has {call.column_count}: omit it.")
    batch = call.select_batch(images)
    activation = find_output_activation(call, images)
    has_probabilities = not activation and (
        _is_distribution(call.test_scores.float()) if call.column_count > 1 else is_probability(call, batch)
    )
    logit_threshold = 0.0 if threshold is None else math.log(threshold / (1 - threshold))
    return LogitConversion(activation, has_probabilities, logit_threshold)


def has_output_activation(call: ModelCall, images: Tensor) -> bool:
    return find_output_activation(call, images) is not None


def find_output_activation(call: ModelCall, images: Tensor) -> OutputActivation | None:
    batch, scores = call.select_batch(images), call.test_scores
    # Probabilities and their logarithms have one sign, which spares most logits the search of a graph.
    has_one_sign = bool((scores >= 0).all() or (scores <= 0).all())
    for is_compiled in [False] * call.calls_activation + [True] * has_one_sign:
        with record_activation(is_compiled) as activation:
            scores = call(batch.clone()).float()
        if _matches_activation_output(activation, scores) and _matches_unsaturated_activation(
            call, batch, activation, is_compiled
        ):
            # Two columns can come from one sigmoid, as p and 1 - p.
            is_sigmoid = activation.is_sigmoid and activation.input.numel() == scores.numel()
            return OutputActivation(is_sigmoid, is_compiled)
    return None


def _capture_preactivations(call: ModelCall, images: Tensor, activation: OutputActivation) -> Tensor:
    with record_activation(activation.is_compiled) as recorder:
        call(images)
    return recorder.input.reshape(len(images), -1)


def _matches_activation_output(activation: LastCallRecorder, scores: Tensor) -> bool:
    """Return whether `scores` equal the recorded activation's output, its logarithm or its percentages."""
    if activation.output is None or activation.output.numel() not in (len(scores), scores.numel()):
        return False
    # A value from inside a `vmap` cannot be used outside it.
    with contextlib.suppress(RuntimeError):
        outputs = activation.output.reshape(len(scores), -1).float().to(scores.device)
        inputs = activation.input.reshape(len(scores), -1).to(scores.device)
        if outputs.shape[1] == 1 and scores.shape[1] == 2:
            scores = scores[:, 1:] if _is_distribution(scores) else scores
        # A softmax over another axis does not preserve the order of the classes.
        if outputs.shape == scores.shape and (outputs.gather(1, inputs.argsort(1)).diff() >= 0).all():
            tolerance = 16 * torch.finfo(activation.output.dtype).eps
            return any(
                form.allclose(outputs, tolerance, 1e-6) for form in (scores, scores.exp(), scores / 100)
            )
    return False


def _matches_unsaturated_activation(
    call: ModelCall, images: Tensor, activation: LastCallRecorder, is_compiled: bool
) -> bool:
    """Repeat the comparison with inputs in [-2, 2]: a saturated ensemble can equal its last member."""
    unsaturated = 4 * make_test_images(1, (1, 1, activation.input.numel())).view(activation.input.shape) - 2
    with record_activation(
        is_compiled, {activation.call_count: unsaturated.to(activation.input)}
    ) as overridden:
        scores = call(images.clone()).float()
    return overridden.call_count == activation.call_count and _matches_activation_output(overridden, scores)


def _is_distribution(scores: Tensor) -> bool:
    return bool((scores >= 0).all() and ((scores.sum(1) - 1).abs() <= _PROBABILITY_SUM_TOLERANCE).all())


def is_probability(call: ModelCall, images: Tensor) -> bool:
    """Return whether each of the model's scores is a probability instead of a logit."""

    def is_in_unit_interval(values: Tensor) -> bool:
        return not ((values < 0) | (values > 1)).any()

    with LastCallRecorder({F.linear}) as linear:
        scores = call(images.clone())
    if not is_in_unit_interval(scores) or (linear.output is not None and _is_view(scores, linear.output)):
        return False
    # A logit can be in [0, 1] by chance, but not also for inputs far outside the pixel range.
    try:
        return all(
            is_in_unit_interval(call(extreme))
            for extreme in (100 * images, -100 * images, 100 - 200 * images)
        )
    except (AssertionError, ValueError):
        return True


def _is_view(view: Tensor, base: Tensor) -> bool:
    return view is base or view._base is base


def _compute_finite_log(probabilities: Tensor) -> Tensor:
    """Return log-probabilities that are finite at 0 and 1, or the log-odds for a single column."""
    probabilities = probabilities if probabilities.dtype == torch.float64 else probabilities.float()
    tiny = torch.finfo(probabilities.dtype).tiny
    logs = probabilities.clamp(min=tiny).log()
    return (logs - (1 - probabilities).clamp(min=tiny).log() if logs.shape[1] == 1 else logs).float()
