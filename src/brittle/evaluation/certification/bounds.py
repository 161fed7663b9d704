"""Certification of one shard by bounds, alone or after an audit's attacks, and aggregation over shards."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from brittle.attacks import BIM
from brittle.certifying.certifier import Certifier
from brittle.core.criterion import ClassificationCriterion
from brittle.core.norms import NORMS
from brittle.core.statistics import compute_binomial_interval
from brittle.core.threat import LpBall, ThreatModel
from brittle.core.weighted_ball import WeightedLpBall
from brittle.evaluation.audit.context import AuditContext, CostTracker
from brittle.evaluation.audit.shard import build_criterion
from brittle.evaluation.audit.shard_result import AuditShardResult
from brittle.evaluation.balls import build_ball
from brittle.evaluation.certification.seeded_attack import build_probe, build_seeded_attack, make_seed_rows
from brittle.runtime.context import CleanPredictions, EvaluationContext
from brittle.schemas.audit import AuditSettings
from brittle.schemas.base import Budget
from brittle.schemas.certification import Certificates, CertificationStage, CertifiedPoint, NormCertificates

# Far cheaper than CROWN, and it removes most of the images that CROWN cannot certify.
PREFILTER_ATTACK = BIM(steps=5, step_size=0.5, loss="margin")


@dataclass(frozen=True)
class ShardCertificates:
    # Shape (images, norms), float64: the largest certified radius, or NaN if there is none.
    proved_at: Tensor
    stages: list[CertificationStage]


def certify_shard(
    certifier: Certifier,
    context: EvaluationContext,
    budgets: Sequence[Budget],
    scale: Tensor | None,
    x: Tensor,
    clean: CleanPredictions,
    on_progress: Callable[[float], None],
) -> tuple[ShardCertificates, Tensor]:
    """Certify the images `x`. Also return a mask of those that an attack broke at some radius.

    `scale` multiplies each radius elementwise.
    """
    is_broken = torch.zeros(len(x), dtype=torch.bool, device=x.device)

    def certify(indices: Tensor, norm_index: int, eps: float, on_step: Callable[[], None]) -> Tensor:
        criterion, images = ClassificationCriterion(clean.label[indices]), x[indices]
        ball = LpBall(NORMS[budgets[norm_index].norm], eps)
        threat: ThreatModel = (
            ball if scale is None else WeightedLpBall(ball.norm, eps * scale, *x.new_tensor([0, 1]))
        )

        def survives_attack(rows: Tensor) -> Tensor:
            probe = build_probe(context, threat, criterion.select(rows), images[rows])
            if context.classifier.differentiable:
                probe.run_attack(PREFILTER_ATTACK, probe.make_rows(probe.get_unbroken_indices()))
            is_broken[indices[rows]] |= probe.verification.is_adversarial
            return ~probe.verification.is_adversarial

        seeds: dict[int, Tensor] = {}
        is_certified = certifier.certify_batch(
            images,
            criterion,
            ball,
            scale=1.0 if scale is None else scale,
            prefilter=survives_attack,
            on_seeds=seeds.__setitem__,
            on_step=on_step,
        )
        if seeds:
            rows = indices.new_tensor(list(seeds))
            probe = build_probe(context, threat, criterion.select(rows), images[rows])
            probe.run_attack(
                build_seeded_attack(context, certifier.branches), make_seed_rows(probe, list(seeds.values()))
            )
            is_broken[indices[rows]] |= probe.verification.is_adversarial
        return is_certified

    return _certify_radii(certifier, budgets, clean.correct, certify, on_progress), is_broken


def certify_audited_shard(
    certifier: Certifier,
    settings: AuditSettings,
    x: Tensor,
    result: AuditShardResult,
    on_progress: Callable[[float], None],
    context: EvaluationContext,
) -> ShardCertificates:
    """Certify the images `x` under the threat model of the audit that produced `result`.

    The examples that the seeded attack finds on the classifier of `context` are added to `result`, in place.
    """
    labels, broken_at = result.label.to(x.device), result.broken_at

    targets = labels.new_tensor(-1 if settings.target is None else settings.target).expand_as(labels)

    def certify(indices: Tensor, norm_index: int, eps: float, on_step: Callable[[], None]) -> Tensor:
        # An image whose label is the target class cannot be attacked.
        is_certified = labels[indices] == targets[indices]
        attacked = indices[~is_certified]
        criterion, ball = (
            build_criterion(labels, settings).select(attacked),
            build_ball(settings.budgets[norm_index].norm, eps, settings, x.device),
        )
        # Broken images get the cheap bounds too: that none is certified cross-checks bounds and verifier.
        is_broken = broken_at[attacked.cpu(), norm_index] <= eps
        seeds: dict[int, Tensor] = {}
        is_certified[~is_certified] = certifier.certify_batch(
            x[attacked],
            criterion,
            ball,
            skip_optimization=is_broken,
            on_seeds=seeds.__setitem__,
            on_step=on_step,
        )
        # The seeds come from the weights, which a restricted attacker lacks, and AutoAttack is a fixed suite.
        if settings.access == "gradients" and settings.effort != "autoattack":
            image_seeds = {int(attacked[row]): points for row, points in seeds.items()}
            _attack_undecided(context, certifier.branches, settings, x, result, image_seeds, norm_index, eps)
        return is_certified

    return _certify_radii(
        certifier, settings.budgets, (broken_at[:, 0] > 0).to(x.device), certify, on_progress
    )


def _attack_undecided(
    context: EvaluationContext,
    branches: int,
    settings: AuditSettings,
    x: Tensor,
    result: AuditShardResult,
    seeds: dict[int, Tensor],
    norm_index: int,
    eps: float,
) -> None:
    """Attack the images that have `seeds`, and record the verified examples and the cost in `result`."""
    budget, attack = settings.budgets[norm_index], build_seeded_attack(context, branches)
    norm_columns = settings.get_norm_columns(norm_index)
    columns = slice(norm_columns[budget.eps.index(eps)], norm_columns.stop)
    ball, costs = build_ball(budget.norm, eps, settings, x.device), CostTracker(result.stages)
    criterion = build_criterion(result.label.to(x.device), settings)
    is_robust = result.broken_at[:, norm_index].isinf().tolist()
    # An image that is broken at a larger radius already counts as a success of another stage.
    for counts_successes in (True, False):
        if indices := [index for index in seeds if is_robust[index] == counts_successes]:
            probe = build_probe(
                context, ball, criterion.select(torch.tensor(indices, device=x.device)), x[indices]
            )
            audit = AuditContext(
                probe, x.new_empty(len(indices), 0), costs, counts_successes=counts_successes
            )
            rows = make_seed_rows(probe, [seeds[index] for index in indices])
            audit.run_attack("proof_seeds", attack, rows, steps=attack.steps)
            result.record_attack(audit, torch.tensor(indices), norm_index, eps, columns)
    result.stages[:] = costs.stages


def _certify_radii(
    certifier: Certifier,
    budgets: Sequence[Budget],
    is_correct: Tensor,
    certify: Callable[[Tensor, int, float, Callable[[], None]], Tensor],
    on_progress: Callable[[float], None],
) -> ShardCertificates:
    """Certify each norm's radii in ascending order, keeping only the images certified so far.

    `certify(indices, norm_index, eps, on_step)` returns a mask over `indices`.
    """
    certifier.reset_stages()
    proved_at = torch.full((len(is_correct), len(budgets)), math.nan, dtype=torch.float64)
    for start in range(0, len(is_correct), certifier.batch_size):
        on_step = partial(on_progress, start / len(is_correct))
        for norm_index, budget in enumerate(budgets):
            indices = start + is_correct[start : start + certifier.batch_size].nonzero()[:, 0]
            for eps in budget.eps:
                if eps and len(indices):
                    indices = indices[certify(indices, norm_index, eps, on_step)]
                proved_at[indices.cpu(), norm_index] = eps
    return ShardCertificates(proved_at, list(certifier.stages.values()))


def build_proofs(
    certifier: Certifier, budgets: Sequence[Budget], shards: Sequence[ShardCertificates]
) -> Certificates:
    """Concatenate the certificates of `shards`, which may be empty."""
    proved_at = torch.cat(
        [torch.empty(0, len(budgets), dtype=torch.float64), *(shard.proved_at for shard in shards)]
    )
    certified = (proved_at == proved_at.new_tensor([budget.eps[-1] for budget in budgets])).all(1)
    certifier.reset_stages()
    for stage in (stage for shard in shards for stage in shard.stages):
        certifier.add_to_stage(stage.name, stage.tried, stage.proved, stage.seconds)
    return Certificates(
        method=certifier.method,
        branches=certifier.branches,
        certified_accuracy=int(certified.sum()) / max(len(certified), 1),
        certified_interval=compute_binomial_interval(int(certified.sum()), len(certified)),
        stages=list(certifier.stages.values()),
        norms=[
            NormCertificates(
                norm=budget.norm,
                curve=[build_certified_point(eps, radii >= eps) for eps in budget.eps],
                proved_at=[None if math.isnan(radius) else radius for radius in radii.tolist()],
            )
            for budget, radii in zip(budgets, proved_at.T, strict=True)
        ],
        certified=certified.tolist(),
    )


def build_certified_point(eps: float, is_certified: Tensor) -> CertifiedPoint:
    certified_count, image_count = int(is_certified.sum()), len(is_certified)
    return CertifiedPoint(
        eps=eps,
        certified_accuracy=certified_count / max(image_count, 1),
        interval=compute_binomial_interval(certified_count, image_count),
    )
