"""GPPT: class tokens for each cluster of nodes."""

from collections.abc import Sequence
from functools import cached_property

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor

from distgp.io.tensors import Tensors
from distgp.nn.inference import context_sums
from distgp.sampling import keys
from distgp.store.feature_store import FeatureStore
from distgp.tasks.task import PaddedTasks, Task
from distgp.tuning.base import Prompt, Tuner, TunerConfig, probabilities
from distgp.tuning.methods.descent import descend

#: k-means sees at most this many nodes, for this many rounds.
SAMPLE, ROUNDS = 8192, 25
#: A prompt has clusters × classes tokens, so by default the clusters stop growing here.
MAX_CLUSTERS = 64


class GpptConfig(TunerConfig):
    steps: int = Field(100, ge=0)
    lr: PositiveFloat = 0.002
    #: By default as many as the task has classes.
    clusters: PositiveInt | None = None
    #: The weight of the penalty on a cluster's tokens for not being orthonormal.
    orthogonality: NonNegativeFloat = 0.001


def nearest(rows: Tensor, centres: Tensor) -> Tensor:
    return (centres.square().sum(1) - 2 * rows @ centres.T).argmin(1)


def kmeans(rows: Tensor, count: int) -> Tensor:
    """Lloyd's algorithm from the first `count` rows. A centre that loses all its rows stays where it is."""
    centres = rows[:count]
    for _ in range(ROUNDS):
        members = torch.nn.functional.one_hot(nearest(rows, centres), len(centres)).T.float()
        sizes = members.sum(1, keepdim=True)
        centres = torch.where(sizes > 0, members @ rows / sizes.clamp(min=1), centres)
    return centres


def token_logits(tokens: Tensor, h: Tensor, cluster: Tensor) -> Tensor:
    """[T, S, C] from [T, clusters, C, width] tokens, [T, S, width] vectors and each vector's [T, S] cluster."""
    every = (h @ tokens.flatten(1, 2).mT).unflatten(2, tokens.shape[1:3])
    return every.gather(2, cluster[..., None, None].expand(-1, -1, 1, tokens.shape[2]))[:, :, 0]


class Gppt(Tuner[GpptConfig]):
    """logits = E_k h, for the mean embedding h of a node and its neighbours, in cluster k (Sun et al., KDD 2022).

    Each E_k starts as the training class means; the loss adds λ · mean_k ‖E_k E_kᵀ − I‖_F. The encoder is frozen, so h
    never moves, and the clusters are fitted once instead of in every epoch.
    """

    Config = GpptConfig
    LEVELS = ("node",)
    CHUNK = 2048

    @cached_property
    def _rows(self) -> FeatureStore:
        return context_sums(self.context.graph, self.context.embeddings, 1, "mean")

    def prepare(self) -> list[str]:
        _ = self._rows
        return []

    def fit(self, tasks: Sequence[Task]) -> list[Prompt]:
        prompts: dict[int, Prompt] = {}
        for classes in {task.outputs for task in tasks}:
            alike = [n for n, task in enumerate(tasks) if task.outputs == classes]
            prompts |= zip(alike, self._fit([tasks[n] for n in alike], classes), strict=True)
        return [prompts[n] for n in range(len(tasks))]

    def _fit(self, tasks: list[Task], classes: int) -> list[Prompt]:
        config, context = self.config, self.context
        nodes = torch.randperm(context.graph.nodes, generator=keys.generator(context.seed, "clusters"))[:SAMPLE]
        centres = kmeans(context.vectors(self._rows, nodes), config.clusters or min(classes, MAX_CLUSTERS))

        def placed(batch: PaddedTasks) -> tuple[Tensor, Tensor]:
            h = context.vectors(self._rows, batch.items)
            return batch.gather(h), nearest(h, centres)[batch.index]

        batch, identity = PaddedTasks.of(tasks, self.device), torch.eye(classes, device=self.device)
        h, cluster = placed(batch)

        def loss(tuned: Tensors) -> Tensor:
            tokens = tuned["tokens"]
            skew = torch.linalg.matrix_norm(tokens @ tokens.mT - identity).mean(1)
            return batch.loss(token_logits(tokens, h, cluster)) + config.orthogonality * skew

        merit = None
        if any(task.validation for task in tasks):
            held = PaddedTasks.of(tasks, self.device, validation=True)
            held_h, held_cluster = placed(held)

            def merit(tuned: Tensors) -> Tensor:
                return held.validation_score(token_logits(tuned["tokens"], held_h, held_cluster))

        start = {"tokens": batch.class_means(h)[:, None].expand(-1, len(centres), -1, -1)}
        tuned = descend(start, loss, config.steps, config.lr, merit=merit)["tokens"]
        return [Prompt({"tokens": tokens, "centres": centres.clone()}) for tokens in tuned]

    def predict(self, prompts: Sequence[Tensors], items: Tensor) -> Tensor:
        h, counts = self.context.vectors(self._rows, items), [prompt["tokens"].shape[1] for prompt in prompts]
        logits = h.new_zeros(len(prompts), max(counts), len(items))
        for row, prompt, count in zip(logits, prompts, counts, strict=True):
            row[:count] = token_logits(prompt["tokens"][None], h[None], nearest(h, prompt["centres"])[None])[0].T
        return probabilities(logits, counts)
