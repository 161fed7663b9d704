"""Executing a task for a public function: in memory, in a run directory, or as one of torchrun's workers."""

import hashlib
import math
import os
import re
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Self, TypeVar

from brittle.api.base_result import BaseResult, load_result, open_result
from brittle.core.errors import InputError
from brittle.core.options import parse_fraction
from brittle.evaluation.recheck import are_predictions_current
from brittle.report import write_report
from brittle.report.files import write_text
from brittle.runtime.context import EvaluationContext
from brittle.runtime.process_group import ProcessGroup
from brittle.runtime.run_directory import RunDirectory
from brittle.runtime.runner import run_task, run_worker
from brittle.runtime.task import ShardedTask, ShardT, TaskRun, get_versions
from brittle.schemas.base import RunFingerprint, RunRecord
from brittle.schemas.result_file import REPORT_FILE, RESULT_FILE

ResultT = TypeVar("ResultT", bound=BaseResult[Any])


@dataclass(frozen=True)
class CommandOutput:
    """What the command line passes as `out`. Only a command spreads over torchrun's workers."""

    directory: Path | None
    # Without `directory`, the run gets a subdirectory of this.
    default_parent: Path
    command: str | None
    process_group: ProcessGroup
    include_images: bool = True

    def for_subdirectory(self, directory: Path) -> Self:
        """The output of a further run that rank 0 makes by itself."""
        return replace(self, directory=directory, process_group=ProcessGroup())


Output = str | os.PathLike[str] | CommandOutput | None


@dataclass(frozen=True)
class RunOptions:
    """How a task is run. None of this changes its result, except that a time limit may leave part of it."""

    directory: Path | None
    default_parent: Path | None
    overwrite: bool
    time_limit: float | None
    progress: bool
    command: str | None
    process_group: ProcessGroup
    include_images: bool = True

    @classmethod
    def build(
        cls,
        out: Output,
        overwrite: bool,
        time_limit: float | None,
        progress: bool | None,
        command: str | None = None,
    ) -> Self:
        """From a public function's keywords. By default, progress is shown only in a terminal."""
        seconds = None if time_limit is None else parse_fraction(time_limit)
        if seconds is not None and not 0 < seconds < math.inf:
            raise InputError(f"`time_limit` must be a number of seconds above zero, got {time_limit!r}.")
        progress = bool(sys.stderr and sys.stderr.isatty()) if progress is None else progress
        if isinstance(out, CommandOutput):
            return cls(
                out.directory,
                out.default_parent,
                overwrite,
                seconds,
                progress,
                out.command,
                out.process_group,
                out.include_images,
            )
        return cls(
            None if out is None else Path(out), None, overwrite, seconds, progress, command, ProcessGroup()
        )

    @property
    def has_directory(self) -> bool:
        return bool(self.directory or self.default_parent)

    def open_directory(
        self,
        fingerprint: RunFingerprint,
        names: Sequence[str],
        recheck: Callable[[Any], bool] = lambda record: True,
    ) -> RunDirectory:
        """The default is the same for the same run, so that it resumes, and differs for any other."""
        fingerprint = fingerprint.with_images(self.include_images)
        if self.directory:
            return RunDirectory(self.directory, fingerprint, self.overwrite, recheck)
        assert self.default_parent
        parts = [re.sub(r"\W+", "_", name, flags=re.ASCII).strip("_")[-40:] for name in names]
        key = get_versions()["brittle"] + fingerprint.model_dump_json(exclude={"sample_outputs"})
        # Edits to a model that only its outputs reveal get the next name in a fixed sequence.
        while True:
            key = hashlib.sha256(key.encode()).hexdigest()
            path = self.default_parent / "-".join(filter(None, [*parts, key[:8]]))
            directory = RunDirectory(path, fingerprint, self.overwrite, recheck)
            if not directory.holds_other_outputs():
                return directory


def execute_task(
    task: ShardedTask[Any, ShardT], options: RunOptions, build_result: Callable[[TaskRun[ShardT]], ResultT]
) -> ResultT:
    """Start, resume or reopen the run of `task`. Ranks above 0 exit instead of returning."""
    group = options.process_group
    run = partial(
        run_task,
        task,
        time_limit=options.time_limit,
        progress=options.progress,
        process_group=group,
        command=options.command,
    )
    if not options.has_directory:
        return build_result(run())
    fingerprint = task.get_fingerprint()
    if not group.is_main:
        group.send(fingerprint, 0)
        run_worker(task, group)
        group.close()
        sys.exit(0)
    for rank in range(1, group.size):
        if difference := fingerprint.describe_difference(group.receive(rank)):
            raise InputError(
                f"Worker {rank} has {difference}: give every machine the same command and files."
            )
    context = getattr(task, "context", None)
    recheck = partial(are_predictions_current, context) if isinstance(context, EvaluationContext) else bool
    directory = options.open_directory(fingerprint, task.describe()[1], recheck)
    with directory.acquire_lock() as is_finished:
        if is_finished:
            model_name = context.model_name if isinstance(context, EvaluationContext) else None
            result = _reopen_run(directory.path, directory.load_record(), model_name)
        else:
            result = build_result(run(directory))
            result.write(directory)
            result = result.attach(directory.path) if options.include_images else load_result(directory.path)
    for rank in range(1, group.size):
        group.send(None, rank)
    return result


def _reopen_run(directory: Path, stored: RunRecord, model_name: str | None) -> Any:
    """Open a finished run under the model's present name, which is no part of the fingerprint."""
    record = stored if model_name is None else stored.rename_model(model_name)
    if record is not stored:
        write_text(directory / RESULT_FILE, record.model_dump_json())
    if record is not stored or not (directory / REPORT_FILE).exists():
        write_report(directory, record)
    return open_result(directory, record)
