"""Reading stored results from run directories, and writing their reports."""

from contextlib import suppress
from os import PathLike
from pathlib import Path

from brittle.core.errors import InputError
from brittle.core.files import write_atomically
from brittle.report.images_csv import format_images_csv
from brittle.report.markdown import MARKER, render_markdown
from brittle.report.outcomes import GatedRecord
from brittle.report.pages import build_page
from brittle.report.renderers import render_html
from brittle.schemas.attack import ImageRunRecord
from brittle.schemas.audit import AuditRecord
from brittle.schemas.base import RunRecord
from brittle.schemas.comparison import ComparisonRecord
from brittle.schemas.result_file import (
    AUDIT_DIRECTORY,
    REPORT_FILE,
    RESULT_FILE,
    SUMMARY_FILE,
    ResultFile,
)


def read_record(folder: str | Path) -> AuditRecord:
    """Read and validate the audit that is stored in `folder`."""
    file = ResultFile(folder)
    if not isinstance(record := file.load_record(), AuditRecord):
        raise InputError(f"{file.path} is of kind {file.kind!r}: pass the output directory of an audit.")
    return record


def load_gated_record(directory: str | PathLike[str]) -> GatedRecord:
    """Load an audit or a corruptions run. A training run stands for its final audit."""
    directory = Path(directory).expanduser()
    if (file := ResultFile(directory)).kind == "training":
        file = ResultFile(directory / AUDIT_DIRECTORY)
    if not isinstance(record := file.load_record(), GatedRecord):
        raise InputError(
            f"{file.path} is of kind {file.kind!r}: pass the directory of an audit or a corruptions run."
        )
    return record


def write_report(directory: str | Path, record: RunRecord | None = None) -> Path:
    """Write report.html, summary.md and, for an audit or attack, images.csv. Return the page's path.

    `record` is the directory's stored record, if the caller has already read it.
    """
    directory = Path(directory)
    record = record or ResultFile(directory).load_record()
    html = render_html(build_page(record, directory))
    if isinstance(record, ImageRunRecord):
        # Without the byte order mark, Excel decodes non-ASCII names incorrectly.
        write_text(directory / "images.csv", format_images_csv(record), "utf-8-sig")
    write_text(directory / REPORT_FILE, html)
    write_summary(directory, record)
    return directory / REPORT_FILE


def write_summary(directory: Path, record: RunRecord, markdown: str | None = None) -> None:
    """Write summary.md, by default without a gate. A file of that name that brittle did not write is kept."""
    path, markdown = directory / SUMMARY_FILE, markdown or render_markdown(build_page(record))
    stored = path.read_text("utf-8", "replace") if path.is_file() else MARKER
    if stored.startswith(MARKER) and stored != markdown:
        write_text(path, markdown)


def write_comparison(record: ComparisonRecord, directory: Path) -> None:
    _validate_replaceable(directory)
    write_text(directory / RESULT_FILE, record.model_dump_json(indent=1))
    write_report(directory)


def _validate_replaceable(directory: Path) -> None:
    """A comparison holds no work of its own, so it may replace another comparison, but nothing else."""
    if any((directory / name).exists() for name in (RESULT_FILE, REPORT_FILE, "shards", "training.json")):
        with suppress(InputError):
            if ResultFile(directory).kind == "comparison":
                return
        raise InputError(f"{directory} already holds other results: choose another directory.")


def write_text(path: Path, text: str, encoding: str = "utf-8") -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with write_atomically(path) as file:
            file.write(text.encode(encoding))
    except OSError as error:
        raise InputError(
            f"Cannot write {path} ({error.strerror}): use a writable directory with free space."
        ) from None
