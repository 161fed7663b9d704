"""The base class of criteria under which an image has many parts, such as pixels or objects."""

from abc import abstractmethod
from dataclasses import dataclass, field
from typing import ClassVar

import torch
from torch import Tensor

from brittle.core.task_criterion import Measurements, TaskCriterion

# The per-image classes: more than half of the parts are correct, or not.
VERDICT_NAMES = ("mostly correct", "mostly wrong")
# A margin, in logits, that counts half in the tie-breaker.
TIE_BREAKER_MARGIN = 4.0
# The tie-breaker is worth one part, or this fraction of all parts if that is more, which float32 resolves.
TIE_BREAKER_FRACTION = 1e-3


@dataclass(frozen=True)
class GradedCriterion(TaskCriterion):
    """Ranks points by their number of correct parts, so that a search ends only when none is left."""

    is_graded: ClassVar[bool] = True
    # The number of rival classes per part that the search may target after its untargeted run.
    TARGET_RANK_COUNT: ClassVar[int] = 0
    # True if the task attacks the parts that survive the joint search again, apart from the others.
    HAS_SEPARATE_SEARCH: ClassVar[bool] = False

    # If set, `compute_search_loss` targets this class in each part that is still correct.
    part_targets: Tensor | None = field(default=None, kw_only=True)

    @abstractmethod
    def compute_part_margins(self, logits: Tensor) -> Tensor:
        """Return margins of shape (N, parts): positive where a part is wrong, and infinite for padding."""

    @abstractmethod
    def compute_search_loss(self, logits: Tensor, progress: Tensor) -> Tensor:
        """Return a smooth count of wrong parts. It sharpens as each row's `progress` goes from 0 to 1."""

    def compute_part_scores(self, logits: Tensor) -> Tensor:
        """Return the confidence in each part: negative if it is wrong, and constant if it saturates."""
        return -self.compute_part_margins(logits)

    def measure_outputs(self, logits: Tensor) -> Measurements:
        """The task fills `saturated_fraction` in, since it takes several points."""
        return {"saturated_fraction": torch.zeros_like(logits[:, 0])}

    def select_part_targets(self, clean_logits: Tensor, rank: int) -> Tensor | None:
        """Return each part's wrong class of `rank` in the clean output, or None if it has no choice."""
        return None

    def count_classes(self, output_count: int) -> int:
        return len(VERDICT_NAMES)

    def compute_score(self, logits: Tensor) -> Tensor:
        """Return minus the number of correct parts, or the smallest margin once all are wrong."""
        margins = self.compute_part_margins(logits)
        correct_count, remaining = (margins <= 0).sum(1), (-margins).clamp(0, 1e30)
        tie_breaker = (remaining / (remaining + TIE_BREAKER_MARGIN)).sum(1) / correct_count.clamp(min=1)
        weight = max(1.0, TIE_BREAKER_FRACTION * margins.shape[1])
        return (-correct_count - weight * tie_breaker).where(
            correct_count > 0, margins.amin(1).clamp(max=1e4)
        )

    def compute_class_scores(self, logits: Tensor) -> Tensor:
        score = self.compute_score(logits.detach())
        return torch.stack([torch.zeros_like(score), score], 1)

    def predict_classes(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """Return the index into `VERDICT_NAMES`, and the accuracy."""
        accuracy = self.compute_accuracy(logits)
        return (accuracy <= 0.5).long(), accuracy
