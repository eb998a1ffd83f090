"""All in One: a small learned graph is inserted into each input of a frozen encoder (Sun et al., KDD 2023)."""

from collections.abc import Sequence
from typing import Any, Literal

import torch
from pydantic import Field, PositiveFloat
from torch import Tensor

from distgp.io.tensors import Tensors
from distgp.nn.features import unit
from distgp.nn.prompt_graph import (
    encode_alone,
    inserting_weights,
    learned_structure,
    random_tokens,
    similarity_structure,
)
from distgp.nn.prompted import PromptedGraphs
from distgp.tuning.methods.input_prompt import InputPrompt, InputPromptConfig

PAPER_GRAPHS = {"readout": "mean", "pair_radius": 1, "min_nodes": 100, "max_nodes": 300, "insert": "link"}
PAPER_TRAINING = {"steps": 100, "head_steps": 1, "lr": 0.001, "head_lr": 0.01, "weight_decay": 1e-5, "penalty": 0.0}
HEAD_FREE = {"answer": "match", "tokens": 100, "structure_threshold": 0.01, "steps": 200}


class AllInOneConfig(InputPromptConfig):
    tokens: int = Field(10, gt=0, le=1024)
    structure: Literal["similarity", "learnable", "none"] = "similarity"
    structure_threshold: float = Field(0.3, ge=0, le=1)
    #: link: tokens are further nodes, with an edge to each node that they reach. add: they are added to its features.
    insert: Literal["link", "add"] = "link"
    #: A token reaches the nodes where σ(p · x) is above this; with 1, none.
    insert_threshold: float = Field(0.1, ge=0, le=1)
    #: Without a head, each class has a group of tokens. Its logit is f(G) · f(group) under `match`, and
    #: cos(f(G), f(G with the group inserted)) / temperature under `inserted`.
    answer: Literal["head", "match", "inserted"] = "head"
    temperature: PositiveFloat = 0.1


class AllInOne(InputPrompt[AllInOneConfig]):
    """A prompt holds `tokens`, and `pairs` if its structure is learnable. Without a head, both are per class."""

    Config = AllInOneConfig
    PRESETS = {"paper": PAPER_GRAPHS | PAPER_TRAINING, "paper-head-free": PAPER_GRAPHS | PAPER_TRAINING | HEAD_FREE}

    @property
    def headed(self) -> bool:
        return self.config.answer == "head"

    @property
    def lr(self) -> float:
        return self.config.lr or (0.001 if self.headed else 0.01)

    @property
    def token_nodes(self) -> int:
        return self.config.tokens if self.config.insert == "link" and self.config.answer != "match" else 0

    def initial(self, outputs: int) -> Tensors:
        count, width, seed = self.config.tokens, self.context.encoder.width_in, self.context.seed
        if self.headed:
            own = {"tokens": random_tokens(count, width, seed, "tokens")} | self.new_head(outputs)
        else:
            own = {"tokens": torch.stack([random_tokens(count, width, seed, "tokens", c) for c in range(outputs)])}
        if self.config.structure == "learnable":
            own["pairs"] = torch.zeros(*own["tokens"].shape[:-2], count * (count - 1) // 2)
        return own

    def structure(self, parameters: Tensors) -> Tensor:
        """[..., T, T] weights of the edges among tokens."""
        config, tokens = self.config, parameters["tokens"]
        if config.structure == "learnable":
            return learned_structure(parameters["pairs"], config.tokens)
        if config.structure == "similarity":
            return similarity_structure(tokens, config.structure_threshold)
        return tokens.new_zeros(*tokens.shape[:-1], config.tokens)

    def _inserted(self, tokens: Tensor, structure: Tensor, graphs: PromptedGraphs) -> Tensor:
        if self.config.insert == "add":
            weights = inserting_weights(graphs.x, tokens, self.config.insert_threshold)
            return graphs.encode(torch.baddbmm(graphs.x, weights, tokens))
        return graphs.encode_linked(tokens, structure, self._links(tokens, graphs))

    def _links(self, tokens: Tensor, graphs: PromptedGraphs) -> Tensor:
        return inserting_weights(graphs.x, tokens.detach(), self.config.insert_threshold).sign_()

    def encode(self, parameters: Tensors, graphs: PromptedGraphs) -> Tensor:
        tokens, structure = parameters["tokens"], self.structure(parameters)
        if self.headed:
            return self._inserted(tokens, structure, graphs)
        if self.config.answer == "match":
            groups = encode_alone(graphs.encoder, tokens.flatten(0, 1), structure.flatten(0, 1))
            own = groups.unflatten(0, tokens.shape[:2]).index_select(0, graphs.task)
            return (own * graphs.unprompted[:, None]).sum(2)
        views = [self._inserted(*group, graphs) for group in zip(tokens.unbind(1), structure.unbind(1), strict=True)]
        return (unit(torch.stack(views, 1)) * unit(graphs.unprompted)[:, None]).sum(2) / self.config.temperature

    def describe(self, parameters: Tensors, pieces: Sequence[PromptedGraphs]) -> list[tuple[Tensors, dict[str, Any]]]:
        """The structure, to draw; and the share of all possible links to the training graphs' nodes that exist."""
        tokens, structure = parameters["tokens"], self.structure(parameters)
        if self.config.answer == "match":  # nothing is inserted
            return [({"structure": own}, {}) for own in structure]
        first = tokens if self.headed else tokens[:, 0]
        linked = torch.stack([(self._links(first, piece).mean(2) * piece.real).sum(1) for piece in pieces]).sum(0)
        density = linked / torch.stack([piece.real.sum(1) for piece in pieces]).sum(0)
        return [
            ({"structure": own}, {"link_density": round(share, 4)})
            for own, share in zip(structure, density.tolist(), strict=True)
        ]
