"""All in One's transfer: tune on a source task, then carry prompt and head to a task at another level or store.

Tasks are binary and balanced. Within one store both have the same two classes, and an edge counts where both its ends
have one of them. Across stores the classes are unrelated.
"""

from dataclasses import replace
from functools import partial
from statistics import fmean
from typing import Any, Literal

import numpy as np
import torch
from pydantic import Field, PositiveInt

from distgp.config import Config
from distgp.errors import InputError
from distgp.experiments.all_in_one.specs import floor_spec, with_method
from distgp.experiments.context import ExperimentContext, Rows, tune_and_score
from distgp.formats.manifest import Label, Level
from distgp.sampling import keys
from distgp.tasks.metrics import TestSet
from distgp.tasks.stored import majority_labels, stored_labels
from distgp.tasks.task import Examples, Task
from distgp.tuning.spec import TunerSpec

#: What each way of transferring tunes on the target task.
WAYS: dict[str, dict[str, Any]] = {
    "hard": {"steps": 0},
    "fine-tune": {"frozen": "prompt"},
    "prompt": {"frozen": "head"},
}
METRICS = ("accuracy", "macro_f1", "auroc")


class Settings(Config):
    source: str | None = None
    source_level: Level = "node"
    target: str | None = None
    target_level: Level = "node"
    method: Literal["all-in-one", "gpf", "gpf-plus"] = "all-in-one"
    #: The method's options.
    tune: dict[str, Any] = Field(default_factory=dict)
    #: For each class: the training items of both tasks, and at most so many test items.
    shots: PositiveInt = 100
    test_items: PositiveInt = 250
    tasks: PositiveInt = 5


class _Domain:
    """The source or the target: a store at one level, with its labels and tuners."""

    def __init__(self, settings: Settings, context: ExperimentContext, store: str | None, level: Level) -> None:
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
        """The items of each class that has enough."""
        stored = self.stored
        members = {name: stored.items[stored.labels == index] for index, name in enumerate(stored.classes or [])}
        return {name: items for name, items in members.items() if len(items) >= min_items}


def _balanced(by_class: list[np.ndarray], count: int) -> Examples:
    count = min(count, *map(len, by_class))
    items = np.concatenate([members[:count] for members in by_class])
    return Examples(torch.from_numpy(items), torch.arange(2).repeat_interleave(count))


def _transfer(settings: Settings, source: _Domain, target: _Domain, number: int) -> dict[str, dict[str, float]]:
    """Each way's scores on one pair of tasks."""
    shots = settings.shots
    rng = np.random.default_rng(keys.subkey(source.spec.seed, "transfer", number))
    source_items = source.classes(shots)
    target_items = target.classes(2 * shots)
    same_store = source.spec.graph.manifest.fingerprint == target.spec.graph.manifest.fingerprint
    source_classes = [name for name in target_items if name in source_items] if same_store else list(source_items)
    if min(len(source_classes), len(target_items)) < 2:
        raise InputError(f"experiment: transfer needs two classes with {2 * shots} items on each side. Lower shots.")
    source_classes = target_classes = [source_classes[n] for n in rng.permutation(len(source_classes))[:2]]
    if not same_store:
        target_classes = [list(target_items)[n] for n in rng.permutation(len(target_items))[:2]]
    source_train = _balanced([rng.permutation(source_items[name]) for name in source_classes], shots)
    shuffled = [rng.permutation(target_items[name]) for name in target_classes]
    task = Task(number, target_classes, _balanced(shuffled, shots))
    rest = [items[shots:] for items in shuffled]
    if same_store:  # the source's labels would give away those of the items that they touch
        rest = [items[~np.isin(items, source_train.items.numpy()).reshape(len(items), -1).any(1)] for items in rest]
    test = _balanced(rest, settings.test_items)
    if not len(test.labels):
        raise InputError("experiment: the source task's items leave none to test on. Lower shots.")
    start = source.spec.tuner.fit([Task(number, source_classes, source_train)])[0].tensors
    specs = {way: replace(target.spec, options={**target.spec.options, **WAYS[way]}, start=start) for way in WAYS}
    specs |= {"no transfer": target.spec, "floor": target.floor}
    return {way: tune_and_score(spec, [task], TestSet(test.items, test.labels[None]))[0] for way, spec in specs.items()}


def run(settings: Settings, context: ExperimentContext) -> Rows:
    source = _Domain(settings, context, settings.source, settings.source_level)
    target = _Domain(settings, context, settings.target, settings.target_level)
    target.floor = context.executor.once(TunerSpec.prepared, target.floor)[0]
    results = list(context.executor.map(partial(_transfer, settings, source), target, range(settings.tasks)))
    return [{"way": way} | {m: fmean(task[way][m] for task in results) for m in METRICS} for way in results[0]]
