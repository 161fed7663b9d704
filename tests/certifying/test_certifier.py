"""Certificates against exact answers: closed forms for linear models, and a MILP for small networks."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.optimize import Bounds, LinearConstraint, milp
from torch import nn

from brittle import InputError
from brittle.certifying import output_bounds, trace
from brittle.certifying.branch_and_bound import BranchAndBound
from brittle.certifying.certifier import METHOD_SEQUENCES, Certifier
from brittle.certifying.dual_solver import DualSolver
from brittle.certifying.hull_cuts import CutGenerator
from brittle.certifying.linear_forms import LinearForm
from brittle.certifying.network import ReLUNode
from brittle.certifying.proof_search import ProofSearch
from brittle.certifying.propagation import BOUND_METHODS, propagate_bounds
from brittle.certifying.tightening import tighten_relus
from brittle.certifying.zonotope import Zonotope
from brittle.core.criterion import ClassificationCriterion
from brittle.core.norms import NORMS
from brittle.core.threat import LpBall


def compute_exact_maximum(model, x, radius, objective):
    """Return the maximum of objective · output over the box, by mixed-integer programming."""
    *hidden, last = ([part.double().numpy() for part in (layer.weight, layer.bias)] for layer in model[1::2])
    units, start = sum(len(bias) for _, bias in hidden), len(x)
    low, high = (x - radius).clamp(0, 1).double().numpy(), (x + radius).clamp(0, 1).double().numpy()
    variables, big_m, constraints = np.eye(start + 2 * units), 10, []
    previous = variables[:start]
    for weight, bias in hidden:
        output, is_active = (variables[first : first + len(bias)] for first in (start, start + units))
        constraints += [
            LinearConstraint(output - weight @ previous, lb=bias),
            LinearConstraint(output - weight @ previous + big_m * is_active, ub=bias + big_m),
            LinearConstraint(output - big_m * is_active, ub=0),
        ]
        previous, start = output, start + len(bias)
    limits = Bounds([*low, *[0] * 2 * units], [*high, *[big_m] * units, *[1] * units])
    integrality = [0] * (len(x) + units) + [1] * units
    solved = milp(
        -objective.numpy() @ last[0] @ previous,
        constraints=constraints,
        bounds=limits,
        integrality=integrality,
    )
    return float(objective.numpy() @ last[1] - solved.fun)


def relax_network(model, x, radius, norm="linf"):
    """Return the CROWN relaxation around the first row of `x`."""
    center, box = x[:1].flatten(1), (torch.tensor(0.0), torch.tensor(1.0))
    radii = torch.full_like(center, radius)
    return propagate_bounds(trace(model, x), center, radii, norm, box, BOUND_METHODS["crown"])


def build_zonotope(relaxation):
    return Zonotope(relaxation, relaxation.network.output_index)


@pytest.mark.parametrize("seed", range(6))
def test_branching_converges_to_exact_maximum_from_above(random_mlp, seed):
    model, x = random_mlp(seed, 4, 8, 8, 1)
    maximum = compute_exact_maximum(model, x[0], 0.4, torch.ones(1).double())

    def build_search(threshold):
        relaxation = tighten_relus(relax_network(lambda x: model(x) - threshold, x, 0.4), 8, 16)
        return BranchAndBound(build_zonotope(relaxation), torch.ones(1, 1))

    # The property is false and counterexamples are ignored, so some subdomain must always stay unproved.
    search = build_search(maximum - 1e-4)
    while search.queue[0].candidates:
        search.split_worst()
        assert search.get_objective_bounds() >= 1e-4 - 1e-6
    assert build_search(maximum + 0.002).run_branching(4096)


@pytest.mark.parametrize("seed", range(3))
def test_tightened_bounds_contain_exact_range(random_mlp, seed):
    model, x = random_mlp(seed, 6, 10, 4, 1)
    loose = relax_network(model, x, 0.5)
    source = loose.network.output_index - 2
    before, after = loose.bounds[source], tighten_relus(loose, 4, 30).bounds[source]
    for neuron in before.unstable[0].nonzero()[:, 0]:
        objective = torch.eye(4).double()[neuron]
        assert after.upper[0, neuron] >= compute_exact_maximum(model[:4], x[0], 0.5, objective)
        assert after.lower[0, neuron] <= -compute_exact_maximum(model[:4], x[0], 0.5, -objective)
    assert (after.upper - after.lower).sum() < (before.upper - before.lower).sum()


def test_hull_cuts_are_exact_where_chords_are_not():
    def model(x):
        # The maximum is 0.25, at the vertex (1, 0). There the chord of the ReLU is 0.5 and not 0.
        return (x[:, :1] + x[:, 1:] - 1).relu() + 0.25 * x[:, :1] - 1.5 * x[:, 1:]

    x = torch.full((1, 2), 0.5)
    zonotope = build_zonotope(relax_network(model, x, 0.5))
    solver = DualSolver(zonotope)
    solution = solver.minimize_bounds(zonotope.express_outputs(torch.ones(1, 1)), solver.init_state(1), 30)
    assert output_bounds(trace(model, x), x, 0.5, method="alpha-crown")[1] >= 0.75
    assert 0.25 <= solution.bounds < 0.251


def compute_relu_inputs(relaxation, points):
    """Return the input of each unstable ReLU, with one column per point."""
    network, columns = relaxation.network, []
    for node in network.nodes:
        if isinstance(node, ReLUNode):
            prefix = replace(network, nodes=network.nodes[: node.source + 1])
            columns.append(prefix.evaluate_from(0, points)[:, relaxation.bounds[node.source].unstable[0]])
    return torch.cat(columns, 1).T


@pytest.mark.parametrize("seed", range(12))
def test_any_dual_variables_bound_points_satisfying_splits(random_mlp, random_network, seed):
    model, x = random_mlp(seed, 3, 12, 12, 4) if seed < 4 else random_network(seed, is_smooth=seed > 9)
    if seed > 9:
        # An unstable ReLU behind the smooth activations.
        model[-1].bias.data -= model(x[:1])[0].detach()
        model.append(nn.ReLU())
    norm = ("linf", "l2")[seed % 2]
    relaxation = relax_network(model, x, 0.6 if seed < 4 else 0.1, norm)
    zonotope, generator = build_zonotope(relaxation), torch.Generator().manual_seed(0)
    solver, directions = DualSolver(zonotope), torch.randn(64, zonotope.input_count, generator=generator)
    points = zonotope.to_inputs(zonotope.region.compute_maximizer(LinearForm(directions[None]))[0])
    assert (
        NORMS[norm].compute_norm((points - x[:1].flatten(1))[:, None, None]).max()
        <= (0.6 if seed < 4 else 0.1) + 1e-5
    )
    objectives = torch.randn(len(points), 4, generator=generator)
    values = (model(points.view(-1, *x.shape[1:])) * objectives).sum(1)
    state = torch.rand(solver.init_state(len(points)).shape, generator=generator)
    variables = solver.get_variables(state)
    # Cuts are tightest at their anchor, so an invalid one would show there.
    variables.anchor.mul_(2).sub_(1)[: zonotope.input_count] = directions.T.sign()
    is_split = variables.split < torch.linspace(0, 1.2, len(points))
    variables.split.copy_(compute_relu_inputs(relaxation, points).sign() * is_split)
    variables.multiplier.mul_(0.01)
    for steps in (1, 12):
        assert (
            values <= solver.minimize_bounds(zonotope.express_outputs(objectives), state, steps).bounds
        ).all()


@pytest.mark.parametrize("activation", [nn.SiLU(), nn.Tanh()], ids=["silu", "tanh"])
def test_zonotope_error_covers_smooth_activations(random_mlp, activation):
    model, x = random_mlp(0, 2, 3, 2)
    model[1].weight *= 6
    model[2] = activation
    zonotope = build_zonotope(relax_network(model, x, 0.5))
    rows, symbols = (
        zonotope.express_outputs(torch.eye(2)),
        torch.cartesian_prod(*[torch.linspace(-1, 1, 21)] * 2),
    )
    deviations = (model(zonotope.to_inputs(symbols)) - rows.center - symbols @ rows.weights).abs().amax(0)
    assert (deviations <= rows.error).all()
    assert (deviations > 0.2 * rows.error).all()


def test_cuts_bound_relu_at_every_vertex(random_mlp):
    model, x = random_mlp(0, 6, 40, 1)
    relaxation = relax_network(model, x, 0.5)
    zonotope, generator = build_zonotope(relaxation), torch.Generator().manual_seed(0)
    vertices = torch.cartesian_prod(*[torch.tensor([-1.0, 1.0])] * 6)
    anchors = torch.cat([vertices, (2 * torch.randn(64, 6, generator=generator)).clamp(-1, 1)]).T.contiguous()
    cut_generator, weights = CutGenerator(zonotope), zonotope.layers[0].matrix.values
    cuts = cut_generator.build_cuts(anchors, anchors.abs())
    # Shape (ReLUs, symbols, anchors).
    planes = weights[..., None] * (cuts.slope[:, None] + cuts.even[:, None] * anchors.abs())
    planes += weights.abs()[..., None] * cuts.odd[:, None] * anchors
    heights = vertices @ planes + cut_generator.intercept[..., None]
    gaps = heights - compute_relu_inputs(relaxation, zonotope.to_inputs(vertices)).relu()[..., None]
    assert (gaps >= -DualSolver(zonotope).rounding_error[..., None]).all()
    assert gaps.diagonal(0, 1, 2).max() < 1e-4


def test_too_large_zonotope_falls_back_to_optimized_slopes(random_mlp, monkeypatch):
    model, x = random_mlp(1, 8, 32, 32, 1)
    network = trace(model, x)
    crown, optimized = (
        output_bounds(network, x[:1], 0.3, method=name, box=(0, 1))[1] for name in ("crown", "alpha-crown")
    )
    monkeypatch.setattr("brittle.certifying.proof_search.MAX_ENTRY_COUNT", 10)
    for threshold, expected in ((crown - 1e-3, True), (optimized - 1e-3, False)):
        relaxation = relax_network(lambda x, threshold=threshold: model(x) - threshold, x, 0.3)
        search = ProofSearch(relaxation, torch.ones(1, 1), lambda: None)
        assert search.optimize_bounds((crown - threshold)[0]) == expected
        assert not search.is_promising


def test_tighter_methods_certify_more_and_stay_sound(random_mlp):
    model, _ = random_mlp(10, 4, 10, 10, 2)
    x = torch.rand(24, 4, generator=torch.Generator().manual_seed(0))
    model[-1].bias -= model(x).mean(0)
    labels, ball = model(x).argmax(1), LpBall(NORMS["linf"], 0.15)
    objectives = torch.eye(2).double()[1 - labels] * 2 - 1
    robust = torch.tensor(
        [
            compute_exact_maximum(model, image, ball.eps, objective) < 0
            for image, objective in zip(x, objectives, strict=True)
        ]
    )
    counts = {}
    for method in METHOD_SEQUENCES:
        certifier = Certifier(trace(model, x), method)
        proved = certifier.certify_batch(x, ClassificationCriterion(labels), ball)
        assert not (proved & ~robust).any()
        counts[method] = int(proved.sum())
        assert sum(stage.proved for stage in certifier.stages.values()) == counts[method]
    assert counts["interval"] < counts["crown"] <= counts["alpha-crown"] < counts["branch-and-bound"]
    assert counts["branch-and-bound"] == robust.sum() < len(x)


@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_linear_model_is_certified_exactly(linear_case, norm):
    case = linear_case()
    ball, network = case.splitting_ball(NORMS[norm]), trace(case.logits, case.x)
    proved = Certifier(network).certify_batch(case.x, ClassificationCriterion(case.labels), ball)
    assert proved.tolist() == (case.best_margins(ball) < 0).tolist()


def test_tie_is_not_certified():
    x = torch.full((1, 2), 0.5)
    assert not Certifier(trace(torch.relu, x)).certify_batch(
        x, ClassificationCriterion(torch.tensor([0])), LpBall(NORMS["linf"], 0.0)
    )


def test_large_network_uses_intervals_or_raises(random_mlp, monkeypatch):
    network = trace(*random_mlp(0, 4, 8, 2))
    monkeypatch.setattr("brittle.certifying.certifier.MAX_RELU_COUNT", 7)
    assert Certifier(network).method == "interval"
    with pytest.raises(InputError, match="8 ReLUs, and crown supports up to 7"):
        Certifier(network, "crown")
