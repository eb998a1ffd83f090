"""GPPT: class tokens for each cluster of nodes."""

from collections.abc import Sequence
from functools import cached_property

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from distgp.io.tensors import Tensors
from distgp.nn.inference import context_sums
from distgp.sampling import keys
from distgp.store.feature_store import FeatureStore
from distgp.tasks.task import PaddedTasks, Task
from distgp.tuning.base import Prompt, Tuner, TunerConfig, probabilities
from distgp.tuning.methods.descent import PerTask, optimise, validation_score

#: k-means sees at most this many nodes, for this many rounds.
KMEANS_NODES = 8192
KMEANS_ROUNDS = 25
#: A prompt has clusters × classes tokens, so by default the clusters stop growing here.
MAX_CLUSTERS = 64


class GpptConfig(TunerConfig):
    steps: int = Field(100, ge=0)
    lr: PositiveFloat = 0.002
    #: The number of clusters. By default there are as many as the task has classes.
    clusters: PositiveInt | None = None
    #: The weight of the penalty on a cluster's tokens for not being orthonormal.
    orthogonality: NonNegativeFloat = 0.001


def nearest(rows: Tensor, centres: Tensor) -> Tensor:
    return (centres.square().sum(1) - 2 * rows @ centres.T).argmin(1)


def kmeans(rows: Tensor, count: int) -> Tensor:
    """Return `count` centres by Lloyd's algorithm, from the first rows. An empty cluster's centre does not move."""
    centres = rows[:count]
    for _ in range(KMEANS_ROUNDS):
        members = torch.nn.functional.one_hot(nearest(rows, centres), len(centres)).T.float()
        sizes = members.sum(1, keepdim=True)
        centres = torch.where(sizes > 0, members @ rows / sizes.clamp(min=1), centres)
    return centres


def token_logits(tokens: Tensor, h: Tensor, cluster: Tensor) -> Tensor:
    """Return [T, S, C] logits, from [T, clusters, C, width] tokens, [T, S, width] vectors and their [T, S] clusters.

    T counts tasks, S examples and C classes.
    """
    logits = (h @ tokens.flatten(1, 2).mT).unflatten(2, tokens.shape[1:3])
    return logits.gather(2, cluster[..., None, None].expand(-1, -1, 1, tokens.shape[2]))[:, :, 0]


class Gppt(Tuner[GpptConfig]):
    """Scores a node in cluster k by E_k h, where h is its mean embedding with its neighbours (Sun et al., KDD 2022).

    Each E_k starts as the training class means; the loss adds λ · mean_k ‖E_k E_kᵀ − I‖_F. The encoder is frozen, so h
    never moves, and the clusters are fitted once instead of in every epoch.
    """

    Config = GpptConfig
    LEVELS = ("node",)
    CHUNK = 2048

    @cached_property
    def _readouts(self) -> FeatureStore:
        return self._derive_readouts()

    def _derive_readouts(self) -> FeatureStore:
        """Return each node's readout, which is built in the host cache unless it is there."""
        return context_sums(self.context.graph, self.context.embeddings, 1, "mean", self.context.keep)

    def prepare(self) -> list[str]:
        self._derive_readouts()
        return []

    def fit(self, tasks: Sequence[Task]) -> list[Prompt]:
        prompts: dict[int, Prompt] = {}
        for classes in {task.outputs for task in tasks}:
            group = [n for n, task in enumerate(tasks) if task.outputs == classes]
            prompts |= zip(group, self._fit([tasks[n] for n in group], classes), strict=True)
        return [prompts[n] for n in range(len(tasks))]

    def _fit(self, tasks: list[Task], classes: int) -> list[Prompt]:
        context = self.context
        nodes = torch.randperm(context.graph.nodes, generator=keys.generator(context.seed, "clusters"))[:KMEANS_NODES]
        centres = kmeans(context.vectors(self._readouts, nodes), self.config.clusters or min(classes, MAX_CLUSTERS))

        def inputs(examples: PaddedTasks) -> tuple[Tensor, Tensor]:
            h = context.vectors(self._readouts, examples.items)
            return examples.gather(h), nearest(h, centres)[examples.index]

        def logits_on(examples: PaddedTasks) -> PerTask:
            h, cluster = inputs(examples)
            return lambda params: token_logits(params["tokens"], h, cluster)

        batch = PaddedTasks.of(tasks, self.device)
        h, cluster = inputs(batch)
        identity = torch.eye(classes, device=self.device)

        def loss(params: Tensors) -> Tensor:
            tokens = params["tokens"]
            penalty = torch.linalg.matrix_norm(tokens @ tokens.mT - identity).mean(1)
            return batch.loss(token_logits(tokens, h, cluster)) + self.config.orthogonality * penalty

        start = {"tokens": batch.class_means(h)[:, None].expand(-1, len(centres), -1, -1)}
        score = validation_score(tasks, self.device, logits_on)
        tuned = optimise(start, loss, self.config.steps, self.config.lr, score=score)
        return [Prompt({"tokens": tokens, "centres": centres.clone()}) for tokens in tuned["tokens"]]

    def predict(self, prompts: Sequence[Tensors], items: Tensor) -> Tensor:
        h = self.context.vectors(self._readouts, items)
        logits = [token_logits(p["tokens"][None], h[None], nearest(h, p["centres"])[None])[0].T for p in prompts]
        return probabilities(pad_sequence(logits, batch_first=True), [len(rows) for rows in logits])
