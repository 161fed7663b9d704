"""Universal patches: one texture for any image and position, found from gradients or from scores."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import partial
from typing import Annotated, ClassVar, Literal

import torch
from pydantic import Field, PositiveInt
from torch import Tensor
from torch.nn.functional import interpolate

from brittle.attacks.base import AdamState, compute_adam_direction
from brittle.core.draws import derive, sample_signs
from brittle.core.errors import InputError
from brittle.core.options import PositiveFraction
from brittle.core.patch_threat import PatchThreatModel, make_patch_threat
from brittle.core.record import Access
from brittle.physical import placement
from brittle.physical.context import PhysicalAttackContext
from brittle.physical.experiment import Condition, Experiment, PrintableTexture
from brittle.physical.files import FileOption
from brittle.physical.object_patch import ObjectPatch, compute_box_areas
from brittle.physical.texture_optimizer import TextureOptimizer, TextureProblem, get_textures

DEFAULT_AREA, DEFAULT_MASK_SHIFT, DEFAULT_OBJECT_SHIFT = 0.1, 0.05, 0.1
# The patch is optimised on half of the images, up to this many images and this many pixel values.
MAX_TRAINING_IMAGES, MAX_TRAINING_VALUES = 2000, 2**26
# The patch is also measured at these multiples of its area, as long as it covers at most half the image.
AREA_MULTIPLIERS = (0.25, 0.5, 2.0)
# Each step queries this many views, twice each.
PAIRS_PER_STEP = 32


@dataclass(frozen=True, kw_only=True)
class UniversalPatchAttack(placement.PlacementOptions, ABC):
    """The data split, controls and measurements of a universal patch. Subclasses supply the search."""

    shape: Literal["square", "round"] = "square"
    # An image or array of the input size, which replaces `shape`.
    mask: FileOption = None
    # An image of the printable colours.
    palette: FileOption = None

    @abstractmethod
    def find_textures(self, problem: TextureProblem) -> Tensor:
        """Return the texture, with shape (1, C, H, W)."""

    def prepare(self, context: PhysicalAttackContext) -> Experiment:
        threat_model = self._build_threat_model(context)
        indices, held_out = _split_images(context)
        texture, constraint = get_textures(context, threat_model, self.palette, [indices], self.find_textures)
        area = threat_model.compute_area_fraction(*context.image_size)
        optimised = _make_constant_source(texture)
        build_condition = partial(placement.build_patch_condition, context)

        def build_with_controls(patch: PatchThreatModel, view_count: int = 1) -> list[Condition]:
            return [
                build_condition("Optimised patch", "attack", patch, optimised, view_count),
                build_condition("Random patch", "control", patch, placement.make_noise_source(patch)),
                build_condition("Grey patch", "control", patch, lambda batch: patch.get_origin(batch.x)),
            ]

        views, is_on_objects = threat_model.view_distribution, isinstance(threat_model, ObjectPatch)
        extent = "each object's box" if is_on_objects else "the image"
        return Experiment(
            change=f"one patch over {100 * area:.3g}% of {extent}",
            limits=placement.describe_view_ranges(views, "the box's side from its centre")
            if is_on_objects
            else placement.describe_view_ranges(views),
            unit=placement.COVERAGE_UNIT,
            conditions=[
                *build_with_controls(
                    threat_model, placement.get_view_count(held_out & context.clean.is_attackable)
                ),
                build_condition(
                    "With printable colours only",
                    "variant",
                    threat_model,
                    _make_constant_source(constraint.project_to_palette(texture)),
                ),
                build_condition(
                    "With wider view ranges", "variant", placement.widen_view_ranges(threat_model), optimised
                ),
            ],
            by_area=[
                condition
                for multiplier in AREA_MULTIPLIERS
                if 1 / math.prod(context.image_size) <= area * multiplier <= 0.5
                for condition in build_with_controls(
                    placement.resize_patch(threat_model, area * multiplier, context)
                )
            ],
            training_image_count=len(indices),
            held_out=held_out,
            prints=[PrintableTexture("The patch", "patch.png", texture[0], threat_model.mask)],
            printing=constraint.build_report(texture, threat_model.mask),
        )

    def _build_threat_model(self, context: PhysicalAttackContext) -> PatchThreatModel:
        if self.mask is not None:
            return self.build_masked_threat_model(self.mask, context, DEFAULT_MASK_SHIFT)
        placement.validate_visible_area(area := self.area or DEFAULT_AREA, context)
        build_patch = partial(
            make_patch_threat, self.shape, size=context.image_size, device=context.evaluation.device
        )
        if context.boxes is None:
            return build_patch(area, view_distribution=self.scale_ranges(1))
        # The texture has the resolution of the median object: smaller ones would alias a finer texture.
        box_areas = compute_box_areas(context.boxes)
        reference_area = float(box_areas[box_areas > 0].median())
        views = self.get_anchored_view_ranges(DEFAULT_OBJECT_SHIFT)
        patch = build_patch(area * reference_area, view_distribution=views)
        return ObjectPatch(**vars(patch), boxes=context.boxes, reference_area=reference_area)


def _make_constant_source(texture: Tensor) -> placement.TextureSource:
    return lambda batch: texture.expand(len(batch.x), -1, -1, -1)


def _split_images(context: PhysicalAttackContext) -> tuple[Tensor, Tensor]:
    """Return the indices of the training images, and the mask of the held-out images."""
    if context.targets is not None and len(context.targets.unique()) > 1:
        raise InputError("A universal patch can target only one class: pass a single `target`.")
    is_attackable = context.clean.is_attackable
    if (attackable_count := int(is_attackable.sum())) < 2:
        raise InputError(
            "A patch is optimised on some images and tested on others, and only one image is not already "
            "adversarial: give more images."
        )
    order = context.shuffle_indices(torch.arange(len(is_attackable), device=is_attackable.device))
    max_count = max(1, MAX_TRAINING_VALUES // math.prod(context.evaluation.images.shape))
    count = min(attackable_count // 2, MAX_TRAINING_IMAGES, max_count)
    held_out = torch.ones_like(is_attackable)
    return placement.take_training_indices(context, order, count, held_out), held_out


@dataclass(frozen=True, kw_only=True)
class Patch(TextureOptimizer, UniversalPatchAttack):
    """One printable patch for all images, optimised over placement and lighting (Brown et al., 2017)."""

    access: ClassVar[Access] = "gradients"

    def find_textures(self, problem: TextureProblem) -> Tensor:
        context = problem.context
        initial = grey = problem.threat_model.get_origin(problem.batch.x[:1])
        if context.targets is None and self.starts > 1:
            # An untargeted patch commits to one class early, and seldom to the best, so several are tried.
            classes = placement.sample_permutation(context, context.evaluation.classifier.class_count)[
                : self.starts
            ]
            variants = [problem, *map(problem.with_target, classes.tolist())]
            candidates = [self.with_fewer_steps(20).optimize_textures(variant, grey) for variant in variants]
            initial = problem.select_best_textures(candidates, 8 * self.get_views_per_step(context))
        return problem.finalize_textures(grey, self.optimize_textures(problem, initial))


@dataclass(frozen=True, kw_only=True)
class QueryPatch(UniversalPatchAttack):
    """The universal patch without gradients, by SPSA on a coarse grid (after Spall, 1992)."""

    access: ClassVar[Access] = "scores"

    # The total for the search.
    queries: Annotated[int, Field(ge=2 * PAIRS_PER_STEP)] = 20_000
    # Along the patch's longer side. Fewer cells need fewer queries, and converge to a weaker patch.
    cells: PositiveInt = 16
    # The learning rate.
    rate: PositiveFraction = 0.2
    # The finite-difference step for each cell's colour.
    probing: PositiveFraction = 0.3

    def find_textures(self, problem: TextureProblem) -> Tensor:
        context, threat_model = problem.context, problem.threat_model
        initial, size = threat_model.get_origin(problem.batch.x[:1]), threat_model.mask.shape
        # Cells are at least 2 pixels wide, since blur and resampling would erase smaller ones.
        grid_size = [math.ceil(side * min(0.5, self.cells / max(size))) for side in size]
        cells, adam_state, step_count = (
            interpolate(initial, grid_size),
            AdamState(),
            self.queries // (2 * PAIRS_PER_STEP),
        )
        has_changed = torch.zeros((), dtype=torch.bool, device=initial.device)
        for step in context.track_steps(step_count, "optimising the patch"):
            views = problem.sample_views(step * PAIRS_PER_STEP, PAIRS_PER_STEP)
            deltas = self.probing * sample_signs(derive(views.keys, "nudge"), *cells.shape[1:])
            # Both signs get the same image and view, so that only `deltas` causes their difference.
            positive, negative = (
                context.compute_losses(threat_model, views, interpolate((cells + offset).clamp_(0, 1), size))
                for offset in (deltas, -deltas)
            )
            difference = (positive - negative).nan_to_num(0, 0, 0)
            has_changed |= difference.any()
            gradient = (difference.view(-1, 1, 1, 1) * deltas).mean(0, keepdim=True)
            learning_rate = self.rate * (1 - step / step_count)
            cells = (cells - learning_rate * compute_adam_direction(adam_state, gradient, step)).clamp_(0, 1)
            if step == min(step_count - 1, 3) and not has_changed:
                raise InputError("query-patch needs scores, and this model's never change: use rotate-shift.")
        return problem.finalize_textures(initial, interpolate(cells, size))
