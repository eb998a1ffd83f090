"""What the prompts that sit before a frozen encoder share: item graphs, a linear head, and the tuning loop."""

import dataclasses
from abc import abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import Any, Literal, TypeVar

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from distgp.errors import InputError
from distgp.io.tensors import Tensors
from distgp.nn.optim import adamw, minimise
from distgp.nn.prompted import PromptedGraphs
from distgp.sampling.batches import GraphBatch, to_device
from distgp.sampling.induced import SubgraphConfig
from distgp.sampling.item_graphs import ItemGraphs, repeated
from distgp.tasks.task import PaddedTasks, Task
from distgp.tuning.base import Prompt, Tuner, TunerConfig, join_ends, probabilities, stack
from distgp.tuning.methods.head import HEAD, Best, Head, answer

#: Nodes that go through the encoder at once. A chunk with more holds the activations of only this many.
PIECE_NODES = 1 << 17


class InputPromptConfig(SubgraphConfig, TunerConfig):
    #: The embeddings of the item's own nodes; the product of a pair's; or the mean over its whole graph.
    readout: Literal["targets", "product", "mean"] = "targets"
    #: Each step trains the head `head_steps` times and then, except for the last, the prompt once.
    steps: int = Field(40, ge=0)
    head_steps: PositiveInt = 3
    #: The prompt's. Default: 0.003; for All in One 0.001, or 0.01 without a head.
    lr: PositiveFloat | None = None
    head_lr: PositiveFloat = 0.01
    weight_decay: NonNegativeFloat = 0.0
    #: The weight of the head's squared norm, against the summed loss of a task's examples. Default: 10; for values, 1.
    penalty: NonNegativeFloat | None = None
    #: The part that stays as it starts.
    frozen: Literal["none", "prompt", "head"] = "none"


C = TypeVar("C", bound=InputPromptConfig)


def stacked(parameters: Sequence[Tensors]) -> Tensors:
    """With the task as a new first axis, and the axis after it padded."""
    return {name: stack(parameters, name) for name in parameters[0]}


class InputPrompt(Tuner[C]):
    """A task's parameters are its prompt's tensors, and `weight` and `bias` if it has a head.

    A regression's values are scaled to [0, 1] by those of its training items, and its prompt keeps them as `range`.
    """

    REGRESSION = True
    TAKES_START = True
    CHUNK = 1024
    COST = 3e-3

    @abstractmethod
    def initial(self, outputs: int) -> Tensors:
        """One task's untrained parameters, on the CPU."""

    @abstractmethod
    def encode(self, parameters: Tensors, graphs: PromptedGraphs) -> Tensor:
        """[graphs, width] vectors, each under the prompt of its own task."""

    @property
    def headed(self) -> bool:
        return True

    @property
    def lr(self) -> float:
        return self.config.lr or 0.003

    @property
    def token_nodes(self) -> int:
        """The nodes that a prompt adds to a graph."""
        return 0

    def describe(self, parameters: Tensors, pieces: Sequence[PromptedGraphs]) -> list[tuple[Tensors, dict[str, Any]]]:
        """For each task: further tensors to save, and notes for the user."""
        return [({}, {}) for _ in next(iter(parameters.values()))]

    @cached_property
    def graphs(self) -> ItemGraphs:
        return ItemGraphs(self.context.graph, self.context.level, self.config, self.context.seed)

    def prepare(self) -> list[str]:
        _ = self.context.sampler, self.graphs
        return []

    def new_head(self, outputs: int) -> Tensors:
        width = self.context.encoder.width * (1 + self._joins)
        return {"weight": torch.zeros(outputs, width), "bias": torch.zeros(outputs)}

    @property
    def _joins(self) -> bool:
        return self.context.level == "edge" and self.config.readout == "targets" and self.headed

    def _read_out(self, own: Tensor) -> Tensor:
        """A head reads a pair's mean as it reads a node, so it can move between levels; then how alike the ends are."""
        if self._joins:
            return join_ends(own) * own.mean(1).norm(dim=1, keepdim=True)
        return own[:, 0] * own[:, 1] if self.config.readout == "product" and own.shape[1] == 2 else own.mean(1)

    def _prompted(self, graphs: GraphBatch, task: Tensor, tasks: int) -> PromptedGraphs:
        encoder, rows = self.context.encoder, self.context.sampler.x
        readout = None if self.config.readout == "mean" else self._read_out
        graphs, task = to_device((graphs, task), self.device)
        return PromptedGraphs(encoder, rows, graphs, task, tasks, self.token_nodes, readout)

    def lay_out(self, batch: PaddedTasks) -> list[PromptedGraphs]:
        """The graphs of the batch's examples, ready for `vectors`."""
        mask, pieces, done = batch.mask.cpu(), [], 0
        task = mask.nonzero()[:, 0]
        for graphs in self.graphs.pieces(batch.items[batch.index.cpu()[mask]], PIECE_NODES):
            pieces.append(self._prompted(graphs, task[done : done + graphs.graphs], len(mask)))
            done += graphs.graphs
        return pieces

    def vectors(self, parameters: Tensors, pieces: Sequence[PromptedGraphs], batch: PaddedTasks) -> Tensor:
        """[tasks, examples, width], zero where padded."""
        if len(pieces) > 1 and torch.is_grad_enabled():
            rows = torch.cat([checkpoint(self.encode, parameters, piece, use_reentrant=False) for piece in pieces])
        else:
            rows = torch.cat([self.encode(parameters, piece) for piece in pieces])
        mask = batch.mask
        padded = rows.new_zeros(mask.numel(), rows.shape[1]).index_copy(0, mask.flatten().nonzero()[:, 0], rows)
        return padded.unflatten(0, mask.shape)

    def _start(self, task: Task) -> Tensors:
        """Untrained parameters, with all of `context.start` that fits: a head fits only equally many classes."""
        own, start = self.initial(task.outputs), dict(self.context.start or {})
        if "weight" in own and "weight" in start:  # between pairs and other items, it gains or loses its second half
            missing = own["weight"].shape[1] - start["weight"].shape[1]
            start["weight"] = torch.nn.functional.pad(start["weight"], (0, missing))
        fitting = {name: start[name] for name in own if name in start and start[name].shape == own[name].shape}
        if self.config.frozen == "head" and "weight" not in fitting:
            raise InputError(
                f"frozen=head keeps the head of --start, but there is none with the {task.outputs} outputs of task "
                f'"{task.name}". Start from a task with as many classes, or leave out frozen.'
            )
        if start and (unfit := sorted(own.keys() - fitting.keys() - set(HEAD))):
            raise InputError(
                f'--start has no {unfit[0]} of the shape {list(own[unfit[0]].shape)} that task "{task.name}" needs. '
                "Keep the start's own settings; without a head, the classes must be as many too."
            )
        return own | fitting

    def fit(self, tasks: Sequence[Task]) -> list[Prompt]:
        batch = PaddedTasks.of(tasks, self.device)
        held = PaddedTasks.of(tasks, self.device, validation=True) if any(task.validation for task in tasks) else None
        ranges: list[Tensors] = [{} for _ in tasks]
        if batch.regression:
            low, high = torch.stack([torch.stack(task.train.labels.aminmax()) for task in tasks]).to(self.device).T
            span = torch.where(high > low, high - low, 1)
            ranges = [{"range": pair} for pair in torch.stack([low, span], 1)]
            batch = dataclasses.replace(batch, labels=(batch.labels - low[:, None]) / span[:, None])
            held = held and dataclasses.replace(held, labels=(held.labels - low[:, None]) / span[:, None])
        starts, pieces = [self._start(task) for task in tasks], self.lay_out(batch)
        tuned = self._descend(to_device(stacked(starts), self.device), pieces, batch, held)
        described = self.describe(tuned, pieces)
        prompts = []
        for n, (start, scaling, (drawn, notes)) in enumerate(zip(starts, ranges, described, strict=True)):
            own = {name: tuned[name][n, : len(tensor)] for name, tensor in start.items()}
            drawn = {name: tensor[: len(own["tokens"])] for name, tensor in drawn.items()}
            prompts.append(Prompt(own | scaling | drawn, notes))
        return prompts

    def _descend(
        self, start: Tensors, pieces: list[PromptedGraphs], batch: PaddedTasks, held: PaddedTasks | None
    ) -> Tensors:
        """One pass through the encoder serves both the head's steps and the prompt's."""
        config = self.config
        prompt = {name: tensor.clone() for name, tensor in start.items() if name not in HEAD}
        learning = config.frozen != "prompt"
        optimiser = adamw([t.requires_grad_(learning) for t in prompt.values()], self.lr, config.weight_decay)
        held_pieces = self.lay_out(held) if held else []
        head = Head(start, batch, config.head_lr, config.penalty) if self.headed and config.frozen != "head" else None
        kept = Best(start)

        @torch.no_grad()
        def merit(now: Tensors) -> Tensor | None:
            return (
                held.validation_score(answer(now, self.vectors(now, held_pieces, held), held.regression))
                if held
                else None
            )

        with torch.enable_grad():
            for step in range(config.steps):
                if learning or not step:
                    vectors = self.vectors(prompt, pieces, batch)
                now = start | prompt
                if head:
                    now |= head.train(vectors, config.head_steps)
                kept.offer(now, merit(now))
                if learning and step + 1 < config.steps:  # the head has the last word, so that it fits the prompt
                    minimise(optimiser, batch.loss(answer(now, vectors, batch.regression)).sum())
        return kept.parameters

    def predict(self, prompts: Sequence[Tensors], items: Tensor) -> Tensor:
        parameters = stacked(prompts)
        found = [self._predict(parameters, len(prompts), graphs) for graphs in self.graphs.pieces(items, PIECE_NODES)]
        counts = [len(prompt["bias" if "bias" in prompt else "tokens"]) for prompt in prompts]
        outputs = torch.cat(found, 1) if found else torch.zeros(len(prompts), 0, max(counts), device=self.device)
        if "range" not in parameters:
            return probabilities(outputs.mT, counts)
        low, span = parameters["range"].T[..., None, None]
        return low + span * outputs

    def _predict(self, parameters: Tensors, count: int, graphs: GraphBatch) -> Tensor:
        """As many prompts at a time as fill a piece. They all use one layout, of that many copies of the graphs."""
        copies = min(count, max(1, PIECE_NODES // 16 // len(graphs.nodes)))
        task = torch.arange(copies).repeat_interleave(graphs.graphs)
        piece = self._prompted(repeated(graphs, copies), task, copies)
        outputs = []
        for first in range(0, count, copies):
            chosen = torch.arange(first, first + copies, device=self.device).clamp(max=count - 1)
            some = {name: tensor[chosen] for name, tensor in parameters.items()}
            outputs.append(answer(some, self.encode(some, piece).unflatten(0, (copies, -1)), "range" in some))
        return torch.cat(outputs)[:count]
