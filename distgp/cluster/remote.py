"""The two seams, served by shard actors."""

from collections.abc import Callable
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from distgp.cluster.pool import Executor, may_fan_out
from distgp.cluster.shard import Edges, save_piece, saved_pieces
from distgp.cluster.shard_client import ShardClient
from distgp.io.location import Location
from distgp.sampling.graph import Compute, Graph
from distgp.sampling.segments import ranges, to_ptr
from distgp.sampling.topology import ALL, CsrGraphStore, GraphStore, Neighbours, check_ids
from distgp.store.cache import cached_array
from distgp.store.decode import decode_csr
from distgp.store.feature_store import FeatureStore
from distgp.store.reader import Store


def _distinct(ids: Tensor, nodes: int) -> tuple[np.ndarray, Tensor | None]:
    """The distinct ids in ascending order, and where each of `ids` is among them, unless they came like that."""
    check_ids(ids, 0, nodes)
    given = ids.numpy()
    if (given[1:] > given[:-1]).all():
        return given, None
    distinct, index = np.unique(given, return_inverse=True)
    return distinct, torch.from_numpy(index)


def _joined(answers: list[Edges], rows: Tensor | None) -> Neighbours:
    """The shards' answers end to end, or the given `rows` of that."""
    counts, col, weight, attr = (
        None if arrays[0] is None else torch.from_numpy(np.concatenate(arrays)) for arrays in zip(*answers, strict=True)
    )
    assert counts is not None and col is not None
    counts = counts.long()
    if rows is not None:
        starts, counts = to_ptr(counts).index_select(0, rows), counts.index_select(0, rows)
        edges = ranges(starts, counts)
        col = col.index_select(0, edges)
        weight, attr = (None if values is None else values.index_select(0, edges) for values in (weight, attr))
    return Neighbours(to_ptr(counts), col.long(), weight, attr)


class ShardedGraphStore(GraphStore):
    """The edges stay with the shards. Twelve bytes per node are copied to the host cache."""

    def __init__(self, fleet: ShardClient, store: Store) -> None:
        self.fleet = fleet

        def copied(name: str, dtype: type) -> Tensor:
            def stretches() -> list[np.ndarray]:
                return fleet.ask("per_node", ((shard, (name,)) for shard in range(len(fleet.actors))))

            manifest = store.manifest
            return torch.from_numpy(cached_array(manifest.fingerprint, name, (manifest.nodes,), dtype, stretches))

        self.degree = copied("degree", fleet.id_type)
        self.strength, self.loop = copied("strength", np.float32), copied("loop", np.float32)

    def neighbours(self, nodes: Tensor, fanout: int = ALL, key: int = 0, keyed: bool = True) -> Neighbours:
        distinct, index = _distinct(nodes, len(self.degree))
        return _joined(self.fleet.ask_owners("neighbours", (int(fanout), int(key), keyed), distinct), index)

    def has_edges(self, src: Tensor, dst: Tensor) -> Tensor:
        check_ids(dst, 0, len(self.degree))
        sources, targets = (ids.numpy().astype(self.fleet.id_type) for ids in (src, dst))
        owners = self.fleet.owners(targets)
        shares = {shard: owners == shard for shard in np.unique(owners).tolist()}
        answers = self.fleet.ask("has_edges", ((shard, (sources[own], targets[own])) for shard, own in shares.items()))
        linked = np.zeros(len(targets), bool)
        for own, answer in zip(shares.values(), answers, strict=True):
            linked[own] = answer
        return torch.from_numpy(linked)

    def induce(self, nodes: Tensor, groups: Tensor) -> Neighbours:
        check_ids(nodes, 0, len(self.degree))
        request = nodes.numpy().astype(self.fleet.id_type), groups.numpy()
        shards, answer = np.unique(self.fleet.owners(request[0]), return_inverse=True)
        answers = self.fleet.ask("induce", ((shard, request) for shard in shards.tolist() or [0]))
        return _joined(answers, torch.from_numpy(answer * len(nodes) + np.arange(len(nodes))))


class ShardedFeatureStore(FeatureStore):
    """The features, or the derived array `name`."""

    def __init__(self, graph: "ShardedGraph", key: str, width: int, name: str | None = None) -> None:
        self.graph, self.key, self.width, self.name = graph, key, width, name

    def take(self, ids: Tensor) -> Tensor:
        nodes, index = _distinct(ids.cpu(), self.graph.nodes)
        rows = self.graph.hot_rows(self).take(nodes, self._fetch)
        return (rows if index is None else rows.index_select(0, index)).to(ids.device)

    def _fetch(self, nodes: np.ndarray) -> list[np.ndarray]:
        return self.graph.fleet.ask_owners("rows", (self.name, self.width), nodes)


class HotRows:
    """Keeps the rows of the `size` nodes of lowest `rank`, each from the first time that it is fetched."""

    def __init__(self, rank: np.ndarray, size: int, width: int) -> None:
        self.rank, self.size = rank, size
        self.table = torch.empty(size + 1, width)
        self.held = np.zeros(size + 1, bool)  # the last slot stands for all other nodes, and is never held

    def take(self, nodes: np.ndarray, fetch: Callable[[np.ndarray], list[np.ndarray]]) -> Tensor:
        """The rows of distinct `nodes`. `fetch` gives those that are missing, in blocks."""
        slots = np.minimum(self.rank.take(nodes), self.size, dtype=np.int64)
        missing = np.flatnonzero(~self.held.take(slots))
        fresh = missing[slots[missing] < self.size]
        rows = self.table.index_select(0, torch.from_numpy(slots))
        for block in fetch(nodes[missing]) if len(missing) else ():
            rows.numpy()[missing[: len(block)]] = block
            missing = missing[len(block) :]
        self.table.numpy()[slots[fresh]] = rows.numpy()[fresh]
        self.held[slots[fresh]] = True
        return rows


class ShardedGraph(Graph):
    """Features and derived arrays are served by shards, and so are the edges unless `local_edges` is set."""

    remote = True
    #: Each process caches the rows of this share of the nodes, those of highest degree, ...
    CACHE_SHARE = 0.2
    #: ... up to this size, for each of the arrays that it has used last.
    CACHE_BYTES = 128 << 20
    CACHED_ARRAYS = 3
    #: Spans that one task computes and publishes as one file.
    PIECE_SPANS = 8

    def __init__(self, store: Store, fleet: ShardClient, derived: Location, pool: Executor, local_edges: bool) -> None:
        super().__init__(store)
        self.fleet, self.derived, self.pool, self.local_edges = fleet, derived, pool, local_edges
        self._hot: dict[str, HotRows] = {}

    def __reduce__(self) -> tuple:
        return ShardedGraph, (self.store, self.fleet, self.derived, self.pool, self.local_edges)

    @cached_property
    def topology(self) -> GraphStore:
        return CsrGraphStore(decode_csr(self.store)) if self.local_edges else ShardedGraphStore(self.fleet, self.store)

    @cached_property
    def features(self) -> FeatureStore:
        return ShardedFeatureStore(self, self.manifest.fingerprint, self.manifest.node_features.width)

    @cached_property
    def _rank(self) -> np.ndarray:
        """Each node's place in the order of falling degree: sampling meets a node in proportion to its degree."""

        def places() -> list[np.ndarray]:
            rank = np.empty(self.nodes, self.fleet.id_type)
            rank[np.argsort(-self.topology.degree.numpy(), kind="stable")] = np.arange(self.nodes)
            return [rank]

        return cached_array(self.manifest.fingerprint, "rank", (self.nodes,), self.fleet.id_type, places)

    def hot_rows(self, rows: FeatureStore) -> HotRows:
        size = min(int(self.CACHE_SHARE * self.nodes), self.CACHE_BYTES // (4 * rows.width))
        known = self._hot.pop(rows.key, None)
        hot = self._hot[rows.key] = known or HotRows(self._rank, size, rows.width)
        if len(self._hot) > self.CACHED_ARRAYS:
            del self._hot[next(iter(self._hot))]
        return hot

    def _derive(self, key: str, width: int, compute: Compute) -> FeatureStore:
        """Compute the pieces that shared storage lacks. A shard copies its own from there when first asked for them."""
        name = f"{key}-{self.pool.device}"
        spans, saved = list(self.spans(width)), set(saved_pieces(self.derived / name))
        pieces = (spans[first : first + self.PIECE_SPANS] for first in range(0, len(spans), self.PIECE_SPANS))
        missing = [piece for piece in pieces if (piece[0][0], piece[-1][1]) not in saved]
        pool = self.pool if len(missing) > 1 and self.pool.workers > 1 and may_fan_out() else Executor()
        list(pool.map(_publish, (self, compute, self.derived / name), missing))
        return ShardedFeatureStore(self, key, width, name)


@torch.no_grad()
def _publish(job: tuple[Graph, Compute, Location], spans: list[tuple[int, int]]) -> None:
    graph, compute, folder = job
    save_piece(folder, spans[0][0], torch.cat([compute(graph, *span).float().cpu() for span in spans]).numpy())
