import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy

import brittle
from brittle.core.draws import make_sample_keys
from brittle.core.norms import NORMS
from brittle.core.threat import LpBall
from brittle.models.architectures import build_architecture
from brittle.models.architectures.config import ArchitectureConfig
from brittle.models.layers import capture_activations, find_layer
from brittle.training.loop import fit_model
from brittle.training.partitioned_threat import PartitionedThreat
from brittle.training.recipes import FGSM, PGD, RECIPES, Fast, Standard, Trades
from brittle.training.recipes.auxiliary import GanDef
from brittle.training.recipes.base import compute_input_gradient
from brittle.training.recipes.baselines import Distillation
from brittle.training.recipes.neuroscience import (
    AnalysisBySynthesis,
    Topographic,
    build_unit_grid,
    compute_topography,
)

BALL = LpBall(NORMS["linf"], 0.1)


@pytest.fixture
def linear_problem():
    """A two-class linear model, images, labels, and the exact worst-case point in `BALL` for each image."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Flatten(), nn.Linear(16, 2))
    x, y = 0.4 + 0.2 * torch.rand(20, 1, 4, 4), torch.arange(20) % 2
    weight = model[1].weight.detach()
    return model, x, y, x + BALL.eps * (weight[1 - y] - weight[y]).sign().view(x.shape)


def make_keys(x):
    return make_sample_keys(0, torch.arange(len(x)))


def test_pgd_loss_equals_exact_worst_case(linear_problem):
    model, x, y, worst_case = linear_problem
    assert PGD(BALL).loss(model, x, y, make_keys(x)).item() == pytest.approx(
        cross_entropy(model(worst_case), y).item()
    )


def test_fgsm_averages_clean_and_adversarial_loss(linear_problem):
    model, x, y, worst_case = linear_problem
    mixed = (cross_entropy(model(x), y) + cross_entropy(model(worst_case), y)) / 2
    assert FGSM(BALL).loss(model, x, y, make_keys(x)).item() == pytest.approx(mixed.item())


def test_fast_leaves_ball_only_with_noise_above_one(linear_problem):
    model, x, y, worst_case = linear_problem
    assert BALL.contains(x, Fast(BALL, 1, noise=1).attack_batch(model, x, y, make_keys(x))).all()
    noise = Fast(BALL, 1).attack_batch(model, x, y, make_keys(x)) - worst_case
    assert 1.9 * BALL.eps < noise.abs().max() <= 2 * BALL.eps + 1e-6


def test_fast_takes_more_steps_at_larger_radii():
    assert [Fast(LpBall(NORMS["linf"], eps)).steps for eps in (1 / 255, 16 / 255, 0.1, 0.3)] == [1, 1, 2, 2]


def test_triage_bounds_loss_of_misclassified_images(linear_problem):
    model, x, y, worst_case = linear_problem
    label_probability = model(worst_case).softmax(1)[range(len(y)), y]
    recipe = Fast(BALL, steps=4, triage=0.5)
    assert recipe.loss(model, x, y, make_keys(x)).item() == pytest.approx(
        (2 - 2 * label_probability.sqrt()).mean().item()
    )
    assert (recipe.apply_schedule(0).triage, recipe.apply_schedule(1).triage) == (0, 0.5)


def test_trades_adds_beta_times_kl_divergence_at_vertex(linear_problem):
    model, x, y, worst_case = linear_problem
    clean = model(x).log_softmax(1)
    corners = [
        (clean.exp() * (clean - model(z).log_softmax(1))).sum(1) for z in (worst_case, 2 * x - worst_case)
    ]
    divergence = (Trades(BALL, beta=3).loss(model, x, y, make_keys(x)) - cross_entropy(clean, y)) / 3
    assert torch.minimum(*corners).mean() - 1e-6 <= divergence <= torch.maximum(*corners).mean() + 1e-6


def test_eps_ramps_up_to_reach_multiple():
    radii = [PGD(BALL, reach=1.5).apply_schedule(progress).threat.eps for progress in (0, 0.05, 0.5, 1)]
    assert radii[0] < radii[1] < radii[2] == radii[3] == pytest.approx(0.15)


def test_several_norms_divide_the_batch_and_ramp_together(linear_problem):
    model, x, y, worst_case = linear_problem
    l2_ball = LpBall(NORMS["l2"], 0.2)
    recipe = Fast(PartitionedThreat((BALL, l2_ball)), steps=30)
    adversarial = recipe.attack_batch(model, x, y, make_keys(x))
    direction = (model[1].weight[1 - y] - model[1].weight[y]).detach()
    assert adversarial[:10].allclose(worst_case[:10])
    gain = ((adversarial - x).flatten(1) * direction).sum(1) / direction.norm(dim=1)
    assert gain[10:].tolist() == pytest.approx([0.2] * 10, rel=0.1)
    assert recipe.threat.contains(x, adversarial).all()
    assert [ball.eps for ball in recipe.apply_schedule(0).threat.balls] == pytest.approx([0.01, 0.02])


def test_l2_attack_beside_linf_crosses_a_region_without_gradient():
    # Only the first pixel matters, and only above 0.3. The others steer FGSM to raise it.
    def model(images):
        values = images.flatten(1)
        score = 100 * (values[:, 0] - 0.3).relu() + 1e-3 * values.sum(1)
        return torch.stack([torch.full_like(score, 5), score], 1)

    x, y = torch.zeros(8, 1, 20, 20), torch.zeros(8, dtype=torch.long)
    l2_ball = LpBall(NORMS["l2"], 0.8)
    recipe = Fast(PartitionedThreat((LpBall(NORMS["linf"], 0.3), l2_ball)))
    assert recipe.steps == 2
    assert recipe.attack_batch(model, x, y, make_keys(x))[4:, 0, 0, 0].tolist() == pytest.approx(
        [0.8] * 4, 0.01
    )
    assert Fast(l2_ball).attack_batch(model, x, y, make_keys(x)).max() < 0.3


def test_gandef_with_zero_gamma_has_gradient_of_mixed_training(linear_problem):
    model, x, y, worst_case = linear_problem
    mixed_gradient = torch.autograd.grad(
        cross_entropy(model(torch.cat([x, worst_case])), y.repeat(2)), model[1].weight
    )[0]
    for gamma, is_equal in ((0, True), (2, False)):
        (phase,) = GanDef(BALL, gamma=gamma).build_phases(model, x[:2])
        discriminator = phase.modules[1]
        # Train the discriminator beyond chance, so that the clamped term has a gradient.
        optimiser = torch.optim.Adam(discriminator.parameters(), 0.03)
        for _ in range(30):
            optimiser.zero_grad()
            phase.loss(x, y, make_keys(x), 1).backward(inputs=list(discriminator.parameters()))
            optimiser.step()
        (gradient,) = torch.autograd.grad(phase.loss(x, y, make_keys(x), 1), model[1].weight)
        assert gradient.allclose(mixed_gradient, atol=1e-6) == is_equal


def test_distillation_masks_gradient_but_audit_succeeds(make_bars):
    x, y = make_bars()
    torch.manual_seed(0)
    model = fit_model(
        build_architecture("small-cnn", (1, 8, 8), 3), x, y, Distillation(), epochs=20, learning_rate=0.02
    )
    assert not compute_input_gradient(model, x, y).any()
    result = brittle.audit(model, (x[:30], y[:30]), 0.45, effort="quick")
    assert (result.clean_accuracy, result.robust_accuracy) == (1, 0)


def test_topographic_training_correlates_neighbouring_units(make_bars):
    x, y = make_bars()
    topographies = []
    for alpha in (0, 4):
        torch.manual_seed(0)
        model = fit_model(
            build_architecture("small-cnn", (1, 8, 8), 3),
            x,
            y,
            Topographic(alpha=alpha),
            epochs=15,
            batch_size=40,
        )
        _, (features,) = capture_activations(model, x, [find_layer(model, x)])
        topographies.append(compute_topography(features, build_unit_grid(features.shape[1])).item())
    assert abs(topographies[0]) < 0.05
    assert topographies[1] > 0.08


def test_pretraining_learns_features_without_labels(make_bars):
    x, y = make_bars()
    model = build_architecture("small-cnn", (1, 8, 8), 3)
    pretraining_phase, _ = Standard(pretraining=1).build_phases(model, x[:2])
    assert pretraining_phase.loss(x, y, make_keys(x), 0) == pretraining_phase.loss(
        x, y.roll(1), make_keys(x), 0
    )
    pretraining_phase.loss(x, y, make_keys(x), 0).backward()
    assert model[0].weight.grad.any()
    assert model[-1].weight.grad is None


def test_synthesis_classifies_and_latent_search_improves_fit(make_bars):
    x, y = make_bars()
    recipe = AnalysisBySynthesis(samples=20)
    torch.manual_seed(0)
    model = recipe.adapt_architecture(
        ArchitectureConfig(architecture="cnn", shape=(1, 8, 8), classes=3, width=0.2)
    ).build_network()
    fit_model(model, x, y, recipe, epochs=20, learning_rate=0.03)
    with torch.inference_mode():
        logits = model(x)
        model.steps = 0
        assert logits.mean() > model(x).mean()
    assert logits.argmax(1).equal(y)


@pytest.mark.usefixtures("single_checkpoint")
@pytest.mark.parametrize("name", [name for name in RECIPES if "classification" in RECIPES[name].tasks])
def test_every_recipe_learns_and_reloads_with_same_outputs(name, make_bars, small_options, tmp_path):
    x, y = make_bars()
    result = brittle.train(
        (x, y), name, **small_options | {"epochs": 12}, learning_rate=0.02, validation_images=4, test_images=6
    )
    assert result.clean_accuracy == 1
    outputs = []
    for model in (result.model, brittle.load_model(result.save(tmp_path))):
        torch.manual_seed(0)
        outputs.append(model(x[:8]))
    assert outputs[0].equal(outputs[1])
