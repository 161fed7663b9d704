import json
import pickle

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image
from torch import nn

import brittle
from brittle import InputError
from brittle.api.arguments import build_audit_settings
from brittle.api.training_config import _build_schedule, build_recipe
from brittle.core.errors import TimeLimitError
from brittle.core.spec import ModelSpec
from brittle.data import to_data_source
from brittle.training import splits

pytestmark = pytest.mark.usefixtures("single_checkpoint")


def load_labelled_images(x, y):
    return to_data_source((x, y)).load_images(ModelSpec()), y


def get_image_bytes(split):
    return {image.numpy().tobytes() for image in split.read_all()[0]}


def test_splits_are_disjoint_when_data_has_duplicates(make_bars):
    x, y = make_bars(100)
    data_splits = splits.split_dataset(
        load_labelled_images(x.repeat(2, 1, 1, 1), y.repeat(2)), None, None, None, 0
    )
    training, validation, test = map(
        get_image_bytes, (data_splits.training, data_splits.validation, data_splits.test)
    )
    assert not training & validation
    assert not test & (training | validation)
    assert len(training | validation | test) == 100
    assert data_splits.duplicate_count == 200 - len(data_splits.training) - 40 > 0


def test_uncached_data_gives_same_batches(make_bars, monkeypatch):
    x, y = make_bars(30)
    monkeypatch.setattr(splits, "MAX_CACHED_BYTES", 100)
    assert splits.ImageCache(load_labelled_images(x, y)[0])[torch.tensor([7, 2, 29])].equal(x[[7, 2, 29]])


@pytest.mark.parametrize(
    ("schedule", "batch_size"),
    [({"epochs": 0.1}, 64), ({"epochs": 0.5}, 120), ({"epochs": 2}, 256), ({"minutes": 1}, 256), ({}, 256),
     ({"epochs": 0.1, "batch_size": 500}, 500)],
)  # fmt: skip
def test_short_run_reduces_batch_size(schedule, batch_size):
    assert _build_schedule(schedule, 60_000, False, 0).batch_size == batch_size


@pytest.mark.parametrize(
    ("options", "is_fine_tuning", "steps"), [({}, False, 1), ({}, True, 2), ({"steps": 1}, True, 1)]
)
def test_fine_tuning_defaults_to_two_attack_steps(options, is_fine_tuning, steps):
    settings = build_audit_settings(2 / 255, "linf", "quick", 0, False)
    assert build_recipe(None, options, settings, is_fine_tuning).steps == steps


def test_test_data_equal_to_training_data_is_rejected(make_bars, small_options):
    with pytest.raises(InputError, match="remain for training"):
        brittle.train(make_bars(), test=make_bars(), **small_options)


def test_training_is_deterministic_and_preserves_rng_state(make_bars, small_options):
    before = torch.get_rng_state()
    first, second = (brittle.train(make_bars(), **small_options, learning_rate=0.02) for _ in range(2))
    assert torch.get_rng_state().equal(before)
    assert (first.robust_accuracy, first.reliable) == (1, True)
    assert first.record.model.fingerprint == second.record.model.fingerprint
    assert first.record.split.model_dump() == {"training": 192, "validation": 24, "test": 24, "duplicates": 0}


def test_several_norms_are_judged_by_the_worst_case(make_bars, small_options):
    # Two rows of eight pixels distinguish the classes, so no model is robust at 3 in L2.
    options = small_options | {"eps": [0.05, 3], "norm": ["linf", "l2"], "learning_rate": 0.02}
    result = brittle.train(make_bars(), options={"reach": 0.3}, **options)
    assert [(budget.norm, budget.eps) for budget in result.record.budgets] == [("linf", [0.05]), ("l2", [3])]
    assert result.record.audit.robust_by_norm == {"linf": 1, "l2": 0}
    assert result.robust_accuracy == result.record.checkpoints[-1].robust == 0
    assert "100% robust in L∞" in " ".join(str(result).split())


@pytest.mark.parametrize(("norm", "is_learned"), [("linf", True), ("l2", False)])
def test_tone_curve_is_learned_only_for_linf_alone(norm, is_learned, make_bars):
    result = brittle.train(make_bars(30), eps=0.1, norm=norm, width=0.2, epochs=1, effort="quick")
    assert (result.model.network[0].midpoint.item() != 0.5) == is_learned


def test_class_weights_shift_the_decision_on_ambiguous_images(small_options):
    x = torch.rand(240, 1, 8, 8, generator=torch.Generator().manual_seed(0)) * 0.01
    y = (torch.arange(240) % 4 == 0).long()
    for class_weights, expected in ((None, 0.25), ("balanced", 0.5), ({1: 9}, 0.75)):
        result = brittle.train(
            (x, y), "standard", **small_options, class_weights=class_weights, learning_rate=0.02
        )
        assert result.model(x).softmax(1)[:, 1].mean().item() == pytest.approx(expected, abs=0.06)


def test_custom_augmentation_is_trained_on_and_resumes_exactly(make_bars, small_options, tmp_path):
    def invert_randomly(image):
        return 1 - image if torch.rand(()) < 0.5 else image

    options = small_options | {
        "epochs": 20,
        "width": 1,
        "learning_rate": 0.02,
        "augment": invert_randomly,
        "class_weights": [1, 2, 1],
    }
    with pytest.raises(TimeLimitError):
        brittle.train(make_bars(), "standard", **options, time_limit=1e-6, out=tmp_path)
    with pytest.raises(InputError, match="differs in data or settings"):
        brittle.train(make_bars(), "standard", **options | {"augment": torch.sqrt}, out=tmp_path)
    resumed, expected = (
        brittle.train(make_bars(), "standard", **options, out=out) for out in (tmp_path, None)
    )
    assert resumed.record.model.fingerprint == expected.record.model.fingerprint
    x, y = make_bars()
    assert resumed.model(1 - x).argmax(1).equal(y)


def test_callback_receives_steps_checkpoints_and_final_audit(make_bars, small_options):
    logged = []
    record = brittle.train(
        make_bars(), **small_options, batch_size=96, learning_rate=0.05, callback=logged.append
    ).record
    initial, *steps, last, final = logged
    assert [step["epoch"] for step in steps] == [count / 2 for count in range(1, 17)]
    assert np.mean([step["loss"] for step in steps]) == pytest.approx(record.checkpoints[1].loss)
    assert [each["validation/robust_accuracy"] for each in (initial, last)] == [
        checkpoint.robust for checkpoint in record.checkpoints
    ]
    assert final["test/robust_accuracy"] == record.audit.robust_accuracy


def test_timed_schedule_ends_after_its_duration(make_bars, small_options):
    result = brittle.train(make_bars(), "standard", **small_options | {"epochs": None}, minutes=0.01)
    assert result.record.checkpoints[-1].seconds >= 0.6
    assert result.record.regimen.epochs is None


def test_output_directory_reopens_same_run_and_rejects_others(make_bars, small_options, tmp_path):
    first = brittle.train(make_bars(), **small_options, out=tmp_path)
    assert {path.name for path in tmp_path.iterdir()} == {
        "audit", "config.json", "model.safetensors", "report.html", "result.json", "summary.md",
    }  # fmt: skip
    reopened = brittle.train(make_bars(), **small_options, out=tmp_path)
    assert reopened.record == first.record
    assert reopened.model(make_bars()[0]).equal(first.model(make_bars()[0]))
    for changed_options in (
        {"seed": 1},
        {"options": {"noise": 1}},
        {"dropout": 0.1},
        {"test": make_bars(seed=1)},
    ):
        with pytest.raises(InputError, match="differs in data or settings"):
            brittle.train(make_bars(), **small_options, **changed_options, out=tmp_path)
    (tmp_path / "result.json").unlink()
    with pytest.raises(InputError, match="not part of this run"):
        brittle.train(make_bars(), **small_options, out=tmp_path)


@pytest.mark.parametrize("use_save", [False, True])
def test_overwrite_replaces_model_audit_and_export(use_save, make_bars, small_options, tmp_path):
    x, y = make_bars()
    brittle.train((x, y), "standard", **small_options).save(tmp_path, onnx=True)
    if use_save:
        result = brittle.train((x, y), "standard", **small_options, seed=1)
        with pytest.raises(InputError, match="`overwrite=True`"):
            result.save(tmp_path)
        result.save(tmp_path, overwrite=True)
    else:
        result = brittle.train((x, y), "standard", **small_options, seed=1, out=tmp_path, overwrite=True)
    loaded = brittle.load_result(tmp_path)
    assert loaded.record == result.record
    assert loaded.audit.record.model.fingerprint == result.record.model.fingerprint
    assert loaded.model(x).equal(result.model(x))
    assert not (tmp_path / "model.onnx").exists()
    assert brittle.load_model(loaded.save(tmp_path / "copy"))(x).equal(result.model(x))


def test_time_limit_suspends_training_and_resumes_to_same_weights(make_bars, small_options, tmp_path):
    with pytest.raises(InputError, match="needs `out`"):
        brittle.train(make_bars(), **small_options, time_limit=1)
    with pytest.raises(TimeLimitError, match="resume"):
        brittle.train(make_bars(), **small_options, time_limit=1e-6, out=tmp_path)
    assert (tmp_path / "snapshot.safetensors").exists()
    resumed, expected = (brittle.train(make_bars(), **small_options, out=out) for out in (tmp_path, None))
    assert resumed.record.model.fingerprint == expected.record.model.fingerprint


def test_divergence_raises_and_saves_best_weights(make_bars, small_options, tmp_path):
    with pytest.raises(
        InputError, match=r"loss diverged in epoch .* learning rate below 1e\+06"
    ) as error_info:
        brittle.train(make_bars(), **small_options, learning_rate=1e6, out=tmp_path)
    x = make_bars()[0]
    assert brittle.load_model(tmp_path)(x).equal(error_info.value.result.model(x))
    assert "diverged" in (tmp_path / "report.html").read_text()


class CustomNetwork(nn.Module):
    def __init__(self, classes=3):
        super().__init__()
        self.hidden, self.last = nn.Conv2d(1, 4, 4, 4), nn.Linear(16, classes)

    def forward(self, images):
        return self.last(self.hidden(images).tanh().flatten(1))


FINE_TUNING_OPTIONS = {"eps": 0.1, "effort": "quick", "learning_rate": 0.05, "epochs": 8}


def test_fine_tuning_copies_model_and_saves_it_without_code(make_bars, tmp_path):
    torch.manual_seed(0)
    network, (x, y) = CustomNetwork(), make_bars()
    weights = pickle.dumps(network.state_dict()["last.weight"].tolist())
    result = brittle.train(
        (x, y), model=brittle.load_model(network, mean=0.2, std=0.5), **FINE_TUNING_OPTIONS
    )
    assert pickle.dumps(network.state_dict()["last.weight"].tolist()) == weights
    assert result.record.before.robust_accuracy < 0.7
    assert result.record.options["ramp"] == 0.5
    assert "points of clean accuracy" in " ".join(str(result).split())
    assert result.robust_accuracy == 1
    result.save(tmp_path, onnx=True)
    expected = result.model(x).detach()
    reloaded_from_weights = brittle.load_model(
        CustomNetwork(), weights=tmp_path / "model.safetensors", mean=0.2, std=0.5
    )
    exported = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"images": x.numpy()})[0]
    for actual in (brittle.load_model(tmp_path)(x), reloaded_from_weights(x), torch.tensor(exported)):
        assert actual.allclose(expected, atol=1e-4)
    assert __file__.encode() not in (tmp_path / "model.onnx").read_bytes()

    # The exported ONNX file can be fine-tuned too, here on shifted labels.
    assert (
        brittle.train((x, (y + 1) % 3), model=tmp_path / "model.onnx", **FINE_TUNING_OPTIONS).robust_accuracy
        == 1
    )


def test_front_end_and_denoiser_wrap_custom_network(make_bars, tmp_path):
    x, y = make_bars()
    options = {
        "front_end": {"channels": 8},
        "options": {"steps": 0},
        "validation_images": 4,
        "test_images": 4,
    }
    result = brittle.train(
        (x, y), "fortified", model=CustomNetwork(), **FINE_TUNING_OPTIONS, **options, out=tmp_path
    )
    assert result.record.unportable is None
    assert [name for name, _ in brittle.load_model(tmp_path).network.named_children()] == [
        "front_end", "backbone", "denoiser", "head",
    ]  # fmt: skip


def test_unexportable_model_saves_weights_and_reports_reason(make_bars, tmp_path):
    class DataDependentNetwork(CustomNetwork):
        def forward(self, images):
            return super().forward(images if images.mean() < 5 else -images)

    result = brittle.train(make_bars(), model=DataDependentNetwork(), **FINE_TUNING_OPTIONS, out=tmp_path)
    assert "cannot be exported" in result.record.unportable
    assert brittle.load_result(tmp_path).record == result.record
    with pytest.raises(InputError, match="`weights="):
        brittle.load_model(tmp_path)
    x = make_bars()[0]
    assert brittle.load_model(DataDependentNetwork(), weights=tmp_path / "model.safetensors")(x).equal(
        result.model(x)
    )


@pytest.mark.parametrize("activation", [nn.Softmax(1), nn.Sigmoid(), nn.Identity()])
def test_probability_and_single_output_models_are_trainable(activation, make_bars):
    x, y = make_bars()
    torch.manual_seed(0)
    model = nn.Sequential(CustomNetwork(2 if isinstance(activation, nn.Softmax) else 1), activation)
    assert brittle.train((x, y.clamp(max=1)), model=model, **FINE_TUNING_OPTIONS).robust_accuracy == 1


def test_model_with_other_classes_requires_new_head(make_bars):
    torch.manual_seed(0)
    model = CustomNetwork(100)
    with pytest.raises(InputError, match="`new_head=True`"):
        brittle.train(make_bars(), model=model, **FINE_TUNING_OPTIONS)
    result = brittle.train(make_bars(), model=model, new_head=True, **FINE_TUNING_OPTIONS)
    assert (result.record.model.classes, result.record.before, result.robust_accuracy) == (3, None, 1)


def test_class_directories_provide_class_names(make_bars, small_options, tmp_path):
    for index, (x, y) in enumerate(zip(*make_bars(60), strict=True)):
        directory = tmp_path / "data" / ("<b>top", "middle", "bottom")[y]
        directory.mkdir(parents=True, exist_ok=True)
        Image.fromarray((x[0] * 255).round().byte().numpy()).save(directory / f"{index}.png")
    brittle.train(
        tmp_path / "data", **small_options | {"epochs": 20}, learning_rate=0.02, out=tmp_path / "model"
    )
    result = brittle.audit(tmp_path / "model", tmp_path / "data", 0.01, effort="quick")
    assert result.record.model.class_names == ["<b>top", "bottom", "middle"]
    assert result.clean_accuracy == 1


def test_newer_or_corrupt_config_is_rejected(make_bars, small_options, tmp_path):
    brittle.train(make_bars(), "standard", **small_options | {"epochs": 1}, out=tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    remote_architecture = config["blueprint"] | {"architecture": "timm:hf-hub:someone/model"}
    cases = [
        ({"format": 2}, "upgrade"),
        ({"blueprint": 1}, "corrupt"),
        ({"blueprint": remote_architecture}, "no architecture"),
    ]
    for update, message in cases:
        (tmp_path / "config.json").write_text(json.dumps(config | update))
        with pytest.raises(InputError, match=message):
            brittle.load_model(tmp_path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"recipe": "trade"}, "did you mean 'trades'"),
        ({"options": {"beta": 1}}, "Unknown fast option 'beta'"),
        ({"options": {"steps": -1}}, "`steps` of Fast .* got -1"),
        ({"eps": 8}, "8/255"),
        ({"eps": [0.1, 0.2]}, "one radius"),
        ({"eps": 0}, "one radius"),
        ({"epochs": -1}, "`epochs` is -1"),
        ({"minutes": 1}, "mutually exclusive"),
        ({"optimiser": "lion"}, "`optimiser` is 'lion'"),
        ({"architecture": "wrn-11-2"}, "6n \\+ 4"),
        ({"architecture": "alexnet"}, "no architecture"),
        ({"architecture": "carlini-wagner"}, "at least 16×16"),
        ({"architecture": "timm:test_vit"}, "fails on 1×8×8 images.*channels and size"),
        ({"norm": ["linf", "l2"]}, "Cannot pair"),
        ({"augment": "custom"}, "Unknown `augment`"),
        ({"augment": lambda image: image[:, 1:]}, r"shape \(1, 8, 8\), got torch.float32 \(1, 7, 8\)"),
        ({"augment": lambda image: (image - 0.45) / 0.22}, "normalisation"),
        ({"augment": lambda image: image.convert("L")}, "`augment` failed"),
        ({"class_weights": [1, 2]}, "3 numbers above zero"),
        ({"class_weights": [1, 0, 2]}, "3 numbers above zero"),
        ({"class_weights": {"cat": 2}}, "Unknown class in `class_weights` 'cat'"),
        ({"class_weights": "balance"}, "did you mean 'balanced'"),
        ({"callback": "wandb"}, "`callback` must be a function"),
        ({"task": "segmentation"}, "supports the tasks"),
        ({"task": "verification"}, "pass `model`"),
        ({"recipe": "fare"}, "does not support the task 'classification'"),
        ({"threshold": 0.3}, "does not apply to classification"),
        ({"dropout": 1}, "`dropout` is 1"),
        ({"front_end": {"simple": False, "complex": False}}, "simple or complex"),
        ({"front_end": {"colour": False}}, "colour"),
        ({"model": CustomNetwork()}, "describe a new network"),
        ({"new_head": True}, "also pass `model`"),
        ({"time_limit": -1}, "`time_limit`"),
        ({"limit": 10}, "at least 20"),
        ({"validation_images": 1000}, "remain for training"),
    ],
)
def test_invalid_arguments_are_rejected_before_writing(options, message, make_bars, small_options, tmp_path):
    with pytest.raises(InputError, match=message):
        brittle.train(make_bars(), **small_options | options, out=tmp_path / "model")
    assert not (tmp_path / "model").exists()


def test_data_requires_labels_of_two_classes(make_bars, small_options):
    x, y = make_bars()
    with pytest.raises(InputError, match="no labels"):
        brittle.train(x, **small_options)
    with pytest.raises(InputError, match="needs 2 to"):
        brittle.train((x, np.zeros(len(y), int)), **small_options)
