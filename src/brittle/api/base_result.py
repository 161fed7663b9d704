"""The base class of every result, `load_result`, and the RL result, which opens without the extra `rl`."""

import os
from functools import cached_property
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar

from brittle.report import format_summary, format_summary_html, write_report
from brittle.schemas.base import RunRecord
from brittle.schemas.result_file import ResultFile, resolve_run_path

# Comparing and gating stored runs must not wait for PyTorch's import.
if TYPE_CHECKING:
    from torch import nn

    from brittle.runtime.run_directory import Files, RunDirectory

RecordT = TypeVar("RecordT", bound=RunRecord)
# The result class of each kind that has its own, by name, since most of them import a large package.
RESULT_TYPES = {
    "audit": "brittle.api.result:Result",
    "attack": "brittle.api.attack_result:AttackResult",
    "physical": "brittle.api.physical_result:PhysicalResult",
    "certification": "brittle.api.certify:CertifyResult",
    "smoothing": "brittle.api.certify:SmoothingResult",
    "corruptions": "brittle.api.corruptions:CorruptionsResult",
    "detection": "brittle.api.detect:DetectionResult",
    "study": "brittle.api.study:StudyResult",
    "transfer-study": "brittle.api.study:TransferResult",
    "rl-carrl": "brittle.api.base_result:RLResult",
    "rl-adversary": "brittle.api.base_result:RLResult",
    "training": "brittle.api.training_run:TrainingResult",
}


class BaseResult(Generic[RecordT]):
    """`record` holds everything that result.json does. `folder` is the run's directory, if it has one."""

    folder: Path | None = None

    def __init__(self, record: RecordT) -> None:
        self.record = record

    @classmethod
    def load(cls, directory: Path, record: RecordT) -> Self:
        """The result that is stored in `directory`."""
        return cls(record)

    @property
    def complete(self) -> bool:
        """False when a time limit stopped the run."""
        return self.record.complete

    @property
    def metrics(self) -> dict[str, float]:
        """The headline figures as a flat dictionary, for experiment trackers."""
        return self.record.metrics

    def get_files(self) -> "Files":
        """The files to write beside result.json and the report."""
        if (directory := self.folder) is None:
            return {}
        paths = [path for pattern in self.record.OUTPUT_PATTERNS for path in directory.glob(pattern)]
        names = [path.relative_to(directory).as_posix() for path in paths]
        return {name: resolve_run_path(directory, name).read_bytes() for name in names}

    def save(
        self, folder: str | os.PathLike[str], overwrite: bool = False, include_images: bool = True
    ) -> Path:
        """Write the run directory. One that holds another run is replaced only with `overwrite`.

        Without `include_images`, it gets no pictures and no adversarial.npy.
        """
        from brittle.runtime.run_directory import RunDirectory

        fingerprint = self.record.get_fingerprint().with_images(include_images and self.record.has_images)
        directory = RunDirectory(folder, fingerprint, overwrite)
        with directory.acquire_lock() as is_finished:
            if not is_finished:
                self.write(directory)
        return directory.path

    def write(self, directory: "RunDirectory") -> None:
        """Write into a directory whose lock is held."""
        # `get_files` first, since it may complete the record.
        files = self.get_files()
        directory.write_results(self.record, files, write_report)

    def attach(self, directory: Path) -> Self:
        """This result, now that it is written to `directory` and the run's shards are gone."""
        self.folder = directory
        return self

    def __str__(self) -> str:
        return format_summary(self.record)

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        return format_summary_html(self.record)


def load_result(folder: str | os.PathLike[str]) -> Any:
    """Open the result of any kind that is saved in `folder`."""
    directory = Path(folder).expanduser()
    return open_result(directory, ResultFile(directory).load_record())


def open_result(directory: Path, record: RunRecord) -> Any:
    """Build the result of `record`, whose other files are in `directory`."""
    result_type = resolve_name(RESULT_TYPES[record.kind]) if record.kind in RESULT_TYPES else BaseResult
    result = result_type.load(directory, record)
    result.folder = directory
    return result


class RLResult(BaseResult[RecordT]):
    def __init__(self, record: RecordT, policy_files: dict[str, bytes]) -> None:
        super().__init__(record)
        self._policy_files = policy_files

    @classmethod
    def load(cls, directory: Path, record: RecordT) -> Self:
        paths = [path for pattern in record.OUTPUT_PATTERNS for path in sorted(directory.glob(pattern))]
        return cls(record, {path.stem: resolve_run_path(directory, path.name).read_bytes() for path in paths})

    @cached_property
    def policies(self) -> dict[str, "nn.Sequential"]:
        """The trained networks, by the stems of their file names."""
        from brittle.rl.policy_files import deserialize_policy

        return {name: deserialize_policy(content) for name, content in self._policy_files.items()}

    def get_files(self) -> dict[str, bytes]:
        return {f"{name}.safetensors": content for name, content in self._policy_files.items()}
