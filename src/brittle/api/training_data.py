"""The training data of each task: loading its labels, and presenting a split to the audit."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from brittle.api.inputs import open_context
from brittle.api.tasks import infer_task, parse_task_name
from brittle.core.errors import InputError
from brittle.core.spec import ModelSpec
from brittle.core.verifier import predict_in_batches
from brittle.data import ImageSet, to_data_source
from brittle.data.arrays import ArraySource, MemoryArrayReader
from brittle.data.labels import Labels, parse_class_index
from brittle.data.matching import get_spec_class_names
from brittle.data.pairs import is_pair_data
from brittle.data.selection import SplitRole
from brittle.data.tags import TaggedSource, list_tag_names, load_tagged_source, read_tags
from brittle.evaluation.pipeline_check import validate_pipeline
from brittle.models import MAX_CLASS_COUNT
from brittle.models.fingerprint import compute_model_fingerprint
from brittle.models.initialisation import has_untrained_head
from brittle.models.loaded import LoadedModel
from brittle.models.trained import OUTPUT_CONVERTERS
from brittle.runtime.context import EvaluationContext
from brittle.training.recipes import DEFAULT_RECIPES
from brittle.training.splits import DataSplit

LabelsT = TypeVar("LabelsT")


@dataclass(frozen=True)
class TrainingData:
    images: ImageSet
    # By task: class indices, one row of 0 and 1 per image, or identity indices.
    labels: Tensor
    # The number of the model's outputs.
    class_count: int
    class_names: Sequence[str] | None = None
    # For "multilabel": the output of each column of `labels`.
    output_indices: list[int] | None = None
    # Of the model that is fine-tuned. Its weights alone would miss an edit to its code.
    model_fingerprint: str = ""

    def list_label_names(self) -> list[str]:
        names = self.class_names or [str(index) for index in range(self.class_count)]
        return [names[index] for index in self.output_indices or range(self.class_count)]


def select_task(task: str | None, model: Any, data: Any) -> tuple[str, Any]:
    """Return `task`, or the one that `model` or `data` implies, and `data`, which may have been opened."""
    name = parse_task_name(task, data)
    name, data = (name, data) if name else infer_task(model, data)
    if name not in DEFAULT_RECIPES:
        raise InputError(f"Training supports the tasks {', '.join(DEFAULT_RECIPES)}, got {name!r}.")
    return name, data


def load_training_data(
    task: str,
    data: Any,
    spec: ModelSpec,
    model: LoadedModel | None,
    *,
    limit: int | None,
    size: Any,
    seed: int,
    check_pipeline: bool,
) -> TrainingData:
    """`model` is the one to fine-tune, or None if the data defines the outputs."""
    tagged = _open_source(task, data, "train")
    if model is None:
        images = tagged.source.load_images(spec, limit=limit, seed=seed)
        class_count = len(spec.class_names or ()) or _count_outputs(task, tagged, images)
        return _read_labels(task, tagged, images, spec, class_count)
    with open_context(
        model, tagged.source, torch.device("cpu"), seed, limit, size, None, None, True,
        converter=OUTPUT_CONVERTERS.get(task),
    ) as context:  # fmt: skip
        images, class_count = context.images, context.classifier.class_count
        fingerprint = compute_model_fingerprint(model, context.classifier, images.shape)
        if task != "classification":
            loaded = _read_labels(task, tagged, images, spec, class_count)
            return replace(loaded, model_fingerprint=fingerprint)
        labels = _require_labels(context.labels, images)
        _validate_model_classes(context, labels)
        # With a random head, another pipeline or class order is often more accurate by chance.
        if check_pipeline and not has_untrained_head(model):
            validate_pipeline(model, context, seed)
        return TrainingData(images, labels, class_count, context.class_names, None, fingerprint)


def load_test_data(
    task: str, test: Any, training: TrainingData, spec: ModelSpec, limit: int | None, seed: int
) -> tuple[ImageSet, Tensor]:
    tagged = _open_source(task, test, "test")
    images = tagged.source.load_images(spec, limit=limit, seed=seed)
    loaded = _read_labels(task, tagged, images, spec, training.class_count)
    if loaded.output_indices != training.output_indices:
        raise InputError(
            f"{images.name} annotates other labels than the training data: use the same columns."
        )
    return images, loaded.labels


def build_audit_inputs(
    task: str, split: DataSplit, training: TrainingData, spec: ModelSpec
) -> tuple[Any, dict[str, Any]]:
    """Return the `data` with which `brittle.audit` evaluates `split`, and its other keywords."""
    images, y = split.cache.images, split.labels
    is_whole = len(split) == len(split.cache)
    name = images.name if is_whole else f"a held-out part of {images.name}"
    if task == "multilabel":
        assert training.output_indices
        is_present = y.new_zeros(len(y), training.class_count)
        is_present[:, training.output_indices] = y
        source = load_tagged_source((split.read_all()[0], is_present)).source
        source.name = name
        return source, {"target": training.output_indices}
    if task == "verification":
        x = split.read_all()[0]
        # Without two images of any identity, a genuine pair is an image and its own copy.
        repeats = 2 if len(y.unique()) == len(y) else 1
        x, y = x.repeat(repeats, 1, 1, 1), y.repeat(repeats)
        return ArraySource(name, MemoryArrayReader(x), Labels(y.numpy())), {}
    # `y` already has output indices, which custom class names that are integers must not map again.
    labels = (
        Labels(y.numpy(), spec.class_names, has_explicit_order=True)
        if spec.has_custom_classes
        else Labels(y.numpy())
    )
    # The user's test data keeps its identity, so that this audit can be compared with others of it.
    if is_whole:
        return images.with_labels(labels), {}
    return ArraySource(name, MemoryArrayReader(split.read_all()[0]), labels), {}


def _open_source(task: str, data: Any, role: SplitRole) -> TaggedSource:
    if is_pair_data(data):
        raise InputError("Training does not take pairs: pass images, with or without their identities.")
    tagged = load_tagged_source(data) if task == "multilabel" else TaggedSource(data)
    return tagged._replace(source=to_data_source(tagged.source, role))


def _read_labels(
    task: str, tagged: TaggedSource, images: ImageSet, spec: ModelSpec, class_count: int
) -> TrainingData:
    if task == "classification":
        labels = _require_labels(images.get_labels(spec, class_count), images)
        return TrainingData(images, labels, class_count, images.get_class_names(spec, class_count))
    if task == "verification":
        identities = np.unique(images.get_label_values() or range(len(images)), return_inverse=True)[1]
        return TrainingData(images, torch.from_numpy(identities), class_count)
    tags = _require_labels(read_tags(tagged, images, spec, class_count), images)
    names = get_spec_class_names(spec, class_count)
    if not names and any(parse_class_index(name) is None for name in tags.names.values()):
        names = [tags.names.get(index, str(index)) for index in range(class_count)]
    return TrainingData(
        images, torch.from_numpy(tags.is_present).long(), class_count, names, tags.output_indices
    )


def _require_labels(labels: LabelsT | None, images: ImageSet) -> LabelsT:
    if labels is None:
        raise InputError(f"{images.name} has no labels: training and its audit need them for every image.")
    return labels


def _count_outputs(task: str, tagged: TaggedSource, images: ImageSet) -> int:
    count = len(list_tag_names(tagged, images)) if task == "multilabel" else images.get_min_class_count()
    if count == 1 or count > MAX_CLASS_COUNT:
        raise InputError(
            f"The labels of {images.name} define {count:,} classes: training needs 2 to {MAX_CLASS_COUNT:,}."
        )
    return count


def _validate_model_classes(context: EvaluationContext, labels: Tensor) -> None:
    """Labels 0 to 9 are also valid for a model of 1,000 other classes, whose class names would be wrong."""
    class_count, images = context.classifier.class_count, context.images
    if images.label_names or 2 * images.get_min_class_count() > class_count:
        return
    logits = predict_in_batches(context.classifier, context.select_evenly(32), context.batching).logits
    if (logits.argmax(1) > labels.max()).float().mean() > 0.5:
        raise InputError(
            f"{context.model_name} has {class_count} classes, and mostly predicts classes that are not in "
            "the data: pass `new_head=True` to train it on the data's classes."
        )
