"""The cluster's hosts: what they have room for, whether they are there, and whether they see a job's files."""

import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import ray
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from distgp.cluster import runtime
from distgp.errors import DistgpError, InputError
from distgp.io.location import Location
from distgp.log import logger

#: How long a host's answer is awaited. It is longer than Ray takes to declare a silent host dead.
ANSWER_SECONDS = 120
#: How long work may wait for a cluster that has no host left to run it.
PATIENCE_SECONDS = 300
#: How long an autoscaler gets to add hosts.
SCALING_SECONDS = 1200
#: A wait for busy CPUs or GPUs is first mentioned after this long.
FIRST_NOTICE_SECONDS = 5
#: Actors reserve this much memory, because Ray ignores the preferred host of an actor that reserves nothing at all.
TOKEN_MEMORY = 1 << 20
#: The share of a GPU that a task reserves only in order to see one.
TOKEN_GPU = 0.01


def alive() -> list[dict]:
    """Return Ray's records of the live hosts."""
    return [node for node in ray.nodes() if node["Alive"]]


def working() -> list[dict]:
    """Return the live hosts that take work. A head is often started with no CPUs, to keep work off it."""
    return [host for host in alive() if host["Resources"].get("CPU")]


def slots(gpus: float, among: list[dict] | None = None) -> int:
    """Return how many workers, each with one CPU and this share of a GPU, fit the given hosts or all live ones."""
    needs = {"CPU": 1, "GPU": gpus}
    return sum(
        min(int(host["Resources"].get(name, 0) / need + 1e-6) for name, need in needs.items() if need)
        for host in among or alive()
    )


def gpu_count() -> int:
    """Return the number of GPUs that workers can use. Each of those needs a CPU on the same host too."""
    return slots(1)


def own_cores() -> int:
    """Return the cores that this process's host has declared to Ray."""
    here = ray.get_runtime_context().get_node_id()
    return next(int(host["Resources"].get("CPU", 1)) for host in alive() if host["NodeID"] == here)


def cores_for_each(gpus: float) -> int:
    """Return the cores that each worker can have, if the hosts are filled with workers of this share of a GPU."""
    return min(int(host["Resources"]["CPU"]) // room for host in working() if (room := slots(gpus, [host])))


def describe(workers: int, gpus: float) -> str:
    """Return in words what this many workers need, each with this share of a GPU."""
    return f"{workers} CPUs and {workers * gpus:g} GPUs" if gpus else f"{workers} CPUs"


def gpu_memories() -> dict[str, int]:
    """Return `runtime.gpu_memory` for each host that offers Ray a GPU, by the host's address."""
    probe = ray.remote(num_cpus=0, num_gpus=TOKEN_GPU, max_calls=1)(runtime.gpu_memory)
    offering = [host for host in working() if host["Resources"].get("GPU")]
    sizes = ray.get([probe.options(scheduling_strategy=pinned_to(host["NodeID"])).remote() for host in offering])
    return {host["NodeManagerAddress"]: size for host, size in zip(offering, sizes, strict=True)}


def actor_options(places: Callable[[dict], int]) -> list[dict]:
    """Return Ray options that spread actors over the working hosts in turn, with `places(host)` actors on each.

    No CPU is reserved and the host is only preferred, so that the actor of a lost host can start on any other.
    """
    ordered = sorted((place, host["NodeID"]) for host in working() for place in range(places(host)))
    strategies = [NodeAffinitySchedulingStrategy(host, soft=True) for _, host in ordered]
    return [{"num_cpus": 0, "memory": TOKEN_MEMORY, "scheduling_strategy": strategy} for strategy in strategies]


def check_fit(workers: int, gpus: float) -> None:
    """Refuse a job that Ray would keep waiting for ever, unless an autoscaler can add the hosts that it needs.

    Hosts that the job has lost on the way do not count against it.
    """
    room = slots(gpus)
    if max(room, slots(gpus, runtime.first_hosts)) < workers and not _scale_up(workers, gpus):
        have = ray.cluster_resources()
        need = describe(workers, gpus)
        way_out = f"Pass --workers {room}" if room else "Pass --device cpu"
        raise InputError(
            f"--workers {workers} needs {need}, but the cluster has {have.get('CPU', 0):g} CPUs and "
            f"{have.get('GPU', 0):g} GPUs: room for {workers - room} of the workers is missing. "
            f"{way_out}, or add hosts."
        )


def _scale_up(workers: int, gpus: float) -> bool:
    """Ask the cluster's autoscaler for room for these workers, wait for it, and return whether it has come."""
    limits = ray._private.state.state.get_max_resources_from_cluster_config()  # Ray has no public call for this.
    if not limits or slots(gpus, [{"Resources": limits}]) < workers:
        return False
    logger.info(f"Waiting up to {SCALING_SECONDS // 60} minutes for the cluster to grow to {describe(workers, gpus)}.")
    with reserved(workers, gpus, "PACK") as demand:
        deadline = time.monotonic() + SCALING_SECONDS
        while slots(gpus) < workers and time.monotonic() < deadline:
            demand.wait(1)
    return slots(gpus) >= workers


@contextmanager
def reserved(workers: int, gpus: float, strategy: str) -> Iterator[PlacementGroup]:
    """Ask Ray for a CPU and this share of a GPU for each worker. It grants all at once, so no job holds only some."""
    group = ray.util.placement_group([{"CPU": 1, "GPU": float(gpus)}] * workers, strategy)
    try:
        yield group
    finally:
        ray.util.remove_placement_group(group)


def wait_until_granted(group: PlacementGroup, workers: int, gpus: float) -> bool:
    """Wait for what is `reserved`, and say so while other jobs hold it. Return False if its hosts have gone."""
    seconds = FIRST_NOTICE_SECONDS
    while not group.wait(seconds):
        if slots(gpus) < workers:
            return False
        logger.info(f"Waiting until other jobs leave {describe(workers, gpus)} free.")
        seconds = min(2 * seconds, PATIENCE_SECONDS)
    return True


def wait_for_room(gpus: float) -> int:
    """Wait until the live hosts can run at least one worker, and return how many they can run."""
    if not slots(gpus):
        logger.info(f"No host that can run this job is left. Waiting up to {PATIENCE_SECONDS} seconds for one.")
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not (room := slots(gpus)):
        if time.monotonic() > deadline:
            raise DistgpError("No host that can run this job came back. Repeat the command to resume it.")
        time.sleep(1)
    return room


def pinned_to(host_id: str) -> NodeAffinitySchedulingStrategy:
    return NodeAffinitySchedulingStrategy(host_id, soft=False)


def submit_to(host_id: str, function: Callable[..., Any], *arguments: Any) -> Any:
    """Submit a small task to exactly this host, however busy it is, and return its reference."""
    return ray.remote(num_cpus=0, max_retries=0, scheduling_strategy=pinned_to(host_id))(function).remote(*arguments)


def ask_all(function: Callable[..., Any], *arguments: Any) -> list[tuple[str, Any]]:
    """Call `function` on every host, and return each host's address with its answer.

    Lost hosts are left out. Once this returns, Ray knows that they are lost.
    """
    asked = {submit_to(host["NodeID"], function, *arguments): host["NodeManagerAddress"] for host in alive()}
    answers = []
    for reference in ray.wait(list(asked), num_returns=len(asked), timeout=ANSWER_SECONDS)[0]:
        try:
            answers.append((asked[reference], ray.get(reference)))
        except ray.exceptions.RayTaskError:
            raise
        except ray.exceptions.RayError:
            continue
    return answers


def _size_or_problem(path: Location) -> int | str:
    """Return a file's size, 0 for a folder, or the reason why the path is neither."""
    try:
        return (path.info().size or 0) if path.exists() else "it is not there"
    except (OSError, InputError) as error:
        return str(error)


def check_readable(path: Location, shown: Location | None = None) -> None:
    """Refuse a file or folder that some host does not see as this one does."""
    if len(alive()) == 1:
        return
    here = _size_or_problem(path)
    way_out = "Give every host the storage's credentials and endpoint"
    if path.is_local:
        way_out = "Use an s3:// URI, or a file system that all hosts mount at the same path"
    for address, there in ask_all(_size_or_problem, path):
        if there != here:
            cause = there if isinstance(there, str) else "it has another file of that name"
            raise InputError(f"{shown or path}: the host {address} cannot see this ({cause}). {way_out}.")


def check_shared(folder: Location) -> None:
    """Refuse a folder unless what is written to it here shows on every host."""
    if len(alive()) == 1:
        return
    marker = folder / f"marker-{uuid.uuid4().hex}"
    marker.write(b"distgp")
    try:
        check_readable(marker, shown=folder.parent)
    finally:
        with suppress(OSError):
            marker.delete()
