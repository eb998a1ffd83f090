"""The vectors of nodes' texts, in the text model's own space, where they can be compared with the names of classes."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import pad

from distgp.errors import InputError
from distgp.formats.manifest import Manifest
from distgp.io.tensors import Tensors, fingerprint, under
from distgp.nn.features import unit
from distgp.nn.smoothness import trust_in_neighbours
from distgp.nn.text import TEXT_WEIGHTS, trained_rows
from distgp.ops.derived import MappedRows, NodeRows, StoredFeatures
from distgp.ops.pagerank import PropagatedRows
from distgp.representation.context import ModelOnGraph
from distgp.representation.nodes import FAR
from distgp.representation.statistics import HALF_ROUNDING, Rows, Statistics, centred_directions
from distgp.sampling.graph import Graph
from distgp.store.feature_store import FeatureStore
from distgp.tasks.items import Items
from distgp.text import embed_texts, frozen_network, text_width

#: The names of the vectors by the frozen and by the trained text encoder, and the prefix of all their statistics.
FROZEN, TRAINED, TEXT = "text_frozen", "text_trained", "text"
#: The statistic that holds the width of an embedding. Only a state that has it gets vectors of text.
EMBEDDING_WIDTH = "text.width"
#: The statistic whose presence says that the trained encoder is used too.
IS_TRAINED = "text.is_trained"
#: Embeddings are reduced to this many principal components before they are propagated.
COMPONENTS = 256
#: The restart probability of the propagation where linked nodes have unlike texts.
RESTART_IF_UNLIKE = 0.9


def _text_starts(manifest: Manifest, width: int) -> list[int]:
    """Return the first position of each embedded text in a node's features."""
    if not manifest.tables:
        return [manifest.node_features.width - width]
    starts = []
    start = len(manifest.tables)
    for column in (column for table in manifest.tables for column in table.columns):
        starts += [start] * (column.type == "text")
        start += column.flat_width
    return starts


def stored_embeddings(graph: Graph, width: int) -> MappedRows:
    """Return the embeddings that `shard` has made. A row of a table with several columns of text gets their sum."""
    starts = _text_starts(graph.manifest, width)

    def of_text(x: Tensor) -> Tensor:
        return torch.stack([x[:, start : start + width] for start in starts]).sum(0)

    return MappedRows(graph, TEXT, width, of_text, StoredFeatures(graph))


def text_state(context: ModelOnGraph) -> Tensors:
    """Return the statistics that give a state the vectors of text, or none if the items have no text."""
    manifest = context.graph.manifest
    state: Tensors = {}
    if context.level == "node" and manifest.node_features.text_model and manifest.reading.text_model:
        with suppress(InputError):  # An older store's text model has to be loaded for this, and may be gone.
            state[EMBEDDING_WIDTH] = torch.tensor(text_width(manifest.reading.text_model))
    is_own = any(manifest.continues(store.fingerprint) for store in context.model.record.stores)
    if state and is_own and under(TEXT_WEIGHTS, context.model.tensors):
        state[IS_TRAINED] = torch.ones(())
    return {name: tensor.to(context.device) for name, tensor in state.items()}


class Texts:
    """The nodes' texts as vectors that are propagated along the edges, as far as linked nodes have similar texts.

    Attributes:
        stored: The embeddings as they are in the store.
        frozen: Gives the vectors that follow from those.
        trained: Gives those by the trained text encoder, if there is one.
    """

    def __init__(self, statistics: Statistics, trained: bool = True) -> None:
        """Build the vectors. Without `trained`, the trained encoder is left out."""
        self._statistics = statistics
        self._context = context = statistics.context
        self._graph = graph = context.graph
        self._sample = statistics.sample.tensor.to(graph.device)
        width = int(statistics.state[EMBEDDING_WIDTH])
        self.stored = stored_embeddings(graph, width)
        own, self._basis = self._reduced(FROZEN, self.stored)
        trust = statistics.fitted(f"{TEXT}.trust", lambda: trust_in_neighbours(graph, own, self._sample))
        self._restart = round(RESTART_IF_UNLIKE + float(trust) * (FAR[1] - RESTART_IF_UNLIKE), 2)
        self.frozen = self._propagated(FROZEN, own)
        self.trained: Rows | None = None
        if trained and IS_TRAINED in statistics.state:
            weights = under(TEXT_WEIGHTS, context.model.tensors)
            rows = NodeRows(graph, [TRAINED, fingerprint(weights)], width, partial(trained_rows, weights))
            embedded = context.keep(rows.named(f"{TRAINED}_own"), half=True)
            self.trained = self._propagated(TRAINED, self._reduced(TRAINED, embedded)[0])

    @property
    def sample(self) -> Items:
        """Some random nodes."""
        return self._statistics.sample

    def _reduced(self, name: str, embedded: FeatureStore) -> tuple[FeatureStore, Tensor]:
        """Return the centred embeddings' leading principal components, and the [width, components] basis of those."""

        def centre() -> Tensor:
            x = unit(embedded.take(self._sample))
            return x.sum(0) / x.any(1).sum().clamp(min=1)

        def components() -> Tensor:
            x = centred_directions(embedded.take(self._sample).to(mean.device), mean)
            return torch.linalg.eigh((x.T @ x).double()).eigenvectors[:, -COMPONENTS:].half()

        mean = self._statistics.fitted(f"{name}.centre", centre)
        basis = self._statistics.fitted(f"{name}.basis", components).float()

        def reduced(x: Tensor) -> Tensor:
            return centred_directions(x.to(mean.device), mean) @ basis

        recipe = [name, fingerprint({"mean": mean, "basis": basis})]
        return MappedRows(self._graph, recipe, basis.shape[1], reduced, embedded), basis

    def _propagated(self, name: str, own: FeatureStore) -> Rows:
        context = self._context
        far = PropagatedRows(self._graph, own, FAR[0], self._restart, undirected=True, rough=context.is_rough)
        kept = context.keep(far.named(name), half=True)

        def rows(nodes: Items) -> Tensor:
            return kept.take(nodes.tensor.to(self._graph.device)).to(context.device)

        return self._statistics.centred(name, rows, HALF_ROUNDING)

    def both(self, nodes: Items) -> Tensor:
        """Return the frozen vectors, and beside them any trained ones, at a length of 1 together."""
        if self.trained is None:
            return self.frozen(nodes)
        return torch.cat([self.frozen(nodes), self.trained(nodes)], 1) * 0.5**0.5

    def embedded(self, sentences: Sequence[str]) -> Tensor:
        """Return the [sentences, width] embeddings of some questions, which compare with the `stored` ones."""
        model = self._graph.manifest.reading.text_model
        assert model
        vectors, _ = embed_texts(frozen_network(model), sentences, model.query_prefix)
        return torch.from_numpy(vectors).to(self._context.device)

    def directions(self, sentences: Sequence[str]) -> Tensor:
        """Return the questions as [sentences, width] directions among `both` vectors.

        They are zero along the trained ones, because training moves texts away from the words that describe them.
        """
        return pad(self.embedded(sentences) @ self._basis, (0, self._basis.shape[1] * (self.trained is not None)))
