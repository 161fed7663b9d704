"""Thresholds before a linear classifier. On binary images the budget flips exactly four pixels."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import brittle
from brittle.models.search import approximate_expected_curve, measure_pixel_curve

FLIP_COUNT = 4
RADII = {"l2": 1.1, "l1": 2.2, "l0": 4}


def apply_soft_threshold(x):
    return (200 * (x - 0.5)).sigmoid() + 1e-4 * x


def filter_then_threshold(x):
    return apply_soft_threshold(F.conv2d(x, torch.ones(1, 1, 1, 1)))


def threshold_hidden_channels(x):
    return apply_soft_threshold(F.conv2d(x, torch.ones(2, 1, 1, 1))).mean(1, keepdim=True)


def build_case(preprocess):
    generator = torch.Generator().manual_seed(0)
    weights, x = (
        torch.randn(2, 400, generator=generator),
        torch.rand(40, 1, 20, 20, generator=generator).round(),
    )
    logits = F.linear(x.flatten(1) - 0.5, weights)
    y = logits.argmax(1)
    gains = (weights[1 - y] - weights[y]) * (1 - 2 * x.flatten(1))
    margins = logits.diff().abs()[:, 0] - gains.topk(FLIP_COUNT).values.sum(1)
    # Four flips gain about 15. An estimated curve ranks the pixels less precisely than a measured one.
    is_clear = margins.abs() > (1.2 if preprocess is threshold_hidden_channels else 0.3)
    assert 8 <= (margins > 0).sum() <= 32

    def model(images):
        return F.linear(preprocess(images).flatten(1) - 0.5, weights)

    return model, (x[is_clear], y[is_clear]), margins[is_clear] > 0


@pytest.mark.parametrize(
    ("preprocess", "norm"),
    [
        *((apply_soft_threshold, norm) for norm in RADII),
        (filter_then_threshold, "l2"),
        (threshold_hidden_channels, "l2"),
        (threshold_hidden_channels, "l1"),
        pytest.param(lambda x: (x > 0.5).float(), "l2", id="hard_threshold-l2"),
    ],
)
def test_audit_finds_exactly_the_breakable_images_behind_a_threshold(preprocess, norm):
    model, data, expected = build_case(preprocess)
    result = brittle.audit(model, data, RADII[norm], norm=norm)
    assert result.robust.equal(expected)


@pytest.mark.parametrize("norm", ["l2", "l1"])
def test_audit_of_scores_finds_exactly_the_breakable_images_behind_a_threshold(norm):
    model, data, expected = build_case(apply_soft_threshold)
    result = brittle.audit(model, data, RADII[norm], norm=norm, access="scores", queries=5000)
    assert result.robust.equal(expected)


@pytest.mark.parametrize(
    ("preprocess", "is_reliable"),
    [(lambda x: x, True), (apply_soft_threshold, False), (lambda x: (15 * x).round() / 15, False)],
    ids=["linear", "threshold", "rounding"],
)
def test_model_without_gradients_is_not_reliable_behind_a_curve(preprocess, is_reliable):
    x = torch.full((4, 1, 4, 4), 0.9)

    def model(images):
        total = preprocess(images).detach().numpy().sum((1, 2, 3))
        return np.stack([total, 0 * total], 1)

    result = brittle.audit(model, (x, torch.zeros(4).long()), 1.0, norm="l2", queries=2000)
    assert (result.robust_accuracy, result.reliable) == (1, is_reliable)


def test_finite_differences_in_l2_follow_a_score_that_turns_within_the_radius():
    """Each value's effect has period 0.3, so a difference over that step is zero."""
    x = torch.full((3, 1, 8, 8), 0.3)
    eps, frequency = 0.2, 2 * math.pi / 0.3
    # The optimum moves all 64 values by eps / 8.
    max_gain = 64 * math.sin(frequency * eps / 8)

    def model(images):
        gain = (frequency * images).sin().sum((1, 2, 3))
        return torch.stack([0.99 * max_gain - gain, 0 * gain], 1)

    result = brittle.audit(model, (x, torch.zeros(3).long()), eps, norm="l2", access="scores", queries=1000)
    assert result.robust_accuracy == 0


def test_audit_finds_the_breakable_images_behind_a_noisy_threshold():
    def threshold_with_noise(x):
        return (x + 0.01 * torch.randn_like(x) > 0.5).float()

    model, (x, y), expected = build_case(threshold_with_noise)
    result = brittle.audit(model, (x[:12], y[:12]), RADII["l1"], norm="l1")
    assert result.robust.equal(expected[:12])


def test_expected_curve_has_the_density_of_the_noise_as_its_slope():
    def model(images):
        return F.conv2d((images + 0.15 * torch.randn_like(images) > 0.5).float(), torch.ones(2, 1, 1, 1))

    torch.manual_seed(0)
    x, values = torch.zeros(1, 1, 200, 200), torch.tensor([0.2, 0.35, 0.5, 0.8]).view(1, 1, 2, 2)
    slopes = approximate_expected_curve(model, x).approximation(values) / values
    assert slopes.allclose(torch.distributions.Normal(0.5, 0.15).log_prob(values).exp(), atol=0.15)
    assert approximate_expected_curve(lambda images: F.conv2d(images, torch.ones(2, 1, 1, 1)), x) is None


def test_minimum_distance_behind_a_threshold_is_within_the_radius_that_breaks_it():
    model, (x, y), is_robust = build_case(apply_soft_threshold)
    result = brittle.attack(model, (x[~is_robust][:6], y[~is_robust][:6]), "min-distance", norm="l2")
    assert (result.distance <= RADII["l2"]).all()


def test_curve_is_measured_per_channel_and_affine_preprocessing_is_ignored():
    x, kernel = torch.zeros(1, 3, 8, 8), torch.ones(4, 3, 3, 3)
    exponents = torch.tensor([1.0, 2.0, 3.0]).view(3, 1, 1)
    curve = measure_pixel_curve(lambda images: F.conv2d(2 * images**exponents, kernel), x, 100)
    assert curve.values.allclose(torch.linspace(0, 1, 256) ** exponents[:, 0], atol=1e-6)
    assert measure_pixel_curve(lambda images: F.conv2d(exponents * images - 1, kernel), x, 100) is None
