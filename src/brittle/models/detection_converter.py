"""From an object detector's outputs to the flat candidates of `core.detections`."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from brittle.core.detections import LABEL_SCALE, MIN_LOGIT, DetectionFormat, pad_detections
from brittle.core.errors import InputError
from brittle.models.deployment import select_by_runtime
from brittle.models.frozen_batch_norm import find_frozen_batch_norms, use_batch_norm_function
from brittle.models.output_converter import OutputConverter, compute_log_odds, find_output_field
from brittle.models.soft_attention import SoftAttentionMode

# The rows that are kept of a list of detections.
LISTED_CANDIDATE_COUNT = 1000
# The attributes of torchvision's detectors with which they return their candidates before suppression.
UNSUPPRESSED_SETTINGS = {
    "score_thresh": 1e-3,
    "nms_thresh": 1.0,
    "detections_per_img": LISTED_CANDIDATE_COUNT,
}
# These heads run on each detection, and change neither boxes nor scores.
OPTIONAL_HEADS = ("mask_roi_pool", "keypoint_roi_pool")
# Boxes with a larger coordinate are in pixels.
MAX_FRACTIONAL_COORDINATE = 2.0
_EXPECTED_OUTPUT = (
    "logits and pred_boxes as DETR does, boxes, scores and labels per image as torchvision does, or "
    "YOLO's tensor of boxes and probabilities"
)

# Maps a model's output and the (width, height) of its input to candidates of shape (N, candidates, columns).
Parser = Callable[[Any, Tensor], Tensor]


class DetectionConverter(OutputConverter):
    is_dense = True
    # Inferred from the first output.
    output_format: DetectionFormat

    def __init__(self, named_count: int | None, annotated_count: int | None) -> None:
        """The counts are of the classes that the model and the data name. They resolve ambiguous layouts."""
        self._named_count, self._annotated_count = named_count, annotated_count
        self._parser: Parser | None = None

    def wrap_model(self, model: Callable[[Tensor], Any]) -> Callable[[Tensor], Any]:
        def compute_candidates(images: Tensor) -> Tensor:
            with SoftAttentionMode() if images.requires_grad else nullcontext():
                output = model(images)
            if self._parser is None:
                self.output_format, self._parser = self._infer_parser(output, len(images))
            return self._parser(output, images.new_tensor(images.shape[:1:-1]).float().repeat(2)).flatten(1)

        modules = list(model.modules()) if isinstance(model, nn.Module) else []
        heads = [each for each in modules if UNSUPPRESSED_SETTINGS.keys() <= vars(each).keys()]
        batch_norms = find_frozen_batch_norms(modules)

        def compute_for_search(images: Tensor) -> Tensor:
            with _disable_suppression(heads), use_batch_norm_function(batch_norms):
                return compute_candidates(images)

        return select_by_runtime(compute_for_search, compute_candidates)

    def _infer_parser(self, output: Any, image_count: int) -> tuple[DetectionFormat, Parser]:
        if find_output_field(output, "pred_boxes") is not None:
            logits = find_output_field(output, "logits", "pred_logits")
            # With a softmax, the last class is "no object", which most queries predict.
            is_softmax = bool(
                (logits.argmax(2) == logits.shape[2] - 1).float().mean() > 0.5 and logits.shape[2] > 1
            )
            is_softmax = logits.shape[2] == self._named_count + 1 if self._named_count else is_softmax
            output_format = DetectionFormat(
                "best_class" if is_softmax else "top_pairs", logits.shape[2] - is_softmax
            )
            return output_format, partial(_parse_queries, is_softmax)
        if isinstance(output, list | tuple) and output and isinstance(output[0], Mapping):
            if missing := {"boxes", "scores", "labels"} - output[0].keys():
                raise InputError(
                    f"The model's detections lack {min(missing)!r}: it must return {_EXPECTED_OUTPUT}."
                )
            return DetectionFormat("none"), _parse_lists
        values = output[0] if isinstance(output, list | tuple) and output else output
        if isinstance(values, Tensor | np.ndarray) and values.ndim == 3 and len(values) == image_count:
            return self._infer_yolo_parser(torch.as_tensor(values).detach().float())
        found = f"shape {tuple(values.shape)}" if hasattr(values, "shape") else f"a {type(output).__name__}"
        raise InputError(
            f"The model returns {found}: for object detection it must return {_EXPECTED_OUTPUT}."
        )

    def _infer_yolo_parser(self, values: Tensor) -> tuple[DetectionFormat, Parser]:
        if values.shape[2] == 6 and values[..., 5].equal(values[..., 5].round()):
            return DetectionFormat("none"), _parse_final_rows
        # The columns are on the shorter axis, unless only the other holds probabilities.
        for is_transposed in sorted((False, True), key=lambda each: values.shape[2 - each]):
            rows = values.mT if is_transposed else values
            if rows.shape[2] > 4 and rows[..., 4:].min() >= 0 and rows[..., 4:].max() <= 1:
                score_count = rows.shape[2] - 4
                counts = [self._named_count or self._annotated_count, score_count - (not is_transposed), 1]
                class_count = next(each for each in counts if each and each in (score_count, score_count - 1))
                is_in_pixels = bool(rows[..., :4].max() > MAX_FRACTIONAL_COORDINATE)
                parser = partial(_parse_yolo, is_transposed, class_count < score_count, is_in_pixels)
                return DetectionFormat("nms", class_count), parser
        raise InputError(
            f"The model's output of shape {tuple(values.shape)} has no probabilities after its boxes: "
            f"it must return {_EXPECTED_OUTPUT}."
        )


@contextmanager
def _disable_suppression(heads: list[nn.Module]) -> Iterator[None]:
    settings = UNSUPPRESSED_SETTINGS | dict.fromkeys(OPTIONAL_HEADS)
    originals = [
        (head, name, getattr(head, name)) for head in heads for name in settings if hasattr(head, name)
    ]
    try:
        for head, name, original in originals:
            is_looser = name == "score_thresh" and original < settings[name]
            setattr(head, name, original if is_looser else settings[name])
        yield
    finally:
        for head, name, original in originals:
            setattr(head, name, original)


def _to_corners(boxes: Tensor) -> Tensor:
    """Convert from the centre, width and height."""
    return torch.cat([boxes[..., :2] - boxes[..., 2:] / 2, boxes[..., :2] + boxes[..., 2:] / 2], -1)


def _to_logits(probabilities: Tensor) -> Tensor:
    return compute_log_odds(probabilities).clamp(MIN_LOGIT, -MIN_LOGIT)


def _get_tensor(output: Any) -> Tensor:
    return torch.as_tensor(output[0] if isinstance(output, list | tuple) else output).float()


def _parse_queries(is_softmax: bool, output: Any, size: Tensor) -> Tensor:
    logits = find_output_field(output, "logits", "pred_logits").float()
    if is_softmax:
        # The log-odds against all other classes. Subtracting a probability from 1 would round the best to 0.
        best = logits.argmax(2, keepdim=True)
        others = logits.scatter(2, best, -torch.inf)
        log_probabilities = others - logits.logsumexp(2, keepdim=True)
        best_logits = logits.gather(2, best) - others.logsumexp(2, keepdim=True)
        logits = (log_probabilities - log_probabilities.exp().neg().log1p()).scatter(2, best, best_logits)[
            ..., :-1
        ]
    return torch.cat([_to_corners(find_output_field(output, "pred_boxes").float()), logits], 2)


def _parse_yolo(
    is_transposed: bool, has_objectness: bool, is_in_pixels: bool, output: Any, size: Tensor
) -> Tensor:
    rows = _get_tensor(output).mT if is_transposed else _get_tensor(output)
    probabilities = rows[..., 5:] * rows[..., 4:5] if has_objectness else rows[..., 4:]
    boxes = _to_corners(rows[..., :4])
    return torch.cat([boxes / size.to(boxes.device) if is_in_pixels else boxes, _to_logits(probabilities)], 2)


def _parse_final_rows(output: Any, size: Tensor) -> Tensor:
    return _encode_rows(_get_tensor(output), size)


def _parse_lists(output: Any, size: Tensor) -> Tensor:
    images = []
    for detections in output:
        boxes, scores, labels = (
            torch.as_tensor(detections[key]).float() for key in ("boxes", "scores", "labels")
        )
        rows = torch.cat([boxes.reshape(-1, 4), scores[:, None], labels[:, None]], 1)
        rows = rows[scores.argsort(descending=True, stable=True)[:LISTED_CANDIDATE_COUNT]]
        images.append(pad_detections(_encode_rows(rows, size), LISTED_CANDIDATE_COUNT))
    return torch.stack(images)


def _encode_rows(rows: Tensor, size: Tensor) -> Tensor:
    """`rows` end in an axis of the corners in pixels, the probability and the class."""
    return torch.cat(
        [rows[..., :4] / size.to(rows.device), _to_logits(rows[..., 4:5]), rows[..., 5:] / LABEL_SCALE], -1
    )
