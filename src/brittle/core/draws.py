"""Random numbers that depend only on a per-row key, and isolation of the global generators.

A key is derived from the seed, the image's index and the stage. Batch size, worker count and resuming
therefore never change a sample, and the global generators are never used. Stage strings are hashed into
the keys, so renaming one changes the results.
"""

import math
import pickle
import random
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

CPU = torch.device("cpu")

_OFFSET_BITS = 18
_OFFSET_MASK = (1 << _OFFSET_BITS) - 1
_MULTIPLIERS = (6364136223846793005, 2862933555777941757)


def derive(keys: Tensor, *labels: int | str | Tensor) -> Tensor:
    """Hash `labels` into the int64 `keys`. The new keys are independent of those for any other labels."""
    for label in labels:
        keys = keys ^ (zlib.crc32(label.encode()) if isinstance(label, str) else label)
        for multiplier in _MULTIPLIERS:
            keys = keys * multiplier + 1
            keys = keys ^ ((keys >> 32) & 0xFFFFFFFF)
    return keys


def make_sample_keys(seed: int, indices: Tensor) -> Tensor:
    """Return one key per sample, from `seed` and the sample's index in the dataset."""
    return derive(torch.zeros_like(indices), seed % 2**63, indices)


def sample_uniform(keys: Tensor, *shape: int) -> Tensor:
    """Sample values in [0, 1), of shape (len(keys), *shape)."""
    # Adding two windows of a fixed noise table modulo 1 is much cheaper than one generator per row.
    count = math.prod(shape)
    first, second = _get_noise_table(1 << count.bit_length(), keys.device).unfold(1, count, 1)
    values = first[keys & _OFFSET_MASK].add_(second[(keys >> _OFFSET_BITS) & _OFFSET_MASK])
    return values.frac_().reshape(len(keys), *shape)


def sample_signs(keys: Tensor, *shape: int) -> Tensor:
    """Sample values of -1 or 1, of shape (len(keys), *shape)."""
    return sample_uniform(keys, *shape).mul_(2).floor_().mul_(2).sub_(1)


def sample_normal(keys: Tensor, *shape: int) -> Tensor:
    """Sample standard normal values, of shape (len(keys), *shape)."""
    return sample_uniform(keys, *shape).mul_(2).sub_(1).clamp_(min=-1 + 2**-23).erfinv_().mul_(math.sqrt(2))


@lru_cache(maxsize=16)
def _get_noise_table(window_size: int, device: torch.device) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    noise = torch.rand(2, _OFFSET_MASK + window_size, generator=generator, dtype=torch.float32, device="cpu")
    return noise.to(device)


@contextmanager
def fork_rng(device: torch.device = CPU, seed: int = 0) -> Iterator[None]:
    """Seed the global generators of Python, NumPy and PyTorch with `seed`, and restore them on exit."""
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        stack.callback(torch.set_rng_state, torch.get_rng_state())
        random.seed(seed)
        np.random.seed(seed % 2**32)
        # `torch.manual_seed` would reseed every GPU, including those whose state is not saved here.
        torch.default_generator.manual_seed(seed % 2**64)
        if device.type != "cpu":
            backend = torch.get_device_module(device)
            stack.callback(backend.set_rng_state, backend.get_rng_state(device), device)
            backend.set_rng_state(torch.Generator(device).manual_seed(seed % 2**64).get_state(), device)
        yield


def get_rng_state(device: torch.device = CPU) -> tuple[object, ...]:
    """Return a comparable snapshot that changes whenever a global generator is used."""
    states = [torch.get_rng_state()]
    if device.type != "cpu":
        states.append(torch.get_device_module(device).get_rng_state(device))
    return (
        random.getstate(),
        pickle.dumps(np.random.get_state()),
        *(state.numpy().tobytes() for state in states),
    )
