"""A graph as one worker of a group sees it. The worker owns a run of parts, and computes only their rows.

Node ids stay those of the whole graph. The *boundary* of a worker is the other workers' nodes that its edges come from.
Their rows are exchanged when a pass first reads an array along edges, so all workers must make the same passes in the
same order.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from distgp.sampling.backends import CsrGraphStore
from distgp.sampling.graph import Compute, Graph, LocalGraph, Prepare
from distgp.store.cache import remove, remove_unmapped
from distgp.store.decode import CsrArrays, FeatureArray, decode_csr, decode_undirected
from distgp.store.feature_store import FeatureStore
from distgp.store.graph_store import GraphStore, check_ids
from distgp.store.reader import Store
from distgp.store.saved import SavedArray
from distgp.store.scratch import empty_table

#: A worker that needs this share of the others' rows takes them all, which spares it a look-up for every edge.
DENSE_SHARE = 0.75


class Peers(Protocol):
    """The workers of a group, as one of them sees them."""

    rank: int
    size: int
    received: int

    def reduce_(self, values: Tensor) -> Tensor: ...

    def exchange(self, outgoing: Callable[[int], Tensor], incoming: Sequence[Tensor]) -> None: ...


class Boundary:
    """The rows that a worker needs from each of the others, and those that each needs from it.

    Args:
        needed: A [nodes] mask of the nodes whose rows this worker reads, including its own.
        bounds: The first node of each worker, and finally the number of nodes.
        peers: The workers.
    """

    def __init__(self, needed: Tensor, bounds: Sequence[int], peers: Peers) -> None:
        self._peers = peers
        own = bounds[peers.rank + 1] - bounds[peers.rank]
        is_dense = int(needed.sum()) - own >= DENSE_SHARE * (len(needed) - own)
        #: Each needed node's row in the `gathered` table, or None if that is the node's id.
        self.position = None if is_dense else needed.cumsum(0, dtype=torch.int32 if len(needed) < 2**31 else None) - 1
        masks = (needed | is_dense).split(np.diff(bounds).tolist())
        self._counts = [int(mask.sum()) for mask in masks]
        wanted = torch.empty(peers.size, len(masks[peers.rank]), dtype=torch.bool, device=needed.device)
        peers.exchange(masks.__getitem__, list(wanted))
        self._sent = [slice(None) if mask.all() else mask.nonzero()[:, 0] for mask in wanted]

    def gathered(self, own: Tensor) -> Tensor:
        """Return the rows of all needed nodes in the order of their ids, given the [own nodes, width] rows."""
        table = empty_table(sum(self._counts), own.shape[1], own.dtype, own.device)
        self._peers.exchange(lambda peer: own[self._sent[peer]], table.split(self._counts))
        return table


class OwnRows(FeatureStore):
    """An array of which this worker holds the rows of its own nodes."""

    def __init__(self, part: "GraphPart", fingerprint: str, rows: FeatureStore) -> None:
        super().__init__(fingerprint, rows.width)
        self._part = part
        self._rows = rows

    def take(self, ids: Tensor) -> Tensor:
        own = self._part.own_nodes
        check_ids(ids, own.start, own.stop)
        return self._rows.take(ids - own.start)

    def span(self, start: int, stop: int) -> Tensor:
        own = self._part.own_nodes
        assert own.start <= start and stop <= own.stop, "a pass may read other workers' rows only along edges"
        return self._rows.span(start - own.start, stop - own.start)

    def source(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        part = self._part
        if self.fingerprint not in part.gathered:
            own = self._rows.table
            own = self._rows.span(0, len(part.own_nodes)) if own is None else own
            part.gathered[self.fingerprint] = part.boundary.gathered(own)
        position = part.boundary.position
        return part.gathered[self.fingerprint], ids if position is None else position.index_select(0, ids).long()


class GraphPart(LocalGraph):
    """The edges into one worker's nodes, and its rows of every array. All workers must open theirs at the same time.

    Args:
        store: The whole store.
        runs: Each worker's run of parts.
        peers: The workers.
        device: Where to compute, if the part fits there.
    """

    def __init__(self, store: Store, runs: Sequence[range], peers: Peers, device: str = "cpu") -> None:
        super().__init__(store, device, streams_edges=True)
        self.peers = peers
        self.own_parts = runs[peers.rank]
        #: The job whose arrays it holds, which is part of their names in the host cache.
        self._job = ""
        #: The tables that the present pass has gathered, by their arrays' fingerprints.
        self.gathered: dict[str, Tensor] = {}
        if peers.reduce_(torch.tensor([int(self.device.type == "cpu")])):  # Rows travel between devices of one kind.
            self.device = torch.device("cpu")
        self.topology = self.undirected = self._edges(decode_csr(store, self.own_parts))
        if self.manifest.directed:
            self.undirected = self._edges(decode_undirected(store, self.own_parts))
        needed = torch.zeros(self.nodes, dtype=torch.bool, device=self.device)
        for start, stop in self.spans(1):
            needed[start:stop] = True
            needed.index_fill_(0, self.undirected.span(start, stop).col, True)
        self.boundary = Boundary(needed, store.bounds[[0, *(run.stop for run in runs)]].tolist(), peers)

    def _edges(self, own: CsrArrays) -> GraphStore:
        """Return the graph in which other workers' nodes have no edges, but do have their strengths and loops."""
        arrays = own.among(self.nodes)
        for values in (arrays.strength, arrays.loop):
            self.peers.reduce_(torch.from_numpy(values))
        return CsrGraphStore(arrays, self.device, self._edges_stay_on_host)

    def _feature_store(self, fingerprint: str, array: FeatureArray | Tensor) -> FeatureStore:
        return OwnRows(self, fingerprint, super()._feature_store(fingerprint, array))

    def array(self, fingerprint: str) -> FeatureStore:
        """Return the features or a derived array, by its fingerprint."""
        return self.features if fingerprint == self.manifest.fingerprint else self._derived[fingerprint]

    def hold(self, fingerprint: str, width: int, compute: Compute, dtype: str) -> None:
        """Derive the array of this fingerprint."""
        self._derived[fingerprint] = self._derive(fingerprint, width, lambda: nullcontext(compute), dtype)

    def take_up(self, job: str, fingerprints: Sequence[str]) -> bool:
        """Begin to work for a job. Return whether an earlier worker has left this one's rows of all these arrays."""
        self._job = job
        for fingerprint in fingerprints:
            if (table := self._scratch.found(self._entry(fingerprint))) is not None:
                self._derived[fingerprint] = self._feature_store(fingerprint, table)
        return len(self._derived) == len(fingerprints)

    def forget(self, fingerprint: str) -> None:
        """Free a derived array, if this worker has it."""
        self._derived.pop(fingerprint, None)
        self._discard(fingerprint)

    def clear(self) -> None:
        """Free all derived arrays, and any rows that lost workers or interrupted jobs have left on this host."""
        for fingerprint in list(self._derived):
            self.forget(fingerprint)
        remove_unmapped(self.manifest.fingerprint, "rows-*")

    def _entry(self, fingerprint: str) -> str:
        return f"rows-{fingerprint}-{self._job}-{self.own_parts.start}-{self.own_parts.stop}"

    def _discard(self, fingerprint: str) -> None:
        super()._discard(fingerprint)
        remove(self.manifest.fingerprint, self._entry(fingerprint))

    def _temporary_table(self, fingerprint: str, width: int, dtype: torch.dtype, blocks: Iterator[Tensor]) -> Tensor:
        """On a CPU, keep the rows in the host cache, where a worker that takes over from this one finds them."""
        if self.device.type != "cpu":
            return super()._temporary_table(fingerprint, width, dtype, blocks)
        return self._scratch.mapped_table(len(self.own_nodes), width, dtype, blocks, self._entry(fingerprint))

    def has_derived(self, recipe: object) -> bool:
        return Graph.has_derived(self, recipe)

    def _derive(self, fingerprint: str, width: int, prepare: Prepare, dtype: str) -> FeatureStore:
        """Compute the array for this job alone. If one worker found it in the cache, the others would wait for it."""
        with prepare() as compute:
            blocks = self.blocks(width, compute)
            table = self._scratch.mapped_table(
                len(self.own_nodes), width, getattr(torch, dtype), blocks, self._entry(fingerprint)
            )
        return self._feature_store(fingerprint, table)

    def has_decoded(self, saved: SavedArray) -> bool:
        return Graph.has_decoded(self, saved)

    def decoded(self, saved: SavedArray) -> FeatureStore:
        return Graph.decoded(self, saved)
