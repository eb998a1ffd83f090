"""The lists of `predict --top`: each task's best unlabelled items, and each source's best new links."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import groupby, islice
from typing import NamedTuple

import numpy as np
import torch
from scipy.sparse import csr_array, hstack
from torch import Tensor

from distgp.executor import Executor, pause
from distgp.formats.prompts import LINKS
from distgp.ops import csr
from distgp.prediction.answers import Answers, ranks
from distgp.prediction.selection import ActiveItems, PromptReader, SavedTask
from distgp.representation.context import PicklesFieldsOnly
from distgp.store.cache import release_pages
from distgp.store.graph_store import split_by_cost
from distgp.tasks.items import Items
from distgp.tasks.metrics import log_odds
from distgp.tasks.population import Population
from distgp.tuning.base import BLOCK, TunerSpec
from distgp.tuning.calibration import corrected
from distgp.tuning.links.index import LinkIndex, Links, SourceBlock
from distgp.tuning.links.tuner import index_of, link_logits
from distgp.tuning.propagation import MAX_VALUES

#: The most tasks × classes that are scored at once. They all share the work of reading an item's vectors.
COLUMNS = 1024
#: The most list entries in one request. Longer lists are therefore scored in fewer columns at once.
ENTRIES = 1 << 22
#: The most blocks of items in one request.
REQUEST_BLOCKS = 256
#: The relative error of a probability that is recovered from its sort key.
ROUNDING = 1e-5
#: The most sources, and the most list entries, in one request for links.
LINK_SOURCES = 2048
LINK_ENTRIES = 1 << 20


class TopRequest(NamedTuple):
    """The work of one Ray task: some tasks, by their indices, on some items."""

    tasks: range
    items: Items


class _Best(NamedTuple):
    """The entries of some lists, in order. A list's number is its task's index × `TopItems.width` + its class."""

    lists: np.ndarray
    items: Items
    #: The sort keys, as `_entries` defines them.
    keys: np.ndarray


@dataclass
class TopItems:
    """Finds the `count` best unlabelled items for each class of each task.

    Items are streamed in blocks, and only the best so far are kept. In a tie, the earlier item comes first.
    """

    spec: TunerSpec
    reader: PromptReader
    tasks: Sequence[SavedTask]
    count: int
    #: The store's items, or None on a store of other data, which lacks the labelled items.
    population: Population | None
    #: Which items each task is about, for timed tasks whose items the user has not named.
    active: ActiveItems | None = None

    @property
    def width(self) -> int:
        return max(task.outputs for task in self.tasks)

    def answers(self, blocks: Callable[[], Iterator[Items]], items: int, executor: Executor) -> Iterator[Answers]:
        """Yield the lists, task by task. `blocks()` yields the items to rank, and `items` is about their number."""
        groups = list(self._groups())
        parts = -(-executor.workers // len(groups))
        per_request = min(REQUEST_BLOCKS, -(-items // (BLOCK * parts)))
        requests = (TopRequest(group, part) for group in groups for part in _joined(blocks(), per_request))
        for _, results in groupby(executor.map(TopItems._best, self, requests), lambda result: result[0]):
            best = reduce(lambda *two: self._merged(two), (part for _, part in results))
            tasks, classes = np.divmod(best.lists, self.width)
            is_regression = len(tasks) and self.tasks[tasks[0]].record.classes is None
            values = best.keys if is_regression else _probabilities(best.keys)
            yield Answers(tasks, classes, best.items, values, ranks(best.lists))

    def _groups(self) -> Iterator[range]:
        columns = min(COLUMNS, ENTRIES // self.count)
        for _, of_type in groupby(range(len(self.tasks)), lambda index: self.tasks[index].record.type):
            indices = list(of_type)
            size = max(1, columns // max(self.tasks[index].outputs for index in indices))
            for first in range(0, len(indices), size):
                yield range(indices[first], indices[first : first + size][-1] + 1)

    def _merged(self, parts: Sequence[_Best]) -> _Best:
        lists = np.concatenate([part.lists for part in parts])
        items = Items.concat([part.items for part in parts])
        keys = np.concatenate([part.keys for part in parts])
        order = np.lexsort((-keys, lists))
        order = order[ranks(lists[order]) <= self.count]
        return _Best(lists[order], items[order], keys[order])

    def _best(self, request: TopRequest) -> tuple[range, _Best]:
        """Return the best entries for one request.

        If the tuner caches much per prompt, it gets fewer prompts at once.
        """
        prompts = [self.reader.prompt(self.tasks[index]) for index in request.tasks]
        kept = torch.tensor([self.spec.tuner.values_kept(prompt) for prompt in prompts])
        parts = split_by_cost(kept + 1, MAX_VALUES // 2)
        found = [
            self._scan(request.tasks[part], self.spec.bind_prompts(prompts[part]), request.items) for part in parts
        ]
        return request.tasks, self._merged(found)

    def _scan(self, indices: range, predict: Callable[[Items], Tensor], items: Items) -> _Best:
        """Score the items block by block for the tasks with these `indices`, and return the best entries."""
        tasks = [self.tasks[index] for index in indices]
        labelled, node_types = self._restrictions(tasks, items)
        width = max(task.outputs for task in tasks)
        # Each column of each task has a list, though only the wanted ones are filled.
        classes = np.full((len(tasks), width), -1)
        for row, task in enumerate(tasks):
            classes[row, task.columns] = task.classes
        labelled = labelled[np.arange(len(tasks)).repeat(width)]
        is_regression = tasks[0].record.classes is None
        best = csr_array((classes.size, 0), dtype=np.float32)
        for start in range(0, len(items), BLOCK):
            block = items[start : start + BLOCK]
            outputs = corrected(predict(block).float(), [task.record.correction for task in tasks])
            least = np.where(classes < 0, np.inf, self._least(best, is_regression).reshape(classes.shape))
            values = outputs.mT[:, :width].numpy()
            may_enter = values >= least.astype(np.float32)[..., None]
            if self.population and self.population.node_types is not None:
                may_enter &= (node_types[:, None, None] < 0) | (
                    self.population.node_types_of(block) == node_types[:, None, None]
                )
            if self.active:
                may_enter &= self.active.mask(np.array(indices)[:, None], block)[:, None]
            entering = _entries(values, np.flatnonzero(may_enter), is_regression)
            best = csr.largest(hstack([best, entering], "csr"), self.count, labelled[:, : start + len(block)])
            release_pages()
        rows = csr.row_numbers(best)
        return _Best((indices[0] + rows // width) * self.width + classes.ravel()[rows], items[best.indices], best.data)

    def _least(self, best: csr_array, is_regression: bool) -> np.ndarray:
        """Return for each list the value or probability below which no item can enter it."""
        is_full = np.diff(best.indptr) == self.count
        last = best.data[best.indptr[1:][is_full] - 1]
        least = np.full(len(is_full), -np.inf)
        least[is_full] = last if is_regression else _probabilities(last) * (1 - ROUNDING)
        return least

    def _restrictions(self, tasks: Sequence[SavedTask], items: Items) -> tuple[csr_array, np.ndarray]:
        """Return a [tasks, items] table of the items that are labelled, and each task's node type or -1."""
        if self.population is None:
            return csr_array((len(tasks), len(items))), np.full(len(tasks), -1)
        labelled = [self.reader.labelled(task) for task in tasks]
        node_types = [self.population.node_type_of(own) for own in labelled]
        owners = np.arange(len(tasks)).repeat(list(map(len, labelled)))
        every = Items.concat(labelled)
        if every.level == "edge" and not (self.spec.graph.manifest.directed or self.spec.graph.manifest.kinds):
            owners = np.tile(owners, 2)
            every = Items.concat([every, every.flipped()])
        of_tasks = csr.from_pairs(np.stack([owners, every.positions_in(every)], 1), (len(tasks), len(every) + 1))
        table = of_tasks[:, items.positions_in(every)].sorted_indices()
        return table, np.array([-1 if node_type is None else node_type for node_type in node_types])


def _joined(blocks: Iterator[Items], count: int) -> Iterator[Items]:
    while part := list(islice(blocks, max(count, 1))):
        yield Items.concat(part)


def _entries(values: np.ndarray, positions: np.ndarray, is_regression: bool) -> csr_array:
    """Return sort keys for the [tasks, classes, items] values at these flat positions, with a row per task and class.

    The key of a regression value, or of a probability p up to a half, is that number itself. Above a half it is 1 / (1
    − p), with 1 − p summed from the other classes. That keeps apart probabilities near 1, which round to ties.
    """
    tasks, classes, items = values.shape
    row, item = np.divmod(positions.astype(np.int32 if values.size < 2**31 else np.int64), items)
    keys = values[row // classes, row % classes, item]
    if not is_regression:
        likely = np.flatnonzero(keys > 0.5)
        others = values[row[likely] // classes, :, item[likely]]
        others[np.arange(len(likely)), row[likely] % classes] = 0
        keys[likely] = 1 / others.sum(1).clip(np.finfo(np.float32).tiny, 0.5)
    ptr = row.searchsorted(np.arange(tasks * classes + 1, dtype=row.dtype)).astype(row.dtype)
    return csr_array((keys, item, ptr), (tasks * classes, items))


def _probabilities(keys: np.ndarray) -> np.ndarray:
    return np.where(keys > 1, 1 - 1 / np.maximum(keys, 1), keys)


class LinkRequest(NamedTuple):
    """The work of one Ray task: the lists of some sources for one task."""

    task: int
    sources: np.ndarray
    #: The pairs to choose from, with a row for each of the sources, if the user has named any.
    allowed: csr_array | None


@dataclass
class TopLinks(PicklesFieldsOnly):
    """Finds the `count` best new links of each source.

    The link index gives the candidates, and any tuner scores them.
    """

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
        sources = Links(self.spec.graph.store).of_type(0) if items is None else items.ends[0]
        parts = np.array_split(
            np.unique(sources), -(-len(sources) // max(1, min(LINK_SOURCES, LINK_ENTRIES // self.count)))
        )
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

    def _log_odds(self, task: SavedTask, block: SourceBlock, pattern: csr_array) -> Tensor:
        prompt = self.reader.prompt(task)
        if self.spec.method == LINKS:  # The block already holds the products that this tuner needs.
            return link_logits(prompt, block.features(pattern))
        pairs = np.stack([block.sources[csr.row_numbers(pattern)], pattern.indices], 1)
        outputs = self.spec.predict([prompt], Items("edge", pairs.astype(np.int64))).float()
        return log_odds(corrected(outputs, [task.record.correction])[0])
