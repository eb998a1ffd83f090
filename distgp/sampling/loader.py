"""The batches of a training run, from one store or several."""

from collections.abc import Callable, Generator, Sequence
from contextlib import ExitStack, closing
from functools import partial
from typing import Any

import torch

from distgp.sampling import keys
from distgp.sampling.sampler import Sampler


class Loader:
    """Each step draws from one of the samplers, chosen at random in proportion to `weights`.

    `sample(sampler, step, turn)` makes a batch, where `turn` counts the earlier steps that drew from that sampler.
    """

    def __init__(
        self,
        sample: Callable[[Sampler, int, int], Any],
        samplers: Sequence[Sampler],
        weights: Sequence[float],
        steps: int,
        seed: int,
    ) -> None:
        self.samplers = samplers
        self._sample = sample
        bounds = torch.tensor(weights, dtype=torch.float64).cumsum(0) / sum(weights)
        noise = keys.uniform(keys.subkey(seed, "store"), torch.arange(steps)).double()
        #: For each step, the number of its sampler; and for each sampler, its steps.
        self._sources = torch.searchsorted(bounds[:-1], noise, right=True)
        self._steps = [(self._sources == source).nonzero().flatten() for source in range(len(samplers))]

    @torch.no_grad()
    def batch(self, step: int) -> Any:
        source = int(self._sources[step])
        sampler = self.samplers[source]
        turn = int(torch.searchsorted(self._steps[source], step))
        return sampler.deliver(self._sample(sampler, step, turn))

    def batches(self, first: int = 0) -> Generator[Any, None, None]:
        """From step `first` on. Each graph decides how far ahead its own are drawn."""
        with ExitStack() as stack:
            streams = []
            for sampler, steps in zip(self.samplers, self._steps, strict=True):
                calls = (partial(self.batch, step) for step in steps[steps >= first].tolist())
                streams.append(stack.enter_context(closing(sampler.graph.stream(calls, sampler.device))))
            for source in self._sources[first:].tolist():
                yield next(streams[source])
