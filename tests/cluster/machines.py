"""Several hosts on this machine, each in its own network, process, mount and host-name namespaces. Needs root.

The hosts are joined by a bridge inside the first one. None has a route to anything else, and this machine's own
network is not touched. A host's first process takes all the others with it when it ends.
"""

import os
import secrets
import signal
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import SimpleNamespace

import psutil

from distgp.cluster.runtime import PATIENT_START
from tests.cluster import s3

ROOT = Path(__file__).parents[2]


def address(number):
    return f"10.87.0.{number + 1}"


HEAD = f"{address(0)}:6379"
DISTGP = (sys.executable, "-m", "distgp")


class Machine:
    def __init__(self, number, private, hosts_file, environment):
        """`private` is a folder in which each host sees a file system of its own."""
        self.number, self.address = number, address(number)
        self.environment = {
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "HOME": str(private),
            "DISTGP_CACHE": str(private / "cache"),
            "RAY_TMPDIR": str(private),
            "PYTHONPATH": str(ROOT),
            "OMP_NUM_THREADS": "1",
            **environment,
        }
        script = (
            f"set -e; mount -t tmpfs none {private}; mount --bind {hosts_file} /etc/hosts; hostname host{number}; "
            # Without this file, a Ray head asks the cloud providers' metadata addresses where it runs.
            f"echo '{{}}' > {private}/ray_bootstrap_config.yaml; ip link set lo up; echo ready; read line"
        )
        namespaces = ["--net", "--pid", "--mount", "--uts", "--mount-proc", "--fork", "--kill-child"]
        # The script ends when its input closes, so no host outlives the tests, however they end.
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        self._outer = subprocess.Popen(["unshare", *namespaces, "sh", "-c", script], text=True, **pipes)
        assert (said := self._outer.stdout.readline()) == "ready\n", said
        self.pid = psutil.Process(self._outer.pid).children()[0].pid
        self._started = []

    def start(self, *command, output=subprocess.PIPE):
        enter = ["nsenter", f"--target={self.pid}", "--net", "--pid", "--mount", "--uts"]
        process = subprocess.Popen(
            [*enter, *map(str, command)], env=self.environment, text=True, stdout=output, stderr=subprocess.STDOUT
        )
        self._started.append(process)
        return process

    def run(self, *command, status=0):
        process = self.start(*command)
        said = process.communicate()[0]
        assert process.returncode == status, said
        return said

    def make_bridge(self):
        self.run("sh", "-ec", f"ip link add lan type bridge; ip addr add {self.address}/24 dev lan; ip link set lan up")

    def plug_into(self, head):
        port = f"port{self.number}"
        pair = f"ip link add lan netns {self.pid} type veth peer name {port} netns {head.pid}"
        subprocess.run(pair.split(), check=True)
        head.run("ip", "link", "set", port, "master", "lan", "up")
        self.run("sh", "-ec", f"ip addr add {self.address}/24 dev lan; ip link set lan up")

    def kill(self):
        """As if its power were cut."""
        if self._outer.poll() is None:
            os.kill(self.pid, signal.SIGKILL)
            for process in (self._outer, *self._started):
                process.wait()


@contextmanager
def started_cluster(folder, size):
    """A head without CPUs, which also serves S3, and `size` hosts of one CPU each."""
    assert s3.WEED, "needs seaweedfs: micromamba install -c conda-forge seaweedfs"
    (folder / "hosts").write_text("127.0.0.1 localhost\n" + "".join(f"{address(n)} host{n}\n" for n in range(1 + size)))
    environment = {
        **s3.client_environment(address(0), 9000),
        **PATIENT_START,
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "disabled",
    }
    with ExitStack() as stack:
        private = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp")))  # short, for Ray's sockets
        machines = []
        for number in range(1 + size):
            machines.append(Machine(number, private, folder / "hosts", environment))
            stack.callback(machines[-1].kill)
        head, *workers = machines
        head.make_bridge()
        for worker in workers:
            worker.plug_into(head)
        for machine in machines:
            assert [route.split()[0] for route in machine.run("ip", "route").splitlines()] == ["10.87.0.0/24"]

        log, s3_log = (stack.enter_context((folder / name).open("w")) for name in ("log", "s3.log"))
        head.start(*s3.server_command(folder, head.address, range(9000, 9008)), output=s3_log)

        # One after the other: a raylet gives up if its agent takes long to start.
        for machine in machines:
            role = ["--head", "--port=6379", "--include-dashboard=false"] if machine is head else [f"--address={HEAD}"]
            size = [f"--num-cpus={int(machine is not head)}", "--object-store-memory=200000000", "--memory=2000000000"]
            started = machine.start("ray", "start", f"--node-ip-address={machine.address}", *role, *size, output=log)
            assert started.wait() == 0, (folder / "log").read_text()
        head.run(sys.executable, "-c", "from tests.cluster.s3 import make_bucket; make_bucket()")
        yield SimpleNamespace(head=head, workers=workers, private=private)


def fetched(head, folder, target):
    head.run(sys.executable, "-c", f"from pyarrow import fs; fs.copy_files({folder!r}, {str(target)!r})")
    return target
