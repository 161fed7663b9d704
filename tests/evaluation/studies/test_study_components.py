from dataclasses import replace

import pytest
import torch
from scipy import ndimage, stats
from torch import fft, nn

import brittle
from brittle.core.batching import Batching
from brittle.core.classifier import Classifier
from brittle.core.draws import make_sample_keys
from brittle.core.norms import Linf
from brittle.core.threat import LpBall
from brittle.evaluation.audit.task import AuditTask
from brittle.evaluation.studies import distortions, estimates, human
from brittle.evaluation.studies.bands import BANDS
from brittle.evaluation.studies.context import UNRELIABLE_AUDIT_NOTE, StudyContext
from brittle.evaluation.studies.frequency_transfer import make_trainable_copy
from brittle.evaluation.studies.model_dataset import ModelDataset
from brittle.evaluation.studies.recorder import StudyRecorder
from brittle.models import imagenet

KEYS = make_sample_keys(0, torch.arange(4))


def make_random(*shape, seed=0):
    return torch.rand(shape, generator=torch.Generator().manual_seed(seed))


def make_dataset(model, x, y, class_count, names=None):
    return ModelDataset(
        "model", Classifier(model, class_count), x, y, torch.arange(len(x)), 0, Batching(8), model, names
    )


def test_estimate_mean_matches_the_t_interval():
    values = make_random(30).double()
    expected = stats.ttest_1samp(values.numpy(), 0).confidence_interval()
    assert estimates.estimate_mean(values).interval == pytest.approx(tuple(expected))


def test_interval_of_a_selected_fraction_has_the_corrected_level():
    expected = stats.binomtest(12, 40).proportion_ci(1 - 0.05 / 20)
    assert estimates.estimate_fraction(torch.arange(40) < 12, 20).interval == pytest.approx(tuple(expected))


def test_estimate_median_matches_the_tabulated_interval_and_accepts_infinity():
    assert estimates.estimate_median(torch.arange(1.0, 21)).interval == (6, 15)
    assert estimates.estimate_median(torch.tensor([1, torch.inf, torch.inf])).value is None


def test_paired_intervals_cover_the_truth_when_seeds_differ():
    """The true difference is zero, and seeds vary far more than the sampling error over images."""
    covered = 0
    for trial in range(200):
        seed_effect = 0.1 * torch.randn(5, 1, generator=torch.Generator().manual_seed(trial))
        difficulty = make_random(300, seed=1000 + trial)
        covered += (
            estimates.estimate_difference(difficulty < 0.5 + seed_effect, difficulty < 0.5).compare_to() == 0
        )
    assert covered >= 180


def test_difference_interval_has_positive_width_that_grows_with_comparisons():
    same = torch.ones(50, dtype=torch.bool)
    one, six = (estimates.estimate_difference(same, same, count).interval for count in (1, 6))
    assert six[0] < one[0] < 0 < one[1] < six[1]


def test_baseline_warning_flags_a_gain_that_a_constant_classifier_matches():
    labels, none = torch.arange(200) % 2, torch.zeros(200, dtype=torch.bool)
    warnings = [
        estimates.format_baseline_warning(estimates.estimate_difference(is_robust, none), is_robust, labels)
        for is_robust in (none, labels == 0, ~none)
    ]
    assert [bool(warning) for warning in warnings] == [False, True, False]
    assert "50.0% of always predicting" in warnings[1]


def test_unreliable_audit_is_repeated_at_standard_effort_and_noted(linear_case, monkeypatch):
    case = linear_case(count=3)
    plain = make_dataset(case.logits, case.x, case.labels, case.classes)
    context = StudyContext([plain], None, ["linf"], {"linf": [1e-4]}, [])
    assert context.audit_robustness(plain).all()
    assert not context.recorder.notes
    masked = make_dataset(lambda images: case.logits(images).detach(), case.x, case.labels, case.classes)
    assert not masked.run_audit(LpBall(Linf(), 1e-4), "quick")[1]
    is_robust = {"quick": torch.tensor([True, True, False]), "standard": torch.tensor([True, False, True])}
    monkeypatch.setattr(ModelDataset, "run_audit", lambda self, ball, effort: (is_robust[effort], False))
    assert context.audit_robustness(masked).tolist() == [True, False, False]
    assert context.recorder.notes == [UNRELIABLE_AUDIT_NOTE]


def test_band_projections_sum_to_the_image():
    x = make_random(2, 3, 12, 20)
    assert torch.allclose(sum(band.project(x) for band in BANDS.values()), x, atol=1e-5)


def test_blur_matches_scipy():
    x = make_random(1, 1, 224, 224)
    expected = ndimage.gaussian_filter(x[0, 0].numpy(), 5, mode="constant", cval=distortions.BACKGROUND)
    assert distortions.apply_blur(x, 5, KEYS)[0, 0].numpy() == pytest.approx(expected, abs=1e-4)


def test_phase_noise_keeps_amplitudes_and_shifts_phases_by_at_most_its_width():
    x = make_random(4, 1, 16, 16)
    ratio = fft.fft2(distortions.add_phase_noise(x, 90, KEYS)) / fft.fft2(x)
    assert torch.allclose(ratio.abs(), torch.ones(()), atol=1e-3)
    assert ratio.angle().abs().max().rad2deg() == pytest.approx(90, abs=1)


def test_shuffling_moves_whole_tiles():
    x = make_random(4, 3, 9, 8)
    before, after = (
        images[..., :8, :].unfold(2, 4, 4).unfold(3, 4, 4)
        for images in (x, distortions.shuffle_tiles(x, 2, KEYS))
    )
    assert not torch.equal(before, after)
    assert torch.equal(*(tiles.flatten(2, 3).sort(2).values for tiles in (before, after)))


def test_human_baseline_applies_only_to_the_published_task():
    names = list(imagenet._load_class_names())
    groups = human._load_published_data()["categories"]
    assert (names[groups["knife"][0]], names[groups["airplane"][0]]) == ("cleaver", "airliner")
    y = torch.tensor([group[0] for group in groups.values()] + groups["dog"][:9] + [0])
    x = torch.zeros(()).expand(len(y), 1, 224, 224)
    assert human.HumanBaseline.from_dataset(make_dataset(None, x[1:], y[1:], 1000, names)) is None
    assert human.HumanBaseline.from_dataset(make_dataset(None, x[..., :32], y, 1000, names)) is None
    assert human.HumanBaseline.from_dataset(make_dataset(None, x, y, 1000, names[::-1])) is None
    baseline = human.HumanBaseline.from_dataset(make_dataset(None, x, y, 1000, names))
    recorder = StudyRecorder()
    # Always a dog breed, which is correct for one of 16 categories however many dogs there are.
    dogs = baseline.estimate_accuracy(
        50 * nn.functional.one_hot(torch.full_like(y, groups["dog"][-1]), 1000).float()
    )
    baseline.record_comparison(recorder, "model", "noise", {"0.1": dogs}, "Width", "0.1")
    assert dogs.value == 1 / 16
    assert "below the human 75.1%" in recorder.findings[0].text
    for name, distortion in distortions.DISTORTIONS.items():
        assert list(human._load_published_data()["accuracy"][name]) == [
            f"{level:g}" for level in distortion.levels
        ]


def test_onnx_model_is_trainable_with_early_layers_frozen(tmp_path):
    from onnx import TensorProto, helper, numpy_helper, save

    weights = [
        numpy_helper.from_array(make_random(*shape).numpy(), name)
        for name, shape in (("a", (16, 5)), ("b", (5, 2)))
    ]
    nodes = [("Flatten", ["x"], ["f"]), ("MatMul", ["f", "a"], ["h"]), ("MatMul", ["h", "b"], ["z"])]
    signatures = (("x", ["n", 1, 4, 4]), ("z", ["n", 2]))
    x_info, z_info = (
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)] for name, shape in signatures
    )
    graph = helper.make_graph([helper.make_node(*node) for node in nodes], "net", x_info, z_info, weights)
    save(
        helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9),
        tmp_path / "net.onnx",
    )
    model, x = brittle.load_model(tmp_path / "net.onnx"), make_random(2, 1, 4, 4)
    tuned = make_trainable_copy(make_dataset(model, x, torch.zeros(2).long(), 2), frozen_fraction=0.5)
    tuned(x).sum().backward()
    assert {tuple(w.shape): w.grad is not None for w in tuned.parameters()} == {(5, 16): False, (2, 5): True}
    assert not list(model.parameters())


def test_run_audit_escalates_every_shard_when_one_shows_masking(linear_case, monkeypatch):
    case, run_shard, requests = linear_case(count=16), AuditTask.run_shard, []

    def flag_first_shard(task, request):
        requests.append((request.index, request.previous is not None))
        return replace(run_shard(task, request), masking_detected=request.index == 0)

    monkeypatch.setattr("brittle.runtime.context.get_max_shard_size", lambda shape: 8)
    monkeypatch.setattr(AuditTask, "run_shard", flag_first_shard)
    dataset = make_dataset(case.logits, case.x, case.labels, case.classes)
    assert dataset.run_audit(LpBall(Linf(), 1e-4), "quick")[0].all()
    assert (1, True) in requests
