"""The baselines without a prompt: each task trains an encoder of its own, and a linear head."""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, linear, mse_loss

from distgp.io.tensors import Tensors
from distgp.nn.encoder import Encoder
from distgp.tasks.task import Task
from distgp.tuning.base import Prompt, Tuner, probabilities
from distgp.tuning.methods.networks import Batch, NetworkConfig, fixed_batches, read_out, seeded, train_network


class FineTuneConfig(NetworkConfig):
    pooling: Literal["sum", "mean"] = "sum"


class Network(nn.Module):
    """shift + spread · (W (z − centre) / length + b), for an item's vector z. The constants bring all to a scale of 1.

    Only a regression is centred. Without that, its bias has far to go before sums can tell small graphs from large.
    """

    centre: Tensor
    length: Tensor
    shift: Tensor
    spread: Tensor

    def __init__(self, encoder: Encoder, level: str, pooling: str, outputs: int) -> None:
        super().__init__()
        self.encoder, self.level, self.pooling = encoder, level, pooling
        self.weight = nn.Parameter(torch.zeros(outputs, encoder.width * (2 if level == "edge" else 1)))
        self.bias = nn.Parameter(torch.zeros(outputs))
        self.register_buffer("centre", torch.zeros(self.weight.shape[1]))
        for name, value in (("length", 1.0), ("shift", 0.0), ("spread", 1.0)):
            self.register_buffer(name, torch.tensor(value))

    def vectors(self, batch: Batch) -> Tensor:
        return read_out(self.encoder(batch), batch, self.level, self.pooling)

    def forward(self, batch: Batch) -> Tensor:
        z = (self.vectors(batch) - self.centre) / self.length
        return self.shift + self.spread * linear(z, self.weight, self.bias)

    def loss(self, batch: Batch, labels: Tensor) -> Tensor:
        if labels.is_floating_point():
            return mse_loss(self(batch)[:, 0], labels) / self.spread.square()
        return cross_entropy(self(batch), labels)


class FineTune(Tuner[FineTuneConfig]):
    """The pretrained encoder and a linear head, both trained. A task's prompt is all their weights."""

    Config = FineTuneConfig
    DEFAULTS = {"lr": 0.001}
    REGRESSION = True
    CHUNK = 256
    COST = 5e-3

    def prepare(self) -> list[str]:
        _ = self.context.sampler
        return []

    def encoder(self) -> Encoder:
        """A new copy of what a task starts from."""
        return self.context.model.encoder(self.device)

    def _network(self, outputs: int) -> Network:
        return Network(self.encoder(), self.context.level, self.config.pooling, outputs).to(self.device).eval()

    def fit(self, tasks: Sequence[Task]) -> list[Prompt]:
        return [self._fit(task) for task in tasks]

    def _fit(self, task: Task) -> Prompt:
        network, labels = self._network(task.outputs).requires_grad_(), task.train.labels
        with torch.no_grad():
            some = task.train.items[:: len(labels) // self.config.batch_size + 1]
            # In the mode in which it trains, because fresh batch statistics can change an embedding's scale entirely.
            with seeded(self.context, "length"):
                z = self._network(task.outputs).train().vectors(next(fixed_batches(self.context, some)))
            length = z.square().mean().sqrt()
            network.length.copy_(torch.where(length > 1e-6, length, 1))
            if task.classes is None:
                network.centre.copy_(z.mean(0))
                network.shift.copy_(labels.mean())
                network.spread.copy_(torch.where((spread := labels.std(correction=0)) > 1e-12, spread, 1))
        state, step = train_network(network, network.loss, task, self.config, self.context)
        return Prompt(state, {"step": step} if task.validation else {})

    def predict(self, prompts: Sequence[Tensors], items: Tensor) -> Tensor:
        counts, batches = [len(prompt["bias"]) for prompt in prompts], list(fixed_batches(self.context, items))
        outputs = torch.zeros(len(prompts), max(counts), len(items), device=self.device)
        for row, prompt, count in zip(outputs, prompts, counts, strict=True):
            network = self._network(count)
            network.load_state_dict(prompt)
            row[:count] = torch.cat([network(batch) for batch in batches]).T
        return outputs.mT if max(counts) == 1 else probabilities(outputs, counts)


class Supervised(FineTune):
    """The same from random weights. A model, if there is one, lends only its architecture and its feature map."""

    DEFAULTS = {}
    NEEDS_MODEL = False

    def encoder(self) -> Encoder:
        like = self.context.encoder
        with seeded(self.context, "weights"):
            return Encoder(like.config, like.width_in, like.edge_width)
