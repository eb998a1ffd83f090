"""Keep a new task from being scored on labels that its start has read as those of an earlier task.

Other tasks' labels of the same items are what a start is for. Only a repeat of the task itself is a leak.
"""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

from distgp.formats.manifest import Label
from distgp.io.tensors import Tensors
from distgp.tasks.metrics import TestSet
from distgp.tasks.task import Task

#: A task repeats an earlier one if so many of their labels are the same, both in its largest class and outside it.
AGREEMENT = 0.95
#: Unless the two have one name, that takes so many common items outside the largest class: rare labels agree by chance.
EVIDENCE = 10


def _code(text: Label) -> int:
    return zlib.crc32(str(text).encode())


def _label_codes(task: Task, labels: Tensor) -> np.ndarray:
    """Numbers that are equal where the labels are, as the user wrote them. None is zero."""
    if task.classes is None:
        return labels.float().numpy().view(np.uint32).astype(np.int64) + 1
    return np.array([_code(label) + 1 for label in task.classes])[labels.numpy()]


def read_labels(tasks: Sequence[Task], population: int) -> Tensors:
    """What a start records of the tasks that it has learned from: a sparse [items, tasks] table, and their names."""
    rows = torch.cat([task.train.items for task in tasks]).numpy()
    columns = np.repeat(np.arange(len(tasks)), [len(task.train.items) for task in tasks])
    codes = np.concatenate([_label_codes(task, task.train.labels) for task in tasks])
    table = scipy.sparse.csr_array((codes, (rows, columns)), (population, len(tasks)))
    arrays = {"codes": table.data, "tasks": table.indices.astype(np.int32), "ptr": table.indptr}
    return {name: torch.from_numpy(array) for name, array in arrays.items()} | {
        "names": torch.tensor([_code(task.name) for task in tasks])
    }


@dataclass(frozen=True)
class LeakGuard:
    #: From `read_labels`.
    read: Tensors

    def cleared(self, tasks: Sequence[Task], test_set: TestSet) -> tuple[TestSet, list[int]]:
        """The test set without the labels that the start has read, and how many of each task's those are."""
        codes, columns, ptr, names = (self.read[name].numpy() for name in ("codes", "tasks", "ptr", "names"))
        table = scipy.sparse.csr_array((codes, columns, ptr), (len(ptr) - 1, len(names)))
        truth = test_set.truth.clone()
        counts = []
        for task, labels in zip(tasks, truth, strict=True):
            scored = (~labels.isnan() if task.classes is None else labels >= 0).nonzero()[:, 0]
            if task.is_ranking:  # the items that its positives are ranked against have no label
                scored = scored[labels[scored] == 1]
            earlier = table[test_set.items[scored].numpy()].tocoo()
            leaked = _repeated(earlier, _label_codes(task, labels[scored]), names == _code(task.name))
            labels[scored[leaked]] = torch.nan if task.classes is None else -1
            counts.append(len(leaked))
        return replace(test_set, truth=truth), counts


def _repeated(earlier: scipy.sparse.coo_array, own: np.ndarray, same_name: np.ndarray) -> np.ndarray:
    """The rows that are labelled in an earlier task which repeats this one."""
    if not earlier.nnz:
        return np.zeros(0, np.int64)
    values, sizes = np.unique(own, return_counts=True)
    group = 2 * earlier.col + (own != values[sizes.argmax()])[earlier.row]
    common = np.bincount(group, minlength=2 * len(same_name)).reshape(-1, 2)
    equal = np.bincount(group, earlier.data == own[earlier.row], 2 * len(same_name)).reshape(-1, 2)
    repeats = (equal >= AGREEMENT * common).all(1) & (same_name | (common[:, 1] >= EVIDENCE))
    return np.unique(earlier.row[repeats[earlier.col]]).astype(np.int64)
