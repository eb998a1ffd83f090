"""How long and how fast a run trains, and which items each step takes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from pydantic import Field
from torch import Tensor

from distgp.config import Config
from distgp.pretraining.collectives import World
from distgp.sampling import keys
from distgp.sampling.batches import to_device


class Schedule(Config):
    steps: int = Field(300, ge=0)
    #: If set, `steps` becomes this many passes over the nodes or graphs that the method draws.
    epochs: float | None = Field(None, gt=0)
    batch_size: int = Field(512, gt=0)
    lr: float = Field(1e-3, gt=0)
    weight_decay: float = Field(0.0, ge=0)
    #: The largest gradient norm.
    clip: float | None = Field(None, gt=0)
    decay: Literal["none", "cosine"] = "none"
    #: bf16 keeps the input features in bfloat16, and runs the dense products in it where the hardware can.
    precision: Literal["fp32", "bf16"] = "fp32"
    #: Which step's weights become the model: the last, or those that `selection` chooses without labels.
    keep: Literal["last", "best"] = "last"
    #: Whether a GPU replays each step's forward and backward passes as one CUDA graph.
    cuda_graph: bool = False

    def lr_factor(self, step: int) -> float:
        return (1 + math.cos(math.pi * step / self.steps)) / 2 if self.decay == "cosine" else 1.0


@dataclass(frozen=True)
class Draw:
    """The randomness of one step. It follows from the seed and the step, whatever the number of workers."""

    seed: int
    step: int
    batch_size: int
    world: World
    #: How many earlier steps drew from the same store.
    turn: int

    def key(self, purpose: str = "") -> int:
        """The same on all workers. Hash it with item or node ids, through `sampling.keys`."""
        return keys.subkey(self.seed, self.step, purpose)

    def items(self, population: int, device: torch.device) -> Tensor:
        """This worker's part of the step's `batch_size` distinct items, or of all if there are fewer."""
        batch = keys.epoch_batch(self.seed, self.turn, population, self.batch_size)
        return to_device(batch[self.world.part(len(batch))], device)


def items_of(draws: Sequence[Draw], population: int, device: torch.device) -> Tensor:
    """[steps, n]: each draw's `items`, in one copy."""
    return to_device(torch.stack([draw.items(population, torch.device("cpu")) for draw in draws]), device)


def keys_of(draws: Sequence[Draw], purpose: str = "") -> Tensor:
    """[steps]: each draw's `key`."""
    return torch.tensor([draw.key(purpose) for draw in draws])
