"""Apply saved prompts, and stream their answers under the user's own ids."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from distgp.config import choices
from distgp.errors import InputError
from distgp.executor import Executor
from distgp.io.table_writer import TableOutput
from distgp.log import counted, log_notes, logger
from distgp.nn.derived.propagation import few_nodes
from distgp.nn.model import Model
from distgp.prediction.answers import Answers, AnswerTable
from distgp.prediction.every_item import ItemAnswerer
from distgp.prediction.selection import PromptReader, SavedTask, saved_tasks, with_all_classes, with_label
from distgp.prediction.top_items import TopItems
from distgp.prediction.top_links import TopLinks
from distgp.runner import TableRunner
from distgp.sampling.graph import Graph
from distgp.settings import PredictSettings
from distgp.store.schema import TimeRange
from distgp.tables.dialect import Hints
from distgp.tasks.items import Ids
from distgp.tasks.population import Population
from distgp.tasks.times import has_times
from distgp.tuning.links.runner import check_linkable
from distgp.tuning.methods import TUNERS
from distgp.tuning.saved import MODEL, SavedPrompts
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
        if self.saved.model_record.layout:
            Model.load_for(self.saved.folder / MODEL, self.store)
        asked = saved_tasks(self.saved, settings.task)
        self.kinds = list(dict.fromkeys(task.record.kind for task in asked if task.record.kind))
        is_text = str(settings.out).lower().endswith((".csv", ".tsv"))
        self.ids = Ids(self.store, record.level, self.kinds, is_text)
        self.items = None
        if settings.items is not None:
            may_be_sources = record.links == "edges" or bool(record.links and settings.top)
            self.items = self.ids.read(
                settings.items, Hints.of(settings, "items"), settings.skip_unknown, may_be_sources
            )
        if self.store.manifest.is_relational:
            self.items = self._of_kinds_and_times(self.items)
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

    def _of_kinds_and_times(self, items: np.ndarray | None) -> np.ndarray | None:
        """By default the items are all rows of the tasks' kinds. Timed prompts always answer at a time."""
        record = self.saved.record
        span = self.store.manifest.time
        if (rows := self.ids.rows) and items is None:
            items = np.concatenate([rows.index.nodes_of(kind) for kind in rows.expected])
        elif rows and items is not None:
            is_asked = np.isin(rows.index.kind_of(items.reshape(len(items), -1)[:, 0]), rows.expected)
            if not is_asked.any():
                raise InputError(f"predict: the tasks are about {choices(self.kinds)}, and no item is of that kind.")
            if not is_asked.all():
                logger.info(f"Left out {counted(int((~is_asked).sum()), 'item')} of kinds that no task is about.")
            items = items[is_asked]
        if span and items is not None and has_times(items, record.level):
            self._check_times(items[:, -1], span)
        elif span and record.timed and not record.links:
            logger.info(
                f"The items have no times, so the answers are as of {span.show(span.last)}, the store's latest."
            )
            items = self.ids.at_latest(np.concatenate(list(self.ids.blocks(BLOCK))) if items is None else items)
        return items

    def _check_times(self, times: np.ndarray, span: TimeRange) -> None:
        model = self.saved.model_record
        if not self.saved.honours_time:
            raise InputError(
                f"The items have times, but the prompts in {self.saved.folder} know no time, and would read rows from "
                "after an item's. Pretrain and tune with the default method; or remove the items' column of times."
            )
        if model.until is not None and times.min() < model.until:
            logger.warning(
                f"the model has seen the rows up to {span.show(model.until)}, and items are from "
                f"{span.show(int(times.min()))} on. To test on the past, pretrain with --until."
            )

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
        """In a typed graph, each task answers for the items of its own kind."""
        population = self._population() if self.top and not self.saved.record.links else None
        if self.ids.rows is None or self.items is None:
            yield from self._answers_of(self.tasks, self.items, spec, population, executor)
            return
        kinds = self.ids.rows.index.kind_of(self.items.reshape(len(self.items), -1)[:, 0])
        for name in self.kinds:
            chosen = np.flatnonzero([task.record.kind == name for task in self.tasks])
            items = self.items[kinds == self.ids.rows.names.index(name)]
            if len(chosen) and len(items):
                tasks = [self.tasks[index] for index in chosen]
                for answers in self._answers_of(tasks, items, spec, population, executor):
                    yield answers._replace(tasks=chosen[answers.tasks])

    def _answers_of(
        self,
        tasks: Sequence[SavedTask],
        items: np.ndarray | None,
        spec: TunerSpec,
        population: Population | None,
        executor: Executor,
    ) -> Iterator[Answers]:
        reader = PromptReader(self.saved.folder)
        blocks = partial(self._blocks, items)
        if self.top is None:
            return ItemAnswerer(spec, reader, tasks).answers(blocks, executor)
        if self.saved.record.links:
            return TopLinks(spec, reader, tasks, self.top).answers(items, executor)
        count = self.count if items is None else len(items)
        return TopItems(spec, reader, tasks, self.top, population).answers(blocks, count, executor)

    def _population(self) -> Population | None:
        record = self.saved.record
        if record.store.fingerprint != self.store.manifest.fingerprint:
            logger.info("This is not the store that the prompts were tuned on, so no item is left out as labelled.")
            return None
        if record.version == 1:
            logger.warning("these prompts do not record their labelled items, so lists may hold them. Tune again.")
        return Population(self.store, record.level)

    def _blocks(self, items: np.ndarray | None) -> Iterator[np.ndarray]:
        if items is None:
            return self.ids.blocks(BLOCK)
        return (items[first : first + BLOCK] for first in range(0, len(items), BLOCK))
