"""A pretraining run, fully described: from a user's settings to a trainer on each worker, and on to a model."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal

from pydantic import Field, PositiveInt

from distgp.config import Config, split_options
from distgp.errors import InputError
from distgp.formats.manifest import FeatureSpace
from distgp.formats.records import Inputs, ModelRecord
from distgp.io.tensors import Tensors, prefixed
from distgp.nn.encoder import ENCODERS, Encoder
from distgp.nn.features import DEFAULT_WIDTH
from distgp.nn.inputs import DEGREE_COLUMNS, FLOOR_INPUTS, fit_input_map
from distgp.nn.layers import EncoderConfig
from distgp.nn.model import Model
from distgp.ops.derived import in_bfloat16
from distgp.pretraining.collectives import World
from distgp.pretraining.objectives import OBJECTIVES
from distgp.pretraining.objectives.base import Objective, ObjectiveConfig, Schedule
from distgp.pretraining.trainer import Trainer
from distgp.sampling import backends, keys
from distgp.sampling.gpu import HotRows
from distgp.sampling.graph import Graph
from distgp.sampling.sampler import Sampler
from distgp.settings import PretrainSettings, StructureWidth
from distgp.store.graph_store import SamplerBackend

DEFAULT_FANOUT = 10
#: Settings that say one thing in two ways. Where a later layer of settings has the first, the second is dropped.
ALTERNATIVES = (("steps", "epochs"), ("fanout", "layers"), ("layers", "fanout"))
#: The same for those that are only implied: a given λ is the price of all dropping, and a fan-out holds for contexts.
IMPLIED = (("penalty", "drop_target"), ("fanout", "context"))
#: A narrower embedding cannot pass on enough of its input to start as the floor.
MIN_FLOOR_WIDTH = 32
#: Such a start takes at most one step for so many nodes. A small graph would be learned by heart, which no check sees.
NODES_PER_STEP = 16


class InputConfig(Config):
    """What the encoder is fed."""

    #: Neighbours per hop, from the roots outward; -1 takes all.
    fanout: list[Literal[-1] | Annotated[int, Field(gt=0, lt=2**31)]] | None = Field(None, min_length=1)
    svd: Annotated[PositiveInt, Field(le=16384)] | Literal["auto", "off"] = "auto"
    inputs: Inputs = "scaled"
    edge_features: bool = True
    #: auto is pyg-lib where that is installed, unless a graph is on a GPU.
    sampler: Literal["auto", "pyg-lib", "keyed"] = "auto"


class StructureConfig(Config):
    #: How many structure vectors each node of a single graph gets.
    structure: StructureWidth = 128


def given_settings(settings: PretrainSettings) -> dict[str, Any]:
    flags = {"preset", "encoder", "hidden", "fanout", "svd", "batch_size", "steps"}
    return settings.model_dump(include=flags, exclude_none=True) | settings.options


def _allows_floor(given: Mapping[str, Any]) -> bool:
    """Unless the settings name such inputs, whether they leave the embedding room for them, which takes an SVD.

    A user's own encoder is taken as it is.
    """
    if "inputs" in given:
        return given["inputs"] in FLOOR_INPUTS
    hidden = given.get("hidden")
    is_narrow = isinstance(hidden, int) and hidden < MIN_FLOOR_WIDTH
    is_own = "encoder" in given and not ENCODERS.is_built_in(str(given["encoder"]))
    return not (is_narrow or is_own or given.get("svd") == "off" or given.get("residual") is False)


def _floor_defaults(kind: type[Objective], graphs: Sequence[Graph]) -> dict[str, Any]:
    floor = kind.floor_defaults(collection=bool(graphs) and all(graph.graphs for graph in graphs))
    if floor and graphs:
        floor["steps"] = min(floor["steps"], math.ceil(sum(graph.nodes for graph in graphs) / NODES_PER_STEP))
    return floor


def _sums_need_norm(values: Mapping[str, Any], graphs: Sequence[Graph]) -> bool:
    """Return whether the encoder is a GIN without normalisation, on a graph that is not a collection of small ones.

    GIN sums over all neighbours, so each layer multiplies the size of a node's vector by its degree. On a dense graph,
    or around a hub, the vectors then grow too large to train.
    """
    is_plain_gin = values.get("encoder") == "gin" and values.get("norm", "none") == "none"
    return is_plain_gin and not all(graph.graphs for graph in graphs)


@dataclass(frozen=True)
class PretrainSpec:
    method: str
    options: ObjectiveConfig
    schedule: Schedule
    encoder: EncoderConfig
    input: InputConfig
    seed: int
    #: The width of the structure vectors; None if there are none.
    structure: int | None = None
    #: The settings that the user or a preset has named, as against defaults.
    named: frozenset[str] = frozenset()

    @staticmethod
    def of(settings: PretrainSettings, graphs: Sequence[Graph] = ()) -> "PretrainSpec":
        return PretrainSpec.resolve(settings.method, given_settings(settings), settings.seed, graphs)

    @staticmethod
    def of_version_1(settings: PretrainSettings, graphs: Sequence[Graph]) -> "PretrainSpec":
        """What the settings meant in format version 1, where nothing started as the floor and auto was its "walks"."""
        given = given_settings(settings)
        if settings.method == "auto":
            given.setdefault("preset", "walks")
        return PretrainSpec.resolve(settings.method, given, settings.seed, graphs, as_floor=False)

    @staticmethod
    def resolve(
        method: str,
        given: Mapping[str, Any],
        seed: int = 0,
        graphs: Sequence[Graph] = (),
        place: str = "pretrain",
        as_floor: bool = True,
    ) -> "PretrainSpec":
        """Lay the `given` settings over the method's `preset`, if they name one, and that over its defaults.

        Those that start it as the floor are left out under a preset, and where other inputs are asked for.
        """
        kind = OBJECTIVES[method]
        given = dict(given)
        preset = kind.preset(given.pop("preset", None), place)
        floor = {}
        if as_floor and not preset and _allows_floor(given):
            floor = _floor_defaults(kind, graphs)
        values: dict[str, Any] = {}
        for layer in (kind.DEFAULTS, kind.defaults_for(list(graphs)) if graphs else {}, floor, preset, given):
            replaced = {second for first, second in (*ALTERNATIVES, *IMPLIED) if first in layer}
            values = {name: value for name, value in values.items() if name not in replaced} | dict(layer)
        if as_floor and not preset and "norm" not in given and _sums_need_norm(values, graphs):
            values["norm"] = "layer"
        configs = (kind.Config, Schedule, EncoderConfig, InputConfig, StructureConfig)
        own, for_schedule, for_encoder, for_input, for_structure = split_options(
            values, configs, place, PretrainSettings.names()
        )
        inputs = InputConfig.parse(for_input, place)
        if inputs.fanout:
            for_encoder.setdefault("layers", len(inputs.fanout))
        encoder = EncoderConfig.parse(for_encoder, place)
        ENCODERS[encoder.encoder]  # refuses an unknown name
        fanout = inputs.fanout or [DEFAULT_FANOUT] * encoder.layers
        if len(fanout) != encoder.layers:
            raise InputError(f"{place}: fanout has {len(fanout)} entries, but there are {encoder.layers} layers.")
        if inputs.sampler == "pyg-lib" and not backends.has_pyg_lib():
            raise InputError(
                f"{place}: sampler is pyg-lib, which is not installed. `distgp doctor` shows how to get it."
            )
        schedule = Schedule.parse(for_schedule, place)
        if schedule.epochs and graphs:
            items = [graph.graphs if kind.DRAWS_GRAPHS and graph.graphs else graph.nodes for graph in graphs]
            epoch = sum(max(1, count // schedule.batch_size) for count in items)
            schedule = schedule.model_copy(update={"steps": math.ceil(schedule.epochs * epoch)})
        inputs = inputs.model_copy(update={"fanout": fanout})
        width = StructureConfig.parse(for_structure, place).structure
        structure = None if width == "off" else width
        options = kind.Config.parse(own, place)
        return PretrainSpec(method, options, schedule, encoder, inputs, seed, structure, frozenset({*preset, *given}))

    def full_batches(self, graphs: Sequence[Graph]) -> int:
        """How many batches the smallest store fills; at least 1."""
        counts = [graph.graphs if OBJECTIVES[self.method].DRAWS_GRAPHS else 0 for graph in graphs]
        items = min(count or graph.nodes for count, graph in zip(counts, graphs, strict=True))
        return max(1, items // self.schedule.batch_size)

    def growth(self, gpus: int, graphs: Sequence[Graph]) -> int:
        """The factor on the batch: each GPU gets a default one of its own, unless a size is named."""
        return 1 if "batch_size" in self.named else min(gpus, self.full_batches(graphs))

    def grown(self, growth: int) -> "PretrainSpec":
        """With that many times the batch. Unless they are named, Adam's rate grows by the root, and the steps fall."""
        if growth == 1:
            return self
        schedule = self.schedule
        changes: dict[str, Any] = {"batch_size": growth * schedule.batch_size}
        if "lr" not in self.named:
            changes["lr"] = schedule.lr * growth**0.5
        if "steps" not in self.named:
            changes["steps"] = math.ceil(schedule.steps / growth)
        options = OBJECTIVES[self.method].with_grown_batch(self.options, schedule.batch_size)
        return replace(self, schedule=schedule.model_copy(update=changes), options=options)

    def flat(self) -> dict[str, Any]:
        """Every setting that the encoder depends on, as JSON values."""
        values: dict[str, Any] = {"method": self.method, "seed": self.seed}
        for part in (self.input, self.encoder, self.schedule, self.options):
            values |= part.model_dump(mode="json")
        return values

    def svd_width(self, graphs: Sequence[Graph]) -> int | None:
        """The width that all stores' features are projected to, if any. Refuses stores that cannot be mixed."""
        if isinstance(self.input.svd, int):
            return self.input.svd
        spaces = [graph.manifest.node_features for graph in graphs]
        different = [graph for graph, space in zip(graphs, spaces, strict=True) if space != spaces[0]]
        reads_features = self.input.inputs != "constant"
        if different:
            other = different[0].store
            clash = (
                f"{graphs[0].store.location} has {spaces[0]}, but {other.location} has {other.manifest.node_features}."
            )
            if len({space.text_model for space in spaces} - {None}) > 1:
                raise InputError(f"{clash} Shard them with one text model, or pass --svd N to mix them unaligned.")
            if self.input.svd == "off" and reads_features:
                raise InputError(f"{clash} Leave out --svd off, so that each is projected to one width.")
        width = DEFAULT_WIDTH
        if self.encoder.residual:  # its embedding has to hold its input
            room = self.encoder.hidden - DEGREE_COLUMNS * (self.input.inputs == "counts")
            width = max(1, min(width, room))
        needed = bool(different) or spaces[0].width > width
        return width if needed and self.input.svd == "auto" and reads_features else None

    def _backend(self, graphs: Sequence[Graph]) -> SamplerBackend:
        if self.input.sampler == "auto":
            on_host = all(graph.device.type == "cpu" for graph in graphs)
            return "pyg-lib" if on_host and backends.has_pyg_lib() else "keyed"
        return self.input.sampler

    def untrained(self, graphs: Sequence[Graph]) -> Model:
        """The model at step 0, with its feature maps fitted. Stores with the same features share a map."""
        svd = self.svd_width(graphs)
        spaces: list[FeatureSpace] = []
        tensors: Tensors = {}
        for space in (graph.manifest.node_features for graph in graphs):
            if space not in spaces:
                alike = [graph for graph in graphs if graph.manifest.node_features == space]
                mapping = fit_input_map(alike, svd, self.input.inputs)
                tensors |= prefixed(f"features.{len(spaces)}", mapping.tensors)
                spaces.append(space)
        edges = [graph.manifest.edge_features for graph in graphs if graph.manifest.edge_features]
        uses_edges = bool(edges) and self.input.edge_features and all(space == edges[0] for space in edges)
        width_in = mapping.width(spaces[-1].width)
        objective = self._objective(width_in, edges[0].width if uses_edges else 0, World())
        record = ModelRecord(
            fingerprint="0" * 32,
            method=self.method,
            options=self.options.model_dump(mode="json"),
            encoder=self.encoder.model_dump(mode="json"),
            fanout=list(self.input.fanout or ()),
            width_in=width_in,
            width=objective.encoder.width,
            spaces=spaces,
            edge_features=edges[0] if uses_edges else None,
            svd=svd,
            inputs=self.input.inputs,
            schedule=self.schedule.model_dump(mode="json") | {"seed": self.seed, "sampler": self._backend(graphs)},
        )
        return Model(record, tensors | objective.state_dict())

    def _objective(self, width_in: int, edge_width: int, world: World) -> Objective:
        with keys.seeded(keys.subkey(self.seed, "weights")):
            encoder = Encoder(self.encoder, width_in, edge_width)
            return OBJECTIVES[self.method](self.options, encoder, world, self.schedule)

    def trainer(
        self, model: Model, graphs: Sequence[Graph], world: World, device: str = "cpu", weights: Sequence[float] = ()
    ) -> Trainer:
        """One worker's trainer, starting from `model`, with the sampler that `model` records."""
        objective = self._objective(model.record.width_in, model.record.edge_width, world)
        objective.load_state_dict({name: model.tensors[name] for name in objective.state_dict()})
        samplers = [self._sampler(model, graph, device, world, len(graphs)) for graph in graphs]
        return Trainer(objective, samplers, weights or [1.0] * len(graphs), self.seed)

    def _sampler(self, model: Model, graph: Graph, device: str, world: World, stores: int) -> Sampler:
        """With its rows in the run's precision; and for a graph that is not on the GPU, with its hot rows there."""
        sampler = model.sampler(graph, device)
        sampler.backend = model.record.schedule["sampler"]
        if self.schedule.precision == "bf16":
            sampler.x = in_bfloat16(graph, sampler.x)
        if sampler.device.type == "cuda" and graph.device.type == "cpu":
            roots = self.schedule.steps * self.schedule.batch_size // world.size
            # More rows would take longer to load than they save.
            count = min(graph.gpu_bytes // (4 * sampler.x.width * stores), roots * DEFAULT_FANOUT)
            sampler.hot_rows = HotRows(sampler.x, graph.topology.degree, count, sampler.device)
        return sampler
