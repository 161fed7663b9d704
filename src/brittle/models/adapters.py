"""Module adapters for models that do not take tensors: NumPy functions, scikit-learn and ONNX Runtime."""

import contextlib
from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Tensor, nn

from brittle.core.batching import is_out_of_memory
from brittle.core.errors import InputError
from brittle.core.spec import ModelSpec
from brittle.models.outputs import MAX_CLASS_COUNT, SCORE_NAMES
from brittle.models.spec_metadata import apply_spec_metadata

_CHANNEL_COUNTS = (1, 3)
_INPUT_TYPES = {
    "tensor(float)": np.float32,
    "tensor(double)": np.float64,
    "tensor(float16)": np.float16,
    "tensor(uint8)": np.uint8,
}
_SCORE_TYPES = ("tensor(float)", "tensor(double)", "tensor(float16)")


def to_module(model: Any) -> Any:
    """Wrap `model` in a module that takes tensors. An object that is not a model is returned unchanged."""
    if isinstance(model, nn.Module):
        return model
    if callable(model):
        return FunctionAdapter(model)
    if hasattr(model, "get_inputs") and hasattr(model, "run"):
        return OnnxRuntimeAdapter(model)
    return SklearnAdapter(model) if hasattr(model, "predict") else model


class FunctionAdapter(nn.Module):
    """Call `function` with tensors or, if the first such call fails, with NumPy arrays."""

    def __init__(self, function: Callable[[Any], Any]) -> None:
        super().__init__()
        self.function, self.__name__ = function, getattr(function, "__name__", type(function).__name__)
        self._takes_arrays: bool | None = None

    def forward(self, images: Tensor) -> Any:
        if self._takes_arrays is not None:
            return self.function(images.cpu().numpy() if self._takes_arrays else images)
        try:
            output, self._takes_arrays = self.function(images.clone()), False
        except Exception as error:  # The user's code may raise anything.
            if not is_out_of_memory(error):
                with contextlib.suppress(Exception):
                    output, self._takes_arrays = self.function(images.cpu().numpy()), True
                    return output
            raise
        return output


class BlackBoxModel(nn.Module):
    """A model that runs entirely outside torch, so that it offers at most score access."""

    spec: ModelSpec


class SklearnAdapter(BlackBoxModel):
    """A fitted scikit-learn classifier, which receives each image flattened in CHW order."""

    def __init__(self, estimator: Any) -> None:
        super().__init__()
        self.estimator, self.__name__ = estimator, type(estimator).__name__
        self._classes = np.asarray(getattr(estimator, "classes_", []), dtype=object)
        if self._classes.ndim != 1 or len(self._classes) < 2:
            raise InputError(
                f"The {self.__name__} does not list two or more classes_: "
                "pass a fitted classifier, or a function from images to scores or labels."
            )
        self._class_indices = {name: index for index, name in enumerate(self._classes)}
        # Integer classes keep their values as column indices, so they match the labels even with gaps.
        class_names = [
            str(int(name) if isinstance(name, bool) else name).removesuffix(".0") for name in self._classes
        ]
        has_integer_classes = all(
            class_name.isdecimal() and int(class_name) < MAX_CLASS_COUNT for class_name in class_names
        )
        self._columns = (
            np.array(list(map(int, class_names))) if has_integer_classes else np.arange(len(class_names))
        )
        self.spec = ModelSpec(class_names=None if has_integer_classes else tuple(class_names))

    def forward(self, images: Tensor) -> np.ndarray:
        features = images.flatten(1).cpu().numpy()
        predicted = np.array([self._class_indices[name] for name in self.estimator.predict(features)])
        class_scores, fill_value = self._compute_scores(features, predicted)
        # `predict` is what is deployed, and a tuned threshold or a tie can make it differ from the argmax.
        mismatched = np.flatnonzero(
            (class_scores >= class_scores[np.arange(len(class_scores)), predicted, None]).sum(1) > 1
        )
        max_scores = class_scores[mismatched].max(1)
        class_scores[mismatched, predicted[mismatched]] = max_scores + 1e-4 * np.maximum(
            np.abs(max_scores), 1
        )
        scores = np.zeros((len(features), self._columns.max() + 1)) + fill_value
        scores[:, self._columns] = class_scores
        return scores

    def _compute_scores(self, features: np.ndarray, predicted: np.ndarray) -> tuple[np.ndarray, Any]:
        """Return scores with a column per entry of `classes_`, and a fill value for unused class indices."""
        # Prefer decision values, which do not saturate.
        if hasattr(self.estimator, "decision_function"):
            values = np.array(self.estimator.decision_function(features), np.float64).reshape(
                len(features), -1
            )
            values = np.hstack([-values, values]) / 2 if values.shape[1] == 1 else values
            if values.shape[1] == len(self._classes):
                return values, values.min(1, keepdims=True) - 1e3
        if hasattr(self.estimator, "predict_proba"):
            return np.array(self.estimator.predict_proba(features), np.float64), 0
        return (predicted[:, None] == np.arange(len(self._classes))).astype(np.float64), 0


class OnnxRuntimeAdapter(BlackBoxModel):
    """An ONNX Runtime session. `output` names the output that contains the scores."""

    def __init__(self, session: Any, output: str | None = None) -> None:
        super().__init__()
        self.session, self.__name__ = session, type(session).__name__
        inputs = session.get_inputs()
        if len(inputs) != 1 or inputs[0].type not in _INPUT_TYPES or len(inputs[0].shape) not in (2, 4):
            signature = ", ".join(f"{entry.name}: {entry.type} {entry.shape}" for entry in inputs)
            raise InputError(
                f"The ONNX model takes {signature}: export it with float or uint8 images as its only input, "
                "or pass a function that runs it."
            )
        self._input_name, self._dtype = inputs[0].name, _INPUT_TYPES[inputs[0].type]
        self._output_name = output or _select_output_name(session.get_outputs())
        self._batch_size, *sizes = (
            size if isinstance(size, int) and size > 0 else None for size in inputs[0].shape
        )
        self._is_flat, self._channels_last, spec = infer_input_layout(sizes)
        self.spec = apply_spec_metadata(spec, session.get_modelmeta().custom_metadata_map)

    def forward(self, images: Tensor) -> np.ndarray:
        names = self._input_name, self._output_name
        return run_session(self.session, *names, self.to_inputs(images), self._batch_size)

    def to_inputs(self, images: Tensor) -> np.ndarray:
        """Convert NCHW `images` to the session's layout and dtype."""
        if self._dtype is np.uint8:
            # Smoothing and finite differences pass values outside [0, 1], which the cast would wrap around.
            images = (images.clamp(0, 1) * 255).round()
        images = images.flatten(1) if self._is_flat else images
        inputs = (images.permute(0, 2, 3, 1) if self._channels_last else images).cpu().numpy()
        return inputs.astype(self._dtype, "C")


def run_session(
    session: Any, input_name: str, output_name: str, inputs: np.ndarray, batch_size: int | None
) -> np.ndarray:
    """Return one row of outputs per input. `batch_size` is the only one that `session` accepts, if any."""
    input_count, batch_size = len(inputs), batch_size or len(inputs)
    if padding := -input_count % batch_size:
        inputs = inputs[np.arange(input_count + padding) % input_count]
    outputs = [
        session.run([output_name], {input_name: chunk})[0].reshape(batch_size, -1)
        for chunk in np.split(inputs, len(inputs) // batch_size)
    ]
    return np.concatenate(outputs)[:input_count]


def infer_input_layout(sizes: list[int | None]) -> tuple[bool, bool, ModelSpec]:
    """Return whether an input of `sizes` per image is flat, whether it is HWC, and its spec."""
    if len(sizes) == 1:
        return True, False, ModelSpec()
    channels_last = is_channels_last(sizes)
    channels, height, width = (sizes[2], *sizes[:2]) if channels_last else sizes
    return False, channels_last, ModelSpec(channels, (height, width) if height and width else None)


def is_channels_last(sizes: list[int | None]) -> bool:
    """Return whether the image shape `sizes`, with None for dynamic axes, is HWC instead of CHW."""
    first, _, last = sizes
    if first in _CHANNEL_COUNTS or last in _CHANNEL_COUNTS:
        return first not in _CHANNEL_COUNTS
    # For other channel counts, the channel axis is the only fixed one, or the shorter outer one.
    return last is not None and (sizes[1] is None if first is None else last < first)


def _select_output_name(outputs: list[Any]) -> str:
    """Return the name of the score output or, if there is none, of the label output."""
    names = [output.name for output in outputs if output.type in _SCORE_TYPES]
    names = names or [output.name for output in outputs if output.type.startswith("tensor")]
    names = [name for name in names if name.lower() in SCORE_NAMES][:1] or names
    if len(names) != 1:
        raise InputError(
            f"Several outputs of the ONNX model ({', '.join(output.name for output in outputs)}) could be "
            "its scores: pass a function that runs it and returns only the scores."
        )
    return names[0]
