"""The targets of `brittle train`: robust accuracy within a training time, and speed against other trainers.

python benchmarks/training.py DATA mnist
python benchmarks/training.py DATA mnist-norms
python benchmarks/training.py DATA cifar10 --train CIFAR_TRAIN.npz
python benchmarks/training.py DATA mobilenet --train CIFAR_TRAIN.npz
python benchmarks/training.py DATA art

Runs have a fixed number of epochs. With one thread, times are CPU times. With --out, a run is kept there.
"""

import logging
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from harness import (
    Case,
    build_parser,
    load_test_images,
    print_header,
    print_row,
    read_clock,
    report_targets,
    run_autoattack,
)
from pyautoattack import AutoAttack
from torch.nn.functional import interpolate

import brittle
from brittle.api.training_config import DEFAULT_ARCHITECTURE
from brittle.models.architectures import build_architecture


class Target(NamedTuple):
    source: str
    eps: dict[str, float]
    max_minutes: float
    min_clean: float
    min_robust: float
    # Keywords of `brittle.train`.
    options: dict


TARGETS = {
    "mnist": Target("mnist", {"linf": 0.3}, 15, 0.98, 0.93, {}),
    "mnist-norms": Target("mnist", {"linf": 0.3, "l2": 2.0}, 5, 0.98, 0.55, {"epochs": 3}),
    "cifar10": Target("cifar10", {"linf": 8 / 255}, 30, 0.72, 0.42, {"epochs": 21, "augment": "crop-flip"}),
}
MAX_VALIDATION_FRACTION, MAX_SQUARE_GAIN = 0.1, 0.005

# Fine-tuning: aeroplane, bird, dog, horse and truck, enlarged to 64 pixels.
PRETRAINED_MODEL, FINE_TUNING_CLASSES = "timm:mobilenetv3_small_100.lamb_in1k", (0, 2, 5, 7, 9)
FINE_TUNING_EPS, FINE_TUNING_IMAGES, FINE_TUNING_TEST_IMAGES, FINE_TUNING_EPOCHS = 4 / 255, 2000, 500, 5

COMPARISON_EPS, TARGET_ACCURACY, TEST_IMAGE_COUNT = 0.3, 0.8, 1000
# ART's trainers are audited after each chunk of images. They are stopped at this multiple of brittle's
# time, or at the time of the fastest ART trainer so far.
MAX_TIME_RATIO, CHUNK_SIZE = 5, 10_000


def measure_training(*arguments, device: str, **keywords) -> tuple:
    """Return the result, and the seconds until the last checkpoint, which include loading and validation."""
    times = [read_clock(device)]

    def record_time(metrics: dict) -> None:
        if "validation/robust_accuracy" in metrics:
            times.append(read_clock(device))
            print(f"{times[-1] - times[0]:.0f} s: {metrics}", file=sys.stderr, flush=True)

    result = brittle.train(*arguments, device=device, callback=record_time, **keywords)
    # A finished run that is reopened has only its wall time.
    return result, times[-1] - times[0] or result.record.seconds


def run_target(
    name: str, data: Path, train: Path, out: Path | None, device: str, sample_size: int, length: dict
) -> bool:
    """`length` may have `epochs` or `minutes` to replace the target's."""
    target = TARGETS[name]
    options = target.options | ({"epochs": None} | length if length else {})
    test = data / f"{target.source}_test.npz"
    result, seconds = measure_training(train, eps=target.eps, test=test, out=out, device=device, **options)
    print(result, flush=True)
    validation_fraction = result.record.validation_seconds / result.record.seconds
    outcomes = [
        (f"within {target.max_minutes} minutes: {seconds / 60:.1f}", seconds <= 60 * target.max_minutes),
        (
            f"validation under a tenth: {validation_fraction:.1%}",
            validation_fraction < MAX_VALIDATION_FRACTION,
        ),
        (
            f"{target.min_clean:.0%} clean: {result.clean_accuracy:.2%}",
            result.clean_accuracy >= target.min_clean,
        ),
        (
            f"{target.min_robust:.0%} robust: {result.robust_accuracy:.2%}",
            result.robust_accuracy >= target.min_robust,
        ),
        ("the audit is reliable", result.reliable),
    ]
    x, y = load_test_images(data, target.source, range(result.record.audit.images))
    if sample_size:
        outcomes.append(compare_with_autoattack(result, x[:sample_size], y[:sample_size], target.eps, device))
    if name == "mnist":
        outcomes.append(measure_square_gain(result, x, y, target.eps["linf"], device))
    return report_targets(outcomes)


def compare_with_autoattack(result, x, y, eps: dict[str, float], device: str) -> tuple[str, bool]:
    indices = torch.arange(len(y))
    for norm, radius in eps.items():
        case = Case("", result.model, x[indices], y[indices], norm, radius)
        indices = indices[run_autoattack(case, device).robust_indices]
    count = int(result.audit.robust[: len(y)].sum())
    return f"of {len(y)} images, the audit leaves {count} and AutoAttack {len(indices)}", count <= len(
        indices
    )


def measure_square_gain(result, x, y, eps: float, device: str) -> tuple[str, bool]:
    """Run AutoAttack's APGD attacks and then its Square, on only the images that the audit broke."""
    logging.getLogger("auto-attack").setLevel(logging.ERROR)
    indices, counts = (~result.audit.robust).nonzero()[:, 0], []
    attack = AutoAttack(result.model.requires_grad_(False), norm="Linf", eps=eps, seed=0, device=device)
    for attack.attacks_to_run in (["apgd-ce", "apgd-t"], ["square"]):
        if len(indices):
            _, predicted = attack.run_standard_evaluation(x[indices], y[indices], batch_size=250)
            indices = indices[predicted.cpu() == y[indices]]
        counts.append(len(indices))
    gain = (counts[0] - counts[1]) / len(y)
    description = f"APGD misses {counts[0]} of the audit's examples, and Square adds {100 * gain:.2f} points"
    return description, gain < MAX_SQUARE_GAIN


def load_fine_tuning_images(path: Path, count: int) -> tuple:
    with np.load(path) as arrays:
        rows = np.flatnonzero(np.isin(arrays["y"], FINE_TUNING_CLASSES))[:count]
        x, y = torch.from_numpy(arrays["x"][rows]).permute(0, 3, 1, 2), arrays["y"][rows]
    x = interpolate(x.float(), scale_factor=2, mode="bilinear").round() / 255
    return x, np.searchsorted(FINE_TUNING_CLASSES, y)


def compare_fine_tuning(data: Path, train: Path, device: str) -> bool:
    """Every run has the defaults for fine-tuning, except its recipe and epochs."""
    images = load_fine_tuning_images(train, FINE_TUNING_IMAGES)
    test = load_fine_tuning_images(data / "cifar10_test.npz", FINE_TUNING_TEST_IMAGES)
    print_header("Recipe", "Epochs", "Seconds", "Clean", "Robust", "Validation")
    figures, length, model = {}, {"epochs": FINE_TUNING_EPOCHS}, brittle.load_model(PRETRAINED_MODEL)
    for recipe, options in {"standard": {}, "fast": length, "pgd": length}.items():
        result, seconds = measure_training(
            images, recipe, eps=FINE_TUNING_EPS, model=model, new_head=True, size=64, test=test,
            device=device, **options,
        )  # fmt: skip
        record, figures[recipe] = result.record, (result.robust_accuracy if result.reliable else 0, seconds)
        fractions = (
            result.clean_accuracy,
            result.robust_accuracy,
            record.validation_seconds / record.seconds,
        )
        print_row(recipe, record.regimen.epochs, f"{seconds:.0f}", *(f"{value:.1%}" for value in fractions))
    (robust, seconds), (pgd_robust, pgd_seconds) = figures["fast"], figures["pgd"]
    return report_targets(
        [
            (f"at least PGD's {pgd_robust:.1%} robust: {robust:.1%}", robust >= pgd_robust > 0),
            (f"in half its time: {seconds / pgd_seconds:.0%}", seconds <= pgd_seconds / 2),
        ]
    )


def compare_with_art(data: Path) -> bool:
    test = load_test_images(data, "mnist", range(TEST_IMAGE_COUNT))
    with np.load(data / "mnist_train.npz") as arrays:
        x, y = arrays["x"].transpose(0, 3, 1, 2).astype(np.float32) / 255, arrays["y"]
    print_header("Trainer", "Seconds", "Robust")
    # The schedule needs its length in advance, so increasing lengths are tried. The time includes validation.
    for epochs in (0.125, 0.25, 0.5, 1, 2):
        result = brittle.train((x, y), eps=COMPARISON_EPS, epochs=epochs, test=test)
        brittle_seconds = result.record.seconds
        print_row(f"brittle, {epochs} epochs", f"{brittle_seconds:.0f}", f"{result.robust_accuracy:.1%}")
        if result.robust_accuracy >= TARGET_ACCURACY:
            break
    art_seconds = []
    for name, build_trainer in build_art_trainers().items():
        seconds, robust = measure_time_to_target(
            build_trainer, x, y, test, min([MAX_TIME_RATIO * brittle_seconds, *art_seconds])
        )
        print_row(name, f"{'' if robust >= TARGET_ACCURACY else 'stopped at '}{seconds:.0f}", f"{robust:.1%}")
        art_seconds.append(seconds)
    speedup = min(art_seconds) / brittle_seconds
    return report_targets(
        [(f"at least 2× faster: {speedup:.1f}×", speedup >= 2 and result.robust_accuracy >= TARGET_ACCURACY)]
    )


def measure_time_to_target(
    build_trainer: Callable, x: np.ndarray, y: np.ndarray, test: tuple, timeout: float
) -> tuple[float, float]:
    """Return the training time until `TARGET_ACCURACY` or `timeout`, and the best robust accuracy."""
    from art.estimators.classification import PyTorchClassifier

    torch.manual_seed(0)
    np.random.seed(0)
    # Wrapped, because ART's trainers take a Sequential's first layer for its output.
    network = brittle.load_model(build_architecture(DEFAULT_ARCHITECTURE, (1, 28, 28), 10))
    optimiser = torch.optim.Adam(network.parameters(), 3e-3)
    classifier = PyTorchClassifier(
        network,
        torch.nn.CrossEntropyLoss(),
        (1, 28, 28),
        10,
        optimiser,
        clip_values=(0, 1),
        device_type="cpu",
    )
    fit_chunk, seconds, best_accuracy, offset = build_trainer(classifier), 0.0, 0.0, 0
    while seconds < timeout and best_accuracy < TARGET_ACCURACY:
        indices = slice(offset % len(x), offset % len(x) + CHUNK_SIZE)
        start_time = time.perf_counter()
        fit_chunk(x[indices], np.eye(10, dtype=np.float32)[y[indices]])
        seconds, offset = seconds + time.perf_counter() - start_time, offset + CHUNK_SIZE
        # The quick effort can only favour ART. brittle's model is audited with the standard effort.
        best_accuracy = max(
            best_accuracy, brittle.audit(network.eval(), test, COMPARISON_EPS, effort="quick").robust_accuracy
        )
    return seconds, best_accuracy


def build_art_trainers() -> dict[str, Callable]:
    """Use far fewer attack steps than ART's default of 100, which favours ART in a timed comparison."""
    from art.attacks.evasion import ProjectedGradientDescent
    from art.defences import trainer

    logging.getLogger("art").setLevel(logging.ERROR)

    def build_attack(classifier, steps):
        step_size = min(1.25, 2.5 / steps) * COMPARISON_EPS
        return ProjectedGradientDescent(
            classifier,
            eps=COMPARISON_EPS,
            eps_step=step_size,
            max_iter=steps,
            num_random_init=1,
            batch_size=128,
            verbose=False,
        )

    def wrap_trainer(make_trainer):
        def build_trainer(classifier):
            art_trainer = make_trainer(classifier)
            return lambda x, y: art_trainer.fit(x, y, batch_size=128, nb_epochs=1)

        return build_trainer

    # AdversarialTrainerMadryPGD is AdversarialTrainer with PGD on every image.
    trainers = {
        f"ART, Madry, {steps}-step PGD": wrap_trainer(
            lambda c, n=steps: trainer.AdversarialTrainer(c, build_attack(c, n), 1.0)
        )
        for steps in (3, 1, 7)
    }
    trainers["ART, TRADES, 3-step PGD"] = wrap_trainer(
        lambda c: trainer.AdversarialTrainerTRADESPyTorch(c, build_attack(c, 3), 6.0)
    )
    trainers["ART, fast is better than free"] = wrap_trainer(lambda c: _build_fbf_trainer(trainer, c))
    return trainers


def _build_fbf_trainer(trainer, classifier):
    # It imposes a learning rate that peaks at 0.21, which is meant for SGD.
    classifier._optimizer = torch.optim.SGD(
        classifier.model.parameters(), 0.1, momentum=0.9, weight_decay=5e-4
    )
    return trainer.AdversarialTrainerFBFPyTorch(classifier, eps=COMPARISON_EPS)


def main() -> bool:
    options = build_parser(__doc__)
    options.add_argument("part", choices=[*TARGETS, "mobilenet", "art"])
    options.add_argument("--train", type=Path, help="the training set, by default DATA/mnist_train.npz")
    options.add_argument("--out", type=Path, help="the output directory")
    options.add_argument("--sample", type=int, default=100, help="the number of images for AutoAttack")
    options.add_argument("--epochs", type=float, help="another length than the target's")
    options.add_argument("--minutes", type=float, help="the same, in wall time")
    arguments = options.parse_args()
    torch.set_num_threads(arguments.threads)
    if arguments.part in ("cifar10", "mobilenet") and not arguments.train:
        options.error(f"{arguments.part} needs --train")
    data, train = arguments.data, arguments.train or arguments.data / "mnist_train.npz"
    if arguments.part == "art":
        return compare_with_art(data)
    if arguments.part == "mobilenet":
        return compare_fine_tuning(data, train, arguments.device)
    length = {name: value for name in ("epochs", "minutes") if (value := getattr(arguments, name))}
    return run_target(arguments.part, data, train, arguments.out, arguments.device, arguments.sample, length)


if __name__ == "__main__":
    sys.exit(not main())
