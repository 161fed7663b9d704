"""Defences whose output margin misleads, around a linear classifier whose true verdicts are known."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import brittle
from brittle.models.search import bypass_purification, trace_forward_pass


def run_audit(case, model, **options):
    return brittle.audit(model, (case.x, case.labels), case.ball.eps, **options)


def get_loss_check(result):
    return next(check for check in result.record.checks if check.id == "loss")


def build_anti_adversary(case):
    def model(x):
        with torch.enable_grad():
            leaf = x.detach().requires_grad_()
            logits = case.net(leaf)
            (gradient,) = torch.autograd.grad(logits.amax(1).sum() - logits.mean(1).sum(), leaf)
        return case.net(x + 0.2 * gradient.sign())

    return model


def reflect_margin(logits, period=4.0):
    """Within each period, a smaller top-2 margin becomes a larger one."""
    top = logits.topk(2)
    margin = -top.values.diff()
    return logits.scatter_add(1, top.indices[:, :1], period - 2 * (margin % period))


def build_majority_vote(case):
    """Two members agree everywhere, so they outvote the third."""

    def model(x):
        members = (case.weights, 2 * case.weights, case.weights + 0.3 * case.weights.roll(1, 1))
        return sum(F.one_hot(F.linear(x.flatten(1) - 0.5, weights).argmax(1), 4) for weights in members) / 3

    return model


def build_nearest_neighbour(case):
    """The nearest reference point to the logits is the one on the axis of the largest."""
    references, labels = torch.eye(4).repeat_interleave(3, 0), torch.arange(4).repeat_interleave(3)
    rotation = torch.linalg.qr(torch.randn(9, 4, generator=torch.Generator().manual_seed(0))).Q
    weights, references = rotation @ case.weights, references @ rotation.T

    def model(x):
        similarities = F.linear(x.flatten(1) - 0.5, weights) @ references.T
        return F.one_hot(labels[similarities.topk(3).indices], 4).float().mean(1)

    return model


def build_one_versus_rest(case):
    def model(x):
        return torch.cat([F.linear(x.flatten(1) - 0.5, row[None] / 2).sigmoid() for row in case.weights], 1)

    return model


DEFENCES = {
    "one versus rest": build_one_versus_rest,
    "anti-adversary": build_anti_adversary,
    "reflected margin": lambda case: lambda x: reflect_margin(case.net(x)),
    "majority vote": build_majority_vote,
    "label only": lambda case: lambda x: case.logits(x).argmax(1),
    "nearest neighbour": build_nearest_neighbour,
}


@pytest.mark.parametrize("name", DEFENCES)
def test_internal_scores_give_exact_verdicts(case, name):
    result = run_audit(case, DEFENCES[name](case))
    assert torch.equal(result.robust, case.expected_robust)
    assert result.reliable
    assert get_loss_check(result).status == "handled"
    assert result.record.cost.forward < 1500 * len(case.x)


def test_ordinary_network_has_no_loss_check_or_stage(case):
    record = run_audit(case, case.net).record
    assert "loss" not in {check.id for check in record.checks}
    assert "loss_selection" not in {stage.id for stage in record.stages}


def test_inner_optimiser_is_differentiated(case):
    """The latent converges to a permutation of the image, so neither identity BPDA nor a bypass applies."""
    permutation = torch.randperm(432, generator=torch.Generator().manual_seed(0))

    def model(x):
        with torch.enable_grad():
            latent = x.new_zeros(len(x), 432, requires_grad=True)
            optimiser = torch.optim.SGD([latent], 0.5)
            for _ in range(2):
                optimiser.zero_grad()
                (latent - x.detach().flatten(1)[:, permutation]).square().sum().backward()
                optimiser.step()
        return F.linear(latent.detach() - 0.5, case.weights[:, permutation])

    result = run_audit(case, model)
    assert torch.equal(result.robust, case.expected_robust)
    assert result.reliable
    assert "differentiated through the inner loop" in get_loss_check(result).action


def test_inner_optimiser_with_exploding_gradients_is_attacked_in_l2_and_is_unreliable():
    """The inner step changes no value by more than 0.003, but its derivative is huge at a few values."""
    generator = torch.Generator().manual_seed(0)
    weights = torch.randn(2, 256, generator=generator).sign()
    x = 0.5 + 0.05 * torch.randn(16, 1, 16, 16, generator=generator)

    def model(images):
        with torch.enable_grad():
            latent = images.detach().flatten(1).requires_grad_()
            (gradient,) = torch.autograd.grad((1e5 * latent).sin().pow(101).sum(), latent)
        return F.linear(latent.detach() - 0.5 + 4e-9 * gradient, weights)

    logits = F.linear(x.flatten(1) - 0.5, weights)
    distances = logits.diff().abs()[:, 0] / weights.diff(dim=0).norm()
    eps = float(distances.median())
    result = brittle.audit(model, (x, model(x).argmax(1)), eps, norm="l2")
    assert not result.robust[distances < 0.8 * eps].any()
    assert not result.reliable


def test_purification_that_runs_the_classifier_is_bypassed_at_its_last_call(case):
    def model(x):
        for _ in range(2):
            with torch.enable_grad():
                leaf = x.detach().requires_grad_()
                (gradient,) = torch.autograd.grad(case.net(leaf).amax(1).sum(), leaf)
            x = leaf.detach() + 1e-3 * gradient.sign()
        return case.net(x)

    trace, outputs = trace_forward_pass(model, case.x, case.net(case.x).shape[1])
    leaf = case.x.clone().requires_grad_()
    logits = bypass_purification(model, trace.classifier_input, True, leaf)
    actual, expected = (torch.autograd.grad(each[:, 0].sum(), leaf)[0] for each in (logits, case.net(leaf)))
    assert logits.allclose(outputs)
    assert actual.allclose(expected, rtol=0.02)


def test_scores_that_do_not_decide_are_unreliable(case):
    """Outside PyTorch, the label of the nearest clean image overrides the network near that image."""
    clean, labels = case.x.flatten(1).numpy(), case.labels.numpy()

    def model(x):
        predicted = case.net(x).argmax(1).numpy()
        distances = abs(x.detach().flatten(1).numpy()[:, None] - clean).max(2)
        is_protected = (distances.min(1) < 0.05) & (distances.argmin(1) % 2 == 0)
        return np.where(is_protected, labels[distances.argmin(1)], predicted)

    result = run_audit(case, model, queries=200)
    assert not result.reliable


def test_inflated_margin_outside_torch_is_unreliable(case):
    def model(x):
        logits = (x.detach().numpy().reshape(len(x), -1) - 0.5) @ case.weights.numpy().T
        return logits + 20 * (logits == logits.max(1, keepdims=True))

    result = run_audit(case, model, queries=4000)
    assert "jumps at the decision boundary" in get_loss_check(result).finding
    assert not result.reliable


def test_fitted_head_attacks_classifier_outside_torch(case):
    projection = torch.cat([case.weights, -case.weights])

    def model(x):
        features = F.linear(x.flatten(1) - 0.5, projection).detach().numpy()
        return (features[:, :4] - features[:, 4:]).argmax(1)

    result = run_audit(case, model, queries=50)
    assert torch.equal(result.robust, case.expected_robust)
    assert not result.reliable


def test_autoattack_is_unreliable_with_internal_scores(case):
    data = (case.x[case.expected_robust][:1], case.labels[case.expected_robust][:1])
    result = brittle.audit(build_anti_adversary(case), data, 1 / 255, effort="autoattack")
    assert get_loss_check(result).status == "failed"


def test_top_k_audit_is_unreliable_with_internal_scores(case):
    def model(x):
        members = [
            F.linear(x.flatten(1) - 0.5, case.weights.roll(shift, 1) / 4 + case.weights)
            for shift in (1, 2, 3)
        ]
        return torch.stack([each - each.amax(1, keepdim=True) for each in members]).median(0).values

    result = brittle.audit(model, (case.x, model(case.x).argmax(1)), 1 / 255, top_k=2)
    assert get_loss_check(result).status == "failed"
    assert brittle.audit(case.net, (case.x, case.labels), 1 / 255, top_k=2).reliable


def test_piecewise_constant_scores_are_unreliable(case):
    def model(x):
        return ((x.detach().numpy().reshape(len(x), -1) - 0.5) @ case.weights.numpy().T).round(1)

    result = run_audit(case, model, queries=4000)
    assert "piecewise constant" in get_loss_check(result).finding
    assert not result.reliable
