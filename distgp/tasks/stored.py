"""The labels that a store holds, as items and one label for each."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pyarrow as pa

from distgp.config import did_you_mean
from distgp.errors import InputError
from distgp.store.manifest import Label, LabelColumn, Level, TableName
from distgp.store.reader import Store
from distgp.tasks.items import stored_pairs

EdgeRule = Literal["pairs", "same"]


@dataclass(frozen=True)
class StoredLabels:
    """Unlabelled items are left out."""

    name: str
    #: None for regression.
    classes: list[Label] | None
    items: np.ndarray
    #: int64 indices into `classes`, or float32 values.
    labels: np.ndarray


def default_level(store: Store) -> Level:
    levels: tuple[Level, ...] = ("graph", "node", "edge")
    for level in levels:
        if store.manifest.labels.get(level):
            return level
    raise InputError(f"{store.location} has no labels to draw tasks from. Pass --labels FILE, or shard it with labels.")


def stored_labels(store: Store, level: Level, target: str | None = None, edge_rule: EdgeRule = "pairs") -> StoredLabels:
    """The label column `target`, or the first. Edges without labels of their own take them from their ends' classes.

    If the store has held-out edges, those are its edge items, because the encoder has never seen them.
    """
    columns = store.manifest.labels.get(level) or []
    edges: TableName = "held-out" if store.manifest.held_out else "edges"
    if not columns and level == "edge" and store.manifest.labels.get("node"):
        return _from_ends(store, edges, stored_labels(store, "node", target), edge_rule)
    if not columns:
        raise InputError(f"{store.location} has no {level} labels. Choose another --level, or pass --labels FILE.")
    names = [column.name for column in columns]
    if target is not None and target not in names:
        raise InputError(f'{store.location} has no {level} label "{target}". {did_you_mean(target, names)}')
    index = 0 if target is None else names.index(target)
    column, field = columns[index], f"label_{index}"
    if level != "edge":
        values = store.table("graphs" if level == "graph" else "nodes", [field])[field]
        return _labelled(column, np.arange(len(values)), values)
    found = [(pairs, batch[field]) for pairs, batch in stored_pairs(store, edges, (field,))]
    return _labelled(column, np.concatenate([pairs for pairs, _ in found]), pa.chunked_array([v for _, v in found]))


def _labelled(column: LabelColumn, items: np.ndarray, values: pa.ChunkedArray) -> StoredLabels:
    labels = values.drop_null().to_numpy().astype(np.float32 if column.classes is None else np.int64)
    return StoredLabels(column.name, column.classes, items[values.is_valid().to_numpy()], labels)


def _from_ends(store: Store, table: TableName, nodes: StoredLabels, rule: EdgeRule) -> StoredLabels:
    if nodes.classes is None:
        raise InputError(f'{store.location}: edges have no labels, and the node label "{nodes.name}" has no classes.')
    return edge_labels((pairs for pairs, _ in stored_pairs(store, table)), nodes, store.manifest.nodes, rule)


def edge_labels(edges: Iterable[np.ndarray], nodes: StoredLabels, size: int, rule: EdgeRule) -> StoredLabels:
    """From blocks of [n, 2] edges. "pairs" gives each the unordered pair of its ends' classes; "same" keeps only
    edges inside a class."""
    assert nodes.classes is not None
    of_node, count = np.full(size, -1, np.int32), len(nodes.classes)
    of_node[nodes.items] = nodes.labels
    items, codes = [np.zeros((0, 2), np.int64)], [np.zeros(0, np.int64)]
    for pairs in edges:
        low, high = np.sort(of_node[pairs], 1).astype(np.int64).T
        keep = (low >= 0) & (pairs[:, 0] != pairs[:, 1]) & ((low == high) | (rule == "pairs"))
        items.append(pairs[keep])
        codes.append((low * count + high)[keep])
    used, labels = np.unique(np.concatenate(codes), return_inverse=True)
    ends = [(nodes.classes[code // count], nodes.classes[code % count]) for code in used.tolist()]
    classes: list[Label] = [low if rule == "same" else f"{low}+{high}" for low, high in ends]
    return StoredLabels(nodes.name, classes, np.concatenate(items), labels)
