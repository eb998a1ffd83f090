"""Random numbers that depend only on a key and on ids.

What is drawn for a node does not depend on its batch, its worker or its device, and no generator has to be saved in
a checkpoint. The hash is the finaliser of SplitMix64, on wrapping int64.
"""

import threading
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache

import torch
from torch import Tensor

from distgp.sampling.batches import to_device

#: One key, or a CPU tensor with one key for each step. The ids then have the steps as their first axis.
Key = int | Tensor

#: Held by the thread that has borrowed torch's global generator.
_global_generator_lock = threading.RLock()


def _signed(value: int) -> int:
    return (value + 2**63) % 2**64 - 2**63


STEP, FIRST, SECOND = map(_signed, (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB))


def _mix(x: Tensor) -> Tensor:
    # The masks turn torch's arithmetic shifts into logical ones.
    x = (x ^ ((x >> 30) & (2**34 - 1))) * FIRST
    x = (x ^ ((x >> 27) & (2**37 - 1))) * SECOND
    return x ^ ((x >> 31) & (2**33 - 1))


def subkey(*parts: int | str) -> int:
    """Return a key in [0, 2**63) for one purpose, such as `subkey(seed, step, "negatives")`."""
    x = 0
    for part in parts:
        x = (x + (1 + (zlib.crc32(part.encode()) if isinstance(part, str) else int(part))) * STEP) % 2**64
        x = (x ^ (x >> 30)) * FIRST % 2**64
        x = (x ^ (x >> 27)) * SECOND % 2**64
        x ^= x >> 31
    return x >> 1


def derived(key: Key, purpose: int | str) -> Key:
    """Return `subkey(key, purpose)` for one key, or for each key of a tensor."""
    if isinstance(key, Tensor):
        return torch.tensor([subkey(one, purpose) for one in key.tolist()])
    return subkey(key, purpose)


def bits(key: Key, first: Tensor, *more: Tensor) -> Tensor:
    """Return 63 random bits for each element of the broadcast id tensors."""
    if isinstance(key, Tensor):
        key = to_device(key, first.device).view(-1, *[1] * (first.dim() - 1))
    x = _mix((first.long() + 1) * STEP + key)
    for ids in more:
        x = _mix((ids.long() + 1) * STEP + x)
    return x & (2**63 - 1)


def uniform(key: Key, first: Tensor, *more: Tensor) -> Tensor:
    """Return a float32 in [0, 1) for each element of the broadcast id tensors."""
    return (bits(key, first, *more) >> 39).float() / 2**24


def generator(*parts: int | str) -> torch.Generator:
    """Return a seeded CPU generator, for draws that must be the same on every worker."""
    return torch.Generator().manual_seed(subkey(*parts))


@contextmanager
def seeded(key: int, device: torch.device | None = None) -> Iterator[None]:
    """Lend torch's global generator to code that takes no other: weight initialisation, dropout and pyg-lib.

    Inside, its draws follow from `key`, on the CPU and on `device`. Afterwards it is as the caller left it. Threads
    take turns.
    """
    gpus = [device] if device is not None and device.type == "cuda" else []
    with _global_generator_lock, torch.random.fork_rng(gpus):
        torch.default_generator.manual_seed(key)
        if gpus:
            torch.cuda.manual_seed(key)
        yield


@lru_cache(maxsize=8)
def _shuffled(key: int, population: int) -> Tensor:
    return torch.randperm(population, generator=generator(key), dtype=torch.int32 if population < 2**31 else None)


def epoch_batch(seed: int, turn: int, population: int, batch_size: int) -> Tensor:
    """Return the `turn`-th batch of distinct items from `range(population)`, or all items if there are fewer.

    An epoch is one shuffle of the population. Its remainder is left to later epochs, so that every batch is full.
    """
    size = min(batch_size, population)
    epoch, index = divmod(turn, population // size)
    return _shuffled(subkey(seed, epoch, "order"), population)[index * size : (index + 1) * size].long()
