"""Start a store's shard actors, and put batched requests to them."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from distgp.cluster import runtime
from distgp.cluster.pool import fetch
from distgp.cluster.shard import Shard, id_type
from distgp.cluster.worker import Host, Parcel
from distgp.store.location import Location
from distgp.store.reader import Store

#: A shard answers one request at a time, so a host gets one for each so many of its CPUs.
CPUS_PER_SHARD = 8
#: How often one shard is started again. It lives as long as the job, so it is given more lives than a task.
RESTARTS = 10


class Fleet:
    """Shard s owns the nodes from `bounds[s]` up to `bounds[s + 1]`."""

    def __init__(self, actors: list[Any], bounds: np.ndarray) -> None:
        self.actors, self.bounds = actors, bounds
        self.id_type = id_type(int(bounds[-1]))
        #: This process's calls so far, and the bytes of their answers.
        self.calls = self.received = 0

    def __reduce__(self) -> tuple:
        return Fleet, (self.actors, self.bounds)

    def owners(self, nodes: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.bounds[1:], nodes, side="right")

    def ask(self, method: str, requests: Iterable[tuple[int, tuple]]) -> list[Any]:
        """The answers to (shard, arguments) pairs. The shards work on them at the same time."""
        asked = [self.actors[shard].call.remote(method, *arguments) for shard, arguments in requests]
        answers = fetch(asked, waiting_for="a shard actor")
        for answer in answers:
            arrays = answer if isinstance(answer, tuple) else (answer,)
            self.received += sum(array.nbytes for array in arrays if array is not None)
        self.calls += len(asked)
        return answers

    def ask_owners(self, method: str, arguments: tuple, nodes: np.ndarray) -> list[Any]:
        """One call to each owner of the ascending `nodes`, which follow `arguments`. There is at least one answer."""
        shares = np.split(nodes.astype(self.id_type), np.searchsorted(nodes, self.bounds[1:-1]))
        busy = [shard for shard, share in enumerate(shares) if len(share)] or [0]
        return self.ask(method, ((shard, (*arguments, shares[shard])) for shard in busy))


def divide(sizes: list[int], count: int) -> list[range]:
    """Cut parts of these sizes into at most `count` runs of about equal size. No run is empty of nodes."""
    ends = np.cumsum(sizes)
    runs = (ends - np.array(sizes) / 2) * count // ends[-1]  # where each part's middle falls
    filled = np.flatnonzero(sizes)
    cuts = [0, *filled[1:][np.diff(runs[filled]) > 0].tolist(), len(sizes)]
    return list(map(range, cuts[:-1], cuts[1:]))


@contextmanager
def open_fleet(store: Store, derived: Location) -> Iterator[Fleet]:
    """Shards on every host that has CPUs; at least two, so that no process maps the whole store."""
    homes = [
        (turn, host["NodeID"])
        for host in runtime.working_hosts()
        for turn in range(max(1, int(host["Resources"]["CPU"]) // CPUS_PER_SHARD))
    ]
    homes.sort()
    runs = divide([part.nodes for part in store.manifest.parts], max(len(homes), 2))
    # No CPU is reserved and the host is only a wish, so that the shard of a lost host can start on any other.
    # A call is repeated for as long as its shard has restarts left.
    actor = ray.remote(num_cpus=0, max_restarts=RESTARTS, max_task_retries=-1, enable_task_events=False)(Host)
    actors = []
    try:
        for number, parts in enumerate(runs):
            home = NodeAffinitySchedulingStrategy(homes[number % len(homes)][1], soft=True)
            recipe = Parcel.of((Shard, (store.location, parts, derived)), inline=True)
            actors.append(actor.options(scheduling_strategy=home).remote(recipe))
        yield Fleet(actors, store.bounds[[0, *(parts.stop for parts in runs)]])
    finally:
        for member in actors:
            ray.kill(member)
