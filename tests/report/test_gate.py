"""Gates, comparisons on shared radii and Markdown summaries, on records with known values."""

import itertools
from xml.etree import ElementTree

import numpy as np
import pytest
from markdown_it import MarkdownIt

import brittle
from brittle.api.base_result import BaseResult
from brittle.core.statistics import compute_paired_p_value
from brittle.report import write_report

MARKUP = "<img src=x> **a** [b](http://127.0.0.1) | `c` @team #1 www.example\n# d\x00"


def list_failures(result):
    return [check.name for check in result.checks if not check.passed]


def test_thresholds_hold_at_exactly_the_measured_values(make_run):
    # Classes 0, 1 and 2 have 3, 2 and 1 robust images of 4, and 9 of 12 images are correct.
    run = make_run("rrrrrbrbbwww")
    exact = {"fail_under": 6 / 12, "min_clean_accuracy": 9 / 12, "min_class_accuracy": 1 / 4}
    assert brittle.check_gate(run, **exact)
    names = ["Robust accuracy", "Clean accuracy", "Robust accuracy of each class"]
    for (option, value), name in zip(exact.items(), names, strict=True):
        result = brittle.check_gate(run, **exact | {option: value + 0.001})
        assert not result
        assert list_failures(result) == [name]


def test_class_check_names_every_failing_class_and_those_without_images(make_run):
    run = make_run("rbb", classes=4, class_names=["cat", "dog", "fox", "owl"])
    assert brittle.check_gate(run, min_class_accuracy=0.5).checks[1].finding == (
        "Robust accuracy of the worst class, dog (1 image), is 0%, under 50%. "
        "Also under it: fox (1 image). Not checked: 1 class without images."
    )


@pytest.mark.parametrize(("lost_count", "passed"), [(0, True), (6, True), (7, False)])
def test_baseline_fails_only_on_a_significant_fall(make_run, lost_count, passed):
    """Holm's method doubles the smaller of two p-values: 4 / 2**6 is above 0.05, and 4 / 2**7 below."""
    baseline = make_run("r" * 20, directory="baseline")
    run = make_run("b" * lost_count + "r" * (20 - lost_count))
    assert brittle.check_gate(run, baseline=baseline).passed == passed
    assert brittle.check_gate(baseline, baseline=run)


def test_baseline_catches_a_fall_in_clean_accuracy_alone(make_run):
    baseline, run = make_run("r" * 10 + "b" * 10, directory="baseline"), make_run("r" * 10 + "w" * 10)
    assert list_failures(brittle.check_gate(run, baseline=baseline)) == ["No regression: Clean accuracy"]


def test_runs_are_compared_on_the_radii_that_they_share(make_run):
    # The ten broken images fall alternately at 1/255 and at 4/255.
    curve = make_run("b" * 10 + "r" * 10, budgets={"linf": [1 / 255, 4 / 255]}, model="curve")
    point = make_run(
        "b" * 8 + "r" * 12, budgets={"linf": [1 / 255], "l2": [0.5]}, model="point", directory="b"
    )
    result = brittle.compare([point, curve])
    assert [(run.name, run.robust_accuracy) for run in result.record.runs] == [
        ("curve", 0.75),
        ("point", 0.6),
    ]
    assert (result.record.pairs[0].only_first, result.record.pairs[0].only_second) == (4, 1)
    assert result.record.threat_model["Budget"].count("/255") == 1
    assert result.metrics["robust_accuracy/curve"] == 0.75
    assert "from 60.00% to 75.00%" in brittle.check_gate(curve, baseline=point).checks[-1].finding


def test_a_shared_radius_of_zero_is_not_enough(make_run):
    runs = [make_run("rrb", budgets={"linf": [0, eps]}, directory=str(eps)) for eps in (0.1, 0.2)]
    with pytest.raises(brittle.InputError, match="budgets differ"):
        brittle.compare(runs)


def test_results_in_memory_are_compared_under_given_names(make_record, tmp_path):
    runs = {name: BaseResult(make_record(name)) for name in ("rbb", "rrb")}
    result = brittle.compare(runs)
    assert [run.name for run in result.record.runs] == ["rrb", "rbb"]
    assert brittle.load_result(result.save(tmp_path / "out")).record == result.record


def test_doubtful_runs_pass_no_gate(make_run):
    baseline = make_run("r" * 10, directory="baseline")
    unreliable = make_run("r" * 10, reliable=False, directory="unreliable")
    partial = make_run("r" * 10, planned=20, directory="partial")
    assert list_failures(brittle.check_gate(unreliable, fail_under=0)) == ["Reliable result"]
    assert list_failures(brittle.check_gate(make_run("r" * 10, effort="quick"), fail_under=0)) == ["Effort"]
    options = {"min_clean_accuracy": 0.9, "min_class_accuracy": 0, "baseline": baseline}
    assert len(list_failures(brittle.check_gate(partial, **options))) == 3
    for run, reason in [(unreliable, "not reliable"), (partial, "unfinished")]:
        with pytest.raises(brittle.InputError, match=reason):
            brittle.check_gate(baseline, baseline=run)


@pytest.mark.parametrize("option", ["min_clean_accuracy", "min_class_accuracy"])
def test_accuracy_without_labels_is_refused(make_run, option):
    with pytest.raises(brittle.InputError, match="labelled data"):
        brittle.check_gate(make_run("rrb", labelled=False), **{option: 0.5})


def test_sign_flip_test_matches_enumeration():
    differences = np.array([3, 2, 2, 1, 1, 1, -1, -2, 0, 4]) / 75
    sums = np.abs(np.array(list(itertools.product([-1, 1], repeat=10))) @ differences)
    expected = np.mean(sums >= differences.sum() - 1e-9)
    assert compute_paired_p_value(differences) == pytest.approx(expected, abs=0.01)
    assert compute_paired_p_value(np.zeros(3)) == 1


def test_user_text_stays_text_in_markdown_and_junit(make_run):
    result = brittle.check_gate(
        make_run("brr", model=MARKUP, class_names=[MARKUP, "b", "c"]), min_class_accuracy=1
    )
    tokens = MarkdownIt("commonmark").enable("table").parse(result.to_markdown())
    inline_types = {child.type for token in tokens for child in token.children or []}
    assert inline_types == {"text", "strong_open", "strong_close"}
    assert sum(token.type == "heading_open" for token in tokens) == 1
    assert not any(text in result.to_markdown() for text in ("@team", "#1", "://", "www.e"))
    suite = ElementTree.fromstring(result.to_junit())[0]
    assert (suite.get("tests"), suite.get("failures")) == ("2", "1")
    assert "<img src=x> **a**" in suite[1].find("failure").get("message")


def test_summary_written_by_the_user_is_kept(make_run):
    summary = (run := make_run()) / "summary.md"
    write_report(run)
    assert "| Robust accuracy | 40.0% |" in summary.read_text(encoding="utf-8")
    assert summary.read_text(encoding="utf-8").splitlines()[1] == "### brittle: Audit of net.onnx"
    summary.write_text("My notes")
    write_report(run)
    assert summary.read_text() == "My notes"


def test_random_model_is_gated_on_its_rates_rather_than_its_majorities(make_record):
    def build_run(rate):
        record = make_record("r" * 12)
        per_image = record.per_image.model_copy(update={"expected_accuracy": rate and [rate] * 12})
        update = {"draws": 64, "robust_accuracy": rate or 0.9, "per_image": per_image}
        return BaseResult(record.model_copy(update=update))

    result = brittle.check_gate(build_run(0.6), min_class_accuracy=0.7, baseline=build_run(0.9))
    assert list_failures(result) == ["Robust accuracy of each class", "No regression: Robust accuracy"]
    # Version 0.1 stored only the majorities.
    assert brittle.check_gate(build_run(0.9), baseline=build_run(None))
    with pytest.raises(brittle.InputError, match="audit again"):
        brittle.check_gate(build_run(None), min_class_accuracy=0.7)


def test_metrics_are_flat_and_withhold_unreliable_figures(make_record):
    shared = {"images": 10, "clean_accuracy": 0.7, "complete": 1}
    assert make_record(budgets={"linf": [0.25]}).metrics == shared | {
        "robust_accuracy": 0.4,
        "robust_accuracy/linf_0.25": 0.4,
        "reliable": 1,
    }
    assert make_record(reliable=False).metrics == shared | {"reliable": 0}
