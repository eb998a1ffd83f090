"""Apply saved prompts, and stream their answers under the user's own ids."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import starmap
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from distgp.executor import Executor
from distgp.io.location import Location
from distgp.io.table_writer import TableOutput
from distgp.io.tensors import Tensors
from distgp.log import log_notes, logger
from distgp.runner import TableRunner
from distgp.sampling.graph import Graph
from distgp.settings import PredictSettings
from distgp.store.records import TaskRecord
from distgp.tasks.items import Ids
from distgp.tasks.metrics import most_likely
from distgp.tuning.chunks import load_chunk
from distgp.tuning.methods import TUNERS
from distgp.tuning.saved import SavedPrompts
from distgp.tuning.scores import label_array, label_type
from distgp.tuning.spec import BLOCK, GPU_SHARE, TunerSpec

#: Probabilities per request, which bounds a worker's memory.
REQUEST_VALUES = 1 << 22
#: Predictions from which a job repays Ray's start-up, for a tuner as cheap as GraphPrompt.
LARGE_ROWS = 3e8


@dataclass(frozen=True)
class PredictRequest:
    """One Ray task's work: some tasks of a chunk, by their positions in it, on one block of items."""

    chunk: int
    tasks: list[int]
    items: np.ndarray


@dataclass
class _Worker:
    spec: TunerSpec
    folder: Location
    #: The chunk that it has read last.
    loaded: dict[int, list[tuple[TaskRecord, Tensors]]] = field(default_factory=dict)

    def answer(self, request: PredictRequest) -> tuple[PredictRequest, np.ndarray, np.ndarray | None]:
        """[tasks, items] class indices and their probabilities; or values, and None."""
        if request.chunk not in self.loaded:
            self.loaded = {request.chunk: load_chunk(self.folder, request.chunk)}
        tasks, prompts = zip(*(self.loaded[request.chunk][position] for position in request.tasks), strict=True)
        outputs = self.spec.predict(prompts, torch.from_numpy(request.items)).float()
        if tasks[0].classes is None:
            return request, outputs[..., 0].numpy(), None
        scores, classes = most_likely(outputs.mT)
        return request, classes.int().numpy(), scores.numpy()


class Predictor(TableRunner):
    gpus = GPU_SHARE

    def __init__(self, settings: PredictSettings) -> None:
        self.settings = settings
        self.saved = SavedPrompts.open(settings.prompts)
        record = self.saved.record
        self.store = self.saved.store(settings.store)
        self.stores = [self.store]
        self.ids = Ids(self.store, record.level)
        self.items = None if settings.items is None else self.ids.read(settings.items, settings.skip_unknown)
        self.chunks = [self.saved.tasks(number) for number in range(record.chunks)]
        if record.failed:
            logger.warning(f"{record.failed:,} tasks failed in tuning, and have no predictions.")
        count = getattr(self.store.manifest, f"{record.level}s") if self.items is None else len(self.items)
        self.large = record.tasks * count * TUNERS[record.method].COST / TUNERS["graphprompt"].COST > LARGE_ROWS
        self.schema = self._schema()

    def _schema(self) -> pa.Schema:
        """`label` is an integer, a float or a string, whichever holds every task's answers."""
        tasks = [task for chunk in self.chunks for task in chunk]
        label = label_type([label for task in tasks for label in task.classes or ()])
        if label == pa.int64() and any(task.classes is None for task in tasks):
            label = pa.float64()
        no_items = self.ids.columns(np.zeros((0, 2) if self.ids.level == "edge" else 0, np.int64))
        task = label_type([task.name for task in tasks])
        return pa.schema([("task", task), *pa.table(no_items).schema, ("label", label), ("score", pa.float32())])

    def run(self, output: TableOutput, executor: Executor, graph: Graph) -> Any:
        executor.check_readable(self.saved.folder)
        spec = self.saved.spec(graph, executor.device)
        (spec.kind or TUNERS[spec.method]).precompute(graph, spec.level, executor)
        spec, notes = executor.once(TunerSpec.prepared, spec)
        log_notes(note for note in notes if note not in self.saved.record.notes)
        answers = executor.map(_Worker.answer, _Worker(spec, self.saved.folder), self._requests())
        return output.write(self.schema, starmap(self._table, answers), "predictions")

    def _blocks(self) -> Iterator[np.ndarray]:
        if self.items is None:
            return self.ids.blocks(BLOCK)
        return (self.items[first : first + BLOCK] for first in range(0, len(self.items), BLOCK))

    def _requests(self) -> Iterator[PredictRequest]:
        for number, tasks in enumerate(self.chunks):
            tuned = [position for position, task in enumerate(tasks) if task.error is None]
            outputs = max(len(task.classes) if task.classes else 1 for task in tasks)
            for block in self._blocks():
                size = max(1, REQUEST_VALUES // (len(block) * outputs))
                for first in range(0, len(tuned), size):
                    yield PredictRequest(number, tuned[first : first + size], block)

    def _table(self, request: PredictRequest, answers: np.ndarray, scores: np.ndarray | None) -> pa.Table:
        tasks = [self.chunks[request.chunk][position] for position in request.tasks]
        kind = self.schema.field("label").type
        if scores is None:
            label = pa.array(answers.ravel()).cast(kind)
            score = pa.nulls(answers.size, pa.float32())
        else:
            classes = label_array([label for task in tasks for label in task.classes or ()], kind)
            first_class = np.cumsum([0, *(len(task.classes or ()) for task in tasks[:-1])])
            label = classes.take((answers + first_class[:, None]).ravel())
            score = pa.array(scores.ravel())
        names = label_array([task.name for task in tasks], self.schema.field("task").type)
        task = names.take(np.arange(len(tasks)).repeat(len(request.items)))
        item = self.ids.columns(np.concatenate([request.items] * len(tasks)))
        return pa.table([task, *item.values(), label, score], schema=self.schema)
