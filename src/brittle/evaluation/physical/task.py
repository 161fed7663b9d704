"""The task of `brittle.attack` for a physical attack. Its textures are the checkpointed shared state."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

import torch
from torch import Tensor

from brittle.attacks.base import get_options
from brittle.attacks.zero_gradient import has_zero_gradient
from brittle.core.draws import fork_rng
from brittle.core.errors import InputError, TimeLimitError
from brittle.core.options import compute_code_digest
from brittle.core.task_criteria import IdentityCriterion
from brittle.evaluation.attack.base_task import (
    BaseAttackTask,
    check_gradients,
    check_randomness,
    to_optional_list,
)
from brittle.evaluation.physical.measurement import (
    SCENE_COUNTS,
    PhysicalShardResult,
    get_tested_mask,
    measure_shard,
)
from brittle.physical import ATTACKS
from brittle.physical.context import CleanResults, PhysicalAttackContext
from brittle.physical.experiment import Experiment, PhysicalAttack
from brittle.physical.files import FileOption, fingerprint_file_option
from brittle.runtime.context import EvaluationContext
from brittle.runtime.task import ShardRequest, StepCallback, TaskRun
from brittle.schemas.base import Check
from brittle.schemas.encoded_image import encode_preview, to_pixel_array
from brittle.schemas.physical import (
    HidingGoal,
    Measurement,
    PhysicalImageResults,
    PhysicalRecord,
    PhysicalSettings,
    Texture,
)

BLACK_BOX_HINT = "use query-patch, which needs only scores, or rotate-shift or typographic, which need labels"
MAX_TEXTURE_PREVIEWS = 12
# The search may fail on this fraction of the images, or on 2, where a random control succeeds.
MAX_MISSED_FRACTION = 0.05


@dataclass(frozen=True)
class PhysicalSharedState:
    # The fields of `CleanResults`, and "textures" if the attack optimised any.
    tensors: dict[str, Tensor]
    checks: list[Check]
    forward_count: int
    backward_count: int


def get_physical_attack_name(attack: PhysicalAttack) -> str:
    return next((name for name, cls in ATTACKS.items() if cls is type(attack)), type(attack).__name__)


class PhysicalAttackTask(BaseAttackTask[PhysicalRecord, PhysicalShardResult]):
    kind = "physical"
    records_predictions = False
    shard_type = PhysicalShardResult
    shared_state_type = PhysicalSharedState

    def __init__(
        self,
        context: EvaluationContext,
        model: Any,
        attack: PhysicalAttack,
        seed: int,
        targets: Tensor | None,
        similarity_threshold: float | None = None,
        hiding: HidingGoal | None = None,
        boxes: Tensor | None = None,
    ) -> None:
        """With `similarity_threshold`, the classes of `context` are enrolled identities.

        With `hiding`, they are whether an object detector finds that class, whose objects are in `boxes`.
        """
        super().__init__(context, model, get_physical_attack_name(attack), targets)
        self._attack = attack
        self._attack_context = PhysicalAttackContext(context, seed, self.targets, boxes=boxes)
        self._similarity_threshold, self._hiding = similarity_threshold, hiding
        if similarity_threshold is not None:
            self._attack_context.criterion_type = IdentityCriterion
        self._experiment: Experiment | None = None
        uses_gradients = attack.access == "gradients"
        self.validate_access(attack.access, uses_gradients, BLACK_BOX_HINT)
        if uses_gradients and has_zero_gradient(
            context.classifier, context.sample_images[:4], context.batching
        ):
            raise InputError(
                f"{self.attack_name} follows gradients, which are zero on every image tried: "
                f"{BLACK_BOX_HINT}."
            )
        self._setup_query_count = self._count_setup_queries()

    def _count_setup_queries(self) -> int:
        """Run every pass that precedes the attack, and return their number."""
        _ = self.model_info, self._attack_context.search_classifier
        return self.context.classifier.count_queries()

    def build_settings(self, image_indices: Sequence[int] | None = None) -> PhysicalSettings:
        attack: Any = self._attack
        files = {
            field.name: getattr(attack, field.name) for field in fields(attack) if field.type is FileOption
        }
        digests = {name: fingerprint_file_option(file) for name, file in files.items() if file is not None}
        # Once the code of a user's attack changes, it must not resume the earlier run.
        if code_digest := compute_code_digest(type(attack)):
            digests["code"] = code_digest
        return PhysicalSettings(
            attack=self.attack_name,
            options=get_options(attack) | digests,
            access=attack.access,
            target=self.serialize_targets(image_indices),
            seed=self._attack_context.seed,
            threshold=self._similarity_threshold,
            hiding=self._hiding,
        )

    def prepare(self, on_step: StepCallback) -> PhysicalSharedState:
        context = self._attack_context
        context.on_step = on_step
        with fork_rng(self.context.device, context.seed):
            self._experiment = self._attack.prepare(context)
            tensors = {**context.clean._asdict(), "textures": context.textures}
        tensors = {name: tensor.cpu() for name, tensor in tensors.items() if tensor is not None}
        return PhysicalSharedState(tensors, context.checks, context.forward_count, context.backward_count)

    def get_experiment(self, state: PhysicalSharedState) -> Experiment:
        """Return the experiment. If this process did not compute `state`, rebuild it without a search."""
        if self._experiment is None:
            context = self._attack_context
            tensors = {name: tensor.to(self.context.device) for name, tensor in state.tensors.items()}
            context.textures = tensors.pop("textures", None)
            context.clean = CleanResults(**tensors)
            with fork_rng(self.context.device, context.seed):
                self._experiment = self._attack.prepare(context)
        return self._experiment

    def run_shard(self, request: ShardRequest[PhysicalShardResult]) -> PhysicalShardResult:
        context, shard = self._attack_context, self.context.shard_ranges[request.index]
        context.on_step = request.on_step
        experiment = self.get_experiment(request.shared_state)
        # Offset by 1, so that a stochastic model does not repeat the samples that it drew in `prepare`.
        with fork_rng(self.context.device, context.seed + 1 + shard.start):
            return measure_shard(context, experiment, shard)

    def build_record(self, run: TaskRun[PhysicalShardResult]) -> PhysicalRecord:
        context, state, indices = self._attack_context, run.shared_state, self.get_image_indices(run)
        experiment = self.get_experiment(state)
        shards = [replace(shard, adversarial=torch.empty(0)) for shard in run.iterate_shards()]
        correct, tested = (
            context.clean.correct.cpu()[indices],
            get_tested_mask(context, experiment).cpu()[indices],
        )
        if not tested.any():
            raise TimeLimitError("`time_limit` ended the run before any image was tested: allow more time.")
        held_out = (
            torch.ones_like(tested) if experiment.held_out is None else experiment.held_out.cpu()[indices]
        )
        success_count = torch.cat([shard.success_count for shard in shards])
        distance = torch.cat([shard.distance for shard in shards])
        all_measurements = _sum_measurements(experiment, shards, int(tested.sum()))
        measurements, attack = all_measurements[: len(experiment.conditions)], all_measurements[0]
        checks = [*state.checks, *self._run_checks(shards, measurements)]
        return PhysicalRecord(
            **self.build_common_fields(
                run,
                correct,
                checks,
                self._setup_query_count + sum(part.forward_count for part in (state, *shards)),
                sum(part.backward_count for part in (state, *shards)),
            ),
            success_rate=attack.rate,
            success_interval=attack.interval,
            attacked_accuracy=float(
                (correct * (attack.views - success_count) / attack.views)[held_out].mean()
            ),
            crafted_on=experiment.training_image_count,
            change=experiment.change,
            limits=experiment.limits,
            unit=experiment.unit,
            measurements=measurements,
            by_area=all_measurements[len(measurements) :],
            printing=experiment.printing,
            textures=[
                # Previews are composited on white.
                Texture(
                    name=name, file=file, picture=encode_preview(to_pixel_array(1 + (texture - 1) * mask))
                )
                for name, file, texture, mask in experiment.prints[:MAX_TEXTURE_PREVIEWS]
            ],
            scenes=[
                scene.model_copy(update={"row": indices.index(scene.row)})
                for success, count in SCENE_COUNTS.items()
                for scene in [
                    scene for shard in shards for scene in shard.scenes if scene.success == success
                ][:count]
            ],
            model=self.model_info,
            per_image=PhysicalImageResults(
                **self.build_image_columns(run),
                label=context.clean.label[indices].tolist(),
                correct=correct.tolist(),
                held_out=held_out.tolist(),
                tested=tested.tolist(),
                successes=success_count.tolist(),
                distance=to_optional_list(distance, distance.isfinite()),
            ),
        )

    def _run_checks(self, shards: list[PhysicalShardResult], measurements: list[Measurement]) -> list[Check]:
        checks, attack = [], measurements[0]
        if self.context.classifier.is_stochastic:
            checks.append(check_randomness(self._attack.access == "scores" and attack.rate < 1))
        if zero_gradient_count := sum(shard.zero_gradient_count for shard in shards):
            checks.append(check_gradients(zero_gradient_count, attack.images))
        if self._attack.access != "labels":
            checks.append(_check_against_controls(measurements, sum(shard.missed_count for shard in shards)))
        return checks


def _sum_measurements(
    experiment: Experiment, shards: list[PhysicalShardResult], image_count: int
) -> list[Measurement]:
    return [
        Measurement(
            name=condition.name,
            role=condition.role,
            area=condition.area,
            images=image_count,
            views=condition.view_count,
            successes=sum(shard.condition_successes[index] for shard in shards),
            captured=sum(shard.condition_captures[index] or 0 for shard in shards)
            if any(shard.condition_captures[index] is not None for shard in shards)
            else None,
        )
        for index, condition in enumerate([*experiment.conditions, *experiment.by_area])
    ]


def _check_against_controls(measurements: list[Measurement], missed_count: int) -> Check:
    name, attack = "The attack outperforms its controls", measurements[0]
    best_control = max(
        [measurement for measurement in measurements if measurement.role == "control"],
        key=lambda control: control.rate,
    )
    if missed_count > max(2, MAX_MISSED_FRACTION * attack.images):
        finding = f"A random perturbation succeeded on {missed_count:,} images on which the search failed."
    elif best_control.rate > attack.interval[1]:
        finding = f"The control “{best_control.name}” has a higher success rate than the attack."
    else:
        return Check(
            name=name, status="passed", finding="No control has a significantly higher success rate."
        )
    action = "The model may mask its gradients: run brittle audit, or try query-patch."
    return Check(name=name, status="failed", finding=finding, action=action)
