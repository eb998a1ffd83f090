"""Decide where every node goes, and route the staged rows to buckets that a worker can sort in memory.

Routing writes one file for each slice, with one batch for each bucket.
"""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from itertools import pairwise

import numpy as np
import pyarrow as pa
from pydantic import Field

from distgp.config import Config
from distgp.formats.manifest import HISTORY_BYTES_PER_LINK, HISTORY_BYTES_PER_NODE
from distgp.ingest.steps import GRAPHS, MEMBERSHIP, StagedGraph, StepRunner, StepWorker, StoreOptions
from distgp.settings import MAX_PARTS
from distgp.store.decode import DEGREE_FEATURES
from distgp.store.reader import edge_key, list_column, matrix
from distgp.tables.hashing import mix_hashes, splitmix
from distgp.tables.table import as_array

#: An int32 array with each input node's internal id.
POSITIONS = "layout/positions"
#: In a typed or timed graph, an int64 array with the hash of each internal id.
HASHES = "layout/hashes"
#: A table with the rows of `GRAPHS` and the number of nodes in each graph.
SIZED_GRAPHS = "layout/graphs"
PART_BYTES = 128 << 20
#: Larger buckets only sort more slowly.
MAX_BUCKET_BYTES = 400 << 20
#: Buckets of edges are cut by a sample with about this many keys for each.
SAMPLES_PER_BUCKET = 1024
#: The bits of a routed edge row's `flags`: the row reverses what the user wrote, the edge is held out, and the store
#: has ingested the row's file before.
MIRRORED, HELD, SEEN = 1, 2, 4
MIRRORED_NOTE = "Every edge is listed in both directions with the same weight, so that weight counts once."
#: `find_buckets` looks up this many top bits of a key.
LOOKUP_BITS = 14
#: Each bucket is read from every file. So files are joined `FILES_JOINED` at a time, until `MAX_FILES` are left.
FILES_JOINED = 32
MAX_FILES = 64


class Layout(Config):
    """The division of the internal ids into parts and buckets."""

    #: Part p has the nodes from `bounds[p]` up to `bounds[p + 1]`, and likewise the graphs.
    bounds: list[int]
    graph_bounds: list[int]
    #: The first internal id of each bucket of nodes, and the first `edge_key` of each bucket of edges.
    node_buckets: list[int]
    edge_buckets: list[int]
    #: For each node type of a typed graph, its number of nodes in each part.
    type_rows: list[list[int]] = Field(default_factory=list)


def _row_bytes(graph: StagedGraph) -> tuple[np.ndarray, int]:
    """Return the bytes of a node of each type, and of an edge, with their ids, features, labels and times."""
    widths = [table.width for table in graph.tables] or [(graph.node_features or DEGREE_FEATURES).width]
    node = 16 + 4 * np.array(widths) + 8 * len(graph.label_names("node"))
    edge = 16 + 4 * (graph.edge_features.width if graph.edge_features else 0) + 8 * len(graph.label_names("edge"))
    if graph.is_relational:
        node += HISTORY_BYTES_PER_NODE
        edge += HISTORY_BYTES_PER_LINK + 4 * graph.link_width
    return node, edge


def bucket_rows(graph: StagedGraph, memory: int) -> tuple[np.ndarray, int]:
    """Return how many nodes of each type, and how many edges, fit a bucket. Sorting needs about three copies."""
    node_bytes, edge_bytes = _row_bytes(graph)
    room = min(memory // 2, MAX_BUCKET_BYTES)
    return np.maximum(1, room // (3 * node_bytes + 64)), max(1, room // (3 * edge_bytes + 64))


def _edge_ends(worker: StepWorker, graph: StagedGraph) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    for name in graph.edge_slices:
        edges = worker.get(name)
        yield edges["src"].to_numpy().astype(np.int32), edges["dst"].to_numpy().astype(np.int32)


def _split_graph(worker: StepWorker, graph: StagedGraph, options: StoreOptions, parts: int) -> np.ndarray:
    """Return the part of each node of a single graph."""
    if parts == 1:
        return np.zeros(graph.nodes, np.int32)
    from distgp.ingest.partition import metis_partition, stream_partition

    ends = _edge_ends(worker, graph)
    if options.partitioner == "metis":
        part = metis_partition(ends, graph.nodes, graph.edges, parts, worker.memory)
    else:
        part = stream_partition(ends, graph.nodes, parts, graph.directed)
    # Give each empty part a node of the largest, which a tiny graph can need.
    counts = np.bincount(part, minlength=parts)
    for empty in np.flatnonzero(counts == 0):
        largest = counts.argmax()
        part[np.flatnonzero(part == largest)[-1]] = empty
        counts[largest] -= 1
    return part


def _split_collection(worker: StepWorker, graph: StagedGraph, sizes: np.ndarray, parts: int) -> np.ndarray:
    """Return the bounds of runs of whole graphs, each with an equal share of nodes and edges together."""
    membership = worker.array(MEMBERSHIP, np.int32)
    edges = np.zeros(len(sizes))
    for _, dst in _edge_ends(worker, graph):
        edges += np.bincount(membership[dst], minlength=len(sizes))
    load = np.cumsum(sizes / sizes.sum() + edges / max(edges.sum(), 1))
    later = np.arange(1, parts)
    cuts = np.searchsorted(load, load[-1] * later / parts, side="right")
    return np.r_[0, np.maximum.accumulate(np.clip(cuts - later, 0, len(sizes) - parts)) + later, len(sizes)]


def _even_cuts(low: int, high: int, capacity: int) -> np.ndarray:
    """Return the starts of the fewest equal runs from `low` to `high` that each fit `capacity`."""
    runs = math.ceil((high - low) / capacity)
    return low + np.arange(runs) * (high - low) // max(runs, 1)


def edge_cuts(
    worker: StepWorker, graph: StagedGraph, positions: np.ndarray, bounds: np.ndarray, capacity: int
) -> list[int]:
    """Return the first `edge_key` of each bucket of about `capacity` edges, from a sample of the keys.

    A bucket may end within the edges of a giant hub, except in a history, where a node's links are sorted together.
    """
    stride = max(1, capacity // SAMPLES_PER_BUCKET)
    samples = [np.zeros(0, np.int64)]
    if 2 * graph.edges > capacity:
        rng = np.random.default_rng(0)
        for src, dst in _edge_ends(worker, graph):
            rows = rng.integers(max(len(src), 1), size=rng.binomial(len(src), 1 / stride))
            src, dst = positions[src[rows]], positions[dst[rows]]
            samples.append(edge_key(src, dst))
            if graph.is_relational or not graph.directed:
                samples.append(edge_key(dst, src))
    keys = np.sort(np.concatenate(samples))
    runs = pairwise(np.searchsorted(keys, bounds << 32))
    cuts = np.concatenate([keys[_even_cuts(low, high, capacity // stride)[1:]] for low, high in runs])
    return np.union1d(bounds[:-1] << 32, cuts >> 32 << 32 if graph.is_relational else cuts).tolist()


def _save_hashes(worker: StepWorker, graph: StagedGraph, positions: np.ndarray) -> None:
    hashes = np.empty(graph.nodes, np.int64)
    for nodes in map(worker.get, graph.node_slices):
        if "hash" in nodes.column_names:
            hashes[positions[nodes["node"].to_numpy()]] = nodes["hash"].to_numpy()
    worker.put_array(HASHES, hashes)


def lay_out(worker: StepWorker, graph: StagedGraph, options: StoreOptions) -> Layout:
    """Assign internal ids, and save them as `POSITIONS`. Nodes keep their input order within a part or a graph.

    Only the buckets depend on the memory, so the store does not.
    """
    node_bytes, edge_bytes = _row_bytes(graph)
    type_sizes = np.array([sum(table.rows) for table in graph.tables] or [graph.nodes])
    size = type_sizes @ node_bytes + graph.edges * edge_bytes * (1 if graph.directed else 2)
    parts = min(options.parts or math.ceil(size / PART_BYTES), graph.graphs or graph.nodes, MAX_PARTS)
    if graph.graphs:
        group = worker.array(MEMBERSHIP, np.int32)
        sizes = np.bincount(group, minlength=graph.graphs)
        worker.put(SIZED_GRAPHS, worker.get(GRAPHS).add_column(1, "size", pa.array(sizes, pa.int64())))
        graph_bounds = _split_collection(worker, graph, sizes, parts)
        bounds = np.r_[0, np.cumsum(sizes)][graph_bounds]
    else:
        group = _split_graph(worker, graph, options, parts)
        graph_bounds = np.zeros(parts + 1, np.int64)
        bounds = np.r_[0, np.cumsum(np.bincount(group, minlength=parts))]
    positions = np.empty(graph.nodes, np.int32)
    positions[np.argsort(group, kind="stable")] = np.arange(graph.nodes, dtype=np.int32)
    worker.put_array(POSITIONS, positions)
    if graph.is_relational:
        _save_hashes(worker, graph, positions)
    type_rows = np.diff(bounds)[None]
    if graph.tables:
        type_rows = np.stack([np.bincount(own, minlength=parts) for own in np.split(group, type_sizes.cumsum()[:-1])])

    node_rows, edge_rows = bucket_rows(graph, worker.memory)
    runs = zip(pairwise(np.r_[0, type_rows.T.cumsum()]), np.tile(node_rows, parts), strict=True)
    return Layout(
        bounds=bounds.tolist(),
        graph_bounds=graph_bounds.tolist(),
        node_buckets=np.concatenate([_even_cuts(low, high, rows) for (low, high), rows in runs]).tolist(),
        edge_buckets=edge_cuts(worker, graph, positions, bounds, edge_rows),
        type_rows=type_rows.tolist() if graph.tables else [],
    )


def routed_name(name: str) -> str:
    return f"routed/{name.rpartition('/')[2]}"


def find_buckets(starts: Sequence[int], keys: np.ndarray) -> np.ndarray:
    """Return each key's bucket. A table of the top bits answers for most keys, which is faster than a search."""
    shift = max(0, int(keys.max(initial=0)).bit_length() - LOOKUP_BITS)
    lowest = np.arange(1 << LOOKUP_BITS) << shift
    first = np.searchsorted(starts, lowest, side="right") - 1
    last = np.searchsorted(starts, lowest + ((1 << shift) - 1), side="right") - 1
    found = np.where(first == last, first, len(starts)).astype(np.min_scalar_type(len(starts)))[keys >> shift]
    unsure = np.flatnonzero(found == len(starts))
    found[unsure] = np.searchsorted(starts, keys[unsure], side="right") - 1
    return found


def _take(column: pa.Array, rows: np.ndarray) -> pa.Array:
    """Return some rows of a column. NumPy copies vectors several times faster than Arrow, which goes by value."""
    if pa.types.is_fixed_size_list(column.type) and not column.null_count:
        return list_column(matrix(column).take(rows, axis=0))
    return column.take(rows)


def _write_buckets(
    worker: StepWorker, name: str, own: pa.RecordBatch, starts: Sequence[int], payload: pa.Table, rows: np.ndarray
) -> None:
    """Write rows into the batches of their buckets, keeping their order.

    Row i of `own` has its key in the first column, and is joined with row `rows[i]` of `payload`.
    """
    bucket = find_buckets(starts, own.column(0).to_numpy())
    order = np.argsort(bucket, kind="stable")
    columns = [*own.take(order).columns, *(_take(as_array(column), rows[order]) for column in payload.columns)]
    batch = pa.record_batch(columns, schema=pa.schema([*own.schema, *payload.schema]))
    bounds = np.r_[0, np.cumsum(np.bincount(bucket, minlength=len(starts)))]
    worker.put_batches(routed_name(name), batch.schema, (batch[low:high] for low, high in pairwise(bounds)))


def route_nodes(worker: StepWorker, name: str, layout: Layout) -> None:
    nodes = worker.get(name)
    own = pa.record_batch({"node": worker.array(POSITIONS, np.int32)[nodes["node"].to_numpy()]})
    _write_buckets(worker, name, own, layout.node_buckets, nodes.drop_columns("node"), np.arange(len(nodes)))


def _draw_held_out(src: np.ndarray, dst: np.ndarray, options: StoreOptions) -> np.ndarray:
    """Return a mask of the edges to hold out. It hashes each pair, so both directions and all repeats agree."""
    pair = edge_key(np.minimum(src, dst), np.maximum(src, dst)).astype(np.uint64)
    salt = np.random.SeedSequence(options.seed).generate_state(1, np.uint64)
    return (splitmix(splitmix(pair) + salt) < np.uint64(options.hold_out * 2.0**64)) & (src != dst)


def route_edges(
    worker: StepWorker, name: str, layout: Layout, options: StoreOptions, graph: StagedGraph, ids: str
) -> None:
    """Route a slice's edges, each followed by its reverse. Directed ones need that only in a history or a hold-out."""
    edges = worker.get(name)
    src, dst = edges["src"].to_numpy(), edges["dst"].to_numpy()
    held = edges["held"].to_numpy() if "held" in edges.column_names else np.zeros(len(edges), bool)
    if options.hold_out:
        held = held | _draw_held_out(src, dst, options)
    positions = worker.array(ids, np.int32)
    src, dst = positions[src], positions[dst]
    flags = held.astype(np.uint8) * np.uint8(HELD)
    if "seen" in edges.column_names:
        flags |= edges["seen"].to_numpy().astype(np.uint8) * np.uint8(SEEN)
    mirrored = ((src != dst) & (held | (not graph.directed))) | graph.is_relational
    wanted = np.flatnonzero(np.stack([np.ones(len(src), bool), mirrored], axis=1))
    keys = np.stack([edge_key(src, dst), edge_key(dst, src)], axis=1).ravel()[wanted]
    own = pa.record_batch({"key": keys, "flags": np.stack([flags, flags | MIRRORED], axis=1).ravel()[wanted]})
    payload = edges.select([column for column in edges.column_names if column not in ("src", "dst", "held", "seen")])
    _write_buckets(worker, name, own, layout.edge_buckets, payload, wanted >> 1)


def hash_directions(worker: StepWorker, name: str) -> tuple[int, int]:
    """Return the sum of the hashes of a slice's weighted edges, and that sum with every edge reversed."""
    edges = worker.get(name)
    src, dst, weight = (edges[column].to_numpy() for column in ("src", "dst", "weight"))
    values = weight.astype(np.float32).view(np.int32).astype(np.int64)
    if "time" in edges.column_names:
        values = mix_hashes(values, edges["time"].to_numpy())
    counts = (src != dst) & (weight > 0)
    forward, backward = (
        mix_hashes(mix_hashes(edge_key(*ends), 0), values)[counts].sum() for ends in ((src, dst), (dst, src))
    )
    return int(forward), int(backward)


def _is_mirrored(steps: StepRunner, graph: StagedGraph) -> bool | None:
    """Return whether the input lists every edge in both directions with one weight, or None if that is irrelevant."""
    if graph.directed or not graph.weighted or not graph.edges:
        return None
    sums = steps.map("Comparing directions", hash_directions, graph.edge_slices)
    forward, backward = (sum(side) % 2**64 for side in zip(*sums, strict=True))
    return forward == backward if forward else None


def join_files(worker: StepWorker, group: tuple[str, list[str]]) -> list[str]:
    """Join routed files bucket by bucket and in order, into one file for each set of columns among them."""
    target, names = group
    with ExitStack() as stack:
        alike: dict[pa.Schema, list[pa.RecordBatchFileReader]] = {}
        for name in names:
            path = stack.enter_context((worker.scratch / name).on_disk())
            reader = pa.ipc.open_file(stack.enter_context(pa.memory_map(path)))
            alike.setdefault(reader.schema.remove_metadata(), []).append(reader)
        for number, (schema, readers) in enumerate(alike.items()):
            buckets = range(readers[0].num_record_batches)
            joined = (pa.concat_batches([reader.get_batch(bucket) for reader in readers]) for bucket in buckets)
            worker.put_batches(f"{target}-{number}", schema, joined)
    return [f"{target}-{number}" for number in range(len(alike))]


def few_files(steps: StepRunner, what: str, slices: Sequence[str]) -> list[str]:
    """Return the routed files of these slices, joined if there are many, so that a bucket has few to open."""
    names = [routed_name(name) for name in slices]
    level = 0
    while len(names) > MAX_FILES:
        level += 1
        starts = range(0, len(names), FILES_JOINED)
        groups = [(f"joined/{what}-{level}-{start}", names[start : start + FILES_JOINED]) for start in starts]
        joined = [name for own in steps.map(f"Joining {what}", join_files, groups) for name in own]
        for name in names:
            (steps.local.scratch / name).delete()
        if len(joined) == len(names):  # No two files have the same columns.
            return joined
        names = joined
    return names


def route(
    steps: StepRunner, graph: StagedGraph, layout: Layout, options: StoreOptions, ids: str = POSITIONS
) -> StagedGraph:
    """Route all slices, and return the graph with the routed files as its slices.

    `ids` names the scratch array that maps the edges' ends to internal ids.
    """
    mirrored = _is_mirrored(steps, graph)
    steps.map("Routing nodes", route_nodes, graph.node_slices, layout)
    steps.map("Routing edges", route_edges, graph.edge_slices, layout, options, graph, ids)
    (steps.local.scratch / "staged").delete()
    files = {"node_slices": few_files(steps, "nodes", graph.node_slices)}
    files["edge_slices"] = few_files(steps, "edges", graph.edge_slices)
    return graph.model_copy(update={**files, "mirrored": mirrored})


class _KeyGroups:
    """Rows grouped by their keys, in the order of the keys."""

    def __init__(self, keys: np.ndarray) -> None:
        self.order = np.argsort(keys)
        ordered = keys[self.order]
        self.is_first = np.ones(len(keys), bool)
        self.is_first[1:] = ordered[1:] != ordered[:-1]
        self.starts = np.flatnonzero(self.is_first)
        self.keys = ordered[self.starts]
        #: The value that `first` returns for a group without a suitable row.
        self.none = len(keys)

    def first(self, where: np.ndarray | None = None) -> np.ndarray:
        """Return each group's earliest row among those for which `where` holds."""
        rows = self.order if where is None else np.where(where[self.order], self.order, self.none)
        return rows if len(self.starts) == len(rows) else np.minimum.reduceat(rows, self.starts)

    def of_rows(self) -> np.ndarray:
        """Return the group of each row."""
        group = np.empty(self.none, np.int64)
        group[self.order] = np.cumsum(self.is_first) - 1
        return group


def _first_labels(
    column: pa.ChunkedArray, groups: _KeyGroups, where: np.ndarray, chosen: np.ndarray
) -> pa.ChunkedArray:
    """Return the first label of each `chosen` group, among the rows for which `where` holds."""
    rows = groups.first(where & column.is_valid().to_numpy())[chosen]
    return column.take(pa.array(rows, mask=rows == groups.none))


def _split_keys(keys: np.ndarray) -> dict[str, np.ndarray]:
    return {"src": keys & 0xFFFFFFFF, "dst": keys >> 32}


def merge_edges(rows: pa.Table, graph: StagedGraph, counts: Counter[str]) -> tuple[pa.Table, pa.Table]:
    """Merge a bucket's repeated edges, and return its edges and its held-out edges in the store's format.

    `rows` must be in the input's order. A repeated edge keeps its first features and label. Its weights add up, in an
    undirected graph over both directions, unless the input is mirrored and so lists each weight twice.
    """
    directed = graph.directed
    rows = rows.combine_chunks()
    groups = _KeyGroups(rows["key"].to_numpy())
    forward = rows["flags"].to_numpy() & MIRRORED == 0
    held = rows["flags"].to_numpy() & HELD != 0
    scoring = held & forward if directed else held
    first = groups.first()
    first_held = groups.first(held) if held.any() else np.full(len(first), groups.none)
    kept = first_held == groups.none
    if directed and held.any():
        first_held = groups.first(scoring)
    scored = np.append(forward, False)[first_held]

    given = forward[first[kept]]
    edges = {**_split_keys(groups.keys[kept]), "given": given}
    held_out = _split_keys(groups.keys[scored])
    if "weight" in rows.column_names:
        weights = rows["weight"].to_numpy() * (forward if directed or graph.mirrored else 1)
        sums = np.bincount(groups.of_rows(), weights, len(first))
        edges["weight"] = np.minimum(sums[kept], np.finfo(np.float32).max).astype(np.float32)
    if "x" in rows.column_names:
        edges["x"] = rows["x"].take(first[kept])
    for name in rows.column_names:
        if name.startswith("label_"):
            edges[name] = _first_labels(rows[name], groups, ~held, kept)
            held_out[name] = _first_labels(rows[name], groups, scoring, scored)
            values = rows[name].to_numpy().astype(np.float64)[groups.order]
            if len(values):
                differ = np.fmax.reduceat(values, groups.starts) > np.fmin.reduceat(values, groups.starts)
                counts["conflicts"] += int(differ[kept][given].sum() + differ[scored].sum())

    counts["given"] += int(given.sum())
    counts["loops"] += int(np.sum(edges["src"] == edges["dst"]))
    if not kept.all():
        counts["twins"] += int(np.sum(forward & ~held & ~kept[groups.of_rows()]))
    return pa.table(edges), pa.table(held_out)
