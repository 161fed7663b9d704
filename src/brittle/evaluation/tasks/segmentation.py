"""Semantic segmentation: worst-case pixel accuracy and mean intersection over union (mIoU)."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from brittle.core.segmentation_criteria import SLOT_COUNT, VOID, MeanIoUCriterion, SegmentationCriterion
from brittle.core.task_criterion import Measurements
from brittle.evaluation.audit.vision_task import RadiusSearch, list_radius_columns, replace_check
from brittle.evaluation.tasks.common import check_clean_metric
from brittle.evaluation.tasks.drawing import draw_mask
from brittle.evaluation.tasks.graded import (
    GradedTask,
    compute_ratio_contributions,
    iterate_column_groups,
    replace_accuracies,
    run_metric_search,
)
from brittle.evaluation.tasks.saturation import add_saturation_check
from brittle.schemas.audit import AuditRecord
from brittle.schemas.dense_tasks import SegmentationFigures, SegmentationScores, SegmentationScoresAtRadius

# Another search on mIoU follows one that lowered it by this fraction of its clean value.
MIN_MIOU_GAIN = 0.01
MAX_SELECTION_SWEEPS = 20
# The clean mIoU must exceed that of the best constant prediction by this fraction of the distance to 1.
MIN_NORMALIZED_MIOU = 0.02


@dataclass(frozen=True)
class SegmentationTask(GradedTask[SegmentationCriterion]):
    # Each class's pixels per image, over all audited images.
    mean_pixel_counts: Tensor

    def attack_metrics(self, search: RadiusSearch) -> None:
        """Attack mIoU, which weighs rare classes more than pixel accuracy does, and counts false pixels."""
        indices = (self.criterion.masks != VOID).any(1).nonzero()[:, 0]
        overlaps, previous = search.result.measurements[search.columns.start]["overlaps"], None
        is_present = self.mean_pixel_counts > 0
        min_gain = MIN_MIOU_GAIN * _compute_miou(search.result.measurements[0]["overlaps"][:, 0], is_present)
        worst = overlaps[:, 0].clone()
        for slot_index in range(1, SLOT_COUNT) if len(indices) else ():
            costs = (each.to(indices.device).expand(len(indices), -1) for each in self._estimate_costs(worst))
            selected = self.criterion.select(indices)
            criterion = MeanIoUCriterion(
                selected.label, selected.masks, selected.class_count, *costs, slot_index=slot_index
            )
            previous = run_metric_search(search, indices, criterion, "miou_pgd", 1.0, previous)
            before, worst = _compute_miou(worst, is_present), _select_worst_overlaps(overlaps, is_present)
            gain, escalates = before - _compute_miou(worst, is_present), previous.config.escalates
            if escalates and slot_index == 1 and gain <= 0 and search.context:
                # The run from the clean images ended in a worse optimum than the search on pixel accuracy.
                previous = search.context
            elif gain <= min_gain or not escalates:
                break

    def _estimate_costs(self, overlaps: Tensor) -> tuple[Tensor, Tensor]:
        """Return the derivatives of the data's mIoU, at the rates of errors in this shard's `overlaps`."""
        intersections, unions = overlaps.sum(0)
        counts = count_class_pixels(self.criterion.masks.cpu(), self.criterion.class_count)
        expected_counts = self.mean_pixel_counts * len(overlaps)
        expected_unions = expected_counts + unions - counts
        miss_costs = (1 / expected_unions).where(expected_counts > 0, 0)
        # Smoothed, since a class may be missing from the shard, and other shards may keep its pixels.
        recalls = (intersections + 0.1 * expected_counts) / (counts + 0.2 * expected_counts)
        false_costs = (recalls * expected_counts * miss_costs**2).nan_to_num(0)
        return miss_costs / miss_costs.max(), false_costs / miss_costs.max()

    def complete_record(
        self, record: AuditRecord, rows: list[int], measurements: list[Measurements]
    ) -> AuditRecord:
        counts = count_class_pixels(self.criterion.masks[rows], self.criterion.class_count)

        def compute_scores(columns: list[int]) -> SegmentationScores:
            return _compute_scores(torch.cat([measurements[i]["overlaps"] for i in columns], 1), counts)

        clean, robust = compute_scores([0]), compute_scores(list(range(len(measurements))))
        curve = [compute_scores(columns) for columns in iterate_column_groups(record.settings)]
        # The selection is a local search, which more candidates can leave at a higher value.
        lowest = min([robust, *curve], key=lambda scores: scores.miou)
        robust = lowest.model_copy(update={"pixel_accuracy": robust.pixel_accuracy})
        figures = SegmentationFigures(
            classes=self.class_names,
            pixel_counts=counts.tolist(),
            clean=clean,
            robust=robust,
            curve=[
                SegmentationScoresAtRadius(norm=norm, eps=eps, **dict(scores))
                for (norm, eps), scores in zip(list_radius_columns(record.settings), curve, strict=True)
            ],
        )
        # With one class present, a constant prediction is also the correct one.
        present_count = int((counts > 0).sum())
        constant_miou = float(counts.max() / counts.sum()) / present_count if present_count > 1 else 0.0
        check = check_clean_metric(
            f"Clean mIoU is {clean.miou:.1%}, and a constant prediction gives {constant_miou:.1%}.",
            clean.miou >= constant_miou + MIN_NORMALIZED_MIOU * (1 - constant_miou),
            "class indices that differ from the model's",
        )
        accuracies = (scores.pixel_accuracy for scores in curve)
        record = replace_accuracies(record, clean.pixel_accuracy, robust.pixel_accuracy, accuracies)
        record = add_saturation_check(replace_check(record, check), measurements)
        return record.model_copy(update={"task": figures})

    def draw_annotations(self, pixels: np.ndarray, criterion: SegmentationCriterion) -> np.ndarray:
        return draw_mask(pixels, criterion.masks.view(pixels.shape[:2]).numpy())

    def draw_predictions(
        self, pixels: np.ndarray, criterion: SegmentationCriterion, logits: Tensor
    ) -> np.ndarray:
        return draw_mask(pixels, criterion.predict_masks(logits).view(pixels.shape[:2]).numpy())


def count_class_pixels(masks: Tensor, class_count: int) -> Tensor:
    counts = torch.zeros(class_count, dtype=torch.long)
    for mask in masks:
        counts += mask[mask != VOID].long().bincount(minlength=class_count)
    return counts


def _compute_miou(overlaps: Tensor, is_present: Tensor) -> float:
    """`overlaps` has shape (N, 2, classes). Only the classes `is_present` count."""
    intersections, unions = overlaps.sum(0).double()[:, is_present]
    return float((intersections / unions.clamp(min=1)).mean().nan_to_num(0))


def _select_worst_overlaps(candidates: Tensor, is_present: Tensor) -> Tensor:
    """Select one of each image's `candidates`, of shape (N, M, 2, classes), for a local minimum of mIoU."""
    worst = min(candidates.unbind(1), key=lambda overlaps: _compute_miou(overlaps, is_present)).clone()
    options, total = candidates[..., is_present].double(), worst[..., is_present].sum(0).double()
    for _ in range(MAX_SELECTION_SWEEPS):
        initial_total = total
        for row, image_options in enumerate(options):
            # The current choice comes first, so that a tie keeps it.
            current = worst[row][None, :, is_present]
            totals = total - current + torch.cat([current, image_options])
            if best := int((totals[:, 0] / totals[:, 1].clamp(min=1)).sum(1).argmin()):
                worst[row], total = candidates[row, best - 1], totals[best]
        if total is initial_total:
            break
    return worst


def _compute_scores(candidates: Tensor, counts: Tensor) -> SegmentationScores:
    is_present = counts > 0
    intersections, unions = _select_worst_overlaps(candidates, is_present).double().unbind(1)
    ious = intersections.sum(0) / unions.sum(0).clamp(min=1)
    return SegmentationScores(
        pixel_accuracy=int(candidates[:, :, 0].sum(2).amin(1).sum()) / max(1, int(counts.sum())),
        miou=float(ious[is_present].mean().nan_to_num(0)),
        iou=[iou if count else None for iou, count in zip(ious.tolist(), counts.tolist(), strict=True)],
        contributions=compute_ratio_contributions(intersections[:, is_present], unions[:, is_present]),
    )
