"""The training loop."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from brittle.core.draws import fork_rng
from brittle.runtime.allocator import retain_freed_memory
from brittle.schemas.training import TrainingSchedule
from brittle.training.augmentation import augment_images
from brittle.training.batches import Batch, BatchLoader
from brittle.training.optimisers import build_optimisers, get_lr_multiplier
from brittle.training.recipes import Phase, Recipe

# The number of floats in the widest CPU vector register.
_SIMD_WIDTH = 16


class NonFiniteLossError(ArithmeticError):
    """The loss or its gradient is NaN, infinite or exploding."""


@dataclass
class PhaseTrainer:
    """Trains one phase. It can stop after any step and resume from `step` and `seconds`."""

    phase: Phase
    loader: BatchLoader
    step: int = 0
    # The time spent on this phase. It determines `progress` if `schedule.minutes` is set.
    seconds: float = 0.0

    def __post_init__(self) -> None:
        self.schedule, self.device = self.loader.schedule, self.loader.device
        self.process_group, self.steps_per_epoch = self.loader.process_group, self.loader.steps_per_epoch
        self.dtype = get_training_dtype(self.phase.modules, self.device, self.schedule.mixed_precision)
        self.scaler = torch.amp.GradScaler(self.device.type, enabled=self.dtype == torch.float16)
        self.reset_optimisers()

    def reset_optimisers(self) -> None:
        self.optimisers = build_optimisers(
            self.phase.modules, self.schedule.optimiser, self.schedule.weight_decay
        )

    @property
    def epochs(self) -> float:
        return self.step / self.steps_per_epoch

    @property
    def progress(self) -> float:
        """The completed fraction of the phase."""
        if self.schedule.minutes:
            return self.seconds / (60 * self.schedule.minutes * self.phase.length)
        return self.step / math.ceil(self.steps_per_epoch * (self.schedule.epochs or 1) * self.phase.length)

    @property
    def learning_rate(self) -> float:
        return self.schedule.learning_rate * get_lr_multiplier(self.progress)

    def train_until(self, progress: float, on_steps: Callable[[list[float]], object]) -> None:
        """Train until `self.progress` reaches `progress`. `on_steps` receives each block's losses.

        A block is the steps between two synchronizations with the device: one step on a CPU.
        """
        self.phase.modules.train()
        while self.progress < progress:
            losses, start_time = [], time.perf_counter()
            for batch in self.loader.load_block(self.step):
                with torch.enable_grad(), fork_rng(self.device, self.loader.get_step_seed(self.step)):
                    losses.append(self._take_step(batch))
                start_time = self._add_time_since(start_time)
                if self.progress >= progress:
                    break
            values = torch.stack(losses).tolist()
            self._add_time_since(start_time)
            for index, value in enumerate(values):
                if not math.isfinite(value):
                    self.step -= len(values) - index
                    raise NonFiniteLossError
            on_steps(values)
        self.phase.modules.eval()

    def add_elapsed_time(self, seconds: float) -> None:
        # With a timed schedule, all ranks must use the clock of rank 0.
        self.seconds += self.process_group.broadcast(seconds) if self.schedule.minutes else seconds

    def _add_time_since(self, start_time: float) -> float:
        now = time.perf_counter()
        self.add_elapsed_time(now - start_time)
        return now

    def _take_step(self, batch: Batch) -> Tensor:
        """Return the loss, which is not finite if the gradient is not."""
        x = augment_images(batch.x, batch.keys, self.schedule.augment)
        # Channels-last data would make every layer channels-last, whatever `use_channels_last` decided.
        x = x.clone(memory_format=torch.contiguous_format)
        with torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32):
            loss = self.phase.loss(x, batch.y, batch.keys, self.progress) * batch.fraction
        self.phase.modules.zero_grad()
        self.scaler.scale(loss).backward()
        gradients = [weight.grad for weight in self.phase.modules.parameters() if weight.grad is not None]
        loss = loss.detach()
        # One all-reduce instead of DistributedDataParallel, whose buckets change the summation order, and
        # so the weights, with three or more ranks. It would also have to wrap each phase's loss, since a
        # recipe runs several forward passes per step, and the loss would need a second all-reduce.
        self.process_group.all_reduce_sum([*gradients, loss])
        # `GradScaler` expects occasional gradient overflow, and skips those steps.
        if not self.scaler.is_enabled():
            loss = loss.where(torch.nn.utils.get_total_norm(gradients).isfinite(), math.nan)
        for optimiser in self.optimisers:
            for group in optimiser.param_groups:
                group["lr"] = self.learning_rate
            self.scaler.step(optimiser)
        self.scaler.update()
        self.step += 1
        return loss


def get_training_dtype(network: nn.Module, device: torch.device, mixed_precision: bool = True) -> torch.dtype:
    """Use half precision if the hardware supports it. On a CPU, it is faster only for convolutions."""
    if mixed_precision and device.type == "cuda":
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    has_cpu_bfloat16 = device.type == "cpu" and torch.cpu.get_capabilities().get("avx512_bf16")
    has_convolutions = any(weight.ndim == 4 for weight in network.parameters())
    return torch.bfloat16 if mixed_precision and has_cpu_bfloat16 and has_convolutions else torch.float32


def fit_model(
    model: nn.Module,
    x: Tensor,
    y: Tensor,
    recipe: Recipe,
    *,
    epochs: float,
    batch_size: int = 128,
    learning_rate: float = 3e-3,
    seed: int = 0,
    augment: str = "none",
    optimiser: str = "adamw",
    on_step: Callable[[], object] = lambda: None,
) -> nn.Module:
    """Train `model` in place, without validation or files, and return it in evaluation mode."""
    choices: dict[str, Any] = {"optimiser": optimiser, "augment": augment}
    schedule = TrainingSchedule(
        epochs=epochs, batch_size=batch_size, learning_rate=learning_rate, seed=seed, **choices
    )
    loader = BatchLoader(x, y, schedule, x.device)
    with fork_rng(x.device, schedule.seed), use_channels_last(model, x[:2]), retain_freed_memory():
        for phase in recipe.build_phases(model.eval(), x[:2]):
            PhaseTrainer(phase, loader).train_until(1, lambda losses: on_step())
    return model.eval()


@contextmanager
def use_channels_last(model: nn.Module, sample: Tensor) -> Iterator[None]:
    """Store convolution kernels channels-last for speed, if `model` runs on `sample` in that format.

    Serialisation needs them contiguous again.
    """
    kernels = [weight for weight in model.parameters() if weight.ndim == 4]

    def set_memory_format(memory_format: torch.memory_format) -> None:
        for kernel in kernels:
            kernel.data = kernel.data.clone(memory_format=memory_format)

    set_memory_format(torch.channels_last)
    if (sample.is_cpu and _has_narrow_strided_kernel(model, kernels)) or not _runs_on(model, sample):
        set_memory_format(torch.contiguous_format)
    try:
        yield
    finally:
        set_memory_format(torch.contiguous_format)
        model.zero_grad()


def _has_narrow_strided_kernel(model: nn.Module, kernels: list[nn.Parameter]) -> bool:
    """Return whether a 1×1 convolution with fewer than `_SIMD_WIDTH` input channels may have a stride.

    Channels-last, PyTorch's CPU kernel for its weight gradient corrupts the heap.
    """
    unstrided = {
        module.weight
        for module in model.modules()
        if isinstance(module, nn.Conv2d) and max(module.stride) == 1
    }
    return any(
        kernel.shape[2:] == (1, 1) and kernel.shape[1] < _SIMD_WIDTH and kernel not in unstrided
        for kernel in kernels
    )


def _runs_on(model: nn.Module, sample: Tensor) -> bool:
    """`Tensor.view` fails on channels-last activations."""
    try:
        with torch.no_grad(), fork_rng(sample.device):
            model.eval()(sample.clone())
    except RuntimeError:
        return False
    return True
