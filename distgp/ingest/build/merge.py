"""Sort a bucket of edge rows, merge repeats, and take out the held-out edges."""

from collections import Counter

import numpy as np
import pyarrow as pa

from distgp.ingest.build.shuffle import HELD, MIRRORED


class _KeyGroups:
    """The rows of each distinct key, in key order."""

    def __init__(self, keys: np.ndarray) -> None:
        self.order = np.argsort(keys)
        ordered = keys[self.order]
        self.is_first = np.ones(len(keys), bool)
        self.is_first[1:] = ordered[1:] != ordered[:-1]
        self.starts = np.flatnonzero(self.is_first)
        self.keys = ordered[self.starts]
        #: What `first` gives for a group without such a row.
        self.none = len(keys)

    def first(self, where: np.ndarray | None = None) -> np.ndarray:
        """Each group's earliest row among those for which `where` holds."""
        rows = self.order if where is None else np.where(where[self.order], self.order, self.none)
        return rows if len(self.starts) == len(rows) else np.minimum.reduceat(rows, self.starts)

    def of_rows(self) -> np.ndarray:
        group = np.empty(self.none, np.int64)
        group[self.order] = np.cumsum(self.is_first) - 1
        return group


def _labels(column: pa.ChunkedArray, groups: _KeyGroups, where: np.ndarray, chosen: np.ndarray) -> pa.ChunkedArray:
    """The first label that each chosen group was given."""
    rows = groups.first(where & column.is_valid().to_numpy())[chosen]
    return column.take(pa.array(rows, mask=rows == groups.none))


def _ends(keys: np.ndarray) -> dict[str, np.ndarray]:
    return {"src": keys & 0xFFFFFFFF, "dst": keys >> 32}


def merge_edges(rows: pa.Table, directed: bool, counts: Counter[str]) -> tuple[pa.Table, pa.Table]:
    """The bucket's edges and its held-out edges, in the store's format. `rows` stand in the input's order.

    A repeated edge keeps its first features and label. Weights add up within a direction, and an undirected edge
    takes the larger of its two sums, so that listing both directions does not double it.
    """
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
    edges = {**_ends(groups.keys[kept]), "given": given}
    held_out = _ends(groups.keys[scored])
    if "weight" in rows.column_names:
        group = groups.of_rows()
        sums = [np.bincount(group, rows["weight"].to_numpy() * side, len(first)) for side in (forward, ~forward)]
        edges["weight"] = np.minimum(np.maximum(*sums)[kept], np.finfo(np.float32).max).astype(np.float32)
    if "x" in rows.column_names:
        edges["x"] = rows["x"].take(first[kept])
    for name in rows.column_names:
        if name.startswith("label_"):
            edges[name] = _labels(rows[name], groups, ~held, kept)
            held_out[name] = _labels(rows[name], groups, scoring, scored)
            values = rows[name].to_numpy().astype(np.float64)[groups.order]
            if len(values):
                differ = np.fmax.reduceat(values, groups.starts) > np.fmin.reduceat(values, groups.starts)
                counts["conflicts"] += int(differ[kept][given].sum() + differ[scored].sum())

    counts["given"] += int(given.sum())
    counts["loops"] += int(np.sum(edges["src"] == edges["dst"]))
    if not kept.all():
        counts["twins"] += int(np.sum(forward & ~held & ~kept[groups.of_rows()]))
    return pa.table(edges), pa.table(held_out)
