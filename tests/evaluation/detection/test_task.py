"""Checkpoints, time limits, fingerprints and data splits of the detection task."""

import time

import pytest
import torch

import brittle
from brittle.core.errors import TimeLimitError
from brittle.detectors import fit
from brittle.detectors.fitting import LabelledImages, compute_digests
from brittle.evaluation.detection import limited_knowledge
from brittle.evaluation.detection.evaluator import split_data
from brittle.evaluation.detection.task import DetectionTask

TIMING_FIELDS = {"provenance": True, "cost": {"seconds"}, "detectors": {"__all__": {"seconds"}}}


def mean_pixel(images):
    return images.mean((1, 2, 3))


@pytest.fixture
def detect(digits, short_attacks):
    def run(detector=mean_pixel, **keywords):
        train = tuple(tensor[:300] for tensor in digits.train)
        defaults = {"train": train, "limit": 2, "eps": 0.25, "transfer": False}
        return brittle.detect(digits.model, digits.test, detector, **defaults | keywords)

    return run


@pytest.fixture
def expire_at_shard(monkeypatch):
    """Advance the clock by an hour when the shard with the given index starts."""

    def install(index):
        run_shard, monotonic, offsets = DetectionTask.run_shard, time.monotonic, []

        def run_delayed_shard(task, request):
            if request.index == index and not offsets:
                offsets.append(3600)
            return run_shard(task, request)

        monkeypatch.setattr(time, "monotonic", lambda: monotonic() + sum(offsets))
        monkeypatch.setattr(DetectionTask, "run_shard", run_delayed_shard)

    return install


def assert_same_result(actual, expected, x):
    assert actual.record.model_dump(exclude=TIMING_FIELDS) == expected.record.model_dump(
        exclude=TIMING_FIELDS
    )
    assert list(actual.detectors) == list(expected.detectors)
    for name, detector in expected.detectors.items():
        assert actual.detectors[name].threshold == detector.threshold
        assert actual.detectors[name](x).equal(detector(x))


def test_resumed_and_reopened_runs_equal_an_uninterrupted_run(
    detect, digits, expire_at_shard, tmp_path, monkeypatch
):
    monkeypatch.setattr(limited_knowledge, "MAX_EPOCHS", 15)
    # The first two share the cached training examples, which a resumed run computes a second time.
    detectors, x = ["cascade", "mahalanobis", mean_pixel], digits.test[0][:8]
    expected = detect(detectors, transfer=True)
    assert (len(expected.record.detectors), expected["cascade"].notes) == (3, [])
    expire_at_shard(1)
    partial = detect(detectors, transfer=True, out=tmp_path, time_limit=3000)
    assert not partial.complete
    assert [result.name for result in partial.record.detectors] == list(partial.detectors) == ["cascade"]
    assert not brittle.load_result(tmp_path).complete
    monkeypatch.setattr(DetectionTask, "prepare", None)
    assert_same_result(detect(detectors, transfer=True, out=tmp_path), expected, x)
    assert sorted(path.stem for path in (tmp_path / "detectors").iterdir()) == ["cascade", "mahalanobis"]
    monkeypatch.setattr(DetectionTask, "run_shard", None)
    assert_same_result(detect(detectors, transfer=True, out=tmp_path), expected, x)


def test_time_limit_raises_if_the_only_finished_detector_was_skipped(detect, digits, expire_at_shard):
    expire_at_shard(1)
    # Input PCA needs more than 64 of these images, and its half has about 50.
    train = tuple(tensor[:100] for tensor in digits.train)
    with pytest.raises(TimeLimitError, match="before any detector was evaluated"):
        detect(["input-pca", "blur"], train=train, time_limit=3000)


def test_detector_that_cannot_be_fitted_is_skipped_unless_it_is_the_only_one(detect, digits):
    train = tuple(tensor[:100] for tensor in digits.train)
    result = detect(["input-pca", "mmd"], train=train)
    assert ([skipped.name for skipped in result.record.skipped], list(result.detectors)) == (
        ["input-pca"],
        ["mmd"],
    )
    with pytest.raises(brittle.InputError, match="needs more than 64 samples"):
        detect("input-pca", train=train)


def test_directory_of_another_run_is_replaced_only_with_overwrite(detect, digits, tmp_path):
    detect("mmd", out=tmp_path)
    other_train = tuple(tensor[300:600] for tensor in digits.train)
    for keywords in ({"detector": "blur"}, {"fpr": 0.1}, {"targeted": True}, {"train": other_train}):
        with pytest.raises(brittle.InputError, match=f"differs in `{next(iter(keywords))}`"):
            detect(**{"detector": "mmd"} | keywords, out=tmp_path)
    detect("blur", out=tmp_path, overwrite=True)
    assert [path.name for path in (tmp_path / "detectors").iterdir()] == ["blur.safetensors"]


def test_fingerprint_covers_the_state_of_custom_and_fitted_detectors(detect, digits, tmp_path):
    def make_score(row):
        return lambda images: images[:, 0, row].mean(1)

    fitted = [
        fit("mmd", digits.model, digits.train, [tensor[:count] for tensor in digits.test])
        for count in (40, 60)
    ]
    for name, (first, second) in {"custom": (make_score(2), make_score(3)), "fitted": fitted}.items():
        detect(first, out=tmp_path / name)
        with pytest.raises(brittle.InputError, match="differs in `detector`"):
            detect(second, out=tmp_path / name)


def test_load_result_opens_the_metrics_and_saves_the_detector_files_again(detect, tmp_path):
    result = detect("mmd", out=tmp_path / "run")
    loaded = brittle.load_result(tmp_path / "run")
    assert (loaded["mmd"], loaded.detectors) == (result["mmd"], {})
    copy, name = loaded.save(tmp_path / "copy"), "detectors/mmd.safetensors"
    assert (copy / name).read_bytes() == (tmp_path / "run" / name).read_bytes()


def test_duplicate_images_never_occur_in_two_splits():
    def make_labelled(x):
        return LabelledImages(x, torch.zeros(len(x)), torch.arange(len(x)), compute_digests(x))

    images = torch.rand(60, 1, 3, 3, generator=torch.Generator().manual_seed(0))
    splits = split_data(
        make_labelled(images[:30].repeat(2, 1, 1, 1)), make_labelled(images[20:].repeat(2, 1, 1, 1))
    )
    distinct = [{tuple(image.flatten().tolist()) for image in split.x} for split in splits]
    assert all(distinct)
    assert sum(map(len, distinct)) == len(set().union(*distinct)) == 60
