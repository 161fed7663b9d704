"""Translation of PyTorch's ATen operations into affine nodes and activations.

A rule takes the builder and the operation's arguments. For arguments that it cannot express, it raises
NotImplementedError with a phrase that follows the operation's name in the error message.
"""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_leaves

from brittle.certifying.builder import NetworkBuilder, Operand, TracedTensor
from brittle.certifying.linear_maps import Pair

aten = torch.ops.aten
Ints = Sequence[int]

# These only rearrange entries, so applying them to the entries' indices translates them completely.
INDEXING_OPERATIONS = """
    _unsafe_view expand flip index index_select permute pixel_shuffle pixel_unshuffle repeat
    reflection_pad2d replication_pad2d roll select slice split split_with_sizes squeeze t transpose unbind
    unfold unsqueeze view
"""
COPY_OPERATIONS = "_to_copy alias clone detach lift_fresh"


def _require_constant(operand: Any) -> Any:
    if isinstance(operand, TracedTensor):
        raise NotImplementedError("with a second operand that depends on the input")
    return operand


def _to_pair(values: Ints) -> Pair:
    return values[0], values[-1]


def _translate_indexing(
    name: str, builder: NetworkBuilder, x: TracedTensor, *args: Any
) -> TracedTensor | list[TracedTensor]:
    if not isinstance(x, TracedTensor) or any(
        isinstance(part, TracedTensor) for arg in args if isinstance(arg, list) for part in arg
    ):
        raise NotImplementedError("at indices that depend on the input")
    result = getattr(aten, name)(x.indices.contiguous(), *map(_require_constant, args))
    return [x.with_indices(part) for part in result] if isinstance(result, list) else x.with_indices(result)


def _translate_overwrite(name: str, builder: NetworkBuilder, x: Operand, *args: Any) -> TracedTensor:
    """Translate an operation that replaces fixed entries of `x` by constants, as a class mask does."""
    if not isinstance(x, TracedTensor) or any(isinstance(leaf, TracedTensor) for leaf in tree_leaves(args)):
        raise NotImplementedError("with indices or values that depend on the input")
    if name == "index_put" and any(args[2:]):
        raise NotImplementedError("with accumulation")
    constants = getattr(aten, name)(x.indices.new_full(x.shape, torch.nan, dtype=torch.float32), *args)
    is_kept = constants.isnan()
    return builder.add_weighted_sum((x, is_kept), (constants.masked_fill(is_kept, 0), 1))


def _translate_where(builder: NetworkBuilder, condition: Tensor, x: Operand, other: Operand) -> TracedTensor:
    terms = [
        (operand, mask) if isinstance(operand, TracedTensor) else (torch.where(mask, operand, 0), 1)
        for operand, mask in ((x, condition), (other, ~_require_constant(condition)))
    ]
    return builder.add_weighted_sum(*terms)


def _translate_mul(builder: NetworkBuilder, x: Operand, other: Operand) -> TracedTensor:
    if isinstance(x, TracedTensor) and isinstance(other, TracedTensor):
        # ONNX has no SiLU before opset 24, so exporters write it as this product.
        for value, gate in ((x, other), (other, x)):
            if builder.is_sigmoid_of(gate, value):
                return builder.add_smooth(value, "silu")
    return _translate_scaling(builder, x, other)


def _translate_scaling(builder: NetworkBuilder, x: Operand, other: Operand) -> TracedTensor:
    value, factor = (x, other) if isinstance(x, TracedTensor) else (other, x)
    return builder.add_weighted_sum((value, _require_constant(factor)))


def _translate_div(
    builder: NetworkBuilder, x: Operand, other: Operand, rounding_mode: str | None = None
) -> TracedTensor:
    if rounding_mode:
        raise NotImplementedError("with rounding")
    return builder.add_weighted_sum((x, 1 / torch.as_tensor(_require_constant(other), dtype=torch.float32)))


def _translate_mm(builder: NetworkBuilder, x: TracedTensor, weight: Tensor) -> TracedTensor:
    return builder.add_dense(x, _require_constant(weight).T)


def _translate_addmm(
    builder: NetworkBuilder, bias: Tensor, x: TracedTensor, weight: Tensor, beta: float = 1, alpha: float = 1
) -> TracedTensor:
    return builder.add_dense(x, _require_constant(weight).T * alpha, _require_constant(bias) * beta)


def _translate_convolution(
    builder: NetworkBuilder,
    x: TracedTensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    transposed: bool,
    _: Ints,
    groups: int,
    *__: bool,
) -> TracedTensor:
    if transposed or _require_constant(weight).ndim > 4:
        raise NotImplementedError("that is transposed" if transposed else "in three dimensions")
    if weight.ndim == 4:
        return builder.add_convolution(
            x,
            weight,
            _require_constant(bias),
            _to_pair(stride),
            _to_pair(padding),
            _to_pair(dilation),
            groups,
        )
    row, settings = (
        x.with_indices(x.indices.unsqueeze(2)),
        ((1, stride[0]), (0, padding[0]), (1, dilation[0])),
    )
    result = builder.add_convolution(row, weight.unsqueeze(2), _require_constant(bias), *settings, groups)
    return result.with_indices(result.indices.squeeze(2))


def _translate_batch_norm(
    builder: NetworkBuilder,
    x: TracedTensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor,
    variance: Tensor,
    training: bool,
    _: float,
    eps: float,
) -> TracedTensor:
    if training:
        raise NotImplementedError("with the statistics of the batch")
    shape = (-1, *[1] * (len(x.shape) - 2))
    factor = (_require_constant(variance) + eps).rsqrt() * (
        1 if weight is None else _require_constant(weight)
    )
    # Two nodes, so that the rounding margin accounts for the cancellation of a large mean.
    centred = builder.add_weighted_sum((x, 1), (_require_constant(mean).view(shape), -1))
    return builder.add_weighted_sum(
        (centred, factor.view(shape)), (0 if bias is None else _require_constant(bias).view(shape), 1)
    )


def _translate_leaky_relu(
    builder: NetworkBuilder, x: TracedTensor, slope: Tensor | float = 0.01
) -> TracedTensor:
    return builder.add_weighted_sum((builder.add_relu(x), 1 - _require_constant(slope)), (x, slope))


def _translate_softplus(
    builder: NetworkBuilder, x: TracedTensor, beta: float = 1, threshold: float = 20
) -> TracedTensor:
    # The function jumps to the identity at `threshold`. From 20, the jump is below the rounding margin.
    if threshold < 20:
        raise NotImplementedError("with a threshold below 20")
    return builder.add_weighted_sum(
        (builder.add_smooth(builder.add_weighted_sum((x, beta)), "softplus"), 1 / beta)
    )


def _translate_elu(
    builder: NetworkBuilder, x: TracedTensor, alpha: float = 1, scale: float = 1, input_scale: float = 1
) -> TracedTensor:
    if input_scale <= 0:
        raise NotImplementedError("with a negative input scale")
    terms = [(builder.add_smooth(builder.add_weighted_sum((x, input_scale)), "elu"), scale * alpha)]
    # A ReLU supplies the kink at zero, which SELU has.
    if kink := 1 - alpha * input_scale:
        terms.append((builder.add_relu(x), scale * kink))
    return builder.add_weighted_sum(*terms)


def _translate_clamp(
    builder: NetworkBuilder, x: TracedTensor, low: Operand | None = None, high: Operand | None = None
) -> TracedTensor:
    x = x if low is None else builder.add_maximum(x, low)
    return x if high is None else builder.add_minimum(x, high)


def _translate_sum(
    builder: NetworkBuilder,
    x: TracedTensor,
    axes: Ints | None = None,
    keepdim: bool = False,
    dtype: Any = None,
) -> TracedTensor:
    axes = sorted(axis % len(x.shape) for axis in axes or range(len(x.shape)))
    total = builder.add_gather(x.node, _merge_axes(x.indices, axes))
    return _restore_axes(total, x, axes) if keepdim else total


def _translate_mean(
    builder: NetworkBuilder,
    x: TracedTensor,
    axes: Ints | None = None,
    keepdim: bool = False,
    dtype: Any = None,
) -> TracedTensor:
    total = _translate_sum(builder, x, axes, keepdim)
    return builder.add_weighted_sum((total, total.indices.numel() / x.indices.numel()))


def _translate_amax(
    builder: NetworkBuilder, x: TracedTensor, axes: Ints = (), keepdim: bool = False
) -> TracedTensor:
    axes = sorted(axis % len(x.shape) for axis in axes or range(len(x.shape)))
    maximum = _reduce_maximum(builder, x.with_indices(_merge_axes(x.indices, axes)))
    return _restore_axes(maximum, x, axes) if keepdim else maximum


def _merge_axes(indices: Tensor, axes: list[int]) -> Tensor:
    """Move `axes` to the end and flatten them into one."""
    return indices.movedim(axes, list(range(-len(axes), 0))).flatten(-len(axes))


def _restore_axes(reduced: TracedTensor, x: TracedTensor, axes: Ints) -> TracedTensor:
    return reduced.with_indices(
        reduced.indices.reshape([1 if axis in axes else size for axis, size in enumerate(x.shape)])
    )


def _reduce_maximum(builder: NetworkBuilder, x: TracedTensor) -> TracedTensor:
    """Return the maximum along the last axis, by repeated pairwise maxima of its halves."""
    while (count := x.shape[-1]) > 1:
        half = (count + 1) // 2
        x = builder.add_maximum(x.with_indices(x.indices[..., :half]), x.with_indices(x.indices[..., -half:]))
    return x.with_indices(x.indices[..., 0])


def _translate_max_pool(
    builder: NetworkBuilder,
    x: TracedTensor,
    kernel: Ints,
    stride: Ints = (),
    padding: Ints = (0,),
    dilation: Ints = (1,),
    ceil_mode: bool = False,
) -> TracedTensor:
    kernel, stride, padding, dilation = map(_to_pair, (kernel, stride or kernel, padding, dilation))
    channels, device = x.shape[1], x.indices.device
    if not any(padding) and not ceil_mode:
        # Use convolutions that each select one entry, because bounds through them stay local.
        for axis in (1, 0):
            size, step = ((1, kernel[1]), (1, stride[1])) if axis else ((kernel[0], 1), (stride[0], 1))
            selectors = (
                torch.eye(kernel[axis], device=device).view(-1, 1, 1, *size).expand(-1, channels, -1, -1, -1)
            )
            entries = [
                builder.add_convolution(x, selector, None, step, (0, 0), dilation, channels)
                for selector in selectors
            ]
            x = reduce(builder.add_maximum, entries)
        return x
    height, width = F.max_pool2d(x.indices.float(), kernel, stride, padding, dilation, ceil_mode).shape[-2:]
    indices = F.pad(
        x.indices, (padding[1], padding[1] + stride[1], padding[0], padding[0] + stride[0]), value=-1
    )
    for axis in (0, 1):
        indices = indices.unfold(2 + axis, (kernel[axis] - 1) * dilation[axis] + 1, stride[axis])
    indices = indices[:, :, :height, :width, :: dilation[0], :: dilation[1]].flatten(-2)
    # Padding is replaced by another entry of the same window, which leaves the maximum unchanged.
    return _reduce_maximum(
        builder, x.with_indices(indices.where(indices >= 0, indices.amax(-1, keepdim=True)))
    )


def _translate_avg_pool(
    builder: NetworkBuilder,
    x: TracedTensor,
    kernel: Ints,
    stride: Ints = (),
    padding: Ints = (0,),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor: int | None = None,
) -> TracedTensor:
    kernel, stride, padding = map(_to_pair, (kernel, stride or kernel, padding))
    if divisor or (not ceil_mode and (count_include_pad or not any(padding))):
        weight = torch.full((x.shape[1], 1, *kernel), 1 / (divisor or kernel[0] * kernel[1]))
        return builder.add_convolution(x, weight, None, stride, padding, groups=x.shape[1])
    return _translate_resampling(
        "avg_pool2d", builder, x, kernel, stride, padding, ceil_mode, count_include_pad
    )


def _translate_resampling(name: str, builder: NetworkBuilder, x: TracedTensor, *args: Any) -> TracedTensor:
    """Translate a separable weighted mean. Its two matrices are its responses to one-hot rows and columns."""
    height, width = x.shape[-2:]
    rows, columns = (torch.eye(size, device=x.indices.device) for size in (height, width))
    vertical = getattr(aten, name)(rows[:, None, :, None].expand(-1, 1, -1, width), *args)[:, 0]
    horizontal = getattr(aten, name)(columns[:, None, None].expand(-1, 1, height, -1), *args)[:, 0]
    # The first output for an input of ones. It is below 1 if zero padding counts in the mean.
    normalizer = vertical[:, 0, 0].sum()
    x = builder.add_dense(x, horizontal[:, 0].T / normalizer)
    x = builder.add_dense(x.with_indices(x.indices.mT), vertical[:, :, 0].T)
    return x.with_indices(x.indices.mT)


def _translate_pad(builder: NetworkBuilder, x: TracedTensor, padding: Ints, fill: float = 0) -> TracedTensor:
    indices = F.pad(x.indices, list(padding), value=-1)
    padded = builder.add_gather(x.node, indices[..., None])
    return builder.add_weighted_sum((padded, 1), (indices < 0, fill)) if fill else padded


_RESAMPLING_OPERATIONS = """
    _adaptive_avg_pool2d _upsample_bicubic2d_aa _upsample_bilinear2d_aa _upsample_nearest_exact2d
    upsample_bicubic2d upsample_bilinear2d upsample_nearest2d
"""

RULES: dict[str, Callable[..., Any]] = {
    **{name: partial(_translate_indexing, name) for name in INDEXING_OPERATIONS.split()},
    **{name: partial(_translate_overwrite, name) for name in ("index_fill", "index_put", "masked_fill")},
    **dict.fromkeys(COPY_OPERATIONS.split(), lambda builder, x, **_: x),
    **{name: partial(_translate_resampling, name) for name in _RESAMPLING_OPERATIONS.split()},
    **{name: partial(NetworkBuilder.add_smooth, name=name) for name in ("mish", "sigmoid", "silu", "tanh")},
    **dict.fromkeys(("convolution", "_convolution"), _translate_convolution),
    **dict.fromkeys(("native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm"), _translate_batch_norm),
    **dict.fromkeys(("max_pool2d", "max_pool2d_with_indices"), _translate_max_pool),
    "_native_batch_norm_legit_no_training": lambda builder, x, weight, bias, mean, variance, _, eps: (
        _translate_batch_norm(builder, x, weight, bias, mean, variance, False, 0, eps)
    ),
    "_prelu_kernel": _translate_leaky_relu,
    "_reshape_alias": lambda builder, x, shape, _: x.with_indices(x.indices.reshape(shape)),
    "abs": lambda builder, x: builder.add_maximum(x, builder.add_weighted_sum((x, -1))),
    "add": lambda builder, x, other, alpha=1: builder.add_weighted_sum((x, 1), (other, alpha)),
    "addmm": _translate_addmm,
    "amax": _translate_amax,
    "avg_pool2d": _translate_avg_pool,
    "cat": lambda builder, *args: builder.add_concatenation(torch.cat, *args),
    "celu": lambda builder, x, alpha=1: _translate_elu(builder, x, alpha, 1, 1 / alpha),
    "clamp": _translate_clamp,
    "clamp_max": NetworkBuilder.add_minimum,
    "clamp_min": NetworkBuilder.add_maximum,
    "constant_pad_nd": _translate_pad,
    "div": _translate_div,
    "elu": _translate_elu,
    "gelu": lambda builder, x, approximate="none": builder.add_smooth(
        x, "gelu" if approximate == "none" else "gelu_tanh"
    ),
    "hardtanh": lambda builder, x, low=-1, high=1: _translate_clamp(builder, x, low, high),
    "leaky_relu": _translate_leaky_relu,
    "maximum": NetworkBuilder.add_maximum,
    "mean": _translate_mean,
    "minimum": NetworkBuilder.add_minimum,
    "mm": _translate_mm,
    "mul": _translate_mul,
    "neg": lambda builder, x: builder.add_weighted_sum((x, -1)),
    "relu": NetworkBuilder.add_relu,
    "rsub": lambda builder, x, other, alpha=1: builder.add_weighted_sum((x, -alpha), (other, 1)),
    "softplus": _translate_softplus,
    "stack": lambda builder, *args: builder.add_concatenation(torch.stack, *args),
    "sub": lambda builder, x, other, alpha=1: builder.add_weighted_sum((x, 1), (other, -alpha)),
    "sum": _translate_sum,
    "where": _translate_where,
}
