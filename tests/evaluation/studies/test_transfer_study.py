from itertools import permutations

import pytest
import torch
from scipy import stats

import brittle
from brittle.attacks import FGSM
from brittle.report import build_page


@pytest.fixture
def cases(linear_case):
    """Three related two-class models, and images labelled by the first."""
    cases = [linear_case(shape=(1, 6, 6), classes=2, count=80, seed=seed) for seed in range(3)]
    for case in cases[1:]:
        case.weights = cases[0].weights + 0.7 * case.weights
    return cases


def test_matrix_is_exact_on_linear_models(cases):
    x, y, eps = cases[0].x, cases[0].labels, 0.08
    result = brittle.study_transfer([case.logits for case in cases], (x, y), eps, attack=FGSM(loss="margin"))
    correct = torch.stack([case.logits(x).argmax(1) == y for case in cases])

    def count_successes(weights, victim):
        examples = (x + eps * (weights[1 - y] - weights[y]).sign().view(x.shape)).clamp(0, 1)
        return int(((victim.logits(examples).argmax(1) != y) & correct.all(0)).sum())

    record, summed_weights = result.record, sum(case.weights for case in cases)
    assert record.fooled == [
        [count_successes(source.weights, victim) for victim in cases] for source in cases
    ]
    assert record.fooled_by_others == [
        count_successes(summed_weights - victim.weights, victim) for victim in cases
    ]
    assert (record.shared, record.correct) == (correct.all(0).sum(), correct.sum(1).tolist())
    assert max(record.fooled_by_noise) < min(min(record.fooled))
    assert result.matrix[0, 1] == record.fooled[0][1] / record.shared
    most = max(record.fooled[source][victim] for source, victim in permutations(range(3), 2))
    interval = stats.binomtest(most, record.shared).proportion_ci(1 - 0.05 / 6)
    assert f"({interval.low:.1%} to {interval.high:.1%}), with" in build_page(record).headline


def test_invalid_inputs_raise_input_error(cases, tmp_path):
    first, x = cases[0].logits, cases[0].x
    with pytest.raises(brittle.InputError, match="two or more"):
        brittle.study_transfer([first], x, 0.1)
    with pytest.raises(brittle.InputError, match="by all the models"):
        brittle.study_transfer([first, lambda images: -first(images)], x, 0.1)
    with pytest.raises(brittle.InputError, match="cannot use a surrogate"):
        brittle.study_transfer([first, first], x, 0.1, attack="square")
    brittle.attack(first, x, "fgsm", 0.1, out=tmp_path)
    with pytest.raises(brittle.InputError, match="holds a run of kind 'attack'"):
        brittle.study_transfer([first, first], x, 0.1).save(tmp_path)
