"""A stage's workers and graphs. This is the one place that chooses between this process and Ray, and a back end."""

import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from functools import cached_property
from typing import TYPE_CHECKING, Literal, Self

import psutil

from distgp.cluster import runtime
from distgp.executor import Executor, S
from distgp.formats.manifest import Manifest
from distgp.io.location import Location
from distgp.log import logger
from distgp.runner import R, Runner
from distgp.settings import Placement, StageSettings
from distgp.store.reader import Store

if TYPE_CHECKING:  # Ray is imported only once it is needed, and `shard` does without torch
    from distgp.cluster.worker import Watchdog
    from distgp.sampling.graph import Graph

#: The share of the smallest host's memory that a store may fill. The rest is for embeddings, batches and shards.
MEMORY_SHARE = 0.5


def execute(make_runner: Callable[[S], Runner[R]], settings: S) -> R:
    """Check a verb's input, and only then claim its output, start its workers and open its graphs."""
    runner = make_runner(settings)
    session = Session(runner.settings, runner.large, runner.gpus, runner.useful_workers, runner.stores)
    with runner.open_output() as output, session:
        graphs = [session.open_graph(store, output.scratch, runner.on_host) for store in runner.stores]
        return runner.run(output, session.executor, *graphs)


class Session(ExitStack):
    """The workers and graphs of one stage. Everything that it starts ends with its block."""

    executor: Executor

    def __init__(
        self,
        settings: StageSettings,
        large: bool = False,
        gpus: float = 1,
        useful_workers: Callable[[str], int] = lambda device: sys.maxsize,
        stores: Sequence[Store] = (),
    ) -> None:
        """Describe a session. Nothing starts until its block is entered.

        Args:
            settings: The stage's `--workers`, `--device`, `--address` and the like.
            large: Whether the work would repay Ray's start-up.
            gpus: The smallest share of a GPU that a worker can do with.
            useful_workers: For a device, the most workers that `--workers auto` should take.
            stores: The stores that it will open. A worker's share of a GPU grows until they fit, if they can.
        """
        super().__init__()
        self._settings = settings
        self._large = large
        self._gpus = gpus
        self._useful_workers = useful_workers
        self._stores = stores
        self._watchdog: Watchdog | None = None

    def __enter__(self) -> Self:
        try:
            self.executor = self._start_executor()
        except BaseException:
            self.close()
            raise
        return self

    def _connect(self) -> "Watchdog":
        """Connect to Ray, unless this session already has, and return its watchdog."""
        if self._watchdog is None:
            self.enter_context(runtime.connect(self._settings.address))
            from distgp.cluster.worker import open_watchdog

            self._watchdog = self.enter_context(open_watchdog(self._settings.stall_timeout))
        return self._watchdog

    def _start_executor(self) -> Executor:
        settings = self._settings
        workers = settings.workers
        if settings.address is not None:
            return self._ray_executor(workers, self._cluster_has_gpus())
        gpu_count = runtime.local_gpus(settings.device)
        device = "cuda" if gpu_count else "cpu"
        if workers == "auto":
            workers = min(self._auto_workers(gpu_count, runtime.cores(), at_hand=False), self._useful_workers(device))
        if workers == 1:
            self._limit_threads()
            return Executor(1, device)
        is_shared_cluster = runtime.is_running() and not gpu_count  # the caller's own, which may have GPUs elsewhere
        return self._ray_executor(workers, self._cluster_has_gpus() if is_shared_cluster else bool(gpu_count))

    def _auto_workers(self, gpu_count: int, cores: int, at_hand: bool) -> int:
        """Return the workers of `--workers auto`.

        Every GPU gets a worker. Every core gets one if the job is large, or if Ray is `at_hand` anyway. Otherwise one
        process does the work, with a thread on each core.
        """
        if gpu_count:
            return min(int(gpu_count / self._gpus) if self._large else gpu_count, cores)
        return cores if self._large or at_hand else 1

    def _limit_threads(self) -> None:
        """Keep torch's threads within a container's quota. By itself it starts one for each of the host's cores."""
        if (torch := sys.modules.get("torch")) and torch.get_num_threads() > runtime.cores():
            self.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(runtime.cores())

    @cached_property
    def _gpu_memories(self) -> dict[str, int]:
        if self._watchdog is None:
            return {"this host": runtime.gpu_memory()}
        from distgp.cluster import hosts

        return hosts.gpu_memories()

    def _share_needed(self, store: Store) -> float:
        """Return the share of the smallest GPU that a worker needs to keep the store there. It is 0 if unknown."""
        from distgp.sampling.graph import gpu_bytes_needed

        memory = min(self._gpu_memories.values(), default=0)
        return gpu_bytes_needed(store.manifest) / memory if memory else 0

    def _cluster_has_gpus(self) -> bool:
        self._connect()
        from distgp.cluster import hosts

        if self._settings.device != "auto" or not hosts.gpu_count():
            return self._settings.device == "cuda"
        if unusable := [address for address, memory in self._gpu_memories.items() if not memory]:
            logger.warning(f"torch on {unusable[0]} cannot use its GPU. Using CPUs; run `distgp doctor` there.")
        return not unusable

    def _ray_executor(self, workers: int | Literal["auto"], on_gpus: bool) -> Executor:
        watchdog = self._connect()
        from distgp.cluster import hosts
        from distgp.cluster.executors import GpuExecutor, RayExecutor, even_share

        if on_gpus and self._gpus < 1:
            fitting = [share for share in map(self._share_needed, self._stores) if share < 1]
            self._gpus = 1 / int(1 / max([self._gpus, *fitting]))
        gpus = self._gpus if on_gpus else 0
        gpu_count = hosts.gpu_count() if on_gpus else 0
        is_named = workers != "auto"
        if workers == "auto":
            offered = self._auto_workers(gpu_count, hosts.slots(gpus), at_hand=True)
            workers = max(1, min(offered, self._useful_workers("cuda" if on_gpus else "cpu")))
        hosts.check_fit(workers, gpus)
        room = hosts.wait_for_room(gpus)
        if room < workers:
            logger.info(f"Hosts have been lost. Going on with {room} of {workers} workers.")
            workers = room
        if not on_gpus:
            return self.enter_context(closing(RayExecutor(workers, 0, watchdog)))
        started, share = even_share(workers, hosts.gpu_count(), self._gpus)
        if started < workers and is_named:
            logger.info(f"Using {started} of {workers} workers, so that every GPU has as many.")
        with hosts.reserved(started, share, "PACK") as reserved:  # The executor's actors would wait in silence.
            hosts.wait_until_granted(reserved, started, share)
        return self.enter_context(closing(GpuExecutor(started, share, watchdog)))

    def open_graph(self, store: Store, scratch: Location, on_host: bool = False) -> "Graph":
        """Open the store as a `Graph` that the workers can use. Shards keep derived arrays in `scratch`.

        Under local placement a graph that fits a worker's GPU moves there, unless it is wanted `on_host`.
        """
        from distgp.sampling.graph import LocalGraph

        self.executor.check_readable(store.location / Manifest.FILE)
        placement = getattr(self._settings, "placement", "local")
        if placement == "auto":
            placement, reason = choose_placement(store.manifest, _host_memories())
            logger.info(f"Placement is {placement}: {reason}.")
        if placement == "local":
            if self.executor.device == "cuda" and self._share_needed(store) >= 1:
                logger.info("The store is too large for a GPU, so it stays on the host, which samples the batches.")
            return LocalGraph(store, "cpu" if on_host else self.executor.device, self.executor.gpu_share)
        watchdog = self._connect()
        from distgp.cluster.sharded_graph import ShardedGraph, start_shards

        shards = self.enter_context(start_shards(store, scratch, watchdog))
        return ShardedGraph(store, shards, self.executor, local_edges=placement == "sharded-features")


def _host_memories() -> list[float]:
    """Return the bytes of memory of each host that takes work."""
    if runtime.is_running():
        from distgp.cluster import hosts

        if len(hosts.alive()) > 1:
            return [host["Resources"].get("memory", 0) for host in hosts.working()]
    return [psutil.virtual_memory().total]


def _size(count: float) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:,.1f} MB"


def choose_placement(manifest: Manifest, memories: Sequence[float]) -> tuple[Placement, str]:
    """Return where a store is to be kept on hosts with this much memory each, and the reason for the user."""
    room = MEMORY_SHARE * min(memories)
    edge_bytes = manifest.decoded_bytes - manifest.feature_bytes
    host = "this host" if len(memories) == 1 else "the smallest host"
    sizes = f"the store takes {_size(manifest.decoded_bytes)}, and {host} has {_size(min(memories))}"
    if manifest.decoded_bytes <= room:
        return "local", sizes
    if len(memories) == 1:
        return "local", f"{sizes}, so it may be paged from disk; with more hosts it would be sharded"
    if edge_bytes + manifest.feature_bytes / len(memories) <= room:
        return "sharded-features", f"{sizes}; every host keeps the {_size(edge_bytes)} of edges"
    return "sharded", sizes
