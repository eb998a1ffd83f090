"""Further servers on this machine, which listen on the first one's port. The kernel deals out the connections.

Each is this module, run as a process. It reads its settings from its input, writes to a pipe once it listens, and stops
when its input ends. So it ends with the first server, even with one that is killed.
"""

import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import joblib

from distgp.allocator import reuse_freed_memory
from distgp.config import Registry
from distgp.errors import DistgpError
from distgp.log import logger
from distgp.settings import ServeSettings


@contextmanager
def further_replicas(settings: ServeSettings, token: str | None) -> Iterator[Callable[[], None]]:
    """Run all of the `--replicas` but the first inside the block. Yield a function that tells them to stop."""
    content = pickle.dumps(joblib.wrap_non_picklable_objects((settings, token, Registry.ADDED), keep_wrapper=False))
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OMP_NUM_THREADS": "1"}
    with ExitStack() as processes, ExitStack() as inputs:
        signals = []
        for _ in range(1, settings.replicas or 1):
            ours, theirs = os.pipe()
            signals.append(processes.enter_context(open(ours, "rb", 0)))
            command = [sys.executable, "-m", __name__, str(theirs)]
            replica = subprocess.Popen(command, stdin=subprocess.PIPE, pass_fds=[theirs], env=environment)
            os.close(theirs)
            assert replica.stdin
            processes.enter_context(replica)
            inputs.enter_context(replica.stdin).write(content)
            replica.stdin.flush()
            threading.Thread(target=_warn_of_failure, args=(replica,), daemon=True).start()
        if not all(signal.read(1) for signal in signals):
            raise DistgpError("A replica did not start; its error is above.")
        yield inputs.close


def _warn_of_failure(replica: subprocess.Popen) -> None:
    if status := replica.wait():
        logger.warning(f"a replica (process {replica.pid}) has ended with the status {status}. The others go on.")


def _serve() -> None:
    from distgp.serving.server import listening, make_server

    reuse_freed_memory()
    settings, token, methods = pickle.load(sys.stdin.buffer)
    Registry.ADDED.update(methods)
    server = make_server(settings, token)

    def stop_with_input() -> None:
        os.read(sys.stdin.fileno(), 1)
        server.should_exit = True

    threading.Thread(target=stop_with_input, daemon=True).start()
    with listening(settings, server.handle_exit) as listener:
        os.write(int(sys.argv[1]), b"!")
        server.run([listener])


if __name__ == "__main__":
    _serve()
