"""Runs the studies on real images, times them against their limits, and prints their findings.

python benchmarks/study_times.py DATA TRAIN.npz --out studies/ [--quick] [--only NAME...] [--models MODEL...]
"""

import argparse
import sys
import time
from pathlib import Path

import torch
from harness import build_parser, report_targets

import brittle
from brittle.cli.components import parse_settings
from brittle.evaluation.studies.task import STUDIES

DEFAULT_MODEL = "cifar10_resnet2b"
# In seconds, by default and with --quick.
TIME_LIMITS = (30 * 60, 2 * 60)


def run_study(name: str, options: argparse.Namespace) -> tuple[str, bool]:
    study_class, data = STUDIES[name], options.data / "cifar10_test.npz"
    models = options.models or [options.data / "models" / f"{DEFAULT_MODEL}.onnx"]
    if options.photos:
        models, data = ["timm:resnet18.a1_in1k"], options.data / "imagenet_200"
    start_time, start_cpu_time = time.perf_counter(), time.process_time()
    result = brittle.study(
        name,
        models,
        data,
        options.eps if study_class.budgets != "none" else None,
        train=None if options.no_training or study_class.trains == "never" else options.train,
        attacks=options.attacks if study_class.budgets == "several" else None,
        quick=options.quick,
        limit=options.limit,
        device=options.device,
        out=options.out / name,
        overwrite=True,
        progress=options.progress,
        **parse_settings(name, study_class.get_defaults(), options.set),
    )
    # CPU time is the time that one free core would take, however busy the machine is.
    seconds = time.perf_counter() - start_time
    cpu_seconds = time.process_time() - start_cpu_time
    limit = TIME_LIMITS[options.quick]
    print(f"\n## {name}: {seconds:.0f} s, {cpu_seconds:.0f} s of CPU time", flush=True)
    print(*result.findings, *result.record.notes, sep="\n", flush=True)
    measured_seconds = min(seconds, cpu_seconds) if options.device == "cpu" else seconds
    return (
        f"{name} on {len(models)} model(s) in {measured_seconds:.0f} s, of {limit} allowed",
        measured_seconds < limit,
    )


def main() -> bool:
    parser = build_parser(__doc__)
    parser.add_argument("train", type=Path, help="CIFAR-10's training set")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("--only", nargs="+", choices=STUDIES, default=list(STUDIES))
    parser.add_argument("--models", nargs="+", help=f"in place of DATA's {DEFAULT_MODEL}")
    parser.add_argument("--photos", action="store_true", help="ResNet-18 on DATA's ImageNet photos")
    parser.add_argument("--no-training", action="store_true", help="skip the parts that train")
    parser.add_argument("--attacks", nargs="+", help="for the studies that compare attacks")
    parser.add_argument("--eps", help="in each study's first norm, in place of the calibrated budget")
    parser.add_argument("--limit", type=int)
    parser.add_argument("--set", nargs="+", default=[], metavar="OPTION=VALUE")
    parser.add_argument("--progress", action="store_true")
    options = parser.parse_args()
    options.no_training |= options.photos
    torch.set_num_threads(options.threads)
    names = [name for name in options.only if not (options.no_training and STUDIES[name].trains == "always")]
    return report_targets([run_study(name, options) for name in names])


if __name__ == "__main__":
    sys.exit(not main())
