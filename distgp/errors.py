"""The errors that distgp reports without a traceback."""


class DistgpError(Exception):
    """A job could not finish, for a reason that the message explains. The command exits 1."""


class InputError(DistgpError, ValueError):
    """Bad input or settings. The message names the place, the cause and the way out. The command exits 2."""


class TaskError(DistgpError):
    """A tuner cannot fit one of its tasks. That task gets no prompt, and the others go on."""


class PeerLost(RuntimeError):
    """A collective failed, because another worker has stopped."""
