"""Decide where a store's edges and features are kept while a job runs."""

from collections.abc import Sequence

from distgp.formats.manifest import Manifest
from distgp.settings import Placement

#: The share of the smallest host's memory that a store may fill. The rest is for embeddings, batches and shards.
MEMORY_SHARE = 0.5


def _size(count: float) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:,.1f} MB"


def choose(manifest: Manifest, memories: Sequence[float]) -> tuple[Placement, str]:
    """The placement for hosts with this much memory each, and the reason."""
    room = MEMORY_SHARE * min(memories)
    edge_bytes = manifest.decoded_bytes - manifest.feature_bytes
    host = "this host" if len(memories) == 1 else "the smallest host"
    sizes = f"the store takes {_size(manifest.decoded_bytes)}, and {host} has {_size(min(memories))}"
    if manifest.decoded_bytes <= room:
        return "local", sizes
    if len(memories) == 1:
        return "local", f"{sizes}, so it may be paged from disk; with more hosts it would be sharded"
    if edge_bytes + manifest.feature_bytes / len(memories) <= room:
        return "sharded-features", f"{sizes}; every host keeps the {_size(edge_bytes)} of edges"
    return "sharded", sizes
