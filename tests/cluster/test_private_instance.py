"""The Ray instance that distgp starts for itself."""

import contextlib
import ipaddress
import os
import signal
import subprocess
import sys
import time

import psutil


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
