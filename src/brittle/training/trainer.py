"""A complete training run: its phases, validation at checkpoints, and selection of the best weights."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn

from brittle.core.draws import fork_rng, make_sample_keys
from brittle.core.errors import TimeLimitError
from brittle.models.checkpoints import StateDict
from brittle.runtime.allocator import retain_freed_memory
from brittle.schemas.training import Checkpoint
from brittle.training import validation
from brittle.training.batches import BatchLoader
from brittle.training.class_weights import compute_image_weights
from brittle.training.loop import NonFiniteLossError, PhaseTrainer, use_channels_last
from brittle.training.recipes import PGD, Fast, Phase, Recipe
from brittle.training.snapshot import TrainerState, read_snapshot, write_snapshot
from brittle.training.validation import ValidationPlan, Validator

# At most: a checkpoint is skipped if its validation would cost too much.
CHECKPOINT_COUNT = 10
SNAPSHOT_INTERVAL_SECONDS = 60
# A finite loss counts as diverged once it is this many times the first loss.
MAX_LOSS_RATIO = 1e3
MAX_ATTACK_STEPS = 16


class TrainingProgress(NamedTuple):
    phase: str
    epoch: float
    # The completed fraction of all phases.
    fraction: float
    last_checkpoint: Checkpoint | None
    # The mean of the latest steps.
    loss: float
    learning_rate: float


@dataclass
class Trainer:
    model: nn.Module
    recipe: Recipe
    loader: BatchLoader
    validation: tuple[Tensor, Tensor]
    validate: Validator
    norm_count: int = 1
    # Set only on rank 0.
    snapshot_path: Path | None = None
    on_progress: Callable[[TrainingProgress], None] = lambda progress: None
    on_checkpoint: Callable[[Checkpoint], None] = lambda checkpoint: None
    # Seconds after which `run_training` writes a snapshot and raises `TimeLimitError`.
    time_limit: float | None = None
    # False if `validate` has its own threshold, so that the training attack's accuracy is not comparable.
    measures_gap: bool = True

    def __post_init__(self) -> None:
        self.schedule, self.device = self.loader.schedule, self.loader.device
        self.process_group = self.loader.process_group

    @retain_freed_memory()
    def run_training(self) -> TrainerState:
        """Train, resuming from `snapshot_path` if it exists, and load the best weights into `model`."""
        with use_channels_last(self.model.to(self.device), self.validation[0][:2].to(self.device)):
            self._initialize_state()
            state = self._state
            try:
                while state.diverged is None and state.checked < 1:
                    self._train_segment()
            except NonFiniteLossError:
                state.diverged = self._phase_trainer.epochs
                self._save_snapshot()
            finally:
                self.loader.wait_for_prefetch()
            self.model.load_state_dict(self._best_weights)
        self.model.eval()
        return state

    def _initialize_state(self) -> None:
        snapshot = self.process_group.broadcast(
            read_snapshot(self.snapshot_path) if self.snapshot_path else None
        )
        self._state = snapshot.state if snapshot else TrainerState()
        self._phases = self._build_phases()
        self._phase_trainer = self._build_phase_trainer()
        self._start_time = self._snapshot_time = time.monotonic()
        if snapshot:
            self._best_weights = snapshot.best_weights
            snapshot.restore_training(self._get_modules(), self._phase_trainer)
            return
        self._best_weights = self._copy_weights()
        # Checkpoint 0 has the initial weights, which are selected only if there is no other checkpoint.
        image_count = min(validation.MIN_IMAGE_COUNTS["quick"], len(self.validation[1]))
        self._append_checkpoint(self._measure_checkpoint(ValidationPlan("quick", image_count, 0)))

    def _get_current_recipe(self) -> Recipe:
        steps = max((checkpoint.attack_steps or 0 for checkpoint in self._state.checkpoints), default=0)
        return replace(self.recipe, steps=steps) if steps and isinstance(self.recipe, Fast) else self.recipe

    def _build_phases(self) -> list[Phase]:
        with fork_rng(self.device, self.schedule.seed):
            sample = self.validation[0][:2].to(self.device)
            return self._get_current_recipe().build_phases(self.model.eval(), sample)

    def _build_phase_trainer(self) -> PhaseTrainer:
        return PhaseTrainer(self._phases[self._state.phase], self.loader)

    def _get_modules(self) -> nn.Module:
        return nn.ModuleList(phase.modules for phase in self._phases)

    def _train_segment(self) -> None:
        """Train the last phase until its next checkpoint, or any earlier phase to its end."""
        state, trainer = self._state, self._phase_trainer
        if state.phase < len(self._phases) - 1:
            trainer.train_until(1, self._record_steps)
            state.seconds += trainer.seconds
            state.phase, state.losses, state.first_loss = state.phase + 1, [], None
            self._phase_trainer = self._build_phase_trainer()
            return
        next_checkpoint = int(state.checked * CHECKPOINT_COUNT + 1e-9) + 1
        trainer.train_until(min(1, next_checkpoint / CHECKPOINT_COUNT), self._record_steps)
        # Read before validation, whose duration advances a timed schedule.
        state.checked = trainer.progress
        plan = validation.plan_validation(
            self._estimate_training_passes(), len(self.validation[1]), self.norm_count
        )
        next_cost = state.validation_costs[-1] if len(state.checkpoints) > 1 else plan.cost
        if validation.is_validation_due(state.checked, sum(state.validation_costs), next_cost):
            self._add_checkpoint(plan)
        self._save_snapshot()

    def _estimate_training_passes(self) -> float:
        """Return one rank's forward and backward passes in the whole run, counted per image."""
        trainer, lengths = self._phase_trainer, [phase.length for phase in self._phases]
        epochs = (
            self.schedule.epochs
            or max(1, trainer.step) / trainer.steps_per_epoch / trainer.progress / trainer.phase.length
        )
        attack_steps = getattr(self.recipe, "steps", 1) if self.recipe.is_adversarial else 0
        # The weight gradient is a third pass.
        return epochs * sum(lengths) * len(self.loader.y) * (3 + 2 * attack_steps) / self.process_group.size

    def _record_steps(self, losses: list[float]) -> None:
        state, trainer = self._state, self._phase_trainer
        state.first_loss = state.first_loss or max(abs(losses[0]), 1)
        if max(losses) > MAX_LOSS_RATIO * state.first_loss:
            raise NonFiniteLossError
        state.losses += losses
        lengths = [phase.length for phase in self._phases]
        fraction = (sum(lengths[: state.phase]) + trainer.progress * trainer.phase.length) / sum(lengths)
        last_checkpoint = state.checkpoints[-1] if len(state.checkpoints) > 1 else None
        loss = sum(losses) / len(losses)
        self.on_progress(
            TrainingProgress(
                trainer.phase.name,
                trainer.epochs,
                min(1, fraction),
                last_checkpoint,
                loss,
                trainer.learning_rate,
            )
        )
        is_timed_out = self.time_limit is not None and time.monotonic() - self._start_time > self.time_limit
        if is_timed_out or time.monotonic() - self._snapshot_time > SNAPSHOT_INTERVAL_SECONDS:
            self._save_snapshot()
        # The broadcast follows the snapshot, so that no rank exits before rank 0 has written it.
        if self.time_limit and self.process_group.broadcast(is_timed_out):
            raise TimeLimitError(
                f"The time limit ended training at {fraction:.0%} of its schedule: repeat the run to resume."
            )

    def _add_checkpoint(self, plan: ValidationPlan) -> None:
        state, checkpoint, recipe = self._state, self._measure_checkpoint(plan), self._get_current_recipe()
        is_selected = validation.is_latest_selected(
            [*state.checkpoints[1:], checkpoint], recipe.is_adversarial
        )
        if is_selected:
            state.chosen, self._best_weights = len(state.checkpoints), self._copy_weights()
        update: dict[str, object] = {"overfitted": validation.has_overfitted(checkpoint)}
        should_adapt = update["overfitted"] and state.checked < 1
        if should_adapt and isinstance(recipe, Fast) and recipe.steps < MAX_ATTACK_STEPS:
            update |= {
                "attack_steps": min(2 * recipe.steps, MAX_ATTACK_STEPS),
                "rolled_back": not is_selected and validation.get_gap(checkpoint) > validation.MAX_GAP,
            }
        self._append_checkpoint(checkpoint := checkpoint.model_copy(update=update))
        if checkpoint.attack_steps:
            self._phases = self._build_phases()
            self._phase_trainer.phase = self._phases[-1]
        if checkpoint.rolled_back:
            self.model.load_state_dict(self._best_weights)
            self._phase_trainer.reset_optimisers()

    def _append_checkpoint(self, checkpoint: Checkpoint) -> None:
        self._state.checkpoints.append(checkpoint)
        self.on_checkpoint(checkpoint)

    def _measure_checkpoint(self, plan: ValidationPlan) -> Checkpoint:
        start_time, state, group = time.perf_counter(), self._state, self.process_group
        # Each rank's batch norm statistics cover only its own images, so they are averaged.
        statistics = [values for name, values in self.model.named_buffers() if ".running_" in f".{name}"]
        group.all_reduce_sum(statistics)
        for values in statistics:
            values /= group.size
        measured = group.broadcast(self._validate_model(plan) if group.is_main else None)
        if measured is None:
            raise NonFiniteLossError
        (fields, pass_count), seconds = measured, group.broadcast(time.perf_counter() - start_time)
        self._phase_trainer.add_elapsed_time(seconds)
        state.validation_seconds += seconds
        # Without `minutes`, no clock may decide which checkpoints exist, or the run would not be repeatable.
        state.validation_costs.append(
            seconds / (60 * self.schedule.minutes * sum(phase.length for phase in self._phases))
            if self.schedule.minutes
            else validation.AUDIT_PASS_COST * pass_count / self._estimate_training_passes()
        )
        losses, state.losses = state.losses, []
        return Checkpoint(
            epoch=self._phase_trainer.epochs,
            seconds=state.seconds + self._phase_trainer.seconds,
            loss=sum(losses) / len(losses) if losses else None,
            effort=plan.effort,
            **fields,
        )

    def _validate_model(self, plan: ValidationPlan) -> tuple[dict, int] | None:
        """Return fields of a `Checkpoint` and the audit's passes, or None if the outputs are not finite."""
        x, y = self.validation
        with fork_rng(self.device, self.schedule.seed):
            with torch.no_grad():
                if (
                    self._phase_trainer.step
                    and not self.model.eval()(x[:16].to(self.device)).isfinite().all()
                ):
                    return None
            result = self.validate(plan.effort, plan.image_count)
            x, y = x[result.indices], y[result.indices]
            is_correct = {
                "clean": result.clean,
                "robust": result.robust,
                "seeming": self._run_training_attack(x, y),
            }
        class_weights = self.schedule.class_weights
        weights = compute_image_weights(class_weights, y) if class_weights else torch.ones(len(y)).double()
        # A class without training images has weight 0 if the weights are balanced.
        weights = weights.clamp(min=1e-12)
        accuracies = {
            name: float((weights * values).sum() / weights.sum())
            for name, values in is_correct.items()
            if values is not None
        }
        return accuracies | {"images": len(y), "reliable": result.reliable}, result.pass_count

    def _run_training_attack(self, x: Tensor, y: Tensor) -> Tensor | None:
        """Return whether each image withstands it, or None without such an attack at the full `eps`."""
        recipe = self._get_current_recipe()
        if (
            not (self.measures_gap and isinstance(recipe, Fast | PGD))
            or self._phase_trainer.progress < recipe.ramp
        ):
            return None
        is_correct = []
        for indices in torch.arange(len(y)).split(self.schedule.batch_size):
            images, labels = x[indices].to(self.device), y[indices].to(self.device)
            keys = make_sample_keys(self.schedule.seed, indices.to(self.device))
            with torch.enable_grad():
                adversarial = recipe.attack_batch(self.model, images, labels, keys)
            with torch.no_grad():
                is_correct.append((self.model(adversarial).argmax(1) == labels).view(len(labels), -1).all(1))
        return torch.cat(is_correct).cpu()

    def _copy_weights(self) -> StateDict:
        return {
            name: values.detach().to("cpu", copy=True) for name, values in self.model.state_dict().items()
        }

    def _save_snapshot(self) -> None:
        if self.snapshot_path:
            write_snapshot(
                self.snapshot_path, self._state, self._best_weights, self._get_modules(), self._phase_trainer
            )
        self._snapshot_time = time.monotonic()
