"""All in One's studies of prompts: their error bound, their size, and their transfer between tasks."""

from dataclasses import replace
from functools import partial
from itertools import product
from statistics import fmean
from typing import Any, Literal, cast, get_args

import numpy as np
import torch
from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor

from distgp.errors import InputError
from distgp.experiments.context import Experiment, ExperimentContext, Rows, tune_and_score, tuner_options
from distgp.formats.manifest import Label, Level
from distgp.io.tensors import Tensors
from distgp.ops.products import pool
from distgp.sampling import keys
from distgp.sampling.batches import to_device
from distgp.tasks.drawn import majority_labels, stored_labels
from distgp.tasks.items import Items
from distgp.tasks.metrics import TestSet
from distgp.tasks.task import Examples, PaddedTasks, Task
from distgp.tuning.base import TunerSpec
from distgp.tuning.methods.descent import HEAD_PARAMS, optimise
from distgp.tuning.methods.input_prompt import MINIBATCH_NODES, InputPrompt, stack_params

Operation = Literal["drop nodes", "drop edges", "mask features"]

#: For each way of transferring, the options with which the target task is tuned.
WAYS: dict[str, dict[str, Any]] = {
    "hard": {"steps": 0},
    "fine-tune": {"frozen": "prompt"},
    "prompt": {"frozen": "head"},
}
METRICS = ("accuracy", "macro_f1", "auroc")


def floor_spec(context: ExperimentContext, store: str | None, level: Level | None = None) -> TunerSpec:
    """Return the floor's spec with the job's model, by default on its first store and at that store's own level."""
    if not context.stores:
        raise InputError('experiment: this one needs a store. Add a "shard" section.')
    graph = context.graph(next(iter(context.stores)) if store is None else store)
    model = context.model()
    model.check(graph.store)
    model = context.executor.once(model.adapted, graph)
    level = level or ("graph" if graph.graphs else "node")
    return TunerSpec("floor", {}, model, graph, level, context.executor.device, context.seed)


def with_method(spec: TunerSpec, method: str, options: dict[str, Any]) -> TunerSpec:
    return replace(spec, method=method, options=tuner_options(method, options, "experiment"))


def embed(tuner: InputPrompt, items: Tensor, operation: Operation | None, ratio: float) -> Tensor:
    """Return the [items, width] vectors f(g(G)) of the graphs after `operation`. No graph loses its first node."""
    key = keys.subkey(tuner.context.seed, "operation")
    vectors = []
    for graphs in tuner.graphs.batches(items, MINIBATCH_NODES):
        batch = to_device(graphs.with_features(tuner.context.sampler.x.take(graphs.nodes)), tuner.device)
        edges = batch.block.pattern
        first = batch.nodes[batch.ptr[:-1]][batch.graph]
        kept = torch.ones_like(first, dtype=torch.float32)
        if operation == "drop nodes":
            kept = ((keys.uniform(key, first, batch.nodes) >= ratio) | (batch.nodes == first)).float()
            batch = batch.with_weights(kept[edges.row] * kept[edges.col])
        elif operation == "drop edges":
            ends = torch.stack([batch.nodes[edges.row], batch.nodes[edges.col]]).sort(0).values
            batch = batch.with_weights((keys.uniform(key, first[edges.row], *ends) >= ratio).float())
        elif operation == "mask features":
            columns = torch.arange(batch.x.shape[1], device=first.device)
            batch = batch.with_features(batch.x * (keys.uniform(key, first[:, None], columns) >= ratio))
        vectors.append(pool(tuner.context.encoder(batch) * kept[:, None], batch.ptr) / pool(kept[:, None], batch.ptr))
    return torch.cat(vectors)


class ErrorBound(Experiment):
    """All in One's error bound: how closely a prompt can stand in for an operation g on the graph.

    A prompt is fitted to minimise ‖f(prompted G) − f(g(G))‖₂, where f is the frozen encoder with mean pooling.
    """

    store: str | None = None
    #: The number of graphs to fit: whole graphs of a collection, or induced graphs of a single one.
    graphs: PositiveInt = 32
    #: The share of nodes, edges or feature columns that an operation removes.
    ratio: float = Field(0.2, gt=0, lt=1)
    tokens: list[PositiveInt] = Field(default=[3, 5, 10])
    insert: Literal["link", "add"] = "add"
    #: Whether one prompt must serve all graphs. Otherwise each has its own.
    shared: bool = False
    steps: PositiveInt = 100
    lr: PositiveFloat = 0.02

    def run(self, context: ExperimentContext) -> Rows:
        """Return for each prompt its error under each operation, and the mean share of the error that it removes."""
        spec = floor_spec(context, self.store)
        population = spec.graph.graphs or spec.graph.nodes
        items = torch.randperm(population, generator=keys.generator(context.seed, "graphs"))[: self.graphs]
        operations = get_args(Operation)
        cases = list(product([0, *self.tokens], operations))
        errors = dict(zip(cases, context.starmap(partial(self._errors, spec, items), cases), strict=True))
        rows = [{"prompt": "none", **{g: errors[0, g][0] for g in operations}, "reduction": 0.0}]
        for tokens in (0, *self.tokens):
            name = f"{tokens} tokens" if tokens else "one vector"
            shares = [1 - after / before for before, after in (errors[tokens, g] for g in operations) if before > 0]
            reduction = sum(shares) / max(1, len(shares))
            rows.append({"prompt": name, **{g: errors[tokens, g][1] for g in operations}, "reduction": reduction})
        return rows

    def _errors(self, spec: TunerSpec, items: Tensor, tokens: int, g: Operation) -> tuple[float, float]:
        """Return the mean error without a prompt, and with the best prompt of `tokens` tokens, or with 0 one vector."""
        method, options = ("all-in-one", {"tokens": tokens, "insert": self.insert}) if tokens else ("gpf", {})
        if tokens:  # the error is measured on the encoder's own output
            options |= {"normalise": False, "neutral_start": False}
        tuner = cast(InputPrompt, with_method(spec, method, {"readout": "mean", **options}).tuner)
        groups = items[None] if self.shared else items[:, None]
        batch = PaddedTasks.of(
            [Task("", None, Examples(Items(spec.level, group.numpy()), torch.zeros(len(group)))) for group in groups],
            tuner.device,
        )
        minibatches = tuner.minibatches(batch)
        original = embed(tuner, items, None, self.ratio).unflatten(0, groups.shape)
        target = embed(tuner, items, g, self.ratio).unflatten(0, groups.shape)

        def error(prompts: Tensors) -> Tensor:
            return (tuner.vectors(prompts, minibatches, batch) - target).norm(dim=2).mean(1)

        start = {name: tensor.to(tuner.device) for name, tensor in tuner.initial(1).items() if name not in HEAD_PARAMS}
        fitted = optimise(stack_params([start] * len(groups)), error, self.steps, self.lr, lambda p: -error(p))
        return float((original - target).norm(dim=2).mean()), float(error(fitted).mean())


class Parameters(Experiment):
    """The number of parameters that a task learns under each prompt, beside those that fine-tuning would train."""

    store: str | None = None
    classes: int = Field(2, ge=2)
    tokens: PositiveInt = 10

    def run(self, context: ExperimentContext) -> Rows:
        spec = floor_spec(context, self.store)
        encoder = sum(parameter.numel() for parameter in spec.model.encoder().parameters())
        tokens = {"tokens": self.tokens}
        prompts: dict[str, tuple[str, dict[str, Any]]] = {
            "all-in-one": ("all-in-one", tokens),
            "all-in-one, learnable structure": ("all-in-one", tokens | {"structure": "learnable"}),
            "all-in-one, head-free": ("all-in-one", tokens | {"answer": "match"}),
            "gpf": ("gpf", {}),
            "gpf-plus": ("gpf-plus", {}),
        }
        rows = []
        for name, (method, options) in prompts.items():
            tuner = cast(InputPrompt, with_method(spec, method, options).tuner)
            sizes = {key: tensor.numel() for key, tensor in tuner.initial(self.classes).items()}
            head = sum(sizes.get(key, 0) for key in HEAD_PARAMS)
            prompt = sum(sizes.values()) - head
            rows.append({"method": name, "prompt": prompt, "head": head, "encoder": encoder, "ratio": prompt / encoder})
        return rows


class _Domain:
    """The source or the target: a store at one level, with its labels and tuners."""

    def __init__(self, settings: "PromptTransfer", context: ExperimentContext, store: str | None, level: Level) -> None:
        self.floor = floor_spec(context, store, level)
        graph = self.floor.graph
        options = settings.tune
        if level == "graph" and not graph.graphs:
            self.stored = majority_labels(graph, stored_labels(graph.store, "node"), context.seed)
            self.floor = replace(self.floor, level="node")
            options = {"readout": "mean", **options}
        else:
            self.stored = stored_labels(graph.store, level, edge_rule="same")
        self.spec = with_method(self.floor, settings.method, options)

    def classes(self, min_items: int) -> dict[Label, np.ndarray]:
        """Return the items of each class that has at least `min_items`."""
        stored = self.stored
        members = {name: stored.items[stored.labels == index] for index, name in enumerate(stored.classes or [])}
        return {name: items for name, items in members.items() if len(items) >= min_items}


def _balanced(level: Level, by_class: list[np.ndarray], count: int) -> Examples:
    count = min(count, *map(len, by_class))
    items = np.concatenate([members[:count] for members in by_class])
    return Examples(Items(level, items), torch.arange(2).repeat_interleave(count))


class PromptTransfer(Experiment):
    """All in One's transfer: tune on a source task, then carry prompt and head to a task at another level or store.

    Tasks are binary and balanced. Within one store both have the same two classes, and an edge counts where both its
    ends have one of them. Across stores the classes are unrelated.
    """

    source: str | None = None
    source_level: Level = "node"
    target: str | None = None
    target_level: Level = "node"
    method: Literal["all-in-one", "gpf", "gpf-plus"] = "all-in-one"
    #: The method's options.
    tune: dict[str, Any] = Field(default_factory=dict)
    #: The number of training items of each class in both tasks, and the most test items of each class.
    shots: PositiveInt = 100
    test_items: PositiveInt = 250
    tasks: PositiveInt = 5

    def run(self, context: ExperimentContext) -> Rows:
        source = _Domain(self, context, self.source, self.source_level)
        target = _Domain(self, context, self.target, self.target_level)
        target.floor = context.executor.once(TunerSpec.prepared, target.floor)[0]
        results = list(context.executor.map(partial(self._transfer, source), target, range(self.tasks)))
        return [{"way": way} | {m: fmean(task[way][m] for task in results) for m in METRICS} for way in results[0]]

    def _transfer(self, source: _Domain, target: _Domain, number: int) -> dict[str, dict[str, float]]:
        """Return the scores of each way of transferring, on one pair of tasks."""
        shots = self.shots
        rng = np.random.default_rng(keys.subkey(source.spec.seed, "transfer", number))
        source_items = source.classes(shots)
        target_items = target.classes(2 * shots)
        same_store = source.spec.graph.manifest.fingerprint == target.spec.graph.manifest.fingerprint
        source_classes = [name for name in target_items if name in source_items] if same_store else list(source_items)
        if min(len(source_classes), len(target_items)) < 2:
            raise InputError(
                f"experiment: transfer needs two classes with {2 * shots} items on each side. Lower shots."
            )
        source_classes = target_classes = [source_classes[n] for n in rng.permutation(len(source_classes))[:2]]
        if not same_store:
            target_classes = [list(target_items)[n] for n in rng.permutation(len(target_items))[:2]]
        source_train = _balanced(
            source.spec.level, [rng.permutation(source_items[name]) for name in source_classes], shots
        )
        shuffled = [rng.permutation(target_items[name]) for name in target_classes]
        task = Task(number, target_classes, _balanced(target.spec.level, shuffled, shots))
        rest = [items[shots:] for items in shuffled]
        if same_store:  # the source's labels would give away those of the items that they touch
            rest = [items[~Items(target.spec.level, items).involve(source_train.about.ids)] for items in rest]
        test = _balanced(target.spec.level, rest, self.test_items)
        if not len(test.labels):
            raise InputError("experiment: the source task's items leave none to test on. Lower shots.")
        start = source.spec.tuner.fit([Task(number, source_classes, source_train)])[0].tensors
        specs = {way: replace(target.spec, options={**target.spec.options, **WAYS[way]}, start=start) for way in WAYS}
        specs |= {"no transfer": target.spec, "floor": target.floor}
        return {
            way: tune_and_score(spec, [task], TestSet(test.about, test.labels[None]))[0] for way, spec in specs.items()
        }
