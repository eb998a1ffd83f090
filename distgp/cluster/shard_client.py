"""Start a store's shard actors, and put requests to them in few calls."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

import numpy as np
from greenlet import getcurrent, greenlet

from distgp.cluster import hosts
from distgp.cluster.ray_executor import fetch, start_actors
from distgp.cluster.shard import Request, Shard, id_type
from distgp.cluster.watchdog import Watchdog
from distgp.io.location import Location
from distgp.log import logger
from distgp.store.cache import CODE_VERSION
from distgp.store.reader import Store

T = TypeVar("T")

#: One Python process cannot keep many cores busy, so a host gets a shard for each so many of its CPUs.
CPUS_PER_SHARD = 8
#: How often one shard is started again. It lives as long as the job, so it is given more lives than a task.
RESTARTS = 10


class ShardClient:
    """Shard s owns the nodes from `bounds[s]` up to `bounds[s + 1]`, and finds derived arrays in `derived`."""

    def __init__(self, actors: list[Any], bounds: np.ndarray, derived: Location) -> None:
        self.actors = actors
        self.bounds = bounds
        self.derived = derived
        self.id_type = id_type(int(bounds[-1]))
        #: This process's actor calls so far, and the bytes of their answers.
        self.calls = 0
        self.received = 0

    def owners(self, nodes: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.bounds[1:], nodes, side="right")

    def ask(self, requests: list[Request]) -> list[Any]:
        """The answers, in order. Inside `in_lockstep`, the requests wait to travel with those of the other steps."""
        step: Any = getcurrent()
        if getattr(step, "client", None) is self:
            return step.parent.switch(requests)
        return self._send(requests)

    def ask_owners(self, method: str, arguments: tuple, nodes: np.ndarray) -> list[Any]:
        """A request to each owner of the ascending `nodes`, which follow `arguments`. There is at least one answer."""
        shares = np.split(nodes.astype(self.id_type), np.searchsorted(nodes, self.bounds[1:-1]))
        owners = [shard for shard, share in enumerate(shares) if len(share)] or [0]
        return self.ask([Request(shard, method, (*arguments, shares[shard])) for shard in owners])

    def in_lockstep(self, calls: Sequence[Callable[[], T]]) -> list[T]:
        """The results of calls that each sample one step's batch, with one actor call per shard for all of them.

        Each runs as a coroutine, so that ordinary sampling code pauses where it asks the shards. Once all have paused,
        their requests are sent together. They run one at a time, and each gets the answers that it would get alone.
        """
        steps: list[Any] = [greenlet(call) for call in calls]
        for step in steps:
            step.client = self
        latest = {step: step.switch() for step in steps}  # a paused step's requests, or a finished one's result
        while paused := [step for step in steps if not step.dead]:
            answers = iter(self._send([request for step in paused for request in latest[step]]))
            for step in paused:
                latest[step] = step.switch([next(answers) for _ in latest[step]])
        return list(latest.values())

    def _send(self, requests: list[Request]) -> list[Any]:
        """One call to each shard concerned. The shards work at the same time."""
        by_shard: dict[int, list[Request]] = {}
        for request in requests:
            by_shard.setdefault(request.shard, []).append(request)
        references = [self.actors[shard].call.remote("answer", own) for shard, own in by_shard.items()]
        replies = dict(zip(by_shard, map(iter, fetch(references, "a shard actor")), strict=True))
        answers = [next(replies[request.shard]) for request in requests]
        self.calls += len(references)
        self.received += sum(map(_bytes, answers))
        return answers


def _bytes(answer: np.ndarray | tuple) -> int:
    arrays = answer if isinstance(answer, tuple) else [answer]
    return sum(array.nbytes for array in arrays if array is not None)


def divide(sizes: list[int], count: int) -> list[range]:
    """Cut parts of these sizes into at most `count` runs of about equal size. No run is empty of nodes."""
    ends = np.cumsum(sizes)
    runs = (ends - np.array(sizes) / 2) * count // ends[-1]  # where each part's middle falls
    filled = np.flatnonzero(sizes)
    cuts = [0, *filled[1:][np.diff(runs[filled]) > 0].tolist(), len(sizes)]
    return list(map(range, cuts[:-1], cuts[1:]))


@contextmanager
def start_shards(store: Store, scratch: Location, watchdog: Watchdog) -> Iterator[ShardClient]:
    """Shards on every host that has CPUs; at least two, so that no process maps the whole store."""
    hosts.check_shared(scratch)
    derived = scratch / f"derived-{CODE_VERSION}"  # a job may be resumed after an upgrade
    places = hosts.actor_options(lambda host: max(1, int(host["Resources"]["CPU"]) // CPUS_PER_SHARD))
    runs = divide([part.nodes for part in store.manifest.parts], max(len(places), 2))
    factories = [partial(Shard, store, parts, derived) for parts in runs]
    options = [place | {"max_restarts": RESTARTS} for place in places]
    with start_actors(watchdog, "Shard actor", factories, options) as actors:
        logger.info(f"Shard actors for {store.location}: {len(actors)}.")
        yield ShardClient(actors, store.bounds[[0, *(parts.stop for parts in runs)]], derived)
