"""A graph whose passes over the edges are divided among the members of a group.

The code that describes arrays and fits statistics runs once, in the driver, on a `DividedGraph`. Every function that it
gives to that graph is sent to all members. There the graph and its arrays arrive as the member's own `GraphPart` and
its rows of them.
"""

import io
import pickle
import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property, partial
from operator import attrgetter
from typing import Any, NoReturn

import numpy as np
import torch
from ray.cloudpickle import CloudPickler
from torch import Tensor

from distgp.cluster import hosts
from distgp.cluster.group import Group, MemberLost
from distgp.cluster.member import Member
from distgp.cluster.shard import balanced_runs
from distgp.executor import R
from distgp.log import logger
from distgp.ops import pagerank
from distgp.pretraining.collectives import World
from distgp.sampling.batches import to_device
from distgp.sampling.graph import DERIVED_WIDTH, Compute, Graph, Prepare
from distgp.sampling.part import GraphPart
from distgp.store.feature_store import FeatureStore
from distgp.store.graph_store import GraphStore, HopInput, Neighbours
from distgp.store.reader import Store

#: An owner may need every row of the array that a pass reads. All such copies on one host may take this share of its
#: memory. Beyond that, there are fewer owners, with more threads each.
MEMORY_SHARE = 0.25


class DividedGraph(Graph):
    """The driver's view of a graph that the members of a group hold. It derives arrays there, and reads some rows.

    If a member is lost, the group starts again, takes up the arrays that it has left in the host caches, and repeats
    only the pass that was under way.

    Args:
        store: The whole store.
        group: The members.
        cores: How many cores the members without a GPU share.
    """

    remote = is_divided = True

    def __init__(self, store: Store, group: Group, cores: int) -> None:
        super().__init__(store)
        self._group = group
        self._cores = cores
        self._job = uuid.uuid4().hex
        self._open_parts()

    def _open_parts(self) -> None:
        size = self._group.size
        runs, threads = balanced_runs(self.manifest, size), max(1, self._cores // size)
        if not all(self._group.call(partial(_open_part, self.store, runs, threads, self._job, list(self._derived)))):
            raise _ArraysLost

    def __reduce__(self) -> NoReturn:
        raise TypeError("a divided graph can be sent only to the members of its group")

    def by_owner(self, function: Callable[[Any], R]) -> list[R]:
        stream = io.BytesIO()
        _Packer(stream).dump(function)
        while True:
            try:
                return self._group.call(partial(_on_part, stream.getvalue()))
            except MemberLost as lost:
                self._group.recover(lost)
                self._open_parts()

    @cached_property
    def topology(self) -> GraphStore:
        return _DividedEdges(self, attrgetter("topology"))

    @cached_property
    def undirected(self) -> GraphStore:
        return _DividedEdges(self, attrgetter("undirected")) if self.manifest.directed else self.topology

    @cached_property
    def features(self) -> FeatureStore:
        return _DividedRows(self, self.manifest.fingerprint, self.manifest.node_features.width)

    def _derive(self, fingerprint: str, width: int, prepare: Prepare, dtype: str) -> FeatureStore:
        with prepare() as compute:
            self.by_owner(lambda part: part.hold(fingerprint, width, compute, dtype))
        return _DividedRows(self, fingerprint, width)

    def temporary(self, recipe: object, width: int, compute: Compute, rough: bool = False) -> FeatureStore:
        self.by_owner(lambda part: part.temporary(recipe, width, compute, rough).width)
        fingerprint = self.fingerprint_of(recipe)
        self._derived[fingerprint] = _DividedRows(self, fingerprint, width)
        return self._derived[fingerprint]

    def _discard(self, fingerprint: str) -> None:
        self.by_owner(lambda part: part.forget(fingerprint))


class _ArraysLost(Exception):
    """The members of a restarted group lack some rows, because those were on a GPU or on a host that has gone."""


def _own(part: GraphPart, nodes: Tensor) -> Tensor:
    return nodes[(nodes >= part.own_nodes.start) & (nodes < part.own_nodes.stop)]


class _DividedRows(FeatureStore):
    def __init__(self, graph: DividedGraph, fingerprint: str, width: int) -> None:
        super().__init__(fingerprint, width)
        self._graph = graph

    def take(self, ids: Tensor) -> Tensor:
        if not len(ids):
            return torch.zeros(0, self.width)
        nodes, index = ids.unique(return_inverse=True)
        blocks = self._graph.by_owner(lambda part: self.take(_own(part, nodes)).cpu().numpy())
        return torch.from_numpy(np.concatenate(blocks)).index_select(0, index)


class _DividedEdges(GraphStore):
    def __init__(self, graph: DividedGraph, edges_of: Callable[[GraphPart], GraphStore]) -> None:
        def per_node(name: str) -> Tensor:
            def own(part: GraphPart) -> Tensor:
                return getattr(edges_of(part), name)[part.own_nodes.start : part.own_nodes.stop].cpu().clone()

            return torch.cat(graph.by_owner(own))

        self._graph = graph
        self._edges_of = edges_of
        self.degree, self.strength, self.loop = map(per_node, ("degree", "strength", "loop"))

    def sample(self, hop: HopInput) -> Neighbours:
        nodes, index = hop.nodes.unique(return_inverse=True)
        edges_of = self._edges_of

        def own(part: GraphPart) -> Neighbours:
            return to_device(edges_of(part).neighbours(_own(part, nodes), hop.fanout, hop.key), torch.device("cpu"))

        return Neighbours.concatenate(self._graph.by_owner(own)).of_rows(index)

    def has_edges(self, src: Tensor, dst: Tensor) -> Tensor:
        edges_of = self._edges_of
        return torch.stack(self._graph.by_owner(lambda part: edges_of(part).has_edges(src, dst).cpu())).any(0)


class _Packer(CloudPickler):
    """Pickles a function for the members. Its tensors arrive on their devices, and its graph and arrays as theirs."""

    def persistent_id(self, value: object) -> tuple | None:
        if isinstance(value, DividedGraph):
            return ("graph",)
        if isinstance(value, _DividedRows):
            return "rows", value.fingerprint
        if isinstance(value, torch.device):
            return ("device",)
        return ("tensor", value.detach().numpy()) if type(value) is Tensor else None


class _Unpacker(pickle.Unpickler):
    def __init__(self, content: bytes, part: GraphPart) -> None:
        super().__init__(io.BytesIO(content))
        self._part = part

    def persistent_load(self, reference: tuple) -> object:
        part = self._part
        match reference:
            case ("rows", fingerprint):
                return part.array(fingerprint)
            case ("tensor", values):
                return torch.tensor(values, device=part.device)
        return part if reference == ("graph",) else part.device


@torch.no_grad()
def _on_part(content: bytes, member: Member) -> Any:
    assert member.part is not None
    result = _Unpacker(content, member.part).load()(member.part)
    member.part.gathered.clear()
    return result


def owners_of(graph: Graph, workers: int, on_gpus: bool) -> tuple[int, bool]:
    """Return among how many processes to divide the graph, and whether each gets a GPU.

    A sharded graph is divided among all hosts, on their CPUs unless the workers' GPUs are enough for that.
    """
    manifest = graph.manifest
    if manifest.edges <= pagerank.IN_MEMORY_EDGES:
        return 1, on_gpus
    working = hosts.working()
    owners = min(workers, hosts.gpu_count()) if on_gpus else workers
    if graph.remote and len(working) > 1:
        on_gpus = on_gpus and owners == hosts.gpu_count() and all(host["Resources"].get("GPU") for host in working)
        owners = max(owners, len(working))
    if not on_gpus:
        memory = min(host["Resources"].get("memory", 0) for host in working)
        per_host = int(MEMORY_SHARE * memory / (4 * DERIVED_WIDTH * manifest.nodes))
        owners = min(owners, len(working) * max(1, per_host))
    return min(owners, sum(part.nodes > 0 for part in manifest.parts)), on_gpus


def _open_part(store: Store, runs: Sequence[range], threads: int, job: str, arrays: list[str], member: Member) -> bool:
    """Give the member its part of the store, and return whether it has found its rows of the job's `arrays`."""
    if member.device == "cpu":
        torch.set_num_threads(threads)
    if member.part is None or member.part.manifest.fingerprint != store.manifest.fingerprint:
        member.part = None  # first, so that it never holds two
        member.part = GraphPart(store, runs, World(member.rank.index, member.rank.size), member.device)
    return member.part.take_up(job, arrays)


def _free_arrays(member: Member) -> int:
    """Free the member's arrays, and return the bytes that it has received from the others since the last call."""
    assert member.part is not None
    if member.device == "cpu":
        torch.set_num_threads(1)
    member.part.clear()
    received, member.part.peers.received = member.part.peers.received, 0
    return received


def run_divided(work: Callable[[Graph], R], store: Store, cores: int, group: Group) -> R:
    """Return `work(graph)` for the store, divided among the group. Members without a GPU share this many cores."""
    while True:
        with suppress(_ArraysLost):  # The work then starts again, from what it has saved.
            result = work(DividedGraph(store, group, cores))
            break
        group.call(_free_arrays)
    if megabytes := round(sum(group.call(_free_arrays)) / 1e6, 1):
        logger.info(f"{group.size} workers shared the passes over the edges, and exchanged {megabytes:,.1f} MB.")
    return result
