"""The linearity study."""

import math
from dataclasses import replace
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from brittle.attacks import FGSM
from brittle.core import draws
from brittle.core.criterion import gather_class_logits
from brittle.core.norms import sum_per_sample
from brittle.core.threat import LpBall
from brittle.evaluation.studies.context import StudyContext, format_budget
from brittle.evaluation.studies.estimates import (
    bootstrap_statistic,
    describe_effect,
    estimate_difference,
    estimate_fraction,
    estimate_mean,
    estimate_ratio,
)
from brittle.evaluation.studies.model_dataset import ModelDataset
from brittle.evaluation.studies.study import TrainingStudy
from brittle.schemas.study import Estimate

# Multiples of the budget.
SWEEP_MULTIPLIERS = (-4, -3, -2, -1, 0, 1, 2, 3, 4)
EPS_MULTIPLIERS = (0.25, 0.5, 1, 2, 4, 8)
# Fractions of the image's values that may be perturbed.
SUBSET_FRACTIONS = (1 / 256, 1 / 64, 1 / 16, 1 / 4, 1)
# Multiples of the image's sides.
SCALES = (0.25, 0.5, 1, 2)
MIN_SIDE = 4
LINEAR_MODEL = "linear model"
# A model is nearly linear if its margin gain is within this fraction of the first-order prediction.
LINEARITY_TOLERANCE = 0.2


class Linearity(TrainingStudy):
    """Is the model fragile because it is too linear?

    Goodfellow et al. (2015) argue that a change of ε in each of n values moves a linear score by ε·n times
    the mean weight, while noise moves it in proportion to √n.
    """

    measure = "Actual over predicted margin gain of one FGSM step"
    quick_options: ClassVar = {"train_images": 2000, "epochs": 3, "seeds": 3}
    trains = "optionally"
    norms = ("linf",)

    def prepare(self, context: StudyContext) -> None:
        super().prepare(context)
        if not context.training_data:
            context.recorder.add_note(
                "With training data, this study also trains linear models and networks at several image "
                "sizes."
            )

    def examine(self, dataset: ModelDataset, context: StudyContext) -> Estimate:
        ball = context.get_ball()
        context.on_stage(f"measuring the linearity of {dataset.name}")
        margin = _MarginModel(dataset.correct_subset, ball)
        gain_ratio = self._measure_local_linearity(margin, context)
        self._measure_logit_sweep(margin, context)
        self._measure_dimension_scaling(margin, context)
        return gain_ratio

    def _measure_local_linearity(self, margin: "_MarginModel", context: StudyContext) -> Estimate:
        model_name = margin.dataset.name
        experiment = context.recorder.open_experiment(
            "Local linearity",
            "The margin is the runner-up class's logit minus the true class's. The first table divides its "
            "gain under an FGSM step by the first-order prediction, and the second compares the gradients "
            "before and after the step. Both values are 1 for a linear model.",
        )
        end_points = {
            f"{multiplier:g}": margin.perturb_images(multiplier * margin.gradient.sign())
            for multiplier in EPS_MULTIPLIERS
        }
        ratios = {
            name: estimate_ratio(margin.measure_gain(end_point), margin.predict_gain(end_point))
            for name, end_point in end_points.items()
        }
        cosines = {
            name: estimate_mean(
                functional.cosine_similarity(
                    margin.gradient.flatten(1), margin.compute_gradient(end_point).flatten(1), eps=1e-30
                )
            )
            for name, end_point in end_points.items()
        }
        experiment.add_row("Actual over predicted gain", model_name, ratios, margin.axis_label)
        experiment.add_row("Cosine to the clean image's gradient", model_name, cosines, margin.axis_label)
        is_linear = (
            ratios["1"].compare_to(1 - LINEARITY_TOLERANCE)
            > 0
            > ratios["1"].compare_to(1 + LINEARITY_TOLERANCE)
        )
        is_nonlinear = (
            ratios["1"].compare_to(1 - LINEARITY_TOLERANCE) < 0
            or ratios["1"].compare_to(1 + LINEARITY_TOLERANCE) > 0
        )
        summary = "nearly linear" if is_linear else "not linear" if is_nonlinear else "not clearly linear"
        context.recorder.add_finding(
            model_name,
            f"{model_name} is {summary} within {format_budget(margin.ball)}: one FGSM step achieves "
            f"{ratios['1']} of the gain that the gradient predicts, and the gradient keeps a cosine of "
            f"{cosines['1']}.",
        )
        return ratios["1"]

    def _measure_logit_sweep(self, margin: "_MarginModel", context: StudyContext) -> None:
        dataset = margin.dataset
        experiment = context.recorder.open_experiment(
            "Logits along a line",
            "Mean logits, minus the mean over the classes, along the attack and along noise.",
        )
        for line, signs in (("attack", margin.gradient.sign()), ("noise", margin.noise)):
            logits_by_step = {
                f"{step:g}": dataset.compute_logits(margin.perturb_images(step * signs)).nan_to_num(0, 0, 0)
                for step in SWEEP_MULTIPLIERS
            }
            for name, classes in (("true class", dataset.y), ("runner-up class", margin.target_class)):
                cells = {
                    step: estimate_mean(gather_class_logits(logits, classes) - logits.mean(1))
                    for step, logits in logits_by_step.items()
                }
                experiment.add_row(f"{dataset.name}: logits", f"{name}, {line}", cells, margin.axis_label)

    def _measure_dimension_scaling(self, margin: "_MarginModel", context: StudyContext) -> None:
        dataset, value_count = margin.dataset, margin.dataset.x[0].numel()
        experiment = context.recorder.open_experiment(
            "Input dimension",
            "Only a random subset of the image's values may change. The linear model is the network's own "
            "first-order expansion, whose gain grows in proportion to the count by construction: the "
            "question is whether the network follows it. Noise is shown by the absolute change that it "
            "makes.",
        )
        counts = sorted({math.ceil(fraction * value_count) for fraction in SUBSET_FRACTIONS})
        ranks = (
            draws.sample_uniform(draws.derive(dataset.keys, "subset"), value_count)
            .argsort(1)
            .view_as(dataset.x)
        )
        gains: dict[str, list[Tensor]] = {"attack": [], "attack on the linear model": [], "noise": []}
        for count in counts:
            end_point, noisy = (
                margin.perturb_images(signs * (ranks < count))
                for signs in (margin.gradient.sign(), margin.noise)
            )
            for series, gain in zip(
                gains.values(),
                (
                    margin.measure_gain(end_point),
                    margin.predict_gain(end_point),
                    margin.measure_gain(noisy).abs(),
                ),
                strict=True,
            ):
                series.append(gain)
        log_counts = torch.tensor(counts).double().log()
        weights = (log_counts - log_counts.mean()) / (log_counts - log_counts.mean()).square().sum()
        exponents = {
            name: bootstrap_statistic(lambda means: means.log() @ weights, torch.stack(series, 1))
            for name, series in gains.items()
        }
        for name, series in gains.items():
            cells = {f"{count:,}": estimate_mean(gain) for count, gain in zip(counts, series, strict=True)}
            experiment.add_row(
                f"{dataset.name}: margin gain", name, cells, "Values changed", logarithmic=True
            )
        experiment.add_row("Exponent of the gain's growth", dataset.name, exponents)
        context.recorder.add_finding(
            dataset.name,
            f"With n values changed, the attack's effect grows as n to the power {exponents['attack']}, and "
            f"that of noise as {exponents['noise']}. The linear explanation predicts 1 and 0.5.",
        )

    def run_seed(self, seed_index: int, context: StudyContext) -> dict[str, Tensor]:
        first, results = context.datasets[0], {}
        assert context.training_data
        for kind in (LINEAR_MODEL, self.network):
            for name, size in _list_sizes(first).items():
                context.on_stage(f"training a {kind} at {name}")
                training_data, test_data = (
                    replace(dataset, x=functional.interpolate(dataset.x, size, mode="area"))
                    for dataset in (context.training_data, first)
                )
                network = _SoftmaxRegression(training_data) if kind == LINEAR_MODEL else None
                trained = test_data.with_model(
                    self.train_network(training_data, seed_index, network), is_stochastic=False
                )
                results[f"{kind}, clean/{name}"] = trained.clean_correct
                results[f"{kind}, attacked/{name}"] = trained.is_robust(FGSM(), context.get_ball())
        return results

    def summarize_seeds(self, results: dict[str, Tensor], context: StudyContext) -> None:
        experiment = context.recorder.open_experiment(
            "Image size",
            f"Softmax regressions and {self.network} networks are trained on "
            f"{len(context.training_data or ()):,} resized images with {self.seeds} seeds, and attacked "
            f"with FGSM at {format_budget(context.get_ball())}. Upsampling adds dimensions but no "
            "information, so the signal grows with the attack, as Tanay and Griffin (2016) objected.",
        )
        smallest, *_, largest = sizes = _list_sizes(context.datasets[0])
        for kind in (LINEAR_MODEL, self.network):
            for row in (f"{kind}, clean", f"{kind}, attacked"):
                cells = {name: estimate_fraction(results[f"{row}/{name}"]) for name in sizes}
                experiment.add_row("Accuracy by image size", row, cells, "Image size")
            small_flips, large_flips = (
                results[f"{kind}, clean/{name}"] & ~results[f"{kind}, attacked/{name}"]
                for name in (smallest, largest)
            )
            change = estimate_difference(large_flips, small_flips)
            context.recorder.add_finding(
                None,
                f"For a {kind}, going from {smallest} to {largest} pixels "
                f"{describe_effect(change, 'the fraction of images that FGSM flips')}, "
                f"from {estimate_fraction(small_flips)} to {estimate_fraction(large_flips)}.",
            )


class _MarginModel:
    """Each image's logit margin of its runner-up class over its label, and the gradient of that margin."""

    def __init__(self, dataset: ModelDataset, ball: LpBall) -> None:
        self.dataset, self.ball = dataset, ball
        self.axis_label = f"Step, in multiples of {format_budget(ball)}"
        logits = dataset.compute_logits(dataset.x)
        self.target_class = logits.scatter(1, dataset.y[:, None], -math.inf).argmax(1)
        self._clean_margin = self._compute_margin(logits, slice(None))
        self.gradient = self.compute_gradient(dataset.x)
        self.noise = draws.sample_signs(draws.derive(dataset.keys, "noise"), *dataset.x.shape[1:])

    def perturb_images(self, steps: Tensor) -> Tensor:
        return self.dataset.x.add(steps, alpha=self.ball.eps).clamp_(0, 1)

    def measure_gain(self, images: Tensor) -> Tensor:
        return self._compute_margin(self.dataset.compute_logits(images), slice(None)) - self._clean_margin

    def predict_gain(self, images: Tensor) -> Tensor:
        return sum_per_sample(self.gradient * (images - self.dataset.x)).flatten()

    def compute_gradient(self, images: Tensor) -> Tensor:
        logits = self.dataset.classifier.compute_logits
        return self.dataset.compute_gradient(
            images, lambda batch, selection: self._compute_margin(logits(batch), selection)
        )

    def _compute_margin(self, logits: Tensor, selection: slice) -> Tensor:
        return gather_class_logits(logits, self.target_class[selection]) - gather_class_logits(
            logits, self.dataset.y[selection]
        )


class _SoftmaxRegression(nn.Module):
    """Inputs are scaled so that one learning rate suits every image size."""

    def __init__(self, training_data: ModelDataset) -> None:
        super().__init__()
        value_count, class_count = training_data.x[0].numel(), training_data.classifier.class_count
        self.weight = nn.Parameter(training_data.x.new_zeros(class_count, value_count))
        self.bias = nn.Parameter(training_data.x.new_zeros(class_count))
        self.input_scale = 4000 / value_count

    def forward(self, images: Tensor) -> Tensor:
        return functional.linear((images.flatten(1) - 0.5) * self.input_scale, self.weight, self.bias)


def _list_sizes(dataset: ModelDataset) -> dict[str, tuple[int, int]]:
    sizes = [(round(scale * dataset.x.shape[2]), round(scale * dataset.x.shape[3])) for scale in SCALES]
    return {f"{height}×{width}": (height, width) for height, width in sizes if min(height, width) >= MIN_SIDE}
