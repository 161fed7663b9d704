"""The audit against exact answers, and against the failure modes of adaptive budget allocation."""

import pytest
import torch

import brittle
from brittle.core.norms import NORMS
from brittle.core.threat import LpBall
from brittle.training.demo import load_demo

LINF = NORMS["linf"]


def run_audit(case, ball, model=None, **options):
    return brittle.audit(model or case.logits, (case.x, case.labels), ball.eps, ball.norm.name, **options)


def count_passes(result):
    return result.record.cost.forward + result.record.cost.backward


@pytest.fixture(scope="module")
def robust_demo():
    demo = load_demo()
    return demo.models["hardened"], demo.data


@pytest.mark.parametrize("classes", [2, 3, 10])
def test_audit_breaks_exactly_the_non_robust_images(linear_case, norm, classes):
    case = linear_case(classes=classes, count=24)
    ball = case.splitting_ball(norm)
    result = run_audit(case, ball)
    assert torch.equal(result.robust, case.best_margins(ball) < 0)
    assert result.reliable
    assert ball.contains(case.x, result.adversarial).all()
    assert torch.equal(case.logits(result.adversarial).argmax(1) == case.labels, result.robust)
    assert torch.equal(result.adversarial[result.robust], case.x[result.robust])


@pytest.mark.parametrize("shape", [(1, 1, 9), (3, 7, 2), (5, 4, 4)])
def test_audit_supports_any_image_shape(linear_case, shape):
    case = linear_case(shape=shape)
    ball = case.splitting_ball(LINF)
    assert torch.equal(run_audit(case, ball).robust, case.best_margins(ball) < 0)


def test_screening_limits_cost_with_1000_classes(linear_case):
    case = linear_case(shape=(1, 4, 4), classes=1000, count=4)
    ball = case.splitting_ball(LINF)
    result = run_audit(case, ball)
    assert torch.equal(result.robust, case.best_margins(ball) < 0)
    assert result.record.cost.backward < 1000 * result.robust.sum()


def test_distant_class_with_large_gradient_is_found():
    weights, bias = torch.zeros(10, 16), -torch.arange(10.0)
    weights[1:9], weights[9] = 0.01, -8

    def model(x):
        return (x.flatten(1) - 0.5) @ weights.T + bias

    # Only the last class can succeed: it gains 8 * 16 * 0.1 = 12.8 against a margin of 9.
    result = brittle.audit(model, (torch.full((3, 1, 4, 4), 0.5), torch.zeros(3).long()), 0.1)
    assert result.record.per_image.adversarial_predicted == [9, 9, 9]


def test_targeted_audit_counts_only_the_target_class(linear_case):
    case = linear_case(classes=2, count=24)
    ball = case.splitting_ball(LINF)
    expected = (case.best_margins(ball) < 0) | (case.labels == 1)
    assert torch.equal(run_audit(case, ball, target=1).robust, expected)


def test_each_norm_and_radius_gets_exact_accuracy(linear_case):
    case = linear_case(count=24)
    eps = {name: [case.splitting_ball(NORMS[name]).eps * k for k in (0.4, 1, 1.7)] for name in ("linf", "l2")}
    result = brittle.audit(case.logits, (case.x, case.labels), eps)
    is_robust = {
        name: [case.best_margins(LpBall(NORMS[name], e)) < 0 for e in radii] for name, radii in eps.items()
    }
    for norm_result in result.record.norms:
        expected = [float(mask.double().mean()) for mask in is_robust[norm_result.norm]]
        assert [point.robust_accuracy for point in norm_result.curve] == pytest.approx(expected)
    assert torch.equal(result.robust, is_robust["linf"][-1] & is_robust["l2"][-1])
    assert result.robust_accuracy == pytest.approx(float(result.robust.double().mean()))


def test_curve_costs_less_than_separate_radii(robust_demo):
    radii = [0.025, 0.05, 0.1]
    separate_passes = sum(count_passes(brittle.audit(*robust_demo, eps, limit=200)) for eps in radii)
    assert count_passes(brittle.audit(*robust_demo, radii, limit=200)) < 0.85 * separate_passes


def test_verdicts_do_not_depend_on_batch_size(linear_case):
    case = linear_case(count=24)
    ball = case.splitting_ball(NORMS["l2"])

    def compute_nonlinear_logits(x):
        return case.logits(x) + 0.3 * case.logits((x - 0.5).relu())

    first, second = (run_audit(case, ball, compute_nonlinear_logits, batch_size=size) for size in (7, 128))
    assert torch.equal(first.robust, second.robust)
    assert 0 < first.robust.sum() < 24


def test_efforts_are_ordered_by_cost_and_strength(robust_demo):
    quick, standard, thorough = (
        brittle.audit(*robust_demo, 0.1, effort=effort, limit=10)
        for effort in ("quick", "standard", "thorough")
    )
    assert (
        3 * count_passes(quick)
        <= count_passes(standard)
        < count_passes(thorough)
        <= 9767 * thorough.robust.sum()
    )
    assert quick.robust.sum() >= standard.robust.sum() >= thorough.robust.sum() > 0


def test_unmasked_network_passes_checks_and_matches_autoattack(robust_demo):
    standard, autoattack = (
        brittle.audit(*robust_demo, 0.13, effort=e, limit=12) for e in ("standard", "autoattack")
    )
    assert {check.status for check in standard.record.checks} == {"passed"}
    assert len(standard.record.checks) >= 8
    assert not (standard.robust & ~autoattack.robust).any()
    assert 10 * count_passes(standard) < count_passes(autoattack)


def test_few_zero_gradient_images_are_broken_in_large_shard():
    """Ten of 400 images have a zero gradient, so a ranking by progress would put them last."""
    x = torch.full((400, 1, 4, 4), 0.3)
    x[::40] = 0.7

    class ZeroGradient(torch.autograd.Function):
        @staticmethod
        def forward(ctx, values):
            return values.clone()

        @staticmethod
        def backward(ctx, upstream):
            return torch.zeros_like(upstream)

    def model(images):
        mean = images.mean((1, 2, 3))
        other_logit = torch.where(mean > 0.5, 20 * (ZeroGradient.apply(mean) - 0.79), mean - 1)
        return torch.stack([torch.zeros_like(other_logit), other_logit], 1)

    result = brittle.audit(model, (x, torch.zeros(400).long()), 0.1)
    assert torch.equal(~result.robust, x[:, 0, 0, 0] > 0.5)


def test_images_that_only_a_distant_class_breaks_are_found(robust_demo):
    result = brittle.audit(*robust_demo, 0.1)
    # APGD-T breaks these, through classes whose clean margin is over twice that of the nearest.
    assert not result.robust[[164, 191, 632, 677]].any()
