"""Apply saved prompts, and stream their answers under the user's own ids."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from distgp.errors import InputError
from distgp.executor import Executor
from distgp.io.table_writer import TableOutput
from distgp.log import counted, log_notes, logger
from distgp.nn.derived.propagation import few_nodes
from distgp.prediction.answers import Answers, AnswerTable
from distgp.prediction.every_item import ItemAnswerer
from distgp.prediction.selection import PromptReader, SavedTask, saved_tasks, with_all_classes, with_label
from distgp.prediction.top_items import TopItems
from distgp.prediction.top_links import TopLinks
from distgp.runner import TableRunner
from distgp.sampling.graph import Graph
from distgp.settings import PredictSettings
from distgp.tables.dialect import Hints
from distgp.tasks.items import Ids
from distgp.tasks.population import Population
from distgp.tuning.links.runner import check_linkable
from distgp.tuning.methods import TUNERS
from distgp.tuning.saved import SavedPrompts
from distgp.tuning.spec import BLOCK, GPU_SHARE, TunerSpec

#: Predictions from which a job repays Ray's start-up, for a tuner as cheap as GraphPrompt.
LARGE_ROWS = 3e8
#: A worker has to open the graph and the prompts, which fewer blocks of items do not repay.
MIN_BLOCKS_PER_WORKER = 16
#: `LARGE_ROWS` in nodes that get new links.
LARGE_SOURCES = 100_000
#: The links for each source, where `tune --links`'s prompt is asked about nothing else.
DEFAULT_LINKS = 10


class Predictor(TableRunner):
    gpus = GPU_SHARE
    settings: PredictSettings

    def __init__(self, settings: PredictSettings) -> None:
        self.settings = settings
        self.saved = SavedPrompts.open(settings.prompts)
        record = self.saved.record
        self.store = self.saved.store(settings.store)
        self.stores = [self.store]
        self.ids = Ids(self.store, record.level)
        self.items = None
        if settings.items is not None:
            may_be_sources = record.links == "edges" or bool(record.links and settings.top)
            self.items = self.ids.read(
                settings.items, Hints.of(settings, "items"), settings.skip_unknown, may_be_sources
            )
        self.top = settings.top
        if record.links == "edges" and self.top is None and (self.items is None or self.items.ndim == 1):
            logger.info(f"Each source gets its {DEFAULT_LINKS} best new links; --top changes that.")
            self.top = DEFAULT_LINKS
        self.tasks = self._chosen_tasks()
        self.table = AnswerTable(self.ids, self.tasks, self.saved.tasks, ranked=self.top is not None)
        self.count = getattr(self.store.manifest, f"{record.level}s") if self.items is None else len(self.items)
        self.large = len(self.tasks) * self.count * TUNERS[record.method].COST / TUNERS["graphprompt"].COST > LARGE_ROWS
        if record.links and self.top:
            check_linkable(self.store)
            self.large = (self.store.manifest.nodes if self.items is None else len(self.items)) > LARGE_SOURCES

    def useful_workers(self, device: str) -> int:
        return max(super().useful_workers(device), self.count // BLOCK // MIN_BLOCKS_PER_WORKER)

    def _chosen_tasks(self) -> list[SavedTask]:
        settings = self.settings
        record = self.saved.record
        tasks = saved_tasks(self.saved, settings.task)
        if record.failed and settings.task is None:
            logger.warning(f"{record.failed:,} tasks failed in tuning, and have no predictions.")
        if settings.label is not None:
            tasks = with_label(tasks, settings.label, self.saved.folder)
        elif settings.all_classes or self.top:
            tasks = list(map(with_all_classes, tasks))
        else:
            tasks = [task if task.kind == 2 else with_all_classes(task) for task in tasks]
        if record.links and self.top and tasks[0].classes == (0,):
            raise InputError('predict: --top lists links, whose label is "1". Give that, or leave out --label.')
        if doubtful := [task.record.name for task in tasks if task.record.reliable is False]:
            logger.info(f'Not reliable: {len(doubtful):,} of {counted(len(tasks), "task")}, such as "{doubtful[0]}".')
        return tasks

    def run(self, output: TableOutput, executor: Executor, graph: Graph) -> Any:
        executor.check_readable(self.saved.folder)
        graph.on_demand = self.items is not None and self.items.size <= few_nodes(graph) and self.top is None
        spec, notes = self.saved.prepared(graph, executor)
        log_notes(note for note in notes if note not in self.saved.record.notes)
        return output.write(self.table.schema, map(self.table.of, self._answers(spec, executor)), "predictions")

    def _answers(self, spec: TunerSpec, executor: Executor) -> Iterator[Answers]:
        reader = PromptReader(self.saved.folder)
        if self.top is None:
            return ItemAnswerer(spec, reader, self.tasks).answers(self._blocks, executor)
        if self.saved.record.links:
            return TopLinks(spec, reader, self.tasks, self.top).answers(self.items, executor)
        top = TopItems(spec, reader, self.tasks, self.top, self._population())
        return top.answers(self._blocks, self.count, executor)

    def _population(self) -> Population | None:
        record = self.saved.record
        if record.store.fingerprint != self.store.manifest.fingerprint:
            logger.info("This is not the store that the prompts were tuned on, so no item is left out as labelled.")
            return None
        if record.version == 1:
            logger.warning("these prompts do not record their labelled items, so lists may hold them. Tune again.")
        return Population(self.store, record.level)

    def _blocks(self) -> Iterator[np.ndarray]:
        if self.items is None:
            return self.ids.blocks(BLOCK)
        return (self.items[first : first + BLOCK] for first in range(0, len(self.items), BLOCK))
