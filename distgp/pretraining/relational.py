"""The default pretraining on a typed or timed graph: say what comes next, and fill in what is hidden."""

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
from distgp.nn.encoder import Encoder
from distgp.nn.layers import EncoderConfig
from distgp.nn.model import INPUTS, Model
from distgp.nn.relational import MIN_VARIANCE, RelationalEncoder
from distgp.pretraining.collectives import World
from distgp.pretraining.objectives.base import Draw, Objective, ObjectiveConfig, Schedule
from distgp.pretraining.spec import InputConfig, PretrainSpec, StructureConfig, given_settings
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
#: Naming one of these asks for an encoder of plain graphs, which ignores kinds and times.
PLAIN_SETTINGS = ("encoder", "fanout")
#: Only an encoder of plain graphs has these settings, at least with values other than the ones given here.
UNSUPPORTED = {"preset": None, "layers": None, "svd": "auto", "inputs": "scaled", "keep": "last", "cuda_graph": False}
#: The moments of each kind that the columns' means come from.
STATISTICS = 512
#: Bounds each kind's examples times their width.
MAX_VALUES = 1 << 22
#: Of a relation's time scales: the mean delay from a link to an example, and the horizons that are forecast.
DELAY_SCALE = 1
HORIZON_SCALES = (0, 1)
#: Of the hidden paths' loss, where there is a forecast beside it.
RESTORING_WEIGHT = 0.2


class RelationalConfig(ObjectiveConfig):
    #: The nodes and moments of each kind that it learns from.
    examples: int = Field(8192, gt=0)
    #: The share of an example's paths that is hidden.
    mask_paths: float = Field(0.3, ge=0, lt=1)


class Examples(NamedTuple):
    """Of one kind."""

    summaries: Tensor
    #: What followed, standardised, and NaN where that is not known.
    futures: Tensor
    #: [summaries' columns] the path of each; in a batch, [examples, columns] whether it is hidden.
    paths: Tensor


def _moments(summariser: Summariser, kind: int, until: int, count: int, key: int) -> tuple[np.ndarray, np.ndarray]:
    delays = {number: scales[DELAY_SCALE] for number, scales in summariser.scales.items()}
    count = min(count, MAX_VALUES // (summariser.width(kind) + 1))
    return draw_moments(summariser.graph, kind, until, delays, count, key)


def futures(summariser: Summariser, kind: int, nodes: np.ndarray, times: np.ndarray, until: int) -> np.ndarray:
    """For each relation and horizon: whether links come, the log of their number, and their rows' mean attributes."""
    columns = [np.zeros((len(nodes), 0), np.float32)]
    paths = [one.path for one in summariser.segments(kind) if one.part == "attributes" and hops(one.path) == 1]
    for step in edge_types(summariser.graph.manifest.relations):
        if step.start != kind or step.number not in summariser.scales:
            continue
        for horizon in summariser.scales[step.number][list(HORIZON_SCALES)].astype(np.int64):
            ends = np.minimum(times + horizon, until)
            links = summariser.graph.history.up_to(nodes, ends, step.number, NEAR_LINKS).after(times)
            counts = np.stack([links.degree > 0, np.log1p(links.degree)], 1)
            columns.append(np.where((times + horizon <= until)[:, None], counts, np.nan))
            for path in (path for path in paths if path[0] == step and len(path) <= 2):
                means = summariser.mean_attributes(path, links, ends)
                columns.append(np.where((links.degree > 0)[:, None], means, np.nan))
    return np.concatenate(columns, axis=1, dtype=np.float32)


def _standardised(values: Tensor) -> Tensor:
    centred = values - values.nanmean(0)
    return centred * (centred.square().nanmean(0) + MIN_VARIANCE).rsqrt()


@dataclass
class ExampleSampler(Sampler):
    """Summaries cost far more than a step does, so each worker makes the examples once, and steps draw from those."""

    examples: dict[int, Examples] = field(default_factory=dict)

    @property
    def is_padded(self) -> bool:
        return True


class Relational(Objective[RelationalConfig]):
    """From an embedding, one linear head forecasts a node's links, and another restores the paths that were hidden."""

    Config = RelationalConfig
    DEFAULTS = {"batch_size": 256, "lr": 2e-3, "steps": 300, "decay": "cosine", "weight_decay": 0.05}

    def build(self) -> None:
        encoder = cast(RelationalEncoder, self.encoder)
        widths = [len(encoder.of_kind(kind).mean) for kind in range(len(encoder.kinds))]
        self.restorers = nn.ModuleList(nn.Linear(encoder.width, width) for width in widths)

    def sample(self, sampler: Sampler, draw: Draw) -> dict[int, Examples]:
        assert isinstance(sampler, ExampleSampler)
        batch = {}
        for kind, examples in sampler.examples.items():
            generator = keys.generator(draw.key(), kind)
            part = draw.world.part(draw.batch_size)
            rows = torch.randint(len(examples.summaries), (draw.batch_size,), generator=generator)[part]
            noise = torch.rand(draw.batch_size, int(examples.paths.max()) + 1, generator=generator)[part]
            is_hidden = (noise < self.config.mask_paths)[:, examples.paths]
            batch[kind] = Examples(examples.summaries[rows], examples.futures[rows], is_hidden)
        return batch

    def loss(self, batch: dict[int, Examples]) -> Tensor:
        losses = []
        for kind, (summaries, following, is_hidden) in batch.items():
            encoder = cast(RelationalEncoder, self.encoder).of_kind(kind)
            x = encoder.standardised(summaries)
            z = encoder.layers(x * ~is_hidden / (1 - self.config.mask_paths))
            restored = self.restorers[kind](z).float()
            forecast = (z @ encoder.forecast.T).float()
            weight = RESTORING_WEIGHT if forecast.shape[1] else 1.0
            losses.append(weight * ((restored - x).square() * is_hidden).sum() / x.shape[1])
            errors = (forecast - following.nan_to_num()).square() * ~following.isnan()
            losses.append(errors.sum() / max(errors.shape[1], 1))
        return torch.stack(losses).sum() / (len(batch) * self.schedule.batch_size)


@dataclass(frozen=True)
class RelationalSpec(PretrainSpec):
    #: No later row is read.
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
                    "out; or to ignore this store's kinds and times, also pass --encoder gcn."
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
        return RelationalSpec("auto", options, plan, encoder, inputs, seed, structure.width, frozenset(given), until)

    def flat(self) -> dict[str, Any]:
        return super().flat() | {"until": self.until}

    def growth(self, gpus: int, graphs: Sequence[Graph]) -> int:
        return 1

    def untrained(self, graphs: Sequence[Graph]) -> Model:
        (graph,) = graphs
        manifest = graph.manifest
        inputs = fit_inputs(graph, self.until)
        summariser = Summariser(graph, inputs)
        objective = self._relational(summariser, World())
        encoder = cast(RelationalEncoder, objective.encoder)
        for kind in range(len(encoder.kinds)):
            table = summariser.table(kind, *_moments(summariser, kind, self.until, STATISTICS, 0))
            encoder.of_kind(kind).fit_columns(torch.from_numpy(table), step_discounts(summariser.segments(kind)))
        record = self._record(
            "keyed",
            encoder=self.encoder.model_dump(mode="json", include={"encoder", "hidden"}),
            fanout=[NEAR_LINKS] * MAX_HOPS,
            width_in=max(1, *(summariser.width(kind) for kind in range(len(encoder.kinds)))),
            width=encoder.width,
            spaces=[manifest.node_features],
            layout=manifest.layout,
            until=self.until if manifest.time else None,
        )
        return Model(record, prefixed(INPUTS, inputs) | objective.state_dict())

    def _relational(self, summariser: Summariser, world: World) -> Relational:
        kinds = range(len(summariser.graph.manifest.tables) or 1)
        nothing = np.zeros(0, np.int64)
        forecasts = [futures(summariser, kind, nothing, nothing, 0).shape[1] for kind in kinds]
        with (
            keys.seeded(keys.subkey(self.seed, "weights")),
            warnings.catch_warnings(action="ignore"),
        ):  # of empty layers
            encoder = RelationalEncoder([summariser.width(kind) for kind in kinds], self.encoder.hidden, forecasts)
            return Relational(cast(RelationalConfig, self.options), cast(Encoder, encoder), world, self.schedule)

    def trainer(
        self, model: Model, graphs: Sequence[Graph], world: World, device: str = "cpu", weights: Sequence[float] = ()
    ) -> Trainer:
        (graph,) = graphs
        summariser = Summariser(graph, under(INPUTS, model.tensors))
        objective = self._relational(summariser, world)
        objective.load_state_dict({name: model.tensors[name] for name in objective.state_dict()})
        examples = {kind: self._examples(summariser, kind) for kind in trained_node_types(graph.manifest)}
        examples = {kind: one for kind, one in examples.items() if one.summaries.numel()}
        if not examples:
            raise InputError(f"{graph.store.location}: has no row with a column or a link to learn from by that time.")
        sampler = ExampleSampler(graph, graph.features, [1], torch.device(device), examples=examples)
        return Trainer(objective, [sampler], [1.0], self.seed)

    def _examples(self, summariser: Summariser, kind: int) -> Examples:
        count = cast(RelationalConfig, self.options).examples
        nodes, times = _moments(summariser, kind, self.until, count, self.seed)
        paths = np.zeros(summariser.width(kind), np.int64)
        numbers: dict[tuple, int] = {}
        for segment in summariser.segments(kind):
            paths[segment.columns] = numbers.setdefault(segment.path, len(numbers))
        following = _standardised(torch.from_numpy(futures(summariser, kind, nodes, times, self.until)))
        return Examples(torch.from_numpy(summariser.table(kind, nodes, times)), following, torch.from_numpy(paths))


def choose_spec(settings: PretrainSettings, graphs: Sequence[Graph]) -> PretrainSpec:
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
    """Refuse those that suit no kind of store. It reads no data."""
    if settings.options.keys() & RelationalConfig.model_fields.keys() and settings.method == "auto":
        RelationalSpec.for_store(given_settings(settings), settings.seed, 0)
    else:
        PretrainSpec.of(settings)


def blank_model(graph: Graph, seed: int, until: int | None = None) -> Model:
    """For the tuners that take no pretrained model. With `until`, it knows kinds and times, up to then."""
    if until is None:
        return PretrainSpec.resolve("dgi", {"steps": 0}, seed).untrained([graph])
    return RelationalSpec.for_store({"steps": 0}, seed, until).untrained([graph])
