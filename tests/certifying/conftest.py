"""Seeded random networks of every supported kind of layer."""

import random
from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from brittle.core.draws import fork_rng


class Apply(nn.Module):
    def __init__(self, function, *parts):
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(parts)

    def forward(self, x):
        return self.function(x, *self.parts)


def make_batch_norm(channels):
    layer = nn.BatchNorm2d(channels)
    for values in (layer.weight.data, layer.bias.data, layer.running_mean):
        values.normal_(0, 0.7)
    layer.running_var.uniform_(0.3, 2)
    return layer


def make_activation(is_smooth):
    if is_smooth:
        return random.choice([nn.SiLU, nn.SiLU, nn.GELU, nn.Tanh, nn.Sigmoid, nn.ELU, nn.Softplus, nn.ReLU])()
    kinds = [nn.ReLU, nn.ReLU, lambda: nn.ReLU(inplace=True), lambda: nn.LeakyReLU(0.2), nn.PReLU]
    return random.choice([*kinds, lambda: nn.Hardtanh(-0.3, 0.4), lambda: Apply(torch.abs)])()


def make_convolution(channels):
    def choose_pair(*values):
        return random.choice(values), random.choice(values)

    groups = random.choice([1, 1, 2, channels]) if channels % 2 == 0 else 1
    return nn.Conv2d(
        channels,
        4,
        choose_pair(1, 2, 3),
        choose_pair(1, 1, 2),
        choose_pair(0, 1, 2),
        choose_pair(1, 1, 2),
        groups,
        random.random() < 0.7,
    )


def make_residual_block(channels):
    stride = random.choice([1, 2])
    inner = nn.Sequential(nn.Conv2d(channels, 4, 3, stride, 1), nn.ReLU(), nn.Conv2d(4, 4, 3, 1, 1))
    shortcut = nn.Conv2d(channels, 4, 1, stride) if stride > 1 or channels != 4 else nn.Identity()
    return Apply(lambda x, inner, shortcut: inner(x).add_(shortcut(x)), inner, shortcut)


def make_pooling():
    return random.choice(
        [
            nn.MaxPool2d(2),
            nn.MaxPool2d(3, 2, 1),
            nn.AvgPool2d(2),
            nn.AvgPool2d(3, 2, 1, count_include_pad=False),
            nn.AdaptiveAvgPool2d(5),
            Apply(lambda x: F.pad(x.flip(1), (1, 0, 0, 1), value=0.3)),
        ]
    )


def build_network(seed, is_smooth=False):
    """A small convolutional classifier, and images that have some values at 0 and 1."""
    with fork_rng(seed=seed), torch.no_grad():
        x = (torch.rand(2, random.choice([1, 2, 3]), 12, 11) * 1.4 - 0.2).clamp(0, 1)
        model = nn.Sequential(Apply(lambda x: (x - 0.4) / -0.3))
        for _ in range(3):
            shape = model.eval()(x).shape
            if min(shape[2:]) < 5:
                break
            model.append(random.choice([make_convolution, make_convolution, make_residual_block])(shape[1]))
            if random.random() < 0.4:
                model.append(make_batch_norm(4))
            if random.random() < 0.85:
                model.append(make_activation(is_smooth))
            if random.random() < 0.3 and min(model.eval()(x).shape[2:]) > 3:
                model.append(make_pooling())
        features = model.append(nn.Flatten()).eval()(x).shape[1]
        return model.extend([nn.Linear(features, 12), make_activation(is_smooth), nn.Linear(12, 4)]).eval(), x


def build_mlp(seed, *widths):
    with fork_rng(seed=seed):
        layers = [part for pair in pairwise(widths) for part in (nn.Linear(*pair), nn.ReLU())]
        return nn.Sequential(nn.Flatten(), *layers[:-1]).requires_grad_(False), torch.rand(6, widths[0])


@pytest.fixture
def random_network():
    return build_network


@pytest.fixture
def random_mlp():
    return build_mlp
