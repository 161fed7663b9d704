"""Certified accuracy and speed against published figures, known adversarial examples, and ART.

python benchmarks/certification.py DATA [--only crown default thorough broken smoothing] [--models ...]
"""

import resource
import sys
import time
from collections import defaultdict
from collections.abc import Collection
from functools import partial
from pathlib import Path

import numpy as np
import torch
from harness import (
    build_parser,
    load_reference,
    load_test_images,
    print_header,
    print_row,
    read_clock,
    report_targets,
)

import brittle
from brittle.api.proofs import BRANCHES_BY_EFFORT
from brittle.certifying import trace
from brittle.certifying.certifier import Certifier
from brittle.core.criterion import ClassificationCriterion
from brittle.core.norms import NORMS
from brittle.core.threat import LpBall

Targets = list[tuple[str, bool]]

# CROWN on cifar10_resnet2b over the whole test set, by radius in 255ths.
PUBLISHED_CROWN = {2: 0.2688, 1: 0.5716}
# The model, its radius, the best published certified accuracy, and the target if there is one.
DEFAULT_CASES = [
    ("mnist_wong_kolter_01", 0.1, 0.942, 0.942),
    ("cifar10_cnn_a_adv", 2 / 255, 0.485, 0.40),
    ("cifar10_cnn_a_mix", 2 / 255, 0.48, None),
    ("mnist_cnn_a_adv", 0.3, 0.76, None),
]
# By model: its radius, and the target for a thorough audit.
THOROUGH_CASES = {
    "cifar10_cnn_a_adv": (2 / 255, 0.47),
    "cifar10_cnn_a_mix": (2 / 255, 0.45),
    "mnist_cnn_a_adv": (0.3, 0.70),
}


def load_inputs(data: Path, name: str, indices):
    return brittle.load_model(data / "models" / f"{name}.onnx"), load_test_images(
        data, name.split("_")[0], indices
    )


def time_certification(model, test_data, eps, device, **options):
    started = read_clock(device)
    result = brittle.certify(model, test_data, eps, device=device, progress=False, **options)
    return result, read_clock(device) - started


def measure_crown(data: Path, device: str) -> Targets:
    (model, test_data), targets = load_inputs(data, "cifar10_resnet2b", range(1000)), []
    print_header("Radius", "CROWN", "95% interval", "Published", "Images a second", "Bounded a second")
    for levels, published in PUBLISHED_CROWN.items():
        result, seconds = time_certification(model, test_data, levels / 255, device, method="crown")
        (low, high), images_per_second = result.record.certified_interval, len(test_data[0]) / seconds
        cells = f"{result.certified_accuracy:.1%}", f"{low:.1%} to {high:.1%}"
        # Images that are misclassified, or that the prefilter attack breaks, never reach CROWN.
        stage = result.record.stages[-1]
        bounded = stage.tried / stage.seconds
        print_row(f"{levels}/255", *cells, f"{published:.2%}", f"{images_per_second:.1f}", f"{bounded:.1f}")
        targets += [
            (
                f"CROWN at {levels}/255 is within sampling error of the published figure",
                low <= published <= high,
            ),
            (f"CROWN at {levels}/255 does 5 images a second", images_per_second >= 5),
        ]
    return targets


def measure_default(data: Path, device: str) -> Targets:
    sdp_indices, targets = load_reference(data, "sdp200"), []
    print_header("Model", "Images", "CROWN", "+ cuts", "+ branching", "Published", "Seconds")
    for name, eps, published, target in DEFAULT_CASES:
        indices = range(10_000) if "wong" in name else sdp_indices[name.split("_")[0]]
        result, seconds = time_certification(*load_inputs(data, name, indices), eps, device)
        _, *fractions = np.cumsum([stage.proved for stage in result.record.stages]) / len(indices)
        print_row(
            name,
            len(indices),
            *(f"{fraction:.2%}" for fraction in fractions),
            f"{published:.1%}",
            f"{seconds:.0f}",
        )
        if target:
            targets.append(
                (f"the default proves {target:.1%} of {name}", result.certified_accuracy >= target)
            )
        if len(indices) > 1000:
            first = float(result.certified[:1000].double().mean())
            targets.append((f"...and of its first 1,000 images ({first:.1%})", first >= target))
    return targets


def list_broken_images(data: Path) -> dict[tuple[str, str, str, float], list[int]]:
    """Return the images that other tools have broken, by source, model, norm and radius."""
    cases: dict[tuple[str, str, str, float], list[int]] = defaultdict(list)
    for case in load_reference(data, "solver-broken"):
        cases["an exact solver", case["model"], case["norm"], case["eps"]] += case["images"]
    for case in load_reference(data, "vnncomp"):
        if case["verdict"] == "broken":
            cases["VNN-COMP", case["model"], "linf", case["eps"]].append(case["image"])
    for case in load_reference(data, "autoattack"):
        broken_indices = set(range(case["first"], case["first"] + case["count"])).difference(
            case["survivors"]
        )
        cases["AutoAttack", case["model"], case["norm"], case["eps"]] += sorted(broken_indices)
    return cases


def measure_thorough(data: Path, device: str, models: Collection[str]) -> Targets:
    """Run `brittle audit --certify --effort thorough` on the SDP-200 images."""
    sdp_indices, targets = load_reference(data, "sdp200"), []
    print_header("Model", "Proved", "Not broken", "Broken from seeds", "Minutes", "Of those, proofs")
    for name in models:
        (eps, target), indices = THOROUGH_CASES[name], sdp_indices[name.split("_")[0]]
        model, test_data = load_inputs(data, name, indices)
        start_time, start_clock = time.perf_counter(), read_clock(device)
        # The audit itself raises if one of its own examples breaks a proved image.
        result = brittle.audit(
            model, test_data, eps, effort="thorough", certify=True, device=device, progress=False
        )
        minutes, stages = (read_clock(device) - start_clock) / 60, result.record.proofs.stages
        proof_fraction = sum(stage.seconds for stage in stages) / (time.perf_counter() - start_time)
        seeded_count = sum(stage.broken for stage in result.record.stages if stage.id == "proof_seeds")
        accuracies = f"{result.certified_accuracy:.1%}", f"{result.robust_accuracy:.1%}"
        print_row(name, *accuracies, seeded_count, f"{minutes:.1f}", f"{proof_fraction:.0%}")
        proved = {index for index, is_proved in zip(indices, result.certified, strict=True) if is_proved}
        broken = {
            index
            for (_, model_name, norm, radius), images in list_broken_images(data).items()
            for index in images
            if (model_name, norm) == (name, "linf") and radius <= eps * (1 + 1e-5)
        }
        targets += [
            (f"a thorough audit proves {target:.0%} of {name}", result.certified_accuracy >= target),
            ("...in at most 15 minutes", minutes <= 15),
            (f"...and none of the {len(broken & set(indices))} that other tools broke", not proved & broken),
        ]
    return targets


def measure_soundness(data: Path, device: str) -> Targets:
    """Try to certify every image that another tool has broken, without the prefilter attack.

    The exact solver's images are the nearest to robust, so they get the branch budget of a thorough audit.
    """
    print_header("Broken by", "Model", "Radius", "Images", "Proved", "Seconds")
    unsound_count = 0
    for (source, name, norm, eps), indices in list_broken_images(data).items():
        model, (x, y) = load_inputs(data, name, indices)
        model, x, y = model.to(device), x.to(device), y.to(device)
        try:
            effort = "thorough" if source == "an exact solver" else "standard"
            certifier = Certifier(trace(model, x), branches=BRANCHES_BY_EFFORT[effort])
        except brittle.InputError as error:
            print(f"{name}: {error}")
            continue
        is_correct, started = model(x).argmax(1) == y, time.perf_counter()
        proved = int(
            certifier.certify_batch(
                x[is_correct], ClassificationCriterion(y[is_correct]), LpBall(NORMS[norm], eps)
            ).sum()
        )
        seconds = time.perf_counter() - started
        print_row(source, name, f"{eps:.3g} {norm}", int(is_correct.sum()), proved, f"{seconds:.0f}")
        unsound_count += proved
    return [("nothing that is known to be broken is proved", not unsound_count)]


def measure_smoothing(data: Path, device: str) -> Targets:
    from art.estimators.certification.randomized_smoothing import PyTorchRandomizedSmoothing

    print_header("Model", "Tool", "Certified at L2 0.25", "Mean radius", "Seconds")
    targets, kind = [], "cpu" if device == "cpu" else "gpu"
    for name in ("mnist_cnn_a_adv", "cifar10_cnn_a_adv"):
        model, (x, y) = load_inputs(data, name, range(50))
        result, seconds = time_certification(model, (x, y), 0.25, device, method="smoothing")
        print_row(
            name,
            "brittle",
            f"{result.certified_accuracy:.0%}",
            f"{result.record.mean_radius:.3f}",
            f"{seconds:.1f}",
        )
        art_smoothing = PyTorchRandomizedSmoothing(
            model, torch.nn.CrossEntropyLoss(), x.shape[1:], 10, sample_size=100, scale=0.25, device_type=kind
        )
        times = []
        for batch in (100, 1000):
            np.random.seed(0)
            started = read_clock(device)
            predictions, radii = art_smoothing.certify(x.numpy(), n=1000, batch_size=batch)
            times.append(read_clock(device) - started)
        radii = radii * (predictions == y.numpy())
        print_row(name, "ART", f"{(radii > 0.25).mean():.0%}", f"{radii.mean():.3f}", f"{min(times):.1f}")
        targets.append((f"smoothing {name} is twice as fast as in ART", min(times) >= 2 * seconds))
    return targets


BENCHMARKS = {
    "crown": measure_crown,
    "default": measure_default,
    "thorough": measure_thorough,
    "broken": measure_soundness,
    "smoothing": measure_smoothing,
}


def main() -> bool:
    options = build_parser(__doc__)
    options.add_argument("--only", nargs="+", choices=BENCHMARKS, default=list(BENCHMARKS))
    options.add_argument(
        "--models", nargs="+", choices=THOROUGH_CASES, default=list(THOROUGH_CASES), help="for thorough"
    )
    arguments = options.parse_args()
    benchmarks = BENCHMARKS | {"thorough": partial(measure_thorough, models=arguments.models)}
    torch.set_num_threads(arguments.threads)
    targets: Targets = []
    for name in arguments.only:
        targets += benchmarks[name](arguments.data, arguments.device)
        print(f"Peak memory so far: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10:,} MB\n")
    return report_targets(targets)


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
