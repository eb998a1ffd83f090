"""Decide where a store's topology and features are kept while a job runs."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Literal

from distgp.cluster import runtime
from distgp.cluster.pool import Executor
from distgp.io.location import Location
from distgp.log import logger
from distgp.sampling.graph import Graph, LocalGraph
from distgp.store.manifest import Manifest
from distgp.store.reader import Store

Placement = Literal["auto", "local", "sharded", "sharded-features"]


def _size(count: float) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:,.1f} MB"


def choose(manifest: Manifest, memories: Sequence[float]) -> tuple[Placement, str]:
    """The placement for hosts with this much memory each, and the reason.

    What every host holds may fill half of the smallest one. The rest is for embeddings, batches and any shards.
    """
    whole, memory = manifest.decoded_bytes, min(memories)
    edges = whole - manifest.nodes * manifest.node_features.width * (2 if manifest.dtype == "float16" else 4)
    sizes = f"the store takes {_size(whole)}, and {'the smallest' if memories[1:] else 'this'} host has {_size(memory)}"
    if whole <= memory / 2:
        return "local", sizes
    if len(memories) == 1:
        return "local", f"{sizes}, so it may be paged from disk; with more hosts it would be sharded"
    if edges + (whole - edges) / len(memories) <= memory / 2:
        return "sharded-features", f"{sizes}; every host keeps the {_size(edges)} of edges"
    return "sharded", sizes


@contextmanager
def open_graph(store: Store, placement: Placement, pool: Executor, scratch: Location) -> Iterator[Graph]:
    """The store as a `Graph` that the pool's workers can use. Shards keep derived arrays in `scratch`."""
    pool.check_readable(store.location / Manifest.FILE)
    if placement == "auto":
        placement, reason = choose(store.manifest, runtime.memories())
        logger.info(f"Placement is {placement}: {reason}.")
    if placement == "local":
        yield LocalGraph(store, pool.device)
        return
    with runtime.connect(None):  # with one worker, Ray may not be running yet
        from distgp.cluster.hosts import check_shared
        from distgp.cluster.remote import ShardedGraph
        from distgp.cluster.shard_client import open_fleet

        check_shared(scratch)
        derived = scratch / "derived"
        with open_fleet(store, derived) as fleet:
            logger.info(f"Shard actors for {store.location}: {len(fleet.actors)}.")
            yield ShardedGraph(store, fleet, derived, pool, local_edges=placement == "sharded-features")
