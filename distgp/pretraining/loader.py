"""The batches of a training run, from one store or several."""

import math
from collections.abc import Generator, Sequence
from contextlib import ExitStack, closing
from functools import partial
from typing import Any

import torch

from distgp.pretraining.objectives.base import Draw, Objective
from distgp.sampling import keys
from distgp.sampling.sampler import Sampler

#: A GPU samples this many steps at once, or fewer if they would have more than `WINDOW_EDGES` edges.
WINDOW_STEPS = 32
WINDOW_EDGES = 1 << 22


class Loader:
    """One worker's batches. Each step draws from one sampler, chosen at random in proportion to `weights`."""

    def __init__(self, objective: Objective, samplers: Sequence[Sampler], weights: Sequence[float], seed: int) -> None:
        self.samplers = samplers
        self._objective = objective
        self._seed = seed
        bounds = torch.tensor(weights, dtype=torch.float64).cumsum(0) / sum(weights)
        noise = keys.uniform(keys.subkey(seed, "store"), torch.arange(objective.schedule.steps)).double()
        #: `_sources` holds the number of each step's sampler, and `_steps` holds each sampler's steps.
        self._sources = torch.searchsorted(bounds[:-1], noise, right=True)
        self._steps = [(self._sources == source).nonzero().flatten() for source in range(len(samplers))]

    @torch.no_grad()
    def _window(self, source: int, steps: list[int]) -> Generator[Any, None, None]:
        """Yield the batches of some consecutive steps of one sampler."""
        sampler = self.samplers[source]
        first_turn = int(torch.searchsorted(self._steps[source], steps[0]))
        objective = self._objective
        size = objective.schedule.batch_size
        draws = [Draw(self._seed, step, size, objective.world, turn) for turn, step in enumerate(steps, first_turn)]
        if sampler.is_padded:
            batches = objective.sample_steps(sampler, draws)
        else:
            batches = (objective.sample(sampler, draw) for draw in draws)
        for batch in batches:
            yield sampler.deliver(batch)

    def batch(self, step: int) -> Any:
        (batch,) = self._window(int(self._sources[step]), [step])
        return batch

    def _stream(self, source: int, steps: list[int]) -> Generator[Any, None, None]:
        sampler = self.samplers[source]
        if not sampler.is_padded:
            return sampler.graph.stream((partial(self.batch, step) for step in steps), sampler.device)
        own_roots = math.ceil(self._objective.schedule.batch_size / self._objective.world.size)
        size = max(1, min(WINDOW_STEPS, WINDOW_EDGES // (own_roots * math.prod(sampler.fanout))))
        windows = (steps[first : first + size] for first in range(0, len(steps), size))
        return (batch for window in windows for batch in self._window(source, window))

    def batches(self, first: int = 0) -> Generator[Any, None, None]:
        """Yield the batches from step `first` on. Each graph decides how far ahead its own are drawn."""
        with ExitStack() as stack:
            streams = [
                stack.enter_context(closing(self._stream(source, steps[steps >= first].tolist())))
                for source, steps in enumerate(self._steps)
            ]
            for source in self._sources[first:].tolist():
                yield next(streams[source])
