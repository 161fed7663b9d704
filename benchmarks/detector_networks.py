"""The classifiers of the detector benchmarks, after those in Carlini and Wagner's code."""

import argparse
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
from safetensors import safe_open
from safetensors.torch import load_model, save_model
from torch import Tensor, nn

from brittle.core.draws import fork_rng
from brittle.detectors.fitting import compute_digests
from brittle.evaluation.detection.evaluator import is_second_half
from brittle.models.architectures.convolutional import CenterPixels
from brittle.models.architectures.residual import ResidualBlock
from brittle.training.loop import fit_model
from brittle.training.recipes import Standard


def build_mnist_network(filters: int = 32) -> nn.Sequential:
    """The paper's architecture, which has 64 filters."""
    return nn.Sequential(
        *(nn.Conv2d(1, filters, 5, stride=2, padding=2), nn.ReLU()),
        *(nn.Conv2d(filters, filters, 3, stride=2), nn.ReLU()),
        *(nn.Conv2d(filters, filters, 3), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(filters * 16, 32), nn.ReLU()),
        *(nn.Dropout(0.5), nn.Linear(32, 10)),
    )


def build_cifar10_network(dropout_before_pooling: bool = False) -> nn.Sequential:
    """One block in each of the paper's three stages instead of five, at half the resolution."""
    pooling = [nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    return nn.Sequential(
        *(CenterPixels(), nn.Conv2d(3, 16, 4, stride=2, padding=1, bias=False)),
        *(
            ResidualBlock(16, 16, 1, nn.ReLU),
            ResidualBlock(16, 32, 2, nn.ReLU),
            ResidualBlock(32, 64, 2, nn.ReLU),
        ),
        *(nn.BatchNorm2d(64), nn.ReLU()),
        *([nn.Dropout(0.5), *pooling] if dropout_before_pooling else [*pooling, nn.Dropout(0.5)]),
        nn.Linear(64, 10),
    )


ARCHITECTURES = {
    "mnist": (build_mnist_network, {"epochs": 6, "learning_rate": 5e-3}),
    "cifar10": (
        build_cifar10_network,
        {"epochs": 12, "learning_rate": 1e-2, "augment": "crop-flip", "optimiser": "muon"},
    ),
}


def build_detector_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("name", choices=ARCHITECTURES)
    parser.add_argument("train", type=Path, help="the training set, as an .npz with x and y")
    parser.add_argument("test", type=Path, help="the test set")
    parser.add_argument("--out", type=Path, default=Path("brittle-runs"), help="caches every stage")
    parser.add_argument("--limit", type=int, default=200, help="images to attack")
    parser.add_argument("--threads", type=int, default=1)
    return parser


def load_networks(name: str, train_path: Path, cache_directory: Path) -> tuple[list[nn.Module], float]:
    """Return the defender's and the attacker's network, and the CPU seconds that their training took."""
    build_network, training_options = ARCHITECTURES[name]

    def train_network(network: nn.Module, seed: int) -> None:
        x, y = load_arrays(train_path)
        is_selected = is_second_half(compute_digests(x)) == bool(seed)
        fit_model(network, x[is_selected], y[is_selected], Standard(), seed=seed, **training_options)

    networks, seconds = zip(
        *(
            load_or_train(
                cache_directory / f"{name}-{owner}.safetensors",
                build_network,
                partial(train_network, seed=seed),
                seed,
            )
            for seed, owner in enumerate(("defender", "attacker"))
        ),
        strict=True,
    )
    return list(networks), sum(seconds)


def load_or_train(
    weights_path: Path,
    build_network: Callable[[], nn.Sequential],
    train_network: Callable[[nn.Sequential], object],
    seed: int = 0,
) -> tuple[nn.Sequential, float]:
    """Return the network that `weights_path` caches, and the CPU seconds that its training took."""
    with fork_rng(seed=seed):
        network = build_network()
        if not weights_path.exists():
            start_time = time.process_time()
            train_network(network)
            weights_path.parent.mkdir(parents=True, exist_ok=True)
            save_model(network, weights_path, {"seconds": str(time.process_time() - start_time)})
    load_model(network, weights_path)
    network.__name__ = weights_path.stem
    with safe_open(weights_path, "pt") as file:
        return network.eval().requires_grad_(False), float(file.metadata()["seconds"])


def load_arrays(path: Path) -> tuple[Tensor, Tensor]:
    with np.load(path) as arrays:
        x, y = torch.from_numpy(arrays["x"]), torch.from_numpy(arrays["y"])
    return (x.permute(0, 3, 1, 2) / 255).contiguous(), y
