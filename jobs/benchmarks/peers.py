"""The same graph and the same models in PyG."""

import copy
import itertools
from collections.abc import Callable

import torch
import torch_geometric.nn as pyg
from torch import Tensor
from torch_geometric.data import Data
from torch_geometric.index import index2ptr
from torch_geometric.loader import NeighborLoader
from torch_geometric.nn.conv.gcn_conv import gcn_norm
from torch_geometric.utils import spmm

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
    if config.encoder == "gin":
        for conv, norm in zip(model.convs, encoder.norms, strict=True):
            conv.nn = torch.nn.Sequential(conv.nn, copy.deepcopy(norm))
    return model


def adjacency_of(src: Tensor, dst: Tensor, targets: int, x: Tensor, weight: Tensor | None = None) -> Tensor:
    """Return edges that are sorted by target as the CSR matrix that multiplies x. A GPU gets PyG's usual `edge_index`.

    The matrix has the type of x, because autocast does not convert the operands of a sparse product.
    """
    if src.is_cuda:
        return torch.stack([src, dst])
    values = x.new_ones(len(src)) if weight is None else weight.to(x.dtype)
    return torch.sparse_csr_tensor(index2ptr(dst, targets), src, values, (targets, len(x)))


def bipartite(model: torch.nn.Module, batch: Data, x: Tensor) -> Tensor:
    """The roots' embeddings. Each layer computes only the rows that the next reads, by a sparse CSR product.

    This is several times as fast as PyG's own `trim_to_layer`, which also transforms the last hop's nodes.
    """
    nodes = list(itertools.accumulate(batch.num_sampled_nodes))[:-1]
    edges = list(itertools.accumulate(batch.num_sampled_edges))
    for conv, targets, count in zip(model.convs, reversed(nodes), reversed(edges), strict=True):
        src, dst = batch.edge_index[:, :count]
        weight = None if batch.edge_weight is None else batch.edge_weight[:count]
        adjacency = adjacency_of(src, dst, targets, x, weight)
        if isinstance(conv, pyg.GCNConv):  # it takes no pair, and would transform every source before it sums
            x = conv.lin(spmm(adjacency, x)) + conv.bias
        else:
            x = conv((x, x[:targets]), adjacency)
        if conv is not model.convs[-1]:
            x = x.relu()
    return x


def exactly(model: torch.nn.Module, data: Data, roots: Tensor) -> Tensor:
    """The roots' embeddings with every neighbour."""
    loader = NeighborLoader(data, [-1, -1], input_nodes=roots, batch_size=len(roots), is_sorted=True)
    with torch.no_grad():
        batch = next(iter(loader))
        return bipartite(model, batch, batch.x)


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
