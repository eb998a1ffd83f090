"""A folder of prompts: completed after tuning, and opened for predicting."""

from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow.parquet as pq
import torch
from pandas import DataFrame

from distgp.errors import InputError
from distgp.executor import Executor
from distgp.formats.prompts import HIDDEN, IDENTITIES, STATE, ChunkRecord, PromptsRecord, TaskRecord
from distgp.formats.records import ModelRecord
from distgp.io.document import Checksum
from distgp.io.location import Location
from distgp.io.output import Output
from distgp.io.tensors import Tensors, load_tensors, save_tensors
from distgp.log import logger
from distgp.nn.model import Model
from distgp.sampling.graph import Graph
from distgp.store.reader import Store, find_store, unmasked, without_edges
from distgp.tasks.export import Renumbering, identities
from distgp.tasks.source import TaskSource
from distgp.tuning.base import Tuner
from distgp.tuning.carry import CARRIED, carried_model, carried_state
from distgp.tuning.links.tuner import LinkTuner
from distgp.tuning.methods import TUNERS, honours_time
from distgp.tuning.methods.auto.version1 import AutoVersion1
from distgp.tuning.scores import SCORES, aligned, score_table, summarise, summary_rows
from distgp.tuning.spec import TunerSpec

MODEL = "model"


def chunk_file(number: int) -> str:
    return f"chunks/{number}/{ChunkRecord.FILE}"


def population_file(name: str) -> str:
    return f"populations/{name}.safetensors"


def save_items(folder: Location, source: TaskSource, prefix: str = "") -> dict[str, Checksum]:
    """Write the tasks' populations and hidden edges, and what their items are recognised by in a new export.

    Args:
        folder: The folder of prompts.
        source: The tasks.
        prefix: What an update puts before the names of the files that it replaces.
    """
    files = save_tensors(folder, prefix + IDENTITIES, identities(source.population.store, source.level))
    if len(source.hidden.edges):
        files |= save_tensors(folder, prefix + HIDDEN, {"edges": torch.from_numpy(source.hidden.edges)})
    populations = filter(None, [source.shared_population, *source.populations.values()])
    for name, items in {one.name: one.listed for one in populations if one.name}.items():
        files |= save_tensors(folder, population_file(name), {"items": torch.from_numpy(items)})
    return files


def save_scores(folder: Location, tasks: list[TaskRecord]) -> DataFrame:
    scores = score_table(tasks)
    with (folder / SCORES).writer() as stream:
        pq.write_table(scores, stream)
    return scores.to_pandas()


def save_prompts(
    output: Output,
    target: Location,
    spec: TunerSpec,
    tasks: list[TaskRecord],
    chunks: int,
    files: dict[str, Checksum],
    **fields: Any,
) -> DataFrame:
    """Add what all tasks share to their saved chunks and other `files`, print the summary, and return the scores."""
    folder = output.folder
    spec.model.save(folder / MODEL).write(folder / MODEL)
    scores = save_scores(folder, tasks)
    files = {name: Checksum.of(folder / name) for name in map(chunk_file, range(chunks))} | files
    record = PromptsRecord(
        files=files | save_tensors(folder, STATE, spec.state or {}),
        method=spec.method,
        options=dict(spec.options),
        level=spec.level,
        seed=spec.seed,
        timed=spec.timed,
        reads_before=spec.reads_before,
        store=spec.graph.store.reference(seen_from=target),
        features=spec.graph.manifest.node_features,
        tasks=len(tasks),
        failed=sum(task.error is not None for task in tasks),
        chunks=chunks,
        summary=summarise(tasks),
        **fields,
    )
    output.commit(record)
    if record.summary:
        print(aligned(summary_rows(record.method, record.summary)), flush=True)
    logger.info(f"Wrote {record.tasks - record.failed:,} {record.level}-level prompts to {target}.")
    return scores


@dataclass(frozen=True)
class SavedPrompts:
    folder: Location
    record: PromptsRecord
    #: What answers to questions call them. A server's clients are told no path.
    name: str
    #: By the fingerprint of each other store that they were applied to; see `renumbering`.
    _renumberings: dict[str, Renumbering | None] = field(default_factory=dict, repr=False)

    @staticmethod
    def open(path: str | Location, name: str | None = None) -> "SavedPrompts":
        folder = Location.of(path)
        return SavedPrompts(folder, PromptsRecord.read(folder), name or f"the prompts in {folder}")

    @cached_property
    def chunks(self) -> dict[int, ChunkRecord]:
        """By their numbers."""
        files = {number: self.record.verified(self.folder, chunk_file(number)) for number in self.record.chunk_numbers}
        return {number: ChunkRecord.read(file.parent) for number, file in files.items()}

    @cached_property
    def model_record(self) -> ModelRecord:
        return ModelRecord.read(self.folder / MODEL)

    @property
    def honours_time(self) -> bool:
        return honours_time(self.record.method, self.model_record, self.record.timed)

    @cached_property
    def tasks(self) -> list[TaskRecord]:
        return [task for chunk in self.chunks.values() for task in chunk.tasks]

    def tensors(self, name: str) -> Tensors:
        """Return the tensors of one of the folder's own files, and none if it has no such file."""
        listed = self.record.file_named(name)
        return load_tensors(self.folder, self.record, listed) if listed else {}

    def is_own(self, store: Store) -> bool:
        """Return whether the prompts were tuned on this store, perhaps before rows were appended."""
        return unmasked(store).manifest.continues(self.record.store.fingerprint)

    def renumbering(self, store: Store) -> Renumbering | None:
        """Return how the prompts' items are numbered in another store, if that is a new export of their own."""
        store = unmasked(store)
        if self.is_own(store) or self.record.links == "edges" or self.record.version == 1:
            return None
        if (key := store.manifest.fingerprint) not in self._renumberings:
            earlier = self.tensors(IDENTITIES)
            with suppress(InputError):  # prompts of version 2 need their own store to be still there
                earlier = earlier or identities(find_store(self.record.store, self.folder), self.record.level)
            self._renumberings[key] = Renumbering.between(earlier, store, self.record.level) if earlier else None
        return self._renumberings[key]

    def items_in(self, store: Store, items: np.ndarray) -> np.ndarray | None:
        """Return the ids in a store of those saved items that it has, or None if it holds other data."""
        if self.is_own(store):
            return items
        renumbering = self.renumbering(store)
        return renumbering.of_items(items)[0] if renumbering else None

    def population(self, name: str) -> np.ndarray:
        """Return the items of a population that the user has listed."""
        return self.tensors(population_file(name))["items"].numpy()

    @property
    def hidden_edges(self) -> np.ndarray:
        """The [n, 2] edges of labelled pairs, which the prompts do not see."""
        return self.tensors(HIDDEN).get("edges", torch.zeros(0, 2, dtype=torch.long)).numpy()

    def visible(self, store: Store) -> Store:
        """Return a store as the prompts see it, which is without the edges that were hidden while they were tuned."""
        edges = self.items_in(store, self.hidden_edges) if self.record.file_named(HIDDEN) else None
        return store if edges is None else without_edges(store, edges)

    def store(self, other: str | None = None) -> Store:
        """Return the store that the prompts were tuned on, or an `other` with the same features, as they see it."""
        if other is not None:
            store = Store.open(other)
            reads_features = not (self.record.links == "edges" or self.honours_time)
            if self.record.links == "edges" and self.record.timed != bool(store.manifest.time):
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

    def prepared(self, graph: Graph, executor: Executor, few_items: bool = False) -> tuple[TunerSpec, list[str]]:
        """The tuner, with all that it reads in the cache; and its notes for the user."""
        spec = replace(self.spec(graph, executor.device), few_items=few_items)
        if not few_items:
            (spec.kind or TUNERS[spec.method]).precompute(graph, spec.level, executor)
        return executor.once(TunerSpec.prepared, spec)

    def spec(self, graph: Graph, device: str) -> TunerSpec:
        record = self.record
        folder = self.folder / MODEL
        model = Model.load(folder) if record.links == "edges" else Model.load_for(folder, graph.store)
        state = self.tensors(STATE)
        if record.method in CARRIED and (renumbering := self.renumbering(graph.store)):
            model = carried_model(model, renumbering, graph)
            state = carried_state(state, renumbering, graph)
        kind: type[Tuner] | None = AutoVersion1 if (record.method, record.version) == ("auto", 1) else None
        if record.links == "edges":
            kind = LinkTuner
        setting = (model, graph, record.level, device, record.seed)
        spec = TunerSpec(record.method, record.options, *setting, state=state, kind=kind)
        return replace(spec, timed=record.timed, reads_before=record.reads_before)
