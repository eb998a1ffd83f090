"""Run one function on every rank of a data-parallel group, through Ray Train."""

import logging
import os
import signal
import tempfile
import time
import traceback
import uuid
from collections.abc import Callable, Iterable
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import ray
import ray.train
from ray.train.backend import Backend, BackendConfig
from ray.train.collective import broadcast_from_rank_zero
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

from distgp.cluster import runtime, wire
from distgp.cluster.hosts import roll_call
from distgp.cluster.pool import RETRIES, Executor, wait_for_room
from distgp.cluster.worker import Broadcast
from distgp.errors import DistgpError
from distgp.io.location import Location
from distgp.log import logger

if TYPE_CHECKING:  # Ray Train's controller imports this module, and has no use for torch
    from distgp.pretraining.collectives import World

#: How long a collective waits for a worker that is alive but silent. The first waits for every host's cache.
COLLECTIVE_TIMEOUT = timedelta(minutes=30)
#: How long a lost host is waited for before the group goes on without it.
GRACE_SECONDS = 10
#: A group that has worked for this long starts with its retries anew.
STABLE_SECONDS = 600


class _SharedGpus(Backend):
    share_cuda_visible_devices = True  # NCCL must see its peers' GPUs


class _Backend(BackendConfig):
    """Leaves the process group to `_join_group`. Ray's own torch back end listens on every interface."""

    @property
    def backend_cls(self) -> type[Backend]:
        return _SharedGpus


def run_ranks(pool: Executor, work: "Callable[[World], None]", scratch: Location) -> None:
    """Call `work(world)` on each of the pool's workers, and on all of them again if one is lost.

    `work` must therefore resume from its own checkpoints. When a host does not come back, the group goes on smaller.
    The retries are made here and not by Ray Train, which would repeat the work's own errors too, and in silence.
    """
    job, size, losses = Broadcast.of(work), pool.workers, 0
    while True:
        began = time.monotonic()
        try:
            return _fit(job, size, pool.device, scratch)
        except ray.train.TrainingFailedError as error:
            _raise_own_error(getattr(error, "worker_failures", {}).values())
            what = "lost a worker" if isinstance(error, ray.train.WorkerGroupError) else "could not start its workers"
            cause = str(error).strip().splitlines()[-1][:300]
            losses = 1 if time.monotonic() - began > STABLE_SECONDS else losses + 1
            if losses > RETRIES:
                raise DistgpError(
                    f"Training {what} {losses} times in a row ({cause}). "
                    "Repeat the command to resume from the last checkpoint."
                ) from None
        logger.info(f"Training {what} ({cause}).")
        size = _regroup(pool)
        logger.info(f"Resuming from the last checkpoint, on {size} of {pool.workers} workers.")


def _fit(job: Broadcast, size: int, device: str, scratch: Location) -> None:
    logging.getLogger("ray.train").setLevel(logging.ERROR)
    trainer = DataParallelTrainer(
        _rank,
        train_loop_config={"work": job, "device": device},
        backend_config=_Backend(),
        scaling_config=ray.train.ScalingConfig(
            num_workers=size,
            use_gpu=device == "cuda",
            resources_per_worker={"CPU": 1, "GPU": 1} if device == "cuda" else {"CPU": 1},
        ),
        run_config=ray.train.RunConfig(
            name=f"train-{uuid.uuid4().hex}",
            storage_path=scratch.uri,
            failure_config=ray.train.FailureConfig(max_failures=0, controller_failure_limit=0),
        ),
    )
    handler = signal.getsignal(signal.SIGINT)
    try:
        trainer.fit()
    except SystemExit:  # how Ray Train answers Ctrl-C
        raise KeyboardInterrupt from None
    finally:
        if handler is not None and signal.getsignal(signal.SIGINT) is not handler:
            signal.signal(signal.SIGINT, handler)


def _raise_own_error(failures: Iterable[BaseException]) -> None:
    """An error of the work itself would only recur, unless it followed from another worker's death."""
    from distgp.pretraining.collectives import PeerLost

    own = [failure for failure in failures if not isinstance(failure, PeerLost)]
    if own and all(isinstance(failure, _WorkFailed) for failure in own):
        raise own[0].args[0] from None


def _regroup(pool: Executor) -> int:
    """The size of the next group, after lost hosts have had a moment to come back."""
    roll_call()
    deadline = time.monotonic() + GRACE_SECONDS
    while runtime.slots(1, pool.gpus) < pool.workers and time.monotonic() < deadline:
        time.sleep(1)
    return min(wait_for_room(pool.gpus), pool.workers)


class _WorkFailed(Exception):
    """Carries the error that the driver is to raise."""


def _rank(config: dict[str, Any]) -> None:
    import torch.distributed as dist

    from distgp.pretraining.collectives import PeerLost

    work, world = config["work"].open(), _join_group(config["device"])
    try:
        work(world)
    except PeerLost:
        raise
    except Exception as error:
        # The group is left standing, so that this error arrives before any other rank reports a lost peer.
        known = isinstance(error, DistgpError | OSError)
        raise _WorkFailed(error if known else DistgpError(traceback.format_exc())) from None
    dist.destroy_process_group()


def _join_group(device: str) -> "World":
    import psutil
    import torch
    import torch.distributed as dist

    from distgp.pretraining.collectives import World

    context = ray.train.get_context()
    rank, size, address = context.get_world_rank(), context.get_world_size(), ray.util.get_node_ip_address()
    if device == "cuda":
        from ray.train.torch import get_device

        torch.cuda.set_device(get_device())
    for interface, entries in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in entries):  # else gloo would ask DNS for this host's name
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    store: dist.Store
    if context.get_local_world_size() == size:
        file = os.path.join(tempfile.gettempdir(), f"distgp-group-{uuid.uuid4().hex}")
        store = dist.FileStore(broadcast_from_rank_zero(file), size)
    elif rank == 0:
        listener = wire.listen(address)
        port = listener.getsockname()[1]
        # Only the server without libuv takes a socket that is already bound to one address.
        store = dist.TCPStore(
            address, port, size, True, wait_for_workers=False, master_listen_fd=listener.detach(), use_libuv=False
        )
        broadcast_from_rank_zero((address, port))
    else:
        host, port = broadcast_from_rank_zero(None)
        store = dist.TCPStore(host, port, size)
    backend = "nccl" if device == "cuda" else "gloo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=COLLECTIVE_TIMEOUT)
    return World(rank, size)
