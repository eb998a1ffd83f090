"""Write a new store's parts from their buckets, and then its manifest. Appends use the same writers."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from distgp.config import Config
from distgp.errors import InputError
from distgp.formats.manifest import (
    NO_TIME,
    UNKNOWN_TIME,
    Dtype,
    GraphDescription,
    Level,
    Manifest,
    OverlapChoice,
    Part,
    TableName,
    TimeRange,
    part_file,
)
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
from distgp.ingest.steps import StagedGraph, StepRunner, StepWorker, StoreOptions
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

_LEVELS: dict[TableName, Level] = {"nodes": "node", "edges": "edge", "held-out": "edge", "graphs": "graph"}


@dataclass
class Written:
    """The files that a step has written into a store, and what their rows add to its manifest."""

    files: dict[str, Checksum] = field(default_factory=dict)
    #: Rows by part as "edges/N", "cut/N", "graphs/N" and "history/N", links as "relation/N", and labelled items as
    #: "LEVEL/label_J". The other keys count rows that were merged, held out or known, for messages.
    counts: Counter[str] = field(default_factory=Counter)
    #: The earliest and the latest time of each batch of rows.
    times: list[int] = field(default_factory=list)

    def add(self, other: "Written") -> None:
        self.files |= other.files
        self.counts.update(other.counts)
        self.times += other.times

    def added_to(self, manifest: Manifest) -> Manifest:
        """Return the manifest with these files, counts and times added. A new store starts from one without any."""
        counts = self.counts

        def grown(config: Config, **more: int) -> Config:
            return config.model_copy(update={name: getattr(config, name) + count for name, count in more.items()})

        update: dict[str, Any] = {
            "files": manifest.files | self.files,
            "parts": [
                grown(part, edges=counts[f"edges/{n}"], cut=counts[f"cut/{n}"], graphs=counts[f"graphs/{n}"])
                for n, part in enumerate(manifest.parts)
            ],
            "history": [rows + counts[f"history/{n}"] for n, rows in enumerate(manifest.history)],
            "relations": [grown(one, links=counts[f"relation/{n}"] // 2) for n, one in enumerate(manifest.relations)],
            "labels": {
                level: [grown(column, labelled=counts[f"{level}/label_{n}"]) for n, column in enumerate(columns)]
                for level, columns in manifest.labels.items()
                if columns
            },
        }
        if span := manifest.time:
            times = [*self.times, span.first, span.last]
            update["time"] = span.model_copy(update={"first": min(times), "last": max(times)})
        return manifest.model_copy(update=update)


class RowGroupWriter:
    """Writes row groups of a fixed size, so that a file's bytes do not depend on how its rows arrived."""

    def __init__(self, file: Location, stack: ExitStack, widest: int) -> None:
        """Open a file that appears when `stack` closes without an error. `widest` bounds the width of a ragged `x`."""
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
        # Copy the remainder, so that the rest of the bucket can be freed.
        self._pending: pa.Table = table.take(np.arange(len(table)))

    def _flush(self, error: type[BaseException] | None, *_: object) -> None:
        if error is None and self._writer is not None and len(self._pending):
            self._writer.write_table(self._pending.combine_chunks())


def _buckets(starts: Sequence[int], low: int, high: int) -> range:
    return range(bisect_left(starts, low), bisect_left(starts, high))


class TableWriter(ExitStack):
    """Writes the tables of one part or one segment, and counts their rows.

    The files appear, and `written` lists them, when the `with` block ends without an error.
    """

    def __init__(
        self, folder: Location, file_of: Callable[[TableName], str], graph: GraphDescription, bounds: np.ndarray
    ) -> None:
        """Write into `folder`, where `file_of` names each table's file. `bounds` are those of the store's parts."""
        super().__init__()
        self.written = Written()
        self.writers: dict[TableName, RowGroupWriter] = {}
        self._folder = folder
        self._file_of = file_of
        self._widest = max((table.width for table in graph.tables), default=0)
        self._bounds = bounds
        self.push(self._list_files)

    def _list_files(self, error: type[BaseException] | None, *_: object) -> None:
        if error is None:
            self.written.files = {name: Checksum.of(self._folder / name) for name in map(self._file_of, self.writers)}

    def add(self, table: TableName, rows: pa.Table) -> None:
        """Write rows. Edges may replace stored ones, so the caller counts the new ones with `count_edges`."""
        if table not in self.writers:
            self.writers[table] = RowGroupWriter(self._folder / self._file_of(table), self, self._widest)
        self.writers[table].add(rows)
        counts = self.written.counts
        if table == "history":
            counts.update({f"history/{part}": len(own) for part, own in self._by_part(rows)})
            by_relation = np.bincount(rows["edge_type"].to_numpy() // 2).tolist()
            counts.update({f"relation/{number}": count for number, count in enumerate(by_relation)})
        else:
            counts.update(count_labels(_LEVELS[table], rows))
        if "time" in rows.column_names:
            times = rows["time"].to_numpy()
            times = times[(times != NO_TIME) & (times != UNKNOWN_TIME)]
            self.written.times += [int(times.min()), int(times.max())] if len(times) else []

    def count_edges(self, edges: pa.Table) -> None:
        """Count new edges, which are sorted by dst, for the parts that they end in."""
        for part, own in self._by_part(edges):
            src = own["src"].to_numpy()
            cut = np.sum((src < self._bounds[part]) | (src >= self._bounds[part + 1]))
            self.written.counts.update({f"edges/{part}": len(own), f"cut/{part}": int(cut)})

    def _by_part(self, rows: pa.Table) -> list[tuple[int, pa.Table]]:
        cuts = rows["dst"].to_numpy().searchsorted(self._bounds)
        return [(part, rows[cuts[part] : cuts[part + 1]]) for part in np.flatnonzero(np.diff(cuts)).tolist()]


def count_labels(level: Level, rows: pa.Table) -> dict[str, int]:
    """Return the number of labelled rows in each label column. An undirected edge counts once."""
    names = [name for name in rows.column_names if name.startswith("label_")]
    if names and "given" in rows.column_names:
        rows = rows.select(names).filter(rows["given"])
    return {f"{level}/{name}": len(rows) - rows[name].null_count for name in names}


def gather_nodes(
    batches: Sequence[pa.Table], first: int, degrees: np.ndarray, graph: StagedGraph, dtype: Dtype
) -> pa.Table:
    """Join the columns of a bucket's nodes, which start at `first`. Absent cells are null, and absent features 0."""
    if graph.node_features is None:
        x = degree_features(degrees).astype(dtype)
    else:
        x = np.zeros((len(degrees), 0 if graph.tables else graph.node_features.width), dtype)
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
    if graph.node_features and graph.node_features.origin == "text":
        order.append("text")
        columns.setdefault("text", pa.nulls(len(x), pa.string()))
    if graph.is_relational:
        order += ["time", "hash", "row"] if graph.tables else ["time", "hash"]
    return pa.table({name: columns[name] for name in order + graph.label_names("node")})


def write_part(
    worker: StepWorker, part: int, folder: Location, graph: StagedGraph, layout: Layout, options: StoreOptions
) -> Written:
    """Write one part of a new store from the routed slices of `graph`.

    Edges come first, because degree features count the edges that are left after merging and holding out.
    """
    low, high = layout.bounds[part : part + 2]
    degrees = np.zeros(high - low, np.int64)
    with TableWriter(folder, partial(part_file, part=part), graph, np.array(layout.bounds)) as writer:
        counts = writer.written.counts
        for bucket in _buckets(layout.edge_buckets, low << 32, high << 32):
            rows = pa.concat_tables(worker.get(name, bucket) for name in graph.edge_slices)
            if graph.is_relational:
                writer.add("history", history_rows(rows, graph, worker.array(HASHES, np.int64)))
                rows = plain_rows(rows, graph)
            edges, held_out = merge_edges(rows, graph, counts)
            degrees += np.bincount(edges["dst"].to_numpy() - low, minlength=high - low)
            writer.add("edges", edges)
            writer.count_edges(edges)
            if graph.marks_held_out or options.hold_out:
                writer.add("held-out", held_out)
                counts["held"] += len(held_out)

        for bucket in _buckets(layout.node_buckets, low, high):
            first, stop = [*layout.node_buckets[bucket : bucket + 2], high][:2]
            batches = [worker.get(name, bucket) for name in graph.node_slices]
            writer.add("nodes", gather_nodes(batches, first, degrees[first - low : stop - low], graph, options.dtype))

        if graph.graphs:
            start, end = layout.graph_bounds[part : part + 2]
            writer.add("graphs", worker.get(SIZED_GRAPHS)[start:end])
            counts[f"graphs/{part}"] = end - start
    return writer.written


def link_rows(rows: pa.Table, graph: StagedGraph) -> pa.Table:
    """Return routed edge rows in the columns of the history."""
    keys = rows["key"].to_numpy()
    edge_type = rows["edge_type"].to_numpy()
    is_symmetric = np.array([relation.symmetric for relation in graph.relations], bool)[edge_type // 2]
    edge_type = edge_type + ((rows["flags"].to_numpy() & MIRRORED != 0) & ~is_symmetric)
    columns = {"src": keys & 0xFFFFFFFF, "dst": keys >> 32, "edge_type": edge_type, "time": rows["time"].to_numpy()}
    if "row" in rows.column_names:  # The identity also says in which direction a link was written.
        columns["row"] = rows["row"].to_numpy() + (rows["flags"].to_numpy() & MIRRORED)
    values = [rows["weight"].to_numpy()[:, None]] if graph.weighted else []
    if "x" in rows.column_names:
        values.append(matrix(as_array(rows["x"])))
    if values:
        columns["x"] = list_column(np.concatenate(values, axis=1, dtype=np.float32))
    return pa.table(columns)


def history_rows(rows: pa.Table, graph: StagedGraph, hashes: np.ndarray) -> pa.Table:
    """Return the history of a bucket in the store's order. `hashes` has each node's hash, by its internal id."""
    links = link_rows(rows.filter(rows["flags"].to_numpy() & HELD == 0), graph)
    src, dst, edge_type, time = (column.to_numpy() for column in links.columns[:4])
    return links.take(np.lexsort((hashes[src], time, dst << 16 | edge_type)))


def plain_rows(rows: pa.Table, graph: StagedGraph) -> pa.Table:
    """Return a timed bucket's rows as `merge_edges` takes them. A pair that was linked earlier is not held out."""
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
    """Return the input's notes, and notes on what was merged, held out or dropped."""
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


def build_store(
    steps: StepRunner, output: Output, graph: StagedGraph, options: StoreOptions, overlap: OverlapChoice = None
) -> Manifest:
    """Divide a staged graph into parts, write them, and commit the store. `overlap` is saved for later appends."""
    layout = steps.one(lay_out, graph, options)
    graph = route(steps, graph, layout, options)
    parts = [Part(nodes=high - low, edges=0) for low, high in pairwise(layout.bounds)]
    written = Written()
    for result in steps.map("Writing parts", write_part, range(len(parts)), output.folder, graph, layout, options):
        written.add(result)

    if (graph.marks_held_out or options.hold_out) and not written.counts["held"]:
        if graph.is_relational:
            raise InputError(f"{graph.source}: no new pair is linked after --hold-out-after. Choose an earlier time.")
        raise InputError(f"{graph.source}: --hold-out chose none of its {graph.edges:,} edges. Raise the fraction.")
    span = None
    if graph.dated is not None:
        if not written.times:
            raise InputError(
                f"{graph.source}: its columns of times are all blank. Fill them in, or leave the time out."
            )
        span = TimeRange(first=min(written.times), last=max(written.times), dated=graph.dated)
    tables = zip(graph.tables, layout.type_rows, strict=True)
    empty = Manifest(
        **{name: getattr(graph, name) for name in GraphDescription.model_fields.keys() - {"notes", "tables"}},
        notes=_notes(graph, options, written.counts, len(parts)),
        tables=[table.model_copy(update={"rows": rows}) for table, rows in tables],
        partitioner="graphs" if graph.graphs else options.partitioner,
        parts=parts,
        history=[0] * len(parts) if graph.is_relational else [],
        time=span,
        held_out=written.counts["held"],
        node_features=graph.node_features or DEGREE_FEATURES,
        dtype=options.dtype,
        inputs=IngestedFiles().with_files(graph.inputs, graph.files),
        overlap=overlap,
    )
    manifest = written.added_to(empty).with_fingerprint()
    output.commit(manifest)
    return manifest
