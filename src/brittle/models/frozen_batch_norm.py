"""Detectors' frozen batch norm as `batch_norm` calls, which the search model folds into convolutions."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial

from torch import Tensor, nn
from torch.nn import functional

# These libraries write the layer as elementwise operations. transformers hard-codes this epsilon.
LIBRARIES, DEFAULT_EPSILON = ("timm.", "torchvision.", "transformers."), 1e-5


def find_frozen_batch_norms(modules: Iterable[nn.Module]) -> list[nn.Module]:
    return [
        module
        for module in modules
        if type(module).__name__.endswith("FrozenBatchNorm2d")
        and type(module).__module__.startswith(LIBRARIES)
        and "forward" not in vars(module)
    ]


@contextmanager
def use_batch_norm_function(layers: list[nn.Module]) -> Iterator[None]:
    try:
        for layer in layers:
            vars(layer)["forward"] = partial(_apply_batch_norm, layer)
        yield
    finally:
        for layer in layers:
            vars(layer).pop("forward", None)


def _apply_batch_norm(layer: nn.Module, values: Tensor) -> Tensor:
    mean, variance, weight, bias = map(layer.get_buffer, ("running_mean", "running_var", "weight", "bias"))
    return functional.batch_norm(
        values, mean, variance, weight, bias, eps=getattr(layer, "eps", DEFAULT_EPSILON)
    )
