"""The stages of a proof that the commands' small radii do not reach, on the simulated accelerator."""

import pytest
import torch
import torch.nn.functional as F

import brittle


def classify_with_hidden_region(x):
    """Class 1 wins only very near 0.55, and elsewhere the gradient leads away."""
    distance = (x - 0.55).abs().sum((1, 2, 3))
    logit = 100 * (0.02 - distance).relu() - 1 + 0.1 * F.silu(0.55 - x.mean((1, 2, 3)))
    return torch.stack([torch.zeros_like(logit), logit], 1)


@pytest.mark.parametrize(("norm", "eps"), [("linf", 0.1), ("l2", 0.2)])
def test_branching_and_seeded_attack(device, norm, eps):
    x = torch.full((1, 1, 3, 3), 0.5)
    result = brittle.certify(classify_with_hidden_region, x, eps, norm, branches=24, device="mps")
    assert device.synchronizations
    assert not result.certified.any()
    # The search branches, unless its first primal solution is already a counterexample.
    assert result.record.stages[-1].tried or result.record.broken == [True]
