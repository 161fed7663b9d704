"""Certification of a batch: the cheapest bound first, and each tighter one only on the undecided images."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from brittle.certifying.bounds import MAX_OUTPUT_COUNT, get_max_batch_size
from brittle.certifying.network import Network, use_full_precision
from brittle.certifying.proof_search import DEFAULT_BRANCHES, ProofSearch
from brittle.certifying.propagation import BOUND_METHODS, compute_upper_bound, propagate_bounds
from brittle.certifying.relaxation import Relaxation
from brittle.core.criterion import Criterion
from brittle.core.errors import InputError
from brittle.core.threat import FLOAT32_TOLERANCE, LpBall
from brittle.schemas.certification import CertificationStage

# The stages that each method runs, in order.
METHOD_SEQUENCES = {
    "interval": ("interval",),
    "fast-lin": ("interval", "fast-lin"),
    "crown": ("interval", "crown"),
    "alpha-crown": ("interval", "crown", "alpha-crown"),
    "branch-and-bound": ("interval", "crown", "alpha-crown", "branch-and-bound"),
}
# Above this, any method but interval bounds can take minutes per image.
MAX_RELU_COUNT = 200_000
# Every smooth neuron needs tight bounds, but only the unstable ReLUs do.
RELUS_PER_SMOOTH_NEURON = 4
MAX_BATCH_SIZE = 64


class Certifier:
    """Certifies that a classifier's prediction is constant on a ball. `stages` has the totals per method."""

    def __init__(self, network: Network, method: str = "auto", branches: int = DEFAULT_BRANCHES) -> None:
        relu_count = network.relu_count + RELUS_PER_SMOOTH_NEURON * network.smooth_count
        is_large = relu_count > MAX_RELU_COUNT
        if method == "auto" and network.smooth_count and not network.relu_count:
            method = "interval" if is_large else "crown"
        elif method == "auto":
            method = "interval" if is_large else "branch-and-bound" if branches else "alpha-crown"
        elif is_large and method != "interval":
            qualifier = "the equivalent of " * bool(network.smooth_count)
            raise InputError(
                f"The model has {qualifier}{relu_count:,} ReLUs, and {method} supports up to "
                f"{MAX_RELU_COUNT:,}: pass `method='interval'` or `method='smoothing'`."
            )
        self.class_count = network.nodes[-1].size
        if self.class_count > MAX_OUTPUT_COUNT:
            raise InputError(
                f"The model has {self.class_count:,} classes, and bounds support up to {MAX_OUTPUT_COUNT:,}: "
                "certify it by randomised smoothing (certify with `method='smoothing'`)."
            )
        self.network, self.method, self.method_sequence = network, method, METHOD_SEQUENCES[method]
        self.branches = branches if method == "branch-and-bound" else 0
        self.batch_size = min(MAX_BATCH_SIZE, get_max_batch_size(network))
        self.reset_stages()

    def reset_stages(self) -> None:
        self.stages = {
            name: CertificationStage(name=name, tried=0, proved=0, seconds=0) for name in self.method_sequence
        }

    def add_to_stage(self, name: str, tried: int, proved: int, seconds: float) -> None:
        total = self.stages[name]
        self.stages[name] = CertificationStage(
            name=name,
            tried=total.tried + tried,
            proved=total.proved + proved,
            seconds=total.seconds + seconds,
        )

    def certify_batch(
        self,
        x: Tensor,
        criterion: Criterion,
        ball: LpBall,
        *,
        scale: Tensor | float = 1.0,
        prefilter: Callable[[Tensor], Tensor] | None = None,
        skip_optimization: Tensor | None = None,
        on_seeds: Callable[[int, Tensor], None] = lambda index, seeds: None,
        on_step: Callable[[], None] = lambda: None,
    ) -> Tensor:
        """Return a mask of the images whose ball provably contains no adversarial point.

        Args:
            scale: Multiplies the radius elementwise.
            prefilter: Maps the indices that interval bounds left undecided to a mask of those to keep.
            skip_optimization: A mask of the images that skip α-CROWN and branch and bound.
            on_seeds: Receives the index of an image that stays undecided, and points in its ball from the
                unproved subdomains, which are promising starts for an attack.
            on_step: Called before each batch of images or subdomains. It may raise to stop.
        """
        # The verifier accepts examples this far outside the ball, so a certificate must cover them too.
        radii = (
            x.new_full(x.shape[1:], ball.radius * (1 + 1e-6)).mul_(scale).add_(FLOAT32_TOLERANCE).flatten()
        )
        proved, methods = torch.zeros(len(x), dtype=torch.bool, device=x.device), self.method_sequence
        for start in range(0, len(x), self.batch_size):
            on_step()
            indices = torch.arange(start, min(start + self.batch_size, len(x)), device=x.device)
            objectives = self._build_objectives(criterion.select(indices))
            with self._record_stage("interval", len(indices), proved):
                _, bounds = self._compute_bounds(x[indices], objectives, radii, ball.norm.name, "interval")
                proved[indices] = (bounds < 0).all(1)
            undecided = ~proved[indices]
            if len(methods) > 1 and prefilter and undecided.any():
                undecided[undecided.clone()] = prefilter(indices[undecided])
            if len(methods) == 1 or not undecided.any():
                continue
            indices, objectives, bounds = indices[undecided], objectives[undecided], bounds[undecided]
            with self._record_stage(methods[1], len(indices), proved):
                relaxation, linear_bounds = self._compute_bounds(
                    x[indices], objectives, radii, ball.norm.name, methods[1]
                )
                is_unproved = (bounds := bounds.minimum(linear_bounds)) >= 0
                proved[indices] = ~is_unproved.any(1)
            for row, index in enumerate(indices.tolist() if len(methods) > 2 else []):
                if not proved[index] and (skip_optimization is None or not skip_optimization[index]):
                    on_step()
                    search = ProofSearch(
                        relaxation[row : row + 1], objectives[row, is_unproved[row]], on_step
                    )
                    self._run_optimized_stages(
                        search, bounds[row, is_unproved[row]], proved[index : index + 1]
                    )
                    if not proved[index] and search.seeds is not None:
                        on_seeds(index, search.seeds.view(-1, *x.shape[1:]).clone())
        return proved

    def _build_objectives(self, criterion: Criterion) -> Tensor:
        """Return weights of shape (images, candidates, classes) that give each candidate's margin."""
        label, identity = criterion.label, torch.eye(self.class_count, device=criterion.label.device)
        if criterion.target is not None:
            return (identity[criterion.target] - identity[label])[:, None]
        candidates = (
            label[:, None] + torch.arange(1, self.class_count, device=label.device)
        ) % self.class_count
        return identity[candidates] - identity[label, None]

    def _compute_bounds(
        self, x: Tensor, objectives: Tensor, radii: Tensor, norm: str, method: str
    ) -> tuple[Relaxation, Tensor]:
        center, box = x.flatten(1), (x.new_zeros(()), x.new_ones(()))
        relaxation = propagate_bounds(
            self.network, center, radii.expand_as(center), norm, box, BOUND_METHODS[method]
        )
        bounds = compute_upper_bound(relaxation, objectives, BOUND_METHODS[method])
        # A bound of -inf can only result from an overflow, and must not count as a proof.
        return relaxation, bounds.nan_to_num(torch.inf, torch.inf, torch.inf)

    def _run_optimized_stages(self, search: ProofSearch, crown_bounds: Tensor, proved: Tensor) -> None:
        """Run α-CROWN and then branch and bound on one image, and write the outcome to `proved[0]`."""
        with self._record_stage("alpha-crown", 1, proved):
            proved[0] = search.optimize_bounds(crown_bounds)
        if not proved[0] and self.branches and search.is_promising:
            with self._record_stage("branch-and-bound", 1, proved):
                proved[0] = search.run_branching(self.branches)

    @contextmanager
    def _record_stage(self, name: str, tried: int, proved: Tensor) -> Iterator[None]:
        """Run the body in full precision, and add its duration and its new entries of `proved` to a stage."""
        start_time, initial_count = time.perf_counter(), int(proved.sum())
        with torch.inference_mode(), use_full_precision(self.network.device):
            yield
        self.add_to_stage(name, tried, int(proved.sum()) - initial_count, time.perf_counter() - start_time)
