"""Bounds are sound on any network, and as tight as their definitions."""

import pytest
import torch
from torch import nn

from brittle import InputError
from brittle.certifying import output_bounds, propagation, trace
from brittle.certifying.linear_forms import LinearForm
from brittle.certifying.network import Network
from brittle.core.draws import fork_rng
from brittle.core.norms import NORMS

METHODS = list(propagation.BOUND_METHODS)


def generate_extreme_points(model, x, radius, norm, box, steps=6):
    """Return random points of the ball, and the iterates of an attack on each output in each direction."""
    generator, classes = torch.Generator().manual_seed(0), model(x).shape[1]
    centre = x.expand(2 * classes, *x.shape).flatten(0, 1)
    objectives = torch.cat([torch.eye(classes), -torch.eye(classes)]).repeat_interleave(len(x), 0)
    direction, points_per_step = torch.randn(centre.shape, generator=generator), []
    for _ in range(steps):
        unit = direction.sign() if norm == "linf" else NORMS["l2"].normalize(direction)
        point = centre + unit * radius
        point = (point.clamp(*box) if box else point).requires_grad_()
        points_per_step.append(point.detach().view(-1, *x.shape))
        (gradient,) = torch.autograd.grad((model(point) * objectives).sum(), point)
        direction = NORMS["l2"].normalize(gradient * radius) + 0.3 * NORMS["l2"].normalize(direction)
    return torch.cat(points_per_step)


@pytest.mark.parametrize("seed", range(36))
def test_attacked_outputs_stay_within_bounds(random_network, seed):
    model, x = random_network(seed, is_smooth=seed >= 24)
    network, norm, box = trace(model, x), ("linf", "l2")[seed % 2], (0, 1) if seed % 3 else None
    radius = (0.003, 0.03, 0.2)[seed // 2 % 3] * (1 if norm == "linf" else 8)
    if seed % 4 > 1:
        radius = (
            radius * (torch.rand(x.shape[1:], generator=torch.Generator().manual_seed(seed)) * 2 - 0.5).relu()
        )
    points = generate_extreme_points(model, x, radius, norm, box)
    outputs = model(points.flatten(0, 1)).view(len(points), len(x), -1)
    for method in METHODS:
        lower, upper = output_bounds(network, x, radius, norm, method, box)
        assert (lower <= outputs.amin(0)).all(), method
        assert (outputs.amax(0) <= upper).all(), method


@pytest.mark.parametrize("seed", range(24, 36))
def test_every_neuron_stays_within_bounds(random_network, seed):
    model, x = random_network(seed, is_smooth=seed >= 32)
    network, flat = trace(model, x), x.flatten(1)
    box, points = (
        (torch.tensor(0.0), torch.tensor(1.0)),
        generate_extreme_points(model, x, 0.02, "linf", (0, 1), steps=2),
    )
    node_bounds = propagation.propagate_bounds(
        network, flat, torch.full_like(flat, 0.02), "linf", box, propagation.BOUND_METHODS["crown"]
    ).bounds
    for index, bounds in node_bounds.items():
        prefix = Network(network.nodes[: index + 1], network.input_shape, (-1,), network.device)
        values = prefix.evaluate_from(0, points.flatten(2))
        assert ((bounds.lower <= values) & (values <= bounds.upper)).all()


def build_double_padding_network():
    """Without a ReLU between two convolutions, only the padding mask clears weights on the padding."""
    with fork_rng():
        first, second = (nn.Conv2d(2, 2, 3, padding=1) for _ in range(2))
        model = nn.Sequential(first, second, nn.ReLU(), nn.Flatten(), nn.Linear(128, 3))
        return model, torch.rand(2, 2, 8, 8)


@pytest.mark.parametrize("seed", range(36, 48))
def test_windows_and_chunks_do_not_change_bounds(random_network, monkeypatch, seed):
    model, x = random_network(seed) if seed > 37 else build_double_padding_network()
    settings = (0.02 if seed % 3 else 0.2, ("linf", "l2")[seed % 2], "crown", (0, 1))
    monkeypatch.setattr(propagation, "MAX_SMALL_LAYER_SIZE", 0)
    windowed = output_bounds(trace(model, x), x, *settings)
    from_indices = LinearForm.from_indices
    monkeypatch.setattr(
        LinearForm, "from_indices", lambda indices, signs, size, _: from_indices(indices, signs, size, None)
    )
    monkeypatch.setattr(propagation, "get_max_weight_count", lambda _: 20_000)
    network = trace(model, x)
    dense = [
        torch.cat(side)
        for side in zip(*(output_bounds(network, image[None], *settings) for image in x), strict=True)
    ]
    torch.testing.assert_close(list(windowed), dense, atol=1e-4, rtol=1e-4)


def compute_reference_bounds(layers, x, radius, parallel):
    """Compute Fast-Lin or CROWN as in the papers, for one input, in float64."""
    node_bounds = []
    for depth in range(len(layers)):
        sides = []
        for sign in (-1, 1):
            rows, constant = sign * layers[depth].weight.double(), sign * layers[depth].bias.double()
            for layer, (low, high) in zip(layers[:depth][::-1], node_bounds[::-1], strict=True):
                upper_slope = high.relu() / (high.relu() + (-low).relu())
                constant = constant + rows.relu() @ (upper_slope * (-low).relu())
                rows = rows * torch.where(
                    rows > 0, upper_slope, upper_slope if parallel else upper_slope.round()
                )
                rows, constant = rows @ layer.weight.double(), constant + rows @ layer.bias.double()
            sides.append(sign * (rows @ x.double() + rows.abs().sum(1) * radius + constant))
        node_bounds.append(sides)
    return [side.float() for side in node_bounds[-1]]


@pytest.mark.parametrize("method", ["fast-lin", "crown"])
def test_bounds_match_reference_implementation(random_mlp, method):
    model, x = random_mlp(0, 5, 40, 150, 3)
    actual = output_bounds(trace(model, x), x, 0.05, method=method)
    for row, image in enumerate(x):
        expected = compute_reference_bounds(model[1::2], image, 0.05, method == "fast-lin")
        torch.testing.assert_close([side[row] for side in actual], expected, atol=2e-4, rtol=0)


def test_each_method_tightens_the_previous(random_mlp):
    model, x = random_mlp(1, 8, 32, 32, 32, 3)
    network = trace(model, x)
    widths = [-torch.sub(*output_bounds(network, x, 0.15, method=method)) for method in METHODS]
    assert widths[0].mean() > widths[1].mean() > widths[2].mean() > widths[3].mean()
    assert (widths[3] <= widths[2] + 1e-5).all()


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(("norm", "dual"), [("linf", 1), ("l2", 2)])
def test_linear_model_is_bounded_exactly(random_mlp, method, norm, dual):
    model, x = random_mlp(2, 7, 3)
    radii = torch.tensor([0.1, 0, 0.3, 0.2, 0, 1, 0.5])
    half_width = (model[1].weight * radii).norm(dual, 1)
    actual = output_bounds(trace(model, x), x, radii, norm, method)
    torch.testing.assert_close(actual, (model(x) - half_width, model(x) + half_width), atol=2e-5, rtol=0)


@pytest.mark.parametrize("method", METHODS)
def test_zero_radius_bounds_the_output_tightly(random_network, method):
    model, x = random_network(3)
    lower, upper = output_bounds(trace(model, x), x, 0, method=method)
    assert ((lower <= model(x)) & (model(x) <= upper)).all()
    assert (upper - lower).max() < 0.01


@pytest.mark.parametrize("method", METHODS)
def test_rounding_margin_covers_coarse_rounding(method):
    def model(x):
        # In exact arithmetic this is the identity. In float32 it moves in steps of 1/16.
        return ((x + 1e6) - 1e6).relu()

    x = torch.linspace(0.1, 0.9, 30)[:, None]
    lower, upper = output_bounds(trace(model, x), x, 0.02, method=method)
    assert (model(x + 0.02) - x).max() > 0.04
    assert ((lower <= model(x - 0.02)) & (model(x + 0.02) <= upper)).all()


@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_centre_may_lie_outside_box(random_mlp, norm):
    model, x = random_mlp(3, 2, 16, 16, 2)
    x[:, 0] = 1.28
    lower, upper = output_bounds(trace(model, x), x, 0.3, norm, "alpha-crown", (0, 1))
    for shift in (-0.1, 0, 0.1):
        outputs = model((x + torch.tensor([0, shift])).clamp(0, 1))
        assert ((lower <= outputs) & (outputs <= upper)).all()


def test_overflow_gives_trivial_bounds(random_mlp):
    model, x = random_mlp(0, 4, 8, 8, 2)
    for method in METHODS:
        lower, upper = output_bounds(trace(model, x), x, 3e38, method=method)
        assert (lower < -1e30).all()
        assert (upper > 1e30).all()


def test_autocast_does_not_affect_bounds(random_mlp):
    model, x = random_mlp(0, 4, 8, 2)
    with torch.autocast("cpu", torch.bfloat16):
        inside = output_bounds(trace(model, x), x, 0.1)
    torch.testing.assert_close(inside, output_bounds(trace(model, x), x, 0.1), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"method": "lp"}, "Unknown method 'lp'"),
        ({"norm": "l1"}, "`norm` must be .* got 'l1'"),
        ({"radius": -1}, "negative"),
        ({"radius": torch.nan}, "negative"),
        ({"radius": torch.ones(3)}, "`radius` must broadcast"),
        ({"box": (1, 0)}, "`box` is empty"),
        ({"centre": torch.zeros(4)}, "`centre` must be a batch"),
        ({"centre": torch.full((1, 4), torch.inf)}, "not finite"),
    ],
)
def test_invalid_arguments_raise(overrides, message):
    network = trace(nn.ReLU(), torch.zeros(1, 4))
    with pytest.raises(InputError, match=message):
        output_bounds(network, **{"centre": torch.zeros(1, 4), "radius": 0.1} | overrides)
