"""AD-GCL's first diagnostic: the share of edges that the augmenter ends up dropping, against λ."""

from typing import Any

from pydantic import Field, NonNegativeFloat

from distgp.experiments._collection import Pretraining, ProtocolSettings, adgcl_recipe, row, start, train
from distgp.experiments._lab import Lab
from distgp.objectives.adgcl import PENALTIES
from distgp.objectives.recipe import Recipe
from distgp.sampling.graph import Graph


class Settings(ProtocolSettings):
    pretrain: Pretraining
    penalties: list[NonNegativeFloat] = Field(default=list(PENALTIES), min_length=1)


def _final_ratio(shared: tuple[Graph, str], recipe: Recipe) -> float:
    return list(train(start(recipe, *shared)))[-1]


def run(settings: Settings, lab: Lab) -> list[dict[str, Any]]:
    rows, seeds = [], settings.seed_range(lab)
    for store, graph in settings.graphs(lab).items():
        options = [settings.pretrain | {"penalty": penalty} for penalty in settings.penalties]
        recipes = [adgcl_recipe(one, graph, seed) for one in options for seed in seeds]
        ratios = lab.pool.map(_final_ratio, (graph, lab.pool.device), recipes)
        rows += [row(store, "fix", "drop_ratio", [next(ratios) for _ in seeds], penalty=p) for p in settings.penalties]
    return rows
