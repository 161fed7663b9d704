"""The page of `brittle train`."""

from brittle.core.formatting import (
    format_count,
    format_duration,
    format_list,
    format_norm,
    format_percent,
    truncate_name,
)
from brittle.report import summaries
from brittle.report.blocks import (
    Cell,
    Chart,
    Columns,
    KeyValueList,
    Metric,
    MetricCards,
    Notice,
    Page,
    Row,
    Section,
    Table,
    Text,
)
from brittle.report.charts import Point, Series, build_continuous_chart, compute_ticks, label_ticks
from brittle.schemas.training import AuditSummary, TrainingRecord

LEAKAGE_NOTE = (
    " If the initial model was trained on the held-out images, both its accuracies are overestimated."
)


def build_training_page(record: TrainingRecord) -> Page:
    metrics = _build_metrics(record.audit, "after" if record.before else "accuracy")
    if record.before:
        metrics = [*_build_metrics(record.before, "before"), *metrics]
    note = f"{summaries.UPPER_BOUND_NOTE} The audit's report and examples are in audit/."
    description = (
        f"Each checkpoint was audited on up to {format_count(record.split.validation, 'validation image')}, "
        "which are disjoint from those of training and of the final audit."
    )
    return Page(
        "Training",
        f"Training {truncate_name(record.model.name)}",
        _format_headline(record),
        [
            MetricCards(metrics),
            *_build_notices(record),
            KeyValueList(_describe_run(record)),
            Text(note + LEAKAGE_NOTE * bool(record.before), "aside"),
        ],
        [
            Section(
                "Progress", [Columns(_build_charts(record)), _build_checkpoint_table(record)], description
            ),
            summaries.build_reproduction_section(
                record.provenance, [record.model, record.data], [("Seed", record.regimen.seed)]
            ),
        ],
    )


def format_divergence(record: TrainingRecord) -> str:
    epoch = record.checkpoints[record.chosen].epoch
    weights = f"of epoch {epoch:.1f}" if record.chosen else "from before training"
    return (
        f"The loss diverged in epoch {record.diverged:.2f}, so training stopped and kept the weights "
        f"{weights}: try a learning rate below {record.regimen.learning_rate:g}."
    )


def _format_headline(record: TrainingRecord) -> str:
    audit, name = record.audit, truncate_name(record.model.name)
    if not audit.reliable:
        return f"{name} was trained, but its audit is not reliable and does not show how robust it is."
    noun = "held-out pair" if record.task == "verification" else "held-out image"
    return (
        f"{name} is correct on {format_percent(audit.clean_accuracy, audit.images)} of "
        f"{format_count(audit.images, noun)}, and on at most "
        f"{format_percent(audit.robust_accuracy, audit.images)} when each may be perturbed by "
        f"{summaries.format_max_radii(record.budgets)}.{_format_clean_change(record)}"
    )


def _format_clean_change(record: TrainingRecord) -> str:
    if not record.before:
        return ""
    points = 100 * (record.audit.clean_accuracy - record.before.clean_accuracy)
    return f" Fine-tuning {'cost' if points <= 0 else 'added'} {abs(points):.1f} points of clean accuracy."


def _build_metrics(audit: AuditSummary, suffix: str) -> list[Metric]:
    count = audit.images
    return [
        summaries.build_rate_metric(f"Clean {suffix}", audit.clean_accuracy, audit.clean_interval, count),
        summaries.build_rate_metric(f"Robust {suffix}", audit.robust_accuracy, audit.robust_interval, count)
        if audit.reliable
        else Metric(f"Robust {suffix}", None, "The audit is not reliable"),
    ]


def _build_notices(record: TrainingRecord) -> list[Notice]:
    notices, audit = [], record.audit
    if record.diverged is not None:
        notices.append(Notice("bad", [format_divergence(record)]))
    if audit.findings:
        notices.append(
            Notice("warn" if audit.reliable else "bad", audit.findings, "Findings of the audit's checks")
        )
    # Version 0.1 stored only `rolled_back`.
    if overfitted := [each for each in record.checkpoints if each.overfitted or each.rolled_back]:
        epochs = format_list([f"{checkpoint.epoch:.1f}" for checkpoint in overfitted])
        text = f"At epoch {epochs}, the training attack missed many errors that the audit found."
        if overfitted[-1].attack_steps or overfitted[-1].rolled_back:
            notices.append(Notice("plain", [f"{text} Training continued with twice the attack's steps."]))
        else:
            notices.append(Notice("warn", [f"{text} A higher `steps` option may give more robustness."]))
    if record.unportable:
        heading = "This directory contains only the weights: load them into your model's code with --weights."
        notices.append(Notice("warn", [record.unportable], heading))
    return notices


def _describe_run(record: TrainingRecord) -> list[tuple[str, str]]:
    schedule, split, epoch_count = record.regimen, record.split, record.checkpoints[-1].epoch
    duplicates = f"; {format_count(split.duplicates, 'duplicate')} excluded" if split.duplicates else ""
    runtime = summaries.format_runtime(record.seconds, record.device, record.workers)
    by_norm = [
        f"{format_percent(accuracy, record.audit.images)} robust in {format_norm(norm)}"
        for norm, accuracy in record.audit.robust_by_norm.items()
    ]
    validation = (
        f"; validation took {format_duration(record.validation_seconds)}" if record.validation_seconds else ""
    )
    return [
        ("Recipe", summaries.format_component(record.recipe, record.options)),
        (
            "Network",
            f"{truncate_name(record.network, 200)}, with {format_count(record.parameters, 'parameter')}",
        ),
        (
            "Images",
            f"{split.training:,} of {truncate_name(record.data.name)} for training, {split.validation:,} for "
            f"validation and {split.test:,} for the audit{duplicates}",
        ),
        (
            "Schedule",
            f"{epoch_count:.3g} {'epoch' if epoch_count == 1 else 'epochs'} of {schedule.optimiser} at a "
            f"learning rate of up to {schedule.learning_rate:g}, in batches of {schedule.batch_size}; "
            f"the weights are from epoch {record.checkpoints[record.chosen].epoch:.3g}",
        ),
        *([("Each norm alone", format_list(by_norm))] if len(by_norm) > 1 and record.audit.reliable else []),
        ("Cost", f"{runtime}, in {record.precision}{validation}"),
    ]


def _build_charts(record: TrainingRecord) -> list[Chart]:
    epoch_ticks = label_ticks(compute_ticks(record.checkpoints[-1].epoch))

    def build_series(name: str, field: str) -> Series:
        values = ((checkpoint.epoch, getattr(checkpoint, field)) for checkpoint in record.checkpoints)
        return Series(name, [Point(epoch, value) for epoch, value in values if value is not None])

    fields = {"Robust": "robust", "Clean": "clean", "Under the training attack": "seeming"}
    accuracies = [series for name, field in fields.items() if (series := build_series(name, field)).points]
    charts = [Chart(build_continuous_chart(accuracies, epoch_ticks), "Validation accuracy", "Epoch")]
    loss = build_series("Loss", "loss")
    if values := [point.y for point in loss.points]:
        negative_ticks = [-tick for tick in compute_ticks(-min(values))] if min(values) < 0 else []
        y_ticks = label_ticks([*negative_ticks, *compute_ticks(max(0, *values))])
        charts.append(Chart(build_continuous_chart([loss], epoch_ticks, y_ticks), "Training loss", "Epoch"))
    return charts


def _build_checkpoint_table(record: TrainingRecord) -> Table:
    rows: list[Row] = [
        [
            f"{checkpoint.epoch:.3g}",
            format_duration(checkpoint.seconds),
            "" if checkpoint.loss is None else f"{checkpoint.loss:.3f}",
            format_percent(checkpoint.clean),
            format_percent(checkpoint.robust) if checkpoint.reliable else Cell("Not reliable", tone="warn"),
            f"{checkpoint.effort or 'quick'}, {checkpoint.images or record.split.validation:,} images",
            Cell("Selected", tone="good")
            if index == record.chosen
            else Cell("Rolled back", tone="warn")
            if checkpoint.rolled_back
            else "",
        ]
        for index, checkpoint in enumerate(record.checkpoints)
    ]
    return Table(["Epoch", "Time", "Loss", "Clean", "Robust", "Audit", ""], rows, "Checkpoints")
