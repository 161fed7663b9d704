"""The stages after CROWN, on one input: optimized bounds, and then branch and bound."""

import math
from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from brittle.certifying.branch_and_bound import BranchAndBound
from brittle.certifying.network import ReLUNode
from brittle.certifying.propagation import (
    BOUND_METHODS,
    compute_upper_bound,
    evaluate_at_center,
    optimize_intermediate_bounds,
)
from brittle.certifying.relaxation import Relaxation
from brittle.certifying.tightening import tighten_relus
from brittle.certifying.zonotope import Zonotope, ZonotopeTooLargeError

DEFAULT_BRANCHES = 512
# The search stops if a bound exceeds this multiple of the clean margin: CROWN's bound, or an optimized one.
# Both are about twice the largest ratio at which a search has been seen to succeed.
MAX_CROWN_RATIO, MAX_OPTIMIZED_RATIO = 6, 3
# With at most this many unstable ReLUs, branching is cheap and can close any gap.
MAX_EXHAUSTIVE_RELU_COUNT = 64
# The maximum number of nonzero weights in a zonotope. Each takes about 30 bytes.
MAX_ENTRY_COUNT = 2**23


class Attempt(NamedTuple):
    """A tightening of the intermediate bounds, followed by branching."""

    # The number of subdomains, including those of earlier attempts.
    max_total_branches: float
    # A layer's limits: on its unstable ReLUs, and on their product with the zonotope's entry count.
    max_neuron_count: int = 0
    max_work: int = 0
    steps: int = 0


# A few splits often suffice. Next come the dense layers, where few neurons carry much weight, and then all.
ATTEMPTS = (Attempt(16), Attempt(DEFAULT_BRANCHES, 128, 2**25, 8), Attempt(math.inf, 1024, 2**29, 16))


class ProofSearch:
    """Tries to prove that `objectives`, of shape (count, outputs), are negative around one input."""

    def __init__(self, relaxation: Relaxation, objectives: Tensor, on_step: Callable[[], None]) -> None:
        self.relaxation, self.objectives, self.on_step = relaxation, objectives, on_step
        self.search: BranchAndBound | None = None

    @property
    def is_promising(self) -> bool:
        """Whether branching may still prove the objectives."""
        search = self.search
        return bool(
            search
            and not search.has_counterexample
            and not self._is_futile(search.objectives, search.get_objective_bounds(), MAX_OPTIMIZED_RATIO)
        )

    @property
    def seeds(self) -> Tensor | None:
        """Flat inputs from the unproved subdomains, from which an attack may succeed."""
        return self.search.seeds if self.search else None

    def optimize_bounds(self, crown_bounds: Tensor) -> bool:
        """Return whether the objectives are proved without splits."""
        if not self._count_unstable() or self._is_futile(self.objectives, crown_bounds, MAX_CROWN_RATIO):
            return False
        try:
            zonotope = Zonotope(self.relaxation, self.relaxation.network.output_index, MAX_ENTRY_COUNT)
        except ZonotopeTooLargeError:
            return self._optimize_slopes()
        self.search = BranchAndBound(zonotope, self.objectives, self.on_step)
        return not self.search.queue

    def run_branching(self, branches: int) -> bool:
        """Return whether branch and bound proves the objectives within `branches` subdomains.

        Attempts have increasing costs, so a larger budget proves at least what a smaller one does.
        """
        total = 0
        for attempt in ATTEMPTS:
            budget = min(branches, attempt.max_total_branches) - total
            if budget <= 0 or not self.is_promising:
                return False
            if self._tighten_search(attempt).run_branching(int(budget)):
                return True
            total += int(budget)
        return False

    def _tighten_search(self, attempt: Attempt) -> BranchAndBound:
        """Start a new search on the unproved objectives, if `attempt` tightens some layer."""
        assert self.search
        previous = self.search.zonotope
        max_count = min(attempt.max_neuron_count, attempt.max_work // max(previous.entry_count, 1))
        self.relaxation = tighten_relus(self.relaxation, max_count, attempt.steps, self.on_step)
        if self.relaxation is not previous.relaxation and self._count_unstable():
            zonotope = Zonotope(self.relaxation, self.relaxation.network.output_index)
            objectives = self.search.objectives[self.search.get_objective_bounds() >= 0]
            self.search = BranchAndBound(zonotope, objectives, self.on_step)
        return self.search

    def _optimize_slopes(self) -> bool:
        """Run α-CROWN through the network's own layers, which needs no memory for a zonotope."""
        method, relaxation, objectives = BOUND_METHODS["alpha-crown"], self.relaxation, self.objectives
        bounds = compute_upper_bound(relaxation, objectives[None], method)[0]
        if (bounds >= 0).any() and not self._is_futile(objectives, bounds, MAX_OPTIMIZED_RATIO):
            relaxation = optimize_intermediate_bounds(relaxation, method.inner_steps)
            bounds = bounds.minimum(compute_upper_bound(relaxation, objectives[None], method)[0])
        return bool(((bounds < 0) & bounds.isfinite()).all())

    def _count_unstable(self) -> int:
        nodes, bounds = self.relaxation.network.nodes, self.relaxation.bounds
        return sum(int(bounds[node.source].unstable.sum()) for node in nodes if isinstance(node, ReLUNode))

    def _is_futile(self, objectives: Tensor, bounds: Tensor, max_ratio: float) -> bool:
        margins = -evaluate_at_center(self.relaxation, objectives[None])[0]
        return self._count_unstable() > MAX_EXHAUSTIVE_RELU_COUNT and bool(
            (bounds > max_ratio * margins).any()
        )
