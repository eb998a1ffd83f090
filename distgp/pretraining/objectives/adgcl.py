"""AD-GCL: contrast between a graph and the view that an adversary leaves of it."""

from dataclasses import dataclass
from typing import Any

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat
from torch import Tensor, nn

from distgp.nn.encoder import Encoder
from distgp.nn.sparse import pool
from distgp.pretraining.objectives.base import Objective, ObjectiveConfig, Phase
from distgp.pretraining.objectives.contrast import draw_graphs, owners, projection, symmetric_loss
from distgp.pretraining.schedule import Draw
from distgp.sampling import keys
from distgp.sampling.batches import GraphBatch
from distgp.sampling.graph import Graph
from distgp.sampling.sampler import Sampler

#: The values of λ among which AD-GCL-OPT chooses.
PENALTIES = (0.1, 0.3, 0.5, 1.0, 2.0, 5.0, 10.0)
#: ε stays this far from 0 and 1, where its logit is infinite.
MARGIN = 1e-4
PAPER_ENCODER = {"encoder": "gin", "layers": 5, "hidden": 32, "norm": "batch"}
PAPER_TRAINING = {"svd": "off", "inputs": "raw", "lr": 1e-3, "batch_size": 32, "epochs": 150, "penalty": 5.0}


class AdGclConfig(ObjectiveConfig):
    #: λ: what the augmenter pays for dropping edges.
    penalty: NonNegativeFloat = 5.0
    temperature: PositiveFloat = 0.2
    #: t: the lower, the nearer an edge's weight lies to 0 or 1.
    gate_temperature: PositiveFloat = 1.0
    #: Whether both directions of an edge share one weight.
    symmetric: bool = False
    #: If set, there is no augmenter, and each edge is dropped with this probability: the NAD control.
    uniform_drop: float | None = Field(None, ge=0, le=1)
    #: On a single graph, ego subgraphs reach at most this far, however deep the encoder is.
    hops: int = Field(2, gt=0)


@dataclass(frozen=True)
class Noisy:
    graphs: GraphBatch
    #: [edges] ε, for the augmenter's phase and for the encoder's.
    noise: tuple[Tensor, Tensor]


def keep_weights(logits: Tensor, noise: Tensor, temperature: float) -> Tensor:
    """p = σ((ω + ln ε − ln(1 − ε)) / t)."""
    return torch.sigmoid((logits.float() + noise.logit()) / temperature)


class Augmenter(nn.Module):
    """ω = MLP([g_a ; g_b]) for each edge a → b, where g comes from a GNN of its own, shaped like the encoder."""

    def __init__(self, like: Encoder, symmetric: bool, hidden: int = 64) -> None:
        super().__init__()
        self.gnn, self.symmetric = Encoder(like.config, like.width_in, like.edge_width), symmetric
        self.first, self.second = nn.Linear(2 * like.width, hidden), nn.Linear(hidden, 1)

    def forward(self, batch: GraphBatch) -> Tensor:
        # The first layer is a sum of a term for each end, so it runs once per node, not once per edge.
        g, (left, right), edges = self.gnn(batch), self.first.weight.chunk(2, 1), batch.block.pattern
        as_source, as_target = nn.functional.linear(g, left, self.first.bias), nn.functional.linear(g, right)

        def logits(a: Tensor, b: Tensor) -> Tensor:
            return self.second(as_source.index_select(0, a).add_(as_target.index_select(0, b)).relu_())[:, 0]

        forth = logits(edges.col, edges.row)
        return (forth + logits(edges.row, edges.col)) / 2 if self.symmetric else forth


class AdGcl(Objective[AdGclConfig]):
    """The augmenter descends −L + λR, and then the encoder descends L (Suresh et al., NeurIPS 2021).

    L is the contrastive loss between each graph and its view, in which a message along edge e is multiplied by p_e.
    R is the share of edges dropped: the mean over graphs with edges of mean_e (1 − p_e).
    """

    Config = AdGclConfig
    DRAWS_GRAPHS = True
    DEFAULTS = {"batch_size": 32, "steps": 300}
    PRESETS = {"paper": PAPER_ENCODER | PAPER_TRAINING}

    @classmethod
    def defaults_for(cls, graphs: list[Graph]) -> dict[str, Any]:
        if all(graph.graphs for graph in graphs):
            return dict(PAPER_ENCODER)
        # Ego subgraphs are easy to tell apart: at the paper's λ, the augmenter soon drops nothing.
        return {"penalty": 0.5, "batch_size": 64, "steps": 100}

    def build(self) -> None:
        self.head = projection(self.encoder.width)
        if self.config.uniform_drop is None:
            self.augmenter = Augmenter(self.encoder, self.config.symmetric)

    def sample(self, sampler: Sampler, draw: Draw) -> Noisy:
        batch = draw_graphs(sampler, draw, self.config.hops)
        edges = batch.block.pattern
        a, b = batch.nodes.index_select(0, edges.col), batch.nodes.index_select(0, edges.row)
        if self.config.symmetric:
            a, b = a.minimum(b), a.maximum(b)
        names = keys.bits(draw.key("edges"), (owners(batch) * sampler.graph.nodes).index_select(0, edges.row) + a, b)
        first, second = (MARGIN + (1 - 2 * MARGIN) * keys.uniform(phase, names) for phase in range(2))
        return Noisy(batch, (first, second))

    def phases(self) -> list[Phase]:
        learner = Phase(
            "loss", [p for name, p in self.named_parameters() if not name.startswith("augmenter.")], self.loss
        )
        if self.config.uniform_drop is not None:
            return [learner]
        return [Phase("augmenter_loss", list(self.augmenter.parameters()), self.augmenter_loss), learner]

    def augmenter_loss(self, batch: Noisy) -> Tensor:
        self.encoder.eval()
        with torch.no_grad():
            original = self.project(batch.graphs)
        kept = self.kept(batch.graphs, batch.noise[0])
        view = self.project(batch.graphs.with_weights(kept))
        self.encoder.train()
        contrast = symmetric_loss(self.world, original, view, self.config.temperature)
        return self.config.penalty * self.dropped(batch.graphs, kept) - contrast

    def loss(self, batch: Noisy) -> Tensor:
        with torch.no_grad():
            kept = self.kept(batch.graphs, batch.noise[1], training=False)
            self.logs["drop_ratio"] = self.world.total(self.dropped(batch.graphs, kept))
        original, view = self.project(batch.graphs), self.project(batch.graphs.with_weights(kept))
        return symmetric_loss(self.world, original, view, self.config.temperature)

    def project(self, batch: GraphBatch) -> Tensor:
        return self.head(pool(self.encoder(batch), batch.ptr))

    def kept(self, batch: GraphBatch, noise: Tensor, training: bool = True) -> Tensor:
        """[edges] p. A self-loop is a node's own term, and keeps its weight."""
        if self.config.uniform_drop is None:
            kept = keep_weights(self.augmenter.train(training)(batch), noise, self.config.gate_temperature)
        else:
            kept = (noise >= self.config.uniform_drop).float()
        return kept.masked_fill(batch.block.pattern.col == batch.block.pattern.row, 1)

    def dropped(self, batch: GraphBatch, kept: Tensor) -> Tensor:
        """This worker's share of R."""
        edges = batch.block.pattern
        lost, count = pool(torch.stack([1 - kept, (edges.col != edges.row).float()], 1), edges.ptr[batch.ptr]).T
        count = count.detach()
        return (lost / count.clamp(min=1)).sum() / self.world.total((count > 0).sum()).clamp(min=1)
