"""The adaptive attack on the MMD test: adversarial examples that together look like a clean sample."""

from dataclasses import replace

import torch
from torch import Tensor

from brittle.attacks import MinDistance
from brittle.core.classifier import Classifier
from brittle.core.norms import L2, TINY, mask_blocked_gradient
from brittle.detectors.attack_batch import AttackBatch
from brittle.detectors.mmd import MMD
from brittle.evaluation.detection.constrained_attack import submit_candidates
from brittle.evaluation.detection.zero_knowledge import Baseline
from brittle.evaluation.minimum_norm_search import find_minimum_perturbation

MAX_ROUNDS, CORRECTION_STEPS = 4, 8


def run_set_attack(
    detector: MMD, classifier: Classifier, batch: AttackBatch, baseline: Baseline
) -> tuple[Tensor, Tensor]:
    """Return the verified examples, and each image's L2 distance, which is infinite if it has none.

    Each round finds the smallest shift of the examples that brings their MMD² down to that of the clean
    images, shifts the attack's starting points by it, and makes those adversarial again.
    """
    examples, success, anchors = baseline.nearest, baseline.distance.isfinite(), batch.x
    for _ in range(MAX_ROUNDS):
        if int(success.sum()) < 2:
            break
        # The estimate has mean 0 on clean sets, so a sample that is lower by chance need not be matched.
        limit = max(0.0, float(detector.compute_statistic(batch.x[success])))
        if detector.compute_statistic(examples[success]) <= limit:
            break
        shift = torch.zeros_like(examples)
        shift[success] = reduce_statistic(detector, examples[success], limit) - examples[success]
        anchors = (anchors + shift).clamp(0, 1)
        probe = replace(batch, x=anchors).create_probe(classifier)
        find_minimum_perturbation(probe, MinDistance())
        submit_candidates(probe, examples + shift)
        examples, success = probe.best_point, probe.verification.is_adversarial
    return examples[success], L2().compute_norm(examples - batch.x).where(success, torch.inf)


def reduce_statistic(detector: MMD, images: Tensor, limit: float) -> Tensor:
    """Return the nearest `images` in [0, 1] whose statistic is at most `limit`, by Newton's method."""
    for _ in range(CORRECTION_STEPS):
        with torch.enable_grad():
            leaf = images.detach().requires_grad_()
            excess = detector.compute_statistic(leaf) - limit
            (gradient,) = torch.autograd.grad(excess, leaf)
        direction = mask_blocked_gradient(images, -gradient)
        step_size = excess.detach().clamp(min=0) / direction.square().sum().clamp(min=TINY)
        images = (images + step_size * direction).clamp(0, 1)
    return images
