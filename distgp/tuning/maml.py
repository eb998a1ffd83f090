"""MAML over a prompt and its head (Finn et al., ICML 2017, as in All in One). One Ray task does a chunk of episodes."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, reduce
from itertools import chain
from typing import cast

import numpy as np
import torch
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor

from distgp.config import Config
from distgp.io.tensors import Tensors
from distgp.nn.features import unit
from distgp.nn.prompted import PromptedGraphs
from distgp.representation.context import PicklesFieldsOnly
from distgp.sampling.batches import to_device
from distgp.tasks.episodes import Episodes, Kind, level_of
from distgp.tasks.task import PaddedTasks, Task
from distgp.tuning.base import TunerSpec
from distgp.tuning.methods.descent import apply_head, with_prototypes
from distgp.tuning.methods.input_prompt import InputPrompt

#: The number of episodes in a chunk. It is fixed, so that gradients are summed alike on any number of workers.
CHUNK = 4

COSTLIEST_FIRST: tuple[Kind, ...] = ("subgraph", "graph", "edge", "node")

Loss = Callable[[Tensors], Tensor]
#: Parameters and gradients on their way between processes. Tensors are much slower to pickle.
Arrays = dict[str, np.ndarray]
Work = tuple[Arrays, list[Kind], range]
MapWork = Callable[[Iterable[Work]], Iterable[list[tuple[Arrays, float]]]]


class MamlConfig(Config):
    #: α and J: each task adapts by this many steps of plain gradient descent on its support set.
    inner_lr: PositiveFloat = 0.01
    inner_steps: PositiveInt = 2
    #: β, Adam's rate on the query losses, for the prompt and for the head. All in One's prompt gets 0.03 by default.
    #: The paper has 0.001 for both, at which a head drifts by more than a task adapts it.
    outer_lr: PositiveFloat = 0.01
    outer_head_lr: PositiveFloat = 0.0001
    #: Whether the meta-gradient leaves out the Hessian.
    first_order: bool = False
    #: The number of episodes in each step, and of those on held-out tasks that compare the result with a random start.
    episodes: PositiveInt = 8
    test_episodes: PositiveInt = 64


def adapt(start: Tensors, tasks: int, loss: Loss, config: MamlConfig, second_order: bool) -> Tensors:
    """Return each task's parameters after J steps of u ← u − α ∇loss(u) from `start`, with the task as first axis.

    With `second_order`, those steps can themselves be differentiated.
    """
    params = {name: tensor.expand(tasks, *tensor.shape) for name, tensor in start.items()}
    for _ in range(config.inner_steps):
        total = loss(params).sum()
        grads = torch.autograd.grad(total, list(params.values()), create_graph=second_order, materialize_grads=True)
        params = {name: params[name] - config.inner_lr * grad for name, grad in zip(params, grads, strict=True)}
    return params


def _leaves(tensors: Tensors) -> Tensors:
    return {name: tensor.detach().requires_grad_() for name, tensor in tensors.items()}


def meta_gradient(start: Tensors, tasks: int, support: Loss, query: Loss, config: MamlConfig) -> tuple[Tensors, float]:
    """Return the gradient and the value of Σ_i query_i(u adapted on support_i). Each loss gives one value a task."""
    start = _leaves(start)
    total = query(adapt(start, tasks, support, config, not config.first_order)).sum()
    grads = torch.autograd.grad(total, list(start.values()), materialize_grads=True)
    return dict(zip(start, grads, strict=True)), total.item()


def _arrays(tensors: Tensors) -> Arrays:
    return {name: tensor.cpu().numpy() for name, tensor in tensors.items()}


def _summed(parts: Sequence[tuple[Arrays, float]]) -> tuple[Arrays, float]:
    """Add up gradients and losses in the order given."""
    grads, losses = zip(*parts, strict=True)
    return {name: reduce(np.add, (part[name] for part in grads)) for name in grads[0]}, sum(losses)


def chunked(first: int, count: int) -> list[range]:
    return [range(start, min(start + CHUNK, first + count)) for start in range(first, first + count, CHUNK)]


@contextmanager
def _one_thread() -> Iterator[None]:
    """Run torch on one thread, as Ray's workers do, because sums round differently on more."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


class AdaptationProblem:
    """Some tasks' support and query sets, as functions of their parameters u. The first axis is the task."""

    def __init__(self, tuner: InputPrompt, tasks: list[Task]) -> None:
        self._tuner = tuner
        self.support = PaddedTasks.of(tasks, tuner.device)
        self.query = PaddedTasks.of(tasks, tuner.device, validation=True)
        self._support_graphs = tuner.minibatches(self.support)
        self._query_graphs = tuner.minibatches(self.query)

    def _vectors(self, params: Tensors, graphs: list[PromptedGraphs], batch: PaddedTasks) -> Tensor:
        """Return the [tasks, examples, width] vectors, scaled to a fixed length if a head reads them.

        α then means the same for every encoder. The prompt also cannot learn to lengthen the vectors, which would speed
        up the inner steps until they overshoot.
        """
        vectors = self._tuner.vectors(params, graphs, batch)
        return unit(vectors) * self._tuner.context.encoder.width**0.5 if self._tuner.has_head else vectors

    @property
    def _has_prototypes(self) -> bool:
        return self._tuner.has_head and self._tuner.config.prototypes

    def support_loss(self, params: Tensors) -> Tensor:
        """Return each task's loss on its support set."""
        vectors = self._vectors(params, self._support_graphs, self.support)
        if self._has_prototypes:
            params = with_prototypes(params, vectors, self.support)
        return self.support.loss(apply_head(params, vectors))

    def query_logits(self, params: Tensors) -> Tensor:
        """Return the [tasks, queries, 2] logits of the query sets. Any prototypes are those of the support sets."""
        vectors = self._vectors(params, self._query_graphs, self.query)
        if self._has_prototypes:
            params = with_prototypes(params, self._vectors(params, self._support_graphs, self.support), self.support)
        return apply_head(params, vectors)

    def query_loss(self, params: Tensors) -> Tensor:
        """Return each task's loss on its query set."""
        return self.query.loss(self.query_logits(params))


@dataclass
class Maml(PicklesFieldsOnly):
    """A meta-learning problem. It is sent to each worker once, and keeps its encoder and the items' graphs there."""

    spec: TunerSpec
    episodes: Episodes
    config: MamlConfig
    #: The typical size of a vector's entry. Here the head reads vectors scaled to entries of about 1, but not in
    #: tuning.
    scale: float = 1.0

    @cached_property
    def _tuners(self) -> dict[Kind, InputPrompt]:
        def tuner(kind: Kind) -> InputPrompt:
            options = {**self.spec.options, "readout": "mean"} if kind == "subgraph" else self.spec.options
            return cast(InputPrompt, dataclasses.replace(self.spec, level=level_of(kind), options=options).tuner)

        with _one_thread():
            return {kind: tuner(kind) for kind in self.episodes.problems["train"]}

    def prepared(self) -> tuple["Maml", Tensors]:
        """Measure `scale`. Return this object, and the parameters that tuning begins with if it has no start."""
        kind, tasks = next(iter(self.episodes.tasks("train", range(CHUNK)).items()))
        tuner = self._tuners[kind]
        tuner.prepare()
        start = tuner.initial(2)
        batch = PaddedTasks.of(tasks, tuner.device)
        if "weight" in start:
            params = {name: tensor.to(tuner.device).expand(CHUNK, *tensor.shape) for name, tensor in start.items()}
            with _one_thread():
                self.scale = float(tuner.vectors(params, tuner.minibatches(batch), batch).square().mean().sqrt()) or 1.0
        return self, self._tuners.get("edge", tuner).initial(2)  # whose head is the widest

    def for_tuning(self, start: Tensors) -> Tensors:
        """Return the learned parameters with a head that reads unscaled vectors, as tuning does."""
        return {name: tensor / self.scale if name == "weight" else tensor for name, tensor in start.items()}

    def problem(self, kind: Kind, tasks: list[Task]) -> AdaptationProblem:
        return AdaptationProblem(self._tuners[kind], tasks)

    @_one_thread()
    def gradient(self, work: Work) -> list[tuple[Arrays, float]]:
        """Return, for each kind of task in `work`, the summed meta-gradient and query loss of its training episodes."""
        arrays, kinds, episodes = work
        start = {name: torch.tensor(array, device=self.spec.device) for name, array in arrays.items()}
        results = []
        for kind in kinds:
            tasks = [self.episodes.task("train", kind, number) for number in episodes]
            problem = self.problem(kind, tasks)
            grads, loss = meta_gradient(start, len(tasks), problem.support_loss, problem.query_loss, self.config)
            results.append((_arrays(grads), loss))
        return results

    def total_gradient(
        self, start: Tensors, chunks: Sequence[range], map_work: MapWork, workers: int
    ) -> tuple[Tensors, float]:
        """Return the meta-gradient and loss over these chunks and all kinds. `map_work` maps `gradient` over workers.

        Each worker's last chunk is cut up by kind, so that they all end on short calls and finish together.
        """
        kinds = list(self.episodes.problems["train"])
        arrays = _arrays(start)
        work = [(arrays, kinds, chunk) for chunk in chunks[:-workers]]
        work += [(arrays, [kind], chunk) for kind in COSTLIEST_FIRST if kind in kinds for chunk in chunks[-workers:]]
        order = [(kind, chunk) for _, work_kinds, chunk in work for kind in work_kinds]
        results = dict(zip(order, chain.from_iterable(map_work(work)), strict=True))
        grads, loss = _summed([_summed([results[kind, chunk] for kind in kinds]) for chunk in chunks])
        return {name: torch.tensor(array) for name, array in grads.items()}, loss

    @_one_thread()
    def evaluate(self, work: tuple[dict[str, Tensors], range]) -> dict[str, list[float]]:
        """Return each task's query accuracy and loss in these test episodes, after adapting from each named start."""
        starts, episodes = work
        scores: dict[str, list[float]] = {}
        for kind, tasks in self.episodes.tasks("test", episodes).items():
            problem = self.problem(kind, tasks)
            batch = problem.query
            for name, start in to_device(starts, torch.device(self.spec.device)).items():
                params = adapt(_leaves(start), len(tasks), problem.support_loss, self.config, second_order=False)
                with torch.no_grad():
                    logits = problem.query_logits(params)
                scores.setdefault(f"accuracy{name}", []).extend(batch.mean(logits.argmax(2) == batch.labels).tolist())
                scores.setdefault(f"loss{name}", []).extend(batch.loss(logits).tolist())
        return scores

    def baseline_accuracies(self, method: str) -> list[float]:
        """Return the query accuracy of the method "floor" or "baseline" on each task of the test episodes."""
        results = []
        for kind, tasks in self.episodes.tasks("test", range(self.config.test_episodes)).items():
            spec = dataclasses.replace(self.spec, method=method, options={}, level=level_of(kind))
            for task, prompt in zip(tasks, spec.tuner.fit(tasks), strict=True):
                assert task.validation is not None
                predicted = spec.predict([prompt.tensors], task.validation.about)[0].argmax(1)
                results.append(float((predicted == task.validation.labels).float().mean()))
        return results
