"""The schema of result.json for a physical attack, documented in docs/result-format.md."""

from typing import Literal, Self

from pydantic import NonNegativeInt, PositiveInt, model_validator

from brittle.core.record import Access
from brittle.core.statistics import compute_binomial_interval
from brittle.schemas.base import ImageColumns, ImageSetRecord, Interval, Metrics, Options, Schema
from brittle.schemas.encoded_image import EncodedImage

# A control is an unoptimised perturbation. A variant is the attack under other conditions.
MeasurementRole = Literal["attack", "control", "variant"]


class HidingGoal(Schema):
    """An attack succeeds if the detector finds no object of this class with a score above `threshold`."""

    name: str
    threshold: float


class PhysicalSettings(Schema):
    """All inputs that determine the results, except the model and the data."""

    attack: str
    options: Options
    access: Access
    # One class for all, or one for each row.
    target: int | list[int] | None
    seed: int
    # For a verification model, the cosine similarity above which an identity is accepted.
    threshold: float | None = None
    hiding: HidingGoal | None = None


class Measurement(Schema):
    """The success rate of one perturbation on the tested images."""

    name: str
    role: MeasurementRole
    # The fraction of the image that a patch covered.
    area: float | None
    images: PositiveInt
    # The number of views per image.
    views: PositiveInt
    successes: NonNegativeInt
    # Views on which the model predicted the class that the attack writes on that image.
    captured: NonNegativeInt | None

    @property
    def trials(self) -> int:
        return self.images * self.views

    @property
    def rate(self) -> float:
        return self.successes / self.trials

    @property
    def interval(self) -> Interval:
        """Views of one image are not independent, so the sample size is `images`."""
        return compute_binomial_interval(self.successes / self.views, self.images)

    @model_validator(mode="after")
    def _validate_counts(self) -> Self:
        if max(self.successes, self.captured or 0) > self.trials:
            raise ValueError("there are more successes than trials")
        return self


class PrintabilityMetrics(Schema):
    """Means over the printed pixels, in 8-bit levels."""

    # To the nearest colour that the printer can make.
    palette_distance: float
    # The difference between neighbouring pixels.
    roughness: float


class Texture(Schema):
    name: str
    # Relative to the run directory.
    file: str
    picture: EncodedImage


class ScenePrediction(Schema):
    """An image under one condition, and the model's prediction."""

    condition: str
    picture: EncodedImage
    predicted: int
    confidence: float


class Scene(Schema):
    """One tested image: clean, attacked, and under a control."""

    row: int
    success: bool
    shown: list[ScenePrediction]


class PhysicalImageResults(ImageColumns):
    # Correct when clean, and not rejected.
    correct: list[bool]
    # False for the images that a texture was optimised on, and for excluded ones.
    held_out: list[bool]
    # Held out, and not meeting the criterion when clean.
    tested: list[bool]
    # The number of views on which the attack succeeded.
    successes: list[int]
    # The size of the perturbation in the first view, in the record's `unit`. None where that view failed.
    distance: list[float | None]


class PhysicalRecord(ImageSetRecord):
    OUTPUT_PATTERNS = ("adversarial.npy", "patch.png", "frames/[0-9]*.png")

    kind: Literal["physical"] = "physical"
    images: PositiveInt
    # Of the first measurement.
    success_rate: float
    success_interval: Interval
    # On the held-out images, under this attack alone.
    attacked_accuracy: float
    # Images that a texture was optimised on. None of them is tested.
    crafted_on: NonNegativeInt
    settings: PhysicalSettings
    # A short description of the perturbation, its limits, and what `distance` measures.
    change: str
    limits: str
    unit: str
    measurements: list[Measurement]
    # The same patches, scaled to other areas.
    by_area: list[Measurement]
    printing: PrintabilityMetrics | None
    textures: list[Texture]
    scenes: list[Scene]
    per_image: PhysicalImageResults

    def iterate_metrics(self) -> Metrics:
        yield from super().iterate_metrics()
        yield "attack_success_rate", self.success_rate
        yield "attacked_accuracy", self.attacked_accuracy if self.reliable else None

    @model_validator(mode="after")
    def _validate_consistency(self) -> Self:
        if any(column is not None and len(column) != self.images for _, column in self.per_image):
            raise ValueError("a column does not have one entry for each image")
        if not self.measurements or self.measurements[0].successes != sum(self.per_image.successes):
            raise ValueError("the attack's successes do not match the per-image outcomes")
        if abs(self.measurements[0].rate - self.success_rate) > 1e-6:
            raise ValueError("success_rate does not match the attack's measurement")
        if any(not 0 <= scene.row < self.images for scene in self.scenes):
            raise ValueError("a scene's row is out of range")
        target, names = self.settings.target, self.model.class_names
        classes = [*self.per_image.label, *(each.predicted for scene in self.scenes for each in scene.shown)]
        classes += target if isinstance(target, list) else [target or 0]
        if any(not 0 <= index < self.model.classes for index in classes):
            raise ValueError("a class index is out of range")
        if names is not None and len(names) != self.model.classes:
            raise ValueError("the class names do not match the classes")
        if self.reliable and any(check.status == "failed" for check in self.checks):
            raise ValueError("it is marked reliable although a check failed")
        return self
