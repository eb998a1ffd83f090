"""Run one function on every rank of a data-parallel group, through Ray Train."""

import logging
import os
import signal
import socket
import tempfile
import time
import traceback
import uuid
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import psutil
import ray
import ray.train
from ray.train.backend import Backend, BackendConfig
from ray.train.collective import broadcast_from_rank_zero
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

from distgp.cluster import hosts
from distgp.cluster.ray_executor import RETRIES, RayExecutor
from distgp.cluster.watchdog import Watchdog
from distgp.cluster.worker import Broadcast
from distgp.errors import DistgpError, PeerLost
from distgp.io.location import Location
from distgp.log import logger

if TYPE_CHECKING:  # Ray Train's controller imports this module, and has no use for torch
    from distgp.pretraining.collectives import World

#: How long a collective waits for a worker that the watchdog sees computing. The first waits for every host's cache.
COLLECTIVE_TIMEOUT = timedelta(minutes=30)
#: How long a lost host is waited for before the group goes on without it.
GRACE_SECONDS = 10
#: A group that has worked for this long starts with its retries anew.
STABLE_SECONDS = 600


class _Backend(Backend):
    share_cuda_visible_devices = True  # NCCL must see its peers' GPUs

    def on_start(self, worker_group: Any, backend_config: "_BackendConfig") -> None:
        backend_config.watchdog.watch_this_process("Ray Train's controller")


@dataclass
class _BackendConfig(BackendConfig):
    """Leaves the process group to `_join_group`. Ray's own torch back end listens on every interface."""

    watchdog: Watchdog

    @property
    def backend_cls(self) -> type[Backend]:
        return _Backend


class _WorkFailed(Exception):
    """Carries the error that the driver is to raise."""


def run_ranks(work: "Callable[[World], None]", executor: RayExecutor, scratch: Location) -> None:
    """Call `work(world)` on each of the executor's workers, and on all of them again if one is lost.

    `work` must therefore resume from its own checkpoints. When a host does not come back, the group goes on smaller.
    The retries are made here and not by Ray Train, which would repeat the work's own errors too, and in silence.
    """
    job = Broadcast.of(work)
    size = executor.workers
    failures = 0
    while True:
        began = time.monotonic()
        try:
            return _fit(job, size, executor, scratch)
        except ray.exceptions.RayActorError:
            # Its placement group outlives it, so a new group would find no room.
            raise DistgpError(
                "Ray Train's controller was lost. Repeat the command to resume from the last checkpoint."
            ) from None
        except ray.train.TrainingFailedError as error:
            _raise_own_error(getattr(error, "worker_failures", {}).values())
            what = "could not start its workers" if isinstance(error, ray.train.ControllerError) else "lost a worker"
            cause = str(error).strip().splitlines()[-1][:300]
            failures = 1 if time.monotonic() - began > STABLE_SECONDS else failures + 1
            if failures > RETRIES:
                raise DistgpError(
                    f"Training {what} {failures} times in a row ({cause}). "
                    "Repeat the command to resume from the last checkpoint."
                ) from None
        logger.info(f"Training {what} ({cause}).")
        size = _next_size(executor)
        logger.info(f"Resuming from the last checkpoint, on {size} of {executor.workers} workers.")


def _fit(job: Broadcast, size: int, executor: RayExecutor, scratch: Location) -> None:
    logging.getLogger("ray.train").setLevel(logging.ERROR)
    on_gpu = executor.device == "cuda"
    trainer = DataParallelTrainer(
        _run_rank,
        train_loop_config={"work": job, "device": executor.device, "watchdog": executor.watchdog},
        backend_config=_BackendConfig(executor.watchdog),
        scaling_config=ray.train.ScalingConfig(
            num_workers=size, use_gpu=on_gpu, resources_per_worker={"CPU": 1, "GPU": 1} if on_gpu else {"CPU": 1}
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
    own = [failure for failure in failures if not isinstance(failure, PeerLost)]
    if own and all(isinstance(failure, _WorkFailed) for failure in own):
        raise own[0].args[0] from None


def _next_size(executor: RayExecutor) -> int:
    """The size of the next group, after lost hosts have had a moment to come back."""
    hosts.ask_all(lambda: None)
    deadline = time.monotonic() + GRACE_SECONDS
    while hosts.slots(executor.gpus) < executor.workers and time.monotonic() < deadline:
        time.sleep(1)
    return min(hosts.wait_for_room(executor.gpus), executor.workers)


def _run_rank(config: dict[str, Any]) -> None:
    """The process group is never destroyed: Ray Train ends the whole process.

    gloo's destructor joins its threads while it holds the GIL. A thread that is just freeing the last collective's
    tensor needs the GIL for that, and both then wait for ever. A group left standing also lets a rank's own error
    arrive before the others report a lost peer.
    """
    context = ray.train.get_context()
    world = None
    name = f"Trainer {context.get_world_rank()} of {context.get_world_size()}"
    config["watchdog"].watch_this_process(name, lambda: world is None or world.is_making_progress())
    work = config["work"].open()
    with tempfile.TemporaryDirectory(prefix="distgp-group-") as folder:
        world = _join_group(config["device"], folder)
        try:
            work(world)
        except PeerLost:
            raise
        except (DistgpError, OSError) as error:
            raise _WorkFailed(error) from None
        except Exception:
            raise _WorkFailed(DistgpError(traceback.format_exc())) from None
        finally:
            world = None  # it now only waits to be ended


def _join_group(device: str, folder: str) -> "World":
    """On one host the ranks meet in the first one's `folder`, and otherwise at its address."""
    import torch
    import torch.distributed as dist

    from distgp.pretraining.collectives import World

    context = ray.train.get_context()
    world = World(context.get_world_rank(), context.get_world_size())
    address = ray.util.get_node_ip_address()
    if device == "cuda":
        from ray.train.torch import get_device

        torch.cuda.set_device(get_device())
    for interface, entries in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in entries):  # else gloo would ask DNS for this host's name
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    store: dist.Store
    if context.get_local_world_size() == world.size:
        store = dist.FileStore(os.path.join(broadcast_from_rank_zero(folder), "store"), world.size)
    elif world.rank == 0:
        listener = socket.create_server((address, 0), family=socket.AF_INET6 if ":" in address else socket.AF_INET)
        port = listener.getsockname()[1]
        # Only the server without libuv takes a socket that is already bound to one address.
        store = dist.TCPStore(
            address, port, world.size, True, wait_for_workers=False, master_listen_fd=listener.detach(), use_libuv=False
        )
        broadcast_from_rank_zero((address, port))
    else:
        host, port = broadcast_from_rank_zero(None)
        store = dist.TCPStore(host, port, world.size)
    backend = "nccl" if device == "cuda" else "gloo"
    dist.init_process_group(backend, store=store, rank=world.rank, world_size=world.size, timeout=COLLECTIVE_TIMEOUT)
    return world
