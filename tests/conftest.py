"""A linear classifier, on which the best possible attack is known exactly."""

import gc
import os
import random

import numpy as np
import pytest
import torch
from scipy.optimize import brentq

from brittle.core.batching import Batching
from brittle.core.classifier import Classifier
from brittle.core.criterion import ClassificationCriterion
from brittle.core.draws import make_sample_keys
from brittle.core.norms import NORMS
from brittle.core.probe import Probe
from brittle.core.threat import LpBall

# Many tests' models refer to tensors on the CPU. Those in test_devices.py name their device.
os.environ.setdefault("BRITTLE_DEVICE", "cpu")


# Their session fixtures are too slow to build in every worker.
SINGLE_WORKER_DIRECTORIES = ("tests/evaluation/detection/",)


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_make_scheduler(config, log):
    """Distribute whole files, which share module fixtures, and whole `SINGLE_WORKER_DIRECTORIES`."""
    from xdist.scheduler import LoadFileScheduling

    class Scheduling(LoadFileScheduling):
        def _split_scope(self, nodeid):
            directories = (each for each in SINGLE_WORKER_DIRECTORIES if nodeid.startswith(each))
            return next(directories, super()._split_scope(nodeid))

    return Scheduling(config, log) if config.getvalue("dist") in ("load", "loadfile") else None


def pytest_collection_finish():
    """Otherwise every full garbage collection traverses all the imported libraries."""
    gc.collect()
    gc.freeze()


def seed_global_generators():
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup():
    """Random weights must not depend on which tests ran before in the same worker."""
    seed_global_generators()


@pytest.hookimpl(wrapper=True)
def pytest_fixture_setup(fixturedef):
    """Any test may be the first to build a shared fixture, so it starts and ends in the same state."""
    if fixturedef.scope == "function":
        return (yield)
    seed_global_generators()
    try:
        return (yield)
    finally:
        seed_global_generators()


def best_gain(norm, x, weights, radius):
    """The most that `weights · change` can be, inside the ball and the pixel box."""
    x, weights = (values.double().flatten().numpy() for values in (x, weights))
    worth, room = np.abs(weights), np.where(weights > 0, 1 - x, x) * (weights != 0)
    if np.linalg.norm(room, norm.order) <= radius:
        return worth @ room
    if norm.name == "linf":
        return worth @ np.minimum(room, radius)
    if norm.name == "l2":
        scale = brentq(lambda s: np.linalg.norm(np.minimum(s * worth, room)) - radius, 0, 1e12, maxiter=500)
        return worth @ np.minimum(scale * worth, room)
    order = np.argsort(-worth)
    return worth[order] @ np.diff(np.minimum(np.cumsum(room[order]), radius), prepend=0)


class LinearCase:
    """Seeded images, some of whose values are 0 or 1, labelled by a seeded linear classifier."""

    def __init__(self, shape=(2, 6, 6), classes=5, count=12, seed=0):
        generator = torch.Generator().manual_seed(seed)
        self.x = torch.randint(-30, 286, (count, *shape), generator=generator).clamp(0, 255) / 255
        self.weights = torch.randn(classes, self.x[0].numel(), generator=generator)
        self.classes, self.labels = classes, self.logits(self.x).argmax(1)

    def logits(self, images):
        # Unlike a matrix product, this rounds alike at every batch size.
        return ((images.flatten(1)[:, None] - 0.5) * self.weights).sum(2)

    def probe(self, threat, *, target=None, batch=256, seed=0, **system):
        system = Classifier(**{"compute_logits": self.logits, "class_count": self.classes, **system})
        keys = make_sample_keys(seed, torch.arange(len(self.x)))
        return Probe(
            system, threat, ClassificationCriterion(self.labels, target), self.x, keys, Batching(batch)
        )

    def best_margins(self, ball):
        """For each image, the furthest that any other class can get ahead of the true one."""
        return torch.tensor(
            [self._best_margin(ball.radius, ball.norm, i) for i in range(len(self.x))]
        ).float()

    def _best_margin(self, radius, norm, image):
        x, label = self.x[image], self.labels[image]
        logits = self.logits(x[None])[0]
        return max(
            (logits[rival] - logits[label]).item()
            + best_gain(norm, x, self.weights[rival] - self.weights[label], radius)
            for rival in range(self.classes)
            if rival != label
        )

    def splitting_ball(self, norm):
        """A ball in which about half of the images can be broken, and none only just."""
        radii = [brentq(self._best_margin, 0, 100, (norm, i), rtol=1e-2) for i in range(len(self.x))]
        middle = np.sort(radii)[len(radii) // 4 : -(len(radii) // 4)]
        widest = np.argmax(middle[1:] / middle[:-1])
        return LpBall(norm, float(np.sqrt(middle[widest] * middle[widest + 1])))


# L0 balls are not convex, so their tests are apart.
@pytest.fixture(params=["l1", "l2", "linf"])
def norm(request):
    return NORMS[request.param]


@pytest.fixture
def linear_case():
    return LinearCase
