"""Translate between a user's ids and internal ones."""

import copy
from collections.abc import Callable, Iterator, Sequence
from functools import cache, cached_property, partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distgp.config import choices
from distgp.errors import InputError
from distgp.formats.manifest import Level, Manifest, TableName, TableReading
from distgp.log import counted, log_notes, logger
from distgp.store.history import stated_times
from distgp.store.reader import NodeTypeIndex, Store
from distgp.tables import names
from distgp.tables.delimited import Hints
from distgp.tables.hashing import hash_keys, read_keys
from distgp.tables.reader import read_table
from distgp.tables.table import Table, near_match
from distgp.tasks.items import Items
from distgp.tasks.times import TimeCells, time_column, time_like_columns

ROLES: dict[Level, tuple[str, ...]] = {"node": ("id",), "edge": ("src", "dst"), "graph": ("graph",)}
#: The number of columns in which ids are searched for, when no column has the expected name.
SEARCHED_COLUMNS = 20
#: A function that returns a table's column of times, given the store's manifest and the table's columns of ids.
TimeFinder = Callable[[Table, Manifest, list[str]], str | None]


class IdColumn:
    """The user's ids of some nodes or graphs, in which other ids are looked up.

    Args:
        ids: The user's ids.
        internal: The internal id of each. By default that is its position.
        indexed: Whether to keep the ids' sorted hashes. Arrow builds a table of all ids for each search, so this pays
            where a few ids are looked up again and again.
    """

    def __init__(self, ids: pa.Array, internal: np.ndarray | None = None, indexed: bool = False) -> None:
        self.ids = ids
        self.internal = np.arange(len(ids)) if internal is None else internal
        hashes = hash_keys(ids if indexed else ids[:0])
        self._order = hashes.argsort()
        self._hashes = hashes[self._order]

    def find(self, wanted: pa.Array) -> np.ndarray:
        """Return the internal id for each of the `wanted` user's ids, or -1 for an unknown one."""
        if len(self._hashes) and not wanted.null_count:
            hashes = hash_keys(wanted)
            at = self._hashes.searchsorted(hashes).clip(max=len(self._hashes) - 1)
            if np.array_equal(self._hashes[at], hashes):
                return self.internal[self._order[at]]
        ids = self.ids
        if ids.type != wanted.type:
            ids = ids.cast(pa.string())
            wanted = wanted.cast(pa.string())
        rows = pc.index_in(wanted, value_set=ids)
        if rows.null_count and wanted.type == pa.string():  # distgp's CSV files escape a formula with '.
            rows = rows.fill_null(pc.index_in(pc.replace_substring_regex(wanted, "^'", ""), value_set=ids))
        return np.r_[self.internal, -1][rows.fill_null(-1).to_numpy()]


def stored_node_types(store: Store) -> np.ndarray:
    """Return each node's type, as an index into the store's `kinds` or `tables`."""
    if store.manifest.tables:
        sizes = NodeTypeIndex(store.manifest).sizes
        return np.tile(np.arange(sizes.shape[1], dtype=np.int16), len(sizes)).repeat(sizes.ravel())
    assert store.manifest.kinds
    return pc.equal(store.table("nodes", ["kind"])["kind"], store.manifest.kinds[1]).to_numpy().astype(np.int8)


class RowIds:
    """The ids of the rows of linked tables, in which each table is a node type with ids of its own."""

    def __init__(self, store: Store, node_types: Sequence[str] = (), indexed: bool = False) -> None:
        """Expect items from the tables that `node_types` names, or from any table if it is empty."""
        self.store = store
        self.tables = store.manifest.tables
        self.names = [table.name for table in self.tables]
        self.expected = [self.names.index(name) for name in node_types] or list(range(len(self.names)))
        self.index = NodeTypeIndex(store.manifest)
        self.of_type = cache(partial(self._read_type, indexed=indexed))
        self._stated_times = cache(partial(stated_times, store))

    def _read_type(self, node_type: int, indexed: bool) -> IdColumn:
        id_type = pa.int64() if self.tables[node_type].integer_ids else pa.string()
        batches = [batch["id"].cast(id_type) for batch in self.store.batches_of_type(node_type, ["id"])]
        return IdColumn(pa.chunked_array(batches, id_type).combine_chunks(), self.index.nodes_of(node_type), indexed)

    def nodes_of(self, table: str) -> Items:
        """Return all rows of the table of this name."""
        return Items("node", self.of_type(self.names.index(table)).internal)

    def expecting(self, node_types: Sequence[str]) -> "RowIds":
        """Return a copy that expects items from these tables. It shares its caches with the original."""
        rows = copy.copy(self)
        rows.expected = [self.names.index(name) for name in node_types] or self.expected
        return rows

    def columns(self, nodes: np.ndarray) -> dict[str, pa.Array]:
        """Return the user's "id" and "kind" columns for the [n] nodes."""
        id_type = pa.int64() if all(self.tables[node_type].integer_ids for node_type in self.expected) else pa.string()
        node_types = self.index.type_of(nodes)
        by_type = [
            self.of_type(node_type)
            .ids.take(self.index.rows_of(node_type, nodes[node_types == node_type]))
            .cast(id_type)
            for node_type in np.unique(node_types).tolist()
        ]
        ids = pa.chunked_array(by_type, id_type).combine_chunks().take(node_types.argsort(kind="stable").argsort())
        return {"id": ids, "kind": pa.array(self.names).take(node_types)}

    def _named_by(self, column: str) -> list[int]:
        """Return the node types whose ids a column of this name may hold: as a key, as a link, or like customer_id."""
        word = names.plain(column)
        relations = self.store.manifest.relations
        linked = {relation.target for relation in relations if relation.to_one and names.plain(relation.name) == word}
        stem = word.removesuffix("id")
        named = {
            node_type
            for node_type, name in enumerate(self.names)
            if names.plain(name) in (stem, f"{stem}s", f"{stem}es")
        }
        keyed = {
            node_type for node_type, table in enumerate(self.tables) if table.key and names.plain(table.key) == word
        }
        return sorted((named or linked or keyed) & set(self.expected))

    def id_column(self, table: Table) -> str:
        columns = table.data.column_names
        if table.find("src") and table.find("dst"):
            raise InputError(f"{table.name}: holds pairs, but the items of linked tables are rows. Label those.")
        if column := table.find("id") or next(filter(self._named_by, columns), None):
            return column
        raise InputError(f'{table.name}: has the columns {", ".join(columns)[:200]}, but needs "id" and "kind".')

    def _types_of_rows(self, table: Table, column: str, keys: pa.Array) -> np.ndarray:
        """Return the node type of each row of a user's table.

        It comes from a "kind" column, or else from the name of the id column, or else from the only linked table that
        has most of the ids.
        """
        if (name := table.find("kind")) is not None:
            node_types = pc.index_in(table.strings(name), pa.array(self.names)).fill_null(-1).to_numpy()
            table.refuse(node_types < 0, name, f"{{}} is no table of the store. Choose from: {choices(self.names)}.")
            return node_types
        keyed = [node_type for node_type in self.expected if self.tables[node_type].key] or self.expected
        possible = self._named_by(column) or keyed

        def with_most_ids(node_types: list[int]) -> list[int]:
            return [node_type for node_type in node_types if np.mean(self.of_type(node_type).find(keys) >= 0) > 0.5]

        if names.plain(column) == "id":  # It may be about any table, even where one table's key has that name.
            possible = with_most_ids(possible) or with_most_ids(keyed) or possible
        elif len(possible) > 1:
            possible = with_most_ids(possible) or possible
        if len(possible) > 1:
            known = choices(self.names[node_type] for node_type in possible)
            raise InputError(f'{table.name}: add a "kind" column, saying which table each id is of: {known}.')
        return np.full(len(keys), possible[0])

    def look_up(self, table: Table, column: str) -> tuple[np.ndarray, str]:
        """Return each row's node or -1, and a hint for the error message about the first unknown id."""
        keys = read_keys(table, column)
        node_types = self._types_of_rows(table, column, keys)
        nodes = np.full(len(keys), -1)
        for node_type in np.unique(node_types).tolist():
            nodes[node_types == node_type] = self.of_type(node_type).find(keys.filter(node_types == node_type))
        if nodes.min(initial=0) >= 0:
            return nodes, ""
        row = int((nodes < 0).argmax())
        node_type = int(node_types[row])
        hint = near_match(keys[row].as_py(), self.of_type(node_type).ids)
        return nodes, f' It was sought in table "{self.names[node_type]}".{hint}'

    def exist(self, table: Table, column: str, nodes: np.ndarray, times: np.ndarray, strict: bool) -> np.ndarray:
        """Return a mask of the rows whose node exists by the row's time. If `strict`, refuse any other row."""
        born = self._stated_times()[nodes]
        relations = self.store.manifest.relations
        node_types = set(self.index.type_of(nodes[nodes >= 0]).tolist())
        are_entities = node_types <= {one.target for one in relations} - {one.source for one in relations}
        if are_entities and len(np.unique(times)) > 1 and np.array_equal(times[nodes >= 0], born[nodes >= 0]):
            raise InputError(
                f'{table.name}: "{column}" holds the times from which the rows exist, when none has a history yet. '
                'Give the time to answer at in a column "time", or remove this one.'
            )
        is_early = (nodes >= 0) & (times < born)
        if is_early.any() and (strict or is_early.all()):
            row = int(is_early.argmax())
            span = self.store.manifest.time
            assert span
            item = {name: cells[0].as_py() for name, cells in self.columns(nodes[row : row + 1]).items()}
            since = f'row "{str(item["id"])[:60]}" of table "{item["kind"]}" existed, from {span.show(int(born[row]))}'
            table.refuse(is_early, column, f"{{}} is before {since}. Correct the time, or pass --skip-unknown.")
        return ~is_early


def stored_pairs(
    store: Store, table: TableName, columns: tuple[str, ...] = ()
) -> Iterator[tuple[np.ndarray, pa.RecordBatch]]:
    """Yield each edge of the table "edges" or "held-out" once, in batches.

    A batch is the [n, 2] internal ids in the user's direction, and a record batch with the requested `columns`.
    """
    both_ways = table == "edges"
    for batch in store.batches(table, ("src", "dst", "given", *columns) if both_ways else ("src", "dst", *columns)):
        if both_ways:
            batch = batch.filter(batch["given"])
        yield np.stack([batch["src"].to_numpy(), batch["dst"].to_numpy()], 1).astype(np.int64), batch


class Ids:
    """The translation between the user's ids and the internal ids of one store's items at one level."""

    def __init__(self, store: Store, level: Level, node_types: Sequence[str] = (), indexed: bool = False) -> None:
        """Prepare the translation, without reading any ids yet.

        In linked tables, `node_types` names the tables that are asked about. `indexed` speeds up repeated look-ups.
        """
        if level == "edge" and store.manifest.tables:
            raise InputError(f"{store.location}: the items of linked tables are their rows, not pairs. Use nodes.")
        if level == "graph" and not store.manifest.graphs:
            raise InputError(f"{store.location} is a single graph, so it has no graph-level items. Use nodes or edges.")
        self.store = store
        self.level = level
        self.node_types = store.manifest.kinds if level != "graph" else None
        self.rows = RowIds(store, node_types, indexed) if store.manifest.tables else None
        self._as_text = False
        self._of_type = cache(partial(self._read_type, indexed=indexed))
        #: How times are written in answers. It is set once items with times have been read.
        self._time_cells: TimeCells | None = None

    def for_question(self, node_types: Sequence[str], as_text: bool) -> "Ids":
        """Return a copy for one table of items, which shares the caches.

        `as_text` keeps its times as they were typed.
        """
        ids = copy.copy(self)
        ids.rows = self.rows and self.rows.expecting(node_types)
        ids._as_text = as_text
        return ids

    @property
    def none(self) -> Items:
        """An empty list of items. It has times if the items that were read have times."""
        nothing = Items.none(self.level)
        return nothing if self._time_cells is None else nothing.at(0)

    def show_times(self, times: np.ndarray) -> None:
        """Prepare `columns` for items at these times, which did not come from the question's own table."""
        assert self.store.manifest.time
        self._time_cells = TimeCells.written(np.unique(times), self.store.manifest.time, self._as_text)

    @cached_property
    def _user_ids(self) -> pa.Table:
        if self.level == "graph":
            return self.store.table("graphs", ["graph"]).combine_chunks()
        return self.store.table("nodes", ["id", "kind"] if self.node_types else ["id"]).combine_chunks()

    def blocks(self, block: int) -> Iterator[Items]:
        """Yield every node, edge or graph of the store, `block` items at a time. Held-out edges are included."""
        manifest = self.store.manifest
        if self.level != "edge":
            count = manifest.graphs if self.level == "graph" else manifest.nodes
            yield from (
                Items(self.level, np.arange(start, min(start + block, count))) for start in range(0, count, block)
            )
            return
        for table in manifest.edge_tables:
            for pairs, _ in stored_pairs(self.store, table):
                yield from Items("edge", pairs).blocks(block)

    def columns(self, items: Items) -> dict[str, pa.Array]:
        """Return the items as the user's own columns of ids, and of times if they have any."""
        if items.is_timed:
            assert self._time_cells
            return self.columns(items.without_time()) | {"time": self._time_cells.of(items.times)}
        if self.rows:
            return self.rows.columns(items.ids)
        ids = self._user_ids.column(0).chunk(0)
        columns = {role: ids.take(end) for role, end in zip(ROLES[self.level], items.ends, strict=True)}
        if self.node_types and self.level == "node":
            columns["kind"] = self._user_ids["kind"].chunk(0).take(items.ids)
        return columns

    def with_written_times(self, items: Items) -> dict[str, pa.Array]:
        """Return `columns` for items other than those that were read, with their times as text."""
        span = self.store.manifest.time
        if not (span and items.is_timed):
            return self.columns(items)
        times = pa.array(map(span.show, items.times.tolist()), pa.string())
        return self.columns(items.without_time()) | {"time": times}

    def columns_in(self, table: Table) -> tuple[list[str], list[str]]:
        """Return the columns whose cells are mostly ids of the store, in two lists.

        The first has those that are named like ids. The second has the others, except those that look like classes.
        """
        head = table.head()
        others = {table.find(role) for role in ("task", "label", "split", "kind")}
        others.update(time_like_columns(table, self.store.manifest, []))
        named: list[str] = []
        unnamed: list[str] = []
        for name in sorted(table.data.column_names[:SEARCHED_COLUMNS], key=table.is_index):
            if name in others or pa.types.is_nested(head.array(name).type):
                continue
            items = self._look_up(head.ids(name), None)
            is_named = names.words(name)[-1] == "id" or names.plain(name) == "userid"
            is_distinct = 2 * len(np.unique(items)) > len(items) or table.find("task") or not table.has_header
            if 2 * np.sum(items >= 0) > len(items) and (is_named or is_distinct):
                (named if is_named else unnamed).append(name)
        return named, unnamed

    def read(self, source: Any, hints: Hints, skip_unknown: bool, may_be_sources: bool = False) -> Items:
        """Return the distinct items of a user's table, in the order of their first rows.

        If `may_be_sources`, a table of source nodes is accepted in place of pairs.
        """
        items, is_known = self.read_rows(read_table(source, "items", hints), skip_unknown, may_be_sources)
        return items[is_known].distinct()

    def read_rows(
        self, table: Table, skip_unknown: bool, may_be_sources: bool = False, find_time: TimeFinder = time_column
    ) -> tuple[Items, np.ndarray]:
        """Return the item of each row of a table without labels, and a mask of the rows whose ids are in the store."""
        if may_be_sources and (column := self._source_column(table)):
            columns = [column]
        elif self.rows:
            columns = [self.rows.id_column(table)]
        else:
            _, columns = item_columns(table, self.store, self.level)
        time = find_time(table, self.store.manifest, columns)
        if time and len(columns) < len(ROLES[self.level]):
            raise InputError(f'{table.name}: links are recommended as of the store\'s latest time. Remove "{time}".')
        log_notes(filter(None, [table.warning]))
        if len(columns) < table.data.num_columns:
            logger.info(f"{table.name}: the items are in {names.listing([*columns, *filter(None, [time])])}.")
        items, is_known = self.resolve(table, columns, skip_unknown, time)
        if not is_known.all():
            logger.info(f"Skipped {(~is_known).sum():,} rows of {table.name} with unknown ids.")
        return items, is_known

    def _source_column(self, table: Table) -> str | None:
        """Return the column of a table that lists only the sources of links. It may be named as in the edge list."""
        ends = self.store.manifest.reading.tables.get("edges", TableReading()).roles

        def find(role: str, kind: str) -> str | None:
            own = (name for name in table.data.column_names if name == ends.get(role) or names.is_id_of(kind, name))
            return table.find(role) or next(own, None)

        source, target = self.node_types or ("src", "dst")
        return None if find("dst", target) else find("src", source) or table.find("id")

    def resolve(
        self, table: Table, columns: list[str], skip_unknown: bool, time: str | None = None
    ) -> tuple[Items, np.ndarray]:
        """Return the item that each row names in `columns` and `time`, and a mask of the rows that are in the store."""
        if self.rows:
            nodes, hint = self.rows.look_up(table, columns[0])
            items = nodes[:, None]
        else:
            items = self._look_up_all(table, columns)
        known = items.min(1) >= 0
        if not known.any() or not (skip_unknown or known.all()):
            row = int(known.argmin())
            value = table.data[columns[int(items[row].argmin())]][row].as_py()
            noun = "graph" if self.level == "graph" else "node"
            cause = f"the {noun} id is blank" if value is None else f'{noun} "{str(value)[:60]}" is not in the store'
            way_out = "Correct the ids, or pass --skip-unknown" if known.any() else "Correct the ids"
            count = counted(int((~known).sum()), "such row")
            if not self.rows:
                hint = near_match(value, self._user_ids.column(0).chunk(0))
            raise InputError(f"{table.place(row)}: {cause} ({count}).{hint} {way_out}.")
        found = (
            Items("edge", items)
            if len(columns) == 2
            else Items("graph" if self.level == "graph" else "node", items[:, 0])
        )
        if time is None:
            return found, known
        assert self.store.manifest.time
        times, self._time_cells = TimeCells.read(table, time, self.store.manifest.time, self._as_text)
        if self.rows:
            known &= self.rows.exist(table, time, items[:, 0], times, strict=not skip_unknown)
        return found.at(times), known

    def _look_up_all(self, table: Table, columns: list[str]) -> np.ndarray:
        """Return the [rows, columns] internal ids that the columns name, with -1 for an unknown one."""
        if not self.node_types:
            return np.stack([self._look_up(table.ids(column), None) for column in columns], 1)
        if self.level == "edge":
            return np.stack(
                [self._look_up(table.ids(column), node_type) for node_type, column in enumerate(columns)], 1
            )
        wanted = table.ids(columns[0])
        if name := table.find("kind"):
            node_types = IdColumn(pa.array(self.node_types)).find(table.written(name))
        elif named := [
            number for number, node_type in enumerate(self.node_types) if names.is_id_of(node_type, columns[0])
        ]:
            node_types = np.full(len(wanted), named[0])
        else:
            raise InputError(f'{table.name}: add a "kind" column, saying {" or ".join(self.node_types)} for each id.')
        return np.select([node_types == 0, node_types == 1], [self._look_up(wanted, 0), self._look_up(wanted, 1)], -1)[
            :, None
        ]

    def _read_type(self, node_type: int | None, indexed: bool) -> IdColumn:
        ids = self._user_ids.column(0).chunk(0)
        if node_type is None:
            return IdColumn(ids, indexed=indexed)
        nodes = np.flatnonzero(stored_node_types(self.store) == node_type)
        return IdColumn(ids.take(nodes), nodes, indexed)

    def _look_up(self, wanted: pa.Array, node_type: int | None) -> np.ndarray:
        """Return the internal id of each of the user's ids among the nodes of one type, or among all; or -1."""
        return self._of_type(node_type).find(wanted)


def item_columns(table: Table, store: Store, level: Level | None) -> tuple[Level, list[str]]:
    """Return the level of a table's items and the columns that hold them, judged by names or else by content."""
    if store.manifest.tables and level in (None, "node"):
        return "node", [RowIds(store).id_column(table)]
    levels: tuple[Level, ...] = (level,) if level else ("edge", "node", "graph")
    for candidate in levels:
        columns = list(filter(None, map(table.find, ROLES[candidate])))
        if len(columns) == len(ROLES[candidate]):
            return candidate, columns
    if level == "graph" and (name := table.find("id")):
        return level, [name]
    headers = table.data.column_names
    ends = list(dict.fromkeys(filter(None, (names.find_end(role, headers) for role in ROLES["edge"]))))
    if "edge" in levels and len(ends) == 2:
        return "edge", ends
    single: Level = "graph" if store.manifest.graphs and "graph" in levels else "node"
    named, unnamed = Ids(store, single).columns_in(table)
    by_type = [name for node_type in store.manifest.kinds or () for name in named if names.is_id_of(node_type, name)]
    if "edge" in levels and len(by_type) == 2:
        return "edge", by_type
    if level == "edge" and len(pair := named or unnamed) >= 2:
        return level, pair[:2]
    may_be_pairs = not level and not table.has_header and len(headers) > 2
    if level != "edge" and not may_be_pairs and len(found := named or unnamed[:1]) == 1:
        return single, found
    raise InputError(
        f"{table.name}: has the columns {', '.join(headers)[:200]}, but needs a header with "
        f"{' and '.join(ROLES[level]) if level else 'id, or src and dst, or graph'}."
        + " If two of them are a pair's ends, pass --level edge."
        * (not level and len(named or unnamed) > 1)
    )
