"""A run's output directory: who may write it, and in what order, so that a crash at any point can be resumed.

A marker file says that a run is unfinished, and which run it is. It is written first and deleted last.
"""

import errno
import fnmatch
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, Literal

from filelock import FileLock, Timeout
from pydantic import ValidationError
from safetensors import SafetensorError

from brittle.core.errors import InputError, NonResumableError
from brittle.core.files import write_atomically
from brittle.runtime.shard_store import ShardKey, StoredShard, ValueT
from brittle.runtime.task import get_versions
from brittle.schemas.base import OTHER_OUTPUTS, RunFingerprint, RunRecord, Schema
from brittle.schemas.encoded_image import blank_images
from brittle.schemas.result_file import RECORD_TYPES, REPORT_FILE, RESULT_FILE, ResultFile, resolve_run_path

# The content of each file by its relative path: bytes, or a function that writes it.
Files = Mapping[str, bytes | Callable[[BinaryIO], object]]

SHARDS_DIRECTORY, LOCK_FILE = "shards", ".brittle.lock"
MARKER_FILE, TRAINING_MARKER_FILE = f"{SHARDS_DIRECTORY}/plan.json", "training.json"
CHECKPOINT_PATTERNS = tuple(
    f"{SHARDS_DIRECTORY}/{name}" for name in ("[0-9]*.safetensors", "shared.safetensors")
)
# Training keeps a snapshot in place of shards.
TRAINING_CHECKPOINT_PATTERNS = ("snapshot.safetensors",)
IMAGE_FILES = ("adversarial.npy", "examples/")
DISK_FULL_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class _OtherOutputsError(InputError):
    """The directory holds the same run, but of a model that has since changed its outputs."""


class _Marker(Schema):
    format: Literal[1]
    # Version 0.1.0 stored no `fingerprint`, and for training no `version`.
    version: str = "0.1.0"
    fingerprint: RunFingerprint | None = None


class RunDirectory:
    """The directory of the run with `fingerprint`. It replaces another run only with `overwrite`."""

    def __init__(
        self,
        path: str | os.PathLike[str],
        fingerprint: RunFingerprint,
        overwrite: bool = False,
        recheck: Callable[[Any], bool] = lambda record: True,
    ) -> None:
        """`recheck` tells whether a stored record of the same fingerprint still describes the model."""
        self._recheck = recheck
        # The last result.json that was read, with its record, and whether that passed `recheck`.
        self._loaded: tuple[bytes, RunRecord] | None = None
        self._is_rechecked: bool | None = None
        self.path, self._fingerprint, self._overwrite = Path(path).expanduser(), fingerprint, overwrite
        self.has_images = fingerprint.has_images
        is_training = fingerprint.kind == "training"
        self._marker = _Marker(format=1, version=get_versions()["brittle"], fingerprint=fingerprint)
        self._marker_path = self.path / (TRAINING_MARKER_FILE if is_training else MARKER_FILE)
        self._checkpoint_patterns = TRAINING_CHECKPOINT_PATTERNS if is_training else CHECKPOINT_PATTERNS

    @contextmanager
    def acquire_lock(self) -> Iterator[bool]:
        """Hold the directory for writing. Yields True, and takes no lock, if the run is already finished."""
        with self._wrap_os_error():
            is_finished = self._validate_contents()
        if is_finished:
            with suppress(OSError):
                self._delete_checkpoints()
            yield True
            return
        with self._wrap_os_error(only_disk_full=True), self._hold_lock():
            with self._wrap_os_error():
                # Again, because another run may have written here before the lock was acquired.
                is_finished = self._validate_contents()
                if not is_finished:
                    self._write_marker()
            try:
                yield is_finished
            except NonResumableError:
                # Otherwise the corrected run would need `overwrite`.
                self._delete_files([*self._checkpoint_patterns, MARKER_FILE])
                raise

    def holds_other_outputs(self) -> bool:
        """Whether the directory holds this run, but of a model whose outputs have since changed."""
        try:
            with self._wrap_os_error():
                self._validate_contents()
        except _OtherOutputsError:
            return True
        return False

    def load_record(self) -> RunRecord:
        """Return the record in result.json, which is validated again only if the file has changed."""
        file = ResultFile(self.path)
        if self._loaded is None or self._loaded[0] != file.content:
            self._loaded, self._is_rechecked = (file.content, file.load_record()), None
        return self._loaded[1]

    def load_shard(self, key: ShardKey, value_type: type[ValueT]) -> StoredShard[ValueT] | None:
        try:
            return StoredShard.from_bytes(self._get_shard_path(key).read_bytes(), value_type)
        except (FileNotFoundError, SafetensorError, KeyError, ValueError):
            return None

    def save_shard(self, key: ShardKey, shard: StoredShard[Any]) -> None:
        with write_atomically(self._get_shard_path(key)) as file:
            file.write(shard.to_bytes())

    def delete_results(self) -> None:
        """Delete the results of a partial or overwritten run."""
        if (self.path / RESULT_FILE).exists():
            patterns = RECORD_TYPES[ResultFile(self.path).kind].OUTPUT_PATTERNS
            # result.json first, so that it never describes other files than those beside it.
            self._delete_files([RESULT_FILE, REPORT_FILE, *patterns])

    def write_results(self, record: RunRecord, files: Files, write_report: Callable[[Path], object]) -> None:
        """Write the results. Any earlier ones stay whole until now, since the run may be reading them."""
        self.delete_results()
        if not self.has_images:
            examples: dict[str, Any] = {"examples": []} if hasattr(record, "examples") else {}
            record = blank_images(record).model_copy(update={"has_images": False, **examples})
            files = {name: content for name, content in files.items() if not name.startswith(IMAGE_FILES)}
        for name, content in {**files, RESULT_FILE: record.model_dump_json().encode()}.items():
            (path := resolve_run_path(self.path, name)).parent.mkdir(parents=True, exist_ok=True)
            with write_atomically(path) as file:
                file.write(content) if isinstance(content, bytes) else content(file)
        write_report(self.path)
        if record.complete:
            self._marker_path.unlink()
            self._delete_checkpoints()

    def _validate_contents(self) -> bool:
        """Raise unless this run may use the directory. Returns whether it is finished there."""
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"{self.path} is a file: pass a directory for the results.")
        kinds = []
        if marker := self._read_marker():
            if self._is_own(marker):
                return False
            difference: str | None = (
                f"an unfinished run of brittle {marker.version}, which only that version resumes"
            )
            if marker.fingerprint and marker.version == self._marker.version:
                difference = self._fingerprint.describe_difference(marker.fingerprint)
            kind = "audit" if (self.path / MARKER_FILE).exists() else "training"
            kinds.append(marker.fingerprint.kind if marker.fingerprint else kind)
            self._validate_replaceable(kinds[0], difference)
        if (self.path / RESULT_FILE).exists():
            try:
                record = self.load_record()
            except InputError:
                raise self._make_foreign_file_error(RESULT_FILE) from None
            difference = self._fingerprint.describe_difference(
                record.get_fingerprint().with_images(record.has_images)
            )
            if not (difference or self._overwrite or self._is_current(record)):
                difference = OTHER_OUTPUTS
            if difference is None and record.complete and not self._overwrite:
                return True
            self._validate_replaceable(record.kind, difference)
            kinds.append(record.kind)
        owned_names = {name for kind in kinds for name in _get_output_names(kind)}
        entries = sorted(os.listdir(self.path)) if self.path.exists() else []  # noqa: PTH208
        for pattern in _get_output_names(self._fingerprint.kind):
            if pattern not in owned_names and (taken := fnmatch.filter(entries, pattern)):
                raise self._make_foreign_file_error(taken[0])
        # A run that is killed at once can leave shards/ with nothing but a temporary file.
        shards = self.path / SHARDS_DIRECTORY
        if not kinds and (shards.is_file() or any(shards.glob("[!.]*"))):
            raise self._make_foreign_file_error(SHARDS_DIRECTORY)
        return False

    def _is_current(self, record: RunRecord) -> bool:
        """`recheck`, once for each record, since it runs the model on every image."""
        if self._is_rechecked is None:
            self._is_rechecked = self._recheck(record)
        return self._is_rechecked

    def _is_own(self, marker: _Marker | None) -> bool:
        stored = marker and marker.version == self._marker.version and marker.fingerprint
        return bool(stored and not self._fingerprint.describe_difference(stored))

    def _validate_replaceable(self, kind: str, difference: str | None) -> None:
        if kind == "training" != self._fingerprint.kind:
            raise InputError(f"{self.path} holds a training run and its model: choose another directory.")
        if difference and not self._overwrite:
            raise (_OtherOutputsError if difference == OTHER_OUTPUTS else InputError)(
                f"{self.path} holds {difference}: choose another directory, "
                "or pass `overwrite=True` to replace it."
            )

    def _read_marker(self) -> _Marker | None:
        for name in (MARKER_FILE, TRAINING_MARKER_FILE):
            if (self.path / name).is_file():
                try:
                    return _Marker.model_validate_json((self.path / name).read_bytes())
                except ValidationError:
                    if self.path / name == self._marker_path:
                        raise self._make_foreign_file_error(name) from None
        return None

    def _write_marker(self) -> None:
        self._delete_files(f".{name}.*.tmp" for name in _get_output_names(self._fingerprint.kind))
        if not self._is_own(self._read_marker()):
            # Before the marker, so that another run's checkpoints are never taken for this one's.
            self._delete_files([*self._checkpoint_patterns, *CHECKPOINT_PATTERNS, MARKER_FILE])
            self._marker_path.parent.mkdir(exist_ok=True)
            with write_atomically(self._marker_path) as file:
                file.write(self._marker.model_dump_json().encode())

    @contextmanager
    def _hold_lock(self) -> Iterator[None]:
        """The operating system holds the lock, so it is released however its process ends."""
        lock = FileLock(self.path / LOCK_FILE)
        with self._wrap_os_error():
            created = [directory for directory in (self.path, *self.path.parents) if not directory.exists()]
            self.path.mkdir(parents=True, exist_ok=True)
            try:
                lock.acquire(blocking=False)
            except Timeout:
                raise InputError(
                    f"Another run is writing {self.path}: wait for it, or choose another directory."
                ) from None
            entries = {*self.path.iterdir(), self._marker_path, self.path / SHARDS_DIRECTORY}
            is_new_run = not self._marker_path.exists()
        try:
            yield
        finally:
            with suppress(OSError):
                # Leave nothing behind of a run that stored nothing.
                has_checkpoints = any(any(self.path.glob(pattern)) for pattern in self._checkpoint_patterns)
                if is_new_run and not has_checkpoints and entries == {*entries, *self.path.iterdir()}:
                    self._marker_path.unlink(missing_ok=True)
                    self._delete_checkpoints()
                if not self._marker_path.exists():
                    (self.path / LOCK_FILE).unlink()
                    for directory in created:
                        directory.rmdir()
            lock.release()

    def _delete_checkpoints(self) -> None:
        temporary = [
            f"{SHARDS_DIRECTORY}/.*.tmp",
            *(f".{name}.*.tmp" for name in TRAINING_CHECKPOINT_PATTERNS),
        ]
        self._delete_files([*self._checkpoint_patterns, *temporary])

    def _delete_files(self, patterns: Iterable[str]) -> None:
        """Delete the files that match, and the subdirectories that this leaves empty."""
        for pattern in patterns:
            for path in self.path.glob(pattern):
                # Not through a link to a directory elsewhere.
                if path.parent.resolve().is_relative_to(self.path.resolve()):
                    path.unlink()
            for parent in Path(pattern).parents[:-1]:
                with suppress(OSError):
                    (self.path / parent).rmdir()

    def _get_shard_path(self, key: ShardKey) -> Path:
        return self.path / SHARDS_DIRECTORY / f"{key:0>6}.safetensors"

    def _make_foreign_file_error(self, name: str) -> InputError:
        return InputError(f"{self.path / name} exists and is not part of this run: choose another directory.")

    @contextmanager
    def _wrap_os_error(self, only_disk_full: bool = False) -> Iterator[None]:
        """While the task runs, other errors than a full disk may be the model's own."""
        try:
            yield
        except OSError as error:
            is_disk_full = error.errno in DISK_FULL_ERRORS
            if only_disk_full and not is_disk_full:
                raise
            hint = (
                "free some space, then repeat the run to resume"
                if is_disk_full
                else "choose another directory"
            )
            raise InputError(f"Cannot write to {self.path} ({error.strerror}): {hint}.") from error


def _get_output_names(kind: str) -> list[str]:
    """Globs of the entries that a run of `kind` creates in its directory."""
    patterns = RECORD_TYPES[kind].OUTPUT_PATTERNS + (
        TRAINING_CHECKPOINT_PATTERNS if kind == "training" else ()
    )
    return [RESULT_FILE, REPORT_FILE, *dict.fromkeys(pattern.partition("/")[0] for pattern in patterns)]
