"""The Ray instance that distgp starts for itself."""

import contextlib
import ipaddress
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest


@pytest.mark.cluster
def test_it_is_private_and_gone_after_ctrl_c(small_store, tmp_path):
    command = [
        sys.executable,
        "-m",
        "distgp",
        "pretrain",
        small_store,
        "--out",
        "model",
        "--workers",
        "2",
        "--steps",
        "100000",
    ]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    job = psutil.Popen(
        command,
        cwd=tmp_path,
        env=environment,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a shell's background jobs inherit it ignored
    )
    processes, addresses, tokens = {job}, set(), set()
    try:
        while not (tmp_path / "model/metrics.jsonl").exists():
            assert job.poll() is None, job.stderr.read()
            time.sleep(0.5)
        processes |= set(job.children(recursive=True))
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                addresses |= {end.ip for link in process.net_connections() for end in (link.laddr, link.raddr) if end}
                tokens |= (
                    {process.environ().get("RAY_AUTH_MODE")} if process.name() in ("gcs_server", "raylet") else set()
                )
        os.killpg(job.pid, signal.SIGINT)  # as a terminal does
        error = job.communicate(timeout=120)[1]
        alive = [p for p in psutil.wait_procs(processes, timeout=30)[1] if p.status() != psutil.STATUS_ZOMBIE]
    finally:
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
    assert tokens == {"token"}
    assert addresses and all(ipaddress.ip_address(ip.removeprefix("::ffff:")).is_loopback for ip in addresses), (
        addresses
    )
    assert len(processes) > 5 and not alive
    assert job.returncode == 130 and "Traceback" not in error, error
    assert (tmp_path / "model/unfinished.json").exists()


IMPORTS_RAY_FIRST = """
import joblib, os, psutil, ray  # joblib sets a variable when it is imported
from distgp.cluster.session import Session
from distgp.settings import StageSettings

before = dict(os.environ)
for _ in range(2):
    with Session(StageSettings(workers=2, device="cpu")) as session:
        assert list(session.executor.map(lambda base, item: base + item, 1, [1, 2])) == [2, 3]
        print(*{link.laddr.ip.removeprefix("::ffff:") for link in psutil.net_connections("tcp")})
    assert not psutil.Process().children()
assert os.environ == before
"""


@pytest.mark.cluster
def test_it_keeps_to_loopback_in_a_program_that_imported_ray_first(tmp_path):
    """In a network of its own, whose default route leads nowhere, every socket is this program's."""
    network = "ip link set lo up; ip link add out type veth peer name end; ip addr add 10.88.0.1/24 dev out"
    script = f'{network}; ip link set out up; ip link set end up; ip route add default dev out; exec "$0" -c "$1"'
    environment = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    command = ["unshare", "--net", "sh", "-ec", script, sys.executable, IMPORTS_RAY_FIRST]
    done = subprocess.run(command, env=environment | {"HOME": str(tmp_path)}, capture_output=True, text=True)
    assert done.stdout.split() == ["127.0.0.1"] * 2, done.stderr
    assert done.returncode == 0, done.stderr


LEAVES_AN_ORPHAN = """
import subprocess
from distgp.cluster.session import Session
from distgp.settings import StageSettings

def orphan(*_):
    return int(subprocess.check_output("set -m; sleep 300 > /dev/null 2>&1 & echo $!", shell=True, executable="bash"))

with Session(StageSettings(workers=2, device="cpu")) as session:
    print(*session.executor.map(orphan, None, [1]))
"""


@pytest.mark.cluster
def test_it_ends_the_processes_that_ray_has_lost_track_of_and_no_others():
    environment = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    with subprocess.Popen(["sleep", "300"]) as stranger:
        try:
            pid = int(subprocess.check_output([sys.executable, "-c", LEAVES_AN_ORPHAN], env=environment))
            assert stranger.poll() is None
        finally:
            stranger.kill()
    with contextlib.suppress(psutil.NoSuchProcess):
        status = psutil.Process(pid).status()
        os.kill(pid, signal.SIGKILL)
        assert status == psutil.STATUS_ZOMBIE
