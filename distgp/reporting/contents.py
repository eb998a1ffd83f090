"""Find what a folder holds or refers to, and gather the report's sections from it."""

from collections.abc import Callable, Iterator

import pyarrow as pa
import pyarrow.parquet as pq

from distgp.errors import InputError
from distgp.io.document import Document
from distgp.io.location import Location
from distgp.log import counted
from distgp.nn.model import Model
from distgp.reporting.blocks import Block, Note, Section, Table, clipped
from distgp.reporting.comparison import RESULTS, in_brief, over_seeds
from distgp.reporting.embedding_map import embedding_map
from distgp.reporting.graph_section import graph_section
from distgp.reporting.method_pictures import model_pictures, prompt_pictures
from distgp.reporting.task_section import MAX_ROWS, results_section, tasks_section
from distgp.reporting.training_section import meta_section, pretraining_section, time_picture
from distgp.store.manifest import Manifest
from distgp.store.metrics import read_metrics
from distgp.store.reader import Store, find_store
from distgp.store.records import ModelRecord, PromptsRecord, RunRecord, StartRecord, StoreReference
from distgp.tuning.chunks import load_chunk
from distgp.tuning.saved import MODEL, SavedPrompts
from distgp.tuning.scores import title

MAX_STORES, MAX_PROMPTS = 6, 12
#: The stages of which a sweep has many results.
_VARIED = ("pretrain", "meta", "tune")
_OTHERS = "Run `distgp report` on another one's folder to see it."
_UNREADABLE = (InputError, OSError, pa.ArrowException)


def kind_of(folder: Location) -> type[Document]:
    for kind in (RunRecord, PromptsRecord, ModelRecord, StartRecord, Manifest):
        if kind.found_in(folder):
            return kind
    cause = "it is unfinished, or something else" if folder.exists() else "not found"
    raise InputError(f"{folder}: nothing to report on ({cause}). Name the folder of a run, store, model or prompts.")


def gather(folder: Location) -> list[Section]:
    """The folder itself must be whole. What it only refers to may be gone or damaged, and then leaves a note."""
    contents = _Contents()
    getattr(contents, kind_of(folder).KIND)(folder)
    return list(contents.sections())


class _Contents:
    """Reads each kind of folder by the method of that name."""

    def __init__(self) -> None:
        self.found: list[Section] = []
        self.missing: list[Block] = []
        self.stores: dict[str, Store] = {}
        #: Models with their folders, and the ones that have had their map, by `_identity`.
        self.models: dict[str, tuple[Model, Location]] = {}
        self.mapped: set[str] = set()
        self.seconds: dict[str, float] = {}

    def sections(self) -> Iterator[Section]:
        """The answers first, then how they came about."""
        yield from self.found
        for identity, (model, folder) in self.models.items():
            pictures = model_pictures(model.tensors)
            stores = [store for reference in model.record.stores if (store := self._follow(reference, folder))]
            if identity not in self.mapped and stores:
                labels = stores[0].manifest.labels
                of_graphs = bool(stores[0].manifest.graphs) and bool(labels.get("graph") or not labels.get("node"))
                pictures += self._map(model, stores[0], of_graphs)
            yield pretraining_section(model.record, read_metrics(folder), pictures)
        if len(self.stores) > MAX_STORES:
            self._miss(f"Of {len(self.stores):,} stores, only {MAX_STORES} are shown. {_OTHERS}", False)
        for store in list(self.stores.values())[:MAX_STORES]:
            try:
                yield graph_section(store)
            except _UNREADABLE as error:
                self._miss(str(error))
        if pictures := time_picture("Where the run's time went", self.seconds, "By the wall clock."):
            yield Section("Time", "", pictures)
        if self.missing:
            yield Section("Left out", "", self.missing)

    def run(self, folder: Location) -> None:
        record = RunRecord.read(folder)
        if (folder / RESULTS).exists():
            self._attempt(self.results, folder / RESULTS)
        if firsts := [paths[0] for stage, paths in record.outputs.items() if stage in _VARIED and len(paths) > 1]:
            note = Note(f"The sections below show one variant only: {', '.join(firsts)}. {_OTHERS}")
            self.found.append(Section("First variant", "", [note]))
        readers = {"shard": self.store, "pretrain": self.model, "tune": self.prompts, "meta": self.start}
        for stage, read in readers.items():
            paths = record.outputs.get(stage, [])
            for path in paths[:1] if stage in _VARIED else paths:
                self._attempt(read, Location.of(path if path.startswith("/") or "://" in path else folder / path))
        self.seconds = record.seconds

    def results(self, file: Location) -> None:
        with file.open() as stream:
            found = pq.read_table(stream).to_pylist()
        header, *lines = over_seeds(in_brief(found))
        rows = [list(map(clipped, line)) for line in lines[:MAX_ROWS]]
        worded = [n for n, name in enumerate(header) if any(isinstance(row[name], str) for row in found)]
        seeds = len({row.get("seed") for row in found})
        caption = f"Mean ± standard deviation over {seeds:,} seeds. " if seeds > 1 else ""
        caption += f"{RESULTS} has {counted(len(found), 'row')}, with every column."
        table = Table("", [clipped(title(name)) for name in header], rows, worded, caption, open_rows=100)
        self.found.append(Section("Comparison", "", [table]))

    def store(self, folder: Location) -> None:
        store = Store.open(folder)
        self.stores.setdefault(store.manifest.fingerprint, store)

    def model(self, folder: Location) -> Model:
        model = Model.load(folder)
        self.models.setdefault(_identity(model), (model, folder))
        return model

    def start(self, folder: Location) -> None:
        self.found.append(meta_section(StartRecord.read(folder), read_metrics(folder)))

    def prompts(self, folder: Location) -> None:
        saved = SavedPrompts.open(folder)
        record, store = saved.record, self._follow(saved.record.store, folder)
        tasks = [task for chunk in range(record.chunks) for task in saved.tasks(chunk)]
        embeddings: list[Block] = []
        if ModelRecord.read(folder / MODEL).stores:  # else it is the blank that a method without a model is given
            model = self.model(folder / MODEL)
            if store:
                embeddings = self._map(model, store, record.level == "graph")
        tuned = [(task, tensors) for task, tensors in load_chunk(folder, 0) if tensors][:MAX_PROMPTS]
        self.found.append(results_section(record, tasks, embeddings))
        self.found.append(tasks_section(record, tasks, prompt_pictures(record, tuned)))

    def _map(self, model: Model, store: Store, of_graphs: bool) -> list[Block]:
        self.mapped.add(_identity(model))
        try:
            return [embedding_map(model, store, of_graphs)]
        except _UNREADABLE as error:
            return [Note(f"No map of the embeddings: {error}", warning=True)]

    def _follow(self, reference: StoreReference, folder: Location) -> Store | None:
        if reference.fingerprint not in self.stores:
            try:
                self.stores[reference.fingerprint] = find_store(reference, folder)
            except _UNREADABLE as error:
                self._miss(str(error))
        return self.stores.get(reference.fingerprint)

    def _attempt(self, read: Callable[[Location], object], place: Location) -> None:
        try:
            read(place)
        except _UNREADABLE as error:
            self._miss(str(error))

    def _miss(self, cause: str, warning: bool = True) -> None:
        if (note := Note(cause, warning)) not in self.missing:
            self.missing.append(note)


def _identity(model: Model) -> str:
    """Equal for a model and the copy in its prompts, which may have gained a feature map."""
    return model.record.model_dump_json(exclude={"fingerprint", "files", "spaces"})
