"""The model at the start of training: a new network, or a copy of the user's."""

from dataclasses import replace

from torch import Tensor, nn

from brittle.core.errors import InputError
from brittle.core.spec import ModelSpec
from brittle.models.architectures.config import GRAPH, ArchitectureConfig, replace_head
from brittle.models.architectures.smooth_resnet import ToneCurve
from brittle.models.custom_head import get_library_name
from brittle.models.loaded import LoadedModel
from brittle.models.normalisation import Normalisation
from brittle.models.trained import TrainedModel, TrainedModelConfig
from brittle.training.trainable_copy import TrainableCopy


def build_new_model(architecture: ArchitectureConfig, spec: ModelSpec, name: str) -> TrainedModel:
    config = TrainedModelConfig(blueprint=architecture, spec=spec, normalisation=Normalisation())
    return TrainedModel(architecture.build_network(), name, config)


def freeze_tone_curves(model: nn.Module) -> None:
    """Outside L∞, an attack follows the gradient's magnitude, and a curve would learn to mask that."""
    for module in model.modules():
        if isinstance(module, ToneCurve):
            module.requires_grad_(False)


def infer_architecture_config(
    model: LoadedModel, shape: tuple[int, int, int], class_count: int
) -> ArchitectureConfig:
    """Describe how `model`'s network is rebuilt: from its own config, its timm name or an ONNX graph."""
    existing = getattr(model.network, "blueprint", None)
    if isinstance(existing, ArchitectureConfig) and existing.shape == shape:
        return existing.model_copy(update={"classes": existing.classes and class_count})
    timm_name = getattr(model.network, "pretrained_cfg", {}).get("architecture")
    name = f"timm:{timm_name}" if timm_name and get_library_name(model.network) == "timm" else GRAPH
    if name != GRAPH and getattr(model.network, "num_classes", None) == 0:
        class_count = 0
    return ArchitectureConfig(architecture=name, shape=shape, classes=class_count)


def build_fine_tuning_model(
    model: LoadedModel,
    architecture: ArchitectureConfig,
    spec: ModelSpec,
    name: str,
    sample: Tensor,
    new_head: bool,
) -> TrainedModel:
    """Return a float32 copy of `model` on the CPU, with the layers that `architecture` adds."""
    network = TrainableCopy(model.network, sample).get_submodule("network")
    if new_head:
        replace_head(network, sample, lambda head: nn.Linear(head.in_features, architecture.classes))
    existing = getattr(network, "blueprint", None)
    if not existing or not (existing.front_end or existing.fortified or existing.synthesis):
        if architecture.front_end and ":" not in architecture.architecture:
            # On loading, a built-in backbone would be rebuilt for the front end's output shape.
            architecture = architecture.model_copy(update={"architecture": GRAPH})
        network = architecture.build_network(network)
    elif architecture != existing.model_copy(
        update={"classes": architecture.classes, "task": architecture.task}
    ):
        raise InputError("The model already has layers from a recipe and cannot take more: train a new one.")
    # The front end takes unnormalised pixels, and the backbone learns to take the front end's output.
    normalisation = Normalisation() if architecture.front_end else model.normalisation
    spec = replace(spec.with_size(architecture.shape[1:]), channels=architecture.shape[0])
    return TrainedModel(
        network, name, TrainedModelConfig(blueprint=architecture, spec=spec, normalisation=normalisation)
    )
