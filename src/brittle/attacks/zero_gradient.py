"""Detecting zero gradients, which make a gradient attack fail and the model look robust."""

from typing import Any

import torch
from torch import Tensor

from brittle.attacks.losses import compute_margin_loss
from brittle.core.batching import Batching
from brittle.core.classifier import Classifier
from brittle.core.criterion import ClassificationCriterion
from brittle.core.distance_probe import DistanceProbe
from brittle.core.norms import NORMS
from brittle.core.probe import GradientResult, Probe
from brittle.core.rows import Rows
from brittle.core.threat import LpBall


class _ZeroGradientState(Rows):
    # None until the first gradient of these rows is computed.
    has_nonzero_gradient: Tensor | None = None


class ZeroGradientProbe(Probe):
    """Sets `has_zero_gradient` for the images whose first gradient was zero in every search."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.has_zero_gradient = torch.zeros_like(self.verification.is_adversarial)
        self._nonzero_gradient_count = torch.zeros_like(self.forward_count)

    def compute_gradients(self, rows: Rows, *arguments: Any, **options: Any) -> list[GradientResult]:
        results = super().compute_gradients(rows, *arguments, **options)
        state = rows.view_as(_ZeroGradientState)
        if state.has_nonzero_gradient is None:
            state.has_nonzero_gradient = results[0].gradient.abs().amax((1, 2, 3)) > 0
            self._nonzero_gradient_count.index_add_(0, rows.image_index, state.has_nonzero_gradient.long())
            self.has_zero_gradient[rows.image_index] = self._nonzero_gradient_count[rows.image_index] == 0
        return results


class ZeroGradientDistanceProbe(ZeroGradientProbe, DistanceProbe):
    pass


class _GradientCheck:
    def search(self, probe: Probe, rows: Rows) -> None:
        probe.compute_gradient(rows, rows.x, compute_margin_loss)
        # Otherwise an image of another class than 0 would be verified as an example.
        rows.best_score = torch.full_like(rows.best_score, -torch.inf)


def has_zero_gradient(classifier: Classifier, x: Tensor, batching: Batching) -> bool:
    """Return whether the margin of class 0 has a zero gradient at every image of `x`."""
    # The first image almost always decides, which saves the passes of the others.
    for images in filter(len, (x[:1], x[1:])):
        zeros = x.new_zeros(len(images), dtype=torch.long)
        probe = ZeroGradientProbe(
            classifier, LpBall(NORMS["linf"], 0.0), ClassificationCriterion(zeros), images, zeros, batching
        )
        probe.run_attack(_GradientCheck(), probe.make_rows(probe.get_unbroken_indices()))
        if not probe.has_zero_gradient.all():
            return False
    return True
