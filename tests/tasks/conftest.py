"""A linear model with several outputs, whose exact robustness follows from its weights."""

import time

import pytest
import torch
from torch import nn

from brittle.evaluation.audit.task import AuditTask
from brittle.runtime import context

SHAPE = (3, 4, 4)


@pytest.fixture
def linear_model():
    model = nn.Sequential(nn.Flatten(), nn.Linear(48, 6)).requires_grad_(False)
    model[1].weight.copy_(torch.randn(6, 48, generator=torch.Generator().manual_seed(0)))
    model[1].bias.copy_(-0.5 * model[1].weight.sum(1))
    return model


@pytest.fixture
def images():
    """8-bit values that no tested radius moves outside [0, 1]."""
    return torch.randint(70, 186, (40, *SHAPE), generator=torch.Generator().manual_seed(1)) / 255


@pytest.fixture
def expire_after_first_shard(monkeypatch):
    """Use shards of 4 images, and advance the clock by an hour when the second first starts."""
    run_shard, monotonic, offsets = AuditTask.run_shard, time.monotonic, []

    def run_delayed_shard(task, request):
        if request.index == 1 and not offsets:
            offsets.append(3600)
        return run_shard(task, request)

    monkeypatch.setattr(context, "SHARD_SIZE_RANGE", (4, 4))
    monkeypatch.setattr(time, "monotonic", lambda: monotonic() + sum(offsets))
    monkeypatch.setattr(AuditTask, "run_shard", run_delayed_shard)
