from contextlib import contextmanager

import pytest

from distgp.pretraining.trainer import Trainer


@contextmanager
def stopped_after(steps):
    """The pretraining inside must be stopped, as by Ctrl-C, once it has taken so many steps in this process."""
    step = Trainer.step

    def stopping(trainer, number, *arguments):
        if number == steps:
            raise KeyboardInterrupt
        return step(trainer, number, *arguments)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Trainer, "step", stopping)
        yield


def loss_and_grads(trainer, phase, batch):
    """Of the global batch, without a step."""
    loss = trainer.backward(phase, batch)()
    return loss, [parameter.grad.clone() for parameter in trainer.phases[phase].parameters]
