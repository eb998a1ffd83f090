"""Tasks that a question defines in words. They are fitted when they are asked, and never saved."""

from dataclasses import dataclass, replace

from distgp.errors import InputError
from distgp.formats.prompts import PromptsRecord
from distgp.formats.records import ModelRecord
from distgp.io.location import Location
from distgp.nn.model import Model
from distgp.prediction.selection import PromptsOnStore
from distgp.sampling.graph import Graph
from distgp.store.reader import Store, find_store
from distgp.tasks.classes import Classes, check_has_text, tables_with_text
from distgp.tasks.label_table import NO_EARLIER_LABELS
from distgp.tasks.table import TableTasks
from distgp.tuning.base import TunerSpec
from distgp.tuning.calibration import Calibrator
from distgp.tuning.chunks import ChunkTuner
from distgp.tuning.prompt_set import PromptSet


@dataclass(frozen=True)
class Untuned(PromptSet):
    """A model's folder, opened as prompts of the default tuner that have no task yet."""

    @staticmethod
    def of_model(folder: Location, store: str | None, name: str) -> "Untuned":
        """Open a model on a store with text, which by default is the only one that it was pretrained on."""
        known = Model.load(folder).record.stores
        if store is None and len(known) != 1:
            raise InputError(f"{folder}: was pretrained on {len(known)} stores. Name the one to ask with --store.")
        opened = Store.open(store) if store else find_store(known[0], folder, "Name one with --store.")
        check_has_text(opened.manifest, opened.location)
        record = PromptsRecord(
            method="auto",
            options={},
            level="node",
            seed=0,
            store=opened.reference(),
            features=opened.manifest.node_features,
            tasks=0,
            failed=0,
            chunks=0,
        )
        return Untuned(folder, record, name)

    @property
    def model_folder(self) -> Location:
        return self.folder

    def spec(self, graph: Graph, device: str) -> TunerSpec:
        spec = super().spec(graph, device)
        tables = tables_with_text(graph.manifest)
        return replace(spec, model=spec.model.adapted(graph), state=None, tables=tables)


def open_prompts(folder: Location, store: str | None, name: str = "the prompts") -> PromptSet:
    """Open a folder of prompts, or a model that is to answer only questions in words."""
    return Untuned.of_model(folder, store, name) if ModelRecord.found_in(folder) else PromptSet.open(folder, name)


def in_words(prompts: PromptsOnStore, spec: TunerSpec, classes: Classes) -> PromptsOnStore:
    """Return the prompts with their tasks replaced by those that these classes define."""
    record = prompts.saved.record
    check_has_text(prompts.store.manifest, "The store")
    if record.tuner != "auto" or record.level != "node" or record.timed:
        raise InputError(
            "A question in words needs prompts of the default method about nodes, without times. Open the model itself "
            "in place of these prompts."
        )
    source = TableTasks(None, prompts.store, earlier=NO_EARLIER_LABELS.with_classes(classes))
    source.confine({})
    tuner = ChunkTuner(spec, source, prompts.saved.folder, Calibrator(source, {}))
    return prompts.with_tasks([task for chunk in source.chunks(spec.tuner.CHUNK) for task in tuner.tuned(chunk)])
