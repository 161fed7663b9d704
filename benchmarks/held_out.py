"""Compare with AutoAttack on images, radii, norms and networks that the audit was not tuned on."""

import sys
from collections.abc import Iterator
from pathlib import Path
from statistics import geometric_mean, mean

import torch
from harness import (
    Case,
    build_parser,
    load_case,
    load_test_images,
    print_header,
    print_row,
    report_targets,
    run_autoattack,
    run_brittle,
)
from networks import load_smooth_network

FIRST_INDEX = 7000
ONNX_CASES = (
    ("mnist_fast_fgsm", 200, "linf", 0.3),
    ("cifar10_cnn_a_mix", 200, "linf", 3 / 255),
    ("mnist_wong_kolter_01", 150, "linf", 0.12),
    ("cifar10_oval_base", 150, "l2", 0.3),
    ("cifar10_cnn_a_adv_alt", 60, "l1", 4.0),
    ("mnist_fast_fgsm", 10, "linf", 0.31),
)
# The speed target covers the cases with at least this many images.
MIN_TIMED_IMAGE_COUNT = 100


def iterate_cases(data_directory: Path, cache_directory: Path, cifar_train: Path) -> Iterator[Case]:
    for model, image_count, norm, eps in ONNX_CASES:
        yield load_case(data_directory, model, range(FIRST_INDEX, FIRST_INDEX + image_count), norm, eps)
    x, y = load_test_images(data_directory, "cifar10", range(FIRST_INDEX, FIRST_INDEX + 150))
    yield Case("smooth", load_smooth_network(cache_directory, cifar_train), x, y, "linf", 8 / 255)


def main() -> bool:
    parser = build_parser(__doc__)
    parser.add_argument("cifar_train", type=Path, help="CIFAR-10's training set as .npz")
    parser.add_argument("cache", type=Path, help="caches the trained network")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--skip", nargs="+", default=[], help="names of cases to skip")
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    arguments.cache.mkdir(exist_ok=True)
    print_header(
        "Model", "Threat", "Images", "AutoAttack robust", "`standard` robust, by seed", "Missed",
        "AutoAttack s", "`standard` s", "Faster", "Fewer passes",
    )  # fmt: skip
    missed_count, speedups = 0, []
    for case in iterate_cases(arguments.data, arguments.cache, arguments.cifar_train):
        if case.name in arguments.skip:
            continue
        audit_runs = [run_brittle(case, arguments.device, seed=seed) for seed in arguments.seeds]
        autoattack_run = run_autoattack(case, arguments.device)
        missed = [len(set(run.robust_indices) - set(autoattack_run.robust_indices)) for run in audit_runs]
        seconds, passes = mean(run.seconds for run in audit_runs), mean(run.passes for run in audit_runs)
        missed_count += sum(missed)
        if len(case.x) >= MIN_TIMED_IMAGE_COUNT:
            speedups.append(autoattack_run.seconds / seconds)
        print_row(
            case.name,
            f"{case.norm} {case.eps:.3g}",
            len(case.x),
            len(autoattack_run.robust_indices),
            ", ".join(str(len(run.robust_indices)) for run in audit_runs),
            ", ".join(map(str, missed)),
            f"{autoattack_run.seconds:.0f}",
            f"{seconds:.2f}",
            f"{autoattack_run.seconds / seconds:.0f}×",
            f"{autoattack_run.passes / passes:.0f}×",
        )
    speedup = geometric_mean(speedups)
    return report_targets(
        [
            (f"no image missed that AutoAttack breaks: {missed_count}", not missed_count),
            (
                f"at least 150× faster on {MIN_TIMED_IMAGE_COUNT} images or more: {speedup:.0f}×",
                speedup >= 150,
            ),
        ]
    )


if __name__ == "__main__":
    sys.exit(not main())
