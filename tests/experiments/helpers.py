"""The context in which a job runs its experiments."""

from distgp.executor import Executor
from distgp.experiments.context import ExperimentContext
from distgp.io.location import Location
from distgp.store.reader import Store


def context_of(stores, **outputs):
    """Return the context of a job in this process, from its stores' paths by name and its outputs' paths by verb."""
    opened = {name: Store.open(path) for name, path in stores.items()}
    return ExperimentContext(opened, {verb: Location.of(path) for verb, path in outputs.items()}, Executor(), 0)
