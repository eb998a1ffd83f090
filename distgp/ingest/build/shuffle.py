"""Send each slice's rows to the buckets that own them: one scratch file per slice, with one batch per bucket."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import pyarrow as pa

from distgp.ingest.build.layout import POSITIONS, Layout, edge_key
from distgp.ingest.outline import Shape
from distgp.ingest.steps import Worker
from distgp.store.reader import list_column, matrix
from distgp.tables.cells import as_array

#: Bits of an edge row's `flags`: the row is the reverse of what the user wrote; the edge is held out.
MIRRORED, HELD = 1, 2
#: `find_buckets` looks up this many top bits of a key.
LOOKUP_BITS = 14


def routed_name(name: str) -> str:
    return f"routed/{name.rpartition('/')[2]}"


def find_buckets(starts: Sequence[int], keys: np.ndarray) -> np.ndarray:
    """Each key's bucket. A look-up by the top bits answers for most, because a search slows as buckets multiply."""
    shift = max(0, int(keys.max(initial=0)).bit_length() - LOOKUP_BITS)
    lowest = np.arange(1 << LOOKUP_BITS) << shift
    first = np.searchsorted(starts, lowest, side="right") - 1
    last = np.searchsorted(starts, lowest + ((1 << shift) - 1), side="right") - 1
    found = np.where(first == last, first, len(starts)).astype(np.min_scalar_type(len(starts)))[keys >> shift]
    unsure = np.flatnonzero(found == len(starts))
    found[unsure] = np.searchsorted(starts, keys[unsure], side="right") - 1
    return found


def _take(column: pa.Array, rows: np.ndarray) -> pa.Array:
    """Arrow would take a vector value by value, which is several times slower than copying its row."""
    if pa.types.is_fixed_size_list(column.type) and not column.null_count:
        return list_column(matrix(column).take(rows, axis=0))
    return column.take(rows)


def _write_buckets(
    worker: Worker, name: str, own: pa.RecordBatch, starts: Sequence[int], payload: pa.Table, rows: np.ndarray
) -> None:
    """Row i of `own`, whose first column is its key, travels with row `rows[i]` of `payload`. Order is kept."""
    bucket = find_buckets(starts, own.column(0).to_numpy())
    order = np.argsort(bucket, kind="stable")
    columns = [*own.take(order).columns, *(_take(as_array(column), rows[order]) for column in payload.columns)]
    batch = pa.record_batch(columns, schema=pa.schema([*own.schema, *payload.schema]))
    bounds = np.r_[0, np.cumsum(np.bincount(bucket, minlength=len(starts)))]
    worker.put_batches(routed_name(name), batch.schema, (batch[low:high] for low, high in pairwise(bounds)))


def route_nodes(worker: Worker, name: str, layout: Layout) -> None:
    nodes = worker.get(name)
    own = pa.record_batch({"node": worker.array(POSITIONS, np.int32)[nodes["node"].to_numpy()]})
    _write_buckets(worker, name, own, layout.node_buckets, nodes.drop_columns("node"), np.arange(len(nodes)))


def _splitmix(values: np.ndarray) -> np.ndarray:
    """SplitMix64's output function."""
    values = (values ^ values >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ values >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return values ^ values >> np.uint64(31)


def _draw_held_out(src: np.ndarray, dst: np.ndarray, shape: Shape) -> np.ndarray:
    """Whether to hold each edge out. The draw is a hash of the pair, so both directions and all repeats agree."""
    pair = edge_key(np.minimum(src, dst), np.maximum(src, dst)).astype(np.uint64)
    salt = np.random.SeedSequence(shape.seed).generate_state(1, np.uint64)
    return (_splitmix(_splitmix(pair) + salt) < np.uint64(shape.hold_out * 2.0**64)) & (src != dst)


def route_edges(worker: Worker, name: str, layout: Layout, shape: Shape, directed: bool) -> None:
    """Each row is followed by its mirror image, which a directed graph needs only to remove a held-out edge's twin."""
    edges = worker.get(name)
    src, dst = edges["src"].to_numpy(), edges["dst"].to_numpy()
    held = edges["held"].to_numpy() if "held" in edges.column_names else np.zeros(len(edges), bool)
    if shape.hold_out:
        held = held | _draw_held_out(src, dst, shape)
    positions = worker.array(POSITIONS, np.int32)
    src, dst = positions[src], positions[dst]
    flags = held.astype(np.uint8) * np.uint8(HELD)
    mirrored = (src != dst) & (held | (not directed))
    wanted = np.flatnonzero(np.stack([np.ones(len(src), bool), mirrored], axis=1))
    keys = np.stack([edge_key(src, dst), edge_key(dst, src)], axis=1).ravel()[wanted]
    own = pa.record_batch({"key": keys, "flags": np.stack([flags, flags | MIRRORED], axis=1).ravel()[wanted]})
    payload = edges.select([column for column in edges.column_names if column not in ("src", "dst", "held")])
    _write_buckets(worker, name, own, layout.edge_buckets, payload, wanted >> 1)
