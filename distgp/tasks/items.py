"""Translate between a user's ids and internal ones."""

import copy
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distgp.errors import InputError
from distgp.formats.manifest import Level, Manifest, TableName
from distgp.log import counted, log_notes, logger
from distgp.store.reader import Store
from distgp.tables import names
from distgp.tables.delimited import Hints
from distgp.tables.reader import read_table
from distgp.tables.table import Table, near_match
from distgp.tasks.id_index import IdIndex
from distgp.tasks.rows import RowIds
from distgp.tasks.task import item_codes
from distgp.tasks.times import TimeCells, has_times, time_column, time_like_columns, with_times, without_times

ROLES: dict[Level, tuple[str, ...]] = {"node": ("id",), "edge": ("src", "dst"), "graph": ("graph",)}
#: Ids under another name are looked for in so many rows and columns.
SEARCHED_ROWS, SEARCHED_COLUMNS = 1000, 20
#: Returns a table's column of times, given the store's manifest and the columns of ids.
TimeFinder = Callable[[Table, Manifest, list[str]], str | None]


def stored_pairs(
    store: Store, table: TableName, columns: tuple[str, ...] = ()
) -> Iterator[tuple[np.ndarray, pa.RecordBatch]]:
    """Each edge of "edges" or "held-out" once, as [n, 2] internal ids in the user's direction, with further columns."""
    both_ways = table == "edges"
    for batch in store.batches(table, ("src", "dst", "given", *columns) if both_ways else ("src", "dst", *columns)):
        if both_ways:
            batch = batch.filter(batch["given"])
        yield np.stack([batch["src"].to_numpy(), batch["dst"].to_numpy()], 1).astype(np.int64), batch


def distinct_items(items: np.ndarray) -> np.ndarray:
    """Return each of the items once, in the order in which they first stand."""
    return items[np.sort(np.unique(item_codes(items), return_index=True)[1])]


class Ids:
    """The ids of one store's items at one level."""

    def __init__(self, store: Store, level: Level, kinds: Sequence[str] = (), indexed: bool = False) -> None:
        """In a typed graph, `kinds` are the tables that are asked about. `indexed` pays where many questions come."""
        if level == "edge" and store.manifest.tables:
            raise InputError(f"{store.location}: the items of linked tables are their rows, not pairs. Use nodes.")
        if level == "graph" and not store.manifest.graphs:
            raise InputError(f"{store.location} is a single graph, so it has no graph-level items. Use nodes or edges.")
        self.store = store
        self.level = level
        self.kinds = store.manifest.kinds if level != "graph" else None
        self.rows = RowIds(store, kinds, indexed) if store.manifest.tables else None
        self._as_text = False
        self._index = None
        if indexed and self.rows is None:
            self._index = IdIndex(*(column.chunk(0) for column in self._user_ids.columns))
        #: Set once items have times.
        self._time_cells: TimeCells | None = None

    def for_question(self, kinds: Sequence[str], as_text: bool) -> "Ids":
        """A copy for one table of items, which shares what has been read. `as_text` keeps their times as typed."""
        ids = copy.copy(self)
        ids.rows = self.rows and self.rows.expecting(kinds)
        ids._as_text = as_text
        return ids

    @property
    def none(self) -> np.ndarray:
        """No items, in the shape of those that were read."""
        nothing = np.zeros((0, 2) if self.level == "edge" else 0, np.int64)
        return nothing if self._time_cells is None else with_times(nothing, 0)

    def show_times(self, times: np.ndarray) -> None:
        """Prepare `columns` for items at these times, which did not come from the question's own table."""
        assert self.store.manifest.time
        self._time_cells = TimeCells.written(np.unique(times), self.store.manifest.time, self._as_text)

    @cached_property
    def _user_ids(self) -> pa.Table:
        if self.level == "graph":
            return self.store.table("graphs", ["graph"]).combine_chunks()
        return self.store.table("nodes", ["id", "kind"] if self.kinds else ["id"]).combine_chunks()

    def blocks(self, block: int) -> Iterator[np.ndarray]:
        """Every node, edge or graph, in blocks. Held-out edges are edges too."""
        manifest = self.store.manifest
        if self.level != "edge":
            count = manifest.graphs if self.level == "graph" else manifest.nodes
            yield from (np.arange(start, min(start + block, count)) for start in range(0, count, block))
            return
        for table in manifest.edge_tables:
            for pairs, _ in stored_pairs(self.store, table):
                yield from (pairs[start : start + block] for start in range(0, len(pairs), block))

    def columns(self, items: np.ndarray) -> dict[str, pa.Array]:
        """Internal ids as the user's own columns."""
        if has_times(items, self.level):
            assert self._time_cells
            return self.columns(without_times(items, self.level)) | {"time": self._time_cells.of(items[:, -1])}
        if self.rows:
            return self.rows.columns(items)
        ids = self._user_ids.column(0).chunk(0)
        if self.level == "edge":
            return {"src": ids.take(items[:, 0]), "dst": ids.take(items[:, 1])}
        kind = {"kind": self._user_ids["kind"].chunk(0).take(items)} if self.kinds else {}
        return {ROLES[self.level][0]: ids.take(items), **kind}

    def with_written_times(self, items: np.ndarray) -> dict[str, pa.Array]:
        """`columns`, for other items than those that were read. Their times come as text."""
        span = self.store.manifest.time
        if not (span and has_times(items, self.level)):
            return self.columns(items)
        times = pa.array(map(span.show, items[:, -1].tolist()), pa.string())
        return self.columns(without_times(items, self.level)) | {"time": times}

    def columns_in(self, table: Table) -> tuple[list[str], list[str]]:
        """The columns that mostly hold these ids: those named like ids, and the others that are no classes."""
        head = table.take(np.arange(min(len(table.data), SEARCHED_ROWS)))
        others = {table.find(role) for role in ("task", "label", "split", "kind")}
        others.update(time_like_columns(table, self.store.manifest, []))
        named: list[str] = []
        unnamed: list[str] = []
        for name in sorted(table.data.column_names[:SEARCHED_COLUMNS], key=table.is_index):
            if name in others or pa.types.is_nested(head.array(name).type):
                continue
            items = self._lookup(head, name, None)
            is_named = names.words(name)[-1] == "id" or names.plain(name) == "userid"
            is_distinct = 2 * len(np.unique(items)) > len(items) or table.find("task") or not table.has_header
            if 2 * np.sum(items >= 0) > len(items) and (is_named or is_distinct):
                (named if is_named else unnamed).append(name)
        return named, unnamed

    def read(self, source: Any, hints: Hints, skip_unknown: bool, may_be_sources: bool = False) -> np.ndarray:
        """The distinct items of a user's table, in the order of their first rows; or the sources of pairs alone."""
        items, is_known = self.read_rows(read_table(source, "items", hints), skip_unknown, may_be_sources)
        return distinct_items(items[is_known])

    def read_rows(
        self, table: Table, skip_unknown: bool, may_be_sources: bool = False, find_time: TimeFinder = time_column
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the item of each row of a table without labels, and a mask of the rows whose ids are in the store."""
        if may_be_sources and table.find("dst") is None and (column := table.find("src") or table.find("id")):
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

    def resolve(
        self, table: Table, columns: list[str], skip_unknown: bool, time: str | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """The items that a table's `columns` name, at the times in that column; and which rows are in the store."""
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
        if time is None:
            return items if len(columns) == 2 else items[:, 0], known
        assert self.store.manifest.time
        times, self._time_cells = TimeCells.read(table, time, self.store.manifest.time, self._as_text)
        if self.rows:
            known &= self.rows.exist(table, time, items[:, 0], times, strict=not skip_unknown)
        return with_times(items, times), known

    def _look_up_all(self, table: Table, columns: list[str]) -> np.ndarray:
        """[rows, columns], with -1 for an unknown id."""
        kinds: list[pa.Array | str | None] = [None] * len(columns)
        if self.kinds and self.level == "edge":
            kinds = list(self.kinds[: len(columns)])
        elif self.kinds:
            name = table.find("kind")
            kinds = [table.written(name)] if name else [kind for kind in self.kinds if names.is_id_of(kind, columns[0])]
            if not kinds:
                raise InputError(f'{table.name}: add a "kind" column, saying {" or ".join(self.kinds)} for each id.')
        return np.stack([self._lookup(table, column, kind) for column, kind in zip(columns, kinds, strict=True)], 1)

    def _lookup(self, table: Table, column: str, kind: pa.Array | str | None) -> np.ndarray:
        wanted = table.ids(column)
        if self._index and (kind is not None) == bool(self.kinds):
            kinds = pa.repeat(kind, len(wanted)) if isinstance(kind, str) else kind
            if (nodes := self._index.find_all(wanted, kinds)) is not None:
                return nodes
        ids = self._user_ids.column(0).chunk(0)
        if wanted.type != ids.type or kind is not None:
            wanted = wanted.cast(pa.string())
            ids = ids.cast(pa.string())
        if kind is not None:
            wanted = pc.binary_join_element_wise(pc.cast(kind, pa.string()), wanted, "\0")
            ids = pc.binary_join_element_wise(self._user_ids["kind"].chunk(0).cast(pa.string()), ids, "\0")
        found = pc.index_in(wanted, value_set=ids)
        if found.null_count and pa.types.is_string(wanted.type):  # distgp's own CSV files put ' before a formula
            found = found.fill_null(pc.index_in(pc.replace_substring_regex(wanted, "(^|\\x00)'", r"\1"), value_set=ids))
        return found.fill_null(-1).to_numpy().astype(np.int64)


def item_columns(table: Table, store: Store, level: Level | None) -> tuple[Level, list[str]]:
    """Which level a labels or items table is about, and in which columns: by their names, or else by their ids."""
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
    by_kind = [name for kind in store.manifest.kinds or () for name in named if names.is_id_of(kind, name)]
    if "edge" in levels and len(by_kind) == 2:
        return "edge", by_kind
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
