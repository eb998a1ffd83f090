"""An answer for every item: its likeliest class, or the probabilities of chosen classes."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from distgp.executor import Executor
from distgp.prediction.answers import Answers
from distgp.prediction.scope import ActiveItems
from distgp.prediction.selection import PromptReader, SavedTask
from distgp.tasks.metrics import most_likely
from distgp.tuning.evaluation.calibration import corrected
from distgp.tuning.spec import TunerSpec

#: Probabilities per request, which bounds a worker's memory.
REQUEST_VALUES = 1 << 22
#: Bounds `ItemAnswerer.bound`, whose groups differ with the number of items.
KEPT_GROUPS = 64


class PredictRequest(NamedTuple):
    """One Ray task's work: some tasks of one chunk, by their indices, on one block of items."""

    tasks: list[int]
    items: np.ndarray


@dataclass
class ItemAnswerer:
    spec: TunerSpec
    reader: PromptReader
    tasks: Sequence[SavedTask]
    #: If the reader keeps all prompts: the tuner's function for each group of tasks, for later questions.
    bound: dict[tuple[int, ...], Callable[[Tensor], Tensor]] = field(default_factory=dict)
    #: For timed tasks that were not given their items: which of the items each one is about.
    active: ActiveItems | None = None

    def answers(self, blocks: Callable[[], Iterator[np.ndarray]], executor: Executor) -> Iterator[Answers]:
        for items, tasks, classes, values in executor.map(ItemAnswerer._answer, self, self._requests(blocks)):
            classes = np.broadcast_to(classes, values.shape).ravel()
            every_item = np.concatenate([items] * len(tasks))
            rows = self.active.mask(tasks[:, None], items).ravel() if self.active else slice(None)
            yield Answers(tasks.repeat(len(items))[rows], classes[rows], every_item[rows], values.ravel()[rows])

    def _requests(self, blocks: Callable[[], Iterator[np.ndarray]]) -> Iterator[PredictRequest]:
        for _, alike in groupby(range(len(self.tasks)), self._group_of):
            indices = list(alike)
            outputs = max(self.tasks[index].outputs for index in indices)
            for block in blocks():
                size = max(1, REQUEST_VALUES // (len(block) * outputs))
                for first in range(0, len(indices), size):
                    yield PredictRequest(indices[first : first + size], block)

    def _group_of(self, index: int) -> object:
        task = self.tasks[index]
        return task.record.form if self.reader.keeps_all else task.chunk

    def _outputs(self, request: PredictRequest) -> Tensor:
        key = tuple(request.tasks)
        if (predict := self.bound.get(key)) is None:
            predict = self.spec.bind_prompts([self.reader.prompt(self.tasks[index]) for index in request.tasks])
            if self.reader.keeps_all and len(self.bound) < KEPT_GROUPS:
                self.bound[key] = predict
        return predict(torch.from_numpy(request.items)).float()

    def _answer(self, request: PredictRequest) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """The items; then, for r rows of each, their [r] tasks, [r, 1 or items] classes and [r, items] values."""
        tasks = [self.tasks[index] for index in request.tasks]
        outputs = corrected(self._outputs(request), [task.record.correction for task in tasks])
        indices = np.array(request.tasks)
        if tasks[0].classes is None:
            scores, classes = most_likely(outputs.mT)
            return request.items, indices, classes.int().numpy(), scores.numpy()
        rows = np.arange(len(tasks)).repeat([len(task.columns) for task in tasks])
        columns = np.concatenate([task.columns for task in tasks])
        chosen = np.concatenate([task.classes or () for task in tasks])
        return request.items, indices[rows], chosen[:, None], outputs.mT[rows, columns].numpy()
