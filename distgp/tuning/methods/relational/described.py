"""Some items of one kind, with the columns that describe each at its own time. Columns are computed when first read."""

from functools import cached_property

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor

from distgp.formats.manifest import Level, edge_types
from distgp.nn.encoder import RelationalEncoder
from distgp.representation.summaries import NEAR_LINKS, Segment, Summariser, Summary
from distgp.sampling.relational import Path
from distgp.tasks.times import has_times


class Described:
    def __init__(self, summariser: Summariser, encoder: RelationalEncoder, level: Level, kind: int, items: Tensor):
        """Items without a time are as of the store's latest."""
        self.summariser = summariser
        self.kind = kind
        self.items = items
        self._encoder = encoder
        self._level = level
        rows = items.numpy()
        self.is_timed = has_times(rows, level)
        self.times = rows[:, -1] if self.is_timed else np.full(len(rows), summariser.graph.manifest.latest)
        #: [ends, items]: a node has one end, and a pair two.
        self.ends = (rows[:, :-1] if self.is_timed else rows).reshape(len(rows), 1 + (level == "edge")).T
        self._summaries: dict[Path, list[Summary]] = {}

    def __len__(self) -> int:
        return len(self.items)

    def followed_by(self, others: "Described") -> "Described":
        """Both, without computing the others' summaries again."""
        joined = Described(
            self.summariser, self._encoder, self._level, self.kind, torch.cat([self.items, others.items])
        )
        for path in {segment.path for segment in self.summariser.segments(self.kind)}:
            pairs = zip(self._along(path), others._along(path), strict=True)
            joined._summaries[path] = [Summary(*map(np.concatenate, zip(*pair, strict=True))) for pair in pairs]
        return joined

    def _along(self, path: Path) -> list[Summary]:
        """For each end."""
        if path not in self._summaries:
            self._summaries[path] = [self.summariser.along(self.kind, path, nodes, self.times) for nodes in self.ends]
        return self._summaries[path]

    def segment(self, segment: Segment) -> Tensor:
        """[ends, items, width]."""
        ends = [torch.from_numpy(getattr(summary, segment.part)) for summary in self._along(segment.path)]
        return ends[0][None] if len(ends) == 1 else torch.stack(ends)

    def columns(self, segments: list[Segment]) -> Tensor:
        """[items, width], with a pair's ends side by side."""
        return torch.cat([end for segment in segments for end in self.segment(segment)], 1)

    @cached_property
    def _encoded(self) -> Tensor:
        table = torch.cat([self.segment(segment) for segment in self.summariser.segments(self.kind)], 2)
        return self._encoder.of_type(self.kind)(table)

    def embeddings(self) -> Tensor:
        return torch.cat(list(self._encoded), 1)

    def forecasts(self) -> Tensor:
        return torch.cat(list(self._encoded @ self._encoder.of_type(self.kind).forecast.T), 1)

    @cached_property
    def between(self) -> Tensor:
        """Of a pair: the counts and ages of its own earlier links, and the log of its common neighbours."""
        summariser = self.summariser
        graph = summariser.graph
        columns = []
        neighbours = [csr_array((len(self), graph.nodes), dtype=np.float32)] * 2
        for step in edge_types(graph.manifest.relations):
            histories = [graph.history.up_to(nodes, self.times, step.number, NEAR_LINKS) for nodes in self.ends]
            own = histories[0].select(histories[0].src == self.ends[1][histories[0].owners()])
            columns.append(summariser.counts(step, own, self.times))
            for end, links in enumerate(histories):
                neighbours[end] = neighbours[end] + csr_array((links.weight, links.src, links.ptr), neighbours[0].shape)
        common = (neighbours[0] * neighbours[1] > 0).sum(1)
        return torch.from_numpy(np.column_stack([*columns, np.log1p(common)])).float()
