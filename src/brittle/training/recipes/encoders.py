"""Adversarial fine-tuning of an embedding model, without labels."""

from dataclasses import dataclass

import torch
from pydantic import PositiveInt
from torch import Tensor, nn
from torch.func import functional_call

from brittle.core.norms import TINY
from brittle.training.recipes.base import Adversarial, Phase, run_pgd


@dataclass(frozen=True)
class Fare(Adversarial):
    """Pulls an attacked embedding towards the initial model's clean one (Schlarmann et al. 2024)."""

    tasks = ("verification",)

    steps: PositiveInt = 3

    def loss(self, model: nn.Module, x: Tensor, y: Tensor, keys: Tensor) -> Tensor:
        """`y` has the target embeddings."""
        adversarial = run_pgd(model, self.threat, x, y, keys, self.steps, _sum_squared_errors)
        return _sum_squared_errors(model(adversarial), y) / len(x)

    def build_phases(self, model: nn.Module, sample: Tensor) -> list[Phase]:
        # A deep copy of `model` would share the network that its closures call.
        initial_weights = {name: weight.detach().clone() for name, weight in model.named_parameters()}

        def compute_loss(x: Tensor, y: Tensor, keys: Tensor, progress: float) -> Tensor:
            # Batch statistics and dropout would move every embedding from its target before any training.
            model.eval()
            with torch.no_grad():
                targets = functional_call(model, initial_weights, x)
            return self.apply_schedule(progress).loss(model, x, targets, keys)

        return [Phase("training", model, compute_loss)]


def _sum_squared_errors(embeddings: Tensor, targets: Tensor) -> Tensor:
    """Relative to each target's norm, so that the loss does not depend on the encoder's scale."""
    return ((embeddings - targets).square().sum(1) / targets.square().sum(1).clamp(min=TINY)).sum()
