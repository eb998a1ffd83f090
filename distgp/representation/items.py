"""All label-free vectors of one kind of item, behind one interface."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pkgutil import resolve_name
from typing import Any

import torch
from torch import Tensor

from distgp.io.tensors import Tensors
from distgp.representation.context import ModelOnGraph
from distgp.representation.graphs import Graphs
from distgp.representation.history import ColumnGroup, SummarisedItems, column_groups, is_tabular, summarised
from distgp.representation.nodes import Nodes, TypedNodes
from distgp.representation.pairs import pair_vectors, sample_pairs
from distgp.representation.projection import VIEWS, projected
from distgp.representation.statistics import (
    SAMPLE,
    STORE,
    Projection,
    Statistics,
    Vectors,
    continues,
    sample_items,
    store_key,
)
from distgp.representation.text import EMBEDDING_WIDTH, TRAINED, Texts, text_state
from distgp.sampling.relational import draw_nodes
from distgp.tasks.classes import tables_with_text
from distgp.tasks.items import Items

#: Each function gives some vectors of a node, or of a graph. A pair's follow from those of its ends.
NODE_VECTORS = [
    "distgp.representation.nodes:feature_vectors",
    "distgp.representation.nodes:embedding_vectors",
    "distgp.representation.nodes:degree_vectors",
    "distgp.representation.nodes:structure_vectors",
]
GRAPH_VECTORS = [
    "distgp.representation.graphs:molecule_vectors",
    "distgp.representation.graphs:count_vectors",
]

#: Beside summaries of a history, the priors of the whole graph's vectors are multiplied by this. They then add up to
#: about as much as the summaries' do; or to much less, where those hold columns that each mean something.
WHOLE_GRAPH_WEIGHT = 3.0
WHOLE_GRAPH_WEIGHT_BESIDE_COLUMNS = 0.3
#: The prior of the vectors by a trained text encoder.
TRAINED_TEXT_PRIOR = 0.5
#: This many random items stand for the unlabelled ones.
POOL = 1024


class Representation:
    """The label-free vectors of the items of one level and one node type.

    They come from two places. Those of the whole graph cannot use times, so items with a time do not get them. A model
    that was pretrained on a typed or timed graph also summarises each item's history.

    Args:
        context: The model and the graph.
        state: The statistics that have been fitted. Any that are missing are fitted and added.
        node_type: The type of the nodes, in a graph of linked tables.

    Attributes:
        reads_history: Whether the model summarises histories.
        source: What the whole graph's vectors are built from. It is None if `state` was fitted only for items with
            times or for other node types, or if a model that reads histories is applied to another store.
        whole_graph: Those vectors.
        is_own_store: Whether they include those that hold only on the store which `state` was fitted on.
        pool: Some random items, if there is a `source`.
        texts: The vectors of the nodes' texts, if `state` asks for those.
    """

    def __init__(self, context: ModelOnGraph, state: Tensors, node_type: int = 0) -> None:
        self.context = context
        self.node_type = node_type
        self.reads_history = bool(context.model.record.layout)
        self.source: Nodes | Graphs | None = None
        self.whole_graph: list[Vectors] = []
        self.is_own_store = False
        self.texts: Texts | None = None
        self.pool = Items.none(context.level)
        prefix = f"{node_type}." if self.reads_history else ""
        if not self.reads_history or (prefix + STORE in state and continues(context.graph, state[prefix + STORE])):
            self._build(state, prefix)

    @staticmethod
    def initial_state(context: ModelOnGraph) -> Tensors:
        """Return the state from which tuning begins.

        That is what the model has saved, or a mark of each node type that gets the whole graph's vectors.
        """
        if context.timed:
            return {}
        if not context.model.record.layout:
            return context.saved_statistics(VIEWS) | text_state(context)
        names = [table.name for table in context.graph.manifest.tables]
        node_types = map(names.index, context.tables) if names else [0]
        marks = {f"{node_type}.{STORE}": store_key(context.graph).to(context.device) for node_type in node_types}
        return marks | text_state(context)

    def _build(self, state: Tensors, prefix: str) -> None:
        context = self.context
        graph = context.graph
        if graph.manifest.tables and self.reads_history:
            sample = Items("node", draw_nodes(graph, self.node_type, graph.manifest.latest, SAMPLE))
        else:
            sample = sample_items(context)
        statistics = Statistics(context, state, sample, prefix)
        self.is_own_store = statistics.is_own_store()
        if context.level == "graph":
            self.source = graphs = Graphs(statistics)
            vectors = [one for name in GRAPH_VECTORS for one in resolve_name(name)(graphs)]
        else:
            is_typed = graph.manifest.tables and self.reads_history
            self.source = nodes = TypedNodes(statistics, self.node_type) if is_typed else Nodes(statistics)
            vectors = [one for name in NODE_VECTORS for one in resolve_name(name)(nodes)]
            width = context.model.record.projection
            if width and self.is_own_store and not (self.reads_history or graph.graphs):
                vectors = projected(statistics, vectors, width)
            has_text = not is_typed or graph.manifest.tables[self.node_type].name in tables_with_text(graph.manifest)
            if EMBEDDING_WIDTH in state and has_text and context.level == "node":
                self.texts = Texts(statistics)
                if self.texts.trained:
                    vectors.append(Vectors(TRAINED, TRAINED_TEXT_PRIOR, True, self.texts.trained))
        if context.level == "edge":
            statistics = replace(statistics, sample=sample_pairs(graph, sample))
            vectors = pair_vectors(statistics, vectors)
        self.whole_graph = [replace(one, **self.standing(one.name, one.prior, one.portable)) for one in vectors]
        self.pool = self.prepared(statistics.sample[:POOL])

    def standing(self, name: str, prior: float, portable: bool) -> dict[str, Any]:
        """Return the name, the prior and the portability that a view of the whole graph has among all others."""
        if not self.reads_history:
            return {"name": name, "prior": prior, "portable": portable}
        weight = WHOLE_GRAPH_WEIGHT_BESIDE_COLUMNS if is_tabular(self.context, self.node_type) else WHOLE_GRAPH_WEIGHT
        return {"name": f"{name}_plain", "prior": weight * prior, "portable": False}

    def history(self, regression: bool | None = None) -> list[ColumnGroup]:
        """Return the groups of columns that summarise an item's history, if the model reads that."""
        return column_groups(self.context, self.node_type, regression) if self.reads_history else []

    def prepared(self, items: Items) -> Items:
        """Return the items in the form that all of these vectors take."""
        return summarised(self.context, self.node_type, items) if self.reads_history else items

    def fit_scalers(self, groups: Sequence[ColumnGroup], items: Items) -> dict[str, Tensors]:
        """Return each group's scaler by its name, fitted to some `prepared` items."""
        if not isinstance(items, SummarisedItems):
            return {}
        return {one.name: one.fit_scaler(one.read(items.summaries).to(self.context.device)) for one in groups}

    def rows(self, items: Items) -> Tensor:
        """Return [items, width] rows whose products are those of all linear vectors, each counted by its prior."""
        groups = self.history(regression=False)
        scalers = self.fit_scalers(groups, self.pool)
        vectors = [group.vectors(scalers[group.name], False, self.context.device) for group in groups]
        items = self.prepared(items)
        linear = [one for one in [*vectors, *self.whole_graph] if one.suits in ("linear", "screened ridge")]
        columns = [one.rows(items) * one.prior**0.5 for one in linear if not one.projection]
        if joint := self._joint:
            columns.insert(0, joint.rows(items) @ joint.restore)
        return torch.cat(columns, 1)

    @cached_property
    def _joint(self) -> Projection | None:
        """The projected vectors' part of `rows`, which needs no more columns than their projection has."""
        members = [(one.projection, one.prior) for one in self.whole_graph if one.projection]
        if not members:
            return None
        restore = torch.cat([projection.restore * prior**0.5 for projection, prior in members], 1)
        return Projection(members[0][0].rows, torch.linalg.qr(restore.T.cpu(), "r").R.T.to(restore.device))
