"""The extension point through which the audit runs tasks other than top-1 classification."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Generic, Self, TypeVar

import torch
from torch import Tensor

from brittle.core.criterion import Criterion
from brittle.core.task_criterion import Measurements, TaskCriterion
from brittle.evaluation.audit.config import AuditConfig
from brittle.evaluation.audit.context import AuditContext
from brittle.evaluation.audit.shard_result import AuditShardResult
from brittle.schemas.audit import AuditRecord, AuditSettings
from brittle.schemas.base import Check

CriterionT = TypeVar("CriterionT", bound=TaskCriterion)


@dataclass(frozen=True)
class RadiusSearch:
    """A shard whose attacks at one radius have been recorded, with the means to run more."""

    result: AuditShardResult
    norm_index: int
    eps: float
    # The columns of `result.accuracy` and `result.measurements` at this radius and the norm's larger ones.
    columns: slice
    # The finished attack, or None if no image needed one.
    context: AuditContext | None
    # Builds a context on the images at the given indices, which may repeat, with a criterion for those rows.
    build_context: Callable[[Tensor, Criterion], AuditContext]
    # Runs the audit's attacks and checks on such a context. `is_second_pass=True` assumes gradient masking.
    run_pipeline: Callable[..., None]

    def find_attacked_indices(self, criterion: Criterion) -> Tensor:
        """Return the shard's indices of the images of `context`. `criterion` covers the whole shard."""
        indices = torch.arange(len(criterion.label), device=criterion.label.device)
        # An image has the same random key in every context of a radius.
        keys = self.build_context(indices, criterion).probe.keys
        return indices[torch.isin(keys, self.context.probe.keys if self.context else keys[:0])]


@dataclass(frozen=True)
class VisionTask(ABC, Generic[CriterionT]):
    """A criterion with one row per image, and the metrics that follow from its measurements."""

    criterion: CriterionT

    def select_rows(self, rows: range, device: torch.device) -> Self:
        return replace(self, criterion=self.criterion.select(slice(rows.start, rows.stop)).to(device))

    def adapt_config(self, config: AuditConfig) -> AuditConfig:
        """Return the budget allocation for this task."""
        return config

    def extend_search(self, search: RadiusSearch) -> None:
        """Run the attacks that the metrics need beyond each image's verdict, and update `search.result`."""

    @abstractmethod
    def complete_record(
        self, record: AuditRecord, rows: list[int], measurements: list[Measurements]
    ) -> AuditRecord:
        """Return `record` with the task's metrics and its own check of the clean accuracy.

        `rows` are the finished images, at least one. `measurements` has their clean values, then those at
        each radius of each norm.
        """

    def extend_record(
        self, record: AuditRecord, rows: list[int], results: Sequence[AuditShardResult]
    ) -> AuditRecord:
        """Apply `complete_record` to the measurements of the reported shards `results`."""
        if not rows:
            return record
        measurements = [
            {name: torch.cat([part[name] for part in parts]) for name in parts[0]}
            for parts in zip(*(result.measurements for result in results), strict=True)
        ]
        record = self.complete_record(record, rows, measurements)
        reliable = all(check.status != "failed" for check in record.checks)
        return record.model_copy(update={"reliable": reliable})


def replace_check(record: AuditRecord, check: Check) -> AuditRecord:
    """Return `record` with `check` in place of the one that has its identifier."""
    return record.model_copy(
        update={"checks": [check if each.id == check.id else each for each in record.checks]}
    )


def list_radius_columns(settings: AuditSettings) -> list[tuple[str, float]]:
    """Return the norm and radius of each entry of the measurements after the first."""
    return [(budget.norm, eps) for budget in settings.budgets for eps in budget.eps]
