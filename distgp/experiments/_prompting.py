"""What All in One's experiments share."""

from collections.abc import Mapping
from typing import Any

from distgp.config import suggest
from distgp.errors import InputError
from distgp.experiments._lab import Lab
from distgp.sampling.graph import LocalGraph
from distgp.store.manifest import Level
from distgp.training.model import Model
from distgp.tuners import TUNERS
from distgp.tuners.bench import Bench


def in_full(method: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """The options, checked, over the method's defaults."""
    kind = TUNERS[method]
    return kind.Config.parse({**kind.DEFAULTS, **options}, "experiment").model_dump(mode="json")


def open_bench(lab: Lab, store: str | None, level: Level | None = None) -> Bench:
    """The floor and the job's model on one of its stores, by default the first, at the level of its own items."""
    if "pretrain" not in lab.outputs or not lab.stores:
        raise InputError('experiment: this one needs a store and a model. Add "shard" and "pretrain" sections.')
    if store is not None and store not in lab.stores:
        raise InputError(f'experiment: the job has no store "{store}". {suggest(store, lab.stores)}')
    graph = LocalGraph(lab.stores[store or next(iter(lab.stores))], lab.pool.device)
    model = Model.load(lab.outputs["pretrain"])
    model.check(graph.store)
    level = level or ("graph" if graph.graphs else "node")
    return Bench("floor", {}, lab.pool.once(model.adapted, graph), graph, level, lab.pool.device, lab.seed)
