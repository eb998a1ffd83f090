"""GFT's tuning: every task is tree classification, by prototypes of codes and by a linear layer on codes."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, ClassVar, Self

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, linear, nll_loss, one_hot, pad

from distgp.nn.encoder import Encoder
from distgp.nn.features import unit
from distgp.nn.quantiser import Quantiser, fit_quantiser
from distgp.nn.sparse import pool
from distgp.sampling import keys
from distgp.sampling.batches import GraphBatch, TreeBatch
from distgp.sampling.trees import EdgeFilter, sample_tree
from distgp.tasks.task import Examples, Task
from distgp.training.adam import Adam
from distgp.training.tensors import Tensors, prefixed, under
from distgp.tuners.base import Prompt, Tuner, TunerConfig

#: A vocabulary is fitted to at most this many embeddings.
SAMPLE = 8192


class GftConfig(TunerConfig):
    steps: int = Field(30, ge=0)
    lr: PositiveFloat = 1e-3
    #: Training items per step. The memory bank is refreshed once per pass over them.
    batch_size: PositiveInt = 1024
    #: With validation labels: stop after this many passes without a better score.
    patience: PositiveInt = 200
    #: a, b and m: loss = a · CE_prototype + b · CE_linear, and the linear classifier's share of a prediction.
    prototype_weight: NonNegativeFloat = 1.0
    linear_weight: NonNegativeFloat = 1.0
    mix: float = Field(0.5, ge=0, le=1)
    temperature: PositiveFloat = 1.0
    #: The most items of a class that the memory bank holds.
    bank: PositiveInt | None = None
    #: Without the quantiser, an item's code is its own direction.
    quantise: bool = True
    #: The size of the vocabulary that is fitted to a model without one.
    codebooks: int = Field(4, gt=0, le=64)
    codes: int = Field(128, gt=0, le=16384)
    #: Whether node tasks take BatchNorm out of the encoder.
    drop_norm: bool = False

    @model_validator(mode="after")
    def _has_a_loss(self) -> Self:
        if not self.prototype_weight and not self.linear_weight:
            raise ValueError("prototype_weight and linear_weight are both 0, so nothing would be learned. Raise one")
        if self.mix and not self.linear_weight:
            raise ValueError("linear_weight is 0, so the linear classifier stays untrained. Set mix=0 too")
        return self


def class_prototypes(codes: Tensor, labels: Tensor, classes: int) -> Tensor:
    """[classes, heads, width]: the mean of each class's [n, heads, width] codes."""
    members = one_hot(labels, classes).T.to(codes.dtype)
    return torch.tensordot(members / members.sum(1, keepdim=True).clamp(min=1), codes, 1)


def prototype_logits(z: Tensor, prototypes: Tensor, temperature: float) -> Tensor:
    """[n, classes, heads]: −(2 − 2 cos(z, P)) / τ."""
    return (2 * torch.tensordot(unit(z), unit(prototypes), ([1], [2])) - 2) / temperature


def mixed(by_prototype: Tensor, by_linear: Tensor, mix: float) -> Tensor:
    """[n, classes] probabilities, from `prototype_logits` and the linear classifier's logits."""
    return by_prototype.mean(2).softmax(1).lerp(by_linear.softmax(1), mix)


class Gft(Tuner[GftConfig]):
    """Fine-tune a copy of the encoder for each task, under frozen codes (Wang et al., NeurIPS 2024).

    z is a node's embedding, the mean of a pair's, or the mean over a graph; it is pooled first and quantised then.
    """

    Config = GftConfig
    PRESETS: ClassVar[Mapping[str, Mapping[str, Any]]] = {
        "paper": {"steps": 1000, "lr": 1e-3, "temperature": 1.0, "mix": 0.5, "drop_norm": True}
    }
    CHUNK = 64
    COST = 2e-2

    @property
    def _lacks_vocabulary(self) -> bool:
        """Codes that no tree has ever chosen, as after `--steps 0`, are no vocabulary."""
        tensors = self.context.model.tensors
        return self.config.quantise and not ("quantiser.codes" in tensors and tensors["code_counts"].any())

    def survey(self) -> Tensors:
        if not self._lacks_vocabulary:
            return {}
        context, config = self.context, self.config
        generator = keys.generator(context.seed, "vocabulary")
        count = context.graph.graphs if context.level == "graph" else context.graph.nodes
        items = torch.randperm(count, generator=generator)[:SAMPLE]
        z = self.embed(self._encoder(), items[:, None] if context.level == "edge" else items)
        return fit_quantiser(z, config.codebooks, config.codes, generator)

    def prepare(self) -> list[str]:
        _ = self.context.sampler
        if not self._lacks_vocabulary:
            return []
        heads, size, _ = self.state["codes"].shape
        return [f"The model has no vocabulary, so one of {heads} × {size} codes was fitted to its embeddings."]

    @cached_property
    def _quantiser(self) -> Quantiser:
        return Quantiser.holding(self.state or under("quantiser", self.context.model.tensors)).to(self.device)

    def codes(self, z: Tensor) -> Tensor:
        """[n, heads, width], with straight-through gradients."""
        return self._quantiser(z).straight if self.config.quantise else unit(z)[:, None]

    def _encoder(self) -> Encoder:
        encoder = self.context.model.encoder(self.device)
        if self.config.drop_norm and self.context.level == "node" and encoder.config.norm == "batch":
            encoder.config = encoder.config.model_copy(update={"norm": "none"})
            encoder.norms = nn.ModuleList(nn.Identity() for _ in encoder.norms)
        return encoder

    def tuned_encoder(self, prompt: Tensors) -> Encoder:
        encoder = self._encoder()
        encoder.load_state_dict(under("encoder", prompt))
        return encoder

    def _batch(self, items: Tensor, key: int, exact: bool = False) -> TreeBatch | GraphBatch:
        sampler, graph = self.context.sampler, self.context.graph
        items = items.to(graph.device)
        if self.context.level == "graph":
            return sampler.graphs(items)
        if exact:
            return sampler.attach(sample_tree(graph.topology, items.flatten(), [-1] * len(sampler.fanout), 0))
        hidden = EdgeFilter.hiding(items, graph.nodes) if self.context.level == "edge" else None
        return sampler.trees(items.flatten(), key, hidden)

    def _vectors(self, encoder: Encoder, items: Tensor, key: int, exact: bool = False) -> Tensor:
        batch = self._batch(items, key, exact)
        h = encoder(batch)
        return (
            pool(h, batch.ptr, "mean") if isinstance(batch, GraphBatch) else h.view(len(items), -1, h.shape[1]).mean(1)
        )

    @torch.no_grad()
    def embed(self, encoder: Encoder, items: Tensor) -> Tensor:
        """[items, width] z, in eval mode and with every neighbour."""
        size = 256 if self.context.level == "graph" else 8192
        return torch.cat([self._vectors(encoder.eval(), block, 0, True) for block in items.split(size)])

    def fit(self, tasks: Sequence[Task]) -> list[Prompt]:
        with torch.random.fork_rng(devices=[self.device] if self.device.type == "cuda" else []), torch.enable_grad():
            return [self._fit(task) for task in tasks]

    def _fit(self, task: Task) -> Prompt:
        config, seed, train = self.config, self.context.seed, task.train
        torch.manual_seed(keys.subkey(seed, "dropout"))
        encoder, bank = self._encoder().requires_grad_(), self._banked(train)
        inputs = self.codes(torch.zeros(1, encoder.width, device=self.device)).numel()
        head = {"weight": torch.zeros(task.outputs, inputs), "bias": torch.zeros(task.outputs)}
        head = {name: tensor.to(self.device).requires_grad_() for name, tensor in head.items()}
        optimiser = Adam([*encoder.parameters(), *head.values()], config.lr)
        step, epoch, best, best_epoch = 0, 0, -torch.inf, 0
        while True:
            with torch.no_grad():
                held = self.codes(self._sampled(encoder, bank.items))
                head["prototypes"] = class_prototypes(held, bank.labels.to(self.device), task.outputs)
                merit = self._merit(encoder, head, task.validation) if task.validation else 0.0
            if merit >= best:
                best, best_epoch = merit, epoch
                tensors = prefixed("encoder", encoder.state_dict()) | head
                kept = Prompt({name: t.detach().clone() for name, t in tensors.items()}, {"step": step})
            if step == config.steps or epoch - best_epoch >= config.patience:
                return kept
            order = torch.randperm(len(train.labels), generator=keys.generator(seed, "order", epoch))
            for rows in order.split(config.batch_size)[: config.steps - step]:
                z = self._vectors(encoder.train(), train.items[rows], keys.subkey(seed, "trees", step))
                optimiser.step(optimiser.gradients(self._loss(z, head, train.labels[rows].to(self.device))))
                step += 1
            epoch += 1

    def _sampled(self, encoder: Encoder, items: Tensor) -> Tensor:
        blocks = items.split(self.config.batch_size)
        return torch.cat(
            [self._vectors(encoder.eval(), block, keys.subkey(self.context.seed, "bank")) for block in blocks]
        )

    def _banked(self, train: Examples) -> Examples:
        """The items in the memory bank: all, or a random `bank` of each class."""
        if self.config.bank is None:
            return train
        order = torch.randperm(len(train.labels), generator=keys.generator(self.context.seed, "bank"))
        rows = torch.cat([order[train.labels[order] == label][: self.config.bank] for label in train.labels.unique()])
        return Examples(train.items[rows], train.labels[rows])

    def _logits(self, z: Tensor, head: Tensors) -> tuple[Tensor, Tensor]:
        by_linear = linear(self.codes(z).flatten(1), head["weight"], head["bias"])
        return prototype_logits(z, head["prototypes"], self.config.temperature), by_linear

    def _loss(self, z: Tensor, head: Tensors, labels: Tensor) -> Tensor:
        by_prototype, by_linear = self._logits(z, head)
        per_head = cross_entropy(by_prototype, labels[:, None].expand(-1, by_prototype.shape[2]))
        return self.config.prototype_weight * per_head + self.config.linear_weight * cross_entropy(by_linear, labels)

    def _merit(self, encoder: Encoder, head: Tensors, held: Examples) -> float:
        """Accuracy, with ties broken by the loss."""
        said = mixed(*self._logits(self._sampled(encoder, held.items), head), self.config.mix).cpu()
        return float((said.argmax(1) == held.labels).double().mean() - 1e-4 * nll_loss(said.log(), held.labels).tanh())

    def predict(self, prompts: Sequence[Tensors], items: Tensor) -> Tensor:
        classes = max(len(prompt["bias"]) for prompt in prompts)
        each = (mixed(*self._logits(self.embed(self.tuned_encoder(p), items), p), self.config.mix) for p in prompts)
        return torch.stack([pad(said, (0, classes - said.shape[1])) for said in each])
