"""scikit-learn's 8×8 digits, a small network with dropout, and one evaluation of every detector."""

from typing import NamedTuple

import pytest
import torch
from sklearn.datasets import load_digits
from torch import nn

import brittle
from brittle.attacks import CarliniWagner
from brittle.core.draws import fork_rng
from brittle.evaluation.detection import generic_attack, limited_knowledge, perfect_knowledge, zero_knowledge
from brittle.evaluation.detection.constrained_attack import ConstrainedMinimumNormAttack
from brittle.training.loop import fit_model
from brittle.training.recipes import Standard

MODEL_SOURCE = """
from torch import nn

def build():
    return nn.Sequential(
        nn.Conv2d(1, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, 8, 3, 2, 1), nn.ReLU(),
        nn.Flatten(), nn.Linear(128, 24), nn.ReLU(), nn.Dropout(0.3), nn.Linear(24, 10),
    )
"""


class Digits(NamedTuple):
    model: nn.Module
    train: tuple[torch.Tensor, torch.Tensor]
    test: tuple[torch.Tensor, torch.Tensor]
    source: str = MODEL_SOURCE


@pytest.fixture(scope="session")
def digits():
    x, y = map(torch.tensor, load_digits(return_X_y=True))
    order = torch.randperm(len(x), generator=torch.Generator().manual_seed(0))
    x, y = (x[order] / 16).float().view(-1, 1, 8, 8), y[order]
    exec(MODEL_SOURCE, namespace := {})
    with fork_rng():
        model = namespace["build"]()
    fit_model(model, x[:1200], y[:1200], Standard(), epochs=12, batch_size=64, learning_rate=2e-2)
    return Digits(model, (x[:1200], y[:1200]), (x[1200:], y[1200:]))


@pytest.fixture
def short_attacks(monkeypatch):
    """Shorten the attacks, for tests that do not check their strength."""
    monkeypatch.setattr(zero_knowledge, "CARLINI_WAGNER", CarliniWagner(steps=10, rounds=2))
    monkeypatch.setattr(perfect_knowledge, "BYPASS_STEPS", 5)
    monkeypatch.setattr(perfect_knowledge, "BYPASS_ROUNDS", 2)
    monkeypatch.setattr(generic_attack, "RESTART_ATTACKS", [ConstrainedMinimumNormAttack(5)])
    monkeypatch.setattr(generic_attack, "REFINEMENT_ATTACK", ConstrainedMinimumNormAttack(10))
    for name in ("CLASSIFIER_ATTACK", "DETECTOR_ATTACK"):
        monkeypatch.setattr(limited_knowledge, name, ConstrainedMinimumNormAttack(4, blur_count=2))


@pytest.fixture(scope="session")
def full_result(digits):
    return brittle.detect(digits.model, digits.test, "all", digits.train, limit=12, eps=0.25, transfer=False)
