"""GraphPrompt's tuning: a task learns one vector that reweighs the readout."""

from collections.abc import Sequence
from functools import cached_property
from typing import Literal

import torch
from pydantic import Field, PositiveFloat
from torch import Tensor

from distgp.io.tensors import Tensors
from distgp.nn.features import unit
from distgp.nn.inference import context_sums
from distgp.store.feature_store import FeatureStore
from distgp.tasks.task import PaddedTasks, Task
from distgp.tuning.base import Prompt, Tuner, TunerConfig, probabilities, stack
from distgp.tuning.methods.descent import PerTask, optimise, validation_score
from distgp.tuning.methods.linear import LinearConfig, affine_outputs, fit_linear


class GraphPromptConfig(TunerConfig):
    #: The paper's variants: no prompt, a matrix in place of the vector, or a linear classifier on the readout.
    prompt: Literal["vector", "none", "matrix", "linear"] = "vector"
    readout: Literal["sum", "mean"] = "sum"
    #: δ: a node's subgraph holds the nodes within this many hops. None is 1, or 0 on a model with propagated inputs or
    #: structure vectors, whose embeddings are already weighted sums over a node's surroundings.
    hops: int | None = Field(None, ge=0, le=8)
    #: Whether readouts go through a `Normaliser`.
    normalise: bool = True
    temperature: PositiveFloat = 0.1
    steps: int = Field(100, ge=0)
    #: The prompt's learning rate. None takes the paper's: 0.01 for graphs, and 0.1 for nodes and edges.
    lr: PositiveFloat | None = 0.001


def cosines(prompt: Tensor, vectors: Tensor, means: Tensor, squares: Tensor | None = None) -> Tensor:
    """Return the [T, C, S] cosines between prompted class means and prompted vectors, for T tasks and C classes.

    `means` is [T, C, width], and `vectors` is [T, S, width], or [S, width] if all tasks share them.

    The mean of prompted vectors is the prompted mean, so the prototypes follow the prompt, with gradient. For a vector
    p, every product is a sum weighted by p², so the prompted vectors are never built. `squares` is `vectors²`.
    """
    if prompt.dim() == 3:
        return unit(means @ prompt) @ unit(vectors @ prompt).mT
    weight = prompt.square()[:, None]
    weighted = means * weight
    sq_norms = weight @ (vectors.square() if squares is None else squares).mT
    mean_sq_norms = (weighted * means).sum(2, keepdim=True)
    return (weighted @ vectors.mT) * mean_sq_norms.clamp(min=1e-16).rsqrt() * sq_norms.clamp(min=1e-16).rsqrt()


class GraphPrompt(Tuner[GraphPromptConfig]):
    """Scores class y by cos(p ⊙ s_x, the mean of y's p ⊙ s) / τ (Liu et al., WWW 2023).

    The readout s_x is the sum of the embeddings in x's subgraph, and p is the task's prompt.
    """

    Config = GraphPromptConfig
    PLAIN = {"hops": 1, "normalise": False}
    PRESETS = {"paper": {"lr": None}}

    @cached_property
    def _readouts(self) -> FeatureStore:
        return self._derive_readouts()

    def _derive_readouts(self) -> FeatureStore:
        """Return each node's readout, which is built in the host cache unless it is there."""
        context = self.context
        hops = 0 if context.level == "graph" else self.config.hops
        if hops is None:
            model = context.model
            hops = int(not (model.record.inputs == "propagated" or model.reads_structure(context.graph.manifest)))
        return context_sums(context.graph, context.embeddings, hops, self.config.readout, context.keep)

    def survey(self) -> Tensors:
        return self.context.fit_normaliser(self._readouts, self.config.readout) if self.config.normalise else {}

    def prepare(self) -> list[str]:
        self._derive_readouts()
        return []

    def _vectors(self, items: Tensor) -> Tensor:
        """Return the items' [items, width] readouts s_x."""
        return self.context.vectors(self._readouts, items, self.config.readout, joined=True, normaliser=self.normaliser)

    def fit(self, tasks: Sequence[Task]) -> list[Prompt]:
        config = self.config
        if config.prompt == "linear":
            return fit_linear(tasks, self._vectors, LinearConfig(steps=config.steps, penalty=1.0), self.device)
        batch = PaddedTasks.of(tasks, self.device)
        vectors = batch.gather(self._vectors(batch.items))
        means = batch.class_means(vectors)

        def logits_of(vectors: Tensor) -> PerTask:
            squares = vectors.square()
            return lambda params: cosines(params["prompt"], vectors, means, squares).mT / config.temperature

        logits = logits_of(vectors)
        score = validation_score(tasks, self.device, lambda val: logits_of(val.gather(self._vectors(val.items))))
        neutral = torch.eye(means.shape[2]) if config.prompt == "matrix" else torch.ones(means.shape[2])
        start = {"prompt": neutral.to(self.device).expand(len(tasks), *neutral.shape)}
        lr = config.lr or (0.01 if self.context.level == "graph" else 0.1)
        steps = 0 if config.prompt == "none" else config.steps
        tuned = optimise(start, lambda params: batch.loss(logits(params)), steps, lr, score=score)["prompt"]
        return [Prompt({"prompt": tuned[n], "means": means[n, : task.outputs]}) for n, task in enumerate(tasks)]

    def predict(self, prompts: Sequence[Tensors], items: Tensor) -> Tensor:
        if self.config.prompt == "linear":
            return affine_outputs(prompts, self._vectors(items))
        logits = cosines(stack(prompts, "prompt"), self._vectors(items), stack(prompts, "means"))
        return probabilities(logits.div_(self.config.temperature), [len(prompt["means"]) for prompt in prompts])
