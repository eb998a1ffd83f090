"""Start a store's shard actors, and put batched requests to them."""

import itertools
import socket
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import ray

from distgp.cluster import runtime, wire
from distgp.cluster.pool import NOTICE_SECONDS, RETRIES, fetch
from distgp.cluster.shard import Shard, id_type
from distgp.cluster.worker import Broadcast, Host
from distgp.errors import DistgpError
from distgp.io.location import Location
from distgp.log import logger
from distgp.store.reader import Store

#: One Python process cannot keep many cores busy, so a host gets a shard for each so many of its CPUs.
CPUS_PER_SHARD = 8
#: How often one shard is started again. It lives as long as the job, so it is given more lives than a task.
RESTARTS = 10


class Line:
    """One process's connection to one shard, wherever that has been started."""

    def __init__(self, actor: Any) -> None:
        self.actor = actor
        self._socket: socket.socket | None = None
        self._address: wire.Address | None = None

    def through_ray(self, method: str, *arguments: Any) -> Any:
        """This waits for a lost shard to be started again, and fails once it will not be."""
        return fetch(self.actor.call.remote(method, *arguments), waiting_for="a shard actor")

    def send(self, request: tuple) -> None:
        """A failure shows in `receive`."""
        if self._socket is None:
            self._address = self.through_ray("address")
        try:
            assert self._address is not None
            self._socket = self._socket or wire.connect(self._address)
            wire.send(self._socket, request)
        except OSError:
            self.close()

    def receive(self, request: tuple) -> list[Any]:
        """The answer to the `request` just sent. It is sent again if the shard or the connection is lost."""
        for attempt in range(1 + RETRIES):
            if attempt:
                self.send(request)
            try:
                if self._socket is not None:
                    answer = wire.receive(self._socket, self._watch())
                    break
            except OSError:
                self.close()
        else:
            assert self._address is not None
            raise DistgpError(
                f"The shard actor at {self._address.host}:{self._address.port} cannot be reached. "
                "The hosts must accept each other's TCP connections on any port."
            )
        # An empty answer means an error. The same call through Ray raises it here, as it was raised there.
        return answer or self.through_ray("answer", list(request))

    def _watch(self) -> Callable[[], None]:
        """What to do about a silent shard. It may be decoding its parts, or its host may be gone."""
        turns = itertools.count(1)

        def check() -> None:
            if self.through_ray("address") != self._address:
                raise ConnectionError("the shard has been started again")
            if (waited := next(turns) * wire.SILENCE_SECONDS) % NOTICE_SECONDS == 0:
                logger.info(f"Still waiting for a shard actor, after {waited} seconds. It is alive.")

        return check

    def close(self) -> None:
        if self._socket is not None:
            self._socket.close()
        self._socket = None

    __del__ = close


class ShardClient:
    """Shard s owns the nodes from `bounds[s]` up to `bounds[s + 1]`."""

    def __init__(self, actors: list[Any], bounds: np.ndarray) -> None:
        self.actors, self.bounds = actors, bounds
        self.id_type = id_type(int(bounds[-1]))
        self._lines, self._turn = [Line(actor) for actor in actors], threading.Lock()
        #: This process's calls so far, and the bytes of their answers.
        self.calls = self.received = 0

    def __reduce__(self) -> tuple:
        return ShardClient, (self.actors, self.bounds)

    def owners(self, nodes: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.bounds[1:], nodes, side="right")

    def ask(self, method: str, requests: Iterable[tuple[int, tuple]]) -> list[Any]:
        """The answers to (shard, arguments) pairs, one for a shard at most. The shards work at the same time."""
        asked = [(self._lines[shard], (method, *arguments)) for shard, arguments in requests]
        with self._turn:
            try:
                for line, request in asked:
                    line.send(request)
                answers = [line.receive(request) for line, request in asked]
            except BaseException:
                for line, _ in asked:  # else an unread answer would be taken for the next one
                    line.close()
                raise
            self.calls += len(asked)
            self.received += sum(array.nbytes for answer in answers for array in answer if array is not None)
        return [answer if len(answer) > 1 else answer[0] for answer in answers]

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
def open_fleet(store: Store, derived: Location) -> Iterator[ShardClient]:
    """Shards on every host that has CPUs; at least two, so that no process maps the whole store."""
    homes = runtime.homes(lambda host: max(1, int(host["Resources"]["CPU"]) // CPUS_PER_SHARD))
    runs = divide([part.nodes for part in store.manifest.parts], max(len(homes), 2))
    # A call is repeated for as long as its shard has restarts left.
    actor = ray.remote(max_restarts=RESTARTS, max_task_retries=-1)(Host)
    actors = []
    try:
        for number, parts in enumerate(runs):
            recipe = Broadcast.of((Shard, (store.location, parts, derived)), inline=True)
            actors.append(actor.options(**homes[number % len(homes)]).remote(recipe))
        yield ShardClient(actors, store.bounds[[0, *(parts.stop for parts in runs)]])
    finally:
        for member in actors:
            ray.kill(member)
