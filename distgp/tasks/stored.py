"""The labels that a store holds, and those that its node classes give to edges and subgraphs."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pyarrow as pa
import torch

from distgp.config import did_you_mean
from distgp.errors import InputError
from distgp.formats.manifest import Label, Level, TableName
from distgp.sampling import keys
from distgp.sampling.graph import Graph
from distgp.sampling.induced import SubgraphConfig, induced_nodes
from distgp.store.graph_store import locate, to_rows
from distgp.store.reader import Store
from distgp.tasks.ids import stored_pairs

#: An edge's class: the unordered pair of its ends' classes; or their common one, leaving out all other edges.
EdgeRule = Literal["pairs", "same"]
#: Of more labelled nodes than this, a random sample become centres of subgraphs.
MAX_SUBGRAPHS = 20_000
SUBGRAPHS_PER_BATCH = 1024


@dataclass(frozen=True)
class StoredLabels:
    """Unlabelled items are left out."""

    name: str
    #: None for regression.
    classes: list[Label] | None
    items: np.ndarray
    #: int64 indices into `classes`, or float32 values.
    labels: np.ndarray

    def subset(self, rows: np.ndarray) -> "StoredLabels":
        return StoredLabels(self.name, self.classes, self.items[rows], self.labels[rows])


def default_level(store: Store) -> Level:
    for level in ("graph", "node", "edge"):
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
        nodes = stored_labels(store, "node", target)
        if nodes.classes is None:
            raise InputError(
                f'{store.location}: edges have no labels, and the node label "{nodes.name}" has no classes.'
            )
        return edge_labels((pairs for pairs, _ in stored_pairs(store, edges)), nodes, store.manifest.nodes, edge_rule)
    if not columns:
        raise InputError(f"{store.location} has no {level} labels. Choose another --level, or pass --labels FILE.")
    names = [column.name for column in columns]
    if target is not None and target not in names:
        raise InputError(f'{store.location} has no {level} label "{target}". {did_you_mean(target, names)}')
    index = 0 if target is None else names.index(target)
    field = f"label_{index}"
    if level == "edge":
        pairs, batches = zip(*stored_pairs(store, edges, (field,)), strict=True)
        items = np.concatenate(pairs)
        values = pa.chunked_array([batch[field] for batch in batches])
    else:
        values = store.table("graphs" if level == "graph" else "nodes", [field])[field]
        items = np.arange(len(values))
    classes = columns[index].classes
    labels = values.drop_null().to_numpy().astype(np.float32 if classes is None else np.int64)
    return StoredLabels(names[index], classes, items[values.is_valid().to_numpy()], labels)


def edge_labels(edges: Iterable[np.ndarray], nodes: StoredLabels, node_count: int, rule: EdgeRule) -> StoredLabels:
    """The classes that batches of [n, 2] edges take from their ends."""
    assert nodes.classes is not None
    count = len(nodes.classes)
    class_of_node = np.full(node_count, -1, np.int32)
    class_of_node[nodes.items] = nodes.labels
    items = [np.zeros((0, 2), np.int64)]
    codes = [np.zeros(0, np.int64)]
    for pairs in edges:
        low, high = np.sort(class_of_node[pairs], 1).astype(np.int64).T
        keep = (low >= 0) & (pairs[:, 0] != pairs[:, 1]) & ((low == high) | (rule == "pairs"))
        items.append(pairs[keep])
        codes.append((low * count + high)[keep])
    used, labels = np.unique(np.concatenate(codes), return_inverse=True)
    ends = [(nodes.classes[code // count], nodes.classes[code % count]) for code in used.tolist()]
    classes: list[Label] = [low if rule == "same" else f"{low}+{high}" for low, high in ends]
    return StoredLabels(nodes.name, classes, np.concatenate(items), labels)


def majority_labels(graph: Graph, nodes: StoredLabels, seed: int) -> StoredLabels:
    """Graph tasks on a single graph: an item is the induced subgraph around a node, and goes by that node's id.

    Each subgraph takes the commonest class of its labelled nodes, and the lowest of equally common ones.
    The subgraphs follow the default `SubgraphConfig` whatever the tuner reads, so all tuners get the same tasks.
    """
    if nodes.classes is None:
        raise InputError(
            f'{graph.store.location}: it is a single graph, and its node label "{nodes.name}" has no classes for '
            "subgraphs to take. Use --level node."
        )
    count = len(nodes.classes)
    labelled, order = torch.tensor(nodes.items, device=graph.device).sort()
    classes = torch.tensor(nodes.labels, device=graph.device)[order]
    centres = labelled[keys.bits(keys.subkey(seed, "subgraphs"), labelled).argsort()[:MAX_SUBGRAPHS]].sort().values
    labels = []
    for batch in centres.split(SUBGRAPHS_PER_BATCH):
        members, ptr = induced_nodes(graph.topology, batch, SubgraphConfig(), seed)
        position, has_label = locate(members, labelled)
        votes = (to_rows(ptr, len(members)) * count + classes[position])[has_label]
        labels.append(torch.bincount(votes, minlength=len(batch) * count).view(-1, count).cpu().numpy().argmax(1))
    return StoredLabels(nodes.name, nodes.classes, centres.cpu().numpy(), np.concatenate(labels))
