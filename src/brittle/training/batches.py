"""The batches of each step: their sampling, prefetching and transfer to the device."""

import math
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from brittle.core.draws import derive, fork_rng, make_sample_keys
from brittle.runtime.process_group import ProcessGroup
from brittle.schemas.training import TrainingSchedule
from brittle.training.augmentation import Augmentation, apply_augmentation

# An accelerator receives the images of this many steps at once, within this many values.
MAX_BLOCK_STEPS, MAX_BLOCK_VALUES = 16, 2**26


class ImageIndexer(Protocol):
    """Float NCHW images that can be indexed by a tensor of indices."""

    def __len__(self) -> int: ...

    def __getitem__(self, indices: Tensor, /) -> Tensor: ...


class Batch(NamedTuple):
    x: Tensor
    y: Tensor
    keys: Tensor
    # This rank's fraction of the global batch.
    fraction: float


@dataclass
class BatchLoader:
    """Loads this rank's part of each batch. A step's batch depends only on its index and the seed."""

    x: ImageIndexer
    y: Tensor
    schedule: TrainingSchedule
    device: torch.device
    process_group: ProcessGroup = field(default_factory=ProcessGroup)
    # One per image. An epoch then samples the images in proportion, which weights any recipe's loss.
    weights: Tensor | None = None
    augmentation: Augmentation | None = None

    def __post_init__(self) -> None:
        self.steps_per_epoch = math.ceil(len(self.y) / self.schedule.batch_size)
        self._sampled_epoch = -1
        # By the first step of the block.
        self._prefetched: dict[int, Future[Tensor]] = {}

    def get_step_seed(self, step: int) -> int:
        """Return the seed of the global generators in `step`, which makes resuming exact."""
        return (self.schedule.seed * 1_000_003 + step) * self.process_group.size + self.process_group.rank

    def load_block(self, step: int) -> Iterator[Batch]:
        """Copy the batches from `step` on to the device, in one transfer, and start reading the next."""
        indices, key_indices, sizes, fractions = self._select_block(step)
        self.wait_for_prefetch()
        future = self._prefetched.pop(step, None)
        x = future.result() if future else self.x[indices]
        if not isinstance(self.x, Tensor):
            next_step, executor = step + len(sizes), ThreadPoolExecutor(1)
            next_indices = self._select_block(next_step)[0]
            self._prefetched = {next_step: executor.submit(self.x.__getitem__, next_indices)}
            executor.shutdown(wait=False)
        # Not in the thread, where it would race with the model for the global generators.
        if self.augmentation:
            x = torch.cat([self._augment(part, step + index) for index, part in enumerate(x.split(sizes))])
        keys = make_sample_keys(self.schedule.seed, key_indices.to(self.device))
        columns = (
            x.to(self.device),
            self.y[indices].to(self.device),
            derive(keys, step // self.steps_per_epoch),
        )
        return map(Batch, *(column.split(sizes) for column in columns), fractions)

    def wait_for_prefetch(self) -> None:
        """Call before any other read of `x`, whose readers are not thread-safe."""
        wait(self._prefetched.values())

    def _augment(self, x: Tensor, step: int) -> Tensor:
        assert self.augmentation
        # Offset, so that the samples are independent of the model's dropout.
        with fork_rng(seed=self.get_step_seed(step) + 2**31):
            return apply_augmentation(self.augmentation, x)

    def _select_block(self, step: int) -> tuple[Tensor, Tensor, list[int], list[float]]:
        """Return this rank's image indices and key indices, and its size and fraction of each batch."""
        epoch, batch_index = divmod(step, self.steps_per_epoch)
        if self._sampled_epoch != epoch:
            self._sampled_epoch, self._epoch_batches = epoch, self._sample_epoch(epoch)
        batches = self._epoch_batches[batch_index : batch_index + self._block_length]
        parts = [batch[self.process_group.rank :: self.process_group.size] for batch in batches]
        fractions = [len(part) / len(batch) for part, batch in zip(parts, batches, strict=True)]
        indices, key_indices = torch.cat(parts).T.contiguous()
        return indices, key_indices, [len(part) for part in parts], fractions

    def _sample_epoch(self, epoch: int) -> tuple[Tensor, ...]:
        """Return each batch as rows of (image index, key index). A repeated image gets different keys."""
        generator = torch.Generator().manual_seed((self.schedule.seed * 1_000_003 + epoch) % 2**63)
        indices = key_indices = torch.randperm(count := len(self.y), generator=generator)
        if self.weights is not None:
            # Systematic sampling: each image's count is within 1 of its expected value.
            cumulative = self.weights.double().cumsum(0)
            offset = torch.rand((), generator=generator, dtype=torch.float64)
            indices = torch.searchsorted(cumulative, (key_indices + 1 - offset) / count * cumulative[-1])
        # Batch sizes differ by at most 1, because batch norm cannot train on a final batch of one image.
        return torch.stack([indices, key_indices], 1).tensor_split(self.steps_per_epoch)

    @cached_property
    def _block_length(self) -> int:
        if self.device.type == "cpu":
            return 1
        batch_values = self.schedule.batch_size * self.x[torch.arange(1)].numel()
        return max(1, min(MAX_BLOCK_STEPS, MAX_BLOCK_VALUES // batch_values))
