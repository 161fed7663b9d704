"""The features study: training on robust and non-robust data sets."""

import math
from dataclasses import replace
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from brittle.attacks import BIM
from brittle.core import draws
from brittle.core.norms import L2, TINY
from brittle.core.threat import LpBall
from brittle.evaluation.attack.config import AttackConfig
from brittle.evaluation.studies.context import (
    CALIBRATION_IMAGE_COUNT,
    StudyContext,
    calibrate_ball,
    format_budget,
)
from brittle.evaluation.studies.estimates import (
    describe_effect,
    estimate_difference,
    estimate_fraction,
    estimate_median,
)
from brittle.evaluation.studies.model_dataset import ModelDataset
from brittle.evaluation.studies.study import (
    AttackingStudy,
    Count,
    Positive,
    ShardFunction,
    Study,
    TrainingStudy,
)
from brittle.models.layers import Layer, capture_activations, find_layer
from brittle.schemas.study import Estimate
from brittle.training import recipes

# The paper's 1,000 steps of 0.1 on CIFAR-10, as an RMS change. With fewer steps, the first are larger.
PAPER_STEPS, PAPER_STEP_SIZE, MAX_STEP_SCALE = 1000, 0.1 / math.sqrt(3072), 12.0
# By default, `reach` is the radius at which the targeted attack has about this success rate.
TARGET_SUCCESS_RATE = 0.9
ORIGINAL, CONTROL = "original images", "control: random labels, no attack"
ROBUST_NETWORK = "the adversarially trained network"
# The paper's robust model is trained at twice the radius of its main test.
TRAINING_EPS_MULTIPLIER, TRAINING_ATTACK_STEPS = 2.0, 3
MATCHED, RANDOM, NEXT = "matched features", "random targets", "next-class targets"


class Correctness(NamedTuple):
    """Boolean tensors of shape (seeds, images)."""

    clean: Tensor
    robust: Tensor


class Features(TrainingStudy, AttackingStudy):
    """Are the model's adversarial directions features that generalise?

    The data sets are those of Ilyas et al. (2019). Matching an ordinary model's features gives their
    non-robust set. Matching a robust model's gives the robust set, so the study trains one with PGD.
    """

    measure = "Accuracy of networks trained only on relabelled adversarial examples"
    default_image_counts = (1000, 300)
    quick_options: ClassVar = {
        "train_images": 4000,
        "epochs": 3,
        "seeds": 3,
        "steps": 8,
        "matching_steps": 20,
    }
    norms = ("l2",)

    steps: Count = 15
    epochs: Count = 6
    matching_steps: Count = 40
    # The L2 norm of the perturbations that carry the new labels.
    reach: Positive | None = None
    # The layer whose activations are matched. By default, the last hidden layer.
    layer: str | None = None

    def validate_context(self, context: StudyContext) -> None:
        super().validate_context(context)
        for dataset in context.datasets:
            self._find_layer(dataset)

    def prepare(self, context: StudyContext) -> dict[str, Tensor]:
        """Train the baselines: on the original images, with true and with random labels."""
        training_data = context.training_data
        assert training_data
        original = self._train_and_evaluate(ORIGINAL, training_data, context)
        control = self._train_and_evaluate(
            CONTROL, replace(training_data, y=_shuffle_labels(training_data)), context
        )
        return {**original._asdict(), CONTROL: control.clean}

    def list_shards(self, context: StudyContext) -> list[ShardFunction]:
        """Return the models' shards and the robust network's. All seeds of a shard share its data sets."""
        return [*Study.list_shards(self, context), self._examine_robust_network]

    def examine(self, dataset: ModelDataset, context: StudyContext) -> Estimate:
        assert context.training_data
        training_data = dataset.with_images(context.training_data)
        accuracy = self._train_on_relabelled(training_data, context)
        finding = self._train_on_matched_features(training_data, self._find_layer(training_data), context)
        context.recorder.add_finding(dataset.name, finding)
        return accuracy

    def _examine_robust_network(self, context: StudyContext) -> None:
        training_data = context.training_data
        assert training_data
        context.on_stage("training a network with PGD")
        recipe = recipes.PGD(context.get_ball(), TRAINING_ATTACK_STEPS, reach=TRAINING_EPS_MULTIPLIER)
        network = self.train_network(training_data, self.seeds, recipe=recipe)
        self._evaluate_networks(ROBUST_NETWORK, [network], context)
        dataset = replace(training_data.with_model(network, is_stochastic=False), name=ROBUST_NETWORK)
        layer = find_layer(network, training_data.x)
        context.recorder.add_finding(None, self._train_on_matched_features(dataset, layer, context))

    def _train_on_relabelled(self, training_data: ModelDataset, context: StudyContext) -> Estimate:
        model_name, attack = training_data.name, BIM(self.steps, 2.5 / self.steps)
        context.on_stage(f"relabelling adversarial examples of {model_name}")
        sample = training_data[:CALIBRATION_IMAGE_COUNT]

        def generate_targeted(subset: ModelDataset, labels: Tensor, ball: LpBall) -> ModelDataset:
            return replace(
                subset,
                x=subset.generate_examples(AttackConfig(attack, ball.norm, ball.eps), labels),
                y=labels,
            )

        def is_robust(ball: LpBall) -> Tensor:
            return ~generate_targeted(sample, _shuffle_labels(sample), ball).clean_correct

        ball = (
            LpBall(L2(), self.reach)
            if self.reach
            else calibrate_ball(L2(), sample, is_robust, 1 - TARGET_SUCCESS_RATE)
        )
        targets = {
            RANDOM: _shuffle_labels(training_data),
            NEXT: (training_data.y + 1) % training_data.classifier.class_count,
        }
        results = {}
        for name, labels in targets.items():
            constructed = generate_targeted(training_data, labels, ball)
            self._record_dataset(
                f"{model_name}, {name}",
                constructed,
                context,
                {"L2 perturbation": estimate_median(L2().compute_norm(constructed.x - training_data.x))},
            )
            results[name] = self._train_and_evaluate(f"{model_name}, {name}", constructed, context)
        accuracy = estimate_fraction(results[RANDOM].clean)
        gain = estimate_difference(results[RANDOM].clean, context.shared[CONTROL])
        summary = (
            "carry features that generalise" if gain.compare_to() > 0 else "carry no measurable features"
        )
        context.recorder.add_finding(
            model_name,
            f"The adversarial perturbations of {model_name} {summary}: networks that see only examples of "
            f"{format_budget(ball)} labelled with their random targets reach {accuracy} accuracy on real "
            f"images, a gain of {gain} over random labels alone.",
        )
        gain = estimate_difference(results[NEXT].clean, context.shared[CONTROL])
        control = estimate_fraction(context.shared[CONTROL])
        context.recorder.add_finding(
            model_name,
            f"With the next class as each image's target, so that all its other features mislead, they reach "
            f"{estimate_fraction(results[NEXT].clean)} accuracy. Compared with the {control} of random "
            f"labels alone, that {describe_effect(gain, 'accuracy')}.",
        )
        return accuracy

    def _train_on_matched_features(
        self, training_data: ModelDataset, layer: Layer, context: StudyContext
    ) -> str:
        model_name = training_data.name
        original = Correctness(context.shared["clean"], context.shared["robust"])
        context.on_stage(f"matching the features of {model_name}")

        def compute_features(images: Tensor) -> Tensor:
            _, (features,) = capture_activations(training_data.classifier.compute_logits, images, [layer])
            return features.flatten(1)

        def match_batch(batch: slice) -> Tensor:
            subset, point = training_data[batch], starts[batch]
            with torch.no_grad():
                target_features = compute_features(subset.x.clone())
            first_scale = min(max(PAPER_STEPS / self.matching_steps, 1), MAX_STEP_SCALE)
            for step_scale in torch.linspace(first_scale, 1, self.matching_steps).tolist():
                gradient = subset.compute_gradient(
                    point,
                    lambda images, selection: (
                        (compute_features(images) - target_features[selection]).square().sum(1)
                    ),
                )
                point = point.sub(
                    L2().normalize(gradient), alpha=step_scale * PAPER_STEP_SIZE * math.sqrt(point[0].numel())
                )
                point.clamp_(0, 1)
            with torch.no_grad():
                before, after = (
                    (compute_features(images.clone()) - target_features).norm(dim=1)
                    for images in (starts[batch], point)
                )
            remaining_fractions[batch] = after / before.clamp_(min=TINY)
            return point

        starts = training_data.x[_sample_permutation(training_data, "start")]
        remaining_fractions = training_data.x.new_zeros(len(training_data))
        constructed = replace(
            training_data, x=torch.cat(training_data.batching.map_batches(len(training_data), match_batch))
        )
        self._record_dataset(
            f"{model_name}, {MATCHED}",
            constructed,
            context,
            {"L2 perturbation": estimate_median(L2().compute_norm(constructed.x - starts))},
        )
        results = self._train_and_evaluate(f"{model_name}, {MATCHED}", constructed, context)
        # Clean accuracies differ, so robustness is compared only where all networks are correct.
        always_correct = (results.clean & original.clean).all(0)
        comparison = ""
        if always_correct.sum() > 1:
            gain = estimate_difference(results.robust[:, always_correct], original.robust[:, always_correct])
            effect = describe_effect(gain, "robustness")
            comparison = f" On images that all of them classify correctly, the matched set {effect}."
        remaining = estimate_median(remaining_fractions).model_copy(update={"unit": "share"})
        return (
            f"Unrelated images matched to the {layer.name} of {model_name} train networks to "
            f"{estimate_fraction(results.clean)} accuracy, and {estimate_fraction(results.robust)} at "
            f"{format_budget(context.get_ball())}. The original images give "
            f"{estimate_fraction(original.clean)} and {estimate_fraction(original.robust)}.{comparison} "
            f"The matching leaves {remaining} of the distance between the features."
        )

    def _train_and_evaluate(
        self, name: str, training_data: ModelDataset, context: StudyContext
    ) -> Correctness:
        context.on_stage(f"training on {name}")
        return self._evaluate_networks(
            name, [self.train_network(training_data, seed_index) for seed_index in range(self.seeds)], context
        )

    def _evaluate_networks(self, name: str, networks: list[nn.Module], context: StudyContext) -> Correctness:
        assert context.training_data
        ball = context.get_ball()
        datasets = [context.datasets[0].with_model(network, False) for network in networks]
        results = Correctness(
            torch.stack([dataset.clean_correct for dataset in datasets]),
            torch.stack([context.audit_robustness(dataset) for dataset in datasets]),
        )
        experiment = context.recorder.open_experiment(
            "Training on constructed data",
            f"On each set of {len(context.training_data):,} images, {self.seeds} {self.network} networks "
            f"are trained for {self.epochs} epochs. They are tested on real images with their true labels, "
            f"and audited. {ROBUST_NETWORK.capitalize()} is trained on the original images with PGD at "
            f"{TRAINING_EPS_MULTIPLIER:g} times the budget, and images that match its features are the "
            "robust data set.",
        )
        cells = {
            "Clean": estimate_fraction(results.clean),
            f"At {format_budget(ball)}": estimate_fraction(results.robust),
        }
        experiment.add_row("Accuracy on real images", name, cells, "Attack")
        return results

    def _record_dataset(
        self, name: str, constructed: ModelDataset, context: StudyContext, cells: dict[str, Estimate]
    ) -> None:
        experiment = context.recorder.open_experiment(
            "The data sets",
            "For the targets, an image is attacked towards a class and labelled as that class. For matched "
            "features, an unrelated image is changed until the model's features are those of a training "
            "image, whose label it takes. Large perturbations can carry features that humans see too.",
        )
        experiment.add_row(
            "Constructed data",
            name,
            {"The model predicts the label": estimate_fraction(constructed.clean_correct)} | cells,
        )
        experiment.add_images(
            name,
            [constructed.get_class_name(label) for label in constructed.y[:4].tolist()],
            constructed.x[:4],
        )

    def _find_layer(self, dataset: ModelDataset) -> Layer:
        return find_layer(dataset.classifier.compute_logits, dataset.x, self.layer, dataset.model)


def _shuffle_labels(training_data: ModelDataset) -> Tensor:
    """Permute the labels, so that classes keep their sizes and absent ones stay absent."""
    return training_data.y[_sample_permutation(training_data, "target")]


def _sample_permutation(dataset: ModelDataset, stage: str) -> Tensor:
    return draws.sample_uniform(draws.derive(dataset.keys, stage), 1)[:, 0].argsort()
