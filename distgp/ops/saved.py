"""Saving an array of a graph, and reading it again once the graph may have grown."""

from functools import partial
from itertools import chain

import torch
from torch import Tensor

from distgp.formats.records import ArrayRecord
from distgp.io.document import Checksum
from distgp.io.location import Location
from distgp.ops.derived import LazyRows
from distgp.sampling.graph import Compute, Graph
from distgp.store.cache import cached_array
from distgp.store.feature_store import FeatureStore
from distgp.store.graph_store import locate
from distgp.store.saved import GROUP_ROWS, SavedArray

#: Once scattered reads have decoded this share of an array for nothing, the whole array is put in the host cache.
WASTED_SHARE = 0.5


def save_array(graph: Graph, folder: Location, record: ArrayRecord, compute: Compute) -> SavedArray:
    """Save an array in `folder`, and finally its record. Each part is written by the process that owns it."""
    unwritten = SavedArray(folder, record)

    @torch.no_grad()
    def write(graph: Graph) -> list[tuple[str, Checksum]]:
        return [unwritten.write_part(part, partial(compute, graph)) for part in graph.own_parts]

    record = record.model_copy(update={"files": dict(chain(*graph.by_owner(write)))})
    record.write(folder)
    return SavedArray(folder, record)


class SavedRows(FeatureStore):
    """The rows of a saved array, with zeros for the nodes that were appended later.

    Ranges and a few scattered rows come straight from the files. For many scattered rows, the array is decoded into the
    host cache, where it stays valid after an append.

    Args:
        graph: The store that the array was saved for, perhaps with appended rows.
        saved: The array.
        resident: Whether the first read decodes the array, so that no later one needs the files.
    """

    def __init__(self, graph: Graph, saved: SavedArray, resident: bool = False) -> None:
        assert graph.manifest.continues(saved.record.store), "one store's rows say nothing about another's"
        super().__init__(graph.fingerprint_of(["saved", saved.record.fingerprint]), saved.record.width)
        self.graph = graph
        self._saved = saved
        self._resident = resident or graph.device.type != "cpu"
        self._decoded: FeatureStore | None = None
        self._wasted = 0

    def __reduce__(self) -> tuple:
        return SavedRows, (self.graph, self._saved, self._resident)

    def decoded(self) -> FeatureStore:
        """Return the whole array in the form that a sampler reads. It has no rows for appended nodes."""
        return self.graph.decoded(self._saved)

    def _decoded_for(self, ids: Tensor) -> FeatureStore | None:
        """Return the decoded array, unless it is still cheaper to read these rows from the files."""
        if self._decoded is None and len(ids):
            self._wasted += GROUP_ROWS * len((ids // GROUP_ROWS).unique()) - len(ids)
            is_worth_it = self._resident or self._wasted > WASTED_SHARE * self._saved.record.nodes
            if is_worth_it or self.graph.has_decoded(self._saved):
                self._decoded = self.decoded()
        return self._decoded

    def take(self, ids: Tensor) -> Tensor:
        is_saved = ids < self._saved.record.nodes
        if not is_saved.all():
            rows = torch.zeros(len(ids), self.width, device=ids.device)
            rows[is_saved] = self.take(ids[is_saved])
            return rows
        if decoded := self._decoded_for(ids):
            return decoded.take(ids)
        return torch.from_numpy(self._saved.read(ids.cpu().numpy())).to(ids.device, torch.float32)

    def span(self, start: int, stop: int) -> Tensor:
        if self._decoded and stop <= self._saved.record.nodes:
            return self._decoded.span(start, stop)
        return self.take(torch.arange(start, stop, device=self.graph.device))

    def source(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        if self._resident and not self._decoded:
            self._decoded = self.decoded()
        if self.graph.nodes == self._saved.record.nodes and self._decoded:
            return self._decoded.source(ids)
        return super().source(ids)


class UpdatedRows(FeatureStore):
    """A saved array in which some nodes' rows are computed again, because appends have changed their surroundings.

    The new rows are kept in the host cache. The saved files are never changed.

    Args:
        rows: What the array would be on the whole of today's graph.
        saved: The array as it was saved.
        nodes: The ascending nodes to compute again.
    """

    def __init__(self, rows: LazyRows, saved: SavedRows, nodes: Tensor) -> None:
        graph = rows.graph
        super().__init__(graph.fingerprint_of(["updated", saved.fingerprint, rows.fingerprint]), saved.width)
        self._saved = saved
        self._nodes = nodes.cpu()
        shape = (len(nodes), self.width)

        def blocks() -> list:
            with torch.no_grad():
                return [rows.updated(nodes, saved).cpu().numpy()]

        self._rows = torch.from_numpy(cached_array(graph.manifest.fingerprint, self.fingerprint, shape, "f4", blocks))

    def take(self, ids: Tensor) -> Tensor:
        rows = self._saved.take(ids)
        position, is_updated = locate(ids.cpu(), self._nodes)
        rows[is_updated] = self._rows[position[is_updated]].to(ids.device)
        return rows

    def span(self, start: int, stop: int) -> Tensor:
        return self.take(torch.arange(start, stop, device=self._saved.graph.device))
