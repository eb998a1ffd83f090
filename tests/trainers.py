"""Objectives and trainers, for the tests that take pretraining steps themselves."""

from contextlib import contextmanager

import pytest

from distgp.pretraining.collectives import World
from distgp.pretraining.objectives.base import Draw, Schedule
from distgp.pretraining.spec import PretrainSpec
from distgp.pretraining.trainer import Trainer


def untrained_model(method, graph, settings, seed=0):
    """Return a model with its initial weights, and with none of the defaults that depend on the graph."""
    return PretrainSpec.resolve(method, settings, seed).untrained([graph])


def make_trainer(method, graphs, settings, weights=()):
    """Return the trainer of a single worker, before its first step."""
    spec = PretrainSpec.resolve(method, settings, 0, graphs)
    return spec.trainer(spec.untrained(graphs), graphs, World(), weights=weights)


def make_objective(objective_class, encoder, **options):
    """Return an objective as a single worker builds it."""
    return objective_class(objective_class.Config(**options), encoder, World(), Schedule())


def first_draw(batch_size):
    """Return the draw from which a single worker samples its first batch."""
    return Draw(0, 0, batch_size, World(), 0)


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
