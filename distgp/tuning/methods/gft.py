"""GFT's tuning: every task is tree classification, by prototypes of codes and by a linear layer on codes."""

import itertools
from collections.abc import Sequence
from functools import cached_property
from typing import Self

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, one_hot, pad
from torch.nn.utils.rnn import pad_sequence

from distgp.io.tensors import Tensors, under
from distgp.nn.encoder import Encoder
from distgp.nn.features import UNCHANGED, Normaliser, unit
from distgp.nn.inference import embed
from distgp.nn.quantiser import Quantiser, fit_quantiser, refit_quantiser
from distgp.ops.products import pool
from distgp.representation.context import NORMALISER, join_ends
from distgp.sampling import keys
from distgp.sampling.batches import GraphBatch
from distgp.tasks.task import Examples, Task
from distgp.tuning.base import Prompt, Tuner
from distgp.tuning.methods.networks import Batch, NetworkConfig, fixed_batches, seeded, train_network

PAPER_SCHEDULE = {"steps": 1000, "lr": 1e-3, "batch_size": 1024, "check_every": 1, "patience": 200}


class GftConfig(NetworkConfig):
    steps: int = Field(20, ge=0)
    lr: PositiveFloat = 5e-4
    #: The loss is a · CE_prototype + b · CE_linear, where a is `prototype_weight` and b is `linear_weight`.
    prototype_weight: NonNegativeFloat = 1.0
    linear_weight: NonNegativeFloat = 1.0
    #: m: the linear classifier's share of a prediction.
    mix: float = Field(0.2, ge=0, le=1)
    temperature: PositiveFloat = 0.2
    #: The most items of a class that the memory bank holds.
    bank: PositiveInt | None = None
    #: Whether there is a quantiser. Without one, an item's code is its own direction.
    quantise: bool = True
    #: The size of the vocabulary that is fitted to a model without one.
    codebooks: int = Field(4, gt=0, le=64)
    codes: int = Field(128, gt=0, le=16384)
    #: Whether the linear classifier also sees how alike a pair's ends are, which their mean cannot say.
    product: bool = True
    #: Whether node tasks take BatchNorm out of the encoder.
    drop_norm: bool = False
    #: Whether z goes through a `Normaliser`, for which a graph is summed. The codes are then refitted to those vectors.
    normalise: bool = True
    #: Whether the linear classifier starts from the prototypes, or at random.
    prototype_start: bool = True

    @property
    def pooling(self) -> str:
        return "sum" if self.normalise else "mean"

    @model_validator(mode="after")
    def _has_a_loss(self) -> Self:
        if not self.prototype_weight and not self.linear_weight:
            raise ValueError("prototype_weight and linear_weight are both 0, so nothing would be learned. Raise one")
        if self.mix and not self.linear_weight:
            raise ValueError("linear_weight is 0, so the linear classifier stays untrained. Set mix=0 too")
        return self


def class_prototypes(codes: Tensor, labels: Tensor, classes: int) -> Tensor:
    """Return the [classes, heads, width] means of each class's [n, heads, width] codes."""
    members = one_hot(labels, classes).T.to(codes.dtype)
    return torch.tensordot(members / members.sum(1, keepdim=True).clamp(min=1), codes, 1)


def prototype_logits(z: Tensor, prototypes: Tensor, temperature: float) -> Tensor:
    """Return the [n, classes, heads] logits −(2 − 2 cos(z, P)) / τ of [n, width] vectors z and prototypes P."""
    return (2 * torch.tensordot(unit(z[:, : prototypes.shape[2]]), unit(prototypes), ([1], [2])) - 2) / temperature


class TreeClassifier(nn.Module):
    """One task's encoder, prototypes and linear layer. The frozen quantiser is no part of its state."""

    def __init__(
        self,
        encoder: Encoder,
        quantiser: Quantiser | None,
        config: GftConfig,
        classes: int,
        pairs: bool,
        normaliser: Normaliser = UNCHANGED,
    ) -> None:
        super().__init__()
        self.encoder = encoder
        self.config = config
        self.pairs = pairs
        self.normaliser = normaliser
        self._quantise = None if quantiser is None else quantiser.forward
        heads = 1 if quantiser is None else len(quantiser.codes)
        parts = heads + 1 if pairs and config.product else heads
        # Not from zero: if all items start on the same codes, these weights alone give the encoder a gradient.
        self.linear = nn.Linear(parts * encoder.width, classes)
        #: Multiplies the linear layer's input. Under `prototype_start` that has entries of about 1, which learn faster.
        self._input_scale = encoder.width**0.5 if config.prototype_start else 1.0
        self.prototypes = nn.Buffer(torch.zeros(classes, heads, encoder.width))

    def vectors(self, batch: Batch) -> Tensor:
        """Return the [n, width] vectors z: a node's embedding, the mean of a pair's, or a graph's pooled embeddings.

        With `product`, a pair's z is followed by the product of its ends' directions, for the linear layer alone.
        """
        h = self.encoder(batch)
        if isinstance(batch, GraphBatch):
            return self.normaliser(pool(h, batch.ptr, self.config.pooling))
        h = self.normaliser(h)
        if not self.pairs:
            return h
        ends = h.unflatten(0, (-1, 2))
        z = ends.mean(1)
        return torch.cat([z, join_ends(ends)[:, h.shape[1] :]], 1) if self.config.product else z

    def codes(self, z: Tensor) -> Tensor:
        """Return the [n, heads, width] codes of the vectors z, with straight-through gradients."""
        z = z[:, : self.encoder.width]
        return self._quantise(z).straight_through if self._quantise else unit(z)[:, None]

    @torch.no_grad()
    def update_prototypes(self, bank: Sequence[Batch], labels: Tensor) -> None:
        """Recompute the prototypes from the memory bank's items, encoded in eval mode."""
        training = self.training
        codes = torch.cat([self.codes(self.eval().vectors(batch)) for batch in bank])
        self.prototypes.copy_(class_prototypes(codes, labels, len(self.prototypes)))
        self.train(training)

    @torch.no_grad()
    def copy_prototypes(self) -> None:
        """Set the linear layer to the mean over heads of 2 cos(code, P) / τ: the prototypes' logits, but on codes."""
        heads = self.prototypes.shape[1]
        weight = unit(self.prototypes).flatten(1) * 2 / (heads * self.config.temperature * self._input_scale)
        self.linear.weight.copy_(pad(weight, (0, self.linear.in_features - weight.shape[1])))
        self.linear.bias.zero_()

    def _logits(self, z: Tensor) -> tuple[Tensor, Tensor]:
        """Return the prototypes' [n, classes, heads] logits, and the linear layer's [n, classes] logits."""
        inputs = torch.cat([self.codes(z).flatten(1), z[:, self.encoder.width :]], 1)
        by_linear = self.linear(inputs * self._input_scale)
        return prototype_logits(z, self.prototypes, self.config.temperature), by_linear

    def loss(self, z: Tensor, labels: Tensor) -> Tensor:
        """Return a · CE_prototype + b · CE_linear."""
        by_prototype, by_linear = self._logits(z)
        per_head = cross_entropy(by_prototype, labels[:, None].expand(-1, by_prototype.shape[2]))
        return self.config.prototype_weight * per_head + self.config.linear_weight * cross_entropy(by_linear, labels)

    def forward(self, z: Tensor) -> Tensor:
        """Return the [n, classes] probabilities (1 − m) · softmax_prototype + m · softmax_linear."""
        by_prototype, by_linear = self._logits(z)
        return by_prototype.mean(2).softmax(1).lerp(by_linear.softmax(1), self.config.mix)


class Gft(Tuner[GftConfig]):
    """Fine-tune a copy of the encoder for each task, under frozen codes (Wang et al., NeurIPS 2024)."""

    Config = GftConfig
    PLAIN = {"lr": 1e-3, "temperature": 1.0, "mix": 0.5, "normalise": False, "prototype_start": False}
    PRESETS = {"paper": PAPER_SCHEDULE | {"drop_norm": True, "product": False}}
    #: Every prompt holds an encoder, so chunks are small.
    CHUNK = 64
    COST = 2e-2

    @property
    def _pretrained_codes(self) -> Tensor | None:
        """The model's [heads, codes, width] codes, or None if no tree has chosen any, as after `--steps 0`."""
        tensors = self.context.model.tensors
        return tensors["quantiser.codes"] if "quantiser.codes" in tensors and tensors["code_counts"].any() else None

    def survey(self) -> Tensors:
        """Fit the normaliser, and a quantiser unless the model's own can be used as it is."""
        config = self.config
        context = self.context
        codes = self._pretrained_codes
        if not config.normalise and (not config.quantise or codes is not None):
            return {}
        h = embed(context.graph, self._encoder(), context.sampler.x, context.keep)
        state = context.fit_normaliser(h, config.pooling) if config.normalise else {}
        if not config.quantise:
            return state
        z = Normaliser(under(NORMALISER, state))(context.sample_vectors(h, config.pooling, "vocabulary"))
        if codes is None or context.level == "graph":  # the codes of nodes' trees hardly tell sums of them apart
            return state | fit_quantiser(z, config.codebooks, config.codes, keys.generator(context.seed, "codes"))
        return state | refit_quantiser(z, codes.to(self.device))

    def prepare(self) -> list[str]:
        self.context.model.input_rows(self.context.graph, self.context.keep)
        if "codes" not in self.state or self._pretrained_codes is not None:
            return []
        heads, size, _ = self.state["codes"].shape
        return [f"The model has no vocabulary, so one of {heads} × {size} codes was fitted to its embeddings."]

    @cached_property
    def _quantiser(self) -> Quantiser | None:
        fitted = {name: tensor for name, tensor in self.state.items() if not name.startswith(NORMALISER)}
        tensors = fitted or under("quantiser", self.context.model.tensors)
        return Quantiser.from_state(tensors).to(self.device) if self.config.quantise else None

    def _encoder(self) -> Encoder:
        encoder = self.context.model.encoder(self.device)
        if self.config.drop_norm and self.context.level == "node" and encoder.config.norm == "batch":
            encoder.config = encoder.config.model_copy(update={"norm": "none"})
            encoder.norms = nn.ModuleList(nn.Identity() for _ in encoder.norms)
        return encoder

    def _classifier(self, classes: int) -> TreeClassifier:
        pairs = self.context.level == "edge"
        with seeded(self.context, "weights"):
            classifier = TreeClassifier(self._encoder(), self._quantiser, self.config, classes, pairs, self.normaliser)
        return classifier.to(self.device).eval()

    def load_classifier(self, prompt: Tensors) -> TreeClassifier:
        classifier = self._classifier(len(prompt["prototypes"]))
        classifier.load_state_dict(prompt)
        return classifier

    def _memory_bank(self, train: Examples) -> Examples:
        """Return all training examples, or at most `bank` random ones of each class."""
        if self.config.bank is None:
            return train
        order = torch.randperm(len(train.labels), generator=keys.generator(self.context.seed, "bank"))
        rows = torch.cat([order[train.labels[order] == label][: self.config.bank] for label in train.labels.unique()])
        return train.subset(rows)

    def fit(self, tasks: Sequence[Task]) -> list[Prompt]:
        return [self._fit(task) for task in tasks]

    def _fit(self, task: Task) -> Prompt:
        classifier = self._classifier(task.outputs).requires_grad_()
        examples = self._memory_bank(task.train)
        bank = list(fixed_batches(self.context, examples.items)), examples.labels.to(self.device)
        if self.config.prototype_start:
            classifier.update_prototypes(*bank)
            classifier.copy_prototypes()
        step_in_epoch = itertools.cycle(range(max(1, len(task.train.labels) // self.config.batch_size)))

        def loss(batch: Batch, labels: Tensor) -> Tensor:
            if next(step_in_epoch) == 0:
                classifier.update_prototypes(*bank)
            return classifier.loss(classifier.vectors(batch), labels)

        def logits(batch: Batch) -> Tensor:
            classifier.update_prototypes(*bank)
            return classifier(classifier.vectors(batch)).clamp(min=1e-30).log()

        best = train_network(classifier, loss, task, self.config, self.context, logits)
        classifier.load_state_dict(best.tensors)
        classifier.update_prototypes(*bank)
        return Prompt(classifier.state_dict(), best.notes)

    def predict(self, prompts: Sequence[Tensors], items: Tensor) -> Tensor:
        batches = list(fixed_batches(self.context, items))
        rows = []
        for classifier in map(self.load_classifier, prompts):
            rows.append(torch.cat([classifier(classifier.vectors(batch)) for batch in batches]).T)
        return pad_sequence(rows, batch_first=True).mT
