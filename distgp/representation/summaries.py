"""History summaries: a node at a time as one row of numbers, made of what lay along each of its paths by then.

Where a step reaches many rows, the rows are counted, and their values are averaged with the weights exp(−age / scale).
A path of one hop does this at every time scale of its relation, and once more for the newest rows alone. A path of two
hops takes one middle scale, and reads fewer links.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Literal, NamedTuple, get_args

import numpy as np
import pandas as pd
import torch
from scipy.sparse import csr_array
from torch import Tensor

from distgp.formats.manifest import NO_TIME, EdgeType, NodeTable
from distgp.io.tensors import Tensors, under
from distgp.nn.encoder import RelationalEncoder
from distgp.representation.columns import RowInputs, RowMap, type_columns
from distgp.sampling.graph import Graph
from distgp.sampling.relational import Path, hops, paths_from
from distgp.store.feature_store import FeatureStore
from distgp.store.graph_store import split_by_cost
from distgp.store.history import History
from distgp.store.reader import NodeTypeIndex

#: The most links of a node that are read: on a path of one hop, and at each hop of a path of two.
NEAR_LINKS = 256
FAR_LINKS = (8, 16)
#: Without times, items share all that lies behind their first hop, so that more links cost little.
FAR_LINKS_WITHOUT_TIMES = (16, 128)
#: The most links that are read at once, and the most values in their rows.
LINKS_AT_ONCE = 1 << 21
VALUES_AT_ONCE = 1 << 23
#: The index of the time scale that serves vectors, and paths of two hops.
MIDDLE_SCALE = 2
#: As shares of the shortest scale: the unit in which ages are logged, and the scale that leaves only the newest rows.
AGE_UNIT = 1 / 8
NEWEST = 1 / 64
#: The age that stands for no link at all, as a multiple of the longest scale.
NEVER_LINKED = 4.0
#: A mean counts this many further rows of zeros, so that a mean of few rows stays near the expected value of zero.
UNSEEN_ROWS = 0.5
#: A path counts this much less for each step after its first, since far paths are many and mostly say little.
STEP_DISCOUNT = 0.5

Part = Literal["counts", "attributes", "vectors"]

#: What stands for a column's name where a summary tells how many rows a table has, and how recent they are.
ROWS = "(rows)"
#: The number of nodes whose summaries are held at once.
BLOCK = 4096


class Summary(NamedTuple):
    """What lies along one path, for each node. `counts` describes its last step, if that can reach many rows."""

    counts: np.ndarray
    attributes: np.ndarray
    vectors: np.ndarray


@dataclass(frozen=True)
class Segment:
    """The columns of a node type's summaries that hold one part of one path's `Summary`."""

    path: Path
    part: Part
    columns: slice

    @property
    def width(self) -> int:
        return self.columns.stop - self.columns.start


def step_discounts(segments: Sequence[Segment], ends: int = 1) -> Tensor:
    """Return how much each column counts beside the others. Every segment is repeated `ends` times, as for a pair."""
    discounts = [STEP_DISCOUNT ** max(len(segment.path) - 1, 0) for segment in segments]
    return torch.tensor(np.repeat(discounts, [ends * segment.width for segment in segments]), dtype=torch.float32)


class Summariser:
    """Computes the history summaries of a graph's nodes."""

    def __init__(self, graph: Graph, inputs: Tensors) -> None:
        """Set up the maps and time scales from `inputs`, the tensors that `fit_inputs` returns."""
        self.graph = graph
        manifest = graph.manifest
        self._row_maps = [RowMap(under(f"kind.{node_type}", inputs)) for node_type in range(len(manifest.tables) or 1)]
        self._relations = [RowMap(under(f"relation.{number}", inputs)) for number in range(len(manifest.relations))]
        self.scales = {int(number): scales.cpu().numpy() for number, scales in under("scales", inputs).items()}
        self.age_unit = AGE_UNIT * min((scales[0] for scales in self.scales.values()), default=np.inf)
        self._has_age = inputs["aged"].tolist()
        self._far_links = FAR_LINKS if manifest.time else FAR_LINKS_WITHOUT_TIMES
        self.segments = cache(self._segments)

    def _segments(self, node_type: int) -> list[Segment]:
        segments: list[Segment] = []
        nothing = np.zeros(0, np.int64)
        for path in paths_from(self.graph.manifest, node_type):
            for part, values in zip(get_args(Part), self.along(node_type, path, nothing, nothing), strict=True):
                start = segments[-1].columns.stop if segments else 0
                if values.shape[1]:
                    segments.append(Segment(path, part, slice(start, start + values.shape[1])))
        return segments

    def sources(self, node_type: int, segment: Segment) -> list[tuple[str, str]]:
        """Return the user's table and column that each of a segment's columns is made of."""
        manifest = self.graph.manifest
        path = segment.path
        end = path[-1].end if path else node_type
        table = manifest.tables[end] if manifest.tables else NodeTable(name="nodes")
        links = manifest.relations[path[-1].relation].name if path and manifest.tables else "edges"
        if segment.part == "counts":
            return [(table.name if manifest.tables else links, ROWS)] * segment.width
        stored = [column.name for column in type_columns(self.graph, end) for _ in range(column.width)]
        names = self._row_maps[end].sources(stored, table.key or "id")[segment.part]
        names += [ROWS] * (segment.part == "attributes" and self._has_age[end])
        found = [(table.name, name) for name in names]
        if path:
            values = ["weight"] * manifest.weighted + ["x"] * path[-1].width
            found += [(links, name) for name in self._relations[path[-1].relation].sources(values, "x")[segment.part]]
        return found * (segment.width // len(found))

    def width(self, node_type: int) -> int:
        return max((segment.columns.stop for segment in self.segments(node_type)), default=0)

    def table(self, node_type: int, nodes: np.ndarray, times: np.ndarray) -> np.ndarray:
        """Return the [nodes, width] summaries of nodes of one type, each at its own time."""
        table = np.zeros((len(nodes), self.width(node_type)), np.float32)
        segments = self.segments(node_type)
        for path in dict.fromkeys(segment.path for segment in segments):
            summary = self.along(node_type, path, nodes, times)
            for segment in (segment for segment in segments if segment.path == path):
                table[:, segment.columns] = getattr(summary, segment.part)
        return table

    def along(self, node_type: int, path: Path, nodes: np.ndarray, times: np.ndarray) -> Summary:
        """Return the summary of one path for these nodes, each at its own time."""
        return self._follow(node_type, path, 0, nodes, times)

    def mean_attributes(self, path: Path, links: History, times: np.ndarray) -> np.ndarray:
        """Return the unweighted mean of the attributes along a path of one hop, over these links of its first step."""
        return self._gather(path, 0, links, times, [np.inf]).attributes

    def own(self, node_type: int, nodes: np.ndarray, times: np.ndarray) -> RowInputs:
        """Return the nodes' own inputs. If their type has times, the last attribute is their age."""
        attributes, vectors = self._row_maps[node_type](
            self.graph.columns(node_type, nodes), self.graph.node_hashes[nodes], times
        )
        if self._has_age[node_type]:
            born = self.graph.node_times[nodes]
            ages = np.where(born == NO_TIME, -1, np.log1p((times - born).clip(min=0) / self.age_unit))
            attributes = np.column_stack([attributes, ages.astype(np.float32)])
        return RowInputs(attributes, vectors)

    def _mean_scales(self, path: Path) -> list[float]:
        """Return the time scales at which the path's hop averages attributes."""
        scales = next((self.scales.get(step.number) for step in path if not step.to_one), None)
        return [NEWEST * scales[0], *scales[1:]] if scales is not None and hops(path) == 1 else [np.inf]

    def _follow(self, node_type: int, path: Path, depth: int, nodes: np.ndarray, times: np.ndarray) -> Summary:
        """Return the summary of the path's steps from `depth` on, starting at these nodes."""
        if depth == len(path):
            return Summary(np.zeros((len(nodes), 0), np.float32), *self.own(node_type, nodes, times))
        step = path[depth]
        limit = NEAR_LINKS if hops(path) == 1 else self._far_links[min(hops(path[:depth]), 1)]
        limit = 1 if step.to_one else limit
        width = sum(self._row_maps[path[-1].end].widths) + self.graph.manifest.link_width + len(Summary._fields)
        pieces = []
        for start in range(0, max(len(nodes), 1), LINKS_AT_ONCE // limit):
            rows = slice(start, start + LINKS_AT_ONCE // limit)
            links = self.graph.history.up_to(nodes[rows], times[rows], step.number, limit)
            costs = torch.from_numpy(np.diff(links.ptr) * width)
            for part in list(split_by_cost(costs, VALUES_AT_ONCE)) or [slice(0, 0)]:
                pieces.append(self._gather(path, depth, links.of_nodes(part), times[rows][part]))
        return pieces[0] if len(pieces) == 1 else Summary(*map(np.concatenate, zip(*pieces, strict=True)))

    def _gather(
        self, path: Path, depth: int, links: History, times: np.ndarray, each_scale: list[float] | None = None
    ) -> Summary:
        """Return the summary of the path's steps from `depth` on, given the `links` of that step."""
        step = path[depth]
        owners = links.owners()
        moments, numbers = pd.factorize(times)
        index, distinct = pd.factorize(moments[owners] * self.graph.nodes + links.src)
        below = self._follow(
            step.end, path, depth + 1, distinct % self.graph.nodes, numbers[distinct // self.graph.nodes]
        )

        scales = None if step.to_one else self.scales.get(step.number)
        middle = np.inf if scales is None else scales[MIDDLE_SCALE]
        behind_newest = (links.time[links.ptr[owners]] - links.time).astype(np.float32)

        unseen = 0 if step.to_one or each_scale else UNSEEN_ROWS

        @cache
        def weights(scale: float) -> np.ndarray:
            raw = links.weight * np.exp(behind_newest / np.float32(-scale))
            return raw / (np.bincount(owners, raw, len(times)).astype(np.float32) + unseen)[owners]

        def mean(values: np.ndarray, rows: np.ndarray, scale: float) -> np.ndarray:
            if not values.shape[1]:
                return np.zeros((len(times), 0), np.float32)
            return csr_array((weights(scale), rows, links.ptr), (len(times), len(values))) @ values

        if each_scale is None:
            each_scale = self._mean_scales(path) if hops(path) == 1 and not step.to_one else [middle]
        attributes = [(below.attributes, index)]
        vectors = [(below.vectors, index)]
        counts = mean(below.counts, index, middle)
        if depth + 1 == len(path):
            on_links = self._relations[step.relation](links.values, links.src, links.time)
            attributes.append((on_links.attributes, np.arange(len(index))))
            vectors.append((on_links.vectors, np.arange(len(index))))
            if not step.to_one:
                counts = self.counts(step, links, times)
        return Summary(
            counts,
            np.hstack([mean(*values, scale) for scale in each_scale for values in attributes]),
            np.hstack([mean(*values, middle) for values in vectors]),
        )

    def counts(self, step: EdgeType, links: History, times: np.ndarray) -> np.ndarray:
        """Return the log of each node's number of links.

        With times, the logs of the newest link's age, the oldest link's age and the decayed counts follow.
        """
        columns = [links.degree]
        if (scales := self.scales.get(step.number)) is not None:
            owners = links.owners()
            ages = (times[owners] - links.time).astype(np.float64)
            longest = NEVER_LINKED * scales[-1]
            ends = np.r_[np.where(links.time == NO_TIME, longest, ages), longest] / (AGE_UNIT * scales[0])
            is_linked = np.diff(links.ptr) > 0
            columns.append(ends[np.where(is_linked, links.ptr[:-1], -1)])
            columns.append(ends[links.ptr[1:] - 1] * is_linked)
            columns += [np.bincount(owners, links.weight * np.exp(-ages / scale), len(times)) for scale in scales]
        return np.log1p(np.stack(columns, 1, dtype=np.float32))


class LatestEmbeddings(FeatureStore):
    """Every node's embedding at the store's latest time, computed when it is asked for."""

    def __init__(self, summariser: Summariser, encoder: RelationalEncoder, model: str) -> None:
        super().__init__(summariser.graph.fingerprint_of(["latest embeddings", model]), encoder.width)
        self._summariser = summariser
        self._encoder = encoder

    def take(self, ids: Tensor) -> Tensor:
        manifest = self._summariser.graph.manifest
        nodes = ids.cpu().numpy()
        node_types = NodeTypeIndex(manifest).type_of(nodes)
        z = torch.empty(len(nodes), self.width)
        for node_type in np.unique(node_types).tolist():
            for rows in torch.from_numpy(np.flatnonzero(node_types == node_type)).split(BLOCK):
                table = self._summariser.table(node_type, nodes[rows.numpy()], np.full(len(rows), manifest.latest))
                z[rows] = self._encoder.of_type(node_type)(torch.from_numpy(table))
        return z.to(ids.device)
