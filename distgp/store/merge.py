"""Merge the edges or the history of several files, each of which is sorted by dst. The oldest file comes first."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import pyarrow as pa

#: The columns by which each table is sorted.
ORDER = {"edges": ("src", "dst"), "history": ("src", "dst", "edge_type", "time")}


def edge_key(src: np.ndarray, dst: np.ndarray) -> np.ndarray:
    """One int64 per edge, ordered as (dst, src)."""
    return dst.astype(np.int64) << 32 | src


def keys_of(rows: pa.Table) -> np.ndarray:
    return edge_key(rows["src"].to_numpy(), rows["dst"].to_numpy())


def in_step(streams: Sequence[Iterable[pa.Table]]) -> Iterator[dict[int, pa.Table]]:
    """For one range of dst after another: by their stream's number, all rows in that range."""
    live = {number: filter(len, stream) for number, stream in enumerate(streams)}
    held: dict[int, pa.Table] = {}
    behind = list(live)
    while behind:
        for number in behind:
            if (rows := next(live[number], None)) is None:
                del live[number]
            else:
                held[number] = pa.concat_tables([held[number], rows]) if number in held else rows
        reached = {number: held[number]["dst"][-1].as_py() for number in live}
        bound = min(reached.values(), default=np.iinfo(np.int64).max)
        cuts = {number: rows["dst"].to_numpy().searchsorted(bound) for number, rows in held.items()}
        if ready := {number: held[number][:cut] for number, cut in sorted(cuts.items()) if cut}:
            yield ready
        held = {number: held[number][cut:] for number, cut in cuts.items()}
        behind = [number for number in live if reached[number] == bound]


def latest_edges(pieces: Sequence[pa.Table]) -> pa.Table:
    """A later file's row replaces an earlier one's of the same pair."""
    rows = pa.concat_tables(pieces)
    if len(pieces) == 1 or not len(rows):
        return rows
    keys = keys_of(rows)
    order = keys.argsort(kind="stable")
    return rows.take(order[np.r_[np.diff(keys[order]) != 0, True]])


def ordered_history(pieces: dict[int, pa.Table], hashes: np.ndarray | None) -> pa.Table:
    """As if sharded at once, given the nodes' `hashes`; without those, by dst alone. Stream 0 is in order already."""
    rows = pa.concat_tables(pieces.values())
    if pieces.keys() == {0}:
        return rows
    src, dst, edge_type, time = (rows[name].to_numpy() for name in ORDER["history"])
    order = dst.argsort(kind="stable")
    if hashes is not None:
        is_touched = np.isin(dst[order], dst[len(pieces.get(0, ())) :])
        touched = order[is_touched]
        within = np.lexsort((hashes[src[touched]], time[touched], edge_type[touched], dst[touched]))
        order[is_touched] = touched[within]
    return rows.take(order)
