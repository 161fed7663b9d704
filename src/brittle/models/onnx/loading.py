"""Loading of an ONNX file, either converted to torch and verified, or in ONNX Runtime."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor, nn

from brittle.core.errors import InputError
from brittle.core.formatting import format_list
from brittle.core.masked_logits import zero_masked_logits
from brittle.core.spec import ModelSpec
from brittle.models.adapters import OnnxRuntimeAdapter, run_session
from brittle.models.deployment import attach_original, enable_original_runtimes
from brittle.models.diagnostics import make_test_images
from brittle.models.errors import wrap_input_error
from brittle.models.onnx.detectors import (
    DenseRuntimeAdapter,
    OnnxListDetector,
    OnnxQueryDetector,
    find_detection_outputs,
    merge_query_outputs,
)
from brittle.models.onnx.quantized import (
    QuantizedOriginal,
    QuantizedRuntimeAdapter,
    describe_quantization,
    select_faithful_copy,
)
from brittle.models.onnx.quantized_operators import QUANTIZED_OPERATORS, DequantizingInterpreter
from brittle.models.onnx.reader import (
    RUNTIME_FALLBACK_HINT,
    OnnxFile,
    find_score_output,
    open_onnx,
    read_onnx,
)
from brittle.models.onnx.runtime import OnnxOriginal, create_session
from brittle.models.onnx.translate import (
    CONVERSION_FALLBACK_HINT,
    GraphInterpreter,
    find_unsupported_operators,
    translate_graph,
    validate_operators,
)
from brittle.models.spec_metadata import apply_spec_metadata
from brittle.schemas.base import QuantizationInfo

# Larger than the tracing batches of one and two, so the check shows that the graph generalises.
TEST_BATCH_SIZE = 3
# Allowed differences from ONNX Runtime, as fractions of the largest logit.
TOLERANCE = 1e-3
HALF_TOLERANCE = 3e-2
RUNTIME_ERROR_HINT = "export it again, or upgrade onnxruntime"


Shape = tuple[int, ...]


def load_onnx(path: Path) -> tuple[nn.Module, ModelSpec]:
    """Convert the file at `path` to a differentiable module, and return it with its input spec."""
    proto = open_onnx(path)
    if find_detection_outputs(proto.graph):
        # Suppression has no gradient, and its number of rows depends on the image.
        return load_dense_in_runtime(path)
    if merge_query_outputs(proto.graph):
        validate_operators(file := read_onnx(path, proto))
        network, spec = _convert_file(file)
        return OnnxQueryDetector(network), spec
    if not describe_quantization(proto.graph):
        validate_operators(file := read_onnx(path, proto))
        return _convert_file(file)
    # ONNX Runtime also runs the quantised forms that cannot be converted.
    if unsupported := set(find_unsupported_operators(proto.graph)).difference(QUANTIZED_OPERATORS):
        reason = f"it uses {format_list(sorted(unsupported))}"
    else:
        try:
            return _convert_file(read_onnx(path, proto))
        except InputError as error:
            # The message ends in a hint, and a result must not contain local directories.
            reason = (
                f"its conversion failed ({str(error).rpartition(': ')[0].replace(str(path), 'the file')})"
            )
    adapter = load_in_runtime(path, reason)
    return adapter, adapter.spec


def _convert_file(file: OnnxFile) -> tuple[nn.Module, ModelSpec]:
    size = (file.height, file.width) if file.height and file.width else None
    network = convert_onnx(file, (file.channels, *size)) if file.channels and size else DynamicSizeModel(file)
    metadata = {entry.key: entry.value for entry in file.proto.metadata_props}
    return network, apply_spec_metadata(ModelSpec(channels=file.channels, size=size), metadata)


class DynamicSizeModel(nn.Module):
    """An ONNX model with dynamic image size, converted and verified once per input size and device."""

    def __init__(self, file: OnnxFile) -> None:
        super().__init__()
        self.file = file
        self._graphs: dict[tuple[Shape, torch.device], nn.Module] = {}

    def forward(self, images: Tensor) -> Tensor:
        key = (tuple(images.shape[1:]), images.device)
        if key not in self._graphs:
            with torch.inference_mode(False):
                self._graphs[key] = convert_onnx(self.file, key[0]).to(images.device)
            # A size can first occur after `prepare_model` has inspected the model.
            enable_original_runtimes([self._graphs[key]])
        return self._graphs[key](images)


class VmapModel(nn.Module):
    """Run a graph with a hard-coded batch size on many such batches at once, with `torch.vmap`."""

    def __init__(self, graph: nn.Module, batch_size: int) -> None:
        super().__init__()
        self.graph, self.batch_size = graph, batch_size

    def forward(self, images: Tensor) -> Tensor:
        image_count = len(images)
        if padding := -image_count % self.batch_size:
            images = torch.cat([images, images[:1].expand(padding, -1, -1, -1)])
        outputs = torch.vmap(self.graph.forward)(images.unflatten(0, (-1, self.batch_size)))
        # A segmenter's or detector's output keeps its shape.
        is_dense = outputs.ndim > 3 and outputs.shape[1] == self.batch_size
        return (outputs.flatten(0, 1) if is_dense else outputs.reshape(len(images), -1))[:image_count]


def convert_onnx(file: OnnxFile, shape: Shape) -> nn.Module:
    """Return the fastest translation of `file` for images of `shape` that agrees with ONNX Runtime."""
    images, original = make_test_images(TEST_BATCH_SIZE, shape), None
    if quantization := describe_quantization(file.proto.graph):
        return _convert_quantized(file, quantization, images)
    tolerance = HALF_TOLERANCE if file.is_half_precision else TOLERANCE
    with torch.no_grad():
        for candidate in _iter_translations(file, shape, GraphInterpreter):
            if original is None:
                original, expected = _open_original(file, images)
            # A graph whose batch axis was inferred must agree far more closely than rounding requires.
            relative_tolerance = tolerance if isinstance(candidate, VmapModel) else tolerance / 10
            with contextlib.suppress(RuntimeError, IndexError):
                # Bypass `__call__`, whose hook would let an active `FrozenModelScope` move the module.
                actual = candidate.forward(images)
                if len(actual) == len(images) and actual.numel() == expected.numel():
                    error = (zero_masked_logits(actual.reshape(expected.shape)) - expected).abs().max()
                    if error <= relative_tolerance * expected.abs().max():
                        original.configure(images, actual, tolerance / 10)
                        attach_original(candidate, original)
                        return candidate
    raise InputError(
        f"The outputs of {file.path} after conversion differ from ONNX Runtime's: {CONVERSION_FALLBACK_HINT}."
    )


def _convert_quantized(file: OnnxFile, quantization: QuantizationInfo, images: Tensor) -> nn.Module:
    with wrap_input_error(f"ONNX Runtime cannot run {file.path}", RUNTIME_ERROR_HINT):
        original = QuantizedOriginal(file, quantization)
    candidates = _iter_translations(file, tuple(images.shape[1:]), DequantizingInterpreter)
    with torch.no_grad():
        if model := select_faithful_copy(file, original, candidates, images):
            return model
    raise InputError(f"{file.path} differs from its dequantised copy: {RUNTIME_FALLBACK_HINT}.")


def _iter_translations(
    file: OnnxFile, shape: Shape, interpreter_class: type[GraphInterpreter]
) -> Iterator[nn.Module]:
    """Yield candidate translations, fastest first."""
    if file.batch_size is None:
        # Some files declare a dynamic batch size but hard-code 1 in their shapes.
        with contextlib.suppress(InputError):
            yield translate_graph(file, [torch.zeros(1, *shape), torch.zeros(2, *shape)], interpreter_class)
    graph = translate_graph(file, [torch.zeros(file.batch_size or 1, *shape)], interpreter_class)
    yield graph
    yield VmapModel(graph, file.batch_size or 1).eval()


def _open_original(file: OnnxFile, images: Tensor) -> tuple[OnnxOriginal, Tensor]:
    """Return the file in ONNX Runtime, and its logits for each of `images`, run separately."""
    with wrap_input_error(f"ONNX Runtime cannot run {file.path}", RUNTIME_ERROR_HINT):
        original = OnnxOriginal(file)
        expected = original.compute_scores(images)
        if file.ends_in_softmax:
            # Optimising costs more than it saves on three images.
            session = create_session(file.proto.SerializeToString(), file.path.parent, optimise=False)
            names, inputs = (file.input.name, file.proto.graph.output[0].name), original.to_inputs(images)
            expected = torch.from_numpy(run_session(session, *names, inputs, file.batch_size or 1))
    # A logit of minus infinity is valid: it masks a class. `amax` propagates NaN.
    if not expected.amax(1).isfinite().all():
        raise InputError(
            f"{file.path} returns NaN or infinite outputs: check its weights and export it again."
        )
    return original, zero_masked_logits(expected)


def load_in_runtime(path: Path, reason: str = "it was loaded without gradients") -> OnnxRuntimeAdapter:
    """Open the file at `path` in ONNX Runtime without conversion. A quantised one records the `reason`."""
    proto = open_onnx(path)
    with wrap_input_error(f"ONNX Runtime cannot run {path}", RUNTIME_ERROR_HINT):
        session = create_session(proto.SerializeToString(), path.parent)
        if quantization := describe_quantization(proto.graph):
            quantization = quantization.model_copy(update={"fallback_reason": reason})
            return QuantizedRuntimeAdapter(session, find_score_output(proto.graph), quantization)
        return OnnxRuntimeAdapter(session, find_score_output(proto.graph))


def load_dense_in_runtime(path: Path) -> tuple[nn.Module, ModelSpec]:
    """Open the file of a segmenter or an object detector in ONNX Runtime without conversion."""
    proto = open_onnx(path)
    has_queries = merge_query_outputs(proto.graph)
    with wrap_input_error(f"ONNX Runtime cannot run {path}", RUNTIME_ERROR_HINT):
        session = create_session(proto.SerializeToString(), path.parent)
    adapter = (
        OnnxListDetector(session, names)
        if (names := find_detection_outputs(proto.graph))
        else DenseRuntimeAdapter(session, find_score_output(proto.graph))
    )
    return OnnxQueryDetector(adapter) if has_queries else adapter, adapter.spec
