"""Class weights, as one sampling weight per image."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from brittle.core.errors import InputError
from brittle.core.options import parse_fraction, validate_choice

# "balanced", one weight per class, or weights by class name or index, with 1 for the others.
ClassWeights = str | Sequence[float | str] | Mapping[str | int, float | str] | Tensor


def parse_class_weights(class_weights: ClassWeights, names: Sequence[str], y: Tensor) -> list[float]:
    """Return one weight per entry of `names`. `y` has the training labels: indices, or multi-hot rows."""
    if isinstance(class_weights, str):
        validate_choice("`class_weights`", class_weights, ["balanced"], "pass 'balanced' or numbers")
        counts = y.bincount(minlength=len(names)) if y.ndim == 1 else y.sum(0)
        # The weight of a class that is in every image would be 1.
        return (len(y) / counts.double()).where(counts > 0, 0).tolist()
    values = class_weights.tolist() if hasattr(class_weights, "tolist") else class_weights
    if isinstance(values, Mapping):
        indices = {str(index): index for index in range(len(names))} | {n: i for i, n in enumerate(names)}
        hint = "use a class's name or index"
        by_index = {
            indices[validate_choice("class in `class_weights`", str(key), indices, hint)]: value
            for key, value in values.items()
        }
        values = [by_index.get(index, 1) for index in range(len(names))]
    weights = [parse_fraction(value) for value in values] if isinstance(values, Sequence) else []
    if len(weights) != len(names) or not all(0 < weight < math.inf for weight in weights):
        raise InputError(
            f"`class_weights` must be {len(names)} numbers above zero, got {class_weights!r:.80}."
        )
    return weights


def compute_image_weights(class_weights: Sequence[float], y: Tensor) -> Tensor:
    """A multi-label image has the largest weight of its labels, or 1 if it has none."""
    weights = torch.tensor(class_weights, dtype=torch.float64)
    if y.ndim == 1:
        return weights[y]
    return (y * weights).amax(1).where(y.bool().any(1), 1)
