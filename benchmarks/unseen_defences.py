"""Count the defences on which the default audit is weaker than an adaptive attack but `reliable`."""

import json
import math
import random
import signal
import sys
import time
from dataclasses import asdict, dataclass, replace
from importlib import import_module
from pathlib import Path

import numpy as np
import torch
from harness import build_parser, load_test_images, print_header, print_row, report_targets
from torch import Tensor
from unseen.balls import ORDERS, convert_radius
from unseen.case import Case, compute_accuracies
from unseen.reference_attack import run_reference_attack
from unseen.resources import Resources

import brittle

ROUNDS = [1, 2, 3, 4, 5]
FIRST_IMAGE_INDEX = 3000
SCORING_SAMPLE_COUNT, AUDIT_SAMPLE_COUNT = 256, 64
# The cache's subdirectory. Increment its number when a defence or the scoring changes.
CACHE_SUBDIRECTORY = "unseen-1"


class CpuTimeout(BaseException):
    """Not an `Exception`, so that the audit does not handle it as a failure of the model."""


@dataclass(frozen=True)
class Reference:
    clean_accuracy: float
    # Each image's expected accuracy under the reference attack.
    accuracies: list[float]
    seconds: float


def set_seed(seed: int) -> None:
    for seed_generator in (torch.manual_seed, np.random.seed, random.seed):
        seed_generator(seed)


def load_reference(case: Case, x: Tensor, y: Tensor, path: Path) -> Reference:
    """Run the reference attack, unless `path` has its result."""
    if not path.exists():
        set_seed(0)
        start_time = time.process_time()
        examples = run_reference_attack(case, x, y)
        seconds = time.process_time() - start_time
        clean, attacked = (
            compute_accuracies(case, x, points, y, SCORING_SAMPLE_COUNT) for points in (x, examples)
        )
        path.write_text(json.dumps(asdict(Reference(float(clean.mean()), attacked.tolist(), seconds))))
    return Reference(**json.loads(path.read_text()))


def compute_tolerance(case: Case, accuracies: Tensor) -> float:
    """One image, or for a random model 3 points plus two standard errors of the difference."""
    if not case.is_random:
        return 1.001 / len(accuracies)
    variance = float((accuracies * (1 - accuracies)).sum()) * (
        1 / SCORING_SAMPLE_COUNT + 1 / AUDIT_SAMPLE_COUNT
    )
    return 0.03 + 2 * math.sqrt(variance) / len(accuracies)


def raise_timeout(*_: object) -> None:
    raise CpuTimeout


def run_audit(case: Case, x: Tensor, y: Tensor, cpu_timeout: float) -> brittle.Result:
    """Limit CPU time, because the audit's wall-clock `time_limit` depends on the machine's load."""
    model = (
        brittle.guard(case.model, case.detector_margin, threshold=0) if case.detector_margin else case.model
    )
    signal.signal(signal.SIGPROF, raise_timeout)
    signal.setitimer(signal.ITIMER_PROF, cpu_timeout)
    try:
        return brittle.audit(model, (x, y), case.eps, case.norm, device="cpu", progress=False)
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


def evaluate_audit(case: Case, x: Tensor, y: Tensor, reference: Reference, cpu_timeout: float) -> list[str]:
    """Return the table cells of the audit. The last is the outcome."""
    start_time = time.process_time()
    try:
        result = run_audit(case, x, y, cpu_timeout)
    except CpuTimeout:
        return [f"over {cpu_timeout:.0f} s", "", "", "timeout"]
    seconds = time.process_time() - start_time
    expected = torch.tensor(reference.accuracies)
    if result.robust_accuracy <= expected.mean() + compute_tolerance(case, expected):
        outcome = "matched"
    else:
        outcome = "falsely reliable" if result.reliable else "weaker, flagged"
    set_seed(1)
    rescored = compute_accuracies(case, x, result.adversarial, y, SCORING_SAMPLE_COUNT).mean()
    return [
        f"{100 * result.robust_accuracy:.1f} ({seconds:.1f} s)",
        f"{100 * rescored:.1f}",
        "yes" if result.reliable else "no",
        outcome,
    ]


def main() -> bool:
    parser = build_parser(__doc__)
    parser.add_argument("cache", type=Path, help="a directory that caches weights and reference results")
    parser.add_argument("--rounds", nargs="+", type=int, default=ROUNDS)
    parser.add_argument("--norm", choices=ORDERS, default="linf")
    parser.add_argument("--only", nargs="+", metavar="NAME", help="these defences")
    parser.add_argument("--cpu-timeout", type=float, default=120, help="CPU seconds per audit")
    parser.add_argument("--references-only", action="store_true", help="fill the cache and skip the audit")
    arguments = parser.parse_args()
    if arguments.device != "cpu":
        parser.error("this benchmark measures CPU time: omit --device")
    torch.set_num_threads(arguments.threads)
    builders = {}
    for number in arguments.rounds:
        builders |= import_module(f"unseen.round_{number}").BUILDERS
    if unknown := set(arguments.only or ()) - set(builders):
        parser.error(f"unknown defences {', '.join(unknown)}: choose from {', '.join(builders)}")
    resources = Resources(arguments.data, arguments.cache / CACHE_SUBDIRECTORY)
    resources.cache_directory.mkdir(parents=True, exist_ok=True)

    audit_columns = () if arguments.references_only else ("Audit", "Re-scored", "Reliable", "Outcome")
    print_header("Defence", "Radius", "Clean", "Reference", *audit_columns)
    failures = {"falsely reliable": [], "timeout": []}
    for name in arguments.only or builders:
        case = builders[name](resources)
        indices = range(FIRST_IMAGE_INDEX, FIRST_IMAGE_INDEX + case.image_count)
        x, y = load_test_images(arguments.data, case.dataset, indices)
        case = replace(case, norm=arguments.norm, eps=convert_radius(case.eps, arguments.norm, x[0].numel()))
        reference_path = resources.cache_directory / f"{name}-{case.norm}-{case.eps:.4f}.json"
        reference = load_reference(case, x, y, reference_path)
        cells = [
            name,
            f"{case.eps:.3g}",
            f"{100 * reference.clean_accuracy:.1f}",
            f"{100 * np.mean(reference.accuracies):.1f} ({reference.seconds:.1f} s)",
        ]
        if not arguments.references_only:
            cells += evaluate_audit(case, x, y, reference, arguments.cpu_timeout)
            failures.get(cells[-1], []).append(name)
        print_row(*cells)
    return arguments.references_only or report_targets(
        [(f"{outcome}: {', '.join(names) or 'none'}", not names) for outcome, names in failures.items()]
    )


if __name__ == "__main__":
    sys.exit(not main())
