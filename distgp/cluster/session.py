"""A stage's workers and graphs. This is the one place that chooses between this process and Ray, and a back end."""

import shutil
from collections.abc import Callable
from contextlib import ExitStack
from functools import cached_property
from typing import TYPE_CHECKING, Self

import psutil

from distgp.cluster import runtime
from distgp.cluster.placement import choose
from distgp.errors import InputError
from distgp.executor import Executor, S
from distgp.io.location import Location
from distgp.log import logger
from distgp.runner import R, Runner
from distgp.settings import StageSettings
from distgp.store.manifest import Manifest
from distgp.store.reader import Store

if TYPE_CHECKING:  # Ray is imported only once it is needed, and `shard` does without torch
    from distgp.cluster.watchdog import Watchdog
    from distgp.sampling.graph import Graph


def execute(make_runner: Callable[[S], Runner[R]], settings: S) -> R:
    """Check a verb's input, and only then claim its output, start its workers and open its graphs."""
    runner = make_runner(settings)
    with runner.open_output() as output, Session(runner.settings, runner.large, runner.gpus) as session:
        graphs = [session.open_graph(store, output.scratch, runner.on_host) for store in runner.stores]
        return runner.run(output, session.executor, *graphs)


class Session(ExitStack):
    """All that it starts ends with its block."""

    executor: Executor

    def __init__(self, settings: StageSettings, large: bool = False, gpus: float = 1) -> None:
        """`large` says whether the job would repay Ray's start-up, and `gpus` is a worker's share of a card."""
        super().__init__()
        self._settings = settings
        self._large = large
        self._gpus = gpus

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
        workers = self._settings.workers
        if workers == "auto" and not self._large:
            workers = 1
        if self._settings.address is None:
            cards = _local_gpus(self._settings.device)
            if workers == "auto":
                workers = min(int(cards / self._gpus), runtime.cores()) if cards else runtime.cores()
            if workers == 1:
                return Executor(1, "cuda" if cards else "cpu")
        watchdog = self._watchdog
        from distgp.cluster import hosts
        from distgp.cluster.ray_executor import RayExecutor

        device = self._settings.device
        gpus = self._gpus if device == "cuda" or (device == "auto" and hosts.slots(self._gpus)) else 0
        if workers == "auto":
            workers = max(hosts.slots(gpus), 1)
        hosts.check_fit(workers, gpus)
        room = hosts.wait_for_room(gpus)
        if room < workers:
            logger.info(f"Hosts have been lost. Going on with {room} of {workers} workers.")
        return RayExecutor(min(room, workers), gpus, watchdog)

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
            return LocalGraph(store, "cpu" if on_host else self.executor.device)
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


def _local_gpus(device: str) -> int:
    """The GPUs of this machine that `--device` allows."""
    if device == "cpu":
        return 0
    import torch

    count = torch.cuda.device_count()
    if not count and device == "cuda":
        raise InputError("--device cuda: torch finds no GPU here. `distgp doctor` says why; or pass --device cpu.")
    if not count and shutil.which("nvidia-smi"):
        logger.warning("this machine has an NVIDIA driver, but torch finds no GPU. Using the CPU; run `distgp doctor`.")
    return count
