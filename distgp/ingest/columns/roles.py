"""Decide what each column of the user's tables is, from flags, usual names and the first rows."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distgp.errors import InputError
from distgp.ingest.columns.flags import FLAGS, flagged_columns
from distgp.ingest.columns.leaks import MAX_AMOUNT
from distgp.ingest.inputs import EDGE_INPUTS, NODE_INPUTS, InputTable
from distgp.settings import InputSettings
from distgp.tables import names
from distgp.tables.cells import as_array, is_numeric, lookalikes, mostly_numbers
from distgp.tables.table import Table

_ITEMS = ("movie", "film", "item", "product", "book", "song", "track", "business")
#: Roles are guessed from the start of a table: so many rows, values of a column in them, and columns.
MAX_ROWS, MAX_VALUES, MAX_COLUMNS = 50_000, 2000, 20
LOOKALIKE_ROWS = 5000
#: An id column has at least this share of distinct values.
DISTINCT_SHARE = 0.9


@dataclass
class Roles:
    """The columns of one table."""

    #: By role: src, dst, id, graph, kind, weight, text, smiles. A node table without an id lists the nodes in order.
    columns: dict[str, str] = field(default_factory=dict)
    labels: list[str] = field(default_factory=list)
    features: list[str] = field(default_factory=list)
    #: Whether the features were asked for by name, so that no check leaves any out.
    named: bool = False
    #: The kind of all of a node table's rows.
    kind: str | None = None
    notes: list[str] = field(default_factory=list)

    @property
    def id_columns(self) -> list[str]:
        return [self.columns[role] for role in ("src", "dst", "id") if role in self.columns]


def _sample(head: Table, column: str) -> pa.Array:
    return as_array(head.data[column][:MAX_ROWS]).drop_null()


def _holds_numbers(head: Table, column: str) -> bool:
    """Whether most of a column's first values are numbers."""
    return mostly_numbers(_sample(head, column)[:MAX_VALUES], head.decimal)


def _id_sample(head: Table, column: str) -> pa.Array:
    """A column's first values as text, or none if they cannot be ids."""
    kind = _sample(head, column).type
    return head.strings(column) if is_numeric(kind) or kind == pa.string() else pa.array([], "string")


def _shared(values: pa.Array, known: pa.Array) -> int:
    return pc.sum(pc.is_in(pc.unique(values), known)).as_py() or 0


class _RoleAssigner:
    def __init__(self, table: InputTable, flagged: dict[str, list[str]]) -> None:
        self.table = table
        self.head = table.head
        self.flagged = flagged
        ignored = set(flagged.get("ignore", []))
        labels = [name for name in flagged.get("label", []) if name not in ignored]
        ignored.update(labels)
        features = [name for name in flagged.get("feature_columns", []) if name not in ignored]
        self.roles = Roles(labels=labels, features=features, named="feature_columns" in flagged)
        taken = {name for columns in flagged.values() for name in columns}
        # A separator at the end of each line makes an empty column without a name.
        data = self.head.data
        taken |= {name for name in data.column_names if names.is_unnamed(name) and data[name].null_count == len(data)}
        self.free = [name for name in data.column_names if name not in taken]

    def take(self, role: str, *columns: str | None) -> None:
        found = dict.fromkeys(column for column in columns if column is not None)
        self.free = [name for name in self.free if name not in found]
        if role in ("label", "x"):
            (self.roles.labels if role == "label" else self.roles.features).extend(found)
        else:
            self.roles.columns.update((role, column) for column in found)

    def by_name(self, *wanted: str) -> None:
        for role in wanted:
            self.take(role, self.flagged[role][0] if role in self.flagged else names.find(role, self.free))

    def labels_by_name(self) -> None:
        if "label" in self.flagged:
            return
        usual = names.find("label", self.free)
        if usual and self._is_feature(usual):
            usual = None
        self.take("label", *(name for name in self.free if name == usual or names.is_label_name(name)))

    def _is_feature(self, name: str) -> bool:
        """A node's rating describes it, and fractions in a "y" beside an "x" are coordinates."""
        if names.plain(name) == "rating":
            return self.table.what in ("nodes", "features")
        if names.plain(name) != "y" or "x" not in map(names.plain, self.free):
            return False
        numbers = _holds_numbers(self.head, self.head.find("x") or name) and _holds_numbers(self.head, name)
        return numbers and bool(np.nansum(self.head.numbers(name) % 1))

    def edges(self, settings: InputSettings) -> None:
        head = self.head
        columns = self.roles.columns
        # One usual name alone, far to the right, is more likely an email's subject or the data's source.
        usual = {role: names.find_end(role, self.free) for role in ("src", "dst")}
        for role, name in usual.items():
            if role in self.flagged:
                self.take(role, self.flagged[role][0])
            elif all(usual.values()) or name in head.data.column_names[:2] or {"src", "dst"} & set(self.flagged):
                self.take(role, name)
        self.by_name("graph", "weight", "text")
        if not head.has_header and not columns and len(self.free) == 3 and self._is_triple():
            self.take("label", self.free[1])
        missing = [role for role in ("src", "dst") if role not in columns]
        if len(self.free) > len(missing):
            self.labels_by_name()
        if missing:
            self._guess_ends(missing, settings)
        if not head.has_header and len(self.free) == 1 and "weight" not in columns:
            if not _holds_numbers(head, self.free[0]):
                self.take("label", None if self.roles.labels else self.free[0])
            elif not np.nanmin(head.numbers(self.free[0]), initial=np.inf) > MAX_AMOUNT:  # Those are times.
                self.take("weight", self.free[0])
        if not self.roles.named:
            self.take("x", names.find("x", self.free))

    def _guess_ends(self, missing: list[str], settings: InputSettings) -> None:
        """The first columns that are left, after any that count or date the rows."""
        head = self.head
        free = list(self.free)
        while head.has_header and len(free) > len(missing) and names.numbers_rows(free[0]):
            del free[0]
        if len(free) < len(missing):
            raise InputError(
                f"{self.table.name}: an edge table needs a source and a target column, but it has only "
                f"{names.listing(head.data.column_names)}. Check its separators, or name them with --src and --dst."
            )
        for role, name in zip(missing, free, strict=False):
            self.take(role, name)
        if not head.has_header or settings.kinds:
            return
        self._check_one_kind()
        if len(missing) == 2 and len(free) > 2:
            first, second, third = (_id_sample(head, name) for name in free[:3])
            if not _shared(first, second) and 2 * _shared(third, second) > len(pc.unique(second)):
                raise InputError(
                    f"{self.table.name}: it is unclear which of {names.listing(free[:3])} are an edge's ends. "
                    "Name them with --src and --dst."
                )

    def _is_triple(self) -> bool:
        """Head, relation, tail: the middle is a word that is no id, and the ends are alike."""
        first, middle, last = (_id_sample(self.head, name) for name in self.free)
        if _holds_numbers(self.head, self.free[1]) or _shared(middle, first):
            return False
        alike = _holds_numbers(self.head, self.free[0]) == _holds_numbers(self.head, self.free[2])
        return alike and (_shared(last, first) > 0 or len(pc.unique(middle)) < len(pc.unique(last)))

    def _check_one_kind(self) -> None:
        src, dst = self.roles.id_columns
        stems = [names.plain(name).removesuffix("id") for name in (src, dst)]
        overlap = _shared(_id_sample(self.head, src), _id_sample(self.head, dst))
        if overlap and (stems[0] in _ITEMS) != (stems[1] in _ITEMS):
            raise InputError(
                f'{self.table.name}: "{src}" and "{dst}" share ids, but seem to be different kinds of node. Pass '
                f"--kinds {','.join(stems)} to keep them apart, or --src {src} --dst {dst} if equal ids are one node."
            )

    def nodes(self, settings: InputSettings, edges: Roles, ends: pa.Array) -> None:
        head = self.head
        what = self.table.what
        self.by_name("id", "graph")
        if settings.kinds:
            self.by_name("kind")
        if what in FLAGS["text"]:
            self.by_name("text")
        self.labels_by_name()
        if "id" not in self.roles.columns and len(head.data.columns) > 1:
            self.take("id", self._id_column(edges, ends))
        if what == "texts" and "text" not in self.roles.columns:
            if len(self.free) != 1:
                left = names.listing(self.free)
                raise InputError(f"{self.table.name}: has {left}. Name the text's column with --text.")
            self.take("text", self.free[0])
        elif what == "labels" and not self.roles.labels:
            self.take("label", *(name for name in self.free if not names.bookkeeping(name)))
        elif what in ("nodes", "features") and not self.roles.named:
            if not head.has_header and self.free and not self.roles.labels and not _holds_numbers(head, self.free[-1]):
                last = _sample(head, self.free[-1])
                self.take("label", self.free[-1] if len(pc.unique(last)) < len(last) else None)
            x = names.find("x", self.free)
            self.take("x", *([x] if x and not _holds_numbers(head, x) else self.free))
        if settings.kinds and "kind" not in self.roles.columns:
            self.roles.kind = self._kind(settings.kinds, edges)

    def _id_column(self, edges: Roles, ends: pa.Array) -> str | None:
        """The column that an edge column is named like, else the one of distinct values that the edges mention most."""
        same = [name for name in self.free if names.plain(name) in map(names.plain, edges.id_columns)]
        if same and self.head.has_header:
            return same[0]
        values = {name: _id_sample(self.head, name) for name in self.free[:MAX_COLUMNS]}
        distinct = [name for name, ids in values.items() if len(pc.unique(ids)) >= DISTINCT_SHARE * len(self.head.data)]
        shared = {name: _shared(values[name], ends) for name in distinct}
        best = max(distinct, key=lambda name: shared[name], default=None)
        if best is not None and shared[best]:
            return distinct[0] if 2 * shared[distinct[0]] > shared[best] else best
        first = next(iter(self.free), "")
        if first in distinct and (names.bookkeeping(first) or not _holds_numbers(self.head, first)):
            return first
        return None

    def _kind(self, kinds: list[str], edges: Roles) -> str:
        own = names.plain(self.roles.columns.get("id", ""))
        for kind, end in zip(kinds, edges.id_columns, strict=True):
            if own and (own == names.plain(end) or own.removesuffix("id") == names.plain(kind)):
                return kind
        raise InputError(
            f"{self.table.name}: it is unclear whether its rows are of kind {kinds[0]} or {kinds[1]}. "
            f'Add a column "kind", or name its id column "{kinds[0]}_id" or "{kinds[1]}_id".'
        )

    def graphs(self) -> None:
        self.by_name("graph", "smiles")
        if "graph" not in self.roles.columns:
            self.take("graph", names.find("id", self.free))
        self.labels_by_name()
        if "graph" not in self.roles.columns and "smiles" not in self.roles.columns:
            raise InputError(
                f'{self.table.name}: has no column "graph" or "smiles", only {names.listing(self.free)}. '
                "Name it with --graph or --smiles."
            )
        if not self.roles.labels:
            numeric = (name for name in self.free if _holds_numbers(self.head, name))
            self.take("label", *(name for name in numeric if not names.bookkeeping(name)))


def _summary(table: InputTable, roles: Roles, unused: list[str]) -> list[str]:
    said = [f'{role} = "{column}"' for role, column in roles.columns.items()]
    if table.what in NODE_INPUTS and "id" not in roles.columns:
        said.insert(0, "no ids, so its rows are the nodes in order")
    if table.dialect and table.dialect.title:
        said.append(f"skipped the title {table.dialect.title[:60]!r}")
    if unused:
        said.append(f"left out {names.listing(unused)}")
    notes = [f"{table.name}: {'; '.join(said)}."]
    if roles.id_columns and not table.head.typed:
        ids = pa.concat_arrays([as_array(table.head.data[name][:LOOKALIKE_ROWS]) for name in roles.id_columns])
        notes += lookalikes(pc.unique(ids).to_pylist(), "the ids")
        last = table.head.data[roles.id_columns[0]][-1].as_py()
        if str(last).casefold() in ("total", "totals", "sum"):
            notes.append(f'Warning: {table.head.place(len(table.head.data) - 1)}: "{last}" is taken for a node.')
    return notes


def assign_roles(settings: InputSettings, tables: Sequence[InputTable]) -> list[Roles]:
    """The edge table, if there is one, comes first."""
    assigned: list[Roles] = []
    for table, flagged in zip(tables, flagged_columns(settings, tables), strict=True):
        assigner = _RoleAssigner(table, flagged)
        if table.what in EDGE_INPUTS:
            assigner.edges(settings)
        elif table.what == "graphs":
            assigner.graphs()
        else:
            ends = pa.concat_arrays([_id_sample(tables[0].head, name) for name in assigned[0].id_columns])
            assigner.nodes(settings, assigned[0], ends)
        roles = assigner.roles
        if len(set(roles.id_columns)) < len(roles.id_columns):
            raise InputError(f'{table.name}: --src and --dst both name "{roles.id_columns[0]}". Name two columns.')
        roles.notes = _summary(table, roles, unused=[*assigner.free, *flagged.get("ignore", [])])
        assigned.append(roles)
    return assigned
