"""Two input transformations that the literature lists as detectors, although they reject no image."""

from collections.abc import Sequence

from torch import Tensor, nn

from brittle.core.criterion import Criterion
from brittle.defences import MeanBlur
from brittle.defences.pca import compute_principal_axes, project_onto_basis
from brittle.detectors.detector import Detector, DetectorOutput, compute_class_hinge
from brittle.detectors.learners import compute_fine_tuning_rate, train_module
from brittle.detectors.network import TappedClassifier
from brittle.detectors.training_data import DetectorTrainingData
from brittle.training.trainable_copy import TrainableCopy

# The retained components explain this fraction of the variance of at most this many images.
EXPLAINED_VARIANCE, MAX_PCA_IMAGES = 0.97, 1500
EPOCHS = 2


class Hardening(Detector):
    role, replaces_classifier = "hardens", True
    bypass = "Carlini-Wagner through the transform"

    def inspect(self, images: Tensor) -> DetectorOutput:
        return DetectorOutput(self.classify(images), images.new_zeros(len(images), 1))

    def calibrate(self, clean_images: Tensor, fpr: float) -> None:
        self.threshold = 1.0

    def penalty(self, output: DetectorOutput, criterion: Criterion) -> Tensor:
        return compute_class_hinge(output.logits, criterion)


class PCAReduction(Hardening):
    """The paper's variant that projects back to pixels and retrains the network on the result."""

    name, title, paper = "pca-reduction", "PCA reduction", "Bhagoji et al., 2017"
    mean: Tensor
    basis: Tensor

    def __init__(self, network: TappedClassifier, layers: Sequence[str] = ()) -> None:
        super().__init__(network, layers)
        # The attribute name is part of the saved tensors' keys.
        self.twin = TrainableCopy(network, network.sample)

    def fit(self, training_data: DetectorTrainingData) -> None:
        flat = training_data.x[:MAX_PCA_IMAGES].flatten(1).cpu().double()
        variances, axes = compute_principal_axes(flat - flat.mean(0))
        dropped_count = int((variances.cumsum(0) <= (1 - EXPLAINED_VARIANCE) * variances.sum()).sum())
        self.register_buffers(mean=flat.mean(0), basis=axes[:, dropped_count:])
        self.to(training_data.x.device)
        train_module(
            self.twin,
            self.classify,
            training_data.x,
            training_data.y,
            EPOCHS,
            compute_fine_tuning_rate(self.twin) / 2,
            training_data,
        )

    def get_undefended_twin(self) -> nn.Module:
        return self.twin

    def classify(self, images: Tensor) -> Tensor:
        return self.twin(project_onto_basis(images, self.mean, self.basis).clamp(0, 1))


class Blur(Hardening):
    name, title, paper = "blur", "3×3 blur", "Li and Li, 2017"

    def __init__(self, network: TappedClassifier, layers: Sequence[str] = ()) -> None:
        super().__init__(network, layers)
        self.blur = MeanBlur(3)

    def classify(self, images: Tensor) -> Tensor:
        return self.network(self.blur(images))
