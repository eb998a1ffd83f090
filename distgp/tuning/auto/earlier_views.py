"""The views that a team's earlier tasks give, from what `earlier_tasks.py` has learned of them."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor

from distgp.io.tensors import Tensors, fingerprint, under
from distgp.ops.derived import neighbour_means
from distgp.ops.pagerank import PropagatedRows
from distgp.representation.graphs import Graphs
from distgp.representation.nodes import FAR, Nodes
from distgp.representation.statistics import Vectors, continues
from distgp.sampling.graph import Graph
from distgp.store.feature_store import FeatureStore
from distgp.store.graph_store import locate
from distgp.tasks.items import Items
from distgp.tuning.auto.linear import LinearView
from distgp.tuning.auto.view import AddScores, Experts, Folds, Ranker, View

#: The prior of all these views together, beside about 1 for the others, where the earlier labels are fully trusted.
PRIOR = 1.5
#: In a ranking, that of the earlier classes which overlap with its positives.
LIKE_CLASSES_PRIOR = 1.5
#: Below this trust only an item's own earlier labels are a view. The others could match a task's labels only by chance.
LOW_TRUST = 0.2
#: An earlier class votes for its members by its cosine with the positives, raised to each of these.
POWERS = (1, 2, 3)
#: An item's votes count by their log once they are more than this share of the most that a class has.
SMOOTHING = 0.1


def known_profiles(history: Tensors, items: Tensor) -> Tensor:
    """[items, width]: each item's earlier labels, compressed; zero for an item without any."""
    position, is_known = locate(items.to(history["items"].device), history["items"])
    return history["profiles"][position].float() * is_known[:, None]


def profile_rows(graph: Graph, history: Tensors) -> FeatureStore:
    """`known_profiles` for every node."""
    known = {name: history[name].cpu() for name in ("items", "profiles")}
    recipe = ["profiles", fingerprint(known)]
    return graph.derive(recipe, known["profiles"].shape[1], lambda _, *span: known_profiles(known, torch.arange(*span)))


def earlier_node_views(nodes: Nodes, history: Tensors) -> list[View]:
    """Return views of a node's own earlier labels, of its neighbours', and of those of its wider surroundings."""
    graph = nodes.graph
    if not continues(graph, history["store"]):
        return []
    own = profile_rows(graph, history)
    prior = PRIOR * float(history["trust"])
    found = [Vectors("earlier", 0.4 * prior, False, nodes.statistics.centred("earlier", nodes.rows_of(own)))]
    if history["trust"] >= LOW_TRUST:
        found.append(nodes.vectors("earlier_neighbours", 0.3 * prior, neighbour_means(graph, own)))
        found.append(nodes.vectors("earlier_far", 0.3 * prior, PropagatedRows(graph, own, *FAR, undirected=True)))
    views = [LinearView(one.name, one.prior, False, one.rows, clustered=False) for one in found]
    return [*views, _like_classes(history)]


def _like_classes(history: Tensors) -> View:
    """Even labels that the store cannot predict may overlap with a new task's, so this needs less trust."""
    prior = LIKE_CLASSES_PRIOR * max(float(history["trust"]), LOW_TRUST)
    return LikeClasses("earlier_classes", prior, False, history["items"].cpu(), under("members", history))


def earlier_graph_views(graphs: Graphs, history: Tensors) -> list[View]:
    """Return a view of what a network that learned the earlier tasks says; and on their own store, of their labels."""
    statistics = graphs.statistics
    prior = PRIOR * float(history["trust"])
    views: list[View] = []
    if continues(graphs.graph, history["store"]):
        known = statistics.scaled("earlier", lambda items: known_profiles(history, items.tensor))
        views = [LinearView("earlier", 0.5 * prior, False, known, clustered=False), _like_classes(history)]
    if history["trust"] < LOW_TRUST:
        return views
    inputs = Graphs(replace(statistics, state=under("survey", history))).inputs  # scaled as the network learned them

    def predicted(items: Items) -> Tensor:
        return (inputs(items) @ history["hidden.weight"].T + history["hidden.bias"]).relu() @ history["output"]

    name = "earlier_predicted"
    vectors = graphs.vectors(name, 0.5 * prior, statistics.scaled(name, predicted), fingerprint(history))
    return [LinearView(name, vectors.prior, True, vectors.rows, vectors.clustered, vectors.discriminates), *views]


@dataclass
class LikeClasses(View):
    """For a ranking: the members of the earlier classes that overlap with its positives."""

    #: The items with earlier labels, ascending, and their `LabelMatrix.members`.
    items: Tensor
    members: Tensors

    @cached_property
    def _table(self) -> csr_array:
        """[items + 1, classes]. The last row is empty, and stands for every item without earlier labels."""
        ptr, classes, sizes = (self.members[name].cpu().numpy() for name in ("ptr", "classes", "sizes"))
        return csr_array((np.ones(len(classes), np.float32), classes, np.append(ptr, ptr[-1])), (len(ptr), len(sizes)))

    def _rows(self, items: Items) -> csr_array:
        position, is_known = locate(items.tensor, self.items)
        return self._table[position.where(is_known, len(self.items)).numpy()]

    def rank(self, folds: Folds, candidates: Items) -> list[Ranker]:
        overlap = torch.from_numpy(folds.used.float().cpu().numpy() @ self._rows(folds.items))
        if not overlap.any():
            return []
        cosines = overlap / self.members["sizes"].cpu().clamp(min=1).sqrt()
        relative = cosines / cosines.amax(1, keepdim=True).clamp(min=torch.finfo().tiny)
        rows = self._rows(folds.with_held_out(candidates))
        rankers = []
        for power in POWERS:
            votes = relative**power
            scores = _scores(rows, votes).to(folds.labels.device)
            rankers.append(Ranker(f"power_{power}", 1 / len(POWERS), scores, {"votes": votes[-1]}))
        return rankers

    def bind(self, experts: Experts, outputs: int) -> AddScores:
        parts = [(task, factor, tensors["votes"]) for task, own in enumerate(experts) for factor, tensors in own]
        tasks, factors, votes = zip(*parts, strict=True)
        all_votes = torch.stack(votes).cpu()

        def add_scores(total: Tensor, items: Items) -> None:
            scores = torch.stack(factors)[:, None] * _scores(self._rows(items), all_votes).to(total.device)
            total[:, 0].index_add_(0, torch.tensor(tasks, device=total.device), scores)

        return add_scores


def _scores(rows: csr_array, votes: Tensor) -> Tensor:
    """[rankers, items], from the items' rows and [rankers, classes] votes."""
    return torch.from_numpy(rows @ votes.numpy().T).T.div(SMOOTHING).log1p()
