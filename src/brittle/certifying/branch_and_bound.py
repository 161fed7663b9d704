"""Branch and bound: split an unstable ReLU into its active and inactive case, and bound each."""

import heapq
import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from brittle.certifying.dual_solver import DualSolver, Solution
from brittle.certifying.zonotope import Zonotope

# Each child starts from its parent's variables, so a few steps suffice.
ROOT_STEPS, CHILD_STEPS, LEAF_STEPS = 16, 6, 48
# The number of subdomains that are bounded together. It is the same on every device, as are the results.
BATCH_SIZE = 32
MAX_CANDIDATE_COUNT = 4
# The maximum number of float16 values stored over all unproved subdomains.
MAX_STORED_VALUES = 2**27
# The search stops if it would fail even with this multiple of its recent rate of progress.
RATE_MULTIPLIER = 1.25
SEED_COUNT = 8


class Subdomain(NamedTuple):
    """A subdomain on which an objective is not yet proved negative. The highest bound sorts first."""

    negated_bound: float
    serial_number: int
    objective_index: int
    # The ReLUs with the highest branching scores.
    candidates: list[int]
    state: Tensor


class BranchAndBound:
    """The search on one input, for a proof that all `objectives`, of shape (count, outputs), are negative."""

    def __init__(
        self, zonotope: Zonotope, objectives: Tensor, on_step: Callable[[], None] = lambda: None
    ) -> None:
        self.zonotope, self.objectives, self.on_step = zonotope, objectives, on_step
        self.solver, self.rows = DualSolver(zonotope), zonotope.express_outputs(objectives)
        self.queue: list[Subdomain] = []
        self._serial_numbers = itertools.count()
        # The inputs of the primal solutions with the highest objectives so far, and those objectives.
        self.seeds = objectives.new_zeros(0, zonotope.relaxation.network.nodes[0].size)
        self.seed_values = objectives.new_zeros(0)
        for indices in torch.arange(len(objectives), device=objectives.device).split(BATCH_SIZE):
            state = self.solver.init_state(len(indices))
            self._enqueue_unproved(indices, state, self._compute_bounds(indices, state, ROOT_STEPS))

    @property
    def has_counterexample(self) -> bool:
        return bool((self.seed_values > 0).any())

    def get_objective_bounds(self) -> Tensor:
        """Return an upper bound on each objective that is not yet proved, and -inf for the others."""
        bounds = [-math.inf] * len(self.objectives)
        for subdomain in self.queue:
            index = subdomain.objective_index
            bounds[index] = max(bounds[index], -subdomain.negated_bound)
        return self.objectives.new_tensor(bounds)

    def run_branching(self, budget: int) -> bool:
        """Return whether all subdomains are proved within `budget` further subdomains."""
        count, history = 0, list[float]()
        while self.queue:
            if count >= 2 ** len(history) * BATCH_SIZE:
                history.append(-self.queue[0].negated_bound)
                if not _is_budget_sufficient(history, budget / count):
                    return False
            if (
                count + 2 * len(self.queue) > budget
                or len(self.queue) * len(self.queue[0].state) > MAX_STORED_VALUES
                or self.has_counterexample
            ):
                return False
            count += self.split_worst() if self.queue[0].candidates else self._refine_worst()
        return True

    def _refine_worst(self) -> int:
        """Take more steps on the worst subdomain, whose ReLUs are all split. Return their cost."""
        worst = heapq.heappop(self.queue)
        indices, state = (
            torch.tensor([worst.objective_index], device=worst.state.device),
            worst.state.float()[:, None],
        )
        solution = self._compute_bounds(indices, state, LEAF_STEPS)
        self._enqueue_unproved(
            indices, state, solution._replace(bounds=solution.bounds.clamp(max=-worst.negated_bound))
        )
        return BATCH_SIZE

    def split_worst(self) -> int:
        """Split the subdomains with the highest bounds, and return the number of their children.

        Filtered smart branching (De Palma et al. 2021) bounds the children of several candidate ReLUs, and
        keeps the best pair. That pays only if the batch has room, so it is done only while few remain.
        """
        parents = [heapq.heappop(self.queue)]
        while self.queue and self.queue[0].candidates and 2 * len(parents) < BATCH_SIZE:
            parents.append(heapq.heappop(self.queue))
        candidate_count = min(BATCH_SIZE // (2 * len(parents)), *(len(each.candidates) for each in parents))
        device, shape = self.objectives.device, (2, candidate_count, len(parents))
        relus = torch.tensor([each.candidates[:candidate_count] for each in parents], device=device).T
        indices = (
            torch.tensor([each.objective_index for each in parents], device=device).expand(shape).flatten()
        )
        state = torch.stack([each.state for each in parents]).T.float().repeat(1, 2 * candidate_count)
        signs = state.new_tensor([1, -1]).repeat_interleave(relus.numel())
        self.solver.get_variables(state).split.scatter_(0, relus.expand(shape).reshape(1, -1), signs[None])
        solution = self._compute_bounds(indices, state, CHILD_STEPS)
        parent_bounds = state.new_tensor([-each.negated_bound for each in parents])
        bounds = solution.bounds.view(shape).minimum(parent_bounds)
        # The product of the two gains prefers balanced splits.
        gains = (1 - bounds / parent_bounds).clamp_(1e-3, 1).prod(0).nan_to_num_()
        selected = gains.argmax(0) * len(parents) + torch.arange(len(parents), device=device)
        selected = torch.cat([selected, selected + relus.numel()])
        kept = Solution(*(part[..., selected] for part in solution._replace(bounds=bounds.flatten())))
        self._enqueue_unproved(indices[selected], state[:, selected], kept)
        return len(selected)

    def _compute_bounds(self, objective_indices: Tensor, state: Tensor, steps: int) -> Solution:
        self.on_step()
        return self.solver.minimize_bounds(self.rows.select(objective_indices), state, steps)

    def _enqueue_unproved(self, objective_indices: Tensor, state: Tensor, solution: Solution) -> None:
        if not len(unproved := (solution.bounds >= 0).nonzero()[:, 0]):
            return
        # An overflow may have left NaN, and any value in range is a valid start.
        state = state[:, unproved].nan_to_num_().clamp_(max=torch.finfo(torch.float16).max)
        bounds, weights, gaps = (part[..., unproved] for part in solution)
        variables, half_gap = self.solver.get_variables(state), self.zonotope.neurons.half_gap
        # What the upper plane adds to the bound: now, and at most. The lower line breaks ties.
        scores = weights.relu() * (gaps.relu() + half_gap / 2) + 1e-3 * weights.abs() * half_gap
        scores = scores.nan_to_num_().masked_fill_(variables.split != 0, -1)
        top = scores.T.topk(min(MAX_CANDIDATE_COUNT, len(scores)))
        columns = (bounds, objective_indices[unproved], top.indices, (top.values >= 0).sum(1))
        for row, bound, index, relus, count in zip(
            state.T.half(), *(each.tolist() for each in columns), strict=True
        ):
            heapq.heappush(
                self.queue, Subdomain(-bound, next(self._serial_numbers), index, relus[:count], row.clone())
            )
        self._update_seeds(variables.primal[: self.zonotope.input_count].T)

    def _update_seeds(self, symbols: Tensor) -> None:
        network = self.zonotope.relaxation.network
        points = self.zonotope.to_inputs(symbols)
        values = (network.evaluate_from(0, points) @ self.objectives.T).amax(1).nan_to_num_(-torch.inf)
        values = torch.cat([self.seed_values, values])
        self.seed_values, order = values.topk(min(SEED_COUNT, len(values)))
        self.seeds = torch.cat([self.seeds, points])[order]


def _is_budget_sufficient(history: list[float], remaining_factor: float) -> bool:
    """Extrapolate the worst bound, whose `history` has one entry for each doubling of the subdomain count."""
    if len(history) < 3:
        return True
    return history[-1] <= RATE_MULTIPLIER * (history[-3] - history[-1]) / 2 * math.log2(remaining_factor)
