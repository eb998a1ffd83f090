"""Items and examples from plain tensors, for the tests that call a tuner directly."""

from distgp.tasks.items import Items
from distgp.tasks.task import Examples


def as_items(ids):
    """A tuner takes its level from its context, so graphs may pass for nodes."""
    return Items("edge" if ids.dim() == 2 else "node", ids.numpy())


def examples_of(ids, labels):
    return Examples(as_items(ids), labels)
