"""Decide from when each row of a schema's tables exists."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from distgp.errors import InputError
from distgp.formats.schema import NO_TIME, UNKNOWN_TIME
from distgp.ingest.append.fit import stored_name
from distgp.ingest.schema.columns import ColumnChoice
from distgp.ingest.schema.links import LINKED_ROWS, LinkedTable, table_row
from distgp.ingest.schema.spec import TableSpec
from distgp.ingest.steps import StepWorker
from distgp.store.reader import Store
from distgp.tables.dates import is_birth_date
from distgp.tables.names import listing
from distgp.tables.time_window import TimeWindow

#: int64 arrays with an entry for each node, in the input's order. `TIMES` has the times that are stored, which are
#: `UNKNOWN_TIME` for a blank. `EXISTS_FROM` has, in place of a blank, the time of the first row that links to the node.
TIMES, EXISTS_FROM = "staged/times", "staged/exists-from"
#: A column was wrongly taken for the time if more than this share of the linked rows are linked to before it.
MAX_EARLY_SHARE = 0.05
_WRITE_DAYS = (
    "A time is written as a date, and its row is seen from that day on. So for a week, a month or a year, write its "
    "last day."
)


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
            problem = f'has {first.unit or "dates"} in {listing([one.name for one in dates[table]])}, but no "time"'
            hint = f"{_WRITE_DAYS} " if first.unit else ""
            raise InputError(f'{source}, table "{table}": {problem}. {hint}{_way_out(first.name)}')
    return {table: dates[table][0].name for table in events}


def _links(worker: StepWorker, tables: Sequence[LinkedTable]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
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
        for sources, targets in _links(worker, tables):
            np.minimum.at(first, targets, np.where(is_stated[sources], times[sources], first[sources]))
        if np.array_equal(first, before):
            return first


def _check_guess(worker: StepWorker, linked: LinkedTable, times: np.ndarray, first: np.ndarray) -> None:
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
        for sources, targets in _links(worker, [linked for linked in tables if not linked.table.time]):
            is_later = exists_from[targets] > exists_from[sources]
            exists_from[sources[is_later]] = exists_from[targets[is_later]]
            has_changed |= is_later.any()
    for linked in tables:
        if not linked.table.key and any(tables[kind].table.time for kind in linked.links.values()):
            rows = slice(linked.first, linked.first + linked.rows)
            is_blank[rows] |= exists_from[rows] == NO_TIME
            exists_from[rows][is_blank[rows]] = UNKNOWN_TIME
    worker.put_array(TIMES, np.where(inherits, exists_from, times))
    worker.put_array(EXISTS_FROM, exists_from)
    return [int(is_blank[linked.first : linked.first + linked.rows].sum()) for linked in tables]
