"""The process that holds a private Ray instance. It prints the port, and ends Ray once its input gives a line or ends.

So the instance takes its settings from an environment of its own, and ends with the job, even with one that is killed.
"""

import logging
import os
import shutil
import sys
from contextlib import suppress

import psutil
import ray

#: How long to wait for killed processes to be gone. In a container, nothing may ever collect an orphan.
KILL_SECONDS = 1


def _shut_down() -> None:
    """End Ray, and then any of its processes that it has missed, such as a worker that was starting.

    This process leads a session of its own, so the others in that session descend from it even once they are orphans.
    """
    started = set(psutil.Process().children(recursive=True))
    ray.shutdown()
    for process in psutil.process_iter():
        with suppress(OSError):
            if os.getsid(process.pid) == os.getpid() != process.pid:
                started.add(process)
    for process in started:
        with suppress(psutil.Error):
            process.kill()
    psutil.wait_procs(started, KILL_SECONDS)


if __name__ == "__main__":
    try:
        ray.init(
            "local",
            num_cpus=int(sys.argv[1]),
            include_dashboard=False,
            logging_level=logging.ERROR,
            log_to_driver=False,
        )
        print(ray.get_runtime_context().gcs_address.rpartition(":")[2], flush=True)
        sys.stdin.readline()
    finally:
        _shut_down()
        shutil.rmtree(os.environ["RAY_TMPDIR"], ignore_errors=True)
