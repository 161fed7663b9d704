"""The zero-knowledge attacker: adversarial examples for the undefended model, tested on a detector."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from sklearn.metrics import auc, roc_curve
from torch import Tensor

from brittle.attacks import CarliniWagner, MinDistance
from brittle.core.classifier import Classifier
from brittle.core.errors import InputError
from brittle.core.norms import L2
from brittle.core.probe import Probe
from brittle.detectors.attack_batch import AttackBatch
from brittle.detectors.detector import Detector
from brittle.detectors.mmd import MMD
from brittle.evaluation.detection.constrained_attack import submit_candidates
from brittle.evaluation.minimum_norm_search import find_minimum_perturbation
from brittle.models.search import optimize_for_search
from brittle.schemas.detection import RocCurve, SetTestResult, UndefendedAttackResult, ZeroKnowledgeResult

STRONGEST_ATTACK, CARLINI_WAGNER = "C&W", CarliniWagner(steps=100, rounds=6)
JSMA_MAX_VALUES = 500
# The false-positive rates at which the ROC curve is stored.
ROC_FPR_GRID = np.concatenate([np.arange(0, 0.1, 0.01), np.arange(0.1, 1.01, 0.05)]).round(2)
SET_SIZES, SET_COUNT = (10, 25, 50, 100, 250), 50


@dataclass(frozen=True)
class Baseline:
    """The results of the attacks on the undefended model."""

    # FGSM's L∞ budget.
    eps: float
    attacks: list[UndefendedAttackResult]
    # By attack name: the successful examples, and their true labels.
    examples: dict[str, Tensor]
    labels: dict[str, Tensor]
    # For each image: the minimum-L2 example, its distance (infinite if none was found) and its class.
    nearest: Tensor
    distance: Tensor
    predicted: Tensor
    # In shape (N, classes): each class's largest margin over the true class during the minimum-norm search.
    candidate_margins: Tensor

    def move_to(self, device: torch.device | str) -> "Baseline":
        return Baseline(**_move_tensors(vars(self), device))


def _move_tensors(value: Any, device: torch.device | str) -> Any:
    if isinstance(value, dict):
        return {key: _move_tensors(item, device) for key, item in value.items()}
    return value.to(device) if isinstance(value, Tensor) else value


def run_baseline_attacks(classifier: Classifier, batch: AttackBatch, eps: float) -> Baseline:
    """Run FGSM, JSMA, Carlini-Wagner and the audit's minimum-norm search."""
    optimized = optimize_for_search(classifier, batch.x)
    probes: dict[str, Probe] = {
        "FGSM": batch.run_fgsm(optimized, eps),
        "JSMA": batch.run_jsma(optimized, JSMA_MAX_VALUES),
        STRONGEST_ATTACK: batch.run_minimum_norm_attack(optimized, CARLINI_WAGNER),
    }
    find_minimum_perturbation(nearest := batch.create_probe(classifier), MinDistance())
    submit_candidates(nearest, probes[STRONGEST_ATTACK].best_point)
    if not nearest.verification.is_adversarial.any():
        raise InputError("No attack fools the undefended model, so its gradients are masked: audit it first.")
    attacks, examples, labels = [], {}, {}
    for name, probe in probes.items():
        success = probe.verification.is_adversarial
        examples[name], labels[name] = probe.best_point[success], batch.criterion.label[success]
        norms = L2().compute_norm(examples[name] - batch.x[success])
        mean_l2 = float(norms.mean()) if len(norms) else None
        attacks.append(UndefendedAttackResult(name=name, fooled=len(norms), mean_l2=mean_l2))
    return Baseline(
        eps,
        attacks,
        examples,
        labels,
        nearest.best_point,
        nearest.distance,
        nearest.verification.predicted,
        nearest.best_candidate_margins,
    )


def evaluate_examples(
    detector: Detector, clean_scores: Tensor, baseline: Baseline
) -> list[ZeroKnowledgeResult]:
    """Count each attack's examples that `detector` rejects or, if it only hardens, classifies correctly."""
    results = []
    for name in (attack.name for attack in baseline.attacks if attack.fooled):
        examples, roc = baseline.examples[name], None
        if detector.role == "hardens":
            stopped = (
                detector.network.map_batches(detector.classify, examples).argmax(1) == baseline.labels[name]
            )
        else:
            scores = detector.network.map_batches(detector, examples)
            stopped, roc = scores > detector.threshold, compute_roc(clean_scores, scores)
        results.append(
            ZeroKnowledgeResult(attack=name, examples=len(examples), stopped=int(stopped.sum()), roc=roc)
        )
    return results


def compute_roc(clean_scores: Tensor, adversarial_scores: Tensor) -> RocCurve:
    scores = torch.cat([clean_scores, adversarial_scores]).nan_to_num().cpu().numpy()
    fpr, tpr, _ = roc_curve(np.arange(len(scores)) >= len(clean_scores), scores, drop_intermediate=False)

    def get_tpr(max_fpr: float) -> float:
        return float(tpr[fpr <= max_fpr + 1e-12].max())

    return RocCurve(
        auc=min(1.0, float(auc(fpr, tpr))),
        tpr_at_1=get_tpr(0.01),
        tpr_at_5=get_tpr(0.05),
        curve=[(float(rate), round(get_tpr(rate), 4)) for rate in ROC_FPR_GRID],
    )


def evaluate_sets(
    detector: MMD, clean_images: Tensor, examples: Mapping[str, Tensor], seed: int
) -> list[SetTestResult]:
    """Sets are random subsets of each attack's `examples`, so the larger ones overlap in most images."""
    sources = [(None, clean_images), *examples.items()]
    max_count = max(map(len, examples.values()))
    sizes = [size for size in SET_SIZES if size <= max_count] or [max(2, max_count)]
    return [
        SetTestResult(
            attack=name,
            size=size,
            flagged=float(
                (detector.compute_p_values(images, size, SET_COUNT, seed) < detector.threshold).float().mean()
            ),
        )
        for name, images in sources
        for size in sizes
        if size <= len(images)
    ]
