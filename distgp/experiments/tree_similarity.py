"""GFT's diagnostic: does transfer between graphs follow how alike their trees are, or how alike their motifs are?

One model is pretrained on each store and tuned on every other. Targets differ in difficulty, so the correlations are
taken after subtracting each target's mean from its accuracies and from its similarities.
"""

import itertools
import statistics
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from pydantic import PositiveInt

from distgp.config import Config
from distgp.errors import InputError
from distgp.experiments._context import ExperimentContext
from distgp.experiments._gft_options import Pretraining, Tuning
from distgp.experiments._kernels import graphlet_histogram, similarity, tree_histogram
from distgp.nn.model import Model
from distgp.pretraining.collectives import World
from distgp.pretraining.spec import PretrainSpec
from distgp.sampling import keys
from distgp.sampling.graph import Graph, LocalGraph
from distgp.tasks.drawn import DrawConfig, DrawnTasks
from distgp.tuning.spec import TunerSpec

KERNELS = ("tree", "motif")


class Settings(Config):
    pretrain: Pretraining
    tune: Tuning
    shots: PositiveInt = 10
    #: Tasks drawn from each target, and the most items that they are scored on.
    tasks: PositiveInt = 5
    test_items: PositiveInt = 1000
    #: The nodes of each store around which trees and motifs are counted.
    roots: PositiveInt = 1000


@dataclass(frozen=True)
class _Study:
    settings: Settings
    recipes: dict[str, PretrainSpec]
    graphs: dict[str, Graph]
    tasks: dict[str, DrawnTasks]
    device: str

    def transfer(self, source: str) -> dict[str, dict[str, float]]:
        """For every other store, the accuracy of a model pretrained on `source`, and the floor's."""
        recipe, graphs = self.recipes[source], [self.graphs[source]]
        model = recipe.untrained(graphs)
        trainer = recipe.trainer(model, graphs, World(), self.device)
        for step, batch in enumerate(trainer.loader.batches(0)):
            trainer.step(step, batch)
        model = Model(model.record, model.tensors | trainer.objective.cpu().state_dict())
        return {target: self._scores(model, target) for target in self.graphs if target != source}

    def _scores(self, model: Model, target: str) -> dict[str, float]:
        graph, source, scores = self.graphs[target], self.tasks[target], {}
        model.check(graph.store)
        model, (tasks, test_set) = model.adapted(graph), source.chunk(range(self.settings.tasks))
        for name, method, options in (("accuracy", "gft", self.settings.tune), ("floor_accuracy", "floor", {})):
            spec = TunerSpec(method, options, model, graph, source.level, self.device, source.seed)
            marks = test_set.score(spec.predict([prompt.tensors for prompt in spec.tuner.fit(tasks)], test_set.items))
            scores[name] = statistics.fmean(mark.scores["accuracy"] for mark in marks if mark.scores)
        return scores


def within_targets(rows: list[dict[str, Any]], column: str) -> float:
    """Pearson's correlation of `column` with accuracy, both centred on each target's mean; 0 if either is constant."""
    values = np.array([[row[column], row["accuracy"]] for row in rows])
    targets = np.array([row["target"] for row in rows])
    for target in set(targets):
        values[targets == target] -= values[targets == target].mean(0)
    return float(np.corrcoef(values.T)[0, 1]) if (values.std(0) > 1e-12).all() else 0.0


def run(settings: Settings, context: ExperimentContext) -> list[dict[str, Any]]:
    if len(context.stores) < 3:
        raise InputError(
            f"experiment: tree-similarity compares sources, so it needs 3 stores or more, not {len(context.stores)}."
        )
    drawing = DrawConfig(test_items=settings.test_items)
    graphs: dict[str, Graph] = {name: LocalGraph(store) for name, store in context.stores.items()}
    recipes = {
        name: PretrainSpec.resolve("gft", settings.pretrain, context.seed, [graph]) for name, graph in graphs.items()
    }
    tasks, histograms = {}, {}
    for name, graph in graphs.items():
        tasks[name] = DrawnTasks(graph.store, None, settings.shots, settings.tasks, drawing, context.seed)
        if tasks[name].classes is None:
            raise InputError(f'experiment: the labels of "{name}" are values, but GFT needs classes. Leave it out.')
        roots = torch.randperm(graph.nodes, generator=keys.generator(context.seed, "roots"))[: settings.roots]
        histograms[name, "tree"] = tree_histogram(graph.topology, roots, recipes[name].encoder.layers)
        histograms[name, "motif"] = graphlet_histogram(graph.topology, roots)
    study = _Study(settings, recipes, graphs, tasks, context.executor.device)
    scores = dict(zip(graphs, context.executor.map(_Study.transfer, study, graphs), strict=True))
    rows = [
        {"source": source, "target": target, **scores[source][target]}
        | {f"{kind}_similarity": similarity(histograms[source, kind], histograms[target, kind]) for kind in KERNELS}
        for target, source in itertools.permutations(graphs, 2)
    ]
    correlations = {f"{kind}_correlation": within_targets(rows, f"{kind}_similarity") for kind in KERNELS}
    return [*rows, {"source": "all", "target": "all", **correlations}]
