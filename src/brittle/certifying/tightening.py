"""Tighter bounds on the inputs of unstable ReLUs, from the relaxation with hull cuts."""

from collections.abc import Callable

import torch

from brittle.certifying.dual_solver import DualSolver
from brittle.certifying.network import ReLUNode
from brittle.certifying.relaxation import ActivationLines, Relaxation
from brittle.certifying.zonotope import Zonotope

BATCH_SIZE = 64


def tighten_relus(
    relaxation: Relaxation, max_neuron_count: int, steps: int, on_step: Callable[[], None] = lambda: None
) -> Relaxation:
    """Tighten the `relaxation` of one input, in the layers with at most `max_neuron_count` unstable ReLUs.

    The result is a new object, unless no layer qualifies.
    """
    for index in list(relaxation.activations)[1:]:
        node = relaxation.network.nodes[index]
        if not isinstance(node, ReLUNode):
            continue
        bounds = relaxation.bounds[node.source]
        unstable = bounds.unstable[0].nonzero()[:, 0]
        if (
            not 0 < len(unstable) <= max_neuron_count
            or not (zonotope := Zonotope(relaxation, node.source)).layers
        ):
            continue
        solver, max_changes = DualSolver(zonotope), bounds.center.new_full((1, 2 * node.size), torch.inf)
        for sides in torch.cat([unstable, unstable + node.size]).split(BATCH_SIZE):
            on_step()
            rows = zonotope.express_neurons(node.source, sides % node.size, 2.0 * (sides >= node.size) - 1)
            max_changes[0, sides] = solver.minimize_bounds(
                rows, solver.init_state(len(sides)), steps, False
            ).bounds
        relaxation = relaxation.copy()
        relaxation.bounds[node.source] = bounds.tighten_bounds(max_changes)
        relaxation.activations[index] = ActivationLines.from_relu(
            relaxation.bounds[node.source], parallel=False
        )
    return relaxation
