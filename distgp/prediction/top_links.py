"""Each source's best new links. Candidates come from the link index, whichever tuner then scores them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor

from distgp.executor import Executor, pause
from distgp.formats.prompts import LINKS
from distgp.ops import csr
from distgp.prediction.answers import Answers, ranks
from distgp.prediction.selection import PromptReader, SavedTask
from distgp.representation.context import PicklesFieldsOnly
from distgp.tasks.items import Items
from distgp.tasks.metrics import log_odds
from distgp.tuning.base import TunerSpec
from distgp.tuning.calibration import corrected
from distgp.tuning.links.index import LinkIndex, Links, Surroundings
from distgp.tuning.links.ranker import link_logits
from distgp.tuning.links.tuner import index_of

#: Of one request: its sources, and the entries of their lists.
SOURCES = 2048
ENTRIES = 1 << 20


class LinkRequest(NamedTuple):
    task: int
    sources: np.ndarray
    #: If the user has named the pairs to choose from: a row for each of the sources.
    allowed: csr_array | None


@dataclass
class TopLinks(PicklesFieldsOnly):
    spec: TunerSpec
    reader: PromptReader
    tasks: Sequence[SavedTask]
    count: int

    @property
    def _index(self) -> LinkIndex:
        return index_of(self.spec.graph)

    def answers(self, items: Items | None, executor: Executor) -> Iterator[Answers]:
        """Yield the lists of the sources in `items`, or the best of the pairs in it. None stands for all sources."""
        nodes = self.spec.graph.nodes
        allowed = None
        if items is not None and items.level == "edge":
            allowed = csr.from_pairs(items.ids, (nodes, nodes))
        sources = Links(self.spec.graph.store).of_kind(0) if items is None else items.ends[0]
        parts = np.array_split(np.unique(sources), -(-len(sources) // max(1, min(SOURCES, ENTRIES // self.count))))
        requests = (
            LinkRequest(task, part, None if allowed is None else allowed[part])
            for task in range(len(self.tasks))
            for part in filter(len, parts)
        )
        for answers in executor.map(TopLinks._answer, self, requests):
            yield from answers

    def _answer(self, request: LinkRequest) -> list[Answers]:
        answers = []
        for block in self._index.blocks(request.sources):
            pause()
            if request.allowed is None:
                pattern = block.candidates(self.count)
            else:
                pattern = request.allowed[request.sources.searchsorted(block.sources)]
            if not pattern.nnz:
                continue
            scores = self._log_odds(self.tasks[request.task], block, pattern)
            best = csr.largest(csr.with_values(pattern, scores.numpy()), self.count, block.taken)
            row = csr.row_numbers(best)
            pairs = Items("edge", np.stack([block.sources[row], best.indices], 1))
            probabilities = torch.from_numpy(best.data).sigmoid().numpy()
            answers.append(
                Answers(np.full(len(row), request.task), np.ones_like(row), pairs, probabilities, ranks(row))
            )
        return answers

    def _log_odds(self, task: SavedTask, block: Surroundings, pattern: csr_array) -> Tensor:
        prompt = self.reader.prompt(task)
        if self.spec.method == LINKS:  # whose products the block has already
            return link_logits(prompt, block.features(pattern))
        pairs = np.stack([block.sources[csr.row_numbers(pattern)], pattern.indices], 1)
        outputs = self.spec.predict([prompt], Items("edge", pairs.astype(np.int64))).float()
        return log_odds(corrected(outputs, [task.record.correction])[0])
