"""The schema of result.json for `brittle train`, documented in docs/training.md."""

from typing import Annotated, Any, Literal

from pydantic import Field, model_validator

from brittle.schemas.base import (
    EXAMPLE_PATTERNS,
    Budget,
    DataInfo,
    Interval,
    Metrics,
    ModelInfo,
    Options,
    Probability,
    Provenance,
    RunFingerprint,
    RunRecord,
    Schema,
)

Positive = Annotated[float, Field(gt=0)]


class TrainingSchedule(Schema):
    """The training hyperparameters. With `minutes`, the schedule follows wall-clock time."""

    epochs: Positive | None = None
    minutes: Positive | None = None
    batch_size: Annotated[int, Field(ge=2)] = 128
    learning_rate: Positive = 3e-3
    weight_decay: Annotated[float, Field(ge=0)] = 0.01
    optimiser: Literal["adamw", "muon", "sgd"] = "adamw"
    augment: Literal["none", "crop", "flip", "crop-flip", "custom"] = "none"
    # One per class.
    class_weights: list[float] | None = None
    mixed_precision: bool = True
    seed: Annotated[int, Field(ge=0)] = 0


class Checkpoint(Schema):
    """The validation metrics of the weights at one point of training."""

    epoch: float
    seconds: float
    # The mean training loss since the previous checkpoint. None before any training.
    loss: float | None
    clean: Probability
    robust: Probability
    # The audit's image count and effort. None in results of version 0.1.
    images: int | None = None
    effort: Literal["quick", "standard"] | None = None
    reliable: bool = True
    # Accuracy under the recipe's training attack, if it has one, after the radius ramp.
    seeming: Probability | None = None
    # The model had overfitted to that attack. Any increased step count applies from here on.
    overfitted: bool = False
    attack_steps: int | None = None
    # Training resumed from the best weights.
    rolled_back: bool = False


class AuditSummary(Schema):
    images: Annotated[int, Field(ge=1)]
    clean_accuracy: Probability
    clean_interval: Interval
    robust_accuracy: Probability
    robust_interval: Interval
    # The robust accuracy in each norm alone. Empty in results of version 0.1.
    robust_by_norm: dict[str, Probability] = Field(default_factory=dict)
    reliable: bool
    # The findings and actions of the checks that did not pass.
    findings: list[str]


class TrainingSplitSizes(Schema):
    training: int
    validation: int
    test: int
    # Images that were excluded because another split has the same pixels.
    duplicates: int


class TrainingRecord(RunRecord):
    OUTPUT_PATTERNS = (
        "config.json",
        "model.safetensors",
        "backbone.onnx",
        "model.onnx",
        *(f"audit/{name}" for name in ("result.json", "report.html", "summary.md", *EXAMPLE_PATTERNS)),
    )

    kind: Literal["training"] = "training"
    recipe: str
    options: Options
    network: str
    parameters: int
    task: str = "classification"
    # Every norm with its radius. `norm` and `eps` repeat the first.
    budgets: list[Budget]
    norm: str
    eps: float
    regimen: TrainingSchedule
    split: TrainingSplitSizes
    checkpoints: Annotated[list[Checkpoint], Field(min_length=1)]
    # The index in `checkpoints` of the selected weights.
    chosen: Annotated[int, Field(ge=0)]
    # The epoch at which the loss became non-finite, if it did.
    diverged: float | None
    # Of training and validation, without the final audit.
    seconds: float
    # The part of `seconds` for validation. None in results of version 0.1.
    validation_seconds: float | None = None
    device: str
    precision: str
    workers: int
    audit: AuditSummary
    # The same audit of the initial model, when one was fine-tuned.
    before: AuditSummary | None
    # Why `load_model` cannot open the directory, if it cannot.
    unportable: str | None
    model: ModelInfo
    data: DataInfo
    provenance: Provenance
    # A digest of all inputs that determine the weights.
    identity: str

    @model_validator(mode="before")
    @classmethod
    def _infer_budgets(cls, values: Any) -> Any:
        """Version 0.1 stored only `norm` and `eps`."""
        if isinstance(values, dict) and "budgets" not in values:
            return values | {"budgets": [{"norm": values.get("norm"), "eps": [values.get("eps")]}]}
        return values

    def iterate_metrics(self) -> Metrics:
        for suffix, audit in {"": self.audit, "_before": self.before}.items():
            if audit:
                yield f"clean_accuracy{suffix}", audit.clean_accuracy
                yield f"robust_accuracy{suffix}", audit.robust_accuracy if audit.reliable else None
        yield "reliable", self.audit.reliable

    def get_fingerprint(self) -> RunFingerprint:
        return RunFingerprint.build(self.kind, identity=self.identity)
