"""What `tune --start` begins from, and the guard that keeps the labels which a start has read out of the scores."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

from distgp.errors import InputError
from distgp.formats.manifest import FeatureSpace, Label, Level
from distgp.formats.prompts import LINKS, GivenModel, PromptsRecord, StartRecord, TaskType
from distgp.io.location import Location
from distgp.io.tensors import Tensors, fingerprint, load_tensors, under
from distgp.nn.model import Model
from distgp.store.reader import Store
from distgp.tasks.metrics import TestSet
from distgp.tasks.source import TaskSource
from distgp.tasks.table import TableTasks
from distgp.tasks.task import Task
from distgp.tuning.methods import tuner_class
from distgp.tuning.prompt_set import LABELLED, MODEL, PROMPTS, load_chunk

START, SEEN = "start.safetensors", "seen.safetensors"
#: A task repeats an earlier one if this share of their common labels agrees, both in its largest class and outside it.
AGREEMENT = 0.95
#: The common items outside the largest class that tasks with different names also need, as rare labels agree by chance.
EVIDENCE = 10


def _code(text: Label) -> int:
    return zlib.crc32(str(text).encode())


def _label_codes(task: Task, labels: Tensor) -> np.ndarray:
    """Return a positive number for each label, which is equal wherever the labels are written the same."""
    if task.classes is None:
        return labels.float().numpy().view(np.uint32).astype(np.int64) + 1
    return np.array([_code(label) + 1 for label in task.classes])[labels.numpy()]


def read_labels(tasks: Sequence[Task], population: int) -> Tensors:
    """Return a start's record of the labels that it has read: a sparse [items, tasks] table, and the tasks' names."""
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
    """Keeps a new task from being scored on labels that its start has read as those of an earlier task.

    Only a repeat of the task itself is a leak. Other tasks' labels on the same items are what a start is meant to use.
    """

    #: The result of `read_labels`.
    read: Tensors

    def cleared(self, tasks: Sequence[Task], test_set: TestSet) -> tuple[TestSet, list[int]]:
        """Return the test set without the labels that the start has read, and their number for each task."""
        codes, columns, ptr, names = (self.read[name].numpy() for name in ("codes", "tasks", "ptr", "names"))
        table = scipy.sparse.csr_array((codes, columns, ptr), (len(ptr) - 1, len(names)))
        truth = test_set.truth.clone()
        counts = []
        for task, labels, is_scored in zip(tasks, truth, test_set.is_scored, strict=True):
            scored = is_scored.nonzero()[:, 0]
            if task.type is TaskType.RANKING:  # The items that positives are ranked against have no label.
                scored = scored[labels[scored] == 1]
            earlier = table[test_set.items[scored].ids].tocoo()
            leaked = _repeated(earlier, _label_codes(task, labels[scored]), names == _code(task.name))
            labels[scored[leaked]] = torch.nan if task.classes is None else -1
            counts.append(len(leaked))
        return replace(test_set, truth=truth), counts


def _repeated(earlier: scipy.sparse.coo_array, own: np.ndarray, same_name: np.ndarray) -> np.ndarray:
    """Return the test rows that have a label in an earlier task which repeats this one."""
    if not earlier.nnz:
        return np.zeros(0, np.int64)
    values, sizes = np.unique(own, return_counts=True)
    group = 2 * earlier.col + (own != values[sizes.argmax()])[earlier.row]
    common = np.bincount(group, minlength=2 * len(same_name)).reshape(-1, 2)
    equal = np.bincount(group, earlier.data == own[earlier.row], 2 * len(same_name)).reshape(-1, 2)
    repeats = (equal >= AGREEMENT * common).all(1) & (same_name | (common[:, 1] >= EVIDENCE))
    return np.unique(earlier.row[repeats[earlier.col]]).astype(np.int64)


@dataclass(frozen=True)
class Start:
    """A starting point for tuning: the result of `meta`, or the first prompt of an earlier `tune`."""

    method: str
    options: dict[str, Any]
    tensors: Tensors
    #: The fingerprint of the store that it learned from, and the ids whose labels it read there, if those were
    #: recorded.
    store: str | None
    seen: Tensors = field(default_factory=dict)
    #: For the method auto, the level of the earlier tasks and the features of their store.
    level: Level | None = None
    features: FeatureSpace | None = None
    is_meta_learned: bool = True

    @property
    def fingerprint(self) -> str:
        return fingerprint(self.tensors | (self.seen if self.is_meta_learned else {}))

    @staticmethod
    def load(path: str, model: GivenModel | None) -> "Start":
        """Open a start, and refuse it unless it was learned on this model."""
        folder = Location.of(path)
        if PromptsRecord.found_in(folder):
            start, encoder = _from_prompts(folder)
            fits = model is not None and model.encoder == encoder
        else:
            record = StartRecord.read(folder)
            tensors = load_tensors(folder, record, START)
            seen = load_tensors(folder, record, SEEN)
            store = record.schedule.get("store")
            start = Start(record.method, record.options, tensors, store, seen, record.level, record.features)
            fits = model is not None and model.fingerprint == record.model
        if not tuner_class(start.method).TAKES_START:
            raise InputError(
                f"{folder}: {start.method} cannot begin from a start. Use auto, all-in-one, gpf or gpf-plus."
            )
        if not fits:
            raise InputError(f"{folder} was learned on another model than --model. Pass that model.")
        return start

    def check(self, source: TaskSource, store: Store) -> None:
        """Refuse tasks that a start of the method auto cannot help, because of their level or their store."""
        if self.level is None or self.features is None:
            return
        if source.level != self.level:
            raise InputError(f"--start has learned from {self.level} tasks, and these are {source.level} tasks.")
        if store.manifest.continues(self.store):
            return
        if self.level == "node":
            raise InputError(f"--start holds the labels of another store's nodes. Run meta on {store.location}.")
        if not self.features.matches(store.manifest.node_features):
            raise InputError(
                f"{store.location}: it has {store.manifest.node_features}, but --start takes {self.features}."
            )
        source.notes.append("--start was learned on another store, so its labels of single graphs are left out.")

    def protect(self, source: TaskSource, store: Store) -> LeakGuard | None:
        """Keep the labels that the start has read out of the source's scores, or return a guard that does so."""
        if not (store.manifest.continues(self.store) and source.scored):
            return None
        if self.method == "auto":
            return LeakGuard(self.seen)
        if isinstance(source, TableTasks) and (read := under(source.level, self.seen)):
            return LeakGuard(read)
        if not self.seen:  # Prompts of format version 1 did not record their labels.
            source.notes.append(
                "Warning: --start does not record its labels, which may be among those scored. Tune it again."
            )
            return None
        source.withhold(np.asarray(self.seen.get("graphs" if source.level == "graph" else "nodes", ())))
        return None


def _from_prompts(folder: Location) -> tuple[Start, str]:
    """Return the first prompt as a start, and the fingerprint of the encoder that it was tuned on."""
    record = PromptsRecord.read(folder)
    if record.method in ("auto", LINKS):
        raise InputError(f"{folder}: auto begins from labels, not from prompts. Give those to `meta --method auto`.")
    tasks = (task for chunk in record.chunk_numbers for task in load_chunk(folder, chunk))
    first = next(task.tensors for task in tasks if not task.record.error)
    items = first.get(LABELLED, {}).get("items")
    seen = {} if items is None else {"graphs" if record.level == "graph" else "nodes": items.long().unique()}
    # How that run was scheduled is not part of its prompt.
    options = {key: value for key, value in record.options.items() if key not in ("steps", "frozen")}
    # Its model may have gained a feature map, so only the encoders are compared.
    encoder = (record.given_model or Model.load(folder / MODEL).description).encoder
    return Start(record.method, options, first[PROMPTS], record.store.fingerprint, seen, is_meta_learned=False), encoder
