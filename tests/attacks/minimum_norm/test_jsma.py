import pytest
import torch

from brittle.attacks.minimum_norm.jsma import JSMA, find_most_salient_pair
from brittle.core.batching import Batching
from brittle.core.classifier import Classifier
from brittle.core.criterion import ClassificationCriterion
from brittle.core.distance_probe import DistanceProbe
from brittle.core.norms import NORMS


@pytest.mark.parametrize("correlation", [-0.9, 0.0, 0.9])
def test_most_salient_pair_matches_exhaustive_search(correlation):
    alpha, noise, selector = torch.randn(3, 20, 400, generator=torch.Generator().manual_seed(0))
    beta, free = correlation * alpha + (1 - correlation**2) ** 0.5 * noise, selector > -1
    alpha_sums, beta_sums = ((values[:, :, None] + values[:, None]).clamp(min=0) for values in (alpha, beta))
    expected = (alpha_sums * beta_sums * (free[:, :, None] & free[:, None])).triu(1).flatten(1).argmax(1)
    assert torch.equal(
        find_most_salient_pair(alpha, beta, free).sort().values,
        torch.stack([expected // 400, expected % 400], 1),
    )


def test_largest_sum_is_selected_when_no_pair_qualifies():
    alpha = torch.tensor([[1.0, 5.0, -2.0, 4.0]])
    assert sorted(find_most_salient_pair(alpha, 0 * alpha, alpha < 9)[0].tolist()) == [1, 3]


@pytest.mark.parametrize(("direction", "start"), [("up", 0.0), ("down", 1.0)])
@pytest.mark.parametrize("weighted", [True, False])
@pytest.mark.parametrize(("fraction", "distance"), [(1, 4), (0.25, float("inf"))])
def test_jsma_changes_fewest_pairs_within_max_fraction(direction, start, weighted, fraction, distance):
    weights = torch.tensor([1.0, 6, 2, 7, 0, 5, 3, 4])

    def logits(images):
        # The 2 largest weights sum to 13, and the 4 largest to 22.
        score = (images.flatten(1) - start) @ weights * (1 - 2 * start) - 20
        return torch.stack([-score, score], 1)

    x, label = torch.full((1, 2, 2, 2), start), torch.tensor([0])
    probe = DistanceProbe(
        Classifier(logits, 2), NORMS["l0"], ClassificationCriterion(label, label + 1), x, label, Batching(1)
    )
    probe.run_attack(
        JSMA(direction=direction, share=fraction, weighted=weighted),
        probe.make_rows(probe.get_unbroken_indices()),
    )
    assert probe.distance.item() == distance


def test_jsma_changes_several_pairs_per_step_on_large_images():
    weights = torch.linspace(1, 2, 4096)[torch.randperm(4096, generator=torch.Generator().manual_seed(0))]
    threshold = weights.topk(2000).values.sum() - 0.5

    def logits(images):
        score = images.flatten(1) @ weights - threshold
        return torch.stack([-score, score], 1)

    x, label = torch.zeros(1, 1, 64, 64), torch.tensor([0])
    probe = DistanceProbe(
        Classifier(logits, 2), NORMS["l0"], ClassificationCriterion(label), x, label, Batching(1)
    )
    probe.run_attack(JSMA(share=1), probe.make_rows(probe.get_unbroken_indices()))
    assert 2000 <= probe.distance.item() <= 2000 * (1 + 1 / 32)
    assert probe.forward_count.item() < 200
