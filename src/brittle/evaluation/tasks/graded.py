"""What segmentation and object detection share: searches for their metrics, previews and accuracies."""

import itertools
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from brittle.attacks.gradient.smoothed_pgd import SmoothedPGD
from brittle.core.graded_criterion import GradedCriterion
from brittle.core.statistics import compute_binomial_interval
from brittle.core.verifier import predict_in_batches
from brittle.evaluation.audit.config import AuditConfig
from brittle.evaluation.audit.context import AuditContext, calibrate_search_model
from brittle.evaluation.audit.graded_search import adapt_graded_config, get_graded_budget, run_graded_pgd
from brittle.evaluation.audit.shard_result import predict_best_points
from brittle.evaluation.audit.vision_task import RadiusSearch, VisionTask
from brittle.evaluation.tasks.saturation import record_saturation
from brittle.runtime.context import EvaluationContext
from brittle.schemas.audit import AuditRecord, AuditSettings, CurvePoint
from brittle.schemas.dense_tasks import Preview
from brittle.schemas.encoded_image import encode_perturbation, encode_preview, to_pixel_array

GradedCriterionT = TypeVar("GradedCriterionT", bound=GradedCriterion)
MAX_PREVIEW_COUNT = 6
MIN_METRIC_STEPS = 4


@dataclass(frozen=True)
class GradedTask(VisionTask[GradedCriterionT]):
    class_names: list[str]

    def adapt_config(self, config: AuditConfig) -> AuditConfig:
        return adapt_graded_config(config)

    def extend_search(self, search: RadiusSearch) -> None:
        """Attack again with gradient approximations if scores saturate, then run `attack_metrics`."""
        if record_saturation(search, self.criterion) and search.context and search.context.config.escalates:
            indices = search.find_attacked_indices(self.criterion)
            context = search.build_context(indices, search.context.probe.criterion)
            context.counts_successes = False
            search.run_pipeline(context, is_second_pass=True)
            search.result.record_attack(context, indices.cpu(), search.norm_index, search.eps, search.columns)
            search = replace(search, context=context)
            record_saturation(search, self.criterion)
        self.attack_metrics(search)

    @abstractmethod
    def attack_metrics(self, search: RadiusSearch) -> None:
        """Run the attacks on the figures that the count of correct parts does not determine."""

    @abstractmethod
    def draw_annotations(self, pixels: np.ndarray, criterion: GradedCriterionT) -> np.ndarray:
        """Return `pixels` with the annotations of the one row of `criterion`."""

    @abstractmethod
    def draw_predictions(self, pixels: np.ndarray, criterion: GradedCriterionT, logits: Tensor) -> np.ndarray:
        """Return `pixels` with the one row of `logits`."""

    def add_previews(
        self, record: AuditRecord, context: EvaluationContext, parts: Iterable[np.ndarray]
    ) -> AuditRecord:
        """Draw evenly spaced images. `parts` holds the example of each row of `record`."""
        if record.task is None:
            return record
        image_rows = {index: row for row, index in enumerate(context.images.source_indices)}
        rows = [image_rows[index] for index in record.per_image.index]
        count, previews = min(MAX_PREVIEW_COUNT, len(rows)), []
        selected = {index * len(rows) // count for index in range(count)}
        for row, adversarial in enumerate(itertools.chain.from_iterable(parts)):
            if row in selected:
                clean = context.images.read_images(rows[row], rows[row] + 1)
                images = torch.cat([clean, torch.tensor(adversarial)[None]])
                logits = predict_in_batches(
                    context.classifier, images.to(context.device), context.batching
                ).logits
                criterion = self.criterion.select(slice(rows[row], rows[row] + 1))
                previews.append(self._build_preview(row, criterion, images, logits.cpu()))
        return record.model_copy(update={"task": record.task.model_copy(update={"previews": previews})})

    def _build_preview(
        self, row: int, criterion: GradedCriterionT, images: Tensor, logits: Tensor
    ) -> Preview:
        clean, adversarial = map(to_pixel_array, images)
        return Preview(
            row=row,
            annotated=encode_preview(self.draw_annotations(clean, criterion)),
            clean=encode_preview(self.draw_predictions(clean, criterion, logits[:1])),
            perturbation=encode_perturbation(adversarial - clean)[0],
            adversarial=encode_preview(self.draw_predictions(adversarial, criterion, logits[1:])),
            clean_accuracy=float(criterion.compute_accuracy(logits[:1])),
            adversarial_accuracy=float(criterion.compute_accuracy(logits[1:])),
        )


def run_metric_search(
    search: RadiusSearch,
    indices: Tensor,
    criterion: GradedCriterion,
    stage_id: str,
    step_fraction: float,
    previous: AuditContext | None = None,
    step_scale: float = 1.0,
) -> AuditContext:
    """Attack the images `indices` under `criterion`, and record its measurements at this radius.

    The run has `step_fraction` of the effort's steps, and starts at the best points of `previous`, if any.
    """
    context = search.build_context(indices, criterion)
    context.counts_successes, probe = False, context.probe
    rows = context.make_unbroken_rows(stage_id, step_scale=probe.x.new_full((len(indices),), step_scale))
    if previous:
        # An image has the same random key in every context of a radius.
        positions, sources = (probe.keys[:, None] == previous.probe.keys).nonzero().T
        rows.start = probe.x.index_copy(0, positions, previous.probe.best_point[sources])
    classifier = (search.context or context).probe.classifier
    if classifier.has_access("gradients") and classifier.differentiable:
        probe.set_classifier(classifier if search.context else calibrate_search_model(context, classifier))
        steps = max(MIN_METRIC_STEPS, round(step_fraction * get_graded_budget(context.config).steps))
        run_graded_pgd(context, stage_id, rows, steps)
    else:
        context.run_attack("warm_start", SmoothedPGD(0), rows, steps=0)
        search.run_pipeline(context)
    column = slice(search.columns.start, search.columns.start + 1)
    search.result.record_measurements(criterion, predict_best_points(context), indices.cpu(), column)
    return context


def iterate_column_groups(settings: AuditSettings) -> Iterator[list[int]]:
    """Yield, for each radius of each norm, the columns of the measurements whose points lie within it."""
    first_column = 1
    for budget in settings.budgets:
        for count in range(1, len(budget.eps) + 1):
            yield [0, *range(first_column, first_column + count)]
        first_column += len(budget.eps)


def replace_accuracies(
    record: AuditRecord, clean: float, robust: float, curve: Iterable[float]
) -> AuditRecord:
    """Replace the means over images by accuracies over all parts. Intervals treat images as the samples."""

    def compute_interval(accuracy: float) -> tuple[float, float]:
        return compute_binomial_interval(accuracy * record.images, record.images)

    accuracies, norms = iter(curve), []
    for result in record.norms:
        points = [
            CurvePoint(eps=point.eps, robust_accuracy=accuracy, interval=compute_interval(accuracy))
            for point, accuracy in zip(result.curve, accuracies, strict=False)
        ]
        norms.append(result.model_copy(update={"curve": points}))
    return record.model_copy(
        update={
            "clean_accuracy": clean,
            "clean_interval": compute_interval(clean),
            "robust_accuracy": robust,
            "robust_interval": compute_interval(robust),
            "norms": norms,
        }
    )


def compute_ratio_contributions(numerators: Tensor, denominators: Tensor) -> list[float]:
    """Linearize the mean over columns of a ratio of sums over images: the result's mean is that figure."""
    totals = denominators.sum(0).clamp(min=1)
    ratios = numerators.sum(0) / totals
    return (ratios + len(numerators) * (numerators - ratios * denominators) / totals).mean(1).tolist()
