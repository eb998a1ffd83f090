"""Decide what each column of the user's tables is, from flags, usual names and the first rows."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import product

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distgp.errors import InputError
from distgp.formats.manifest import FeatureEncoder
from distgp.ingest.inputs import EDGE_INPUTS, FLAGS, NODE_INPUTS, InputTable, declared_types, flagged_columns
from distgp.ingest.labels import DISTINCT_SHARE, MAX_AMOUNT, MIN_ROWS
from distgp.settings import DeclaredType, InputSettings
from distgp.tables import names
from distgp.tables.columns import type_of
from distgp.tables.delimited import MATRIX_MARKET
from distgp.tables.table import Table, as_array, is_numeric, lookalikes, matches, mostly_match, to_numbers

LOOKALIKE_ROWS = 5000
_ITEMS = ("movie", "film", "item", "product", "book", "song", "track", "business")
_RELATIONS = ("interaction", "type", "edgetype", "relationship")
#: Roles are guessed from at most this many columns.
MAX_COLUMNS = 20
#: Another pair of columns casts doubt on an edge's ends if it shares `BETTER_OVERLAP` times as many ids. It must also
#: exceed `MIN_OVERLAP`, which times and amounts reach by accident.
BETTER_OVERLAP, MIN_OVERLAP = 4, 0.1
FRACTION = r"^-?\d*\.\d*[1-9]\d*$"
#: An edge list has at most its ends, a weight and a time. A wider table of two rows is probably a 2 × E array.
EDGE_LIST_WIDTH = 4


@dataclass
class Roles:
    """What the columns of one table are used for."""

    #: The column of each role: src, dst, id, graph, kind, weight, time, text or smiles.
    columns: dict[str, str] = field(default_factory=dict)
    labels: list[str] = field(default_factory=list)
    features: list[str] = field(default_factory=list)
    #: Whether the features were asked for by name, so that no check leaves any out.
    named: bool = False
    #: The types that `--types` gives to some features. No check leaves those out either.
    types: dict[str, DeclaredType] = field(default_factory=dict)
    #: Under `--kinds`, the node type of all rows of a node table that has no column for it.
    kind: str | None = None
    #: Whether the labels were only found by their names, in a table that is there for something else.
    found_labels: bool = False
    #: Whether the weight was asked for by name.
    named_weight: bool = False
    notes: list[str] = field(default_factory=list)
    #: Whether a schema says to drop the table's links to missing rows.
    skips_unknown: bool = False
    #: The columns that make up a row's identity, if its rows need one.
    identity: list[str] = field(default_factory=list)
    #: Under `--like` or `--append`, how the earlier store made features of this table.
    encoder: FeatureEncoder | None = None

    @property
    def id_columns(self) -> list[str]:
        return [self.columns[role] for role in ("src", "dst", "id") if role in self.columns]


class _RoleAssigner:
    """Assigns roles to one table's columns. `free` lists the columns that have none yet."""

    def __init__(self, table: InputTable, flagged: dict[str, list[str]]) -> None:
        self.table = table
        self.head = table.head
        self.flagged = flagged
        ignored = set(flagged.get("ignore", []))
        labels = [name for name in flagged.get("label", []) if name not in ignored]
        ignored.update(labels)
        features = [name for name in flagged.get("feature_columns", []) if name not in ignored]
        self.roles = Roles(labels=labels, features=features, named="feature_columns" in flagged)
        used = {name for flag, columns in flagged.items() for name in columns if flag != "types"}
        # A separator at the end of each line makes an empty column without a name.
        data = self.head.data
        used |= {name for name in data.column_names if names.is_unnamed(name) and data[name].null_count == len(data)}
        self.free = [name for name in data.column_names if name not in used]

    def take(self, role: str, *columns: str | None) -> None:
        """Give a role to columns. The role "x" makes them features."""
        found = dict.fromkeys(column for column in columns if column is not None)
        self.free = [name for name in self.free if name not in found]
        if role in ("label", "x"):
            (self.roles.labels if role == "label" else self.roles.features).extend(found)
        else:
            self.roles.columns.update((role, column) for column in found)

    def by_name(self, *wanted: str) -> None:
        """Give each role to the column that its flag names, or else to one with a usual name for it."""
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
        """Return whether a column with a label's name is a feature: a node's "rating", or a coordinate "y"."""
        if names.plain(name) == "rating":
            return self.table.what in ("nodes", "features")
        pair = [column for column in self.free if names.plain(column) in ("x", "y")]
        if names.plain(name) != "y" or len(pair) != 2 or not all(self.head.holds_numbers(axis) for axis in pair):
            return False
        x, y = (np.nan_to_num(self.head.numbers(axis)) for axis in sorted(pair, key=names.plain))
        classes = len(np.unique(y))
        is_numbered = not np.any(y % 1) and (classes == 2 or np.ptp(y) < classes < len(y))
        return not is_numbered or (classes > 2 and not np.any(x % 1))

    def edges(self, settings: InputSettings) -> None:
        """Assign the roles in an edge table."""
        head = self.head
        columns = self.roles.columns
        # One usual name alone, far to the right, is more likely an email's subject or the data's source.
        usual = {role: names.find_end(role, self.free) for role in ("src", "dst")}
        typed = [
            next((name for name in self.free if names.is_id_of(kind, name)), None) for kind in settings.kinds or ()
        ]
        for role, name in zip(usual, typed, strict=False):
            if role not in self.flagged and not usual[role]:
                self.take(role, name)
        for role, name in usual.items():
            if role in self.flagged:
                self.take(role, self.flagged[role][0])
            elif all(usual.values()) or name in head.data.column_names[:2] or {"src", "dst"} & set(self.flagged):
                self.take(role, name)
        self.by_name("graph", "weight", "text")
        if not head.has_header and not columns and len(self.free) == 3 and is_triple(head, self.free):
            self.take("label", self.free[1])
        missing = [role for role in ("src", "dst") if role not in columns]
        if len(self.free) > len(missing):
            self.labels_by_name()
        if missing:
            self._guess_ends(missing, settings)
        refuse_two_kinds(self.table, self.roles.id_columns, settings, bool(missing))
        if not head.has_header and len(self.free) == 1 and "weight" not in columns:
            if not head.holds_numbers(self.free[0]):
                self.take("label", None if self.roles.labels else self.free[0])
            elif not settings.time and not np.nanmin(head.numbers(self.free[0]), initial=np.inf) > MAX_AMOUNT:
                self.take("weight", self.free[0])  # Larger numbers are times.
        if settings.time:
            self.take("time", self.flagged["time"][0])
        if not self.roles.named:
            self.take("x", *(self.free if settings.time else [names.find("x", self.free)]))

    def _guess_ends(self, missing: list[str], settings: InputSettings) -> None:
        """Take the first free columns for the edge's `missing` ends, after any that count or date the rows."""
        head = self.head
        free = list(self.free)
        while head.has_header and len(free) > len(missing) and names.numbers_rows(free[0]):
            del free[0]
        if len(free) < len(missing):
            raise InputError(
                f'{self.table.name}: an edge table needs a source and a target column, but "{missing[-1]}" is missing '
                f"among {names.listing(head.data.column_names)}. Check its separators, or pass --src and --dst."
            )
        for role, name in zip(missing, free, strict=False):
            self.take(role, name)
        is_declared = self.table.banner.startswith("%")
        if len(missing) == 2 and not is_declared:
            refuse_matrix(self.table)
        if not (settings.kinds or is_declared or self.flagged.keys() & {"src", "dst"}):
            refuse_wrong_ends(self.table, self.roles.id_columns, free[len(missing) :])

    def nodes(self, settings: InputSettings, edges: Roles, ends: pa.Array) -> None:
        """Assign the roles in a node table. `edges` are the edge table's roles, and `ends` some of its ids."""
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
            self.take("label", *filter(self._may_be_label, self.free))
        elif what in ("nodes", "features") and not self.roles.named:
            if not head.has_header and self.free and not self.roles.labels and not head.holds_numbers(self.free[-1]):
                last = head.array(self.free[-1]).drop_null()
                self.take("label", self.free[-1] if len(pc.unique(last)) < len(last) else None)
            x = names.find("x", self.free)
            self.take("x", *([x] if x and type_of(head.head(), x) not in ("number", "blank") else self.free))
        if settings.kinds and "kind" not in self.roles.columns:
            self.roles.kind = self._kind(settings.kinds, edges)

    def _id_column(self, edges: Roles, ends: pa.Array) -> str | None:
        """Return the column that is named like an edge's end, or else the unique one that the edges mention most."""
        same = [name for name in self.free if names.plain(name) in map(names.plain, edges.id_columns)]
        if same and self.head.has_header:
            return same[0]
        values = {name: distinct_ids(self.head, name) for name in self.free[:MAX_COLUMNS]}
        distinct = [name for name, ids in values.items() if len(ids) >= DISTINCT_SHARE * len(self.head.data)]
        known = {name: shared(values[name], ends) for name in distinct}
        best = max((name for name in distinct if known[name]), key=known.__getitem__, default=None)
        has_fractions = best and matches(values[best], FRACTION).any()
        if best and (not has_fractions or 2 * known[best] > len(values[best])):
            return distinct[0] if 2 * known[distinct[0]] > known[best] else best
        first = next(iter(self.free), "")
        if first in distinct and (names.why_no_feature(first) or not self.head.holds_numbers(first)):
            return first
        return None

    def _kind(self, kinds: list[str], edges: Roles) -> str:
        """Return the node type of a node table, which the name of its id column must reveal."""
        own = names.plain(self.roles.columns.get("id", ""))
        for kind, end in zip(kinds, edges.id_columns, strict=True):
            if own and (own == names.plain(end) or names.is_id_of(kind, own)):
                return kind
        raise InputError(
            f"{self.table.name}: it is unclear whether its rows are of kind {kinds[0]} or {kinds[1]}. "
            f'Add a column "kind", or name its id column "{kinds[0]}_id" or "{kinds[1]}_id".'
        )

    def graphs(self) -> None:
        """Assign the roles in a table of graphs or molecules."""
        self.by_name("graph", "smiles")
        if self.table.name.lower().endswith((".smi", ".smi.gz")) and not self.head.has_header:
            for role, name in zip(("smiles", "graph"), self.free, strict=False):
                self.take(role, None if role in self.flagged else name)
        if "graph" not in self.roles.columns:
            self.take("graph", names.find("id", self.free))
        self.labels_by_name()
        if "graph" not in self.roles.columns and "smiles" not in self.roles.columns:
            raise InputError(
                f'{self.table.name}: has no column "graph" or "smiles", only {names.listing(self.free)}. '
                "Name it with --graph or --smiles."
            )
        if not self.roles.labels:
            self.take(
                "label", *(name for name in filter(self._may_be_label, self.free) if self.head.holds_numbers(name))
            )

    def _may_be_label(self, name: str) -> bool:
        return not names.why_no_feature(name) and not self.head.is_index(name)


def _ends_with_sums(head: Table) -> bool:
    """Return whether some number in the last row is the sum or the mean of those above it."""
    columns = (to_numbers(head.array(name), head.decimal)[0] for name in head.data.column_names)
    sums = ((values[-1], np.nansum(values[:-1])) for values in columns)
    return any(
        last and np.isclose([total, total / max(len(head.data) - 1, 1)], last, 0.01).any() for last, total in sums
    )


def _summary(table: InputTable, roles: Roles, unused: list[str], ends: pa.Array) -> list[str]:
    """Return the notes on a table's roles and on ids that look alike. Refuse a final row of totals."""
    said = [f'{role} = "{column}"' for role, column in roles.columns.items()]
    if table.what in NODE_INPUTS and "id" not in roles.columns:
        said.insert(0, "no ids, so its rows are the nodes in order")
    if table.dialect and table.dialect.title:
        said.append(f"skipped the title {table.dialect.title[:60]!r}")
    if unused:
        said.append(f"left out {names.listing(unused, whole=True)}")
    notes = [f"{table.name}: {'; '.join(said)}."]
    if roles.id_columns and not table.head.typed and len(table.head.data):
        ids = [as_array(table.head.data[name][:LOOKALIKE_ROWS]) for name in roles.id_columns]
        notes += lookalikes(pc.unique(pa.concat_arrays([*ids, ends[:LOOKALIKE_ROWS]])).to_pylist(), "the ids")
        last = table.head.data[roles.id_columns[0]][-1].as_py()
        if str(last).casefold() in ("total", "totals", "sum") and _ends_with_sums(table.head):
            problem = f'"{last}" looks like a row of totals, and not like a node'
            place = table.head.place(len(table.head.data) - 1)
            raise InputError(f"{place}: {problem}. Remove the line; or if it is a node, move it further up.")
    return notes


def assign_roles(settings: InputSettings, tables: Sequence[InputTable]) -> list[Roles]:
    """Return the roles of each table's columns. The edge table, if there is one, must come first."""
    assigned: list[Roles] = []
    for table, flagged in zip(tables, flagged_columns(settings, tables), strict=True):
        assigner = _RoleAssigner(table, flagged)
        ends = pa.array([], pa.string())
        if table.what in EDGE_INPUTS:
            assigner.edges(settings)
        elif table.what == "graphs":
            assigner.graphs()
        else:
            ends = pa.concat_arrays([distinct_ids(tables[0].head, name) for name in assigned[0].id_columns])
            assigner.nodes(settings, assigned[0], ends)
        roles = assigner.roles
        roles.types = declared_types(settings, table) if "types" in flagged else {}
        assigner.take("x", *(name for name in assigner.free if name in roles.types and not roles.named))
        if others := [name for name in roles.types if name not in roles.features]:
            hint = "Use --label-type for a label." if others[0] in roles.labels else "Take it out of --types."
            raise InputError(f'{table.name}: --types is for features, and "{others[0]}" is not a feature. {hint}')
        roles.named_weight = "weight" in flagged
        roles.found_labels = "label" not in flagged and table.what not in ("labels", "graphs")
        if len(set(roles.id_columns)) < len(roles.id_columns):
            raise InputError(f'{table.name}: --src and --dst both name "{roles.id_columns[0]}". Name two columns.')
        roles.notes = _summary(table, roles, [*assigner.free, *flagged.get("ignore", [])], ends)
        assigned.append(roles)
    return assigned


def distinct_ids(head: Table, column: str) -> pa.Array:
    """Return a column's distinct values as text, or none if their type cannot be that of ids."""
    arrow_type = as_array(head.data[column][:1]).type
    can_be_ids = is_numeric(arrow_type) or arrow_type == pa.string()
    return pc.unique(head.strings(column)).drop_null() if can_be_ids else pa.array([], "string")


def shared(ids: pa.Array, known: pa.Array) -> int:
    """Return how many of `ids` are among `known`."""
    return pc.sum(pc.is_in(ids, known)).as_py() or 0


def _overlap(first: pa.Array, second: pa.Array) -> float:
    """Return the Jaccard index of two sets of ids."""
    return shared(first, second) / max(1, len(first) + len(second) - shared(first, second))


def is_triple(head: Table, columns: Sequence[str]) -> bool:
    """Return whether three columns are head, relation and tail, with words in the middle and like ids at the ends."""
    first, middle, last = (distinct_ids(head, name) for name in columns)
    if head.holds_numbers(columns[1]) or shared(middle, first):
        return False
    alike = head.holds_numbers(columns[0]) == head.holds_numbers(columns[2])
    return alike and (shared(last, first) > 0 or len(middle) < len(last))


def refuse_matrix(table: InputTable) -> None:
    """Refuse an adjacency matrix or a 2 × E array that was given as an edge list."""
    head = table.head
    columns = head.data.column_names
    rows = len(head.data)
    if not 1 < rows <= len(columns) > 2:
        return
    is_labelled = distinct_ids(head, columns[0]).to_pylist() == columns[1 : rows + 1]
    values = [to_numbers(head.array(name), head.decimal)[0] for name in columns[is_labelled:][:MAX_COLUMNS]]
    corner = np.stack(values, axis=1)[:MAX_COLUMNS]
    square = corner[:, : len(corner)]
    way_out = "or if its rows are edges, name their ends with --src and --dst"
    if rows == 2 and not is_labelled:
        is_wide = len(columns) > EDGE_LIST_WIDTH and (not head.has_header or columns[-1].isdecimal())
        if np.all(corner == np.round(corner)) and (is_wide or set(corner[0]) == set(corner[1])):
            raise InputError(
                f"{table.name}: looks like a 2 x E array, a column for each edge. Transpose it; {way_out}."
            )
        return
    is_symmetric = np.array_equal(square, square.T)
    if is_labelled or is_symmetric or not square.diagonal().any() or np.isin(corner, (0, 1)).all():
        raise InputError(f"{table.name}: looks like an adjacency matrix. Save its numpy.argwhere instead; {way_out}.")


def refuse_wrong_ends(table: InputTable, ends: Sequence[str], others: Sequence[str]) -> None:
    """Refuse ends that were guessed by their position, if other columns look more like an edge's ends."""
    ids = {name: distinct_ids(table.head, name) for name in (*ends, *others[:MAX_COLUMNS])}
    src, dst = (ids[name] for name in ends)
    has_words = not all(table.head.holds_numbers(name) for name in others[:MAX_COLUMNS])
    is_attribute = any(
        mostly_match(ids[name], FRACTION) or names.plain(name) in _RELATIONS or (has_words and len(ids[name]) == 1)
        for name in ends
    )
    rows = len(table.head.data)
    # Row counters do not compete.
    rivals = [name for name in others[:MAX_COLUMNS] if len(ids[name]) < rows or rows < MIN_ROWS]
    needed = max(MIN_OVERLAP, BETTER_OVERLAP * _overlap(src, dst))
    has_rival = any(
        len(ids[rival]) >= len(ids[replaced]) and _overlap(ids[kept], ids[rival]) > needed
        for (kept, replaced), rival in product((ends, ends[::-1]), rivals)
    )
    if has_rival or (is_attribute and others and not shared(src, dst) and rows > 1):
        raise InputError(
            f"{table.name}: it is unclear which of {names.listing([*ends, *others])} are an edge's ends, for "
            f'"{ends[0]}" and "{ends[1]}" share few ids or none. Name them with --src and --dst.'
        )


def refuse_two_kinds(table: InputTable, ends: Sequence[str], settings: InputSettings, by_position: bool) -> None:
    """Refuse ends that seem to be of two node types but share ids. Also refuse --directed for a symmetric matrix."""
    if settings.directed and MATRIX_MARKET.match(table.banner) and "general" not in table.banner.lower():
        raise InputError(f"{table.name}: holds one triangle of a symmetric matrix. Leave out --directed.")
    kinds = [names.plain(end).removesuffix("id") for end in ends]
    if re.match(r"%.* bip\b", table.banner):  # KONECT marks bipartite graphs so.
        kinds = ["user", "item"]
    are_unlike = by_position and (kinds[0] in _ITEMS) != (kinds[1] in _ITEMS)
    if len(set(spaces := re.findall(r"_ID\((\w+)\)", " ".join(ends)))) == 2:  # Neo4j names the ends' id spaces.
        kinds, are_unlike = spaces, not (settings.src and settings.dst)
    if are_unlike and not settings.kinds and shared(*(distinct_ids(table.head, name) for name in ends)):
        raise InputError(
            f'{table.name}: "{ends[0]}" and "{ends[1]}" share ids, but seem to be different kinds of node. Pass --kinds'
            f' {",".join(kinds)} to keep them apart, or --src "{ends[0]}" --dst "{ends[1]}" if equal ids are one node.'
        )
