"""Arrays that are described first, and stored only if they are to be kept."""

from abc import abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial

import torch
from torch import Tensor

from distgp.sampling.graph import Compute, Graph
from distgp.store.feature_store import FeatureStore, TensorFeatureStore

#: A lazy array is stored after all once edges have read so many times its rows, which by then would have been cheaper.
PASSES_BEFORE_STORING = 2


class LazyRows(FeatureStore):
    """Computes the rows that are asked for. `recipe` names all that they depend on, as in `Graph.derive`."""

    def __init__(self, graph: Graph, recipe: object, width: int) -> None:
        super().__init__(graph.fingerprint_of(recipe), width)
        self.graph = graph
        self.recipe = recipe
        self._rows_read = 0

    @abstractmethod
    def prepare(self, workspace: "Workspace") -> Compute:
        """What computes the whole array, span by span. It may read its inputs only through `workspace`."""

    def take(self, ids: Tensor) -> Tensor:
        return self.stored().take(ids)

    def span(self, start: int, stop: int) -> Tensor:
        return self.stored().span(start, stop)

    def source(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        if self._rows_read > PASSES_BEFORE_STORING * self.graph.nodes:
            return self.stored().source(ids)
        table, index = super().source(ids)
        self._rows_read += len(table)
        return table, index

    def stored(self, half: bool = False) -> FeatureStore:
        """The whole array, from the cache. The arrays that lead up to it are gone once it is there."""
        return self.graph.derive_lazily(self.recipe, self.width, self._building, half)

    def kept(self, half: bool = False) -> FeatureStore:
        """`stored`, unless only a few items will be asked about and the cache lacks it."""
        if self.graph.on_demand and not self.graph.has_derived(self.recipe):
            return self
        return self.stored(half)

    @contextmanager
    def _building(self) -> Iterator[Compute]:
        workspace = Workspace(self.graph, self.fingerprint)
        yield self.prepare(workspace)
        workspace.clear()


class Workspace:
    """The temporary arrays from which one array is built. They carry its name, so no other job shares them."""

    def __init__(self, graph: Graph, owner: str) -> None:
        self._graph = graph
        self._owner = owner
        self._arrays: dict[str, FeatureStore] = {}

    def derive(self, name: str, width: int, compute: Compute, half: bool = False) -> FeatureStore:
        recipe = ["temporary", self._owner, name]
        self._arrays[name] = self._graph.derive_lazily(recipe, width, lambda: nullcontext(compute), half)
        return self._arrays[name]

    def stored(self, rows: FeatureStore) -> FeatureStore:
        """`rows`, fit to be read at random and often."""
        if not isinstance(rows, LazyRows):
            return rows
        return self._arrays.get(rows.fingerprint) or self.derive(rows.fingerprint, rows.width, rows.prepare(self))

    def spans_of(self, rows: FeatureStore) -> Compute:
        """`rows`, fit to be read once and in order, which needs no copy."""
        rows = self._arrays.get(rows.fingerprint, rows)
        return rows.prepare(self) if isinstance(rows, LazyRows) else partial(_span, rows)

    def discard(self, name: str) -> None:
        if name in self._arrays:
            self._graph.discard(self._arrays.pop(name))

    def clear(self) -> None:
        for name in list(self._arrays):
            self.discard(name)


def _span(rows: FeatureStore, graph: Graph, start: int, stop: int) -> Tensor:
    return rows.span(start, stop)


class MappedRows(LazyRows):
    """A row-wise `function` of one tensor per input. `recipe` names the function."""

    def __init__(
        self, graph: Graph, recipe: object, width: int, function: Callable[..., Tensor], *inputs: FeatureStore
    ) -> None:
        super().__init__(graph, [recipe, *(rows.fingerprint for rows in inputs)], width)
        self._function = function
        self._inputs = inputs

    def prepare(self, workspace: Workspace) -> Compute:
        function = self._function
        # Last first: a later input may store an earlier one on its way, as a layer does the one below.
        inputs = [workspace.spans_of(rows) for rows in reversed(self._inputs)][::-1]
        return lambda *span: function(*(compute(*span) for compute in inputs))

    @torch.no_grad()
    def take(self, ids: Tensor) -> Tensor:
        return self._function(*(rows.take(ids) for rows in self._inputs)).to(ids.device, torch.float32)

    @torch.no_grad()
    def span(self, start: int, stop: int) -> Tensor:
        return self._function(*(rows.span(start, stop) for rows in self._inputs)).to(self.graph.device, torch.float32)


def in_bfloat16(graph: Graph, rows: FeatureStore) -> FeatureStore:
    """A cached copy at half the size, if this process can address the rows. NumPy holds its bits as float16's."""
    if rows.table is None:
        return rows
    bits = MappedRows(graph, "bfloat16", rows.width, lambda x: x.bfloat16().view(torch.float16), rows).stored(half=True)
    assert bits.table is not None
    return TensorFeatureStore(bits.fingerprint, bits.table.view(torch.bfloat16))
