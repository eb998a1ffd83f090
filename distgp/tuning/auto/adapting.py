"""Adapt the priors of the default tuner's views to the weights that a team's earlier classifications give them."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from pandas import DataFrame

from distgp.io.tensors import Tensors
from distgp.tasks.items import positions_by_code
from distgp.tasks.task import Task
from distgp.tuning.auto.view import View
from distgp.tuning.base import TunerSpec, ValidatedPrompt

#: The history keeps the adapted weight of each family of views under this name.
WEIGHTS = "weights"
#: The most earlier tasks that are fitted, and the most labels of each class that they get. With more labels they would
#: favour views that are of no use to a task with few.
MAX_TASKS = 32
MAX_SHOTS = 64
#: The usual priors count as much as this many earlier tasks.
PRIOR_TASKS = 16


def learn_weights(spec: TunerSpec, tasks: Sequence[Task]) -> Tensors:
    """Return the mean weight of each family of views that the earlier classifications which beat chance have used."""
    random = np.random.default_rng(spec.seed)
    usable = [task for task in tasks if task.outputs > 1 and task.train.labels.unique().numel() == task.outputs]
    fewer = []
    for task in (usable[index] for index in random.permutation(len(usable))[:MAX_TASKS]):
        rows = [random.permutation(own)[:MAX_SHOTS] for own in positions_by_code(task.train.labels.numpy())]
        fewer.append(replace(task, train=task.train.subset(torch.from_numpy(np.concatenate(rows)))))
    prompts = spec.tuner.fit(fewer)
    notes = [one.notes for one in prompts if isinstance(one, ValidatedPrompt) and one.evidence.reliable]
    totals = DataFrame(notes).filter(regex="^weight_").sum() / (len(notes) + PRIOR_TASKS)
    return {str(name).removeprefix("weight_"): torch.tensor(float(total)) for name, total in totals[totals > 0].items()}


def adapted(views: Sequence[View], weights: Tensors) -> list[View]:
    """Return the views with their priors moved towards what `learn_weights` has found. Their sum stays the same."""
    usual = {family: sum(view.prior for view in views if view.family == family) for family in weights}
    learned = {family: float(weights[family]) * sum(usual.values()) / own for family, own in usual.items() if own}
    kept = 1 - sum(float(weights[family]) for family in learned)
    return [
        replace(view, prior=view.prior * (kept + learned[view.family])) if view.family in learned else view
        for view in views
    ]
