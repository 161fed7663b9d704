"""Object detection: each object's verdict, recall by class and size, false detections and mAP."""

import math
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import torch
from torch import Tensor

from brittle.core.detection_criteria import SLOT_COUNT, DetectionCriterion, MeanAPCriterion
from brittle.core.task_criterion import Measurements
from brittle.evaluation.audit.config import AuditConfig
from brittle.evaluation.audit.context import AuditContext
from brittle.evaluation.audit.graded_search import get_graded_budget
from brittle.evaluation.audit.vision_task import RadiusSearch, list_radius_columns, replace_check
from brittle.evaluation.tasks.common import check_clean_metric
from brittle.evaluation.tasks.drawing import LabelledBox, draw_boxes
from brittle.evaluation.tasks.graded import (
    GradedTask,
    compute_ratio_contributions,
    iterate_column_groups,
    replace_accuracies,
    run_metric_search,
)
from brittle.evaluation.tasks.mean_ap import compute_mean_ap
from brittle.evaluation.tasks.saturation import add_saturation_check
from brittle.schemas.audit import AuditRecord
from brittle.schemas.dense_tasks import (
    OBJECT_SIZES,
    DetectionFigures,
    DetectionScores,
    DetectionScoresAtRadius,
)

MIN_CLEAN_RECALL = 0.05
# Fractions of the effort's steps.
MEAN_AP_STEP_FRACTION, OBJECT_STEP_FRACTION = 0.5, 0.5
# Full steps would discard the starting point.
MEAN_AP_STEP_SCALE = 0.5
# Another run on mAP follows one that lowered it by this fraction of its clean value, if as much remains.
MIN_MEAN_AP_GAIN = 0.01
# An object gets a restart if less than this fraction of its clean margin remains.
MAX_RESTART_MARGIN = 0.15
MAX_DRAWN_BOX_COUNT = 30
ANNOTATED_COLOUR, CORRECT_COLOUR, FALSE_COLOUR = "#1d4ed8", "#15803d", "#dc2626"


@dataclass(frozen=True)
class ObjectDetectionTask(GradedTask[DetectionCriterion]):
    # Each class's objects in all audited images.
    object_counts: Tensor
    # For every object of all audited images, its index into `OBJECT_SIZES`.
    size_indices: Tensor

    def adapt_config(self, config: AuditConfig) -> AuditConfig:
        """A few objects' scores are rough at any scale, so a gradient need predict little of a gain."""
        return replace(super().adapt_config(config), min_gain_ratios=((0.1, 0.02), (1.0, 0.0)))

    def attack_metrics(self, search: RadiusSearch) -> None:
        """Attack mAP on every image, even without objects. Then attack the surviving objects separately."""
        if (config := self._attack_mean_ap(search)).escalates:
            self._attack_survivors(search, config)
            self._restart_near_threshold(search)

    def _attack_mean_ap(self, search: RadiusSearch) -> AuditConfig:
        """Continue from the points that hide most objects, in short runs, while the shard's mAP falls."""
        device, count = self.criterion.label.device, len(self.criterion.label)
        weights = (1 / self.object_counts).nan_to_num(posinf=0).to(device).expand(count, -1)
        criterion = MeanAPCriterion(**vars(replace(self.criterion, slot_index=1)), class_weights=weights)
        indices, annotations = torch.arange(count, device=device), self.criterion.to(torch.device("cpu"))
        clean, stored = (search.result.measurements[i]["detections"] for i in (0, search.columns.start))
        lowest, context = compute_mean_ap(annotations, clean[:, 0])[0], search.context
        min_gain, run_index = MIN_MEAN_AP_GAIN * lowest, 0
        while True:
            earlier = stored[:, 1].clone()
            context = run_metric_search(
                search, indices, criterion, "mean_ap_pgd", MEAN_AP_STEP_FRACTION, context, MEAN_AP_STEP_SCALE
            )
            current = compute_mean_ap(annotations, stored[:, 1])[0]
            if run_index and current > lowest:
                stored[:, 1] = earlier
            has_converged = min(current, lowest - current) <= min_gain
            if has_converged or run_index == get_graded_budget(context.config).max_repeat_count:
                return context.config
            run_index, lowest = run_index + 1, current

    def _attack_survivors(self, search: RadiusSearch, config: AuditConfig) -> None:
        """Attack the half of each image's surviving objects with the smallest margins, while that hides any.

        After a failure the nearest object is attacked alone. Its failure ends the image's search, unless the
        effort is thorough.
        """
        current, *larger = search.result.measurements[search.columns]
        # An object that survived a larger radius survives this one.
        is_untried = self.criterion.is_target.cpu() & (~larger[0]["is_detected"] if larger else True)
        is_joint = torch.ones(len(is_untried), dtype=torch.bool)
        while (is_pending := is_untried & current["is_detected"]).any():
            ranks = (
                current["margins"].where(is_pending, -math.inf).argsort(dim=1, descending=True, stable=True)
            )
            group_sizes = ((is_pending.sum(1) + 1) // 2).where(is_joint, 1)
            is_target = is_pending & (ranks.argsort(1) < group_sizes[:, None])
            self._attack_objects(search, is_target, OBJECT_STEP_FRACTION, search.context)
            has_failed = ~(is_target & ~current["is_detected"]).any(1)
            is_exhausted = is_target if config.passes_per_unbroken_image else is_pending
            is_untried &= ~(is_exhausted & (has_failed & (group_sizes == 1))[:, None])
            is_joint &= ~has_failed

    def _restart_near_threshold(self, search: RadiusSearch) -> None:
        """Attack each object that is almost hidden alone, with a full run from the clean image."""
        clean, current = (search.result.measurements[i] for i in (0, search.columns.start))
        is_pending = self.criterion.is_target.cpu() & current["is_detected"]
        is_pending &= current["margins"] > MAX_RESTART_MARGIN * clean["margins"]
        while is_pending.any():
            is_first = is_pending & (is_pending.cumsum(1) == 1)
            self._attack_objects(search, is_first, 1.0, None)
            is_pending &= ~is_first & current["is_detected"]

    def _attack_objects(
        self, search: RadiusSearch, is_target: Tensor, step_fraction: float, previous: AuditContext | None
    ) -> None:
        is_target = is_target.to(self.criterion.label.device)
        indices = is_target.any(1).nonzero()[:, 0]
        criterion = replace(self.criterion, is_target=is_target, slot_index=None).select(indices)
        run_metric_search(search, indices, criterion, "objects_pgd", step_fraction, previous)

    def complete_record(
        self, record: AuditRecord, rows: list[int], measurements: list[Measurements]
    ) -> AuditRecord:
        criterion = self.criterion.select(torch.tensor(rows))
        is_object = criterion.is_target
        groups = [(criterion.classes, len(self.class_names)), (self.size_indices[rows], len(OBJECT_SIZES))]
        class_counts, size_counts = (group[is_object].bincount(minlength=count) for group, count in groups)

        @cache
        def compute_stored_map(column: int, slot_index: int) -> tuple[float, float]:
            return compute_mean_ap(criterion, measurements[column]["detections"][:, slot_index])

        def compute_scores(columns: list[int]) -> DetectionScores:
            is_detected = is_object & torch.stack([measurements[i]["is_detected"] for i in columns]).all(0)
            class_recall, size_recall = (
                [
                    hits / count if count else None
                    for hits, count in zip(found.tolist(), counts.tolist(), strict=True)
                ]
                for (group, length), counts in zip(groups, (class_counts, size_counts), strict=True)
                for found in [group[is_detected].bincount(minlength=length)]
            )
            maps = [
                compute_stored_map(i, slot_index)
                for i in columns
                for slot_index in range(SLOT_COUNT if i else 1)
            ]
            false_counts = torch.stack([measurements[i]["false_count"] for i in columns]).amax(0)
            return DetectionScores(
                recall=int(is_detected.sum()) / max(1, int(is_object.sum())),
                map=min(overall for overall, _ in maps),
                map_50=min(at_half for _, at_half in maps),
                false_detections=float(false_counts.double().mean()),
                class_recall=class_recall,
                size_recall=size_recall,
                detected_counts=is_detected.sum(1).tolist(),
                contributions=compute_ratio_contributions(
                    *(mask.sum(1, keepdim=True).double() for mask in (is_detected, is_object))
                ),
            )

        clean, robust = compute_scores([0]), compute_scores(list(range(len(measurements))))
        curve = [compute_scores(columns) for columns in iterate_column_groups(record.settings)]
        figures = DetectionFigures(
            classes=self.class_names,
            class_counts=class_counts.tolist(),
            size_counts=size_counts.tolist(),
            object_counts=is_object.sum(1).tolist(),
            clean=clean,
            robust=robust,
            curve=[
                DetectionScoresAtRadius(norm=norm, eps=eps, **dict(scores))
                for (norm, eps), scores in zip(list_radius_columns(record.settings), curve, strict=True)
            ],
        )
        check = check_clean_metric(
            f"The model finds {clean.recall:.1%} of the objects in clean images.",
            clean.recall >= MIN_CLEAN_RECALL,
            "class indices or a box format that differ from the model's, a threshold that is too high",
        )
        record = replace_accuracies(record, clean.recall, robust.recall, (scores.recall for scores in curve))
        record = add_saturation_check(replace_check(record, check), measurements)
        return record.model_copy(update={"task": figures})

    def draw_annotations(self, pixels: np.ndarray, criterion: DetectionCriterion) -> np.ndarray:
        objects = zip(
            *(each[criterion.is_target].tolist() for each in (criterion.boxes, criterion.classes)),
            strict=True,
        )
        return draw_boxes(
            pixels, [LabelledBox(box, self.class_names[i], ANNOTATED_COLOUR) for box, i in objects]
        )

    def draw_predictions(
        self, pixels: np.ndarray, criterion: DetectionCriterion, logits: Tensor
    ) -> np.ndarray:
        detections = criterion.output_format.postprocess(logits)
        is_false, names = (
            criterion.match_detections(detections)[1][0].tolist(),
            dict(enumerate(self.class_names)),
        )
        boxes = [
            LabelledBox(
                corners,
                names.get(int(index), f"class {index:.0f}"),
                FALSE_COLOUR if wrong else CORRECT_COLOUR,
            )
            for (*corners, logit, index), wrong in zip(detections[0].tolist(), is_false, strict=True)
            if logit > criterion.logit_threshold
        ]
        return draw_boxes(pixels, boxes[:MAX_DRAWN_BOX_COUNT][::-1])
