"""The views that earlier tasks give, from what `history.py` has learned of them."""

import torch
from torch import Tensor

from distgp.io.tensors import Tensors, fingerprint, under
from distgp.ops.derived import neighbour_means
from distgp.ops.pagerank import PropagatedRows
from distgp.sampling.graph import Graph
from distgp.store.feature_store import FeatureStore
from distgp.store.graph_store import locate
from distgp.tuning.methods.auto.views.base import View
from distgp.tuning.methods.auto.views.graphs import GraphViews
from distgp.tuning.methods.auto.views.like_classes import LikeClasses
from distgp.tuning.methods.auto.views.linear import LinearView
from distgp.tuning.methods.auto.views.nodes import FAR, NodeViews
from distgp.tuning.methods.auto.views.survey import Survey

#: The prior of all these views together, beside about 1 for the others, where the earlier labels are fully trusted.
PRIOR = 1.5
#: In a ranking, that of the earlier classes which overlap with its positives.
LIKE_CLASSES_PRIOR = 1.5
#: Below this trust only an item's own earlier labels are a view. The others could match a task's labels only by chance.
LOW_TRUST = 0.2


def known_profiles(history: Tensors, items: Tensor) -> Tensor:
    """[items, width]: each item's earlier labels, compressed; zero for an item without any."""
    position, is_known = locate(items.to(history["items"].device), history["items"])
    return history["profiles"][position].float() * is_known[:, None]


def profile_rows(graph: Graph, history: Tensors) -> FeatureStore:
    """`known_profiles` for every node."""
    known = {name: history[name].cpu() for name in ("items", "profiles")}
    recipe = ["profiles", fingerprint(known)]
    return graph.derive(recipe, known["profiles"].shape[1], lambda _, *span: known_profiles(known, torch.arange(*span)))


def earlier_node_views(nodes: NodeViews, history: Tensors) -> list[View]:
    """A node's own earlier labels, its neighbours', and those of its wider surroundings."""
    survey = nodes.survey
    if not survey.is_store(history["store"]):
        return []
    graph = nodes.graph
    own = profile_rows(graph, history)
    vectors = {"earlier": (0.4, survey.centred("earlier", nodes.rows_of(own)))}
    if history["trust"] >= LOW_TRUST:
        arrays = {
            "earlier_neighbours": neighbour_means(graph, own),
            "earlier_far": PropagatedRows(graph, own, *FAR, undirected=True),
        }
        vectors |= {name: (0.3, nodes.centred(name, rows)) for name, rows in arrays.items()}
    prior = PRIOR * float(history["trust"])
    views = [LinearView(name, share * prior, False, rows, clustered=False) for name, (share, rows) in vectors.items()]
    return [*views, _like_classes(history)]


def _like_classes(history: Tensors) -> View:
    """Even labels that the store cannot predict may overlap with a new task's, so this needs less trust."""
    prior = LIKE_CLASSES_PRIOR * max(float(history["trust"]), LOW_TRUST)
    return LikeClasses("earlier_classes", prior, False, history["items"].cpu(), under("members", history))


def earlier_graph_views(graphs: GraphViews, history: Tensors) -> list[View]:
    """What a network that learned the earlier tasks says of a graph; and on their own store, their labels."""
    survey = graphs.survey
    prior = PRIOR * float(history["trust"])
    inputs = GraphViews(Survey(graphs.context, under("survey", history))).inputs  # scaled as the network learned them

    def predicted(items: Tensor) -> Tensor:
        hidden = (inputs(items) @ history["hidden.weight"].T + history["hidden.bias"]).relu()
        return hidden @ history["output"]

    views: list[View] = []
    if history["trust"] >= LOW_TRUST:
        vectors = survey.scaled("earlier_predicted", predicted)
        views.append(graphs.view("earlier_predicted", 0.5 * prior, vectors, fingerprint(history)))
    if survey.is_store(history["store"]):
        known = survey.scaled("earlier", lambda items: known_profiles(history, items))
        views.append(LinearView("earlier", 0.5 * prior, False, known, clustered=False))
        views.append(_like_classes(history))
    return views
