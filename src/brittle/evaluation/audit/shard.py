"""The audit of one shard: a fixed range of images among which the attack budget is allocated."""

import time
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from brittle.attacks.gradient.smoothed_pgd import SmoothedPGD
from brittle.core.batching import Batching
from brittle.core.classifier import Classifier, ModelOutput, average_outputs
from brittle.core.criterion import ClassificationCriterion, Criterion
from brittle.core.draws import derive, fork_rng, make_sample_keys
from brittle.core.probe import Probe
from brittle.core.threat import LpBall
from brittle.core.verifier import predict_in_batches, predict_repeatedly
from brittle.evaluation.audit.config import AUDIT_CONFIGS, AuditConfig
from brittle.evaluation.audit.context import AuditContext, CostTracker
from brittle.evaluation.audit.diagnosis import MIN_CHECKED_COUNT, Diagnosis
from brittle.evaluation.audit.diagnostics import AuditDiagnostics
from brittle.evaluation.audit.expected_accuracy import SELECTION_SAMPLE_COUNT
from brittle.evaluation.audit.expected_accuracy_config import EXPECTED_ACCURACY_CONFIGS
from brittle.evaluation.audit.pipeline import run_attack_pipeline
from brittle.evaluation.audit.shard_result import SCORING_SAMPLE_COUNT, AuditShardResult
from brittle.evaluation.audit.vision_task import RadiusSearch, VisionTask
from brittle.evaluation.balls import build_ball
from brittle.runtime.context import validate_logits
from brittle.schemas.audit import AuditSettings

# The stages that run on only some unbroken images. On a stochastic model, EOT PGD on all replaces them.
SELECTIVE_STAGE_IDS = ("long_pgd", "square_refinement", "square", "finite_differences")


def audit_shard(
    classifier: Classifier,
    x: Tensor,
    labels: Tensor | None,
    positions: Tensor,
    settings: AuditSettings,
    batching: Batching,
    on_step: Callable[[str | None], None],
    previous: AuditShardResult | None = None,
    pilot_diagnoses: Sequence[Diagnosis] = (),
    task: VisionTask[Any] | None = None,
    checked_logits: Mapping[int, Tensor] | None = None,
) -> AuditShardResult:
    """Audit the images `x`, which are on the classifier's device.

    Args:
        positions: Each image's index in the data source, which determines its random keys.
        on_step: Receives the name of the running stage at every step, and may raise to stop.
        previous: The result of the first pass. If given, its unbroken images are attacked with escalation.
        pilot_diagnoses: The pilot shard's measurements, which replace this shard's own where they apply.
        task: For the images `x` alone. None means top-1 classification.
        checked_logits: By position, the clean logits that need not be computed again.
    """
    keys = derive(make_sample_keys(settings.seed, positions.to(x.device)), "again" if previous else "first")
    costs, start_time = CostTracker(previous.stages if previous else ()), time.perf_counter()
    initial_query_count = classifier.count_queries() - costs.count_forward_passes()
    initial_batching = replace(batching)
    # A stochastic model samples from the global generators, whose state must be the same on every worker.
    with fork_rng(x.device, int(keys[0]) % 2**32):
        outputs, count = _run_clean_pass(classifier, x, positions, batching, checked_logits)
        clean_logits = average_outputs(outputs).logits
        validate_logits(clean_logits, positions)
        costs.record_stage("clean", forward=count, seconds=time.perf_counter() - start_time)
        result = deepcopy(previous) or AuditShardResult.from_clean_outputs(
            x, labels, outputs, settings, task.criterion if task else None
        )
        audit = _ShardAudit(
            classifier, x, clean_logits, keys, settings, batching, costs, result, bool(previous),
            {(each.norm, each.eps): each for each in pilot_diagnoses}, task,
        )  # fmt: skip
        for norm_index in range(len(settings.budgets)):
            audit.audit_norm(norm_index, lambda: on_step(costs.current_stage_name))
    if padding_count := batching.padding_forward_count - initial_batching.padding_forward_count:
        backward_count = batching.padding_backward_count - initial_batching.padding_backward_count
        costs.record_stage("padding", padding_count, backward_count)
    # No attack counts the passes of tracing and calibration, or those of reference images.
    if (count := classifier.count_queries() - initial_query_count - costs.count_forward_passes()) > 0:
        stage_id = "reference_images" if classifier.adaptation_batch_size else "gradient_diagnostics"
        costs.record_stage(stage_id, forward=count)
    # A second pass counts the unbroken images again, but these counts of the first pass remain valid.
    first_pass = previous.diagnostics if previous else AuditDiagnostics()
    diagnostics = costs.diagnostics + AuditDiagnostics(
        image_count=len(x),
        correct_count=int((result.predicted == result.label).sum()),
        is_labelled=labels is not None,
        is_stochastic=classifier.is_stochastic,
        attacked_count=first_pass.attacked_count,
        square_run_count=first_pass.square_run_count,
        square_success_count=first_pass.square_success_count,
        square_outperformed_count=first_pass.square_outperformed_count,
    )
    # A shard that escalated at only some of its radii still needs the second pass.
    escalated = previous is not None or diagnostics.escalation_count >= max(1, diagnostics.radius_count)
    return replace(
        result,
        stages=costs.stages,
        diagnostics=diagnostics,
        untried_counts=dict(costs.untried_counts),
        escalated=escalated,
    )


def build_criterion(label: Tensor, settings: AuditSettings) -> ClassificationCriterion:
    return ClassificationCriterion(
        label, None if settings.target is None else label.new_tensor(settings.target).expand_as(label)
    )


def _run_clean_pass(
    classifier: Classifier,
    x: Tensor,
    positions: Tensor,
    batching: Batching,
    checked_logits: Mapping[int, Tensor] | None,
) -> tuple[list[ModelOutput], int]:
    """Return the outputs for `x`, and the number of passes that they took."""
    if not checked_logits:
        outputs = predict_repeatedly(classifier, x, batching, SCORING_SAMPLE_COUNT + SELECTION_SAMPLE_COUNT)
        return outputs, len(outputs) * len(x)
    known = [checked_logits.get(position) for position in positions.tolist()]
    missing = [index for index, logits in enumerate(known) if logits is None]
    computed = iter(predict_in_batches(classifier, x[missing], batching).logits.cpu() if missing else ())
    rows = [next(computed) if logits is None else logits for logits in known]
    return [ModelOutput(torch.stack(rows).to(x.device))], len(missing)


@dataclass(frozen=True)
class _ShardAudit:
    classifier: Classifier
    x: Tensor
    clean_logits: Tensor
    keys: Tensor
    settings: AuditSettings
    batching: Batching
    costs: CostTracker
    # Updated in place after each radius.
    result: AuditShardResult
    is_second_pass: bool
    pilot_diagnoses: dict[tuple[str, float], Diagnosis]
    task: VisionTask[Any] | None

    def audit_norm(self, norm_index: int, on_step: Callable[[], None]) -> None:
        """Attack at descending radii. An image that stays unbroken at one is skipped at smaller ones."""
        settings, accuracy = self.settings, self.result.selection_accuracy
        budget = settings.budgets[norm_index]
        norm_columns = settings.get_norm_columns(norm_index)
        first_column, end_column = norm_columns.start, norm_columns.stop
        pending = self.result.label != (-1 if self.result.target is None else self.result.target)
        examples = self.x.clone()
        for column, eps in reversed(list(enumerate(budget.eps, first_column))):
            indices = (pending & (accuracy[:, column] > 0)).nonzero()[:, 0].to(self.x.device)
            ball, context = build_ball(budget.norm, eps, settings, self.x.device), None
            if len(indices) and eps > 0:
                context = self._build_context(ball, on_step, indices)
                context.counts_successes = column == end_column - 1
                context.pilot = self.pilot_diagnoses.get((budget.norm, eps))
                if not context.counts_successes and settings.effort != "autoattack":
                    self._run_warm_start(context, ball.project(context.probe.x, examples[indices]))
                run_attack_pipeline(context, settings, self.is_second_pass)
                self.result.record_attack(context, indices.cpu(), norm_index, eps, slice(column, end_column))
                examples[indices] = context.probe.best_point
                if context.smoothing is not None and context.count_unbroken() >= MIN_CHECKED_COUNT:
                    self.costs.diagnostics.diagnoses.append(
                        Diagnosis(budget.norm, eps, context.smoothing, len(indices), context.count_unbroken())
                    )
                if settings.effort != "autoattack" and not self.costs.diagnostics.lacks_gradients:
                    context.record_untried(() if self.classifier.is_stochastic else SELECTIVE_STAGE_IDS)
            if self.task and eps > 0:
                build_context = partial(self._build_context, ball, on_step)
                run = partial(run_attack_pipeline, settings=settings, is_second_pass=self.is_second_pass)
                columns = slice(column, end_column)
                self.task.extend_search(
                    RadiusSearch(self.result, norm_index, eps, columns, context, build_context, run)
                )
            pending &= accuracy[:, column] < 1

    def _build_context(
        self, ball: LpBall, on_step: Callable[[], None], indices: Tensor, criterion: Criterion | None = None
    ) -> AuditContext:
        keys = derive(self.keys[indices], ball.norm.name, repr(ball.eps))
        if criterion is None:
            labels = self.result.label.to(self.x.device)
            shard_criterion = self.task.criterion if self.task else build_criterion(labels, self.settings)
            criterion = shard_criterion.select(indices)
        probe = Probe(self.classifier, ball, criterion, self.x[indices], keys, self.batching, on_step)
        probe.require_full_margin = self.classifier.is_stochastic
        # AutoAttack has no configuration of its own, and uses the default one for calibration only.
        config = AUDIT_CONFIGS.get(self.settings.effort, AuditConfig())
        stochastic_config = EXPECTED_ACCURACY_CONFIGS.get(self.settings.effort)
        if stochastic_config and self.classifier.is_stochastic and not self.classifier.detector:
            config = replace(config, rounds=config.rounds[: stochastic_config.round_count])
        config = self.task.adapt_config(config) if self.task else config
        return AuditContext(
            probe, self.clean_logits[indices], self.costs, config, expected_accuracy_config=stochastic_config
        )

    def _run_warm_start(self, context: AuditContext, start: Tensor) -> None:
        """Start from the projected examples of the next larger radius, which often remain adversarial."""
        if not self.classifier.is_stochastic:
            steps = context.config.warm_start_steps if self.classifier.has_access("gradients") else 0
            context.run_attack(
                "warm_start", SmoothedPGD(steps), context.make_unbroken_rows(start=start), steps=steps
            )
