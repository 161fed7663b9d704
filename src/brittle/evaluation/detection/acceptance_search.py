"""The attack on a stochastic detector without the safety margin that overstates the cost of evading it."""

import torch

from brittle.core.distance_probe import DistanceProbe
from brittle.core.norms import broadcast_per_sample
from brittle.core.verifier import predict_repeatedly
from brittle.detectors.attack_batch import AttackBatch
from brittle.evaluation.detection.generic_attack import run_generic_attack
from brittle.evaluation.detection.protected_classifier import ProtectedClassifier
from brittle.evaluation.detection.zero_knowledge import Baseline

# A score's noise is measured on clean images, and can be several times smaller at adversarial examples.
NOISE_SCALE = 0.15
# Factors on each perturbation, in descending order. Bisection would fail, as the score need not be monotonic.
FACTORS = (1.2, 1.1, 1.05, 1.02, 1.0, 0.97)
# A point with this success rate passes the verifier's majority vote with a probability of 99.6%.
MIN_SUCCESS_RATE, SAMPLE_COUNT = 0.8, 24


def run_acceptance_search(
    protected: ProtectedClassifier, batch: AttackBatch, baseline: Baseline
) -> DistanceProbe:
    """Search close to the threshold, then rescale each perturbation until it succeeds in most samples.

    The probe's best points are selected on noisy samples, so they must be verified on fresh ones.
    """
    probe = batch.create_probe(protected.build_search_classifier(noise_scale=NOISE_SCALE))
    run_generic_attack(probe, protected, baseline)
    found, probe.best_point = probe.best_point, probe.x
    for factor in FACTORS:
        probe.on_step()
        points = probe.x.lerp(found, factor).clamp_(0, 1)
        outputs = predict_repeatedly(protected.deployed, points, probe.batching, SAMPLE_COUNT)
        successes = torch.stack([probe.criterion.is_adversarial(output) for output in outputs])
        is_accepted = broadcast_per_sample(successes.float().mean(0) >= MIN_SUCCESS_RATE)
        probe.best_point = points.where(is_accepted, probe.best_point)
    probe.forward_count += len(FACTORS) * SAMPLE_COUNT
    return probe
