"""Tuners on the job's model and stores."""

from dataclasses import replace
from typing import Any

from distgp.errors import InputError
from distgp.experiments.context import ExperimentContext, tuner_options
from distgp.formats.manifest import Level
from distgp.nn.model import Model
from distgp.tuning.spec import TunerSpec


def floor_spec(context: ExperimentContext, store: str | None, level: Level | None = None) -> TunerSpec:
    """The floor and the job's model on one of its stores, by default the first, at the level of its own items."""
    if "pretrain" not in context.outputs or not context.stores:
        raise InputError('experiment: this one needs a store and a model. Add "shard" and "pretrain" sections.')
    graph = context.graph(next(iter(context.stores)) if store is None else store)
    model = Model.load(context.outputs["pretrain"])
    model.check(graph.store)
    model = context.executor.once(model.adapted, graph)
    level = level or ("graph" if graph.graphs else "node")
    return TunerSpec("floor", {}, model, graph, level, context.executor.device, context.seed)


def with_method(spec: TunerSpec, method: str, options: dict[str, Any]) -> TunerSpec:
    return replace(spec, method=method, options=tuner_options(method, options, "experiment"))
