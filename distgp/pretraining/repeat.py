"""Pretrain a saved model again with its own settings, on the part of a store that a run's tasks may see."""

from collections.abc import Sequence
from functools import partial

from distgp.executor import Executor
from distgp.formats.records import ModelRecord
from distgp.io.location import Location
from distgp.nn.config import EncoderConfig
from distgp.nn.model import Model
from distgp.pretraining.collectives import World
from distgp.pretraining.objectives import OBJECTIVES
from distgp.pretraining.relational import RelationalSpec
from distgp.pretraining.schedule import Schedule
from distgp.pretraining.selection import selected
from distgp.pretraining.spec import InputConfig, PretrainSpec
from distgp.sampling.graph import Graph
from distgp.store.checkpoints import Checkpoints


def _spec_of(record: ModelRecord, until: int | None) -> PretrainSpec:
    """Return the settings that a model was pretrained with. A model that knows time learns from rows up to `until`."""
    schedule = {name: value for name, value in record.schedule.items() if name in Schedule.model_fields}
    seed = record.schedule["seed"]
    if record.layout:
        given = record.options | schedule | {"hidden": record.width}
        return RelationalSpec.for_store(given, seed, until or 0)
    inputs = InputConfig(
        fanout=record.fanout,
        svd=record.svd or "off",
        inputs=record.inputs,
        edge_features=record.edge_features is not None,
        sampler="keyed",  # whose samples do not depend on where the graph lies
    )
    options = OBJECTIVES[record.method].Config.parse(record.options, ModelRecord.FILE)
    encoder = EncoderConfig.parse(record.encoder, ModelRecord.FILE)
    return PretrainSpec(record.method, options, Schedule.parse(schedule, ModelRecord.FILE), encoder, inputs, seed)


def _trained(spec: PretrainSpec, folder: Location, device: str, graphs: Sequence[Graph]) -> Model:
    model = spec.untrained(graphs)
    steps = spec.schedule.steps
    if steps:
        spec.trainer(model, graphs, World(), device).run(folder)
    kept, weights = selected(Checkpoints(folder, steps).newest(quiet=True)[1], steps)
    model.record.schedule["kept_step"] = kept
    return Model(model.record, model.tensors | weights)


def pretrain_again(
    model: Model, graphs: Sequence[Graph], until: int | None, folder: Location, executor: Executor
) -> Model:
    """Return a model like this one that has learned from these graphs alone. One worker trains it.

    Args:
        model: The model whose settings are repeated. Its structure vectors are kept, since they go by their store.
        graphs: The graphs to learn from.
        until: For a model that knows time, the time of the latest rows to learn from.
        folder: Where checkpoints are kept, so that an interrupted run resumes.
        executor: Where the training runs.
    """
    again = executor.once(partial(_trained, _spec_of(model.record, until), folder, executor.device), graphs)
    history = {"structure": model.record.structure, "stores": [graph.store.reference() for graph in graphs]}
    return Model(again.record.model_copy(update=history), again.tensors, model.structures).identified()
