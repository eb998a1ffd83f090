"""One process of a `Group`, and how it joins the others in a torch process group."""

import gc
import os
import socket
from collections.abc import Callable
from datetime import timedelta
from typing import TYPE_CHECKING, NamedTuple

import psutil
import ray
import torch
import torch.distributed as dist

from distgp.cluster import hosts
from distgp.cluster.worker import Broadcast
from distgp.errors import DistgpError, PeerLost
from distgp.executor import R, Rank

if TYPE_CHECKING:
    from distgp.sampling.part import GraphPart

#: How long a collective waits for a worker that is still computing. The first one waits for every host's cache.
COLLECTIVE_TIMEOUT = timedelta(minutes=30)


class Seat(NamedTuple):
    """Where Ray has put a member: the id of the host, and that of the member's GPU if it has one."""

    host: str
    gpu: str | None


class Member:
    """The state that a worker keeps from one call of its group to the next.

    Its process group is never destroyed, since the whole process is ended. gloo's destructor joins its threads while it
    holds the GIL. A thread that is just freeing the last collective's tensor needs the GIL for that, and both would
    then wait for ever.
    """

    def __init__(self) -> None:
        self.rank = Rank()
        self.device = "cpu"
        #: The part of a graph that it owns, once the group has made passes over the edges.
        self.part: GraphPart | None = None
        self._store: dist.Store | None = None

    def is_making_progress(self) -> bool:
        return self.rank.is_making_progress()

    def run(self, function: Callable[["Member"], R]) -> R:
        try:
            return function(self)
        finally:
            self.rank.is_making_progress = lambda: True  # It now only waits for the next call.

    def train(self, job: Broadcast[Callable[[Rank], None]]) -> None:
        """Run one rank's work. That opens its own graph, so the member holds no other meanwhile, nor that one after."""
        self.part = None
        gc.collect()
        job.open()(self.rank)
        job.close()
        gc.collect()

    def seat(self) -> Seat:
        return Seat(ray.get_runtime_context().get_node_id(), next(map(str, ray.get_gpu_ids()), None))

    def listen(self, size: int) -> tuple[str, int]:
        """Open the place where members on several hosts meet, on this host's Ray address alone."""
        address = ray.util.get_node_ip_address()
        listener = socket.create_server((address, 0), family=socket.AF_INET6 if ":" in address else socket.AF_INET)
        port = listener.getsockname()[1]
        # Only the server without libuv takes a socket that is already bound to one address.
        self._store = dist.TCPStore(
            address, port, size, True, wait_for_workers=False, master_listen_fd=listener.detach(), use_libuv=False
        )
        return address, port

    def join(self, index: int, seats: list[Seat], meeting: str | tuple[str, int]) -> None:
        """Form the process group. The members meet in a file, or at the address where one of them listens."""
        self.rank = Rank(index, len(seats))
        own = seats[index]
        if own.gpu is not None:
            self._take_gpu(own.gpu, [seat.gpu for seat in seats if seat.host == own.host and seat.gpu is not None])
        address = ray.util.get_node_ip_address()
        for interface, entries in psutil.net_if_addrs().items():
            if any(entry.address == address for entry in entries):  # else gloo would ask DNS for this host's name
                os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
                os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")  # without "=", a prefix of names
        backend = "gloo" if own.gpu is None else "cpu:gloo,cuda:nccl"
        try:
            if isinstance(meeting, str):
                self._store = dist.FileStore(meeting, len(seats))
            elif self._store is None:
                self._store = dist.TCPStore(*meeting, len(seats))
            dist.init_process_group(backend, None, COLLECTIVE_TIMEOUT, len(seats), index, self._store)
        except (dist.DistNetworkError, dist.DistStoreError) as error:
            raise PeerLost(str(error)) from None
        if own.gpu is not None:
            connect_gpus()

    def _take_gpu(self, own: str, on_host: list[str]) -> None:
        """Make the member's GPU its first one, and take its share of the host's cores for the work beside it."""
        self.device = "cuda"
        others = [gpu for gpu in on_host if gpu != own]  # NCCL must see its peers' GPUs.
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join([own, *others])
        torch.set_num_threads(max(1, hosts.own_cores() // len(on_host)))


def connect_gpus() -> None:
    """Make NCCL set itself up, by a first collective. An error here is final, because a retry would repeat it."""
    try:
        dist.all_reduce(torch.zeros(1, device="cuda"))
        torch.cuda.synchronize()
    except RuntimeError as error:
        interface = os.environ.get("NCCL_SOCKET_IFNAME", "any")
        raise DistgpError(
            f"NCCL could not connect the GPUs, over the interface {interface.lstrip('=')}: {error}\n"
            "Set NCCL_DEBUG=INFO on the hosts to see why; NCCL_SOCKET_IFNAME chooses another interface."
        ) from None
