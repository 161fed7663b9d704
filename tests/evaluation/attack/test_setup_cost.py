"""The checks before an attack take few passes, and the passes of a recorded graph are counted."""

import pytest
import torch
from torch import nn

import brittle
from brittle.attacks.zero_gradient import has_zero_gradient
from brittle.core.batching import Batching
from brittle.core.classifier import Classifier
from brittle.models import prepare_model
from brittle.models.search.graph import SearchGraph

X = torch.rand(8, 1, 16, 16, generator=torch.Generator().manual_seed(0))


def build_network():
    return nn.Sequential(nn.Flatten(), nn.Linear(256, 8), nn.ReLU(), nn.Linear(8, 3))


def test_quick_inspection_takes_eleven_images():
    with prepare_model(build_network(), X, "cpu", quick_check=True) as classifier:
        assert classifier.count_queries() == 11


def test_quick_inspection_detects_a_private_generator():
    network, generator = build_network(), torch.Generator()

    def predict(images):
        return network(images) + 0.01 * torch.randn(len(images), 3, generator=generator)

    with prepare_model(predict, X, "cpu", quick_check=True) as classifier:
        assert classifier.is_stochastic


@pytest.mark.parametrize(("zero_count", "expected_pass_count"), [(0, 1), (7, 8), (8, 8)])
def test_gradient_check_stops_at_a_nonzero_first_gradient(zero_count, expected_pass_count):
    x, batch_sizes = X.clone(), []
    x[:zero_count] = 0

    def compute_logits(images):
        batch_sizes.append(len(images))
        return images.flatten(1)[:, :3].square()

    assert has_zero_gradient(Classifier(compute_logits, 3), x, Batching(8)) == (zero_count == len(x))
    assert sum(batch_sizes) == expected_pass_count


def test_long_attack_counts_the_passes_of_its_graph(monkeypatch, tmp_path):
    module_sizes, graph_sizes = [], []

    def count_images(owner, name, batch_sizes):
        original = getattr(owner, name)

        def call(self, images, *arguments):
            batch_sizes.append(images.shape[0])
            return original(self, images, *arguments)

        monkeypatch.setattr(owner, name, call)

    count_images(nn.Sequential, "forward", module_sizes)
    count_images(SearchGraph, "__call__", graph_sizes)
    result = brittle.attack(build_network(), X, brittle.attacks.PGD(steps=300), 0.001, out=tmp_path)
    assert graph_sizes
    assert result.record.cost.forward == sum(module_sizes) + sum(graph_sizes)
