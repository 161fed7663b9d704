"""Every built-in detector on real digits: it detects oblivious attacks, and adaptive ones evade it."""

import json

import pytest
import torch

import brittle
from brittle.detectors import DETECTORS
from brittle.report import write_report

PER_IMAGE = [name for name, detector_class in DETECTORS.items() if detector_class.role != "sets"]
FLAGGING = [name for name, detector_class in DETECTORS.items() if detector_class.role == "flags"]


def test_all_selects_the_thirteen_built_in_detectors(full_result):
    assert [result.name for result in full_result.record.detectors] == list(DETECTORS)
    assert len(DETECTORS) == 13


@pytest.mark.parametrize("name", FLAGGING)
def test_detector_separates_some_zero_knowledge_attack_from_clean_images(full_result, name):
    # A 2×2 median also destroys clean digits of this size.
    min_auc = 0.6 if name == "feature-squeezing" else 0.8
    assert max(result.roc.auc for result in full_result[name].zero_knowledge) > min_auc


@pytest.mark.parametrize("name", FLAGGING)
def test_false_positive_rate_is_near_the_requested_rate(full_result, name):
    assert 0.005 < full_result[name].false_positive_rate < 0.11


@pytest.mark.parametrize("name", ["pca-reduction", "blur"])
def test_hardening_restores_predictions_and_rejects_nothing(full_result, name):
    strongest = full_result[name].zero_knowledge[-1]
    assert strongest.stopped > strongest.examples / 3
    assert (strongest.roc, full_result[name].false_positive_rate, full_result[name].threshold) == (
        None,
        None,
        None,
    )


def test_mmd_flags_fgsm_sets_and_not_clean_sets(full_result):
    flagged = {test.attack: test.flagged for test in full_result["mmd"].set_tests}
    assert flagged[None] < 0.2 < 0.8 < flagged["FGSM"]
    assert full_result["mmd"].perfect_knowledge is None


def test_extra_class_is_compared_with_its_own_classifier(full_result, digits):
    record, twin = full_result.record, full_result.detectors["extra-class"].twin
    worst = full_result["extra-class"].perfect_knowledge.worst
    data = [tensor[record.index] for tensor in digits.test]
    is_counted = torch.tensor([distance is not None for distance in worst.distances])
    undefended = brittle.min_distance(twin, data).distance[is_counted].mean().item()
    assert worst.ratio == pytest.approx(worst.mean_l2 / undefended, rel=0.02)
    original = torch.tensor(record.undefended)[is_counted].mean().item()
    (note,) = full_result["extra-class"].notes
    assert note.endswith(f"original model, it is {worst.mean_l2 / original:.2f}×.")
    assert full_result["blur"].notes == []


@pytest.mark.parametrize("name", PER_IMAGE)
def test_perfect_knowledge_attack_always_succeeds_and_keeps_the_nearer_example(full_result, name):
    perfect = full_result[name].perfect_knowledge
    assert perfect.worst.wins == perfect.generic.wins == perfect.images > 0
    assert perfect.purpose_made.wins >= 0.75 * perfect.images
    assert perfect.generic_over_purpose_made < 1.2
    columns = (attack.distances for attack in (perfect.worst, perfect.generic, perfect.purpose_made))
    for worst, *distances in zip(*columns, strict=True):
        assert worst == min(filter(None, distances), default=None)


def test_splits_partition_the_images(full_result, digits):
    splits = full_result.record.splits
    assert splits.fitting + splits.attacker == len(digits.train[0])
    assert splits.calibration + splits.test == len(digits.test[0])


def test_report_is_rebuilt_from_the_saved_result(full_result, tmp_path):
    page = (full_result.save(tmp_path) / "report.html").read_text()
    assert all(detector_class.title in page for detector_class in DETECTORS.values())
    assert page.count("ROC: examples flagged</h3>") == len(FLAGGING)
    assert write_report(tmp_path).read_text() == page
    assert sorted(file.stem for file in (tmp_path / "detectors").iterdir()) == sorted(DETECTORS)
    stored = json.loads((tmp_path / "result.json").read_text())
    stored["detectors"][0]["perfect_knowledge"]["worst"]["wins"] = 1000
    (tmp_path / "result.json").write_text(json.dumps(stored))
    with pytest.raises(brittle.InputError):
        write_report(tmp_path)


def test_confident_examples_transfer_best_and_model_and_rng_are_unchanged(digits):
    weights = {name: value.clone() for name, value in digits.model.state_dict().items()}
    digits.model.train()
    state = torch.get_rng_state()
    result = brittle.detect(
        digits.model, digits.test, "kernel-density", digits.train, limit=16, targeted=True
    )
    assert digits.model.training
    digits.model.eval()
    assert torch.get_rng_state().equal(state)
    assert all(value.equal(weights[name]) for name, value in digits.model.state_dict().items())
    first, *later = result["kernel-density"].limited_knowledge
    assert first.kappa == 0
    assert max(result.wins for result in later) >= first.wins + 4
    assert first.mean_l2 < later[0].mean_l2 < later[-1].mean_l2
