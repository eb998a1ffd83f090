"""The columns that `--explain` adds: each answer's views, and the labelled examples that weighed most."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from distgp.errors import InputError
from distgp.executor import pause
from distgp.formats.prompts import LINKS
from distgp.prediction.answers import Answers, Reasons
from distgp.prediction.selection import PromptReader, SavedTask
from distgp.tasks.items import Items
from distgp.tasks.task import Examples
from distgp.tuning.auto.tuner import Auto
from distgp.tuning.base import BLOCK, TunerSpec
from distgp.tuning.prompt_set import PromptSet

EXAMPLES = 5
#: Of a task with more labels, so many are weighed: evenly spaced ones.
MAX_LABELS = 8192
#: Bounds the answers × labels that are weighed at once.
VALUES_AT_ONCE = 1 << 22


def check_explainable(saved: PromptSet) -> None:
    record = saved.record
    if record.method != "auto":
        method = "--links" if record.method == LINKS else record.method
        raise InputError(f"--explain needs the views of the default method, and {saved.name} were tuned by {method}.")
    if not record.keeps_labels:
        raise InputError(f"--explain needs the labels, which {saved.name} of format version 1 lack. Tune again.")


@dataclass
class Explainer:
    spec: TunerSpec
    reader: PromptReader
    tasks: Sequence[SavedTask]
    #: False on a store of other data, where their labelled items mean nothing.
    names_examples: bool

    @torch.no_grad()
    def explained(self, answers: Answers) -> Answers:
        """A task's answers follow each other."""
        reasons = []
        starts = np.flatnonzero(np.diff(answers.tasks, prepend=-1))
        for start, stop in zip(starts, [*starts[1:], len(answers.tasks)], strict=False):
            task = self.tasks[answers.tasks[start]]
            examples = self._examples(task)
            size = min(BLOCK, VALUES_AT_ONCE // (len(examples.labels) if examples else 1))
            for rows in (slice(first, min(first + size, stop)) for first in range(start, stop, size)):
                pause()
                reasons.append(self._reasons(task, examples, answers.items[rows], answers.classes[rows]))
        return answers._replace(reasons=reasons)

    def _examples(self, task: SavedTask) -> Examples | None:
        if not self.names_examples:
            return None
        examples = self.reader.examples(task)
        if not len(examples.labels):  # a new export may have none of them
            return None
        return examples.subset(torch.arange(0, len(examples.labels), -(-len(examples.labels) // MAX_LABELS)))

    def _reasons(self, task: SavedTask, examples: Examples | None, items: Items, classes: np.ndarray) -> Reasons:
        tuner = self.spec.tuner
        assert isinstance(tuner, Auto)
        prompt = {name: tensor.to(self.spec.device) for name, tensor in self.reader.prompt(task).items()}
        found = tuner.explain(prompt, examples, items, torch.tensor(classes))
        slope = task.record.correction[0] if task.record.correction else 1.0
        views = slope * torch.stack([torch.zeros(len(items)), *found.views.values()], 1)[:, 1:]
        order = views.abs().argsort(dim=1, descending=True, stable=True)
        names = np.array(list(found.views), str)[order.numpy()]

        weights = slope * found.examples
        leaning = torch.where(views.sum(1, keepdim=True) < 0, -1, 1)
        strengths, chosen = (weights * leaning).topk(min(EXAMPLES, weights.shape[1]))
        is_named = strengths > 0
        named = examples.subset(chosen[is_named]) if examples else None
        return Reasons(
            views=_lists(
                np.full(len(items), views.shape[1]), view=names.ravel(), weight=views.gather(1, order).ravel()
            ),
            counts=is_named.sum(1).numpy(),
            items=named.about if named else None,
            labels=_labels(task, named.labels) if named else [],
            weights=(strengths * leaning)[is_named].numpy(),
        )


def _lists(counts: np.ndarray, view: np.ndarray, weight: Tensor) -> pa.Array:
    entries = pa.StructArray.from_arrays([pa.array(view, pa.string()), pa.array(weight.numpy())], ["view", "weight"])
    return pa.ListArray.from_arrays(np.r_[0, counts.cumsum()].astype(np.int32), entries)


def _labels(task: SavedTask, labels: Tensor) -> list:
    classes = task.record.classes
    return labels.tolist() if classes is None else [classes[index] for index in labels.tolist()]
