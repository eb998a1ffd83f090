"""All in One: a small learned graph is inserted into each input of a frozen encoder (Sun et al., KDD 2023).

Tokens are [..., T, width]. The leading axes are tasks, or groups of tokens.
"""

from typing import Literal

import torch
from pydantic import Field, PositiveFloat
from torch import Tensor

from distgp.io.tensors import Tensors
from distgp.nn.encoder import Encoder
from distgp.nn.features import unit
from distgp.nn.prompted import PromptedGraphs
from distgp.tuning.base import Prompt
from distgp.tuning.methods.input_prompt import InputPrompt, InputPromptConfig

PAPER_GRAPHS = {"readout": "mean", "pair_radius": 1, "min_nodes": 100, "max_nodes": 300, "insert": "link"}
PAPER_TRAINING = {"steps": 100, "head_steps": 1, "lr": 0.001, "head_lr": 0.01, "weight_decay": 1e-5, "penalty": 0.0}
HEAD_FREE = {"answer": "match", "tokens": 100, "structure_threshold": 0.01, "steps": 200}
#: Neutral tokens have this share of the usual size. At exactly zero they would never move apart.
NEUTRAL_SIZE = 0.1


class AllInOneConfig(InputPromptConfig):
    tokens: int = Field(10, gt=0, le=1024)
    structure: Literal["similarity", "learnable", "none"] = "similarity"
    structure_threshold: float = Field(0.3, ge=0, le=1)
    #: With "link", tokens are further nodes, with an edge to each node that they select. With "add", they are added to
    #: those nodes' features.
    insert: Literal["link", "add"] = "add"
    #: A token selects the nodes where σ(p · x) is above this. With 1 it selects none.
    insert_threshold: float = Field(0.1, ge=0, le=1)
    #: Without a head, each class has a group of tokens. Its logit is f(G) · f(group) under `match`, and
    #: cos(f(G), f(G with the group inserted)) / temperature under `inserted`.
    answer: Literal["head", "match", "inserted"] = "head"
    temperature: PositiveFloat = 0.1
    #: Whether the tokens under a head start small and in opposite pairs, so that adding them changes next to nothing.
    neutral_start: bool = True
    normalise: bool = True
    prototypes: bool = True


def learned_structure(pairs: Tensor, count: int) -> Tensor:
    """Return symmetric [..., T, T] edge weights σ(a_ij), from one parameter for each of the T(T − 1)/2 pairs."""
    first, second = torch.triu_indices(count, count, 1, device=pairs.device)
    flat = pairs.new_zeros(*pairs.shape[:-1], count * count).index_copy(-1, first * count + second, pairs.sigmoid())
    upper = flat.unflatten(-1, (count, count))
    return upper + upper.mT


def similarity_structure(tokens: Tensor, threshold: float) -> Tensor:
    """Return [..., T, T] weights of 1 between different tokens with σ(p_i · p_j) > threshold, without gradient."""
    off_diagonal = ~torch.eye(tokens.shape[-2], dtype=torch.bool, device=tokens.device)
    return (((tokens.detach() @ tokens.detach().mT).sigmoid() > threshold) & off_diagonal).to(tokens.dtype)


def inserting_weights(x: Tensor, tokens: Tensor, threshold: float) -> Tensor:
    """Return the [..., nodes, T] weights w_ik = σ(p_k · x_i), with 0 where that does not exceed the threshold."""
    weight = (x @ tokens.mT).sigmoid()
    return weight * (weight > threshold)


def encode_alone(encoder: Encoder, tokens: Tensor, structure: Tensor) -> Tensor:
    """Return the [groups, width] mean embedding of each group's tokens, encoded as a graph of their own."""
    groups, count = tokens.shape[:2]
    off_diagonal = ~torch.eye(count, dtype=torch.bool, device=tokens.device)
    group, target, source = off_diagonal.expand(groups, -1, -1).nonzero().unbind(1)
    edges = torch.stack([source, target]) + group * count
    weight = structure.flatten().index_select(0, edges[1] * count + source)
    return encoder.on_edges(tokens.flatten(0, 1), edges, weight).unflatten(0, (groups, count)).mean(1)


class AllInOne(InputPrompt[AllInOneConfig]):
    """All in One's tuner. A prompt holds `tokens`, and `pairs` if its structure is learnable.

    Without a head, each class has tokens and pairs of its own.
    """

    Config = AllInOneConfig
    PLAIN = {"insert": "link", "neutral_start": False, "normalise": False, "prototypes": False}
    PRESETS = {"paper": PAPER_GRAPHS | PAPER_TRAINING, "paper-head-free": PAPER_GRAPHS | PAPER_TRAINING | HEAD_FREE}

    @property
    def has_head(self) -> bool:
        return self.config.answer == "head"

    @property
    def lr(self) -> float:
        return self.config.lr or (0.001 if self.has_head else 0.01)

    @property
    def token_nodes(self) -> int:
        return self.config.tokens if self.config.insert == "link" and self.config.answer != "match" else 0

    def initial(self, outputs: int) -> Tensors:
        count = self.config.tokens
        if self.has_head:
            params = {"tokens": self._initial_tokens()} | self.new_head(outputs)
        else:
            params = {"tokens": torch.stack([self.random_tokens(count, "tokens", c) for c in range(outputs)])}
        if self.config.structure == "learnable":
            params["pairs"] = torch.zeros(*params["tokens"].shape[:-2], count * (count - 1) // 2)
        return params

    def _initial_tokens(self) -> Tensor:
        """Return [T, width] untrained tokens.

        A neutral start has pairs ±p. A pair adds tanh(p · x / 2) p to a node, which stretches one direction and shifts
        nothing.
        """
        tokens = self.random_tokens(self.config.tokens, "tokens")
        if self.config.neutral_start:
            tokens[1::2] = -tokens[:-1:2]
            tokens *= NEUTRAL_SIZE
        return tokens

    def structure(self, params: Tensors) -> Tensor:
        """Return the [..., T, T] weights of the edges among tokens."""
        tokens = params["tokens"]
        if self.config.structure == "learnable":
            return learned_structure(params["pairs"], self.config.tokens)
        if self.config.structure == "similarity":
            return similarity_structure(tokens, self.config.structure_threshold)
        return tokens.new_zeros(*tokens.shape[:-1], self.config.tokens)

    def _inserted(self, tokens: Tensor, structure: Tensor, graphs: PromptedGraphs) -> Tensor:
        """Return the [graphs, width] vectors with the tokens inserted.

        "add" sets x'_i = x_i + Σ_k w_ik p_k, and "link" adds an edge k → i wherever w_ik > 0.
        """
        if self.config.insert == "add":
            weights = inserting_weights(graphs.x, tokens, self.config.insert_threshold)
            return graphs.encode(torch.baddbmm(graphs.x, weights, tokens))
        return graphs.encode_linked(tokens, structure, self._links(tokens, graphs))

    def _links(self, tokens: Tensor, graphs: PromptedGraphs) -> Tensor:
        """Return [tasks, nodes, T] weights of 1 where a token selects a node, and 0 elsewhere, without gradient."""
        return inserting_weights(graphs.x, tokens.detach(), self.config.insert_threshold).sign_()

    def encode(self, params: Tensors, graphs: PromptedGraphs) -> Tensor:
        """Return [graphs, width] vectors if there is a head, and otherwise [graphs, classes] logits."""
        tokens = params["tokens"]
        structure = self.structure(params)
        if self.has_head:
            return self._inserted(tokens, structure, graphs)
        if self.config.answer == "match":
            groups = encode_alone(graphs.encoder, tokens.flatten(0, 1), structure.flatten(0, 1))
            per_graph = groups.unflatten(0, tokens.shape[:2]).index_select(0, graphs.task)
            return (per_graph * graphs.unprompted[:, None]).sum(2)
        views = [self._inserted(*group, graphs) for group in zip(tokens.unbind(1), structure.unbind(1), strict=True)]
        return (unit(torch.stack(views, 1)) * unit(graphs.unprompted)[:, None]).sum(2) / self.config.temperature

    def annotate(self, prompts: list[Prompt], params: Tensors, minibatches: list[PromptedGraphs]) -> None:
        """Save the structure for the report to draw, and note the share of possible links to nodes that exist."""
        for prompt, structure in zip(prompts, self.structure(params), strict=True):
            prompt.tensors["structure"] = structure[: len(prompt.tensors["tokens"])]
        if self.config.answer == "match":  # nothing is inserted
            return
        tokens = params["tokens"] if self.has_head else params["tokens"][:, 0]
        linked = torch.stack([(self._links(tokens, graphs).mean(2) * graphs.mask).sum(1) for graphs in minibatches])
        densities = linked.sum(0) / sum(graphs.mask.sum(1) for graphs in minibatches)
        for prompt, density in zip(prompts, densities.tolist(), strict=True):
            prompt.notes["link_density"] = round(density, 4)
