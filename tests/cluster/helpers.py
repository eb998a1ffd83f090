import os
import signal
from pathlib import Path

from distgp.nn.model import Model
from distgp.pretraining.objectives.graphprompt import GraphPrompt

#: A short run whose samples do not depend on the workers or the placement.
QUICK = {"hidden": 16, "steps": 20, "batch_size": 32, "fanout": [-1, -1]}


def weights(model):
    return Model.load(model).tensors


def first_time(flag):
    """True for one call only, whichever processes make them."""
    try:
        Path(flag).touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def interrupted_at(stop, action):
    """GraphPrompt, but each rank calls `action(world)` after the step `stop`."""

    class Interrupted(GraphPrompt):
        def after_step(self, step):
            if step + 1 == stop:
                action(self.world)

    return Interrupted


def flip_a_byte(file):
    content = bytearray(Path(file).read_bytes())
    content[len(content) // 2] ^= 1
    Path(file).write_bytes(content)
