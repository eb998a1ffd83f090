"""One question to saved prompts: its tasks, its items, and the tables that answer it."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from distgp.config import choices
from distgp.errors import InputError
from distgp.executor import Executor
from distgp.formats.prompts import LINKS
from distgp.log import counted, logger
from distgp.prediction.answers import Answers, AnswerTable, Explainer, ItemAnswerer, check_explainable
from distgp.prediction.selection import ActiveItems, Group, PromptsOnStore, SavedTask, before_outliers
from distgp.prediction.top_lists import TopItems, TopLinks
from distgp.settings import Question
from distgp.tables.delimited import Hints
from distgp.tasks.items import Items
from distgp.tuning.base import BLOCK, TunerSpec
from distgp.tuning.links.tuner import check_linkable

#: The number of new links that link prompts list for each source, if the user gives neither pairs nor `--top`.
DEFAULT_LINKS = 10


class _Part(NamedTuple):
    """The items that one group of tasks answers for. None stands for all items of the store."""

    group: Group
    items: Items | None
    active: ActiveItems | None = None


class Query:
    """A checked question to saved prompts, which `predict`, `Predictor` and the server all answer in the same way."""

    def __init__(
        self, prompts: PromptsOnStore, question: Question, items: Any, hints: Hints, as_text: bool = False
    ) -> None:
        """Read and check the question.

        `items` is the user's table, or None for all items. If `as_text`, answers show times as they were typed.
        """
        self.prompts = prompts
        self.record = record = prompts.saved.record
        self.store = prompts.ids.store
        self.explains = question.explain
        if question.explain:
            check_explainable(prompts.saved)
        names = None if question.task is None else tuple(question.task)
        choose = partial(prompts.choice, names, question.label, question.all_classes or bool(question.top))
        self._choice = choose("")
        self.ids = prompts.ids.for_question(self._choice.tables, as_text)
        #: The items that the user has named, if any.
        self.items = None
        if items is not None:
            may_be_sources = record.method == LINKS or bool(record.links and question.top)
            self.items = self._checked(self.ids.read(items, hints, question.skip_unknown, may_be_sources))
            self._choice = choose("at a time" if self.items.is_timed and not record.timed else "")
        self.tasks = self._choice.tasks
        self.top = question.top
        if record.method == LINKS and self.top is None and (self.items is None or self.items.level == "node"):
            logger.info(f"Each source gets its {DEFAULT_LINKS} best new links; --top changes that.")
            self.top = DEFAULT_LINKS
        self.lists_links = bool(record.links and self.top)
        if self.lists_links:
            check_linkable(self.store)
            if self.tasks[0].classes == (0,):
                raise InputError('predict: --top lists links, whose label is "1". Give that, or leave out --label.')
        self._parts = list(map(self._part, self._choice.groups))
        if record.timed and not record.links and (self.items is None or not self.items.is_timed):
            self._parts = self._at_latest(self._parts)
        self.table = AnswerTable(self.ids, self._choice.labels, ranked=self.top is not None, explained=question.explain)
        #: The most items that any task answers for. For lists of links, it counts their sources.
        self.count = max(map(self._count, self._parts))

    def _count(self, part: _Part) -> int:
        everything = "nodes" if self.lists_links else f"{self.record.level}s"
        return getattr(self.store.manifest, everything) if part.items is None else len(part.items)

    @property
    def rows(self) -> int:
        """An upper bound on the number of rows in the answer."""
        if self.top and self.lists_links:
            return len(self.tasks) * self.count * min(self.top, self.store.manifest.nodes)
        return sum(
            len(self.tasks[index].classes or [None]) * min(self._count(part), self.top or self.count)
            for part in self._parts
            for index in self._choice.groups[part.group]
        )

    def runs_through(self, count: int) -> bool:
        """Return whether each task that answers does so for `count` items, in one run for each of its classes."""
        return self.top is None and count <= BLOCK and all(self._count(part) in (0, count) for part in self._parts)

    def _checked(self, items: Items) -> Items:
        """Return the user's items without those from tables that no task is about.

        Refuse times that would be ignored.
        """
        saved = self.prompts.saved
        if items.is_timed and not saved.honours_time:
            raise InputError(
                f"The items have times, but {saved.name} cannot use times, and would read rows from after an item's. "
                "Pretrain and tune with the default method; or remove the items' column of times."
            )
        if (rows := self.ids.rows) is None:
            return items
        is_asked = np.isin(rows.index.type_of(items.ids), rows.expected)
        if not is_asked.any():
            tables = choices(self._choice.tables)
            raise InputError(f"predict: the tasks are about {tables}, and no item is of that kind.")
        if not is_asked.all():
            logger.info(f"Left out {counted(int((~is_asked).sum()), 'item')} of kinds that no task is about.")
        return items[is_asked]

    def _part(self, group: Group) -> _Part:
        """Return the items that a group answers for: the user's, or else its population, or else all of its table."""
        items = self.items
        rows = self.ids.rows
        if items is None and group.population:
            return _Part(group, self.prompts.listed(group.population).listed)
        if items is None and group.question:
            return _Part(group, self.prompts.meeting(group.question))
        if rows and items is None:
            return _Part(group, rows.nodes_of(str(group.table)))
        if rows and items is not None:
            items = items[rows.index.type_of(items.ids) == rows.names.index(str(group.table))]
        if items is not None and self.top and group.population and self.prompts.has_own_items:
            items = items[self.prompts.listed(group.population).may_hold(items)]
        return _Part(group, items)

    def _at_latest(self, parts: list[_Part]) -> list[_Part]:
        """Give the store's latest time to items that have none. Unless the user named them, keep the active ones."""
        span = self.store.manifest.time
        assert span
        if not all(part.items is not None and part.items.is_timed for part in parts):
            logger.info(
                f"The items have no times, so the answers are as of {span.show(span.last)}, the store's latest."
            )
        timed = []
        for group, items, _ in parts:
            if items is None:
                items = Items.concat(list(self.ids.blocks(BLOCK)))
            if not items.is_timed:
                items = items.at(span.last)
            timed.append(self._active(group, items) if self.items is None else _Part(group, items))
        self.ids.show_times(np.concatenate([part.items.times for part in timed if part.items is not None]))
        return timed

    def _active(self, group: Group, items: Items) -> _Part:
        """Return the part of a group that has only the items which are recently active enough for its tasks."""
        tasks = [self.tasks[index] for index in self._choice.groups[group]]
        graph = self.prompts.all_items.graph
        if (earlier := before_outliers(graph, tasks, items)) is not None:
            assert graph.manifest.time
            items = earlier
            shown = graph.manifest.time.show(int(items.times[0]))
            logger.info(f"Hardly any item has rows after {shown}, so the answers are as of then instead.")
        active, kept = ActiveItems.among(graph, tasks, items)
        if len(kept) < len(items):
            logger.info(
                f"The answers are for the {len(kept):,} of {len(items):,} items that are as recently active as the "
                "labelled ones were. For others, pass --items, or tune with --population."
            )
        return _Part(group, kept, active)

    def tables(self, spec: TunerSpec, executor: Executor) -> Iterator[pa.Table]:
        """Compute the answers, and return them as a stream of Arrow tables."""
        answers = self._answers(spec, executor)
        if self.explains:
            explainer = Explainer(spec, self.prompts.reader, self.tasks, self.prompts.has_own_items)
            answers = executor.map(Explainer.explained, explainer, answers)
        return map(self.table.of, answers)

    def _answers(self, spec: TunerSpec, executor: Executor) -> Iterator[Answers]:
        for part in filter(self._count, self._parts):
            chosen = self._choice.groups[part.group]
            for answers in self._answers_of(part, [self.tasks[index] for index in chosen], spec, executor):
                yield answers._replace(tasks=chosen[answers.tasks])

    def _answers_of(
        self, part: _Part, tasks: Sequence[SavedTask], spec: TunerSpec, executor: Executor
    ) -> Iterator[Answers]:
        reader = self.prompts.reader
        blocks = partial(self._blocks, part.items)
        if self.top is None:
            return ItemAnswerer(spec, reader, tasks, self._choice.bound[part.group], part.active).answers(
                blocks, executor
            )
        if self.lists_links:
            return TopLinks(spec, reader, tasks, self.top).answers(part.items, executor)
        top = TopItems(spec, reader, tasks, self.top, self.prompts.population, part.active)
        return top.answers(blocks, self._count(part), executor)

    def _blocks(self, items: Items | None) -> Iterator[Items]:
        return self.ids.blocks(BLOCK) if items is None else items.blocks(BLOCK)
