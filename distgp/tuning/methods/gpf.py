"""GPF and GPF-plus: a prompt that is added to every node's features (Fang et al., NeurIPS 2023)."""

import torch
from pydantic import Field
from torch import Tensor

from distgp.io.tensors import Tensors
from distgp.nn.prompt_graph import random_tokens
from distgp.nn.prompted import PromptedGraphs
from distgp.tuning.methods.input_prompt import InputPrompt, InputPromptConfig


class Gpf(InputPrompt[InputPromptConfig]):
    """x'_i = x_i + p, the frozen encoder, and a linear head."""

    Config = InputPromptConfig

    def initial(self, outputs: int) -> Tensors:
        return {"vector": torch.zeros(self.context.encoder.width_in)} | self.new_head(outputs)

    def encode(self, parameters: Tensors, graphs: PromptedGraphs) -> Tensor:
        return graphs.encode(graphs.x + parameters["vector"][:, None])


class GpfPlusConfig(InputPromptConfig):
    vectors: int = Field(20, gt=0, le=4096)


class GpfPlus(InputPrompt[GpfPlusConfig]):
    """x'_i = x_i + Σ_k softmax_k(W x_i + b) · p_k, the frozen encoder, and a linear head."""

    Config = GpfPlusConfig

    def initial(self, outputs: int) -> Tensors:
        count, width, seed = self.config.vectors, self.context.encoder.width_in, self.context.seed
        drawn = {name: random_tokens(count, width, seed, name) for name in ("vectors", "gate")}
        return drawn | {"gate_bias": torch.zeros(count)} | self.new_head(outputs)

    def encode(self, parameters: Tensors, graphs: PromptedGraphs) -> Tensor:
        shares = torch.baddbmm(parameters["gate_bias"][..., None], parameters["gate"], graphs.x.mT).softmax(1)
        return graphs.encode(torch.baddbmm(graphs.x, shares.mT, parameters["vectors"]))
