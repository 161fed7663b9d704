"""What all stored results share: base classes, common parts, and the fingerprint that tells runs apart."""

import hashlib
import re
from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self

from pydantic import BaseModel, ConfigDict, Field, computed_field
from pydantic_core import to_json

from brittle.core.formatting import format_list
from brittle.core.spec import ChannelOrder, Layout, ResizeMode

FORMAT_VERSION = 1
# A 95% confidence interval: (low, high).
Interval = tuple[float, float]
Probability = Annotated[float, Field(ge=0, le=1)]
# The options of an attack, recipe or study, by name.
Options = dict[str, bool | int | float | str | None]
# Named figures. None stands for one that is unknown.
Metrics = Iterator[tuple[str, float | None]]
SampleOutputs = list[tuple[int, float]]
# Margins that differ by less than this fraction of their mean are equal up to another device's rounding.
MARGIN_TOLERANCE = 0.03


class Schema(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


class ExampleConstraint(NamedTuple):
    """The constraint on one image's example. `eps` is None for a minimum-norm attack."""

    norm: str
    eps: float | None
    target: int | None


class Budget(Schema):
    """A norm and its radii, smallest first."""

    norm: str
    eps: list[float]


class WeightsInfo(Schema):
    """The part of a checkpoint that was loaded."""

    file: str
    # What precedes the network's parameter names, with nested keys joined by dots.
    prefix: str
    ema: bool
    # Keys beside the loaded ones that the network has no parameter for.
    ignored: list[str]


class PipelineInfo(Schema):
    """How `load_model` passes images in [0, 1] to the network. None means that the option was not applied."""

    input_range: tuple[float, float]
    # In the units of `input_range`, and in `channel_order`.
    mean: list[float]
    std: list[float]
    channel_order: ChannelOrder
    resize_mode: ResizeMode | None = None
    layout: Layout | None = None
    fixed_batch_size: int | None = None
    weights: WeightsInfo | None = None


class QuantizationInfo(Schema):
    """A quantised model. Its runtime decides every verdict, and a dequantised copy gives the gradients."""

    runtime: Literal["onnxruntime", "pytorch"]
    # True if activation ranges are computed on each call.
    dynamic: bool
    # Why there is no copy, so that the model is a black box. None if there is one.
    fallback_reason: str | None = None


class ModelInfo(Schema):
    name: str
    fingerprint: str
    classes: int
    class_names: list[str] | None = None
    # None for a model that was not loaded by `load_model`, and so takes the images as they are.
    pipeline: PipelineInfo | None = None
    # None for a float model.
    quantization: QuantizationInfo | None = None
    # The predicted class and its logit margin on a few real images. Unlike `fingerprint`, this covers code
    # that runs outside PyTorch. None for a stochastic model.
    sample_outputs: SampleOutputs | None = None
    # For a served model: the limit on the images sent to it.
    query_budget: int | None = None


class DataInfo(Schema):
    name: str
    fingerprint: str
    # Channels, height and width of the model's input.
    shape: tuple[int, int, int]
    # The number of images in the source, before any `limit`.
    available: int
    # False when the model's clean predictions are used as labels.
    labelled: bool
    # A description of the resizing and cropping. The budget applies afterwards.
    preprocessing: str | None = None


class Check(Schema):
    """A sanity check. `handled` means that it found a problem, which the run then resolved."""

    name: str
    status: Literal["passed", "handled", "failed"]
    finding: str
    action: str | None = None
    # A stable identifier. None in results of version 0.1, and outside audits.
    id: str | None = None


class Cost(Schema):
    # Passes are counted per image, so a batch of 100 is 100 passes.
    forward: int
    backward: int
    seconds: float
    device: str
    workers: int = 1
    # For a served model: the images sent to it over all attempts, including retries.
    sent: int | None = None


class Example(Schema):
    """An exported example. Paths are relative to the run directory."""

    row: int
    original: str
    # None if no adversarial 8-bit image was found within the budget.
    png: str | None
    # The prediction for the reloaded PNG, or for the float example if there is no PNG.
    predicted: int
    confidence: float


class Provenance(Schema):
    command: str | None
    created: str
    versions: dict[str, str]


# Fingerprint fields that are not named after the parameter that sets them.
PARAMETER_NAMES = {
    "budgets": "`norm` or `eps`",
    "images": "`limit`",
    "task_options": "`threshold` or another option of the task",
    "corrupted_images": "the corrupted images",
    "identity": "data or settings",
    "no_images": "whether it has images",
}
# The files of a result with adversarial examples.
EXAMPLE_PATTERNS = ("images.csv", "adversarial.npy", "examples/*-original.png", "examples/*-adversarial.png")


OTHER_OUTPUTS = "a run of a model that gave other outputs on these images"


class RunFingerprint(Schema):
    """A digest of each input that decides a run's result. Equal fingerprints mean the same run."""

    kind: str
    digests: dict[str, str]
    # Compared within a tolerance, so not among the digests.
    sample_outputs: SampleOutputs | None = None

    @classmethod
    def build(
        cls,
        kind: str,
        settings: Schema | None = None,
        model: ModelInfo | None = None,
        data: DataInfo | None = None,
        other_models: Sequence[ModelInfo] = (),
        **fields: Any,
    ) -> Self:
        """Defaults and None are left out, so that a new option does not change earlier fingerprints."""
        fields = {
            **(settings.model_dump(exclude_defaults=True) if settings else {}),
            "model": model and (model.fingerprint, model.class_names),
            "query_budget": model and model.query_budget,
            "data": data and (data.fingerprint, data.shape, data.preprocessing),
            **fields,
        }
        digests = {
            name: hashlib.sha256(to_json(value)).hexdigest()[:16]
            for name, value in fields.items()
            if value is not None
        }
        outputs = [pair for info in (model, *other_models) if info for pair in info.sample_outputs or ()]
        return cls(kind=kind, digests=digests, sample_outputs=outputs or None)

    @property
    def has_images(self) -> bool:
        return "no_images" not in self.digests

    def with_images(self, has_images: bool) -> Self:
        """A run without its images is another run, so that neither is returned in place of the other."""
        return (
            self if has_images else self.model_copy(update={"digests": self.digests | {"no_images": "true"}})
        )

    def has_same_outputs(self, other: "RunFingerprint") -> bool:
        if not (self.sample_outputs and other.sample_outputs):
            return True
        tolerance = MARGIN_TOLERANCE * fmean(margin for _, margin in self.sample_outputs)
        return all(
            (abs(margin - other_margin) if label == other_label else margin + other_margin) <= tolerance
            for (label, margin), (other_label, other_margin) in zip(
                self.sample_outputs, other.sample_outputs, strict=False
            )
        )

    def describe_difference(self, other: "RunFingerprint") -> str | None:
        """What sets `other` apart, as a noun phrase. None if it is the same run."""
        if self.kind != other.kind:
            return f"a run of kind {other.kind!r}"
        if ("record" in self.digests) != ("record" in other.digests):
            return "a run that brittle 0.1 wrote without a fingerprint"
        changed = [
            PARAMETER_NAMES.get(name, f"`{name}`")
            for name in self.digests | other.digests
            if self.digests.get(name) != other.digests.get(name)
        ]
        if changed:
            return f"a run that differs in {format_list(changed)}"
        return None if self.has_same_outputs(other) else OTHER_OUTPUTS


class RunRecord(Schema):
    """The content of a result.json."""

    # Globs of the files that this kind writes beside result.json and report.html.
    OUTPUT_PATTERNS: ClassVar[tuple[str, ...]] = ()

    format: Literal[1] = 1
    kind: str
    # False when the time limit stopped the run.
    complete: bool = True
    # False when the pictures and adversarial.npy were left out.
    has_images: bool = True

    @computed_field  # type: ignore[prop-decorator]
    @property
    def metrics(self) -> dict[str, float]:
        """The headline figures, under keys that MLflow, TensorBoard and Weights & Biases all accept."""
        figures = [
            *self.iterate_metrics(),
            ("complete", self.complete),
            ("reliable", getattr(self, "reliable", None)),
        ]
        return {re.sub(r"[^\w./-]+", "_", name): float(value) for name, value in figures if value is not None}

    def iterate_metrics(self) -> Metrics:
        """A figure that the report withholds as unreliable is left out here too."""
        return iter(())

    def get_fingerprint(self) -> RunFingerprint:
        return RunFingerprint.build(self.kind, record=self)

    def rename_model(self, name: str) -> Self:
        """Return a copy whose model has `name`, or this record if there is nothing to rename."""
        model = getattr(self, "model", None)
        if model is None or model.name == name:
            return self
        return self.model_copy(update={"model": model.model_copy(update={"name": name})})


class FingerprintedRecord(RunRecord):
    """A record whose other fields do not hold every input of its run."""

    # None in results of brittle 0.1, which therefore match only themselves.
    run_fingerprint: RunFingerprint | None = None
    provenance: Provenance

    def get_fingerprint(self) -> RunFingerprint:
        return self.run_fingerprint or super().get_fingerprint()


class ImageSetRecord(RunRecord):
    """The fields that audits, attacks and physical attacks share."""

    # The number of finished images, and that of the whole run if a time limit stopped it after fewer.
    images: int
    planned: int | None = None
    clean_accuracy: float
    clean_interval: Interval
    reliable: bool
    settings: Schema
    model: ModelInfo
    data: DataInfo
    cost: Cost
    checks: list[Check]
    provenance: Provenance

    def iterate_metrics(self) -> Metrics:
        yield "images", self.images
        yield "clean_accuracy", self.clean_accuracy if self.data.labelled else None

    def get_fingerprint(self) -> RunFingerprint:
        image_count = self.planned or self.images
        return RunFingerprint.build(self.kind, self.settings, self.model, self.data, images=image_count)


class ImageColumns(Schema):
    """Columns with one entry for each image."""

    # The index in the data source, which differs from the row under a `limit`.
    index: list[int]
    name: list[str] | None
    label: list[int]


class ExampleColumns(ImageColumns):
    predicted: list[int]
    confidence: list[float]
    # None without an adversarial example.
    adversarial_predicted: list[int | None]
    adversarial_confidence: list[float | None]
