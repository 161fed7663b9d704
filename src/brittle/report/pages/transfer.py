"""The page of `brittle study transfer`."""

from brittle.core.formatting import (
    format_count,
    format_eps,
    format_norm,
    format_percent,
    format_percent_range,
    truncate_name,
)
from brittle.core.statistics import compute_binomial_interval
from brittle.report import summaries
from brittle.report.blocks import HeatCell, HeatMap, KeyValueList, Notice, Page, Section, Table, Text
from brittle.schemas.study import TransferRecord

MATRIX_NOTE = (
    "Each cell is the attack success rate on the column's model of examples that were computed on the row's "
    "model. The diagonal is white-box."
)
TRANSFER_NOTE = (
    "A low rate means only that these examples did not transfer. To measure how robust a model is, "
    "run brittle audit."
)


def build_transfer_page(record: TransferRecord) -> Page:
    condition = (
        "that every model classifies correctly" if record.data.labelled else "on which all models agree"
    )
    details = [
        ("Attack", summaries.format_component(record.attack, record.options)),
        ("Budget", summaries.format_attack_budget(record.norm, record.eps)),
        ("Scope", summaries.format_scope(record.data, record.images)),
        ("Images", f"The {format_count(record.shared, 'image')} {condition}"),
        ("Cost", summaries.format_cost(record.cost, record.images)),
    ]
    reproduction = summaries.build_reproduction_section(
        record.provenance, [*record.models, record.data], [("Seed", record.seed)]
    )
    title, sections = (
        f"Transfer among {len(record.models)} models",
        [_build_model_section(record), reproduction],
    )
    return Page(
        "Transfer study",
        title,
        _format_headline(record),
        [
            Text(MATRIX_NOTE),
            _build_heat_map(record),
            Notice("warn", [TRANSFER_NOTE]),
            KeyValueList(details, "The same for every cell"),
            Text(summaries.format_preprocessing(record.data), "aside"),
        ],
        sections,
    )


def _format_mean_rate(record: TransferRecord, counts: list[int]) -> str:
    return format_percent(sum(counts) / len(counts) / record.shared, record.shared)


def _format_headline(record: TransferRecord) -> str:
    counts = [count for index, row in enumerate(record.fooled) for count in row[:index] + row[index + 1 :]]
    total = record.shared
    # Pairs share their images, so the mean counts each image once. The maximum gets Bonferroni's correction.
    mean_range, max_range = (
        format_percent_range(compute_binomial_interval(count, total, 1 - 0.05 / comparisons), total)
        for count, comparisons in ((sum(counts) / len(counts), 1), (max(counts), len(counts)))
    )
    return (
        f"Among {len(record.models)} models, the transfer success rate is "
        f"{_format_mean_rate(record, counts)} ({mean_range}) on average and at most "
        f"{_format_mean_rate(record, [max(counts)])} ({max_range}), with perturbations of up to "
        f"{format_eps(record.eps)} in {format_norm(record.norm)}."
    )


def _build_heat_map(record: TransferRecord) -> HeatMap:
    total = record.shared

    def build_cell(count: int) -> HeatCell:
        interval = format_percent_range(compute_binomial_interval(count, total), total)
        tooltip = f"{count:,} of {total:,}; 95% interval {interval}"
        return HeatCell(count / total, format_percent(count / total, total), tooltip)

    baselines = {"Ensemble of the others": record.fooled_by_others, "Random noise": record.fooled_by_noise}
    return HeatMap(
        [truncate_name(model.name, 60) for model in record.models],
        [list(map(build_cell, row)) for row in [*record.fooled, *baselines.values()] if row],
        numbered=True,
        baseline_labels=[label for label, row in baselines.items() if row],
    )


def _build_model_section(record: TransferRecord) -> Section:
    labelled, indices = record.data.labelled, range(len(record.models))
    rows = [
        [
            f"{index + 1} {truncate_name(model.name, 60)}",
            *[format_percent(record.correct[index] / record.images, record.images)] * labelled,
            _format_mean_rate(record, [record.fooled[index][other] for other in indices if other != index]),
            _format_mean_rate(record, [record.fooled[other][index] for other in indices if other != index]),
        ]
        for index, model in enumerate(record.models)
    ]
    return Section(
        "Models",
        [Table(["Model", *["Clean"] * labelled, "As source", "As target"], rows)],
        "The mean success rate of each model's examples on the other models, and of their examples on it.",
    )
