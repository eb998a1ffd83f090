"""The views that propagate a task's own labels along the edges."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from scipy.sparse import csr_array, eye_array, hstack, vstack
from torch import Tensor

from distgp.formats.manifest import Manifest
from distgp.io.tensors import Tensors
from distgp.ops import csr
from distgp.sampling.graph import Graph
from distgp.store.graph_store import locate
from distgp.tasks.items import Items
from distgp.tuning import propagation
from distgp.tuning.auto.view import MAX_FOLDS, AddScores, Expert, Experts, Folds, Influence, Ranker, View
from distgp.tuning.propagation import RESTART_IF_SPARSE, LabelPropagator, saved_labels, seed_rows

#: Propagation costs each task a pass over the whole graph, so it is limited to this many multiplications per label.
#: That is about 2 ms if the nodes have features, and 75 ms if not. A large graph gets this view only with many labels.
WORK_WITH_FEATURES = 4e6
WORK_WITHOUT_FEATURES = 1.5e8
#: With fewer labels of classes, it adds nothing to the views of the features.
MIN_LABELS_WITH_FEATURES = 64
#: A graph on a GPU may take this many times as many, because its memory is at least that much faster.
GPU_SPEEDUP = 30
#: The tasks of a batch are propagated together, as long as their nodes × columns fit in a processor's cache.
BATCH_VALUES = 1 << 18
#: The amount that is added to what reaches a node, as a share of the mean over all nodes. Smaller amounts are noise.
SMOOTHING = 0.01
#: The multiplications that a ranking may spend on propagation: about 0.3 s. Beyond that, `NearbyPositives` is used.
RANKING_WORK = 6e8
#: The number of steps of local PageRank.
STEPS = 5
#: The number of edges that one step of one fit follows, and of nodes whose scores are saved. Both grow with the
#: positives.
EDGES = 30_000
EDGES_PER_POSITIVE = 500
KEPT = 4096
KEPT_PER_POSITIVE = 16
#: The fewest edges that a node counts for in that budget.
MIN_EDGES_PER_NODE = 8


def ranks_whole_graph(manifest: Manifest) -> bool:
    return propagation.work(manifest, MAX_FOLDS + 1) <= RANKING_WORK


@dataclass
class PropagatedLabels(View):
    """The view of label propagation over the whole graph."""

    propagator: LabelPropagator
    has_features: bool

    def fit(self, folds: Folds, unlabelled: Items) -> list[Expert]:
        graph = self.propagator.graph
        columns = (folds.count + 1) * max(folds.outputs, 2)
        work_per_label = WORK_WITH_FEATURES if self.has_features else WORK_WITHOUT_FEATURES
        work_per_label *= 1 if graph.device.type == "cpu" else GPU_SPEEDUP
        too_slow = propagation.work(graph.manifest, columns) > work_per_label * folds.size
        adds_nothing = self.has_features and not folds.regression and folds.size < MIN_LABELS_WITH_FEATURES
        if adds_nothing or too_slow or graph.nodes * columns > propagation.MAX_VALUES:
            return []
        size = max(1, BATCH_VALUES // (graph.nodes * columns))
        parts = (folds[first : first + size] for first in range(0, len(folds.labels), size))
        return [Expert.stack([expert for part in parts for expert in self._fit_together(part, unlabelled)])]

    def _fit_together(self, folds: Folds, unlabelled: Items) -> Iterator[Expert]:
        """Yield each task's expert, from a single propagation."""
        nodes = folds.items.tensor.view(folds.labels.shape)
        seeds = folds.used.T[..., None] * seed_rows(folds.labels, folds.outputs)[:, :, None]
        # This is [all nodes, tasks, fits, columns].
        reached = self.propagator.propagate_apart(nodes, seeds.flatten(2)).unflatten(2, seeds.shape[2:])
        means = reached.mean(0)
        at_labels = reached[nodes[:, : folds.held_out].T, torch.arange(len(nodes))]
        held_out = folds.out_of_sample(_scores(at_labels, means, folds.regression).movedim(0, 2).to(seeds.device))
        pool = _scores(reached[unlabelled.tensor, :, -1], means[:, -1], folds.regression).movedim(0, 2).to(seeds.device)
        for task, labels in enumerate(folds.labels):
            saved = saved_labels(nodes[task], labels, folds.outputs)
            self.propagator.keep(saved, reached[:, task, -1].clone())
            yield Expert("propagated", 1.0, held_out[task], pool[task], saved | {"means": means[task, -1]})

    def rank(self, folds: Folds, candidates: Items) -> list[Ranker]:
        """Return a ranker that scores by personalised PageRank from the positives."""
        if not ranks_whole_graph(self.propagator.graph.manifest):
            return []
        reached = self.propagator.propagate(folds.items.tensor, folds.used.T.float())
        means = reached.mean(0)
        saved = saved_labels(folds.items.tensor, folds.labels, 1)
        self.propagator.keep(saved, reached[:, -1:].clone())
        scores = _scores(reached[folds.with_held_out(candidates).tensor], means, False).T.to(folds.labels.device)
        return [Ranker("propagated", 1.0, scores, saved | {"means": means[-1:]})]

    def bind(self, experts: Experts, outputs: int) -> AddScores:
        """Prepare scoring. A task has at most one expert of this view, and either all tasks are regressions or none."""
        parts = [(task, factor, tensors) for task, own in enumerate(experts) for factor, tensors in own]
        results = [self.propagator.result_of(_saved(tensors)) for _, _, tensors in parts]
        means = torch.cat([tensors["means"] for _, _, tensors in parts])
        regression = parts[0][2]["labels"].is_floating_point()
        widths = [1 if regression else len(tensors["means"]) for _, _, tensors in parts]
        rows = [
            task * outputs + column
            for (task, _, _), width in zip(parts, widths, strict=True)
            for column in range(width)
        ]
        index = torch.tensor(rows, device=means.device)
        factors = torch.cat([factor.expand(width) for (_, factor, _), width in zip(parts, widths, strict=True)])

        def add_scores(total: Tensor, items: Items) -> None:
            nodes = items.tensor.to(self.propagator.graph.device)
            reached = torch.cat([result().index_select(0, nodes) for result in results], 1).to(total.device)
            if regression:
                scores = _scores(reached.unflatten(1, (-1, 2)), means.view(-1, 2), True)[..., 0]
            else:
                scores = _scores(reached, means, False)
            total.flatten(0, 1).index_add_(0, index, (factors * scores).T)

        return add_scores

    def influence(self, expert: str, tensors: Tensors, folds: Folds, unlabelled: Items, items: Items) -> Influence:
        device = folds.labels.device
        means = tensors["means"]
        shares = self.propagator.between(items.tensor, folds.items.tensor, len(tensors["items"])).to(device)
        reached = self.propagator.of_prompt(_saved(tensors))[items.tensor].to(device)
        if folds.regression:
            others = reached[:, None] - shares[..., None] * seed_rows(folds.labels, 1)
            change = _scores(reached[:, None], means, True) - _scores(others, means, True)
            return Influence(change[..., 0], torch.ones_like(folds.targets()))
        own = reached[:, folds.labels]
        others = (own - shares).clamp(min=0)
        scores = [_scores(amounts, means[folds.labels], False) for amounts in (own, others)]
        return Influence(scores[0] - scores[1], folds.targets())


def _saved(tensors: Tensors) -> Tensors:
    return {name: tensor for name, tensor in tensors.items() if name != "means"}


def _scores(reached: Tensor, means: Tensor, regression: bool) -> Tensor:
    """Turn propagated amounts into scores.

    A regression gets the weighted mean of the values that reach a node. A class gets the log of its amount there,
    relative to its mean amount over the graph.
    """
    if regression:
        return reached[..., :1] / (reached[..., 1:] + SMOOTHING * means[..., 1:])
    return torch.log(reached / means + SMOOTHING)


@dataclass
class NearbyPositives(View):
    """The view of personalised PageRank from a ranking's positives, at a cost that does not grow with the graph.

    Each step continues only from the nodes that hold the most for their degree (Spielman and Teng, STOC 2004).
    """

    graph: Graph

    def rank(self, folds: Folds, candidates: Items) -> list[Ranker]:
        if ranks_whole_graph(self.graph.manifest):
            return []
        fits, positions = folds.used.cpu().numpy().nonzero()
        seeds = csr.from_pairs(np.stack([fits, folds.items.ids[positions]], 1), (folds.count + 1, self.graph.nodes))
        reached = local_pagerank(self.graph, seeds, max(EDGES, EDGES_PER_POSITIVE * len(folds.items)))
        reached = csr.largest(reached, max(KEPT, KEPT_PER_POSITIVE * len(folds.items)))
        reached.sort_indices()
        # A score is the log of what reaches a node, shifted so that the lowest kept node scores zero.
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
        """Divide each item's score among the positives, by how much of a walk from the item reaches each."""
        own = csr.from_pairs(np.stack([np.arange(len(items)), items.ids], 1), (len(items), self.graph.nodes))
        reached = torch.from_numpy(local_pagerank(self.graph, own, EDGES)[:, folds.items.ids].toarray())
        position, is_kept = locate(items.tensor, tensors["nodes"].cpu().long())
        scores = tensors["scores"].cpu()[position] * is_kept
        likeness = scores[:, None] * torch.nn.functional.normalize(reached.float(), 1, dim=1)
        return Influence(likeness.to(folds.labels.device), folds.targets())


def local_pagerank(graph: Graph, seeds: csr_array, edges: int) -> csr_array:
    """Return Σ_t (1 − r)^t y Â^t for each row y of the [fits, nodes] seeds, following about `edges` edges per step."""
    topology = graph.undirected
    degree = topology.degree.cpu().numpy()
    strength = topology.strength.cpu().numpy()

    def inverse_root(nodes: np.ndarray) -> np.ndarray:
        return (strength[nodes] + 1) ** -0.5

    def affordable(wave: csr_array) -> csr_array:
        """Keep in each row the nodes that hold the most for their degree, up to the budget of edges."""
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
