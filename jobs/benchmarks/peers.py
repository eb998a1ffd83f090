"""The same graph and the same models in PyG."""

import itertools
from collections.abc import Callable

import torch
import torch_geometric.nn as pyg
from torch import Tensor
from torch_geometric.data import Data
from torch_geometric.loader import NeighborLoader
from torch_geometric.nn.conv.gcn_conv import gcn_norm

from distgp.nn.encoder import Encoder
from distgp.sampling.graph import Graph


def as_data(graph: Graph, normalised: bool = False) -> Data:
    """In memory and sorted by target. A GCN gets its normalisation worked out once, which is faster and exact."""
    found = graph.topology.neighbours(torch.arange(graph.nodes, device=graph.device))
    data = Data(x=graph.features.table.clone(), edge_index=torch.stack([found.col, found.rows()])).cpu()
    if normalised:
        edge_index, weight = gcn_norm(data.edge_index, num_nodes=graph.nodes)
        order = edge_index[1].sort(stable=True).indices
        data.edge_index, data.edge_weight = edge_index[:, order], weight[order]
    return data


def as_pyg(encoder: Encoder) -> torch.nn.Module:
    """PyG's model of the same kind, with the same weights."""
    config, width = encoder.config, encoder.width_in
    sizes = (width, config.hidden, config.layers)
    if config.encoder == "gcn":
        model, names = pyg.GCN(*sizes, normalize=False), {"lin.weight": "linear.weight", "bias": "bias"}
    elif config.encoder == "sage":
        model = pyg.GraphSAGE(*sizes)
        names = {"lin_l.weight": "linear.weight", "lin_l.bias": "bias", "lin_r.weight": "root.weight"}
    else:
        model, names = pyg.GIN(*sizes), {"nn.lins.0.weight": "linear.weight", "nn.lins.0.bias": "bias"}
        names |= {"nn.lins.1.weight": "output.weight", "nn.lins.1.bias": "output.bias"}
    for theirs, ours in zip(model.convs, encoder.layers, strict=True):
        for name, own in names.items():
            theirs.get_parameter(name).data.copy_(ours.get_parameter(own))
    return model


def trimmed(model: torch.nn.Module, batch: Data, x: Tensor | None = None) -> Tensor:
    """The roots' embeddings, through trim_to_layer."""
    sizes = {"num_sampled_nodes_per_hop": batch.num_sampled_nodes, "num_sampled_edges_per_hop": batch.num_sampled_edges}
    return model(batch.x if x is None else x, batch.edge_index, batch.edge_weight, **sizes)[: batch.batch_size]


def exactly(model: torch.nn.Module, data: Data, roots: Tensor) -> Tensor:
    """The roots' embeddings with every neighbour."""
    loader = NeighborLoader(data, [-1, -1], input_nodes=roots, batch_size=len(roots), is_sorted=True)
    with torch.no_grad():
        return trimmed(model, next(iter(loader)))


def training_steps(
    model: torch.nn.Module, loader: NeighborLoader, loss: Callable[[Data], Tensor], steps: int
) -> Callable[[], float]:
    """A function that takes `steps` steps and returns how many roots they had."""
    optimiser = torch.optim.Adam(model.parameters(), fused=True)
    batches = itertools.chain.from_iterable(itertools.repeat(loader))

    def work() -> float:
        roots = 0
        for batch in itertools.islice(batches, steps):
            optimiser.zero_grad()
            loss(batch).backward()
            optimiser.step()
            roots += batch.batch_size
        return roots

    return work
