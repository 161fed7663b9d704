"""`brittle report` and `brittle compare`, which build pages from stored results."""

import hashlib
from json import dumps
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

import brittle
from brittle.cli import options
from brittle.cli.terminal import get_terminal_width, print_output

if TYPE_CHECKING:
    from brittle.schemas.base import RunRecord


def report(
    run: Annotated[Path, Argument(metavar="DIR", help="The --out directory of any command.")],
    json: options.Json = False,
) -> None:
    """Rebuild a run's report.html, summary.md and images.csv from its saved results."""
    from brittle.report import write_report
    from brittle.schemas.result_file import ResultFile

    record = ResultFile(run).load_record()
    write_report(run, record)
    print_record(record, run, json)


def compare(
    runs: Annotated[
        list[Path],
        Argument(metavar="RUN RUN...", help="The --out directories of audits, or of corruption runs."),
    ],
    out: Annotated[
        Path | None, Option(metavar="DIR", help=f"The output directory. By default under {options.RUNS}/.")
    ] = None,
    json: options.Json = False,
) -> None:
    """Rank runs of the same images on the radii that they share, with paired significance."""
    digest = hashlib.sha256(repr([run.resolve() for run in runs]).encode()).hexdigest()
    out = out or options.RUNS / f"comparison-{digest[:8]}"
    print_record(brittle.compare(runs, out).record, out, json)


def print_record(record: "RunRecord", directory: Path, json: bool) -> None:
    """Print `record` as JSON, or its summary and the path of its report."""
    from brittle.report import format_summary
    from brittle.schemas.result_file import REPORT_FILE

    if json:
        # `dumps` escapes to ASCII, so the terminal's encoding cannot alter the output.
        print_output(dumps(record.model_dump(mode="json")))
    else:
        print_output(f"{format_summary(record, get_terminal_width())}\n\nReport: {directory / REPORT_FILE}")
