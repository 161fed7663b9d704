"""Executes a `TrainingConfig`: training, the final audits and the output directory."""

import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch

from brittle.api.audit import audit
from brittle.api.base_result import BaseResult, load_result
from brittle.api.execution import CommandOutput, RunOptions
from brittle.api.result import Result
from brittle.api.training_config import TrainingConfig
from brittle.api.training_data import build_audit_inputs
from brittle.attacks.base import get_options
from brittle.core.errors import InputError
from brittle.core.formatting import format_percent
from brittle.models.checkpoints import load_weights_into, read_weights
from brittle.models.trained import WEIGHTS_FILE, TrainedModel, load_trained_model, save_trained_model
from brittle.report import write_report
from brittle.report.summaries import format_checks
from brittle.runtime.process_group import ProcessGroup
from brittle.runtime.progress import ProgressTracker
from brittle.runtime.run_directory import RunDirectory
from brittle.runtime.task import build_provenance
from brittle.schemas.base import RunFingerprint
from brittle.schemas.result_file import AUDIT_DIRECTORY, ResultFile
from brittle.schemas.training import AuditSummary, Checkpoint, TrainingRecord
from brittle.training.batches import BatchLoader
from brittle.training.class_weights import compute_image_weights
from brittle.training.loop import get_training_dtype
from brittle.training.snapshot import TrainerState
from brittle.training.splits import DataSplit
from brittle.training.trainer import Trainer, TrainingProgress
from brittle.training.validation import ValidationEffort, ValidationResult

ONNX_FILE = "model.onnx"

MetricsCallback = Callable[[dict[str, float]], object]


class TrainingResult(BaseResult[TrainingRecord]):
    """A trained model with its audit. A result from `load_result` loads each of them on first use."""

    @cached_property
    def model(self) -> TrainedModel:
        """The model with the best checkpoint's weights, on the CPU."""
        assert self.folder
        return load_trained_model(self.folder)

    @cached_property
    def audit(self) -> Result:
        """The audit of `model` on the test split."""
        assert self.folder
        return load_result(self.folder / AUDIT_DIRECTORY)

    @property
    def clean_accuracy(self) -> float:
        return self.record.audit.clean_accuracy

    @property
    def robust_accuracy(self) -> float:
        return self.record.audit.robust_accuracy

    @property
    def reliable(self) -> bool:
        return self.record.audit.reliable

    def save(  # type: ignore[override]
        self,
        folder: str | os.PathLike[str],
        onnx: bool = False,
        overwrite: bool = False,
        include_images: bool = True,
    ) -> Path:
        """Write the model, its audit and the report, and with `onnx` also model.onnx."""
        path = super().save(folder, overwrite, include_images)
        if onnx:
            self.export_onnx(path / ONNX_FILE)
        return path

    def write(self, directory: RunDirectory) -> None:
        if self.folder:
            return super().write(directory)
        directory.delete_results()
        unportable = save_trained_model(self.model, directory.path)
        self.audit.save(directory.path / AUDIT_DIRECTORY, True, directory.has_images)
        return directory.write_results(
            self.record.model_copy(update={"unportable": unportable}), {}, write_report
        )

    def export_onnx(self, path: str | os.PathLike[str]) -> None:
        """Write the model as one ONNX file that maps pixels in [0, 1] to logits."""
        from brittle.models.onnx.export import export_onnx

        export_onnx(self.model, self.record.data.shape, Path(path).expanduser())


class DivergenceError(InputError):
    """The training loss diverged. `result` has the best weights from before the divergence."""

    def __init__(self, result: TrainingResult, message: str) -> None:
        super().__init__(message)
        self.result = result


SNAPSHOT_FILE = "snapshot.safetensors"
MIN_IMAGES_PER_RANK = 4


@dataclass(frozen=True)
class TrainingRun:
    config: TrainingConfig
    device: torch.device
    options: RunOptions
    callback: MetricsCallback | None = None

    def execute_training(self) -> TrainingResult:
        """Start, resume or reopen the run. On ranks above 0, the process exits instead of returning."""
        config, options, group = self.config, self.options, self.options.process_group
        if group.size > 1 and config.schedule.batch_size < (min_size := MIN_IMAGES_PER_RANK * group.size):
            raise InputError(
                f"`batch_size` must be at least {min_size} for {group.size} workers, "
                f"got {config.schedule.batch_size}."
            )
        if not options.has_directory:
            return self._train_and_audit(None)
        if not group.is_main:
            self._run_worker()
        fingerprint = RunFingerprint.build("training", identity=config.identity)
        directory = options.open_directory(fingerprint, [config.model.name, config.data.images.name])
        with directory.acquire_lock() as is_finished:
            group.broadcast(None if is_finished else config.identity)
            if is_finished:
                result = TrainingResult(ResultFile(directory.path).parse(TrainingRecord))
                # Into the new model, because `load_model` cannot rebuild every fine-tuned network.
                result.model, weights_path = config.model.eval(), directory.path / WEIGHTS_FILE
                load_weights_into(config.model.network, read_weights(weights_path, trust=False), weights_path)
            else:
                result = self._train_and_audit(directory)
                directory.write_results(result.record, {}, write_report)
        return result.attach(directory.path)

    def _run_worker(self) -> None:
        """Compute this rank's part of each batch, unless rank 0 reports that the run is finished."""
        group = self.options.process_group
        if (main_identity := group.broadcast(None)) is not None:
            if main_identity != self.config.identity:
                raise InputError(
                    f"Worker {group.rank} has different data or settings: "
                    "give every machine the same command and files."
                )
            self._train_model(None)
        group.close()
        sys.exit(0)

    def _train_and_audit(self, directory: RunDirectory | None) -> TrainingResult:
        config = self.config
        state = self._train_model(directory.path / SNAPSHOT_FILE if directory else None)
        config.model.cpu()
        unportable = audit_output = None
        if directory:
            directory.delete_results()
            unportable = save_trained_model(config.model, directory.path)
            path = directory.path / AUDIT_DIRECTORY
            audit_output = CommandOutput(
                path, path, self.options.command, ProcessGroup(), directory.has_images
            )
        audit_test_split = partial(
            self._audit_split,
            config.splits.test,
            effort=config.settings.effort,
            progress=self.options.progress,
        )
        # `overwrite`, because an overwritten run may have left its audit behind.
        final_audit = audit_test_split(config.model, out=audit_output, overwrite=True)
        initial_audit = None if config.original_model is None else audit_test_split(config.original_model)
        result = TrainingResult(self._build_record(state, final_audit, initial_audit, unportable))
        result.model, result.audit = config.model, final_audit
        metrics = result.record.iterate_metrics()
        self._log_metrics({f"test/{name}": float(value) for name, value in metrics if value is not None})
        return result

    def _train_model(self, snapshot_path: Path | None) -> TrainerState:
        config, splits, group = self.config, self.config.splits, self.options.process_group

        class_weights, y = config.schedule.class_weights, splits.training.labels
        weights = compute_image_weights(class_weights, y) if class_weights else None
        loader = BatchLoader(
            splits.training, y, config.schedule, self.device, group, weights, config.augmentation
        )

        def report_progress(progress: TrainingProgress) -> None:
            tracker.update(100 * progress.fraction, _format_progress(progress))
            self._log_metrics(
                {"epoch": progress.epoch, "loss": progress.loss, "learning_rate": progress.learning_rate}
            )

        show_progress = self.options.progress and group.is_main
        with ProgressTracker(f"Training {config.model.name}", 100, "percent", show_progress) as tracker:
            return Trainer(
                config.logit_model,
                config.recipe,
                loader,
                splits.validation.read_all(),
                self._validate_model,
                len(config.settings.budgets),
                snapshot_path,
                report_progress,
                self._log_checkpoint,
                self.options.time_limit,
                measures_gap="threshold" not in config.task_options,
            ).run_training()

    def _log_metrics(self, metrics: dict[str, float]) -> None:
        if self.callback and self.options.process_group.is_main:
            self.callback(metrics)

    def _log_checkpoint(self, checkpoint: Checkpoint) -> None:
        self._log_metrics(
            {
                "epoch": checkpoint.epoch,
                "validation/clean_accuracy": checkpoint.clean,
                "validation/robust_accuracy": checkpoint.robust,
            }
        )

    def _validate_model(self, effort: ValidationEffort, image_count: int) -> ValidationResult:
        config = self.config
        record = self._audit_split(
            config.splits.validation, config.model, effort=effort, limit=image_count, progress=False
        ).record
        columns = record.per_image
        return ValidationResult(
            # A verification audit may have two rows per image.
            torch.tensor(columns.index) % len(config.splits.validation),
            torch.tensor(columns.predicted) == torch.tensor(columns.label),
            torch.tensor(columns.expected_accuracy or record.robust),
            record.reliable,
            record.cost.forward + record.cost.backward,
        )

    def _audit_split(self, split: DataSplit, model: Any, **keywords: Any) -> Result:
        config, task = self.config, self.config.settings.task
        data, task_keywords = build_audit_inputs(task, split, config.data, config.model.spec)
        return audit(
            model,
            data,
            {budget.norm: budget.eps for budget in config.settings.budgets},
            seed=config.settings.seed,
            device=self.device,
            # The images are already preprocessed, and the original model's config must not resize them again.
            size=config.data.images.shape[1:],
            check_pipeline=False,
            task=task,
            **config.task_options,
            **task_keywords,
            **keywords,
        )

    def _build_record(
        self, state: TrainerState, final_audit: Result, initial_audit: Result | None, unportable: str | None
    ) -> TrainingRecord:
        config, images = self.config, self.config.data.images
        dtype = get_training_dtype(config.model, self.device, config.schedule.mixed_precision)
        data_fields = {
            "name": images.name,
            "fingerprint": images.compute_fingerprint(),
            "available": images.available_count,
            "preprocessing": images.preprocessing,
        }
        return TrainingRecord(
            recipe=config.recipe_name,
            options={name: value for name, value in get_options(config.recipe).items() if name != "threat"},
            network=config.model.config.blueprint.describe_network(config.source_model_name),
            parameters=sum(weight.numel() for weight in config.model.parameters()),
            task=config.settings.task,
            budgets=config.settings.budgets,
            norm=config.settings.budgets[0].norm,
            eps=config.settings.budgets[0].eps[0],
            regimen=config.schedule,
            split=config.splits.sizes,
            checkpoints=state.checkpoints,
            chosen=state.chosen,
            diverged=state.diverged,
            seconds=max(state.seconds, state.checkpoints[-1].seconds),
            validation_seconds=state.validation_seconds,
            device=final_audit.record.cost.device,
            precision=str(dtype).removeprefix("torch."),
            workers=self.options.process_group.size,
            audit=_summarize_audit(final_audit),
            before=_summarize_audit(initial_audit) if initial_audit else None,
            unportable=unportable,
            model=final_audit.record.model,
            data=final_audit.record.data.model_copy(update=data_fields),
            provenance=build_provenance(self.options.command),
            identity=config.identity,
        )


def _format_progress(progress: TrainingProgress) -> str:
    message = f"epoch {progress.epoch:.1f}" + ("" if progress.phase == "training" else f" ({progress.phase})")
    if checkpoint := progress.last_checkpoint:
        message += f", {format_percent(checkpoint.clean)} clean, {format_percent(checkpoint.robust)} robust"
    return message


def _summarize_audit(result: Result) -> AuditSummary:
    findings = [*format_checks(result.record.checks), *format_checks(result.record.checks, "handled")]
    by_norm = {each.norm: each.curve[-1].robust_accuracy for each in result.record.norms}
    figures = result.record.model_dump(include=set(AuditSummary.model_fields))
    return AuditSummary(**figures, robust_by_norm=by_norm, findings=findings)
