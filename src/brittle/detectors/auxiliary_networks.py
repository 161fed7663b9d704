"""Detectors that are neural networks, trained to classify images as adversarial or clean."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from brittle.core.classifier import ModelOutput
from brittle.core.criterion import Criterion
from brittle.core.draws import fork_rng
from brittle.detectors.detector import Detector, DetectorOutput
from brittle.detectors.learners import compute_fine_tuning_rate, train_module
from brittle.detectors.network import TappedClassifier
from brittle.detectors.training_data import DetectorTrainingData
from brittle.models.layers import Layer, capture_activations
from brittle.training.trainable_copy import TrainableCopy

EPOCHS, LEARNING_RATE, WIDTH = 4, 3e-3, 32
WHITENING_IMAGE_COUNT = 200


class AuxiliaryNetwork(Detector):
    """The one feature is a logit, which the detector-specific attack treats as an additional class."""

    bypass = "Carlini-Wagner with an additional logit, which is the largest when the detector rejects"

    def penalty(self, output: DetectorOutput, criterion: Criterion) -> Tensor:
        # The paper multiplies by the top logit, which inverts the loss where that logit is negative.
        logits, values = output
        extra_logit = logits.amax(1, keepdim=True) + values - self.threshold
        margin = criterion.compute_margin(ModelOutput(logits))
        target_logit = logits.amax(1) + margin.clamp(max=0)
        return torch.maximum(extra_logit[:, 0] - target_logit, -margin).relu()

    def fit(self, training_data: DetectorTrainingData) -> None:
        clean, adversarial, _ = training_data.examples
        y = torch.arange(2, device=clean.device).repeat_interleave(len(clean))
        x = torch.cat([clean, adversarial])
        train_module(
            self,
            lambda images: F.pad(self.compute_logit(images), (1, 0)),
            x,
            y,
            EPOCHS,
            LEARNING_RATE,
            training_data,
        )

    def compute_logit(self, images: Tensor) -> Tensor:
        return self.inspect(images).values


class ExtraClass(AuxiliaryNetwork):
    """Fine-tunes a copy of the model, which needs no architecture. The paper trains a new network."""

    name, title, paper = "extra-class", "Extra class", "Grosse et al., 2017"
    replaces_classifier = True

    def __init__(self, network: TappedClassifier, layers: Sequence[str] = ()) -> None:
        super().__init__(network, layers)
        # The name `twin` is part of the saved tensors' keys.
        self.twin, self.hidden_layer = TrainableCopy(network, network.sample), network.find_layer()
        with fork_rng():
            self.head = nn.Linear(self.hidden_layer.channel_count, 1)

    def fit(self, training_data: DetectorTrainingData) -> None:
        adversarial = training_data.examples.adversarial.repeat(2, 1, 1, 1)
        x = torch.cat([training_data.x, adversarial])
        y = F.pad(training_data.y, (0, len(adversarial)), value=self.network.class_count)
        train_module(
            self,
            self._compute_extended_logits,
            x,
            y,
            EPOCHS,
            compute_fine_tuning_rate(self.twin),
            training_data,
        )

    def inspect(self, images: Tensor) -> DetectorOutput:
        logits, extra_logit = self._compute_extended_logits(images).split([self.network.class_count, 1], 1)
        return DetectorOutput(logits, extra_logit - logits.amax(1, keepdim=True))

    def classify(self, images: Tensor) -> Tensor:
        return self.twin(images)

    def get_undefended_twin(self) -> nn.Module:
        return self.twin

    def _compute_extended_logits(self, images: Tensor) -> Tensor:
        logits, (hidden,) = capture_activations(self.twin, images, [self.hidden_layer])
        return torch.cat([logits, self.head(self.hidden_layer.group_by_channel(hidden).mean(2).float())], 1)


class BinaryNetwork(AuxiliaryNetwork):
    name, title, paper = "binary-network", "Binary network", "Gong et al., 2017"

    def __init__(self, network: TappedClassifier, layers: Sequence[str] = ()) -> None:
        super().__init__(network, layers)
        with fork_rng():
            self.head = nn.Sequential(
                *_build_conv_block(network.shape[0], WIDTH // 2),
                *_build_conv_block(WIDTH // 2, WIDTH, stride=2),
                nn.AdaptiveAvgPool2d(2),
                nn.Flatten(),
                nn.Linear(4 * WIDTH, WIDTH),
                nn.ReLU(),
                nn.Linear(WIDTH, 1),
            )

    def fit(self, training_data: DetectorTrainingData) -> None:
        """Initialise the first filters as clean patches' low-variance components, which are slow to learn."""
        stride = max(1, min(training_data.x.shape[2:]) // 16)
        patches = F.unfold(training_data.x[:WHITENING_IMAGE_COUNT], 3, padding=1, stride=stride).mT.flatten(
            0, 1
        )
        variances, axes = torch.linalg.eigh(torch.cov(patches.cpu().double().T))
        filters = (axes * (variances.clamp(min=0) + 1e-6).rsqrt()).T[: WIDTH // 2]
        weight = self.head.get_parameter("0.weight").data
        weight[: len(filters)] = filters.reshape(-1, *weight.shape[1:])
        super().fit(training_data)

    def inspect(self, images: Tensor) -> DetectorOutput:
        return DetectorOutput(self.network(images), self.compute_logit(images))

    def compute_logit(self, images: Tensor) -> Tensor:
        return self.head(images.contiguous(memory_format=torch.channels_last))


class InnerLayer(AuxiliaryNetwork):
    name, title, paper = "inner-layer", "Inner-layer network", "Metzen et al., 2017"

    def __init__(self, network: TappedClassifier, layers: Sequence[str] = ()) -> None:
        super().__init__(network, layers)
        with fork_rng():
            self.head = nn.Sequential(
                *_build_conv_block(self.layers[0].channel_count, WIDTH),
                *_build_conv_block(WIDTH, WIDTH, stride=2),
                *_build_conv_block(WIDTH, WIDTH, stride=2),
                nn.Conv2d(WIDTH, 1, 1),
                nn.AdaptiveAvgPool2d(1),
                nn.Flatten(),
            )

    def select_layers(self, requested: list[Layer]) -> list[Layer]:
        """By default a third of the way through the model: the paper reads the first of three stages."""
        return requested[:1] or [self.network.layers[(len(self.network.layers) - 1) // 3]]

    def inspect(self, images: Tensor) -> DetectorOutput:
        logits, (values,) = self.network.compute_activations(images, self.layers)
        feature_maps = values if values.ndim == 4 else self.layers[0].group_by_channel(values)[..., None]
        return DetectorOutput(
            logits, self.head(feature_maps.float().contiguous(memory_format=torch.channels_last))
        )


def _build_conv_block(in_channels: int, out_channels: int, stride: int = 1) -> list[nn.Module]:
    return [
        nn.Conv2d(in_channels, out_channels, 3, stride, padding=1, bias=False),
        nn.BatchNorm2d(out_channels),
        nn.ReLU(),
    ]
