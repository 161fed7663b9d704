import pytest

from brittle.evaluation.audit.stages import STAGE_NAMES
from brittle.report import format_summary
from brittle.report.audit_summary import (
    build_metric_cards,
    format_attacks,
    format_headline,
    format_untried,
    list_caveats,
)
from brittle.report.stages import STAGE_DESCRIPTIONS, build_stage_cell
from brittle.schemas.audit import UntriedAttack
from brittle.schemas.base import Check


def format_one_line(record, **fields):
    return " ".join(format_summary(record.model_copy(update=fields)).split())


def test_headline_gives_both_accuracies_and_largest_radii(make_record):
    record = make_record(budgets={"linf": [1 / 255, 2 / 255], "l2": [0.5]})
    assert format_headline(record) == (
        "net.onnx is correct on 70.0% of 10 images, and on at most 40.0% "
        "when an attacker may perturb each by up to 2/255 in L∞ or 0.5 in L2."
    )
    assert [(metric.label, metric.value) for metric in build_metric_cards(record).breakdown] == [
        ("L∞ 1/255", "50.0%"),
        ("L∞ 2/255", "40.0%"),
        ("L2 0.5", "40.0%"),
    ]


def test_summary_has_intervals_threat_model_cost_and_caveats(make_record):
    text = format_one_line(make_record())
    assert "Robust accuracy 40.0% (95% interval 12.2% to 73.8%)" in text
    assert "1 min 15 s on cpu; 600 forward and 400 backward passes, 100 per image" in text
    for expected in ("White box", "Standard effort", "upper bound", "after any resizing and cropping"):
        assert expected in text


def test_unreliable_accuracy_always_has_warning_on_same_line(make_record):
    record = make_record(reliable=False, budgets={"linf": [1 / 255, 2 / 255]})
    assert "not reliable" in format_headline(record)
    assert "Robust accuracy Unknown" in format_one_line(record)
    text = format_summary(record)
    assert "Random search broke images" in text
    lines = [line for line in text.splitlines() if "40.0%" in line or "50.0%" in line]
    assert ["not reliable" in line for line in lines] == [True] * 3


def test_targeted_audit_counts_images_labelled_as_target(make_record):
    record = make_record(target=0, class_names=["cat", "dog", "fox"])
    assert "“cat”" in format_headline(record)
    assert "4 images: such images cannot be attacked" in list_caveats(record)[0]


def test_unlabelled_data_has_no_clean_accuracy(make_record):
    record = make_record("rrb", labelled=False)
    assert "correct" not in format_headline(record)
    assert "100%" not in format_summary(record)
    assert "no labels" in list_caveats(record)[0]


def test_caveats_appear_only_where_they_apply(make_record):
    assert list_caveats(make_record()) == []
    assert "after 10 of 50 images" in format_one_line(make_record(planned=50))
    assert "8-bit" in list_caveats(make_record(eight_bit=True))[0]


def test_audits_without_correct_robust_or_finished_images(make_record):
    assert "nothing to attack" in format_headline(make_record("www"))
    assert "and on none when" in format_headline(make_record("bbw"))
    assert "%" not in format_summary(make_record("", planned=10))


@pytest.mark.parametrize(
    ("effort", "access", "expected"),
    [
        ("quick", "gradients", "no escalation"),
        ("standard", "gradients", "escalated at signs of masking"),
        ("standard", "gradients", "PGD (3 steps) and targeted PGD (6, 16 and 20 steps"),
        ("thorough", "gradients", "restarts"),
        ("autoattack", "gradients", "APGD-CE, APGD-T, FAB-T and Square"),
        ("standard", "scores", "finite differences, then Square"),
        ("quick", "labels", "RayS, with only 6,250 of those queries"),
    ],
)
def test_attacks_are_named_by_effort_and_access(make_record, effort, access, expected):
    assert expected in format_attacks(make_record(effort=effort).model_copy(update={"access": access}))


def test_zero_radius_names_no_attack(make_record):
    record = make_record("rrrrrrrwww", budgets={"linf": [0.0]})
    assert format_headline(record) == (
        "net.onnx is correct on 70.0% of 10 images. At a radius of 0, nothing was attacked."
    )
    assert format_attacks(record).startswith("None")


def test_threat_model_states_effective_access(make_record):
    text = format_one_line(make_record(queries=5000, surrogates=["f"]), access="labels")
    assert "only the predicted label, with 5,000 queries" in text
    assert "1 surrogate model" in text
    assert "gradient" not in text


def test_random_model_reports_expected_values(make_record):
    text = format_one_line(make_record(), draws=64, robust_accuracy=0.3)
    assert "On average, net.onnx is correct on 70" in text
    assert "at most 30" in text
    assert "expected values, from up to 64 fresh samples" in text


def test_guarded_model_reports_false_positive_rate(make_record):
    text = format_one_line(make_record(), false_positive_rate=0.2)
    assert "False-positive rate 20" in text
    assert "rejects counts as neither correct nor robust" in text


def test_summary_names_adaptive_attacks_of_handled_checks(make_record):
    check = Check(name="Gradients", status="handled", finding="They were zero.", action="BPDA was used.")
    assert "They were zero. BPDA was used." in format_one_line(make_record(), checks=[check])


@pytest.mark.parametrize(
    ("effort", "fields", "expected"),
    [
        ("standard", {"name": "heats"}, "Targeted PGD, 6 steps, margin loss"),
        ("thorough", {"name": "heats"}, "Targeted PGD, 10 steps, margin loss"),
        ("standard", {"name": "joint ascent"}, "Joint PGD on classifier and detector"),
        ("autoattack", {"name": "APGD-CE"}, "APGD-CE"),
        ("standard", {"id": "short_pgd", "name": "targeted PGD, 7 steps"}, "Targeted PGD, 7 steps"),
    ],
)
def test_stages_have_attack_names_and_descriptions(make_record, effort, fields, expected):
    record = make_record(effort=effort)
    cell = build_stage_cell(record, record.stages[0].model_copy(update=fields))
    assert cell.text == expected
    assert cell.detail


def test_every_stage_has_a_description():
    assert STAGE_DESCRIPTIONS.keys() == STAGE_NAMES.keys()


@pytest.mark.parametrize(
    ("outcomes", "radii", "expected"),
    [
        ("rrbb", [0.1], "Of the unbroken images, the search skipped long PGD on 2"),
        (
            "bbbb",
            [0.1, 0.2],
            "Of the images that are unbroken at some radius, the search skipped long PGD on 2",
        ),
        ("bbbb", [0.1], None),
    ],
    ids=["one radius", "unbroken at a smaller radius", "all broken"],
)
def test_skipped_attacks_are_described_with_their_scope(make_record, outcomes, radii, expected):
    record = make_record(outcomes, budgets={"linf": radii})
    assert (
        format_untried(record.model_copy(update={"untried": [UntriedAttack(id="long_pgd", images=2)]}))
        == expected
    )
