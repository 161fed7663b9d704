"""Criteria for object detection. Searches use the candidates, and verdicts the post-processed detections."""

import math
from dataclasses import dataclass, field
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn import functional

from brittle.core.detections import MIN_LOGIT, DetectionFormat, compute_overlaps, select_rows
from brittle.core.graded_criterion import GradedCriterion
from brittle.core.task_criterion import Measurements

MATCH_IOU = 0.5
# The logits that a difference of 1 in IoU is worth, so that moving a box competes with lowering its score.
IOU_SCALE = 16.0
# The search scales an object's score margins down to this. Otherwise it would only move the boxes of a model
# with large logits.
MAX_SCORE_MARGIN = 4.0
# Measurements keep the detections of the search that hides objects, and of that on mAP.
SLOT_COUNT = 2
# For mAP, a true detection counts until its score is far below any usual threshold.
MIN_RANKED_LOGIT = -3.0
# The search on mAP raises this many false boxes towards this logit, chosen from this many candidates.
FALSE_BOX_COUNT, FALSE_BOX_LOGIT, FALSE_CANDIDATE_COUNT = 10, 2.0, 100
FALSE_BOX_WEIGHT = 0.5


@dataclass(frozen=True)
class DetectionCriterion(GradedCriterion):
    """A part is an object. It needs a detection of its class, at `MATCH_IOU`, above the threshold."""

    HAS_SEPARATE_SEARCH: ClassVar[bool] = True

    output_format: DetectionFormat
    logit_threshold: float
    # Padded to the same number of objects for each image. The class of padding is 0 and its box is empty.
    boxes: Tensor
    classes: Tensor
    is_crowd: Tensor
    # The objects that the search tries to hide. Never padding or crowds.
    is_target: Tensor
    # None if the detections are not kept.
    slot_index: int | None = field(default=0, kw_only=True)

    def compute_part_margins(self, logits: Tensor) -> Tensor:
        """Before suppression, which only removes candidates: a positive margin therefore survives it."""
        score_margins, iou_margins = self._compute_match_margins(logits, self.logit_threshold)
        return -score_margins.minimum(iou_margins).amax(2).where(self.is_target, -math.inf)

    def compute_part_scores(self, logits: Tensor) -> Tensor:
        score_margins, iou_margins = self._compute_match_margins(logits, self.logit_threshold)
        return score_margins.where(iou_margins >= 0, -math.inf).amax(2).where(self.is_target, -math.inf)

    def compute_accuracy(self, logits: Tensor) -> Tensor:
        is_detected = self.match_detections(self.output_format.postprocess(logits))[0]
        return (is_detected & self.is_target).sum(1) / self.is_target.sum(1).clamp(min=1)

    def compute_loss(self, logits: Tensor, candidate_index: Tensor | None) -> Tensor:
        return -self._compute_presence(logits, self.logit_threshold).sum(1)

    def compute_search_loss(self, logits: Tensor, progress: Tensor) -> Tensor:
        """Shift the weight from all objects equally to those that are nearly hidden."""
        presence = self._compute_presence(logits, self.logit_threshold, MAX_SCORE_MARGIN)
        return -presence.lerp(presence.log1p(), progress[:, None].sqrt()).sum(1)

    def match_detections(self, detections: Tensor) -> tuple[Tensor, Tensor]:
        """Return masks of the objects that are detected, and of the `detections` that are false."""
        is_confident = detections[..., 4] > self.logit_threshold
        is_match = self._find_matches(detections[..., :4], detections[..., 5].long())
        return (is_match & is_confident[:, None]).any(2), is_confident & ~is_match.any(1)

    def measure_outputs(self, logits: Tensor) -> Measurements:
        detections = self.output_format.postprocess(logits)
        is_detected, is_false = self.match_detections(detections)
        return {
            **super().measure_outputs(logits),
            "is_detected": is_detected,
            "false_count": is_false.sum(1),
            "margins": self.compute_part_margins(logits).nan_to_num(posinf=-math.inf),
            "detections": detections[:, None].repeat(1, SLOT_COUNT, 1, 1),
        }

    def merge_measurements(self, stored: Measurements, measured: Measurements) -> Measurements:
        """Each object, and the count of false boxes, has its own worst point."""
        detections = stored["detections"].clone()
        if self.slot_index is not None:
            detections[:, self.slot_index] = measured["detections"][:, self.slot_index]
        return {
            "is_detected": stored["is_detected"] & measured["is_detected"],
            "detections": detections,
            **{name: stored[name].maximum(measured[name]) for name in ("false_count", "margins")},
        }

    def _find_matches(self, boxes: Tensor, classes: Tensor) -> Tensor:
        """Return a mask of shape (N, objects, boxes)."""
        overlaps = compute_overlaps(self.boxes, boxes, self.is_crowd)
        return (overlaps >= MATCH_IOU) & (self.classes[..., None] == classes[:, None])

    def _compute_match_margins(self, logits: Tensor, logit_threshold: float) -> tuple[Tensor, Tensor]:
        """Return, in the shape (N, objects, candidates), by how much the score and the IoU suffice."""
        candidates = self.output_format.to_candidates(logits)
        return (
            self.output_format.select_scores(candidates, self.classes) - logit_threshold,
            IOU_SCALE * (compute_overlaps(self.boxes, candidates[..., :4]) - MATCH_IOU),
        )

    def _compute_presence(
        self, logits: Tensor, logit_threshold: float, max_score_margin: float = math.inf
    ) -> Tensor:
        """Return a soft hinge of each target's best match, which tends to 0 as the object is hidden."""
        score_margins, iou_margins = self._compute_match_margins(logits, logit_threshold)
        best_scores = score_margins.detach().where(iou_margins >= 0, 0).amax(2, keepdim=True)
        score_margins = score_margins / (best_scores / max_score_margin).clamp(min=1)
        margins = -torch.logaddexp(-score_margins, -iou_margins)
        return functional.softplus(margins.logsumexp(2) + 1).where(self.is_target, 0)


@dataclass(frozen=True)
class MeanAPCriterion(DetectionCriterion):
    """Ranks false boxes above true ones. Low scores still count for mAP, so it never finishes."""

    # Of shape (N, classes): the reciprocal of each class's number of objects in the data, or 0 without any.
    class_weights: Tensor

    def compute_score(self, logits: Tensor) -> Tensor:
        return self.compute_loss(logits, None) - 1

    def compute_accuracy(self, logits: Tensor) -> Tensor:
        return torch.ones_like(logits[:, 0])

    def compute_search_loss(self, logits: Tensor, progress: Tensor) -> Tensor:
        return self.compute_loss(logits, None)

    def compute_loss(self, logits: Tensor, candidate_index: Tensor | None) -> Tensor:
        weights = self.class_weights.gather(1, self.classes) * self.is_target
        weights = weights / weights.sum(1, keepdim=True).clamp(min=1e-12)
        presence = (weights * self._compute_presence(logits, MIN_RANKED_LOGIT)).sum(1)
        absence = functional.softplus(FALSE_BOX_LOGIT - self._select_false_scores(logits)).mean(1)
        return -presence - FALSE_BOX_WEIGHT * absence

    def _select_false_scores(self, logits: Tensor) -> Tensor:
        """Return the highest scores of candidates that match no object and do not overlap each other."""
        candidates = self.output_format.to_candidates(logits)
        boxes = candidates[..., :4].detach()
        scores, classes = self.output_format.select_best_classes(candidates, self.class_weights > 0)
        scores = scores.masked_fill(self._find_matches(boxes, classes).any(1), MIN_LOGIT)
        scores, indices = scores.topk(min(FALSE_CANDIDATE_COUNT, scores.shape[1]))
        if self.output_format.postprocessing in ("nms", "none"):
            boxes, classes = select_rows(boxes, indices), classes.gather(1, indices)
            is_overlap = (compute_overlaps(boxes, boxes) > MATCH_IOU) & (
                classes[..., None] == classes[:, None]
            )
            scores = scores.masked_fill(is_overlap.triu(1).any(1), MIN_LOGIT)
        return scores.topk(min(FALSE_BOX_COUNT, scores.shape[1])).values
