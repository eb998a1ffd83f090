"""GFT's diagnostic: does transfer between graphs follow how alike their trees are, or how alike their motifs are?

One model is pretrained on each store and tuned on every other. Targets differ in difficulty, so the correlations are
taken after subtracting each target's mean from its accuracies and from its similarities.
"""

import itertools
import math
from collections import Counter
from functools import partial
from statistics import fmean
from typing import Annotated, Any

import numpy as np
import torch
from pydantic import AfterValidator, Field, PositiveInt
from torch import Tensor

from distgp.config import Config
from distgp.errors import InputError
from distgp.experiments.context import ExperimentContext, Rows, check_pretrain, tune_and_score
from distgp.experiments.gft.tree_episodes import TuneOptions
from distgp.nn.model import Model
from distgp.pretraining.collectives import World
from distgp.pretraining.spec import PretrainSpec
from distgp.sampling import keys
from distgp.sampling.graph import LocalGraph
from distgp.store.graph_store import GraphStore
from distgp.tasks.drawn import DrawConfig, DrawnTasks
from distgp.tuning.spec import TunerSpec

KERNELS = ("tree", "motif")
#: A graph's structure: the share of each (size, pattern) around a sample of its nodes.
Histogram = dict[tuple[int, int], float]
#: Graphlets grow along at most this many edges of each node, so that a hub does not make billions.
FANOUT = 8


class Settings(Config):
    pretrain: Annotated[dict[str, Any], AfterValidator(partial(check_pretrain, "gft"))] = Field({})
    tune: TuneOptions
    shots: PositiveInt = 10
    #: Tasks drawn from each target, and the most items that they are scored on.
    tasks: PositiveInt = 5
    test_items: PositiveInt = 1000
    #: The nodes of each store around which trees and motifs are counted.
    roots: PositiveInt = 1000


def _shares(size: int, patterns: Tensor) -> Histogram:
    return {(size, pattern): count / len(patterns) for pattern, count in Counter(patterns.tolist()).items()}


def tree_colours(topology: GraphStore, nodes: Tensor, depth: int) -> Tensor:
    """A hash of each node's unlabelled computation tree: its Weisfeiler–Lehman colour after `depth` rounds."""
    if depth == 1:
        return keys.bits(0, topology.degree[nodes])
    edges = topology.neighbours(nodes)
    distinct, index = edges.col.unique(return_inverse=True)
    children = tree_colours(topology, distinct, depth - 1)[index]
    return keys.bits(depth, torch.zeros_like(nodes).index_add_(0, edges.rows(), children))


def tree_histogram(topology: GraphStore, roots: Tensor, depth: int) -> Histogram:
    """The Weisfeiler–Lehman subtree kernel's features: the share of each tree, for each depth from 1."""
    by_depth = (_shares(level, tree_colours(topology, roots, level)) for level in range(1, depth + 1))
    return {pattern: share for shares in by_depth for pattern, share in shares.items()}


def graphlet_histogram(topology: GraphStore, roots: Tensor) -> Histogram:
    """The graphlet kernel's features: the share of each connected shape, among those of 3 and of 4 nodes.

    A shape is named by its sorted degrees as digits, such as 1122 for a path. Exact up to degree `FANOUT`.
    """
    histogram: Histogram = {}
    sets = roots[:, None]
    for size in (2, 3, 4):
        edges = topology.neighbours(sets.flatten(), FANOUT)
        sets = torch.cat([sets[edges.rows() // (size - 1)], edges.col[:, None]], 1)
        sets = sets[(sets[:, :-1] != sets[:, -1:]).all(1)]
        # A set counts once for each root in it, however many ways it grew.
        hashes, order = (keys.bits(0, sets).sum(1) + keys.bits(1, sets[:, 0])).sort()
        sets = sets[order[hashes.diff(prepend=hashes[:1] - 1) != 0]]
        if size > 2:
            histogram |= _shares(size, _shapes(topology, sets))
    return histogram


def _shapes(topology: GraphStore, sets: Tensor) -> Tensor:
    degrees = torch.zeros_like(sets)
    for pair in torch.combinations(torch.arange(sets.shape[1])):
        one, other = sets[:, pair].unbind(1)
        degrees[:, pair] += (topology.has_edges(one, other) | topology.has_edges(other, one))[:, None]
    return (degrees.sort(descending=True).values * 10 ** torch.arange(sets.shape[1])).sum(1)


def similarity(one: Histogram, other: Histogram) -> float:
    """The normalised kernel: the cosine of two histograms."""
    dot = sum(share * other.get(pattern, 0.0) for pattern, share in one.items())
    return dot / (math.hypot(*one.values()) * math.hypot(*other.values()) or 1.0)


def _transfer(settings: Settings, device: str, graphs: dict, drawn: dict, source: str, spec: PretrainSpec) -> dict:
    """For every other store, the accuracy of a model pretrained on `source`, and the floor's."""
    model = spec.untrained([graphs[source]])
    trainer = spec.trainer(model, [graphs[source]], World(), device)
    for step, batch in enumerate(trainer.loader.batches(0)):
        trainer.step(step, batch)
    model = Model(model.record, model.tensors | trainer.objective.cpu().state_dict())
    rows: dict[str, dict[str, float]] = {target: {} for target in graphs if target != source}
    for target, row in rows.items():
        model.check(graphs[target].store)
        adapted = model.adapted(graphs[target])
        tasks, test_set = drawn[target].chunk(range(settings.tasks))
        for column, method, options in (("accuracy", "gft", settings.tune), ("floor_accuracy", "floor", {})):
            tuner = TunerSpec(method, options, adapted, graphs[target], drawn[target].level, device, spec.seed)
            row[column] = fmean(scores["accuracy"] for scores in tune_and_score(tuner, tasks, test_set) if scores)
    return rows


def within_targets(rows: Rows, column: str) -> float:
    """Pearson's correlation of `column` with accuracy, both centred on each target's mean; 0 if either is constant."""
    values = np.array([[row[column], row["accuracy"]] for row in rows])
    targets = np.array([row["target"] for row in rows])
    for target in set(targets):
        values[targets == target] -= values[targets == target].mean(0)
    return float(np.corrcoef(values.T)[0, 1]) if (values.std(0) > 1e-12).all() else 0.0


def run(settings: Settings, context: ExperimentContext) -> Rows:
    if len(context.stores) < 3:
        raise InputError(
            f"experiment: tree-similarity compares sources, so it needs 3 stores or more, not {len(context.stores)}."
        )
    config = DrawConfig(test_items=settings.test_items)
    graphs = {name: LocalGraph(store) for name, store in context.stores.items()}
    specs = {name: PretrainSpec.resolve("gft", settings.pretrain, context.seed, [graphs[name]]) for name in graphs}
    drawn = {}
    histograms = {}
    for name, graph in graphs.items():
        drawn[name] = DrawnTasks(graph.store, None, settings.shots, settings.tasks, config, context.seed)
        if drawn[name].classes is None:
            raise InputError(f'experiment: the labels of "{name}" are values, but GFT needs classes. Leave it out.')
        roots = torch.randperm(graph.nodes, generator=keys.generator(context.seed, "roots"))[: settings.roots]
        histograms[name, "tree"] = tree_histogram(graph.topology, roots, specs[name].encoder.layers)
        histograms[name, "motif"] = graphlet_histogram(graph.topology, roots)
    results = context.starmap(partial(_transfer, settings, context.executor.device, graphs, drawn), specs.items())
    scores = dict(zip(graphs, results, strict=True))
    rows = [
        {"source": source, "target": target, **scores[source][target]}
        | {f"{kind}_similarity": similarity(histograms[source, kind], histograms[target, kind]) for kind in KERNELS}
        for target, source in itertools.permutations(graphs, 2)
    ]
    correlations = {f"{kind}_correlation": within_targets(rows, f"{kind}_similarity") for kind in KERNELS}
    return [*rows, {"source": "all", "target": "all", **correlations}]
