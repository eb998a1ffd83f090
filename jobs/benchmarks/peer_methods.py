"""One default step of each of the four papers' methods, written in PyG.

Each has the encoder that those methods take by default: the node's input, plus a map of one SAGE layer. `sample` runs
on the host, with PyG's samplers. `step` runs on the device.
"""

import copy
from functools import cache
from typing import Any

import peers
import torch
import torch_geometric.nn as pyg
from torch import Tensor, nn
from torch.nn.functional import cosine_similarity, mse_loss, normalize, softplus
from torch_geometric.data import Data
from torch_geometric.loader import ShaDowKHopSampler
from torch_geometric.sampler import NeighborSampler, NodeSamplerInput
from torch_geometric.utils import dropout_node, scatter

from distgp.sampling.graph import Graph
from distgp.sampling.sampler import Sampler

WIDTH = 128


class Samplers:
    """PyG's samplers, which need pyg-lib and torch-sparse."""

    def __init__(self, graph: Graph) -> None:
        edges = graph.topology.span(0, graph.nodes)
        self.nodes = graph.nodes
        self._data = Data(edge_index=torch.stack([edges.col, edges.rows()]), num_nodes=graph.nodes)
        self._sampler = cache(lambda count: NeighborSampler(self._data, [count], is_sorted=True))
        self._shadow = cache(lambda: ShaDowKHopSampler(self._data, depth=1, num_neighbors=5))

    def hop(self, nodes: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
        """Sample the edges into distinct nodes. Return their sources' and targets' rows, and the node of each row."""
        found = self._sampler(count).sample_from_nodes(NodeSamplerInput(None, nodes))
        return found.row, found.col, found.node

    def egos(self, centres: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return the edges, each row's node, the subgraphs' offsets and their centres' rows, by ShaDow's sampler."""
        ptr, col, _ = self._shadow().adj_t.csr()
        ptr, col, nodes, _, offsets, roots = torch.ops.torch_sparse.ego_k_hop_sample_adj(ptr, col, centres, 1, 5, False)
        return torch.stack([col, torch.repeat_interleave(ptr.diff())]), nodes, offsets, roots


class StandInSamplers:
    """distgp's samplers in the same form, to draw batches beforehand where PyG's are not installed or not timed."""

    def __init__(self, graph: Graph) -> None:
        self.nodes = graph.nodes
        self._sampler = Sampler(graph, graph.features, [5], graph.device)

    def hop(self, nodes: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
        found = self._sampler.graph.topology.neighbours(nodes, count)
        sources, index = found.col.unique(return_inverse=True)
        return index + len(nodes), found.rows(), torch.cat([nodes, sources])

    def egos(self, centres: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        batch = self._sampler.egos(centres, 0)
        pattern = batch.block.pattern
        return torch.stack([pattern.col, pattern.row]), batch.nodes, batch.ptr, batch.roots[:, 0]


class Residual(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv = pyg.GraphConv(WIDTH, WIDTH, aggr="mean")  # SAGEConv takes no edge weights.
        self.correction = nn.Linear(WIDTH, WIDTH)

    def forward(self, x: Tensor, edge_index: Tensor, weight: Tensor | None = None) -> Tensor:
        return x + self.correction(self.conv(x, edge_index, weight).relu())

    def on_hop(self, x: Tensor, src: Tensor, dst: Tensor, targets: int) -> Tensor:
        """Embed only the first `targets` rows."""
        adjacency = peers.adjacency_of(src, dst, targets, x)
        return x[:targets] + self.correction(self.conv((x, x[:targets]), adjacency).relu())


class Method(nn.Module):
    #: The name of distgp's method, and the items of its default batch.
    NAME: str
    BATCH: int

    def __init__(self, x: Tensor) -> None:
        super().__init__()
        self.x = x
        self.encoder = Residual()
        self.build()
        self.to(x.device)
        self.optimiser = torch.optim.Adam([one for one in self.parameters() if one.requires_grad], fused=True)

    def build(self) -> None:
        pass

    def roots(self, samplers: Samplers) -> Tensor:
        return torch.randint(samplers.nodes, (self.BATCH,)).unique()

    def sample(self, samplers: Samplers) -> tuple[Tensor, ...]:
        raise NotImplementedError

    def loss(self, *batch: Any) -> Tensor:
        raise NotImplementedError

    def step(self, *batch: Tensor) -> None:
        self.optimiser.zero_grad()
        self.loss(*batch).backward()
        self.optimiser.step()


class GraphPrompt(Method):
    NAME, BATCH = "graphprompt", 256

    def sample(self, samplers: Samplers) -> tuple[Tensor, ...]:
        src, dst, nodes = samplers.hop(self.roots(samplers), 1)
        triplets = torch.stack([nodes[dst], nodes[src], torch.randint(samplers.nodes, (len(src),))])
        centres, triplets = triplets.unique(return_inverse=True)
        member, centre, members = samplers.hop(centres, 4)
        return triplets, member, centre, members, *samplers.hop(members, 10)

    def loss(self, *batch: Tensor) -> Tensor:
        triplets, member, centre, members, src, dst, nodes = batch
        h = self.encoder.on_hop(self.x[nodes], src, dst, len(members))
        anchor, linked, unlinked = h.index_add(0, centre, h[member])[triplets]
        return softplus((cosine_similarity(anchor, unlinked) - cosine_similarity(anchor, linked)) / 0.3).mean()


def contrast(one: Tensor, other: Tensor, temperature: float) -> Tensor:
    logits = normalize(one) @ normalize(other).T / temperature
    others = logits.masked_fill(torch.eye(len(one), dtype=torch.bool, device=one.device), -torch.inf)
    return (others.logsumexp(1) - logits.diagonal()).mean()


class GraphCl(Method):
    NAME, BATCH = "graphcl", 128

    def sample(self, samplers: Samplers) -> tuple[Tensor, ...]:
        edge_index, nodes, offsets, roots = samplers.egos(self.roots(samplers))
        return edge_index, nodes, torch.repeat_interleave(offsets.diff()), roots

    def loss(self, edge_index: Tensor, nodes: Tensor, graph: Tensor, roots: Tensor) -> Tensor:
        def view() -> Tensor:
            edges, _, kept = dropout_node(edge_index, 0.6, len(nodes), relabel_nodes=True)
            return pyg.global_mean_pool(self.encoder(self.x[nodes[kept]], edges), graph[kept], len(roots))

        return contrast(view(), view(), 1.0)


class AdGcl(GraphCl):
    NAME = "adgcl"

    def build(self) -> None:
        self.gnn = Residual()
        self.mlp = nn.Sequential(nn.Linear(2 * WIDTH, 64), nn.ReLU(), nn.Linear(64, 1))

    def step(self, edge_index: Tensor, nodes: Tensor, graph: Tensor, roots: Tensor) -> None:
        x = self.x[nodes]
        src, dst = edge_index
        is_to_centre = torch.zeros_like(graph, dtype=torch.bool).index_fill_(0, roots, True)[dst]

        def kept() -> Tensor:
            g = self.gnn(x, edge_index)
            return (
                self.mlp(torch.cat([g[src], g[dst]], 1))[:, 0] + torch.rand_like(src, dtype=x.dtype).logit(1e-4)
            ).sigmoid()

        def loss(original: Tensor, p: Tensor) -> Tensor:
            counts = x.new_ones(len(x)).index_add(0, src, (p - 1) * is_to_centre)
            view = pyg.global_add_pool(self.encoder(x, edge_index, p) * counts[:, None], graph, len(roots))
            return (contrast(original, view, 2.0) + contrast(view, original, 2.0)) / 2

        original = pyg.global_add_pool(self.encoder(x, edge_index), graph, len(roots))
        p = kept()
        dropped = scatter(1 - p, graph[dst], dim_size=len(roots), reduce="mean").mean()
        self.optimiser.zero_grad()
        adversary = [*self.gnn.parameters(), *self.mlp.parameters()]
        (5 * (dropped - 0.6).abs() - loss(original.detach(), p)).backward(inputs=adversary)
        self.optimiser.step()
        with torch.no_grad():
            p = kept()
        self.optimiser.zero_grad()
        loss(original, p).backward()
        self.optimiser.step()


class Gft(Method):
    NAME, BATCH = "gft", 256
    HEADS, CODES = 4, 128

    def build(self) -> None:
        self.teacher = copy.deepcopy(self.encoder).requires_grad_(False)
        self.codes = nn.Parameter(torch.randn(self.HEADS, self.CODES, WIDTH))
        self.merge = nn.Linear(self.HEADS * WIDTH, WIDTH)
        self.to_features, self.to_teacher, self.to_links = (nn.Linear(WIDTH, WIDTH) for _ in range(3))

    def sample(self, samplers: Samplers) -> tuple[Tensor, ...]:
        roots = self.roots(samplers)
        src, dst, nodes = clean = samplers.hop(roots, 10)
        is_link = torch.rand(len(src)) < 0.1
        ends = torch.cat([roots, nodes[src[is_link]], torch.randint(samplers.nodes, (int(is_link.sum()),))])
        distinct, rows = ends.unique(return_inverse=True)
        far, near, reached = samplers.hop(distinct, 10)
        is_kept = torch.rand(len(far)) >= 0.2
        return roots, *clean, dst[is_link], distinct, rows, far[is_kept], near[is_kept], reached

    def loss(self, *batch: Tensor) -> Tensor:
        roots, src, dst, nodes, links, distinct, rows, far, near, reached = batch
        count = len(roots)
        x = self.x[reached] * (torch.rand(WIDTH, device=roots.device) >= 0.2)
        y = normalize(self.encoder.on_hop(x, far, near, len(distinct))[rows])
        book = normalize(self.codes, dim=2)
        chosen = book[torch.arange(self.HEADS, device=y.device)[:, None], (y.detach() @ book.detach().mT).argmax(2)]
        q = self.merge((y + (chosen - y).detach()).transpose(0, 1).flatten(1) * WIDTH**0.5)
        y, chosen = y[:count].expand(self.HEADS, -1, -1), chosen[:, :count]
        loss = 100 * mse_loss(y, chosen.detach()) + mse_loss(chosen, y.detach())
        loss += (book @ book.mT - torch.eye(self.CODES, device=y.device)).square().mean()
        loss += 3 * mse_loss(self.to_features(q[:count]), self.x[roots])
        taught = self.teacher.on_hop(self.x[nodes], src, dst, count)
        loss += (1 - cosine_similarity(self.to_teacher(q[:count]), taught)).mean()
        ends = self.to_links(q)
        linked, unlinked = (ends[links] * ends[count:].unflatten(0, (2, -1))).sum(2)
        return loss + softplus(-linked).mean() + softplus(unlinked).mean()

    def step(self, *batch: Tensor) -> None:
        self.optimiser.zero_grad()
        self.loss(*batch).backward()
        nn.utils.clip_grad_norm_(self.parameters(), 1.0)
        self.optimiser.step()
        with torch.no_grad():
            for mean, weight in zip(self.teacher.parameters(), self.encoder.parameters(), strict=True):
                mean.lerp_(weight, 0.01)


METHODS = (GraphPrompt, GraphCl, AdGcl, Gft)
