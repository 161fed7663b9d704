"""Every command and public function, on inputs that nothing was tuned on.

    python benchmarks/breadth.py DATA CACHE [--only WORD...] [--skip WORD...]
        [--inputs NAME...] [--modes python shell]

The networks and the timings are kept in CACHE. A timing is repeated only if --only names its benchmark.
"""

import importlib
import json
import logging
import math
import pkgutil
import shlex
import shutil
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from breadth_jobs import LARGE, PHOTOS, THOUSAND, TINY, Benchmark, BenchmarkInput, build_benchmarks
from harness import Case, build_parser, load_test_images, print_header, print_row, report_targets
from PIL import Image
from stopwatch import Job, Timing, time_in_python, time_in_shell
from torchvision.transforms.functional import center_crop, resize, to_tensor

import brittle

PHOTO_MODEL, PHOTO_COUNT = "timm:resnet18.a1_in1k", 24
MODES = ("python", "shell")
MAX_OVERHEAD_FRACTION = 0.2
# Ten times the images, with 20% tolerance for noise.
MAX_TIME_RATIO = 12


def load_mnist_input(data: Path, cache: Path, name: str, count: int, class_count: int) -> BenchmarkInput:
    """MNIST, and the `cnn` network after one epoch of adversarial training. Two classes are odd and even."""
    train, test, directory = (
        cache / f"train-{class_count}.npz",
        cache / f"test-{count}.npz",
        cache / f"cnn-{class_count}",
    )
    for source, path, image_count in (("train", train, 20_000), ("test", test, count)):
        with np.load(data / f"mnist_{source}.npz") as arrays:
            np.savez(path, x=arrays["x"][:image_count], y=arrays["y"][:image_count] % class_count)
    if not (directory / "result.json").exists():
        brittle.train(
            train, eps=0.1, architecture="cnn", epochs=1, validation_images=50, test_images=50, out=directory
        )
    x, y = load_test_images(data, "mnist", range(count))
    case = Case(
        name, brittle.load_model(directory).eval().requires_grad_(False), x, y % class_count, "linf", 0.15
    )
    return BenchmarkInput(name, str(directory), test, train, case)


def load_imagenet_input(data: Path, cache: Path) -> BenchmarkInput:
    directory, sources = cache / "photos", sorted((data / "imagenet_200").iterdir())[::8][:PHOTO_COUNT]
    for source in sources:
        shutil.copytree(source, directory / source.name, dirs_exist_ok=True, copy_function=shutil.copyfile)
    shutil.copytree(data / "coco_val_50", cache / "coco", dirs_exist_ok=True, copy_function=shutil.copyfile)
    images = (Image.open(next(source.iterdir())).convert("RGB") for source in sources)
    x = torch.stack([to_tensor(center_crop(resize(image, 235), 224)) for image in images])
    model = brittle.load_model(PHOTO_MODEL).eval().requires_grad_(False)
    case = Case(PHOTOS, model, x, model(x).argmax(1), "linf", 0.25 / 255)
    return BenchmarkInput(PHOTOS, PHOTO_MODEL, directory, None, case)


def describe_strength(case: Case, result: object) -> str:
    """Return the misclassified images of a result or a peer's examples, and their median L2 distance."""
    if isinstance(result, brittle.Result):
        return str(int((~result.robust).sum()))
    if not isinstance(result, brittle.AttackResult | torch.Tensor):
        return ""
    examples = result.detach() if isinstance(result, torch.Tensor) else torch.as_tensor(result.adversarial[:])
    # Where Foolbox's Carlini-Wagner fails, it returns a black image.
    success = (case.model(examples).argmax(1) != case.y) & examples.flatten(1).any(1)
    if math.isfinite(case.eps):
        return str(int(success.sum()))
    distances = (examples - case.x).flatten(1).norm(dim=1).where(success, math.inf)
    return f"{int(success.sum())} at {distances.median():.3g}"


def time_calls(benchmark: Benchmark, sample: BenchmarkInput) -> dict[str, Timing]:
    """Time the public function, in turn with its peers."""
    case = replace(sample.case, eps=math.inf) if benchmark.minimises else sample.case
    # On the largest input, a peer would only take ten times as long again. On 1,000 classes, the peer's
    # FAB takes over a quarter of an hour.
    is_too_slow = sample.name == LARGE or (benchmark.name, sample.name) == ("attack fab", PHOTOS)
    peers = () if is_too_slow else benchmark.peers
    calls = [partial(benchmark.python, sample), *(partial(peer, case) for peer in peers)]
    jobs = [
        Job(call, partial(describe_strength, case)) if benchmark.is_attack else Job(call) for call in calls
    ]
    timing, *peer_timings = time_in_python(jobs)
    return {"python": timing} | ({"peer": min(peer_timings)} if peers else {})


def build_timers(benchmark: Benchmark, full_input: BenchmarkInput, cache: Path) -> dict:
    """Return, for each mode, the function that times `benchmark` on `full_input`."""
    result, directory = {}, cache / f"shell-{full_input.name}"
    if benchmark.python:
        result["python"] = partial(time_calls, benchmark, benchmark.select_input(full_input))
    # A larger input would only repeat Python's time.
    if benchmark.shell and full_input.name != LARGE:
        result["shell"] = lambda: {"shell": time_command(benchmark, full_input, directory)}
    return result


def time_command(benchmark: Benchmark, sample: BenchmarkInput, directory: Path) -> Timing:
    names = {"model": sample.model, "data": sample.data, "train": sample.train, "eps": sample.case.eps}
    arguments = [argument.format(**names) for argument in shlex.split(benchmark.shell)]
    # A finished run would be loaded instead of run.
    for previous_output in ["brittle-runs", *(arguments[-1:] if "--out" in arguments else [])]:
        shutil.rmtree(directory / previous_output, ignore_errors=True)
    directory.mkdir(exist_ok=True)
    return time_in_shell([sys.executable, "-m", "brittle", *arguments], str(directory))


def format_cells(timing: Timing, decimals: int) -> list[str]:
    return [f"{timing.seconds:.{decimals}f}", f"{timing.mebibytes:.0f}"]


def get_stored_timing(timings: dict, benchmark: Benchmark, name: str, mode: str) -> Timing | None:
    result = timings.get(f"{benchmark.name}|{name}|{mode}")
    return result and Timing(*result)


def print_table(benchmarks: list[Benchmark], all_inputs: list[BenchmarkInput], timings: dict) -> bool:
    print_header(
        "Benchmark", "Input", "Images in Python", "Python s", "Peak MiB", "Outside the model", "Growth",
        "Faster than the peer", "Broken: brittle / peer", "Shell s", "Shell MiB",
    )  # fmt: skip
    high_overhead, superlinear, slower, large_count = [], [], [], 0
    for benchmark in benchmarks:
        for sample in all_inputs:
            python, command, peer = (
                get_stored_timing(timings, benchmark, sample.name, mode) for mode in (*MODES, "peer")
            )
            tenth = get_stored_timing(timings, benchmark, THOUSAND, "python")
            if not (python or command):
                continue
            overhead = 1 - python.model_seconds / python.seconds if python else 0
            time_ratio = python.seconds / tenth.seconds if sample.name == LARGE and python and tenth else 0
            if benchmark.is_attack and sample.name in (LARGE, PHOTOS) and overhead > MAX_OVERHEAD_FRACTION:
                high_overhead.append(f"{benchmark.name} on {sample.name}, {overhead:.0%}")
            if python and peer and python.seconds > peer.seconds:
                slower.append(f"{benchmark.name} on {sample.name}")
            large_count += bool(time_ratio)
            if time_ratio > MAX_TIME_RATIO:
                superlinear.append(f"{benchmark.name}, {time_ratio:.1f}×")
            print_row(
                benchmark.name, sample.name, len(benchmark.select_input(sample).case.x) if python else "",
                *(format_cells(python, 3) if python else ["", ""]), f"{overhead:.0%}" if python else "",
                f"{time_ratio:.1f}×" if time_ratio else "",
                f"{peer.seconds / python.seconds:.2f}×" if peer and python else "",
                " / ".join(timing.strength for timing in (python, peer) if timing),
                *(format_cells(command, 1) if command else ["", ""]),
            )  # fmt: skip
    return report_targets(
        [
            (f"some benchmarks were timed on 1,000 and 10,000 images: {large_count}", large_count > 0),
            (
                f"no attack spends over 20% outside the model on a large input: {high_overhead}",
                not high_overhead,
            ),
            (f"no time grows faster than its input: {superlinear}", not superlinear),
            (f"no attack is slower than its fastest peer at equal steps: {slower}", not slower),
        ]
    )


def warm_up(sample: BenchmarkInput) -> None:
    """Python's times are those of a running program. The shell's include every import."""
    for module in pkgutil.walk_packages(brittle.__path__, "brittle."):
        if not module.name.endswith("__main__"):
            importlib.import_module(module.name)
    brittle.audit(sample.case.model, sample.tensors, sample.case.eps)


def main() -> bool:
    options = build_parser(__doc__)
    options.add_argument("cache", type=Path)
    options.add_argument(
        "--only", nargs="+", metavar="WORD", help="the benchmarks with one of these in their names"
    )
    options.add_argument("--skip", nargs="+", metavar="WORD", default=[], help="the opposite of --only")
    options.add_argument("--inputs", nargs="+", default=[TINY, THOUSAND, LARGE, PHOTOS])
    options.add_argument("--modes", nargs="*", default=MODES)
    arguments = options.parse_args()
    # OpenMP's threads do not survive a fork.
    torch.set_num_threads(1)
    data, cache = arguments.data.resolve(), arguments.cache.resolve()
    cache.mkdir(parents=True, exist_ok=True)
    sizes = ((TINY, 10, 2), (THOUSAND, 1000, 10), (LARGE, 10_000, 10))
    all_inputs = [*(load_mnist_input(data, cache, *size) for size in sizes), load_imagenet_input(data, cache)]
    warm_up(all_inputs[0])
    timings_path, benchmarks = cache / "timings.json", build_benchmarks()
    timings = json.loads(timings_path.read_text()) if timings_path.exists() else {}
    for benchmark in benchmarks:
        words = set(benchmark.name.replace(",", "").split())
        if (arguments.only and not words & set(arguments.only)) or words & set(arguments.skip):
            continue
        for sample in all_inputs:
            for mode, measure in build_timers(benchmark, sample, cache).items():
                prefix = f"{benchmark.name}|{sample.name}|"
                key = prefix + mode
                is_selected = (
                    sample.name in benchmark.inputs
                    and sample.name in arguments.inputs
                    and mode in arguments.modes
                )
                if is_selected and (arguments.only or key not in timings):
                    try:
                        timings |= {prefix + name: timing for name, timing in measure().items()}
                    except brittle.InputError as error:
                        logging.warning("%s was rejected: %s", key, error)
                    timings_path.write_text(json.dumps(timings))
    return print_table(benchmarks, all_inputs, timings)


if __name__ == "__main__":
    sys.exit(not main())
