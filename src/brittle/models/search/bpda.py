"""BPDA (Athalye et al., 2018) for everything between the image and a network's first layer.

That part of the model runs unchanged and without gradients, so it may be arbitrary code. The backward pass
uses a differentiable approximation that is fitted to examples.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from brittle.core.draws import fork_rng
from brittle.core.norms import TINY
from brittle.models.call_signature import Function

LAYERS = (torch.conv2d, functional.linear)
# A defence may apply a few convolutions, such as blurs, before it loses the gradient.
MAX_LAYER_COUNT = 6
FIT_STEPS, FIT_WIDTH = 120, 16


class LayerInputMode(TorchFunctionMode):
    """Pass the input of layer `layer_index` through `transform`, and record gradients from there on.

    With `first_weight`, layers are counted from a call with this weight, after `skipped_count` of those.
    """

    def __init__(
        self,
        layer_index: int,
        transform: Function,
        first_weight: Tensor | None = None,
        skipped_count: int = 0,
    ) -> None:
        super().__init__()
        self._remaining_layers, self._transform, self._first_weight = layer_index, transform, first_weight
        self._skipped_count = skipped_count

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in LAYERS and len(args) > 1 and args[1] is self._first_weight:
            self._first_weight = self._first_weight if self._skipped_count else None
            self._skipped_count -= 1
        self._remaining_layers -= func in LAYERS and self._first_weight is None
        # Exiting a `no_grad` block also calls this method, and must take effect.
        if self._remaining_layers >= 0 or func is torch._C._set_grad_enabled:
            return func(*args, **(kwargs or {}))
        with torch.enable_grad():
            if func in LAYERS and self._remaining_layers == -1:
                args = (self._transform(args[0]), *args[1:])
            return func(*args, **(kwargs or {}))


@dataclass(frozen=True)
class BPDAApproximation:
    layer_index: int
    approximation: Function

    def __call__(self, model: Function) -> Function:
        def call_with_bpda(images: Tensor) -> Tensor:
            if not images.requires_grad:
                return model(images)

            def attach_gradient(layer_input: Tensor) -> Tensor:
                estimate = _resize_like(self.approximation(images), layer_input)
                return layer_input.detach() + (estimate - estimate.detach()).to(layer_input.dtype)

            with LayerInputMode(self.layer_index, attach_gradient):
                return model(images.detach().clone())

        return call_with_bpda


def build_bpda_approximations(model: Function, images: Tensor) -> dict[str, BPDAApproximation]:
    """Return the identity approximation if shapes allow, and a fitted one if that explains under half.

    The second half of `images` must be perturbed copies of the first half. The keys are stable identifiers:
    they are hashed into random keys, so changing them changes results.
    """
    first_layer = _find_first_differentiable_layer(model, images)
    if first_layer is None:
        return {}
    layer_index, layer_input = first_layer
    if layer_input[0].numel() == images[0].numel() and layer_input.ndim != 4:
        layer_input = layer_input.reshape(images.shape)
    if layer_input.ndim != 4:
        return {}
    approximations, explained_variance = {}, 0.0
    if layer_input.shape[1] == images.shape[1]:
        resized = _resize_like(images, layer_input)
        slopes = _fit_channel_slopes(resized, layer_input)
        approximations["identity bridge"] = BPDAApproximation(layer_index, lambda batch: batch * slopes)
        explained_variance = _compute_explained_variance(resized * slopes, layer_input)
    if explained_variance < 0.5:
        approximations["fitted bridge"] = BPDAApproximation(
            layer_index, _fit_approximation(images, layer_input)
        )
    return approximations


def _find_first_differentiable_layer(model: Function, images: Tensor) -> tuple[int, Tensor] | None:
    """Return the index and input of the first layer whose input has a nonzero gradient, or None."""
    leaves: list[Tensor] = []

    def detach_as_leaf(layer_input: Tensor) -> Tensor:
        leaves.append(layer_input.detach().clone().requires_grad_())
        return leaves[-1]

    for layer_index in range(MAX_LAYER_COUNT):
        try:
            with torch.enable_grad():
                with LayerInputMode(layer_index, detach_as_leaf):
                    output = model(images.clone())
                if len(leaves) <= layer_index:
                    return None
                (gradient,) = torch.autograd.grad(output[:, 0].sum(), leaves[-1])
        except RuntimeError:  # A later operation does not support autograd.
            continue
        if len(gradient) == len(images) and gradient.nan_to_num(0, 0, 0).any():
            return layer_index, leaves[-1].detach().float()
    return None


def _resize_like(estimate: Tensor, layer_input: Tensor) -> Tensor:
    if layer_input.ndim != 4:
        return estimate.reshape(layer_input.shape)
    has_same_shape = estimate.shape == layer_input.shape
    return (
        estimate
        if has_same_shape
        else functional.interpolate(estimate, layer_input.shape[2:], mode="bilinear")
    )


def _fit_channel_slopes(inputs: Tensor, outputs: Tensor) -> Tensor:
    centred = inputs - inputs.mean((0, 2, 3), keepdim=True)
    sum_of_squares = centred.square().sum((0, 2, 3), keepdim=True).clamp(min=TINY)
    return (centred * outputs).sum((0, 2, 3), keepdim=True) / sum_of_squares


def _compute_explained_variance(estimate: Tensor, target: Tensor) -> float:
    """Return the fraction of the variance of the change in `target` that `estimate` explains."""
    estimated_change, actual_change = (torch.sub(*values.chunk(2)).flatten() for values in (estimate, target))
    return float(functional.cosine_similarity(estimated_change, actual_change, dim=0).clamp(min=0) ** 2)


class _ApproximationNetwork(nn.Module):
    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.linear = nn.Conv2d(in_channels, out_channels, 5, padding=2)
        self.nonlinear = nn.Sequential(
            nn.Conv2d(in_channels, FIT_WIDTH, 3, padding=1), nn.Tanh(), nn.Conv2d(FIT_WIDTH, out_channels, 1)
        )

    def forward(self, images: Tensor) -> Tensor:
        centred = 4 * images - 2
        return self.linear(centred) + self.nonlinear(centred)


def _fit_approximation(images: Tensor, layer_input: Tensor) -> Function:
    scale = layer_input.std().clamp(min=TINY)
    target = (layer_input - layer_input.mean((0, 2, 3), keepdim=True)) / scale
    with fork_rng(), torch.enable_grad():
        network = _ApproximationNetwork(images.shape[1], layer_input.shape[1]).to(images.device)
        optimiser = torch.optim.Adam(network.parameters(), 0.02)
        for step in range(FIT_STEPS):
            optimiser.param_groups[0]["lr"] = 0.02 * (1 - step / FIT_STEPS)
            optimiser.zero_grad()
            functional.mse_loss(_resize_like(network(images), target), target).backward()
            optimiser.step()
    network.requires_grad_(False)
    return lambda batch: network(batch) * scale
