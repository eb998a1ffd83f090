"""What the prompts that sit before a frozen encoder share: item graphs, a linear head, and the tuning loop."""

import dataclasses
from abc import abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import Literal, TypeVar

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from distgp.errors import InputError
from distgp.io.tensors import Tensors
from distgp.nn.optim import adamw, minimise
from distgp.nn.prompted import PromptedGraphs
from distgp.representation.context import join_ends
from distgp.sampling import keys
from distgp.sampling.batches import GraphBatch, to_device
from distgp.sampling.induced import ItemGraphs, SubgraphConfig, check_distance, repeated
from distgp.tasks.task import PaddedTasks, Task
from distgp.tuning.base import Prompt, Tuner, TunerConfig, probabilities, stack
from distgp.tuning.methods.descent import HEAD_PARAMS, BestStep, Head, PerTask, apply_head, held_out_loss

#: The most nodes that go through the encoder at once. A chunk with more holds the activations of only this many.
MINIBATCH_NODES = 1 << 17
#: Prediction repeats graphs for several prompts until they fill this share of a minibatch.
PREDICT_SHARE = 1 / 16


class InputPromptConfig(SubgraphConfig, TunerConfig):
    #: An item's vector is made of its target nodes' embeddings, of the product of a pair's, or of its graph's mean.
    readout: Literal["targets", "product", "mean"] = "targets"
    #: Each step trains the head `head_steps` times and then, except for the last, the prompt once.
    steps: int = Field(40, ge=0)
    head_steps: PositiveInt = 3
    #: The prompt's learning rate. By default it is 0.003, and for All in One 0.001, or 0.01 without a head.
    lr: PositiveFloat | None = None
    head_lr: PositiveFloat = 0.01
    weight_decay: NonNegativeFloat = 0.0
    #: The weight of the head's squared norm, against the summed loss of a task's examples. None is `default_penalty`.
    penalty: NonNegativeFloat | None = None
    #: The part that stays as it starts.
    frozen: Literal["none", "prompt", "head"] = "none"
    #: Whether vectors go through a `Normaliser`. A whole graph is then read as a sum, unless `readout` is mean.
    normalise: bool = False
    #: Whether a head for classes is a correction to the nearest class mean.
    prototypes: bool = False


C = TypeVar("C", bound=InputPromptConfig)


def stack_params(params: Sequence[Tensors]) -> Tensors:
    """Stack the tasks' parameters along a new first axis, padding the axis after it."""
    return {name: stack(params, name) for name in params[0]}


class InputPrompt(Tuner[C]):
    """The base of the tuners whose prompt changes the input of the frozen encoder.

    A task's parameters are its prompt's tensors, and `weight` and `bias` if it has a head.

    A regression's values are scaled to [0, 1] by those of its training items, and its prompt keeps them as `range`.
    """

    REGRESSION = True
    TAKES_START = True
    CHUNK = 1024
    COST = 3e-3

    @abstractmethod
    def initial(self, outputs: int) -> Tensors:
        """Return one task's untrained parameters, on the CPU."""

    @abstractmethod
    def encode(self, params: Tensors, graphs: PromptedGraphs) -> Tensor:
        """Return the [graphs, width] vectors of the graphs, each under the prompt of its task."""

    @property
    def has_head(self) -> bool:
        return True

    @property
    def lr(self) -> float:
        return self.config.lr or 0.003

    @property
    def token_nodes(self) -> int:
        """The number of nodes that a prompt adds to a graph."""
        return 0

    def annotate(self, prompts: list[Prompt], params: Tensors, minibatches: list[PromptedGraphs]) -> None:
        """Add further tensors to save, and notes for the user."""

    @cached_property
    def graphs(self) -> ItemGraphs:
        return ItemGraphs(self.context.graph, self.context.level, self.config, self.context.seed)

    @property
    def _pooling(self) -> str:
        is_summed = self.config.normalise and self.context.level == "graph" and self.config.readout != "mean"
        return "sum" if is_summed else "mean"

    def survey(self) -> Tensors:
        context = self.context
        return context.fit_normaliser(context.embeddings, self._pooling) if self.config.normalise else {}

    def prepare(self) -> list[str]:
        self.context.model.input_rows(self.context.graph, self.context.keep)
        check_distance(self.context.graph, self.config)
        return []

    def random_tokens(self, count: int, *purpose: int | str) -> Tensor:
        """Return [count, input width] Kaiming-uniform tokens, which follow from the seed and the purpose."""
        width = self.context.encoder.width_in
        uniform = torch.rand(count, width, generator=keys.generator(self.context.seed, *purpose))
        return (2 * uniform - 1) * (6 / width) ** 0.5

    def new_head(self, outputs: int) -> Tensors:
        width = self.context.encoder.width * (2 if self._joins_ends else 1)
        return {"weight": torch.zeros(outputs, width), "bias": torch.zeros(outputs)}

    @property
    def _joins_ends(self) -> bool:
        return self.context.level == "edge" and self.config.readout == "targets" and self.has_head

    def _read_out(self, h: Tensor) -> Tensor:
        """Map the [graphs, 1 or 2, width] embeddings of target nodes to items' vectors.

        A pair's vector begins with its mean, so that a head can move between levels. How alike its ends are follows
        that.
        """
        if self._joins_ends:
            return join_ends(h) * h.mean(1).norm(dim=1, keepdim=True)
        return h[:, 0] * h[:, 1] if self.config.readout == "product" and h.shape[1] == 2 else h.mean(1)

    def _prompted(self, graphs: GraphBatch, task: Tensor, tasks: int) -> PromptedGraphs:
        context = self.context
        readout = None if self.config.readout == "mean" else self._read_out
        graphs, task = to_device((graphs, task), self.device)
        x = context.sampler.x
        return PromptedGraphs(
            context.encoder, x, graphs, task, tasks, self.token_nodes, readout, self._pooling, self.normaliser
        )

    def minibatches(self, batch: PaddedTasks) -> list[PromptedGraphs]:
        """Return the graphs of the batch's examples, in the minibatches that `vectors` takes."""
        mask = batch.mask.cpu()
        task = mask.nonzero()[:, 0]
        minibatches = []
        for graphs in self.graphs.batches(batch.items[batch.index.cpu()[mask]], MINIBATCH_NODES):
            minibatches.append(self._prompted(graphs, task[: graphs.graphs], len(mask)))
            task = task[graphs.graphs :]
        return minibatches

    def vectors(self, params: Tensors, minibatches: Sequence[PromptedGraphs], batch: PaddedTasks) -> Tensor:
        """Return the examples' [tasks, examples, width] vectors under these parameters, with zeros as padding."""
        if len(minibatches) > 1 and torch.is_grad_enabled() and minibatches[0].stores_activations:
            rows = torch.cat([checkpoint(self.encode, params, graphs, use_reentrant=False) for graphs in minibatches])
        else:
            rows = torch.cat([self.encode(params, graphs) for graphs in minibatches])
        mask = batch.mask
        padded = rows.new_zeros(mask.numel(), rows.shape[1]).index_copy(0, mask.flatten().nonzero()[:, 0], rows)
        return padded.unflatten(0, mask.shape)

    def _start(self, task: Task) -> Tensors:
        """Return the task's untrained parameters, replaced by those of `context.start` wherever their shapes fit."""
        params = self.initial(task.outputs)
        start = dict(self.context.start or {})
        if "weight" in params and "weight" in start:  # between pairs and other items, it gains or loses its second half
            missing = params["weight"].shape[1] - start["weight"].shape[1]
            start["weight"] = torch.nn.functional.pad(start["weight"], (0, missing))
        fitting = {name: start[name] for name in params if name in start and start[name].shape == params[name].shape}
        if self.config.frozen == "head" and "weight" not in fitting:
            raise InputError(
                f"frozen=head keeps the head of --start, but there is none with the {task.outputs} outputs of task "
                f'"{task.name}". Start from a task with as many classes, or leave out frozen.'
            )
        unfit = min(params.keys() - fitting.keys() - set(HEAD_PARAMS), default=None)
        if start and unfit:
            raise InputError(
                f'--start has no {unfit} of the shape {list(params[unfit].shape)} that task "{task.name}" needs. '
                "Keep the start's own settings; without a head, the classes must be as many too."
            )
        return params | fitting

    def fit(self, tasks: Sequence[Task]) -> list[Prompt]:
        batch = PaddedTasks.of(tasks, self.device)
        val = PaddedTasks.of(tasks, self.device, validation=True) if any(task.validation for task in tasks) else None
        if batch.regression:
            low, high = torch.stack([torch.stack(task.train.labels.aminmax()) for task in tasks]).to(self.device).T
            span = torch.where(high > low, high - low, 1)
            batch = dataclasses.replace(batch, labels=(batch.labels - low[:, None]) / span[:, None])
            if val:
                val = dataclasses.replace(val, labels=(val.labels - low[:, None]) / span[:, None])
        starts = [self._start(task) for task in tasks]
        minibatches = self.minibatches(batch)
        notes: list[dict[str, bool]] = [{} for _ in tasks]
        if self._may_decline_start(batch):
            starts, notes = self._warm_or_cold(starts, tasks, minibatches, batch)
        score = self._score(val) if val else None
        tuned = self._train(to_device(stack_params(starts), self.device), minibatches, batch, score)
        prompts = []
        for n, start in enumerate(starts):
            prompts.append(Prompt({name: tuned[name][n, : len(tensor)] for name, tensor in start.items()}, notes[n]))
        if batch.regression:
            for prompt, pair in zip(prompts, torch.stack([low, span], 1), strict=True):
                prompt.tensors["range"] = pair
        self.annotate(prompts, tuned, minibatches)
        return prompts

    def _may_decline_start(self, batch: PaddedTasks) -> bool:
        config = self.config
        is_tuned_whole = config.steps > 0 and config.frozen == "none"
        has_prototypes = config.prototypes and self.has_head and not batch.regression
        return bool(self.context.start) and is_tuned_whole and has_prototypes

    @torch.no_grad()
    def _warm_or_cold(
        self, warm: list[Tensors], tasks: Sequence[Task], minibatches: list[PromptedGraphs], batch: PaddedTasks
    ) -> tuple[list[Tensors], list[dict[str, bool]]]:
        """Return for each task the start's parameters or untrained ones, whichever suit its labels better, and a note.

        A start stresses what told its own classes apart, which harms tasks about other things.
        """

        def loss(params: list[Tensors]) -> Tensor:
            return held_out_loss(self.vectors(to_device(stack_params(params), self.device), minibatches, batch), batch)

        cold = [self.initial(task.outputs) for task in tasks]
        is_warm = (loss(warm) <= loss(cold)).tolist()
        chosen = [warm[n] if used else cold[n] for n, used in enumerate(is_warm)]
        return chosen, [{"used_start": used} for used in is_warm]

    def _score(self, val: PaddedTasks) -> PerTask:
        minibatches = self.minibatches(val)
        return lambda params: val.score(apply_head(params, self.vectors(params, minibatches, val), val.regression))

    @torch.enable_grad()
    def _train(
        self, start: Tensors, minibatches: list[PromptedGraphs], batch: PaddedTasks, score: PerTask | None
    ) -> Tensors:
        """Train prompt and head in turn, and return the best parameters. One pass through the encoder serves both."""
        config = self.config
        trainable = config.frozen != "prompt"
        prompt = {
            name: tensor.clone().requires_grad_(trainable) for name, tensor in start.items() if name not in HEAD_PARAMS
        }
        optimiser = adamw(prompt.values(), self.lr, config.weight_decay)
        head = None
        if self.has_head and config.frozen != "head":
            head = Head(start, batch, config.head_lr, config.penalty, config.prototypes)
        best = BestStep(start, score)
        for step in range(config.steps):
            if trainable or step == 0:
                vectors = self.vectors(prompt, minibatches, batch)
            params = start | prompt
            if head:
                params |= head.train(vectors, config.head_steps)
            best.update(params)
            if trainable and step + 1 < config.steps:  # the head is trained last, so that it fits the prompt
                minimise(optimiser, batch.loss(apply_head(params, vectors, batch.regression)).sum())
        return best.params

    def predict(self, prompts: Sequence[Tensors], items: Tensor) -> Tensor:
        params = stack_params(prompts)
        parts = [self._predict(params, len(prompts), graphs) for graphs in self.graphs.batches(items, MINIBATCH_NODES)]
        counts = [len(prompt["bias" if "bias" in prompt else "tokens"]) for prompt in prompts]
        outputs = torch.cat(parts, 1) if parts else torch.zeros(len(prompts), 0, max(counts), device=self.device)
        if "range" not in params:
            return probabilities(outputs.mT, counts)
        low, span = params["range"].T[..., None, None]
        return low + span * outputs

    def _predict(self, params: Tensors, count: int, graphs: GraphBatch) -> Tensor:
        """Return the [prompts, graphs, outputs] results, computed for a group of prompts at a time.

        All groups reuse one minibatch, which has a copy of the graphs for each prompt of a group.
        """
        copies = min(count, max(1, int(MINIBATCH_NODES * PREDICT_SHARE) // len(graphs.nodes)))
        task = torch.arange(copies).repeat_interleave(graphs.graphs)
        prompted = self._prompted(repeated(graphs, copies), task, copies)
        outputs = []
        for first in range(0, count, copies):
            index = torch.arange(first, first + copies, device=self.device).clamp(max=count - 1)
            group = {name: tensor[index] for name, tensor in params.items()}
            outputs.append(apply_head(group, self.encode(group, prompted).unflatten(0, (copies, -1)), "range" in group))
        return torch.cat(outputs)[:count]
