"""Maximum mean discrepancy (MMD): a permutation test of a set of images against clean references."""

import torch
from torch import Tensor, nn

from brittle.core import draws
from brittle.core.errors import InputError
from brittle.detectors.detector import Detector

REFERENCE_COUNT, PERMUTATION_COUNT, MAX_SET_SIZE = 300, 1000, 5000
# Calibration tests this many clean sets of this size.
CALIBRATION_SET_COUNT, CALIBRATION_SET_SIZE = 100, 50


class MMD(Detector):
    """A set is flagged when its `p_value` is below `threshold`. Single images have no score."""

    name, title, paper = "mmd", "MMD test", "Grosse et al., 2017"
    role = "sets"
    bypass = "Minimum-norm examples, shifted together until their MMD is that of the clean images"
    references: Tensor
    # The Gaussian kernel's bandwidth: the median squared distance between clean images.
    width: Tensor

    def calibrate(self, clean_images: Tensor, fpr: float) -> None:
        """Split `clean_images` into references and sets that calibrate a significance level of at most `fpr`.

        Training images cannot be the references, since the test detects any distribution shift from them.
        """
        order = draws.make_sample_keys(
            0, torch.arange(len(clean_images), device=clean_images.device)
        ).argsort()
        reference_count = min(REFERENCE_COUNT, len(clean_images) // 2)
        if reference_count < 2:
            raise InputError(
                f"The MMD test requires 4 calibration images, got {len(clean_images)}: pass more data."
            )
        references, held_out = (
            clean_images[order[:reference_count]].flatten(1),
            clean_images[order[reference_count:][:MAX_SET_SIZE]],
        )
        width = torch.pdist(references.cpu()).square().median().clamp(min=1e-12)
        self.register_buffers(references=references, width=width.to(clean_images.device))
        p_values = self.compute_p_values(
            held_out, max(2, min(CALIBRATION_SET_SIZE, len(held_out) // 4)), CALIBRATION_SET_COUNT
        )
        self.threshold = min(fpr, float(p_values.sort().values[int(fpr * CALIBRATION_SET_COUNT)]))
        # The permutation test's smallest possible p-value must stay below the level.
        self.threshold = max(self.threshold, min(fpr, 2 / (PERMUTATION_COUNT + 1)))

    def p_value(self, images: Tensor) -> float:
        """Return the probability that a clean set differs this much from the references."""
        return float(self.compute_p_values(images, len(images), 1))

    def compute_p_values(self, images: Tensor, set_size: int, set_count: int, seed: int = 0) -> Tensor:
        """Return the p-values of `set_count` random subsets of `images`, each of `set_size` images."""
        if not 2 <= set_size <= len(images) <= MAX_SET_SIZE or tuple(images.shape[1:]) != self.network.shape:
            raise InputError(
                f"The MMD test requires 2 to {MAX_SET_SIZE:,} images of shape {self.network.shape}, got "
                f"{tuple(images.shape)}: pass a set of images like those that it was fitted on."
            )
        kernel, reference_count = self._compute_kernel(images), len(self.references)
        keys = draws.make_sample_keys(
            seed, torch.arange(max(set_count, PERMUTATION_COUNT), device=kernel.device)
        )
        subsets = (
            draws.sample_uniform(draws.derive(keys[:set_count], "sets"), len(images)).topk(set_size).indices
        )
        # Each row of `masks` is one permutation of the pooled sample. Row 0 is the observed one.
        permutations = (
            draws.sample_uniform(keys[:PERMUTATION_COUNT], set_size + reference_count).topk(set_size).indices
        )
        permutations = torch.cat([torch.arange(set_size, device=kernel.device)[None], permutations])
        masks = kernel.new_zeros(len(permutations), set_size + reference_count).scatter_(1, permutations, 1)
        statistics = compute_squared_mmd(kernel, subsets, masks)
        return (statistics >= statistics[:, :1]).float().mean(1)

    def compute_statistic(self, images: Tensor) -> Tensor:
        """Return the unbiased MMD² between `images` and the references. It is differentiable."""
        kernel = self._compute_kernel(images)
        mask = torch.arange(len(kernel), device=kernel.device) < len(images)
        subset = torch.arange(len(images), device=kernel.device)
        return compute_squared_mmd(kernel, subset[None], mask[None].float())[0, 0]

    def _compute_kernel(self, images: Tensor) -> Tensor:
        pooled = torch.cat([images.flatten(1), self.references])
        kernel = (torch.cdist(pooled, pooled).square() / -self.width).exp()
        # A constant offset cancels in the statistic, and subtracting the mean keeps the sums precise.
        return (kernel - kernel.mean().detach()).fill_diagonal_(0)

    def validate_state(self, images: Tensor) -> None:
        self.p_value(images)

    def forward(self, images: Tensor) -> Tensor:
        raise InputError("The MMD test applies to sets and has no per-image score: call p_value(images).")

    def protected(self) -> nn.Module:
        raise InputError("The MMD test applies to sets and cannot guard a model: choose another detector.")


def compute_squared_mmd(kernel: Tensor, subsets: Tensor, masks: Tensor) -> Tensor:
    """Return the unbiased MMD² between the masked and unmasked images of a pool, in shape (pools, masks).

    `kernel` has a zero diagonal, and its last rows are the references. A pool consists of the images that
    one row of `subsets` indexes, followed by the references.
    """
    masked_count = subsets.shape[1]
    unmasked_count = masks.shape[1] - masked_count
    set_masks, reference_masks = masks.split([masked_count, unmasked_count], 1)
    # The references' terms are the same in every pool, and are most of the work for small sets.
    reference_rows, references = kernel[-unmasked_count:], slice(-unmasked_count, None)
    products, reference_sums = reference_masks @ reference_rows, reference_rows.sum(0)
    reference_masked_sum = (products[:, references] * reference_masks).sum(1)
    sums = []
    for subset in subsets:
        rows = kernel[subset]
        block = rows[:, subset]
        row_sums = torch.cat([block, rows[:, references]], 1).sum(0)
        row_sums = row_sums + torch.cat([reference_sums[subset], reference_sums[references]])
        masked_sum = reference_masked_sum + ((set_masks @ block + 2 * products[:, subset]) * set_masks).sum(1)
        cross_sum = masks @ row_sums - masked_sum
        sums.append(torch.stack([masked_sum, cross_sum, row_sums.sum() - masked_sum - 2 * cross_sum]))
    masked_sum, cross_sum, unmasked_sum = torch.stack(sums, 1)
    return (
        masked_sum / (masked_count * (masked_count - 1))
        + unmasked_sum / (unmasked_count * (unmasked_count - 1))
        - 2 * cross_sum / (masked_count * unmasked_count)
    )
