"""`brittle.train`."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from brittle.api import arguments
from brittle.api.execution import Output, RunOptions
from brittle.api.inputs import resolve_model
from brittle.api.training_config import NetworkRequest, build_recipe, build_training_config
from brittle.api.training_data import select_task
from brittle.api.training_run import DivergenceError, MetricsCallback, TrainingResult, TrainingRun
from brittle.core.errors import InputError
from brittle.core.spec import ResizeMode
from brittle.models import select_device
from brittle.models.class_names import Classes
from brittle.report.pages.training import format_divergence
from brittle.schemas.audit import Effort
from brittle.training.augmentation import Augmentation
from brittle.training.class_weights import ClassWeights
from brittle.training.recipes import Recipe


def train(
    data: Any,
    recipe: str | Recipe | type[Recipe] | None = None,
    *,
    eps: arguments.Eps,
    norm: arguments.Norms = "linf",
    task: str | None = None,
    options: Mapping[str, Any] | None = None,
    model: Any = None,
    new_head: bool = False,
    architecture: str | None = None,
    width: float | None = None,
    dropout: float | None = None,
    front_end: bool | Mapping[str, Any] = False,
    resize_mode: ResizeMode | None = None,
    classes: Classes | None = None,
    epochs: float | None = None,
    minutes: float | None = None,
    batch_size: int | None = None,
    learning_rate: float | None = None,
    weight_decay: float | None = None,
    optimiser: str | None = None,
    augment: str | Augmentation | None = None,
    class_weights: ClassWeights | None = None,
    mixed_precision: bool = True,
    test: Any = None,
    validation_images: int | None = None,
    test_images: int | None = None,
    effort: Effort = "standard",
    threshold: float | Sequence[float] | Mapping[str, float] | None = None,
    false_accept_rate: float | None = None,
    seed: int = 0,
    device: str | torch.device = "auto",
    limit: int | None = None,
    size: int | Sequence[int] | None = None,
    check_pipeline: bool = True,
    out: Output = None,
    overwrite: bool = False,
    time_limit: float | None = None,
    progress: bool | None = None,
    callback: MetricsCallback | None = None,
) -> TrainingResult:
    """Train a new network, or a copy of `model`, and audit it on held-out images.

    Args:
        data: Images in any format that `brittle.audit` accepts. Only "verification" needs no labels.
        recipe: A name from `brittle train --list`, or a `Recipe` instance or subclass.
            By default "fast", or "fare" for "verification".
        eps: The radius for adversarial training and for the audits.
        norm: As in `brittle.audit`. A list takes as many `eps`, and the audits judge the worst case.
        task: "classification", "multilabel" or "verification". By default, what the model and data imply.
        options: The recipe's options, such as `{"steps": 10}`.
        model: A model to fine-tune. It is not modified.
        new_head: Replace the last layer of the copy of `model`, to predict the classes of `data`.
        architecture: A built-in name, such as "cnn" or "wrn-28-10", or "timm:NAME".
        width: Scales the channel counts of a built-in network.
        front_end: Prepend VOneNet's front end. A dictionary ablates components: `{"noise": False}`.
        resize_mode: "crop", "squash" or "letterbox", as in `load_model`. It is saved with the model.
        classes: The class names of the trained model, in the order of its outputs.
        minutes: The duration of the schedule, as an alternative to `epochs`.
        optimiser: "muon", "adamw" or "sgd".
        augment: "none", "crop", "flip" or "crop-flip", or a function of one float CHW image in [0, 1].
        class_weights: "balanced", one weight per class, or a dictionary by class name or index.
        test: Images for the final audit. By default, `test_images` images of `data` are held out.
        validation_images: The number of images of `data` that are held out to select the checkpoint.
        effort: The effort of the final audit.
        threshold: For the audits of "multilabel" and "verification", as is `false_accept_rate`.
        check_pipeline: Refuse a `model` that other preprocessing or another class order makes more accurate.
        out: The output directory. The same call resumes from it.
        overwrite: Replace the run in `out`.
        time_limit: Seconds after which training is suspended. It requires `out`, and does not
            change the schedule or the final weights.
        callback: Receives a dictionary of numbers after each step, each checkpoint and the final audit.

    Raises:
        InputError: For invalid input. If the loss diverges, its `result` has the best earlier weights.
        TimeLimitError: If `time_limit` suspended training.
    """
    settings = arguments.build_audit_settings(eps, norm, effort, seed, False)
    run_options, device = RunOptions.build(out, overwrite, time_limit, progress), select_device(device)
    if time_limit is not None and not run_options.has_directory:
        raise InputError("`time_limit` needs `out` to resume from: pass `out`, or `minutes` instead.")
    if callback is not None and not callable(callback):
        raise InputError(f"`callback` must be a function of one dictionary, got {callback!r:.80}.")
    task_options = {"threshold": threshold, "false_accept_rate": false_accept_rate}
    schedule_options = {
        "epochs": epochs,
        "minutes": minutes,
        "batch_size": batch_size,
        "learning_rate": learning_rate,
        "weight_decay": weight_decay,
        "optimiser": optimiser,
        "augment": augment,
        "mixed_precision": mixed_precision,
    }
    with torch.inference_mode(False):
        model = resolve_model(model, task=task and select_task(task, None, data)[0])
        task, data = select_task(task, None if new_head else model, data)
        settings = settings.model_copy(update={"task": task})
        config = build_training_config(
            data,
            build_recipe(recipe, options or {}, settings, model is not None),
            settings,
            NetworkRequest(model, architecture, width, dropout, front_end, new_head, resize_mode, classes),
            schedule_options,
            class_weights=class_weights,
            task_options={name: value for name, value in task_options.items() if value is not None},
            test=test,
            validation_images=validation_images,
            test_images=test_images,
            limit=limit,
            size=size,
            check_pipeline=check_pipeline,
        )
        result = TrainingRun(config, device, run_options, callback).execute_training()
    if result.record.diverged is not None:
        raise DivergenceError(result, format_divergence(result.record))
    return result
