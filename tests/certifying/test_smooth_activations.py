"""The bounds on smooth activations, against dense grids in float64."""

import pytest
import torch

import brittle
from brittle.api.training_config import DEFAULT_ARCHITECTURE
from brittle.certifying import output_bounds, trace
from brittle.certifying.smooth_activations import SMOOTH_ACTIVATIONS
from brittle.core.draws import fork_rng
from brittle.models.architectures import build_architecture


def sample_intervals(count=600):
    """Return intervals with centres and widths on every scale, including points."""
    generator = torch.Generator().manual_seed(0)
    centers = torch.randn(count, generator=generator) * torch.logspace(-1, 2, count)
    radii = 10 ** (10 * torch.rand(count, generator=generator).sqrt() - 7) * (torch.arange(count) % 20 > 0)
    return centers - radii, centers + radii


def build_grid(lower, upper):
    """Return points of each interval: evenly spaced, and more near zero, where the functions bend."""
    lower, upper = lower.double()[:, None], upper.double()[:, None]
    even = lower.lerp(upper, torch.linspace(0, 1, 501).double())
    return torch.cat([even, torch.linspace(-10, 10, 501).double().clamp(lower, upper)], 1)


@pytest.mark.parametrize("name", SMOOTH_ACTIVATIONS)
def test_constants_describe_the_function(name):
    activation = SMOOTH_ACTIVATIONS[name]
    points = torch.linspace(-40, 40, 40_000, dtype=torch.float64, requires_grad=True)
    (first,) = torch.autograd.grad(activation.function(points).sum(), points, create_graph=True)
    (second,) = torch.autograd.grad(first.sum(), points)
    assert (second.abs() <= activation.max_curvature * (-points.abs() / 2).exp() + 1e-12).all()
    assert (first * (points - activation.minimizer).sign() >= -1e-12).all()
    assert first.diff().abs().max() < 0.01


@pytest.mark.parametrize("name", SMOOTH_ACTIVATIONS)
def test_lines_and_ranges_enclose_and_touch_the_function(name):
    activation, (lower, upper) = SMOOTH_ACTIVATIONS[name], sample_intervals()
    points = build_grid(lower, upper)
    values, rounding = activation.function(points), 1e-5 * (1 + points.abs().amax(1))
    slopes, intercepts = (part.double()[..., None] for part in activation.compute_lines(lower, upper))
    below, above = slopes * points + intercepts
    lowest, highest = activation.compute_range(lower, upper)
    for gaps in (values - lowest[:, None], highest[:, None] - values):
        assert (gaps >= 0).all()
        assert (gaps.amin(1) < rounding + 2e-4).all()
    for gaps in (values - below, above - values):
        assert (gaps >= 0).all()
        assert (gaps.amin(1) < rounding + 0.01 * (upper - lower) + 2e-3).all()


def test_lines_of_a_convex_function_are_its_chord_and_middle_tangent():
    lower, upper = torch.tensor([-2.0]), torch.tensor([3.0])
    activation = SMOOTH_ACTIVATIONS["softplus"]
    slopes, _ = activation.compute_lines(lower, upper)
    expected = [
        ((lower + upper) / 2).sigmoid(),
        (activation.function(upper) - activation.function(lower)) / 5,
    ]
    torch.testing.assert_close(slopes, torch.stack(expected), atol=0.02, rtol=0)


def test_curve_on_the_input_is_bounded_exactly():
    def apply_curve(x):
        return (20 * (x - 0.5)).tanh() + 0.1 * x

    x, weights = torch.tensor([[0.1, 0.45, 0.6]]), torch.tensor([[1.0], [-2.0], [3.0]])
    actual = output_bounds(trace(lambda x: apply_curve(x) @ weights, x), x, 0.2)
    expected = [apply_curve(x + sign * 0.2 * weights.T.sign()) @ weights for sign in (-1, 1)]
    torch.testing.assert_close(list(actual), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("architecture", sorted({DEFAULT_ARCHITECTURE, "smooth-cnn"}))
def test_own_smooth_networks_are_certified_below_the_audit(architecture):
    with fork_rng():
        model, x = build_architecture(architecture, (1, 8, 8), 3, width=0.25).eval(), torch.rand(8, 1, 8, 8)
    model[-1].bias.data -= model(x).mean(0).detach()
    result = brittle.audit(model, x, [0.002, 0.3], effort="quick", certify=True)
    small, large = result.record.proofs.norms[0].curve
    assert result.record.proofs.method == "crown"
    assert small.certified_accuracy >= 0.75
    assert large.certified_accuracy <= result.robust_accuracy < 0.5
