"""The distortions study."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, fft

from brittle.core import draws
from brittle.core.formatting import format_list
from brittle.evaluation.audit.checks import MIN_INSIGNIFICANT_ACCURACY, MIN_NORMALIZED_ACCURACY
from brittle.evaluation.studies.context import StudyContext
from brittle.evaluation.studies.estimates import (
    UNDEFINED,
    estimate_difference,
    estimate_fraction,
    estimate_ratio,
)
from brittle.evaluation.studies.human import NO_HUMAN_BASELINE_NOTE, PAPER_SIDE, HumanBaseline
from brittle.evaluation.studies.model_dataset import ModelDataset
from brittle.evaluation.studies.study import Study
from brittle.schemas.study import Estimate

LUMINANCE = (0.2125, 0.7154, 0.0721)
# The paper's background, and the contrast at which it adds noise.
BACKGROUND, NOISE_CONTRAST = 0.4423, 0.3
TILE_COUNTS = (1, 2, 4, 8, 16)
# The tile count that the headline metric uses.
HEADLINE_TILE_COUNT = 4


def reduce_contrast(images: Tensor, percent: float, keys: Tensor) -> Tensor:
    return (images - 0.5) * (percent / 100) + 0.5


def add_noise(images: Tensor, width: float, keys: Tensor) -> Tensor:
    low_contrast = reduce_contrast(images, 100 * NOISE_CONTRAST, keys)
    return low_contrast + width * (2 * draws.sample_uniform(keys, *images.shape[1:]) - 1)


def apply_blur(images: Tensor, deviation: float, keys: Tensor) -> Tensor:
    """Gaussian blur, padded with `BACKGROUND`. `deviation` is in pixels of a `PAPER_SIDE` image."""

    def build_kernel_matrix(side: int) -> Tensor:
        offsets = torch.arange(-side, side + 1, device=images.device)
        weights = (-0.5 * (offsets / (deviation * side / PAPER_SIDE)) ** 2).softmax(0)
        return weights[offsets[side:-1, None] - offsets[side:-1] + side]

    height, width = images.shape[2:]
    return (
        build_kernel_matrix(height) @ (images - BACKGROUND) @ build_kernel_matrix(width) + BACKGROUND
        if deviation
        else images
    )


def add_phase_noise(images: Tensor, degrees: float, keys: Tensor) -> Tensor:
    # The phases of real white noise are uniform, and have the symmetry that keeps an image real.
    spectrum = fft.rfft2(draws.sample_normal(keys, 1, *images.shape[2:]))
    is_self_conjugate = spectrum.imag.abs() < 1e-6 * spectrum.real.abs()
    shifts = spectrum.angle().masked_fill_(is_self_conjugate, 0) * (degrees / 180)
    return fft.irfft2(fft.rfft2(images) * torch.polar(torch.ones_like(shifts), shifts), images.shape[2:])


def rotate_images(images: Tensor, degrees: float, keys: Tensor) -> Tensor:
    """Rotate anticlockwise. A non-square image is resized back to its shape."""
    return torch.nn.functional.interpolate(images.rot90(round(degrees / 90), (2, 3)), images.shape[2:])


def shuffle_tiles(images: Tensor, tile_count: int, keys: Tensor) -> Tensor:
    """Randomly permute a grid of `tile_count` × `tile_count` tiles. Any remainder stays at the edges."""
    height, width = (side // tile_count * tile_count for side in images.shape[2:])
    grid = images[..., :height, :width].unflatten(3, (tile_count, -1)).unflatten(2, (tile_count, -1))
    tiles = grid.permute(0, 2, 4, 1, 3, 5).flatten(1, 2)
    order = draws.sample_uniform(keys, tile_count * tile_count).argsort(1)
    tiles = tiles[torch.arange(len(images), device=images.device)[:, None], order]
    result = images.clone()
    result[..., :height, :width] = (
        tiles.unflatten(1, (tile_count, tile_count)).permute(0, 3, 1, 4, 2, 5).flatten(4).flatten(2, 3)
    )
    return result


class Distortion(NamedTuple):
    apply: Callable[[Tensor, float, Tensor], Tensor]
    levels: Sequence[float]
    axis_label: str
    # The level that the findings quote.
    headline_level: float


DISTORTIONS = {
    "contrast": Distortion(reduce_contrast, (100, 50, 30, 15, 10, 5, 3, 1), "Contrast, in percent", 15),
    "noise": Distortion(
        add_noise, (0, 0.03, 0.05, 0.1, 0.2, 0.35, 0.6, 0.9), "Noise width, at 30% contrast", 0.1
    ),
    "blur": Distortion(
        apply_blur, (0, 1, 3, 5, 7, 10, 15, 40), f"Deviation, in {PAPER_SIDE}ths of the side", 7
    ),
    "phase noise": Distortion(add_phase_noise, (0, 30, 60, 90, 120, 150, 180), "Width, in degrees", 90),
    "rotation": Distortion(rotate_images, (0, 90, 180, 270), "Angle, in degrees", 90),
}


class Distortions(Study):
    """How does the model cope with weaker signals, and does it rely on texture or shape?

    The distortions and their levels are those of Geirhos et al. (2018).
    """

    measure = f"Above-chance accuracy retained in a {HEADLINE_TILE_COUNT}×{HEADLINE_TILE_COUNT} shuffle"
    default_image_counts = (10_000, 1000)
    budgets = "none"

    # The paper distorts grey images.
    grey: bool = True

    def examine(self, dataset: ModelDataset, context: StudyContext) -> Estimate:
        retained = self._measure_shuffling(dataset, context)
        model_name = dataset.name
        x = dataset.x
        baseline = HumanBaseline.from_dataset(dataset) if self.grey else None
        if self.grey and x.shape[1] == len(LUMINANCE):
            x = (x * x.new_tensor(LUMINANCE)[:, None, None]).sum(1, keepdim=True)
        experiment = context.recorder.open_experiment(
            "Distortions",
            f"Accuracy on {'grey ' * self.grey}images under each distortion, from none to severe.",
        )
        changes, floors, caveat = {}, {}, ""
        for name, (apply, levels, axis_label, headline_level) in DISTORTIONS.items():
            context.on_stage(f"evaluating {model_name} under {name}")
            keys, predictions, task_accuracies = draws.derive(dataset.keys, name), {}, {}
            for level in levels:
                images = apply(x, level, keys).clamp(0, 1).expand_as(dataset.x).contiguous()
                logits = dataset.compute_logits(images)
                predictions[level] = logits.argmax(1)
                if baseline:
                    task_accuracies[f"{level:g}"] = baseline.estimate_accuracy(logits)
                if dataset is context.datasets[0] and level in (
                    levels[0],
                    levels[1],
                    headline_level,
                    levels[-1],
                ):
                    experiment.add_images(name.capitalize(), [f"{level:g}"], images[:1])
            hits = {level: predicted == dataset.y for level, predicted in predictions.items()}
            experiment.add_row(
                f"Accuracy under {name}",
                model_name,
                {f"{level:g}": estimate_fraction(correct) for level, correct in hits.items()},
                axis_label,
            )
            condition = f"{name} {headline_level:g}"
            if floor := _describe_floor(predictions[levels[0]], dataset):
                floors[condition] = floor
            else:
                changes[condition] = estimate_difference(
                    hits[headline_level], hits[levels[0]], len(DISTORTIONS)
                )
                if apply is add_noise:
                    caveat = (
                        f" The noise is added at {NOISE_CONTRAST:.0%} contrast, where accuracy starts from "
                        f"{estimate_fraction(hits[0])}."
                    )
            if baseline:
                baseline.record_comparison(
                    context.recorder, model_name, name, task_accuracies, axis_label, f"{headline_level:g}"
                )
        context.recorder.add_finding(model_name, _describe_changes(changes, floors) + caveat)
        if not baseline:
            context.recorder.add_note(NO_HUMAN_BASELINE_NOTE)
        return retained

    def _measure_shuffling(self, dataset: ModelDataset, context: StudyContext) -> Estimate:
        context.on_stage(f"shuffling patches for {dataset.name}")
        experiment = context.recorder.open_experiment(
            "Texture and shape",
            "Each image is cut into tiles, which are shuffled. That destroys its shape and keeps its "
            "colours and local texture. The new edges also disturb a model, so this gives a lower bound on "
            "its use of texture.",
        )
        keys, predictions = draws.derive(dataset.keys, "shuffle"), {}
        counts = [tile_count for tile_count in TILE_COUNTS if tile_count <= min(dataset.x.shape[2:])]
        for tile_count in counts:
            images = shuffle_tiles(dataset.x, tile_count, keys)
            predictions[tile_count] = dataset.compute_logits(images).argmax(1)
            if dataset is context.datasets[0] and tile_count in TILE_COUNTS[:4]:
                experiment.add_images("Shuffled", [f"{tile_count}×{tile_count}"], images[:1])
        cells = {
            f"{tile_count}×{tile_count}": estimate_fraction(predicted == dataset.y)
            for tile_count, predicted in predictions.items()
        }
        experiment.add_row("Accuracy on shuffled images", dataset.name, cells, "Tiles")
        if floor := _describe_floor(predictions[1], dataset):
            context.recorder.add_finding(
                dataset.name, f"The texture bias of {dataset.name} cannot be measured: {floor}."
            )
            return UNDEFINED
        tile_count = min(HEADLINE_TILE_COUNT, counts[-1])
        retained = estimate_ratio(
            *(_subtract_chance(predictions[count], dataset) for count in (tile_count, 1))
        )
        retained = retained.model_copy(update={"unit": "share"})
        summaries = {
            1: "relies mostly on texture and colour",
            0: "shows no clear bias to texture or shape",
            -1: "needs shape and layout",
        }
        context.recorder.add_finding(
            dataset.name,
            f"{dataset.name} {summaries[retained.compare_to(0.5)]}: {retained} of its accuracy above chance "
            f"remains after a {tile_count}×{tile_count} shuffle.",
        )
        return retained


def _compute_chance(predictions: Tensor, dataset: ModelDataset) -> Tensor:
    """Return the rate at which each prediction matches another image's label, for imbalanced classes."""
    return (dataset.y.bincount(minlength=dataset.classifier.class_count) / len(dataset))[predictions]


def _subtract_chance(predictions: Tensor, dataset: ModelDataset) -> Tensor:
    return (predictions == dataset.y).float() - _compute_chance(predictions, dataset)


def _describe_floor(predictions: Tensor, dataset: ModelDataset) -> str | None:
    """Describe a baseline that is near chance, by the audit's thresholds. It leaves no accuracy to lose."""
    chance = float(_compute_chance(predictions, dataset).mean())
    accuracy = estimate_fraction(predictions == dataset.y)
    threshold = MIN_NORMALIZED_ACCURACY if accuracy.compare_to(chance) > 0 else MIN_INSIGNIFICANT_ACCURACY
    if (accuracy.value or 0) - chance > threshold * (1 - chance):
        return None
    return f"the baseline accuracy is already {accuracy}, and chance is {chance:.1%}"


def _describe_changes(changes: dict[str, Estimate], floors: dict[str, str]) -> str:
    """Word the change under each condition, and the floor of each one that cannot be measured."""
    ranked = sorted(changes.items(), key=lambda pair: pair[1].value or 0)
    decreases = [f"{name}, {change}" for name, change in ranked if change.compare_to() < 0]
    others = [f"{name}, {change}" for name, change in ranked if change.compare_to() >= 0]
    sentences = [f"Accuracy falls under {'; '.join(decreases)}."] * bool(decreases)
    sentences += [f"Accuracy does not measurably fall under {'; '.join(others)}."] * bool(others)
    # All distortions but noise start from the same images.
    for floor in dict.fromkeys(floors.values()):
        names = format_list([name for name in floors if floors[name] == floor])
        sentences.append(f"The effect of {names} cannot be measured: {floor}.")
    return " ".join(sentences)
