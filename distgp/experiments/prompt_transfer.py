"""All in One's transfer: tune on a source task, then carry prompt and head to a task at another level or store.

Tasks are binary and balanced. Within one store both have the same two classes, and an edge counts where both its ends
have one of them. Across stores the classes are unrelated.
"""

import dataclasses
import statistics
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from pydantic import Field, PositiveInt

from distgp.config import Config
from distgp.errors import InputError
from distgp.experiments._context import ExperimentContext
from distgp.experiments._prompting import in_full, open_tuner_spec
from distgp.sampling import keys
from distgp.store.manifest import Label, Level
from distgp.tasks.metrics import TestSet
from distgp.tasks.stored import StoredLabels, majority_labels, stored_labels
from distgp.tasks.task import Examples, Task
from distgp.tuning.spec import TunerSpec

#: What each way of transferring tunes on the target task.
WAYS: dict[str, dict[str, Any]] = {
    "hard": {"steps": 0},
    "fine-tune": {"frozen": "prompt"},
    "prompt": {"frozen": "head"},
}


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


@dataclass(frozen=True)
class _Side:
    spec: TunerSpec
    floor: TunerSpec
    labels: StoredLabels

    @staticmethod
    def of(settings: Settings, context: ExperimentContext, store: str | None, level: Level) -> "_Side":
        floor, options = open_tuner_spec(context, store, level), settings.tune
        graph = floor.graph
        if level == "graph" and not graph.graphs:
            labels = majority_labels(graph, stored_labels(graph.store, "node"), context.seed)
            floor, options = dataclasses.replace(floor, level="node"), {"readout": "mean", **options}
        else:
            labels = stored_labels(graph.store, level, edge_rule="same")
        spec = dataclasses.replace(floor, method=settings.method, options=in_full(settings.method, options))
        return _Side(spec, floor, labels)

    def classes(self, needed: int) -> list[Label]:
        counts = np.bincount(self.labels.labels) if self.labels.classes else np.zeros(0)
        return [name for name, count in zip(self.labels.classes or [], counts, strict=False) if count >= needed]

    def draw(self, names: list[Label], random: np.random.Generator) -> list[np.ndarray]:
        """The items of each of these classes, shuffled."""
        labels = self.labels
        return [random.permutation(labels.items[labels.labels == (labels.classes or []).index(n)]) for n in names]


def _examples(sides: list[np.ndarray], count: int) -> Examples:
    count = min(count, *map(len, sides))
    items = np.concatenate([side[:count] for side in sides])
    return Examples(torch.from_numpy(items), torch.arange(2).repeat_interleave(count))


def _transfer(shared: tuple[Settings, _Side, _Side], number: int) -> dict[str, dict[str, float]]:
    """Each way's scores on one pair of tasks."""
    settings, source, target = shared
    random, shots = np.random.default_rng(keys.subkey(source.spec.seed, "transfer", number)), settings.shots
    same = source.spec.graph.manifest.fingerprint == target.spec.graph.manifest.fingerprint
    theirs, ours = source.classes(shots), target.classes(2 * shots)
    if same:
        theirs = ours = [name for name in ours if name in theirs]
    if min(len(theirs), len(ours)) < 2:
        raise InputError(f"experiment: transfer needs two classes with {2 * shots} items on each side. Lower shots.")
    theirs = [theirs[n] for n in random.permutation(len(theirs))[:2]]
    ours = theirs if same else [ours[n] for n in random.permutation(len(ours))[:2]]
    known, sides = _examples(source.draw(theirs, random), shots), target.draw(ours, random)
    task, rest = Task(number, ours, _examples(sides, shots)), [side[shots:] for side in sides]
    if same:  # the source's labels would give away those of the items that they touch
        rest = [side[~np.isin(side, known.items.numpy()).reshape(len(side), -1).any(1)] for side in rest]
    test = _examples(rest, settings.test_items)
    if not len(test.labels):
        raise InputError("experiment: the source task's items leave none to test on. Lower shots.")
    start = source.spec.tuner.fit([Task(number, theirs, known)])[0].tensors
    own = target.spec
    benches = {way: dataclasses.replace(own, options={**own.options, **WAYS[way]}, start=start) for way in WAYS}
    test_set = TestSet(test.items, test.labels[None])
    return {
        way: test_set.score(spec.predict([spec.tuner.fit([task])[0].tensors], test.items))[0].scores
        for way, spec in (benches | {"no transfer": own, "floor": target.floor}).items()
    }


def run(settings: Settings, context: ExperimentContext) -> list[dict[str, Any]]:
    source = _Side.of(settings, context, settings.source, settings.source_level)
    target = _Side.of(settings, context, settings.target, settings.target_level)
    target = dataclasses.replace(target, floor=context.executor.once(TunerSpec.prepared, target.floor)[0])
    found = list(context.executor.map(_transfer, (settings, source, target), range(settings.tasks)))
    metrics = ("accuracy", "macro_f1", "auroc")
    return [
        {"way": way, **{metric: statistics.fmean(one[way][metric] for one in found) for metric in metrics}}
        for way in found[0]
    ]
