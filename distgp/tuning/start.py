"""What `tune --start` begins from: the result of `meta`, or the first prompt of an earlier `tune`."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from distgp.errors import InputError
from distgp.formats.manifest import FeatureSpace, Level
from distgp.formats.prompts import LINKS, GivenModel, PromptsRecord, StartRecord
from distgp.io.location import Location
from distgp.io.tensors import Tensors, fingerprint, load_tensors, under
from distgp.nn.model import Model
from distgp.store.reader import Store
from distgp.tasks.source import TaskSource
from distgp.tasks.table import TableTasks
from distgp.tuning.chunk_files import LABELLED, PROMPTS, load_whole_chunk
from distgp.tuning.methods import tuner_class
from distgp.tuning.prompt_set import MODEL
from distgp.tuning.scoring import LeakGuard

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
    is_meta_learned: bool = True

    @property
    def fingerprint(self) -> str:
        return fingerprint(self.tensors | (self.seen if self.is_meta_learned else {}))

    @staticmethod
    def load(path: str, model: GivenModel | None) -> "Start":
        """Open a start, and refuse it unless it was learned on this model."""
        folder = Location.of(path)
        if PromptsRecord.found_in(folder):
            start, encoder = _from_prompts(folder)
            fits = model is not None and model.encoder == encoder
        else:
            record = StartRecord.read(folder)
            tensors = load_tensors(folder, record, START)
            seen = load_tensors(folder, record, SEEN)
            store = record.schedule.get("store")
            start = Start(record.method, record.options, tensors, store, seen, record.level, record.features)
            fits = model is not None and model.fingerprint == record.model
        if not tuner_class(start.method).TAKES_START:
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
        if isinstance(source, TableTasks) and (read := under(source.level, self.seen)):
            return LeakGuard(read)
        if not self.seen:  # prompts of format version 1
            source.notes.append(
                "Warning: --start does not record its labels, which may be among those scored. Tune it again."
            )
            return None
        source.withhold(np.asarray(self.seen.get("graphs" if source.level == "graph" else "nodes", ())))
        return None


def _from_prompts(folder: Location) -> tuple[Start, str]:
    """Return the first prompt as a start, and the fingerprint of the encoder that it was tuned on."""
    record = PromptsRecord.read(folder)
    if record.method in ("auto", LINKS):
        raise InputError(f"{folder}: auto begins from labels, not from prompts. Give those to `meta --method auto`.")
    tasks = (task for chunk in record.chunk_numbers for task in load_whole_chunk(folder, chunk))
    first = next(task.tensors for task in tasks if not task.record.error)
    items = first.get(LABELLED, {}).get("items")
    seen = {} if items is None else {"graphs" if record.level == "graph" else "nodes": items.long().unique()}
    # How that run was scheduled is not part of its prompt.
    options = {key: value for key, value in record.options.items() if key not in ("steps", "frozen")}
    # Its model may have gained a feature map, so only the encoders are compared.
    encoder = (record.given_model or Model.load(folder / MODEL).description).encoder
    return Start(record.method, options, first[PROMPTS], record.store.fingerprint, seen, is_meta_learned=False), encoder
