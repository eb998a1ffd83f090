"""A pretraining run, fully described: from a user's settings to a trainer on each worker, and on to a model."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from distgp.config import Config, resolve_settings
from distgp.errors import InputError
from distgp.formats.manifest import FeatureSpace
from distgp.formats.records import Inputs, ModelRecord
from distgp.io.tensors import Tensors, prefixed
from distgp.nn.encoder import ENCODERS, Encoder
from distgp.nn.features import DEFAULT_WIDTH
from distgp.nn.inference import mixed_inputs
from distgp.nn.inputs import DEGREE_COLUMNS, FLOOR_INPUTS, InputMap, fit_input_map
from distgp.nn.layers import EncoderConfig
from distgp.nn.model import Model
from distgp.ops.derived import Keep, LazyRows, in_bfloat16
from distgp.ops.saved import SavedRows
from distgp.pretraining.collectives import World
from distgp.pretraining.objectives import OBJECTIVES
from distgp.pretraining.objectives.base import Objective, ObjectiveConfig, Schedule
from distgp.pretraining.trainer import Trainer
from distgp.sampling import backends, keys
from distgp.sampling.gpu import HotRows
from distgp.sampling.graph import Graph
from distgp.sampling.sampler import Sampler
from distgp.settings import PretrainSettings, StructureWidth
from distgp.store.feature_store import FeatureStore
from distgp.store.graph_store import SamplerBackend

DEFAULT_FANOUT = 10
#: An embedding narrower than this cannot pass on enough of its input to start as the floor.
MIN_FLOOR_WIDTH = 32
#: An encoder that starts as the floor takes at most one step for this many nodes. Otherwise it would learn a small
#: graph by heart, which the selection cannot see.
NODES_PER_STEP = 16
#: The widest input whose exact sums are stored. They are dense, and wider inputs are mostly sparse words.
EXACT_WIDTH = 1024

InputMaps = list[tuple[FeatureSpace, InputMap]]


class InputConfig(Config):
    """The settings of the encoder's input."""

    #: Neighbours per hop, from the roots outward; -1 takes all.
    fanout: list[Literal[-1] | Annotated[int, Field(gt=0, lt=2**31)]] | None = Field(None, min_length=1)
    svd: Annotated[PositiveInt, Field(le=16384)] | Literal["auto", "off"] = "auto"
    inputs: Inputs = "scaled"
    edge_features: bool = True
    #: "auto" chooses pyg-lib where that is installed, unless a graph is on a GPU.
    sampler: Literal["auto", "pyg-lib", "keyed"] = "auto"


class StructureConfig(Config):
    #: How many structure vectors each node of a single graph gets.
    structure: StructureWidth = 128

    @property
    def width(self) -> int | None:
        return None if self.structure == "off" else self.structure


class TextConfig(Config):
    #: The steps for which the text encoder is trained on the links. By default a test decides whether it is.
    text_steps: NonNegativeInt | None = None


def given_settings(settings: PretrainSettings) -> dict[str, Any]:
    """Return the settings that the user has given, by flags and by `--set`."""
    flags = {"preset", "encoder", "hidden", "fanout", "svd", "batch_size", "steps"}
    return settings.model_dump(include=flags, exclude_none=True) | settings.options


def _allows_floor(given: Mapping[str, Any]) -> bool:
    """Return whether the user's settings let the encoder start as the floor.

    Unless they name the inputs, the embedding must have room for them, which may take an SVD. A user's own encoder is
    taken as it is.
    """
    if "inputs" in given:
        return given["inputs"] in FLOOR_INPUTS
    hidden = given.get("hidden")
    is_narrow = isinstance(hidden, int) and hidden < MIN_FLOOR_WIDTH
    is_own = "encoder" in given and not ENCODERS.is_built_in(str(given["encoder"]))
    return not (is_narrow or is_own or given.get("svd") == "off" or given.get("residual") is False)


def _floor_defaults(objective: type[Objective], graphs: Sequence[Graph]) -> dict[str, Any]:
    floor = objective.floor_defaults(collection=bool(graphs) and all(graph.graphs for graph in graphs))
    if floor and graphs:
        floor["steps"] = min(floor["steps"], math.ceil(sum(graph.nodes for graph in graphs) / NODES_PER_STEP))
    return floor


def _batches_per_epoch(objective: type[Objective], graph: Graph, schedule: Schedule) -> int:
    items = graph.graphs if objective.DRAWS_GRAPHS and graph.graphs else graph.nodes
    return max(1, items // schedule.batch_size)


def _sums_need_norm(encoder: EncoderConfig, graphs: Sequence[Graph]) -> bool:
    """Return whether the encoder is a GIN without normalisation, on a graph that is not a collection of small ones.

    GIN sums over all neighbours, so each layer multiplies the size of a node's vector by its degree. On a dense graph,
    or around a hub, the vectors then grow too large to train.
    """
    is_plain_gin = encoder.encoder == "gin" and encoder.norm == "none"
    return is_plain_gin and not all(graph.graphs for graph in graphs)


@dataclass(frozen=True)
class PretrainSpec:
    """All the resolved settings of a pretraining run, from which its model and its trainers are made."""

    method: str
    options: ObjectiveConfig
    schedule: Schedule
    encoder: EncoderConfig
    input: InputConfig
    seed: int
    #: The width of the structure vectors, or None if there are none.
    structure: int | None = None
    #: The settings that the user or a preset has named. All others are defaults.
    named: frozenset[str] = frozenset()
    #: Whether it follows a preset, or the defaults of format version 1.
    is_preset: bool = False
    #: The steps of the text encoder, if the user has named them.
    text_steps: int | None = None

    @staticmethod
    def of(settings: PretrainSettings, graphs: Sequence[Graph] = ()) -> "PretrainSpec":
        return PretrainSpec.resolve(settings.method, given_settings(settings), settings.seed, graphs)

    @staticmethod
    def of_version_1(settings: PretrainSettings, graphs: Sequence[Graph]) -> "PretrainSpec":
        """Return what the settings meant in format version 1, where the method auto was today's preset "walks"."""
        given = given_settings(settings)
        if settings.method == "auto":
            given.setdefault("preset", "walks")
        return PretrainSpec.resolve(settings.method, given, settings.seed, graphs, version_1=True)

    @staticmethod
    def resolve(
        method: str,
        given: Mapping[str, Any],
        seed: int = 0,
        graphs: Sequence[Graph] = (),
        place: str = "pretrain",
        version_1: bool = False,
    ) -> "PretrainSpec":
        """Return the run that the user's settings describe.

        Args:
            method: The name of the objective.
            given: The user's settings, which may name a `preset`.
            seed: The seed of all that is random.
            graphs: The graphs to train on. Without any, the defaults that depend on the data are left out.
            place: What an error calls these settings.
            version_1: Whether to take the defaults of format version 1, in which no encoder started as the floor.
        """
        objective = OBJECTIVES[method]
        preset = objective.preset(given.get("preset"), place)
        has_new_defaults = not (version_1 or preset)
        as_floor = has_new_defaults and _allows_floor(given)
        defaults = [objective.DEFAULTS, objective.defaults_for(list(graphs)) if graphs else {}]
        if as_floor:
            defaults.append(_floor_defaults(objective, graphs))
        others = (Schedule, EncoderConfig, InputConfig, StructureConfig, TextConfig)
        options, schedule, encoder, inputs, structure, text = resolve_settings(
            objective, given, place, others, as_floor=as_floor, defaults=defaults, also=PretrainSettings.names()
        )

        if inputs.fanout and "layers" not in encoder.model_fields_set:
            encoder = EncoderConfig.parse(encoder.model_dump() | {"layers": len(inputs.fanout)}, place)
        if has_new_defaults and "norm" not in given and _sums_need_norm(encoder, graphs):
            encoder = encoder.model_copy(update={"norm": "layer"})
        ENCODERS[encoder.encoder]  # refuses an unknown name
        fanout = inputs.fanout or [DEFAULT_FANOUT] * encoder.layers
        if len(fanout) != encoder.layers:
            raise InputError(f"{place}: fanout has {len(fanout)} entries, but there are {encoder.layers} layers.")
        if inputs.sampler == "pyg-lib" and not backends.has_pyg_lib():
            raise InputError(
                f"{place}: sampler is pyg-lib, which is not installed. `distgp doctor` shows how to get it."
            )
        if schedule.epochs and graphs:
            epoch = sum(_batches_per_epoch(objective, graph, schedule) for graph in graphs)
            schedule = schedule.model_copy(update={"steps": math.ceil(schedule.epochs * epoch)})
        inputs = inputs.model_copy(update={"fanout": fanout})
        named = frozenset({*preset, *given} - {"preset"})
        return PretrainSpec(
            method,
            options,
            schedule,
            encoder,
            inputs,
            seed,
            structure.width,
            named,
            not has_new_defaults,
            text.text_steps,
        )

    def full_batches(self, graphs: Sequence[Graph]) -> int:
        """Return how many batches the smallest store fills, but at least 1."""
        return min(_batches_per_epoch(OBJECTIVES[self.method], graph, self.schedule) for graph in graphs)

    def growth(self, gpus: int, graphs: Sequence[Graph]) -> int:
        """Return the factor on the batch size. Unless a size is named, each GPU gets a default batch of its own."""
        return 1 if "batch_size" in self.named else min(gpus, self.full_batches(graphs))

    def grown(self, growth: int) -> "PretrainSpec":
        """Return the run with `growth` times the batch.

        The learning rate grows by the square root of that, and the steps fall in proportion, unless they are named.
        """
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

    def in_precision(self, precision: str) -> "PretrainSpec":
        return replace(self, schedule=self.schedule.model_copy(update={"precision": precision}))

    def flat(self) -> dict[str, Any]:
        """Return every setting that the encoder depends on, as JSON values."""
        values: dict[str, Any] = {"method": self.method, "seed": self.seed}
        for part in (self.input, self.encoder, self.schedule, self.options):
            values |= part.model_dump(mode="json")
        return values | ({} if self.text_steps is None else {"text_steps": self.text_steps})

    def svd_width(self, graphs: Sequence[Graph]) -> int | None:
        """Return the width that all stores' features are projected to, if any. Refuse stores that cannot be mixed."""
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

    def input_structure(self, graphs: Sequence[Graph]) -> int | None:
        """Return how many structure vectors the encoder's input has room for. A named input or a preset takes none."""
        if not self.structure or self.is_preset or "inputs" in self.named:
            return None
        room = self.encoder.hidden if self.encoder.residual else DEFAULT_WIDTH
        return min(self.structure, self.svd_width(graphs) or room)

    def input_maps(self, graphs: Sequence[Graph], structure: int | None, keep: Keep = LazyRows.stored) -> InputMaps:
        """Fit the maps from the stores to the encoder's input. Stores with the same features share a map.

        If the features are missing or weak, `structure` vectors join them. The caller must then compute those.
        """
        svd = self.svd_width(graphs)
        maps: InputMaps = []
        for space in (graph.manifest.node_features for graph in graphs):
            if all(space != fitted for fitted, _ in maps):
                alike = [graph for graph in graphs if graph.manifest.node_features == space]
                maps.append(
                    (space, fit_input_map(alike, svd, self.input.inputs, structure, self.method != "auto", keep))
                )
        return maps

    def untrained(self, graphs: Sequence[Graph], structure: int | None = None, maps: InputMaps | None = None) -> Model:
        """Return the model at step 0. Its `input_maps` are fitted unless they are given."""
        spaces: list[FeatureSpace] = []
        tensors: Tensors = {}
        for space, mapping in maps or self.input_maps(graphs, structure):
            tensors |= prefixed(f"features.{len(spaces)}", mapping.tensors)
            spaces.append(space)
        edges = [graph.manifest.edge_features for graph in graphs if graph.manifest.edge_features]
        uses_edges = bool(edges) and self.input.edge_features and all(space == edges[0] for space in edges)
        width_in = mapping.width(spaces[-1].width)
        objective = self._objective(width_in, edges[0].width if uses_edges else 0, World())
        record = self._record(
            self._backend(graphs),
            encoder=self.encoder.model_dump(mode="json"),
            fanout=list(self.input.fanout or ()),
            width_in=width_in,
            width=objective.encoder.width,
            spaces=spaces,
            edge_features=edges[0] if uses_edges else None,
            svd=self.svd_width(graphs),
            inputs=self.input.inputs,
            structure=self.structure if structure else None,
            input_structure=structure,
        )
        record.schedule["exact_first_layer"] = self._exact_first_layer_pays(objective, graphs)
        return Model(record, tensors | objective.state_dict())

    def _exact_first_layer_pays(self, objective: Objective, graphs: Sequence[Graph]) -> bool:
        """Return whether one pass over all edges can replace the widest hop of sampling, and reads fewer edges."""
        edges = sum(graph.manifest.edges for graph in graphs)
        degree = edges / sum(graph.nodes for graph in graphs)
        leaves = math.prod(degree if count < 0 else min(count, degree) for count in self.input.fanout or ())
        encoder = objective.encoder
        is_allowed = objective.EXACT_FIRST_LAYER and encoder.mixes_inputs_linearly and encoder.width_in <= EXACT_WIDTH
        return is_allowed and self.schedule.steps * self.schedule.batch_size * leaves > edges

    def _record(self, sampler: SamplerBackend, **fields: Any) -> ModelRecord:
        """Return the record of an untrained model. It gets its fingerprint when it is saved."""
        options = self.options.model_dump(mode="json")
        schedule = self.schedule.model_dump(mode="json") | {"seed": self.seed, "sampler": sampler}
        return ModelRecord(fingerprint="0" * 32, method=self.method, options=options, schedule=schedule, **fields)

    def _objective(self, width_in: int, edge_width: int, world: World) -> Objective:
        with keys.seeded(keys.subkey(self.seed, "weights")):
            encoder = Encoder(self.encoder, width_in, edge_width)
            return OBJECTIVES[self.method](self.options, encoder, world, self.schedule)

    def trainer(
        self,
        model: Model,
        graphs: Sequence[Graph],
        world: World,
        device: str = "cpu",
        weights: Sequence[float] = (),
        keep: Keep = LazyRows.stored,
    ) -> Trainer:
        """Return one worker's trainer, which starts from `model` and uses the sampler that `model` records."""
        objective = self._objective(model.record.width_in, model.record.edge_width, world)
        objective.load_state_dict({name: model.tensors[name] for name in objective.state_dict()})
        samplers = [self._sampler(model, graph, device, world, len(graphs), keep) for graph in graphs]
        return Trainer(objective, samplers, weights or [1.0] * len(graphs), self.seed)

    def training_rows(self, model: Model, graph: Graph, keep: Keep) -> list[FeatureStore]:
        """Return the inputs, and then their exact sums if the first layer reads those."""
        x = model.input_rows(graph, keep)
        is_exact = model.record.schedule.get("exact_first_layer")
        return [x, keep(mixed_inputs(graph, model.encoder(graph.device), x))] if is_exact else [x]

    def sampled_rows(self, model: Model, graph: Graph, keep: Keep) -> list[FeatureStore]:
        """Return the `training_rows` in the run's precision, and in a form that a sampler reads fast."""
        arrays = [x.decoded() if isinstance(x, SavedRows) else x for x in self.training_rows(model, graph, keep)]
        return arrays if self.schedule.precision == "fp32" else [in_bfloat16(graph, x) for x in arrays]

    def _sampler(self, model: Model, graph: Graph, device: str, world: World, stores: int, keep: Keep) -> Sampler:
        """Return a graph's sampler of the `sampled_rows`.

        If the run is on a GPU and the graph is not, the most often read rows are kept there. `stores` graphs share it.
        """
        sampler = model.sampler(graph, device, keep)
        sampler.backend = model.record.schedule["sampler"]
        sampler.x, *mixed = self.sampled_rows(model, graph, keep)
        sampler.mixed = mixed[0] if mixed else None
        if sampler.device.type == "cuda" and graph.device.type == "cpu":
            roots = self.schedule.steps * self.schedule.batch_size // world.size
            # More rows would take longer to load than they save.
            count = min(graph.gpu_bytes // (4 * sampler.x.width * stores), roots * DEFAULT_FANOUT)
            sampler.hot_rows = HotRows(sampler.x, graph.topology.degree, count, sampler.device)
        return sampler
