"""The attack that starts from the points which an unsuccessful proof left in its unproved subdomains."""

import torch
from torch import Tensor

from brittle.attacks.gradient.smoothed_pgd import SmoothedPGD
from brittle.certifying.proof_search import DEFAULT_BRANCHES
from brittle.core.criterion import Criterion
from brittle.core.draws import make_sample_keys
from brittle.core.probe import Probe
from brittle.core.rows import Rows
from brittle.core.threat import ThreatModel
from brittle.runtime.context import EvaluationContext

# The number of PGD steps after the default branch budget, and after a larger one.
DEFAULT_STEPS, LONG_STEPS = 40, 200
# Steps of the usual size would leave the seed's neighbourhood at once.
STEP_SCALE = 0.3


def build_probe(context: EvaluationContext, threat: ThreatModel, criterion: Criterion, x: Tensor) -> Probe:
    """Return a probe for attacks that use no random numbers."""
    keys = make_sample_keys(0, torch.arange(len(x), device=x.device))
    return Probe(context.classifier, threat, criterion, x, keys, context.batching)


def build_seeded_attack(context: EvaluationContext, branches: int) -> SmoothedPGD:
    """Without gradients, the attack only evaluates the seeds."""
    steps = LONG_STEPS if branches > DEFAULT_BRANCHES else DEFAULT_STEPS
    return SmoothedPGD(steps * context.classifier.differentiable)


def make_seed_rows(probe: Probe, seeds: list[Tensor]) -> Rows:
    """Return one attack row per seed. `seeds` has a batch of points for each image of `probe`."""
    indices = torch.cat([probe.keys.new_full((len(points),), index) for index, points in enumerate(seeds)])
    start = probe.threat.project(probe.x[indices], torch.cat(seeds))
    return probe.make_rows(indices, start=start, step_scale=start.new_full((len(start),), STEP_SCALE))
