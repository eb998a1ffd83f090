"""A folder of prompts and the files of its chunks, which tuning writes and predicting opens.

In each safetensors file of a chunk, a tensor of its I-th task is named `I.NAME`. Where several tasks have a tensor of
the same name, shape and type, those are stacked into one, which is named `I,J,K.NAME`.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain, zip_longest
from typing import Any, NamedTuple

import numpy as np
import pyarrow.parquet as pq
import torch
from pandas import DataFrame
from torch import Tensor

from distgp.errors import InputError
from distgp.executor import Executor
from distgp.formats.manifest import Level
from distgp.formats.prompts import (
    HIDDEN,
    IDENTITIES,
    LINKS,
    STATE,
    ChunkRecord,
    GivenRecord,
    PromptsRecord,
    TaskRecord,
    TaskType,
)
from distgp.formats.records import ModelRecord
from distgp.io.document import Checksum
from distgp.io.location import Location
from distgp.io.output import Output
from distgp.io.tensors import Tensors, load_tensors, save_tensors
from distgp.nn.model import Model
from distgp.sampling.graph import Graph
from distgp.store.reader import Store, find_store, unmasked, without_edges
from distgp.tasks.export import Renumbering, identities
from distgp.tasks.items import Items
from distgp.tasks.source import TaskSource
from distgp.tasks.task import GivenLabels, Task
from distgp.tuning.base import NO_MODEL, Tuner, TunerSpec
from distgp.tuning.carry import CARRIED, carried_model, carried_state
from distgp.tuning.methods import tuner_class
from distgp.tuning.scores import IMPORTANCE, SCORES, families, importance_table, score_table, summarise

MODEL = "model"
PROMPTS = "prompts.safetensors"
#: The file of the `items` that each task has labels for. The training items come first, and have `labels`.
LABELLED = "labelled.safetensors"
#: The file of all rows of the tasks from a table, as `items`, `labels` and `split`.
GIVEN = "given.safetensors"
#: The table of the labels that were built for questions.
LABELS = "labels.parquet"


class TunedTask(NamedTuple):
    """All that is saved of one task."""

    record: TaskRecord
    #: The task's tensors, by the name of their file. A failed task's prompt is empty.
    tensors: dict[str, Tensors]
    given: GivenRecord | None = None


def chunk_folder(prompts: Location, number: int) -> Location:
    return prompts / "chunks" / str(number)


def chunk_file(number: int) -> str:
    return f"chunks/{number}/{ChunkRecord.FILE}"


def _narrowed(values: Tensor | np.ndarray) -> Tensor:
    """Return int64 values as int32 if they fit. Ids and classes always do, but times may not."""
    values = torch.as_tensor(values)
    return values.int() if values.dtype == torch.long and values.int().long().equal(values) else values


def widened(values: Tensor) -> Tensor:
    """Return saved int32 values as the int64 values that they were."""
    return values.long() if values.dtype == torch.int32 else values


def labelled_tensors(task: Task, unused: Items | None) -> Tensors:
    """Return a task's tensors for the file `LABELLED`. Its `unused` labelled items come last."""
    items = task.labelled if unused is None else Items.concat([task.labelled, unused])
    labels = torch.zeros(len(task.positives), dtype=torch.long) if task.type is TaskType.RANKING else task.train.labels
    return {"items": _narrowed(items.packed()), "labels": _narrowed(labels)}


def given_tensors(given: GivenLabels) -> Tensors:
    """Return a task's tensors for the file `GIVEN`."""
    return {
        "items": _narrowed(given.items.packed()),
        "labels": _narrowed(given.labels),
        "split": _narrowed(given.split),
    }


def given_labels(task: TunedTask, level: Level) -> GivenLabels:
    """Return the rows that the user gave for a saved task."""
    assert task.given
    items, labels, split = (widened(task.tensors[GIVEN][name]).numpy() for name in ("items", "labels", "split"))
    return GivenLabels(
        task.record.name,
        task.given.classes,
        Items.unpack(level, items),
        labels,
        split,
        task.given.group,
        task.given.descriptions,
    )


def _stacked(tasks: Sequence[Tensors]) -> Tensors:
    """Return the tensors of one of a chunk's files. Few large tensors are much faster to read than many small ones."""
    alike: dict[tuple[str, torch.Size, torch.dtype, torch.device], dict[str, Tensor]] = {}
    for position, tensors in enumerate(tasks):
        for name, tensor in tensors.items():
            alike.setdefault((name, tensor.shape, tensor.dtype, tensor.device), {})[str(position)] = tensor
    stacks = {f"{','.join(own)}.{name}": torch.stack(list(own.values())) for (name, *_), own in alike.items()}
    return {name: stack if len(stack) > 1 else stack[0] for name, stack in stacks.items()}


def save_chunk(folder: Location, tasks: Sequence[TunedTask]) -> ChunkRecord:
    files: dict[str, Checksum] = {}
    for name in tasks[0].tensors:
        files |= save_tensors(folder, name, _stacked([task.tensors[name] for task in tasks]))
    given = [task.given for task in tasks if task.given]
    record = ChunkRecord(tasks=[task.record for task in tasks], given=given, files=files)
    record.write(folder)
    return record


def load_chunk(prompts: Location, number: int, only: str | None = None) -> list[TunedTask]:
    """Return the tasks of a chunk, with their tensors from all of its files or from `only` one."""
    folder = chunk_folder(prompts, number)
    record = ChunkRecord.read(folder)
    files = [name for name in record.files if only in (None, name)]
    tasks = [
        TunedTask(task, {name: {} for name in files}, given) for task, given in zip_longest(record.tasks, record.given)
    ]
    for file in files:
        for key, tensor in load_tensors(folder, record, file).items():
            positions, _, name = key.partition(".")
            for position, own in zip(positions.split(","), tensor if "," in positions else [tensor], strict=True):
                tasks[int(position)].tensors[file][name] = own
    return tasks


def population_file(name: str) -> str:
    return f"populations/{name}.safetensors"


def save_items(folder: Location, source: TaskSource, prefix: str = "") -> dict[str, Checksum]:
    """Write the tasks' populations and hidden edges, and the hashes that identify their items in a new export.

    Args:
        folder: The folder of prompts.
        source: The tasks.
        prefix: What an update puts before the names of the files that it replaces.
    """
    if source.links == "edges":
        return {}
    files = save_tensors(folder, prefix + IDENTITIES, identities(source.population.store, source.level))
    if len(source.hidden.edges):
        files |= save_tensors(folder, prefix + HIDDEN, {"edges": torch.from_numpy(source.hidden.edges)})
    populations = filter(None, [source.shared_population, *source.populations.values()])
    for name, items in {one.name: one.listed for one in populations if one.name and one.listed is not None}.items():
        files |= save_tensors(folder, population_file(name), {"items": torch.from_numpy(items.packed())})
    return files


def save_scores(folder: Location, tasks: list[TaskRecord]) -> DataFrame:
    scores = score_table(tasks)
    with (folder / SCORES).writer() as stream:
        pq.write_table(scores, stream)
    if any(task.importance for task in tasks):
        with (folder / IMPORTANCE).writer() as stream:
            pq.write_table(importance_table(tasks), stream)
    return scores.to_pandas()


@dataclass(frozen=True)
class PromptSet:
    """A finished folder of prompts, for new, updated and link tasks alike."""

    folder: Location
    record: PromptsRecord
    #: What error messages call the prompts. A server uses a name without the path, which clients should not see.
    name: str
    #: The results of `renumbering`, by the fingerprint of the other store.
    _renumberings: dict[str, Renumbering | None] = field(default_factory=dict, repr=False)

    @staticmethod
    def open(path: str | Location, name: str | None = None) -> "PromptSet":
        folder = Location.of(path)
        return PromptSet(folder, PromptsRecord.read(folder), name or f"the prompts in {folder}")

    @staticmethod
    def commit(
        output: Output, target: Location, spec: TunerSpec, source: TaskSource, tasks: list[TaskRecord], **fields: Any
    ) -> None:
        """Complete a folder whose chunks are written, by adding all that its tasks share.

        Args:
            output: The unfinished folder.
            target: The final location of that folder.
            spec: The tuner.
            source: The tasks.
            tasks: The tasks' records.
            fields: The number of `chunks`, and further fields of the `PromptsRecord`.
        """
        folder = output.folder
        if spec.model is not NO_MODEL:
            spec.model.save(folder / MODEL).write(folder / MODEL)
        labels = source.exported()
        if first := next(labels, None):
            with (folder / LABELS).writer() as stream, pq.ParquetWriter(stream, first.schema) as writer:
                for table in chain([first], labels):
                    writer.write_table(table)
        chunks = {name: Checksum.of(folder / name) for name in map(chunk_file, range(fields["chunks"]))}
        record = PromptsRecord(
            files=chunks | save_items(folder, source) | save_tensors(folder, STATE, spec.state or {}),
            method=spec.method,
            options=dict(spec.options),
            level=spec.level,
            links=source.links,
            seed=spec.seed,
            timed=spec.timed,
            reads_before=spec.reads_before,
            store=spec.graph.store.reference(seen_from=target),
            features=spec.graph.manifest.node_features,
            tasks=len(tasks),
            failed=sum(task.error is not None for task in tasks),
            summary=summarise(tasks),
            are_related=len(families(tasks)) < 2,
            **fields,
        )
        output.commit(record)

    @cached_property
    def chunks(self) -> dict[int, ChunkRecord]:
        """The records of the chunks, by their numbers."""
        files = {number: self.record.verified(self.folder, chunk_file(number)) for number in self.record.chunk_numbers}
        return {number: ChunkRecord.read(file.parent) for number, file in files.items()}

    def with_tasks(self, tasks: list[TaskRecord]) -> "PromptSet":
        """Return these prompts with other tasks, which are not saved, as their only chunk."""
        prompts = replace(self, record=self.record.model_copy(update={"tasks": len(tasks), "failed": 0}))
        vars(prompts).update(chunks={0: ChunkRecord(tasks=tasks)}, model_record=self.model_record)
        return prompts

    @property
    def model_folder(self) -> Location:
        return self.folder / MODEL

    @cached_property
    def model_record(self) -> ModelRecord | None:
        """The record of the prompts' copy of their model. Link prompts have no model."""
        return None if self.record.method == LINKS else ModelRecord.read(self.model_folder)

    @property
    def tuner_class(self) -> type[Tuner]:
        return tuner_class(self.record.tuner)

    @property
    def honours_time(self) -> bool:
        """Whether the prompts can answer for an item at a time, without reading anything later."""
        return bool(self.model_record and self.tuner_class.reads_history(self.model_record, self.record.timed))

    @cached_property
    def tasks(self) -> list[TaskRecord]:
        return [task for chunk in self.chunks.values() for task in chunk.tasks]

    def tensors(self, name: str) -> Tensors:
        """Return the tensors in one of the folder's own files, or an empty mapping if it has no such file."""
        listed = self.record.file_named(name)
        return load_tensors(self.folder, self.record, listed) if listed else {}

    def is_own(self, store: Store) -> bool:
        """Return whether the prompts were tuned on this store, perhaps before rows were appended."""
        return unmasked(store).manifest.continues(self.record.store.fingerprint)

    def renumbering(self, store: Store) -> Renumbering | None:
        """Return how the prompts' items are numbered in another store, if that is a new export of their own."""
        store = unmasked(store)
        if self.is_own(store) or self.record.method == LINKS or not self.record.keeps_labels:
            return None
        if (key := store.manifest.fingerprint) not in self._renumberings:
            earlier = self.tensors(IDENTITIES)
            with suppress(InputError):  # Prompts of version 2 saved no identities, so they need their own store.
                earlier = earlier or identities(find_store(self.record.store, self.folder), self.record.level)
            self._renumberings[key] = Renumbering.between(earlier, store, self.record.level) if earlier else None
        return self._renumberings[key]

    def items_in(self, store: Store, items: Items) -> Items | None:
        """Return the saved items that a store has, under its ids. Return None if the store holds other data."""
        if self.is_own(store):
            return items
        renumbering = self.renumbering(store)
        return renumbering.of_items(items)[0] if renumbering else None

    def population(self, name: str) -> Items:
        """Return the items of a population that the user has listed."""
        return Items.unpack(self.record.level, self.tensors(population_file(name))["items"].numpy())

    @property
    def hidden_edges(self) -> np.ndarray:
        """The [n, 2] edges of labelled pairs, which the prompts do not see."""
        return self.tensors(HIDDEN).get("edges", torch.zeros(0, 2, dtype=torch.long)).numpy()

    def visible(self, store: Store) -> Store:
        """Return a store as the prompts see it, which is without the edges that were hidden while they were tuned."""
        edges = self.items_in(store, Items("edge", self.hidden_edges)) if self.record.file_named(HIDDEN) else None
        return store if edges is None else without_edges(store, edges.ids)

    def store(self, other: str | None = None) -> Store:
        """Return the store that the prompts were tuned on, or an `other` with the same features, as they see it."""
        if other is not None:
            store = Store.open(other)
            reads_features = not (self.record.method == LINKS or self.honours_time)
            if self.record.method == LINKS and self.record.timed != bool(store.manifest.time):
                raise InputError(
                    f"{store.location}: of it and the store of {self.folder}, only one has times. "
                    "Shard it with --like, or tune on it."
                )
            if reads_features and not store.manifest.node_features.matches(self.record.features):
                raise InputError(
                    f"{store.location}: it has {store.manifest.node_features}, but the prompts in "
                    f"{self.folder} take {self.record.features}. "
                    "Use a store with the same features, or tune on this one."
                )
            return self.visible(store)
        return self.visible(find_store(self.record.store, self.folder, "Name one with --store."))

    def prepared(
        self, graph: Graph, executor: Executor, few_items: bool = False, resident: bool = False
    ) -> tuple[TunerSpec, list[str]]:
        """Return the prompts' tuner with all its shared arrays at hand, and its notes for the user.

        `ModelOnGraph` explains `few_items` and `resident`.
        """
        spec = replace(self.spec(graph, executor.device), few_items=few_items, resident=resident)
        saved = spec.model.representation_for(graph.manifest) if self.model_record else None
        if saved and not executor.can_read(saved.folder):
            spec.model = replace(spec.model, representations={})
        if not few_items:
            self.tuner_class.precompute(graph, spec.level, executor)
        return executor.once(TunerSpec.prepared, spec)

    def spec(self, graph: Graph, device: str) -> TunerSpec:
        """Return the prompts' tuner on a graph. On a new export, what it keeps for single items is renumbered."""
        record = self.record
        model = Model.load_for(self.model_folder, graph.store) if self.model_record else NO_MODEL
        state = self.tensors(STATE)
        if renumbering := self.renumbering(graph.store):
            model = carried_model(model, renumbering, graph)
            state = carried_state(state, renumbering, graph) if record.method in CARRIED else state
        spec = TunerSpec(record.tuner, record.options, model, graph, record.level, device, record.seed, state=state)
        return replace(spec, timed=record.timed, reads_before=record.reads_before)
