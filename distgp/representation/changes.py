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
#: If the changed nodes have more than this share of the edges, updating them alone does not pay. If they have more
#: than this many, it does not fit in memory. In either case all rows are derived again.
MAX_CHANGED_SHARE = 0.25
MAX_CHANGED_EDGES = 1 << 25


def log_strengths(graph: Graph) -> LazyRows:
    """Return the [nodes, 2] logs of the summed weights of each node's edges: of those into it, and of all."""

    def log_strength(graph: Graph, nodes: Tensor) -> Tensor:
        strengths = torch.stack([graph.topology.strength[nodes], graph.undirected.strength[nodes]], 1)
        return strengths.clamp(min=torch.finfo().tiny).log()

    return NodeRows(graph, "log strengths", 2, log_strength).named(STRENGTH)


def changed_nodes(graph: Graph, saved: SavedRepresentation) -> Tensor | None:
    """Return the ascending nodes whose saved rows are missing or outdated, or None if those are too many to update."""
    if graph.manifest.fingerprint == saved.record.store:
        return torch.zeros(0, dtype=torch.long, device=graph.device)
    strengths = saved.array(STRENGTH)
    assert strengths is not None

    def build(folder: Path) -> None:
        growth = log_strengths(graph).span(0, graph.nodes) - SavedRows(graph, strengths).span(0, graph.nodes)
        change = 1 - growth.abs().amax(1).neg().exp()  # This also sees weights that an append has lowered.
        change = change.maximum(_appended_share(graph, saved.record.segments))
        change[strengths.record.nodes :] = 1
        if (changed := _with_neighbours(graph, change)) is not None:
            np.save(folder / "nodes.npy", changed.cpu().numpy())

    found = entry(graph.manifest.fingerprint, f"changed-{strengths.record.fingerprint}", build)
    return torch.from_numpy(found["nodes"]).to(graph.device) if found else None


def _appended_share(graph: Graph, earlier: list[str]) -> Tensor:
    """Return the share of each node's edges, by weight, that are in other segments of the store than the `earlier`."""
    manifest = graph.manifest
    files = manifest.segment_files("edges", [segment for segment in manifest.segments if segment.name not in earlier])
    sums = np.zeros((2, graph.nodes), np.float32)
    for rows in graph.store.row_groups(files, ["src", "dst", "weight"] if manifest.weighted else ["src", "dst"]):
        for total, end in zip(sums, ("dst", "src"), strict=True):
            np.add.at(total, rows[end].to_numpy(), rows["weight"].to_numpy() if manifest.weighted else np.float32(1))
    into, out_of = torch.from_numpy(sums).to(graph.device)
    shares = torch.stack([into / graph.topology.strength, out_of / graph.undirected.strength])
    return shares.nan_to_num(0).amax(0).clamp(max=1)


def _with_neighbours(graph: Graph, change: Tensor) -> Tensor | None:
    """Return the nodes that have changed, or whose neighbours have, given the [nodes] new share of each one's edges."""
    topology = graph.undirected
    limit = min(MAX_CHANGED_EDGES, MAX_CHANGED_SHARE * int(topology.degree.sum()))
    changed = (change > TOLERATED_CHANGE).nonzero()[:, 0]
    if topology.degree[changed].sum() > limit:
        return None
    edges = topology.neighbours(changed)
    heard = change[changed][edges.rows()] * (1 if edges.weight is None else edges.weight)
    incoming = graph.topology.strength  # In a directed graph, some arrays hear only through these edges.
    heard = torch.zeros_like(change).index_add_(0, edges.col, heard) / incoming.where(incoming > 0, topology.strength)
    changed = (change.maximum(heard.nan_to_num(0)) > TOLERATED_CHANGE).nonzero()[:, 0]
    return changed if topology.degree[changed].sum() <= limit else None
