"""Run one function on every rank of a data-parallel group, through Ray Train."""

import json
import logging
import os
import socket
import tempfile
import traceback
import uuid
from collections.abc import Callable
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import ray
import ray.train
from ray.train.backend import Backend, BackendConfig
from ray.train.collective import broadcast_from_rank_zero
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

from distgp.cluster.pool import RETRIES, Pool
from distgp.cluster.worker import Parcel
from distgp.errors import DistgpError, InputError
from distgp.store.location import Location

if TYPE_CHECKING:  # Ray Train's controller imports this module, and has no use for torch
    from distgp.training.world import World

#: How long a collective waits for a worker that is alive but silent. The first waits for every host's cache.
COLLECTIVE_TIMEOUT = timedelta(minutes=30)


class _SharedGpus(Backend):
    share_cuda_visible_devices = True  # NCCL must see its peers' GPUs


class _Backend(BackendConfig):
    """Leaves the process group to `_join_group`. Ray's own torch back end listens on every interface."""

    @property
    def backend_cls(self) -> type[Backend]:
        return _SharedGpus


def run_ranks(pool: Pool, work: "Callable[[World], None]", scratch: Location) -> None:
    """Call `work(world)` on each of the pool's workers, and on all of them again if one is lost.

    `work` must therefore resume from its own checkpoints. When a host does not come back, the group goes on smaller.
    """
    run = scratch / f"train-{uuid.uuid4().hex}"
    logging.getLogger("ray.train").setLevel(logging.ERROR)
    trainer = DataParallelTrainer(
        _rank,
        train_loop_config={"work": Parcel.of(work), "device": pool.device, "run": run.uri},
        backend_config=_Backend(),
        scaling_config=ray.train.ScalingConfig(
            num_workers=(1, pool.workers) if pool.workers > 1 else 1,
            use_gpu=pool.device == "cuda",
            resources_per_worker={"CPU": 1, "GPU": 1} if pool.device == "cuda" else {"CPU": 1},
        ),
        run_config=ray.train.RunConfig(
            name=run.name,
            storage_path=scratch.uri,
            failure_config=ray.train.FailureConfig(max_failures=RETRIES, controller_failure_limit=RETRIES),
        ),
    )
    try:
        trainer.fit()
    except SystemExit:  # how Ray Train answers Ctrl-C
        raise KeyboardInterrupt from None
    except ray.train.TrainingFailedError as error:
        raise DistgpError(
            f"Training lost workers more than {RETRIES} times ({str(error).strip().splitlines()[-1]}). "
            "Repeat the command to resume from the last checkpoint."
        ) from None
    if (run / "failure.json").exists():
        failure = json.loads((run / "failure.json").read())
        raise (InputError if failure["input"] else DistgpError)(failure["message"])


def _rank(config: dict[str, Any]) -> None:
    """An error of the work itself would only recur, so it is handed to the driver and not to Ray's retries."""
    import torch.distributed as dist

    from distgp.training.world import PeerLost

    failure = Location(config["run"]) / "failure.json"
    work, world = config["work"].open(), _join_group(config["device"])
    try:
        work(world)
    except PeerLost:
        if not failure.exists():
            raise
    except Exception as error:
        message = str(error) if isinstance(error, DistgpError | OSError) else traceback.format_exc()
        failure.write(json.dumps({"input": isinstance(error, InputError), "message": message}).encode())
    finally:
        dist.destroy_process_group()


def _join_group(device: str) -> "World":
    import psutil
    import torch
    import torch.distributed as dist

    from distgp.training.world import World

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
        listener = socket.create_server((address, 0), family=socket.AF_INET6 if ":" in address else socket.AF_INET)
        port = listener.getsockname()[1]
        store = dist.TCPStore(address, port, size, True, wait_for_workers=False, master_listen_fd=listener.detach())
        broadcast_from_rank_zero((address, port))
    else:
        store = dist.TCPStore(*broadcast_from_rank_zero(None), size)
    backend = "nccl" if device == "cuda" else "gloo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=COLLECTIVE_TIMEOUT)
    return World(rank, size)
