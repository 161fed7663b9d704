"""What the pages of segmentation and object detection share: tables by class, and the previews."""

from collections.abc import Callable, Sequence
from pathlib import Path

from brittle.core.formatting import format_percent, truncate_name
from brittle.report.blocks import Bar, CaptionedImage, Cell, ImageCard, ImageGrid, Row, Section, Table, Text
from brittle.report.classes import EXPANDED_CLASS_COUNT, MAX_EXPANDED_CLASSES, MAX_LISTED_CLASSES
from brittle.schemas.audit import AuditRecord
from brittle.schemas.dense_tasks import Preview


def build_group_tables(
    headings: tuple[str, str, str],
    names: Sequence[str],
    counts: Sequence[int],
    clean: Sequence[float | None],
    robust: Sequence[float | None],
    is_sorted: bool = True,
) -> list[Table]:
    """Tabulate the groups that have a count. `headings` name the group, the count and the figure."""
    groups = [
        (after, before, name, count)
        for name, count, before, after in zip(names, counts, clean, robust, strict=True)
        if before is not None and after is not None
    ]
    if is_sorted:
        # Among equally weak groups, those that lost most come first.
        groups.sort(key=lambda group: (group[0], -group[1]))
    rows: list[Row] = [
        [
            truncate_name(name, 60),
            f"{count:,}",
            format_percent(before, min(count, 1000)),
            format_percent(after, min(count, 1000)),
            Cell(bar=Bar(after, background=before)),
        ]
        for after, before, name, count in groups[:MAX_LISTED_CLASSES]
    ]
    group, count, figure = headings
    columns = [group, count, f"Clean {figure}", f"Robust {figure}", ""]
    table = Table(columns, rows, wide_columns=[4], legend=["Robust", "Clean"])
    if len(rows) <= MAX_EXPANDED_CLASSES:
        return [table]
    title = f"The next {len(rows) - EXPANDED_CLASS_COUNT:,} of {len(groups):,} classes"
    return [
        table._replace(rows=rows[:EXPANDED_CLASS_COUNT]),
        table._replace(rows=rows[EXPANDED_CLASS_COUNT:], title=title, style="collapsed"),
    ]


def make_preview_builder(
    record: AuditRecord, previews: Sequence[Preview], outcome: str, description: str
) -> Callable[[Path | None], Section]:
    """`outcome` follows an accuracy in a caption, as in "80% of objects found"."""
    names, indices = record.per_image.name, record.per_image.index
    cards = [
        ImageCard(
            truncate_name(names[each.row], 60) if names else f"Image {indices[each.row]}",
            [
                CaptionedImage(each.annotated, "Annotations", role="Original"),
                CaptionedImage(each.clean, f"{each.clean_accuracy:.0%} {outcome}", role="Clean prediction"),
                CaptionedImage(each.perturbation, "Amplified", role="Perturbation"),
                CaptionedImage(
                    each.adversarial, f"{each.adversarial_accuracy:.0%} {outcome}", role="Under attack"
                ),
            ],
        )
        for each in previews
    ]
    blocks = [
        ImageGrid(cards, large=True) if record.has_images else Text("The run was saved without images.")
    ]
    return lambda directory: Section(
        "Examples", blocks, f"Evenly spaced images from adversarial.npy. {description}"
    )
