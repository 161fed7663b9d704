import math

import pytest
import torch

from brittle.models.architectures import ARCHITECTURES, build_architecture
from brittle.models.architectures.config import ArchitectureConfig, FrontEndConfig
from brittle.models.architectures.smooth_resnet import ToneCurve
from brittle.models.architectures.vone import (
    GAIN,
    RESTING_SPIKE_COUNT,
    SPIKE_SCALE,
    FilterBankConfig,
    GaborFilterBank,
    sample_gabor_pairs,
)

SWITCHES = {"gabor": True, "simple": True, "complex": True, "noise": False}


@pytest.mark.parametrize("shape", [(1, 28, 28), (3, 37, 50)])
@pytest.mark.parametrize("name", [*ARCHITECTURES, "wrn-10-1", "timm:test_resnet"])
def test_every_architecture_accepts_any_shape(name, shape):
    network = ArchitectureConfig(
        architecture=name, shape=shape, classes=7, width=0.2, dropout=0.1
    ).build_network()
    assert network(torch.rand(2, *shape)).shape == (2, 7)


@pytest.mark.parametrize("steepness_logit", [-100.0, -1.0, 0.0, 100.0])
def test_tone_curve_has_positive_gradient_everywhere(steepness_logit):
    curve, pixels = ToneCurve(1), torch.linspace(0, 1, 256).view(1, 1, 16, 16).requires_grad_()
    torch.nn.init.constant_(curve.steepness_logit, steepness_logit)
    (values := curve(pixels)).sum().backward()
    assert (pixels.grad > 0).all()
    assert values.flatten()[[0, -1]].tolist() == pytest.approx([-2, 2], abs=0.05)


def test_timm_transformer_is_built_for_image_size():
    network = ArchitectureConfig(architecture="timm:test_vit", shape=(1, 32, 48), classes=7).build_network()
    assert network(torch.rand(2, 1, 32, 48)).shape == (2, 7)


@pytest.mark.parametrize(
    ("name", "shape", "parameter_count"),
    [
        ("carlini-wagner", (1, 28, 28), 312_202),
        ("wrn-16-1", (3, 32, 32), 175_066),
        ("preact-resnet18", (3, 32, 32), 11_172_170),
    ],
)
def test_parameter_counts_match_publications(name, shape, parameter_count):
    with torch.device("meta"):
        assert (
            sum(weight.numel() for weight in build_architecture(name, shape, 10).parameters())
            == parameter_count
        )


@pytest.mark.parametrize("name", ["cnn", "timm:test_resnet"])
def test_front_end_fits_any_backbone_and_has_finite_gradient_on_constant_images(name):
    network = (
        ArchitectureConfig(architecture=name, shape=(3, 33, 33), classes=4, front_end=FrontEndConfig())
        .build_network()
        .eval()
    )
    images = torch.full((2, 3, 33, 33), 0.5, requires_grad=True)
    network(images).sum().backward()
    assert images.grad.isfinite().all()
    assert not network(images).equal(network(images))


def test_gabor_filters_peak_at_the_frequencies_of_v1():
    torch.manual_seed(0)
    even, odd = sample_gabor_pairs(400, FilterBankConfig(28, 101, 4, 512))
    power = torch.fft.fft2(torch.complex(even, odd)).abs().flatten(1)
    axis = torch.fft.fftfreq(101) * 28
    peaks = torch.hypot(axis[:, None], axis).flatten()[power.argmax(1)]
    assert peaks.max() < 5.6 + 0.2
    # 86 of the 127 cells below 5.6 cycles per degree are above 2.
    assert (peaks > 2).float().mean().item() == pytest.approx(86 / 127, abs=0.07)


def test_complex_cells_ignore_contrast_reversal_and_simple_ones_do_not():
    torch.manual_seed(0)
    filter_bank, images = GaborFilterBank((1, 32, 32), 16, **SWITCHES), torch.rand(3, 1, 32, 32)
    (simple, complex_), (reversed_simple, reversed_complex) = (
        filter_bank(x).chunk(2, 1) for x in (images, 1 - images)
    )
    assert complex_.allclose(reversed_complex, atol=1e-4)
    assert (simple * reversed_simple).abs().max() < 1e-4 < simple.max()


def test_noise_variance_equals_mean_spike_count():
    torch.manual_seed(0)
    filter_bank, image = GaborFilterBank((1, 16, 16), 8, **SWITCHES), torch.rand(1, 1, 16, 16).round()
    filter_bank.kernels *= GAIN
    rate, index = filter_bank(image).flatten().max(0)
    filter_bank.noise = True
    counts = (
        SPIKE_SCALE * filter_bank(image.expand(3000, -1, -1, -1)).flatten(1)[:, index] + RESTING_SPIKE_COUNT
    )
    assert counts.mean().item() == pytest.approx(SPIKE_SCALE * rate.item() + RESTING_SPIKE_COUNT, rel=0.02)
    assert counts.var().item() == pytest.approx(counts.mean().item(), rel=4 * math.sqrt(2 / 3000))


@pytest.mark.parametrize(("component", "filter_count"), [("simple", 16), ("complex", 8), ("gabor", 12)])
def test_each_component_can_be_ablated(component, filter_count):
    filter_bank = GaborFilterBank((3, 32, 32), 8, **SWITCHES | {component: False})
    assert len(filter_bank.kernels) == filter_count
    assert filter_bank(torch.rand(1, 3, 32, 32)).shape == (1, 8, 16, 16)
