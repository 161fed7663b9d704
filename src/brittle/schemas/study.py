"""The schemas of result.json for `brittle study`, documented in docs/result-format.md."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from brittle.schemas.base import (
    Budget,
    Cost,
    DataInfo,
    FingerprintedRecord,
    Interval,
    Metrics,
    ModelInfo,
    Options,
    Schema,
)
from brittle.schemas.encoded_image import EncodedImage


class Estimate(Schema):
    """A measured value. The unit "share" is a fraction in [0, 1], and "points" a difference of two."""

    # None where there was nothing to measure, such as the distance to a boundary that was never reached.
    value: float | None
    interval: Interval | None = None
    unit: Literal["share", "points", "number"] = "number"
    p_value: float | None = None

    def compare_to(self, reference: float = 0.0) -> int:
        """Return 1 or -1 if the whole interval lies above or below `reference`, and otherwise 0."""
        return 0 if self.interval is None else (self.interval[0] > reference) - (self.interval[1] < reference)

    @property
    def text(self) -> str:
        return "none" if self.value is None else self._format_value(self.value)

    @property
    def range_text(self) -> str | None:
        return self.interval and " to ".join(map(self._format_value, self.interval))

    def __str__(self) -> str:
        significance = self.p_value is not None and (
            "p < 0.001" if self.p_value < 0.001 else f"p = {self.p_value:.2g}"
        )
        detail = ", ".join(part for part in (self.range_text, significance) if part)
        return self.text + " points" * (self.unit == "points") + f" ({detail})" * bool(detail)

    def _format_value(self, value: float) -> str:
        if self.unit == "number":
            return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
        return f"{value:.1%}" if self.unit == "share" else f"{100 * value:+.1f}"


class EstimateTable(Schema):
    """A table. With `across`, the name of the columns' axis, its rows are also charted as lines."""

    title: str
    columns: Annotated[list[str], Field(min_length=1)]
    rows: dict[str, list[Estimate]]
    across: str | None = None
    logarithmic: bool = False

    def get_cell(self, row: str, column: str) -> Estimate:
        return self.rows[row][self.columns.index(column)]

    @model_validator(mode="after")
    def _validate_row_lengths(self) -> Self:
        if any(len(row) != len(self.columns) for row in self.rows.values()):
            raise ValueError("a row does not match the columns")
        return self


class Illustration(Schema):
    """An image, with its `values` if it is a map. Those with the same `card` are shown side by side."""

    card: str
    caption: str
    detail: str | None = None
    picture: EncodedImage
    values: list[list[float]] | None = None


class Experiment(Schema):
    heading: str
    method: str
    tables: list[EstimateTable]
    illustrations: list[Illustration]


class Finding(Schema):
    # None for a finding about networks that the study trained itself.
    model: str | None
    text: str


class StudyRecord(FingerprintedRecord):
    """Any study but `transfer`. It is self-describing, so one page builder serves them all."""

    kind: Literal["study"] = "study"
    study: str
    question: str
    # The name of the study's metric for comparing models, and its value for each model.
    measure: str
    headlines: Annotated[dict[str, Estimate], Field(min_length=1)]
    findings: Annotated[list[Finding], Field(min_length=1)]
    notes: list[str]
    experiments: list[Experiment]
    options: Options
    budgets: list[Budget]
    seed: int
    images: int
    models: list[ModelInfo]
    data: DataInfo
    training_images: int | None
    training_data: DataInfo | None
    seconds: float
    device: str

    def iterate_metrics(self) -> Metrics:
        return ((f"{self.study}/{name}", estimate.value) for name, estimate in self.headlines.items())


class TransferRecord(FingerprintedRecord):
    """Transfer between each pair of models. Every success count is out of the `shared` images."""

    kind: Literal["transfer-study"] = "transfer-study"
    images: int
    # The number of images that every model classifies correctly.
    shared: int
    attack: str
    options: Options
    norm: str
    eps: float
    seed: int
    models: list[ModelInfo]
    # For each model, the number of images that it classifies correctly.
    correct: list[int]
    # The successes, on the column's model, of examples computed on the row's model.
    fooled: list[list[int]]
    # For each model, the successes of examples computed on all the others. None with two models.
    fooled_by_others: list[int] | None
    fooled_by_noise: list[int]
    data: DataInfo
    cost: Cost

    def iterate_metrics(self) -> Metrics:
        for source, counts in zip(self.models, self.fooled, strict=True):
            for target, count in zip(self.models, counts, strict=True):
                yield f"attack_success_rate/{source.name}/{target.name}", count / self.shared

    @model_validator(mode="after")
    def _validate_consistency(self) -> Self:
        rows = [*self.fooled, self.fooled_by_noise, *filter(None, [self.fooled_by_others])]
        lengths = {len(self.models), len(self.fooled), len(self.correct), *map(len, rows)}
        if len(lengths) > 1 or len(self.models) < 2:
            raise ValueError("the matrix does not match the models")
        if not 0 < self.shared <= self.images or any(
            not 0 <= count <= self.shared for row in rows for count in row
        ):
            raise ValueError("a count is out of range")
        if any(not self.shared <= count <= self.images for count in self.correct):
            raise ValueError("a count of correct images is out of range")
        return self
