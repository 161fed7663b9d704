"""`load_model`: from a model source to a module that takes images in [0, 1]."""

import re
import sys
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from functools import partial
from os import PathLike, fspath
from pathlib import Path
from typing import Any

import torch
from torch import nn

from brittle.core.draws import fork_rng
from brittle.core.errors import InputError
from brittle.core.spec import ChannelOrder, Layout, ModelSpec, ResizeMode
from brittle.models import factory
from brittle.models.adapters import BlackBoxModel, to_module
from brittle.models.checkpoints import load_serialized_model, read_weights
from brittle.models.class_names import Classes, parse_class_names
from brittle.models.custom_head import get_library_name
from brittle.models.frozen_scope import find_monte_carlo_dropout
from brittle.models.guards import GuardedModel, unwrap_guards
from brittle.models.hubs import PretrainedModel, read_config
from brittle.models.hubs.clip_models import load_clip
from brittle.models.hubs.timm_models import describe_timm, load_timm
from brittle.models.hubs.torchvision_models import load_torchvision
from brittle.models.hubs.transformers_models import describe_transformers, load_transformers
from brittle.models.loaded import LoadedModel, get_model_name
from brittle.models.normalisation import (
    ChannelValues,
    Normalisation,
    parse_normalisation,
)
from brittle.models.pipeline_options import PipelineOptions
from brittle.models.remote import RemoteClassifier, is_url
from brittle.models.weight_selection import Checkpoint
from brittle.models.wrappers import unwrap_module

_HUBS = ("timm", "hf", "torchvision", "clip")
_PYTHON_SOURCE_PATTERN = re.compile(r"(.+\.py|[\w.]+):[^\W\d][\w.]*")
_TORCH_SUFFIXES = (
    ".bin",
    ".ckpt",
    ".jit",
    ".pkl",
    ".pt",
    ".pt2",
    ".pth",
    ".safetensors",
    ".tar",
    ".torchscript",
    ".ts",
    ".zip",
)
_SUPPORTED_SOURCES = (
    "an .onnx file, timm:NAME, hf:NAME, torchvision:NAME, clip:NAME, a model directory, a URL or "
    "file.py:factory"
)


def load_model(
    source: Any,
    *,
    weights: str | PathLike[str] | None = None,
    mean: ChannelValues | None = None,
    std: ChannelValues | None = None,
    input_range: str | Sequence[float] | None = None,
    trust: bool = False,
    gradients: bool = True,
    classes: Classes | None = None,
    prompt: str | None = None,
    resize_mode: ResizeMode | None = None,
    channel_order: ChannelOrder | None = None,
    layout: Layout | None = None,
    fixed_batch_size: int | None = None,
    weights_prefix: str | None = None,
    ema: bool | None = None,
    task: str | None = None,
    name: str | None = None,
) -> nn.Module:
    """Load a classifier as a module that takes float32 NCHW RGB images in [0, 1].

    `source` is an ONNX file, `timm:NAME`, `hf:NAME`, `torchvision:NAME`, `clip:NAME`, a directory saved by
    brittle, timm or transformers, `file.py:factory`, `package.module:factory`, a served model's URL, or a
    model in memory.
    `weights` is a safetensors file or a checkpoint to load into it. If that contains several sets of weights,
    `ema` or `weights_prefix` selects one.

    Images are fitted to the input size by `resize_mode`: "crop", "squash" or "letterbox". Their channels are
    put in `channel_order`, "rgb" or "bgr". Pixels are rescaled to `input_range`, such as "0-255", and then
    normalised by `mean` and `std`. Any of these three replaces the normalisation in the model's config. The
    network is called in `layout`, "nchw" or "nhwc", and with exactly `fixed_batch_size` images if given.

    `classes` names the outputs, in order. `clip:NAME` is a zero-shot classifier of `classes`, each
    substituted for the `{}` in `prompt`.

    `name` titles reports. By default it is the name of the `weights` file, or else of `source`.

    With `task="verification"`, a timm or transformers model is loaded as an encoder, without any classifier.

    `trust` allows files that can run code on loading. With `gradients=False`, an ONNX file runs in ONNX
    Runtime without conversion.
    """
    if is_url(source):
        source = RemoteClassifier(source, classes=classes)
    in_memory = not isinstance(source, str | PathLike)
    if prompt is not None and (in_memory or not fspath(source).startswith("clip:")):
        raise InputError("Only clip:NAME takes `prompt`: omit it for other models.")
    options = PipelineOptions(
        parse_normalisation(mean, std, input_range),
        None if classes is None else parse_class_names(classes),
        resize_mode,
        channel_order,
        layout,
        fixed_batch_size,
    )
    read_checkpoint = partial(Checkpoint.from_content, weights_prefix=weights_prefix, ema=ema)
    # Building a network samples its initial weights, which must not be inference tensors. Download notices
    # and prints in user code go to stderr, because stdout may carry JSON.
    with fork_rng(), torch.inference_mode(False), redirect_stdout(sys.stderr):
        path = None if weights is None else Path(weights).expanduser()
        checkpoint = None if path is None else read_checkpoint(path, read_weights(path, trust))
        if in_memory:
            pretrained = _describe_in_memory_model(source, trust, task)
        elif (path := Path(source).expanduser()).suffix.lower() in _TORCH_SUFFIXES and path.is_file():
            network, content = load_serialized_model(path, trust)
            pretrained = _describe_network(network)
            if checkpoint is None and content is not None:
                checkpoint = read_checkpoint(path, content)
        else:
            pretrained = _load_source(
                fspath(source), checkpoint, trust, gradients, options.class_names, prompt, task
            )
        weights_info = pretrained.weights_info
        if checkpoint is not None:
            if not isinstance(pretrained.network, nn.Module):
                raise InputError(
                    "`weights` can only be loaded into an nn.Module: make the factory return one."
                )
            weights_info = checkpoint.load_into(pretrained.network, options.normalisation is not None)
        elif weights_prefix is not None or ema:
            raise InputError(
                "`weights_prefix` and `ema` select weights in a checkpoint: also pass `weights`."
            )
        # Only the classifier's input is normalised: a guard's `score` takes raw pixels.
        network, guards = unwrap_guards(pretrained.network)
        if guards:
            pretrained = _describe_network(network)
        if not name and weights is not None:
            name = Path(weights).name
        elif not name:
            name = (
                get_model_name(unwrap_guards(source)[0]) if in_memory else _get_display_name(fspath(source))
            )
        model = options.build_model(pretrained, name)
        model.weights_info = weights_info or pretrained.weights_info
    # A model passed in memory keeps its train or eval mode.
    monte_carlo_layers = find_monte_carlo_dropout(model)
    for module in [model] if in_memory else model.modules():
        module.training = module in monte_carlo_layers
    guarded: nn.Module = model
    for guard in reversed(guards):
        guarded = GuardedModel(guarded, guard.score, guard.threshold)
    return guarded


def load_detector(source: str, trust: bool) -> Callable[..., Any]:
    """Load a guard's score function: `file.py:score`, a factory of one, or any model with one output."""
    if not is_python_source(source):
        return load_model(source, trust=trust)
    with fork_rng(), redirect_stdout(sys.stderr):
        return factory.build_from_source(source, may_take_images=True)


def is_python_source(source: str) -> bool:
    """Return whether loading `source` executes the Python code that it names."""
    return source.partition(":")[0] not in _HUBS and _PYTHON_SOURCE_PATTERN.fullmatch(source) is not None


def _load_source(
    source: str,
    checkpoint: Checkpoint | None,
    trust: bool,
    gradients: bool,
    class_names: tuple[str, ...] | None,
    prompt: str | None,
    task: str | None,
) -> PretrainedModel:
    hub, colon, name = source.partition(":")
    if colon and hub in _HUBS:
        if not name:
            raise InputError(f"{source} names no model: write the name after the colon.")
        if hub == "torchvision":
            return load_torchvision(name, checkpoint)
        name = str(Path(name).expanduser()) if name.startswith("~") else name
        if hub == "clip":
            if checkpoint is not None:
                raise InputError(
                    f"{source} includes its weights: omit `weights`, and pass a directory for other ones."
                )
            return load_clip(name, class_names, prompt, trust)
        return load_timm(name, checkpoint, task) if hub == "timm" else load_transformers(name, trust, task)
    if is_python_source(source):
        return _describe_network(factory.build_from_source(source))
    path = Path(source).expanduser()
    if path.is_dir():
        config = read_config(path)
        if config.get("library") == "brittle":
            from brittle.models.trained import load_trained_model

            return _describe_network(load_trained_model(path))
        if "architecture" in config and "model_type" not in config:
            return load_timm(str(path.resolve()), checkpoint, task)
        return load_transformers(str(path), trust, task)
    if not path.is_file():
        raise InputError(f"There is no model at {source}: pass {_SUPPORTED_SOURCES}.")
    return _load_file(path, checkpoint, gradients, task)


def _load_file(
    path: Path, checkpoint: Checkpoint | None, gradients: bool, task: str | None
) -> PretrainedModel:
    suffix = path.suffix.lower()
    if suffix == ".onnx":
        from brittle.models.onnx import load_dense_in_runtime, load_in_runtime, load_onnx

        if checkpoint is not None:
            raise InputError(f"{path} includes its weights: omit `weights`.")
        if not gradients and task not in ("segmentation", "object-detection"):
            return _describe_network(load_in_runtime(path))
        load_network = load_onnx if gradients else load_dense_in_runtime
        return PretrainedModel(*load_network(path), Normalisation(), fixed_size=True)
    if suffix == ".py":
        raise InputError(f"{path} names no factory: add the function's name, as in {path}:factory.")
    raise InputError(f"{path} is not a supported model format: pass {_SUPPORTED_SOURCES}.")


def _describe_network(network: Any) -> PretrainedModel:
    if isinstance(model := unwrap_module(network), LoadedModel):
        return PretrainedModel(
            model.network, model.spec, model.normalisation, model.fixed_size, model.weights_info
        )
    if isinstance(module := to_module(network), BlackBoxModel):
        return PretrainedModel(module, module.spec, Normalisation(), fixed_size=True)
    if not callable(network):
        raise InputError(
            f"A {type(network).__name__} is not a model: pass a module, a function, {_SUPPORTED_SOURCES}."
        )
    return PretrainedModel(network, ModelSpec(), Normalisation())


def _describe_in_memory_model(model: Any, trust: bool, task: str | None) -> PretrainedModel:
    """Describe `model` from its timm or transformers config, if it has one."""
    network = unwrap_module(model)
    if get_library_name(network) == "timm" and hasattr(network, "pretrained_cfg"):
        return describe_timm(network, task)
    if get_library_name(network) == "transformers":
        return describe_transformers(network, trust)
    return _describe_network(model)


def _get_display_name(source: str) -> str:
    """Return `source` without local directories, because reports are shared."""
    hub, _, name = source.partition(":")
    if hub in _HUBS and name:
        return Path(name).absolute().name if Path(name).is_dir() else source
    return Path(source).absolute().name
