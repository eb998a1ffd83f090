"""The text encoder that pretraining trains: the store's text model, with new weights in its upper layers."""

from typing import Any

import torch
from cachetools import LRUCache, cached
from torch import Tensor, nn

from distgp.errors import InputError
from distgp.formats.manifest import TextModel
from distgp.io.tensors import Tensors, fingerprint
from distgp.sampling.graph import Graph
from distgp.text import checked_network, embed_texts

#: The prefix of the trained layers' weights in a model.
TEXT_WEIGHTS = "text"
#: This many layers are trained. The lower ones stay frozen, which saves a third of a step and most of a checkpoint.
TRAINED_LAYERS = 3


def upper_layers(network: nn.Module) -> nn.ModuleList:
    """Return the layers of a `SentenceTransformer` that are trained. They are its own modules, not copies."""
    stacks = [list(module) for module in network.modules() if isinstance(module, nn.ModuleList)]
    if not stacks:
        raise InputError("pretrain: the store's text model has no layers to train. Pass --set text_steps=0.")
    return nn.ModuleList(max(stacks, key=len)[-TRAINED_LAYERS:])


@cached(LRUCache(1), key=lambda model, weights, device: (model, fingerprint(weights), device))
def _trained_network(model: TextModel, weights: Tensors, device: str) -> Any:
    network = checked_network(model, device)
    upper_layers(network).load_state_dict(weights)
    return network


def trained_rows(weights: Tensors, graph: Graph, nodes: Tensor) -> Tensor:
    """Return the [nodes, width] embeddings of some nodes' texts under these weights of the upper layers."""
    model = graph.manifest.reading.text_model
    assert model
    network = _trained_network(model, weights, graph.device.type)
    vectors, _ = embed_texts(network, graph.texts(nodes.cpu().numpy()), model.document_prefix)
    return torch.from_numpy(vectors).to(graph.device)
