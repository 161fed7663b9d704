"""`brittle.compare`."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from brittle.api.base_result import BaseResult
from brittle.api.gate import Run, resolve_record
from brittle.core.errors import InputError
from brittle.report.comparison import compare_runs
from brittle.report.files import write_comparison
from brittle.schemas.comparison import ComparisonRecord


def compare(
    runs: Sequence[Run] | Mapping[str, Run], out: str | os.PathLike[str] | None = None
) -> BaseResult[ComparisonRecord]:
    """Rank audits, or corruption runs, of the same images, with a paired significance test for each pair.

    Args:
        runs: Results or their directories. A mapping also names them. Audits are compared on the radii
            that all of them share, and a training run stands for its final audit.
        out: A directory for result.json and the report. An earlier comparison in it is replaced.
    """
    if isinstance(runs, str | os.PathLike | BaseResult):
        runs = [runs]
    sources = list(runs.values() if isinstance(runs, Mapping) else runs)
    records = [resolve_record(run) for run in sources]
    directories = [run.folder if isinstance(run, BaseResult) else run for run in sources]
    identities = {
        Path(directory).expanduser().resolve() if directory else id(run)
        for run, directory in zip(sources, directories, strict=True)
    }
    if len(identities) < max(len(sources), 2):
        raise InputError("A comparison needs two or more different runs: name each run once.")
    if isinstance(runs, Mapping):
        records = [record.rename_model(str(name)) for name, record in zip(runs, records, strict=True)]
    keys = [str(directory or f"run {number}") for number, directory in enumerate(directories, 1)]
    result = BaseResult(compare_runs(dict(zip(keys, records, strict=True))))
    if out is not None:
        result.folder = Path(out).expanduser()
        write_comparison(result.record, result.folder)
    return result
