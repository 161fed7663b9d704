"""Adversarial training."""

from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Annotated, Self

import torch
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, kl_div

from brittle.core import draws
from brittle.core.draws import derive
from brittle.core.options import UnitFraction
from brittle.core.patch_threat import ViewDistribution, make_patch_threat
from brittle.training.partitioned_threat import PartitionedThreat
from brittle.training.recipes.base import (
    Adversarial,
    Recipe,
    compute_input_gradient,
    run_gradient_ascent,
    run_pgd,
)

# The largest L∞ `eps` for which de Jorge et al. (2022) show that a single step suffices.
MAX_SINGLE_STEP_EPS = 16 / 255


@dataclass(frozen=True)
class FGSM(Adversarial):
    """Equal parts clean and FGSM examples (Goodfellow et al. 2015). Prone to gradient masking."""

    def loss(self, model: nn.Module, x: Tensor, y: Tensor, keys: Tensor) -> Tensor:
        adversarial = self.threat.maximize_linear(x, compute_input_gradient(model, x, y))
        return cross_entropy(model(torch.cat([x, adversarial])), torch.cat([y, y]))


@dataclass(frozen=True)
class PGD(Adversarial):
    """PGD examples from a random start (Madry et al. 2018)."""

    steps: PositiveInt = 7

    def loss(self, model: nn.Module, x: Tensor, y: Tensor, keys: Tensor) -> Tensor:
        return cross_entropy(model(self.attack_batch(model, x, y, keys)), y)

    def attack_batch(self, model: nn.Module, x: Tensor, y: Tensor, keys: Tensor) -> Tensor:
        return run_pgd(model, self.threat, x, y, keys, self.steps)


@dataclass(frozen=True)
class Fast(Adversarial):
    """N-FGSM or few-step PGD. It gets more steps if the model overfits to them."""

    # 0 selects one step up to an L∞ `eps` of 16/255, two above it or with more norms, and otherwise three.
    steps: NonNegativeInt = 0
    # The initial noise of a single step, in units of `eps`. Above 1 this is N-FGSM. At 1 or less the result
    # is projected onto the ball, as Wong et al. (2020) do.
    noise: Annotated[float, Field(ge=0, le=4)] = 2.0
    # The loss moves from cross-entropy to (1 - p^q) / q (Zhang and Sabuncu 2018), with q rising to this.
    # That spends less capacity on images that the network cannot classify robustly.
    triage: UnitFraction = 0.7

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.steps:
            object.__setattr__(self, "steps", self._select_step_count())

    def _select_step_count(self) -> int:
        if ball := self.linf_ball:
            return 2 if ball.eps > MAX_SINGLE_STEP_EPS + 1e-6 else 1
        # Beside L∞, the other norms get two more gradients from `find_start`.
        return 2 if isinstance(self.threat, PartitionedThreat) and self.threat.linf_radius else 3

    def apply_schedule(self, progress: float) -> Self:
        # With the full `triage` from the start, the network would ignore entire classes.
        return replace(super().apply_schedule(progress), triage=self.triage * min(1, 2 * progress))

    def loss(self, model: nn.Module, x: Tensor, y: Tensor, keys: Tensor) -> Tensor:
        losses = cross_entropy(model(self.attack_batch(model, x, y, keys)), y, reduction="none")
        return (-(-self.triage * losses).expm1() / self.triage if self.triage else losses).mean()

    def attack_batch(self, model: nn.Module, x: Tensor, y: Tensor, keys: Tensor) -> Tensor:
        ball = self.linf_ball
        if ball is None or self.steps > 1:
            return run_pgd(model, self.threat, x, y, keys, self.steps)
        start = ball.norm.sample_point(x, keys, self.noise * ball.eps)
        if self.noise <= 1:
            return run_gradient_ascent(model, ball, x, y, start, 1)
        return ball.maximize_linear(start, compute_input_gradient(model, start, y))


@dataclass(frozen=True)
class Trades(PGD):
    """TRADES: clean cross-entropy plus β times the adversarial KL divergence (Zhang et al. 2019)."""

    beta: PositiveFloat = 6.0

    def loss(self, model: nn.Module, x: Tensor, y: Tensor, keys: Tensor) -> Tensor:
        # The paper attacks with batch norm frozen. With fixed targets, cross-entropy has the KL's gradient.
        training_modes = {module: module.training for module in model.modules()}
        model.eval()
        with torch.no_grad():
            clean_probabilities = model(x).float().softmax(1)
        start = self.threat.project(x, x + 0.001 * draws.sample_normal(keys, *x.shape[1:]))
        adversarial = run_gradient_ascent(model, self.threat, x, clean_probabilities, start, self.steps)
        for module, is_training in training_modes.items():
            module.training = is_training
        clean_log_probs, adversarial_log_probs = (
            model(torch.cat([x, adversarial])).float().log_softmax(1).chunk(2)
        )
        return cross_entropy(clean_log_probs, y) + self.beta * kl_div(
            adversarial_log_probs, clean_log_probs, reduction="batchmean", log_target=True
        )


# No blur or lighting change is the attacker's best case.
VIEW_DISTRIBUTION = ViewDistribution(lighting=0, blur=0)
# Building it synchronizes with the device.
_get_patch_threat = lru_cache(maxsize=4)(make_patch_threat)


@dataclass(frozen=True)
class Patched(Recipe):
    """Examples with a patch that is optimised per image (Wu et al. 2020; Rao et al. 2020)."""

    tasks = ("classification",)

    # As a fraction of the image area.
    area: Annotated[float, Field(gt=0, le=0.5)] = 0.1
    steps: PositiveInt = 3
    # The number of random positions, of which the one with the highest loss is used.
    places: PositiveInt = 1

    def loss(self, model: nn.Module, x: Tensor, y: Tensor, keys: Tensor) -> Tensor:
        return cross_entropy(model(self.attack_batch(model, x, y, keys)), y)

    def attack_batch(self, model: nn.Module, x: Tensor, y: Tensor, keys: Tensor) -> Tensor:
        threat = _get_patch_threat("square", self.area, (x.shape[2], x.shape[3]), VIEW_DISTRIBUTION, x.device)
        texture = threat.sample_point(x, derive(keys, "texture"))
        if self.places > 1:
            candidate_keys = torch.stack([derive(keys, "place", index) for index in range(self.places)])
            with torch.no_grad():
                candidates = (
                    threat.with_view_keys(view_keys).to_model_input(x, texture)
                    for view_keys in candidate_keys
                )
                losses = torch.stack(
                    [cross_entropy(model(images), y, reduction="none") for images in candidates]
                )
            keys = candidate_keys.gather(0, losses.argmax(0)[None])[0]
        threat = threat.with_view_keys(keys)
        for step in range(self.steps):
            gradient = compute_input_gradient(
                lambda point: model(threat.to_model_input(x, point)), texture, y
            )
            # Step sizes decrease, and their sum spans the pixel range from any starting texture.
            texture = threat.take_step(x, texture, gradient, (self.steps - step) / (self.steps + 1))
        return threat.to_model_input(x, texture)
