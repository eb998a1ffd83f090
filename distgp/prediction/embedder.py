"""The run of `embed`, which streams embeddings under the user's own ids."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Any

import pyarrow as pa
import torch
from torch import Tensor

from distgp.executor import Executor
from distgp.io.output import TableOutput
from distgp.io.tensors import Tensors
from distgp.log import logger
from distgp.nn.model import Model
from distgp.ops.structure import structure_rows
from distgp.representation.context import ModelOnGraph, PicklesFieldsOnly
from distgp.representation.items import Representation
from distgp.representation.structure import applied_to
from distgp.runner import TableRunner
from distgp.sampling.graph import Graph
from distgp.settings import EmbedSettings
from distgp.store.feature_store import FeatureStore
from distgp.store.reader import Store, list_column
from distgp.tasks.ids import Ids
from distgp.tasks.items import Items


@dataclass
class _Columns(PicklesFieldsOnly):
    """All that a worker needs to compute the list columns of any items."""

    context: ModelOnGraph
    pooling: str
    has_structure: bool
    #: The statistics of the representation, or None if that is not wanted.
    state: Tensors | None

    @cached_property
    def _representation(self) -> Representation | None:
        return None if self.state is None else Representation(self.context, self.state)

    @cached_property
    def _structure(self) -> FeatureStore | None:
        structure = self.context.model.structure_for(self.context.graph.manifest)
        return structure_rows(self.context.graph, structure) if self.has_structure and structure else None

    def prepared(self) -> "_Columns":
        """Return this object once its arrays are in the cache and its statistics are fitted, for all workers alike."""
        self.of(Items.none(self.context.level))
        return self

    def of(self, items: Items) -> tuple[Items, dict[str, Tensor]]:
        """Return the items, and their [items, width] rows by the name of the column."""
        context = self.context
        columns = {"z": context.vectors(context.embeddings, items.tensor, self.pooling)}
        if self._structure:
            columns["structure"] = self._structure.take(items.tensor.to(context.graph.device))
        if self._representation:
            columns["representation"] = self._representation.rows(items)
        return items, {name: rows.cpu() for name, rows in columns.items()}


class Embedder(TableRunner):
    """The runner of `embed`."""

    settings: EmbedSettings

    def __init__(self, settings: EmbedSettings) -> None:
        self.settings = settings
        self.store = Store.open(settings.store)
        self.stores = [self.store]
        self.model = Model.load_for(settings.model, self.store)
        self.ids = Ids(self.store, settings.level or ("graph" if self.store.manifest.graphs else "node"))
        if settings.representation:
            self.model.check_plain("--representation")
        self.has_structure = self.model.structure_for(self.store.manifest) is not None
        if not self.has_structure and self.model.structures and self.ids.level == "node":
            logger.info("The model's structure vectors belong to another graph, so that column is left out.")

    def run(self, output: TableOutput, executor: Executor, graph: Graph) -> Any:
        tables = self._tables(output, executor, graph)
        first = next(tables)
        return output.write(first.schema, chain([first], tables), f"{self.ids.level} embeddings")

    def _tables(self, output: TableOutput, executor: Executor, graph: Graph) -> Iterator[pa.Table]:
        settings = self.settings
        model = applied_to(self.model, graph, output.scratch, executor, has_views=settings.representation)
        context = ModelOnGraph(model, graph, self.ids.level, torch.device(executor.device))
        state = Representation.initial_state(context) if settings.representation else None
        job = executor.once(_Columns.prepared, _Columns(context, settings.pooling, self.has_structure, state))
        blocks = self.ids.blocks(max(1, graph.SPAN_VALUES // model.record.width))
        for items, columns in executor.map(_Columns.of, job, blocks):
            yield pa.table(
                self.ids.columns(items) | {name: list_column(rows.numpy()) for name, rows in columns.items()}
            )
