"""A pretraining run, fully described: from a user's settings to a trainer on each worker, and on to a model."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import torch
from pydantic import Field, PositiveInt

from distgp.config import Config, split_options
from distgp.errors import InputError
from distgp.io.tensors import Tensors, prefixed
from distgp.nn.config import EncoderConfig
from distgp.nn.encoder import ENCODERS, Encoder
from distgp.nn.features import DEFAULT_WIDTH, Inputs, fit_feature_map
from distgp.nn.model import Model, describe
from distgp.pretraining.collectives import World
from distgp.pretraining.objectives import OBJECTIVES
from distgp.pretraining.objectives.base import Objective, ObjectiveConfig
from distgp.pretraining.schedule import Schedule
from distgp.pretraining.trainer import Trainer
from distgp.sampling import backends, keys
from distgp.sampling.graph import Graph
from distgp.sampling.topology import CsrGraphStore
from distgp.store.manifest import FeatureSpace
from distgp.store.records import ModelRecord


class InputConfig(Config):
    """What the encoder is fed."""

    #: Neighbours per hop, from the roots outward; -1 takes all. By default 10 for each layer.
    fanout: list[Literal[-1] | Annotated[int, Field(gt=0, lt=2**31)]] | None = Field(None, min_length=1)
    svd: Annotated[PositiveInt, Field(le=16384)] | Literal["auto", "off"] = "auto"
    inputs: Inputs = "scaled"
    edge_features: bool = True
    #: With torch and equal fan-outs, samples do not depend on the number of workers. auto takes it where Numba
    #: compiles it, which is faster than pyg-lib, and in shard actors; otherwise it takes pyg-lib.
    sampler: Literal["auto", "pyg-lib", "torch"] = "auto"


@dataclass(frozen=True)
class PretrainSpec:
    method: str
    options: ObjectiveConfig
    schedule: Schedule
    encoder: EncoderConfig
    feed: InputConfig
    seed: int

    @staticmethod
    def resolve(
        method: str,
        given: Mapping[str, Any],
        seed: int = 0,
        graphs: Sequence[Graph] = (),
        place: str = "pretrain",
        also: Sequence[str] = (),
    ) -> "PretrainSpec":
        """Lay the `given` settings over the method's `preset`, if they name one, and that over its defaults."""
        kind, given = OBJECTIVES[method], dict(given)
        fitted = kind.defaults_for(list(graphs)) if graphs else {}
        values: dict[str, Any] = {}
        for layer in (kind.DEFAULTS, fitted, kind.preset(given.pop("preset", None), place), given):
            # Each of these pairs says one thing in two ways; the later layer has the say.
            for one, other in (("steps", "epochs"), ("fanout", "layers"), ("layers", "fanout")):
                if one in layer:
                    values.pop(other, None)
            values |= layer
        configs = (kind.Config, Schedule, EncoderConfig, InputConfig)
        own, timing, shape, feeding = split_options(values, configs, place, [*also, "preset"])
        feed, schedule = InputConfig.parse(feeding, place), Schedule.parse(timing, place)
        encoder = EncoderConfig.parse({"layers": len(feed.fanout) if feed.fanout else 2} | shape, place)
        ENCODERS[encoder.encoder]
        if feed.fanout and len(feed.fanout) != encoder.layers:
            raise InputError(f"{place}: fanout has {len(feed.fanout)} entries, but there are {encoder.layers} layers.")
        if feed.sampler == "pyg-lib" and not backends.has_pyg_lib():
            raise InputError(
                f"{place}: sampler is pyg-lib, which is not installed. `distgp doctor` shows how to get it."
            )
        if schedule.epochs and graphs:
            steps = sum(
                max(1, (graph.graphs * kind.DRAWS_GRAPHS or graph.nodes) // schedule.batch_size) for graph in graphs
            )
            schedule = schedule.model_copy(update={"steps": math.ceil(schedule.epochs * steps)})
        feed = feed.model_copy(update={"fanout": feed.fanout or [10] * encoder.layers})
        return PretrainSpec(method, kind.Config.parse(own, place), schedule, encoder, feed, seed)

    def flat(self) -> dict[str, Any]:
        """Every setting, as JSON values."""
        parts = (self.options, self.schedule, self.encoder, self.feed)
        values = {key: value for part in reversed(parts) for key, value in part.model_dump(mode="json").items()}
        return {"method": self.method, "seed": self.seed, **values}

    def svd_width(self, graphs: Sequence[Graph]) -> int | None:
        """The width that all stores' features are projected to, if any. Refuses stores that cannot be mixed."""
        first = graphs[0]
        space = first.manifest.node_features
        for graph in graphs:
            other = graph.manifest.node_features
            texts = {g.manifest.node_features.text_model for g in graphs} - {None}
            clash = f"{first.store.location} has {describe(space)}, but {graph.store.location} has {describe(other)}."
            if other != space and len(texts) > 1 and not isinstance(self.feed.svd, int):
                raise InputError(f"{clash} Shard them with one text model, or pass --svd N to mix them unaligned.")
            if other != space and self.feed.svd == "off" and self.feed.inputs != "constant":
                raise InputError(f"{clash} Leave out --svd off, so that each is projected to one width.")
        if isinstance(self.feed.svd, int):
            return self.feed.svd
        needed = space.width > DEFAULT_WIDTH or any(graph.manifest.node_features != space for graph in graphs)
        return DEFAULT_WIDTH if needed and self.feed.svd == "auto" and self.feed.inputs != "constant" else None

    def untrained(self, graphs: Sequence[Graph]) -> Model:
        """The model at step 0, with its feature maps fitted. Stores with the same features share a map."""
        svd, spaces, tensors = self.svd_width(graphs), list[FeatureSpace](), Tensors()
        for graph in graphs:
            if (space := graph.manifest.node_features) not in spaces:
                alike = [other for other in graphs if other.manifest.node_features == space]
                mapping = fit_feature_map(alike, svd, self.feed.inputs)
                tensors |= prefixed(f"features.{len(spaces)}", mapping.tensors)
                spaces.append(space)
        edges = [graph.manifest.edge_features for graph in graphs if graph.manifest.edge_features]
        shared = bool(edges) and self.feed.edge_features and all(space == edges[0] for space in edges)
        width_in = mapping.width(spaces[-1].width)
        objective = self._objective(width_in, edges[0].width if shared else 0, World())
        record = ModelRecord(
            fingerprint="0" * 32,
            method=self.method,
            options=self.options.model_dump(mode="json"),
            encoder=self.encoder.model_dump(mode="json"),
            fanout=list(self.feed.fanout or ()),
            width_in=width_in,
            width=objective.encoder.width,
            spaces=spaces,
            edge_features=edges[0] if shared else None,
            svd=svd,
            inputs=self.feed.inputs,
            schedule=self.schedule.model_dump(mode="json") | {"seed": self.seed},
        )
        return Model(record, tensors | objective.state_dict())

    def _objective(self, width_in: int, edge_width: int, world: World) -> Objective:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(keys.subkey(self.seed, "weights"))
            encoder = Encoder(self.encoder, width_in, edge_width)
            return OBJECTIVES[self.method](self.options, encoder, world, self.schedule)

    def trainer(
        self, model: Model, graphs: Sequence[Graph], world: World, device: str = "cpu", weights: Sequence[float] = ()
    ) -> Trainer:
        """One worker's trainer, starting from `model`."""
        record = model.record
        objective = self._objective(record.width_in, record.edge_features.width if record.edge_features else 0, world)
        objective.load_state_dict({name: model.tensors[name] for name in objective.state_dict()})
        ahead = any(graph.remote or graph.device.type != device for graph in graphs)
        samplers = [model.sampler(graph, device, self._keyed(graph, ahead)) for graph in graphs]
        return Trainer(objective, samplers, weights or [1.0] * len(graphs), self.seed)

    def _keyed(self, graph: Graph, ahead: bool) -> bool:
        """Whether to sample with the torch back end, and not with pyg-lib."""
        topology, wanted = graph.topology, self.feed.sampler
        if not isinstance(topology, CsrGraphStore):
            return wanted != "pyg-lib"
        # pyg-lib shares torch's global generator with dropout, so it cannot run in this process's prefetch thread.
        return ahead or wanted == "torch" or (wanted == "auto" and backends.kernels(topology.col) is not None)
