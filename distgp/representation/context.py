"""A model applied to a graph, from which tuners and label-free vectors read all that they need."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from distgp.formats.manifest import Level
from distgp.io.tensors import Tensors, prefixed, under
from distgp.nn.encoder import Encoder, RelationalEncoder
from distgp.nn.features import UNCHANGED, Normaliser, unit
from distgp.nn.inference import embed, pool_graphs
from distgp.nn.model import INPUTS, Model
from distgp.ops.derived import LazyRows
from distgp.representation.summaries import LatestEmbeddings, Summariser
from distgp.sampling import keys
from distgp.sampling.graph import Graph
from distgp.sampling.sampler import Sampler
from distgp.store.feature_store import FeatureStore

#: Statistics without labels come from at most this many items.
SAMPLE = 8192
NORMALISER = "normaliser"


class PicklesFieldsOnly:
    """A dataclass that pickles as its fields alone. What it has cached, each process works out again."""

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
    #: In a typed graph: the tables that the tasks are about.
    tables: Sequence[str] = ()
    #: Whether timed items are read just before their times; see `Hidden.reads_before`.
    reads_before: bool = False
    #: Whether only a few items will be asked about, so that arrays which the cache lacks are not worth building.
    few_items: bool = False

    def keep(self, rows: LazyRows, half: bool = False) -> FeatureStore:
        """Return an array that will be read again and again. It is built now, unless only a few items are wanted."""
        return rows.stored_if_cached(half) if self.few_items else rows.stored(half)

    @cached_property
    def encoder(self) -> Encoder:
        """Frozen. `model.encoder()` makes a copy to train."""
        return self.model.encoder(self.device)

    @cached_property
    def sampler(self) -> Sampler:
        return self.model.sampler(self.graph, self.device, keep=self.keep)

    @cached_property
    def embeddings(self) -> FeatureStore:
        """The encoder's exact output for every node."""
        if self.model.record.layout:
            return LatestEmbeddings(self.summariser, self.relational_encoder, self.model.record.fingerprint)
        return embed(self.graph, self.encoder, self.sampler.x, self.keep)

    @cached_property
    def summariser(self) -> Summariser:
        """Only for a model that knows kinds and times, like the next."""
        return Summariser(self.graph, under(INPUTS, self.model.tensors))

    @cached_property
    def relational_encoder(self) -> RelationalEncoder:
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
        """[items, width] on `device`: a node's row, the mean of a pair's rows, or a graph's rows pooled.

        If `joined`, a pair gets the twice as wide vector of `join_ends`, which link tasks need. The `normaliser` acts
        on a graph's vector, and on each end of a pair.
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
        """[at most SAMPLE, width]: the vectors of random graphs at that level, and otherwise of random nodes."""
        population = self.graph.graphs if self.level == "graph" else self.graph.nodes
        items = torch.randperm(population, generator=keys.generator(self.seed, purpose))[:SAMPLE]
        return self.vectors(rows, items[:, None] if self.level == "edge" else items, pooling)

    def fit_normaliser(self, rows: FeatureStore, pooling: str) -> Tensors:
        """The part of a tuner's `state` that becomes its `normaliser`."""
        sums = self.level == "graph" and pooling == "sum"
        return prefixed(NORMALISER, Normaliser.fit(self.sample_vectors(rows, pooling, NORMALISER), sums).tensors)


def join_ends(ends: Tensor) -> Tensor:
    """[..., 2, width] to [..., 2 · width]: what a pair's ends are, and how alike they are.

    The first half is their mean, at unit length. The second is √width · û ⊙ v̂ for the unit-length ends: about as long,
    and its entries sum to a multiple of their cosine, which no linear function of the mean can express.
    """
    one, other = unit(ends).unbind(-2)
    return torch.cat([unit(ends.mean(-2)), one * other * ends.shape[-1] ** 0.5], -1)
