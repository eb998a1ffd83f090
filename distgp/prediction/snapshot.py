"""Prompts that stay open for many small questions, and that follow their updates and their store's appends."""

import gc
import os
import threading
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from distgp.config import digest
from distgp.errors import InputError
from distgp.executor import Executor
from distgp.formats.manifest import Manifest
from distgp.formats.prompts import PromptsRecord
from distgp.io.location import Location
from distgp.log import muted
from distgp.prediction.opened import PromptsOnStore
from distgp.prediction.query import Query
from distgp.prediction.selection import saved_tasks
from distgp.sampling.graph import LocalGraph
from distgp.settings import Question
from distgp.tables.delimited import Hints
from distgp.tasks.activity import idle_times
from distgp.tuning.saved import SavedPrompts


class Snapshot:
    """The prompts and their store as they were at one time, with all that answering needs in memory or mapped."""

    def __init__(self, prompts: Location, store: str | None) -> None:
        self._seen = {prompts / PromptsRecord.FILE: _content(prompts / PromptsRecord.FILE)}
        self.saved = saved = SavedPrompts.open(prompts, name="the prompts")
        file = saved.store(store).location / Manifest.FILE
        self._seen[file] = _content(file)  # before it is read, so that no change goes unseen
        self.prompts = PromptsOnStore(saved, saved.store(store), warm=True)
        #: Changes with every append and every update.
        self.version = digest(self.prompts.store.manifest.fingerprint, saved.record.model_dump(mode="json")["files"])
        self.spec, _ = saved.prepared(LocalGraph(self.prompts.store), Executor())
        # Tuners keep what they have computed. A server answers one question while another is paused, in one thread.
        self._lock = threading.RLock()
        self._warm_up()

    def _warm_up(self) -> None:
        prompts = self.prompts
        for task in saved_tasks(self.saved, None):
            prompts.reader.labelled(task)
        if prompts.population:
            _ = prompts.population.kinds
        if prompts.has_own_items:
            for name in {task.population for task in self.saved.tasks if task.population}:
                prompts.listed(name)
        if self.saved.record.timed:  # A top list reads the history, whose files may be gone by then.
            idle_times(prompts.all_items.graph, np.zeros((1, 2), np.int64))
        if rows := prompts.ids.rows:
            first = np.concatenate([rows.nodes_of(rows.names.index(str(name)))[:1] for name in self._tables])
        else:
            first = next(prompts.ids.blocks(1), np.zeros(0, np.int64))
        if len(first):
            self.answer(Question(), pa.table(prompts.ids.columns(first)))

    @property
    def _tables(self) -> set[str]:
        return {task.kind for task in self.saved.tasks if task.kind}

    def is_outdated(self) -> bool:
        return any(_content(file) != content for file, content in self._seen.items())

    def answer(self, question: Question, items: Any, max_rows: int | None = None) -> pa.Table:
        with self._lock, muted():
            query = Query(self.prompts, question, items, Hints())
            if max_rows is not None and query.rows > max_rows:
                raise TooManyRows(
                    f"The answer would have {query.rows:,} rows, more than the limit of {max_rows:,}. "
                    "Ask about fewer items, tasks or classes."
                )
            tables = list(query.tables(self.spec, Executor()))
        return pa.concat_tables(tables) if tables else query.table.schema.empty_table()


class TooManyRows(InputError):
    """A question whose answer would be past a limit."""


def _content(file: Location) -> bytes:
    return file.read() if file.exists() else b""


class LivePrompts:
    def __init__(self, prompts: str | os.PathLike[str], store: str | os.PathLike[str] | None) -> None:
        self._sources = (Location.of(prompts), None if store is None else Location.of(store).uri)
        self.snapshot = Snapshot(*self._sources)

    def refresh(self) -> bool:
        """Whether anything has changed. The earlier snapshot stays in place until the next is whole."""
        if not self.snapshot.is_outdated():
            return False
        self.snapshot = Snapshot(*self._sources)
        gc.collect()  # tuners and their views refer to each other
        return True


def items_table(items: Sequence[Mapping[str, Any]]) -> pa.Table:
    """Cells become text, as in a CSV file, so that 7 and "7" may stand side by side."""
    names = dict.fromkeys(name for item in items for name in item)
    columns = {name: [None if item.get(name) is None else str(item[name]) for item in items] for name in names}
    return pa.table({name: pa.array(cells, pa.string()) for name, cells in columns.items()})
