"""Adversarial training with an auxiliary network: a discriminator or a denoising autoencoder."""

from dataclasses import dataclass

import torch
from pydantic import NonNegativeFloat, NonNegativeInt
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn.functional import cross_entropy, mse_loss, softplus

from brittle.models.architectures.autoencoders import Denoiser
from brittle.models.architectures.config import ArchitectureConfig
from brittle.training.recipes.adversarial import PGD
from brittle.training.recipes.base import Adversarial, Phase, run_pgd


@dataclass(frozen=True)
class GanDef(PGD):
    """Trains against a discriminator that detects PGD examples from their logits (Liu et al. 2019)."""

    tasks = ("classification",)

    # The weight of the discriminator term. At 0, this trains on equal parts clean and PGD examples.
    gamma: NonNegativeFloat = 2.0

    def build_phases(self, model: nn.Module, sample: Tensor) -> list[Phase]:
        with torch.no_grad():
            class_count = model(sample).shape[1]
        discriminator = nn.Sequential(
            nn.Linear(class_count, 32), nn.ReLU(), nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 1)
        )

        def compute_loss(x: Tensor, y: Tensor, keys: Tensor, progress: float) -> Tensor:
            logits = model(torch.cat([x, self.apply_schedule(progress).attack_batch(model, x, y, keys)]))
            # Each term has a gradient for only one network, so a single backward pass trains both.
            frozen_weights = {name: weight.detach() for name, weight in discriminator.named_parameters()}
            discriminator_loss, generator_loss = (
                _compute_discriminator_loss(discriminator(logits.detach())),
                _compute_discriminator_loss(functional_call(discriminator, frozen_weights, logits)),
            )
            return (
                cross_entropy(logits, y.repeat(2))
                + discriminator_loss
                - self.gamma * generator_loss.clamp(max=CHANCE_LOSS)
            )

        return [Phase("training", nn.ModuleList([model, discriminator.to(sample.device)]), compute_loss)]


# ln 2, the loss at chance. Rewarding the classifier beyond it would make its logits grow without bound.
CHANCE_LOSS = 0.6931


def _compute_discriminator_loss(discriminator_logits: Tensor) -> Tensor:
    """Return the binary cross-entropy for a batch whose first half is clean and second half adversarial."""
    clean, adversarial = discriminator_logits.float().chunk(2)
    return (softplus(clean).mean() + softplus(-adversarial).mean()) / 2


@dataclass(frozen=True)
class Fortified(Adversarial):
    """A denoising autoencoder before the last layer (Lamb et al. 2018). steps=0 uses only clean images."""

    steps: NonNegativeInt = 7
    # The weight of the two reconstruction losses. At 0 the autoencoder only adds capacity.
    reconstruction: NonNegativeFloat = 1.0

    @property
    def is_adversarial(self) -> bool:
        return self.steps > 0

    def adapt_architecture(self, architecture: ArchitectureConfig) -> ArchitectureConfig:
        return architecture.model_copy(update={"fortified": True})

    def loss(self, model: nn.Module, x: Tensor, y: Tensor, keys: Tensor) -> Tensor:
        batches = [x]
        if self.steps:
            batches.append(run_pgd(model, self.threat, x, y, keys, self.steps))
        activations: list[Tensor] = []
        denoiser = next(module for module in model.modules() if isinstance(module, Denoiser))
        with denoiser.register_forward_hook(
            lambda _, inputs, reconstruction: activations.extend([inputs[0], reconstruction])
        ):
            logits = model(torch.cat(batches))
        hidden, reconstruction = activations
        # The reconstruction target of both clean and adversarial activations is the clean activation.
        reconstruction_loss = sum(
            mse_loss(chunk.float(), hidden[: len(x)].float()) for chunk in reconstruction.split(len(x))
        )
        return (
            cross_entropy(logits, torch.cat([y] * len(batches))) + self.reconstruction * reconstruction_loss
        )
