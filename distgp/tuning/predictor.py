"""Saved prompts' answers for blocks of items. One Ray task does one group of tasks on one block."""

from dataclasses import dataclass, field

import numpy as np
import torch

from distgp.io.location import Location
from distgp.io.tensors import Tensors
from distgp.store.records import TaskRecord
from distgp.tasks.metrics import most_likely
from distgp.tuning.chunks import load_chunk
from distgp.tuning.spec import TunerSpec


@dataclass(frozen=True)
class PredictRequest:
    chunk: int
    #: Positions in the chunk.
    tasks: list[int]
    items: np.ndarray


@dataclass
class Predicting:
    spec: TunerSpec
    folder: Location
    _loaded: dict[int, list[tuple[TaskRecord, Tensors]]] = field(default_factory=dict)

    def answer(self, question: PredictRequest) -> tuple[PredictRequest, np.ndarray, np.ndarray | None]:
        """[tasks, items] class indices and their probabilities; or values, and None."""
        if question.chunk not in self._loaded:
            self._loaded = {question.chunk: load_chunk(self.folder, question.chunk)}
        tasks = [self._loaded[question.chunk][position] for position in question.tasks]
        outputs = self.spec.predict([prompt for _, prompt in tasks], torch.from_numpy(question.items))
        if tasks[0][0].classes is None:
            return question, outputs[..., 0].float().numpy(), None
        score, chosen = most_likely(outputs.mT.float())
        return question, chosen.int().numpy(), score.numpy()
