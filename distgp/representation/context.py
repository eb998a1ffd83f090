"""A model applied to a graph, from which tuners and label-free vectors read all that they need."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

import torch
from cachetools import LRUCache
from torch import Tensor

from distgp.formats.manifest import Level
from distgp.io.tensors import Tensors, prefixed, under
from distgp.nn.encoder import ENCODERS, Encoder, RelationalEncoder
from distgp.nn.features import UNCHANGED, Normaliser, unit
from distgp.nn.inference import embedded_rows, pool_graphs
from distgp.nn.model import INPUTS, Model
from distgp.ops.derived import LazyRows
from distgp.ops.saved import SavedRows, UpdatedRows
from distgp.representation.changes import changed_nodes
from distgp.representation.summaries import LatestEmbeddings, Summariser
from distgp.sampling import keys
from distgp.sampling.batches import to_device
from distgp.sampling.graph import Graph
from distgp.sampling.sampler import Sampler
from distgp.store.feature_store import FeatureStore
from distgp.store.saved import SavedRepresentation

#: The most items from which label-free statistics are computed.
SAMPLE = 8192
NORMALISER = "normaliser"
#: The most values in the summaries of histories that a worker keeps from one task to the next.
KEPT_SUMMARIES = 1 << 25
#: The name of the saved array of the encoder's output.
EMBEDDINGS = "embeddings"


class PicklesFieldsOnly:
    """A base for dataclasses that are pickled without their cached properties, which each process recomputes."""

    def __getstate__(self: Any) -> dict[str, Any]:
        return {one.name: getattr(self, one.name) for one in fields(self)}


@dataclass
class ModelOnGraph(PicklesFieldsOnly):
    """A model on a graph. Each property is computed when first used, once per process."""

    model: Model
    graph: Graph
    level: Level
    device: torch.device
    seed: int = 0
    #: What `distgp meta` learned, if tuning starts from it.
    start: Tensors | None = None
    #: Whether the labels have times.
    timed: bool = False
    #: In linked tables, the names of the tables that the tasks are about.
    tables: Sequence[str] = ()
    #: Whether timed items are read just before their times, as `Hidden.reads_before` explains.
    reads_before: bool = False
    #: Whether only a few items will be asked about, so that arrays which the cache lacks are not worth building.
    few_items: bool = False
    #: Whether saved arrays are decoded at their first use, because a server must answer even if their files go.
    resident: bool = False
    #: The number of labels of each task of a run of `tune`, for a tuner that shares a budget among them.
    task_sizes: Sequence[int] = ()

    @cached_property
    def saved(self) -> SavedRepresentation | None:
        """The representation that the model has saved of the graph, perhaps before rows were appended."""
        return self.model.representation_for(self.graph.manifest)

    @cached_property
    def _changed(self) -> Tensor | None:
        return changed_nodes(self.graph, self.saved) if self.saved else None

    @property
    def saves(self) -> bool:
        """Whether named arrays are saved ones. Only then is it worth keeping those that are cheap to compute."""
        return self.saved is not None

    @property
    def is_rough(self) -> bool:
        """Whether propagation may end early and round its steps. Older models keep their answers without that."""
        return self.model.record.projection is not None

    def saved_statistics(self, prefix: str) -> Tensors:
        """Return the statistics that the saved arrays were made with. A tuner that reads those must use these."""
        return to_device(under(prefix, self.saved.statistics()), self.device) if self.saved else {}

    def keep(self, rows: LazyRows, half: bool = False) -> FeatureStore:
        """Return an array that will be read repeatedly.

        If the model has saved it under its name, it is read from there, and only the rows near appended ones are
        computed. Otherwise it is built in the cache, in 16 bits if `half`, unless only a few items are wanted.
        """
        array = self.saved.array(rows.name) if self.saved else None
        if array is None or self._changed is None:
            return rows.stored_if_cached(half) if self.few_items else rows.stored(half)
        saved = SavedRows(self.graph, array, self.resident)
        return UpdatedRows(rows, saved, self._changed) if len(self._changed) else saved

    @cached_property
    def encoder(self) -> Encoder:
        """The frozen encoder. To get a copy that can be trained, call `model.encoder()`."""
        return self.model.encoder(self.device)

    @cached_property
    def sampler(self) -> Sampler:
        return self.model.sampler(self.graph, self.device, keep=self.keep)

    @cached_property
    def embeddings(self) -> FeatureStore:
        """The encoder's output for every node, from all of its neighbours."""
        if self.model.record.layout:
            return LatestEmbeddings(self.summariser, self.relational_encoder, self.model.record.fingerprint)
        return self.keep(self.embedded_rows())

    def embedded_rows(self) -> LazyRows:
        """Return the array of `embeddings` for an encoder of plain graphs, without computing any of it yet.

        That of a user's own layer is never saved, so that `embed` always runs the layer's present code.
        """
        rows = embedded_rows(self.graph, self.encoder, self.sampler.x)
        return rows.named(EMBEDDINGS) if ENCODERS.is_built_in(self.encoder.config.encoder) else rows

    @cached_property
    def summariser(self) -> Summariser:
        """The summariser of items' histories. Only a model of a typed or timed graph has one."""
        return Summariser(self.graph, under(INPUTS, self.model.tensors))

    @cached_property
    def summaries(self) -> LRUCache:
        """The `Summaries` of the latest lists of items, which the next tasks may have too."""
        return LRUCache(KEPT_SUMMARIES, lambda summaries: max(summaries.size, KEPT_SUMMARIES // 16))

    @cached_property
    def relational_encoder(self) -> RelationalEncoder:
        """The frozen encoder of those summaries. Only a model of a typed or timed graph has one."""
        node_types = len(self.graph.manifest.tables) or 1
        return RelationalEncoder.frozen(self.model.tensors, node_types, self.model.record.width)

    def vectors(
        self,
        rows: FeatureStore,
        items: Tensor,
        pooling: str = "sum",
        joined: bool = False,
        normaliser: Normaliser = UNCHANGED,
    ) -> Tensor:
        """Return the items' [n, width] vectors on `device`: a node's row, a pair's mean row, or a graph's pooled rows.

        Args:
            rows: One row for each node.
            items: The [n] nodes or graphs, or [n, 2] pairs.
            pooling: How a graph's rows are combined.
            joined: Whether a pair instead gets the vector of `join_ends`, which is twice as wide. Link tasks need that.
            normaliser: What is applied to a node's or a graph's vector, and to each end of a pair.
        """
        items = items.to(self.graph.device)
        if self.level == "graph":
            return normaliser(pool_graphs(self.graph, rows, items, pooling).to(self.device))
        found = normaliser(rows.take(items.flatten()).to(self.device))
        if self.level != "edge":
            return found
        ends = found.unflatten(0, items.shape)
        return join_ends(ends) if joined else ends.mean(1)

    def sample_vectors(self, rows: FeatureStore, pooling: str, purpose: str) -> Tensor:
        """Return the vectors of at most `SAMPLE` random graphs at the graph level, and otherwise of random nodes."""
        population = self.graph.graphs if self.level == "graph" else self.graph.nodes
        items = torch.randperm(population, generator=keys.generator(self.seed, purpose))[:SAMPLE]
        return self.vectors(rows, items[:, None] if self.level == "edge" else items, pooling)

    def fit_normaliser(self, rows: FeatureStore, pooling: str) -> Tensors:
        """Return the tensors of a tuner's `state` from which its `normaliser` is made."""
        sums = self.level == "graph" and pooling == "sum"
        return prefixed(NORMALISER, Normaliser.fit(self.sample_vectors(rows, pooling, NORMALISER), sums).tensors)


def join_ends(ends: Tensor) -> Tensor:
    """Turn the [..., 2, width] ends of pairs into [..., 2 · width] vectors that also show how similar the ends are.

    The first half is the ends' mean, at unit length. The second is √width · û ⊙ v̂ for the unit-length ends. It is
    about as long, and its entries sum to a multiple of the ends' cosine, which no linear function of the mean can
    express.
    """
    one, other = unit(ends).unbind(-2)
    return torch.cat([unit(ends.mean(-2)), one * other * ends.shape[-1] ** 0.5], -1)
