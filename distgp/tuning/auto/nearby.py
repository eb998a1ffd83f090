"""Personalised PageRank from a ranking's positives, at a cost that does not grow with the graph.

Each step goes on only from the nodes that hold the most for their degree (Spielman and Teng, STOC 2004).
"""

from dataclasses import dataclass

import numpy as np
import torch
from scipy.sparse import csr_array, eye_array, hstack, vstack
from torch import Tensor

from distgp.io.tensors import Tensors
from distgp.ops import csr
from distgp.sampling.graph import Graph
from distgp.store.graph_store import locate
from distgp.tasks.items import Items
from distgp.tuning.auto.labels import ranks_whole_graph
from distgp.tuning.auto.view import AddScores, Experts, Folds, Influence, Ranker, View
from distgp.tuning.propagation import RESTART_IF_SPARSE

STEPS = 5
#: The edges that one step of one fit follows, and the nodes whose scores a prompt keeps. Both grow with the positives.
EDGES = 30_000
EDGES_PER_POSITIVE = 500
KEPT = 4096
KEPT_PER_POSITIVE = 16
#: A node costs at least as much as so many edges.
MIN_EDGES_PER_NODE = 8


@dataclass
class NearbyPositives(View):
    graph: Graph

    def rank(self, folds: Folds, candidates: Items) -> list[Ranker]:
        if ranks_whole_graph(self.graph.manifest):
            return []
        fits, positions = folds.used.cpu().numpy().nonzero()
        seeds = csr.from_pairs(np.stack([fits, folds.items.ids[positions]], 1), (folds.count + 1, self.graph.nodes))
        reached = local_pagerank(self.graph, seeds, max(EDGES, EDGES_PER_POSITIVE * len(folds.items)))
        reached = csr.largest(reached, max(KEPT, KEPT_PER_POSITIVE * len(folds.items)))
        reached.sort_indices()
        # The log of what reaches a node, from zero for the last one that is kept.
        least = np.minimum.reduceat(reached.data, reached.indptr[:-1])
        scores = csr.with_values(reached, np.log(reached.data / least[csr.row_numbers(reached)]))
        found = torch.from_numpy(scores[:, folds.with_held_out(candidates).ids].toarray())
        last = scores[[-1]]
        tensors = {"nodes": torch.tensor(last.indices), "scores": torch.tensor(last.data).half()}
        return [Ranker("pagerank", 1.0, found.to(folds.labels.device), tensors)]

    def bind(self, experts: Experts, outputs: int) -> AddScores:
        parts = [(task, factor, tensors) for task, own in enumerate(experts) for factor, tensors in own]
        tasks = np.concatenate([np.full(len(tensors["nodes"]), task) for task, _, tensors in parts])
        nodes = torch.cat([tensors["nodes"] for _, _, tensors in parts]).cpu().numpy()
        values = torch.cat([factor * tensors["scores"].float() for _, factor, tensors in parts]).cpu().numpy()
        table = csr_array((values, (nodes, tasks)), (self.graph.nodes, len(experts)))

        def add_scores(total: Tensor, items: Items) -> None:
            found = table[items.ids].tocoo()
            total[found.col, 0, found.row] += total.new_tensor(found.data)

        return add_scores

    def influence(self, expert: str, tensors: Tensors, folds: Folds, unlabelled: Items, items: Items) -> Influence:
        """An item's score, shared among the positives as a walk from it reaches them."""
        own = csr.from_pairs(np.stack([np.arange(len(items)), items.ids], 1), (len(items), self.graph.nodes))
        reached = torch.from_numpy(local_pagerank(self.graph, own, EDGES)[:, folds.items.ids].toarray())
        position, is_kept = locate(items.tensor, tensors["nodes"].cpu().long())
        scores = tensors["scores"].cpu()[position] * is_kept
        likeness = scores[:, None] * torch.nn.functional.normalize(reached.float(), 1, dim=1)
        return Influence(likeness.to(folds.labels.device), folds.targets())


def local_pagerank(graph: Graph, seeds: csr_array, edges: int) -> csr_array:
    """Σ_t (1 − r)^t y Â^t for each row y of [fits, nodes] seeds. Each step of a row follows about so many edges."""
    topology = graph.undirected
    degree = topology.degree.cpu().numpy()
    strength = topology.strength.cpu().numpy()

    def inverse_root(nodes: np.ndarray) -> np.ndarray:
        return (strength[nodes] + 1) ** -0.5

    def affordable(wave: csr_array) -> csr_array:
        """Of each row, the nodes that hold most for their degree, as far as the edges go."""
        priority = csr.with_values(wave, wave.data * inverse_root(wave.indices))
        best = csr.largest(priority, max(1, edges // MIN_EDGES_PER_NODE))
        before = np.concatenate([[0], degree[best.indices].cumsum()])
        rows = csr.row_numbers(best)
        kept = before[:-1] - before[best.indptr[rows]] < edges
        nodes = best.indices[kept]
        return csr_array((best.data[kept] / inverse_root(nodes), (rows[kept], nodes)), wave.shape)

    waves = [seeds]
    for _ in range(STEPS):
        wave = affordable(waves[-1])
        nodes, position = np.unique(wave.indices, return_inverse=True)
        found = topology.neighbours(torch.from_numpy(nodes).long().to(graph.device))
        ptr = found.ptr.cpu().numpy()
        col = found.col.cpu().numpy()
        weight = inverse_root(nodes).repeat(np.diff(ptr)) * inverse_root(col)
        if found.weight is not None:
            weight *= found.weight.cpu().numpy()
        step = csr_array(((1 - RESTART_IF_SPARSE) * weight, col, ptr), (len(nodes), graph.nodes))
        waves.append(csr_array((wave.data, position, wave.indptr), (wave.shape[0], len(nodes))) @ step)
    # One product adds them up, which is several times faster than sums of unsorted rows.
    return hstack([eye_array(seeds.shape[0], dtype=np.float32)] * len(waves), "csr") @ vstack(waves, "csr")
