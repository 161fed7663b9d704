"""When and how checkpoints are validated, within a fraction of the run, and what their results imply."""

import math
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

from torch import Tensor

from brittle.schemas.training import Checkpoint

# Below a tenth, since the cost of the final validation is only estimated.
MAX_VALIDATION_FRACTION = 0.08
# The typical forward and backward passes of an audit, per image and norm.
PASSES_PER_IMAGE = {"quick": 20, "standard": 70}
# A pass takes this many times longer in an audit, whose batches shrink as its attacks succeed.
AUDIT_PASS_COST = 2.0
# The effort and image count are selected so that this many audits fit.
PLANNED_AUDIT_COUNT = 4
MIN_IMAGE_COUNTS = {"quick": 32, "standard": 100}

# Catastrophic overfitting: accuracy under the training attack exceeds the audit's by more than this.
MAX_GAP = 0.2
# A gap that opens slowly: the training attack misses more than this fraction of the audit's errors. The
# difference alone would not show it: a healthy model at 40% has a larger gap than a masked one at 90%.
MAX_MISSED_FRACTION = 0.5
# A smaller gap, as a fraction or in images, is noise.
MIN_GAP, MIN_GAP_IMAGES = 0.02, 4

ValidationEffort = Literal["quick", "standard"]


class ValidationResult(NamedTuple):
    # Of the audited validation images.
    indices: Tensor
    # For each of them, 1 if correct and 0 if not, or the expected value for a random model.
    clean: Tensor
    robust: Tensor
    reliable: bool
    pass_count: int


# Audits the model with an effort, on a number of validation images.
Validator = Callable[[ValidationEffort, int], ValidationResult]


class ValidationPlan(NamedTuple):
    effort: ValidationEffort
    image_count: int
    # The estimated cost of one audit, as a fraction of the run.
    cost: float


def plan_validation(training_passes: float, available_count: int, norm_count: int) -> ValidationPlan:
    """Prefer the standard audit, which has Square and escalates on masking, to more images."""
    effort: ValidationEffort
    for effort in ("standard", "quick"):
        image_cost = AUDIT_PASS_COST * PASSES_PER_IMAGE[effort] * norm_count / training_passes
        count = int(MAX_VALIDATION_FRACTION / PLANNED_AUDIT_COUNT / image_cost)
        if count >= min(MIN_IMAGE_COUNTS[effort], available_count):
            break
    count = min(max(count, MIN_IMAGE_COUNTS[effort]), available_count)
    return ValidationPlan(effort, count, count * image_cost)


def is_validation_due(progress: float, spent_cost: float, next_cost: float) -> bool:
    """Spread the budget evenly over the run, after reserving the cost of the final validation."""
    return progress >= 1 or spent_cost + next_cost <= progress * (MAX_VALIDATION_FRACTION - next_cost)


def get_gap(checkpoint: Checkpoint) -> float:
    """Return by how much the training attack overestimates the robust accuracy, or 0 without one."""
    return 0 if checkpoint.seeming is None else checkpoint.seeming - checkpoint.robust


def has_overfitted(checkpoint: Checkpoint) -> bool:
    """Return whether the gap is far larger than the training attack's few steps explain."""
    gap, min_gap = get_gap(checkpoint), MIN_GAP_IMAGES / (checkpoint.images or math.inf)
    return gap >= max(MIN_GAP, min_gap) and gap > min(MAX_GAP, MAX_MISSED_FRACTION * (1 - checkpoint.robust))


def is_latest_selected(checkpoints: Sequence[Checkpoint], is_adversarial: bool) -> bool:
    """Return whether the last of `checkpoints` is within one standard error of the best.

    The maximum of noisy estimates would often select an earlier checkpoint that is in fact worse.
    """
    latest = checkpoints[-1]
    # Without adversarial training, the most robust checkpoint is merely the least trained one.
    if not is_adversarial:
        best, accuracy = max(checkpoint.clean for checkpoint in checkpoints), latest.clean
    elif reliable := [checkpoint.robust for checkpoint in checkpoints if checkpoint.reliable]:
        best, accuracy = max(reliable), latest.robust if latest.reliable else -math.inf
    else:
        return True
    return accuracy >= best - math.sqrt(max(0, best * (1 - best)) / (latest.images or math.inf))
