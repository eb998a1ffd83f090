"""What All in One's experiments share."""

from collections.abc import Mapping
from typing import Any

from distgp.config import did_you_mean
from distgp.errors import InputError
from distgp.experiments._context import ExperimentContext
from distgp.nn.model import Model
from distgp.sampling.graph import LocalGraph
from distgp.store.manifest import Level
from distgp.tuning.methods import TUNERS
from distgp.tuning.spec import TunerSpec


def in_full(method: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """The options, checked, over the method's defaults."""
    kind = TUNERS[method]
    return kind.Config.parse({**kind.DEFAULTS, **options}, "experiment").model_dump(mode="json")


def open_tuner_spec(context: ExperimentContext, store: str | None, level: Level | None = None) -> TunerSpec:
    """The floor and the job's model on one of its stores, by default the first, at the level of its own items."""
    if "pretrain" not in context.outputs or not context.stores:
        raise InputError('experiment: this one needs a store and a model. Add "shard" and "pretrain" sections.')
    if store is not None and store not in context.stores:
        raise InputError(f'experiment: the job has no store "{store}". {did_you_mean(store, context.stores)}')
    graph = LocalGraph(context.stores[store or next(iter(context.stores))], context.executor.device)
    model = Model.load(context.outputs["pretrain"])
    model.check(graph.store)
    level = level or ("graph" if graph.graphs else "node")
    return TunerSpec(
        "floor", {}, context.executor.once(model.adapted, graph), graph, level, context.executor.device, context.seed
    )
