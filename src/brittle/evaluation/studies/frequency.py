"""The frequency study."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Annotated, ClassVar

import torch
from pydantic import Field
from torch import Tensor, fft, nn

from brittle.attacks import BIM, PGD
from brittle.core import draws
from brittle.core.norms import NORMS, TINY
from brittle.evaluation.attack.config import AttackConfig
from brittle.evaluation.studies.bands import BANDS, FULL_BAND, Band, BandLimitedBall, describe_bands
from brittle.evaluation.studies.context import StudyContext, format_budget
from brittle.evaluation.studies.estimates import (
    describe_effect,
    estimate_difference,
    estimate_fraction,
    estimate_mean,
    estimate_mean_fraction,
    format_baseline_warning,
)
from brittle.evaluation.studies.model_dataset import ModelDataset
from brittle.evaluation.studies.recorder import render_heat_map
from brittle.evaluation.studies.study import AttackingStudy, TrainingStudy
from brittle.schemas.study import Estimate

CUTOFFS = (1 / 16, 1 / 8, 1 / 4, 3 / 8, 1 / 2, 3 / 4, 1)
RING_COUNT = 8
# The heat map has hundreds of cells, so it uses this fraction of the images, with this minimum.
HEAT_MAP_FRACTION, HEAT_MAP_MIN_IMAGES = 0.2, 12
CYCLES = "cycles per image"
TRAINING_BANDS = {"whole": FULL_BAND} | BANDS


class Frequency(TrainingStudy, AttackingStudy):
    """Which spatial frequencies does the model rely on?

    The heat map and the spectra follow Yin et al. (2019).
    """

    measure = "Mean frequency of the first attack's perturbations, in cycles per image"
    quick_options: ClassVar = {"grid": 16, "steps": 10, "train_images": 2000, "epochs": 3, "seeds": 3}
    trains = "optionally"
    budgets = "several"

    # The maximum number of cells along a side of the heat map.
    grid: Annotated[int, Field(ge=4, le=256)] = 32
    # The root-mean-square amplitude of its sinusoids. The paper's norm of 4 on CIFAR-10 is 0.125.
    strength: Annotated[float, Field(gt=0, le=1)] = 0.125

    def prepare(self, context: StudyContext) -> dict[str, Tensor] | None:
        super().prepare(context)
        context.get_ball(NORMS["l2"])
        if not context.training_data:
            context.recorder.add_note("With training data, this study also trains networks on each band.")
            return None
        ball = context.get_ball()
        return {
            "examples": context.datasets[0].generate_examples(
                AttackConfig(PGD(self.steps), ball.norm, ball.eps)
            )
        }

    def examine(self, dataset: ModelDataset, context: StudyContext) -> Estimate:
        self._measure_filters(dataset, context)
        self._measure_heat_map(
            dataset.correct_subset[: max(HEAT_MAP_MIN_IMAGES, round(HEAT_MAP_FRACTION * len(dataset)))],
            context,
        )
        mean_frequencies = [
            self._measure_spectrum(dataset.correct_subset, *item, context)
            for item in context.build_attack_configs().items()
        ]
        self._measure_band_attacks(dataset, context)
        return mean_frequencies[0]

    def _measure_filters(self, dataset: ModelDataset, context: StudyContext) -> None:
        context.on_stage(f"filtering for {dataset.name}")
        experiment = context.recorder.open_experiment(
            "Filters",
            "Accuracy on images that keep only some frequencies, and their mean. A band-pass filter keeps "
            "the octave below its cutoff. Filtered images are out of distribution, so a drop shows "
            "what it cannot do without, and not what the images lack.",
        )
        filters = {
            "Low-pass": lambda cutoff: Band(high=cutoff),
            "Band-pass": lambda cutoff: Band(cutoff / 2, cutoff),
            "High-pass": Band,
        }
        for title, band in filters.items():
            cells = {
                _format_cycles(cutoff, dataset): estimate_fraction(
                    dataset.is_correct(band(cutoff).filter_images(dataset.x))
                )
                for cutoff in CUTOFFS
            }
            experiment.add_row(f"{title} accuracy", dataset.name, cells, f"Cutoff, in {CYCLES}")
        correct_without = {
            name: dataset.is_correct(_remove_band(band, dataset.x)) for name, band in BANDS.items()
        }
        losses = {
            name: estimate_difference(hits, dataset.clean_correct, len(BANDS))
            for name, hits in correct_without.items()
        }
        experiment.add_row("Change in accuracy without a band", dataset.name, losses)
        if dataset is context.datasets[0]:
            versions = [band.filter_images(dataset.x[:1])[0] for band in (FULL_BAND, *BANDS.values())]
            experiment.add_images(describe_bands(dataset.x.shape[3]), ["whole", *BANDS], versions)
        top_band, *others = sorted(losses, key=lambda name: losses[name].value or 0)
        if losses[top_band].compare_to() >= 0:
            summary = "needs no single band"
        elif estimate_difference(
            correct_without[top_band], correct_without[others[0]], len(BANDS)
        ).compare_to():
            summary = f"relies most on the {top_band} band"
        else:
            summary = f"relies on the {top_band} band, though not measurably more than on the {others[0]}"
        context.recorder.add_finding(
            dataset.name,
            f"{dataset.name} {summary}: accuracy changes by {losses[top_band]} without the {top_band} band, "
            "against " + " and ".join(f"{losses[name]} without the {name}" for name in others) + ".",
        )

    def _measure_heat_map(self, dataset: ModelDataset, context: StudyContext) -> None:
        context.on_stage(f"drawing the heat map of {dataset.name}")
        experiment = context.recorder.open_experiment(
            "Heat map",
            "Each cell is the fraction of correct images that one sinusoid flips, at an RMS amplitude of "
            f"{self.strength:g} with a random phase and a random sign in each channel. The lowest "
            "frequencies are at the centre. Dark is none, and pale yellow is all.",
        )
        height, width = dataset.x.shape[2:]
        vertical_cycles, horizontal_cycles = (
            _list_grid_frequencies(side, self.grid) for side in (height, width)
        )
        flips: dict[tuple[int, int], Tensor] = {}

        def get_flips(vertical: int, horizontal: int) -> Tensor:
            # Opposite frequencies give the same sinusoid.
            pair = min((vertical % height, horizontal % width), (-vertical % height, -horizontal % width))
            if pair not in flips:
                sinusoids = _make_sinusoids(dataset, *pair)
                flips[pair] = dataset.is_flipped(dataset.x.add(sinusoids, alpha=self.strength).clamp_(0, 1))
            return flips[pair]

        cells = (
            torch.stack(
                [
                    get_flips(vertical, horizontal)
                    for vertical in vertical_cycles
                    for horizontal in horizontal_cycles
                ]
            )
            .float()
            .cpu()
        )
        flip_rates = cells.mean(1).nan_to_num_().view(len(vertical_cycles), len(horizontal_cycles))
        frequencies = (2 - 1e-6) * torch.hypot(
            torch.tensor(vertical_cycles)[:, None] / height, torch.tensor(horizontal_cycles) / width
        )
        by_band = {
            name: estimate_mean_fraction(cells[band.contains(frequencies.flatten())])
            for name, band in BANDS.items()
        }
        experiment.add_row("Images flipped by a sinusoid, on average over each band", dataset.name, by_band)
        image_count = cells.shape[1]
        worst_cell = int(flip_rates.argmax())
        row, column = divmod(worst_cell, len(horizontal_cycles))
        worst_rate = estimate_fraction(cells[worst_cell], len(flips))
        experiment.add_illustration(
            "Fourier heat maps",
            dataset.name,
            render_heat_map(flip_rates),
            f"at most {flip_rates.max():.0%}",
            flip_rates,
        )
        context.recorder.add_finding(
            dataset.name,
            f"The most harmful sinusoid has {abs(horizontal_cycles[column])} cycles across and "
            f"{abs(vertical_cycles[row])} down, and flips {worst_rate} of {image_count} correct "
            "images. An average sinusoid flips "
            + ", ".join(f"{cell} in the {name} band" for name, cell in by_band.items())
            + "."
            if flip_rates.any()
            else f"No sinusoid of amplitude {self.strength:g} flips any of {image_count} correct images: "
            f"the highest rate is {worst_rate}.",
        )

    def _measure_spectrum(
        self, dataset: ModelDataset, name: str, config: AttackConfig, context: StudyContext
    ) -> Estimate:
        context.on_stage(f"attacking {dataset.name} with {name}")
        experiment = context.recorder.open_experiment(
            "Spectra of attacks",
            "The power spectrum of each attack's perturbations, relative to white noise of the same norm. In "
            "the images, dark is a ratio of 0.1 and pale yellow a ratio of 10.",
        )
        delta = dataset.generate_examples(config) - dataset.x
        power = fft.fft2(delta).abs().square_().mean(1)[delta.flatten(1).any(1)].cpu()
        power /= power.mean((1, 2), keepdim=True).clamp_(min=TINY)
        height, width = power.shape[1:]
        frequencies = 2 * torch.hypot(fft.fftfreq(height)[:, None], fft.fftfreq(width))
        rings = (frequencies * RING_COUNT).round()
        cells = {
            _format_cycles(ring / RING_COUNT, dataset): estimate_mean(power[:, rings == ring].mean(1))
            for ring in range(RING_COUNT + 1)
            if (rings == ring).any()
        }
        experiment.add_row(
            f"Relative power: {name}", dataset.name, cells, f"Frequency, in {CYCLES}", logarithmic=True
        )
        cycles = frequencies * width / 2
        mean_frequency = estimate_mean((power * cycles).mean((1, 2)))
        white_noise_frequency = float(cycles.mean())
        experiment.add_row(
            f"Mean frequency, in {CYCLES}", "White noise", {"Mean": Estimate(value=white_noise_frequency)}
        )
        experiment.add_row(
            f"Mean frequency, in {CYCLES}", f"{dataset.name}, {name}", {"Mean": mean_frequency}
        )
        if not len(power):
            context.recorder.add_finding(dataset.name, f"{name} perturbed no image, so it has no spectrum.")
            return mean_frequency
        spectrum = fft.fftshift(power.mean(0))
        experiment.add_illustration(
            f"Spectra on {dataset.name}", name, render_heat_map((spectrum.clamp(min=TINY).log10() + 1) / 2)
        )
        comparison = {1: "higher than", 0: "no different from", -1: "lower than"}[
            mean_frequency.compare_to(white_noise_frequency)
        ]
        context.recorder.add_finding(
            dataset.name,
            f"The perturbations of {name} have a mean frequency of {mean_frequency} {CYCLES}, {comparison} "
            f"white noise's {white_noise_frequency:.3g}.",
        )
        return mean_frequency

    def _measure_band_attacks(self, dataset: ModelDataset, context: StudyContext) -> None:
        ball = context.get_ball(NORMS["l2"])
        context.on_stage(f"attacking {dataset.name} within each band")
        experiment = context.recorder.open_experiment(
            "Attacks within a band",
            f"{self.steps}-step BIM restricted to one band, with the same budget of {format_budget(ball)} "
            "in each. Higher bands hold more frequencies, and clipping to the pixel range leaks a little "
            "into others.",
        )
        robust_by_band = {
            name: dataset.is_robust(BIM(self.steps, 0.25), BandLimitedBall(ball.norm, ball.eps, band))
            for name, band in (BANDS | {"all": FULL_BAND}).items()
        }
        cells = {"Clean": estimate_fraction(dataset.clean_correct)} if dataset.is_labelled else {}
        cells |= {name: estimate_fraction(is_robust) for name, is_robust in robust_by_band.items()}
        experiment.add_row("Accuracy under attack within a band", dataset.name, cells)
        worst, second, _ = sorted(BANDS, key=lambda name: int(robust_by_band[name].sum()))
        difference = estimate_difference(robust_by_band[worst], robust_by_band[second], len(BANDS))
        context.recorder.add_finding(
            dataset.name,
            f"At {format_budget(ball)}, an attack within the {worst} band leaves {cells[worst]}, "
            f"{'less than' if difference.compare_to() else 'not measurably less than'} the "
            f"{cells[second]} of the {second} band. With all frequencies it leaves {cells['all']}.",
        )

    def run_seed(self, seed_index: int, context: StudyContext) -> dict[str, Tensor]:
        first, training_data, results = context.datasets[0], context.training_data, {}
        assert training_data
        for name, band in TRAINING_BANDS.items():
            context.on_stage(f"training on the {name} band")
            network = self.train_network(
                replace(training_data, x=band.filter_images(training_data.x)), seed_index
            )
            unfiltered = first.with_model(network, is_stochastic=False)
            for test_name, test_band in TRAINING_BANDS.items():
                results[f"{name}/{test_name}"] = unfiltered.is_correct(test_band.filter_images(first.x))
            filtered = first.with_model(_prepend_filter(band, network), is_stochastic=False)
            results[f"{name}/transfer"] = filtered.clean_correct & filtered.is_correct(
                context.shared["examples"]
            )
            results[f"{name}/robust"] = context.audit_robustness(filtered)
        return results

    def summarize_seeds(self, results: dict[str, Tensor], context: StudyContext) -> None:
        first = context.datasets[0]
        experiment = context.recorder.open_experiment(
            "Training on a band",
            f"For each band, {self.seeds} {self.network} networks are trained on "
            f"{len(context.training_data or ()):,} filtered images for {self.epochs} epochs. Attacks at "
            f"{format_budget(context.get_ball())} see a network together with its filter.",
        )
        for name in TRAINING_BANDS:
            cells = {
                test_name: estimate_fraction(results[f"{name}/{test_name}"]) for test_name in TRAINING_BANDS
            }
            experiment.add_row("Accuracy by training band (rows) and test band", name, cells)
            columns = {"Clean": name, f"PGD examples from {first.name}": "transfer", "White-box": "robust"}
            cells = {column: estimate_fraction(results[f"{name}/{key}"]) for column, key in columns.items()}
            experiment.add_row("Accuracy of the networks trained on each band", name, cells)
        for name in BANDS:
            is_robust = results[f"{name}/robust"]
            robust_gain = estimate_difference(is_robust, results["whole/robust"], len(BANDS))
            clean_gain = estimate_difference(results[f"{name}/{name}"], results["whole/whole"], len(BANDS))
            context.recorder.add_finding(
                None,
                f"Compared with unfiltered images, training on the {name} band "
                f"{describe_effect(robust_gain, 'robust accuracy')}."
                f"{format_baseline_warning(robust_gain, is_robust, first.y)} "
                f"It {describe_effect(clean_gain, 'clean accuracy')}.",
            )


def _prepend_filter(band: Band, network: nn.Module) -> Callable[[Tensor], Tensor]:
    return lambda images: network(band.filter_images(images))


def _format_cycles(frequency: float, dataset: ModelDataset) -> str:
    return f"{frequency * dataset.x.shape[3] / 2:.3g}"


def _remove_band(band: Band, images: Tensor) -> Tensor:
    return (images - band.project(images - images.mean((2, 3), keepdim=True))).clamp_(0, 1)


def _list_grid_frequencies(side: int, cells: int) -> list[int]:
    """Return at most `cells` evenly spaced cycle counts, with zero at the centre."""
    stride = math.ceil(side / cells)
    return [cycles for cycles in range(-(side // 2), (side + 1) // 2) if cycles % stride == 0]


def _make_sinusoids(dataset: ModelDataset, vertical: int, horizontal: int) -> Tensor:
    """Return a sinusoid of RMS amplitude 1 for each image, with a random phase and channel signs."""
    _, channels, height, width = dataset.x.shape
    keys = draws.derive(dataset.keys, "wave", vertical * width + horizontal)
    rows, columns = (torch.arange(side, device=keys.device) / side for side in (height, width))
    sinusoids = (
        2 * math.pi * (vertical * rows[:, None] + horizontal * columns + draws.sample_uniform(keys, 1, 1, 1))
    ).cos_()
    sinusoids /= sinusoids.square().mean((2, 3), keepdim=True).sqrt_().clamp_(min=TINY)
    return sinusoids * draws.sample_signs(draws.derive(keys, "sign"), channels, 1, 1)
