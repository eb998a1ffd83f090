"""The default pretraining on a typed or timed graph: forecast what comes next, and restore what is hidden."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn

from distgp.config import resolve_settings
from distgp.errors import InputError
from distgp.formats.manifest import Manifest, edge_types, trained_node_types
from distgp.io.tensors import prefixed, under
from distgp.nn.encoder import MIN_VARIANCE, Encoder, RelationalEncoder
from distgp.nn.layers import EncoderConfig
from distgp.nn.model import INPUTS, Model
from distgp.ops.derived import Keep, LazyRows
from distgp.pretraining.collectives import World
from distgp.pretraining.objectives.base import Draw, Objective, ObjectiveConfig, Schedule
from distgp.pretraining.spec import InputConfig, InputMaps, PretrainSpec, StructureConfig, given_settings
from distgp.pretraining.trainer import Trainer
from distgp.representation.columns import fit_inputs
from distgp.representation.summaries import NEAR_LINKS, Summariser, step_discounts
from distgp.sampling import keys
from distgp.sampling.graph import Graph
from distgp.sampling.relational import MAX_HOPS, draw_moments, hops
from distgp.sampling.sampler import Sampler
from distgp.settings import PretrainSettings
from distgp.tables.times import read_time

DEFAULT_HIDDEN = 64
#: Naming one of these asks for an encoder of plain graphs, which ignores node types and times.
PLAIN_SETTINGS = ("encoder", "fanout")
#: Settings that only an encoder of plain graphs has. Here they may be given only with these values.
UNSUPPORTED = {
    "text_steps": 0,
    "preset": None,
    "layers": None,
    "svd": "auto",
    "inputs": "scaled",
    "keep": "last",
    "cuda_graph": False,
}
#: The columns' means and variances come from this many examples of each node type.
STATISTICS = 512
#: The most values in one node type's examples.
MAX_VALUES = 1 << 22
#: The encoder reads far paths at this power of their discount. At full size it would learn their noise by heart.
DISCOUNT_POWER = 4
#: Indices into a relation's time scales: the mean delay from a link to an example, and the horizons of the forecast.
DELAY_SCALE = 1
HORIZON_SCALES = (0, 1)
#: The weight of the loss on hidden paths, where there is also a forecast.
RESTORING_WEIGHT = 0.2


class RelationalConfig(ObjectiveConfig):
    #: The number of examples, each a node at a time, that are made for each node type.
    examples: int = Field(8192, gt=0)
    #: The share of an example's paths that is hidden.
    mask_paths: float = Field(0.3, ge=0, lt=1)


class Examples(NamedTuple):
    """The training examples of one node type."""

    summaries: Tensor
    #: [examples, forecasts] what followed, standardised, with NaN where it is not known.
    futures: Tensor
    #: [columns] the path that each column of `summaries` belongs to. In a batch, an [examples, columns] mask of what is
    #: hidden.
    paths: Tensor


def _moments(summariser: Summariser, node_type: int, until: int, count: int, key: int) -> tuple[np.ndarray, np.ndarray]:
    delays = {number: scales[DELAY_SCALE] for number, scales in summariser.scales.items()}
    count = min(count, MAX_VALUES // (summariser.width(node_type) + 1))
    return draw_moments(summariser.graph, node_type, until, delays, count, key)


def futures(
    summariser: Summariser, node_type: int, nodes: np.ndarray, times: np.ndarray, until: int
) -> list[np.ndarray]:
    """Return groups of [nodes, forecasts] values that follow each node's time, with NaN where they are not known.

    For each relation and horizon, one group holds whether links come, and the log of their number. The others hold the
    mean attributes of those links' rows.
    """
    columns = []
    paths = [one.path for one in summariser.segments(node_type) if one.part == "attributes" and hops(one.path) == 1]
    for step in edge_types(summariser.graph.manifest.relations):
        if step.start != node_type or step.number not in summariser.scales:
            continue
        for horizon in summariser.scales[step.number][list(HORIZON_SCALES)].astype(np.int64):
            ends = np.minimum(times + horizon, until)
            links = summariser.graph.history.up_to(nodes, ends, step.number, NEAR_LINKS).after(times)
            counts = np.stack([links.degree > 0, np.log1p(links.degree)], 1)
            columns.append(np.where((times + horizon <= until)[:, None], counts, np.nan))
            for path in (path for path in paths if path[0] == step and len(path) <= 2):
                means = summariser.mean_attributes(path, links, ends)
                columns.append(np.where((links.degree > 0)[:, None], means, np.nan))
    return columns


def _targets(groups: list[np.ndarray], count: int) -> Tensor:
    """Return the `futures` of `count` examples as one standardised table, in which each group has the same variance.

    Otherwise the few forecasts of activity, which most questions are about, would be lost among those of wide tables.
    """
    values = torch.from_numpy(np.concatenate([np.zeros((count, 0)), *groups], axis=1, dtype=np.float32))
    weights = torch.tensor([1 / group.shape[1] for group in groups for _ in group.T])
    centred = values - values.nanmean(0)
    return centred * (weights / weights.mean() / (centred.square().nanmean(0) + MIN_VARIANCE)).sqrt()


@dataclass
class ExampleSampler(Sampler):
    """A sampler that holds ready examples. Summaries cost far more than a step, so each worker makes them once."""

    examples: dict[int, Examples] = field(default_factory=dict)

    @property
    def is_padded(self) -> bool:
        return True


class Relational(Objective[RelationalConfig]):
    """One linear head forecasts a node's links from its embedding, and another restores the paths that were hidden."""

    Config = RelationalConfig
    DEFAULTS = {"batch_size": 256, "lr": 2e-3, "steps": 300, "decay": "cosine", "weight_decay": 0.05}

    def build(self) -> None:
        encoder = cast(RelationalEncoder, self.encoder)
        widths = [len(encoder.of_type(node_type).mean) for node_type in range(len(encoder.kinds))]
        self.restorers = nn.ModuleList(nn.Linear(encoder.width, width) for width in widths)

    def sample(self, sampler: Sampler, draw: Draw) -> dict[int, Examples]:
        assert isinstance(sampler, ExampleSampler)
        batch = {}
        for node_type, examples in sampler.examples.items():
            generator = keys.generator(draw.key(), node_type)
            part = draw.world.part(draw.batch_size)
            rows = torch.randint(len(examples.summaries), (draw.batch_size,), generator=generator)[part]
            noise = torch.rand(draw.batch_size, int(examples.paths.max()) + 1, generator=generator)[part]
            is_hidden = (noise < self.config.mask_paths)[:, examples.paths]
            batch[node_type] = Examples(examples.summaries[rows], examples.futures[rows], is_hidden)
        return batch

    def loss(self, batch: dict[int, Examples]) -> Tensor:
        losses = []
        for node_type, (summaries, following, is_hidden) in batch.items():
            encoder = cast(RelationalEncoder, self.encoder).of_type(node_type)
            x = encoder.standardised(summaries)
            z = encoder.layers(x * ~is_hidden / (1 - self.config.mask_paths))
            restored = self.restorers[node_type](z).float()
            forecast = (z @ encoder.forecast.T).float()
            weight = RESTORING_WEIGHT if forecast.shape[1] else 1.0
            losses.append(weight * ((restored - x).square() * is_hidden).sum() / x.shape[1])
            errors = (forecast - following.nan_to_num()).square() * ~following.isnan()
            losses.append(errors.sum() / max(errors.shape[1], 1))
        return torch.stack(losses).sum() / (len(batch) * self.schedule.batch_size)


@dataclass(frozen=True)
class RelationalSpec(PretrainSpec):
    """A pretraining run of the encoder of typed and timed graphs."""

    #: The time of the latest rows that are read.
    until: int = 0

    @staticmethod
    def suits(settings: PretrainSettings, manifests: Sequence[Manifest]) -> bool:
        is_plain = settings.method != "auto" or given_settings(settings).keys() & PLAIN_SETTINGS
        return len(manifests) == 1 and manifests[0].is_relational and not is_plain

    @staticmethod
    def for_store(given: dict[str, Any], seed: int, until: int) -> "RelationalSpec":
        values = dict(given)
        for name, neutral in UNSUPPORTED.items():
            if values.pop(name, neutral) != neutral:
                raise InputError(
                    f'pretrain: "{name}" does not apply to the encoder of linked tables and timed graphs. Leave it '
                    "out; or to ignore this store's node types and times, also pass --encoder gcn."
                )
        encoder = EncoderConfig.parse(
            {"encoder": "relational", "hidden": values.pop("hidden", DEFAULT_HIDDEN)}, "pretrain"
        )
        inputs = InputConfig.parse({"sampler": values.pop("sampler", "auto")}, "pretrain")
        others = (Schedule, StructureConfig)
        options, plan, structure = resolve_settings(
            Relational, values, "pretrain", others, defaults=[Relational.DEFAULTS], also=PretrainSettings.names()
        )
        if plan.epochs and "steps" not in given:
            plan = plan.model_copy(update={"steps": math.ceil(plan.epochs * options.examples / plan.batch_size)})
        return RelationalSpec(
            "auto", options, plan, encoder, inputs, seed, structure.width, frozenset(given), until=until
        )

    def flat(self) -> dict[str, Any]:
        return super().flat() | {"until": self.until}

    def growth(self, gpus: int, graphs: Sequence[Graph]) -> int:
        return 1

    def input_structure(self, graphs: Sequence[Graph]) -> int | None:
        return None

    def untrained(self, graphs: Sequence[Graph], structure: int | None = None, maps: InputMaps | None = None) -> Model:
        (graph,) = graphs
        manifest = graph.manifest
        inputs = fit_inputs(graph, self.until)
        summariser = Summariser(graph, inputs)
        objective = self._relational(summariser, World())
        encoder = cast(RelationalEncoder, objective.encoder)
        for node_type in range(len(encoder.kinds)):
            table = summariser.table(node_type, *_moments(summariser, node_type, self.until, STATISTICS, 0))
            encoder.of_type(node_type).fit_columns(
                torch.from_numpy(table), step_discounts(summariser.segments(node_type)) ** DISCOUNT_POWER
            )
        record = self._record(
            "keyed",
            encoder=self.encoder.model_dump(mode="json", include={"encoder", "hidden"}),
            fanout=[NEAR_LINKS] * MAX_HOPS,
            width_in=max(1, *(summariser.width(node_type) for node_type in range(len(encoder.kinds)))),
            width=encoder.width,
            spaces=[manifest.node_features],
            layout=manifest.layout,
            until=self.until if manifest.time else None,
        )
        return Model(record, prefixed(INPUTS, inputs) | objective.state_dict())

    def _relational(self, summariser: Summariser, world: World) -> Relational:
        node_types = range(len(summariser.graph.manifest.tables) or 1)
        nothing = np.zeros(0, np.int64)
        forecasts = [_targets(futures(summariser, one, nothing, nothing, 0), 0).shape[1] for one in node_types]
        with (
            keys.seeded(keys.subkey(self.seed, "weights")),
            warnings.catch_warnings(action="ignore"),
        ):  # torch warns about empty layers
            encoder = RelationalEncoder(
                [summariser.width(node_type) for node_type in node_types], self.encoder.hidden, forecasts
            )
            return Relational(cast(RelationalConfig, self.options), cast(Encoder, encoder), world, self.schedule)

    def trainer(
        self,
        model: Model,
        graphs: Sequence[Graph],
        world: World,
        device: str = "cpu",
        weights: Sequence[float] = (),
        keep: Keep = LazyRows.stored,
    ) -> Trainer:
        (graph,) = graphs
        summariser = Summariser(graph, under(INPUTS, model.tensors))
        objective = self._relational(summariser, world)
        objective.load_state_dict({name: model.tensors[name] for name in objective.state_dict()})
        examples = {
            node_type: self._examples(summariser, node_type) for node_type in trained_node_types(graph.manifest)
        }
        examples = {node_type: one for node_type, one in examples.items() if one.summaries.numel()}
        if not examples:
            raise InputError(f"{graph.store.location}: has no row with a column or a link to learn from by that time.")
        sampler = ExampleSampler(graph, graph.features, [1], torch.device(device), examples=examples)
        return Trainer(objective, [sampler], [1.0], self.seed)

    def _examples(self, summariser: Summariser, node_type: int) -> Examples:
        count = cast(RelationalConfig, self.options).examples
        nodes, times = _moments(summariser, node_type, self.until, count, self.seed)
        paths = np.zeros(summariser.width(node_type), np.int64)
        numbers: dict[tuple, int] = {}
        for segment in summariser.segments(node_type):
            paths[segment.columns] = numbers.setdefault(segment.path, len(numbers))
        following = _targets(futures(summariser, node_type, nodes, times, self.until), len(nodes))
        return Examples(torch.from_numpy(summariser.table(node_type, nodes, times)), following, torch.from_numpy(paths))


def choose_spec(settings: PretrainSettings, graphs: Sequence[Graph]) -> PretrainSpec:
    """Return the run that the settings describe on these graphs, with the relational encoder where that applies."""
    manifests = [graph.manifest for graph in graphs]
    span = manifests[0].time
    if settings.until is not None and span is None:
        raise InputError(f"--until: {graphs[0].store.location} has no times. Shard it with --time, or a schema's.")
    if not RelationalSpec.suits(settings, manifests):
        if settings.until is not None:
            raise InputError(
                "--until: only the default method knows time, on one store and with its own encoder. Leave out "
                "--method, --encoder and --fanout."
            )
        return PretrainSpec.of(settings, graphs)
    until = manifests[0].latest
    if span and settings.until is not None:
        until = read_time(settings.until, "--until", span)
        if until < span.first:
            raise InputError(f"--until: the store's first row is of {span.show(span.first)}. Give a later time.")
    return RelationalSpec.for_store(given_settings(settings), settings.seed, until)


def check_options(settings: PretrainSettings) -> None:
    """Refuse settings that suit neither a plain store nor a typed or timed one. No data is read."""
    if settings.options.keys() & RelationalConfig.model_fields.keys() and settings.method == "auto":
        RelationalSpec.for_store(given_settings(settings), settings.seed, 0)
    else:
        PretrainSpec.of(settings)


def blank_model(graph: Graph, seed: int, until: int | None = None) -> Model:
    """Return an untrained model, for the tuners that need no pretrained one.

    With `until`, the model reads node types and times, and is fitted on the rows up to then.
    """
    if until is None:
        return PretrainSpec.resolve("dgi", {"steps": 0}, seed).untrained([graph])
    return RelationalSpec.for_store({"steps": 0}, seed, until).untrained([graph])
