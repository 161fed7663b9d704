"""`brittle.check_gate`."""

import os
from dataclasses import dataclass
from xml.etree import ElementTree

from brittle.api.base_result import BaseResult
from brittle.core.errors import InputError
from brittle.core.formatting import truncate_name
from brittle.report import build_page
from brittle.report.blocks import Notice, Table
from brittle.report.files import load_gated_record
from brittle.report.gate import Gate, GateCheck
from brittle.report.markdown import MAX_TEXT_LENGTH, render_markdown
from brittle.report.outcomes import GatedRecord
from brittle.schemas.base import RunRecord

# A run's directory, or its result.
Run = str | os.PathLike[str] | BaseResult


@dataclass(frozen=True)
class GateResult:
    """Each check has a `name`, `passed` and a `finding`. The result is true if all passed."""

    record: RunRecord
    checks: list[GateCheck]

    @property
    def passed(self) -> bool:
        return all(check.passed for check in self.checks)

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        return "\n".join(f"{'Passed' if each.passed else 'FAILED'}: {each.finding}" for each in self.checks)

    def to_markdown(self) -> str:
        """Return the verdict, the checks with the failed ones first, and the run's summary."""
        verdict = Notice("plain", [], f"The gate {'passed' if self.passed else 'failed'}.")
        checks = sorted(self.checks, key=lambda check: check.passed)
        rows = [["✅ Passed" if check.passed else "❌ Failed", check.finding] for check in checks]
        return render_markdown(
            build_page(self.record), [verdict, Table(["Check", ""], rows, text_columns=[1])]
        )

    def to_junit(self) -> str:
        """Return JUnit XML with one test case for each check."""
        name = f"brittle.{self.record.kind}"
        counts = {
            "tests": str(len(self.checks)),
            "failures": str(sum(not each.passed for each in self.checks)),
        }
        root = ElementTree.Element("testsuites", counts)
        suite = ElementTree.SubElement(root, "testsuite", counts, name=name, errors="0", skipped="0")
        for check in self.checks:
            # XML cannot hold control characters, which this blanks.
            finding = truncate_name(check.finding, MAX_TEXT_LENGTH)
            case = ElementTree.SubElement(suite, "testcase", classname=name, name=truncate_name(check.name))
            if check.passed:
                ElementTree.SubElement(case, "system-out").text = finding
            else:
                ElementTree.SubElement(case, "failure", message=finding).text = finding
        ElementTree.indent(root)
        return ElementTree.tostring(root, "us-ascii", xml_declaration=True).decode() + "\n"


def check_gate(
    run: Run,
    *,
    fail_under: float | None = None,
    min_clean_accuracy: float | None = None,
    min_class_accuracy: float | None = None,
    baseline: Run | None = None,
) -> GateResult:
    """Check an audit or a corruptions run against release requirements. An unreliable run passes none.

    Args:
        run: A result, or its directory. A training run's directory stands for its final audit.
        fail_under: The lowest acceptable robust or corruption accuracy, from 0 to 1.
        min_clean_accuracy: The lowest acceptable clean accuracy.
        min_class_accuracy: The lowest acceptable robust or corruption accuracy of any class.
        baseline: An earlier run on the same images. A significant fall in any accuracy fails.
    """
    record = resolve_record(run)
    baseline_record = None if baseline is None else resolve_record(baseline)
    checks = Gate(fail_under, min_clean_accuracy, min_class_accuracy, baseline_record).check(record)
    is_quick_audit = record.kind == "audit" and record.settings.effort == "quick"
    if is_quick_audit and all(check.passed for check in checks):
        checks.append(
            GateCheck("Effort", False, "A quick audit cannot pass a gate: use the standard effort.")
        )
    return GateResult(record, checks)


def resolve_record(run: Run) -> GatedRecord:
    if isinstance(run, str | os.PathLike):
        return load_gated_record(run)
    # A training result holds its final audit.
    record = getattr(getattr(run, "audit", run), "record", None)
    if not isinstance(record, GatedRecord):
        raise InputError(
            f"A {type(run).__name__} cannot be gated or compared: pass the result or the directory of an "
            "audit, a corruptions run or a training run."
        )
    return record
