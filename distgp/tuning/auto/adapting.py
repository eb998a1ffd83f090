"""Adapt the meta-learner to a team's earlier tasks, if that does better on some of them that it has not seen."""

from collections.abc import Sequence
from copy import deepcopy
from typing import NamedTuple

import numpy as np
import torch

from distgp.executor import Executor
from distgp.io.tensors import Tensors
from distgp.tasks.items import Items
from distgp.tasks.task import Examples, Task
from distgp.tuning.auto.episodes import Episode, draw_episode, draw_sizes, train
from distgp.tuning.auto.tuner import Auto
from distgp.tuning.base import TunerSpec

#: The bounds on the number of earlier tasks that are used, and the labels that each of their classes needs.
MIN_TASKS = 12
MAX_TASKS = 36
MIN_LABELS = 10
EPISODES_PER_TASK = 2
#: The most labelled items of a task that join the unlabelled ones, to score its episodes.
SCORED_ITEMS = 512
#: One in this many tasks is held out. The adapted network must gain this many standard errors on those.
HELD_OUT_ONE_IN = 3
STANDARD_ERRORS = 1.0
STEPS = 40
LEARNING_RATE = 2e-3


class Adaptation(NamedTuple):
    #: The adapted weights, which are empty if those that ship are to stay.
    weights: Tensors
    note: str


def adapt(spec: TunerSpec, tasks: Sequence[Task], steps: int | None) -> Adaptation:
    """Train the meta-learner of the default tuner `spec` on episodes of these tasks, for at most `steps` steps."""
    random = np.random.default_rng(spec.seed)
    usable = [task for task in tasks if task.outputs > 1 and _sizes(task).min() >= MIN_LABELS]
    if len(usable) < MIN_TASKS or steps == 0:
        needs = f"at least {MIN_TASKS} classifications with {MIN_LABELS} labels in each class"
        return Adaptation({}, f"The meta-learner stays as it is. Adapting it needs some steps, and {needs}.")
    tuner = spec.tuner
    assert isinstance(tuner, Auto)
    by_task = [_episodes(tuner, usable[index], random) for index in random.permutation(len(usable))[:MAX_TASKS]]
    held_out = len(by_task) // HELD_OUT_ONE_IN
    network = deepcopy(tuner.meta_learner)
    episodes = [episode for own in by_task[held_out:] for episode in own]
    for _ in train(network, episodes, min(steps or STEPS, STEPS), LEARNING_RATE, spec.seed, Executor()):
        pass
    with torch.no_grad():
        gains = [
            sum(float((one.losses(tuner.meta_learner) - one.losses(network)).mean()) for one in own)
            for own in by_task[:held_out]
        ]
    if np.mean(gains) <= STANDARD_ERRORS * np.std(gains, ddof=1) / held_out**0.5:
        return Adaptation(
            {}, f"The meta-learner stays as it is. Adapting it did not help on {held_out} held-out tasks."
        )
    weights = {name: tensor.cpu() for name, tensor in network.state_dict().items()}
    return Adaptation(weights, f"Adapted the meta-learner, which helped on {held_out} held-out tasks.")


def _sizes(task: Task) -> np.ndarray:
    return np.bincount(task.train.labels.numpy(), minlength=task.outputs)


def _episodes(tuner: Auto, task: Task, random: np.random.Generator) -> list[Episode]:
    representation, views = tuner.views_of(task.train.about)
    scored = task.train.about[random.permutation(len(task.train.labels))[:SCORED_ITEMS]]
    pool = Items.concat([scored, representation.pool]).distinct()[: len(representation.pool)]
    pool = pool[random.permutation(len(pool))]
    known = Examples(task.train.about, task.train.labels.to(tuner.device))
    sizes = (draw_sizes(_sizes(task), random) for _ in range(EPISODES_PER_TASK))
    return [draw_episode(known, own, views, pool, tuner.refines, random) for own in sizes]
