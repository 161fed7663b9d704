"""ONNX files of segmenters and object detectors, whose outputs must keep their shapes and names."""

from typing import Any, NamedTuple

import numpy as np
import torch
from onnx import GraphProto, helper
from torch import Tensor, nn

from brittle.models.adapters import OnnxRuntimeAdapter
from brittle.models.onnx.reader import FLOAT_TYPES

# The names of the boxes and logits of a DETR variant, as transformers, DETR and RF-DETR export them.
QUERY_OUTPUT_NAMES = (("pred_boxes", "logits"), ("pred_boxes", "pred_logits"), ("dets", "labels"))
MERGED_OUTPUT_NAME = "brittle_boxes_and_logits"


class DetectionOutputs(NamedTuple):
    """The output names of a detector that includes its post-processing."""

    boxes: str
    scores: str
    labels: str


class OnnxQueryDetector(nn.Module):
    """Splits the output of `merge_query_outputs` again."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        rows = self.network(images)
        return {"pred_boxes": rows[..., :4], "pred_logits": rows[..., 4:]}


class DenseRuntimeAdapter(OnnxRuntimeAdapter):
    """An ONNX Runtime session whose score output is not flattened."""

    def forward(self, images: Tensor) -> Any:
        return torch.from_numpy(np.concatenate([output for (output,) in self._run_singly(images)]))

    def _run_singly(self, images: Tensor, *names: str) -> list[list[np.ndarray]]:
        """Return each image's outputs `names`. Suppression gives each image another number of rows."""
        return [
            self.session.run(list(names or [self._output_name]), {self._input_name: inputs[None]})
            for inputs in self.to_inputs(images)
        ]


class OnnxListDetector(DenseRuntimeAdapter):
    """An ONNX Runtime session that returns final detections, which this lists as torchvision does."""

    def __init__(self, session: Any, names: DetectionOutputs) -> None:
        super().__init__(session, names.scores)
        self._names = names

    def forward(self, images: Tensor) -> Any:
        return [
            {"boxes": boxes.reshape(-1, 4), "scores": scores.ravel(), "labels": labels.ravel()}
            for boxes, scores, labels in self._run_singly(images, *self._names)
        ]


def merge_query_outputs(graph: GraphProto) -> bool:
    """Concatenate the boxes and logits of a DETR variant into the only output. Return False for any other."""
    types = {value.name: value.type.tensor_type.elem_type for value in graph.output}
    for names in QUERY_OUTPUT_NAMES:
        if all(types.get(name) in FLOAT_TYPES for name in names):
            graph.node.append(helper.make_node("Concat", names, [MERGED_OUTPUT_NAME], axis=2))
            del graph.output[:]
            graph.output.append(helper.make_tensor_value_info(MERGED_OUTPUT_NAME, types[names[0]], None))
            return True
    return False


def find_detection_outputs(graph: GraphProto) -> DetectionOutputs | None:
    """Return the outputs whose names contain "box", "score", and "label" or "class", if there are such."""
    boxes, scores, labels = (
        next(
            (value.name for value in graph.output if any(word in value.name.lower() for word in words)), None
        )
        for words in (["box"], ["score"], ["label", "class"])
    )
    is_complete = boxes and scores and labels and len({boxes, scores, labels}) == 3
    return DetectionOutputs(boxes, scores, labels) if is_complete else None  # type: ignore[arg-type]
