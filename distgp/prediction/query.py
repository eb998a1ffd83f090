"""One question to saved prompts: its tasks, its items, and the tables that answer it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from typing import Any

import numpy as np
import pyarrow as pa

from distgp.config import choices
from distgp.errors import InputError
from distgp.executor import Executor
from distgp.log import counted, logger
from distgp.nn.model import Model
from distgp.prediction.answers import AnswerLabels, Answers, AnswerTable
from distgp.prediction.every_item import ItemAnswerer
from distgp.prediction.explainer import Explainer, check_explainable
from distgp.prediction.selection import PromptReader, SavedTask, saved_tasks, with_all_classes, with_label
from distgp.prediction.top_items import TopItems
from distgp.prediction.top_links import TopLinks
from distgp.settings import Question
from distgp.store.reader import Store
from distgp.store.schema import TimeRange
from distgp.tables.dialect import Hints
from distgp.tasks.items import Ids
from distgp.tasks.population import Population
from distgp.tasks.times import has_times
from distgp.tuning.links.runner import check_linkable
from distgp.tuning.saved import MODEL, SavedPrompts
from distgp.tuning.spec import BLOCK, TunerSpec

#: The links for each source, where `tune --links`'s prompt is asked about nothing else.
DEFAULT_LINKS = 10
#: So many choices of tasks and classes are kept ready for further questions.
KEPT_CHOICES = 32


@dataclass(frozen=True)
class _Choice:
    """Some tasks, with the classes that are asked about."""

    tasks: list[SavedTask]
    labels: AnswerLabels
    #: In a typed graph: by the name of each table, the indices of the tasks that are about it.
    by_table: dict[str, np.ndarray]
    #: What `ItemAnswerer` has bound, for each table's tasks.
    bound: dict[str | None, dict]


class PromptsOnStore:
    """What all questions share. If it is `warm`, it holds the prompts in memory, and an index of the ids."""

    def __init__(self, saved: SavedPrompts, store: Store, warm: bool = False) -> None:
        if saved.model_record.layout:
            Model.load_for(saved.folder / MODEL, store)
        self.saved = saved
        self.store = store
        self.is_own_store = store.manifest.continues(saved.record.store.fingerprint)
        self.reader = PromptReader(saved.folder, keeps_all=warm)
        self.ids = Ids(store, saved.record.level, indexed=warm)
        self.choice = lru_cache(KEPT_CHOICES)(self._choice)

    @cached_property
    def population(self) -> Population | None:
        if not self.is_own_store:
            logger.info("This is not the store that the prompts were tuned on, so no item is left out as labelled.")
            return None
        if self.saved.record.version == 1:
            logger.warning("these prompts do not record their labelled items, so lists may hold them. Tune again.")
        return Population(self.store, self.saved.record.level)

    def _choice(self, names: tuple[str, ...] | None, label: str | None, all_classes: bool) -> _Choice:
        saved = self.saved
        tasks = saved_tasks(saved, names)
        if saved.record.failed and names is None:
            logger.warning(f"{saved.record.failed:,} tasks failed in tuning, and have no predictions.")
        if label is not None:
            tasks = with_label(tasks, label, saved.name)
        else:
            tasks = [task if task.has_classes and not all_classes else with_all_classes(task) for task in tasks]
        if doubtful := [task.record.name for task in tasks if task.record.reliable is False]:
            logger.info(f'Not reliable: {len(doubtful):,} of {counted(len(tasks), "task")}, such as "{doubtful[0]}".')
        tables = [task.record.kind for task in tasks]
        by_table = {name: np.flatnonzero([table == name for table in tables]) for name in dict.fromkeys(tables) if name}
        return _Choice(tasks, AnswerLabels(tasks, saved.tasks), by_table, {})


class Query:
    def __init__(
        self, prompts: PromptsOnStore, question: Question, items: Any, hints: Hints, as_text: bool = False
    ) -> None:
        """`items` is a user's table, or None for all. `as_text` gives times back as they were typed."""
        self.prompts = prompts
        self.record = record = prompts.saved.record
        self.store = prompts.store
        self.explains = question.explain
        if question.explain:
            check_explainable(prompts.saved)
        names = None if question.task is None else tuple(question.task)
        self._choice = prompts.choice(names, question.label, question.all_classes or bool(question.top))
        self.tasks = self._choice.tasks
        self.ids = prompts.ids.for_question(list(self._choice.by_table), as_text)
        self.items = None
        if items is not None:
            may_be_sources = record.links == "edges" or bool(record.links and question.top)
            self.items = self.ids.read(items, hints, question.skip_unknown, may_be_sources)
        if self.store.manifest.is_relational:
            self.items = self._of_kinds_and_times(self.items)
        self.top = question.top
        if record.links == "edges" and self.top is None and (self.items is None or self.items.ndim == 1):
            logger.info(f"Each source gets its {DEFAULT_LINKS} best new links; --top changes that.")
            self.top = DEFAULT_LINKS
        self.lists_links = bool(record.links and self.top)
        if self.lists_links:
            check_linkable(self.store)
            if self.tasks[0].classes == (0,):
                raise InputError('predict: --top lists links, whose label is "1". Give that, or leave out --label.')
        self.table = AnswerTable(self.ids, self._choice.labels, ranked=self.top is not None, explained=question.explain)
        #: The items, or for lists of links their sources.
        self.count = len(self.items) if self.items is not None else getattr(self.store.manifest, self._population_name)

    @property
    def _population_name(self) -> str:
        return "nodes" if self.lists_links else f"{self.record.level}s"

    @property
    def rows(self) -> int:
        """The most that its answer can have."""
        if self.top and self.lists_links:
            return len(self.tasks) * self.count * min(self.top, self.store.manifest.nodes)
        return sum(len(task.classes or [None]) for task in self.tasks) * min(self.count, self.top or self.count)

    def _of_kinds_and_times(self, items: np.ndarray | None) -> np.ndarray | None:
        """By default the items are all rows of the tasks' kinds. Timed prompts always answer at a time."""
        record = self.record
        span = self.store.manifest.time
        if (rows := self.ids.rows) and items is None:
            items = np.concatenate([rows.nodes_of(kind) for kind in rows.expected])
        elif rows and items is not None:
            is_asked = np.isin(rows.index.kind_of(items.reshape(len(items), -1)[:, 0]), rows.expected)
            if not is_asked.any():
                kinds = choices(self._choice.by_table)
                raise InputError(f"predict: the tasks are about {kinds}, and no item is of that kind.")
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
        saved = self.prompts.saved
        until = saved.model_record.until
        if not saved.honours_time:
            raise InputError(
                f"The items have times, but {saved.name} know no time, and would read rows from after an item's. "
                "Pretrain and tune with the default method; or remove the items' column of times."
            )
        if until is not None and times.min() < until:
            logger.warning(
                f"the model has seen the rows up to {span.show(until)}, and items are from "
                f"{span.show(int(times.min()))} on. To test on the past, pretrain with --until."
            )

    def tables(self, spec: TunerSpec, executor: Executor) -> Iterator[pa.Table]:
        answers = self._answers(spec, executor)
        if self.explains:
            explainer = Explainer(spec, self.prompts.reader, self.tasks, self.prompts.is_own_store)
            answers = executor.map(Explainer.explained, explainer, answers)
        return map(self.table.of, answers)

    def _answers(self, spec: TunerSpec, executor: Executor) -> Iterator[Answers]:
        """In a typed graph, each task answers for the items of its own kind."""
        if self.ids.rows is None or self.items is None:
            yield from self._answers_of(None, self.tasks, self.items, spec, executor)
            return
        kinds = self.ids.rows.index.kind_of(self.items.reshape(len(self.items), -1)[:, 0])
        for name, chosen in self._choice.by_table.items():
            if len(items := self.items[kinds == self.ids.rows.names.index(name)]):
                for answers in self._answers_of(name, [self.tasks[index] for index in chosen], items, spec, executor):
                    yield answers._replace(tasks=chosen[answers.tasks])

    def _answers_of(
        self,
        table: str | None,
        tasks: Sequence[SavedTask],
        items: np.ndarray | None,
        spec: TunerSpec,
        executor: Executor,
    ) -> Iterator[Answers]:
        reader = self.prompts.reader
        blocks = partial(self._blocks, items)
        if self.top is None:
            return ItemAnswerer(spec, reader, tasks, self._choice.bound.setdefault(table, {})).answers(blocks, executor)
        if self.lists_links:
            return TopLinks(spec, reader, tasks, self.top).answers(items, executor)
        count = self.count if items is None else len(items)
        return TopItems(spec, reader, tasks, self.top, self.prompts.population).answers(blocks, count, executor)

    def _blocks(self, items: np.ndarray | None) -> Iterator[np.ndarray]:
        if items is None:
            return self.ids.blocks(BLOCK)
        return (items[first : first + BLOCK] for first in range(0, len(items), BLOCK))
