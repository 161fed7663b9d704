"""Recipes from neuroscience: VOneNet, topographic networks and analysis by synthesis."""

import math
from dataclasses import dataclass

import torch
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveInt
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, normalize

from brittle.core import draws
from brittle.models.architectures.autoencoders import LATENT_SIZE, SynthesisClassifier
from brittle.models.architectures.config import ArchitectureConfig, FrontEndConfig, SynthesisConfig
from brittle.models.layers import capture_activations, find_layer
from brittle.training.recipes.base import Phase, Recipe
from brittle.training.recipes.baselines import Standard


@dataclass(frozen=True)
class VOneNet(Standard):
    """Standard training behind a fixed, stochastic model of V1 (Dapello et al. 2020)."""

    def adapt_architecture(self, architecture: ArchitectureConfig) -> ArchitectureConfig:
        return architecture.model_copy(update={"front_end": architecture.front_end or FrontEndConfig()})


# Neighbourhood side over cortical sheet side in the IT layer of Margalit et al.: 31.8 of 70 mm.
NEIGHBOURHOOD_FRACTION = 0.45


@dataclass(frozen=True)
class Topographic(Standard):
    """Correlates neighbouring units of the last hidden layer on a 2D grid (Margalit et al. 2024)."""

    # The weight of the spatial loss. At 0 this is standard training.
    alpha: NonNegativeFloat = 0.25

    def build_phases(self, model: nn.Module, sample: Tensor) -> list[Phase]:
        layer = find_layer(model, sample)
        positions = build_unit_grid(math.prod(layer.shape)).to(sample.device)
        side = max(3, math.ceil(NEIGHBOURHOOD_FRACTION * float(positions.max() + 1)))

        def compute_loss(x: Tensor, y: Tensor, keys: Tensor, progress: float) -> Tensor:
            logits, (features,) = capture_activations(model, self.add_noise(x, keys), [layer])
            corner = (draws.sample_uniform(keys[:1], 2) * (positions.amax(0) + 2 - side).clamp(min=1)).floor()
            is_in_neighbourhood = ((positions >= corner) & (positions < corner + side)).all(1)
            with torch.autocast(x.device.type, enabled=False):
                topography = compute_topography(
                    features.flatten(1).float()[:, is_in_neighbourhood], positions[is_in_neighbourhood]
                )
            return cross_entropy(logits, y) + self.alpha * (1 - topography) / 2

        return [*super().build_phases(model, sample)[:-1], Phase("training", model, compute_loss)]


def build_unit_grid(unit_count: int) -> Tensor:
    """Return each unit's row and column on a square grid."""
    side, indices = math.ceil(math.sqrt(unit_count)), torch.arange(unit_count)
    return torch.stack([indices // side, indices % side], 1).float()


def compute_topography(responses: Tensor, positions: Tensor) -> Tensor:
    """Return the correlation between response similarity and proximity, over all pairs of units."""
    standardized = _standardize_columns(responses)
    first, second = torch.triu_indices(len(positions), len(positions), 1, device=positions.device)
    similarity = (standardized.T @ standardized)[first, second]
    proximity = 1 / (1 + torch.pdist(positions))
    return _standardize_columns(similarity) @ _standardize_columns(proximity)


def _standardize_columns(values: Tensor) -> Tensor:
    return normalize(values - values.mean(0), dim=0, eps=1e-3)


@dataclass(frozen=True)
class AnalysisBySynthesis(Recipe):
    """One variational autoencoder per class, predicting by the best fit (Schott et al. 2019)."""

    tasks = ("classification",)

    # Inference starts from the best of `samples` fixed latents, and takes `steps` gradient steps.
    samples: PositiveInt = 500
    steps: NonNegativeInt = 8
    # Whether to round pixels to 0 or 1 first.
    binary: bool = False

    def adapt_architecture(self, architecture: ArchitectureConfig) -> ArchitectureConfig:
        inference = SynthesisConfig(samples=self.samples, steps=self.steps, binary=self.binary)
        return architecture.model_copy(update={"synthesis": inference})

    def loss(self, model: nn.Module, x: Tensor, y: Tensor, keys: Tensor) -> Tensor:
        network = next(module for module in model.modules() if isinstance(module, SynthesisClassifier))
        return network.compute_negative_elbo(x, y, draws.sample_normal(keys, LATENT_SIZE)).mean()
