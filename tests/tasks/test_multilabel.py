"""Multi-label audits of a linear model, against closed-form answers."""

import csv
import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.special import expit
from torch import nn
from torch.utils.data import DataLoader

import brittle
from brittle.cli.app import run
from brittle.core.errors import InputError
from brittle.core.spec import ModelSpec
from brittle.data.tags import list_tag_names, load_tagged_source
from brittle.models.onnx.export import export_onnx
from brittle.report.gate import Gate
from brittle.runtime import context

EPS = 0.008
NAMES = ["cat", "dog", "traffic light", "bird", "car", "boat"]


@pytest.fixture
def tags(linear_model, images):
    tags = linear_model(images) > 0
    tags[::7, 2] ^= True
    return tags


def find_wrong_labels(model, x, tags, eps, dual_order=1, logit_thresholds=0.0):
    margins = (model(x) - logit_thresholds) * (2 * tags.float() - 1)
    return margins < eps * torch.linalg.vector_norm(model[1].weight, dual_order, dim=1)


def assert_rates_equal(rates, is_wrong, tags):
    for actual, mask in ((rates.hiding_rate, tags), (rates.adding_rate, ~tags)):
        assert actual == pytest.approx(((is_wrong & mask).sum(0) / mask.sum(0)).tolist())


@pytest.mark.parametrize(
    ("norm", "dual_order", "radii"), [("linf", 1, [0.003, EPS, 0.05]), ("l2", 2, [0.05])]
)
def test_verdicts_and_label_rates_are_exact(linear_model, images, tags, norm, dual_order, radii):
    result = brittle.audit(linear_model, (images, tags), radii, norm)
    assert result.record.settings.task == "multilabel"
    assert result.reliable
    assert result.clean_accuracy == pytest.approx(34 / 40)
    assert_rates_equal(result.task.clean, find_wrong_labels(linear_model, images, tags, 0), tags)
    for eps, rates in zip(radii, result.task.curve, strict=True):
        is_wrong = find_wrong_labels(linear_model, images, tags, eps, dual_order)
        assert_rates_equal(rates, is_wrong, tags)
        assert result.curves[norm][eps] == pytest.approx(float((~is_wrong.any(1)).float().mean()))
    assert result.robust.equal(~is_wrong.any(1))
    assert ((linear_model(result.adversarial) > 0) == tags).all(1).equal(result.robust)


def test_target_and_thresholds_select_what_counts(linear_model, images, tags):
    model, thresholds = brittle.load_model(linear_model, classes=NAMES), [0.5, 0.7, 0.5, 0.2, 0.5, 0.5]
    result = brittle.audit(model, (images, tags), EPS, target="dog,bird", threshold=thresholds)
    logits = torch.tensor(thresholds).logit()
    is_wrong = find_wrong_labels(linear_model, images, tags, EPS, 1, logits)[:, [1, 3]]
    assert result.task.labels == ["dog", "bird"]
    assert result.robust.equal(~is_wrong.any(1))
    assert_rates_equal(result.task.robust, is_wrong, tags[:, [1, 3]])


@pytest.mark.parametrize(
    ("wrap", "access"),
    [
        (lambda model: lambda x: (200 * model(x)).sigmoid(), "gradients"),
        (lambda model: lambda x: model((x * 255).round() / 255), "gradients"),
        (lambda model: lambda x: expit(model(x).numpy()), "scores"),
    ],
    ids=["saturated", "rounded", "numpy"],
)
def test_hidden_gradients_do_not_look_robust(linear_model, images, tags, wrap, access):
    x, tags, eps = images[:16], tags[:16], 2 / 255
    result = brittle.audit(wrap(linear_model), (x, tags), eps, access=access, queries=600)
    is_wrong = find_wrong_labels(linear_model, x, tags, eps)
    assert result.robust.equal(~is_wrong.any(1))
    assert_rates_equal(result.task.robust, is_wrong, tags)


@pytest.mark.parametrize("mask_logits", [lambda z: (200 * z).tanh(), torch.sign], ids=["tanh", "sign"])
def test_saturated_label_beside_robust_ones_is_not_reliable(linear_model, images, mask_logits):
    def predict_tags(x):
        fragile = (x.flatten(1) * linear_model[1].weight[0]).sum(1, keepdim=True) + linear_model[1].bias[0]
        return torch.cat([20 * mask_logits(fragile), 10 + x.mean((2, 3))], 1)

    result = brittle.audit(predict_tags, (images, predict_tags(images) > 0), 0.05, effort="quick")
    is_fragile = linear_model(images)[:, 0].abs() < 0.05 * linear_model[1].weight[0].abs().sum()
    assert (result.robust & is_fragile).any()
    assert {check.id: check.status for check in result.record.checks}["saturation"] == "failed"
    assert not result.reliable


def test_unlabelled_images_keep_their_predictions(linear_model, images):
    result = brittle.audit(linear_model, images, EPS, task="multilabel", effort="quick")
    assert not result.record.data.labelled
    assert result.robust.equal(~find_wrong_labels(linear_model, images, linear_model(images) > 0, EPS).any(1))


@pytest.mark.parametrize(
    ("labels", "expected"),
    [(torch.ones(2, 3), ["0", "1", "2"]), ([[3], [0, 3]], ["0", "1", "2", "3"]), (["b; a", "a"], ["a", "b"])],
    ids=["flags", "indices", "names"],
)
def test_new_network_gets_one_output_per_tag(images, labels, expected):
    tagged = load_tagged_source((images[:2], labels))
    assert list_tag_names(tagged, tagged.source.load_images(ModelSpec())) == expected


def test_permuted_labels_are_not_reliable(linear_model, images, tags):
    assert not brittle.audit(linear_model, (images, ~tags), 0).reliable


def test_task_is_inferred_from_the_config(linear_model, images):
    linear_model.config = SimpleNamespace(problem_type="multi_label_classification", num_labels=6)
    assert brittle.audit(linear_model, images, 0).record.settings.task == "multilabel"


def test_stopped_run_resumes_to_the_same_figures(linear_model, images, tags, tmp_path, monkeypatch):
    monkeypatch.setattr(context, "get_max_shard_size", lambda shape: 14)
    arguments = (linear_model, (images, tags), EPS)
    assert brittle.audit(*arguments, out=tmp_path, time_limit=1e-9).task is None
    result = brittle.audit(*arguments, out=tmp_path)
    assert_rates_equal(result.task.robust, find_wrong_labels(linear_model, images, tags, EPS), tags)
    assert brittle.audit(*arguments, out=tmp_path).record.provenance == result.record.provenance
    assert "Robustness by label" in (tmp_path / "report.html").read_text(encoding="utf-8")
    for example in result.record.examples:
        png = torch.tensor(np.array(Image.open(tmp_path / example.png))).permute(2, 0, 1)[None] / 255
        assert not (linear_model(png)[0] > 0).equal(tags[example.row])
    with pytest.raises(InputError, match="differs in `threshold`"):
        brittle.audit(*arguments, out=tmp_path, threshold=0.6)


def test_gate_checks_each_label_and_a_baseline(linear_model, images, tags):
    result = brittle.audit(linear_model, (images, tags), EPS)
    rates = result.task.robust
    worst = 1 - max(rates.hiding_rate + rates.adding_rate)
    assert worst > result.robust_accuracy
    assert result.metrics["max_hiding_rate"] == max(rates.hiding_rate)
    for threshold, expected in ((worst, True), (worst + 0.01, False)):
        assert Gate(min_class_accuracy=threshold).check(result.record)[-1].passed == expected
    shifted = brittle.audit(linear_model, (images, tags), EPS, threshold=0.7)
    assert not all(check.passed for check in Gate(baseline=result.record).check(shifted.record))


def write_table(directory, images, rows):
    for index, image in enumerate(images):
        Image.fromarray((image * 255).round().byte().permute(1, 2, 0).numpy()).save(
            directory / f"{index}.png"
        )
    with (directory / "tags.csv").open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    return directory / "tags.csv"


def list_names(row):
    return [name for name, is_present in zip(NAMES, row, strict=True) if is_present]


TABLES = {
    "semicolons": lambda tags: [
        ["path", "tags"],
        *([f"{i}.png", "; ".join(list_names(row))] for i, row in enumerate(tags)),
    ],
    "python lists": lambda tags: [
        ["path", "labels"],
        *([f"{i}.png", list_names(row)] for i, row in enumerate(tags)),
    ],
    "indices": lambda tags: [
        ["image", "label"],
        *([f"{i}.png", " ".join(map(str, row.nonzero()[:, 0].tolist()))] for i, row in enumerate(tags)),
    ],
    "one row per tag": lambda tags: [
        ["path", "label"],
        *([f"{i}.png", name] for i, row in enumerate(tags) for name in list_names(row) or [""]),
    ],
    "reversed columns": lambda tags: [
        ["path", *NAMES[::-1]],
        *([f"{i}.png", *row.flip(0).int().tolist()] for i, row in enumerate(tags)),
    ],
}


@pytest.mark.parametrize("form", [*TABLES, "loader", "lists", "npz"])
def test_every_data_format_gives_the_same_tags(linear_model, images, tags, tmp_path, form):
    np.savez(tmp_path / "data.npz", x=images, y=tags)
    data = {
        "loader": DataLoader(list(zip(images, tags.float(), strict=True)), batch_size=8, shuffle=True),
        "lists": (images, list(map(list_names, tags))),
        "npz": tmp_path / "data.npz",
    }.get(form) or write_table(tmp_path, images, TABLES[form](tags))
    result = brittle.audit(brittle.load_model(linear_model, classes=NAMES), data, 0, task="multilabel")
    assert result.task.present_counts == tags.sum(0).tolist()
    assert result.robust.equal(((linear_model(images) > 0) == tags).all(1))


@pytest.mark.parametrize("columns", [["text"], ["target", "text", "cat"]])
def test_flag_columns_count_whatever_their_names(linear_model, images, tags, tmp_path, columns):
    names = ["cat", "dog", "text", "target", "car", "boat"]
    outputs = [names.index(column) for column in columns]
    rows = [["path", "fold", *columns]]
    rows += [[f"{i}.png", i % 2, *row[outputs].int().tolist()] for i, row in enumerate(tags)]
    model = brittle.load_model(linear_model, classes=names)
    result = brittle.audit(model, write_table(tmp_path, images, rows), 0, task="multilabel")
    assert result.task.labels == [names[output] for output in sorted(outputs)]
    assert result.task.present_counts == tags[:, sorted(outputs)].sum(0).tolist()


def test_command_takes_thresholds_by_name_or_in_order(linear_model, images, tags, tmp_path, capsys):
    export_onnx(linear_model, (3, 4, 4), tmp_path / "net.onnx")
    np.savez(tmp_path / "data.npz", x=images.numpy(), y=tags.numpy())
    arguments = ["audit", str(tmp_path / "net.onnx"), str(tmp_path / "data.npz"), "--eps", "0"]
    arguments += ["--classes", ",".join(NAMES), "--out", str(tmp_path / "run"), "--overwrite", "--threshold"]
    for text in ("Dog=0.7, traffic light=.2", "0.5,0.7,0.2,0.5,0.5,0.5"):
        assert run([*arguments, text]) == 0
        options = brittle.load_result(tmp_path / "run").record.settings.task_options
        assert options["thresholds"] == [0.5, 0.7, 0.2, 0.5, 0.5, 0.5]
    for text, message in {
        "dgo=0.7": "Unknown label",
        "dog=0.7,0.2": "each label once",
        "x": "numbers",
    }.items():
        assert run([*arguments, text]) == 2
        assert message in capsys.readouterr().err


def test_command_names_labels_after_columns(linear_model, images, tags, tmp_path, capsys):
    torch.save(linear_model, tmp_path / "net.pt")
    rows = [["path", *NAMES], *([f"{i}.png", *row.tolist()] for i, row in enumerate(tags))]
    arguments = [tmp_path / "net.pt", write_table(tmp_path, images, rows), "--out", tmp_path / "run"]
    assert (
        run(["audit", *map(str, arguments), "--trust", "--eps", str(EPS), "--target", "Traffic Light"]) == 0
    )
    assert "“traffic light”" in " ".join(capsys.readouterr().out.split())
    expected = ~find_wrong_labels(linear_model, images, tags, EPS)[:, 2]
    assert brittle.load_result(tmp_path / "run").robust.equal(expected)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"threshold": [0.5, 0.5]}, "or 6 of them"),
        ({"threshold": math.nan}, "probability"),
        ({"top_k": 2}, "`top_k` does not apply"),
        ({"certify": True}, "omit `certify`"),
        ({"effort": "autoattack"}, "no published recipe"),
        ({"task": "multilable"}, "did you mean 'multilabel'"),
        ({"task": "classification"}, "not one-hot"),
    ],
)
def test_invalid_arguments_are_refused(linear_model, images, tags, keywords, message):
    with pytest.raises(InputError, match=message):
        brittle.audit(linear_model, (images, tags), EPS, **keywords)


def test_mismatched_models_and_labels_are_refused(linear_model, images, tags):
    with pytest.raises(InputError, match="ends in a softmax"):
        brittle.audit(nn.Sequential(linear_model, nn.Softmax(1)), (images, tags), EPS)
    with pytest.raises(InputError, match="5 columns, but the model has 6"):
        brittle.audit(linear_model, (images, tags[:, :5]), EPS)
    with pytest.raises(InputError, match=r"contain 0\.5"):
        brittle.audit(linear_model, (images, tags / 2), EPS, task="multilabel")
