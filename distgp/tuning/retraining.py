"""Pretrain a model again if it has learned from edges or rows that a run's tasks must not see."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from distgp.errors import InputError
from distgp.executor import Executor
from distgp.formats.prompts import GivenModel
from distgp.formats.records import StoreReference
from distgp.io.location import Location
from distgp.log import counted, logger
from distgp.nn.model import Model
from distgp.sampling.graph import Graph, LocalGraph
from distgp.store.reader import Store, are_edges, find_store, unmasked
from distgp.tasks.export import SAMPLED_EDGES, Renumbering, identities
from distgp.tasks.ids import stored_pairs
from distgp.tasks.items import Items
from distgp.tasks.source import TaskSource

#: Another store counts as holding a run's hidden or held-out edges if it has at least this share of them.
MIN_SHARED_EDGES = 0.1


@dataclass(frozen=True)
class Pretraining:
    """The two functions that tuning needs from `pretraining`, which it may not import."""

    #: `blank(graph, seed, until)` returns an untrained model, for a tuner that was given none.
    blank: Callable[..., Model]
    #: `again(model, graphs, until, folder, executor)` repeats a model's pretraining on other rows.
    again: Callable[[Model, Sequence[Graph], int | None, Location, Executor], Model]


def allowed_until(given: GivenModel, source: TaskSource) -> int | None:
    """Return the time up to which the model for these tasks learns: the user's choice, or less if scores need that."""
    return min((time for time in (given.until, source.hidden.until) if time is not None), default=None)


def retrained_if_needed(
    model: Model,
    given: GivenModel,
    graph: Graph,
    source: TaskSource,
    pretraining: Pretraining,
    folder: Location,
    executor: Executor,
) -> Model:
    """Return the model, or one that is pretrained like it if it has seen what the source's tasks must not.

    Args:
        model: The user's model, or one that an earlier run has pretrained in its place.
        given: The description of the user's own model.
        graph: The store as the tasks see it, without the source's hidden edges.
        source: The tasks.
        pretraining: How to pretrain.
        folder: Scratch space for checkpoints.
        executor: Where the training runs.
    """
    record = model.record
    until = allowed_until(given, source)
    span = graph.manifest.time
    if span and until is not None and until != record.until:
        logger.info(
            f"The model has seen rows from after {span.show(until)}, which the scores must not rest on. Pretraining "
            f'it again up to then. To save that time, pretrain with --until "{span.show(until)}".'
        )
        return pretraining.again(model, [graph], until, folder, executor)
    if source.level != "edge" or source.timed or not record.schedule.get("steps"):
        return model
    store = unmasked(graph.store)
    edges = _unseen_edges(store, source)
    learned_from = [(reference, _found(reference, folder)) for reference in record.stores if len(edges)]
    others = [other for reference, other in learned_from if not _may_hold(edges, store, reference, other, model)]
    if len(others) == len(learned_from):
        return model
    logger.info(
        f"The model may have learned from the edges of labelled pairs. Pretraining it again without them, for "
        f"{counted(record.schedule['steps'], 'step')}. To save that time, give those pairs to `shard --hold-out`, "
        "and pretrain on that store."
    )
    graphs = [graph, *(LocalGraph(other) for other in others if other)]
    return pretraining.again(model, graphs, record.until, folder, executor)


def _unseen_edges(store: Store, source: TaskSource) -> np.ndarray:
    """Return the [n, 2] edges that are hidden for these tasks, or else those that the store holds out."""
    if len(source.hidden.edges) or not store.manifest.held_out:
        return source.hidden.edges
    return np.concatenate([pairs for pairs, _ in stored_pairs(store, "held-out")])


def _found(reference: StoreReference, folder: Location) -> Store | None:
    with suppress(InputError):
        return find_store(reference, folder)
    return None


def _may_hold(edges: np.ndarray, store: Store, reference: StoreReference, other: Store | None, model: Model) -> bool:
    """Return whether a store that the model has learned from may hold these edges of `store`.

    If that `other` store is gone, it is assumed to hold them whenever the model knows the features of `store`.
    """
    edges = edges[:: -(-len(edges) // SAMPLED_EDGES)]
    if store.manifest.continues(reference.fingerprint):
        return bool(are_edges(store, edges).any())
    if other is None:
        return model.feature_map(store.manifest.node_features) is not None
    renumbering = Renumbering.between(identities(store, "edge"), other, "edge")
    shared = are_edges(other, renumbering.of_items(Items("edge", edges))[0].ids).sum() if renumbering else 0
    return bool(shared >= MIN_SHARED_EDGES * len(edges))
