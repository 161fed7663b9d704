"""Networks that brittle can train from scratch. Each takes images in [0, 1] and ends in a linear layer."""

import re
from collections.abc import Callable

from torch import nn

from brittle.core.errors import InputError
from brittle.models.architectures.convolutional import (
    Shape,
    build_carlini_wagner,
    build_cnn,
    build_small_cnn,
    build_smooth_cnn,
)
from brittle.models.architectures.residual import build_preact_resnet18, build_resnet, build_wide_resnet
from brittle.models.architectures.smooth_resnet import build_smooth_resnet
from brittle.models.architectures.transformer import build_vit

ARCHITECTURES: dict[str, Callable[[Shape, int, float, float], nn.Module]] = {
    "smooth-resnet": build_smooth_resnet,
    "smooth-cnn": build_smooth_cnn,
    "small-cnn": build_small_cnn,
    "cnn": build_cnn,
    "carlini-wagner": build_carlini_wagner,
    "resnet": build_resnet,
    "preact-resnet18": build_preact_resnet18,
    "vit": build_vit,
}
_WIDE_RESNET_NAME = re.compile(r"wrn-(\d{1,3})-(\d{1,2})")


def build_architecture(
    name: str, shape: Shape, class_count: int, width: float = 1.0, dropout: float = 0.0
) -> nn.Module:
    """Build the network `name`. `width` scales its channel counts, and `dropout` precedes its last layer."""
    if match := _WIDE_RESNET_NAME.fullmatch(name):
        return build_wide_resnet(shape, class_count, int(match[2]) * width, dropout, depth=int(match[1]))
    if name not in ARCHITECTURES:
        raise InputError(
            f"There is no architecture {name!r}: choose from {', '.join(ARCHITECTURES)}, "
            "wrn-DEPTH-WIDTH (such as wrn-28-10) or timm:NAME."
        )
    return ARCHITECTURES[name](shape, class_count, width, dropout)


__all__ = ["ARCHITECTURES", "Shape", "build_architecture", "build_small_cnn"]
