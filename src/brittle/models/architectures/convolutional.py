"""Plain convolutional networks, and the building blocks that all architectures share."""

import math

from torch import Tensor, nn

from brittle.core.errors import InputError

# (channels, height, width)
Shape = tuple[int, int, int]


class CenterPixels(nn.Module):
    """Maps pixels to [-2, 2], because half precision has its finest resolution near zero."""

    def forward(self, images: Tensor) -> Tensor:
        return (images - 0.5) * 4


def scale_channels(width: float, *channels: int) -> list[int]:
    return [max(4, round(count * width)) for count in channels]


def build_head(feature_count: int, class_count: int, dropout: float) -> list[nn.Module]:
    return [*([nn.Dropout(dropout)] if dropout else []), nn.Linear(feature_count, class_count)]


def build_stem(shape: Shape, channels: int, bias: bool = False) -> tuple[nn.Conv2d, int, int]:
    """Return a first convolution whose output is about 16×16, and that output's height and width."""
    stride = min(4, max(1, round(min(shape[1:]) / 16)))
    height, width = (side // stride for side in shape[1:])
    return nn.Conv2d(shape[0], channels, stride + 2, stride, padding=1, bias=bias), height, width


def count_downsampling_stages(height: int, width: int) -> int:
    """Return how many stride-2 stages reduce the feature map to about 4×4, but at least 2."""
    return max(2, round(math.log2(min(height, width) / 4)))


def validate_min_side(shape: Shape, min_side: int, name: str) -> None:
    if min(shape[1:]) < min_side:
        raise InputError(
            f"{name} needs images of at least {min_side}×{min_side} pixels: use cnn, or pass `size`."
        )


def build_small_cnn(
    shape: Shape, class_count: int, width: float = 1.0, dropout: float = 0.0
) -> nn.Sequential:
    """Two strided convolutions and two linear layers."""
    validate_min_side(shape, 4, "small-cnn")
    first_channels, second_channels, hidden = scale_channels(width, 16, 32, 100)
    return nn.Sequential(
        nn.Conv2d(shape[0], first_channels, 4, stride=2, padding=1),
        nn.ReLU(),
        nn.Conv2d(first_channels, second_channels, 4, stride=2, padding=1),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(second_channels * (shape[1] // 4) * (shape[2] // 4), hidden),
        nn.ReLU(),
        *build_head(hidden, class_count, dropout),
    )


def build_cnn(shape: Shape, class_count: int, width: float = 1.0, dropout: float = 0.0) -> nn.Sequential:
    """Strided convolutions with batch norm, and one hidden linear layer."""
    return _build_strided_cnn(shape, class_count, width, dropout, is_smooth=False)


def build_smooth_cnn(
    shape: Shape, class_count: int, width: float = 1.0, dropout: float = 0.0
) -> nn.Sequential:
    """`cnn` with SiLU, which improves robustness (Xie et al. 2020)."""
    return _build_strided_cnn(shape, class_count, width, dropout, is_smooth=True)


def _build_strided_cnn(
    shape: Shape, class_count: int, width: float, dropout: float, is_smooth: bool
) -> nn.Sequential:
    (channels, hidden), activation = scale_channels(width, 32, 256), nn.SiLU if is_smooth else nn.ReLU
    stem, map_height, map_width = build_stem(shape, channels, bias=is_smooth)
    layers: list[nn.Module] = [
        CenterPixels(),
        stem,
        *([] if is_smooth else [nn.BatchNorm2d(channels)]),
        activation(),
    ]
    for stage in range(count_downsampling_stages(map_height, map_width)):
        in_channels, channels = channels, channels * 2 if stage < 3 else channels
        layers += [
            nn.Conv2d(in_channels, channels, 3, 2, 1, bias=False),
            nn.BatchNorm2d(channels),
            activation(),
        ]
        map_height, map_width = math.ceil(map_height / 2), math.ceil(map_width / 2)
    layers += [nn.Flatten(), nn.Linear(channels * map_height * map_width, hidden), activation()]
    return nn.Sequential(*layers, *build_head(hidden, class_count, dropout))


def build_carlini_wagner(
    shape: Shape, class_count: int, width: float = 1.0, dropout: float = 0.0
) -> nn.Sequential:
    """The MNIST network of Carlini and Wagner (2017) for grayscale, and otherwise their CIFAR-10 one."""
    validate_min_side(shape, 16, "carlini-wagner")
    first_channels, second_channels, hidden = scale_channels(
        width, *((32, 64, 200) if shape[0] == 1 else (64, 128, 256))
    )
    layers: list[nn.Module] = []
    for in_channels, out_channels in ((shape[0], first_channels), (first_channels, second_channels)):
        layers += [
            nn.Conv2d(in_channels, out_channels, 3),
            nn.ReLU(),
            nn.Conv2d(out_channels, out_channels, 3),
            nn.ReLU(),
        ]
        layers.append(nn.MaxPool2d(2))
    positions = math.prod(((side - 4) // 2 - 4) // 2 for side in shape[1:])
    layers += [nn.Flatten(), nn.Linear(second_channels * positions, hidden), nn.ReLU()]
    return nn.Sequential(
        *layers, nn.Linear(hidden, hidden), nn.ReLU(), *build_head(hidden, class_count, dropout)
    )
