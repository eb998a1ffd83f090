"""The batches of a training run, from one store or several."""

import math
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, closing
from functools import partial
from typing import Any, NamedTuple

import torch

from distgp.sampling import keys
from distgp.sampling.sampler import Sampler

#: A GPU samples so many steps at once, or fewer if they would have more edges than this.
WINDOW_STEPS = 32
WINDOW_EDGES = 1 << 22


class Turn(NamedTuple):
    step: int
    #: How many earlier steps drew from the same sampler.
    turn: int


class Loader:
    """Each step draws from one of the samplers, chosen at random in proportion to `weights`.

    `sample(sampler, turns)` gives a batch for each turn, of about `batch_size` roots.
    """

    def __init__(
        self,
        sample: Callable[[Sampler, Sequence[Turn]], Iterator[Any]],
        samplers: Sequence[Sampler],
        weights: Sequence[float],
        steps: int,
        batch_size: int,
        seed: int,
    ) -> None:
        self._batch_size = batch_size
        self.samplers = samplers
        self._sample = sample
        bounds = torch.tensor(weights, dtype=torch.float64).cumsum(0) / sum(weights)
        noise = keys.uniform(keys.subkey(seed, "store"), torch.arange(steps)).double()
        #: For each step, the number of its sampler; and for each sampler, its steps.
        self._sources = torch.searchsorted(bounds[:-1], noise, right=True)
        self._steps = [(self._sources == source).nonzero().flatten() for source in range(len(samplers))]

    @torch.no_grad()
    def _window(self, source: int, steps: list[int]) -> Generator[Any, None, None]:
        """The batches of some steps that follow each other at one sampler."""
        sampler = self.samplers[source]
        first_turn = int(torch.searchsorted(self._steps[source], steps[0]))
        for batch in self._sample(sampler, [Turn(step, turn) for turn, step in enumerate(steps, first_turn)]):
            yield sampler.deliver(batch)

    def batch(self, step: int) -> Any:
        (batch,) = self._window(int(self._sources[step]), [step])
        return batch

    def _stream(self, source: int, steps: list[int]) -> Generator[Any, None, None]:
        sampler = self.samplers[source]
        if not sampler.is_padded:
            return sampler.graph.stream((partial(self.batch, step) for step in steps), sampler.device)
        size = max(1, min(WINDOW_STEPS, WINDOW_EDGES // (self._batch_size * math.prod(sampler.fanout))))
        windows = (steps[first : first + size] for first in range(0, len(steps), size))
        return (batch for window in windows for batch in self._window(source, window))

    def batches(self, first: int = 0) -> Generator[Any, None, None]:
        """From step `first` on. Each graph decides how far ahead its own are drawn."""
        with ExitStack() as stack:
            streams = [
                stack.enter_context(closing(self._stream(source, steps[steps >= first].tolist())))
                for source, steps in enumerate(self._steps)
            ]
            for source in self._sources[first:].tolist():
                yield next(streams[source])
