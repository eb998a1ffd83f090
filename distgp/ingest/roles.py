"""Decide what each column of the user's tables is, from flags, usual names and the first rows."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distgp.config import suggest
from distgp.errors import InputError
from distgp.ingest import names
from distgp.ingest.cells import is_list, is_numeric, to_numbers, whole
from distgp.ingest.inputs import Input
from distgp.ingest.request import Reading
from distgp.ingest.spelling import lookalikes
from distgp.ingest.tables import Table

EDGE_TABLES = ("edges", "hold_out")
_NODE_TABLES = ("nodes", "features", "texts", "labels")
#: The tables in which each flag looks for its columns. A bare number means the first of them that was given.
FLAGS = {
    "src": EDGE_TABLES,
    "dst": EDGE_TABLES,
    "weight": EDGE_TABLES,
    "id": _NODE_TABLES,
    "smiles": ("graphs",),
    "graph": (*_NODE_TABLES, *EDGE_TABLES, "graphs"),
    "text": ("texts", "nodes", *EDGE_TABLES),
    "label": ("labels", "nodes", "features", *EDGE_TABLES, "graphs"),
    "feature_columns": ("features", "nodes", *EDGE_TABLES),
    "ignore": (*_NODE_TABLES, *EDGE_TABLES, "graphs"),
}
_ITEMS = ("movie", "film", "item", "product", "book", "song", "track", "business")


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
    unused: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def id_columns(self) -> list[str]:
        return [self.columns[role] for role in ("src", "dst", "id") if role in self.columns]


def flag_names(reading: Reading) -> tuple[str, ...]:
    """The column names in flags, which help to tell a header from data."""
    given = [spec for flag in FLAGS for spec in _specs(reading, flag)]
    return tuple(spec for spec in given if not spec.rpartition(":")[2].isdecimal())


def _specs(reading: Reading, flag: str) -> list[str]:
    value = getattr(reading, flag)
    return [value] if isinstance(value, str) else value or []


def _matching(spec: str, table: Input, by_number: bool) -> list[str]:
    """The columns that `spec` means: a name, a pattern or a number, maybe after "edges:" or another table's flag."""
    columns = table.head.data.column_names
    if spec in columns:
        return [spec]
    prefix, colon, rest = spec.partition(":")
    if colon and prefix in FLAGS["graph"]:
        return _matching(rest, table, True) if prefix == table.what.replace("hold_out", "edges") else []
    if spec.isdecimal():
        return columns[int(spec) - 1 : int(spec)] if by_number else []
    if "*" in spec:
        usual = {table.head.find(role) for role in ("id", "src", "dst", "graph", "smiles")}
        found = [name for name in columns if fnmatchcase(name.casefold(), spec.casefold()) and name not in usual]
        return [name for name in found if spec != "*" or not names.bookkeeping(name)]
    return [name for name in columns if names.plain(name) == names.plain(spec)][:1]


def _flagged(reading: Reading, tables: Sequence[Input]) -> list[dict[str, list[str]]]:
    """For each table, the columns that each flag names."""
    found: list[dict[str, list[str]]] = [{} for _ in tables]
    for flag, places in FLAGS.items():
        first = next((what for what in places if any(table.what == what for table in tables)), None)
        for spec in _specs(reading, flag):
            known, hit = [], False
            for table, own in zip(tables, found, strict=True):
                if table.what in places:
                    known += table.head.data.column_names
                    by_number = table.what.replace("hold_out", "edges") == first or flag == "id"
                    if columns := _matching(spec, table, by_number):
                        own[flag], hit = list(dict.fromkeys([*own.get(flag, []), *columns])), True
            if not hit:
                where = " or ".join(table.name for table in tables if table.what in places)
                cause = f'{where}: has no column "{spec}"' if where else f"There is no --{places[0]} table"
                raise InputError(
                    f"{cause} for --{flag.replace('_', '-')}. {suggest(spec, known[:50]) if known else ''}"
                )
    return found


def _sample(head: Table, column: str) -> pa.Array:
    return whole(head.data[column][:50_000]).drop_null()


def holds_numbers(head: Table, column: str) -> bool:
    """Whether most of a column's first values are numbers."""
    values = _sample(head, column)[:2000]
    return not is_list(values.type) and 2 * to_numbers(values, head.decimal)[1].sum() <= len(values)


def id_sample(head: Table, column: str) -> pa.Array:
    """A column's first values as text, or none if they cannot be ids."""
    values = _sample(head, column)
    return (
        head.written(column).cast(pa.string())
        if is_numeric(values.type) or values.type == pa.string()
        else pa.array([], pa.string())
    )


def _shared(values: pa.Array, known: pa.Array) -> int:
    return pc.sum(pc.is_in(pc.unique(values), known)).as_py() or 0


class _Assigner:
    def __init__(self, table: Input, flagged: dict[str, list[str]]) -> None:
        self.table, self.head, self.flagged = table, table.head, flagged
        self.roles = Roles(labels=flagged.get("label", []), features=flagged.get("feature_columns", []))
        self.roles.named = bool(self.roles.features)
        taken = {name for columns in flagged.values() for name in columns}
        # A separator at the end of each line makes an empty column without a name.
        data = self.head.data
        taken |= {name for name in data.column_names if names.is_unnamed(name) and data[name].null_count == len(data)}
        self.free = [name for name in data.column_names if name not in taken]
        self.roles.features = [name for name in self.roles.features if name not in self.roles.labels]
        ignored = flagged.get("ignore", [])
        for chosen in (self.roles.labels, self.roles.features):
            chosen[:] = [name for name in chosen if name not in ignored]

    def take(self, role: str, column: str | None) -> None:
        if column is not None:
            self.free = [name for name in self.free if name != column]
            if role in ("label", "x"):
                (self.roles.labels if role == "label" else self.roles.features).append(column)
            else:
                self.roles.columns[role] = column

    def by_name(self, *wanted: str) -> None:
        for role in wanted:
            self.take(role, self.flagged[role][0] if role in self.flagged else names.find(role, self.free))

    def labels_by_name(self) -> None:
        if "label" not in self.flagged:
            usual = names.find("label", self.free)
            if usual and self.table.what not in EDGE_TABLES and names.plain(usual) == "rating":
                usual = None  # A node's rating describes it.
            if (
                usual
                and names.plain(usual) == "y"
                and self.head.find("x")
                and holds_numbers(self.head, self.head.find("x") or "")
            ):
                usual = None  # Coordinates.
            for name in [name for name in self.free if name == usual or names.is_label_name(name)]:
                self.take("label", name)

    def edges(self, reading: Reading) -> None:
        head, columns = self.head, self.roles.columns
        for role in ("src", "dst"):
            found = self.flagged[role][0] if role in self.flagged else head.find(role)
            self.take(role, found if role in self.flagged or found in self.free else None)
        self.by_name("graph", "weight", "text")
        if not head.has_header and not columns and len(self.free) == 3 and self._is_triple():
            self.take("label", self.free[1])
        self.labels_by_name()
        guessed = [role for role in ("src", "dst") if role not in columns]
        for role in guessed:
            counter = (
                head.has_header and len(self.free) > 2 and self.free[0] in ("column 1", "Unnamed: 0", "id", "index")
            )
            if len(self.free) <= counter:
                raise InputError(
                    f"{self.table.name}: an edge table needs a source and a target column, but it has only "
                    f"{names.listing(head.data.column_names)}. Check its separators, or name them with --src and --dst."
                )
            self.take(role, self.free[counter])
        if guessed and head.has_header and not reading.kinds:
            self._check_one_kind()
        if not head.has_header and len(self.free) == 1 and "weight" not in columns:
            if not holds_numbers(head, self.free[0]):
                self.take("label", None if self.roles.labels else self.free[0])
            elif not np.nanmin(head.numbers(self.free[0]), initial=np.inf) > 1e8:  # Those are times.
                self.take("weight", self.free[0])
        if not self.roles.named and (x := names.find("x", self.free)):
            self.take("x", x)

    def _is_triple(self) -> bool:
        """Head, relation, tail: the middle is a word that is no id, and the ends are alike."""
        first, middle, last = (id_sample(self.head, name) for name in self.free)
        if holds_numbers(self.head, self.free[1]) or _shared(middle, first):
            return False
        return holds_numbers(self.head, self.free[0]) == holds_numbers(self.head, self.free[2]) and (
            _shared(last, first) > 0 or len(pc.unique(middle)) < len(pc.unique(last))
        )

    def _check_one_kind(self) -> None:
        src, dst = self.roles.id_columns
        stems = [names.plain(name).removesuffix("id") for name in (src, dst)]
        overlap = _shared(id_sample(self.head, src), id_sample(self.head, dst))
        if overlap and (stems[0] in _ITEMS) != (stems[1] in _ITEMS):
            raise InputError(
                f'{self.table.name}: "{src}" and "{dst}" share ids, but seem to be different kinds of node. Pass '
                f"--kinds {','.join(stems)} to keep them apart, or --src {src} --dst {dst} if equal ids are one node."
            )

    def nodes(self, reading: Reading, edges: Roles, ends: pa.Array) -> None:
        head, what, columns = self.head, self.table.what, self.roles.columns
        self.by_name("id", "graph", *(["kind"] if reading.kinds else []), *(["text"] if what in FLAGS["text"] else []))
        self.labels_by_name()
        if "id" not in columns and len(head.data.columns) > 1:
            self.take("id", self._id_column(edges, ends))
        if what == "texts" and "text" not in columns:
            if len(self.free) != 1:
                raise InputError(
                    f"{self.table.name}: has {names.listing(self.free)}. Name the text's column with --text."
                )
            self.take("text", self.free[0])
        elif what == "labels" and not self.roles.labels:
            for name in [name for name in self.free if not names.bookkeeping(name)]:
                self.take("label", name)
        elif what in ("nodes", "features") and not self.roles.named:
            if not head.has_header and self.free and not self.roles.labels and not holds_numbers(head, self.free[-1]):
                last = _sample(head, self.free[-1])
                self.take("label", self.free[-1] if len(pc.unique(last)) < len(last) else None)
            x = names.find("x", self.free)
            for name in [x] if x and not holds_numbers(head, x) else list(self.free):
                self.take("x", name)
        if reading.kinds and "kind" not in columns:
            self.roles.kind = self._kind(reading.kinds, edges)

    def _id_column(self, edges: Roles, ends: pa.Array) -> str | None:
        """The column that an edge column is named like, else the one of distinct values that the edges mention most."""
        same = [name for name in self.free if names.plain(name) in map(names.plain, edges.id_columns)]
        if same and self.head.has_header:
            return same[0]
        values = {name: id_sample(self.head, name) for name in self.free[:20]}
        distinct = [name for name, ids in values.items() if len(pc.unique(ids)) >= 0.9 * len(self.head.data)]
        shared = {name: _shared(values[name], ends) for name in distinct}
        best = max(distinct, key=lambda name: shared[name], default=None)
        if best is not None and shared[best]:
            return distinct[0] if 2 * shared[distinct[0]] > shared[best] else best
        first = next(iter(self.free), "")
        return (
            first if first in distinct and (names.bookkeeping(first) or not holds_numbers(self.head, first)) else None
        )

    def _kind(self, kinds: tuple[str, str], edges: Roles) -> str:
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
            for name in [name for name in self.free if not names.bookkeeping(name) and holds_numbers(self.head, name)]:
                self.take("label", name)


def _summary(table: Input, roles: Roles) -> list[str]:
    said = [f'{role} = "{column}"' for role, column in roles.columns.items()]
    if table.what in _NODE_TABLES and "id" not in roles.columns:
        said.insert(0, "no ids, so its rows are the nodes in order")
    if table.dialect and table.dialect.title:
        said.append(f"skipped the title {table.dialect.title[:60]!r}")
    if roles.unused:
        said.append(f"left out {names.listing(roles.unused)}")
    notes = [f"{table.name}: {'; '.join(said)}."]
    if roles.id_columns and not table.head.typed:
        ids = pa.concat_arrays([whole(table.head.data[name][:5000]) for name in roles.id_columns])
        notes += lookalikes(pc.unique(ids).to_pylist(), "the ids")
        if str(last := table.head.data[roles.id_columns[0]][-1].as_py()).casefold() in ("total", "totals", "sum"):
            notes.append(f'Warning: {table.head.place(len(table.head.data) - 1)}: "{last}" is taken for a node.')
    return notes


def assign_roles(reading: Reading, tables: Sequence[Input]) -> list[Roles]:
    """The edge table, if there is one, comes first."""
    assigned: list[Roles] = []
    for table, flagged in zip(tables, _flagged(reading, tables), strict=True):
        assigner = _Assigner(table, flagged)
        if table.what in EDGE_TABLES:
            assigner.edges(reading)
        elif table.what == "graphs":
            assigner.graphs()
        else:
            ends = pa.concat_arrays([id_sample(tables[0].head, name) for name in assigned[0].id_columns])
            assigner.nodes(reading, assigned[0], ends)
        roles = assigner.roles
        if len(set(roles.id_columns)) < len(roles.id_columns):
            raise InputError(f'{table.name}: --src and --dst both name "{roles.id_columns[0]}". Name two columns.')
        roles.unused = [*assigner.free, *flagged.get("ignore", [])]
        roles.notes = _summary(table, roles)
        assigned.append(roles)
    return assigned
