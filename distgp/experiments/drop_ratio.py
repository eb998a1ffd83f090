"""AD-GCL's first diagnostic: the share of edges that the augmenter ends up dropping, against λ."""

from typing import Any

from pydantic import Field, NonNegativeFloat

from distgp.experiments._collection import Pretraining, ProtocolSettings, adgcl_recipe, row, start, train
from distgp.experiments._context import ExperimentContext
from distgp.pretraining.objectives.adgcl import PENALTIES
from distgp.pretraining.spec import PretrainSpec
from distgp.sampling.graph import Graph


class Settings(ProtocolSettings):
    pretrain: Pretraining
    penalties: list[NonNegativeFloat] = Field(default=list(PENALTIES), min_length=1)


def _final_ratio(shared: tuple[Graph, str], recipe: PretrainSpec) -> float:
    return list(train(start(recipe, *shared)))[-1]


def run(settings: Settings, context: ExperimentContext) -> list[dict[str, Any]]:
    rows, seeds = [], settings.seed_range(context)
    for store, graph in settings.graphs(context).items():
        options = [settings.pretrain | {"penalty": penalty} for penalty in settings.penalties]
        recipes = [adgcl_recipe(one, graph, seed) for one in options for seed in seeds]
        ratios = context.executor.map(_final_ratio, (graph, context.executor.device), recipes)
        rows += [row(store, "fix", "drop_ratio", [next(ratios) for _ in seeds], penalty=p) for p in settings.penalties]
    return rows
