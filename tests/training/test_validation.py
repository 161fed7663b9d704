import pytest

from brittle.schemas.training import Checkpoint
from brittle.training.validation import has_overfitted, is_latest_selected, plan_validation


def make_checkpoint(robust, **fields):
    return Checkpoint(epoch=1, seconds=1, loss=1, clean=1, robust=robust, **{"images": 500} | fields)


@pytest.mark.parametrize(
    ("seeming", "robust", "image_count", "expected"),
    [
        (0.972, 0.896, 500, True),
        (0.48, 0.40, 500, False),
        (0.70, 0.05, 32, True),
        (0.998, 0.99, 500, False),
        (1.0, 30 / 32, 32, False),
    ],
)
def test_gap_is_judged_relative_to_the_errors_and_the_noise(seeming, robust, image_count, expected):
    assert has_overfitted(make_checkpoint(robust, seeming=seeming, images=image_count)) == expected


def test_unreliable_audit_does_not_select_a_checkpoint():
    reliable, unreliable = make_checkpoint(0.3), make_checkpoint(0.9, reliable=False)
    assert not is_latest_selected([reliable, unreliable], True)
    assert is_latest_selected([unreliable, reliable], True)


@pytest.mark.parametrize(
    ("training_passes", "norm_count", "effort", "image_count"),
    [
        (1e7, 1, "standard", 500),
        (1.41e6, 1, "standard", 201),
        (1.41e6, 2, "standard", 100),
        (2.01e5, 1, "quick", 100),
        (1e3, 1, "quick", 32),
    ],
)
def test_plan_reduces_images_before_effort(training_passes, norm_count, effort, image_count):
    assert plan_validation(training_passes, 500, norm_count)[:2] == (effort, image_count)
