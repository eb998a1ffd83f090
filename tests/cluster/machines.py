"""Several hosts on this machine, each in its own network, process, mount and host-name namespaces. Needs root.

The hosts are joined by a bridge inside the first one. None has a route to anything else, and this machine's own
network is not touched. A host's first process takes all the others with it when it ends.
"""

import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[2]


def address(number):
    return f"10.87.0.{number + 1}"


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
