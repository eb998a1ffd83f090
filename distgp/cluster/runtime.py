"""Start a private Ray instance or join a cluster, and check that a job fits it."""

import logging
import os
import secrets
import shutil
import socket
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from urllib.parse import urlsplit

import psutil

from distgp.errors import InputError
from distgp.log import logger

#: Processes of a private instance start under a private HOME. This variable tells them the real one.
REAL_HOME = "DISTGP_REAL_HOME"

#: With Ray's own limits, start-up fails on a busy machine, and workers yield to every other process on it.
PATIENT_START = {
    "RAY_raylet_start_wait_time_s": "300",
    "RAY_agent_register_timeout_ms": "300000",
    "RAY_worker_register_timeout_seconds": "300",
    "RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S": "300",
    "RAY_worker_niceness": "0",
}

#: Nobody reads a private instance's metrics, events or logs, and a step waits for any worker that they interrupt.
QUIET = {
    "RAY_enable_metrics_collection": "0",
    "RAY_event_stats": "0",
    "RAY_task_events_report_interval_ms": "0",
    "RAY_raylet_report_resources_period_milliseconds": "1000",
    "RAY_LOG_MONITOR_MANY_FILES_THRESHOLD": "0",
    "LOG_NAME_UPDATE_INTERVAL_S": "1e9",
    "RAY_TRAIN_METRICS_ENABLED": "0",
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",
}

_keepers: list[ExitStack] = []
#: The hosts that the joined cluster had at first.
_first_hosts: list[dict] = []


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def is_running() -> bool:
    return "ray" in sys.modules and sys.modules["ray"].is_initialized()


@contextmanager
def keep_alive() -> Iterator[None]:
    """Let all stages inside the block share the Ray instance that the first of them starts."""
    with ExitStack() as stack:
        _keepers.append(stack)
        try:
            yield
        finally:
            _keepers.pop()


@contextmanager
def connect(address: str | None) -> Iterator[None]:
    """Be connected to Ray inside the block. A connection that the caller already has is used and left open."""
    with ExitStack() as stack:
        if not is_running():
            (_keepers[0] if _keepers else stack).enter_context(_join(address) if address else _start_private())
        yield


@contextmanager
def _environment(**values: str) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


@contextmanager
def _start_private() -> Iterator[None]:
    logger.info("Starting a private Ray instance.")
    # Ray's socket paths lie below this folder, and may not be longer than about 100 bytes.
    folder = Path(tempfile.mkdtemp(prefix="distgp-", dir="/tmp" if len(tempfile.gettempdir()) > 16 else None))
    # Without this file in HOME, a Ray head asks the cloud providers' metadata addresses where it runs.
    (folder / "ray_bootstrap_config.yaml").write_text("{}")
    settings = {
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "disabled",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # listen on loopback only
        **PATIENT_START,
        **QUIET,
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.5",
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "NCCL_SOCKET_IFNAME": "lo",
        REAL_HOME: str(Path.home()),
    }
    with _environment(**settings):
        import ray

        _reload_settings(loopback=True)
        try:
            with _environment(HOME=str(folder)):
                ray.init(
                    address="local",
                    num_cpus=max(cores(), 2),
                    include_dashboard=False,
                    logging_level=logging.ERROR,
                    log_to_driver=False,
                    _temp_dir=str(folder),
                )
            yield
        finally:
            ray.shutdown()
            shutil.rmtree(folder, ignore_errors=True)
    _reload_settings(loopback=False)


def _reload_settings(loopback: bool) -> None:
    """Ray reads these once, on import, and the caller's program may have imported it already."""
    from ray._private import ray_constants
    from ray._raylet import AuthenticationTokenLoader, Config

    ray_constants.ENABLE_RAY_CLUSTER = not loopback
    Config.initialize("")
    AuthenticationTokenLoader.instance().reset_cache()


@contextmanager
def _join(address: str) -> Iterator[None]:
    if address != "auto":
        _check_reachable(address)
    with _environment(RAY_USAGE_STATS_ENABLED="0"):
        import ray

        try:
            ray.init(address=address, logging_level=logging.ERROR, log_to_driver=False)
        except (ConnectionError, ray.exceptions.AuthenticationError) as error:
            raise InputError(f"--address {address}: cannot join the Ray cluster ({error}).") from None
        try:
            _first_hosts.extend(hosts())
            yield
        finally:
            _first_hosts.clear()
            ray.shutdown()


def _check_reachable(address: str) -> None:
    """Ray itself would retry a wrong address for many minutes."""
    try:
        parts = urlsplit(f"//{address}")
        if "://" in address or not parts.hostname or not parts.port:
            raise ValueError("not HOST:PORT")
        socket.create_connection((parts.hostname, parts.port), timeout=10).close()
    except (OSError, ValueError) as error:
        raise InputError(
            f"--address {address}: no Ray cluster answers there ({error}). "
            'Run distgp on a host of the cluster, with its head\'s HOST:PORT or "auto".'
        ) from None


def hosts() -> list[dict]:
    """Ray's records of the live hosts."""
    import ray

    return [node for node in ray.nodes() if node["Alive"]]


def working_hosts() -> list[dict]:
    """The live hosts that take work. A head is often started with no CPUs, to keep work off it."""
    return [host for host in hosts() if host["Resources"].get("CPU")]


def memories() -> list[float]:
    """The bytes of memory of each host that takes work."""
    if is_running() and len(hosts()) > 1:
        return [host["Resources"].get("memory", 0) for host in working_hosts()]
    return [psutil.virtual_memory().total]


def slots(cpus: float, gpus: float, among: list[dict] | None = None) -> int:
    """How many workers of this size the live hosts, or those given, can run together."""
    needs = {"CPU": cpus, "GPU": gpus}
    return sum(
        min(int(host["Resources"].get(name, 0) / need + 1e-6) for name, need in needs.items() if need)
        for host in among or hosts()
    )


def homes(places: Callable[[dict], int]) -> list[dict]:
    """Options for actors, dealt to the working hosts in turn, each of which has `places(host)`.

    No CPU is reserved and the host is only a wish, so that the actor of a lost host can start on any other. Ray ignores
    the wish of an actor that reserves nothing at all, hence the token amount of memory.
    """
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    dealt = sorted((turn, host["NodeID"]) for host in working_hosts() for turn in range(places(host)))
    wishes = (NodeAffinitySchedulingStrategy(host, soft=True) for _, host in dealt)
    return [{"num_cpus": 0, "memory": 1 << 20, "scheduling_strategy": wish} for wish in wishes]


def check_fit(workers: int, gpus: float) -> None:
    """Refuse a job that Ray would keep waiting for ever. Hosts that it has lost on the way do not count against it."""
    room = slots(1, gpus)
    if max(room, slots(1, gpus, _first_hosts)) < workers:
        have = {name: sum(host["Resources"].get(name, 0) for host in hosts()) for name in ("CPU", "GPU")}
        need = f"{workers} CPUs" + (f" and {workers * gpus:g} GPUs" if gpus else "")
        way_out = f"Pass --workers {room}" if room else "Pass --device cpu"
        raise InputError(
            f"--workers {workers} needs {need}, but the cluster has {have['CPU']:g} CPUs and {have['GPU']:g} GPUs: "
            f"room for {workers - room} of the workers is missing. {way_out}, or add hosts."
        )
