"""Count this machine's cores and GPUs, and start or join a Ray cluster. Importing this module does not import Ray."""

import logging
import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import cache
from pathlib import Path
from urllib.parse import urlsplit

from distgp.errors import DistgpError, InputError
from distgp.log import logger

#: Processes of a private instance start under a private HOME. This variable tells them the real one.
REAL_HOME = "DISTGP_REAL_HOME"
#: 127.0.0.1, spelled so that Ray does not replace it with the host's outward address.
LOOPBACK = "[::ffff:127.0.0.1]"
#: Ray's sockets lie below its temporary folder, and their paths may have only about 100 bytes.
MAX_TEMP_PATH = 12

#: The variables that make Ray listen on loopback only, and report to nobody.
PRIVATE = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled",
}
#: Longer time-outs and normal priority. With Ray's defaults, start-up fails on a busy machine, and workers yield to
#: every other process on it.
PATIENT_START = {
    "RAY_raylet_start_wait_time_s": "300",
    "RAY_agent_register_timeout_ms": "300000",
    "RAY_worker_register_timeout_seconds": "300",
    "RAY_worker_niceness": "0",
}
#: Switches off metrics, events and logs. Nobody reads a private instance's, and they interrupt workers in mid-step.
QUIET = {
    "RAY_enable_metrics_collection": "0",
    "RAY_event_stats": "0",
    "RAY_task_events_report_interval_ms": "0",
    "RAY_raylet_report_resources_period_milliseconds": "1000",
    "RAY_LOG_MONITOR_MANY_FILES_THRESHOLD": "0",
    "LOG_NAME_UPDATE_INTERVAL_S": "1e9",
}

#: Inside `keep_alive`, the stack that owns the connection to Ray.
_keeper: ContextVar[ExitStack | None] = ContextVar("keeper", default=None)
#: The hosts that the joined cluster had at first.
first_hosts: list[dict] = []


def cores() -> int:
    """Return the number of cores within this process's affinity and its container's quota."""
    import joblib  # a tenth of a second, which `--help` need not spend

    return joblib.cpu_count()


def is_running() -> bool:
    return "ray" in sys.modules and sys.modules["ray"].is_initialized()


@contextmanager
def keep_alive() -> Iterator[None]:
    """Let all stages inside the block share the Ray instance that the first of them starts."""
    with ExitStack() as stack:
        stack.callback(_keeper.reset, _keeper.set(_keeper.get() or stack))
        yield


@contextmanager
def connect(address: str | None) -> Iterator[None]:
    """Be connected to Ray inside the block. A connection that the caller already has is used and left open."""
    with ExitStack() as stack:
        if not is_running():
            (_keeper.get() or stack).enter_context(_join(address) if address else _start_private())
        yield


@contextmanager
def _driver(address: str, environment: dict[str, str]) -> Iterator[None]:
    """Connect this process to Ray inside the block. `environment` is set only while Ray starts."""
    environment = environment | {"RAY_DISABLE_FAILURE_SIGNAL_HANDLER": "1"}  # which prints a native trace on SIGTERM
    environment["PYTHONBREAKPOINT"] = ""  # which Ray sets, so that it is put back with the others
    before = {name: os.environ[name] for name in environment if name in os.environ}
    os.environ.update(environment)
    on_sigterm = signal.getsignal(signal.SIGTERM)
    try:
        import ray

        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    finally:
        for name in environment:
            del os.environ[name]
        os.environ.update(before)
        if callable(on_sigterm) and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, on_sigterm)  # Ray has put its own in its place
    try:
        yield
    finally:
        ray.shutdown()


@cache
def _token() -> str:
    """Return the authentication token: the user's own if there is one, and otherwise a new one.

    Ray reads one token for the life of a process, and a later `--address` may need the user's.
    """
    file = Path(os.environ.get("RAY_AUTH_TOKEN_PATH") or os.path.expanduser("~/.ray/auth_token"))
    saved = file.read_text().strip() if os.access(file, os.R_OK) else ""
    return os.environ.get("RAY_AUTH_TOKEN") or saved or secrets.token_hex(32)


@contextmanager
def _start_private() -> Iterator[None]:
    logger.info("Starting a private Ray instance.")
    folder = tempfile.mkdtemp(prefix="distgp-", dir="/tmp" if len(tempfile.gettempdir()) > MAX_TEMP_PATH else None)
    # Without this file in HOME, a Ray head asks the cloud providers' metadata addresses where it runs.
    Path(folder, "ray_bootstrap_config.yaml").write_text("{}")
    shared = PRIVATE | {"RAY_AUTH_TOKEN": _token()}
    defaults = {
        "RAY_AUTH_MODE": "token",
        "AWS_SHARED_CREDENTIALS_FILE": os.path.expanduser("~/.aws/credentials"),  # because HOME is replaced below
        "AWS_CONFIG_FILE": os.path.expanduser("~/.aws/config"),
    }
    environment = {**defaults, **os.environ, **shared, **PATIENT_START, **QUIET}
    environment |= {
        "HOME": folder,
        REAL_HOME: os.path.expanduser("~"),
        "RAY_TMPDIR": folder,
        "PYTHONPATH": os.pathsep.join(sys.path),
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "NCCL_SOCKET_IFNAME": "lo",
    }
    command = [sys.executable, "-m", "distgp.cluster.head", str(max(cores(), 2))]
    pipe = subprocess.PIPE
    # In a session of its own, Ctrl-C does not reach it before the job has stopped its workers.
    head = subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, env=environment, start_new_session=True)
    try:
        port = next((line.strip() for line in head.stdout or () if line.strip().isdigit()), None)
        if port is None:
            raise DistgpError("Ray did not start; its error is above. With --workers 1, distgp does without it.")
        with _driver(f"{LOOPBACK}:{port}", shared):
            yield
    finally:
        head.communicate("\n")


@contextmanager
def _join(address: str) -> Iterator[None]:
    if address != "auto":
        _check_reachable(address)
    import ray

    with ExitStack() as stack:
        try:
            stack.enter_context(_driver(address, {"RAY_USAGE_STATS_ENABLED": "0"}))
        except (ConnectionError, ray.exceptions.AuthenticationError) as error:
            raise InputError(f"--address {address}: cannot join the Ray cluster ({error}).") from None
        first_hosts.extend(node for node in ray.nodes() if node["Alive"])
        stack.callback(first_hosts.clear)
        yield


def _check_reachable(address: str) -> None:
    """Refuse an address at which nothing listens. Ray itself would retry it for many minutes."""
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


def prepare_cublas() -> None:
    """Let cuBLAS sum in a fixed order, as training needs. It reads this variable only before its first product."""
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")


def usable_gpus() -> int:
    """Return the number of GPUs that torch can use. Ray also counts Apple's, and those whose driver is too old."""
    import torch

    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def gpu_memory() -> int:
    """Return the bytes of the smallest GPU that torch can use, or 0 if there is none."""
    import torch

    return min((torch.cuda.get_device_properties(gpu).total_memory for gpu in range(usable_gpus())), default=0)


def local_gpus(device: str) -> int:
    """Return the number of this machine's GPUs that `--device` allows."""
    if device == "cpu":
        return 0
    count = usable_gpus()
    if count:
        prepare_cublas()
    if not count and device == "cuda":
        raise InputError("--device cuda: torch can use no GPU here. `distgp doctor` says why; or pass --device cpu.")
    if not count and shutil.which("nvidia-smi"):
        logger.warning(
            "this machine has an NVIDIA driver, but torch cannot use it. Using the CPU; run `distgp doctor`."
        )
    return count
