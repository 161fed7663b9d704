"""`brittle detect`, `brittle.detect` and `brittle.detectors.fit`, through their public interfaces."""

import json
import shlex

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import brittle
from brittle.cli.app import run
from brittle.detectors import fit, save

MODEL = "net.py:build test.npz --weights weights.safetensors"


@pytest.fixture
def run_command(digits, short_attacks, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "net.py").write_text(
        digits.source + "\ndef mean_pixel(images):\n    return images.mean((1, 2, 3))\n"
    )
    save_file(digits.model.state_dict(), "weights.safetensors")
    for name, (x, y) in (("train", digits.train), ("test", digits.test)):
        np.savez(name, x=x.numpy(), y=y.numpy())
    return lambda line: (run(shlex.split(line)), *capsys.readouterr())


def test_command_fits_on_a_named_layer_beside_a_custom_detector_and_saves(run_command, tmp_path):
    status, stdout, _ = run_command(
        f"detect {MODEL} --train train.npz --detector mahalanobis --detector net.py:mean_pixel --layer 2 "
        "--limit 4 --no-transfer --out run --json"
    )
    fitted, custom = json.loads(stdout)["detectors"]
    assert (status, fitted["layers"], custom["name"]) == (0, ["2"], "mean_pixel")
    assert [file.name for file in (tmp_path / "run/detectors").iterdir()] == ["mahalanobis.safetensors"]
    _, stdout, _ = run_command(
        f"detect {MODEL} --detector run/detectors/mahalanobis.safetensors --limit 4 --json"
    )
    assert json.loads(stdout)["detectors"][0]["zero_knowledge"][-1] == fitted["zero_knowledge"][-1]


@pytest.mark.parametrize("name", ["extra-class", "kernel-density"])
def test_saved_detector_guards_an_audit(run_command, full_result, digits, name):
    detector = full_result.detectors[name]
    save(detector, "saved.safetensors")
    _, stdout, _ = run_command(
        f"audit {MODEL} --eps 0.5 --effort quick --limit 30 --detector saved.safetensors --json"
    )
    (x, y), record = (tensor[:30] for tensor in digits.test), json.loads(stdout)
    rejected = detector(x) > detector.threshold
    assert record["false_positive_rate"] == pytest.approx(rejected.float().mean().item())
    is_correct = detector.classify(x).argmax(1) == y
    assert record["clean_accuracy"] == pytest.approx((is_correct & ~rejected).float().mean().item())
    assert record["robust_accuracy"] < 0.3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--detector lid", "pass --train"),
        ("--detector lidd --train train.npz", "did you mean 'lid'"),
        ("--detector lid --train test.npz", "Only 0 training images"),
        ("--detector lid --train train.npz --layer relu9", "Unknown layer"),
        ("--detector blur --train train.npz --layer relu1", "omit --layer"),
        ("--detector net.py:mean_pixel --fpr 5", "at most 0.5"),
        ("--detector net.py:mean_pixel --fpr 0.001", "at least 999 calibration images"),
        ("--detector net.py:mean_pixel --eps 8", "did you mean 8/255"),
        ("--detector net.py:mean_pixel --substitute net.py:build", "pass --train"),
        ("--detector net.py:mean_pixel --defence noise:0.1", "is stochastic"),
        ("--detector weights.safetensors", "not a saved detector"),
    ],
)
def test_invalid_options_are_rejected(run_command, tmp_path, options, message):
    status, _, stderr = run_command(f"detect {MODEL} {options} --out run")
    assert status == 2
    assert message in stderr
    assert not (tmp_path / "run").exists()


def test_dropout_detector_rejects_a_network_without_dropout(digits):
    without_dropout = nn.Sequential(*(layer for layer in digits.model if not isinstance(layer, nn.Dropout)))
    with pytest.raises(brittle.InputError, match="needs a network trained with dropout"):
        brittle.detect(without_dropout, digits.test, "dropout", digits.train)


def test_fit_accepts_a_function_that_returns_probabilities(digits):
    def model(images):
        return digits.model(images).softmax(1)

    detector = fit("kernel_density", model, digits.train, digits.test, fpr=0.1)
    guarded, x = detector.protected(), digits.test[0]
    assert (guarded.score(x) > guarded.threshold).sum() == int(0.1 * (len(x) + 1)) - 1
    assert guarded(x).equal(model(x))
    with pytest.raises(brittle.InputError, match="fitted on 1×8×8"):
        detector(torch.zeros(1, 1, 9, 9))


def test_fitted_detector_is_not_tested_on_images_that_it_has_seen(digits, short_attacks, tmp_path):
    x, y = digits.test
    file = save(
        fit("input-pca", digits.model, digits.train, (x[:300], y[:300])), tmp_path / "pca.safetensors"
    )
    record = brittle.detect(digits.model, digits.test, file, limit=4).record
    assert min(record.index) >= 300
    assert record.splits.test < len(x) - 300
    assert "keeps its stored threshold" in record.detectors[0].notes[0]
    with pytest.raises(brittle.InputError, match="No test image remains"):
        brittle.detect(digits.model, digits.train, file, limit=4)


def test_summary_points_out_a_score_with_the_wrong_sign(digits):
    def confidence(images):
        return digits.model(images).softmax(1).amax(1)

    assert "try negating the score" in repr(
        brittle.detect(digits.model, digits.test, confidence, limit=8)
    ).replace("\n", " ")
