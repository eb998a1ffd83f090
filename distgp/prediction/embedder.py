"""Stream a frozen encoder's exact embeddings under the user's own ids."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from distgp.executor import Executor
from distgp.io.output import TableOutput
from distgp.log import logger
from distgp.nn.model import Model
from distgp.representation.structure import structure_rows
from distgp.runner import TableRunner
from distgp.sampling.graph import Graph
from distgp.settings import EmbedSettings
from distgp.store.reader import Store, list_column
from distgp.tasks.items import Ids
from distgp.tuning.base import TunerContext


class Embedder(TableRunner):
    def __init__(self, settings: EmbedSettings) -> None:
        self.settings = settings
        self.pooling = settings.pooling
        self.store = Store.open(settings.store)
        self.stores = [self.store]
        self.model = Model.load_for(settings.model, self.store)
        self.ids = Ids(self.store, settings.level or ("graph" if self.store.manifest.graphs else "node"))
        first_item = pa.table(self.ids.columns(next(self.ids.blocks(1))))
        self.schema = pa.schema([*first_item.schema, ("z", pa.list_(pa.float32(), self.model.record.width))])
        self.structure = self.model.structure_for(self.store.manifest)
        if self.structure:
            self.schema = self.schema.append(pa.field("structure", pa.list_(pa.float32(), self.structure.width)))
        elif self.model.structures and self.ids.level == "node":
            logger.info("The model's structure vectors belong to another graph, so that column is left out.")

    def run(self, output: TableOutput, executor: Executor, graph: Graph) -> Any:
        return output.write(self.schema, self._tables(graph, executor), f"{self.ids.level} embeddings")

    def _tables(self, graph: Graph, executor: Executor) -> Iterator[pa.Table]:
        model = self.model.transferred(graph, executor)
        context = TunerContext(model, graph, self.ids.level, torch.device(executor.device))
        executor.once(lambda context: context.embeddings.width, context)
        blocks = self.ids.blocks(max(1, graph.SPAN_VALUES // model.record.width))
        structure = structure_rows(graph, self.structure) if self.structure else None
        for items, z in executor.map(_vectors, (context, self.pooling), blocks):
            columns = [*self.ids.columns(items).values(), list_column(z)]
            if structure:  # a block is a range of nodes
                columns.append(list_column(structure.span(int(items[0]), int(items[-1]) + 1).cpu().numpy()))
            yield pa.table(columns, schema=self.schema)


def _vectors(job: tuple[TunerContext, str], items: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    context, pooling = job
    return items, context.vectors(context.embeddings, torch.from_numpy(items), pooling).cpu().numpy()
