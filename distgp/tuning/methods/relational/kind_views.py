"""The plain graph's views, for one kind of a typed graph. They know no time.

A node's *peers* are those of its own kind that its paths lead back to, such as a paper's co-authored papers. They take
the place of its neighbours: only their columns are propagated, over as many more steps as the way to them is longer.
"""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from distgp.io.tensors import fingerprint
from distgp.nn.smoothness import shared_directions, trust_in_peers
from distgp.ops.derived import MappedRows
from distgp.ops.pagerank import PropagatedRows
from distgp.representation.summaries import Summariser
from distgp.sampling.relational import hops, paths_from
from distgp.store.feature_store import FeatureStore
from distgp.store.reader import NodeTypeIndex
from distgp.tuning.methods.auto.views.base import View
from distgp.tuning.methods.auto.views.nodes import FAR, NEAR, NodeViews
from distgp.tuning.methods.auto.views.survey import Survey

#: A walk to a peer goes on along so many links at each hop, drawn from so many.
BRANCHES, CHOICES = 2, 64


class _KindRows(FeatureStore):
    """The inputs of one kind's nodes, and zero for all others."""

    def __init__(self, summariser: Summariser, kind: int, model: str) -> None:
        self._summariser = summariser
        self._kind = kind
        width = self._inputs(np.zeros(0, np.int64)).shape[1]
        super().__init__(summariser.graph.fingerprint_of(["kind rows", model, kind]), width)

    def _inputs(self, nodes: np.ndarray) -> np.ndarray:
        times = np.full(len(nodes), self._summariser.graph.manifest.latest)
        attributes, vectors = self._summariser.own(self._kind, nodes, times)
        return vectors if vectors.shape[1] else attributes

    def take(self, ids: Tensor) -> Tensor:
        nodes = ids.numpy()
        is_own = NodeTypeIndex(self._summariser.graph.manifest).type_of(nodes) == self._kind
        rows = np.zeros((len(nodes), self.width), np.float32)
        rows[is_own] = self._inputs(nodes[is_own])
        return torch.from_numpy(rows)


class KindViews(NodeViews):
    def __init__(self, survey: Survey, kind: int) -> None:
        """The survey's sample is of this kind."""
        super().__init__(survey)
        paths = paths_from(self.graph.manifest, kind)
        self._ways_back = [path for path in paths if hops(path) and path[-1].end == kind]
        self._rows = _KindRows(self.context.summariser, kind, self.context.model.record.fingerprint)
        self.has_features = bool(self._rows.width)
        stretch = min(map(len, self._ways_back), default=1)
        self.far = (FAR[0] * stretch, FAR[1] / stretch)
        self.near = (NEAR[0] * stretch, NEAR[1] / stretch)

    @cached_property
    def _peers(self) -> tuple[Tensor, Tensor]:
        """The inputs of some nodes, and of a peer of each."""
        sample = self.survey.sample.numpy()
        rng = np.random.default_rng(0)
        pairs = [np.zeros((0, 2), np.int64)]
        for path in self._ways_back:
            starts = ends = sample
            for step in path:
                links = self.graph.history.up_to(
                    ends, np.full(len(ends), self.graph.manifest.latest), step.number, CHOICES
                )
                walks = np.flatnonzero(links.degree).repeat(1 if step.to_one else BRANCHES)
                starts = starts[walks]
                ends = links.src[rng.integers(links.ptr[walks], links.ptr[walks + 1])]
            pairs.append(np.stack([starts, ends], 1)[starts != ends])
        own, peers = torch.from_numpy(np.concatenate(pairs)).T
        return self._rows.take(own), self._rows.take(peers)

    @cached_property
    def _trust_in_neighbours(self) -> float:
        return float(self.survey.fitted("trust", lambda: trust_in_peers(*self._peers)))

    def _features(self) -> list[View]:
        if not (self.has_features and self._ways_back):
            return []
        shared = self.survey.fitted("shared", lambda: shared_directions(*self._peers)).cpu()
        recipe = ["shared directions", fingerprint({"shared": shared})]
        filtered = MappedRows(self.graph, recipe, self._rows.width, lambda rows: rows @ shared, self._rows)
        prior = self._prior("neighbourhood") + self._prior("embedding")
        return [
            self.view("neighbourhood", 0.7 * prior, PropagatedRows(self.graph, filtered, *self.far)),
            self.view("neighbourhood_near", 0.3 * prior, PropagatedRows(self.graph, filtered, *self.near)),
        ]
