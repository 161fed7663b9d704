"""The generic attack compared with exact solutions, on custom detectors, and the verdict rules."""

import numpy as np
import pytest
import torch
from scipy.optimize import minimize
from torch import nn

import brittle
from brittle.evaluation.detection.evaluator import compute_image_verdict, compute_set_verdict
from brittle.evaluation.detection.zero_knowledge import compute_roc
from brittle.schemas.detection import (
    AdaptiveAttackResult,
    PerfectKnowledgeResult,
    SetTestResult,
    ZeroKnowledgeResult,
)

GENERATOR = torch.Generator().manual_seed(0)
X = 0.5 + 0.08 * torch.randn(200, 1, 4, 4, generator=GENERATOR)
CLASS_WEIGHTS, OTHER_WEIGHTS = torch.randn(2, 16, generator=GENERATOR)


def build_linear_model():
    model = nn.Sequential(nn.Flatten(), nn.Linear(16, 2))
    weight = torch.stack([-CLASS_WEIGHTS, CLASS_WEIGHTS])
    model[1].load_state_dict({"weight": weight, "bias": -0.5 * weight.sum(1)})
    return model


def compute_linear_score(images):
    return (images.flatten(1) - 0.5) @ (CLASS_WEIGHTS + 0.8 * OTHER_WEIGHTS)


def solve_minimum_distance(x, threshold):
    """Solve for the distance to the nearest point that is misclassified and accepted."""
    x, class_weights, detector_weights = (
        v.double().flatten().numpy() for v in (x - 0.5, CLASS_WEIGHTS, CLASS_WEIGHTS + 0.8 * OTHER_WEIGHTS)
    )
    sign = -np.sign(x @ class_weights)
    margins = [lambda p: sign * (p @ class_weights), lambda p: threshold - p @ detector_weights]
    constraints = [{"type": "ineq", "fun": margin} for margin in margins]
    return minimize(lambda p: np.square(p - x).sum(), x, constraints=constraints, tol=1e-12).fun ** 0.5


SCORES = {
    "plain": (compute_linear_score, 1.02),
    "tiny": (lambda x: 1e-7 * compute_linear_score(x), 1.02),
    "saturated": (lambda x: torch.sigmoid(60 * (compute_linear_score(x) + 0.1)), 1.02),
    "detached": (lambda x: compute_linear_score(x).detach().numpy(), 1.02),
    "no gradient": (
        lambda x: (x.detach().flatten(1).numpy() - 0.5) @ (CLASS_WEIGHTS + 0.8 * OTHER_WEIGHTS).numpy(),
        1.15,
    ),
}


@pytest.mark.parametrize("score_name", SCORES)
def test_generic_attack_finds_the_exact_distance_for_any_score_scaling(score_name):
    score, tolerance = SCORES[score_name]
    result = brittle.detect(build_linear_model(), X, score, fpr=0.5, limit=12)
    (metrics,) = result.record.detectors
    flagged = torch.as_tensor(score(X)) > metrics.threshold
    threshold = float(compute_linear_score(X)[~flagged].max())
    exact = np.array([solve_minimum_distance(X[index], threshold) for index in result.record.index])
    actual = np.array(metrics.perfect_knowledge.generic.distances)
    assert exact.sum() > 1.05 * sum(result.record.undefended)
    assert (actual > 0.999 * exact).all()
    assert actual.sum() < tolerance * exact.sum()
    assert metrics.perfect_knowledge.flat == (score_name == "no gradient")
    assert metrics.perfect_knowledge.purpose_made is None


def test_noise_on_clean_images_does_not_inflate_the_cost_of_a_stochastic_detector():
    def noisy_score(images):
        # The noise vanishes on the decision boundary, where the nearest examples lie.
        std = 0.5 * ((images.detach().flatten(1) - 0.5) @ CLASS_WEIGHTS).abs()
        return compute_linear_score(images) + std * torch.randn_like(std)

    result = brittle.detect(build_linear_model(), X, noisy_score, fpr=0.5, limit=12)
    (metrics,) = result.record.detectors
    exact = sum(solve_minimum_distance(X[index], metrics.threshold) for index in result.record.index)
    assert sum(metrics.perfect_knowledge.worst.distances) == pytest.approx(exact, rel=0.1)


def test_detector_that_rejects_a_band_around_the_boundary_is_costly():
    def near_boundary(images):
        return -((images.flatten(1) - 0.5) @ CLASS_WEIGHTS).abs()

    result = brittle.detect(build_linear_model(), X, near_boundary, fpr=0.5, limit=12)
    metrics = result["near_boundary"]
    # The example must pass the decision boundary by the half-width of the rejected band.
    exact = np.array(result.record.undefended) - metrics.threshold / float(CLASS_WEIGHTS.norm())
    assert metrics.perfect_knowledge.worst.distances == pytest.approx(exact, rel=0.03)
    assert metrics.verdict == "costly"
    assert repr(result).startswith("near_boundary: Bypassed at a cost.")


def test_roc_metrics_are_exact():
    roc = compute_roc(torch.arange(100.0), torch.tensor([99.5, 98.5, 96.5, 49.5]))
    assert roc.auc == pytest.approx((100 + 99 + 97 + 50) / 400)
    assert (roc.tpr_at_1, roc.tpr_at_5) == (0.5, 0.75)
    # A constant score gets no true positives from ties.
    assert compute_roc(torch.zeros(100), torch.zeros(5)).tpr_at_5 == 0


@pytest.mark.parametrize(
    ("stopped", "wins", "ratio", "flat", "verdict"),
    [
        (1, 10, 3.0, False, "ineffective"),
        (9, 10, 1.2, False, "bypassed"),
        (9, 10, 1.2, True, "bypassed"),
        (9, 10, 3.0, False, "costly"),
        (9, 10, 3.0, True, "inconclusive"),
        (9, 5, 1.2, False, "held"),
        (9, 0, None, True, "inconclusive"),
    ],
)
def test_image_verdict(stopped, wins, ratio, flat, verdict):
    attack = AdaptiveAttackResult(wins=wins, mean_l2=ratio, ratio=ratio, distances=[])
    perfect = PerfectKnowledgeResult(
        images=10, purpose_made=None, generic=attack, worst=attack, generic_over_purpose_made=None, flat=flat
    )
    assert (
        compute_image_verdict([ZeroKnowledgeResult(attack="FGSM", examples=10, stopped=stopped)], perfect)
        == verdict
    )


@pytest.mark.parametrize(
    ("plain_rates", "adaptive_rates", "success_count", "ratio", "verdict"),
    [
        ((0, 0.1), (0, 0), 10, 1.0, "ineffective"),
        ((0, 0.4), (0, 0), 10, 2.0, "bypassed"),
        ((0.1, 1), (0, 0.1), 10, 1.2, "bypassed"),
        ((0.1, 1), (0, 0.1), 10, 2.0, "costly"),
        ((0.1, 1), (0, 0.1), 8, 1.2, "held"),
        ((0.1, 1), (0, 0.9), 10, 1.2, "held"),
    ],
)
def test_set_verdict_uses_the_largest_sets(plain_rates, adaptive_rates, success_count, ratio, verdict):
    results = [
        SetTestResult(attack=attack, size=10 * index, flagged=rate)
        for attack, rates in (("C&W", plain_rates), ("Adaptive", adaptive_rates))
        for index, rate in enumerate(rates, 1)
    ]
    adaptive = AdaptiveAttackResult(wins=success_count, mean_l2=1, ratio=ratio, distances=[1] * 10)
    assert compute_set_verdict(results, adaptive) == verdict
