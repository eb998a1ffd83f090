"""Saved prompts, opened for predicting."""

from dataclasses import dataclass

from distgp.errors import InputError
from distgp.io.location import Location
from distgp.io.tensors import load_tensors
from distgp.nn.model import Model
from distgp.sampling.graph import Graph
from distgp.store.reader import Store, find_store
from distgp.store.records import ChunkRecord, PromptsRecord, TaskRecord
from distgp.tuning.methods.auto.version1 import AutoVersion1
from distgp.tuning.spec import TunerSpec

MODEL, STATE = "model", "state.safetensors"


@dataclass(frozen=True)
class SavedPrompts:
    folder: Location
    record: PromptsRecord

    @staticmethod
    def open(path: str | Location) -> "SavedPrompts":
        return SavedPrompts(Location.of(path), PromptsRecord.read(Location.of(path)))

    def tasks(self, chunk: int) -> list[TaskRecord]:
        return ChunkRecord.read(self.record.verified(self.folder, f"chunks/{chunk}/{ChunkRecord.FILE}").parent).tasks

    def store(self, other: str | None = None) -> Store:
        """The store that the prompts were tuned on, or an `other` with the same features."""
        if other is not None:
            store = Store.open(other)
            if not store.manifest.node_features.matches(self.record.features):
                raise InputError(
                    f"{store.location}: it has {store.manifest.node_features}, but the prompts in "
                    f"{self.folder} take {self.record.features}. "
                    "Use a store with the same features, or tune on this one."
                )
            return store
        return find_store(self.record.store, self.folder, "Name one with --store.")

    def spec(self, graph: Graph, device: str) -> TunerSpec:
        record = self.record
        model = Model.load_for(self.folder / MODEL, graph.store)
        state = load_tensors(self.folder, record, STATE)
        kind = AutoVersion1 if (record.method, record.version) == ("auto", 1) else None
        return TunerSpec(
            record.method, record.options, model, graph, record.level, device, record.seed, state=state, kind=kind
        )
