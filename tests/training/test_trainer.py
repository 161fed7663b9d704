import pytest
import torch
from torch import nn

from brittle.core.norms import NORMS
from brittle.core.threat import LpBall
from brittle.models.architectures import build_architecture
from brittle.schemas.training import TrainingSchedule
from brittle.training import validation
from brittle.training.augmentation import augment_images
from brittle.training.batches import BatchLoader
from brittle.training.optimisers import orthogonalize_matrix
from brittle.training.recipes import Fast, Standard
from brittle.training.recipes.auxiliary import GanDef
from brittle.training.recipes.baselines import Distillation
from brittle.training.trainer import Trainer
from brittle.training.validation import ValidationResult

BALL, CPU = LpBall(NORMS["linf"], 0.1), torch.device("cpu")


@pytest.fixture(autouse=True)
def validate_every_checkpoint(monkeypatch):
    monkeypatch.setattr(validation, "MAX_VALIDATION_FRACTION", 1e6)


def make_trainer(make_bars, recipe, accuracies=None, pass_count=0, class_weights=None, **options):
    """Return a trainer whose evaluations yield `accuracies`, and the list of weights that were evaluated."""
    torch.manual_seed(0)
    x, y = make_bars()
    model, evaluated_weights = build_architecture("cnn", (1, 8, 8), 3, width=0.2, dropout=0.1), []

    def validate(effort, image_count):
        evaluated_weights.append({name: values.clone() for name, values in model.state_dict().items()})
        clean, robust = accuracies[len(evaluated_weights) - 1] if accuracies else (1.0, 1.0)
        indices = torch.arange(100)
        return ValidationResult(
            indices, indices < round(100 * clean), indices < round(100 * robust), True, pass_count
        )

    schedule = TrainingSchedule(
        epochs=5,
        batch_size=60,
        learning_rate=0.02,
        optimiser="muon",
        augment="crop",
        class_weights=class_weights,
    )
    loader = BatchLoader(x, y, schedule, CPU)
    return Trainer(model, recipe, loader, (x[:100], y[:100]), validate, **options), evaluated_weights


def has_equal_weights(first, second):
    return all(values.equal(second[name]) for name, values in first.items())


def test_most_robust_checkpoint_is_selected(make_bars):
    accuracies = [(1, 1), *((0.9, 0.1 * n) for n in (1, 2, 5, 4, 3, 3, 3, 3, 3, 3))]
    trainer, evaluated_weights = make_trainer(make_bars, GanDef(BALL, steps=1), accuracies)
    assert trainer.run_training().chosen == 3
    assert has_equal_weights(trainer.model.state_dict(), evaluated_weights[3])
    assert not has_equal_weights(evaluated_weights[3], evaluated_weights[-1])


def test_later_checkpoint_within_one_standard_error_is_selected(make_bars):
    accuracies = [(1, robust) for robust in (0, 0.1, 0.2, 0.3, 0.4, 0.5, 0.49, 0.47, 0.46, 0.43, 0.4)]
    assert make_trainer(make_bars, GanDef(BALL, steps=1), accuracies)[0].run_training().chosen == 8


def test_class_weights_apply_to_validation_accuracy(make_bars):
    trainer, _ = make_trainer(make_bars, Standard(), [(0.01, 0)] * 11, class_weights=[10, 1, 1])
    # Only the first image is correct. It is one of 34 in class 0.
    assert trainer.run_training().checkpoints[-1].clean == pytest.approx(10 / (340 + 66))


def test_slowly_opening_gap_adds_steps_without_rollback(make_bars):
    accuracies = [(1, 0.0), *[(1, 0.93)] * 10]
    checkpoints = make_trainer(make_bars, Fast(BALL, steps=1), accuracies)[0].run_training().checkpoints
    assert [checkpoint.attack_steps for checkpoint in checkpoints if checkpoint.attack_steps] == [2, 4, 8, 16]
    assert checkpoints[-1].overfitted
    assert not any(checkpoint.rolled_back for checkpoint in checkpoints)


def test_checkpoints_are_skipped_to_keep_validation_within_its_fraction(make_bars, monkeypatch):
    monkeypatch.setattr(validation, "MAX_VALIDATION_FRACTION", 0.08)
    monkeypatch.setattr(validation, "PASSES_PER_IMAGE", {"quick": 0.1, "standard": 0.2})
    state = make_trainer(make_bars, Standard(), pass_count=30)[0].run_training()
    # 5 epochs of 240 images take 3,600 passes, and an audit costs as much as 60 of them.
    assert state.validation_costs == pytest.approx([1 / 60] * 4)
    assert [checkpoint.epoch for checkpoint in state.checkpoints] == [0, 2.5, 4, 5]


def test_standard_training_does_not_select_constant_classifier(make_bars):
    trainer, _ = make_trainer(make_bars, Standard(), [(0, 0), (0.33, 0.33), *[(0.99, 0.0)] * 9])
    assert trainer.run_training().chosen == 10


def test_catastrophic_overfitting_rolls_back_and_doubles_steps(make_bars):
    accuracies = [(1, 1.0)] * 6 + [(1, 0.0)] + [(1, 0.9)] * 4
    steps = []

    def on_progress(progress):
        if progress.last_checkpoint and progress.last_checkpoint.rolled_back and not steps:
            steps.append(trainer._get_current_recipe().steps)

    trainer, evaluated_weights = make_trainer(
        make_bars, Fast(BALL, steps=1), accuracies, on_progress=on_progress
    )
    loaded = []
    trainer.model.register_load_state_dict_post_hook(
        lambda model, _: loaded.append(has_equal_weights(model.state_dict(), evaluated_weights[5]))
    )
    state = trainer.run_training()
    assert [n for n, checkpoint in enumerate(state.checkpoints) if checkpoint.rolled_back] == [6]
    assert steps == [2]
    assert loaded == [True, True]


@pytest.mark.parametrize(
    ("recipe", "interrupt_step"), [(GanDef(BALL, steps=1), 7), (Distillation(), 9), (Distillation(), 29)]
)
def test_resumed_training_gives_identical_weights(recipe, interrupt_step, make_bars, tmp_path, monkeypatch):
    monkeypatch.setattr("brittle.training.trainer.SNAPSHOT_INTERVAL_SECONDS", 0)
    steps = []

    def interrupt_training(progress):
        steps.append(progress)
        if len(steps) == interrupt_step:
            raise KeyboardInterrupt

    uninterrupted, _ = make_trainer(make_bars, recipe)
    expected = uninterrupted.run_training()
    with pytest.raises(KeyboardInterrupt):
        make_trainer(make_bars, recipe, snapshot_path=tmp_path / "snapshot", on_progress=interrupt_training)[
            0
        ].run_training()
    resumed, _ = make_trainer(
        make_bars, recipe, snapshot_path=tmp_path / "snapshot", on_progress=interrupt_training
    )
    state = resumed.run_training()
    assert has_equal_weights(resumed.model.state_dict(), uninterrupted.model.state_dict())
    assert [checkpoint.loss for checkpoint in state.checkpoints] == [
        checkpoint.loss for checkpoint in expected.checkpoints
    ]
    # Only the interrupted step is repeated.
    assert len(steps) == 1 + 20 * len(uninterrupted._phases)


def test_divergence_restores_best_weights(make_bars):
    def corrupt_weights(progress):
        if progress.epoch > 2:
            nn.init.constant_(trainer.model[-1].weight, torch.nan)

    trainer, evaluated_weights = make_trainer(make_bars, Standard(), on_progress=corrupt_weights)
    assert trainer.run_training().diverged == 2.25
    assert has_equal_weights(trainer.model.state_dict(), evaluated_weights[4])


def test_orthogonalization_keeps_singular_vectors_and_equalizes_singular_values():
    matrix = torch.randn(40, 12, generator=torch.Generator().manual_seed(0))
    left, _, right = torch.linalg.svd(matrix, full_matrices=False)
    singular_values = left.T @ orthogonalize_matrix(matrix) @ right.T
    assert singular_values.allclose(singular_values.diag().diag(), atol=1e-4)
    assert 0.65 < singular_values.diag().min() <= singular_values.diag().max() < 1.25


def test_augmentation_crops_and_flips_each_image_by_its_key():
    x = torch.zeros(400, 1, 16, 16)
    x[:, 0, 5, 3] = 1
    augmented = augment_images(x, torch.arange(400), "crop-flip")
    positions = {tuple(position) for position in augmented.nonzero()[:, 2:].tolist()}
    assert positions == {(row, column) for row in (4, 5, 6) for column in (2, 3, 4, 11, 12, 13)}
    assert augment_images(x[7:9], torch.arange(7, 9), "crop-flip").equal(augmented[7:9])
