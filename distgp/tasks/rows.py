"""The ids of a typed graph, whose items are the rows of its tables. Only the kinds that are asked about are read."""

import copy
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distgp.config import choices
from distgp.errors import InputError
from distgp.store.history import stated_times
from distgp.store.reader import NodeTypeIndex, Store
from distgp.tables import names
from distgp.tables.hashing import read_keys
from distgp.tables.table import Table, near_match
from distgp.tasks.id_index import IdIndex


class RowIds:
    def __init__(self, store: Store, kinds: Sequence[str] = (), indexed: bool = False) -> None:
        """`kinds` are those that the items are expected to be of; by default, any."""
        self.store = store
        self.tables = store.manifest.tables
        self.names = [table.name for table in self.tables]
        self.expected = [self.names.index(name) for name in kinds] or list(range(len(self.names)))
        self.index = NodeTypeIndex(store.manifest)
        self._indexed = indexed
        self._ids: dict[int, pa.Array] = {}
        self._indices: dict[int, IdIndex] = {}
        self._nodes: dict[int, np.ndarray] = {}
        self._times: list[np.ndarray] = []

    def expecting(self, kinds: Sequence[str]) -> "RowIds":
        """A copy that shares all that either of them reads."""
        rows = copy.copy(self)
        rows.expected = [self.names.index(name) for name in kinds] or self.expected
        return rows

    def nodes_of(self, kind: int) -> np.ndarray:
        if kind not in self._nodes:
            self._nodes[kind] = self.index.nodes_of(kind)
        return self._nodes[kind]

    def ids_of(self, kind: int) -> pa.Array:
        if kind not in self._ids:
            id_type = pa.int64() if self.tables[kind].integer_ids else pa.string()
            batches = [batch["id"].cast(id_type) for batch in self.store.batches_of_type(kind, ["id"])]
            self._ids[kind] = pa.chunked_array(batches, id_type).combine_chunks()
        return self._ids[kind]

    def columns(self, nodes: np.ndarray) -> dict[str, pa.Array]:
        id_type = pa.int64() if all(self.tables[kind].integer_ids for kind in self.expected) else pa.string()
        kinds = self.index.type_of(nodes)
        by_kind = [
            self.ids_of(kind).take(self.index.rows_of(kind, nodes[kinds == kind])).cast(id_type)
            for kind in np.unique(kinds).tolist()
        ]
        ids = pa.chunked_array(by_kind, id_type).combine_chunks().take(kinds.argsort(kind="stable").argsort())
        return {"id": ids, "kind": pa.array(self.names).take(kinds)}

    def _named_by(self, column: str) -> list[int]:
        """The kinds whose ids a column of this name would hold: as a key, a link column, or customer_id does."""
        word = names.plain(column)
        relations = self.store.manifest.relations
        linked = {relation.target for relation in relations if relation.to_one and names.plain(relation.name) == word}
        stem = word.removesuffix("id")
        named = {kind for kind, name in enumerate(self.names) if names.plain(name) in (stem, f"{stem}s", f"{stem}es")}
        keyed = {kind for kind, table in enumerate(self.tables) if table.key and names.plain(table.key) == word}
        return sorted((named or linked or keyed) & set(self.expected))

    def id_column(self, table: Table) -> str:
        columns = table.data.column_names
        if table.find("src") and table.find("dst"):
            raise InputError(f"{table.name}: holds pairs, but the items of linked tables are rows. Label those.")
        if column := table.find("id") or next(filter(self._named_by, columns), None):
            return column
        raise InputError(f'{table.name}: has the columns {", ".join(columns)[:200]}, but needs "id" and "kind".')

    def _look_up(self, kind: int, keys: pa.Array) -> np.ndarray:
        ids = self.ids_of(kind)
        if self._indexed and kind not in self._indices:
            self._indices[kind] = IdIndex(ids)
        if self._indexed and (found := self._indices[kind].find_all(keys)) is not None:
            return self.nodes_of(kind)[found]
        if ids.type != keys.type:
            ids = ids.cast(pa.string())
            keys = keys.cast(pa.string())
        rows = pc.index_in(keys, value_set=ids)
        if rows.null_count and keys.type == pa.string():  # distgp's own CSV files put ' before a formula
            rows = rows.fill_null(pc.index_in(pc.replace_substring_regex(keys, "^'", ""), value_set=ids))
        return np.r_[self.nodes_of(kind), -1][rows.fill_null(-1).to_numpy()]

    def _kinds(self, table: Table, column: str, keys: pa.Array) -> np.ndarray:
        """From a column of kinds, or the name of the ids' column, or else the one table that has most of the ids."""
        if (name := table.find("kind")) is not None:
            kinds = pc.index_in(table.strings(name), pa.array(self.names)).fill_null(-1).to_numpy()
            table.refuse(kinds < 0, name, f"{{}} is no table of the store. Choose from: {choices(self.names)}.")
            return kinds
        possible = self._named_by(column) or [kind for kind in self.expected if self.tables[kind].key] or self.expected
        if len(possible) > 1:
            possible = [kind for kind in possible if np.mean(self._look_up(kind, keys) >= 0) > 0.5] or possible
        if len(possible) > 1:
            known = choices(self.names[kind] for kind in possible)
            raise InputError(f'{table.name}: add a "kind" column, saying which table each id is of: {known}.')
        return np.full(len(keys), possible[0])

    def look_up(self, table: Table, column: str) -> tuple[np.ndarray, str]:
        """Each row's node, or -1; and for the first of those, where it was sought and any id like it."""
        keys = read_keys(table, column)
        kinds = self._kinds(table, column, keys)
        nodes = np.full(len(keys), -1)
        for kind in np.unique(kinds).tolist():
            nodes[kinds == kind] = self._look_up(kind, keys.filter(kinds == kind))
        if nodes.min(initial=0) >= 0:
            return nodes, ""
        row = int((nodes < 0).argmax())
        kind = int(kinds[row])
        return nodes, f' It was sought in table "{self.names[kind]}".{near_match(keys[row].as_py(), self.ids_of(kind))}'

    def exist(self, table: Table, column: str, nodes: np.ndarray, times: np.ndarray, strict: bool) -> np.ndarray:
        """Whether each row's node has appeared by its time, which `column` gives."""
        if not self._times:
            self._times.append(stated_times(self.store))
        born = self._times[0][nodes]
        relations = self.store.manifest.relations
        kinds = set(self.index.type_of(nodes[nodes >= 0]).tolist())
        are_entities = kinds <= {one.target for one in relations} - {one.source for one in relations}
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
