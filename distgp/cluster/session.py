"""A stage's workers and graphs. This is the one place that chooses between this process and Ray, and a back end."""

import sys
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import cached_property
from typing import TYPE_CHECKING, Literal, Self

import psutil

from distgp.cluster import devices, runtime
from distgp.cluster.placement import choose
from distgp.executor import Executor, S
from distgp.formats.manifest import Manifest
from distgp.io.location import Location
from distgp.log import logger
from distgp.runner import R, Runner
from distgp.settings import StageSettings
from distgp.store.reader import Store

if TYPE_CHECKING:  # Ray is imported only once it is needed, and `shard` does without torch
    from distgp.cluster.watchdog import Watchdog
    from distgp.sampling.graph import Graph


def execute(make_runner: Callable[[S], Runner[R]], settings: S) -> R:
    """Check a verb's input, and only then claim its output, start its workers and open its graphs."""
    runner = make_runner(settings)
    session = Session(runner.settings, runner.large, runner.gpus, runner.useful_workers)
    with runner.open_output() as output, session:
        graphs = [session.open_graph(store, output.scratch, runner.on_host) for store in runner.stores]
        return runner.run(output, session.executor, *graphs)


class Session(ExitStack):
    """All that it starts ends with its block."""

    executor: Executor

    def __init__(
        self,
        settings: StageSettings,
        large: bool = False,
        gpus: float = 1,
        useful_workers: Callable[[str], int] = lambda device: sys.maxsize,
    ) -> None:
        """The last three are a `Runner`'s."""
        super().__init__()
        self._settings = settings
        self._large = large
        self._gpus = gpus
        self._useful_workers = useful_workers

    def __enter__(self) -> Self:
        try:
            self.executor = self._start_executor()
        except BaseException:
            self.close()
            raise
        return self

    @cached_property
    def _watchdog(self) -> "Watchdog":
        """Connects to Ray."""
        self.enter_context(runtime.connect(self._settings.address))
        from distgp.cluster.watchdog import open_watchdog

        return self.enter_context(open_watchdog(self._settings.stall_timeout))

    def _start_executor(self) -> Executor:
        settings = self._settings
        workers = settings.workers
        if settings.address is not None:
            return self._ray_executor(workers, self._cluster_has_cards())
        cards = devices.local_cards(settings.device)
        device = "cuda" if cards else "cpu"
        if workers == "auto":
            workers = min(self._auto_workers(cards, runtime.cores(), at_hand=False), self._useful_workers(device))
        if workers == 1:
            self._limit_threads()
            return Executor(1, device)
        is_shared_cluster = runtime.is_running() and not cards  # the caller's own, which may have GPUs elsewhere
        return self._ray_executor(workers, self._cluster_has_cards() if is_shared_cluster else bool(cards))

    def _auto_workers(self, cards: int, cores: int, at_hand: bool) -> int:
        """Every card gets a worker. Cores do if the job is large, or if Ray is `at_hand` anyway.

        Otherwise one process does the work, with a thread on each core.
        """
        if cards:
            return min(int(cards / self._gpus) if self._large else cards, cores)
        return cores if self._large or at_hand else 1

    def _limit_threads(self) -> None:
        """torch starts one for each of the host's cores, whatever a container's quota."""
        if (torch := sys.modules.get("torch")) and torch.get_num_threads() > runtime.cores():
            self.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(runtime.cores())

    def _cluster_has_cards(self) -> bool:
        _ = self._watchdog
        from distgp.cluster import hosts

        if self._settings.device != "auto" or not hosts.cards():
            return self._settings.device == "cuda"
        if unusable := hosts.without_usable_cards():
            logger.warning(f"torch on {unusable[0]} cannot use its GPU. Using CPUs; run `distgp doctor` there.")
        return not unusable

    def _ray_executor(self, workers: int | Literal["auto"], on_cards: bool) -> Executor:
        watchdog = self._watchdog
        from distgp.cluster import hosts
        from distgp.cluster.card_executor import CardExecutor, even_share
        from distgp.cluster.ray_executor import RayExecutor

        gpus = self._gpus if on_cards else 0
        cards = hosts.cards() if on_cards else 0
        is_named = workers != "auto"
        if workers == "auto":
            offered = self._auto_workers(cards, hosts.slots(gpus), at_hand=True)
            workers = max(1, min(offered, self._useful_workers("cuda" if on_cards else "cpu")))
        hosts.check_fit(workers, gpus)
        room = hosts.wait_for_room(gpus)
        if room < workers:
            logger.info(f"Hosts have been lost. Going on with {room} of {workers} workers.")
            workers = room
        if not on_cards:
            return RayExecutor(workers, 0, watchdog)
        started, share = even_share(workers, hosts.cards(), self._gpus)
        if started < workers and is_named:
            logger.info(f"Using {started} of {workers} workers, so that every GPU has as many.")
        return self.enter_context(closing(CardExecutor(started, share, watchdog)))

    def open_graph(self, store: Store, scratch: Location, on_host: bool = False) -> "Graph":
        """The store as a `Graph` that the workers can use. Shards keep derived arrays in `scratch`.

        Under local placement a graph that fits a worker's GPU moves there, unless it is wanted `on_host`.
        """
        from distgp.sampling.graph import LocalGraph

        self.executor.check_readable(store.location / Manifest.FILE)
        placement = getattr(self._settings, "placement", "local")
        if placement == "auto":
            placement, reason = choose(store.manifest, _host_memories())
            logger.info(f"Placement is {placement}: {reason}.")
        if placement == "local":
            return LocalGraph(store, "cpu" if on_host else self.executor.device, self.executor.card_share)
        watchdog = self._watchdog
        from distgp.cluster.shard_client import start_shards
        from distgp.cluster.sharded_graph import ShardedGraph

        shards = self.enter_context(start_shards(store, scratch, watchdog))
        return ShardedGraph(store, shards, self.executor, local_edges=placement == "sharded-features")


def _host_memories() -> list[float]:
    """The bytes of memory of each host that takes work."""
    if runtime.is_running():
        from distgp.cluster import hosts

        if len(hosts.alive()) > 1:
            return [host["Resources"].get("memory", 0) for host in hosts.working()]
    return [psutil.virtual_memory().total]
