"""The options that several commands share, their parsers, and option groups."""

import inspect
import re
from collections.abc import Callable
from dataclasses import fields, is_dataclass
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from brittle.core.errors import InputError

# Where results go without --out.
RUNS = Path("brittle-runs")

Seed = Annotated[int, Option(metavar="N", help="Seeds every random number.")]
Device = Annotated[str, Option(metavar="NAME", help="auto, cpu, cuda or mps.")]
Limit = Annotated[
    int | None,
    Option(metavar="N", help="Take the first N images, or a sample of all classes if they are sorted."),
]
Json = Annotated[bool, Option("--json", help="Print result.json on standard output, and nothing else.")]
Quiet = Annotated[bool, Option("--quiet", "-q", help="Show no progress.")]
Model = Annotated[
    str,
    Argument(
        metavar="MODEL",
        help="net.onnx, a directory, timm:, hf:, torchvision: or clip:NAME, or file.py:factory.",
    ),
]
Data = Annotated[
    str,
    Argument(
        metavar="DATA",
        help="A directory of images, .csv, .npz, .npy, .parquet, .zip, .tar, a data set's name or a run.",
    ),
]
Target = Annotated[
    str | None,
    Option(
        metavar="CLASS|FILE",
        help="Count only attacks that reach this class, by index or name, or one per line of a .txt file.",
    ),
]
Task = Annotated[
    str | None,
    Option(
        metavar="NAME",
        help="classification, multilabel, verification, segmentation or object-detection. Often inferred.",
    ),
]
FalseAcceptRate = Annotated[
    float | None,
    Option(metavar="RATE", help="For verification without --threshold: the rate to calibrate it to (0.01)."),
]
Scale = Annotated[
    str | None,
    Option(
        metavar="A,B,C|FILE",
        help="Multiplies the radius: one number per channel, a .npy array, or a .png mask (white is 1).",
    ),
]
EightBit = Annotated[bool, Option("--8bit", help="Allow only perturbations that an 8-bit file can hold.")]
Trust = Annotated[bool, Option("--trust", help="Load model files that can run code.")]
Out = Annotated[
    Path | None,
    Option(metavar="DIR", help=f"Where the results go. By default under {RUNS}/."),
]
OneNorm = Annotated[
    str | None, Option(metavar="NAME", help="linf, l2, l1 or l0. By default the attack's own.")
]
Set = Annotated[
    list[str] | None,
    Option("--set", metavar="OPTION=VALUE", help="One of the attack's options. See attack --list."),
]
Steps = Annotated[int | None, Option(metavar="N", help="Short for --set steps=N.")]


def parse_budgets(norms: list[str], eps: list[str]) -> tuple[list[str], list[str] | list[list[str]]]:
    """Repeated and comma-separated --norm and --eps, as `brittle.audit` takes them."""
    for group in eps:
        if re.fullmatch(r"0,\d+", group.strip()):
            raise InputError(
                f"--eps {group} could be one radius or two: write {group.replace(',', '.')} for one, "
                f"or {group.partition(',')[2]} alone, as every audit gives the accuracy at 0."
            )
    names = [name for norm in norms for name in norm.split(",")]
    groups = [[radius.strip() for radius in group.split(",")] for group in eps]
    if not names or len(names) == len(groups) == 1:
        return names or ["linf"], [radius for group in groups for radius in group]
    if len(names) == len(groups):
        return names, groups
    if len(norms) == len(groups) == 1 and len(names) == len(groups[0]):
        return names, groups[0]
    raise InputError(
        "Cannot tell which --eps goes with which --norm: write pairs, "
        "as in --norm linf --eps 4/255,8/255 --norm l2 --eps 0.5."
    )


def parse_numbers(option: str, text: str | None) -> list[float] | None:
    try:
        return None if text is None else [float(part) for part in text.split(",")]
    except ValueError:
        raise InputError(f"{option} is {text!r}: give numbers between commas, such as 0.5,0.5,0.5.") from None


def parse_threshold(text: str) -> float | list[float] | dict[str, float]:
    """Parse one number, or for a multi-label model one per label, in order or as NAME=NUMBER."""
    names, _, numbers = zip(*(part.rpartition("=") for part in text.split(",")), strict=True)
    values = parse_numbers("--threshold", ",".join(numbers)) or []
    if not any(names):
        return values if len(values) > 1 else values[0]
    if not all(names) or len(set(names)) < len(names):
        raise InputError(f"--threshold is {text!r}: name each label once, as in nudity=0.3,violence=0.7.")
    return dict(zip(names, values, strict=True))


Threshold = Annotated[
    float | None,
    Option(
        metavar="P",
        parser=parse_threshold,
        help="The probability that means class 1, a label or a detection, or the similarity that accepts "
        "a pair. By label: 0.3,0.5,0.7 or nudity=0.3,violence=0.7.",
    ),
]


def load_scale(text: str | None) -> Any:
    if not text or not text.lower().endswith((".npy", ".png")):
        return parse_numbers("--scale", text)

    import numpy as np
    from PIL import Image

    from brittle.models.errors import wrap_input_error

    path = Path(text).expanduser()
    with wrap_input_error(f"{text} cannot be read as a scale", "pass an array from numpy.save, or a PNG"):
        if text.lower().endswith(".npy"):
            return np.load(path).astype(np.float32)
        with Image.open(path, formats=["PNG"]) as image:
            grey, alpha = np.moveaxis(np.asarray(image.convert("LA"), np.float32), 2, 0)
    # Annotation tools save masks as 0 and 1. A transparent pixel is outside the mask.
    return grey / (1 if grey.max() == 1 else 255) * (alpha / 255)


def load_target(text: str | None) -> Any:
    """Return `text`, or the classes in the file that it names."""
    if not text or not text.lower().endswith((".npy", ".txt", ".csv")):
        return text

    from brittle.data.label_lists import read_label_list
    from brittle.models.errors import wrap_input_error

    with wrap_input_error(f"{text} cannot be read as targets", "list one class per image"):
        return read_label_list(Path(text).expanduser()).to_list()


def parse_size(text: str | None) -> list[int] | None:
    if text is not None and not re.fullmatch(r"\d{1,9}([x×,]\d{1,9})?", text):
        raise InputError(f"--size is {text!r}: give one side, such as 224, or HEIGHTxWIDTH.")
    return None if text is None else [int(side) for side in re.findall(r"\d+", text)]


def with_option_groups(command: Callable[..., Any]) -> Callable[..., Any]:
    """Show Typer the fields of each dataclass parameter, and give the command the dataclass."""
    parameters: list[inspect.Parameter] = []
    groups: dict[str, Any] = {}
    for name, parameter in inspect.signature(command).parameters.items():
        if is_dataclass(parameter.annotation):
            groups[name] = parameter.annotation
            parameters += inspect.signature(groups[name]).parameters.values()
        else:
            parameters.append(parameter)

    @wraps(command)
    def run_with_groups(**values: Any) -> Any:
        for name, group in groups.items():
            values[name] = group(**{field.name: values.pop(field.name) for field in fields(group)})
        return command(**values)

    flat = [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in parameters]
    run_with_groups.__signature__ = inspect.Signature(flat)  # type: ignore[attr-defined]
    run_with_groups.__annotations__ = {parameter.name: parameter.annotation for parameter in flat}
    return run_with_groups
