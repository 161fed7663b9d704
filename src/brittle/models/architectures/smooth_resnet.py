"""The default network: a small residual network with SiLU, behind a learned tone curve."""

import math

import torch
from torch import Tensor, nn

from brittle.models.architectures.convolutional import (
    Shape,
    build_head,
    build_stem,
    count_downsampling_stages,
    scale_channels,
)

# The curve starts nearly linear. At its steepest, it rises over about an eighth of the pixel range.
MIN_STEEPNESS, INITIAL_STEEPNESS, MAX_STEEPNESS = 0.5, 2.0, 32.0
# Scales the steepness parameter, so that Adam can cross its range in a few hundred steps.
STEEPNESS_GAIN = 5.0
# The weight of a linear term, without which the gradient is exactly zero where tanh saturates.
LINEAR_WEIGHT = 0.005


class ToneCurve(nn.Module):
    """Maps each channel from [0, 1] to about [-2, 2], by an increasing curve that is learned.

    Robustness at a large L∞ radius comes from thresholding pixels (Madry et al. 2018). Convolutions learn
    that slowly, and then mask their gradients. An increasing curve keeps the sign of each pixel's gradient.
    """

    def __init__(self, channel_count: int) -> None:
        super().__init__()
        logit = math.log((INITIAL_STEEPNESS - MIN_STEEPNESS) / (MAX_STEEPNESS - INITIAL_STEEPNESS))
        self.steepness_logit = nn.Parameter(torch.full((channel_count,), logit / STEEPNESS_GAIN))
        self.midpoint = nn.Parameter(torch.full((channel_count,), 0.5))

    def forward(self, images: Tensor) -> Tensor:
        fraction = (STEEPNESS_GAIN * self.steepness_logit).sigmoid().view(-1, 1, 1)
        steepness = MIN_STEEPNESS + (MAX_STEEPNESS - MIN_STEEPNESS) * fraction
        centered = images - self.midpoint.view(-1, 1, 1)
        return (steepness * centered).tanh() * (2 / (steepness / 2).tanh()) + 4 * LINEAR_WEIGHT * centered


class Residual(nn.Sequential):
    def forward(self, values: Tensor) -> Tensor:
        return values + super().forward(values)


class FlattenChannelsLast(nn.Module):
    """`nn.Flatten` would return gradients in another memory format, which slows every earlier layer."""

    def forward(self, values: Tensor) -> Tensor:
        return values.permute(0, 2, 3, 1).flatten(1)


def build_smooth_resnet(
    shape: Shape, class_count: int, width: float = 1.0, dropout: float = 0.0
) -> nn.Sequential:
    """Each stage is a strided convolution and a residual one. Grayscale images get half the channels."""
    channels, hidden = scale_channels(width / 2 if shape[0] == 1 else width, 32, 256)
    stem, map_height, map_width = build_stem(shape, channels, bias=True)
    layers: list[nn.Module] = [ToneCurve(shape[0]), stem, nn.SiLU()]
    for stage in range(count_downsampling_stages(map_height, map_width)):
        in_channels, channels = channels, channels * 2 if stage < 3 else channels
        layers += [*_build_layer(in_channels, channels, 2), Residual(*_build_layer(channels, channels, 1))]
        map_height, map_width = math.ceil(map_height / 2), math.ceil(map_width / 2)
    layers += [FlattenChannelsLast(), nn.Linear(channels * map_height * map_width, hidden), nn.SiLU()]
    return nn.Sequential(*layers, *build_head(hidden, class_count, dropout))


def _build_layer(in_channels: int, out_channels: int, stride: int) -> list[nn.Module]:
    convolution = nn.Conv2d(in_channels, out_channels, 3, stride, 1, bias=False)
    return [convolution, nn.BatchNorm2d(out_channels), nn.SiLU()]
