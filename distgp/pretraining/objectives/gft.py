"""GFT's pretraining: reconstruct computation trees from a discrete vocabulary."""

import copy
from dataclasses import dataclass
from typing import Any, Literal

import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt
from torch import Tensor, nn
from torch.nn.functional import cosine_similarity, softplus

from distgp.nn.features import unit
from distgp.nn.quantiser import Quantiser, perplexity, sum_by_code, usage
from distgp.pretraining.objectives.base import Draw, Objective, ObjectiveConfig, starting_as_floor
from distgp.sampling import keys
from distgp.sampling.batches import TreeBatch
from distgp.sampling.graph import Graph
from distgp.sampling.sampler import Sampler, draw_unlinked
from distgp.sampling.trees import EdgeFilter

#: The decay of the running sums that are the codes under the "ema" rule.
CODE_DECAY = 0.8
#: By default `reset_after` is an epoch, but at most this, because a run on a large graph may be shorter than an epoch.
MAX_IDLE = 8192
PAPER_ENCODER = {"encoder": "sage", "hidden": 768, "relu_messages": True, "norm": "batch", "dropout": 0.15}
PAPER_INPUTS = {"fanout": [10, 10], "svd": "off", "inputs": "raw"}
PAPER_SCHEDULE = {"batch_size": 1024, "epochs": 50, "lr": 1e-4, "weight_decay": 1e-5, "clip": 1.0, "decay": "cosine"}
PAPER_LOSS = {"feature_weight": 100.0, "commit_weight": 10.0, "link_weight": 0.01, "edge_weight": 100.0}


class GftConfig(ObjectiveConfig):
    #: Whether there is a quantiser. Without one, the decoders read the encoder's output.
    quantise: bool = True
    #: The number of the quantiser's heads, and the number of codes of each.
    codebooks: int = Field(4, gt=0, le=64)
    codes: int = Field(128, gt=0, le=16384)
    #: Whether each head learns a linear map. Without one, the codes are directions among the embeddings themselves.
    project: bool = False
    #: What moves the codes: L_vocab and L_ortho, L_ortho alone, or running sums of their projections.
    codebook_rule: Literal["vocab", "ortho_only", "ema"] = "vocab"
    #: A code that none of this many roots has chosen is moved to a projection from the batch. With 0 it never is.
    reset_after: NonNegativeInt = MAX_IDLE
    mask_features: float = Field(0.2, ge=0, lt=1)
    drop_edges: float = Field(0.2, ge=0, lt=1)
    #: The share of the roots' sampled edges that the topology loss reconstructs.
    link_share: float = Field(0.1, ge=0, le=1)
    teacher_decay: float = Field(0.99, ge=0, le=1)
    gamma: float = Field(1.0, ge=1)
    #: The weight of each term of the loss.
    vocab_weight: NonNegativeFloat = 1.0
    commit_weight: NonNegativeFloat = 100.0
    feature_weight: NonNegativeFloat = 3.0
    semantic_weight: NonNegativeFloat = 1.0
    link_weight: NonNegativeFloat = 1.0
    #: The weight of the loss on edge features. Those that are not text get 1 by default.
    edge_weight: NonNegativeFloat = 100.0
    ortho_weight: NonNegativeFloat = 1.0


@dataclass(frozen=True)
class GftBatch:
    #: The augmented trees of the roots, then of the far ends of `links`, then of those of `non_links`.
    augmented: TreeBatch
    #: The roots' trees and features as they are stored.
    clean: TreeBatch
    x: Tensor
    #: For each edge and each non-edge, the position of its near end among the roots.
    links: Tensor
    non_links: Tensor
    #: The features of `links`, if the store has any.
    attr: Tensor | None


class Gft(Objective[GftConfig]):
    """Reconstruct a tree from the quantised embedding q of an augmented view of it (Wang et al., NeurIPS 2024).

    The decoders recover the root's features, a teacher's embedding of the clean tree, and the root's edges. A
    collection is treated as one large graph.

    The loss is the weighted sum of `terms`, where D₁ to D₄ are `to_features`, `to_teacher`, `to_links` and `to_edge`:

        feature   MSE(D₁q_i, x_i)                            vocab    MSE(sg(y), c)
        semantic  mean (1 − cos(D₂q_i, sg(t_i)))^γ           commit   MSE(y, sg(c))
        link      binary CE of D₃q_i · D₃q_j                 ortho    mean over heads of ‖CCᵀ − I‖² / K²
        edge      MSE(D₄[q_i ; q_j], e_ij)
    """

    Config = GftConfig
    DEFAULTS = {"encoder": "sage", "batch_size": 128, "steps": 1000, "lr": 2e-3, "decay": "cosine", "clip": 1.0}
    PLAIN = {"project": True, "feature_weight": 10.0}
    PRESETS = {"paper": PAPER_ENCODER | PAPER_INPUTS | PAPER_SCHEDULE | PAPER_LOSS}

    @classmethod
    def defaults_for(cls, graphs: list[Graph]) -> dict[str, Any]:
        # The paper's weight of 100 suits unit-length text embeddings, whose entries are small.
        spaces = [graph.manifest.edge_features for graph in graphs]
        text = all(space.origin == "text" for space in spaces if space)
        epoch = sum(graph.nodes for graph in graphs)
        return {"reset_after": min(epoch, MAX_IDLE), "edge_weight": 100.0 if text else 1.0}

    @classmethod
    def floor_defaults(cls, collection: bool) -> dict[str, Any]:
        return starting_as_floor(collection) | {"batch_size": 256, "decay": "none"}

    def build(self) -> None:
        config = self.config
        encoder = self.encoder
        width = encoder.width
        self.teacher = copy.deepcopy(encoder).requires_grad_(False)
        self.to_features = nn.Linear(width, encoder.width_in)
        self.to_teacher = nn.Linear(width, width)
        self.to_links = nn.Linear(width, width)
        nn.init.normal_(self.to_links.weight, std=1 / width)  # products of whole rows would start out saturated
        self.to_edge = nn.Linear(2 * width, encoder.edge_width) if encoder.edge_width else None
        if config.quantise:
            self.quantiser = Quantiser(width, config.codebooks, config.codes, config.project)
            self.merge = nn.Linear(config.codebooks * width, width)
            #: [heads, codes] how many roots chose each code. `recent_counts` counts since the last round of resets, and
            #: `code_counts` since the round before.
            self.recent_counts = nn.Buffer(torch.zeros(config.codebooks, config.codes, dtype=torch.long))
            self.code_counts = nn.Buffer(torch.zeros_like(self.recent_counts))
            if config.codebook_rule == "ema":
                self.code_sums = nn.Buffer(self.quantiser.codes.requires_grad_(False).clone())

    def sample(self, sampler: Sampler, draw: Draw) -> GftBatch:
        graph = sampler.graph
        roots = draw.items(graph.nodes, graph.device)
        # One random number per edge decides both, so the edges to reconstruct are among the dropped ones.
        input_edges = EdgeFilter.dropping(self.config.drop_edges, draw.key("edges"))
        unscored_edges = EdgeFilter.dropping(self.config.link_share, draw.key("edges"))
        edges = graph.topology.neighbours(roots, sampler.fanout[0], draw.key("links"))
        near = roots[edges.rows()]
        edges = edges.select(~unscored_edges.keep(edges.col, near) & (edges.col != near))
        links = edges.rows()
        near = roots[links]
        negatives = draw_unlinked(graph, near, draw.key("non-links"), near * graph.nodes + edges.col)
        valid = negatives >= 0
        nodes = torch.cat([roots, edges.col, negatives[valid]])
        trees = sampler.trees(nodes, draw.key("trees"), input_edges, compact=True)
        order = torch.randperm(sampler.x.width, generator=keys.generator(draw.key("columns"))).to(trees.x.device)
        augmented = trees.with_features(trees.x * (order >= round(self.config.mask_features * len(order))))
        clean = sampler.trees(roots, draw.key("trees"))
        return GftBatch(augmented, clean, sampler.x.take(roots), links, links[valid], edges.attr)

    def terms(self, batch: GftBatch) -> dict[str, Tensor]:
        """Return this worker's share of each term of the loss, before its weight is applied."""
        mean = self.world.mean
        count = len(batch.x)
        terms = {}
        q = self.encoder(batch.augmented)
        if self.config.quantise:
            quantised = self.quantiser(q)
            q = self.merge(quantised.straight_through.flatten(1) * q.shape[1] ** 0.5)  # entries of about 1 learn faster
            self._root_y = quantised.y[:count].detach()
            self._root_index = quantised.index[:count]
            terms = self.vocabulary_terms(quantised.y[:count], quantised.codes[:count])
        roots, linked, _ = q.split([count, len(batch.links), len(batch.non_links)])
        terms["feature"] = mean((self.to_features(roots) - batch.x).square())
        distance = 1 - cosine_similarity(self.to_teacher(roots), self.teacher.eval()(batch.clean))
        terms["semantic"] = mean(distance.clamp(min=0) ** self.config.gamma)
        ends = self.to_links(q)
        logits = (ends.index_select(0, torch.cat([batch.links, batch.non_links])) * ends[count:]).sum(1)
        terms["link"] = mean(softplus(-logits[: len(linked)])) + mean(softplus(logits[len(linked) :]))
        if self.to_edge is not None and batch.attr is not None:
            pairs = torch.cat([roots.index_select(0, batch.links), linked], 1)
            terms["edge"] = mean((self.to_edge(pairs) - batch.attr).square())
        return terms

    def vocabulary_terms(self, y: Tensor, codes: Tensor) -> dict[str, Tensor]:
        """Return the quantiser's terms of the loss, from the roots' [n, heads, width] projections and nearest codes."""
        rule = self.config.codebook_rule
        terms = {"commit": self.world.mean((y - codes.detach()).square())}
        if rule == "vocab":
            terms["vocab"] = self.world.mean((y.detach() - codes).square())
        if rule != "ema":
            terms["ortho"] = self.quantiser.orthogonality() / self.world.size
        return terms

    def loss(self, batch: GftBatch) -> Tensor:
        terms = self.terms(batch)
        totals = self.world.reduce_(torch.stack([term.detach().float() for term in terms.values()]))
        self.logs = {f"{name}_loss": total for name, total in zip(terms, totals, strict=True)}
        return torch.stack([getattr(self.config, f"{name}_weight") * term for name, term in terms.items()]).sum()

    def after_step(self, step: int) -> None:
        for ema, student in zip(self.teacher.state_dict().values(), self.encoder.state_dict().values(), strict=True):
            if ema.is_floating_point():
                ema.lerp_(student, 1 - self.config.teacher_decay)
        if self.config.quantise:
            self._update_codes(step, self._root_y, self._root_index)

    def _update_codes(self, step: int, y: Tensor, index: Tensor) -> None:
        """Update the codes from sums over all workers, so that the workers' codebooks stay identical."""
        config = self.config
        codes = self.quantiser.codes
        counts = self.world.reduce_(sum_by_code(torch.ones_like(index), index, config.codes))
        self.recent_counts.add_(counts)
        self.code_counts.add_(counts)
        if config.codebook_rule == "ema":
            self.code_sums.lerp_(self.world.reduce_(sum_by_code(y, index, config.codes)), 1 - CODE_DECAY)
            # The sum of an idle code keeps its direction, but would shrink until it underflows.
            codes.copy_(torch.where(counts[..., None] > 0, self.code_sums, codes))
        codes.copy_(unit(codes))
        self.logs |= {"code_usage": usage(self.code_counts), "perplexity": perplexity(self.code_counts)}
        # The first step has a round too, which starts the codebooks among the data.
        if step % max(1, (config.reset_after or MAX_IDLE) // self.schedule.batch_size) == 0:
            if config.reset_after:
                self._reset(self.recent_counts == 0, self.world.gather(y)[0])
            self.code_counts.copy_(self.recent_counts)
            self.recent_counts.zero_()

    def _reset(self, dead: Tensor, y: Tensor) -> None:
        """Move each head's n-th dead code to its projection y of the global batch's n-th root, while roots last."""
        rank = dead.cumsum(1) - 1
        mask = (dead & (rank < len(y)))[..., None]
        new = y.transpose(0, 1).take_along_dim(rank.clamp(0, len(y) - 1)[..., None], 1)
        self.quantiser.codes.copy_(torch.where(mask, new, self.quantiser.codes))
        if self.config.codebook_rule == "ema":
            self.code_sums.copy_(torch.where(mask, new, self.code_sums))
