"""Optimisers and the learning rate schedule. "muon" means Muon for hidden layers and AdamW for the rest."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor, nn

WARMUP_FRACTION = 0.08
# Iterating this odd polynomial brings every singular value close to 1.
_NEWTON_SCHULZ_COEFFICIENTS, _NEWTON_SCHULZ_ITERATIONS = (3.4445, -4.7750, 2.0315), 5


class Muon(torch.optim.Optimizer):
    """Momentum with orthogonalised updates (Jordan et al. 2024), scaled to the RMS of Adam's updates.

    `torch.optim.Muon` rejects convolution kernels, and uses bfloat16 even where it is emulated.
    """

    def __init__(self, weights: Iterable[Tensor], weight_decay: float) -> None:
        super().__init__(weights, {"lr": 0.0, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        for weight in group["params"]:
            if weight.grad is None:
                continue
            momentum = self.state[weight].setdefault("momentum", torch.zeros_like(weight))
            direction = weight.grad.lerp(momentum.lerp_(weight.grad, 0.1), 0.9)
            update = orthogonalize_matrix(direction.flatten(1))
            weight.mul_(1 - group["lr"] * group["weight_decay"])
            weight.add_(update.reshape(weight.shape), alpha=-group["lr"] * 0.2 * math.sqrt(max(update.shape)))


def orthogonalize_matrix(matrix: Tensor) -> Tensor:
    """Iterate on the Gram matrix, which is several times smaller than a convolution's kernel."""
    if len(matrix) > matrix.shape[1]:
        return orthogonalize_matrix(matrix.T).T
    linear, cubic, quintic = _NEWTON_SCHULZ_COEFFICIENTS
    matrix = matrix / matrix.norm().clamp(min=1e-20)
    product = gram = matrix @ matrix.T
    for iteration in range(_NEWTON_SCHULZ_ITERATIONS):
        factor = gram.addmm(gram, gram, beta=cubic, alpha=quintic)
        factor.diagonal().add_(linear)
        product = factor @ product if iteration else factor
        if iteration < _NEWTON_SCHULZ_ITERATIONS - 1:
            gram = factor @ gram @ factor
    return product @ matrix


def build_optimisers(modules: nn.Module, name: str, weight_decay: float) -> list[torch.optim.Optimizer]:
    """`name` is "adamw", "muon" or "sgd"."""
    layers = [module for module in modules.modules() if isinstance(module, nn.Conv2d | nn.Linear)]
    # Muon does not improve the input layer or the output layer.
    muon_weights = [layer.weight for layer in layers[1:-1] if name == "muon" and layer.weight.requires_grad]
    excluded = set(muon_weights)
    weights = [weight for weight in modules.parameters() if weight.requires_grad and weight not in excluded]
    groups = [
        {"params": [weight for weight in weights if weight.ndim > 1], "weight_decay": weight_decay},
        {"params": [weight for weight in weights if weight.ndim <= 1], "weight_decay": 0.0},
    ]
    if name == "sgd":
        return [torch.optim.SGD(groups, momentum=0.9, nesterov=True)]
    adam = torch.optim.AdamW(groups, betas=(0.9, 0.99), fused=True)
    return [adam, Muon(muon_weights, weight_decay)] if muon_weights else [adam]


def get_lr_multiplier(progress: float) -> float:
    """Return the fraction of the peak learning rate: linear warm-up, then linear decay to 0."""
    return max(0.0, min(0.05 + progress / WARMUP_FRACTION, (1 - progress) / (1 - WARMUP_FRACTION), 1))
