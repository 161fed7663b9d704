"""The schemas of result.json for `brittle certify`, documented in docs/result-format.md."""

from typing import Annotated, Literal, Self, TypeVar

from pydantic import Field, NonNegativeFloat, model_validator

from brittle.schemas.base import (
    Budget,
    Check,
    DataInfo,
    FingerprintedRecord,
    ImageColumns,
    Interval,
    Metrics,
    ModelInfo,
    Schema,
)


class CertificationStage(Schema):
    """The counts and cost of one bounding method. An image counts once for each radius."""

    name: str
    tried: int
    proved: int
    seconds: float


class CertifiedPoint(Schema):
    eps: float
    certified_accuracy: float
    interval: Interval


class NormCertificates(Schema):
    norm: str
    curve: list[CertifiedPoint]
    # Per image: the largest of the radii at which it is proved robust, or None.
    proved_at: list[float | None]


class Certificates(Schema):
    """The results of bound propagation."""

    # The strongest method that was tried, and the maximum number of branches per image.
    method: str
    branches: int
    # The worst case: over all norms, each at its largest radius.
    certified_accuracy: float
    certified_interval: Interval
    stages: list[CertificationStage]
    norms: list[NormCertificates]
    certified: list[bool]

    @model_validator(mode="after")
    def _validate_certified_counts(self) -> Self:
        count = len(self.certified)
        if not self.norms or any(len(norm.proved_at) != count or not norm.curve for norm in self.norms):
            raise ValueError("norms must have a curve and one proved_at entry for each image")
        if abs(self.certified_accuracy * count - sum(self.certified)) > 0.5:
            raise ValueError("certified_accuracy does not match the per-image proofs")
        return self


T = TypeVar("T")
NonEmptyList = Annotated[list[T], Field(min_length=1)]
_NON_COLUMN_FIELDS = ("budgets", "checks", "norms", "stages", "scale")


class PerImageResults(ImageColumns):
    # The model's clean prediction, and whether it is correct and not rejected.
    predicted: list[int]
    correct: list[bool]


class BaseCertificationRecord(FingerprintedRecord):
    """The fields that bound propagation and randomised smoothing share."""

    images: int = Field(gt=0)
    clean_accuracy: float
    clean_interval: Interval
    budgets: list[Budget] = Field(min_length=1)
    seed: int
    model: ModelInfo
    data: DataInfo
    seconds: float
    device: str
    per_image: PerImageResults
    checks: list[Check] = Field(default_factory=list)
    # False if a check failed.
    reliable: bool = True

    def iterate_metrics(self) -> Metrics:
        yield "images", self.images
        yield "clean_accuracy", self.clean_accuracy if self.data.labelled else None
        for name in ("certified_accuracy", "smoothed_accuracy", "abstention_rate", "mean_radius"):
            yield name, getattr(self, name, None)

    @model_validator(mode="after")
    def _validate_column_lengths(self) -> Self:
        for name, column in [*self, *self.per_image]:
            if isinstance(column, list) and name not in _NON_COLUMN_FIELDS and len(column) != self.images:
                raise ValueError(f"{name} has {len(column):,} entries for {self.images:,} images")
        return self


class CertificationRecord(Certificates, BaseCertificationRecord):
    kind: Literal["certification"] = "certification"
    # Per image: whether an attack broke it, at some radius of some norm.
    broken: list[bool]
    # The radius multiplier, by channel, row and column. An axis of length 1 is broadcast.
    scale: NonEmptyList[NonEmptyList[NonEmptyList[NonNegativeFloat]]] | None


class SmoothedCurve(Schema):
    norm: str
    curve: list[CertifiedPoint]


class SmoothingRecord(BaseCertificationRecord):
    kind: Literal["smoothing"] = "smoothing"
    sigma: float
    samples: int
    alpha: float
    clip: bool
    # The largest L2 radius that these settings could certify.
    largest_radius: float
    # Of the smoothed classifier: its accuracy, and the fraction on which it abstains.
    smoothed_accuracy: float
    smoothed_interval: Interval
    abstention_rate: float
    certified_accuracy: float
    certified_interval: Interval
    # Counting images without a certificate as 0.
    mean_radius: float
    norms: list[SmoothedCurve]
    certified: list[bool]
    # Per image: its prediction, or None if it abstains; the certified L2 radius, or None unless correct.
    smoothed: list[int | None]
    radius: list[float | None]
    votes: list[int | None]
