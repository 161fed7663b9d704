"""The base class of detectors: features, a score, a threshold and a detector-specific attack loss."""

import hashlib
import math
from collections.abc import Mapping, Sequence
from typing import ClassVar, NamedTuple, Self

import safetensors.torch
import torch
from torch import Tensor, nn

from brittle.core.classifier import ModelOutput
from brittle.core.criterion import Criterion, mask_class_logits
from brittle.core.errors import InputError
from brittle.detectors.network import TappedClassifier
from brittle.detectors.training_data import DetectorTrainingData
from brittle.models import get_model_name, get_model_spec, guard
from brittle.models.layers import Layer
from brittle.models.loaded import LoadedModel
from brittle.models.normalisation import Normalisation
from brittle.schemas.detection import DetectorRole

SEEN_DIGESTS_KEY = "seen"


class DetectorOutput(NamedTuple):
    """The result of one forward pass through a classifier and its detector."""

    logits: Tensor
    # The features from which the score is computed, in shape (N, ...).
    values: Tensor


class Detector(nn.Module):
    """Maps images to scores of shape (N,). An image whose score exceeds `threshold` is rejected.

    A subclass raises InputError in `__init__` if it does not support the model. Its fitted state consists
    of the submodules that `__init__` creates and the tensors that it passes to `register_buffers`.
    """

    name: ClassVar[str]
    title: ClassVar[str]
    paper: ClassVar[str]
    role: ClassVar[DetectorRole] = "flags"
    # A description of the detector-specific attack, which minimises `penalty`. None if there is none.
    bypass: ClassVar[str | None] = None
    # Whether that attack starts from an adversarial example for the undefended model.
    bypass_in_two_phases: ClassVar[bool] = False
    # Whether `classify` uses another classifier than the user's model.
    replaces_classifier: ClassVar[bool] = False
    is_stochastic: bool = False

    def __init__(self, network: TappedClassifier, layers: Sequence[str] = ()) -> None:
        super().__init__()
        self.network, self.__name__ = network, self.name
        self.layers = self.select_layers([network.find_layer(name) for name in layers])
        self.threshold = math.inf
        # Digests of the training and calibration images, which are excluded from every test set.
        self.seen_digests = torch.zeros(0, dtype=torch.long)

    @property
    def is_fitted(self) -> bool:
        return math.isfinite(self.threshold)

    def select_layers(self, requested: list[Layer]) -> list[Layer]:
        """Return the layers to read. `requested` is empty unless the user named some."""
        return []

    def fit(self, training_data: DetectorTrainingData) -> None:
        """Fit everything except the threshold."""

    def inspect(self, images: Tensor) -> DetectorOutput:
        """Compute the logits and the detector's features in one differentiable pass."""
        raise NotImplementedError

    def compute_score(self, output: DetectorOutput) -> Tensor:
        """Reduce the features to one score per image. By default their maximum."""
        return output.values.amax(1)

    def classify(self, images: Tensor) -> Tensor:
        """Return the logits of the protected model."""
        return self.network(images)

    def get_undefended_twin(self) -> nn.Module | None:
        """Return the retrained classifier without the defence, or None if the detector retrains none."""
        return None

    def penalty(self, output: DetectorOutput, criterion: Criterion) -> Tensor:
        """The detector-specific attack's loss. By default hinges on the class margin and on each feature."""
        return compute_class_hinge(output.logits, criterion) + (output.values - self.threshold).relu().sum(1)

    def project_perturbation(self, perturbation: Tensor) -> Tensor:
        """Project orthogonally onto the subspace in which the detector-specific attack searches."""
        return perturbation

    def forward(self, images: Tensor) -> Tensor:
        if tuple(images.shape[1:]) != self.network.shape:
            expected, actual = ("×".join(map(str, shape)) for shape in (self.network.shape, images.shape[1:]))
            raise InputError(f"{self.name} was fitted on {expected} images, got {actual}: fit it again.")
        return self.compute_score(self.inspect(images))

    def calibrate(self, clean_images: Tensor, fpr: float) -> None:
        """Set `threshold` so that the expected false-positive rate is at most `fpr`."""
        self.threshold = compute_threshold(self.network.map_batches(self, clean_images), fpr)

    def protected(self) -> nn.Module:
        """Return the model with this defence, to deploy or to audit."""
        model = self.network.model
        if self.replaces_classifier:
            name = f"{get_model_name(model)} with {self.name}"
            model = LoadedModel(_ReplacementClassifier(self), name, get_model_spec(model), Normalisation())
        return guard(model, self, self.threshold) if self.role == "flags" else model

    def move_to_model_device(self) -> Self:
        """Move to the device of the model's parameters, which a run restores when it ends."""
        model = self.network.model
        parameters = model.parameters() if isinstance(model, nn.Module) else iter(())
        return self.to(next((parameter.device for parameter in parameters), "cpu"))

    def register_buffers(self, **tensors: Tensor) -> None:
        for name, tensor in tensors.items():
            self.register_buffer(name, tensor.detach().float().contiguous())

    def export_state(self) -> dict[str, Tensor]:
        """Return the fitted state, except `threshold`, as contiguous CPU tensors."""
        state = self.state_dict() | {SEEN_DIGESTS_KEY: self.seen_digests}
        return {name: tensor.cpu().contiguous() for name, tensor in state.items()}

    def restore_state(self, state: Mapping[str, Tensor], threshold: float) -> None:
        """Load the result of `export_state`."""
        tensors = dict(state)
        self.seen_digests, self.threshold = tensors.pop(SEEN_DIGESTS_KEY).long().flatten(), threshold
        self.register_buffers(**{name: tensor for name, tensor in tensors.items() if "." not in name})
        self.load_state_dict(tensors)
        self.eval().requires_grad_(False)

    def validate_state(self, images: Tensor) -> None:
        """Use every fitted tensor once, so that a damaged file fails when it is loaded."""
        self(images)

    def compute_fingerprint(self) -> str:
        """Hash the threshold and the fitted state. Empty before fitting, which a run's inputs determine."""
        if not self.is_fitted:
            return ""
        return f"{self.threshold} {hashlib.sha256(safetensors.torch.save(self.export_state())).hexdigest()}"


class _ReplacementClassifier(nn.Module):
    def __init__(self, detector: Detector) -> None:
        super().__init__()
        self.detector = detector

    def forward(self, images: Tensor) -> Tensor:
        return self.detector.classify(images)


def compute_threshold(scores: Tensor, fpr: float) -> float:
    """Return the order statistic of `scores` that a new score exceeds with probability at most `fpr`."""
    validate_calibration_size(len(scores), fpr)
    return float(scores.sort(descending=True).values[math.floor(fpr * (len(scores) + 1) + 1e-9) - 1])


def validate_calibration_size(image_count: int, fpr: float) -> None:
    if image_count < (min_count := math.ceil(1 / fpr - 1e-9) - 1):
        raise InputError(
            f"`fpr={fpr:g}` requires at least {min_count} calibration images, got {image_count}: "
            "pass more data, or a higher `fpr`."
        )


def compute_class_hinge(logits: Tensor, criterion: Criterion, confidence: float = 0.0) -> Tensor:
    """Return max(0, `confidence` - margin), in shape (N,)."""
    return (confidence - criterion.compute_margin(ModelOutput(logits))).relu()


def select_target_class(logits: Tensor, criterion: Criterion) -> Tensor:
    """Return the criterion's target or, if it is untargeted, the wrong class with the highest logit."""
    if criterion.target is not None:
        return criterion.target
    return mask_class_logits(logits.detach(), criterion.label).argmax(1)
