"""Measure a timed store's own rows over windows of time, such as each customer's orders in the 30 days after a date."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from operator import attrgetter

import numpy as np
from cachetools import LRUCache, cachedmethod

from distgp.config import did_you_mean
from distgp.errors import InputError
from distgp.formats.manifest import DAY, NO_TIME, SECOND, UNKNOWN_TIME, Column, TimeRange
from distgp.formats.prompts import Measure
from distgp.sampling.graph import Graph
from distgp.sampling.relational import has_appeared
from distgp.store.cache import release_pages
from distgp.store.reader import NodeTypeIndex, matrix
from distgp.tables.dates import YEARS
from distgp.tasks.ids import Ids, stored_node_types
from distgp.tasks.items import Items

#: Each unit of a window's length with its spellings. "m" is left out, because it could be minutes or months.
UNITS = {
    60 * SECOND: "min minute minutes",
    3600 * SECOND: "h hour hours",
    DAY: "d day days",
    7 * DAY: "w week weeks",
    30 * DAY: "mo month months",
    365 * DAY: "y year years",
}
#: The latest rows are strays if they follow a long pause, and are at most this share of all rows.
STRAY_SHARE = 0.01
#: The number of rows whose links or columns are read at once.
BLOCK = 1 << 19
#: The number of lists of rows that are kept for further times and questions.
KEPT_EVENTS = 6
#: The largest relative error of a stored number, which is a float32.
ROUNDING = 2.0**-24
#: What questions call the links and the nodes of an edge list.
EDGES, NODES = "edges", "nodes"
#: The name of the group of all tags that are too rare, or too new, to have a stored value of their own.
OTHER_TAGS = "(other tags)"


def duration(text: str, span: TimeRange) -> int:
    """Return the length of a window such as "30d" in microseconds. A store of steps takes a number of those."""
    found = re.fullmatch(r"(\d+(?:\.\d+)?) *([a-z]*)", text.strip().lower())
    number, word = (float(found[1]), found[2]) if found else (0.0, "")
    units = {spelling: unit for unit, spellings in UNITS.items() for spelling in spellings.split()}
    if not span.dated:
        are_years = YEARS[0] <= span.first / SECOND and span.last / SECOND <= YEARS[1]
        units = {"": SECOND} | {name: unit * SECOND // (365 * DAY) for name, unit in units.items() if are_years}
    if not (length := round(number * units.get(word, 0))):
        like = "12h, 30d, 2w, 3mo or 1y" if span.dated else "1 or 30, in the steps that the store's times count"
        raise InputError(f'"{text[:40]}" is no length of time. Write it like {like}.')
    return min(length, UNKNOWN_TIME)


@dataclass(frozen=True)
class Events:
    """The rows that a measure reads, in the order of their times."""

    times: np.ndarray
    #: For each row: the item that it belongs to, as a position in `Measurer.nodes`, and its own node.
    owners: np.ndarray
    nodes: np.ndarray
    #: Each row's value, unless the rows are only counted; and its group, if a question has one task for each.
    values: np.ndarray | None = None
    groups: np.ndarray | None = None
    #: If the rows reach their items through other rows: the time from which those exist too.
    linked: np.ndarray | None = None

    def __getitem__(self, rows: np.ndarray | slice) -> "Events":
        if isinstance(rows, np.ndarray) and rows.dtype == bool and rows.all():
            return self
        return replace(self, **{name: one[rows] for name, one in vars(self).items() if one is not None})

    def last_time(self, pause: int) -> int:
        """Return the time up to which the rows are complete. A few strays after a longer `pause` do not count."""
        latest = self.times[-1 - int(STRAY_SHARE * len(self.times)) :]
        gaps = np.flatnonzero(np.diff(latest) > pause)
        return int(latest[gaps[0] if len(gaps) else -1])


class Measurer:
    """Measures the histories of the rows of one table, or of the nodes of one type in an edge list."""

    def __init__(self, graph: Graph, name: str) -> None:
        manifest = graph.manifest
        if manifest.time is None:
            raise InputError('the store has no times. Shard it with "time:" in its schema, or with --time COLUMN.')
        self.graph = graph
        self.span = manifest.time
        self._names = [table.name for table in manifest.tables] or list(manifest.kinds or [NODES])
        self._type = self._table(name)
        self._index = NodeTypeIndex(manifest)
        #: All the items that are measured, in ascending order.
        self.nodes = (
            np.flatnonzero(stored_node_types(graph.store) == self._type)
            if manifest.kinds
            else self._index.nodes_of(self._type)
        )
        self._kept: LRUCache[tuple, Events] = LRUCache(KEPT_EVENTS)

    def _table(self, name: str) -> int:
        if name not in self._names:
            raise InputError(f'the store has no table "{name}". {did_you_mean(name, self._names)}')
        return self._names.index(name)

    def _split(self, name: str) -> tuple[str, str | None]:
        """Split "orders.amount" into a table and a column. Both names may contain points themselves."""
        table = max((one for one in [*self._names, EDGES] if f"{name}.".startswith(f"{one}.")), key=len, default=None)
        return (table, name[len(table) + 1 :] or None) if table else (name.partition(".")[0], None)

    def _route(self, start: int, end: int, via: str | None) -> list[int]:
        """Return the relations that lead from a row of one table to its one row of another, by the shortest way."""
        relations = self.graph.manifest.relations
        routes: list[tuple[int, list[int]]] = [(start, [])]
        for _ in self._names:
            onward = ((at, route, n) for at, route in routes for n in range(len(relations)) if n not in route)
            routes = [
                (relations[n].target, [*route, n])
                for at, route, n in onward
                if relations[n].to_one and relations[n].source == at
            ]
            found = [route for at, route in routes if at == end and via in (None, *(relations[n].name for n in route))]
            if len(found) == 1:
                return found[0]
            if found:
                links = sorted(
                    {relations[n].name for route in found for n in route if not all(n in one for one in found)}
                )
                raise InputError(
                    f'several links lead from "{self._names[start]}" to "{self._names[end]}". Name one of '
                    f'{", ".join(links)}, as in "via: {links[0]}".'
                )
        if start == end:
            raise InputError(
                f'a measure reads rows that link to "{self._names[end]}", and not that table\'s own columns.'
            )
        through = f' through "{via}"' if via else ""
        raise InputError(
            f'no link leads from a row of "{self._names[start]}" to a row of "{self._names[end]}"{through}.'
        )

    def _follow(self, nodes: np.ndarray, route: list[int]) -> np.ndarray:
        """Return the row that each of these reaches along a route, or -1 where a link is blank."""
        nodes = nodes.astype(np.int32)
        for relation in route:
            for rows in np.array_split(np.flatnonzero(nodes >= 0), len(nodes) // BLOCK + 1):
                links = self.graph.history.up_to(nodes[rows], np.full(len(rows), self.span.last), 2 * relation + 1, 1)
                nodes[rows] = -1
                nodes[rows[links.degree > 0]] = links.src
                release_pages()
        return nodes

    @cachedmethod(attrgetter("_kept"))
    def _rows(self, table: str, via: str | None) -> Events:
        """Return a table's rows that have a time and belong to an item. An edge's `nodes` is its other end."""
        manifest = self.graph.manifest
        values = linked = None
        if manifest.tables:
            nodes = self._index.nodes_of(self._table(table)).astype(np.int32)
            first, *others = self._route(self._table(table), self._type, via)
            times, owners = self.graph.node_times[nodes], self._follow(nodes, [first])
            for relation in others:
                linked = np.maximum(times if linked is None else linked, self.graph.node_times[owners])
                owners = self._follow(owners, [relation])
        elif table == EDGES:
            links = self.graph.store.table("history", ["src", "dst", "edge_type", "time", *["x"] * manifest.weighted])
            links = links.filter(
                links["edge_type"].to_numpy() == int(not (manifest.relations[0].symmetric or self._type))
            )
            times, owners, nodes = (links[name].to_numpy() for name in ("time", "dst", "src"))
            values = matrix(links["x"].combine_chunks())[:, 0] if manifest.weighted else None
        else:
            raise InputError(f'the store is an edge list, whose only rows are "{EDGES}", and not "{table}".')
        kept = np.flatnonzero((owners >= 0) & (times != NO_TIME) & (times != UNKNOWN_TIME))
        if not len(kept):
            raise InputError(f'no row of "{table}" has both a time and a link to "{self._names[self._type]}".')
        positions = np.zeros(manifest.nodes, np.int32)
        positions[self.nodes] = np.arange(len(self.nodes))
        release_pages()
        kept = kept[times[kept].argsort(kind="stable")]
        return Events(times, positions[owners], nodes, values, linked=linked)[kept]

    def _column(self, table: str, name: str | None, nodes: np.ndarray) -> tuple[Column, np.ndarray]:
        """Return one of a table's stored columns, and its [n, width] values in these rows."""
        columns = self.graph.manifest.tables[self._table(table)].columns
        known = [column.name for column in columns]
        if name not in known:
            hint = did_you_mean(name or "", known) if known else "It keeps none."
            raise InputError(f'the store keeps no column "{name or ""}" of table "{table}". {hint}')
        column = columns[known.index(name)]
        first = sum(one.width for one in columns[: known.index(name)])
        blocks = np.array_split(nodes, len(nodes) * sum(one.width for one in columns) // (16 * BLOCK) + 1)
        parts = (
            self.graph.columns(self._table(table), block)[:, first : first + column.width].copy() for block in blocks
        )
        return column, np.concatenate(list(parts))

    @cachedmethod(attrgetter("_kept"))
    def events(self, measure: Measure) -> Events:
        """Return the rows that a measure reads, with their values. Rows whose value is blank are left out."""
        table, name = self._split(measure.rows)
        if name is None and measure.function != "count":
            raise InputError(f'"{measure.function}" needs a table and a column, as in "orders.amount", not "{table}".')
        events = self._rows(table, measure.via)
        if name is None:
            return events
        if not self.graph.manifest.tables:
            if name != "weight" or events.values is None:
                raise InputError(
                    f'"{measure.rows}" is no column. An edge list has only "edges.weight", if it is weighted.'
                )
            return events
        column, values = self._column(table, name, events.nodes)
        if column.type != "number" and measure.function != "count":
            raise InputError(f'"{measure.rows}" has the type {column.type}, so it has no {measure.function}.')
        is_given = np.asarray(values.any(1)) if column.type == "tags" else ~np.isnan(values[:, 0])
        if not is_given.any():
            raise InputError(f'"{measure.rows}" is blank in every row.')
        return replace(events, values=values[:, 0])[is_given]

    def grouped(self, measure: Measure, each: str) -> tuple[Events, list[str]]:
        """Return a measure's rows with their groups by the column `each`, and the names of those groups."""
        events = self.events(measure)
        own, (table, name) = self._split(measure.rows)[0], self._split(each)
        manifest = self.graph.manifest
        if not manifest.tables:
            if each != f"{EDGES}.{'src' if self._type else 'dst'}":
                raise InputError(
                    f'in an edge list, "each" takes the other end: {EDGES}.{"src" if self._type else "dst"}.'
                )
            return self._by_node(events, events.nodes)
        nodes = self._follow(
            events.nodes, [] if table == own else self._route(self._table(own), self._table(table), None)
        )
        for number, relation in enumerate(manifest.relations):
            if (relation.source, relation.name) == (self._table(table), name):
                return self._by_node(events, self._follow(nodes, [number]))
        if name == manifest.tables[self._table(table)].key:
            return self._by_node(events, nodes)
        events = events[nodes >= 0]
        column, values = self._column(table, name, nodes[nodes >= 0])
        if column.type == "tags":
            rows, tags = values.nonzero()
            return replace(events[rows], groups=tags), [*column.words, *[OTHER_TAGS] * (len(column.words) in tags)]
        if column.type not in ("category", "number"):
            raise InputError(
                f'"{each}" has the type {column.type}, but "each" takes a category, tags, a number or a link.'
            )
        is_given = ~np.isnan(values[:, 0])
        distinct, groups = np.unique(values[is_given, 0], return_inverse=True)
        return replace(events[is_given], groups=groups), _value_names(column, distinct, each)

    def _by_node(self, events: Events, nodes: np.ndarray) -> tuple[Events, list[str]]:
        distinct, groups = np.unique(nodes[nodes >= 0], return_inverse=True)
        ids = Ids(self.graph.store, "node").columns(Items("node", distinct.astype(np.int64)))["id"]
        return replace(events[nodes >= 0], groups=groups), list(map(str, ids.to_pylist()))

    def measure(self, measure: Measure, events: Events, time: int, items: np.ndarray, groups: int = 1) -> np.ndarray:
        """Return a measure's [groups, items] results at one time, with NaN for the mean, min or max of no rows.

        Args:
            measure: What to compute. Its window ends with `time` if it has `last`, and starts just after it if `next`.
            events: The measure's rows.
            time: The time.
            items: The distinct items to measure, as positions in `nodes`.
            groups: The number of groups that the rows are divided into.
        """
        start = time if measure.next else time - duration(measure.last, self.span) if measure.last else NO_TIME
        stop = time + duration(measure.next, self.span) if measure.next else time
        events = events[slice(*events.times.searchsorted([start, stop], "right"))]
        column = np.full(len(self.nodes), -1)
        column[items] = np.arange(len(items))
        events = events[column[events.owners] >= 0]
        events = events if measure.next or events.linked is None else events[events.linked <= time]
        cells = column[events.owners] + (0 if events.groups is None else events.groups * len(items))
        return _compared(measure, *_aggregated(measure, cells, events.values, groups * len(items))).reshape(
            groups, len(items)
        )

    def population(self, where: Sequence[Measure], time: int) -> np.ndarray:
        """Return the positions in `nodes` of the items that exist at a time, and then meet all conditions."""
        items = np.flatnonzero(has_appeared(self.graph, self.nodes, np.full(len(self.nodes), time)))
        for condition in where:
            items = items[self.measure(condition, self.events(condition), time, items)[0] == 1]
        return items

    def latest_time(self, where: Sequence[Measure]) -> int:
        """Return the latest time at which some conditions can be measured.

        That is the store's latest time, unless a condition's rows end a whole window before it. What lies beyond
        their end are then only strays, or the rows of other tables.
        """
        time = self.span.last
        for events, window in ((self.events(one), duration(one.last, self.span)) for one in where if one.last):
            if (end := events.last_time(window)) <= self.span.last - window:
                time = min(time, end)
        return time

    def latest_population(self, where: Sequence[Measure]) -> Items:
        """Return the items that meet all conditions at the latest time."""
        time = self.latest_time(where)
        return Items("node", self.nodes[self.population(where, time)]).at(time)


def _value_names(column: Column, values: np.ndarray, each: str) -> list[str]:
    """Return the user's own words for some distinct stored values. Two words that share a hash are named together."""
    if column.type == "number":
        if np.abs(values).max(initial=0) >= 1 / ROUNDING:
            raise InputError(
                f'"{each}" has more than seven digits. List it as a category under "types", and shard again.'
            )
        return [np.format_float_positional(value, trim="-") for value in values]
    words: dict[int, dict[str, str]] = {}
    for word, code in column.words.items():
        words.setdefault(code, {}).setdefault(word.strip().casefold(), word.strip())
    if not words.keys() >= set(values.tolist()):
        raise InputError(
            f'the store does not know the words of "{each}". If they are more than 1,000, give them a table of their '
            "own, and link to it. Otherwise the store is from an earlier release, so shard it again."
        )
    return [" or ".join(words[code].values()) for code in values.tolist()]


def _aggregated(
    measure: Measure, cells: np.ndarray, values: np.ndarray | None, size: int
) -> tuple[np.ndarray, np.ndarray | float]:
    """Return a measure's result for the rows in each of `size` cells, and the most that rounding can have moved it."""
    counts = np.bincount(cells, minlength=size).astype(np.float64)
    if measure.function == "count":
        return counts, 0.0
    assert values is not None
    if measure.function in ("min", "max"):
        results = np.full(size, np.nan)
        (np.fmin if measure.function == "min" else np.fmax).at(results, cells, values)
        return results, ROUNDING * np.abs(results)
    errors = ROUNDING * np.abs(values) * ((values % 1 != 0) | (np.abs(values) > 1 / ROUNDING))
    divisors = np.where(counts, counts, np.nan) if measure.function == "mean" else 1
    return np.bincount(cells, values, size) / divisors, np.bincount(cells, errors, size) / divisors


def _compared(measure: Measure, results: np.ndarray, errors: np.ndarray | float) -> np.ndarray:
    """Apply a measure's comparisons or its logarithm. A result equals a bound if it is within its rounding error."""
    if not measure.is_comparison:
        return np.copysign(np.log1p(np.abs(results)), results) if measure.log else results
    holds = np.ones(len(results), bool)
    for sign, bound in ((1, measure.above), (-1, measure.below), (0, measure.equals)):
        if bound is not None:
            holds &= np.sign(results - bound) * (np.abs(results - bound) > errors) == sign
    return np.where(np.isnan(results), np.nan, holds)
