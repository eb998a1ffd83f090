"""How `auto` sees nodes, pairs and graphs: a few views of each, fitted to the graph without labels."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from distgp.io.tensors import Tensors, fingerprint, prefixed, under
from distgp.nn.features import DEFAULT_WIDTH, ROUNDING, FeatureMap, deviation, fit_feature_map, signed_log, unit
from distgp.nn.inference import map_rows, propagate
from distgp.sampling import keys
from distgp.sampling.negatives import draw_linked
from distgp.store.feature_store import FeatureStore
from distgp.tuning.base import TunerContext
from distgp.tuning.methods.auto.kernel_ridge import PrototypeKernelRidge, View
from distgp.tuning.methods.auto.smoothness import homophily, shared_directions
from distgp.tuning.methods.floor import RESTART, graph_summaries

#: Statistics come from at most this many nodes or graphs.
SAMPLE = 8192
PROPAGATION = 10
#: Where `homophily` is this, a node's own features and its neighbourhood are equally likely to be the better view.
UNDECIDED = 0.3
#: Rows of at most this many columns keep their length, which carries too much of their meaning to be dropped.
NARROW = 16


class Featurizer(ABC):
    """Turns items into vectors for its `learner`. What is missing from `state` is fitted and added to it."""

    learner: PrototypeKernelRidge
    #: Whether unlabelled items resemble those that a task will be asked about.
    TRANSDUCTIVE = True

    def __init__(self, context: TunerContext, state: Tensors) -> None:
        self.context, self.graph, self.state = context, context.graph, state

    @abstractmethod
    def vectors(self, items: Tensor) -> Tensor:
        """[items, width] on the context's device: all views side by side."""

    @abstractmethod
    def sample(self, count: int) -> Tensor:
        """At most `count` items in random order, the same on every call."""

    def notes(self) -> list[str]:
        return []

    def _some(self, population: int, count: int) -> Tensor:
        chosen = np.random.default_rng(keys.subkey("auto")).choice(population, min(count, population), replace=False)
        return torch.from_numpy(chosen).to(self.graph.device)

    def _fitted(self, name: str, fit: Callable[[], Tensor]) -> Tensor:
        if name not in self.state:
            self.state[name] = fit().to(self.context.device)
        return self.state[name]

    def _standardised(self, name: str, values: Callable[[Tensor], Tensor], power: float) -> Callable[[Tensor], Tensor]:
        """`values` with standardised columns, scaled so that two items are typically 1 (L1) or √2 (L2) apart."""

        def fit() -> Tensor:
            rows = values(self.sample(SAMPLE))
            centre, spread = rows.mean(0), rows.std(0, correction=0)
            scale = torch.where(spread > 1e-5, 1 / spread, 0)
            gaps = ((rows - rows.roll(1, 0)) * scale).abs().pow(power).sum(1).mean() / power
            return torch.stack([centre, scale / gaps.clamp(min=1e-6) ** (1 / power)])

        centre, scale = self._fitted(name, fit)
        return lambda items: (values(items) - centre) * scale

    def _learner(
        self, views: list[View], mixes: list[list[float]], prior: list[float], **settings: Any
    ) -> PrototypeKernelRidge:
        device = self.context.device
        return PrototypeKernelRidge(
            tuple(views), torch.tensor(mixes, device=device), torch.tensor(prior, device=device), **settings
        )


class NodeFeaturizer(Featurizer):
    """A node's own features; those and its embedding, each after personalised PageRank."""

    def __init__(self, context: TunerContext, state: Tensors) -> None:
        super().__init__(context, state)
        x = self._features()
        if "homophily" not in state:
            nodes = self.sample(SAMPLE)
            found = self.graph.topology.neighbours(nodes, 4, keys.subkey("auto"))
            found = found.select(found.col != nodes[found.rows()])
            rows, linked = x.take(nodes), x.take(found.col)
            centred = self._centring("own", x)
            state["homophily"] = homophily(centred(rows), found.rows(), centred(linked)).to(context.device)
            state["shared"] = shared_directions(rows[found.rows()], linked).to(context.device)
        shared, h = state["shared"], context.embeddings
        filtered = self._mapped("shared", x, lambda rows: rows @ shared.to(rows.device))
        embedded = self._mapped("embedded", h, self._centring("embedded", h))
        arrays = {"own": x, "neighbourhood": self._smoothed(filtered), "embedding": self._smoothed(embedded)}
        self._arrays = [(rows, self._centring(name, rows)) for name, rows in arrays.items()]
        lean = float(((state["homophily"] - UNDECIDED) / 0.04).clamp(-3, 3))
        self.learner = self._learner(
            [View(name, rows.width) for name, rows in arrays.items()],
            [[1.0, 0.0, 0.0], [0.6, 0.1, 0.3], [0.0, 0.6, 0.4], [0.0, 0.1, 0.9]],
            [-lean, -1.0, lean, lean - 2],
            trust=2.0,
            penalty=0.2,
            sharpness=8.0,
            confidence=4.0,
            shares=True,
        )

    def _features(self) -> FeatureStore:
        """The model's inputs, unless they are unscaled or too wide for a covariance matrix."""
        record = self.context.model.record
        if record.inputs == "scaled" and record.width_in <= 4 * DEFAULT_WIDTH:
            return self.context.sampler.x
        if "homophily" not in self.state:
            width = DEFAULT_WIDTH if self.graph.features.width > DEFAULT_WIDTH else None
            self.state |= prefixed("features", fit_feature_map([self.graph], width).tensors)
        return FeatureMap({name: t.cpu() for name, t in under("features", self.state).items()}).rows(self.graph)

    def _centring(self, name: str, rows: FeatureStore) -> Callable[[Tensor], Tensor]:
        """Normalise, centre and normalise; narrow rows are centred and brought to a typical length of 1."""
        if rows.width > NARROW:
            mean = self._fitted(name, lambda: unit(rows.take(self.sample(SAMPLE))).mean(0))
            return lambda z: unit(deviation(unit(z), mean))
        mean, variance = self._fitted(
            name, lambda: torch.stack(torch.var_mean(rows.take(self.sample(SAMPLE)), 0, correction=0)[::-1])
        )
        return lambda z: deviation(z, mean) / float(variance.sum().sqrt().clamp(min=1e-6))

    def _mapped(self, name: str, rows: FeatureStore, function: Callable[[Tensor], Tensor]) -> FeatureStore:
        recipe = ["auto", ROUNDING, fingerprint({name: self.state[name]})]
        return map_rows(self.graph, recipe, rows.width, function, rows)

    def _smoothed(self, rows: FeatureStore) -> FeatureStore:
        return propagate(self.graph, rows, PROPAGATION, RESTART)

    def vectors(self, items: Tensor) -> Tensor:
        nodes = items.to(self.graph.device)
        return torch.cat([centred(rows.take(nodes).to(self.context.device)) for rows, centred in self._arrays], 1)

    def sample(self, count: int) -> Tensor:
        return self._some(self.graph.nodes, count)

    def notes(self) -> list[str]:
        share = float(self.state["homophily"])
        start = "the neighbourhood" if share > UNDECIDED else "each node's own features"
        return [f"Linked nodes share {share:.0%} of the features' signal, so auto starts from {start}."]


class PairFeaturizer(Featurizer):
    """Both ends' views, averaged or, in a directed graph, side by side; and how alike and how linked the ends are."""

    TRANSDUCTIVE = False

    def __init__(self, context: TunerContext, state: Tensors) -> None:
        super().__init__(context, state)
        self._nodes = NodeFeaturizer(context, state)
        self._ordered = bool(self._fitted("ordered", lambda: torch.tensor(self.graph.manifest.directed)))
        ends = self._nodes.learner
        self._widths = [view.width for view in ends.views]
        self._affinity = self._standardised("affinity", self._likeness, 2)
        views = [View(view.name, view.width * (1 + self._ordered)) for view in ends.views]
        self.learner = self._learner(
            [*views, View("affinity", len(views) + 2)],
            [[*(weight * (1 - part) for weight in mix), part] for part in (0.1, 0.9) for mix in ends.mixes.tolist()],
            [prior - doubt for doubt in (0, 2) for prior in ends.prior.tolist()],
            trust=1.0,
            penalty=ends.penalty,
            sharpness=ends.sharpness,
            confidence=3.0,
        )

    def _ends(self, pairs: Tensor) -> tuple[Tensor, ...]:
        """For each view, [pairs, 2, width]."""
        return self._nodes.vectors(pairs.flatten()).unflatten(0, pairs.shape).split(self._widths, 2)

    def _likeness(self, pairs: Tensor) -> Tensor:
        degrees = self.graph.topology.degree[pairs.to(self.graph.device)].to(self.context.device).log1p()
        gaps = [(view[:, 0] - view[:, 1]).norm(dim=1, keepdim=True) for view in self._ends(pairs)]
        return torch.cat([*gaps, degrees if self._ordered else degrees.sort(1).values], 1)

    def vectors(self, items: Tensor) -> Tensor:
        ends = [view.flatten(1) / 2**0.5 if self._ordered else view.mean(1) for view in self._ends(items)]
        return torch.cat([*ends, self._affinity(items)], 1)

    def sample(self, count: int) -> Tensor:
        """Edges and random pairs in turn."""
        nodes = self._nodes.sample(count)
        linked = draw_linked(self.graph, nodes, keys.subkey("auto"))
        wanted = (linked >= 0) & (torch.arange(len(nodes), device=nodes.device) % 2 == 0)
        return torch.stack([torch.where(wanted, linked, nodes.roll(1)), nodes], 1)

    def notes(self) -> list[str]:
        return self._nodes.notes()


class GraphFeaturizer(Featurizer):
    """The floor's counts; the log sums of the embeddings' positive and negative parts; the mean input features."""

    def __init__(self, context: TunerContext, state: Tensors) -> None:
        super().__init__(context, state)
        h, x = context.embeddings, context.sampler.x
        parts = map_rows(self.graph, "signs apart", 2 * h.width, lambda z: torch.cat([z, -z], 1).relu(), h)
        self._views = (
            self._standardised("counts", lambda graphs: graph_summaries(self.graph, graphs).to(context.device), 1),
            self._standardised("embedding", lambda graphs: signed_log(context.vectors(parts, graphs)), 2),
            self._standardised("composition", lambda graphs: context.vectors(x, graphs, "mean"), 1),
        )
        self.learner = self._learner(
            [
                View("counts", state["counts"].shape[1], manhattan=True),
                View("embedding", parts.width, prototypes=False),
                View("composition", x.width, manhattan=True, prototypes=False),
            ],
            [[0.35, 0.4, 0.25], [0.8, 0.1, 0.1], [0.1, 0.8, 0.1], [0.1, 0.1, 0.8]],
            [0.0, -2.0, -2.0, -2.0],
            trust=0.3,
            penalty=0.8,
            sharpness=15.0,
            confidence=1.9,
        )

    def vectors(self, items: Tensor) -> Tensor:
        return torch.cat([view(items) for view in self._views], 1)

    def sample(self, count: int) -> Tensor:
        return self._some(self.graph.graphs, count)
