"""A folder of prompts: completed after tuning, and opened for predicting."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import pyarrow.parquet as pq
from pandas import DataFrame

from distgp.errors import InputError
from distgp.executor import Executor
from distgp.io.document import Checksum
from distgp.io.location import Location
from distgp.io.output import Output
from distgp.io.tensors import load_tensors, save_tensors
from distgp.log import logger
from distgp.nn.model import Model
from distgp.sampling.graph import Graph
from distgp.store.reader import Store, find_store
from distgp.store.records import STATE, ChunkRecord, ModelRecord, PromptsRecord, TaskRecord
from distgp.tuning.base import Tuner
from distgp.tuning.links.tuner import LinkTuner
from distgp.tuning.methods import TUNERS, honours_time
from distgp.tuning.methods.auto.version1 import AutoVersion1
from distgp.tuning.scores import SCORES, aligned, score_table, summarise, summary_rows
from distgp.tuning.spec import TunerSpec

MODEL = "model"


def chunk_file(number: int) -> str:
    return f"chunks/{number}/{ChunkRecord.FILE}"


def save_scores(folder: Location, tasks: list[TaskRecord]) -> DataFrame:
    scores = score_table(tasks)
    with (folder / SCORES).writer() as stream:
        pq.write_table(scores, stream)
    return scores.to_pandas()


def save_prompts(
    output: Output, target: Location, spec: TunerSpec, tasks: list[TaskRecord], chunks: int, **fields: Any
) -> DataFrame:
    """Add what all tasks share to their saved chunks, print the summary, and return the scores."""
    folder = output.folder
    spec.model.save(folder / MODEL).write(folder / MODEL)
    scores = save_scores(folder, tasks)
    names = map(chunk_file, range(chunks))
    record = PromptsRecord(
        files={name: Checksum.of(folder / name) for name in names} | save_tensors(folder, STATE, spec.state or {}),
        method=spec.method,
        options=dict(spec.options),
        level=spec.level,
        seed=spec.seed,
        timed=spec.timed,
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

    def store(self, other: str | None = None) -> Store:
        """The store that the prompts were tuned on, or an `other` with the same features."""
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
            return store
        return find_store(self.record.store, self.folder, "Name one with --store.")

    def prepared(self, graph: Graph, executor: Executor) -> tuple[TunerSpec, list[str]]:
        """The tuner, with all that it reads in the cache; and its notes for the user."""
        spec = self.spec(graph, executor.device)
        (spec.kind or TUNERS[spec.method]).precompute(graph, spec.level, executor)
        return executor.once(TunerSpec.prepared, spec)

    def spec(self, graph: Graph, device: str) -> TunerSpec:
        record = self.record
        folder = self.folder / MODEL
        model = Model.load(folder) if record.links == "edges" else Model.load_for(folder, graph.store)
        state = load_tensors(self.folder, record, record.state_file)
        kind: type[Tuner] | None = AutoVersion1 if (record.method, record.version) == ("auto", 1) else None
        if record.links == "edges":
            kind = LinkTuner
        setting = (model, graph, record.level, device, record.seed)
        return TunerSpec(record.method, record.options, *setting, state=state, kind=kind, timed=record.timed)
