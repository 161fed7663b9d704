"""A patch that each object of a class carries, at a size relative to its box (Thys et al., 2019)."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from brittle.core.constants import get_constant
from brittle.core.draws import derive
from brittle.core.patch_threat import PatchThreatModel


@dataclass(frozen=True, eq=False, kw_only=True)
class ObjectPatch(PatchThreatModel):
    """One copy per box, each in its own view. `shift` and the area are fractions of the box."""

    # Of shape (N, objects, 4): corners as fractions of the image's sides. Padding has no area.
    boxes: Tensor
    # A box that covers this fraction of the image gets the patch at `zoom`.
    reference_area: float

    def compute_area_fraction(self, height: int, width: int) -> float:
        return super().compute_area_fraction(height, width) / self.reference_area

    def render_image(self, x: Tensor, point: Tensor, apply_lighting: bool = True) -> Tensor:
        assert self.keys is not None, "call with_view_keys before rendering"
        for index, boxes in enumerate(self.boxes.split(1, 1)):
            is_object = (compute_box_areas(boxes) > 0)[..., None]
            # Padding is rendered in the whole image, where its pose is finite, and then discarded.
            boxes = boxes.where(is_object, get_constant(x.device, 0, 0, 1, 1))
            copy = replace(self, boxes=boxes, keys=derive(self.keys, index))
            x = PatchThreatModel.render_image(copy, x, point, apply_lighting).where(is_object[..., None], x)
        return x

    def _sample_pose(self, height: int, width: int) -> tuple[Tensor, Tensor, Tensor]:
        rotation, tilt, shift = super()._sample_pose(height, width)
        start, end = self.boxes[:, 0].chunk(2, 1)
        center = ((start + end) / 2 - 0.5) * get_constant(shift.device, width, height)
        scale = torch.sqrt(compute_box_areas(self.boxes) / self.reference_area)
        return rotation * scale[..., None], tilt, center + shift * (end - start)


def compute_box_areas(boxes: Tensor) -> Tensor:
    return (boxes[..., 2:] - boxes[..., :2]).relu().prod(-1)
