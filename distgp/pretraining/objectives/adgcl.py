"""AD-GCL: contrast between a graph and the view that an adversary leaves of it."""

from dataclasses import dataclass
from typing import Any

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat
from torch import Tensor, nn

from distgp.nn.encoder import Encoder
from distgp.ops.products import pool
from distgp.pretraining.objectives.base import Draw, Objective, ObjectiveConfig, Phase
from distgp.pretraining.objectives.contrast import (
    Projection,
    contrast_from_floor,
    draw_graphs,
    graph_ids,
    projection,
    symmetric_loss,
)
from distgp.sampling import keys
from distgp.sampling.batches import GraphBatch
from distgp.sampling.graph import Graph
from distgp.sampling.sampler import Sampler

#: The values of λ among which AD-GCL-OPT chooses.
PENALTIES = (0.1, 0.3, 0.5, 1.0, 2.0, 5.0, 10.0)
#: ε stays this far from 0 and 1, where its logit is infinite.
MARGIN = 1e-4
PAPER_PENALTY = 5.0
PAPER_ENCODER = {"encoder": "gin", "layers": 5, "hidden": 32, "norm": "batch"}
PAPER_TRAINING = {"svd": "off", "inputs": "raw", "lr": 1e-3, "batch_size": 32, "epochs": 150, "penalty": PAPER_PENALTY}


class AdGclConfig(ObjectiveConfig):
    #: λ: what the augmenter pays for dropping edges.
    penalty: NonNegativeFloat = PAPER_PENALTY
    #: The drop ratio that costs nothing. With 0, as in the paper, the augmenter mostly ends up dropping all or none.
    drop_target: float = Field(0.6, ge=0, lt=1)
    #: τ. A low one tells single graphs apart, and not groups. Collections get 1 by default.
    temperature: PositiveFloat = 2.0
    #: The head before the loss. Collections get "normalise" by default.
    projection: Projection = "none"
    #: Whether a neighbour counts in an ego subgraph's sum only as far as its edge to the centre is kept.
    drop_neighbours: bool = True
    #: t: the lower it is, the nearer an edge's weight lies to 0 or 1.
    gate_temperature: PositiveFloat = 1.0
    #: Whether both directions of an edge share one weight.
    symmetric: bool = False
    #: If set, there is no augmenter, and each edge is dropped with this probability: the NAD control.
    uniform_drop: float | None = Field(None, ge=0, le=1)
    #: On a single graph, ego subgraphs reach at most this far, however deep the encoder is.
    hops: int = Field(2, gt=0)


@dataclass(frozen=True)
class AdGclBatch:
    graphs: GraphBatch
    #: Two [edges] tensors of uniform noise ε: one for the augmenter's phase, and one for the encoder's.
    noise: tuple[Tensor, ...]
    #: The number of all workers' graphs together, if it is known.
    size: int | None = None


class Augmenter(nn.Module):
    """The adversary, which gives each edge a → b the logit ω = MLP([g_a ; g_b]).

    The embeddings g come from a GNN of its own, which is shaped like the encoder.
    """

    def __init__(self, encoder: Encoder, symmetric: bool, hidden: int = 64) -> None:
        super().__init__()
        self.symmetric = symmetric
        self.gnn = Encoder(encoder.config, encoder.width_in, encoder.edge_width)
        self.first = nn.Linear(2 * encoder.width, hidden)
        self.second = nn.Linear(hidden, 1)

    def forward(self, batch: GraphBatch) -> Tensor:
        """Return the [edges] logits ω, in the order of the batch's pattern."""
        g = self.gnn(batch)
        # The first layer is a sum of a term for each end, so it runs once per node, not once per edge.
        left, right = self.first.weight.chunk(2, 1)
        as_source = nn.functional.linear(g, left, self.first.bias)
        as_target = nn.functional.linear(g, right)

        def logits(a: Tensor, b: Tensor) -> Tensor:
            return self.second(as_source.index_select(0, a).add_(as_target.index_select(0, b)).relu_())[:, 0]

        src, dst = batch.block.pattern.col, batch.block.pattern.row
        return (logits(src, dst) + logits(dst, src)) / 2 if self.symmetric else logits(src, dst)


def neighbour_weights(batch: GraphBatch, p: Tensor) -> Tensor:
    """Return [nodes] weights: p_e for a node with an edge e to its ego subgraph's centre, and 1 for all others."""
    weights = p.new_ones(len(batch.x))
    if batch.roots is None:
        return weights
    edges = batch.block.pattern
    is_centre = torch.zeros_like(weights).index_fill_(0, batch.roots[:, 0], 1)
    return weights.index_add(0, edges.col, (p - 1) * is_centre.index_select(0, edges.row))


class AdGcl(Objective[AdGclConfig]):
    """The augmenter minimises −L + λ|R − target|, and then the encoder minimises L (Suresh et al., NeurIPS 2021).

    L is the contrastive loss between each graph and its view, in which a message along edge e is multiplied by p_e.
    R is the share of edges dropped: the mean over graphs with edges of mean_e (1 − p_e).
    """

    Config = AdGclConfig
    DRAWS_GRAPHS = True
    DEFAULTS = {"batch_size": 32, "steps": 300}
    PLAIN = {"drop_target": 0.0, "temperature": 0.2, "projection": "mlp", "drop_neighbours": False}
    #: A λ that the user names is the price of all dropping, as in the paper.
    IMPLIED = {"penalty": {"drop_target": 0.0}}
    PRESETS = {"paper": PAPER_ENCODER | PAPER_TRAINING}

    @classmethod
    def defaults_for(cls, graphs: list[Graph]) -> dict[str, Any]:
        if all(graph.graphs for graph in graphs):
            return dict(PAPER_ENCODER)
        # Ego subgraphs are easy to tell apart: at the paper's λ, the augmenter soon drops nothing.
        return {"penalty": 0.5, "batch_size": 64, "steps": 100}

    @classmethod
    def floor_defaults(cls, collection: bool) -> dict[str, Any]:
        """Return the settings that start it as the floor, with the paper's λ.

        Edges hardly matter to such an encoder at first, so `drop_target` holds the augmenter to a budget.
        """
        own = {"temperature": 1.0, "drop_neighbours": False} if collection else {}
        return contrast_from_floor(collection) | {"penalty": PAPER_PENALTY} | own

    def build(self) -> None:
        self.head = projection(self.config.projection, self.encoder.width, self.world)
        if self.config.uniform_drop is None:
            self.augmenter = Augmenter(self.encoder, self.config.symmetric)

    def sample(self, sampler: Sampler, draw: Draw) -> AdGclBatch:
        batch = draw_graphs(sampler, draw, self.config.hops)
        edges = batch.block.pattern
        a, b = batch.nodes.index_select(0, edges.col), batch.nodes.index_select(0, edges.row)
        if self.config.symmetric:
            a, b = a.minimum(b), a.maximum(b)
        source_ids = (graph_ids(batch) * sampler.graph.nodes).index_select(0, edges.row) + a
        edge_ids = keys.bits(draw.key("edges"), source_ids, b)
        noise = tuple(MARGIN + (1 - 2 * MARGIN) * keys.uniform(phase, edge_ids) for phase in range(2))
        return AdGclBatch(batch, noise, min(draw.batch_size, sampler.graph.graphs or sampler.graph.nodes))

    def phases(self) -> list[Phase]:
        params = [param for name, param in self.named_parameters() if not name.startswith("augmenter.")]
        encoder_phase = Phase("loss", params, self.loss)
        if self.config.uniform_drop is not None:
            return [encoder_phase]
        return [Phase("augmenter_loss", list(self.augmenter.parameters()), self.augmenter_loss), encoder_phase]

    def augmenter_loss(self, batch: AdGclBatch) -> Tensor:
        """Return this worker's share of −L + λ|R − target|."""
        self.encoder.eval()
        with torch.no_grad():
            original = self.project(batch.graphs)
        p = self.keep_weights(batch.graphs, batch.noise[0])
        view = self.project(batch.graphs, p)
        self.encoder.train()
        contrast = symmetric_loss(self.world, original, view, self.config.temperature, batch.size)
        excess = self.drop_ratio(batch.graphs, p) - self.config.drop_target
        return self.config.penalty * excess.abs() / self.world.size - contrast

    def loss(self, batch: AdGclBatch) -> Tensor:
        """Return this worker's share of L, with fresh noise and with p held fixed."""
        with torch.no_grad():
            p = self.keep_weights(batch.graphs, batch.noise[1], training=False)
            self.logs["drop_ratio"] = self.drop_ratio(batch.graphs, p)
        original = self.project(batch.graphs)
        view = self.project(batch.graphs, p)
        return symmetric_loss(self.world, original, view, self.config.temperature, batch.size)

    def project(self, batch: GraphBatch, p: Tensor | None = None) -> Tensor:
        """Return the [graphs, width] vectors z, or with [edges] keep weights `p` those of the view, z'."""
        h = self.encoder(batch if p is None else batch.with_weights(p))
        if p is not None and self.config.drop_neighbours:
            h = h * neighbour_weights(batch, p)[:, None]
        return self.head(pool(h, batch.ptr))

    def keep_weights(self, batch: GraphBatch, noise: Tensor, training: bool = True) -> Tensor:
        """Return the [edges] weights p = σ((ω + ln ε − ln(1 − ε)) / t). A self-loop always keeps the weight 1."""
        if self.config.uniform_drop is None:
            logits = self.augmenter.train(training)(batch)
            p = torch.sigmoid((logits.float() + noise.logit()) / self.config.gate_temperature)
        else:
            p = (noise >= self.config.uniform_drop).float()
        return p.masked_fill(batch.block.pattern.col == batch.block.pattern.row, 1)

    def drop_ratio(self, batch: GraphBatch, p: Tensor) -> Tensor:
        """Return R, the mean share of dropped edges over all workers' graphs."""
        edges = batch.block.pattern
        dropped, count = pool(torch.stack([1 - p, (edges.col != edges.row).float()], 1), edges.ptr[batch.ptr]).T
        count = count.detach()
        ratios, graphs = self.world.total(torch.stack([dropped / count.clamp(min=1), (count > 0).float()]).sum(1))
        return ratios / graphs.clamp(min=1)
