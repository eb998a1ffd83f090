"""The baselines without a prompt: each task trains an encoder of its own, and a linear head."""

from collections.abc import Sequence
from typing import Literal

import torch
from pydantic import PositiveFloat
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, linear, mse_loss
from torch.nn.utils.rnn import pad_sequence

from distgp.io.tensors import Tensors
from distgp.nn.encoder import Encoder
from distgp.nn.features import UNCHANGED, Normaliser
from distgp.ops.products import pool
from distgp.representation.context import join_ends
from distgp.sampling.batches import GraphBatch
from distgp.tasks.task import Task
from distgp.tuning.base import Prompt, Tuner, probabilities
from distgp.tuning.methods.networks import Batch, NetworkConfig, fixed_batches, seeded, train_network


class FineTuneConfig(NetworkConfig):
    lr: PositiveFloat = 0.001
    pooling: Literal["sum", "mean"] = "sum"


class SupervisedConfig(FineTuneConfig):
    lr: PositiveFloat = 0.003


class Network(nn.Module):
    """An encoder and a head, which give shift + spread · (W (z − centre) / length + b) for an item's vector z.

    The four constants bring inputs and outputs to a scale of 1.

    Only a regression is centred. Without that, its bias has far to go before sums can tell small graphs from large.
    """

    def __init__(
        self, encoder: Encoder, level: str, pooling: str, outputs: int, normaliser: Normaliser = UNCHANGED
    ) -> None:
        super().__init__()
        self.encoder = encoder
        self.level = level
        self.pooling = pooling
        self.normaliser = normaliser
        self.weight = nn.Parameter(torch.zeros(outputs, encoder.width * (2 if level == "edge" else 1)))
        self.bias = nn.Parameter(torch.zeros(outputs))
        self.centre = nn.Buffer(torch.zeros(self.weight.shape[1]))
        self.length = nn.Buffer(torch.ones(()))
        self.shift = nn.Buffer(torch.zeros(()))
        self.spread = nn.Buffer(torch.ones(()))

    def vectors(self, batch: Batch) -> Tensor:
        """Return the [items, width] vectors of a batch. A pair's vector is twice as wide."""
        h = self.encoder(batch)
        if isinstance(batch, GraphBatch):
            return self.normaliser(pool(h, batch.ptr, self.pooling))
        return join_ends(h.unflatten(0, (-1, 2))) if self.level == "edge" else h

    def forward(self, batch: Batch) -> Tensor:
        z = (self.vectors(batch) - self.centre) / self.length
        return self.shift + self.spread * linear(z, self.weight, self.bias)

    def loss(self, batch: Batch, labels: Tensor) -> Tensor:
        if labels.is_floating_point():
            return mse_loss(self(batch)[:, 0], labels) / self.spread.square()
        return cross_entropy(self(batch), labels)


class FineTune(Tuner[FineTuneConfig]):
    """Trains both the pretrained encoder and a linear head. A task's prompt is all their weights."""

    Config = FineTuneConfig
    REGRESSION = True
    CHUNK = 256
    COST = 5e-3

    def survey(self) -> Tensors:
        """Fit a normaliser for whole graphs if the encoder starts as the floor, because it then gives raw counts."""
        context = self.context
        if context.level != "graph" or not context.encoder.config.residual:
            return {}
        return context.fit_normaliser(context.embeddings, self.config.pooling)

    def prepare(self) -> list[str]:
        self.context.model.input_rows(self.context.graph, self.context.keep)
        return []

    def encoder(self) -> Encoder:
        """Return a new copy of the encoder that a task starts from."""
        return self.context.model.encoder(self.device)

    def _network(self, outputs: int) -> Network:
        network = Network(self.encoder(), self.context.level, self.config.pooling, outputs, self.normaliser)
        return network.to(self.device).eval()

    def fit(self, tasks: Sequence[Task]) -> list[Prompt]:
        return [self._fit(task) for task in tasks]

    def _fit(self, task: Task) -> Prompt:
        network = self._network(task.outputs).requires_grad_()
        labels = task.train.labels
        with torch.no_grad():
            sample = task.train.items[:: len(labels) // self.config.batch_size + 1]
            # Measure in training mode, because fresh batch statistics can change an embedding's scale entirely.
            with seeded(self.context, "length"):
                z = self._network(task.outputs).train().vectors(next(fixed_batches(self.context, sample)))
            length = z.square().mean().sqrt()
            network.length.copy_(torch.where(length > 1e-6, length, 1))
            if task.classes is None:
                network.centre.copy_(z.mean(0))
                network.shift.copy_(labels.mean())
                std = labels.std(correction=0)
                network.spread.copy_(torch.where(std > 1e-12, std, 1))
        return train_network(network, network.loss, task, self.config, self.context)

    def predict(self, prompts: Sequence[Tensors], items: Tensor) -> Tensor:
        batches = list(fixed_batches(self.context, items))
        rows = []
        for prompt in prompts:
            network = self._network(len(prompt["bias"]))
            network.load_state_dict(prompt)
            rows.append(torch.cat([network(batch) for batch in batches]).T)
        outputs = pad_sequence(rows, batch_first=True)
        return outputs.mT if outputs.shape[1] == 1 else probabilities(outputs, [len(row) for row in rows])


class Supervised(FineTune):
    """Trains an encoder and a head from random weights. A model, if given, lends its architecture and feature map."""

    Config = SupervisedConfig
    NEEDS_MODEL = False

    def encoder(self) -> Encoder:
        encoder = self.context.encoder
        with seeded(self.context, "weights"):
            return Encoder(encoder.config, encoder.width_in, encoder.edge_width)
