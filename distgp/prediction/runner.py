"""The runs of `predict` and `embed`, which stream answers and embeddings under the user's own ids."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from distgp.executor import Executor
from distgp.io.output import TableOutput
from distgp.log import log_notes, logger
from distgp.nn.model import Model
from distgp.ops.structure import structure_rows
from distgp.prediction.query import Query
from distgp.prediction.selection import PromptsOnStore
from distgp.representation.context import ModelOnGraph
from distgp.runner import TableRunner
from distgp.sampling.graph import Graph
from distgp.settings import EmbedSettings, PredictSettings
from distgp.store.reader import Store, list_column
from distgp.tables.delimited import Hints
from distgp.tasks.ids import Ids
from distgp.tasks.items import Items
from distgp.tuning.base import BLOCK, GPU_SHARE
from distgp.tuning.methods import TUNERS
from distgp.tuning.prompt_set import PromptSet

#: The number of predictions from which a job is worth starting Ray for, with a tuner as cheap as GraphPrompt.
LARGE_ROWS = 3e8
#: The fewest blocks of items for which it pays that another worker opens the graph and the prompts.
MIN_BLOCKS_PER_WORKER = 16
#: For up to this many items, arrays that neither the model nor the cache has are computed only where they are needed.
FEW_ITEMS = 256
#: The number of sources from which recommending links is worth starting Ray for.
LARGE_SOURCES = 100_000


class PredictRunner(TableRunner):
    """The runner of `predict`."""

    gpus = GPU_SHARE
    settings: PredictSettings

    def __init__(self, settings: PredictSettings) -> None:
        self.settings = settings
        self.saved = PromptSet.open(settings.prompts)
        self.stores = [self.saved.store(settings.store)]
        is_text = str(settings.out).lower().endswith((".csv", ".tsv"))
        prompts = PromptsOnStore(self.saved, self.stores[0])
        self.query = query = Query(prompts, settings, settings.items, Hints.of(settings, "items"), is_text)
        cost = self.saved.tuner_class.COST / TUNERS["graphprompt"].COST
        self.large = (
            query.count > LARGE_SOURCES if query.lists_links else len(query.tasks) * query.count * cost > LARGE_ROWS
        )

    def useful_workers(self, device: str) -> int:
        return max(super().useful_workers(device), self.query.count // BLOCK // MIN_BLOCKS_PER_WORKER)

    def run(self, output: TableOutput, executor: Executor, graph: Graph) -> Any:
        query = self.query
        executor.check_readable(self.saved.folder)
        is_few = query.items is not None and query.items.ids.size <= FEW_ITEMS
        spec, notes = self.saved.prepared(graph, executor, is_few and query.top is None and not query.explains)
        log_notes(note for note in notes if note not in self.saved.record.notes)
        return output.write(query.table.schema, query.tables(spec, executor), "predictions")


class Embedder(TableRunner):
    """The runner of `embed`."""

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
            self.schema = self.schema.append(pa.field("structure", pa.list_(pa.float32(), self.structure.record.width)))
        elif self.model.structures and self.ids.level == "node":
            logger.info("The model's structure vectors belong to another graph, so that column is left out.")

    def run(self, output: TableOutput, executor: Executor, graph: Graph) -> Any:
        return output.write(self.schema, self._tables(graph, executor), f"{self.ids.level} embeddings")

    def _tables(self, graph: Graph, executor: Executor) -> Iterator[pa.Table]:
        model = self.model.transferred(graph, executor)
        context = ModelOnGraph(model, graph, self.ids.level, torch.device(executor.device))
        executor.once(lambda context: context.embeddings.width, context)
        blocks = self.ids.blocks(max(1, graph.SPAN_VALUES // model.record.width))
        structure = structure_rows(graph, self.structure) if self.structure else None
        for items, z in executor.map(_vectors, (context, self.pooling), blocks):
            columns = [*self.ids.columns(items).values(), list_column(z)]
            if structure:  # Each block is a contiguous range of nodes.
                columns.append(list_column(structure.span(int(items.ids[0]), int(items.ids[-1]) + 1).cpu().numpy()))
            yield pa.table(columns, schema=self.schema)


def _vectors(job: tuple[ModelOnGraph, str], items: Items) -> tuple[Items, np.ndarray]:
    context, pooling = job
    return items, context.vectors(context.embeddings, items.tensor, pooling).cpu().numpy()
