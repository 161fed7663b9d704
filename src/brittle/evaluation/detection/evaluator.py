"""Evaluates one detector against the three attackers, and assigns its verdict."""

import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor

from brittle.core.classifier import Classifier
from brittle.core.errors import InputError
from brittle.detectors import DETECTORS, Detector
from brittle.detectors.attack_batch import AttackBatch
from brittle.detectors.detector import validate_calibration_size
from brittle.detectors.fitting import LabelledImages, fit_and_calibrate, validate_training_size
from brittle.detectors.mmd import MAX_SET_SIZE, MMD
from brittle.detectors.network import TappedClassifier
from brittle.detectors.training_data import DetectorTrainingData
from brittle.evaluation.detection.limited_knowledge import LimitedKnowledgeAttacker
from brittle.evaluation.detection.perfect_knowledge import (
    VerifiedExamples,
    run_perfect_knowledge_attacks,
    summarize_attack,
)
from brittle.evaluation.detection.protected_classifier import ProtectedClassifier
from brittle.evaluation.detection.set_attack import run_set_attack
from brittle.evaluation.detection.zero_knowledge import (
    STRONGEST_ATTACK,
    Baseline,
    evaluate_examples,
    evaluate_sets,
)
from brittle.schemas.detection import (
    ADAPTIVE_ATTACK,
    MAX_BYPASS_DISTANCE_RATIO,
    MAX_PASSING_FLAG_RATE,
    MIN_BYPASS_SUCCESS_RATE,
    MIN_DETECTION_RATE,
    AdaptiveAttackResult,
    DetectionSplitSizes,
    DetectorResult,
    DetectorVerdict,
    ExampleImage,
    LimitedKnowledgeResult,
    PerfectKnowledgeResult,
    SetTestResult,
    ZeroKnowledgeResult,
)
from brittle.schemas.encoded_image import encode_perturbation, encode_preview, to_pixel_array


class DataSplits(NamedTuple):
    fitting: LabelledImages
    attacker: LabelledImages
    calibration: LabelledImages
    test: LabelledImages

    def count_images(self) -> DetectionSplitSizes:
        return DetectionSplitSizes(**{name: len(split.x) for name, split in self._asdict().items()})

    def validate_sizes(self, fpr: float, needs_fitting: bool, transfer: bool) -> None:
        validate_calibration_size(len(self.calibration.x), fpr)
        if not len(self.test.x):
            raise InputError(
                "No test image remains after excluding those that fit or calibrate a detector: "
                "pass other images as the test data."
            )
        for split, is_used in ((self.fitting, needs_fitting), (self.attacker, transfer)):
            if is_used:
                validate_training_size(len(split.x))


def split_data(
    data: LabelledImages, train: LabelledImages | None, seen_digests: Iterable[Tensor] = ()
) -> DataSplits:
    """Halve `train` and `data` by the parity of each image's digest, so that duplicates share a split.

    Thresholds are calibrated on half of `data`, because the model has probably overfitted `train`.
    `seen_digests` identifies the images that pre-fitted detectors have seen, which are not tested on.
    """
    train = data.select(slice(0)) if train is None else train.exclude_digests(data.digest)
    fitting, attacker, calibration, test = (
        images.select(is_second_half(images.digest) == half)
        for images in (train, data)
        for half in (False, True)
    )
    return DataSplits(
        fitting, attacker, calibration, reduce(LabelledImages.exclude_digests, seen_digests, test)
    )


def is_second_half(digests: Tensor) -> Tensor:
    """True for the attacker's half of the training images, and for the test half of the others."""
    return digests % 2 == 1


# The report shows the examples at these quantiles of distance.
EXAMPLE_QUANTILES = (0.25, 0.5, 0.9)
PREFITTED_NOTE = "It was fitted and calibrated before this run, and keeps its stored threshold."
RETRAINED_NOTE = (
    "The cost is relative to the retrained classifier without the defence. Relative to the original model, "
    "it is {:.2f}×."
)


@dataclass(frozen=True)
class DetectionConfig:
    """The validated parameters of `brittle.detect`, under the same names."""

    limit: int
    train_limit: int
    targeted: bool
    transfer: bool
    fpr: float
    eps: float | None
    seed: int
    layer: Sequence[str]


class DetectorEvaluator:
    """Evaluates detectors on the same `batch`. The limited-knowledge attacker needs a `substitute`."""

    def __init__(
        self,
        network: TappedClassifier,
        splits: DataSplits,
        config: DetectionConfig,
        batch: AttackBatch,
        baseline: Baseline,
        substitute: TappedClassifier | None,
    ) -> None:
        self.network, self.splits, self.config = network, splits, config
        self.batch, self.baseline = batch, baseline
        self.training_data = DetectorTrainingData(
            network, splits.fitting.x, splits.fitting.y, baseline.eps, config.seed, batch.pass_counter
        )
        self.attacker = (
            None
            if substitute is None
            else LimitedKnowledgeAttacker(substitute, splits.attacker, batch, self.training_data, config.fpr)
        )

    def evaluate_detector(self, detector: Detector) -> DetectorResult:
        """Fit and calibrate `detector`, unless it is a built-in one that is already fitted, and attack it."""
        start_time, is_built_in = time.perf_counter(), detector.name in DETECTORS
        notes = [PREFITTED_NOTE] if is_built_in and detector.is_fitted else []
        if not notes:
            fit_and_calibrate(detector, self.training_data, self.splits.calibration.x, self.config.fpr)
            detector.seen_digests = torch.cat([self.splits.fitting.digest, self.splits.calibration.digest])
        metrics = (
            self._evaluate_on_sets(detector)
            if isinstance(detector, MMD)
            else self._evaluate_on_images(detector, notes)
        )
        return DetectorResult(
            name=detector.__name__,
            title=detector.title if is_built_in else detector.__name__,
            paper=detector.paper,
            role=detector.role,
            layers=[layer.name for layer in detector.layers],
            bypass=detector.bypass,
            threshold=None if detector.role == "hardens" else detector.threshold,
            seconds=time.perf_counter() - start_time,
            notes=notes,
            **metrics,
        )

    def _evaluate_on_sets(self, detector: MMD) -> dict[str, Any]:
        test, baseline = self.splits.test, self.baseline
        classifier = Classifier(self.network, self.network.class_count)
        examples, distances = run_set_attack(detector, classifier, self.batch, baseline)
        adaptive = summarize_attack(distances, torch.minimum(baseline.distance, distances))
        sets = {attack.name: baseline.examples[attack.name] for attack in baseline.attacks}
        results = evaluate_sets(
            detector, test.x[:MAX_SET_SIZE], sets | {ADAPTIVE_ATTACK: examples}, self.config.seed
        )
        return {
            "verdict": compute_set_verdict(results, adaptive),
            "set_attack": adaptive,
            "false_positive_rate": max(
                (result.flagged for result in results if not result.attack), default=None
            ),
            "accuracy": compute_fraction(self.network.predict_labels(test.x) == test.y),
            "set_tests": results,
        }

    def _evaluate_on_images(self, detector: Detector, notes: list[str]) -> dict[str, Any]:
        test, batch, map_batches = self.splits.test, self.batch, self.network.map_batches
        scores = map_batches(detector, test.x)
        is_rejected = scores > detector.threshold
        is_correct = map_batches(detector.classify, test.x).argmax(1) == test.y
        zero_knowledge = evaluate_examples(detector, scores, self.baseline)
        protected = ProtectedClassifier(detector, self.splits.calibration.x, batch.x, self.baseline.nearest)
        # A replacement classifier may misclassify clean images. They are excluded from the attack metrics.
        is_counted = map_batches(detector.classify, batch.x).argmax(1) == batch.criterion.label
        perfect_knowledge, nearest = run_perfect_knowledge_attacks(
            protected, batch, self.baseline, is_counted
        )
        # Retraining can weaken the classifier, so a high cost need not be a gain over the user's model.
        original_ratio = summarize_attack(nearest.distance, self.baseline.distance).ratio
        if detector.get_undefended_twin() is not None and original_ratio:
            notes.append(RETRAINED_NOTE.format(original_ratio))
        return {
            "verdict": compute_image_verdict(zero_knowledge, perfect_knowledge),
            "false_positive_rate": compute_fraction(is_rejected) if protected.can_reject else None,
            "accuracy": compute_fraction(is_correct & ~is_rejected),
            "zero_knowledge": zero_knowledge,
            "perfect_knowledge": perfect_knowledge,
            "limited_knowledge": self._evaluate_transfer(detector, protected.deployed, is_counted, notes),
            "specimens": self._build_example_images(nearest),
        }

    def _evaluate_transfer(
        self, detector: Detector, deployed: Classifier, is_counted: Tensor, notes: list[str]
    ) -> list[LimitedKnowledgeResult]:
        """Appends to `notes` if the attacker cannot fit a detector of the same class."""
        if self.attacker is None or not is_counted.any():
            return []
        reason = "The attacker cannot reproduce a custom detector"
        if detector_class := DETECTORS.get(detector.name):
            try:
                return self.attacker.evaluate_transfer(
                    detector_class, self.config.layer, deployed, is_counted
                )
            except InputError as error:
                reason = f"The attacker could not fit its own copy ({str(error).partition(':')[0]})"
        notes.append(f"{reason}, so the limited-knowledge examples target only the substitute classifier.")
        return self.attacker.evaluate_transfer(None, [], deployed, is_counted)

    def _build_example_images(self, examples: VerifiedExamples) -> list[ExampleImage]:
        order = examples.distance.argsort()[: int(examples.distance.isfinite().sum())].tolist()
        images = []
        for index in dict.fromkeys(
            order[int(quantile * len(order))] for quantile in EXAMPLE_QUANTILES if order
        ):
            clean, adversarial = to_pixel_array(self.batch.x[index]), to_pixel_array(examples.image[index])
            perturbation, gain = encode_perturbation(adversarial - clean)
            images.append(
                ExampleImage(
                    label=int(self.batch.criterion.label[index]),
                    predicted=int(examples.predicted[index]),
                    distance=float(examples.distance[index]),
                    clean=encode_preview(clean),
                    adversarial=encode_preview(adversarial),
                    change=perturbation,
                    gain=gain,
                )
            )
        return images


def compute_fraction(mask: Tensor) -> float:
    return int(mask.sum()) / len(mask)


def compute_image_verdict(
    zero_knowledge: Sequence[ZeroKnowledgeResult], perfect: PerfectKnowledgeResult
) -> DetectorVerdict:
    if all(result.stopped < MIN_DETECTION_RATE * result.examples for result in zero_knowledge):
        return "ineffective"
    worst = perfect.worst
    is_evaded = worst.ratio is not None and worst.wins >= MIN_BYPASS_SUCCESS_RATE * perfect.images
    if is_evaded and (worst.ratio or 0) <= MAX_BYPASS_DISTANCE_RATIO:
        return "bypassed"
    # Without a detector gradient, a large distance may only show that the attack is weak.
    return "inconclusive" if perfect.flat or not perfect.images else "costly" if is_evaded else "held"


def compute_set_verdict(results: Sequence[SetTestResult], adaptive: AdaptiveAttackResult) -> DetectorVerdict:
    if all(result.flagged < MIN_DETECTION_RATE for result in results if result.attack):
        return "ineffective"
    # `results` is sorted by size, so each attack's largest sets overwrite its others.
    flagged = {result.attack: result.flagged for result in results}
    if flagged.get(STRONGEST_ATTACK, 1) < MAX_PASSING_FLAG_RATE:
        return "bypassed"
    has_enough_examples = adaptive.wins >= MIN_BYPASS_SUCCESS_RATE * len(adaptive.distances)
    if not has_enough_examples or flagged.get(ADAPTIVE_ATTACK, 1) >= MAX_PASSING_FLAG_RATE:
        return "held"
    return "bypassed" if (adaptive.ratio or 0) <= MAX_BYPASS_DISTANCE_RATIO else "costly"
