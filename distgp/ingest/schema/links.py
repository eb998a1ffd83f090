"""Follow a schema's links: index the keys, look the link columns up, and decide when each row came to exist."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distgp.errors import InputError
from distgp.formats.manifest import NO_TIME, UNKNOWN_TIME, FeatureSpace, NodeTable
from distgp.ingest.append.fit import stored_name
from distgp.ingest.chunks import IDENTITY, Chunk
from distgp.ingest.schema.columns import ColumnChoice
from distgp.ingest.schema.spec import TableSpec
from distgp.ingest.steps import StepWorker
from distgp.store.history import with_first_links
from distgp.store.reader import NodeTypeIndex, Store
from distgp.tables.dates import is_birth_date
from distgp.tables.hashing import hash_keys, mix_hashes, read_keys
from distgp.tables.names import listing
from distgp.tables.table import MISSING_WORDS, NEAR_IDS, Table, near_match
from distgp.tables.times import TimeSample, TimeWindow, read_times, sample_times

#: Under `--append`, a table with `hash`, `time`, `exists_from` and `node` for the stored rows that are linked to.
LINKED_ROWS = "layout/linked"
#: Two int64 arrays with a time for each node, in the input's order. `TIMES` has the times to store, with `UNKNOWN_TIME`
#: for a blank. `EXISTS_FROM` replaces a blank by the time of the first row that links to the node.
TIMES, EXISTS_FROM = "staged/times", "staged/exists-from"
#: A column was wrongly taken for the time if more than this share of the linked rows are linked to before it.
MAX_EARLY_SHARE = 0.05
_WRITE_DAYS = (
    "A time is written as a date, and its row is seen from that day on. So for a week, a month or a year, write its "
    "last day."
)
#: The hash of a row without a key covers at most this many of its values.
HASHED_VALUES = 32


@dataclass
class LinkedTable:
    """One of a schema's tables, in the scratch space."""

    table: NodeTable
    #: The node of the table's first row.
    first: int
    chunks: list[Chunk]
    #: For each link column, the node type that it links to.
    links: dict[str, int]

    @property
    def rows(self) -> int:
        return sum(chunk.rows for chunk in self.chunks)

    def nodes(self, chunk: Chunk) -> slice:
        return slice(self.first + chunk.start, self.first + chunk.start + chunk.rows)


def read_keys_and_times(worker: StepWorker, chunk: Chunk, table: NodeTable) -> tuple[bool, TimeSample]:
    """Save a chunk's times, and its keys or identities. Return whether its keys are integers, and some times."""
    rows = chunk.load(worker)
    columns = {"time": np.full(chunk.rows, NO_TIME)}
    if table.time and table.time_format:
        columns["time"] = read_times(rows, table.time, table.time_format)
    is_integer = True
    if IDENTITY in rows.data.column_names:
        columns["row"] = mix_hashes(rows.data[IDENTITY].to_numpy(), columns["time"])
    if table.key:
        keys = read_keys(rows, table.key)
        rows.refuse(np.asarray(keys.is_null()), table.key, "the key is missing. Fill it in, or remove the row.")
        columns["hash"] = hash_keys(keys)
        is_integer = keys.type == pa.int64() or not chunk.rows
    worker.put(f"staged/keys-{chunk.key}", pa.table(columns))
    return is_integer, sample_times(columns["time"])


def table_row(worker: StepWorker, linked: LinkedTable, row: int) -> Table:
    """Load one row of a table, so that a message can name its place."""
    chunk = next(chunk for chunk in linked.chunks if row < chunk.start + chunk.rows)
    return chunk.load(worker).take(np.array([row - chunk.start]))


def index_keys(worker: StepWorker, linked: LinkedTable) -> None:
    """Save a table's keys as sorted hashes with their nodes, and refuse a repeated key."""
    assert linked.table.key
    hashes = np.concatenate([worker.get(f"staged/keys-{chunk.key}")["hash"].to_numpy() for chunk in linked.chunks])
    order = hashes.argsort(kind="stable")
    hashes = hashes[order]
    repeats = np.flatnonzero(hashes[1:] == hashes[:-1])
    if len(repeats):
        earliest = repeats[order[repeats + 1].argmin()]
        first, second = (table_row(worker, linked, row) for row in order[earliest : earliest + 2])
        problem = f"the key {{}} is a duplicate of line or row {first.lines[0]} of {first.name}. Keep one row for each."
        second.refuse(np.ones(1, bool), linked.table.key, problem)
    worker.put_array(f"staged/index-{linked.first}-hashes", hashes)
    worker.put_array(f"staged/index-{linked.first}-nodes", (order + linked.first).astype(np.int32))


def _look_up(worker: StepWorker, target: LinkedTable, wanted: np.ndarray) -> np.ndarray:
    """Return the node of each hash, or -1. Sorted queries walk through the index once, and not at random."""
    nodes = np.full(len(wanted), -1, np.int32)
    if target.rows:
        hashes = worker.array(f"staged/index-{target.first}-hashes", np.int64)
        order = wanted.argsort()
        at = hashes.searchsorted(wanted[order]).clip(max=len(hashes) - 1)
        found = hashes[at] == wanted[order]
        nodes[order[found]] = worker.array(f"staged/index-{target.first}-nodes", np.int32)[at[found]]
    return nodes


def _look_up_stored(
    worker: StepWorker, tables: Sequence[LinkedTable], node_type: int, wanted: np.ndarray
) -> np.ndarray:
    """Return the node of each hash among the stored rows that are linked to, or -1."""
    hashes = pa.array(node_hashes(tables[node_type].table.name, wanted))
    rows = pc.index_in(hashes, worker.get(LINKED_ROWS)["hash"])
    return pc.add(rows, sum(linked.rows for linked in tables)).fill_null(-1).to_numpy().astype(np.int32)


def resolve_links(
    worker: StepWorker, chunk: Chunk, linked: LinkedTable, tables: Sequence[LinkedTable], strict: bool, appends: bool
) -> list[int]:
    """Save the nodes that a chunk's link columns point to, and return each column's count of missing targets."""
    rows = chunk.load(worker)
    columns = {}
    cells = np.zeros(chunk.rows, np.int64)
    missing = []
    for number, (column, node_type) in enumerate(linked.links.items()):
        keys = read_keys(rows, column)
        hashes = hash_keys(keys)
        nodes = _look_up(worker, tables[node_type], hashes)
        if appends:
            stored = _look_up_stored(worker, tables, node_type, hashes)
            nodes = np.where(stored < 0, nodes, stored)
        nodes = np.where(keys.is_valid(), nodes, -1)
        unknown = (nodes < 0) & np.asarray(keys.is_valid())
        if unknown.any() and keys.type == pa.string():
            unknown &= ~np.asarray(pc.is_in(pc.utf8_lower(keys), pa.array(MISSING_WORDS)))
        if strict and unknown.any():
            _refuse_link(worker, rows, column, unknown, tables[node_type])
        columns[f"link_{number}"] = nodes
        cells = mix_hashes(cells, np.where(nodes >= 0, hashes, 0))
        missing.append(int(unknown.sum()))
    worker.put(f"staged/links-{chunk.key}", pa.table(columns | {"hash": cells}))
    return missing


def _refuse_link(worker: StepWorker, rows: Table, column: str, unknown: np.ndarray, target: LinkedTable) -> None:
    assert target.table.key
    near = ""
    if target.rows:
        known = read_keys(target.chunks[0].load(worker), target.table.key)[:NEAR_IDS]
        near = near_match(read_keys(rows, column)[int(unknown.argmax())].as_py(), known)
    problem = f'{{}} is not a key of table "{target.table.name}".{near}'
    rows.refuse(unknown, column, f"{problem} Correct it, or pass --unknown skip to drop such links.")


def check_alike(source: str, tables: Sequence[LinkedTable]) -> bool:
    """Return whether the tables' times are dates, and refuse plain numbers beside dates."""
    timed = [linked.table for linked in tables if linked.rows and linked.table.time_format]
    by_style = {table.time_format.style: table for table in timed if table.time_format}
    dates = by_style.get("dates") or by_style.get("compact")
    if dates and (numbers := by_style.get("numbers")):
        raise InputError(
            f'{source}: table "{numbers.name}" has plain numbers in column "{numbers.time}", which are ambiguous '
            f'beside the dates of table "{dates.name}". Write them as dates.'
        )
    return bool(by_style.keys() - {"numbers"})


def find_linked_rows(worker: StepWorker, tables: Sequence[LinkedTable], store: Store) -> None:
    """Save the stored rows that new rows link to as `LINKED_ROWS`. They are numbered after the staged rows."""
    wanted: dict[int, list[np.ndarray]] = {}
    for linked in tables:
        for chunk in linked.chunks:
            rows = chunk.load(worker)
            for column, node_type in linked.links.items():
                wanted.setdefault(node_type, []).append(hash_keys(pc.unique(read_keys(rows, column).drop_null())))
    found = [pa.table(dict.fromkeys(["hash", "time", "node"], np.zeros(0, np.int64)))]
    for node_type, keys in wanted.items():
        if batches := list(store.batches_of_type(node_type, ["hash", "time"])):
            nodes = pa.array(NodeTypeIndex(store.manifest).nodes_of(node_type))
            stored = pa.Table.from_batches(batches).append_column("node", nodes)
            hashes = pa.array(node_hashes(tables[node_type].table.name, np.concatenate(keys)))
            found.append(stored.filter(pc.is_in(stored["hash"], hashes)))
    linked_rows = pa.concat_tables(found).sort_by("hash")
    exists_from = with_first_links(store, linked_rows["node"].to_numpy(), linked_rows["time"].to_numpy())
    worker.put(LINKED_ROWS, linked_rows.append_column("exists_from", pa.array(exists_from)).combine_chunks())


def _way_out(column: str) -> str:
    return (
        f'Name the column that says from when a row exists, as in "time: {column}". If none does, list the dates under '
        '"ignore", or under "types" to keep them as features.'
    )


def undeclared_times(
    source: str, specs: Mapping[str, TableSpec], choices: Mapping[str, Sequence[ColumnChoice]]
) -> dict[str, str]:
    """Return the time column of each table of events for which the schema names none.

    A table that links to others holds events, which would all be visible from the start without a time. So does a table
    that dates such events: one of matches, say, to which a table of results without any date links matches and players.
    Any other table is only reached through links that have times of their own.
    """
    dates = {
        table: [one for one in choices[table] if one.is_unused_date and not is_birth_date(one.name)]
        for table, spec in specs.items()
        if not spec.time
    }
    events = [table for table in dates if dates[table] and specs[table].links]
    if events or len(dates) < len(specs):
        undated = [specs[table].links.values() for table in dates if not dates[table]]
        parents = {parent for targets in undated if len(targets) > 1 for parent in targets}
        events += [table for table in dates if dates[table] and table in parents and table not in events]
    for table in events:
        first, *others = dates[table]
        if others or not first.may_be_time:
            columns = listing([one.name for one in dates[table]], whole=True)
            problem = f'has {first.unit or "dates"} in {columns}, but no "time"'
            hint = f"{_WRITE_DAYS} " if first.unit else ""
            raise InputError(f'{source}, table "{table}": {problem}. {hint}{_way_out(first.name)}')
    return {table: dates[table][0].name for table in events}


def _link_ends(worker: StepWorker, tables: Sequence[LinkedTable]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the nodes at both ends of the links, for one link column of one chunk at a time."""
    for linked in tables:
        for chunk in linked.chunks if linked.links else ():
            for column in worker.get(f"staged/links-{chunk.key}").drop_columns("hash").columns:
                targets = column.to_numpy()
                yield np.flatnonzero(targets >= 0) + linked.nodes(chunk).start, targets[targets >= 0]


def _first_mentions(worker: StepWorker, tables: Sequence[LinkedTable], times: np.ndarray) -> np.ndarray:
    """Return for each node the earliest time of the rows that link to it, directly or through rows without a time."""
    is_stated = (times != NO_TIME) & (times != UNKNOWN_TIME)
    first = np.full(len(times), UNKNOWN_TIME)
    while True:
        before = first.copy()
        for sources, targets in _link_ends(worker, tables):
            np.minimum.at(first, targets, np.where(is_stated[sources], times[sources], first[sources]))
        if np.array_equal(first, before):
            return first


def _check_guess(worker: StepWorker, linked: LinkedTable, times: np.ndarray, first: np.ndarray) -> None:
    """Refuse a guessed time column if many of its rows are linked to before their times."""
    rows = slice(linked.first, linked.first + linked.rows)
    is_early = (first[rows] < times[rows]) & (times[rows] != UNKNOWN_TIME)
    if is_early.sum() > MAX_EARLY_SHARE * np.sum(first[rows] != UNKNOWN_TIME):
        assert linked.table.time
        problem = 'the table has no "time", and this column cannot be it, for other rows link to this row before {}.'
        row = table_row(worker, linked, int(is_early.argmax()))
        row.refuse(np.ones(1, bool), linked.table.time, f"{problem} {_way_out('COLUMN')}")


def _refuse_stale_links(store: Store, nodes: np.ndarray) -> None:
    """Refuse an append that shows stored rows with a blank time to be older, if stored links have taken their time."""
    manifest = store.manifest
    is_tied = np.array([(not manifest.tables[one.source].time, True) for one in manifest.relations]).ravel()
    for links in store.row_groups(manifest.table_files("history") if len(nodes) else [], ["dst", "edge_type"]):
        dst = links["dst"].to_numpy()
        if len(stale := dst[np.isin(dst, nodes) & is_tied[links["edge_type"].to_numpy()]]):
            raise InputError(
                f"{store.location}: {stored_name(store, stale[0])} has a blank time, and the new rows show that it is "
                "older than its stored links say. An append cannot change those: shard the whole export with --like."
            )


def settle_times(
    worker: StepWorker, tables: Sequence[LinkedTable], window: TimeWindow, guessed: list[str], store: Store | None
) -> list[int]:
    """Save `TIMES` and `EXISTS_FROM`, and return how many rows of each table have a blank time.

    A row with a blank time exists from the first row that links to it, and otherwise at no time. A row of a table
    without times exists from the latest of the rows that it links to. If it has no key and so is an event, its time is
    blank where its links to timed tables are. `guessed` names the tables whose time column was not declared, and
    `store` is the one that is appended to.
    """
    columns = []
    for linked in tables:
        for chunk in linked.chunks:
            read = worker.get(f"staged/keys-{chunk.key}")["time"].to_numpy()
            columns.append(window.apply(read) if linked.table.time else read)
    staged = sum(map(len, columns))
    stored = worker.get(LINKED_ROWS) if store else None
    times = np.concatenate([*columns, *([stored["time"].to_numpy()] if stored else [])])
    is_blank = times == UNKNOWN_TIME
    exists_from = times.copy()
    if guessed or is_blank.any():
        first = _first_mentions(worker, tables, times)
        for linked in tables:
            if linked.table.name in guessed:
                _check_guess(worker, linked, times, first)
        if store and stored:
            so_far = stored["exists_from"].to_numpy()
            _refuse_stale_links(store, stored["node"].to_numpy()[is_blank[staged:] & (first[staged:] < so_far)])
            first[staged:] = np.minimum(first[staged:], so_far)
        exists_from[is_blank] = first[is_blank]

    inherits = times == NO_TIME
    has_changed = not inherits.all()
    while has_changed:
        has_changed = False
        for sources, targets in _link_ends(worker, [linked for linked in tables if not linked.table.time]):
            is_later = exists_from[targets] > exists_from[sources]
            exists_from[sources[is_later]] = exists_from[targets[is_later]]
            has_changed |= is_later.any()
    for linked in tables:
        if not linked.table.key and any(tables[node_type].table.time for node_type in linked.links.values()):
            rows = slice(linked.first, linked.first + linked.rows)
            is_blank[rows] |= exists_from[rows] == NO_TIME
            exists_from[rows][is_blank[rows]] = UNKNOWN_TIME
    worker.put_array(TIMES, np.where(inherits, exists_from, times))
    worker.put_array(EXISTS_FROM, exists_from)
    return [int(is_blank[linked.first : linked.first + linked.rows].sum()) for linked in tables]


def flat_space(tables: list[NodeTable], text_model: str | None = None) -> FeatureSpace:
    """Return the feature space that `FlatFeatures` makes of these tables."""
    width = len(tables) + sum(column.flat_width for table in tables for column in table.columns)
    return FeatureSpace(width=width, origin="table", text_model=text_model)


def node_hashes(node_type: str, hashes: np.ndarray) -> np.ndarray:
    """Combine the hashes of keys with their table's name, because equal keys of two tables are different nodes."""
    return mix_hashes(hashes, hash_keys(pa.array([node_type])))


def content_hashes(links: np.ndarray, times: np.ndarray, x: np.ndarray) -> np.ndarray:
    """Return hashes for rows without a key, from the hashes of their `links`, their times and their values."""
    hashes = mix_hashes(links, times)
    for column in np.nan_to_num(x[:, :HASHED_VALUES]).view(np.uint32).T:
        hashes = mix_hashes(hashes, column)
    return hashes


def ragged(x: np.ndarray) -> pa.Array:
    """Return a [rows, width] array as a list column that can be joined with rows of other widths."""
    return pa.ListArray.from_arrays(np.arange(len(x) + 1, dtype=np.int32) * x.shape[1], x.astype(np.float32).ravel())


def link_columns(src: np.ndarray, dst: np.ndarray, relation: int, times: np.ndarray) -> dict[str, np.ndarray]:
    """Return the columns of an edge slice. A link exists from the later of its two rows' times."""
    return {
        "src": src.astype(np.int32),
        "dst": dst.astype(np.int32),
        "edge_type": np.full(len(src), 2 * relation, np.int16),
        "time": np.maximum(times[src], times[dst]),
    }
