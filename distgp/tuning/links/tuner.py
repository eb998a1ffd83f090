"""The prompt of `tune --links` at work: it scores any pair of nodes."""

from collections.abc import Sequence
from weakref import WeakKeyDictionary

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor

from distgp.io.tensors import Tensors
from distgp.sampling.graph import Graph
from distgp.tasks.task import Task
from distgp.tuning.base import Prompt, Tuner, TunerConfig
from distgp.tuning.links.index import LinkIndex
from distgp.tuning.links.ranker import link_logits

_indices: WeakKeyDictionary[Graph, LinkIndex] = WeakKeyDictionary()


def index_of(graph: Graph) -> LinkIndex:
    if graph not in _indices:
        _indices[graph] = LinkIndex.of_store(graph.store)
    return _indices[graph]


class LinkTuner(Tuner[TunerConfig]):
    """It works on the CPU, and reads the store's edges alone."""

    def fit(self, tasks: Sequence[Task]) -> list[Prompt]:
        raise TypeError("a link prompt is learned from a store's edges, by `LinkRunner`")

    def predict(self, prompts: Sequence[Tensors], items: Tensor) -> Tensor:
        weights = {name: tensor.cpu() for name, tensor in prompts[0].items()}
        order = items[:, 0].argsort(stable=True)
        sources, counts = np.unique(items[:, 0].numpy(), return_counts=True)
        ptr = np.concatenate([[0], counts.cumsum()])
        pattern = csr_array(
            (np.ones(len(items)), items[order, 1].numpy(), ptr), (len(sources), self.context.graph.nodes)
        )
        blocks = index_of(self.context.graph).blocks(sources)
        features = [block.features(pattern[sources.searchsorted(block.sources)]) for block in blocks]
        logits = link_logits(weights, torch.cat(features))[order.argsort()]
        return torch.stack([-logits, logits], 1).sigmoid()[None]
