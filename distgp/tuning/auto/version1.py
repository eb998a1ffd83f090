"""Predict with the `auto` prompts of format version 1. Nothing here may change, or their answers would.

An item's vector is the concatenation of several views.
With view weights w, prototypes P and the task's labelled items s_j,

    score(z) = cos_w(z, P) + Σ_j α_j (1 + Σ_v w_v k_v(z, s_j)) + bias
"""

from collections.abc import Callable, Sequence
from functools import cached_property

import torch
from torch import Tensor

from distgp.io.tensors import Tensors, fingerprint, under
from distgp.nn.features import ROUNDING, FeatureMap, deviation, signed_log, unit
from distgp.ops.derived import MappedRows
from distgp.ops.pagerank import PropagatedRows
from distgp.representation.graphs import graph_summaries
from distgp.store.feature_store import FeatureStore
from distgp.tasks.task import Task
from distgp.tuning.auto.tuner import AutoConfig
from distgp.tuning.base import Prompt, Tuner, probabilities, stack

#: The steps and the restart probability of personalised PageRank.
PROPAGATION = (10, 0.1)
#: Rows of at most this many columns keep their length.
NARROW = 16
#: The most kernel values that are held at once.
KERNEL_VALUES = 1 << 21


class AutoVersion1(Tuner[AutoConfig]):
    Config = AutoConfig

    def fit(self, tasks: Sequence[Task]) -> list[Prompt]:
        raise TypeError("prompts of format version 1 are read, but no longer made")

    def prepare(self) -> list[str]:
        self._views(torch.zeros((1, 2) if self.context.level == "edge" else 1, dtype=torch.long))
        return []

    def predict(self, prompts: Sequence[Tensors], items: Tensor) -> Tensor:
        weights, centres, prototypes = (stack(prompts, name) for name in ("weights", "centres", "prototypes"))
        bias = stack(prompts, "bias")[:, None]
        coefficients = bias.new_zeros(*centres.shape[:2], bias.shape[2])
        for padded, prompt in zip(coefficients, prompts, strict=True):
            padded[: len(prompt["centres"]), : len(prompt["bias"])] = prompt["coefficients"]
        # The kernels of a graph's counts and composition are exp(−‖a − b‖₁), and all others exp(−‖a − b‖²/2).
        manhattan = (0, 2) if self.context.level == "graph" else ()
        blocks = []
        for block in items.split(max(1, KERNEL_VALUES // centres.shape[:2].numel())):
            views = self._views(block)
            kernel = centres.new_ones(len(prompts), len(block), centres.shape[1])
            widths = [view.shape[1] for view in views]
            for index, (view, own) in enumerate(zip(views, centres.split(widths, 2), strict=True)):
                gaps = (
                    torch.cdist(view[None], own, p=1) if index in manhattan else torch.cdist(view[None], own) ** 2 / 2
                )
                kernel += weights[:, index, None, None] * torch.exp(-gaps)
            directions = torch.cat([unit(view) for view in views], 1)
            blocks.append(directions @ prototypes.mT + kernel @ coefficients + bias)
        scores = torch.cat(blocks, 1)
        return scores if scores.shape[2] == 1 else probabilities(scores.mT, [len(one["bias"]) for one in prompts])

    def _views(self, items: Tensor) -> list[Tensor]:
        return {"node": self._of_nodes, "edge": self._of_pairs, "graph": self._of_graphs}[self.context.level](items)

    def _standardised(self, name: str, values: Tensor) -> Tensor:
        centre, scale = self.state[name]
        return (values - centre) * scale

    def _centring(self, name: str, rows: FeatureStore) -> Callable[[Tensor], Tensor]:
        if rows.width > NARROW:
            return lambda z: unit(deviation(unit(z), self.state[name]))
        mean, variance = self.state[name]
        return lambda z: deviation(z, mean) / float(variance.sum().sqrt().clamp(min=1e-6))

    @cached_property
    def _node_arrays(self) -> dict[str, FeatureStore]:
        context = self.context
        graph = context.graph
        record = context.model.record
        if record.inputs == "scaled" and record.width_in <= 512:
            x = context.sampler.x
        else:
            x = FeatureMap({name: tensor.cpu() for name, tensor in under("features", self.state).items()}).rows(
                graph, context.keep
            )

        def smoothed(name: str, rows: FeatureStore, function: Callable[[Tensor], Tensor]) -> FeatureStore:
            recipe = ["auto", ROUNDING, fingerprint({name: self.state[name]})]
            return context.keep(
                PropagatedRows(graph, MappedRows(graph, recipe, rows.width, function, rows), *PROPAGATION)
            )

        h = context.embeddings
        return {
            "own": x,
            "neighbourhood": smoothed("shared", x, lambda rows: rows @ self.state["shared"].to(rows.device)),
            "embedding": smoothed("embedded", h, self._centring("embedded", h)),
        }

    def _of_nodes(self, nodes: Tensor) -> list[Tensor]:
        nodes = nodes.to(self.context.graph.device)
        return [
            self._centring(name, rows)(rows.take(nodes).to(self.device)) for name, rows in self._node_arrays.items()
        ]

    def _of_pairs(self, pairs: Tensor) -> list[Tensor]:
        graph = self.context.graph
        ends = [view.unflatten(0, pairs.shape) for view in self._of_nodes(pairs.flatten())]
        gaps = [view.diff(dim=1).norm(dim=2) for view in ends]
        degrees = graph.topology.degree[pairs.to(graph.device)].to(self.device).log1p()
        if self.state["ordered"]:
            views = [view.flatten(1) / 2**0.5 for view in ends]
        else:
            views = [view.mean(1) for view in ends]
            degrees = degrees.sort(1).values
        return [*views, self._standardised("affinity", torch.cat([*gaps, degrees], 1))]

    def _of_graphs(self, graphs: Tensor) -> list[Tensor]:
        context = self.context
        h = context.embeddings
        parts = MappedRows(context.graph, "signs apart", 2 * h.width, lambda z: torch.cat([z, -z], 1).relu(), h)
        return [
            self._standardised("counts", graph_summaries(context.graph, graphs).to(self.device)),
            self._standardised("embedding", signed_log(context.vectors(parts, graphs))),
            self._standardised("composition", context.vectors(context.sampler.x, graphs, "mean")),
        ]
