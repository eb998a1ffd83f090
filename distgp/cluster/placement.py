"""Decide where a store's topology and features are kept while a job runs."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

from distgp.cluster.pool import Pool
from distgp.sampling.graph import Graph, LocalGraph
from distgp.store.location import Location
from distgp.store.reader import Store


@contextmanager
def open_graph(
    store: Store, placement: Literal["auto", "local", "sharded"], pool: Pool, scratch: Location
) -> Iterator[Graph]:
    """The store as a `Graph` that the pool's workers can use. `scratch` is storage that all of them see."""
    yield LocalGraph(store, pool.device)
