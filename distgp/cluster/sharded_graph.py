"""A graph whose edges, features and histories are served by shard actors, and the client that calls those."""

import itertools
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any, TypeVar

import numpy as np
import torch
from cachetools import LRUCache
from greenlet import getcurrent, greenlet
from torch import Tensor

from distgp.cluster import hosts
from distgp.cluster.shard import Edges, Request, Shard, balanced_runs, id_type, save_piece, saved_pieces
from distgp.cluster.worker import Watchdog, fetch, start_actors
from distgp.executor import Executor
from distgp.io.location import Location
from distgp.log import logger
from distgp.sampling.backends import CsrGraphStore
from distgp.sampling.gpu import prefetch
from distgp.sampling.graph import Compute, Graph, Prepare
from distgp.store.cache import CODE_VERSION, cached_array
from distgp.store.decode import decode_csr, decode_undirected
from distgp.store.feature_store import FeatureStore, FlatFeatures
from distgp.store.graph_store import GraphStore, HopInput, Neighbours, check_ids, concat_ranges, to_ptr
from distgp.store.history import CachedHistory, History, HistoryStore
from distgp.store.reader import Store

T = TypeVar("T")

#: One Python process cannot keep many cores busy, so a host gets one shard for this many of its CPUs.
CPUS_PER_SHARD = 8
#: How often one shard may be started again. It lives as long as the job, so it gets more attempts than a task.
RESTARTS = 10

#: The number of steps whose requests share one actor call. Ray takes a millisecond or two for each call.
STEPS_PER_CALL = 16
#: Fewer steps share a call if they would fetch more than this, beside which the cost of a call is small.
BYTES_PER_WINDOW = 128 << 20
#: Each process caches rows of the `CACHED_ARRAYS` arrays that it has used last. They are the rows of the `CACHE_SHARE`
#: of nodes with the highest degree, which sampling meets most often, up to `CACHE_BYTES` for each array.
CACHE_SHARE, CACHE_BYTES, CACHED_ARRAYS = 0.2, 128 << 20, 3
#: The number of spans that one task computes and publishes as one file.
PIECE_SPANS = 8


class ShardClient:
    """Sends requests to a store's shard actors, in few calls.

    Shard s owns the nodes from `bounds[s]` up to `bounds[s + 1]`, and finds derived arrays in `derived`.
    """

    def __init__(self, actors: list[Any], bounds: np.ndarray, derived: Location) -> None:
        self.actors = actors
        self.bounds = bounds
        self.derived = derived
        self.id_type = id_type(int(bounds[-1]))
        #: This process's actor calls so far, and the bytes of their answers.
        self.calls = 0
        self.received = 0

    def owners(self, nodes: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.bounds[1:], nodes, side="right")

    def ask(self, requests: list[Request]) -> list[Any]:
        """Return the answers to the requests, in order. Inside `in_lockstep`, they travel with those of other steps."""
        step: Any = getcurrent()
        if getattr(step, "client", None) is self:
            return step.parent.switch(requests)
        return self._send(requests)

    def ask_owners(self, method: str, arguments: tuple, nodes: np.ndarray) -> list[Any]:
        """Call `method(*arguments, own_nodes)` on each shard that owns some of the ascending `nodes`.

        Without any nodes the first shard is asked, so that there is always an answer.
        """
        shares = np.split(nodes.astype(self.id_type), np.searchsorted(nodes, self.bounds[1:-1]))
        owners = [shard for shard, share in enumerate(shares) if len(share)] or [0]
        return self.ask([Request(shard, method, (*arguments, shares[shard])) for shard in owners])

    def in_lockstep(self, calls: Sequence[Callable[[], T]]) -> list[T]:
        """Run calls that each sample one step's batch, and let them share their actor calls. Return their results.

        Each runs as a coroutine, so that ordinary sampling code pauses where it asks the shards. Once all have paused,
        their requests are sent together. They run one at a time, and each gets the answers that it would get alone.
        """
        steps: list[Any] = [greenlet(call) for call in calls]
        for step in steps:
            step.client = self
        latest = {step: step.switch() for step in steps}  # a paused step's requests, or a finished one's result
        while paused := [step for step in steps if not step.dead]:
            answers = iter(self._send([request for step in paused for request in latest[step]]))
            for step in paused:
                latest[step] = step.switch([next(answers) for _ in latest[step]])
        return list(latest.values())

    def _send(self, requests: list[Request]) -> list[Any]:
        """Make one call to each shard concerned, all at the same time, and return the answers in order."""
        by_shard: dict[int, list[Request]] = {}
        for request in requests:
            by_shard.setdefault(request.shard, []).append(request)
        references = [self.actors[shard].call.remote("answer", own) for shard, own in by_shard.items()]
        replies = dict(zip(by_shard, map(iter, fetch(references, "a shard actor")), strict=True))
        answers = [next(replies[request.shard]) for request in requests]
        self.calls += len(references)
        self.received += sum(map(_bytes, answers))
        return answers


def _bytes(answer: np.ndarray | tuple) -> int:
    arrays = answer if isinstance(answer, tuple) else [answer]
    return sum(array.nbytes for array in arrays if array is not None)


@contextmanager
def start_shards(store: Store, scratch: Location, watchdog: Watchdog) -> Iterator[ShardClient]:
    """Start shards on every host that has CPUs. There are at least two, so that no process maps the whole store."""
    hosts.check_shared(scratch)
    derived = scratch / f"derived-{CODE_VERSION}"  # a job may be resumed after an upgrade
    places = hosts.actor_options(lambda host: max(1, int(host["Resources"]["CPU"]) // CPUS_PER_SHARD))
    runs = balanced_runs(store.manifest, max(len(places), 2))
    factories = [partial(Shard, store, parts, derived) for parts in runs]
    options = [place | {"max_restarts": RESTARTS} for place in places]
    with start_actors(watchdog, "Shard actor", factories, options) as actors:
        logger.info(f"Shard actors for {store.location}: {len(actors)}.")
        yield ShardClient(actors, store.bounds[[0, *(parts.stop for parts in runs)]], derived)


def _distinct(ids: Tensor, nodes: int) -> tuple[np.ndarray, Tensor | None]:
    """Return the distinct ids in ascending order, and the position of each of `ids` among them.

    The positions are None if the ids were already distinct and ascending.
    """
    check_ids(ids, 0, nodes)
    given = ids.numpy()
    if (given[1:] > given[:-1]).all():
        return given, None
    distinct, index = np.unique(given, return_inverse=True)
    return distinct, torch.from_numpy(index)


def _joined(answers: list[Edges], rows: Tensor | None) -> Neighbours:
    """Join the shards' answers end to end, and return the given `rows` of that, or all of it."""
    counts, col, weight, attr = (
        None if arrays[0] is None else torch.from_numpy(np.concatenate(arrays)) for arrays in zip(*answers, strict=True)
    )
    assert counts is not None and col is not None
    found = Neighbours(to_ptr(counts), col.long(), weight, attr)
    return found if rows is None else found.of_rows(rows)


class ShardedGraphStore(GraphStore):
    """Edges that stay with the shards. Only twelve bytes for each node are copied to the host cache."""

    def __init__(self, shards: ShardClient, store: Store, both_ways: bool = False) -> None:
        def copied(name: str, dtype: type) -> Tensor:
            requests = [Request(shard, "per_node", (both_ways, name)) for shard in range(len(shards.actors))]
            shape = (store.manifest.nodes,)
            entry = f"{name}-undirected" if both_ways else name
            array = cached_array(store.manifest.fingerprint, entry, shape, dtype, lambda: shards.ask(requests))
            return torch.from_numpy(array)

        self.shards = shards
        self._both_ways = both_ways
        self.degree = copied("degree", shards.id_type)
        self.strength = copied("strength", np.float32)
        self.loop = copied("loop", np.float32)

    def sample(self, hop: HopInput) -> Neighbours:
        distinct, index = _distinct(hop.nodes, len(self.degree))
        arguments = (self._both_ways, int(hop.fanout), int(hop.key), hop.backend)
        return _joined(self.shards.ask_owners("sample", arguments, distinct), index)

    def has_edges(self, src: Tensor, dst: Tensor) -> Tensor:
        check_ids(dst, 0, len(self.degree))
        pairs = torch.stack([src, dst]).numpy().astype(self.shards.id_type)
        owners = self.shards.owners(pairs[1])
        masks = {shard: owners == shard for shard in np.unique(owners).tolist()}
        requests = [Request(shard, "has_edges", (self._both_ways, *pairs[:, mask])) for shard, mask in masks.items()]
        answers = self.shards.ask(requests)
        linked = np.zeros(len(dst), bool)
        for mask, answer in zip(masks.values(), answers, strict=True):
            linked[mask] = answer
        return torch.from_numpy(linked)

    def induce(self, nodes: Tensor, groups: Tensor) -> Neighbours:
        check_ids(nodes, 0, len(self.degree))
        arguments = (self._both_ways, nodes.numpy().astype(self.shards.id_type), groups.numpy())
        owners, answer_of_node = np.unique(self.shards.owners(nodes.numpy()), return_inverse=True)
        answers = self.shards.ask([Request(shard, "induce", arguments) for shard in owners.tolist() or [0]])
        return _joined(answers, torch.from_numpy(answer_of_node * len(nodes) + np.arange(len(nodes))))


class ShardedHistory(HistoryStore):
    def __init__(self, shards: ShardClient) -> None:
        self.shards = shards

    def up_to(self, nodes: np.ndarray, times: np.ndarray, edge_type: int, limit: int) -> History:
        owners = self.shards.owners(nodes)
        requests = [
            Request(shard, "history", (nodes[owners == shard], times[owners == shard], edge_type, limit))
            for shard in np.unique(owners).tolist() or [0]
        ]
        _, src, time, weight, values, count = map(np.concatenate, zip(*self.shards.ask(requests), strict=True))
        sizes = torch.from_numpy(count.clip(max=limit))
        place = owners.argsort(kind="stable").argsort()
        links = concat_ranges(to_ptr(sizes)[place], sizes[place]).numpy()
        return History(
            to_ptr(sizes[place]).numpy(), src[links], time[links], weight[links], values[links], count[place]
        )


class ShardedFeatureStore(FeatureStore):
    """An array that the shards serve: the derived array `name`, or without a name the features."""

    def __init__(
        self, graph: "ShardedGraph", fingerprint: str, width: int, name: str | None = None, dtype: str = "float32"
    ) -> None:
        super().__init__(fingerprint, width)
        self.graph = graph
        self.name = name
        self.dtype = dtype

    def take(self, ids: Tensor) -> Tensor:
        nodes, index = _distinct(ids.cpu(), self.graph.nodes)
        rows = self.graph.row_cache(self).take(nodes, self._fetch)
        return (rows if index is None else rows.index_select(0, index)).to(ids.device)

    def _fetch(self, nodes: np.ndarray) -> list[np.ndarray]:
        return self.graph.shards.ask_owners("rows", (self.name, self.width, self.dtype), nodes)


class RowCache:
    """Keeps the rows of the `size` nodes of lowest `rank`, each from the first time that it is fetched."""

    def __init__(self, rank: np.ndarray, size: int, width: int) -> None:
        self.rank = rank
        self.size = size
        self.table = torch.empty(size + 1, width)
        self.held = np.zeros(size + 1, bool)  # the last slot stands for all other nodes, and is never held

    def take(self, nodes: np.ndarray, fetch: Callable[[np.ndarray], list[np.ndarray]]) -> Tensor:
        """Return the rows of distinct `nodes`. `fetch` returns those that are not cached, in blocks."""
        slots = np.minimum(self.rank.take(nodes), self.size, dtype=np.int64)
        missing = np.flatnonzero(~self.held.take(slots))
        fresh = missing[slots[missing] < self.size]
        blocks = fetch(nodes[missing]) if len(missing) else []
        rows = self.table.index_select(0, torch.from_numpy(slots))
        for block in blocks:
            rows.numpy()[missing[: len(block)]] = block
            missing = missing[len(block) :]
        self.table.numpy()[slots[fresh]] = rows.numpy()[fresh]
        self.held[slots[fresh]] = True
        return rows


class ShardedGraph(Graph):
    """A graph whose features and derived arrays are served by shards, as are its edges unless `local_edges` is set."""

    remote = True

    def __init__(self, store: Store, shards: ShardClient, executor: Executor, local_edges: bool) -> None:
        super().__init__(store, executor.gpu_share)
        self.shards = shards
        self.executor = executor
        self.local_edges = local_edges
        self._caches: LRUCache[str, RowCache] = LRUCache(CACHED_ARRAYS)
        self._ranks: np.ndarray | None = None

    def __reduce__(self) -> tuple:
        return ShardedGraph, (self.store, self.shards, self.executor, self.local_edges)

    @cached_property
    def topology(self) -> GraphStore:
        if self.local_edges:
            return CsrGraphStore(decode_csr(self.store))
        return ShardedGraphStore(self.shards, self.store)

    @cached_property
    def undirected(self) -> GraphStore:
        if not self.manifest.directed:
            return self.topology
        if self.local_edges:
            return CsrGraphStore(decode_undirected(self.store))
        return ShardedGraphStore(self.shards, self.store, both_ways=True)

    @cached_property
    def features(self) -> FeatureStore:
        if self.manifest.tables:
            return FlatFeatures(self.manifest, self.columns)
        return ShardedFeatureStore(self, self.manifest.fingerprint, self.manifest.node_features.width)

    @cached_property
    def history(self) -> HistoryStore:
        return CachedHistory(self.store) if self.local_edges else ShardedHistory(self.shards)

    def _table_columns(self, node_type: int, nodes: np.ndarray) -> np.ndarray:
        distinct, index = np.unique(nodes, return_inverse=True)
        return np.concatenate(self.shards.ask_owners("columns", (node_type,), distinct))[index]

    def stream(self, calls: Iterator[Callable[[], T]], device: torch.device) -> Generator[T, None, None]:
        def windows() -> Iterator[list[T]]:
            size = 1  # the first step shows how much a step fetches
            while window := list(itertools.islice(calls, size)):
                before = self.shards.received
                with torch.no_grad():  # around them all, or the first to finish would switch gradients back on
                    batches = self.shards.in_lockstep(window)
                bytes_per_step = (self.shards.received - before) // len(window) + 1
                size = max(1, min(STEPS_PER_CALL, BYTES_PER_WINDOW // bytes_per_step))
                yield batches

        self._load_ranks()  # now, because a paused step must not hold a lock of the host cache
        return prefetch(windows(), 1, device)

    def _load_ranks(self) -> np.ndarray:
        """Return each node's place in the order of falling degree, by which its row is cached or not.

        The first call opens `topology`, and may write both to the host cache.
        """
        degree = self.topology.degree

        def places() -> list[np.ndarray]:
            rank = np.empty(self.nodes, self.shards.id_type)
            rank[np.argsort(-degree.numpy(), kind="stable")] = np.arange(self.nodes)
            return [rank]

        if self._ranks is None:
            self._ranks = cached_array(self.manifest.fingerprint, "rank", (self.nodes,), self.shards.id_type, places)
        return self._ranks

    def row_cache(self, rows: FeatureStore) -> RowCache:
        """Return this process's cache of the array's rows."""
        if rows.fingerprint not in self._caches:
            size = min(int(CACHE_SHARE * self.nodes), CACHE_BYTES // (4 * rows.width))
            self._caches[rows.fingerprint] = RowCache(self._load_ranks(), size, rows.width)
        return self._caches[rows.fingerprint]

    def _name(self, fingerprint: str) -> str:
        return f"{fingerprint}-{self.executor.device}"

    def _derive(self, fingerprint: str, width: int, prepare: Prepare, dtype: str) -> FeatureStore:
        """Compute the pieces that shared storage lacks. A shard copies its own from there when first asked for them."""
        name = self._name(fingerprint)
        folder = self.shards.derived / name
        spans = list(self.spans(width))
        saved = set(saved_pieces(folder))
        pieces = [spans[first : first + PIECE_SPANS] for first in range(0, len(spans), PIECE_SPANS)]
        missing = [piece for piece in pieces if (piece[0][0], piece[-1][1]) not in saved]
        if missing:
            executor = self.executor if len(missing) > 1 else Executor()
            with prepare() as compute:
                list(executor.map(_publish, (self, compute, folder, dtype), missing))
        return ShardedFeatureStore(self, fingerprint, width, name, dtype)

    def _discard(self, fingerprint: str) -> None:
        name = self._name(fingerprint)
        self.shards.ask([Request(shard, "discard", (name,)) for shard in range(len(self.shards.actors))])
        (self.shards.derived / name).delete()
        self._caches.pop(fingerprint, None)


@torch.no_grad()
def _publish(job: tuple[Graph, Compute, Location, str], spans: list[tuple[int, int]]) -> None:
    graph, compute, folder, dtype = job
    rows = torch.cat([compute(graph, *span).cpu() for span in spans])
    save_piece(folder, spans[0][0], rows.numpy().astype(dtype, copy=False))
