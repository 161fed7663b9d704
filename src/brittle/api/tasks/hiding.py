"""An object detector as a binary classifier of whether it finds one class, for a patch that hides it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from brittle.api import arguments
from brittle.api.tasks.annotated import build_zero_labels
from brittle.api.tasks.object_detection import open_object_detection
from brittle.api.tasks.request import TaskRequest
from brittle.core.classifier import Classifier
from brittle.core.detection_criteria import DetectionCriterion
from brittle.core.detections import MIN_LOGIT
from brittle.core.errors import InputError
from brittle.evaluation.tasks.object_detection import ObjectDetectionTask
from brittle.models.deployment import select_by_runtime
from brittle.runtime.context import EvaluationContext
from brittle.schemas.physical import HidingGoal


class HidingProblem(NamedTuple):
    # The images that have an object of the class. Class 0 means that the model finds one.
    context: EvaluationContext
    goal: HidingGoal
    # Those objects, in the form that `ObjectPatch` takes.
    boxes: Tensor


@contextmanager
def open_hiding(request: TaskRequest, target: Any) -> Iterator[HidingProblem]:
    if not isinstance(target, int | str):
        raise InputError("Name the one class to hide, as in `target='person'`.")
    with open_object_detection(request) as (context, vision_task, settings):
        task = cast(ObjectDetectionTask, vision_task)
        class_index = arguments.resolve_class_index(target, task.class_names, len(task.class_names))
        criterion, name = task.criterion, task.class_names[class_index]
        is_object = criterion.is_target & (criterion.classes == class_index)
        rows = is_object.any(1).nonzero()[:, 0]
        if not len(rows):
            raise InputError(
                f"No image has an annotated {name!r}: choose another `target`, or raise `limit`."
            )
        images = context.images.select_rows(rows.numpy(), b"")
        images.preprocessing = context.images.preprocessing
        boxes = pad_sequence([criterion.boxes[row, is_object[row]] for row in rows], batch_first=True)
        yield HidingProblem(
            replace(
                context,
                classifier=_build_presence_classifier(context.classifier, criterion, class_index),
                images=images,
                labels=build_zero_labels(len(rows)),
                class_names=[f"{name} found", f"no {name} found"],
            ),
            HidingGoal(name=name, threshold=settings["task_options"]["threshold"]),
            boxes.to(context.device),
        )


def _build_presence_classifier(
    detector: Classifier, criterion: DetectionCriterion, class_index: int
) -> Classifier:
    """Its first logit is the best score of `class_index` above the threshold, and its second is 0."""
    output_format = criterion.output_format

    def compute_candidate_score(images: Tensor) -> Tensor:
        candidates = output_format.to_candidates(detector.compute_logits(images))
        classes = torch.full((len(images), 1), class_index, device=candidates.device)
        scores = output_format.select_scores(candidates, classes)[:, 0]
        # The value of the maximum, with a gradient for every candidate that could take its place.
        soft_maximum = scores.logsumexp(1)
        return scores.detach().amax(1) + (soft_maximum - soft_maximum.detach())

    def compute_detection_score(images: Tensor) -> Tensor:
        detections = output_format.postprocess(detector.compute_logits(images))
        return detections[..., 4].where(detections[..., 5] == class_index, MIN_LOGIT).amax(1)

    compute_score = select_by_runtime(compute_candidate_score, compute_detection_score)
    return replace(
        detector,
        compute_logits=lambda images: functional.pad(
            compute_score(images)[:, None] - criterion.logit_threshold, (0, 1)
        ),
        class_count=2,
        search_model=None,
    )
