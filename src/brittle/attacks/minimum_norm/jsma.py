"""The Jacobian-based saliency map attack (Papernot et al., 2016)."""

import math
from dataclasses import dataclass
from typing import ClassVar, Literal

import torch
from pydantic import StrictBool
from torch import Tensor

from brittle.attacks.base import MinimumNormAttack, evaluate_final_point
from brittle.attacks.losses import add_detector_evasion
from brittle.core.batching import is_sync_free
from brittle.core.classifier import ModelOutput
from brittle.core.criterion import gather_class_logits, mask_class_logits
from brittle.core.masked_logits import zero_masked_logits
from brittle.core.norms import TINY
from brittle.core.options import PositiveFraction
from brittle.core.probe import Probe
from brittle.core.rows import Rows

# The maximum number of values whose pairs are all compared.
MAX_PAIR_CANDIDATES = 64
# A step changes one pair for each this many changed so far, and at least one. A photo then takes hundreds of
# steps instead of thousands, and the last step adds at most the inverse of this to its distance.
PAIR_COUNT_DIVISOR = 32


@dataclass(frozen=True)
class JSMA(MinimumNormAttack):
    """Saliency map attack: changes the most salient pair of values at each step (Papernot et al., 2016).

    Without a target, a pair must increase the largest wrong logit and decrease the true one.
    """

    norms: ClassVar[tuple[str, ...]] = ("l0",)

    # The paper's θ: the magnitude and the sign of a selected value's change.
    step_size: PositiveFraction = 1.0
    direction: Literal["up", "down"] = "up"
    # The paper's Υ: the maximum fraction of the values to change.
    share: PositiveFraction = 0.145
    # Whether the non-target classes are weighted by their probability. The paper weights them equally.
    weighted: StrictBool = True

    def search(self, probe: Probe, rows: Rows) -> None:
        sign, bound = (1, 1.0) if self.direction == "up" else (-1, 0.0)
        rows.point = rows.x
        losses = [add_detector_evasion(loss) for loss in (_compute_target_loss, self._compute_other_loss)]
        pair_counts = list_pair_counts(max(1, int(self.share * rows.x[0].numel() / 2)))
        for step in probe.steps(rows, len(pair_counts)):
            results = probe.compute_gradients(rows, rows.point, losses)
            alpha, beta = (result.gradient.flatten(1) * sign for result in results)
            point = rows.point.flatten(1)
            free = point != bound
            rows.converged = rows.best_score.isfinite() | ~free.any(1)
            indices = find_most_salient_pair(alpha, beta, free)
            if pair_counts[step] > 1:
                totals = (alpha + beta).masked_fill_(~free, -math.inf).scatter_(1, indices, math.inf)
                indices = totals.topk(2 * pair_counts[step]).indices
            new_values = point.gather(1, indices).add_(sign * self.step_size).clamp_(0, 1)
            rows.point = point.scatter(1, indices, new_values).view_as(rows.x)
        evaluate_final_point(probe, rows)

    def _compute_other_loss(self, output: ModelOutput, rows: Rows) -> Tensor:
        """Return the negated logits that the attack must decrease."""
        if rows.criterion.target is None:
            return -gather_class_logits(output.logits, rows.criterion.label)
        if self.weighted:
            return -mask_class_logits(output.logits, rows.criterion.target).logsumexp(1)
        return gather_class_logits(output.logits, rows.criterion.target) - zero_masked_logits(
            output.logits
        ).sum(1)


def list_pair_counts(total: int) -> list[int]:
    """Return the number of pairs that each step changes. They sum to `total`."""
    counts, changed_count = [], 0
    while changed_count < total:
        counts.append(min(max(1, changed_count // PAIR_COUNT_DIVISOR), total - changed_count))
        changed_count += counts[-1]
    return counts


def find_most_salient_pair(alpha: Tensor, beta: Tensor, free: Tensor) -> Tensor:
    """Return, per row, the two `free` indices whose sums of `alpha` and `beta` have the largest product.

    `alpha` is the target logit's derivative and `beta` the other logits' negated derivative. Both sums
    must be positive. Where no pair qualifies, the paper stops, which would overstate robustness, so the
    pair with the largest total is returned instead.
    """
    alpha, beta = (values.masked_fill(~free, -math.inf) for values in (alpha, beta))
    indices = _select_pair_candidates(alpha, beta)
    alpha_sums, beta_sums = (
        values[:, :, None] + values[:, None] for values in (alpha.gather(1, indices), beta.gather(1, indices))
    )
    for sums in (alpha_sums, beta_sums):
        sums.diagonal(dim1=1, dim2=2).fill_(-math.inf)
    saliency, best = (alpha_sums.clamp(min=0) * beta_sums.clamp(min=0)).flatten(1).max(1)
    best = best.where(saliency > 0, (alpha_sums + beta_sums).flatten(1).argmax(1))
    return indices.gather(1, torch.stack([best // indices.shape[1], best % indices.shape[1]], 1))


def _select_pair_candidates(alpha: Tensor, beta: Tensor) -> Tensor:
    """Return the indices that at most one other dominates in both `alpha` and `beta`.

    Only these can be in the best pair, and they are few, which avoids a search over all pairs. Beyond
    `MAX_PAIR_CANDIDATES`, those with the largest sum of normalized `alpha` and `beta` are kept.
    """
    # NumPy's sort is vectorized, and several times faster than PyTorch's on a CPU.
    order = (
        torch.from_numpy((-alpha).numpy().argsort(1)) if alpha.is_cpu else alpha.argsort(1, descending=True)
    )
    alpha, beta = alpha.gather(1, order), beta.gather(1, order)
    running_max = beta.cummax(1).values
    running_second_max = torch.minimum(beta[:, 1:], running_max[:, :-1]).cummax(1).values
    priority = alpha / alpha[:, :1].clamp(min=TINY) + beta / running_max[:, -1:].clamp(min=TINY)
    priority[:, 2:].masked_fill_(beta[:, 2:] <= running_second_max[:, :-1], -math.inf)
    count = (
        max(2, int((priority > -math.inf).sum(1).max())) if is_sync_free(priority) else MAX_PAIR_CANDIDATES
    )
    return order.gather(1, priority.topk(min(MAX_PAIR_CANDIDATES, count, alpha.shape[1])).indices)


def _compute_target_loss(output: ModelOutput, rows: Rows) -> Tensor:
    """Return the logit that the attack must increase."""
    if rows.criterion.target is None:
        return mask_class_logits(output.logits, rows.criterion.label).amax(1)
    return gather_class_logits(output.logits, rows.criterion.target)
