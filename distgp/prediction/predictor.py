"""Prompts that stay open for many small questions, and that follow their updates and their store's appends."""

import gc
import os
import threading
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import pyarrow as pa
from pandas import DataFrame

from distgp.allocator import release_freed_memory
from distgp.config import digest
from distgp.errors import InputError
from distgp.executor import Executor
from distgp.formats.manifest import Label, Manifest
from distgp.formats.prompts import PromptsRecord
from distgp.formats.records import ModelRecord
from distgp.io.location import Location
from distgp.log import muted
from distgp.prediction.new_texts import TextQuery, new_texts
from distgp.prediction.query import Query
from distgp.prediction.selection import KEPT_CHOICES, PromptsOnStore, saved_tasks
from distgp.prediction.words import in_words, open_prompts
from distgp.sampling.graph import LocalGraph
from distgp.settings import Question
from distgp.tables.delimited import Hints
from distgp.tasks.classes import read_classes
from distgp.tasks.items import Items
from distgp.tasks.population import idle_times
from distgp.tuning.scores import score_table


class TooManyRows(InputError):
    """The error for a question whose answer would have more rows than a limit allows."""


class Snapshot:
    """The prompts and their store as they were at one time, with all that answering needs in memory or mapped."""

    def __init__(self, prompts: Location, store: str | None) -> None:
        record = prompts / (ModelRecord if ModelRecord.found_in(prompts) else PromptsRecord).FILE
        self._seen = {record: _content(record)}
        self.saved = saved = open_prompts(prompts, store)
        file = saved.store(store).location / Manifest.FILE
        self._seen[file] = _content(file)  # This is noted before the store is read, so that no change is missed.
        self.prompts = PromptsOnStore(saved, saved.store(store), warm=True)
        #: A hash that changes with every append and every update.
        self.version = digest(self.prompts.store.manifest.fingerprint, saved.record.model_dump(mode="json")["files"])
        self.spec, _ = saved.prepared(LocalGraph(self.prompts.store), Executor(), resident=True)
        # Tuners cache results, so threads take turns. A server re-enters the lock while a large question is paused.
        self._lock = threading.RLock()
        self._in_words = lru_cache(KEPT_CHOICES)(self._fitted_to)
        self._warm_up()

    def _warm_up(self) -> None:
        """Read now all that any question may need, because the files may be gone by the time that it is asked."""
        prompts = self.prompts
        if not self.saved.tasks:
            self.answer(Question(top=1), None, classes=["anything"])  # This loads the text model.
            return
        for task in saved_tasks(self.saved, None):
            prompts.reader.labelled(task)
        if prompts.has_own_items:
            for name in {task.population for task in self.saved.tasks if task.population}:
                prompts.listed(name)
        if rows := prompts.ids.rows:
            first = Items.concat(
                [rows.nodes_of(table)[:1] for table in {task.kind for task in self.saved.tasks if task.kind}]
            )
        else:
            first = next(prompts.ids.blocks(1), Items.none(self.saved.record.level))
        if prompts.population:
            prompts.population.node_type_of(first)
        if self.saved.record.timed:
            idle_times(prompts.all_items.graph, first.at(0))
        if len(first):
            self.answer(Question(), pa.table(prompts.ids.columns(first)))

    def is_outdated(self) -> bool:
        return any(_content(file) != content for file, content in self._seen.items())

    def _fitted_to(self, classes: tuple[tuple[Label, tuple[tuple[Label, str], ...]], ...]) -> PromptsOnStore:
        return in_words(self.prompts, self.spec, {task: dict(own) for task, own in classes})

    def answer(self, question: Question, items: Any, max_rows: int | None = None, classes: Any = None) -> pa.Table:
        """Answer for a table of items or of new texts. With `classes`, those define the tasks."""
        with self._lock, muted():
            prompts = self.prompts
            if classes is not None:
                defined = read_classes(classes, Hints())
                prompts = self._in_words(tuple((task, tuple(own.items())) for task, own in defined.items()))
            if (texts := new_texts(items)) is not None:
                return self._rows(TextQuery(prompts, question, texts), max_rows)
            return self._rows(Query(prompts, question, items, Hints()), max_rows)

    def grid(self, question: Question, items: pa.Table, max_rows: int) -> pa.Table | None:
        """Return the answer only if it runs through all rows of `items` in order, once for each task and class."""
        with self._lock, muted():
            query = Query(self.prompts, question, items, Hints())
            return self._rows(query, max_rows) if query.runs_through(len(items)) else None

    def _rows(self, query: Query | TextQuery, max_rows: int | None) -> pa.Table:
        if max_rows is not None and query.rows > max_rows:
            raise TooManyRows(
                f"The answer would have {query.rows:,} rows, more than the limit of {max_rows:,}. "
                "Ask about fewer items, tasks or classes."
            )
        tables = list(query.tables(self.spec, Executor()))
        return pa.concat_tables(tables) if tables else query.table.schema.empty_table()


def _content(file: Location) -> bytes:
    return file.read() if file.exists() else b""


class LivePrompts:
    """The current `Snapshot` of some prompts, which is replaced when they or their store change."""

    def __init__(self, prompts: str | os.PathLike[str], store: str | os.PathLike[str] | None) -> None:
        self._sources = (Location.of(prompts), None if store is None else Location.of(store).uri)
        self.snapshot = Snapshot(*self._sources)

    def refresh(self) -> bool:
        """Load any changes, and return whether there were some. The old snapshot serves until the new one is ready."""
        if not self.snapshot.is_outdated():
            return False
        self.snapshot = Snapshot(*self._sources)
        gc.collect()  # The old tuner and its views form reference cycles.
        pa.default_memory_pool().release_unused()
        release_freed_memory()
        return True


def items_table(items: Sequence[Mapping[str, Any]]) -> pa.Table:
    """Turn a list of items into a table. Cells become text, as in a CSV file, so that 7 and "7" may be mixed."""
    names = dict.fromkeys(name for item in items for name in item)
    columns = {name: [None if item.get(name) is None else str(item[name]) for item in items] for name in names}
    return pa.table({name: pa.array(cells, pa.string()) for name, cells in columns.items()})


class Predictor:
    """Saved prompts that stay open, and answer as `distgp.predict` does in milliseconds on the CPU. It is thread-safe.

    Args:
        prompts: The result of `distgp tune`. On a store with text it may also be that of `distgp pretrain`, which
            answers questions in words.
        store: Another store with the same features. Default: the one that the prompts were tuned on.
    """

    def __init__(self, prompts: str | os.PathLike[str], *, store: str | os.PathLike[str] | None = None) -> None:
        self._prompts = LivePrompts(prompts, store)

    @property
    def tasks(self) -> DataFrame:
        """One row for each task, as `distgp.tune` returns them."""
        return score_table(self._prompts.snapshot.saved.tasks).to_pandas()

    def predict(
        self,
        items: Any = None,
        *,
        classes: Any = None,
        task: str | int | Sequence[str | int] | None = None,
        label: str | int | None = None,
        all_classes: bool = False,
        top: int | None = None,
        explain: bool = False,
        skip_unknown: bool = False,
    ) -> DataFrame:
        """Return predictions, with the same arguments and rows as `distgp.predict`.

        `items` may also be a list such as [{"id": "u7"}]. On a store with text, it may instead hold new texts, in
        the one column "text". `classes` asks a question in words in place of the saved tasks, and takes what
        `distgp.tune` takes, such as ["sports", "politics"].
        """
        given = {name: value for name, value in locals().items() if name in Question.model_fields}
        if isinstance(items, list) and items and isinstance(items[0], Mapping):
            items = items_table(items)
        return self._prompts.snapshot.answer(Question.parse(given, "predict"), items, classes=classes).to_pandas()

    def refresh(self) -> bool:
        """Load any appended rows and updated prompts, and return whether there were any.

        Other threads get answers from the earlier state meanwhile, and go on getting them if loading fails.
        """
        return self._prompts.refresh()
