"""The detectors' statistics, compared with independent calculations."""

import pytest
import torch
from torch import nn

import brittle
from brittle.detectors import DETECTORS
from brittle.detectors.attack_batch import PassCounter
from brittle.detectors.detector import compute_threshold
from brittle.detectors.feature_space import estimate_lid
from brittle.detectors.mmd import compute_squared_mmd
from brittle.detectors.network import TappedClassifier
from brittle.detectors.training_data import DetectorTrainingData


def sample_uniform(*shape, seed=0):
    return torch.rand(shape, generator=torch.Generator().manual_seed(seed))


def test_threshold_is_the_conformal_order_statistic():
    assert compute_threshold(torch.arange(99.0), 0.05) == 94
    assert compute_threshold(torch.arange(19.0), 0.05) == 18
    with pytest.raises(brittle.InputError, match="at least 19 calibration images"):
        compute_threshold(torch.arange(18.0), 0.05)


def test_squared_mmd_is_the_unbiased_estimate():
    points = sample_uniform(12, 3).double()
    kernel = (-torch.cdist(points, points).square()).exp().fill_diagonal_(0)
    subsets = torch.tensor([[0, 1, 2], [4, 0, 3]])
    masks = torch.tensor([[1, 1, 1, 0, 0, 0, 0, 0, 0, 0], [0, 1, 0, 0, 1, 0, 0, 0, 0, 1]]).bool()
    actual = compute_squared_mmd(kernel, subsets, masks.double())
    for subset, statistics in zip(subsets, actual, strict=True):
        pool = torch.cat([subset, torch.arange(5, 12)])
        for mask, statistic in zip(masks, statistics, strict=True):
            first, second = pool[mask], pool[~mask]
            within = kernel[first][:, first].sum() / 6 + kernel[second][:, second].sum() / 42
            assert statistic.item() == pytest.approx((within - 2 * kernel[first][:, second].mean()).item())


@pytest.mark.parametrize("dimension", [2, 5])
def test_lid_recovers_the_dimension_of_a_ball(dimension):
    radii = sample_uniform(300, 1000) ** (1 / dimension)
    assert estimate_lid(radii.square()).mean().item() == pytest.approx(dimension, rel=0.15)


def test_input_pca_tiles_large_images_and_projected_perturbations_evade_it():
    model = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(12, 2))
    # The channels are identical, so nearly every principal component has zero variance.
    x = sample_uniform(200, 1, 18, 18).expand(-1, 12, -1, -1)
    detector = DETECTORS["input-pca"](network := TappedClassifier(model, x[:3]))
    x = torch.cat([x, 1 - x])
    detector.fit(DetectorTrainingData(network, x, torch.zeros(len(x), dtype=torch.long)))
    perturbation = 0.01 * sample_uniform(2, 12, 18, 18, seed=1)
    projected = detector.project_perturbation(perturbation)
    assert detector(x[:2] + projected).max() < 3 < 10 < detector(x[:2] + perturbation).min()
    assert detector.project_perturbation(projected).allclose(projected, atol=1e-6)


def test_pass_counter_excludes_nested_stages():
    class FakeProbe:
        forward_count, backward_count = torch.tensor([1, 2]), torch.tensor([0, 1])

    counter = PassCounter()
    with counter.record_stage("outer"):
        counter.register_probe(FakeProbe())
        with counter.record_stage("inner"):
            counter.register_probe(FakeProbe())
        counter.register_probe(FakeProbe())
    assert counter.counts == {"inner": (3, 1), "outer": (6, 2)}
