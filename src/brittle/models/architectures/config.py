"""A serialisable description from which a trained network is rebuilt without executing user code."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Annotated, Literal, Self

import torch
from pydantic import ConfigDict, Field, model_validator
from torch import Tensor, nn

from brittle.core.errors import InputError
from brittle.models.architectures import build_architecture
from brittle.models.architectures.autoencoders import Denoiser, SynthesisClassifier
from brittle.models.architectures.vone import build_front_end
from brittle.models.call_signature import infer_model_call
from brittle.models.errors import wrap_input_error
from brittle.models.frozen_scope import FrozenModelScope
from brittle.models.hubs import require_extra
from brittle.models.logits import infer_logit_conversion
from brittle.schemas.base import Schema

# The architecture of a custom network, whose structure is stored as an ONNX graph.
GRAPH = "graph"
Count = Annotated[int, Field(ge=1, le=2**20)]


class FrontEndConfig(Schema):
    """VOneNet's front end. Setting a flag to False ablates a component. `gabor=False` uses random filters."""

    model_config = ConfigDict(extra="forbid")

    gabor: bool = True
    simple: bool = True
    complex: bool = True
    noise: bool = True
    # By default 512 for images of at least 128 pixels per side, and otherwise 128.
    channels: Annotated[int, Field(ge=2, le=4096)] | None = None

    @model_validator(mode="after")
    def _validate_cells(self) -> Self:
        if not self.simple and not self.complex:
            raise ValueError("it needs simple or complex cells")
        return self


class SynthesisConfig(Schema):
    samples: Count
    steps: Annotated[int, Field(ge=0, le=10_000)]
    binary: bool


class ArchitectureConfig(Schema):
    # A built-in name, timm:NAME or GRAPH.
    architecture: str
    shape: tuple[Count, Count, Count]
    # 0 for a timm encoder without a classifier.
    classes: Annotated[int, Field(ge=0, le=2**20)]
    task: Literal["classification", "multilabel", "verification"] = "classification"
    width: Annotated[float, Field(gt=0, le=64)] = 1.0
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0
    front_end: FrontEndConfig | None = None
    fortified: bool = False
    # If set, it replaces `architecture`.
    synthesis: SynthesisConfig | None = None

    def build_network(self, backbone: nn.Module | None = None, head: nn.Linear | None = None) -> nn.Module:
        """Build the network, around `backbone` if given. `head` is a layer already removed from it."""
        if self.synthesis:
            if backbone is not None or self.front_end:
                raise InputError("The recipe synthesis builds its own network: omit `model` and `front_end`.")
            return SynthesisClassifier(self.shape, self.classes, self.width, **dict(self.synthesis))
        modules: OrderedDict[str, nn.Module] = OrderedDict()
        shape = self.shape
        if self.front_end:
            has_fixed_input = self.architecture == GRAPH or self.architecture.startswith("timm:")
            modules["front_end"], shape = build_front_end(shape, has_fixed_input, **dict(self.front_end))
        modules["backbone"] = backbone = self._build_backbone(shape) if backbone is None else backbone
        if self.fortified:
            if head is None:
                head = replace_head(backbone, torch.zeros(2, *shape), lambda _: nn.Identity())
            modules.update(denoiser=Denoiser(head.in_features), head=head)
        # A backbone without added layers keeps its own state_dict keys.
        return nn.Sequential(modules) if len(modules) > 1 else backbone

    def describe_network(self, source_name: str | None = None) -> str:
        """Return a description for reports. `source_name` names the model that was fine-tuned."""
        if self.synthesis:
            return "A variational autoencoder for each class"
        clauses = [f"A copy of {source_name}" if source_name else self.architecture]
        clauses += [f"at width {self.width:g}"] * (self.width != 1) + [
            f"with dropout {self.dropout:g}"
        ] * bool(self.dropout)
        if self.front_end:
            ablated = [component for component, is_enabled in self.front_end if is_enabled is False]
            clauses.append("behind a V1 front end" + f" without {' or '.join(ablated)}" * bool(ablated))
        return " ".join(clauses) + ", fortified" * self.fortified

    def _build_backbone(self, shape: tuple[int, int, int]) -> nn.Module:
        name = self.architecture.removeprefix("timm:")
        if name == self.architecture:
            return build_architecture(name, shape, self.classes, self.width, self.dropout)
        require_extra("timm", "timm")
        import timm

        # Only names in timm's registry: a name with a prefix would fetch a config from elsewhere.
        if ":" in name or not timm.is_model(name):
            raise InputError(f"timm has no architecture {name!r}: see timm.list_models().")
        options = {"num_classes": self.classes, "in_chans": shape[0], "drop_rate": self.dropout}
        with wrap_input_error(
            f"timm cannot build {name} for these images", "choose another architecture, or pass `size`"
        ):
            if (config := timm.get_pretrained_cfg(name)) and config.fixed_input_size:
                return timm.create_model(name, img_size=shape[1:], **options)
            return timm.create_model(name, **options)


def replace_head(
    network: nn.Module, images: Tensor, build_head: Callable[[nn.Linear], nn.Module]
) -> nn.Linear:
    """Replace the linear layer that outputs the logits by `build_head(layer)`, and return that layer."""
    layers = {path: module for path, module in network.named_modules() if isinstance(module, nn.Linear)}
    outputs: dict[str, Tensor] = {}
    hooks = [
        module.register_forward_hook(lambda _, inputs, output, path=path: outputs.update({path: output}))
        for path, module in layers.items()
    ]
    with torch.no_grad():
        call = infer_model_call(network.eval(), images, FrozenModelScope(images.device))
        compute_logits = infer_logit_conversion(call, images, None)(call)
        logits = compute_logits(call.select_batch(images).clone())
        # A single score is padded to two logits.
        logits = logits[:, -call.column_count :]
    for hook in hooks:
        hook.remove()
    path = next((path for path, output in outputs.items() if path and output.equal(logits)), None)
    if path is None:
        raise InputError(
            "The model's last layer cannot be replaced: pass a PyTorch model that ends in an nn.Linear."
        )
    network.set_submodule(path, build_head(layers[path]))
    return layers[path]
