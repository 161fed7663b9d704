"""Validation around certification by bounds: of its inputs, and of its certificates against an audit."""

from collections.abc import Callable, Sequence

from torch import Tensor

from brittle.certifying import Unsupported, trace
from brittle.certifying.certifier import Certifier
from brittle.certifying.proof_search import DEFAULT_BRANCHES
from brittle.certifying.region import SUPPORTED_NORMS
from brittle.core.errors import InputError
from brittle.evaluation.audit.shard_result import AuditShardResult
from brittle.evaluation.certification.bounds import ShardCertificates, certify_audited_shard
from brittle.models.quantization import get_quantized_function
from brittle.runtime.context import EvaluationContext
from brittle.schemas.audit import AuditSettings
from brittle.schemas.base import Budget

BRANCHES_BY_EFFORT = {
    "quick": 0,
    "standard": DEFAULT_BRANCHES,
    "autoattack": DEFAULT_BRANCHES,
    "thorough": 32 * DEFAULT_BRANCHES,
}


class Contradiction(RuntimeError):
    """An image is both certified and broken, so the bounds or the verifier are incorrect."""


def validate_certifiable_norms(budgets: Sequence[Budget]) -> None:
    for budget in budgets:
        if budget.norm not in SUPPORTED_NORMS:
            raise InputError(f"`norm` must be linf or l2 for certification, got {budget.norm!r}.")


def build_certifier(context: EvaluationContext, method: str, branches: int) -> Certifier:
    """Trace the model. Raises `Unsupported` if bounds cannot cover it."""
    if context.classifier.is_stochastic:
        raise Unsupported("is random")
    if not context.classifier.has_access("scores"):
        raise Unsupported("returns only labels")
    if get_quantized_function(context.classifier):
        raise Unsupported("is quantised")
    network = trace(context.classifier.compute_logits, context.sample_images, order_only=True)
    return Certifier(network, method, branches)


def certify_audit_shard(
    certifier: Certifier,
    settings: AuditSettings,
    x: Tensor,
    positions: Tensor,
    result: AuditShardResult,
    on_progress: Callable[[float], None],
    previous: ShardCertificates | None,
    context: EvaluationContext,
) -> ShardCertificates:
    """Certify an audited shard, and raise `Contradiction` if an attack broke a certified image.

    The certificates of a `previous` pass are reused, and only checked against the new `result`.
    Undecided images are attacked again on the classifier of `context`, which updates `result` in place.
    """
    certificates = previous or certify_audited_shard(certifier, settings, x, result, on_progress, context)
    if conflicts := (certificates.proved_at >= result.broken_at).nonzero().tolist():
        index, norm_index = conflicts[0]
        eps, norm = float(certificates.proved_at[index, norm_index]), settings.budgets[norm_index].norm
        raise Contradiction(
            f"Image {int(positions[index])} is proved robust at {eps:g} in {norm}, yet has a verified "
            "adversarial example within that radius. This is a bug in brittle, or the model does not always "
            "compute what was traced."
        )
    return certificates
