"""The audit as a task: a pilot shard, the other shards, and a second pass on strong evidence of masking."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch import Tensor

from brittle.evaluation.audit.acceleration import AccelerationChoice, choose_acceleration
from brittle.evaluation.audit.context import CostTracker
from brittle.evaluation.audit.record import build_audit_record, get_reported_shards
from brittle.evaluation.audit.shard import audit_shard
from brittle.evaluation.audit.shard_plan import ShardPlan, can_use_pilot, compute_max_shard_size
from brittle.evaluation.audit.shard_result import AuditShardResult
from brittle.evaluation.audit.vision_task import VisionTask
from brittle.evaluation.certification.bounds import ShardCertificates
from brittle.evaluation.examples import ExampleSelection
from brittle.models.search.network import set_acceleration
from brittle.runtime.context import EvaluationContext
from brittle.runtime.task import ShardedTask, ShardRequest, StepCallback, TaskRun
from brittle.schemas.audit import AuditRecord, AuditSettings, Certificates
from brittle.schemas.base import DataInfo, ModelInfo, RunFingerprint

# The attacks' approximate fraction of the time of a shard that is also certified.
ATTACK_FRACTION = 0.2


@dataclass(frozen=True)
class AuditShard:
    result: AuditShardResult
    # Whether its diagnostics called for escalation. This stays set after the escalation.
    masking_detected: bool
    certificates: ShardCertificates | None
    # The index of its first image.
    start: int
    # Only in the pilot shard.
    plan: ShardPlan | None


@dataclass(frozen=True)
class AuditTask(ShardedTask[AuditRecord, AuditShard]):
    context: EvaluationContext
    settings: AuditSettings
    model: ModelInfo
    data: DataInfo
    # With `settings.certify`: certifies one audited shard, and combines the certificates of all.
    certify_shard: Callable[..., ShardCertificates] | None = None
    combine_certificates: Callable[[list[ShardCertificates]], Certificates] | None = None
    # None for top-1 classification.
    vision_task: VisionTask[Any] | None = None
    # `EvaluationContext.checked_logits`, if they are those of the attacked classifier.
    checked_logits: Mapping[int, Tensor] | None = None

    shard_type = AuditShard
    shared_state_type = AccelerationChoice
    allows_empty_run = True

    def describe(self) -> tuple[str, list[str]]:
        return f"Auditing {self.model.name}", [self.model.name, self.data.name]

    @property
    def shard_sizes(self) -> list[int]:
        return [len(rows) for rows in self.context.shard_ranges]

    @property
    def has_pilot(self) -> bool:
        return len(self.context.shard_ranges) > 1 and can_use_pilot(self.context.classifier, self.settings)

    def plan_from_pilot(self, pilot: AuditShard) -> tuple[ShardPlan | None, list[int]]:
        return pilot.plan, [len(rows) for rows in self._get_ranges(pilot.plan)]

    def is_planned(self, index: int, shard: AuditShard, plan: ShardPlan | None) -> bool:
        stop = shard.start + len(shard.result.label)
        return range(shard.start, stop) == self._get_ranges(plan)[index]

    def get_fingerprint(self) -> RunFingerprint:
        return RunFingerprint.build(
            "audit", self.settings, self.model, self.data, images=len(self.context.images)
        )

    def prepare(self, on_step: StepCallback) -> AccelerationChoice | None:
        return choose_acceleration(self.context, self.settings, on_step)

    def run_shard(self, request: ShardRequest[AuditShard]) -> AuditShard:
        context, previous, on_step = self.context, request.previous, request.on_step
        plan: ShardPlan | None = request.plan
        ranges = self._get_ranges(plan)
        rows = ranges[request.index]
        x, labels, positions = context.read_batch(rows)
        request.prefetch_next_shard(context.images, ranges)
        choice: AccelerationChoice | None = request.shared_state
        result = audit_shard(
            set_acceleration(context.classifier, choice.acceleration) if choice else context.classifier,
            x,
            labels,
            positions,
            self.settings.select_rows(rows),
            context.batching,
            # The number of steps depends on their outcomes, so the completed fraction is unknown.
            lambda stage_name: on_step(None, stage_name),
            previous.result if previous else None,
            plan.diagnoses if plan and not previous else (),
            self.vision_task and self.vision_task.select_rows(rows, context.device),
            self.checked_logits,
        )
        if choice and request.index == 0 and not previous:
            result = replace(result, stages=[*result.stages, *choice.stages])
        new_plan = previous.plan if previous else None
        if self.has_pilot and request.index == 0 and not previous:
            result, new_plan = self._build_plan(result, x[:1])
        certificates = None
        if self.certify_shard:
            certificates = self.certify_shard(
                x,
                positions,
                result,
                lambda fraction: on_step(ATTACK_FRACTION + (1 - ATTACK_FRACTION) * fraction, "certifying"),
                previous and previous.certificates,
                context,
            )
        if previous:
            # The second pass is the last, even if it found nothing to do.
            result = replace(result, escalated=True)
        masking_detected = result.diagnostics.needs_escalation or bool(previous and previous.masking_detected)
        return AuditShard(result, masking_detected, certificates, rows.start, new_plan)

    def triggers_second_pass(self, shard: AuditShard) -> bool:
        return shard.masking_detected

    def needs_second_pass(self, shard: AuditShard) -> bool:
        return not shard.result.escalated

    def build_record(self, run: TaskRun[AuditShard]) -> AuditRecord:
        """The record, as yet without exported examples."""
        results, certificates = {}, {}
        for index in sorted([*run.indices, *run.pending_indices]):
            shard = run.load_shard(index)
            # Without the images, so that any number of shards fits in memory.
            results[index] = replace(shard.result, adversarial=shard.result.adversarial.new_empty(0))
            certificates[index] = shard.certificates
        proofs = None
        if self.combine_certificates and results:
            proofs = self.combine_certificates(
                [each for i in get_reported_shards(run) if (each := certificates[i])]
            )
        rows = self._list_reported_rows(run)
        record = build_audit_record(
            self.context, self.settings, self.model, self.data, run, rows, results, proofs
        )
        reported = [results[index] for index in get_reported_shards(run)]
        return self.vision_task.extend_record(record, rows, reported) if self.vision_task else record

    def select_examples(self, run: TaskRun[AuditShard], record: AuditRecord) -> ExampleSelection:
        rows = self._list_reported_rows(run)
        return ExampleSelection.from_parts(record, self.context.images, rows, iterate_adversarial_images(run))

    def _get_ranges(self, plan: ShardPlan | None) -> list[range]:
        return (plan or ShardPlan()).build_ranges(self.context.shard_ranges)

    def _list_reported_rows(self, run: TaskRun[AuditShard]) -> list[int]:
        ranges = self._get_ranges(run.plan)
        return [row for index in get_reported_shards(run) for row in ranges[index]]

    def _build_plan(self, pilot: AuditShardResult, image: Tensor) -> tuple[AuditShardResult, ShardPlan]:
        """Return `pilot` with the cost of planning, and the plan. Escalation is too slow for large shards."""
        if pilot.diagnostics.has_masking_symptoms or not pilot.diagnostics.attacked_count:
            return pilot, ShardPlan()
        classifier = self.context.classifier
        initial_count = classifier.count_queries()
        plan = ShardPlan(
            compute_max_shard_size(classifier, image, self.settings), pilot.diagnostics.diagnoses
        )
        costs = CostTracker(pilot.stages)
        costs.record_stage("gradient_diagnostics", forward=classifier.count_queries() - initial_count)
        return replace(pilot, stages=costs.stages), plan


def iterate_adversarial_images(run: TaskRun[AuditShard]) -> Iterator[np.ndarray]:
    """The examples of the reported shards, in order."""
    return (run.load_shard(index).result.adversarial.numpy() for index in get_reported_shards(run))
