"""The boundary study."""

import math
from dataclasses import replace
from typing import Annotated, ClassVar

import torch
from pydantic import Field
from torch import Tensor

from brittle.attacks import MinDistance
from brittle.core import draws
from brittle.core.formatting import format_eps
from brittle.core.norms import L2, NORMS, TINY, Linf, Norm, broadcast_per_sample, sum_per_sample
from brittle.core.threat import MAX_LEVEL
from brittle.evaluation.attack.config import AttackConfig
from brittle.evaluation.studies.context import StudyContext
from brittle.evaluation.studies.estimates import estimate_fraction, estimate_median
from brittle.evaluation.studies.model_dataset import ModelDataset
from brittle.evaluation.studies.recorder import render_class_map
from brittle.evaluation.studies.study import AttackingStudy
from brittle.schemas.encoded_image import encode_preview, to_pixel_array
from brittle.schemas.study import Estimate

RANDOM, NEAREST = "random direction", "nearest found"
# A direction is searched at doubling lengths up to the diameter, and the first crossing is bisected.
DOUBLING_COUNT, BISECTION_COUNT = 13, 7
# A map's half-width, as a multiple of the distance to the boundary.
MAP_EXTENT = 3.0
CURVE_POINT_COUNT = 9


class Boundary(AttackingStudy):
    """How near is the decision boundary?"""

    measure = "Median L2 distance to the nearest misclassification found"
    default_image_counts = (500, 100)
    quick_options: ClassVar = {"steps": 10, "grid": 21, "maps": 1}
    budgets = "several"

    # Points along each side of a map, and the number of images that are mapped.
    grid: Annotated[int, Field(ge=5, le=95)] = 41
    maps: Annotated[int, Field(ge=0, le=50)] = 2

    def examine(self, dataset: ModelDataset, context: StudyContext) -> Estimate:
        correct, model_name, directions = dataset.correct_subset, dataset.name, {}
        norms = [NORMS[name] for name in dict.fromkeys(["l2", *context.radii])]
        for name, config in context.build_attack_configs().items():
            context.on_stage(f"attacking {model_name} with {name}")
            directions[name] = L2().normalize(correct.generate_examples(config) - correct.x)
        directions[RANDOM] = _sample_directions(correct, "ray")
        lengths = {name: _find_first_crossing(correct, direction) for name, direction in directions.items()}
        experiment = context.recorder.open_experiment(
            "Distances",
            "For each correctly classified image, the distance to the first misclassification along the "
            "direction of each attack's perturbation, and along a random direction. The nearest found is the "
            "minimum of these and of a minimum-norm attack, so it is an upper bound on the true distance.",
        )
        medians, distances_by_norm = {}, {}
        for norm in norms:
            context.on_stage(f"measuring the {norm.symbol} margins of {model_name}")
            distances = {
                name: _measure_distances(norm, correct, directions[name], lengths[name])
                for name in directions
            }
            min_norm_distances = norm.compute_norm(
                correct.generate_examples(AttackConfig(MinDistance(2 * self.steps), norm, None)) - correct.x
            )
            nearest = torch.stack(
                [min_norm_distances.where(min_norm_distances > 0, math.inf), *distances.values()]
            ).amin(0)
            distances = {
                name: values[correct.clean_correct]
                for name, values in ({NEAREST: nearest} | distances).items()
            }
            distances_by_norm[norm.name] = distances
            medians[norm.name] = {name: estimate_median(values) for name, values in distances.items()}
            experiment.add_row(f"Median {norm.symbol} distance", model_name, medians[norm.name])
            curve = {
                format_eps(eps): estimate_fraction(distances[NEAREST] > eps)
                for eps in _get_curve_radii(norm, correct.x)
            }
            experiment.add_row(
                f"Correct images with no misclassification found within an {norm.symbol} distance",
                model_name,
                curve,
                "Distance",
            )
        self._record_findings(model_name, medians["l2"], distances_by_norm["l2"], context)
        # Images that every model classifies correctly come first, so that their maps can be compared.
        correct_counts = (
            torch.stack([other.clean_correct for other in context.datasets]).sum(0)[dataset.clean_correct]
            * correct.clean_correct
        )
        for index in correct_counts.argsort(descending=True, stable=True)[
            : min(self.maps, int(correct.clean_correct.sum()))
        ].tolist():
            self._record_maps(correct, index, directions, lengths, context)
        return medians["l2"][NEAREST]

    def _record_findings(
        self,
        model_name: str,
        medians: dict[str, Estimate],
        distances: dict[str, Tensor],
        context: StudyContext,
    ) -> None:
        nearest = medians[NEAREST]
        if not nearest.value:
            context.recorder.add_finding(
                model_name, f"No attack made {model_name} misclassify most images. Run brittle audit."
            )
            return
        # Where neither search crosses the boundary, the ratio is NaN.
        ratio = estimate_median((distances[RANDOM] / distances[NEAREST]).nan_to_num(math.inf, math.inf))
        comparison = (
            "most random directions never reach one"
            if ratio.value is None
            else f"a random direction reaches one a median of {ratio} times as far away"
        )
        context.recorder.add_finding(
            model_name,
            f"The median image lies {nearest} in L2 from a misclassification by {model_name}, while "
            f"{comparison}.",
        )
        by_attack = [
            f"{cell} along {name}" for name, cell in medians.items() if name not in (NEAREST, RANDOM)
        ]
        context.recorder.add_finding(model_name, f"The median L2 distance is {'; '.join(by_attack)}.")

    def _record_maps(
        self,
        correct: ModelDataset,
        index: int,
        directions: dict[str, Tensor],
        lengths: dict[str, Tensor],
        context: StudyContext,
    ) -> None:
        context.on_stage(f"mapping the planes through an image for {correct.name}")
        experiment = context.recorder.open_experiment(
            "Maps",
            "The plane through an image, which is the black dot. The named direction runs to the right, "
            "and an orthogonal random one runs up, on the same scale. Pale blue is the true class, and "
            "warm colours are others.",
        )
        sample, label = correct[index : index + 1], int(correct.y[index])
        card = f"{correct.name}, image {int(sample.indices)}"
        experiment.add_illustration(
            f"Mapped for {correct.name}",
            f"Image {int(sample.indices)}",
            encode_preview(to_pixel_array(sample.x[0])),
            sample.get_class_name(label),
        )
        attack_distances = torch.stack([lengths[name][index] for name in directions if name != RANDOM])
        # All of an image's maps share one scale.
        extent = MAP_EXTENT * (float(attack_distances.nan_to_num(posinf=0).max()) or 1.0)
        steps = torch.linspace(-extent, extent, self.grid | 1, device=sample.x.device)
        for name, direction in directions.items():
            horizontal, vertical = direction[index : index + 1], _sample_directions(sample, "plane")
            vertical = L2().normalize(vertical - horizontal * sum_per_sample(vertical * horizontal))
            lines = (
                (sample.x + height * vertical + broadcast_per_sample(steps) * horizontal).clamp_(0, 1)
                for height in steps.flip(0)
            )
            # Each point gets an independent sample of a stochastic model's noise, which shows as speckle.
            predictions = torch.stack(
                [
                    replace(sample, seed=sample.seed + row).compute_logits(line).argmax(1)
                    for row, line in enumerate(lines)
                ]
            )
            experiment.add_illustration(
                card, name, render_class_map(predictions, label), f"±{extent:.3g} in L2", predictions
            )


def _sample_directions(dataset: ModelDataset, stage: str) -> Tensor:
    return L2().normalize(draws.sample_signs(draws.derive(dataset.keys, stage), *dataset.x.shape[1:]))


def _move_along(x: Tensor, directions: Tensor, lengths: Tensor) -> Tensor:
    return torch.addcmul(x, directions, broadcast_per_sample(lengths)).clamp_(0, 1)


def _find_first_crossing(dataset: ModelDataset, directions: Tensor) -> Tensor:
    """Return the distance along each direction to the first misclassification, or infinity."""
    diameter = L2().compute_diameter(dataset.x[0].numel())
    crossings = dataset.x.new_full((len(dataset),), math.inf)

    def is_misclassified(indices: Tensor, lengths: Tensor) -> Tensor:
        if dataset.classifier.is_stochastic:
            # An image keeps its noise only while it keeps its index in the batch.
            all_lengths = torch.zeros_like(crossings).index_copy_(0, indices, lengths)
            return ~dataset.is_correct(_move_along(dataset.x, directions, all_lengths))[indices]
        subset = dataset[indices]
        return ~subset.is_correct(_move_along(subset.x, directions[indices], lengths))

    for length in diameter * 2.0 ** torch.arange(-DOUBLING_COUNT, 1, device=directions.device):
        if len(indices := crossings.isinf().nonzero()[:, 0]):
            crossings[indices[is_misclassified(indices, length.expand(len(indices)))]] = length
    if len(indices := crossings.isfinite().nonzero()[:, 0]):
        high = crossings[indices]
        low = (high / 2).where(high > high.new_tensor(diameter * 2.0**-DOUBLING_COUNT), 0.0)
        for _ in range(BISECTION_COUNT):
            middle = low.lerp(high, 0.5)
            is_wrong = is_misclassified(indices, middle)
            low, high = low.where(is_wrong, middle), middle.where(is_wrong, high)
        crossings[indices] = high
    return crossings


def _measure_distances(norm: Norm, dataset: ModelDataset, directions: Tensor, lengths: Tensor) -> Tensor:
    end_points = _move_along(dataset.x, directions, lengths.nan_to_num(posinf=0))
    return norm.compute_norm(end_points - dataset.x).clamp_(min=TINY).where(lengths.isfinite(), math.inf)


def _get_curve_radii(norm: Norm, x: Tensor) -> list[float]:
    """Return doubling radii, up to about 1/8 of the input diameter in L2, or the like in other norms."""
    if isinstance(norm, Linf):
        return [2.0**power / MAX_LEVEL for power in range(7 - CURVE_POINT_COUNT, 7)]
    max_power = round(math.log2(norm.compute_diameter(x[0].numel()) / (8 if isinstance(norm, L2) else 32)))
    return [2.0**power for power in range(max_power + 1 - CURVE_POINT_COUNT, max_power + 1)]
