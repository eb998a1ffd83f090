"""GPF and GPF-plus: a prompt that is added to every node's features (Fang et al., NeurIPS 2023)."""

import torch
from pydantic import Field
from torch import Tensor

from distgp.io.tensors import Tensors
from distgp.nn.prompted import PromptedGraphs
from distgp.tuning.methods.input_prompt import InputPrompt, InputPromptConfig


class Gpf(InputPrompt[InputPromptConfig]):
    """Adds one learned vector to every node, x'_i = x_i + p, before the frozen encoder and a linear head."""

    Config = InputPromptConfig

    def initial(self, outputs: int) -> Tensors:
        return {"vector": torch.zeros(self.context.encoder.width_in)} | self.new_head(outputs)

    def encode(self, params: Tensors, graphs: PromptedGraphs) -> Tensor:
        return graphs.encode(graphs.x + params["vector"][:, None])


class GpfPlusConfig(InputPromptConfig):
    vectors: int = Field(20, gt=0, le=4096)


class GpfPlus(InputPrompt[GpfPlusConfig]):
    """Adds a mix of learned vectors, x'_i = x_i + Σ_k softmax_k(W x_i + b) · p_k, before the encoder and a head."""

    Config = GpfPlusConfig

    def initial(self, outputs: int) -> Tensors:
        params = {name: self.random_tokens(self.config.vectors, name) for name in ("vectors", "gate")}
        return params | {"gate_bias": torch.zeros(self.config.vectors)} | self.new_head(outputs)

    def encode(self, params: Tensors, graphs: PromptedGraphs) -> Tensor:
        weights = torch.baddbmm(params["gate_bias"][..., None], params["gate"], graphs.x.mT).softmax(1)
        return graphs.encode(torch.baddbmm(graphs.x, weights.mT, params["vectors"]))
