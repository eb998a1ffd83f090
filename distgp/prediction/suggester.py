"""One run of `suggest`: the items that are most worth labelling, as a labels table to fill in."""

import heapq
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from distgp.config import choices
from distgp.errors import InputError
from distgp.executor import Executor
from distgp.formats.manifest import Label, Level
from distgp.io.output import TableOutput
from distgp.log import logger
from distgp.nn.features import unit
from distgp.nn.model import Model
from distgp.prediction.selection import PromptReader, SavedTask, saved_tasks
from distgp.representation import molecules
from distgp.representation.context import PicklesFieldsOnly
from distgp.representation.structure import applied_to
from distgp.runner import TableRunner
from distgp.sampling import keys
from distgp.sampling.graph import Graph
from distgp.settings import SuggestSettings
from distgp.store.reader import Store
from distgp.tables.reader import with_exact_copies
from distgp.tasks.ids import Ids
from distgp.tasks.items import Items
from distgp.tasks.population import Population
from distgp.tasks.task import UNNAMED
from distgp.tuning.auto.tuner import Auto
from distgp.tuning.base import GPU_SHARE, TunerSpec
from distgp.tuning.calibration import corrected
from distgp.tuning.prompt_set import PromptSet
from distgp.tuning.scores import label_array, label_type

#: Items are picked from random pages of this size, whose cosines are held at once, with a limit on the picks per page.
PAGE = 4096
PICKS_PER_PAGE = 512
#: The number of principal directions in which items are compared. Further directions are mostly noise.
WIDTH = 64


def cover(vectors: Tensor, weights: Tensor, covered: Tensor, count: int) -> list[int]:
    """Pick rows greedily to maximise Σ_i weights_i · max_pick cosine(i, pick), where a negative cosine counts as zero.

    This is greedy facility location (Nemhauser et al., 1978).

    Args:
        vectors: The [n, width] candidates, of length 1.
        weights: The [n] importance of covering each candidate.
        covered: The [m, width] vectors of earlier picks, of length 1.
        count: The number of rows to pick.

    Returns:
        The indices of the picked rows, best first.
    """
    nearest = vectors.new_zeros(len(vectors))
    for block in covered.split(PAGE) if len(covered) else ():
        nearest = torch.maximum(nearest, (vectors @ block.T).amax(1))
    cosines = vectors @ vectors.T
    gains = (cosines - nearest).relu_() @ weights
    # Gains only fall, so a recomputed gain that still beats all the stale ones is the best (Minoux, 1978).
    queue = list(zip((-gains).tolist(), range(len(vectors)), strict=True))
    heapq.heapify(queue)
    picks: list[int] = []
    while queue and len(picks) < count:
        _, row = heapq.heappop(queue)
        entry = (-float((cosines[row] - nearest).relu_() @ weights), row)
        if queue and entry > queue[0]:
            heapq.heappush(queue, entry)
        else:
            picks.append(row)
            nearest = torch.maximum(nearest, cosines[row])
    return picks


@dataclass
class _Picker(PicklesFieldsOnly):
    """All that a worker needs to pick the items for any task."""

    #: The default tuner, whose vectors say which items are similar, and the tuner of the saved prompts.
    views: TunerSpec
    tuned: TunerSpec | None
    reader: PromptReader | None
    population: Population
    #: A placeholder for a new task's labelled items. In linked tables it is one row of the right table, and else empty.
    like: Items
    #: The populations that the user has listed for the tasks, by their names.
    listed: dict[str, Population] = field(default_factory=dict)

    @cached_property
    def _directions(self) -> Tensor:
        sample, _ = self.population.sample(self.like)
        vectors = self._in_all_views(sample[:PAGE])
        return torch.linalg.eigh(vectors.T @ vectors).eigenvectors[:, -WIDTH:]

    def _in_all_views(self, items: Items) -> Tensor:
        assert isinstance(self.views.tuner, Auto)
        representation, _ = self.views.tuner.views_of(items)
        return unit(representation.rows(items)).cpu()

    def _vectors(self, items: Items) -> Tensor:
        parts = map(self._in_all_views, items.blocks(PAGE))
        return unit(torch.cat([self._directions[:0], *(part @ self._directions for part in parts)]))

    def pick(self, request: tuple[SavedTask | None, int]) -> Items:
        """Return the best unlabelled items, best first, for a request of a task and a count."""
        task, count = request
        labelled = self.reader.labelled(task) if task and self.reader else self.like[:0]
        population = self.listed[task.record.population] if task and task.record.population else self.population
        sample, _ = population.sample(labelled if len(labelled) else self.like)
        rng = np.random.default_rng(keys.subkey(self.views.seed, "suggest"))
        free = sample[rng.permutation(np.flatnonzero(~sample.isin(labelled)))]
        covered = self._vectors(labelled)
        picked = free[:0]
        while len(picked) < count and len(free):
            page = free[:PAGE]
            vectors = self._vectors(page)
            rows = cover(vectors, self._uncertainty(task, page), covered, min(PICKS_PER_PAGE, count - len(picked)))
            covered = torch.cat([covered, vectors[rows]])
            picked = Items.concat([picked, page[rows]])
            free = Items.concat([free[PAGE:], page[np.delete(np.arange(len(page)), rows)]])
        return picked

    def _uncertainty(self, task: SavedTask | None, items: Items) -> Tensor:
        """Return for each item the probability of its second most likely class, divided by that of the first."""
        if task is None or self.tuned is None or self.reader is None or task.record.classes is None:
            return torch.ones(len(items))
        outputs = self.tuned.predict([self.reader.prompt(task)], items).float()
        first, second = corrected(outputs, [task.record.correction])[0].topk(2).values.T
        return second / first


class Suggester(TableRunner):
    """The runner of `suggest`."""

    gpus = GPU_SHARE
    settings: SuggestSettings

    def __init__(self, settings: SuggestSettings) -> None:
        self.settings = settings
        self.store = Store.open(settings.store)
        self.stores = [self.store]
        self.model = Model.load_for(settings.model, self.store)
        self.large = molecules.is_large(self.store.manifest)
        self.level: Level = "graph" if self.store.manifest.graphs else "node"
        self.saved = None
        self.tasks: list[SavedTask | None] = [None] * len(settings.task or [UNNAMED])
        self.names: list[Label] = list(settings.task or [UNNAMED])
        if settings.prompts:
            self.saved = self._open_prompts(settings.prompts)
            self.stores = [self.saved.visible(self.store)]
            tasks = saved_tasks(self.saved, settings.task)
            tasks.sort(key=lambda task: task.record.labelled)  # The tasks with the fewest labels are served first.
            self.level = self.saved.record.level
            self.tasks = list(tasks)
            self.names = [task.record.name for task in tasks]
        #: In linked tables, the one table to suggest from: that of the tasks, or else the schema's first.
        self.tables = sorted({task.record.kind for task in self.tasks if task and task.record.kind})
        self.tables = self.tables or [table.name for table in self.store.manifest.tables[:1]]
        if len(self.tables) > 1:
            raise InputError(f"suggest: the tasks are about {choices(self.tables)}. Name those of one with --task.")

    def _open_prompts(self, path: str) -> PromptSet:
        saved = PromptSet.open(path)
        if saved.record.links:
            raise InputError(f"{path}: link prompts learn from edges, and take no labels. Leave out --prompts.")
        if saved.record.timed:
            raise InputError(f"{path}: its labels have times, and suggest cannot use times. Leave out --prompts.")
        if not self.store.manifest.continues(saved.record.store.fingerprint):
            raise InputError(f"{path}: was tuned on {saved.record.store.path}, not on this store. Name that store.")
        if not saved.record.keeps_labels:
            logger.warning("these prompts do not record their labelled items, so those may be suggested. Tune again.")
        return saved

    def run(self, output: TableOutput, executor: Executor, graph: Graph) -> Any:
        wanted = self.settings.count
        counts = [len(range(first, wanted, len(self.tasks))) for first in range(min(wanted, len(self.tasks)))]
        requests = zip(self.tasks, counts, strict=False)
        picks = list(executor.map(_Picker.pick, self._picker(output, executor, graph), requests))
        owners = np.arange(len(picks)).repeat(list(map(len, picks)))
        order = np.concatenate([np.arange(len(items)) for items in picks]).argsort(kind="stable")
        if len(order) < wanted:
            logger.info(f"There are only {len(order):,} items to suggest.")
        columns = Ids(self.store, self.level, self.tables).columns(Items.concat(picks)[order])
        if self.names != [UNNAMED]:
            columns = {"task": label_array(self.names, label_type(self.names)).take(owners[order])} | columns
        table = pa.table(columns | {"label": pa.nulls(len(order), pa.string())})
        if output.is_text:
            table = with_exact_copies(table, columns)
        result = output.write(table.schema, [table], "items to label")
        return result if output.target else result.astype({"label": object})

    def _picker(self, output: TableOutput, executor: Executor, graph: Graph) -> _Picker:
        if self.saved:
            executor.check_readable(self.saved.folder)
        Auto.precompute(graph, self.level, executor)
        model = applied_to(self.model, graph, output.scratch, executor, has_views=True)
        spec = TunerSpec("auto", {}, model, graph, self.level, executor.device, self.settings.seed, tables=self.tables)
        views, _ = executor.once(TunerSpec.prepared, spec)
        population = Population(self.store, self.level)
        rows = Ids(self.store, self.level, self.tables).rows
        like = rows.nodes_of(self.tables[0])[:1] if rows else Items.none(self.level)
        if self.saved is None:
            population.type_without_labels = None
            return _Picker(views, None, None, population, like)
        tuned, _ = self.saved.prepared(graph, executor)
        names = {task.record.population for task in self.tasks if task}
        listed = {name: population.listing(self.saved.population(name)) for name in names if name}
        return _Picker(views, tuned, PromptReader(self.saved.folder, self.level), population, like, listed)
