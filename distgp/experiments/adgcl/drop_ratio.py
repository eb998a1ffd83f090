"""AD-GCL's first diagnostic: the share of edges that the augmenter ends up dropping, against λ."""

from functools import partial
from itertools import product

from pydantic import Field, NonNegativeFloat

from distgp.experiments.adgcl.collection import ProtocolSettings, result_row
from distgp.experiments.adgcl.training import PretrainOptions, new_trainer, train
from distgp.experiments.context import ExperimentContext, Rows
from distgp.pretraining.objectives.adgcl import PENALTIES
from distgp.sampling.graph import Graph


class Settings(ProtocolSettings):
    pretrain: PretrainOptions
    penalties: list[NonNegativeFloat] = Field(default=list(PENALTIES), min_length=1)


def _final_ratio(settings: Settings, graph: Graph, device: str, penalty: float, seed: int) -> float:
    return list(train(new_trainer(settings.pretrain | {"penalty": penalty}, graph, device, seed)))[-1]


def run(settings: Settings, context: ExperimentContext) -> Rows:
    seeds = settings.seed_range(context)
    rows = []
    for store, graph in settings.graphs(context).items():
        final_ratio = partial(_final_ratio, settings, graph, context.executor.device)
        ratios = context.starmap(final_ratio, product(settings.penalties, seeds))
        for penalty in settings.penalties:
            rows.append(result_row(store, "fix", "drop_ratio", [next(ratios) for _ in seeds], penalty=penalty))
    return rows
