"""Write one part of a store from its buckets."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pydantic import Field

from distgp.config import Config
from distgp.errors import InputError
from distgp.formats.manifest import NO_TIME, UNKNOWN_TIME, Level, Manifest, Part, TableName, TimeRange, part_file
from distgp.ingest.inputs import IngestedFiles
from distgp.ingest.layout import (
    HASHES,
    HELD,
    MIRRORED,
    MIRRORED_NOTE,
    SIZED_GRAPHS,
    Layout,
    lay_out,
    merge_edges,
    route,
)
from distgp.ingest.steps import Labels, StagedGraph, StepRunner, StepWorker, StoreOptions
from distgp.io.document import Checksum
from distgp.io.location import Location
from distgp.io.output import Output
from distgp.log import counted
from distgp.store.decode import DEGREE_FEATURES, degree_features
from distgp.store.reader import list_column, matrix
from distgp.tables.limits import rows_per_slice
from distgp.tables.table import as_array

MAX_GROUP_ROWS = 1 << 18
_PARQUET = {"compression": "lz4", "use_dictionary": False, "write_statistics": False}


class WrittenPart(Config):
    part: Part
    files: dict[str, Checksum]
    #: What the driver adds up: edges merged and held out, and labelled items as "level/label_J".
    counts: dict[str, int]
    #: The rows of its history, and the earliest and latest of its times.
    history: int = 0
    times: list[int] = Field(default_factory=list)


class RowGroupWriter:
    """Writes row groups of a fixed size, so that a file's bytes do not depend on how its rows arrived."""

    def __init__(self, file: Location, stack: ExitStack, widest: int) -> None:
        """The file appears when `stack` closes without an error. `widest` bounds an `x` of differing widths."""
        self.rows = 0
        self._widest = widest
        self._stack = stack
        self._stream = stack.enter_context(file.writer())
        self._writer: pq.ParquetWriter | None = None

    def add(self, table: pa.Table) -> None:
        self.rows += len(table)
        if self._writer is None:
            deltas = {name: "DELTA_BINARY_PACKED" for name in ("src", "dst") if name in table.column_names}
            self._writer = pq.ParquetWriter(self._stream, table.schema, column_encoding=deltas or None, **_PARQUET)
            self._stack.enter_context(self._writer)
            self._stack.push(self._flush)
        else:
            table = pa.concat_tables([self._pending, table])
        width = getattr(table["x"].type, "list_size", self._widest) if "x" in table.column_names else 0
        size = min(MAX_GROUP_ROWS, rows_per_slice(width))
        while len(table) >= size:
            self._writer.write_table(table.slice(0, size).combine_chunks())
            table = table.slice(size) if len(table) > size else table.schema.empty_table()
        # A copy, so that the rest of the bucket can be freed.
        self._pending: pa.Table = table.take(np.arange(len(table)))

    def _flush(self, error: type[BaseException] | None, *_: object) -> None:
        if error is None and self._writer is not None and len(self._pending):
            self._writer.write_table(self._pending.combine_chunks())


def _buckets(starts: Sequence[int], low: int, high: int) -> range:
    return range(bisect_left(starts, low), bisect_left(starts, high))


def count_labels(counts: Counter[str], level: Level, table: pa.Table) -> None:
    names = [name for name in table.column_names if name.startswith("label_")]
    if names and "given" in table.column_names:
        table = table.select(names).filter(table["given"])
    counts.update({f"{level}/{name}": len(table) - table[name].null_count for name in names})


def gather_nodes(
    batches: Sequence[pa.Table], first: int, degrees: np.ndarray, graph: StagedGraph, options: StoreOptions
) -> pa.Table:
    """Join the columns of the nodes from `first` on. What no batch gives is null, or zero among the features."""
    if graph.node_features is None:
        x = degree_features(degrees).astype(options.dtype)
    else:
        x = np.zeros((len(degrees), 0 if graph.tables else graph.node_features.width), options.dtype)
    found: dict[str, list[tuple[np.ndarray, pa.Array]]] = {}
    for batch in batches:
        rows = batch["node"].to_numpy() - first
        for name, values in zip(batch.column_names[1:], map(as_array, batch.columns[1:]), strict=True):
            if name.startswith("x_"):
                offset = int(name.removeprefix("x_"))
                x[rows, offset : offset + values.type.list_size] = matrix(values)
            else:
                found.setdefault(name, []).append((rows, values))
    columns = {} if graph.tables else {"x": list_column(x)}
    for name, runs in found.items():
        rows = np.concatenate([rows for rows, _ in runs])
        index = np.full(len(x), -1)
        index[rows] = np.arange(len(rows))
        columns[name] = pa.concat_arrays([values for _, values in runs]).take(pa.array(index, mask=index < 0))
    order = ["id", "kind", "x"] if graph.kinds else ["id", "x"]
    if graph.is_relational:
        order += ["time", "hash", "row"] if graph.tables else ["time", "hash"]
    return pa.table({name: columns[name] for name in order + graph.label_names("node")})


def extremes(times: pa.ChunkedArray) -> list[int]:
    """Return the earliest and the latest of the times that are given, or nothing if none is."""
    given = times.to_numpy()
    given = given[(given != NO_TIME) & (given != UNKNOWN_TIME)]
    return [int(given.min()), int(given.max())] if len(given) else []


def write_part(
    worker: StepWorker,
    part: int,
    folder: Location,
    graph: StagedGraph,
    layout: Layout,
    options: StoreOptions,
    holds_out: bool,
) -> WrittenPart:
    """`graph` lists routed files as its slices.

    Edges come first, because degree features count the edges that are left after merging and holding out.
    """
    low, high = layout.bounds[part : part + 2]
    tables: list[TableName] = ["nodes", "edges"]
    if graph.graphs:
        tables.append("graphs")
    if holds_out:
        tables.append("held-out")
    if graph.is_relational:
        tables.append("history")
    widest = max((table.width for table in graph.tables), default=0)
    times: list[int] = []
    counts: Counter[str] = Counter()
    degrees = np.zeros(high - low, np.int64)
    cut = 0
    with ExitStack() as stack:
        writers = {table: RowGroupWriter(folder / part_file(table, part), stack, widest) for table in tables}
        for bucket in _buckets(layout.edge_buckets, low << 32, high << 32):
            rows = pa.concat_tables(worker.get(name, bucket) for name in graph.edge_slices)
            if graph.is_relational:
                history = history_rows(rows, graph, worker.array(HASHES, np.int64))
                writers["history"].add(history)
                times += extremes(history["time"])
                by_relation = np.bincount(history["edge_type"].to_numpy() // 2).tolist()
                counts.update({f"relation/{number}": count for number, count in enumerate(by_relation)})
                rows = plain_rows(rows, graph)
            edges, held_out = merge_edges(rows, graph, counts)
            src = edges["src"].to_numpy()
            cut += int(np.sum((src < low) | (src >= high)))
            degrees += np.bincount(edges["dst"].to_numpy() - low, minlength=high - low)
            counts["held"] += len(held_out)
            count_labels(counts, "edge", edges)
            count_labels(counts, "edge", held_out)
            writers["edges"].add(edges)
            if holds_out:
                writers["held-out"].add(held_out)
        for bucket in _buckets(layout.node_buckets, low, high):
            first, stop = [*layout.node_buckets[bucket : bucket + 2], high][:2]
            batches = [worker.get(name, bucket) for name in graph.node_slices]
            nodes = gather_nodes(batches, first, degrees[first - low : stop - low], graph, options)
            count_labels(counts, "node", nodes)
            writers["nodes"].add(nodes)
            if graph.is_relational:
                times += extremes(nodes["time"])
        start, end = layout.graph_bounds[part : part + 2]
        if graph.graphs:
            graphs = worker.get(SIZED_GRAPHS).slice(start, end - start)
            count_labels(counts, "graph", graphs)
            writers["graphs"].add(graphs)
    return WrittenPart(
        part=Part(nodes=high - low, edges=writers["edges"].rows, graphs=end - start, cut=cut),
        files={part_file(table, part): Checksum.of(folder / part_file(table, part)) for table in tables},
        counts=dict(counts),
        history=writers["history"].rows if graph.is_relational else 0,
        times=[min(times), max(times)] if times else [],
    )


def link_rows(rows: pa.Table, graph: StagedGraph) -> pa.Table:
    """The same rows in the columns of the history."""
    keys = rows["key"].to_numpy()
    edge_type = rows["edge_type"].to_numpy()
    is_symmetric = np.array([relation.symmetric for relation in graph.relations], bool)[edge_type // 2]
    edge_type = edge_type + ((rows["flags"].to_numpy() & MIRRORED != 0) & ~is_symmetric)
    columns = {"src": keys & 0xFFFFFFFF, "dst": keys >> 32, "edge_type": edge_type, "time": rows["time"].to_numpy()}
    if "row" in rows.column_names:  # an undirected link's row also says in which direction it was written
        columns["row"] = rows["row"].to_numpy() + (rows["flags"].to_numpy() & MIRRORED)
    values = [rows["weight"].to_numpy()[:, None]] if graph.weighted else []
    if "x" in rows.column_names:
        values.append(matrix(as_array(rows["x"])))
    if values:
        columns["x"] = list_column(np.concatenate(values, axis=1, dtype=np.float32))
    return pa.table(columns)


def history_rows(rows: pa.Table, graph: StagedGraph, hashes: np.ndarray) -> pa.Table:
    """In the store's order. `hashes` are the nodes', by their internal ids."""
    links = link_rows(rows.filter(rows["flags"].to_numpy() & HELD == 0), graph)
    src, dst, edge_type, time = (column.to_numpy() for column in links.columns[:4])
    return links.take(np.lexsort((hashes[src], time, dst << 16 | edge_type)))


def plain_rows(rows: pa.Table, graph: StagedGraph) -> pa.Table:
    """What `merge_edges` would get without times. A pair that was linked before is no new link to hold out."""
    keys = rows["key"].to_numpy()
    flags = rows["flags"].to_numpy()
    is_loop = keys >> 32 == keys & 0xFFFFFFFF
    kept = (flags & MIRRORED == 0) | ~(is_loop | graph.directed)
    is_held = flags & HELD != 0
    if is_held.any():
        kept &= ~(is_held & np.isin(keys, keys[kept & ~is_held]))
    of_history = {"edge_type", "time", "x" if graph.tables else "row"}
    rows = rows.select([name for name in rows.column_names if name not in of_history])
    return rows if kept.all() else rows.filter(kept)


def _notes(graph: StagedGraph, options: StoreOptions, counts: Counter[str], parts: int) -> list[str]:
    repeats = graph.edges - counts["given"] - counts["held"] - counts["twins"]
    repeated = "repeat an earlier edge" if graph.directed else "repeat or reverse an earlier edge"
    held = "each between nodes that were not linked before" if graph.is_relational else "in both directions"
    too_few = parts < (options.parts or 0)
    notes = [
        (graph.node_features is None, "No node features were given, so each node's features encode its degree."),
        (repeats and not graph.is_relational, f"Merged {repeats:,} of {graph.edges:,} edge rows, which {repeated}."),
        (graph.mirrored, MIRRORED_NOTE),
        (counts["conflicts"], f"Kept the first of differing labels on {counted(counts['conflicts'], 'edge')}."),
        (counts["loops"], f"Kept {counted(counts['loops'], 'self-loop')}."),
        (counts["held"], f"Held out {counted(counts['held'], 'edge')}, {held}."),
        (counts["twins"], f"Dropped {counted(counts['twins'], 'edge row')} between the ends of a held-out edge."),
        (too_few, f"Made {counted(parts, 'part')}, as there are no more nodes or graphs to share out."),
    ]
    return [*graph.notes, *(note for applies, note in notes if applies)]


def _relational_fields(
    graph: StagedGraph, layout: Layout, written: list[WrittenPart], counts: Counter[str]
) -> dict[str, Any]:
    times = [time for result in written for time in result.times]
    if graph.dated is not None and not times:
        raise InputError(f"{graph.source}: its columns of times are all blank. Fill them in, or leave the time out.")
    tables = zip(graph.tables, layout.kind_rows, strict=True)
    relations = enumerate(graph.relations)
    return {
        "tables": [table.model_copy(update={"rows": rows}) for table, rows in tables],
        "relations": [one.model_copy(update={"links": counts[f"relation/{number}"] // 2}) for number, one in relations],
        "history": [result.history for result in written],
        "time": None if graph.dated is None else TimeRange(first=min(times), last=max(times), dated=graph.dated),
    }


def build_store(
    steps: StepRunner,
    output: Output,
    graph: StagedGraph,
    options: StoreOptions,
    holds_out: bool = False,
    overlap: Literal["add", "replace"] | None = None,
) -> Manifest:
    """Lay out, shuffle and write the parts, then commit. `holds_out` says that slices mark edges as `held`."""
    holds_out = holds_out or options.hold_out > 0
    layout = steps.one(lay_out, graph, options)
    graph = route(steps, graph, layout, options)
    parts = range(len(layout.bounds) - 1)
    written = steps.map("Writing parts", write_part, parts, output.folder, graph, layout, options, holds_out)

    counts: Counter[str] = Counter()
    for result in written:
        counts.update(result.counts)
    if holds_out and not counts["held"] and graph.is_relational:
        raise InputError(f"{graph.source}: no new pair is linked after --hold-out-after. Choose an earlier time.")
    if holds_out and not counts["held"]:
        raise InputError(f"{graph.source}: --hold-out chose none of its {graph.edges:,} edges. Raise the fraction.")
    labels: Labels = {}
    for level, columns in graph.labels.items():
        for name, column in zip(graph.label_names(level), columns, strict=True):
            labels.setdefault(level, []).append(column.model_copy(update={"labelled": counts[f"{level}/{name}"]}))
    manifest = Manifest(
        **graph.model_dump(include={"source", "generated", "directed", "weighted", "grouped", "kinds", "reading"}),
        **(_relational_fields(graph, layout, written, counts) if graph.is_relational else {}),
        files={name: checksum for result in written for name, checksum in result.files.items()},
        notes=_notes(graph, options, counts, len(parts)),
        partitioner="graphs" if graph.graphs else options.partitioner,
        parts=[result.part for result in written],
        held_out=counts["held"],
        node_features=graph.node_features or DEGREE_FEATURES,
        edge_features=graph.edge_features,
        dtype=options.dtype,
        inputs=IngestedFiles().with_files(graph.inputs, graph.files),
        overlap=overlap,
        mirrored=graph.mirrored,
        labels=labels,
    ).with_fingerprint()
    output.commit(manifest)
    return manifest
