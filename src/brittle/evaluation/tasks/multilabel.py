"""Multi-label classification: exact-match accuracy, and each label's rates of hiding and adding."""

import math
from dataclasses import dataclass, replace
from typing import ClassVar

import torch
from torch import Tensor

from brittle.core.draws import derive
from brittle.core.task_criteria import MultiLabelCriterion
from brittle.core.task_criterion import Measurements
from brittle.core.threat import require_lp_ball
from brittle.evaluation.audit.context import AuditContext
from brittle.evaluation.audit.diagnosis import MIN_CHECKED_COUNT, Diagnosis
from brittle.evaluation.audit.shard_result import predict_best_points
from brittle.evaluation.audit.vision_task import RadiusSearch, VisionTask, list_radius_columns, replace_check
from brittle.evaluation.tasks.common import check_balanced_accuracy, run_measurement_pgd
from brittle.evaluation.tasks.saturation import add_saturation_check, record_saturation
from brittle.runtime.context import MAX_SHARD_VALUES, split_into_shards
from brittle.schemas.audit import AuditRecord
from brittle.schemas.tasks import LabelRates, LabelRatesAtRadius, MultiLabelFigures

JOINT_STEPS, LABEL_INITIAL_STEPS = 3, 2
# A joint run costs as much as attacking about this many labels of an image singly.
MIN_JOINT_LABEL_COUNT = 2


@dataclass(frozen=True)
class _JointCriterion(MultiLabelCriterion):
    """Requires all pending labels to be wrong at once. Its best point has the most of them wrong."""

    is_pending: Tensor
    # The margin up to which the loss keeps pushing a wrong label, so that later steps do not undo it.
    MAX_MARGIN: ClassVar[float] = 1.0

    def count_classes(self, output_count: int) -> int:
        return 2

    def compute_class_scores(self, logits: Tensor) -> Tensor:
        correct_count = (self.is_pending & ~self.find_wrong_labels(logits)).sum(1)
        return torch.stack([correct_count.float(), torch.full_like(logits[:, 0], 0.5)], 1)

    def compute_accuracy(self, logits: Tensor) -> Tensor:
        return (self.is_pending & ~self.find_wrong_labels(logits)).any(1).float()

    def compute_loss(self, logits: Tensor, candidate_index: Tensor | None) -> Tensor:
        return self.compute_label_margins(logits).clamp(max=self.MAX_MARGIN).where(self.is_pending, 0).sum(1)


@dataclass(frozen=True)
class MultiLabelTask(VisionTask[MultiLabelCriterion]):
    label_names: list[str]

    def extend_search(self, search: RadiusSearch) -> None:
        """Attack each label of the images that are not robust, whose search ended at the first error."""
        record_saturation(search, self.criterion)
        while (is_pending := self._find_pending(search)).sum(1).max() > MIN_JOINT_LABEL_COUNT:
            if not self._attack_jointly(search, is_pending):
                break
        is_tried = torch.zeros_like(is_pending)
        while len(pairs := (self._find_pending(search) & ~is_tried).nonzero()):
            max_count = max(len(is_pending), MAX_SHARD_VALUES // search.result.adversarial[0].numel())
            # Evenly spaced, so that each group is a sample of all images and labels.
            indices, labels = pairs[:: len(split_into_shards(len(pairs), max_count))].T
            is_tried[indices, labels] = True
            self._attack_pairs(search, indices, labels)

    def _find_pending(self, search: RadiusSearch) -> Tensor:
        """Return a mask of the labels that are correct here and were wrong at the next larger radius."""
        current, *larger = (each["is_wrong"] for each in search.result.measurements[search.columns])
        is_pending = ~current & (search.result.accuracy[:, search.columns.start, None] <= 0.5)
        return is_pending & larger[0] if larger else is_pending

    def _attack_jointly(self, search: RadiusSearch, is_pending: Tensor) -> bool:
        """Attack all pending labels of each image in one run. Return whether that was worth its cost."""
        indices = (is_pending.sum(1) > MIN_JOINT_LABEL_COUNT).nonzero()[:, 0]
        device_indices = indices.to(self.criterion.label.device)
        criterion = _JointCriterion(
            **vars(self.criterion.select(device_indices)),
            is_pending=is_pending[indices].to(device_indices.device),
        )
        if not (
            context := run_measurement_pgd(search, device_indices, criterion, "all_labels_pgd", JOINT_STEPS)
        ):
            return False
        output = predict_best_points(context)
        search.result.record_measurements(criterion, output, indices, search.columns)
        return int((is_pending & ~self._find_pending(search)).sum()) > MIN_JOINT_LABEL_COUNT * len(indices)

    def _attack_pairs(self, search: RadiusSearch, indices: Tensor, labels: Tensor) -> None:
        device = self.criterion.label.device
        criterion = self.criterion.select_labels(indices.to(device), labels.to(device))
        context: AuditContext = search.build_context(indices.to(device), criterion)
        context.probe.keys = derive(context.probe.keys, "label", labels.to(device))
        context.counts_successes, context.pilot = False, _reuse_diagnosis(search, context)
        if context.pilot and not context.config.passes_per_unbroken_image:
            # With one label per row, the first step already goes to the right target.
            context.config = replace(context.config, initial_steps=LABEL_INITIAL_STEPS)
        search.run_pipeline(context)
        is_broken = context.is_broken.cpu()
        for stored in search.result.measurements[search.columns]:
            stored["is_wrong"][indices[is_broken], labels[is_broken]] = True

    def complete_record(
        self, record: AuditRecord, rows: list[int], measurements: list[Measurements]
    ) -> AuditRecord:
        is_present = self.criterion.is_present[rows]
        errors = [each["is_wrong"] for each in measurements]
        clean = _compute_rates(errors[0], is_present)
        figures = MultiLabelFigures(
            labels=self.label_names,
            present_counts=is_present.sum(0).tolist(),
            clean=clean,
            robust=_compute_rates(torch.stack(errors).any(0), is_present),
            curve=[
                LabelRatesAtRadius(norm=norm, eps=eps, **dict(_compute_rates(is_wrong, is_present)))
                for (norm, eps), is_wrong in zip(
                    list_radius_columns(record.settings), errors[1:], strict=True
                )
            ],
        )
        accuracy = _compute_balanced_accuracy(clean) if record.data.labelled else None
        causes = "a label order that differs from the model's outputs, a wrong threshold"
        record = replace_check(record, check_balanced_accuracy(accuracy, causes))
        return add_saturation_check(record, measurements).model_copy(update={"task": figures})


def _reuse_diagnosis(search: RadiusSearch, context: AuditContext) -> Diagnosis | None:
    """Let the checks on the images stand for those on their labels, unless a label's gradient is suspect."""
    checked = search.context
    if not checked or checked.smoothing is None or checked.costs.diagnostics.has_masking_symptoms:
        return None
    if checked.count_unbroken() < MIN_CHECKED_COUNT:
        return None
    # A single label survives more often than an image, which is therefore no symptom.
    count, norm = len(context.probe.x), require_lp_ball(context.probe.threat, "The audit").norm
    return Diagnosis(norm.name, search.eps, checked.smoothing, count, count)


def _compute_rates(is_wrong: Tensor, is_present: Tensor) -> LabelRates:
    hiding, adding = (
        [
            None if math.isnan(rate) else rate
            for rate in ((is_wrong & mask).sum(0).double() / mask.sum(0)).tolist()
        ]
        for mask in (is_present, ~is_present)
    )
    return LabelRates(hiding_rate=hiding, adding_rate=adding)


def _compute_balanced_accuracy(rates: LabelRates) -> float:
    """Average over the labels with both positives and negatives, or over all rates if there is none."""
    pairs = list(zip(rates.hiding_rate, rates.adding_rate, strict=True))
    pairs = [pair for pair in pairs if None not in pair] or pairs
    errors = [rate for pair in pairs for rate in pair if rate is not None]
    return 1 - sum(errors) / len(errors)
