"""Reproduce the findings of docs/studies.md: train ordinary networks and a VOneNet, and run the studies.

HARDENED is the output directory of `benchmarks/training.py DATA cifar10 --epochs 3`.
"""

import argparse
import time
from pathlib import Path
from typing import Any

import torch
from detector_networks import load_arrays, load_or_train
from harness import build_parser
from torch import nn

import brittle
from brittle.models.architectures.convolutional import CenterPixels
from brittle.models.architectures.smooth_resnet import Residual
from brittle.training.loop import fit_model
from brittle.training.recipes import Standard

EPS = "1/255"
# Each study's models, and its options. They are smaller than the defaults, to fit one CPU core.
RUNS: dict[str, tuple[list[str], dict[str, Any]]] = {
    "frequency": (
        ["ordinary", "hardened", "vonenet"],
        {"eps": EPS, "limit": 300, "attacks": "pgd", "grid": 16, "steps": 10},
    ),
    "inhibition": (["ordinary"], {"eps": EPS, "limit": 300, "quick": True}),
    "frequency-transfer": (["ordinary"], {"quick": True, "limit": 200, "seeds": 2}),
    "activations": (["ordinary", "hardened"], {"eps": EPS, "limit": 200, "attacks": "pgd"}),
    "boundary": (["ordinary", "hardened"], {"eps": EPS, "quick": True, "attacks": "pgd"}),
    "linearity": (["ordinary", "hardened"], {"eps": EPS, "limit": 200}),
    "distortions": (["ordinary"], {"limit": 500}),
    "features": (["ordinary", "small"], {"eps": 0.25, "seeds": 3, "steps": 10, "matching_steps": 20}),
}
# `small` has the architecture of the networks that `features` trains.
TRAINING_OPTIONS: dict[str, dict[str, Any]] = {
    "vonenet": {"recipe": "vonenet", "epochs": 2, "front_end": {"channels": 64}},
    "small": {"recipe": "standard", "epochs": 4, "architecture": "cnn", "width": 0.5},
}


def build_ordinary_network() -> nn.Sequential:
    """Max pooling reaches a given clean accuracy sooner than the strides of the built-in networks do."""

    def build_layer(in_channels: int, out_channels: int, has_pooling: bool) -> list[nn.Module]:
        convolution = nn.Conv2d(in_channels, out_channels, 3, padding=1, bias=False)
        return [convolution, *[nn.MaxPool2d(2)] * has_pooling, nn.BatchNorm2d(out_channels), nn.ReLU()]

    return nn.Sequential(
        CenterPixels(),
        *build_layer(3, 32, True),
        *build_layer(32, 64, True),
        Residual(*build_layer(64, 64, False)),
        *build_layer(64, 128, True),
        Residual(*build_layer(128, 128, False)),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, 10)),
    )


def load_network(name: str, arguments: argparse.Namespace) -> nn.Module:
    """Load the network from `arguments.out`, and train it first if it is not there."""
    if name == "ordinary":

        def train_network(network: nn.Module) -> None:
            options = {"epochs": 6, "learning_rate": 0.012, "augment": "flip", "optimiser": "muon"}
            fit_model(network, *load_arrays(arguments.train), Standard(), **options)

        return load_or_train(arguments.out / "ordinary.safetensors", build_ordinary_network, train_network)[0]
    path = arguments.hardened if name == "hardened" else arguments.out / name
    if name in TRAINING_OPTIONS and not (path / "result.json").exists():
        options = TRAINING_OPTIONS[name] | {"augment": "flip", "weight_decay": 0.01}
        audit_options = {"eps": EPS, "effort": "quick", "validation_images": 20, "test_images": 20}
        brittle.train(arguments.train, device=arguments.device, out=path, **options, **audit_options)
    return brittle.load_model(path)


def main() -> None:
    parser = build_parser(__doc__)
    parser.add_argument("train", type=Path, help="CIFAR-10's training set")
    parser.add_argument("hardened", type=Path)
    parser.add_argument("--out", type=Path, required=True, help="caches the networks and the studies")
    parser.add_argument("--only", nargs="+", choices=RUNS, default=list(RUNS))
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    test_path, models = arguments.data / "cifar10_test.npz", {}
    x, y = load_arrays(test_path)
    for name in dict.fromkeys(name for study in arguments.only for name in RUNS[study][0]):
        model = models[name] = load_network(name, arguments)
        with torch.no_grad():
            predicted = torch.cat([model(batch).argmax(1) for batch in x.split(100)])
        print(f"{name}: {(predicted == y).float().mean():.2%} test accuracy", flush=True)
    for study in arguments.only:
        (names, options), start_time = RUNS[study], time.process_time()
        result = brittle.study(
            study,
            [models[name] for name in names],
            test_path,
            train=arguments.train if study in ("frequency-transfer", "features") else None,
            device=arguments.device,
            out=arguments.out / study,
            progress=False,
            **options,
        )
        print(f"\n## {study}: {time.process_time() - start_time:.0f} s of CPU time")
        print(*result.findings, *result.record.notes, sep="\n", flush=True)


if __name__ == "__main__":
    main()
