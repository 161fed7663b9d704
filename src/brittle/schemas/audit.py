"""The schema of result.json for `brittle audit`, documented in docs/result-format.md."""

from collections.abc import Iterable
from typing import Any, Literal, NamedTuple, Self

from pydantic import Field, TypeAdapter, model_validator

from brittle.core.record import Access
from brittle.schemas.base import (
    EXAMPLE_PATTERNS,
    Budget,
    Check,
    Example,
    ExampleColumns,
    ExampleConstraint,
    ImageSetRecord,
    Interval,
    Metrics,
    Schema,
)
from brittle.schemas.certification import Certificates
from brittle.schemas.scale import ScaleInfo
from brittle.schemas.tasks import TaskFigures

Effort = Literal["quick", "standard", "thorough", "autoattack"]


class AuditSettings(Schema):
    """All inputs that determine the results, except the model and the data."""

    budgets: list[Budget]
    effort: Effort = "standard"
    access: Access = "gradients"
    # One class for all images, or one for each.
    target: int | list[int] | None = None
    eight_bit: bool = False
    seed: int = 0
    # The query budget of gradient-free attacks, for each image and radius.
    queries: int = 25_000
    # The fingerprints of the surrogate models for transfer attacks.
    surrogates: list[str] = Field(default_factory=list)
    # Whether the audit also computes certificates.
    certify: bool = False
    # For a model that adapts to its batch: each image is classified with this many minus one clean images.
    adaptation_batch_size: int | None = None
    # Multiplies the radius of each input value.
    scale: ScaleInfo | None = None
    task: str = "classification"
    # An image is correct if its label is among this many classes with the highest scores.
    top_k: int = 1
    # The task's own inputs, such as thresholds. docs/result-format.md lists them.
    task_options: dict[str, float | list[int] | list[float]] = Field(default_factory=dict)

    def get_norm_columns(self, norm_index: int) -> range:
        """Return the columns of a norm's radii in a shard's accuracies, whose column 0 is the clean one."""
        start = 1 + sum(len(earlier.eps) for earlier in self.budgets[:norm_index])
        return range(start, start + len(self.budgets[norm_index].eps))

    def select_rows(self, rows: Iterable[int]) -> Self:
        """Return the settings for the images at `rows` alone."""
        if not isinstance(self.target, list):
            return self
        return self.model_copy(update={"target": [self.target[row] for row in rows]})


class CurvePoint(Schema):
    eps: float
    robust_accuracy: float
    interval: Interval


class NormResult(Schema):
    norm: str
    curve: list[CurvePoint]
    # Per image: the smallest audited radius with an example, 0 if misclassified when clean, None if robust.
    broken_at: list[float | None]


class Stage(Schema):
    """The successes and cost of one attack or phase. An image counts once for each norm."""

    # Stable across versions, unlike `name`. None in results of version 0.1.
    id: str | None = None
    name: str
    broken: int
    forward: int
    backward: int
    seconds: float


class UntriedAttack(Schema):
    """A stage that did not run on some unbroken images. An image counts once for each norm."""

    id: str
    images: int


class SuccessPoint(Schema):
    """The fraction of the attacked images that was broken within `queries` queries each."""

    queries: int = Field(ge=1)
    success_rate: float


class AuditedImages(ExampleColumns):
    """Each of these columns is None for an image without an example."""

    norm: list[str | None]
    distance: list[float | None]
    stage: list[str | None]
    # For a random model, of every image: its worst-case rate of correct predictions. None in version 0.1.
    expected_accuracy: list[float] | None = None


class AuditFigures(NamedTuple):
    clean_accuracy: float
    clean_interval: Interval
    robust_accuracy: float
    robust_interval: Interval


class AuditRecord(ImageSetRecord):
    OUTPUT_PATTERNS = EXAMPLE_PATTERNS

    kind: Literal["audit"] = "audit"
    planned: int
    # These four are None, and every curve is empty, if no image was finished.
    clean_accuracy: float | None  # type: ignore[assignment]
    clean_interval: Interval | None  # type: ignore[assignment]
    # The worst case: over all norms, each at its largest radius.
    robust_accuracy: float | None
    robust_interval: Interval | None
    # The effective access: lower than `settings.access` if the model provides less.
    access: Access = "gradients"
    # For a random model: the accuracies are then expected values, from up to this many fresh samples.
    draws: int | None = None
    # For a guarded model: the fraction of clean images that its detector rejects.
    false_positive_rate: float | None = None
    # With `settings.adaptation_batch_size`: the source indices of the clean images that complete each batch.
    reference_images: list[int] | None = None
    settings: AuditSettings
    stages: list[Stage]
    # Empty in results of version 0.1.
    untried: list[UntriedAttack] = Field(default_factory=list)
    # Empty unless an audit without gradients broke an image.
    query_curve: list[SuccessPoint] = Field(default_factory=list)
    examples: list[Example]
    norms: list[NormResult]
    robust: list[bool]
    per_image: AuditedImages
    proofs: Certificates | None = None
    # None for classification, and if no image was finished.
    task: TaskFigures | None = None

    def get_figures(self) -> AuditFigures:
        """Return the accuracies of an audit that finished at least one image."""
        return AuditFigures(*(getattr(self, name) for name in AuditFigures._fields))

    def iterate_metrics(self) -> Metrics:
        yield from super().iterate_metrics()
        yield "certified_accuracy", self.proofs.certified_accuracy if self.proofs else None
        yield "false_positive_rate", self.false_positive_rate
        if not self.reliable:
            return
        yield "robust_accuracy", self.robust_accuracy
        for result in self.norms:
            for point in result.curve:
                yield f"robust_accuracy/{result.norm}_{point.eps:g}", point.robust_accuracy
        yield from (self.task.get_metrics() if self.task else {}).items()

    @model_validator(mode="before")
    @classmethod
    def _remove_figures_without_images(cls, values: Any) -> Any:
        """Version 0.1 stored accuracies of 0 for an audit that finished no image."""
        if not isinstance(values, dict) or values.get("images") != 0:
            return values
        norms = TypeAdapter(list[NormResult]).validate_python(values.get("norms", []))
        cleared = dict.fromkeys([*AuditFigures._fields, "false_positive_rate", "proofs"])
        return values | cleared | {"norms": [norm.model_copy(update={"curve": []}) for norm in norms]}

    @model_validator(mode="after")
    def _validate_figures(self) -> Self:
        if self.images and None in self.get_figures():
            raise ValueError(f"an accuracy or interval is null although images is {self.images}")
        return self

    @model_validator(mode="after")
    def _validate_certificates(self) -> Self:
        if self.proofs:
            lengths = ([len(norm.curve) for norm in norms] for norms in (self.norms, self.proofs.norms))
            if next(lengths) != next(lengths) or len(self.proofs.certified) != len(self.robust):
                raise ValueError("proofs does not match the audited images and radii")
            if any(
                proved > robust for proved, robust in zip(self.proofs.certified, self.robust, strict=True)
            ):
                raise ValueError("an image is both proved and broken")
        return self

    def get_constraint(self, row: int) -> ExampleConstraint:
        """Return the first norm under which `row` has an example, with its smallest such radius."""
        result = next((norm for norm in self.norms if norm.norm == self.per_image.norm[row]), self.norms[0])
        target = self.settings.target
        return ExampleConstraint(
            result.norm, result.broken_at[row], target[row] if isinstance(target, list) else target
        )

    @model_validator(mode="before")
    @classmethod
    def _infer_complete(cls, values: Any) -> Any:
        """Version 0.1 stored no `complete`, but gave every partial audit this check."""
        if isinstance(values, dict) and "complete" not in values:
            checks = TypeAdapter(list[Check]).validate_python(values.get("checks", []))
            return values | {"complete": all(check.name != "Time limit" for check in checks)}
        return values
