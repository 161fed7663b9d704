"""The page of `brittle study`, for every study except `transfer`."""

import math
from itertools import groupby, pairwise

from brittle.core.formatting import format_list, format_norm, format_radii, truncate_name
from brittle.report import summaries
from brittle.report.blocks import (
    Block,
    CaptionedImage,
    Cell,
    Chart,
    ImageCard,
    ImageGrid,
    KeyValueList,
    Notice,
    Page,
    Row,
    Section,
    Table,
    Text,
)
from brittle.report.charts import (
    LineChart,
    Point,
    Series,
    build_continuous_chart,
    build_line_chart,
    compute_ticks,
)
from brittle.schemas.study import Estimate, EstimateTable, Experiment, StudyRecord

INTERVAL_NOTE = (
    "Brackets contain 95% intervals. Differences are paired by image, include the variance between seeds "
    "where there are several, and are corrected in the findings where the best of several is quoted. A study "
    "explains, and gives no verdict: to measure how robust a model is, run brittle audit."
)
# The style sheet has this many series colours.
MAX_SERIES_COUNT = 8
# More tick labels would overlap.
MAX_TICK_COUNT = 9


def build_study_page(record: StudyRecord) -> Page:
    summary: list[Block] = [Text(record.question, "aside")]
    headline, findings = record.findings[0].text, record.findings[1:]
    if len(record.headlines) > 1:
        headline, findings = _format_headline_range(record), record.findings
        rows: list[Row] = [
            [truncate_name(name), _build_cell(value)] for name, value in record.headlines.items()
        ]
        summary.append(Table(["Model", record.measure], rows))
    for model, group in groupby(findings, lambda finding: finding.model):
        heading = truncate_name(model) if model else "Networks trained by the study"
        summary.append(Notice("plain", [_sanitize_text(finding.text) for finding in group], heading))
    summary += [
        KeyValueList(_describe_run(record)),
        *(Text(_sanitize_text(note), "aside") for note in [*record.notes, INTERVAL_NOTE]),
    ]
    options = [(name, value) for name, value in record.options.items() if value is not None]
    category = f"Study: {truncate_name(record.study)}"
    return Page(
        category,
        record.question,
        _sanitize_text(headline),
        summary,
        [
            *map(_build_experiment_section, record.experiments),
            summaries.build_reproduction_section(
                record.provenance, [*record.models, record.data], [("Seed", record.seed), *options]
            ),
        ],
    )


def _sanitize_text(text: str) -> str:
    """Remove control characters, which the model and class names in a finding could send to a terminal."""
    return truncate_name(text, 2000)


def _format_headline_range(record: StudyRecord) -> str:
    values = sorted(
        (estimate.value, str(estimate), name)
        for name, estimate in record.headlines.items()
        if estimate.value is not None
    )
    if len(values) < 2:
        return record.question
    (_, min_text, min_name), *_, (_, max_text, max_name) = values
    return (
        f"{record.measure}: from {min_text} for {truncate_name(min_name, 60)} "
        f"to {max_text} for {truncate_name(max_name, 60)}."
    )


def _describe_run(record: StudyRecord) -> list[tuple[str, str]]:
    pairs = [("Scope", summaries.format_scope(record.data, record.images))]
    if record.training_data and record.training_images:
        pairs.append(("Training", summaries.format_scope(record.training_data, record.training_images)))
    if budgets := [
        f"{format_norm(each.norm)} {format_radii(each.norm, each.eps)}" for each in record.budgets
    ]:
        pairs.append(("Budgets", format_list(budgets)))
    return [*pairs, ("Cost", summaries.format_runtime(record.seconds, record.device))]


def _build_experiment_section(experiment: Experiment) -> Section:
    blocks: list[Block] = []
    cards: dict[str, list[CaptionedImage]] = {}
    for each in experiment.illustrations:
        cards.setdefault(each.card, []).append(CaptionedImage(each.picture, each.caption, each.detail))
    if cards:
        has_maps = any(each.values for each in experiment.illustrations)
        blocks.append(ImageGrid([ImageCard(*card) for card in cards.items()], large=has_maps))
    for table in experiment.tables:
        rows: list[Row] = [[name, *map(_build_cell, estimates)] for name, estimates in table.rows.items()]
        x_label = table.across or ""
        charts = [
            Chart(lines, table.title, x_label) for lines in map(_build_lines, _split_table(table)) if lines
        ]
        blocks += [*charts, Table([x_label, *table.columns], rows, None if charts else table.title)]
    return Section(experiment.heading, blocks, experiment.method)


def _build_cell(estimate: Estimate) -> Cell:
    return Cell(estimate.text, estimate.range_text)


def _split_table(table: EstimateTable) -> list[EstimateTable]:
    """Split `table` into the fewest, nearly equal tables of at most `MAX_SERIES_COUNT` rows."""
    rows = list(table.rows.items())
    count = math.ceil(len(rows) / MAX_SERIES_COUNT)
    boundaries = [*(len(rows) * index // count for index in range(count)), len(rows)]
    return [table.model_copy(update={"rows": dict(rows[start:stop])}) for start, stop in pairwise(boundaries)]


def _build_lines(table: EstimateTable) -> LineChart | None:
    """Chart the rows of `table`, with its columns evenly spaced on the x axis."""
    if table.across is None or len(table.columns) < 2:
        return None
    transform, lower_limit = (math.log10, 0.0) if table.logarithmic else (float, -math.inf)
    series = [
        Series(
            name,
            [
                Point(x, transform(estimate.value), estimate.interval)
                for x, estimate in enumerate(estimates)
                if estimate.value is not None and estimate.value > lower_limit
            ],
        )
        for name, estimates in table.rows.items()
    ]
    if not (y_values := [point.y for line in series for point in line.points]):
        return None
    if all(each.unit == "share" for row in table.rows.values() for each in row if each.value is not None):
        return build_line_chart(series, lambda x: table.columns[round(x)])
    last_index, step = len(table.columns) - 1, math.ceil(len(table.columns) / MAX_TICK_COUNT)
    x_ticks: dict[float, str] = {
        x: table.columns[x] for x in [*range(0, last_index - step + 1, step), last_index]
    }
    return build_continuous_chart(
        series, x_ticks, _compute_y_ticks(min(y_values), max(y_values), table.logarithmic)
    )


def _compute_y_ticks(low: float, high: float, logarithmic: bool) -> dict[float, str]:
    if logarithmic:
        step = 1.0 if high - low > 2 else math.log10(2)
    else:
        low, high = min(low, 0), max(high, 0)
        step = compute_ticks(high - low)[1]
    first = math.floor(low / step + 1e-9)
    ticks = [step * index for index in range(first, max(first + 1, math.ceil(high / step - 1e-9)) + 1)]
    return {tick: f"{10**tick if logarithmic else tick:.3g}" for tick in ticks}
