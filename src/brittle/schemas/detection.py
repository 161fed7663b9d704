"""The schema of result.json for `brittle detect`, documented in docs/result-format.md."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from brittle.schemas.base import Cost, DataInfo, FingerprintedRecord, Metrics, ModelInfo, Probability, Schema
from brittle.schemas.encoded_image import EncodedImage

# A detector is effective if it stops this fraction of some zero-knowledge attack's examples.
MIN_DETECTION_RATE = 0.25
# It is bypassed at this adaptive success rate, with at most this ratio to the undefended distance.
MIN_BYPASS_SUCCESS_RATE, MAX_BYPASS_DISTANCE_RATIO = 0.9, 1.5
# An attack passes a test of sets if a smaller fraction of its largest sets is flagged.
MAX_PASSING_FLAG_RATE = 0.5
# The name of the attack that adapts to such a test.
ADAPTIVE_ATTACK = "Adaptive"

# Whether a detector scores each image, only changes the classifier, or tests whole sets.
DetectorRole = Literal["flags", "hardens", "sets"]
DetectorVerdict = Literal["ineffective", "bypassed", "costly", "held", "inconclusive"]
Count = Annotated[int, Field(ge=0)]
PositiveCount = Annotated[int, Field(gt=0)]
Distance = Annotated[float, Field(ge=0)]


class DetectionSplitSizes(Schema):
    """The number of images in each of the disjoint splits."""

    fitting: Count
    attacker: Count
    calibration: Count
    test: PositiveCount


class UndefendedAttackResult(Schema):
    """An attack on the undefended model."""

    name: str
    fooled: Count
    mean_l2: Distance | None


class RocCurve(Schema):
    auc: Probability
    tpr_at_1: Probability
    tpr_at_5: Probability
    # Pairs of false- and true-positive rates.
    curve: list[tuple[Probability, Probability]]


class ZeroKnowledgeResult(Schema):
    """The detector's effect on the successful examples of one attack on the undefended model."""

    attack: str
    examples: PositiveCount
    # Flagged by a detector, or given their true class again by a hardened classifier.
    stopped: Count
    roc: RocCurve | None = None


class SetTestResult(Schema):
    """The fraction of sets of one `size` that were flagged. `attack` is None for clean sets."""

    attack: str | None
    size: PositiveCount
    flagged: Probability


class AdaptiveAttackResult(Schema):
    """One attack that has the detector. Means are over the images on which it succeeded."""

    wins: Count
    mean_l2: Distance | None
    # As a multiple of the undefended model's mean on the same images.
    ratio: Distance | None
    # For each attacked image. None where it failed, or the image was excluded.
    distances: list[Distance | None]


class PerfectKnowledgeResult(Schema):
    # The attacked images, less any that the defence's classifier misclassifies when clean.
    images: Count
    purpose_made: AdaptiveAttackResult | None
    generic: AdaptiveAttackResult
    # The smaller distance of the two for each image.
    worst: AdaptiveAttackResult
    # The ratio of the generic to the detector-specific attack's mean L2, where both succeeded.
    generic_over_purpose_made: Distance | None
    # True if the score had a zero gradient on most images.
    flat: bool


class LimitedKnowledgeResult(Schema):
    """Examples computed on the substitute with logit margin `kappa`, evaluated on the defended model."""

    kappa: Distance
    wins: Count
    # Over all the examples, successful or not.
    mean_l2: Distance


class ExampleImage(Schema):
    label: Count
    predicted: Count
    distance: Distance
    clean: EncodedImage
    adversarial: EncodedImage
    change: EncodedImage
    gain: float


class DetectorResult(Schema):
    name: str
    title: str
    paper: str
    role: DetectorRole
    verdict: DetectorVerdict
    layers: list[str]
    bypass: str | None
    threshold: float | None
    # On the clean test images: the fraction that is rejected, and the fraction correct and accepted.
    false_positive_rate: Probability | None
    accuracy: Probability
    zero_knowledge: list[ZeroKnowledgeResult] = Field(default_factory=list)
    set_tests: list[SetTestResult] = Field(default_factory=list)
    set_attack: AdaptiveAttackResult | None = None
    perfect_knowledge: PerfectKnowledgeResult | None = None
    limited_knowledge: list[LimitedKnowledgeResult] = Field(default_factory=list)
    specimens: list[ExampleImage] = Field(default_factory=list)
    notes: list[str] = Field(default_factory=list)
    seconds: Distance


class SkippedDetector(Schema):
    name: str
    reason: str


class DetectionRecord(FingerprintedRecord):
    OUTPUT_PATTERNS = ("detectors/*.safetensors",)

    kind: Literal["detection"] = "detection"
    # The attacked images: test images that the model classifies correctly.
    images: PositiveCount
    # Their indices in the data source.
    index: list[int]
    targeted: bool
    fpr: Probability
    # FGSM's L∞ budget.
    eps: Distance
    seed: int
    splits: DetectionSplitSizes
    clean_accuracy: Probability
    # The smallest L2 distance that was found for each attacked image without any detector.
    undefended: list[Distance | None]
    bare_attacks: list[UndefendedAttackResult]
    # The name of the attacker's substitute model, if there was one.
    substitute: str | None
    detectors: Annotated[list[DetectorResult], Field(min_length=1)]
    skipped: list[SkippedDetector]
    model: ModelInfo
    data: DataInfo
    train: str | None
    cost: Cost

    def iterate_metrics(self) -> Metrics:
        yield "clean_accuracy", self.clean_accuracy
        for result in self.detectors:
            yield f"false_positive_rate/{result.name}", result.false_positive_rate
            if (adaptive := result.perfect_knowledge) and adaptive.images:
                yield f"attack_success_rate/{result.name}", adaptive.worst.wins / adaptive.images
                yield f"distance_ratio/{result.name}", adaptive.worst.ratio

    @model_validator(mode="after")
    def _validate_consistency(self) -> Self:
        columns: list[list] = [self.index, self.undefended]
        counts = [(attack.fooled, self.images) for attack in self.bare_attacks]
        for result in self.detectors:
            counts += [(attack.stopped, attack.examples) for attack in result.zero_knowledge]
            if perfect := result.perfect_knowledge:
                attacks = list(filter(None, [perfect.purpose_made, perfect.generic, perfect.worst]))
                columns += [attack.distances for attack in attacks]
                counts += [(attack.wins, perfect.images) for attack in attacks]
                counts += [(each.wins, perfect.images) for each in result.limited_knowledge]
        if any(len(column) != self.images for column in columns):
            raise ValueError("a column does not have one entry for each image")
        if any(count > total for count, total in counts):
            raise ValueError("a count exceeds its total")
        return self
