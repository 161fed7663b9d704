"""Every command and component runs on the simulated device, whose fixture fails on any violation."""

import shlex
from dataclasses import fields
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import brittle
from brittle import attacks, physical
from brittle.api.certify import METHODS
from brittle.cli.app import run
from brittle.core.probe import Probe
from brittle.detectors.storage import DETECTORS
from brittle.evaluation.studies.task import STUDIES

NETWORK = """
import torch
from torch import nn

def build(seed=0):
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        layers = nn.Conv2d(3, 4, 3, 2), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten()
        model = nn.Sequential(*layers, nn.Linear(36, 8), nn.ReLU(), nn.Dropout(0.1), nn.Linear(8, 3)).eval()
        with torch.no_grad():
            model[-1].weight *= 20
            model[-1].bias -= model(torch.rand(64, 3, 8, 8)).mean(0)
    return model

def other():
    return build(1)
"""
exec(NETWORK, SOURCE := {})
make_model = SOURCE["build"]
IMAGES = torch.randint(256, (420, 3, 8, 8), generator=torch.Generator().manual_seed(0)) / 255
LABELS = make_model()(IMAGES).argmax(1)
DATA, TRAINING_DATA = (IMAGES[:6], LABELS[:6]), (IMAGES[20:], LABELS[20:])
WEIGHTS = np.random.default_rng(0).normal(size=(IMAGES[0].numel(), 3))
# For any component that has an option of that name.
SHORT_OPTIONS = {"steps": 2, "rounds": 1, "queries": 150, "lessons": 2, "angles": 3, "shifts": 2, "starts": 2}


def build_short(component_class, **options):
    names = {field.name for field in fields(component_class)}
    return component_class(
        **{name: value for name, value in (SHORT_OPTIONS | options).items() if name in names}
    )


@pytest.fixture(autouse=True)
def select_device(device, monkeypatch):
    """The test fails unless it used the device."""
    monkeypatch.setenv("BRITTLE_DEVICE", "mps")
    yield
    assert device.synchronizations


@pytest.fixture
def short_searches(monkeypatch):
    """End every search after a few steps: later steps run the same code, and the simulation is slow."""
    steps = Probe.steps
    monkeypatch.setattr(Probe, "steps", lambda probe, rows, count: steps(probe, rows, min(count, 3)))


INPUTS = "net.py:build few.npz"
COMMANDS = [
    f"audit {INPUTS} --eps 0.004,0.01 --certify",
    f"audit {INPUTS} --eps 0.1,0.4,1 --norm l2,l1,l0 --effort quick --8bit --target 1",
    f"audit {INPUTS} --eps 0.03 --access labels --queries 60 --surrogate net.py:other --effort quick",
    f"attack pgd {INPUTS} --eps 0.05 --steps 2",
    f"attack transfer {INPUTS} --eps 0.05 --steps 2 --surrogate net.py:other",
    f"attack substitute {INPUTS} --eps 0.05 --set rounds=2 --set epochs=1 --set seeds=8",
    f"certify {INPUTS} --eps 0.004",
    f"corruptions {INPUTS} --corruptions noise --severities 1 --limit 4",
    f"detect {INPUTS} --train train.npz --detector blur --limit 1 --fpr 0.25",
    "train train.npz --eps 0.01 --epochs 1 --width 0.1 --effort quick --test-images 4",
    "study transfer net.py:build net.py:other few.npz --eps 0.05 --steps 2",
]


@pytest.mark.parametrize("line", COMMANDS)
def test_command(short_searches, line, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("net.py").write_text(NETWORK)
    for name, (x, y) in {"few": (IMAGES[:20], LABELS[:20]), "train": TRAINING_DATA}.items():
        np.savez(name, x=(x * 255).round().byte().permute(0, 2, 3, 1), y=y)
    assert run(shlex.split(f"{line} --out run")) in (0, 3), capsys.readouterr().err


def predict_float64_scores(images):
    return (images.detach().cpu().numpy().reshape(len(images), -1) - 0.5) @ WEIGHTS


def wrap_model(transform):
    model = make_model()
    return lambda images: model(transform(images))


def make_voting_model():
    members = [make_model(seed) for seed in range(3)]
    return lambda images: sum(nn.functional.one_hot(each(images).argmax(1), 3).float() for each in members)


MODELS = {
    "stochastic": lambda: wrap_model(lambda images: images + 0.01 * torch.randn_like(images)),
    "quantized input": lambda: wrap_model(lambda images: (images * 31).round() / 31),
    "guarded": lambda: brittle.guard(make_model(), lambda images: predict_float64_scores(images)[:, 0], 5),
    "float64 scores": lambda: predict_float64_scores,
    "labels": lambda: lambda images: predict_float64_scores(images).argmax(1),
    "batch statistics": lambda: nn.Sequential(nn.BatchNorm2d(3, track_running_stats=False), make_model()),
    "votes": make_voting_model,
    "defended": lambda: brittle.defend(make_model(), *DEFENCES),
}
DEFENCES = ("bit-depth:6", "jpeg:90", "mean-blur:3", "median-blur:3", "low-pass:0.9", "high-pass:0.1")


@pytest.mark.parametrize("name", MODELS)
def test_audit_of_model(short_searches, name, tmp_path):
    # One model covers the escalation, which is slow.
    effort = "standard" if name == "quantized input" else "quick"
    assert brittle.audit(MODELS[name](), IMAGES[:2], 0.01, effort=effort, queries=200, out=tmp_path).complete


TASKS = {
    "top-k": {"data": DATA, "top_k": 2},
    "multilabel": {"data": (DATA[0], make_model()(DATA[0]) > 0), "task": "multilabel"},
    "verification": {"data": (IMAGES[:12], LABELS[:12]), "task": "verification", "threshold": 0.8},
    "scale": {"data": DATA, "scale": torch.ones(8, 8).triu()},
}


@pytest.mark.parametrize("options", TASKS.values(), ids=TASKS)
def test_audit_of_task(short_searches, options):
    assert brittle.audit(make_model(), eps=0.02, effort="quick", **options).complete


def detect_bright_square(images):
    box = images.new_tensor([4.0, 4, 6, 6]).expand(len(images), 4)
    return torch.cat([box, (10 * images.mean((1, 2, 3))[:, None] - 3).sigmoid()], 1)[..., None]


def test_dense_tasks(short_searches):
    masks, targets = (DATA[0][:, 0] > 0.5).long(), [{"boxes": [[1, 1, 7, 7]], "labels": [0]}] * 6
    assert brittle.audit(lambda x: x[:, :1] - 0.5, (DATA[0], masks), 0.02, effort="quick").complete
    assert brittle.audit(detect_bright_square, (DATA[0], targets), 0.02, effort="quick").complete
    patch, keywords = build_short(physical.Patch), {"task": "object-detection", "target": 0}
    assert brittle.attack(detect_bright_square, (DATA[0], targets), patch, **keywords).complete


def test_audit_gives_the_verdicts_of_the_cpu():
    expected, actual = (
        brittle.audit(make_model(), (IMAGES[:30], LABELS[:30]), 0.01, device=name) for name in ("cpu", "mps")
    )
    assert 0 < expected.robust.sum() < 30
    assert torch.equal(actual.robust, expected.robust)


def test_autoattack_effort():
    assert not brittle.audit(
        nn.Sequential(nn.Flatten(), nn.Linear(192, 4)), IMAGES[:2], 0.5, effort="autoattack"
    ).robust.any()


def test_float64_weights_are_rejected():
    with pytest.raises(brittle.InputError, match=r"float64.*device='cpu'"):
        brittle.audit(make_model().double(), IMAGES, 0.1)


@pytest.mark.parametrize(
    ("name", "norm"), [(name, norm) for name, attack in attacks.ATTACKS.items() for norm in attack.norms]
)
def test_attack(short_searches, name, norm):
    attack = build_short(attacks.ATTACKS[name], **({"queries": 20} if name == "square" else {}))
    assert brittle.attack(
        make_model(), DATA, attack, None if attack.minimises else 1 if norm == "l0" else 0.1, norm
    ).complete


@pytest.mark.parametrize("name", physical.ATTACKS)
def test_physical_attack(name):
    model = nn.Sequential(nn.AvgPool2d(4), make_model())
    data = nn.functional.interpolate(IMAGES[:12], scale_factor=4), LABELS[:12]
    attack = build_short(physical.ATTACKS[name], words="a,b,c")
    assert brittle.attack(model, data, attack, target=1 if "patch" in name else None).complete


@pytest.mark.parametrize("method", METHODS[1:])
def test_certification(method):
    options = {"samples": 20} if method == "smoothing" else {}
    assert brittle.certify(make_model(), DATA, 0.01, method=method, **options).complete


def test_carrl():
    policy = nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 2))
    options = {"eps": 0.1, "seeds": 2, "episodes": 1, "horizon": 3, "device": "mps"}
    assert brittle.study_carrl("CartPole-v1", policy, **options).complete


@pytest.mark.parametrize("name", DETECTORS)
def test_detector(short_searches, name):
    # Input PCA needs more images than values.
    training_data = TRAINING_DATA if name == "input-pca" else (IMAGES[20:140], LABELS[20:140])
    result = brittle.detect(
        make_model(), DATA, name, training_data, fpr=0.25, eps=0.1, transfer=False, limit=1
    )
    assert result.complete


@pytest.mark.parametrize("name", STUDIES)
def test_study(short_searches, name):
    sizes = {
        "steps": 1,
        "epochs": 1,
        "seeds": 2,
        "grid": 5,
        "train_images": 20,
        "queries": 4,
        "matching_steps": 1,
    }
    names = STUDIES[name].model_fields
    options = {key: value for key, value in sizes.items() if key in names}
    options |= {"train": TRAINING_DATA, "width": 0.1} if "train_images" in names else {}
    eps = None if name == "distortions" else 0.05
    assert brittle.study(name, make_model(), (IMAGES[:12], LABELS[:12]), eps, **options).complete


@pytest.mark.parametrize("access", ["scores", "gradients"])
def test_audit_behind_a_pixel_curve_stays_on_the_device(short_searches, access):
    noise_std = 0.05 * (access == "gradients")
    model = wrap_model(lambda images: (images + noise_std * torch.randn_like(images) > 0.5).float())
    options = {"access": access, "effort": "quick", "queries": 8000}
    result = brittle.audit(model, IMAGES[:3], 0.05, norm="l2", **options)
    assert "curve_search" in {stage.id for stage in result.record.stages}
