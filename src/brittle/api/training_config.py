"""Validates the arguments of `brittle.train`, applies defaults, and builds the initial model and splits."""

import hashlib
import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeVar

import torch
from pydantic import BaseModel, ValidationError

from brittle.api import arguments
from brittle.api.inputs import SAMPLE_IMAGE_COUNT
from brittle.api.training_data import TrainingData, load_test_data, load_training_data
from brittle.core.draws import fork_rng
from brittle.core.errors import InputError
from brittle.core.norms import NORMS
from brittle.core.options import (
    compute_code_digest,
    find_component,
    get_option_defaults,
    validate_choice,
    validate_integer,
)
from brittle.core.spec import ModelSpec, ResizeMode
from brittle.core.threat import LpBall
from brittle.models import get_model_spec, load_model
from brittle.models.architectures.config import ArchitectureConfig, FrontEndConfig
from brittle.models.class_names import Classes, parse_class_names
from brittle.models.loaded import LoadedModel
from brittle.models.pipeline_options import PipelineOptions
from brittle.models.trained import OUTPUT_CONVERTERS, TrainedModel
from brittle.runtime.task import get_versions
from brittle.schemas.audit import AuditSettings
from brittle.schemas.training import TrainingSchedule
from brittle.training.augmentation import Augmentation, apply_augmentation
from brittle.training.class_weights import ClassWeights, parse_class_weights
from brittle.training.initial_model import (
    build_fine_tuning_model,
    build_new_model,
    freeze_tone_curves,
    infer_architecture_config,
)
from brittle.training.logit_adapter import LogitAdapter
from brittle.training.partitioned_threat import PartitionedThreat
from brittle.training.recipes import DEFAULT_RECIPES, RECIPES, Adversarial, Fast, Recipe
from brittle.training.splits import DataSplits, split_dataset

DEFAULT_ARCHITECTURE = "smooth-resnet"
DEFAULT_EPOCHS, DEFAULT_FINE_TUNING_EPOCHS = 10, 3
# For small data, the default number of epochs is increased to give this many steps.
MIN_DEFAULT_STEPS = 200
# A short run learns more from many small steps, so its batch size is reduced to give this many.
TARGET_STEPS, MIN_REDUCED_BATCH_SIZE = 250, 64
NEW_MODEL_DEFAULTS = {"optimiser": "muon", "learning_rate": 8e-3, "batch_size": 256, "augment": "crop"}
FINE_TUNING_DEFAULTS = {"optimiser": "adamw", "learning_rate": 1e-3, "batch_size": 64}
# Pretrained features survive a slow increase of the radius better.
FINE_TUNING_RAMP = 0.5
# One attack step is too weak on a pretrained network, which starts out far from linear within `eps`.
MIN_FINE_TUNING_STEPS = 2
# An encoder has to stay close to its initial embeddings.
VERIFICATION_LEARNING_RATE = 1e-4
SGD_LEARNING_RATE = 0.1
# With the crops, this keeps a new network from memorising its training images within a few epochs.
MUON_WEIGHT_DECAY = 0.15
AUGMENTATION_SAMPLE_COUNT = 32

SchemaT = TypeVar("SchemaT", bound=BaseModel)


@dataclass(frozen=True)
class NetworkRequest:
    """The arguments of `brittle.train` that select the network."""

    model: Any
    architecture: str | None
    width: float | None
    dropout: float | None
    front_end: bool | Mapping[str, Any]
    new_head: bool
    resize_mode: ResizeMode | None = None
    classes: Classes | None = None


@dataclass(frozen=True)
class TrainingConfig:
    recipe: Recipe
    model: TrainedModel
    # Wraps `model` for the recipes.
    logit_model: LogitAdapter
    # The model that is fine-tuned, unless its head is replaced. It is audited for comparison.
    original_model: LoadedModel | None
    data: TrainingData
    splits: DataSplits
    schedule: TrainingSchedule
    augmentation: Augmentation | None
    settings: AuditSettings
    # Keywords of `brittle.audit` for the task.
    task_options: Mapping[str, Any]
    # For fine-tuning: the name of the user's model, and a digest of its initial weights and operations.
    source_model_name: str | None
    weights_digest: str

    @property
    def recipe_name(self) -> str:
        return _get_recipe_name(type(self.recipe))

    @cached_property
    def identity(self) -> str:
        """A digest of the initial weights, the images of each split and every setting."""
        augmented = []
        if self.augmentation:
            # Its outputs identify any callable. This also validates it before a file is written.
            with fork_rng():
                sample = self.data.images.read_images(0, AUGMENTATION_SAMPLE_COUNT)
                augmented.append(apply_augmentation(self.augmentation, sample))
        inputs = (
            *(get_versions()["brittle"], self.recipe, self.schedule, self.settings, self.model.config),
            *(self.data.images.compute_fingerprint(), self.splits.test.cache.images.compute_fingerprint()),
            *(self.splits.sizes, self.weights_digest, compute_code_digest(type(self.recipe))),
            *(self.task_options, _compute_digest(augmented)),
        )
        # A default `repr` contains a memory address, which differs between processes.
        return hashlib.sha256(re.sub(r" at 0x\w+", "", repr(inputs)).encode()).hexdigest()[:16]


def get_recipe_options(recipe_class: Any) -> dict[str, Any]:
    """Return the default of each option of `recipe_class`."""
    return {name: default for name, default in get_option_defaults(recipe_class).items() if name != "threat"}


def build_recipe(
    recipe: str | Recipe | type[Recipe] | None,
    options: Mapping[str, Any],
    settings: AuditSettings,
    is_fine_tuning: bool,
) -> Recipe:
    for budget in settings.budgets:
        if len(budget.eps) > 1 or not budget.eps[0]:
            raise InputError(f"`eps` must be one radius above zero per norm for training, got {budget.eps}.")
    recipe_class = type(recipe) if isinstance(recipe, Recipe) else find_recipe_class(recipe, settings.task)
    name, defaults = _get_recipe_name(recipe_class), get_recipe_options(recipe_class)
    if settings.task not in recipe_class.tasks:
        raise InputError(
            f"The recipe {name} does not support the task {settings.task!r}: omit `recipe`, "
            f"or pass `task='{recipe_class.tasks[0]}'`."
        )
    if isinstance(recipe, Recipe):
        if options:
            raise InputError("`recipe` is already an instance: pass its options to its constructor.")
        return recipe
    for option in options:
        validate_choice(f"{name} option", option, defaults)
    if settings.task == "multilabel" and issubclass(recipe_class, Fast):
        # A rare label starts out wrong wherever it is present, and triage would keep ignoring it.
        options = {"triage": 0.0, **options}
    if is_fine_tuning and defaults.get("ramp") == Adversarial.ramp:
        options = {"ramp": FINE_TUNING_RAMP, **options}
    if "threat" in get_option_defaults(recipe_class):
        balls = tuple(LpBall(NORMS[budget.norm], budget.eps[0]) for budget in settings.budgets)
        options = {**options, "threat": PartitionedThreat(balls) if len(balls) > 1 else balls[0]}
    built = recipe_class(**options)
    if is_fine_tuning and isinstance(built, Fast) and not {"steps", "noise"} & set(options):
        return replace(built, steps=max(built.steps, MIN_FINE_TUNING_STEPS))
    return built


def find_recipe_class(recipe: str | type[Recipe] | None, task: str) -> type[Recipe]:
    if isinstance(recipe, type) and issubclass(recipe, Recipe):
        return recipe
    return find_component(RECIPES, DEFAULT_RECIPES[task] if recipe is None else recipe, "recipe")


def _get_recipe_name(recipe_class: type) -> str:
    return next((name for name, listed in RECIPES.items() if listed is recipe_class), recipe_class.__name__)


def build_training_config(
    data: Any,
    recipe: Recipe,
    settings: AuditSettings,
    request: NetworkRequest,
    schedule_options: Mapping[str, Any],
    *,
    class_weights: ClassWeights | None,
    task_options: Mapping[str, Any],
    test: Any,
    validation_images: int | None,
    test_images: int | None,
    limit: int | None,
    size: Any,
    check_pipeline: bool,
) -> TrainingConfig:
    """`schedule_options` are fields of `TrainingSchedule`, with None for a default, or an `Augmentation`."""
    recipe_name, seed, task = _get_recipe_name(type(recipe)), settings.seed, settings.task
    augmentation = schedule_options["augment"] if callable(schedule_options["augment"]) else None
    if augmentation:
        schedule_options = {**schedule_options, "augment": "custom"}
    elif schedule_options["augment"] is not None:
        validate_choice("`augment`", schedule_options["augment"], ["none", "crop", "flip", "crop-flip"])
    _validate_task_options(task, request, class_weights, task_options)
    if schedule_options["epochs"] is not None and schedule_options["minutes"] is not None:
        raise InputError("`epochs` and `minutes` are mutually exclusive: pass only one.")
    _validate_schema(TrainingSchedule, **schedule_options)
    for name, count in {
        "limit": limit,
        "validation_images": validation_images,
        "test_images": test_images,
    }.items():
        if count is not None:
            validate_integer(name, count, 1)
    source_model = _load_source_model(request, task)
    spec = get_model_spec(source_model) if source_model else ModelSpec()
    original_model = None if request.new_head else source_model
    if not original_model:
        spec = replace(spec, class_names=None, wordnet_ids=None, has_custom_classes=False)
        names = None if request.classes is None else parse_class_names(request.classes)
        spec = PipelineOptions(class_names=names, resize_mode=request.resize_mode).update_spec(spec)
    if size is not None:
        spec = spec.with_size(arguments.parse_image_size(size))
    loaded = load_training_data(
        task, data, spec, original_model, limit=limit, size=size, seed=seed, check_pipeline=check_pipeline
    )
    images, class_count = loaded.images, loaded.class_count
    arguments.validate_radii(settings.budgets, images.shape)
    spec = replace(
        spec.with_size(images.shape[1:]),
        channels=images.shape[0],
        class_names=tuple(loaded.class_names or ()) or None,
    )
    test_data = None if test is None else load_test_data(task, test, loaded, spec, test_images, seed)
    splits = split_dataset(
        (images, loaded.labels), test_data, validation_images, test_images, seed, task == "verification"
    )
    if class_weights is not None:
        weights = parse_class_weights(class_weights, loaded.list_label_names(), splits.training.labels)
        schedule_options = {**schedule_options, "class_weights": weights}
    sample = images.read_images(0, SAMPLE_IMAGE_COUNT)
    with fork_rng(seed=seed):
        architecture = recipe.adapt_architecture(
            _build_architecture_config(request, source_model, images.shape, class_count)
        ).model_copy(update={"task": task})
        if source_model:
            name = f"{recipe_name}-{source_model.name}"
            model = build_fine_tuning_model(source_model, architecture, spec, name, sample, request.new_head)
        else:
            name = recipe_name if architecture.synthesis else f"{recipe_name}-{architecture.architecture}"
            model = build_new_model(architecture, spec, name)
        if not (isinstance(recipe, Adversarial) and recipe.is_adversarial and recipe.linf_ball):
            freeze_tone_curves(model)
        logit_model = LogitAdapter(model, sample, OUTPUT_CONVERTERS.get(task), loaded.output_indices)
    if task == "verification" and schedule_options["learning_rate"] is None:
        schedule_options = {**schedule_options, "learning_rate": VERIFICATION_LEARNING_RATE}
    schedule = _build_schedule(schedule_options, len(splits.training), bool(source_model), seed)
    digest = _compute_digest(model.state_dict().values()) + loaded.model_fingerprint if source_model else ""
    return TrainingConfig(
        recipe, model, logit_model, original_model, loaded, splits, schedule, augmentation, settings,
        task_options, source_model.name if source_model else None, digest,
    )  # fmt: skip


def _validate_task_options(
    task: str, request: NetworkRequest, class_weights: ClassWeights | None, task_options: Mapping[str, Any]
) -> None:
    if task == "classification" and task_options:
        raise InputError(
            f"`{next(iter(task_options))}` does not apply to classification: omit it, or pass `task`."
        )
    if task != "verification":
        return
    if request.model is None or request.new_head or request.front_end is not False:
        raise InputError(
            "`task='verification'` fine-tunes an encoder: pass `model`, without `new_head` or `front_end`."
        )
    if class_weights is not None:
        raise InputError("`task='verification'` does not train on labels: omit `class_weights`.")


def _compute_digest(tensors: Iterable[torch.Tensor]) -> str:
    digest = hashlib.sha256()
    for values in tensors:
        digest.update(values.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _load_source_model(request: NetworkRequest, task: str) -> LoadedModel | None:
    if request.model is None:
        if request.new_head:
            raise InputError("`new_head=True` applies only to fine-tuning: also pass `model`.")
        return None
    if (request.architecture, request.width, request.dropout) != (None, None, None):
        raise InputError(
            "`architecture`, `width` and `dropout` describe a new network: omit them or `model`."
        )
    model = request.model
    if not isinstance(model, LoadedModel) or request.resize_mode or request.classes is not None:
        classes = None if request.new_head else request.classes
        model = load_model(model, resize_mode=request.resize_mode, classes=classes, task=task)
    if not isinstance(model, LoadedModel):
        raise InputError("A guarded model cannot be trained: train the classifier, and then guard it.")
    return model


def _build_architecture_config(
    request: NetworkRequest, source_model: LoadedModel | None, shape: tuple[int, int, int], class_count: int
) -> ArchitectureConfig:
    if source_model:
        architecture = infer_architecture_config(source_model, shape, class_count)
        if request.new_head:
            architecture = architecture.model_copy(update={"classes": class_count})
    else:
        architecture = _validate_schema(
            ArchitectureConfig,
            architecture=request.architecture or DEFAULT_ARCHITECTURE,
            shape=shape,
            classes=class_count,
            width=request.width,
            dropout=request.dropout,
        )
    if request.front_end is False:
        return architecture
    front_end = _validate_schema(FrontEndConfig, **({} if request.front_end is True else request.front_end))
    return architecture.model_copy(update={"front_end": front_end})


def _build_schedule(
    options: Mapping[str, Any], image_count: int, is_fine_tuning: bool, seed: int
) -> TrainingSchedule:
    configured = {name: value for name, value in options.items() if value is not None}
    values: dict[str, Any] = (FINE_TUNING_DEFAULTS if is_fine_tuning else NEW_MODEL_DEFAULTS) | {"seed": seed}
    values["batch_size"] = max(2, min(values["batch_size"], image_count // 4))
    if configured.get("optimiser") == "sgd":
        values["learning_rate"] = SGD_LEARNING_RATE / (10 if is_fine_tuning else 1)
    if configured.get("optimiser", values["optimiser"]) == "muon" and not is_fine_tuning:
        values["weight_decay"] = MUON_WEIGHT_DECAY
    if "epochs" in configured:
        reduced_size = max(MIN_REDUCED_BATCH_SIZE, int(configured["epochs"] * image_count / TARGET_STEPS))
        values["batch_size"] = min(values["batch_size"], reduced_size)
    values |= configured
    if "epochs" not in values and "minutes" not in values:
        min_epochs = math.ceil(MIN_DEFAULT_STEPS * values["batch_size"] / image_count)
        values["epochs"] = max(DEFAULT_FINE_TUNING_EPOCHS if is_fine_tuning else DEFAULT_EPOCHS, min_epochs)
    return TrainingSchedule(**values)


def _validate_schema(schema: type[SchemaT], **values: Any) -> SchemaT:
    """Build `schema` from the `values` that are not None, and report its first error as `InputError`."""
    try:
        return schema(**{name: value for name, value in values.items() if value is not None})
    except ValidationError as error:
        first = error.errors()[0]
        cause = f"`{first['loc'][0]}` is {first['input']!r}" if first["loc"] else "`front_end` is invalid"
        raise InputError(f"{cause}: {first['msg'][0].lower()}{first['msg'][1:]}.") from None
