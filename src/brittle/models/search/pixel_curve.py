"""The nonlinear function that a model applies to each pixel: measured at a layer, or else estimated."""

from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from brittle.core.draws import sample_uniform
from brittle.core.norms import TINY, Linf
from brittle.core.threat import MAX_LEVEL, from_levels, to_levels
from brittle.models.call_signature import Function
from brittle.models.search.bpda import LAYERS, MAX_LAYER_COUNT, BPDAApproximation
from brittle.models.search.builder import GradientApproximation

# Irregularly spaced, so that a symmetric or periodic curve does not look linear on them.
TEST_LEVELS = (0, 43, 105, 163, 255)
# A curve that stays within this fraction of its range from a straight line is ignored.
MIN_NONLINEARITY = 0.05
# So is an expected curve whose slope has a smaller coefficient of variation.
MIN_SLOPE_VARIATION = 0.25
# The estimate sets this fraction of the pixels to one of this many evenly spaced values.
SAMPLED_PIXEL_FRACTION, BIN_COUNT = 0.15, 17
# It is ignored unless its slope varies by this factor. Smaller gradients than this fraction count as equal.
MIN_SLOPE_RATIO, MIN_RELATIVE_GRADIENT = 8, 1e-8


class PixelCurve(NamedTuple):
    # Shape (channels, 256): the curve at each 8-bit level, with a range of 1.
    values: Tensor
    # Gives the gradient with respect to `values`.
    approximation: GradientApproximation


def measure_pixel_curve(
    model: Function, x: Tensor, batch_size: int, is_stochastic: bool = False
) -> PixelCurve | None:
    """Return the response of the last image-shaped layer input to uniform images, unless it is linear.

    A uniform image is unchanged by a blur, a resize or a crop, so these may surround the curve.
    """
    # The median ignores padded borders, but only the mean gives a stochastic model's expected curve.
    reduce = partial(torch.mean, dim=2) if is_stochastic else lambda values: values.median(2).values
    test_levels = x.new_tensor(TEST_LEVELS)
    responses = _measure_responses(model, x, test_levels, batch_size, reduce)
    if not responses:
        return None
    line = responses[-1][:, :1].lerp(responses[-1][:, -1:], from_levels(test_levels))
    if not ((responses[-1] - line).abs() > MIN_NONLINEARITY * _compute_range(responses[-1])).any():
        return None
    values = _measure_responses(model, x, torch.arange(MAX_LEVEL + 1).to(x), batch_size, reduce)[-1]
    scales = _compute_range(values)
    approximation = BPDAApproximation(len(responses) - 1, lambda images: images * scales[..., None])
    return PixelCurve(values / scales, approximation) if values.isfinite().all() else None


def approximate_expected_curve(model: Function, x: Tensor) -> BPDAApproximation | None:
    """Return BPDA with the slope of a stochastic model's mean response, unless that is nearly constant.

    Noise smooths a rounding step into a curve, whose slope is the exact gradient of the expected input.
    """
    levels = torch.linspace(0, MAX_LEVEL, BIN_COUNT).to(x)
    responses = _measure_responses(model, x, levels, len(x), partial(torch.mean, dim=2))
    if not responses:
        return None
    slopes = responses[-1].diff() * (BIN_COUNT - 1)
    if not (slopes.std(1) > MIN_SLOPE_VARIATION * slopes.mean(1).abs()).any():
        return None
    slopes = functional.interpolate(slopes[None], MAX_LEVEL + 1, mode="linear")[0]
    channels = torch.arange(len(slopes), device=x.device).view(-1, 1, 1)
    return BPDAApproximation(
        len(responses) - 1, lambda images: images * slopes[channels, to_levels(images.detach()).long()]
    )


def estimate_pixel_curve(model: Function, x: Tensor, keys: Tensor, batch_size: int) -> PixelCurve | None:
    """Return the curve whose slope is the typical gradient magnitude at each value, unless it is linear.

    This finds saturating units inside the network, but not a step, which has no gradient.
    """
    bins = (sample_uniform(keys, *x.shape[1:]) * (BIN_COUNT / SAMPLED_PIXEL_FRACTION)).long()
    images = (bins / (BIN_COUNT - 1)).to(x).where(bins < BIN_COUNT, x)
    gradient = torch.cat([_compute_margin_gradient(model, batch) for batch in images.split(batch_size)])
    magnitudes = Linf().normalize(gradient.nan_to_num(0, 0, 0)).abs_().clamp_(min=MIN_RELATIVE_GRADIENT)
    log_slopes = torch.stack([magnitudes[bins == index].log().mean() for index in range(BIN_COUNT)])
    if not (log_slopes.max() - log_slopes.min()).exp() > MIN_SLOPE_RATIO:
        return None
    slopes = functional.interpolate(log_slopes[None, None], MAX_LEVEL + 1, mode="linear", align_corners=True)
    slopes = slopes.flatten().softmax(0)

    def divide_gradient(model: Function) -> Function:
        def call_model(images: Tensor) -> Tensor:
            fixed = images.detach()
            return model(fixed + (images - fixed) / (MAX_LEVEL * slopes[to_levels(fixed).long()]))

        return call_model

    return PixelCurve(slopes.cumsum(0).expand(x.shape[1], -1), divide_gradient)


@torch.enable_grad()
def _compute_margin_gradient(model: Function, images: Tensor) -> Tensor:
    leaf = images.detach().requires_grad_()
    return torch.autograd.grad(model(leaf.clone()).topk(2).values.diff().sum(), leaf)[0]


def _compute_range(values: Tensor) -> Tensor:
    return (values.amax(1, keepdim=True) - values.amin(1, keepdim=True)).clamp(min=TINY)


def _measure_responses(
    model: Function, x: Tensor, levels: Tensor, batch_size: int, reduce: Function
) -> list[Tensor]:
    """Return, for each leading image-shaped layer input, its pixels after `reduce`, by channel and level."""
    batches = []
    for batch in levels.split(batch_size):
        images = from_levels(batch).view(-1, 1, 1, 1).repeat(1, *x.shape[1:])
        with torch.no_grad(), suppress(_EndOfPreprocessingError), _ResponseRecorder(images.shape) as recorder:
            model(images)
        batches.append([reduce(values) for values in recorder.responses])
    return [torch.cat(responses).T for responses in zip(*batches, strict=True)]


class _EndOfPreprocessingError(Exception):
    """Stops the forward pass at the first layer that changes the number of channels."""


class _ResponseRecorder(TorchFunctionMode):
    def __init__(self, shape: torch.Size) -> None:
        super().__init__()
        self._shape = shape
        self.responses: list[Tensor] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in LAYERS and len(args) > 1:
            values, weight = args[:2]
            if func is functional.linear and values.numel() == self._shape.numel():
                values = values.reshape(self._shape)
            if values.ndim != 4 or values.shape[:2] != self._shape[:2]:
                raise _EndOfPreprocessingError
            self.responses.append(values.float().flatten(2).clone())
            is_filter = func is torch.conv2d and len(weight) == self._shape[1]
            if not is_filter or len(self.responses) == MAX_LAYER_COUNT:
                raise _EndOfPreprocessingError
        return func(*args, **(kwargs or {}))
