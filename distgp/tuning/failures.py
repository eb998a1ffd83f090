"""Tell a task that cannot be tuned from a run that must stop."""

import dis

import torch


def is_the_tasks_fault(error: Exception) -> bool:
    """Whether its numbers broke down, or the tuner refused it by raising ValueError or RuntimeError.

    Anything else is a bug or a lack of memory, and must stop the run. Native code reports those as RuntimeError too,
    so the error has to come from a `raise` statement.
    """
    if isinstance(error, FloatingPointError | torch.linalg.LinAlgError):  # type: ignore[attr-defined]
        return True
    origin = error.__traceback__
    while origin and origin.tb_next:
        origin = origin.tb_next
    deliberate = origin is not None and dis.opname[origin.tb_frame.f_code.co_code[origin.tb_lasti]] == "RAISE_VARARGS"
    return deliberate and type(error) in (ValueError, RuntimeError) and "out of memory" not in str(error)
