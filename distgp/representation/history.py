"""The vectors of an item in a typed or timed graph, which summarise its history up to its own time.

Unlike other vectors, these are scaled for each task by itself, because their values drift with the task's times.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from typing import Literal, Self

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor

from distgp.formats.manifest import edge_types, trained_node_types
from distgp.io.tensors import Tensors
from distgp.nn.features import unit
from distgp.ops.standardising import fit_standardiser, standardised
from distgp.representation.context import ModelOnGraph
from distgp.representation.statistics import Suits, Vectors, centred_directions
from distgp.representation.summaries import NEAR_LINKS, Segment, Summary, step_discounts
from distgp.sampling.graph import Graph
from distgp.sampling.relational import Path, hops
from distgp.store.reader import NodeTypeIndex
from distgp.tasks.items import Items

#: Each family's weight before any label is seen.
PRIORS = {
    "summaries": 0.6,
    "own": 0.02,
    "activity": 0.04,
    "near": 0.2,
    "vectors": 0.5,
    "embedding": 0.04,
    "forecast": 0.25,
    "pair": 0.2,
    "trees": 0.7,
}
#: This is added to a column's variance, so that one that hardly varies stays small. A row's own numbers have 1.
MIN_VARIANCE = 0.1
#: Standardised columns are cut off here, because later times bring values that no labelled item had.
MAX_DEVIATIONS = 3.0


class Summaries:
    """The summaries of the histories of some items of one node type. Each path's are computed when first read."""

    def __init__(self, context: ModelOnGraph, node_type: int, items: Items) -> None:
        """Items without a time are summarised as of the store's latest."""
        self._context = context
        self._node_type = node_type
        self._items = items
        self._ends = items.ends
        latest = np.full(len(items), context.graph.manifest.latest)
        self._times = items.times - context.reads_before if items.is_timed else latest
        self._by_path: dict[Path, list[Summary]] = {}

    def __len__(self) -> int:
        return len(self._times)

    @property
    def size(self) -> int:
        """The number of values in all the summaries."""
        return self._ends.size * self._context.summariser.width(self._node_type)

    def _segment(self, segment: Segment) -> Tensor:
        """Return the [ends, items, width] columns of one segment. A node has one end, and a pair has two."""
        if (path := segment.path) not in self._by_path:
            along = self._context.summariser.along
            self._by_path[path] = [along(self._node_type, path, nodes, self._times) for nodes in self._ends]
        ends = [torch.from_numpy(getattr(summary, segment.part)) for summary in self._by_path[path]]
        return ends[0][None] if len(ends) == 1 else torch.stack(ends)

    def columns(self, segments: Sequence[Segment], with_pair: bool = False) -> Tensor:
        """Return the [items, width] columns of these segments, with a pair's ends side by side, and then `pair`."""
        parts = [end for segment in segments for end in self._segment(segment)]
        return torch.cat([*parts, self.pair] if with_pair else parts, 1)

    def with_time(self, segments: Sequence[Segment]) -> Tensor:
        """Return the columns of these segments, followed by the items' own times."""
        times = torch.from_numpy(self._times / self._context.summariser.age_unit).float()
        return torch.cat([self.columns(segments), times[:, None]], 1)

    def table(self, rows: np.ndarray | slice) -> Tensor:
        """Return all [ends, items, width] summaries of some of the items."""
        return torch.cat([self._segment(one)[:, rows] for one in self._context.summariser.segments(self._node_type)], 2)

    def repeated_with(self, rows: np.ndarray, table: Tensor) -> "Summaries":
        """Return the summaries of the items at these `rows`, but with the values in an [ends, rows, width] table."""
        items = Items(self._context.level, self._items.ids[rows], self._times[rows])
        changed = _GivenSummaries(self._context, self._node_type, items)
        changed.given = table
        if self._context.level == "edge":
            vars(changed)["pair"] = self.pair[rows]
        return changed

    @cached_property
    def _encoded(self) -> Tensor:
        return self._context.relational_encoder.of_type(self._node_type)(self.table(slice(None)))

    def embeddings(self) -> Tensor:
        """Return the encoder's [items, ends · hidden] output."""
        return torch.cat(list(self._encoded), 1)

    def forecasts(self) -> Tensor:
        """Return the encoder's [items, ends · forecasts] predictions of what follows."""
        return torch.cat(list(self._encoded @ self._context.relational_encoder.of_type(self._node_type).forecast.T), 1)

    @cached_property
    def pair(self) -> Tensor:
        """The counts and ages of each pair's own earlier links, and the log of the number of its common neighbours."""
        graph = self._context.graph
        columns = []
        neighbours = [csr_array((len(self._times), graph.nodes), dtype=np.float32)] * 2
        for step in edge_types(graph.manifest.relations):
            histories = [graph.history.up_to(nodes, self._times, step.number, NEAR_LINKS) for nodes in self._ends]
            own = histories[0].select(histories[0].src == self._ends[1][histories[0].owners()])
            columns.append(self._context.summariser.counts(step, own, self._times))
            for end, links in enumerate(histories):
                neighbours[end] = neighbours[end] + csr_array((links.weight, links.src, links.ptr), neighbours[0].shape)
        common = (neighbours[0] * neighbours[1] > 0).sum(1)
        return torch.from_numpy(np.column_stack([*columns, np.log1p(common)])).float()


class _GivenSummaries(Summaries):
    """Summaries whose values have been changed, to see how answers depend on them."""

    given: Tensor

    def _segment(self, segment: Segment) -> Tensor:
        return self.given[:, :, segment.columns]


@dataclass(frozen=True, eq=False, kw_only=True)
class SummarisedItems(Items):
    """Items that carry their summaries along, so that all views and all subsets of them share the work.

    Attributes:
        summaries: Those of the list that these items were taken from.
        positions: Where these items stand in that list.
    """

    summaries: Summaries
    positions: np.ndarray

    def __getitem__(self, rows: slice | np.ndarray | Tensor | list[int]) -> Self:
        rows = rows.numpy() if isinstance(rows, Tensor) else rows
        return replace(super().__getitem__(rows), positions=self.positions[rows])

    def table(self) -> Tensor:
        """Return the items' [ends, items, width] summaries."""
        return self.summaries.table(self.positions.copy())

    def repeated_with(self, table: Tensor) -> "SummarisedItems":
        """Return the items as many times over as an [ends, n, width] table needs, with that as their summaries."""
        items = self[np.arange(table.shape[1]) % len(self)]
        summaries = self.summaries.repeated_with(items.positions, table)
        return replace(items, summaries=summaries, positions=np.arange(len(items)))


def summarised(context: ModelOnGraph, node_type: int, items: Items) -> SummarisedItems:
    """Return items of one node type with their summaries. The tasks of a run share those of equal items."""
    if isinstance(items, SummarisedItems) and np.array_equal(items.positions, np.arange(len(items.summaries))):
        return items
    summaries = Summaries(context, node_type, items)
    if context.task_sizes and summaries.size <= context.summaries.maxsize:
        summaries = context.summaries.setdefault((node_type, items.packed().tobytes()), summaries)
    return SummarisedItems(items.level, items.ids, items.time, summaries=summaries, positions=np.arange(len(items)))


@dataclass(frozen=True)
class ColumnGroup:
    """Some columns of the summaries, which become `Vectors` once a task has scaled them.

    Attributes:
        name: The name of those vectors.
        prior: Their weight before any label is seen.
        read: Returns the [items, width] columns.
        form: Columns that each mean something are standardised one by one, and an embedding's are standardised
            together. Of vectors, only the direction counts.
        suits: The models that learn from them.
        factors: Multiply the first of the standardised columns.
    """

    name: str
    prior: float
    read: Callable[[Summaries], Tensor]
    form: Literal["columns", "embedding", "vectors"] = "columns"
    suits: Suits = "linear"
    factors: Tensor | None = None

    def fit_scaler(self, x: Tensor) -> Tensors:
        """Return what `scaled` needs to centre rows like these, and to make them about 1 long."""
        if self.form == "vectors":
            return {"mean": unit(x).mean(0)}
        scaler = column_scaler(x)
        if self.form == "embedding":
            scaler["scale"] = scaler["scale"].mean().expand(x.shape[1])
        factors = torch.ones_like(scaler["mean"])
        if self.factors is not None:
            factors[: len(self.factors)] = self.factors
        length = (scaled(scaler, x) * factors).square().sum(1).mean().sqrt()
        return scaler | {"factors": factors / length.clamp(min=1)}

    def vectors(self, scaler: Tensors, timed: bool, device: torch.device) -> Vectors:
        """Return the columns as one task scales them. Their `rows` take `SummarisedItems`."""
        table = cache(lambda summaries: scaled(scaler, self.read(summaries).to(device)))

        def rows(items: Items) -> Tensor:
            assert isinstance(items, SummarisedItems)
            return table(items.summaries)[torch.from_numpy(items.positions.copy())]

        # A discriminant needs a sample of unlabelled items, which a timed task does not have.
        knows_outcomes = timed and self.form == "embedding"
        return Vectors(
            self.name, self.prior, True, rows, self.suits, discriminates=not timed, knows_outcomes=knows_outcomes
        )


def column_scaler(x: Tensor) -> Tensors:
    """Return what `scaled` needs to standardise each column of rows like these."""
    mean, scale = fit_standardiser(x, added_variance=MIN_VARIANCE)
    return {"mean": mean, "scale": scale}


def scaled(scaler: Tensors, x: Tensor) -> Tensor:
    """Return the [items, width] rows as a scaler scales them. Several scalers may be stacked as [tasks, 1, width]."""
    if "scale" not in scaler:
        return centred_directions(x, scaler["mean"])
    x = standardised(x, scaler["mean"], scaler["scale"], MAX_DEVIATIONS)
    return x.mul_(scaler["factors"]) if "factors" in scaler else x


def column_groups(context: ModelOnGraph, node_type: int, regression: bool | None = None) -> list[ColumnGroup]:
    """Return the groups of columns that describe items of one node type, for one type of task or else for any."""
    segments = context.summariser.segments(node_type)
    is_pair = context.level == "edge"

    def of_segments(members: list[Segment], with_pair: bool = False) -> Callable[[Summaries], Tensor]:
        return partial(Summaries.columns, segments=members, with_pair=with_pair)

    groups = []
    if narrow := [segment for segment in segments if segment.part != "vectors"]:
        read = of_segments(narrow, is_pair)
        factors = step_discounts(narrow, 1 + is_pair)
        groups.append(ColumnGroup("summaries", PRIORS["summaries"], read, "columns", "screened ridge", factors))
        groups.append(ColumnGroup("trees", PRIORS["trees"], read, "columns", "screened trees", factors))
    own = [segment for segment in narrow if not hops(segment.path)]
    activity = [segment for segment in narrow if segment.part == "counts" and hops(segment.path) == 1]
    for name, members in (("own", own), ("activity", activity)):
        if members:
            groups.append(ColumnGroup(name, PRIORS[name], of_segments(members)))
    # These are the floor's columns. A value often follows a few of them and a trend. For classes, trees on them alone
    # find what screening passes over, such as an age that matters only at its extremes.
    near = [segment for segment in narrow if len(segment.path) <= 1]
    if near and regression is not False:
        groups.append(ColumnGroup("near", PRIORS["near"], partial(Summaries.with_time, segments=near)))
    if near and not regression and len(near) < len(narrow):
        groups.append(ColumnGroup("trees_near", PRIORS["trees"], of_segments(near, is_pair), suits="screened trees"))
    wide = [segment for segment in segments if segment.part == "vectors"]
    for segment in wide:
        name = f"vectors_{'-'.join(str(step.number) for step in segment.path)}"
        groups.append(ColumnGroup(name, PRIORS["vectors"] / len(wide), of_segments([segment]), "vectors"))
    if is_pair:
        groups.append(ColumnGroup("pair", PRIORS["pair"], of_segments([], with_pair=True)))
    if not (context.model.record.schedule["steps"] and node_type in trained_node_types(context.graph.manifest)):
        return groups
    if segments:
        groups.append(ColumnGroup("embedding", PRIORS["embedding"], Summaries.embeddings, "embedding"))
    if len(context.relational_encoder.of_type(node_type).forecast):
        suits: Suits = "screened ridge" if regression else "linear"  # A value mostly follows one forecast alone.
        groups.append(ColumnGroup("forecast", PRIORS["forecast"], Summaries.forecasts, "embedding", suits))
    return groups


def is_tabular(context: ModelOnGraph, node_type: int) -> bool:
    """Return whether a node type's paths lead to numbers, categories or dates, and it is no text or embedding."""
    tables = context.graph.manifest.tables
    segments = context.summariser.segments(node_type)
    if not tables or any(segment.part == "vectors" and not segment.path for segment in segments):
        return False
    met = {segment.path[-1].end if segment.path else node_type for segment in segments if segment.part == "attributes"}
    return any(tables[other].columns for other in met)


def node_type_of(graph: Graph, items: Items) -> int:
    """Return the node type of items that all have the same one. A graph without tables has only the type 0."""
    return int(NodeTypeIndex(graph.manifest).type_of(items.ends[0, :1])[0]) if graph.manifest.tables else 0
