"""Items, examples and tasks from plain tensors, for the tests that call a tuner directly."""

from distgp.tasks.items import Items
from distgp.tasks.task import Examples, Task


def as_items(ids):
    """A tuner takes its level from its context, so graphs may pass for nodes."""
    return Items("edge" if ids.dim() == 2 else "node", ids.numpy())


def examples_of(ids, labels):
    return Examples(as_items(ids), labels)


def task_of(classes, ids, labels, validation=None):
    """Return a task that trains on `ids` and `labels`, and is validated on another such pair if one is given."""
    return Task(0, classes, examples_of(ids, labels), validation and examples_of(*validation))
