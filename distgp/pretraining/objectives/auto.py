"""The default pretraining: a node's own features must find the neighbourhood of a node that it is linked to."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor
from torch.nn.functional import cross_entropy

from distgp.nn.features import unit
from distgp.pretraining.objectives.base import CHANCE, Draw, Objective, ObjectiveConfig, items_of, keys_of
from distgp.sampling import keys
from distgp.sampling.batches import TreeBatch, to_device
from distgp.sampling.graph import Graph
from distgp.sampling.sampler import Sampler, draw_linked
from distgp.sampling.trees import EdgeFilter


class AutoConfig(ObjectiveConfig):
    temperature: PositiveFloat = 0.7
    #: The number of steps from a root to its partner. With 0, the partner is a second view of the root.
    walk: int = Field(1, ge=0, le=64)
    #: The shares of edges and of feature columns that each view loses.
    drop_edges: float = Field(0.5, ge=0, lt=1)
    mask_features: float = Field(0.3, ge=0, lt=1)
    #: Whether a root is encoded without its neighbours. Otherwise the two views overlap, and can be matched by that.
    root_alone: bool = True
    #: The number of roots that are contrasted with each other; by default the whole batch. Workers that hold whole
    #: groups exchange only their gradients.
    group_size: PositiveInt | None = None


class AutoBatch(NamedTuple):
    roots: Tensor | TreeBatch
    ends: TreeBatch
    #: The number of all workers' roots together.
    size: int


class Auto(Objective[AutoConfig]):
    """Each root must pick the end of its own walk from those of the whole batch, and each end its root.

    With M_ij = cos(f(root i), f(end j)) / τ, the loss is the mean of CE(M, diagonal) and CE(Mᵀ, diagonal). There is no
    projection head, so it shapes the very cosines that tuning reads. Collections are treated as one large graph.
    """

    Config = AutoConfig
    FIXED_SHAPES = True
    DEFAULTS = {"activation": "elu", "batch_size": 256, "lr": 2e-3, "steps": 300}
    PRESETS = {"walks": {"root_alone": False, "walk": 3, "mask_features": 0.6, "temperature": 0.5, "steps": 300}}

    @classmethod
    def defaults_for(cls, graphs: list[Graph]) -> dict[str, Any]:
        """Skip training on whole graphs and on nodes without features, where it adds nothing to the default tuner."""
        is_useful = any(not graph.graphs and graph.manifest.node_features.origin != "degree" for graph in graphs)
        return {} if is_useful else {"steps": 0}

    @classmethod
    def with_grown_batch(cls, config: AutoConfig, batch_size: int) -> AutoConfig:
        return config.model_copy(update={"group_size": config.group_size or batch_size})

    def sample(self, sampler: Sampler, draw: Draw) -> AutoBatch:
        graph = sampler.graph
        roots = ends = draw.items(graph.nodes, graph.device)
        for step in range(self.config.walk):
            ends = walked(graph, ends, draw.key(f"walk {step}"))

        def view(nodes: Tensor, key: int) -> TreeBatch:
            trees = sampler.trees(nodes, key, self._dropping(key), compact=True)
            return trees.with_features(trees.x * to_device(self._mask(sampler, key), sampler.device))

        if self.config.root_alone:
            root_view = sampler.rows(roots) * to_device(self._mask(sampler, draw.key("roots")), sampler.device)
        else:
            root_view = view(roots, draw.key("roots"))
        return AutoBatch(root_view, view(ends, draw.key("ends")), min(draw.batch_size, graph.nodes))

    def sample_steps(self, sampler: Sampler, draws: Sequence[Draw]) -> Iterator[AutoBatch]:
        graph = sampler.graph
        roots = ends = items_of(draws, graph.nodes, graph.device)
        for step in range(self.config.walk):
            ends = walked(graph, ends, keys_of(draws, f"walk {step}"))

        def masks(purpose: str) -> Tensor:
            return to_device(torch.stack([self._mask(sampler, draw.key(purpose)) for draw in draws]), sampler.device)

        def views(nodes: Tensor, purpose: str) -> Iterator[TreeBatch]:
            key = keys_of(draws, purpose)
            for tree, mask in zip(sampler.trees_of_steps(nodes, key, self._dropping(key)), masks(purpose), strict=True):
                trees = sampler.attach(tree, compact=True)
                yield trees.with_features(trees.x * mask)

        if self.config.root_alone:
            root_views: Any = sampler.rows(roots.flatten()).unflatten(0, roots.shape) * masks("roots")[:, None]
        else:
            root_views = views(roots, "roots")
        for root_view, end_view in zip(root_views, views(ends, "ends"), strict=True):
            yield AutoBatch(root_view, end_view, min(draws[0].batch_size, graph.nodes))

    def _dropping(self, key: keys.Key) -> EdgeFilter:
        return EdgeFilter.dropping(self.config.drop_edges, keys.derived(key, "edges"))

    def _mask(self, sampler: Sampler, key: int) -> Tensor:
        """Return a [width] mask of feature columns on the CPU, scaled to a mean of 1."""
        order = torch.randperm(sampler.x.width, generator=keys.generator(key, "columns"))
        mask = (order >= int(self.config.mask_features * len(order))).float()
        return mask / mask.mean()

    def loss(self, batch: AutoBatch) -> Tensor:
        roots = unit(self.encoder.alone(batch.roots) if isinstance(batch.roots, Tensor) else self.encoder(batch.roots))
        ends = unit(self.encoder(batch.ends))
        group = min(self.config.group_size or batch.size, batch.size)
        self.logs[CHANCE] = torch.tensor(math.log(group))
        if batch.size % (group * self.world.size):
            return self._across_workers(roots, ends, group, batch.size) / (2 * batch.size)
        logits = roots.unflatten(0, (-1, group)) @ ends.unflatten(0, (-1, group)).mT / self.config.temperature
        logits = logits.float()
        return -(logits.log_softmax(1) + logits.log_softmax(2)).diagonal(dim1=1, dim2=2).sum() / (2 * batch.size)

    def _across_workers(self, roots: Tensor, ends: Tensor, group: int, size: int) -> Tensor:
        """Return the summed losses of this worker's roots and ends, when groups reach into other workers' rows."""
        gathered, offset = self.world.gather(torch.stack([ends, roots], 1), size)
        columns = torch.arange(size, device=roots.device)
        labels = columns[offset : offset + len(roots)]
        logits = torch.stack([roots, ends]) @ gathered.permute(1, 2, 0) / self.config.temperature
        if group < size:
            logits = logits.masked_fill(labels[:, None] // group != columns // group, -torch.inf)
        return cross_entropy(logits.flatten(0, 1), labels.repeat(2), reduction="sum")


def walked(graph: Graph, nodes: Tensor, key: keys.Key) -> Tensor:
    """Take one step of each random walk. A node without neighbours stays where it is."""
    linked = draw_linked(graph, nodes, key)
    return torch.where(linked >= 0, linked, nodes)
