"""The work behind `POST /predict`: a request's size, and its answer, alone or in one product with others."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import pyarrow as pa
from pydantic_core import to_json

from distgp.errors import InputError
from distgp.executor import pause
from distgp.prediction.predictor import Snapshot, TooManyRows, items_table
from distgp.serving import messages
from distgp.serving.messages import PredictRequest
from distgp.settings import Question
from distgp.tasks.classes import classes_table

#: The number of an answer's rows that are converted to JSON between two pauses.
JSON_ROWS = 2048
#: A list of links is chosen from about this many scored candidates.
LINK_CANDIDATES = 250
#: Embedding a text takes about as long as answering this many times for an item.
TEXT_SIZE = 1000


@dataclass
class Asked:
    """A request, with the state of the prompts that it is answered from."""

    snapshot: Snapshot
    request: PredictRequest

    @property
    def size(self) -> int:
        """An estimate of the work, as the number of items times the number of tasks."""
        request = self.request
        saved = self.snapshot.saved
        items = self.snapshot.prompts.store.manifest.nodes if request.items is None else len(request.items)
        if saved.record.links and not any(item.dst is not None for item in request.items or ()):
            items *= max(LINK_CANDIDATES, request.top or 0)
        explained = (request.top or items) * request.explain * messages.MAX_ROWS // messages.MAX_EXPLAINED_ROWS
        embedded = TEXT_SIZE * (len(request.classes or ()) + self._texts)
        return embedded + (items + explained) * (1 if request.classes else len(request.tasks or saved.tasks))

    @property
    def _texts(self) -> int:
        return sum(item.text is not None for item in self.request.items or ())

    @cached_property
    def _items(self) -> list[dict[str, Any]]:
        return [item.model_dump(exclude_none=True) for item in self.request.items or ()]

    @cached_property
    def kind(self) -> Hashable:
        """What requests must have in common to be answered together, or None if this one cannot be.

        That is all but their items' ids. Times count too, because how they are read and shown depends on all of them.
        """
        request = self.request
        if (
            not request.items
            or request.top
            or request.explain
            or request.skip_unknown
            or request.classes
            or self._texts
        ):
            return None
        shapes = frozenset((*item, item.get("kind"), str(item.get("time"))) for item in self._items)
        return id(self.snapshot), repr((request.tasks, request.label, request.all_classes)), shapes

    def _question(self) -> Question:
        given = self.request.model_dump(exclude={"items", "tasks", "classes"}) | {"task": self.request.tasks}
        return Question.parse(given, "predict")

    def alone(self) -> bytes:
        request = self.request
        if request.items is None and request.top is None:
            raise InputError('Name the "items", as in {"items": [{"id": "u7"}]}; or ask for the "top" ones.')
        question = self._question()
        if request.items == []:
            return _body([])
        items = items_table(self._items) if request.items else None
        if items is not None and not items.num_columns:
            raise InputError('An item needs "id", or "src" and "dst", or "graph".')
        if self._texts > messages.MAX_TEXTS:
            raise TooManyRows(f"A request may have at most {messages.MAX_TEXTS} new texts. Send fewer.")
        if self._texts and items is not None and items.num_columns > 1:
            raise InputError('Give every item only a "text", or none of them.')
        limit = messages.MAX_EXPLAINED_ROWS if request.explain else messages.MAX_ROWS
        return _body(
            _listed(self.snapshot.answer(question, items, limit, request.classes and classes_table(request.classes)))
        )

    def together(self, batch: Sequence[Self]) -> list[bytes] | None:
        """Return the answers to requests of this `kind`, or None if the rows of a joint answer cannot be told apart."""
        places: dict[tuple, int] = {}
        chosen = [
            dict.fromkeys(places.setdefault(tuple(item.items()), len(places)) for item in one._items) for one in batch
        ]
        table = self.snapshot.grid(self._question(), items_table(list(map(dict, places))), messages.MAX_ROWS)
        if table is None:
            return None
        rows = _listed(table)
        starts = range(0, len(rows), len(places))
        return [_body([rows[start + place] for start in starts for place in own]) for own in chosen]


def _listed(table: pa.Table) -> list[dict[str, Any]]:
    names = table.column_names
    rows: list[dict[str, Any]] = []
    for piece in table.to_batches(JSON_ROWS):
        pause()
        rows += (dict(zip(names, row, strict=True)) for row in zip(*map(_values, piece.columns), strict=True))
    return rows


def _values(column: pa.Array) -> list:
    """Return a column's Python values. NumPy makes numbers and text several times as fast as Arrow does."""
    is_plain = any(test(column.type) for test in (pa.types.is_integer, pa.types.is_floating, pa.types.is_string))
    return column.to_numpy(zero_copy_only=False).tolist() if is_plain and not column.null_count else column.to_pylist()


def _body(predictions: list[dict[str, Any]]) -> bytes:
    return to_json({"predictions": predictions}, inf_nan_mode="null")
