"""Reading a run's result.json, which may be damaged or come from someone else."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from brittle.core.errors import InputError
from brittle.schemas.attack import AttackRecord, ImageRunRecord
from brittle.schemas.audit import AuditRecord
from brittle.schemas.base import FORMAT_VERSION, RunRecord
from brittle.schemas.certification import CertificationRecord, SmoothingRecord
from brittle.schemas.comparison import ComparisonRecord
from brittle.schemas.corruptions import CorruptionsRecord
from brittle.schemas.dense_tasks import GradedFigures
from brittle.schemas.detection import DetectionRecord
from brittle.schemas.physical import PhysicalRecord
from brittle.schemas.rl import AdversaryRecord, CarrlRecord
from brittle.schemas.study import StudyRecord, TransferRecord
from brittle.schemas.training import TrainingRecord

RESULT_FILE, REPORT_FILE, SUMMARY_FILE = "result.json", "report.html", "summary.md"
# Where a training run keeps its final audit.
AUDIT_DIRECTORY = "audit"
RECORD_TYPES: dict[str, type[RunRecord]] = {
    "audit": AuditRecord,
    "attack": AttackRecord,
    "physical": PhysicalRecord,
    "certification": CertificationRecord,
    "smoothing": SmoothingRecord,
    "corruptions": CorruptionsRecord,
    "detection": DetectionRecord,
    "study": StudyRecord,
    "transfer-study": TransferRecord,
    "rl-carrl": CarrlRecord,
    "rl-adversary": AdversaryRecord,
    "training": TrainingRecord,
    "comparison": ComparisonRecord,
}

SchemaT = TypeVar("SchemaT", bound=BaseModel)


class _Header(BaseModel):
    format: int
    kind: str = "audit"


class ResultFile:
    """A directory's result.json, in a format that this version can read."""

    def __init__(self, directory: str | Path) -> None:
        self.path = Path(directory) / RESULT_FILE
        try:
            self.content = self.path.read_bytes()
        except (FileNotFoundError, NotADirectoryError):
            raise InputError(
                f"{directory} holds no {RESULT_FILE}: pass the output directory of a run, "
                "or repeat an interrupted run to finish it."
            ) from None
        except OSError as error:
            raise InputError(f"Cannot read {self.path} ({error.strerror}): check its permissions.") from None
        header = self.parse(_Header)
        if header.format > FORMAT_VERSION:
            raise InputError(
                f"{self.path} has format {header.format}, and this brittle reads format {FORMAT_VERSION}: "
                "upgrade brittle."
            )
        self.kind = header.kind

    def parse(self, schema: type[SchemaT]) -> SchemaT:
        try:
            return schema.model_validate_json(self.content)
        except ValidationError as error:
            first_error = error.errors()[0]
            field = ".".join(map(str, first_error["loc"]))
            raise self._make_corruption_error(
                f"{field}: {first_error['msg']}" if field else first_error["msg"]
            ) from None

    def load_record(self) -> RunRecord:
        """The record of any kind, checked for consistency."""
        if self.kind not in RECORD_TYPES:
            raise InputError(f"{self.path} is of the unknown kind {self.kind!r}: upgrade brittle.")
        record = self.parse(RECORD_TYPES[self.kind])
        if isinstance(record, ImageRunRecord) and (reason := next(_find_inconsistencies(record), None)):
            raise self._make_corruption_error(reason)
        return record

    def _make_corruption_error(self, reason: str) -> InputError:
        return InputError(
            f"{self.path} is damaged ({reason}): restore it, or run again into a new directory."
        )


def resolve_run_path(directory: Path, relative_path: str) -> Path:
    """A file of the run. Neither a stored path nor a link may lead out of its directory."""
    # Unlike Path.resolve before Python 3.13, realpath does not raise on a loop of links.
    path = Path(os.path.realpath(directory / relative_path)) if "\0" not in relative_path else None
    if path is None or not path.is_relative_to(directory.resolve()):
        raise InputError(
            f"{relative_path!r} leads outside {directory}: a run's files must lie in its own directory."
        )
    return path


def _find_inconsistencies(record: ImageRunRecord) -> Iterator[str]:
    """Inconsistencies that the schema's types cannot express."""
    per_image, model = record.per_image, record.model
    columns: dict[str, Any] = (
        {"success": record.success}
        if record.kind == "attack"
        else {"robust": record.robust, **{n.norm: n.broken_at for n in record.norms}}
    )
    columns, target = {**columns, **dict(per_image)}, record.settings.target
    if isinstance(target, list):
        columns["target"] = target
    for name, column in columns.items():
        if column is not None and len(column) != record.images:
            yield f"{name} has {len(column):,} entries for {record.images:,} images"
    if model.class_names is not None and len(model.class_names) != model.classes:
        yield f"there are {len(model.class_names):,} class names for {model.classes:,} classes"
    class_indices = {*per_image.label, *per_image.predicted, *per_image.adversarial_predicted}
    class_indices |= {
        *(target if isinstance(target, list) else [target]),
        *(e.predicted for e in record.examples),
    }
    if any(index is not None and not 0 <= index < model.classes for index in class_indices):
        yield "a class index is out of range"
    if any(not 0 <= example.row < record.images for example in record.examples):
        yield "an example's row is out of range"
    if record.reliable and any(check.status == "failed" for check in record.checks):
        yield "it is marked reliable although a check failed"
    yield from (
        _find_attack_inconsistencies(record)
        if record.kind == "attack"
        else _find_audit_inconsistencies(record)
    )


def _find_attack_inconsistencies(record: AttackRecord) -> Iterator[str]:
    per_image, eps = record.per_image, record.settings.eps
    if record.success != [distance is not None and distance >= 0 for distance in per_image.distance]:
        yield "success does not match the distances"
    success_count = sum(predicted is not None for predicted in per_image.adversarial_predicted)
    if not (success_count == record.broken <= record.attacked <= record.images > 0):
        yield "the counts of images do not match the per-image outcomes"
    robust_count = sum(
        correct and not success for correct, success in zip(per_image.correct, record.success, strict=True)
    )
    if (eps is None) != (record.attacked_accuracy is None) or (
        eps is not None and abs((record.attacked_accuracy or 0) * record.images - robust_count) > 0.5
    ):
        yield "attacked_accuracy does not match the per-image outcomes"


def _find_audit_inconsistencies(record: AuditRecord) -> Iterator[str]:
    if not record.images:
        return
    budgets = record.settings.budgets
    curves = [(norm.norm, len(norm.curve)) for norm in record.norms if norm.curve]
    if not curves or len(curves) != len(record.norms) or curves != [(b.norm, len(b.eps)) for b in budgets]:
        yield "the curves do not match the budgets"
    # For a random model the accuracy is an expected value, and the verdicts are majorities. So are
    # those over an image's pixels or objects.
    if (
        not (record.draws or isinstance(record.task, GradedFigures))
        and abs(record.get_figures().robust_accuracy * record.images - sum(record.robust)) > 0.5
    ):
        yield "robust_accuracy does not match the per-image verdicts"
