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
from typing import Any

import psutil
import ray
import ray.train
from ray.train.backend import Backend, BackendConfig
from ray.train.collective import broadcast_from_rank_zero
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

from distgp.cluster import hosts
from distgp.cluster.worker import RETRIES, Broadcast, Watchdog
from distgp.errors import DistgpError, PeerLost
from distgp.executor import Rank
from distgp.io.location import Location
from distgp.log import logger

#: How long a collective waits for a worker that is still computing. The first one waits for every host's cache.
COLLECTIVE_TIMEOUT = timedelta(minutes=30)
#: How long a lost host is waited for before the group goes on without it.
GRACE_SECONDS = 10
#: Once a group has worked for this long, its earlier failures no longer count against its retries.
STABLE_SECONDS = 600


class _Backend(Backend):
    share_cuda_visible_devices = True  # NCCL must see its peers' GPUs

    def on_start(self, worker_group: Any, backend_config: "_BackendConfig") -> None:
        backend_config.watchdog.watch_this_process("Ray Train's controller")


@dataclass
class _BackendConfig(BackendConfig):
    """A back end that leaves the process group to `_join_group`, because Ray's own listens on every interface."""

    watchdog: Watchdog

    @property
    def backend_cls(self) -> type[Backend]:
        return _Backend


class _WorkFailed(Exception):
    """An exception whose argument is the error that the driver is to raise."""


@dataclass(frozen=True)
class TrainerGroup:
    workers: int
    gpus: float
    watchdog: Watchdog
    scratch: Location

    def run(self, work: Callable[[Rank], None]) -> None:
        """Call `work` on each worker, and on all again if one is lost. If a host stays away, fewer go on.

        The retries are made here and not by Ray Train, which would repeat the work's own errors too, and in silence.
        """
        job = Broadcast.of(work)
        size = self.workers
        failures = 0
        while True:
            began = time.monotonic()
            try:
                # Ray Train saves nothing that distgp reads. In object storage it would only be one more way to fail.
                with tempfile.TemporaryDirectory(prefix="distgp-") as folder:
                    return self._fit(job, size, self.scratch.uri if self.scratch.is_local else folder)
            except ray.exceptions.RayActorError:
                # Its placement group outlives it, so a new group would find no room.
                raise DistgpError(
                    "Ray Train's controller was lost. Repeat the command to resume from the last checkpoint."
                ) from None
            except ray.train.TrainingFailedError as error:
                _raise_own_error(getattr(error, "worker_failures", {}).values())
                started = not isinstance(error, ray.train.ControllerError)
                what = "lost a worker" if started else "could not start its workers"
                cause = str(error).strip().splitlines()[-1][:300]
                failures = 1 if time.monotonic() - began > STABLE_SECONDS else failures + 1
                if failures > RETRIES:
                    raise DistgpError(
                        f"Training {what} {failures} times in a row ({cause}). "
                        "Repeat the command to resume from the last checkpoint."
                    ) from None
            logger.info(f"Training {what} ({cause}).")
            size = self._next_size()
            logger.info(f"Resuming from the last checkpoint, on {size} of {self.workers} workers.")

    def _fit(self, job: Broadcast, size: int, storage: str) -> None:
        logging.getLogger("ray.train").setLevel(logging.ERROR)
        on_gpu = bool(self.gpus)
        trainer = DataParallelTrainer(
            _run_rank,
            train_loop_config={"work": job, "on_gpu": on_gpu, "watchdog": self.watchdog},
            backend_config=_BackendConfig(self.watchdog),
            scaling_config=ray.train.ScalingConfig(
                num_workers=size, use_gpu=on_gpu, resources_per_worker={"CPU": 1, "GPU": 1} if on_gpu else {"CPU": 1}
            ),
            run_config=ray.train.RunConfig(
                name=f"train-{uuid.uuid4().hex}",
                storage_path=storage,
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

    def _next_size(self) -> int:
        """Return the size of the next group, after lost hosts have had a moment to come back."""
        hosts.ask_all(lambda: None)
        deadline = time.monotonic() + GRACE_SECONDS
        while hosts.slots(self.gpus) < self.workers and time.monotonic() < deadline:
            time.sleep(1)
        return min(hosts.wait_for_room(self.gpus), self.workers)


def _raise_own_error(failures: Iterable[BaseException]) -> None:
    """Raise the work's own error, which a retry would only repeat, unless it followed from another worker's death."""
    own = [failure for failure in failures if not isinstance(failure, PeerLost)]
    if own and all(isinstance(failure, _WorkFailed) for failure in own):
        raise own[0].args[0] from None


def _run_rank(config: dict[str, Any]) -> None:
    """Join the process group and run the work. The group is never destroyed, since Ray Train ends the whole process.

    gloo's destructor joins its threads while it holds the GIL. A thread that is just freeing the last collective's
    tensor needs the GIL for that, and both then wait for ever. A group left standing also lets a rank's own error
    arrive before the others report a lost peer.
    """
    context = ray.train.get_context()
    rank = Rank(context.get_world_rank(), context.get_world_size())
    config["watchdog"].watch_this_process(f"Trainer {rank.index} of {rank.size}", lambda: rank.is_making_progress())
    work = config["work"].open()
    with tempfile.TemporaryDirectory(prefix="distgp-group-") as folder:
        _join_group(rank, config["on_gpu"], folder)
        if config["on_gpu"]:
            _connect_gpus()
        try:
            work(rank)
        except PeerLost:
            raise
        except (DistgpError, OSError) as error:
            raise _WorkFailed(error) from None
        except Exception:
            raise _WorkFailed(DistgpError(traceback.format_exc())) from None
        finally:
            rank.is_making_progress = lambda: True  # it now only waits to be ended


def _connect_gpus() -> None:
    """Make NCCL set itself up, by a first collective. An error here is final, because a retry would repeat it."""
    import torch
    import torch.distributed as dist

    try:
        dist.all_reduce(torch.zeros(1, device="cuda"))
        torch.cuda.synchronize()
    except RuntimeError as error:
        interface = os.environ.get("NCCL_SOCKET_IFNAME", "any")
        raise _WorkFailed(
            DistgpError(
                f"NCCL could not connect the GPUs, over the interface {interface.lstrip('=')}: {error}\n"
                "Set NCCL_DEBUG=INFO on the hosts to see why; NCCL_SOCKET_IFNAME chooses another interface."
            )
        ) from None


def _join_group(rank: Rank, on_gpu: bool, folder: str) -> None:
    """Form torch's process group. On one host the ranks meet in rank 0's `folder`, and otherwise at its address."""
    import torch  # not above: Ray Train's controller imports this module too
    import torch.distributed as dist

    address = ray.util.get_node_ip_address()
    if on_gpu:
        from ray.train.torch import get_device

        torch.cuda.set_device(get_device())
    for interface, entries in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in entries):  # else gloo would ask DNS for this host's name
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
            os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")  # without "=", a prefix of names
    store: dist.Store
    if ray.train.get_context().get_local_world_size() == rank.size:
        store = dist.FileStore(os.path.join(broadcast_from_rank_zero(folder), "store"), rank.size)
    elif rank.index == 0:
        listener = socket.create_server((address, 0), family=socket.AF_INET6 if ":" in address else socket.AF_INET)
        port = listener.getsockname()[1]
        # Only the server without libuv takes a socket that is already bound to one address.
        store = dist.TCPStore(
            address, port, rank.size, True, wait_for_workers=False, master_listen_fd=listener.detach(), use_libuv=False
        )
        broadcast_from_rank_zero((address, port))
    else:
        host, port = broadcast_from_rank_zero(None)
        store = dist.TCPStore(host, port, rank.size)
    backend = "nccl" if on_gpu else "gloo"
    dist.init_process_group(backend, store=store, rank=rank.index, world_size=rank.size, timeout=COLLECTIVE_TIMEOUT)
