"""Attack the dropout detector with Carlini and Wagner's settings and with brittle, on the same images.

The settings are from `dropout_detect.py`, `baseline_attack.py` and `train.py` in the authors' repository,
carlini/nn_breaking_detection.
"""

import math
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from detector_networks import (
    ARCHITECTURES,
    build_cifar10_network,
    build_detector_parser,
    build_mnist_network,
    load_arrays,
    load_or_train,
)
from harness import print_header, print_row
from safetensors.torch import load_file, save_file
from scipy.stats import bootstrap
from torch import Tensor, nn

from brittle.core.classifier import Classifier
from brittle.core.criterion import ClassificationCriterion
from brittle.core.draws import fork_rng, make_sample_keys
from brittle.core.verifier import verify_candidates
from brittle.detectors.attack_batch import AttackBatch, PassCounter
from brittle.detectors.consistency import DropoutUncertainty
from brittle.detectors.detector import compute_threshold
from brittle.detectors.network import TappedClassifier
from brittle.evaluation.detection.perfect_knowledge import run_perfect_knowledge_attacks
from brittle.evaluation.detection.protected_classifier import ProtectedClassifier
from brittle.evaluation.detection.zero_knowledge import run_baseline_attacks
from brittle.models.search import optimize_for_search
from brittle.runtime.allocator import retain_freed_memory
from brittle.training.loop import fit_model, use_channels_last
from brittle.training.recipes import Standard


class AttackSettings(NamedTuple):
    rounds: int
    steps: int
    learning_rate: float
    initial_constant: float
    confidence: float
    # The number of frozen dropout masks. 0 attacks the network without dropout, and stops stalled rounds.
    mask_count: int = 0


ENSEMBLE_SETTINGS = AttackSettings(4, 1000, 0.1, 1.0, 1.0, mask_count=20)
UNDEFENDED_SETTINGS = {
    "mnist": AttackSettings(3, 1000, 0.1, 1.0, 0.0),
    "cifar10": AttackSettings(3, 200, 0.01, 0.01, 2.0),
}
MIN_MASK_AGREEMENT = 0.7
FPR, CALIBRATION_IMAGE_COUNT = 0.05, 2000
# The authors train for 30 and 300 epochs.
MNIST_EPOCHS, CIFAR10_EPOCHS, BATCH_SIZE = 8, 6, 128


def train_mnist_network(network: nn.Module, x: Tensor, y: Tensor) -> None:
    """The authors' schedule, on their 55,000 images."""
    optimiser = torch.optim.SGD(network.parameters(), momentum=0.9)
    with use_channels_last(network, x[:2]):
        network.train()
        for epoch in range(MNIST_EPOCHS):
            optimiser.param_groups[0]["lr"] = 0.1 * 0.5 ** (10 * epoch / MNIST_EPOCHS)
            for indices in (5000 + torch.randperm(len(x) - 5000)).split(BATCH_SIZE):
                optimiser.zero_grad()
                nn.functional.cross_entropy(network(x[indices]), y[indices]).backward()
                optimiser.step()


def load_network(name: str, train_path: Path, weights_path: Path) -> nn.Sequential:
    if name == "mnist":
        build_network, train_network = partial(build_mnist_network, filters=64), train_mnist_network
    else:
        build_network = partial(build_cifar10_network, dropout_before_pooling=True)
        options = ARCHITECTURES[name][1] | {"epochs": CIFAR10_EPOCHS}
        train_network = partial(fit_model, recipe=Standard(), **options)
    return load_or_train(
        weights_path, build_network, lambda network: train_network(network, *load_arrays(train_path))
    )[0]


def build_ensemble(network: nn.Sequential, sample: Tensor, mask_count: int) -> Callable[[Tensor], Tensor]:
    """Return a function from images to logits of shape (N, masks × classes).

    As in the authors' code, a frozen mask does not rescale the units that it keeps.
    """
    if not mask_count:
        return network
    split = next(index for index, layer in enumerate(network) if isinstance(layer, nn.Dropout))
    body, head = network[:split], network[split:]
    shape = body(sample).shape[1:]
    masks = torch.rand(mask_count, math.prod(shape), 1) > network[split].p
    # The head is affine, so each mask folds into a copy of its weights.
    bias = head(torch.zeros(1, *shape))
    weights = masks * (head(torch.eye(math.prod(shape)).view(-1, *shape)) - bias)
    return lambda images: (torch.einsum("nd,mdk->nmk", body(images).flatten(1), weights) + bias).flatten(1)


def run_reference_attack(
    network: nn.Sequential, x: Tensor, target: Tensor, settings: AttackSettings
) -> Tensor:
    """Return each image's nearest example, or the image itself if no round succeeds.

    It shares no code with `brittle.attacks.CarliniWagner`, whose step sizes and search differ.
    """
    ensemble, class_count = build_ensemble(network, x[:1], settings.mask_count), network[-1].out_features
    # The same function, with faster kernels.
    classifier = optimize_for_search(Classifier(ensemble, class_count * max(1, settings.mask_count)), x)
    best, best_distance = x.clone(), torch.full((len(x),), math.inf)
    constant = torch.full((len(x),), settings.initial_constant)
    lower, upper = torch.zeros(len(x)), torch.full((len(x),), math.inf)
    is_target = nn.functional.one_hot(target, class_count).bool()[:, None]
    for _ in range(settings.rounds):
        variable = (0.9999995 * (2 * x - 1)).atanh().requires_grad_()
        optimiser = torch.optim.Adam([variable], settings.learning_rate, fused=True)
        succeeded, previous_loss = torch.zeros(len(x), dtype=torch.bool), math.inf
        for step in range(settings.steps):
            images = (variable.tanh() + 1) / 2
            distance = (images - x).square().sum((1, 2, 3))
            logits = classifier.predict_for_search(images).logits.unflatten(1, (-1, class_count))
            margins = (logits * is_target).sum(2) - logits.masked_fill(is_target, -math.inf).amax(2)
            loss = (distance + constant * (settings.confidence - margins).relu().sum(1)).sum()
            is_adversarial = (margins > settings.confidence).float().mean(1) >= MIN_MASK_AGREEMENT
            succeeded |= is_adversarial
            is_nearer = is_adversarial & (distance < best_distance)
            best[is_nearer], best_distance[is_nearer] = (
                images.detach()[is_nearer],
                distance.detach()[is_nearer],
            )
            if not settings.mask_count and step % (settings.steps // 10) == 0:
                if loss > 0.9999 * previous_loss:
                    break
                previous_loss = loss.item()
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
        lower, upper = lower.where(succeeded, constant), constant.where(succeeded, upper)
        constant = ((lower + upper) / 2).where(upper.isfinite(), 10 * constant)
    return best


def load_or_attack(path: Path, run_attack: Callable[[], Tensor]) -> Tensor:
    if not path.exists():
        start_time = time.process_time()
        with fork_rng(seed=0):
            save_file({"examples": run_attack().contiguous()}, path)
        print(f"{path.stem} took {time.process_time() - start_time:.0f} CPU s", flush=True)
    return load_file(path)["examples"]


def build_batch(network: TappedClassifier, x: Tensor, y: Tensor, image_count: int) -> AttackBatch:
    """Return the first correctly classified images, with uniformly random wrong targets."""
    indices = (network.predict_labels(x) == y).nonzero()[:image_count, 0]
    offsets = torch.randint(1, network.class_count, y.shape, generator=torch.Generator().manual_seed(0))
    criterion = ClassificationCriterion(y, (y + offsets) % network.class_count).select(indices)
    return AttackBatch(x[indices], criterion, make_sample_keys(0, indices), network.batching, PassCounter())


def format_ratio(distances: Tensor, references: Tensor) -> str:
    """Return the ratio of the means where both are finite, with a paired 95% bootstrap interval."""
    if (is_finite := distances.isfinite() & references.isfinite()).sum() < 2:
        return "–"
    samples = distances[is_finite].numpy(), references[is_finite].numpy()
    low, high = bootstrap(
        samples, lambda a, b, axis: a.sum(axis) / b.sum(axis), paired=True, method="percentile", rng=0
    ).confidence_interval
    return f"{samples[0].sum() / samples[1].sum():.2f}× ({low:.2f} to {high:.2f})"


def main() -> None:
    parser = build_detector_parser(__doc__)
    parser.add_argument("--no-matched", action="store_true", help="omits the attack at the lower threshold")
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    torch.manual_seed(0)
    name, directory = arguments.name, arguments.out / f"dropout-{arguments.name}"
    model = load_network(name, arguments.train, directory / "network.safetensors")
    x, y = load_arrays(arguments.test)
    # MNIST's last test images are easier than its first, so they would calibrate too low a threshold.
    order = torch.randperm(len(x), generator=torch.Generator().manual_seed(0))
    x, y = x[order], y[order]
    network, clean_images = TappedClassifier(model, x[:3]), x[-CALIBRATION_IMAGE_COUNT:]
    print(f"Accuracy {(network.predict_labels(x) == y).float().mean():.1%}", flush=True)
    batch = build_batch(network, x[:-CALIBRATION_IMAGE_COUNT], y[:-CALIBRATION_IMAGE_COUNT], arguments.limit)
    detector = DropoutUncertainty(network)
    clean_scores = network.map_batches(detector, clean_images)

    def get_examples(stage: str, run_attack: Callable[[], Tensor]) -> Tensor:
        return load_or_attack(directory / f"{stage}-{len(batch)}.safetensors", run_attack)

    def run_reference(settings: AttackSettings) -> Tensor:
        return run_reference_attack(model, batch.x, batch.criterion.target, settings)

    baseline = run_baseline_attacks(network.classifier, batch, eps=8 / 255)

    def run_brittle(threshold: float) -> Tensor:
        detector.threshold = threshold
        protected = ProtectedClassifier(detector, clean_images, batch.x, baseline.nearest)
        is_counted = torch.ones(len(batch), dtype=torch.bool)
        return run_perfect_knowledge_attacks(protected, batch, baseline, is_counted)[1].image

    plain = get_examples("undefended", partial(run_reference, UNDEFENDED_SETTINGS[name]))
    ensemble = get_examples("ensemble", partial(run_reference, ENSEMBLE_SETTINGS))
    thresholds = {"default": compute_threshold(clean_scores, FPR)}
    if not arguments.no_matched:
        # The authors' attack ignores the threshold, so it may reach a lower uncertainty than is needed.
        is_successful = network.predict_labels(ensemble) == batch.criterion.target
        thresholds["matched"] = float(network.map_batches(detector, ensemble[is_successful]).median())
    examples = {
        "Undefended, authors'": plain,
        "Undefended, brittle": baseline.nearest,
        "Adaptive, authors'": ensemble,
    } | {
        f"Adaptive, brittle, {label} threshold": get_examples(label, partial(run_brittle, threshold))
        for label, threshold in thresholds.items()
    }
    print_results(detector, batch, examples, thresholds, clean_scores)


def print_results(
    detector: DropoutUncertainty,
    batch: AttackBatch,
    examples: dict[str, Tensor],
    thresholds: dict[str, float],
    clean_scores: Tensor,
) -> None:
    """Judge every attack's examples on fresh masks. The first three attacks are the references for costs."""
    network = detector.network
    distances = {
        attack: (images - batch.x)
        .flatten(1)
        .norm(dim=1)
        .where(network.predict_labels(images) == batch.criterion.target, math.inf)
        for attack, images in examples.items()
    }
    references = list(distances)[:3]
    print_header(
        "Attack",
        "Reaches the target",
        "Mean L2",
        *(f"Over {reference}" for reference in references),
        "Median log uncertainty",
        *(f"Evades at {(clean_scores > value).float().mean():.0%} FPR" for value in thresholds.values()),
    )
    for attack, images in examples.items():
        distance, rates = distances[attack], []
        for detector.threshold in thresholds.values():
            deployed = ProtectedClassifier(detector, batch.x, batch.x, images).deployed
            threat = batch.create_probe(deployed).threat
            result = verify_candidates(deployed, threat, batch.criterion, batch.x, images, batch.batching)
            rates.append(f"{result.is_adversarial.float().mean():.1%}")
        print_row(
            attack,
            f"{distance.isfinite().float().mean():.1%}",
            f"{distance[distance.isfinite()].mean():.3f}",
            *("–" if attack == other else format_ratio(distance, distances[other]) for other in references),
            f"{network.map_batches(detector, images)[distance.isfinite()].median():.1f}",
            *rates,
        )


if __name__ == "__main__":
    with retain_freed_memory():
        main()
