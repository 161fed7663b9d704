"""Criteria for semantic segmentation. The flat outputs are logits of shape (classes, pixels)."""

import math
from dataclasses import dataclass, field
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn import functional

from brittle.core.graded_criterion import GradedCriterion
from brittle.core.task_criterion import Measurements

# The label of a pixel that no metric counts.
VOID = -1
# Measurements keep one result per search: that on pixel accuracy, then each one on mIoU.
SLOT_COUNT = 4
# The temperature of the search loss at the start and end of a run, as a multiple of the mean margin.
INITIAL_TEMPERATURE, FINAL_TEMPERATURE = 0.5, 0.05


@dataclass(frozen=True)
class SegmentationCriterion(GradedCriterion):
    """Each pixel that is not `VOID` is a part."""

    TARGET_RANK_COUNT: ClassVar[int] = 3

    # Of shape (N, pixels).
    masks: Tensor
    class_count: int
    slot_index: int = field(default=0, kw_only=True)

    def predict_masks(self, logits: Tensor) -> Tensor:
        return self._to_pixel_logits(logits).max(1).indices

    def compute_part_margins(self, logits: Tensor) -> Tensor:
        margins = self._compute_class_margins(logits).scatter(1, self._pixel_labels, -math.inf).amax(1)
        return margins.masked_fill(self.masks == VOID, math.inf)

    def compute_accuracy(self, logits: Tensor) -> Tensor:
        correct_count = (self.predict_masks(logits) == self.masks).sum(1)
        return correct_count / (self.masks != VOID).sum(1).clamp(min=1)

    def compute_loss(self, logits: Tensor, candidate_index: Tensor | None) -> Tensor:
        """Return the mean of a soft hinge, which saturates only on wrong pixels."""
        return -functional.softplus(-self.compute_part_margins(logits)).mean(1)

    def compute_search_loss(self, logits: Tensor, progress: Tensor) -> Tensor:
        margins = self.compute_part_margins(logits)
        if self.part_targets is None:
            wrong = self._compute_error_probabilities(logits, margins, progress)
            return wrong.sum(1).where(self.masks != VOID, 0).sum(1)
        targeted = self._compute_class_margins(logits).gather(1, self.part_targets[:, None])[:, 0]
        return -functional.softplus(-margins.where(margins > 0, targeted)).sum(1)

    def select_part_targets(self, clean_logits: Tensor, rank: int) -> Tensor | None:
        if rank >= self.class_count - 1 or self.class_count == 2:
            return None
        rivals = self._to_pixel_logits(clean_logits).scatter(1, self._pixel_labels, -math.inf)
        return rivals.topk(rank + 1, 1).indices[:, rank]

    def measure_outputs(self, logits: Tensor) -> Measurements:
        """`overlaps` has shape (N, SLOT_COUNT, 2, classes): each class's intersection and union in pixels."""
        predicted, labels = self.predict_masks(logits), self._pixel_labels[:, 0]

        def count_pixels(classes: Tensor, mask: Tensor) -> Tensor:
            counts = torch.zeros(len(logits), self.class_count, dtype=torch.int32, device=logits.device)
            return counts.scatter_add_(1, classes, mask.int())

        is_labelled, intersections = self.masks != VOID, count_pixels(labels, predicted == self.masks)
        unions = count_pixels(labels, is_labelled) + count_pixels(predicted, is_labelled) - intersections
        overlaps = torch.stack([intersections, unions], 1)[:, None].repeat(1, SLOT_COUNT, 1, 1)
        return {**super().measure_outputs(logits), "overlaps": overlaps}

    def merge_measurements(self, stored: Measurements, measured: Measurements) -> Measurements:
        overlaps = stored["overlaps"].clone()
        overlaps[:, self.slot_index] = measured["overlaps"][:, self.slot_index]
        return {"overlaps": overlaps}

    @property
    def _pixel_labels(self) -> Tensor:
        """Of shape (N, 1, pixels), with class 0 in place of `VOID`."""
        return self.masks.clamp(min=0).long()[:, None]

    def _to_pixel_logits(self, logits: Tensor) -> Tensor:
        return logits.unflatten(1, (self.class_count, -1))

    def _compute_class_margins(self, logits: Tensor) -> Tensor:
        pixel_logits = self._to_pixel_logits(logits)
        return pixel_logits - pixel_logits.gather(1, self._pixel_labels)

    def _compute_error_probabilities(self, logits: Tensor, margins: Tensor, progress: Tensor) -> Tensor:
        """Return a softmax with zero for the label. Its temperature is proportional to the mean margin."""
        scale = margins.detach().abs().nan_to_num(posinf=math.nan).nanmean(1).nan_to_num(1).clamp(min=1e-20)
        temperature = scale * INITIAL_TEMPERATURE * (FINAL_TEMPERATURE / INITIAL_TEMPERATURE) ** progress
        probabilities = (self._to_pixel_logits(logits) / temperature[:, None, None]).softmax(1)
        return probabilities.scatter(1, self._pixel_labels, 0)


@dataclass(frozen=True)
class MeanIoUCriterion(SegmentationCriterion):
    """Maximizes the first-order loss of mIoU. Which wrong class wins matters, so it never finishes."""

    # Of shape (N, classes): the loss of mIoU for a missed pixel of each class, and for a false one.
    miss_costs: Tensor
    false_costs: Tensor

    def compute_score(self, logits: Tensor) -> Tensor:
        predicted, labels = self.predict_masks(logits), self._pixel_labels[:, 0]
        costs = self.miss_costs.gather(1, labels) + self.false_costs.gather(1, predicted)
        max_cost = (self.miss_costs.amax(1) + self.false_costs.amax(1)) * self.masks.shape[1]
        return costs.where((predicted != labels) & (self.masks != VOID), 0).sum(1) / max_cost - 2

    def compute_accuracy(self, logits: Tensor) -> Tensor:
        return torch.ones_like(logits[:, 0])

    def compute_loss(self, logits: Tensor, candidate_index: Tensor | None) -> Tensor:
        return self.compute_search_loss(logits, torch.zeros_like(logits[:, 0]))

    def compute_search_loss(self, logits: Tensor, progress: Tensor) -> Tensor:
        wrong = self._compute_error_probabilities(
            logits, self.compute_part_margins(logits.detach()), progress
        )
        costs = wrong.sum(1) * self.miss_costs.gather(1, self._pixel_labels[:, 0])
        costs = costs + (self.false_costs[:, None] @ wrong)[:, 0]
        return costs.where(self.masks != VOID, 0).sum(1)
