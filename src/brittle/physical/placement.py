"""What the attacks that place a printed texture in the scene share: options, views and conditions."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Annotated, Any

import torch
from pydantic import Field
from torch import Tensor

from brittle.core.draws import derive, sample_uniform
from brittle.core.errors import InputError
from brittle.core.options import PositiveFraction, ValidatedOptions
from brittle.core.patch_threat import MAX_PERSPECTIVE, PatchThreatModel, ViewDistribution
from brittle.physical.context import AttackBatch, PhysicalAttackContext
from brittle.physical.experiment import Candidates, Condition
from brittle.physical.files import read_mask
from brittle.schemas.physical import MeasurementRole

# Each tested image gets several views, as long as the total stays within the first limit.
MAX_TOTAL_VIEWS, MAX_VIEWS_PER_IMAGE = 400, 8
# Scales the view ranges, for the variant that tests views outside those of the optimisation.
WIDER_RANGE_MULTIPLIER = 1.5
COVERAGE_UNIT = "fraction of the image covered"

# The types of the fields of `ViewDistribution`, for subclasses that change their defaults.
Rotation = Annotated[float, Field(ge=0, le=180)]
Shift = Annotated[float, Field(ge=0, le=0.5)]
RelativeChange = Annotated[float, Field(ge=0, le=0.9)]
Perspective = Annotated[float, Field(ge=0, le=MAX_PERSPECTIVE)]
Blur = Annotated[float, Field(ge=0, le=20)]
# Returns one texture per image of the batch.
TextureSource = Callable[[AttackBatch], Tensor]


@dataclass(frozen=True, kw_only=True)
class PlacementOptions(ViewDistribution, ValidatedOptions):
    # The fraction of the image that the texture covers.
    area: PositiveFraction | None = None

    def __post_init__(self) -> None:
        if isinstance(self.area, int | float) and 1 <= self.area <= 100:
            raise InputError(
                f"`area={self.area:g}` covers the whole image: it is a fraction, "
                f"so did you mean {self.area / 100:g}?"
            )
        super().__post_init__()

    def get_anchored_view_ranges(self, default_shift: float) -> ViewDistribution:
        """Return the view ranges of a texture that has a fixed position in the image."""
        return replace(self.scale_ranges(1), shift=default_shift if self.shift is None else self.shift)

    def build_masked_threat_model(
        self, mask: Any, context: PhysicalAttackContext, default_shift: float
    ) -> PatchThreatModel:
        mask = read_mask(mask, context.image_size).to(context.evaluation.device)
        threat_model = PatchThreatModel.from_mask(mask, self.get_anchored_view_ranges(default_shift))
        return threat_model if self.area is None else resize_patch(threat_model, self.area, context)


def validate_visible_area(area: float, context: PhysicalAttackContext) -> None:
    height, width = context.image_size
    if area * (height * width) < 1:
        raise InputError(
            f"`area={area:g}` is less than one pixel of these {height}×{width} images: increase it."
        )


def resize_patch(
    threat_model: PatchThreatModel, area: float, context: PhysicalAttackContext
) -> PatchThreatModel:
    validate_visible_area(area, context)
    area_ratio = area / threat_model.compute_area_fraction(*context.image_size)
    return replace(threat_model, zoom=threat_model.zoom * math.sqrt(area_ratio))


def widen_view_ranges(threat_model: PatchThreatModel) -> PatchThreatModel:
    return replace(
        threat_model, view_distribution=threat_model.view_distribution.scale_ranges(WIDER_RANGE_MULTIPLIER)
    )


def take_training_indices(
    context: PhysicalAttackContext, order: Tensor, count: int, held_out: Tensor
) -> Tensor:
    """Return the first `count` attackable indices of `order`, and clear them in the mask `held_out`.

    The indices between them are cleared too, so that the held-out images remain an unbiased sample.
    """
    is_attackable = context.clean.is_attackable
    prefix = order[: int(is_attackable[order].nonzero()[count - 1]) + 1]
    held_out[prefix] = False
    return prefix[is_attackable[prefix]]


def get_view_count(tested: Tensor) -> int:
    return max(1, min(MAX_VIEWS_PER_IMAGE, MAX_TOTAL_VIEWS // int(tested.sum())))


def build_patch_condition(
    context: PhysicalAttackContext,
    name: str,
    role: MeasurementRole,
    threat_model: PatchThreatModel,
    get_textures: TextureSource,
    view_count: int = 1,
) -> Condition:
    def generate_candidates(batch: AttackBatch) -> Candidates:
        return Candidates(batch.select_views(threat_model), get_textures(batch))

    return Condition(
        name, role, generate_candidates, view_count, threat_model.compute_area_fraction(*context.image_size)
    )


def make_noise_source(threat_model: PatchThreatModel) -> TextureSource:
    return lambda batch: threat_model.sample_point(batch.x, derive(batch.keys, "control"))


def sample_permutation(context: PhysicalAttackContext, count: int) -> Tensor:
    """Return `range(count)` in a random order that depends on the seed."""
    return torch.argsort(sample_uniform(context.keys[:1], count)[0], stable=True)


def describe_view_ranges(views: ViewDistribution, anchor: str = "the image's side from its position") -> str:
    position = (
        "anywhere in the image" if views.shift is None else f"within {100 * views.shift:g}% of {anchor}"
    )
    return (
        f"Each view puts it {position}, rotated by up to {views.rotation:g}°, with its area changed by up to "
        f"{100 * views.scale:g}%, perspective of up to {100 * views.perspective:g}%, lighting changed by "
        f"up to {100 * views.lighting:g}% and a blur of up to {views.blur:g} pixels"
    )
