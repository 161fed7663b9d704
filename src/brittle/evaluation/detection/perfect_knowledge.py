"""The perfect-knowledge attacker: per image, the nearer of the generic and the detector-specific example."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from brittle.attacks import CarliniWagner, LabelOnly, MinDistance
from brittle.core.classifier import Classifier, ModelOutput
from brittle.core.criterion import ClassificationCriterion
from brittle.core.distance_probe import DistanceProbe
from brittle.core.norms import broadcast_per_sample
from brittle.core.probe import GradientResult, Probe
from brittle.core.rows import Rows
from brittle.core.threat import FLOAT32_TOLERANCE
from brittle.core.verifier import verify_candidates
from brittle.detectors.attack_batch import AttackBatch
from brittle.detectors.detector import Detector
from brittle.evaluation.detection.acceptance_search import run_acceptance_search
from brittle.evaluation.detection.constrained_attack import has_zero_detector_gradient
from brittle.evaluation.detection.generic_attack import CONVERGED_DISTANCE_RATIO, run_generic_attack
from brittle.evaluation.detection.protected_classifier import ProtectedClassifier
from brittle.evaluation.detection.zero_knowledge import Baseline
from brittle.evaluation.minimum_norm_search import find_minimum_perturbation
from brittle.schemas.detection import MAX_BYPASS_DISTANCE_RATIO, AdaptiveAttackResult, PerfectKnowledgeResult

BYPASS_STEPS, BYPASS_ROUNDS = 60, 7
QUERY_BUDGET = 2000


class VerifiedExamples(NamedTuple):
    """For each image: an example, its class, and its L2 distance, infinite if it is not adversarial."""

    image: Tensor
    predicted: Tensor
    distance: Tensor

    def merge_nearest(
        self, other: "VerifiedExamples", indices: Tensor | slice = slice(None)
    ) -> "VerifiedExamples":
        """Keep the nearer example of each image. `other` covers the images at `indices`."""
        is_nearer = other.distance < self.distance[indices]
        merged = VerifiedExamples(*(column.clone() for column in self))
        for column, other_column in zip(merged, other, strict=True):
            mask = broadcast_per_sample(is_nearer) if column.ndim > 1 else is_nearer
            column[indices] = other_column.where(mask, column[indices])
        return merged


@dataclass(frozen=True)
class _DetectorSpecificAttack(CarliniWagner):
    """Carlini-Wagner with the detector's `penalty` as its loss, within `project_perturbation`'s subspace."""

    protected: ProtectedClassifier = field(kw_only=True)

    def compute_gradient(self, probe: Probe, rows: Rows, point: Tensor) -> tuple[Tensor, GradientResult]:
        detector = self.protected.detector
        projected = detector.project_perturbation(point - rows.x).add_(rows.x)
        result = probe.compute_gradient(rows, image := projected.clamp(0, 1), self._compute_loss)
        # Backpropagate through the clamp, and then through the projection.
        gradient = result.gradient.masked_fill_((projected - image).abs_() > FLOAT32_TOLERANCE, 0)
        return image, result._replace(gradient=detector.project_perturbation(gradient))

    def _compute_loss(self, output: ModelOutput, rows: Rows) -> Tensor:
        criterion = ClassificationCriterion(rows.criterion.label, rows.criterion.target)
        return -self.protected.detector.penalty(self.protected.last_output, criterion)


def run_perfect_knowledge_attacks(
    protected: ProtectedClassifier, batch: AttackBatch, baseline: Baseline, is_counted: Tensor
) -> tuple[PerfectKnowledgeResult, VerifiedExamples]:
    """Return the metrics over the images where `is_counted`, and each image's nearest example."""
    run_generic_attack(probe := batch.create_probe(protected.build_search_classifier()), protected, baseline)
    generic = _verify_examples(protected, probe)
    if protected.detector.is_stochastic:
        tight_probe = run_acceptance_search(protected, batch, baseline)
        generic = generic.merge_nearest(_verify_examples(protected, tight_probe))
    has_zero_gradient = protected.can_reject and has_zero_detector_gradient(probe, baseline.nearest)
    generic = _run_fallback_attack(protected, batch, generic, baseline.distance, has_zero_gradient)
    specific = (
        _run_detector_specific_attack(protected, batch, baseline) if protected.detector.bypass else None
    )
    nearest = generic.merge_nearest(specific) if specific else generic
    undefended = _measure_undefended_distances(protected.detector, batch, baseline, nearest.distance)
    for examples in filter(None, [generic, nearest, specific]):
        examples.distance.masked_fill_(~is_counted, math.inf)
    result = PerfectKnowledgeResult(
        images=int(is_counted.sum()),
        purpose_made=summarize_attack(specific.distance, undefended) if specific else None,
        generic=summarize_attack(generic.distance, undefended),
        worst=summarize_attack(nearest.distance, undefended),
        generic_over_purpose_made=_compute_distance_ratio(generic.distance, specific.distance)
        if specific
        else None,
        flat=has_zero_gradient,
    )
    return result, nearest


def serialize_distances(distances: Tensor) -> list[float | None]:
    return [float(f"{value:.6g}") if math.isfinite(value) else None for value in distances.tolist()]


def _measure_undefended_distances(
    detector: Detector, batch: AttackBatch, baseline: Baseline, defended: Tensor
) -> Tensor:
    """Return the distances without the defence. Retraining changes them, so a retrained copy is attacked."""
    distances = baseline.distance
    if (twin := detector.get_undefended_twin()) is not None:
        probe = batch.create_probe(Classifier(twin, detector.network.class_count))
        find_minimum_perturbation(probe, MinDistance())
        is_correct = detector.network.map_batches(twin, batch.x).argmax(1) == batch.criterion.label
        distances = probe.distance.where(is_correct, math.inf)
    # An example that evades a rejecting detector also fools its classifier, so it bounds that distance too.
    return torch.minimum(distances, defended) if detector.role == "flags" else distances


def _run_detector_specific_attack(
    protected: ProtectedClassifier, batch: AttackBatch, baseline: Baseline
) -> VerifiedExamples:
    probe = batch.create_probe(protected.build_search_classifier())
    state = {"start": baseline.nearest} if protected.detector.bypass_in_two_phases else {}
    attack = _DetectorSpecificAttack(BYPASS_STEPS, BYPASS_ROUNDS, protected=protected)
    probe.run_attack(attack, probe.make_rows(probe.get_unbroken_indices(), **state))
    return _verify_examples(protected, probe)


def _run_fallback_attack(
    protected: ProtectedClassifier,
    batch: AttackBatch,
    examples: VerifiedExamples,
    undefended: Tensor,
    has_zero_gradient: bool,
) -> VerifiedExamples:
    """Attack the images with large distances again, since the detector may only be masking its gradient."""
    # Without a detector gradient the generic attack was unguided, so any additional distance is suspect.
    max_ratio = CONVERGED_DISTANCE_RATIO if has_zero_gradient else MAX_BYPASS_DISTANCE_RATIO
    indices = (~(examples.distance <= max_ratio * undefended)).nonzero()[:, 0]
    ratio = _compute_distance_ratio(examples.distance, undefended) or 1
    if not len(indices) or (examples.distance.isfinite().all() and ratio <= max_ratio):
        return examples
    if has_zero_gradient:
        probe: DistanceProbe = batch[indices].create_query_probe(
            protected.deployed, QUERY_BUDGET, protected.clean_images
        )
        attack: Any = LabelOnly(QUERY_BUDGET)
        probe.run_attack(attack, probe.make_rows(probe.get_unbroken_indices()))
    else:
        # The audit's minimum-norm search diagnoses masked gradients and approximates them.
        find_minimum_perturbation(probe := batch[indices].create_probe(protected.deployed), MinDistance())
    return examples.merge_nearest(_verify_examples(protected, probe), indices)


def _verify_examples(protected: ProtectedClassifier, probe: DistanceProbe) -> VerifiedExamples:
    """Verify on the deployed classifier. A stochastic one is resampled, which removes the search's bias."""
    result = verify_candidates(
        protected.deployed, probe.threat, probe.criterion, probe.x, probe.best_point, probe.batching
    )
    return VerifiedExamples(
        probe.best_point, result.predicted, result.distance.where(result.is_adversarial, math.inf)
    )


def _compute_distance_ratio(distances: Tensor, references: Tensor) -> float | None:
    """Return the ratio of the means, over the images where both are finite."""
    is_finite = distances.isfinite() & references.isfinite()
    denominator = references[is_finite].sum()
    return float(distances[is_finite].sum() / denominator) if denominator > 0 else None


def summarize_attack(distances: Tensor, undefended: Tensor) -> AdaptiveAttackResult:
    finite = distances[distances.isfinite()]
    return AdaptiveAttackResult(
        wins=len(finite),
        mean_l2=float(finite.mean()) if len(finite) else None,
        ratio=_compute_distance_ratio(distances, undefended),
        distances=serialize_distances(distances),
    )
