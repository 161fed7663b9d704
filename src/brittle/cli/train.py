"""`brittle train`."""

import inspect
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Annotated, Any

from typer import Context, Exit, Option

import brittle
from brittle.cli import options
from brittle.cli.model_options import LoadingOptions
from brittle.cli.options import with_option_groups
from brittle.cli.run_options import RunOptions
from brittle.cli.terminal import ExitStatus, print_error, print_output, wrap_text
from brittle.core.errors import InputError


@dataclass(frozen=True)
class NetworkOptions:
    model: Annotated[str | None, Option("--model", metavar="MODEL", help="Fine-tune a copy of MODEL.")] = None
    new_head: Annotated[
        bool, Option("--new-head", help="Replace the copy's last layer, for the classes of DATA.")
    ] = False
    architecture: Annotated[
        str | None,
        Option("--arch", metavar="NAME", help="A new network: see --list. By default smooth-resnet."),
    ] = None
    width: Annotated[float | None, Option(metavar="X", help="Scales a new network's channel counts.")] = None
    dropout: Annotated[
        float | None, Option(metavar="P", help="Dropout before a new network's last layer.")
    ] = None
    front_end: Annotated[bool, Option("--front-end", help="Prepend VOneNet's front end.")] = False
    ablate: Annotated[
        list[str] | None,
        Option(metavar="PART", help="Remove gabor, simple, complex or noise from the front end."),
    ] = None


@dataclass(frozen=True)
class ScheduleOptions:
    epochs: Annotated[float | None, Option(metavar="N", help="By default 10, or 3 with --model.")] = None
    minutes: Annotated[
        float | None, Option(metavar="N", help="The schedule's duration, instead of --epochs.")
    ] = None
    learning_rate: Annotated[float | None, Option(metavar="RATE", help="The peak learning rate.")] = None
    weight_decay: Annotated[
        float | None, Option(metavar="RATE", help="By default 0.01, or 0.15 for a new network with muon.")
    ] = None
    optimiser: Annotated[str | None, Option(metavar="NAME", help="muon, adamw or sgd.")] = None
    augment: Annotated[
        str | None,
        Option(metavar="NAME", help="none, crop, flip, crop-flip or file.py:function. New networks: crop."),
    ] = None
    class_weights: Annotated[
        str | None, Option(metavar="WEIGHTS", help="balanced, one per class as in 1,1,4, or cat=4,dog=2.")
    ] = None
    mixed_precision: Annotated[bool, Option(help="Use half precision if the hardware supports it.")] = True


def _parse_class_weights(text: str | None) -> str | list[str] | dict[str, str] | None:
    if text is None or not ("," in text or "=" in text):
        return text
    if "=" not in text:
        return text.split(",")
    pairs = (item.rpartition("=") for item in text.split(","))
    return {name.strip(): weight for name, _, weight in pairs}


def _list_recipes(is_requested: bool) -> None:
    if not is_requested:
        return
    from brittle.api.training_config import get_recipe_options
    from brittle.models.architectures import ARCHITECTURES
    from brittle.training.recipes import RECIPES

    for name, recipe_class in RECIPES.items():
        defaults = " ".join(f"{key}={value}" for key, value in get_recipe_options(recipe_class).items())
        summary = (inspect.getdoc(recipe_class) or "").partition("\n")[0]
        print_output(wrap_text(f"{name:14}{summary} Options: {defaults}", 14))
    print_output(wrap_text(f"Architectures: {', '.join(ARCHITECTURES)}, wrn-DEPTH-WIDTH, timm:NAME"))
    raise Exit


@with_option_groups
def train(
    context: Context,
    data: options.Data,
    eps: Annotated[
        list[str], Option(metavar="RADIUS", help="The budget to train for and audit at, such as 8/255.")
    ],
    recipe: Annotated[
        str | None, Option(metavar="NAME", help="From --list, or file.py:Class. By default fast.")
    ] = None,
    norm: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="linf (the default), l2, l1 or l0. Several take an --eps each."),
    ] = None,
    task: Annotated[
        str | None, Option(metavar="NAME", help="classification, multilabel or verification. Often inferred.")
    ] = None,
    settings: Annotated[
        list[str] | None, Option("--set", metavar="OPTION=VALUE", help="One of the recipe's options.")
    ] = None,
    *,
    network: NetworkOptions,
    loading: LoadingOptions,
    schedule: ScheduleOptions,
    test: Annotated[
        str | None, Option(metavar="DATA", help="Images for the final audit. By default some are held out.")
    ] = None,
    test_images: Annotated[
        int | None, Option(metavar="N", help="The number of images for the final audit.")
    ] = None,
    validation_images: Annotated[
        int | None, Option(metavar="N", help="The number of images that select the checkpoint.")
    ] = None,
    effort: Annotated[str, Option(metavar="NAME", help="The effort of the final audit.")] = "standard",
    threshold: options.Threshold = None,
    false_accept_rate: Annotated[
        float | None, Option(metavar="RATE", help="For verification without --threshold. By default 0.01.")
    ] = None,
    callback: Annotated[
        str | None,
        Option(metavar="FILE.py:FUNCTION", help="Receives the metrics, as an experiment tracker does."),
    ] = None,
    onnx: Annotated[bool, Option("--onnx", help="Also export the model as DIR/model.onnx.")] = False,
    running: RunOptions,
    list_recipes: Annotated[
        bool, Option("--list", callback=_list_recipes, is_eager=True, help="List recipes and architectures.")
    ] = False,
) -> int:
    """Train or harden a model, and audit it on held-out images.

    The same command resumes an interrupted run. Under torchrun each batch is divided among the workers.
    """
    if not network.model and (
        flags := [
            f"--{name.replace('_', '-')}"
            for name, value in vars(loading).items()
            if value is not None and name not in ("trust", "resize_mode", "classes")
        ]
    ):
        raise InputError(f"Options such as {flags[0]} describe a model: add --model.")
    # For a new head, the names are those of its outputs.
    source_loading = replace(loading, classes=None) if network.new_head else loading
    ablated = {name.strip().lower(): False for names in network.ablate or [] for name in names.split(",")}
    norms, radii = options.parse_budgets(norm or [], eps)
    with running.start(context) as keywords, ExitStack() as imports:
        from brittle.api.tasks import parse_task_name
        from brittle.api.training_config import find_recipe_class, get_recipe_options
        from brittle.api.training_data import select_task
        from brittle.api.training_run import ONNX_FILE, DivergenceError
        from brittle.cli.components import load_component_class, parse_settings
        from brittle.models import is_python_source
        from brittle.models.factory import import_object
        from brittle.training.recipes import DEFAULT_RECIPES

        def import_if_source(name: str | None) -> Any:
            if name and is_python_source(name):
                return imports.enter_context(import_object(name, "a function"))
            return name

        task = parse_task_name(task, data)
        model = source_loading.load_model(network.model, task=task) if network.model else None
        task, source = select_task(task, None if network.new_head else model, data)
        recipe = recipe or DEFAULT_RECIPES[task]
        recipe_class = (
            load_component_class(recipe, "recipe", "build_phases")
            if is_python_source(recipe)
            else find_recipe_class(recipe, task)
        )
        schedule_keywords: dict[str, Any] = vars(schedule) | {
            "augment": import_if_source(schedule.augment),
            "class_weights": _parse_class_weights(schedule.class_weights),
        }
        try:
            result, divergence = (
                brittle.train(
                    source,
                    recipe_class,
                    eps=radii,
                    norm=norms,
                    task=task,
                    options=parse_settings(recipe, get_recipe_options(recipe_class), settings or []),
                    model=model,
                    new_head=network.new_head,
                    architecture=network.architecture,
                    width=network.width,
                    dropout=network.dropout,
                    front_end=ablated or network.front_end,
                    resize_mode=loading.resize_mode,  # type: ignore[arg-type]
                    classes=loading.classes,
                    test=test,
                    validation_images=validation_images,
                    test_images=test_images,
                    effort=effort,  # type: ignore[arg-type]
                    threshold=threshold,
                    false_accept_rate=false_accept_rate,
                    callback=import_if_source(callback),
                    **schedule_keywords,
                    **keywords,
                ),
                None,
            )
        except DivergenceError as error:
            result, divergence = error.result, error
    running.finish(result)
    if divergence:
        raise divergence
    if onnx and result.folder:
        result.export_onnx(result.folder / ONNX_FILE)
    if not result.reliable:
        print_error("The final audit is not reliable.")
        return ExitStatus.NOT_RELIABLE
    return ExitStatus.DONE
