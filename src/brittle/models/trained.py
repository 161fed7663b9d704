"""The directory of a model trained by brittle: config.json and model.safetensors, without any code."""

import contextlib
from pathlib import Path
from typing import Literal

import torch
from torch import nn

from brittle.core.draws import fork_rng
from brittle.core.errors import InputError
from brittle.core.files import write_atomically
from brittle.core.spec import ModelSpec
from brittle.models.architectures.config import GRAPH, ArchitectureConfig
from brittle.models.checkpoints import load_weights_into, read_weights, write_weights
from brittle.models.diagnostics import compute_relative_difference, make_test_images
from brittle.models.errors import wrap_input_error
from brittle.models.hubs import read_config
from brittle.models.loaded import LoadedModel
from brittle.models.normalisation import Normalisation
from brittle.models.output_converter import EmbeddingConverter, OutputConverter, SigmoidConverter
from brittle.models.preparation import prepare_model
from brittle.schemas.base import Schema

CONFIG_FILE, WEIGHTS_FILE, BACKBONE_FILE = "config.json", "model.safetensors", "backbone.onnx"
FORMAT_VERSION = 1
# By task, except for classification.
OUTPUT_CONVERTERS: dict[str, OutputConverter] = {
    "multilabel": SigmoidConverter(),
    "verification": EmbeddingConverter(),
}


class TrainedModelConfig(Schema):
    format: Literal[1] = 1
    library: Literal["brittle"] = "brittle"
    blueprint: ArchitectureConfig
    spec: ModelSpec
    normalisation: Normalisation


class TrainedModel(LoadedModel):
    """A model with the `config` from which it can be rebuilt."""

    def __init__(self, network: nn.Module, name: str, config: TrainedModelConfig) -> None:
        super().__init__(network, name, config.spec, config.normalisation, fixed_size=True)
        self.config = config
        # Stored on the network, so that fine-tuning still finds it after `load_model` rewraps the network.
        vars(network)["blueprint"] = config.blueprint


def save_trained_model(model: TrainedModel, directory: Path) -> str | None:
    """Write `model`. If it does not reload with equal outputs, keep its weights and return the reason."""
    write_weights(directory / WEIGHTS_FILE, model.network.state_dict())
    blueprint, reason = model.config.blueprint, None
    # A timm model that was modified after construction no longer matches its name.
    is_timm = blueprint.architecture.startswith("timm:")
    for architecture in [blueprint.architecture, *([GRAPH] if is_timm else [])]:
        try:
            _write_architecture(model, blueprint.model_copy(update={"architecture": architecture}), directory)
            _validate_round_trip(model, directory)
        except InputError as error:
            reason = str(error).replace(str(directory), directory.name)
        else:
            return None
    with contextlib.suppress(FileNotFoundError):
        (directory / BACKBONE_FILE).unlink()
    return reason


def load_trained_model(directory: Path) -> TrainedModel:
    raw_config = read_config(directory)
    if isinstance(raw_config.get("format"), int) and raw_config["format"] > FORMAT_VERSION:
        raise InputError(
            f"{directory} has format {raw_config['format']}, but this version reads {FORMAT_VERSION}: "
            "upgrade brittle."
        )
    with wrap_input_error(f"{directory / CONFIG_FILE} is corrupt", "restore it"):
        config = TrainedModelConfig.model_validate(raw_config)
    if not (directory / WEIGHTS_FILE).is_file():
        raise InputError(f"{directory} has no {WEIGHTS_FILE}: copy the entire directory.")
    state, blueprint = read_weights(directory / WEIGHTS_FILE, trust=False), config.blueprint
    with fork_rng():
        if blueprint.architecture != GRAPH:
            network = blueprint.build_network()
        else:
            backbone = _load_backbone(directory)
            head = (
                nn.Linear(state["head.weight"].shape[1], len(state["head.weight"]), "head.bias" in state)
                if blueprint.fortified
                else None
            )
            network = blueprint.build_network(backbone, head)
            # The graph contains the backbone's weights, under different names.
            added_weights = {
                name: values for name, values in state.items() if not name.startswith("backbone.")
            }
            state = network.state_dict() | ({} if network is backbone else added_weights)
    load_weights_into(network, state, directory / WEIGHTS_FILE)
    return TrainedModel(network, directory.absolute().name, config).eval()


def _load_backbone(directory: Path) -> nn.Module:
    from brittle.models.onnx import load_onnx

    if not (directory / BACKBONE_FILE).is_file():
        raise InputError(
            f"{directory} has weights but no architecture: load them into your own network, "
            f"as file.py:factory with `weights={directory / WEIGHTS_FILE}`."
        )
    return load_onnx(directory / BACKBONE_FILE)[0]


def _write_architecture(model: TrainedModel, blueprint: ArchitectureConfig, directory: Path) -> None:
    with write_atomically(directory / CONFIG_FILE) as file:
        file.write(
            model.config.model_copy(update={"blueprint": blueprint}).model_dump_json(indent=1).encode()
        )
    if blueprint.architecture == GRAPH:
        from brittle.models.onnx.export import export_onnx

        has_added_layers = blueprint.front_end or blueprint.fortified
        backbone = model.network.get_submodule("backbone") if has_added_layers else model.network
        converter = OUTPUT_CONVERTERS.get(blueprint.task, OutputConverter())
        export_onnx(
            LoadedModel(converter.wrap_model(backbone), "", ModelSpec(), Normalisation()),
            blueprint.shape,
            directory / BACKBONE_FILE,
        )


def _validate_round_trip(model: TrainedModel, directory: Path) -> None:
    images, outputs = make_test_images(3, model.config.blueprint.shape), []
    converter = OUTPUT_CONVERTERS.get(model.config.blueprint.task)
    for network in (model, load_trained_model(directory)):
        with (
            prepare_model(network, images, "cpu", quick_check=True, converter=converter) as classifier,
            torch.no_grad(),
            fork_rng(),
        ):
            outputs.append(classifier.compute_logits(images.clone()))
    if compute_relative_difference(*outputs) > 1e-3:
        raise InputError(
            "The model's outputs change after saving and reloading: use its safetensors weights."
        )
