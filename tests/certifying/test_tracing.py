"""A trace computes what the model does, or the error names the unsupported operation."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from brittle.certifying import Unsupported, builder, output_bounds, trace

X = torch.rand(3, 2, 7, 6, generator=torch.Generator().manual_seed(0))
WEIGHT = torch.randn(3, 2, 3, 3, generator=torch.Generator().manual_seed(1))


def add_in_place(x):
    total = torch.zeros_like(x) + 0.5
    total += x
    return total


def discard_softmax(x):
    x.softmax(1)
    return x


SUPPORTED = {
    "arithmetic": lambda x: 1 - (2 * x - x.flip(2)) / torch.arange(1.0, 7) + -x,
    "broadcast": lambda x: x - x.mean((2, 3), keepdim=True),
    "channels last": lambda x: F.conv2d(x.contiguous(memory_format=torch.channels_last), WEIGHT).flatten(1),
    "clamps": lambda x: x.clamp(0.3, 0.6) + x.clamp(max=0.5) + F.relu6(9 * x - 1),
    "clamp of tiny values": lambda x: F.relu6(1e-8 * x),
    "conv1d": lambda x: F.conv1d(x.flatten(2), WEIGHT[:, :, 0], stride=2, padding=1),
    "crops as a batch": lambda x: F.conv2d(torch.cat([x, x.flip(3)]), WEIGHT).unflatten(0, (2, -1)).sum(0),
    "float64": lambda x: F.conv2d(x.double(), WEIGHT.double()).float(),
    "elu family": lambda x: F.elu(x - 0.5) + F.selu(0.4 - x) + F.celu(x - 0.7, 0.3),
    "gelu": lambda x: F.gelu(4 * x - 2) - F.gelu(2 - 4 * x, approximate="tanh"),
    "silu as a product": lambda x: (y := F.conv2d(x, WEIGHT)).sigmoid() * y + F.silu(y, inplace=True),
    "softplus and mish": lambda x: F.mish(F.softplus(x - 0.5, beta=3) - 0.5),
    "tanh and sigmoid": lambda x: (8 * x - 4).tanh().sigmoid(),
    "global pools": lambda x: F.adaptive_avg_pool2d(x, 1).flatten(1) + x.amax((2, 3)),
    "in place": add_in_place,
    "indexing": lambda x: x[:, [1, 0, 1], 1:-1:2].permute(0, 3, 1, 2).reshape(len(x), -1)[:, 3:],
    "concatenation": lambda x: torch.stack([*torch.cat([x, x.relu(), torch.ones_like(x)], 1).chunk(3, 1)], 2),
    "matrix on the last axis": lambda x: x @ WEIGHT.view(6, 9),
    "max and min": lambda x: torch.maximum(x, x.mT.reshape(x.shape)) - torch.minimum(x[:, :1], x),
    "max pool with a ragged edge": lambda x: F.max_pool2d(x - 1, 3, 2, 1, ceil_mode=True),
    "dilated max pool": lambda x: F.max_pool2d(x, 2, 1, dilation=2),
    "padding": lambda x: F.pad(F.pad(x, (1, 2, 0, 1), "reflect"), (1, -1), value=2) + 1,
    "ragged average pool": lambda x: F.avg_pool2d(x, 2, ceil_mode=True),
    "same padding": lambda x: F.conv2d(x, WEIGHT, padding="same"),
    "resizing": lambda x: F.interpolate(F.interpolate(x, 9, mode="bilinear"), scale_factor=0.5),
    "unused softmax": discard_softmax,
}


@pytest.mark.parametrize("name", SUPPORTED)
def test_supported_operation_is_traced_and_bounded(name):
    model = SUPPORTED[name]
    network = trace(model, X[:1])
    torch.testing.assert_close(network(X), model(X))
    lower, upper = output_bounds(network, X, 0.05)
    for sign in (-1, 1):
        perturbed = model(X + sign * 0.05 * (X - 0.5).sign())
        assert ((lower <= perturbed) & (perturbed <= upper)).all()


def write_to_view(x):
    x = x.clone()
    x[:, 0].relu_()
    return x


def write_to_constant(x):
    result = torch.zeros(x.shape)
    result[:, 0] += x[:, 0]
    return result


def branch_inside_try(x):
    try:
        return -x if x.sum() > 1e3 else x
    except ValueError:
        return x


UNSUPPORTED = {
    "uses hardswish, sin:": lambda x: F.hardswish(x).sin(),
    "uses mul with a second operand": lambda x: x * x,
    "uses div with a second operand": lambda x: torch.ones(1) / (x + 1).sum((1, 2, 3)).view(-1, 1),
    "uses round": lambda x: x + ((x * 7).round() / 7 - x).detach(),
    "uses layer_norm": lambda x: F.layer_norm(x, (6,)),
    "uses uint8 values": lambda x: (x * 255).byte().float(),
    "uses bfloat16 values": lambda x: x.bfloat16().float(),
    "uses gt, sin": lambda x: torch.where(x > 2, 0, x).sin(),
    "uses mul with a second": lambda x: x * x.flip(3).sigmoid(),
    "softplus with a threshold": lambda x: F.softplus(x, threshold=1),
    "uses log_softmax": lambda x: x.flatten(1).log_softmax(1),
    "convolution that is transposed": lambda x: F.conv_transpose2d(x, WEIGHT.transpose(0, 1)),
    "statistics of the batch": lambda x: F.batch_norm(x, None, None, training=True),
    "random numbers": lambda x: x + 1e-9 * torch.randn(x.shape),
    "write in place": write_to_view,
    "write in place to part": write_to_constant,
    r"reads tensor values in Python \(item\)": branch_inside_try,
    r"reads tensor values in Python \(numpy\)": lambda x: x if x.numpy().max() < 2 else -x,
    r"reads tensor values in Python \(tolist\)": lambda x: x if x.flatten().tolist()[0] < 2 else -x,
    r"reads tensor values in Python \(nonzero\)": lambda x: -x if len((x > 2).nonzero()) else x,
    r"reads tensor values in Python \(equal\)": lambda x: x if x.equal(x.relu()) else -x,
    "mixes the inputs of a batch": lambda x: x - x.mean(0),
    "ignores its input": lambda x: torch.ones(len(x), 2),
    "does not return one tensor": lambda x: (x, x),
}


@pytest.mark.parametrize("message", UNSUPPORTED)
def test_unsupported_operation_is_named(message):
    with torch.random.fork_rng(), pytest.raises(Unsupported, match=message):
        trace(UNSUPPORTED[message], X)


def test_order_only_omits_final_log_softmax():
    network = trace(lambda x: x.flatten(1).log_softmax(1).view(len(x), -1), X, order_only=True)
    assert network(X).equal(X.flatten(1))
    with pytest.raises(Unsupported, match="log_softmax"):
        trace(lambda x: -x.flatten(1).log_softmax(1), X, order_only=True)


def test_module_is_traced_in_eval_mode_and_restored():
    model = nn.Sequential(nn.BatchNorm2d(2), nn.Dropout())
    network, before = trace(model, X), X.clone()
    assert model.training
    assert model[0].num_batches_tracked == 0
    expected = model.eval()(X)
    model[0].weight.data.zero_()
    torch.testing.assert_close(network(X), expected)
    assert X.equal(before)


def test_too_large_network_is_rejected(monkeypatch):
    monkeypatch.setattr(builder, "MAX_VALUE_COUNT", 200)
    with pytest.raises(Unsupported, match="uses more than 200 values"):
        trace(lambda x: x.relu().relu(), X)
