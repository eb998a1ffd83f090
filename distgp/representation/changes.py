"""Find the nodes whose surroundings have changed since a model saved their rows, because of appends."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from distgp.ops.derived import LazyRows, NodeRows
from distgp.ops.saved import SavedRows
from distgp.sampling.graph import Graph
from distgp.store.cache import entry
from distgp.store.saved import SavedRepresentation

#: The name of the saved array of `log_strengths`.
STRENGTH = "strength"
#: A node keeps its saved rows until about this share of what it hears from its neighbours is new.
TOLERATED_CHANGE = 0.05
#: If the changed nodes have more than this share of the edges, and more than this many, updating them alone does not
#: pay or does not fit in memory. All rows are then derived again.
MAX_EDGE_SHARE = 0.25
MAX_EDGES = 1 << 25


def log_strengths(graph: Graph) -> LazyRows:
    """Return the log of each node's summed edge weights. Comparing it with the saved one shows what has changed."""

    def log_strength(graph: Graph, nodes: Tensor) -> Tensor:
        return graph.undirected.strength[nodes, None].clamp(min=torch.finfo().tiny).log()

    return NodeRows(graph, "log strength", 1, log_strength).named(STRENGTH)


def changed_nodes(graph: Graph, saved: SavedRepresentation) -> Tensor | None:
    """Return the ascending nodes whose saved rows are missing or outdated, or None if those are too many to update."""
    if graph.manifest.fingerprint == saved.record.store:
        return torch.zeros(0, dtype=torch.long, device=graph.device)
    strengths = saved.array(STRENGTH)
    assert strengths is not None

    def build(folder: Path) -> None:
        nodes = torch.arange(graph.nodes, device=graph.device)
        growth = log_strengths(graph).take(nodes) - SavedRows(graph, strengths).take(nodes)
        change = 1 - growth[:, 0].abs().neg().exp()
        change[strengths.record.nodes :] = 1
        if (changed := _with_neighbours(graph, change)) is not None:
            np.save(folder / "nodes.npy", changed.cpu().numpy())

    found = entry(graph.manifest.fingerprint, f"changed-{strengths.record.fingerprint}", build)
    return torch.from_numpy(found["nodes"]).to(graph.device) if found else None


def _with_neighbours(graph: Graph, change: Tensor) -> Tensor | None:
    """Return the nodes that have changed, or whose neighbours have, given the [nodes] new share of each one's edges."""
    topology = graph.undirected
    limit = min(MAX_EDGES, MAX_EDGE_SHARE * int(topology.degree.sum()))
    changed = (change > TOLERATED_CHANGE).nonzero()[:, 0]
    if topology.degree[changed].sum() > limit:
        return None
    edges = topology.neighbours(changed)
    heard = change[changed][edges.rows()] * (1 if edges.weight is None else edges.weight)
    heard = torch.zeros_like(change).index_add_(0, edges.col, heard) / topology.strength
    changed = (change.maximum(heard.nan_to_num(0)) > TOLERATED_CHANGE).nonzero()[:, 0]
    return changed if topology.degree[changed].sum() <= limit else None
