"""The frequency-transfer study: fine-tuning on frequency-filtered adversarial examples."""

from dataclasses import replace
from functools import partial
from typing import Annotated, ClassVar, NamedTuple

import torch
from pydantic import Field
from torch import Tensor, nn

from brittle.attacks import PGD, Square
from brittle.core.errors import NonResumableError
from brittle.evaluation.attack.config import AttackConfig
from brittle.evaluation.studies.bands import BANDS, FULL_BAND, Band, describe_bands
from brittle.evaluation.studies.context import CALIBRATION_IMAGE_COUNT, StudyContext, format_budget
from brittle.evaluation.studies.estimates import (
    describe_effect,
    estimate_difference,
    estimate_fraction,
    format_baseline_warning,
)
from brittle.evaluation.studies.model_dataset import ModelDataset
from brittle.evaluation.studies.study import (
    AttackingStudy,
    Count,
    ImageCount,
    Positive,
    ShardFunction,
    TrainingStudy,
)
from brittle.schemas.study import Estimate
from brittle.training import recipes
from brittle.training.trainable_copy import TrainableCopy
from brittle.transfer import Transfer

# Accuracy under PGD before and after fine-tuning, as the dissertation reports it.
CLAIMED_ACCURACIES = (0.136, 0.591)
ONLINE_STEPS = 3
BEFORE, ONLINE, UNFILTERED = "before", "control: online PGD training", "control: unfiltered examples"
CLEAN, REPLAYED, FRESH = "Clean", "Replayed PGD", "Fresh PGD"
TRANSFER, SQUARE, WORST = "Black-box: transfer", "Black-box: Square", "Worst case"
# Not an attack within the budget, since the filter changes the image by far more than eps.
FILTERED = "Replayed and filtered"
METRICS = (CLEAN, REPLAYED, FRESH, TRANSFER, SQUARE, WORST, FILTERED)
# Per-image correctness by arm and metric.
Results = dict[str, dict[str, Tensor]]


class Arm(NamedTuple):
    band: Band
    # Whether the training images are adversarial examples of the original model.
    is_adversarial: bool
    frozen_fraction: float = 0.0
    is_online: bool = False


FILTERS = BANDS | {"low and middle": Band(high=BANDS["middle"].high)}
TREATMENTS = {
    f"{name} band{suffix}": Arm(band, True, frozen_fraction)
    for name, band in FILTERS.items()
    for suffix, frozen_fraction in (("", 0.0), (", early layers frozen", 0.5))
}
CONTROLS = {f"control: {name} band of clean images": Arm(band, False) for name, band in FILTERS.items()} | {
    UNFILTERED: Arm(FULL_BAND, True),
    ONLINE: Arm(FULL_BAND, False, is_online=True),
}
ARMS = TREATMENTS | CONTROLS


class FrequencyTransfer(TrainingStudy, AttackingStudy):
    """Does fine-tuning on frequency-filtered adversarial examples help?

    A dissertation from Grenoble reports that it does, with no statistical test and no black-box attack.
    """

    measure = "Best change in accuracy under fresh PGD from fine-tuning on filtered examples"
    default_image_counts = (700, 250)
    quick_options: ClassVar = {"train_images": 1000, "epochs": 2, "seeds": 3, "steps": 10, "queries": 40}

    train_images: ImageCount = 4000
    epochs: Count = 4
    # A tenth of the default for training.
    learning_rate: Positive = 3e-4
    # Square's query budget per image.
    queries: Annotated[int, Field(ge=1, le=100_000)] = 150

    def validate_context(self, context: StudyContext) -> None:
        super().validate_context(context)
        for dataset in context.datasets:
            make_trainable_copy(dataset)

    def prepare(self, context: StudyContext) -> dict[str, Tensor]:
        """Generate the examples that all seeds use, and evaluate the original models."""
        assert context.training_data
        ball = context.get_ball(
            dataset=_split_dataset(context.datasets[0])[0], accuracy=CLAIMED_ACCURACIES[0]
        )
        config, shared = AttackConfig(PGD(self.steps), ball.norm, ball.eps), context.shared
        transfer_config = AttackConfig(Transfer(), ball.norm, ball.eps, has_surrogates=True)
        surrogate = self.train_network(context.training_data, 0)
        for index, dataset in enumerate(context.datasets):
            context.on_stage(f"generating examples on {dataset.name}")
            test_set = _split_dataset(dataset)[1]
            shared[f"{index}/training"] = dataset.with_images(context.training_data).generate_examples(config)
            shared[f"{index}/replayed"] = test_set.generate_examples(config)
            shared[f"{index}/transfer"] = test_set.with_model(
                surrogate, is_stochastic=False
            ).generate_examples(transfer_config)
            shared[f"{index}/{BEFORE}"] = self._evaluate_model(test_set, index, FULL_BAND, context)
        return shared

    def list_shards(self, context: StudyContext) -> list[ShardFunction]:
        return [partial(self.run_seed, seed_index) for seed_index in range(self.seeds)]

    def run_seed(self, seed_index: int, context: StudyContext) -> dict[str, Tensor]:
        training_data, results = context.training_data, {}
        assert training_data
        for index, dataset in enumerate(context.datasets):
            for name, arm in ARMS.items():
                context.on_stage(f"fine-tuning {dataset.name}: {name}")
                images = context.shared[f"{index}/training"] if arm.is_adversarial else training_data.x
                filtered = replace(training_data, x=arm.band.filter_images(images))
                recipe = recipes.PGD(context.get_ball(), ONLINE_STEPS) if arm.is_online else None
                copy = make_trainable_copy(dataset, arm.frozen_fraction)
                self.train_network(filtered, seed_index, copy, recipe, learning_rate=self.learning_rate)
                test_set = _split_dataset(dataset)[1].with_model(copy.network)
                results[f"{index}/{name}"] = self._evaluate_model(test_set, index, arm.band, context)
        return results

    def summarize_seeds(self, results: dict[str, Tensor], context: StudyContext) -> None:
        stored = context.shared | results
        for index, dataset in enumerate(context.datasets):
            by_arm = {
                name: dict(zip(METRICS, stored[f"{index}/{name}"].unbind(-1), strict=True))
                for name in (BEFORE, *ARMS)
            }
            test_set = _split_dataset(dataset)[1]
            self._record_tables(test_set, by_arm, context)
            context.recorder.headlines[dataset.name] = _record_findings(test_set, by_arm, context)

    def _evaluate_model(
        self, test_set: ModelDataset, index: int, band: Band, context: StudyContext
    ) -> Tensor:
        """Return the correctness of model `index` or a copy of it, with shape (images, len(METRICS))."""
        ball, replayed = context.get_ball(), context.shared[f"{index}/replayed"]
        # So few queries would all be spent on the schedule's largest windows, so it is compressed.
        square = Square(self.queries, begin=50, end=max(10_000, self.queries))
        columns = [
            test_set.clean_correct,
            test_set.clean_correct & test_set.is_correct(replayed),
            test_set.is_robust(PGD(self.steps), ball),
            test_set.clean_correct & test_set.is_correct(context.shared[f"{index}/transfer"]),
            test_set.is_robust(square, ball),
        ]
        worst_case = torch.stack(columns).all(0)
        if worst_case.any():
            worst_case[worst_case.clone()] = context.audit_robustness(test_set[worst_case])
        return torch.stack([*columns, worst_case, test_set.is_correct(band.filter_images(replayed))], 1)

    def _record_tables(self, test_set: ModelDataset, results: Results, context: StudyContext) -> None:
        experiment = context.recorder.open_experiment(
            "Fine-tuning",
            f"PGD examples of {len(context.training_data or ()):,} training images are generated once, "
            "filtered, and given their true labels. Copies of the model are fine-tuned on them for "
            f"{self.epochs} epochs with {self.seeds} seeds, and tested on {len(test_set):,} unfiltered "
            f"images at {format_budget(context.get_ball())}. Replayed examples come from the original "
            f"model, and fresh ones from the copy. Transfer uses an independently trained {self.network}, "
            f"and Square makes {self.queries:,} queries. The worst case combines all of these with an "
            "audit. Only the filtered replays match a copy's training distribution, and there the attacker "
            f"knows neither the copy nor its filter. {describe_bands(test_set.x.shape[3])}",
        )
        for name in (BEFORE, _find_best_arm(results, FRESH), UNFILTERED, ONLINE):
            cells = {
                metric: estimate_fraction(results[name][metric]) for metric in (CLEAN, REPLAYED, FRESH, WORST)
            }
            experiment.add_row(f"{test_set.name}: the best arm and its controls", name, cells, "Attack")
        for name, metrics in results.items():
            cells = {metric: estimate_fraction(correct) for metric, correct in metrics.items()}
            experiment.add_row(f"{test_set.name}: accuracy", name, cells)
            if name != BEFORE:
                cells = {
                    metric: estimate_difference(metrics[metric], results[BEFORE][metric])
                    for metric in METRICS
                }
                experiment.add_row(f"{test_set.name}: change, in points", name, cells)


def make_trainable_copy(dataset: ModelDataset, frozen_fraction: float = 0.0) -> TrainableCopy:
    """Copy the model, and check that the copy returns the same logits as `dataset.classifier`."""
    sample = dataset.x[:2]
    if isinstance(dataset.model, nn.Module):
        copy, expected = TrainableCopy(dataset.model, sample, frozen_fraction), dataset.compute_logits(sample)
        with torch.no_grad():
            output = copy(sample)
        has_shape = isinstance(output, Tensor) and output.shape == expected.shape
        if has_shape and (dataset.classifier.is_stochastic or torch.allclose(output, expected, 1e-3, 1e-3)):
            return copy
    raise NonResumableError(
        f"{dataset.name} cannot be fine-tuned: pass a module that returns logits, or an ONNX file."
    )


def _split_dataset(dataset: ModelDataset) -> tuple[ModelDataset, ModelDataset]:
    """Return the images that calibrate the budget, and the test images."""
    split = min(CALIBRATION_IMAGE_COUNT, len(dataset) * 2 // 5)
    return dataset[:split], dataset[split:]


def _find_best_arm(results: Results, metric: str) -> str:
    return max(TREATMENTS, key=lambda name: int(results[name][metric].sum()))


def _record_findings(test_set: ModelDataset, results: Results, context: StudyContext) -> Estimate:
    """Return the best arm's gain under fresh PGD."""
    claimed_gain = CLAIMED_ACCURACIES[1] - CLAIMED_ACCURACIES[0]
    comparisons = {1: "exceeds", 0: "is compatible with", -1: "falls short of"}

    def estimate_gain(arm: str, metric: str, baseline: str = BEFORE) -> Estimate:
        return estimate_difference(results[arm][metric], results[baseline][metric], len(TREATMENTS))

    def describe_change(arm: str, metric: str) -> str:
        before, after = (estimate_fraction(results[name][metric]) for name in (BEFORE, arm))
        return f"from {before} to {after}, a change of {estimate_gain(arm, metric)}"

    def describe_replay(metric: str) -> str:
        arm = _find_best_arm(results, metric)
        comparison = comparisons[estimate_gain(arm, metric).compare_to(claimed_gain)]
        return f"the best arm ({arm}) goes {describe_change(arm, metric)}, which {comparison} that rise."

    best = _find_best_arm(results, FRESH)
    gain = estimate_gain(best, FRESH)
    summary = "helps" if gain.compare_to() > 0 else "does not measurably help"
    caveat = " against PGD, though not measurably in the worst case" * (
        gain.compare_to() > 0 >= estimate_gain(best, WORST).compare_to()
    )
    clean_control = next(name for name, arm in CONTROLS.items() if arm == Arm(TREATMENTS[best].band, False))
    for text in (
        f"Fine-tuning on filtered examples {summary} {test_set.name}{caveat}: the best arm ({best}) takes "
        f"accuracy under fresh PGD {describe_change(best, FRESH)}."
        + format_baseline_warning(gain, results[best][FRESH], test_set.y),
        f"The change {comparisons[gain.compare_to(claimed_gain)]} the rise of {100 * claimed_gain:.1f} "
        f"points that a dissertation reports. On replayed examples {describe_replay(REPLAYED)} If they are "
        f"filtered too, {describe_replay(FILTERED)}",
        "The arm that is best under fresh PGD "
        f"{describe_effect(estimate_gain(best, WORST), 'worst-case accuracy')}. It "
        f"{describe_effect(estimate_gain(best, CLEAN), 'clean accuracy')}.",
        f"It {describe_effect(estimate_gain(best, TRANSFER), 'accuracy under transfer')}. "
        f"It {describe_effect(estimate_gain(best, SQUARE), 'accuracy under Square')}.",
        f"Under fresh PGD it gains {estimate_gain(best, FRESH, UNFILTERED)} over unfiltered examples, "
        f"{estimate_gain(best, FRESH, clean_control)} over the same band of clean images, and "
        f"{estimate_gain(best, FRESH, ONLINE)} over online PGD training.",
    ):
        context.recorder.add_finding(test_set.name, text)
    return gain
