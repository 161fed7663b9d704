"""The activations study."""

from itertools import pairwise
from typing import ClassVar

import torch
from torch import Tensor

from brittle.core import draws
from brittle.evaluation.studies.context import StudyContext
from brittle.evaluation.studies.drift import Drift, list_hidden_layers, measure_drifts
from brittle.evaluation.studies.estimates import (
    bootstrap_statistic,
    estimate_fraction,
    estimate_mean,
    estimate_ratio,
)
from brittle.evaluation.studies.model_dataset import ModelDataset
from brittle.evaluation.studies.study import AttackingStudy, Count
from brittle.models.layers import Layer
from brittle.schemas.study import Estimate


class Activations(AttackingStudy):
    """Where does a perturbation grow?"""

    measure = "How many times further the first attack moves the logits than noise of equal size"
    quick_options: ClassVar = {"steps": 10}
    budgets = "several"

    # The number of most fragile channels to list.
    channels: Count = 8

    def validate_context(self, context: StudyContext) -> None:
        super().validate_context(context)
        for dataset in context.datasets:
            list_hidden_layers(dataset)

    def examine(self, dataset: ModelDataset, context: StudyContext) -> Estimate:
        dataset, layers, logit_ratios = (
            dataset.correct_subset,
            list_hidden_layers(dataset),
            dict[str, Estimate](),
        )
        stages, model_name = ["pixels", *(layer.name for layer in layers), "logits"], dataset.name
        for name, config in context.build_attack_configs().items():
            context.on_stage(f"measuring the drift of {model_name} under {name}")
            experiment = context.recorder.open_experiment(
                "Drift, layer by layer",
                "Drift is the L2 norm of a layer's change over that of its clean activations, on correctly "
                "classified images. The control is the attack's perturbation with shuffled values and random "
                "signs, which has the same size in every norm before clipping.",
            )
            examples = dataset.generate_examples(config)
            noisy = _make_matched_noise(dataset, examples)
            attacked, control = (measure_drifts(dataset, layers, images) for images in (examples, noisy))
            ratios = {
                stage: estimate_ratio(drift.relative, noise_drift.relative)
                for stage, drift, noise_drift in zip(stages, attacked, control, strict=True)
            }
            experiment.add_row(
                f"{model_name}: drift over that of noise", name, ratios, "Layer", logarithmic=True
            )
            for label, drifts in ((name, attacked), (f"noise like {name}", control)):
                cells = {
                    stage: estimate_mean(drift.relative) for stage, drift in zip(stages, drifts, strict=True)
                }
                experiment.add_row(f"{model_name}: drift", label, cells, "Layer", logarithmic=True)
            flips = {
                "Attack": estimate_fraction(dataset.is_flipped(examples)),
                "Noise": estimate_fraction(dataset.is_flipped(noisy)),
            }
            experiment.add_row("Images flipped", f"{model_name}, {name}", flips)
            drift_pairs = {
                stage: torch.stack([drift.relative, noise_drift.relative], 1)
                for stage, drift, noise_drift in zip(stages, attacked, control, strict=True)
                if ratios[stage].value
            }
            finding = _describe_growth(model_name, name, ratios["logits"], drift_pairs)
            context.recorder.add_finding(model_name, finding)
            self._record_fragile_channels(
                model_name, name, layers, attacked[1:-1], control[1:-1], context, not logit_ratios
            )
            logit_ratios[name] = ratios["logits"]
        experiment.add_row("Drift of the logits over that of noise", model_name, logit_ratios)
        return next(iter(logit_ratios.values()))

    def _record_fragile_channels(
        self,
        model_name: str,
        attack_name: str,
        layers: list[Layer],
        attacked: list[Drift],
        control: list[Drift],
        context: StudyContext,
        with_finding: bool,
    ) -> None:
        experiment = context.recorder.open_experiment(
            "Fragile channels",
            "A channel's fragility is its mean absolute change over its standard deviation on clean images. "
            "Channels are ranked on half of the images and measured on the other half, which avoids "
            "selection bias.",
        )
        names = [
            f"{layer.name} channel {channel}" for layer in layers for channel in range(layer.channel_count)
        ]
        scores, noise = (
            torch.cat([drift.fragility for drift in drifts], 1) for drifts in (attacked, control)
        )
        top_channels = scores[::2].mean(0).argsort(descending=True, stable=True)[: self.channels].tolist()
        rows = {names[index]: (scores[1::2, index], noise[1::2, index]) for index in top_channels}
        for name, (by_attack, by_noise) in (
            rows | {"Mean of all": (scores[1::2].mean(1), noise[1::2].mean(1))}
        ).items():
            experiment.add_row(
                f"{model_name}, {attack_name}: fragility",
                name,
                {"Attack": estimate_mean(by_attack), "Noise": estimate_mean(by_noise)},
            )
        if with_finding:
            ratio = estimate_ratio(scores[1::2, top_channels[0]], scores[1::2].mean(1))
            context.recorder.add_finding(
                model_name,
                f"The most fragile is {names[top_channels[0]]}, which moves {ratio} times as far as the "
                "average channel.",
            )


def _make_matched_noise(dataset: ModelDataset, examples: Tensor) -> Tensor:
    delta, keys = (examples - dataset.x).flatten(1), draws.derive(dataset.keys, "control")
    # One permutation suffices for all images, since each has independent signs.
    order = draws.sample_uniform(keys[:1], delta.shape[1])[0].argsort()
    noise = delta[:, order] * draws.sample_signs(draws.derive(keys, "signs"), delta.shape[1])
    return (dataset.x + noise.view_as(examples)).clamp_(0, 1)


def _describe_growth(
    model_name: str, attack_name: str, ratio: Estimate, drift_pairs: dict[str, Tensor]
) -> str:
    """`ratio` is at the logits. `drift_pairs` has each image's drift under the attack and under noise."""
    if ratio.value is None:
        return f"Noise matched to {attack_name} does not move the logits of {model_name}: no ratio exists."
    if ratio.compare_to(1) <= 0:
        return f"{attack_name} moves the logits of {model_name} no further than noise: {ratio} times as far."
    gains = {
        stage: bootstrap_statistic(
            lambda means: (means[:, 2] / means[:, 3]) / (means[:, 0] / means[:, 1]),
            torch.cat([before, after], 1),
            len(drift_pairs) - 1,
        )
        for (_, before), (stage, after) in pairwise(drift_pairs.items())
    }
    steepest = max(gains, key=lambda stage: gains[stage].value or 0)
    return (
        f"{attack_name} moves the logits of {model_name} {ratio} times as far as noise of equal "
        f"size. The ratio grows most at {steepest}, by a factor of {gains[steepest]}."
    )
