"""Find what a folder holds or refers to, and gather the report's sections from it."""

from collections.abc import Iterator
from contextlib import contextmanager

import pyarrow as pa
import pyarrow.parquet as pq

from distgp.errors import InputError
from distgp.formats.manifest import Manifest
from distgp.formats.prompts import PromptsRecord, StartRecord
from distgp.formats.records import ModelRecord, RunRecord, StoreReference
from distgp.io.document import Document
from distgp.io.location import Location
from distgp.log import counted
from distgp.nn.model import Model
from distgp.reporting.graph_section import graph_section
from distgp.reporting.model_sections import (
    embedding_map,
    meta_section,
    model_pictures,
    pretraining_section,
    time_picture,
)
from distgp.reporting.page import Element, HtmlTable, Note, Section, clipped
from distgp.reporting.prompt_sections import (
    MAX_ROWS,
    prompt_pictures,
    results_section,
    tasks_section,
    top_lists_section,
)
from distgp.store.metrics import read_metrics
from distgp.store.reader import Store, find_store
from distgp.tuning.prompt_set import MODEL, PROMPTS, PromptSet, load_chunk
from distgp.tuning.scores import RESULTS, aggregate_seeds, main_columns, title

MAX_STORES = 6
MAX_PROMPTS = 12
#: The stages of which a sweep has many results.
_VARIED = ("pretrain", "meta", "tune")
_OTHERS = "Run `distgp report` on another one's folder to see it."
_UNREADABLE = (InputError, OSError, pa.ArrowException)


def kind_of(folder: Location) -> type[Document]:
    """Return the class of a folder's record, or refuse a folder that holds nothing to report on."""
    for kind in (RunRecord, PromptsRecord, ModelRecord, StartRecord, Manifest):
        if kind.found_in(folder):
            return kind
    cause = "it is unfinished, or something else" if folder.exists() else "not found"
    raise InputError(f"{folder}: nothing to report on ({cause}). Name the folder of a run, store, model or prompts.")


def read_sections(folder: Location) -> list[Section]:
    """Return the sections of the report on a folder.

    The folder itself must be intact. Anything that it only refers to may be missing or damaged, which leaves a note.
    """
    contents = _Contents()
    getattr(contents, kind_of(folder).KIND)(folder)
    return contents.finish()


class _Contents:
    """Collects a report's sections. Each kind of folder is read by the method that is named after its `KIND`."""

    def __init__(self) -> None:
        self.sections: list[Section] = []
        self.left_out: list[Element] = []
        self.stores: dict[str, Store] = {}
        #: Each model with its folder, and the models whose embeddings are already shown, by their `_identity`.
        self.models: dict[str, tuple[Model, Location]] = {}
        self.mapped: set[str] = set()
        self.seconds: dict[str, float] = {}

    def finish(self) -> list[Section]:
        """Add the sections on models, stores and time after the results, and return all sections that are not empty."""
        for identity, (model, folder) in self.models.items():
            pictures = model_pictures(model.tensors)
            stores = list(filter(None, (self._find(reference, folder) for reference in model.record.stores)))
            if identity not in self.mapped and stores:
                labels = stores[0].manifest.labels
                of_graphs = bool(stores[0].manifest.graphs) and bool(labels.get("graph") or not labels.get("node"))
                pictures.append(self._map(model, stores[0], of_graphs))
            self.sections.append(pretraining_section(model.record, read_metrics(folder), pictures))
        if len(self.stores) > MAX_STORES:
            self.left_out.append(Note(f"Of {len(self.stores):,} stores, only {MAX_STORES} are shown. {_OTHERS}"))
        for store in list(self.stores.values())[:MAX_STORES]:
            with self._noting_errors():
                self.sections.append(graph_section(store))
        time = time_picture("Where the run's time went", self.seconds, "By the wall clock.")
        self.sections += [Section("Time", "", time), Section("Left out", "", list(dict.fromkeys(self.left_out)))]
        return [section for section in self.sections if section.elements]

    def run(self, folder: Location) -> None:
        record = RunRecord.read(folder)
        if (folder / RESULTS).exists():
            with self._noting_errors():
                self.results(folder / RESULTS)
        if firsts := [paths[0] for stage, paths in record.outputs.items() if stage in _VARIED and len(paths) > 1]:
            note = Note(f"The sections below show one variant only: {', '.join(firsts)}. {_OTHERS}")
            self.sections.append(Section("First variant", "", [note]))
        readers = {"shard": self.store, "pretrain": self.model, "tune": self.prompts, "meta": self.start}
        for stage, read in readers.items():
            paths = record.outputs.get(stage, [])
            for path in paths[:1] if stage in _VARIED else paths:
                with self._noting_errors():
                    read(Location.of(path if path.startswith("/") or "://" in path else folder / path))
        self.seconds = record.seconds

    def results(self, file: Location) -> None:
        with file.open() as stream:
            results = pq.read_table(stream).to_pylist()
        header, *lines = aggregate_seeds(main_columns(results))
        rows = [list(map(clipped, line)) for line in lines[:MAX_ROWS]]
        text_columns = [n for n, name in enumerate(header) if any(isinstance(row[name], str) for row in results)]
        seeds = len({row.get("seed") for row in results})
        caption = f"Mean ± standard deviation over {seeds:,} seeds. " if seeds > 1 else ""
        caption += f"{RESULTS} has {counted(len(results), 'row')}, with every column."
        table = HtmlTable("", [clipped(title(name)) for name in header], rows, text_columns, caption, visible_rows=100)
        self.sections.append(Section("Comparison", "", [table]))

    def store(self, folder: Location) -> None:
        store = Store.open(folder)
        self.stores.setdefault(store.manifest.fingerprint, store)

    def model(self, folder: Location) -> Model:
        model = Model.load(folder)
        self.models.setdefault(_identity(model), (model, folder))
        return model

    def start(self, folder: Location) -> None:
        self.sections.append(meta_section(StartRecord.read(folder), read_metrics(folder)))

    def prompts(self, folder: Location) -> None:
        saved = PromptSet.open(folder)
        record = saved.record
        store = self._find(record.store, folder)
        tasks = saved.tasks
        embeddings: list[Element] = []
        if saved.model_record and saved.model_record.stores:  # The blank model of `floor` and its like has no stores.
            model = self.model(folder / MODEL)
            if store:
                embeddings.append(self._map(model, store, record.level == "graph"))
        first_chunk = load_chunk(folder, record.chunk_numbers[0], PROMPTS)
        tuned = [(task.record, task.tensors[PROMPTS]) for task in first_chunk if task.tensors[PROMPTS]][:MAX_PROMPTS]
        self.sections.append(results_section(record, tasks, embeddings))
        if store:
            with self._noting_errors():
                self.sections.append(top_lists_section(saved, store))
        self.sections.append(tasks_section(record, tasks, prompt_pictures(record, tuned)))

    def _map(self, model: Model, store: Store, of_graphs: bool) -> Element:
        self.mapped.add(_identity(model))
        try:
            return embedding_map(model, store, of_graphs)
        except _UNREADABLE as error:
            return Note(f"No map of the embeddings: {error}", warning=True)

    def _find(self, reference: StoreReference, folder: Location) -> Store | None:
        if reference.fingerprint not in self.stores:
            with self._noting_errors():
                self.stores[reference.fingerprint] = find_store(reference, folder)
        return self.stores.get(reference.fingerprint)

    @contextmanager
    def _noting_errors(self) -> Iterator[None]:
        try:
            yield
        except _UNREADABLE as error:
            self.left_out.append(Note(str(error), warning=True))


def _identity(model: Model) -> str:
    """Return a key that is equal for a model and for its copy in prompts, which may have gained a feature map."""
    return model.record.model_dump_json(exclude={"fingerprint", "files", "spaces", "borrowed"})
