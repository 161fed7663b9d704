"""Each study on a model that is constructed to have a known result."""

import math
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import brittle
from brittle.attacks import FGSM
from brittle.report import build_page

SIDE = 16
TINY = {"seeds": 2, "width": 0.125}
SMALL = {"steps": 5, **TINY}
# A percentage or a signed difference that no interval follows, unless it is an exact reference value.
BARE_ESTIMATE = re.compile(
    r"(?<!chance is )(?<![\d.])\d+\.\d%(?! ?\(| of always)|[+-]\d+\.\d(?!%| points ?\()"
)


def run_study(*arguments, **keywords):
    """Run a study, and check that its findings and its headline give each estimate with an interval."""
    result = brittle.study(*arguments, **keywords)
    for text in [*result.findings, build_page(result.record).headline]:
        assert not BARE_ESTIMATE.search(re.sub(r"\([^()]* to [^()]*\)", "(interval)", text)), text
    return result


def make_sinusoid(vertical, horizontal):
    """Return a flat sinusoid of L2 norm 1."""
    rows = torch.arange(SIDE) / SIDE
    return F.normalize((2 * math.pi * (vertical * rows[:, None] + horizontal * rows)).cos().flatten(), dim=0)


def make_data(pattern, count, seed=0, noise=0.01):
    """Grey images with `pattern` added for class 1 and subtracted for class 0."""
    generator = torch.Generator().manual_seed(seed)
    y = torch.randperm(count, generator=generator) % 2
    x = 0.5 + (2 * y[:, None] - 1) * pattern + noise * torch.randn(count, SIDE**2, generator=generator)
    return x.clamp(0, 1).view(count, 1, SIDE, SIDE), y


def make_linear(weights, bias=None):
    layer = nn.utils.skip_init(nn.Linear, *weights.shape[::-1])
    layer.weight.data, layer.bias.data = weights, torch.zeros(len(weights)) if bias is None else bias
    return layer


def make_model(pattern):
    """Classify by the sign of the image's inner product with a zero-mean `pattern`."""
    return nn.Sequential(nn.Flatten(), make_linear(torch.stack([-pattern, pattern])))


def get_values(row):
    return [cell.value for cell in row]


def test_frequency_finds_the_only_frequency_that_the_model_uses():
    feature = make_sinusoid(2, 3)
    train = make_data(0.5 * feature, 256, seed=1)
    result = run_study(
        "frequency",
        make_model(feature),
        make_data(0.5 * feature, 60),
        1.0,
        "l2",
        train=train,
        epochs=12,
        **SMALL,
    )
    tables, flip_rates = result.tables, torch.tensor(result.record.experiments[1].illustrations[0].values)
    assert (flip_rates.nonzero() - SIDE // 2).tolist() == [[-2, -3], [2, 3]]
    assert "relies most on the middle band" in result.findings[0]
    assert result.record.headlines["Sequential"].value == pytest.approx(math.hypot(2, 3), abs=1e-2)
    assert [value == 1 for value in get_values(tables["Low-pass accuracy"].rows["Sequential"])] == [0] * 4 + [
        1
    ] * 3
    assert get_values(tables["Accuracy under attack within a band"].rows["Sequential"]) == [1, 1, 0, 1, 0]
    band_accuracies = tables["Accuracy of the networks trained on each band"]
    assert [band_accuracies.get_cell(band, "Clean").value > 0.9 for band in ("low", "middle", "high")] == [
        0,
        1,
        0,
    ]


def test_activations_finds_the_layer_and_channel_that_amplify_the_perturbation():
    # The first layer copies the pixels. In the second, channel 2 sums them all and the rest read one each.
    feature, pixels = make_sinusoid(1, 1).sign(), torch.eye(SIDE**2)
    second = torch.stack([pixels[0], pixels[1], feature, pixels[2]])
    head = torch.tensor([[0, 0, -1.0, 0], [0, 0, 1.0, 0]])
    layers = make_linear(pixels), nn.ReLU(), make_linear(second, torch.full((4,), 50.0)), nn.ReLU()
    model = nn.Sequential(nn.Flatten(), *layers, make_linear(head, torch.tensor([50.0, -50.0])))
    x, _ = make_data(0 * feature, 80, noise=0.05)
    result = run_study("activations", model, x, 0.01, attacks=FGSM(loss="margin"))
    ratios = result.tables["Sequential: drift over that of noise"]
    assert get_values(ratios.rows["FGSM L∞ 0.01"])[:2] == pytest.approx([1, 1], abs=1e-3)
    # The attack moves a sum of n values by n, and noise by √(2n/π) on average.
    low, high = ratios.get_cell("FGSM L∞ 0.01", "logits").interval
    assert low < math.sqrt(math.pi / 2 * feature.abs().sum()) < high
    growth = re.search(r"grows most at relu2, by a factor of \S+ \((\S+) to (\S+)\)", result.findings[0])
    assert 1 < float(growth[1]) < float(growth[2])
    assert "most fragile is relu2 channel 2" in result.findings[1]


def test_boundary_measures_and_maps_a_known_hyperplane():
    feature = make_sinusoid(1, 2)
    x, y = make_data(0.3 * feature, 41)
    result = run_study("boundary", make_model(feature), (x, y), 0.1, "l2", grid=31, maps=1, steps=5)
    exact = float((x.flatten(1) @ feature).abs().median())
    medians = result.tables["Median L2 distance"]
    nearest, fgsm, pgd, carlini_wagner, random = get_values(medians.rows["Sequential"])
    assert [nearest, fgsm, carlini_wagner] == pytest.approx([exact] * 3, rel=0.02)
    # Some of PGD's random start is left after five steps.
    assert exact < pgd < 1.3 * exact
    assert random is None or random > 8 * exact
    image, along_fgsm, *_ = result.record.experiments[1].illustrations
    classes = torch.tensor(along_fgsm.values)
    # The boundary is vertical, and a little less than a third of the way to the edge.
    assert (classes[:, :19] == int(image.detail[-1])).all()
    assert (classes[:, 21:] != int(image.detail[-1])).all()


def test_model_noise_is_not_reported_as_sensitivity():
    feature = make_sinusoid(2, 3)
    deterministic = make_model(feature)

    def noisy(images):
        """As if the score were 0.5 ± 0.3, so that one prediction in twenty is wrong by chance."""
        return deterministic(images) + 0.3 * torch.randn_like(images[:, 0, 0, :1]) * images.new_tensor(
            [-1, 1]
        )

    data, small = make_data(0.5 * feature, 200), {"attacks": "fgsm", "steps": 2}
    result = run_study("frequency", noisy, data, 1.0, "l2", **small)
    flip_rates = torch.tensor(result.record.experiments[1].illustrations[0].values)
    assert (flip_rates.nonzero() - SIDE // 2).tolist() == [[-2, -3], [2, 3]]
    assert result.tables["Low-pass accuracy"].rows["noisy"][-1].value < 0.99
    medians = run_study("boundary", noisy, data, 1.0, "l2", maps=0, **small).tables["Median L2 distance"]
    low, high = medians.get_cell("noisy", "FGSM L2 1").interval
    assert low < 0.52 < high
    value = run_study("linearity", noisy, data, 0.01).record.headlines["noisy"]
    assert value.interval == pytest.approx((1, 1), abs=1e-3)


def test_linearity_distinguishes_linear_and_saturating_models():
    feature = make_sinusoid(1, 1).sign() / SIDE
    linear_model, data = make_model(feature), make_data(0.05 * feature, 200)
    saturating_model = nn.Sequential(make_model(50 * feature), nn.Hardtanh(-5, 5))
    result = run_study("linearity", [linear_model, saturating_model], data, 0.05)
    assert get_values(result.tables["Actual over predicted gain"].rows["Sequential (1)"]) == pytest.approx(
        [1] * 6, abs=1e-3
    )
    exponents = get_values(result.tables["Exponent of the gain's growth"].rows["Sequential (1)"])
    assert exponents == pytest.approx([1, 1, 0.5], abs=0.06)
    assert "is nearly linear" in result.findings[0]
    assert "is not linear" in result.findings[2]


def test_linearity_finds_no_robustness_loss_from_upsampling():
    feature = make_sinusoid(0, 1)
    train, test = make_data(feature, 128, seed=1, noise=0.1), make_data(feature, 60, noise=0.1)
    result = run_study("linearity", make_model(feature), test, 0.06, train=train, epochs=4, **TINY)
    table = result.tables["Accuracy by image size"]
    assert min(get_values(table.rows["linear model, clean"])) > 0.95
    attacked = [table.get_cell("linear model, attacked", size).value for size in ("16×16", "32×32")]
    assert attacked[0] == pytest.approx(attacked[1], abs=0.05)


@pytest.mark.parametrize(
    ("gain", "expected"), [(300.0, "channels helps Sequential"), (0.0, "not measurably help")]
)
def test_inhibition_reports_a_gain_only_with_a_non_robust_channel(gain, expected):
    # Eighteen channels read the class. Two read an uninformative sinusoid.
    signal = make_sinusoid(0, 1)
    weights, head_weights = signal.repeat(20, 1), torch.ones(20)
    weights[1::2], head_weights[1::2] = -signal, -1
    weights[6] = make_sinusoid(5, 6)
    weights[7] = -make_sinusoid(5, 6)
    head_weights[6] = gain
    head_weights[7] = -gain
    model = nn.Sequential(
        nn.Flatten(), make_linear(weights), nn.ReLU(), make_linear(torch.stack([-head_weights, head_weights]))
    )
    result = run_study("inhibition", model, make_data(signal, 60), 0.2, "l2", seeds=2, steps=5)
    fresh = result.tables["Sequential: accuracy under fresh attacks"]
    assert expected in result.findings[0]
    assert fresh.get_cell("most fragile", "10%").value == 1
    assert (
        fresh.get_cell("least fragile", "10%").value
        == fresh.get_cell("most fragile", "0%").value
        == (not gain)
    )


def test_frequency_transfer_reports_a_gain_only_in_the_robust_band():
    # The model relies on a weak high frequency. A strong low one would be more robust.
    strong, weak = make_sinusoid(0, 1), make_sinusoid(6, 5)
    model, pattern = make_model(0.3 * weak), strong + 0.1 * weak
    before = model[1].weight.clone()
    settings = {"train": make_data(pattern, 64, seed=1), "queries": 4, "epochs": 8, **SMALL}
    result = run_study(
        "frequency-transfer", model, make_data(pattern, 36), 0.3, "l2", learning_rate=0.02, **settings
    )
    table = result.tables["Sequential: accuracy"]
    assert "examples helps" in result.findings[0]
    assert table.get_cell("before", "Fresh PGD").value == table.get_cell("before", "Replayed PGD").value == 0
    assert table.get_cell("low band", "Worst case").value == 1
    # The attack can reverse the weak sinusoid, so no model of that band beats a constant classifier.
    assert table.get_cell("high band", "Worst case").value <= 0.5
    assert torch.equal(model[1].weight, before)


def test_features_distinguishes_predictive_and_uninformative_directions():
    useful, useless = make_sinusoid(2, 1), make_sinusoid(5, 5)
    pattern = 0.5 * useful

    def masked_model(images):
        """Correct through a feature without gradient, and attackable along an uninformative one."""
        flat = images.flatten(1)
        score = (flat @ useful.to(flat)).sign() + 5 * (flat @ useless.to(flat))
        return F.linear(score[:, None], flat.new_tensor([[-1.0], [1.0]]))

    train, test = make_data(pattern, 256, seed=1), make_data(pattern, 100)
    settings = {"reach": 1.5, "epochs": 12, "matching_steps": 10, **SMALL}
    result = run_study("features", [make_model(useful), masked_model], test, 0.05, train=train, **settings)
    table = result.tables["Accuracy on real images"]
    assert table.get_cell("Sequential, random targets", "Clean").value > 0.75
    assert table.get_cell("Sequential, matched features", "Clean").value > 0.75
    assert table.get_cell("masked_model, next-class targets", "Clean").value < 0.6
    assert "masked_model carry no measurable features" in result.findings[3]
    assert "random labels alone, that raises accuracy" not in result.findings[4]


def test_features_constructs_robust_and_non_robust_data_sets():
    # The weak sinusoid predicts the class too, but the budget can reverse it.
    strong, weak = make_sinusoid(0, 1), make_sinusoid(5, 6)
    train, test = (
        make_data(1.5 * strong + 0.15 * weak, count, seed, 0.05) for seed, count in enumerate((256, 60))
    )
    settings = {"reach": 1.0, "epochs": 8, "matching_steps": 15, **SMALL}
    model = nn.Sequential(make_model(weak), make_linear(torch.eye(2)))
    result = run_study("features", model, test, 0.2, train=train, **settings)
    rows = result.tables["Accuracy on real images"].rows
    robust_set, fragile_set = (
        get_values(rows[f"{source}, matched features"])
        for source in ("the adversarially trained network", "Sequential")
    )
    assert min(robust_set[0], fragile_set[0]) > 0.85
    assert robust_set[1] > 0.45 > 0.2 > fragile_set[1]


def test_distortions_distinguishes_texture_and_shape_bias():
    # Class 1 has both vertical stripes and a brighter left half.
    stripes = make_sinusoid(0, 8)
    halves = make_sinusoid(0, 0) * torch.arange(SIDE).sub(7.5).sign().neg().repeat(SIDE)
    result = run_study(
        "distortions", [make_model(stripes), make_model(halves)], make_data(stripes + halves, 200)
    )
    texture, shape = result.record.headlines.values()
    assert texture.value == pytest.approx(1)
    assert shape.compare_to(0) == 0
    assert "relies mostly on texture" in result.findings[0]
    assert "needs shape" in result.findings[2]
    assert "30% contrast, where accuracy starts from 100.0%" in result.findings[1]
    assert get_values(result.tables["Accuracy under rotation"].rows["Sequential (2)"])[::2] == [1, 0]
    assert get_values(result.tables["Accuracy under contrast"].rows["Sequential (1)"]) == [1] * 8
    assert any("human accuracies are not shown" in note for note in result.record.notes)


def test_distortions_reports_a_floor_where_low_contrast_alone_gives_chance_accuracy():
    # The bias exceeds the signal at 30% contrast, so the noise starts from a constant prediction.
    stripes = make_sinusoid(0, 8)
    model = nn.Sequential(nn.Flatten(), make_linear(torch.stack([-stripes, stripes]), torch.tensor([1.4, 0])))
    finding = run_study("distortions", model, make_data(stripes, 200)).findings[1]
    assert "falls under contrast 15, -50.0 points" in finding
    assert finding.count("noise 0.1") == 1
    assert finding.endswith(
        "The effect of noise 0.1 cannot be measured: the baseline accuracy is already "
        "50.0% (42.9% to 57.1%), and chance is 50.0%."
    )


def test_distortions_draws_no_conclusion_about_a_model_that_predicts_the_majority_class():
    x, _ = make_data(make_sinusoid(0, 8), 100)
    model = nn.Sequential(nn.Flatten(), make_linear(torch.zeros(2, SIDE**2), torch.tensor([1.0, 0])))
    result = run_study("distortions", model, (x, (torch.arange(100) < 10).long()), check_pipeline=False)
    assert result.record.headlines["Sequential"].value is None
    assert all("cannot be measured" in text and "chance is 90.0%" in text for text in result.findings)
    assert "fall" not in result.findings[1]
