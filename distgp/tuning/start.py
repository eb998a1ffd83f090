"""What `tune --start` begins from: the result of `meta`, or the first prompt of an earlier `tune`."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from distgp.errors import InputError
from distgp.io.location import Location
from distgp.io.tensors import Tensors, fingerprint, load_tensors, under
from distgp.nn.model import Model
from distgp.store.manifest import FeatureSpace, Level
from distgp.store.reader import Store
from distgp.store.records import PromptsRecord, StartRecord
from distgp.tasks.source import TaskSource
from distgp.tuning.chunk_files import load_chunk
from distgp.tuning.evaluation.leakage import LeakGuard
from distgp.tuning.methods import TUNERS
from distgp.tuning.saved import MODEL

START, SEEN = "start.safetensors", "seen.safetensors"


@dataclass(frozen=True)
class Start:
    method: str
    options: dict[str, Any]
    tensors: Tensors
    #: The fingerprint of the store that it learned from; and, where recorded, the ids whose labels it read there.
    store: str | None
    seen: Tensors = field(default_factory=dict)
    #: For auto: the level of its earlier tasks, and the features of their store.
    level: Level | None = None
    features: FeatureSpace | None = None

    @property
    def fingerprint(self) -> str:
        return fingerprint(self.tensors | self.seen)

    @staticmethod
    def load(path: str, model: Model | None) -> "Start":
        folder = Location.of(path)
        if PromptsRecord.found_in(folder):
            start, fits = _from_prompts(folder, model)
        else:
            record = StartRecord.read(folder)
            tensors = load_tensors(folder, record, START)
            seen = load_tensors(folder, record, SEEN)
            store = record.schedule.get("store")
            start = Start(record.method, record.options, tensors, store, seen, record.level, record.features)
            fits = model is not None and model.record.fingerprint == record.model
        if not TUNERS[start.method].TAKES_START:
            raise InputError(
                f"{folder}: {start.method} cannot begin from a start. Use auto, all-in-one, gpf or gpf-plus."
            )
        if not fits:
            raise InputError(f"{folder} was learned on another model than --model. Pass that model.")
        return start

    def check(self, source: TaskSource, store: Store) -> None:
        """Refuse tasks that the earlier tasks of auto can say nothing about."""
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
        source.notes.append("--start was learned on another store, so only what it predicts for these graphs is used.")

    def protect(self, source: TaskSource, store: Store) -> LeakGuard | None:
        """Keep the labels that the start has read out of the source's scores, or return a guard that does so."""
        if not (store.manifest.continues(self.store) and source.scored):
            return None
        if self.method == "auto":
            return LeakGuard(self.seen)
        if self.seen:
            source.withhold(np.asarray(self.seen["graphs" if source.level == "graph" else "nodes"]))
        else:
            source.notes.append("Warning: --start was tuned on this store, so its labels may be among those scored.")
        return None


def _from_prompts(folder: Location, model: Model | None) -> tuple[Start, bool]:
    record = PromptsRecord.read(folder)
    if record.method == "auto":
        raise InputError(f"{folder}: auto begins from labels, not from prompts. Give those to `meta --method auto`.")
    own = Model.load(folder / MODEL)
    tuned = (prompt for chunk in record.chunk_numbers for task, prompt in load_chunk(folder, chunk) if not task.error)
    # How that run was scheduled is not part of its prompt.
    options = {key: value for key, value in record.options.items() if key not in ("steps", "frozen")}
    # Its model may have gained a feature map, so only the encoders are compared.
    fits = model is not None and len({fingerprint(under("encoder", one.tensors)) for one in (own, model)}) == 1
    return Start(record.method, options, next(tuned, {}), record.store.fingerprint), fits
