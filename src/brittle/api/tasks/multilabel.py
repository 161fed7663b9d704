"""Opening a model and data for multi-label classification."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from brittle.api import arguments
from brittle.api.tasks.request import OpenedTask, TaskRequest
from brittle.core.errors import InputError
from brittle.core.options import parse_fraction, validate_choice
from brittle.core.task_criteria import MultiLabelCriterion
from brittle.data.matching import get_spec_class_names
from brittle.data.names import escape_name
from brittle.data.tags import load_tagged_source, read_tags
from brittle.evaluation.tasks.multilabel import MultiLabelTask
from brittle.models import get_model_spec
from brittle.models.output_converter import SigmoidConverter

CORRECT_NAME = "every label correct"
DEFAULT_THRESHOLD = 0.5


@contextmanager
def open_multilabel(request: TaskRequest) -> Iterator[OpenedTask]:
    request.validate_options("target", "threshold")
    tagged, spec = load_tagged_source(request.data), get_model_spec(request.model)
    with request.open_context(tagged.source, converter=SigmoidConverter()) as context:
        output_count, image_count = context.classifier.class_count, len(context.images)
        spec.validate_class_count(output_count)
        tags = read_tags(tagged, context.images, spec, output_count)
        names = get_spec_class_names(spec, output_count) or [
            escape_name((tags.names if tags else {}).get(index, f"label {index}"))
            for index in range(output_count)
        ]
        thresholds = _parse_thresholds(request.options["threshold"], names)
        logit_thresholds = torch.tensor(thresholds, dtype=torch.float64).logit().float()
        if tags:
            annotated, is_present = tags.output_indices, torch.from_numpy(tags.is_present)
        else:
            annotated = list(range(output_count))
            is_present = context.predict_mean_outputs(context.images, range(image_count)) > logit_thresholds
        outputs = _select_outputs(request.options["target"], names, annotated)
        criterion = MultiLabelCriterion(
            torch.zeros(image_count, dtype=torch.long),
            _repeat_row(torch.tensor(outputs), image_count),
            is_present[:, [annotated.index(output) for output in outputs]],
            _repeat_row(logit_thresholds[outputs], image_count),
        )
        label_names = [names[output] for output in outputs]
        class_names = [CORRECT_NAME, *(f"wrong about {name}" for name in label_names)]
        yield OpenedTask(
            replace(context, labels=criterion.label if tags else None, class_names=class_names),
            MultiLabelTask(criterion, label_names),
            {"task_options": {"outputs": outputs, "thresholds": [thresholds[output] for output in outputs]}},
        )


def _repeat_row(values: Tensor, count: int) -> Tensor:
    return values.expand(count, -1)


def _parse_thresholds(threshold: Any, names: list[str]) -> list[float]:
    """`threshold` is one probability, one per output, or a mapping from some of `names` to probabilities."""
    output_count, items = len(names), arguments.to_list(DEFAULT_THRESHOLD if threshold is None else threshold)
    if isinstance(threshold, Mapping):
        items, known_names = [DEFAULT_THRESHOLD] * output_count, [name.casefold() for name in names]
        for name, value in threshold.items():
            key = validate_choice("label in `threshold`", str(name).strip().casefold(), known_names)
            items[known_names.index(key)] = value
    values = [parse_fraction(value) for value in items]
    if len(values) not in (1, output_count) or not all(0 < value < 1 for value in values):
        raise InputError(
            f"`threshold` must be a probability in (0, 1), or {output_count} of them, got {threshold!r:.80}."
        )
    return values * (output_count // len(values))


def _select_outputs(target: Any, names: list[str], annotated: list[int]) -> list[int]:
    """Return the outputs that count: those that `target` names, or all that the data annotates."""
    if target is None:
        return annotated
    is_listing = isinstance(target, str) and target.strip().casefold() not in map(str.casefold, names)
    items = target.split(",") if is_listing else arguments.to_list(target)
    outputs = sorted({arguments.resolve_class_index(item, names, len(names)) for item in items})
    if not outputs:
        raise InputError("`target` is empty: name at least one label, or omit it.")
    if missing := [output for output in outputs if output not in annotated]:
        raise InputError(f"The data has no column for the `target` {names[missing[0]]!r}: add one.")
    return outputs
