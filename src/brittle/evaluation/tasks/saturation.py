"""Labels, pixels or objects whose scores are constant. The image's other parts hide their zero gradient."""

from typing import cast

import torch
from torch import Tensor

from brittle.core.draws import derive, sample_signs
from brittle.core.graded_criterion import GradedCriterion
from brittle.core.task_criteria import MultiLabelCriterion
from brittle.core.task_criterion import Measurements, TaskCriterion
from brittle.core.verifier import predict_in_batches
from brittle.evaluation.audit.checks import OVERESTIMATE_WARNING
from brittle.evaluation.audit.context import AuditContext
from brittle.evaluation.audit.vision_task import RadiusSearch
from brittle.schemas.audit import AuditRecord
from brittle.schemas.base import Check

# A score that changes by at most this fraction of its value is constant.
MAX_RELATIVE_CHANGE = 1e-5
# The L∞ size of noise on every value, which also reaches parts that a sparse or masked perturbation does not.
NOISE_SIZE = 8 / 255
# The robust accuracy that may rest on constant scores.
MAX_SATURATED_FRACTION = 0.01


def record_saturation(search: RadiusSearch, criterion: TaskCriterion) -> bool:
    """Store the accuracy of each image that rests on constant scores. Return whether the mean is too high."""
    stored = search.result.measurements[search.columns.start]["saturated_fraction"]
    if search.context:
        is_saturated, attacked = _find_saturated_parts(search.context), search.context.probe.criterion
        if isinstance(attacked, GradedCriterion):
            part_counts = attacked.compute_part_margins(search.context.clean_logits).isfinite().sum(1)
            fractions = is_saturated.sum(1) / part_counts.clamp(min=1)
        else:
            fractions = is_saturated.any(1).float()
        stored[search.find_attacked_indices(criterion).cpu()] = fractions.cpu()
    return bool(stored.mean() > MAX_SATURATED_FRACTION)


def _find_saturated_parts(context: AuditContext) -> Tensor:
    """Return a mask of the correct parts of unbroken images whose score no perturbation has changed."""
    probe, criterion = context.probe, cast(GradedCriterion | MultiLabelCriterion, context.probe.criterion)
    clean_scores = criterion.compute_part_scores(context.clean_logits)
    is_constant = (clean_scores >= 0) & ~context.is_broken[:, None]
    noise = NOISE_SIZE * sample_signs(derive(probe.keys, "saturation"), *probe.x.shape[1:])
    for points in (probe.best_point, (probe.x + noise).clamp(0, 1)):
        if not len(indices := is_constant.any(1).nonzero()[:, 0]):
            break
        logits = predict_in_batches(probe.classifier, points[indices], probe.batching).logits
        context.costs.record_stage("gradient_diagnostics", forward=len(indices))
        changes = criterion.select(indices).compute_part_scores(logits) - clean_scores[indices]
        is_constant[indices] &= changes.abs() <= MAX_RELATIVE_CHANGE * clean_scores[indices]
    return is_constant


def add_saturation_check(record: AuditRecord, measurements: list[Measurements]) -> AuditRecord:
    """Return `record` with a failed check if too much accuracy rests on constant scores at some radius."""
    fraction = float(torch.stack([each["saturated_fraction"].mean() for each in measurements]).max())
    if fraction <= MAX_SATURATED_FRACTION:
        return record
    check = Check(
        id="saturation",
        name="Scores respond to perturbations",
        status="failed",
        finding=f"{100 * fraction:.1f} points of robust accuracy rest on scores that neither the attacks nor "
        f"noise changed. {OVERESTIMATE_WARNING}",
        action="Make the model return its scores before any rounding or saturating activation.",
    )
    return record.model_copy(update={"checks": [*record.checks, check]})
