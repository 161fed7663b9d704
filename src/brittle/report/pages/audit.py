"""The page of `brittle audit`."""

from pathlib import Path

from brittle.core.formatting import (
    format_count,
    format_duration,
    format_eps,
    format_list,
    format_norm,
    truncate_name,
)
from brittle.report import audit_summary, summaries
from brittle.report.blocks import (
    Bar,
    Block,
    Cell,
    Chart,
    CheckList,
    Columns,
    KeyValueList,
    Notice,
    Page,
    Row,
    Section,
    StackedBar,
    Table,
    Text,
    Tone,
)
from brittle.report.charts import Series, build_line_chart, get_accuracy_name
from brittle.report.classes import build_class_section
from brittle.report.gallery import build_example_section
from brittle.report.pages import certification
from brittle.report.query_curve import build_success_section
from brittle.report.stages import build_stage_cell
from brittle.report.tasks import build_task_page
from brittle.schemas.audit import AuditRecord
from brittle.schemas.certification import Certificates


def build_audit_page(record: AuditRecord, directory: Path | None) -> Page:
    settings = [("Effort", record.settings.effort), ("Seed", record.settings.seed)]
    return Page(
        "Robustness audit",
        f"Audit of {truncate_name(record.model.name)}",
        audit_summary.format_headline(record),
        _build_summary(record),
        [
            *(_build_sections(record, directory) if record.images else []),
            summaries.build_reproduction_section(record.provenance, [record.model, record.data], settings),
        ],
        _list_badges(record),
        "The per-image results are in images.csv and result.json, in the run directory.",
    )


def _list_badges(record: AuditRecord) -> list[tuple[Tone, str]]:
    task_page = build_task_page(record)
    conditions: dict[tuple[Tone, str], object] = {
        ("bad", "Not reliable"): not record.reliable,
        ("good", "Reliable audit"): record.reliable and record.images,
        ("plain", task_page.badge if task_page else ""): task_page,
        ("plain", f"Top-{record.settings.top_k}"): record.settings.top_k > 1,
        ("plain", "Scaled radius"): record.settings.scale,
        ("plain", "Targeted"): record.settings.target is not None,
        ("plain", "No labels"): not record.data.labelled,
        ("plain", f"{record.access.capitalize()} only"): record.access != "gradients",
        ("plain", "Random model"): record.draws,
        ("plain", "Detector"): record.false_positive_rate is not None,
        ("plain", "Adapts to its batch"): record.settings.adaptation_batch_size,
        ("plain", "8-bit"): record.settings.eight_bit,
    }
    return [badge for badge, applies in conditions.items() if applies]


def _build_summary(record: AuditRecord) -> list[Block]:
    caveats = audit_summary.list_caveats(record)
    if record.draws:
        caveats.append(
            "The model is random, so its accuracies are expected values, from up to "
            f"{format_count(record.draws, 'fresh sample')} for each image. The results for single images and "
            "classes follow the majority of samples, so they need not add up to those accuracies."
        )
    proofs = record.proofs
    details = {
        "Checks": audit_summary.format_reliability(record),
        # These name the adaptive attacks that ran, such as BPDA and EOT.
        "Handled": " ".join(summaries.format_checks(record.checks, "handled")),
        "Skipped": audit_summary.format_untried(record),
        "Scope": summaries.format_scope(record.data, record.images, None if record.task else record.model),
        "Detector": audit_summary.format_detector(record),
        "Proofs": proofs and _format_certificates(record, proofs),
        "Cost": summaries.format_cost(record.cost, record.images),
    }
    lists = [
        KeyValueList(audit_summary.describe_threat_model(record), "Threat model"),
        KeyValueList([(key, value) for key, value in details.items() if value], "This run"),
    ]
    return [
        summaries.build_failure_notice(record.checks, record.reliable),
        audit_summary.build_metric_cards(record),
        *([StackedBar(_count_outcomes(record, proofs))] if proofs and record.images else []),
        Text(summaries.UPPER_BOUND_NOTE + f" {certification.LOWER_BOUND_NOTE}" * bool(proofs), "aside"),
        Notice("warn", caveats),
        Columns(lists),
        Text(summaries.format_preprocessing(record.data), "aside"),
    ]


def _count_outcomes(record: AuditRecord, proofs: Certificates) -> dict[str, int]:
    correct_count = sum(eps != 0 for eps in record.norms[0].broken_at)
    return certification.count_outcomes(proofs.certified, sum(record.robust), correct_count)


def _format_certificates(record: AuditRecord, proofs: Certificates) -> str:
    counts = [f"{count:,} {outcome.lower()}" for outcome, count in _count_outcomes(record, proofs).items()]
    duration = format_duration(sum(stage.seconds for stage in proofs.stages))
    return f"{format_list(counts)}. {certification.format_methods(proofs)}; {duration}"


def _build_sections(record: AuditRecord, directory: Path | None) -> list[Section]:
    task_page = build_task_page(record)
    details = task_page.sections if task_page else [build_class_section(record)]
    sections = [_build_budget_section(record), *details, _build_stage_section(record)]
    if curve := [(point.queries, point.success_rate) for point in record.query_curve]:
        description = "Of the correctly classified images, at the largest radius. Verification counts too."
        sections.append(build_success_section(curve, description, record.reliable))
    if record.proofs:
        description = (
            "Each bound runs only on the images that cheaper ones left undecided. The cheap bounds also run "
            "on broken images, as a check: proving one would have stopped the audit."
        )
        sections.append(certification.build_method_section(record.proofs, description))
    description = (
        "Attacks can fail for reasons other than robustness, such as gradient masking. These checks test for "
        "such reasons, and state what the audit did about them."
    )
    empty_message = (
        "No attack found an example. That does not prove that there is none."
        if record.clean_accuracy
        else "The model misclassified every clean image, so there was nothing to attack."
    )
    return [
        *sections,
        Section("Checks", [CheckList(record.checks)], description),
        task_page.build_examples(directory)
        if task_page and task_page.build_examples
        else build_example_section(record, directory, empty_message),
    ]


def _build_budget_section(record: AuditRecord) -> Section:
    description = "Points are measured, with 95% intervals. The lines between them are interpolated."
    if record.draws:
        description += " The model is random, so each point is an expected accuracy."
    if len(record.norms) > 1:
        description += " The headline accuracy counts an image only if it is robust under every norm."
    return Section(
        "Accuracy against the budget",
        [_build_curve(record, index) for index in range(len(record.norms))],
        description,
        "Budget",
        record.reliable,
    )


def _build_curve(record: AuditRecord, norm_index: int) -> Columns:
    """Build the chart and the table of one norm."""
    result, count, figures = record.norms[norm_index], record.images, record.get_figures()
    task_page = build_task_page(record)
    measure = (task_page and task_page.accuracy_name) or get_accuracy_name(record.data.labelled)
    series = [Series.from_curve(measure, figures.clean_accuracy, result.curve, figures.clean_interval)]
    if record.proofs:
        certified = record.proofs.norms[norm_index].curve
        series = [
            certification.build_certified_series(
                "Proved: the lower bound", figures.clean_accuracy, certified
            ),
            series[0]._replace(name="Unbroken: the upper bound"),
        ]
        rows: list[Row] = [
            [
                format_eps(upper.eps),
                summaries.build_rate_cell(lower.certified_accuracy, lower.interval, count),
                summaries.build_rate_cell(upper.robust_accuracy, upper.interval, count),
            ]
            for lower, upper in zip(certified, result.curve, strict=True)
        ]
        table = Table(["Radius", "At least", "At most"], rows)
    else:
        points = [("Clean", figures.clean_accuracy, figures.clean_interval)] * record.data.labelled
        points += [(format_eps(point.eps), point.robust_accuracy, point.interval) for point in result.curve]
        table = summaries.build_accuracy_table(points, count, ["Radius", measure])
    symbol = format_norm(result.norm)
    return Columns(
        [Chart(build_line_chart(series), f"{measure} under {symbol} attack", f"{symbol} radius"), table],
        wide_first=True,
    )


def _build_stage_section(record: AuditRecord) -> Section:
    max_broken = max([1, *(stage.broken for stage in record.stages)])
    rows: list[Row] = [
        [
            build_stage_cell(record, stage),
            f"{stage.broken:,}",
            Cell(bar=Bar(stage.broken / max_broken)),
            f"{(pass_count := stage.forward + stage.backward):,}",
            f"{round(pass_count / stage.broken):,}" if stage.broken else summaries.MISSING,
            format_duration(stage.seconds),
        ]
        for stage in record.stages
    ]
    table = Table(
        ["Stage", "Successes", "", "Passes", "Passes per success", "Time"], rows, wide_columns=[2, 4]
    )
    return Section(
        "Results by attack",
        [table if rows else Text("No attack was run.")],
        "Each stage runs only on images that earlier stages did not break. A pass is one image through the "
        "model, forward or backward." + " An image counts once for each norm." * (len(record.norms) > 1),
        "Attacks",
    )
