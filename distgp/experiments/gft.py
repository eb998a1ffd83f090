"""GFT's few-shot protocol, and its diagnostic of what makes a model transfer."""

import itertools
import math
from collections import Counter
from functools import partial
from statistics import fmean
from typing import Annotated, Any, cast

import numpy as np
import torch
from pydantic import AfterValidator, Field, PositiveInt
from torch import Tensor

from distgp.errors import InputError
from distgp.experiments.context import (
    Experiment,
    ExperimentContext,
    Rows,
    check_pretrain,
    tune_and_score,
    tuner_options,
)
from distgp.nn.model import Model
from distgp.pretraining.collectives import World
from distgp.pretraining.spec import PretrainSpec
from distgp.sampling import keys
from distgp.sampling.graph import LocalGraph
from distgp.store.graph_store import GraphStore
from distgp.store.reader import Store
from distgp.tasks.drawn import DrawConfig, DrawnTasks
from distgp.tasks.metrics import TestSet
from distgp.tasks.task import Examples
from distgp.tuning.base import TunerSpec
from distgp.tuning.methods.gft import Gft, class_prototypes, prototype_logits
from distgp.tuning.methods.networks import fixed_batches

#: Options of `distgp tune --method gft`.
TuneOptions = Annotated[dict[str, Any], AfterValidator(partial(tuner_options, "gft")), Field({}, validate_default=True)]

KERNELS = ("tree", "motif")
#: A graph's structure: the share of each (size, pattern) around a sample of its nodes.
Histogram = dict[tuple[int, int], float]
#: Graphlets grow along at most this many edges of each node, so that a hub does not make billions.
FANOUT = 8


def _without(test_set: TestSet, seen: Examples) -> TestSet:
    unseen = torch.from_numpy(~test_set.items.isin(seen.about))
    return TestSet(test_set.items[unseen], test_set.truth[:, unseen])


def _draw(store: Store, shots: int, count: int, ways: int | None, test_items: int, seed: int) -> DrawnTasks:
    """Draw tasks with up to `ways` classes, or with all that have enough items if `ways` is None."""
    source = DrawnTasks(store, None, shots, count, DrawConfig(ways=2), seed)
    if source.classes is None:
        raise InputError(f"{store.location}: its labels are values, but GFT needs classes. Leave it out.")
    most = len(source.eligible)
    return DrawnTasks(store, None, shots, count, DrawConfig(ways=min(ways or most, most), test_items=test_items), seed)


class TreeEpisodes(Experiment):
    """GFT's few-shot protocol: fine-tune once on a few items of each class, then answer episodes by prototypes alone.

    An episode draws its own classes and support items, and is scored on items that neither it nor the fine-tuning drew.
    """

    tune: TuneOptions
    #: The number of items of each class for the fine-tuning. Classes with too few are left out.
    tuning_shots: PositiveInt = 5
    #: An episode has up to `ways` classes, with `shots` support items each.
    episodes: PositiveInt = 20
    ways: int = Field(5, ge=2)
    shots: PositiveInt = 3
    test_items: PositiveInt = 1000

    def run(self, context: ExperimentContext) -> Rows:
        score = partial(self._score, context.executor.device, context.seed)
        rows = context.executor.map(score, context.model(), context.stores.values())
        return [{"store": name, **row} for name, row in zip(context.stores, rows, strict=True)]

    @torch.no_grad()
    def _score(self, device: str, seed: int, model: Model, store: Store) -> dict[str, Any]:
        graph = LocalGraph(store, device)
        model.check(store)
        model = model.adapted(graph)
        tuning = _draw(store, self.tuning_shots, 1, None, self.test_items, keys.subkey(seed, "tuning"))
        (task,), _ = tuning.chunk([0])
        key = keys.subkey(seed, "episodes")
        source = _draw(store, self.shots, self.episodes, self.ways, self.test_items, key)
        episodes, test_set = source.chunk(range(self.episodes))
        test_set = _without(test_set, task.train)
        tuner = cast(Gft, TunerSpec("gft", self.tune, model, graph, source.level, device, seed).tuner)
        classifier = tuner.load_classifier(tuner.fit([task])[0].tensors)

        def vectors(items: torch.Tensor) -> torch.Tensor:
            return torch.cat([classifier.vectors(batch) for batch in fixed_batches(tuner.context, items)])

        queries = vectors(test_set.items.tensor)
        outputs = []
        for episode in episodes:
            support = classifier.codes(vectors(episode.train.items))
            prototypes = class_prototypes(support, episode.train.labels.to(device), episode.outputs)
            outputs.append(prototype_logits(queries, prototypes, tuner.config.temperature).mean(2).softmax(1))
        floor = TunerSpec("floor", {}, model, graph, source.level, device, seed)
        columns = {
            "accuracy": [result.scores.get("accuracy") for result in test_set.score(torch.stack(outputs))],
            "floor_accuracy": [scores.get("accuracy") for scores in tune_and_score(floor, episodes, test_set)],
            "majority": [
                scores.get("majority") for scores in test_set.constant_scores([one.train.labels for one in episodes])
            ],
        }
        means = {name: float(np.nanmean(np.array(values, float))) for name, values in columns.items()}
        return {"level": source.level, "ways": source.ways, **means}


def _shares(size: int, patterns: Tensor) -> Histogram:
    return {(size, pattern): count / len(patterns) for pattern, count in Counter(patterns.tolist()).items()}


def tree_colours(topology: GraphStore, nodes: Tensor, depth: int) -> Tensor:
    """Return a hash of each node's unlabelled computation tree: its Weisfeiler–Lehman colour after `depth` rounds."""
    if depth == 1:
        return keys.bits(0, topology.degree[nodes])
    edges = topology.neighbours(nodes)
    distinct, index = edges.col.unique(return_inverse=True)
    children = tree_colours(topology, distinct, depth - 1)[index]
    return keys.bits(depth, torch.zeros_like(nodes).index_add_(0, edges.rows(), children))


def tree_histogram(topology: GraphStore, roots: Tensor, depth: int) -> Histogram:
    """Return the features of the Weisfeiler–Lehman subtree kernel: the share of each tree, at each depth from 1."""
    by_depth = (_shares(level, tree_colours(topology, roots, level)) for level in range(1, depth + 1))
    return {pattern: share for shares in by_depth for pattern, share in shares.items()}


def graphlet_histogram(topology: GraphStore, roots: Tensor) -> Histogram:
    """Return the features of the graphlet kernel: the share of each connected shape, among those of 3 and of 4 nodes.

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
    """Return the normalised kernel of two histograms, which is their cosine."""
    dot = sum(share * other.get(pattern, 0.0) for pattern, share in one.items())
    return dot / (math.hypot(*one.values()) * math.hypot(*other.values()) or 1.0)


def within_targets(rows: Rows, column: str) -> float:
    """Return Pearson's correlation of `column` with accuracy, both centred on each target's mean, or 0 if undefined."""
    values = np.array([[row[column], row["accuracy"]] for row in rows])
    targets = np.array([row["target"] for row in rows])
    for target in set(targets):
        values[targets == target] -= values[targets == target].mean(0)
    return float(np.corrcoef(values.T)[0, 1]) if (values.std(0) > 1e-12).all() else 0.0


class TreeSimilarity(Experiment):
    """GFT's diagnostic: does transfer between graphs follow how alike their trees are, or how alike their motifs are?

    One model is pretrained on each store and tuned on every other. Targets differ in difficulty, so the correlations
    are taken after subtracting each target's mean from its accuracies and from its similarities.
    """

    pretrain: Annotated[dict[str, Any], AfterValidator(partial(check_pretrain, "gft"))] = Field({})
    tune: TuneOptions
    shots: PositiveInt = 10
    #: The number of tasks that are drawn from each target, and the most items that they are scored on.
    tasks: PositiveInt = 5
    test_items: PositiveInt = 1000
    #: The number of each store's nodes around which trees and motifs are counted.
    roots: PositiveInt = 1000

    def run(self, context: ExperimentContext) -> Rows:
        if len(context.stores) < 3:
            raise InputError(
                "experiment: tree-similarity compares sources, so it needs 3 stores or more, "
                f"not {len(context.stores)}."
            )
        config = DrawConfig(test_items=self.test_items)
        graphs = {name: LocalGraph(store) for name, store in context.stores.items()}
        specs = {name: PretrainSpec.resolve("gft", self.pretrain, context.seed, [graphs[name]]) for name in graphs}
        drawn = {}
        histograms = {}
        for name, graph in graphs.items():
            drawn[name] = DrawnTasks(graph.store, None, self.shots, self.tasks, config, context.seed)
            if drawn[name].classes is None:
                raise InputError(f'experiment: the labels of "{name}" are values, but GFT needs classes. Leave it out.')
            roots = torch.randperm(graph.nodes, generator=keys.generator(context.seed, "roots"))[: self.roots]
            histograms[name, "tree"] = tree_histogram(graph.topology, roots, specs[name].encoder.layers)
            histograms[name, "motif"] = graphlet_histogram(graph.topology, roots)
        results = context.starmap(partial(self._transfer, context.executor.device, graphs, drawn), specs.items())
        scores = dict(zip(graphs, results, strict=True))
        rows = [
            {"source": source, "target": target, **scores[source][target]}
            | {f"{kind}_similarity": similarity(histograms[source, kind], histograms[target, kind]) for kind in KERNELS}
            for target, source in itertools.permutations(graphs, 2)
        ]
        correlations = {f"{kind}_correlation": within_targets(rows, f"{kind}_similarity") for kind in KERNELS}
        return [*rows, {"source": "all", "target": "all", **correlations}]

    def _transfer(self, device: str, graphs: dict, drawn: dict, source: str, spec: PretrainSpec) -> dict:
        """Return for every other store the accuracy of a model pretrained on `source`, and that of the floor."""
        model = spec.untrained([graphs[source]])
        trainer = spec.trainer(model, [graphs[source]], World(), device)
        for step, batch in enumerate(trainer.loader.batches(0)):
            trainer.step(step, batch)
        model = Model(model.record, model.tensors | trainer.objective.cpu().state_dict())
        rows: dict[str, dict[str, float]] = {target: {} for target in graphs if target != source}
        for target, row in rows.items():
            model.check(graphs[target].store)
            adapted = model.adapted(graphs[target])
            tasks, test_set = drawn[target].chunk(range(self.tasks))
            for column, method, options in (("accuracy", "gft", self.tune), ("floor_accuracy", "floor", {})):
                tuner = TunerSpec(method, options, adapted, graphs[target], drawn[target].level, device, spec.seed)
                row[column] = fmean(scores["accuracy"] for scores in tune_and_score(tuner, tasks, test_set) if scores)
        return rows
