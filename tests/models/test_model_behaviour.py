"""Models as people write them get the plain model's result, or a refusal with the real cause."""

import copy
import math
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import brittle
from brittle.attacks import ATTACKS
from brittle.core.errors import InputError
from brittle.models import prepare_model

X = torch.rand(6, 3, 4, 4, generator=torch.Generator().manual_seed(0))
EPS = 0.04


def build_network(class_count=3):
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(16, class_count)
    network = nn.Sequential(*layers).eval().requires_grad_(False)
    network[-1].weight *= 10
    network[-1].bias -= network(X).mean(0)
    return network


NETWORK, WIDE_NETWORK = build_network(), build_network(64)
DATA = X, NETWORK(X).argmax(1)


class Wrapper(nn.Module):
    """Calls `function(self, images)`. `attributes` become its initial state."""

    def __init__(self, function, **attributes):
        super().__init__()
        self.network, self._function = build_network(), function
        vars(self).update(attributes)
        self.eval()

    def forward(self, images):
        return self._function(self, images)


def compute_gradient(compute_logits):
    leaf = X.clone().requires_grad_()
    return torch.autograd.grad(compute_logits(leaf.clone()).diff()[:, 0].sum(), leaf)[0]


def assert_plain(model, reference=NETWORK):
    with prepare_model(model, X, "cpu") as classifier:
        assert not classifier.is_stochastic
        for batch in (X, X, X[:1], X[2:]):
            torch.testing.assert_close(classifier.compute_logits(batch.clone()), reference(batch))
        torch.testing.assert_close(compute_gradient(classifier.compute_logits), compute_gradient(reference))


def run_attack(model, name, **options):
    attack_type = ATTACKS[name]
    budget = {key: value for key, value in [("queries", 60), ("steps", 8)] if key in vars(attack_type())}
    return brittle.attack(
        model, DATA, attack_type(**budget), None if attack_type.minimises else EPS, **options
    )


@pytest.mark.parametrize("name", ATTACKS)
def test_attack_ignores_masked_logits(name):
    options = {"target": (DATA[1] + 1) % 3} if name == "jsma" else {}
    expected = run_attack(NETWORK, name, **options).distance
    for fill_value in (-math.inf, -1e9):
        actual = run_attack(
            lambda x, value=fill_value: F.pad(NETWORK(x), (0, 2), value=value), name, **options
        )
        torch.testing.assert_close(actual.distance, expected)


@pytest.mark.parametrize("target", [None, (DATA[1] + 1) % 3])
@pytest.mark.parametrize("class_count", [2, 3])
def test_dlr_loss_ignores_masked_logits(class_count, target):
    data, attack = (X, NETWORK(X)[:, :class_count].argmax(1)), brittle.attacks.APGD(steps=5, loss="dlr")
    target = None if target is None else (data[1] + 1) % class_count
    expected, actual = (
        brittle.attack(model, data, attack, 0.1, target=target).distance
        for model in (
            lambda x: NETWORK(x)[:, :class_count],
            lambda x: F.pad(NETWORK(x)[:, :class_count], (0, 3), value=-math.inf),
        )
    )
    torch.testing.assert_close(actual, expected)


def assign_mask(logits, mask, value):
    logits[:, mask] = value
    return logits


@pytest.mark.parametrize("value", [-math.inf, -1e9, torch.finfo().min])
@pytest.mark.parametrize(
    "apply_mask",
    [
        lambda logits, mask, value: logits + torch.zeros(5).masked_fill(mask, value),
        lambda logits, mask, value: logits.masked_fill(mask, value),
        lambda logits, mask, value: torch.where(mask, value, logits).log_softmax(1),
        assign_mask,
    ],
)
def test_certification_ignores_masked_logits(apply_mask, value):
    network, mask = build_network(5), torch.arange(5) >= 3
    data = X, network(X)[:, :3].argmax(1)
    expected = brittle.certify(lambda x: network(x)[:, :3], data, 0.02, method="crown").certified
    actual = brittle.certify(lambda x: apply_mask(network(x), mask, value), data, 0.02, method="crown")
    assert 0 < expected.sum() < len(X)
    assert actual.certified.equal(expected)


def test_masked_logits_do_not_hide_randomness():
    def compute_logits(images):
        return F.pad(NETWORK(images + 0.1 * torch.randn_like(images)), (0, 1), value=-1e9)

    with prepare_model(compute_logits, X, "cpu") as classifier:
        assert classifier.is_stochastic


@pytest.mark.parametrize("name", ["fgsm", "pgd", "momentum", "apgd"])
def test_cross_entropy_attack_is_not_weakened_by_saturation(name):
    # With two classes, the direction of the exact gradient does not depend on the scale.
    network = build_network(2)
    data = X, network(X).argmax(1)
    expected, actual = (
        brittle.attack(model, data, name, 0.06).robust
        for model in (network, lambda x: (1e4 * network(x)).softmax(1))
    )
    assert not expected.all()
    assert actual.equal(expected)


def compute_nan_where_misclassified(images):
    """Return the logits where class 0 is predicted, and NaN elsewhere."""
    logits = NETWORK(images)
    return logits + 0 * (logits[:, :1] - logits.amax(1, keepdim=True) + 1e-6).sqrt()


@pytest.mark.parametrize("name", ["audit", "fgsm", "pgd", "square", "deepfool", "cw", "rays", "hsj"])
def test_nan_within_threat_model_is_rejected(name):
    data = X[DATA[1] == 0], DATA[1][DATA[1] == 0]
    eps = None if name in ("deepfool", "cw", "hsj") else 0.3
    # RayS takes one step for each query.
    attack = brittle.attacks.RayS(queries=200) if name == "rays" else name
    evaluate = brittle.audit if name == "audit" else partial(brittle.attack, attack=attack)
    with pytest.raises(InputError, match="NaN for a perturbed image"):
        evaluate(compute_nan_where_misclassified, data, eps=eps)


def test_nan_outside_threat_model_is_accepted():
    def compute_logits(images):
        return NETWORK(images) + 0 / images.std((1, 2, 3))[:, None].detach()

    assert brittle.audit(compute_logits, DATA, EPS).robust.equal(brittle.audit(NETWORK, DATA, EPS).robust)


def accumulate_attribute(module, images):
    module.total = module.network(images) + getattr(module, "total", 0)
    return module.total


def accumulate_list(module, images):
    module.history.append(module.network(images))
    return sum(module.history)


def accumulate_in_place(module, images):
    logits = module.network(images) + module.offset.clone()
    module.offset += torch.arange(3)
    return logits


@pytest.mark.parametrize(
    ("function", "attributes"),
    [
        (accumulate_attribute, {}),
        (accumulate_attribute, {"total": 0.0}),
        (accumulate_list, {"history": []}),
        (accumulate_in_place, {"offset": torch.zeros(3)}),
    ],
)
def test_state_is_reset_before_each_call(function, attributes):
    model = Wrapper(function, **copy.deepcopy(attributes))
    assert_plain(model)
    torch.testing.assert_close(model(X), NETWORK(X))


def test_state_from_earlier_calls_is_rejected():
    model = Wrapper(accumulate_attribute)
    model(X[:1])
    with pytest.raises(InputError, match="state between calls, and total may"):
        brittle.audit(model, DATA, EPS)


def test_state_outside_modules_is_rejected():
    previous = [0]

    def smooth_over_time(images):
        logits = NETWORK(images)
        logits, previous[0] = logits + previous[0], logits[:1].detach()
        return logits

    with pytest.raises(InputError, match="keeps state between calls"):
        brittle.audit(smooth_over_time, DATA, EPS)


def test_recording_attribute_is_not_reset():
    def record_batch_size(module, images):
        module.batch_sizes.append(len(images))
        return module.network(images)

    model = Wrapper(record_batch_size, batch_sizes=[])
    assert_plain(model)
    assert model.batch_sizes[-5:] == [6, 6, 1, 4, 6]


def test_private_generator_is_not_state():
    def add_noise(module, images):
        module.call_count += 1
        return module.network(images * module.generator.uniform())

    model = Wrapper(add_noise, generator=np.random.default_rng(0), call_count=0)
    with prepare_model(model, X, "cpu") as classifier:
        assert classifier.is_stochastic


@pytest.mark.parametrize("wrap", [lambda model: model, brittle.load_model, lambda model: lambda x: model(x)])
@pytest.mark.parametrize("is_monte_carlo", [False, True])
def test_dropout_stays_active_only_inside_eval_mode(is_monte_carlo, wrap):
    model = nn.Sequential(nn.Sequential(nn.Dropout()), build_network()).train(not is_monte_carlo)
    model[0][0].train()
    with prepare_model(wrap(model), X, "cpu") as classifier:
        assert classifier.is_stochastic == is_monte_carlo


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointed_model_has_plain_result(use_reentrant):
    model = Wrapper(lambda module, x: checkpoint(module.network, x, use_reentrant=use_reentrant))
    assert_plain(model)
    actual, expected = (brittle.audit(network, DATA, EPS) for network in (model, NETWORK))
    assert actual.adversarial.equal(expected.adversarial)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize(
    "compile_model",
    [
        torch.jit.script,
        lambda model: torch.jit.freeze(torch.jit.trace(model, X)),
        lambda model: torch.export.export(model, (X,), dynamic_shapes=[{0: torch.export.Dim.AUTO}]).module(),
    ],
)
def test_saturated_softmax_inside_compiled_model_keeps_gradient(compile_model):
    network = build_network()
    network[-1].weight *= 1024
    network[-1].bias *= 1024
    model = compile_model(nn.Sequential(network, nn.Softmax(1)).eval())
    for _ in range(3):
        model(X.clone().requires_grad_())
    with prepare_model(model, X, "cpu") as classifier:
        torch.testing.assert_close(classifier.compute_logits(X), network(X), atol=1e-2, rtol=1e-4)
        gradient = compute_gradient(classifier.compute_logits)
    torch.testing.assert_close(gradient, compute_gradient(network), atol=1e-2, rtol=1e-4)


@pytest.mark.parametrize("problem_type", ["multi_label_classification", "regression"])
def test_other_problem_type_is_rejected(problem_type):
    config = SimpleNamespace(problem_type=problem_type, num_labels=3)
    model = Wrapper(lambda module, x: module.network(x), config=config)
    with pytest.raises(InputError, match=f"problem_type='{problem_type}'"):
        brittle.audit(model, DATA, EPS, task="classification")
    if problem_type == "regression":
        with pytest.raises(InputError, match="problem_type='regression'"):
            brittle.audit(model, DATA, EPS)
    else:
        assert brittle.audit(model, DATA, EPS).record.settings.task == "multilabel"
    config.problem_type = "single_label_classification"
    assert_plain(model)


def build_headless_network():
    network = build_network(64)
    network.fc = nn.Identity()
    return network


@pytest.mark.parametrize("data", [X, DATA])
@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda x: F.normalize(WIDE_NETWORK(x)), "embedding of 64"),
        (build_headless_network(), "embedding of 64"),
        (lambda x: WIDE_NETWORK(x).relu(), "embedding of 64"),
        (lambda x: {"image_embeds": NETWORK(x)}, "embedding"),
        (nn.Sequential(build_network(8), nn.Sigmoid()), "8 independent sigmoids"),
    ],
)
def test_embeddings_and_sigmoids_are_rejected(model, message, data):
    with pytest.raises(InputError, match=message):
        brittle.audit(model, data, EPS)


@pytest.mark.parametrize("transform", [F.normalize, lambda logits: (logits - 5).sigmoid()])
def test_normalised_and_one_versus_rest_classifiers_are_accepted(transform):
    assert brittle.audit(lambda x: transform(NETWORK(x)), DATA, 0).clean_accuracy == 1


@pytest.mark.parametrize(
    ("model", "hint"),
    [
        (lambda x, task: NETWORK(x), "supplies the missing argument"),
        (lambda x: NETWORK(x.permute(0, 3, 1, 2)), "`layout='nhwc'`"),
        (lambda x: NETWORK(x.reshape(3, 3, 4, 4)), "`fixed_batch_size=3`"),
        (lambda x: NETWORK(x.reshape(8, 3, 4, 4)), "`fixed_batch_size=8`"),
        (lambda x: NETWORK(x.reshape(50, 3, 4, 4)), "`fixed_batch_size=50`"),
        (Wrapper(lambda module, x: module.absent(x)), "fix this AttributeError"),
    ],
)
def test_failing_forward_pass_names_cause(model, hint):
    with pytest.raises(InputError, match=hint):
        brittle.audit(model, DATA, EPS)


@pytest.mark.parametrize("batch_size", [1, 2, 4])
def test_fixed_batch_size_keeps_logits_and_counts_padding(batch_size):
    received_counts = []

    def compute_probabilities(images):
        received_counts.append(len(images))
        return NETWORK(images.reshape(batch_size, 3, 4, 4)).softmax(1)

    model = brittle.load_model(compute_probabilities, fixed_batch_size=batch_size)
    assert_plain(model)
    received_counts.clear()
    with prepare_model(model, X, "cpu") as classifier:
        classifier.compute_logits(X[:5])
        assert classifier.count_queries() == sum(received_counts)
