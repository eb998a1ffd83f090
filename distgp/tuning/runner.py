"""One run of `tune`, from its labels to saved prompts."""

import dataclasses
import time
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from pandas import DataFrame

from distgp.config import digest
from distgp.errors import InputError
from distgp.executor import Executor
from distgp.formats.manifest import Label, Level
from distgp.formats.prompts import GivenModel, LabelReading, PromptsRecord
from distgp.io.location import Location
from distgp.io.output import Output
from distgp.log import log_notes
from distgp.nn.model import Model
from distgp.representation import molecules
from distgp.representation.structure import with_structure
from distgp.runner import FolderRunner
from distgp.sampling.graph import Graph
from distgp.settings import TuneSettings
from distgp.store.metrics import METRICS
from distgp.store.reader import Store, without_edges
from distgp.tables.delimited import Hints
from distgp.tasks.drawn import DrawConfig, DrawnTasks
from distgp.tasks.items import Ids
from distgp.tasks.labels.population import read_population
from distgp.tasks.labels.prevalence import Prevalence, read_prevalences
from distgp.tasks.links import LinkTasks, wants_links
from distgp.tasks.source import TaskSource
from distgp.tasks.table import TableTasks
from distgp.tuning.blinding import Pretraining, blinded
from distgp.tuning.fitting import check_method, chunk_tuner, findings, is_slow, tune_chunks
from distgp.tuning.methods import RELATIONAL, TUNERS
from distgp.tuning.options import check_tune, tune_options
from distgp.tuning.saved import MODEL, save_items, save_prompts
from distgp.tuning.spec import GPU_SHARE, TunerSpec
from distgp.tuning.start import Start

DEFAULT_TASKS = 10


@dataclass(frozen=True)
class TuningJob:
    """What a run tunes, and with what. It comes from the user's settings, or from prompts that are tuned afresh."""

    method: str
    options: dict[str, Any]
    source: TaskSource
    prevalences: Mapping[Label, Prevalence]
    #: None for the methods that were given no model.
    model: Model | None
    start: Start | None
    #: None unless the labels came from a table.
    reading: LabelReading | None
    #: The user's model, if `model` was already pretrained again in its place.
    given_model: GivenModel | None = None

    @staticmethod
    def of(settings: TuneSettings) -> "TuningJob":
        """Read and check the store, the model, the start and the labels that the settings name."""
        store = Store.open(settings.store)
        model = Model.load_for(settings.model, store) if settings.model else None
        start = Start.load(settings.start, model.description if model else None) if settings.start else None
        method = start.method if start else settings.method
        if settings.method not in ("auto", method):
            raise InputError(
                f"{settings.start} is a start for {method}, not for {settings.method}. Leave out --method."
            )
        options, drawing = tune_options(settings, method, start.options if start else {})
        if settings.shots is not None:
            source: TaskSource = _drawn_tasks(settings, store, settings.shots, drawing)
            reading = None
        else:
            how = (settings.level, settings.skip_unknown, settings.regression, settings.multi_label)
            source = table = TableTasks(settings.labels, store, *how, Hints.of(settings, "labels"))
            table.confine(listed_items(settings, table))
            reading = LabelReading(
                regression=settings.regression,
                multi_label=settings.multi_label,
                prevalence=settings.prevalence if isinstance(settings.prevalence, float) else None,
                start=start.fingerprint if start else None,
                population=table.shared_population.name if table.shared_population else None,
            )
        prevalences = read_prevalences(settings.prevalence, source, settings.encoding)
        return TuningJob(method, options, source, prevalences, model, start, reading)


def listed_items(settings: TuneSettings, source: TableTasks) -> dict[str | None, np.ndarray]:
    """Return the items that `--population` lists for the source's tasks, as `read_population` does."""
    if settings.population is None:
        return {}
    ids = Ids(source.population.store, source.level, source.tables)
    hints = Hints.of(settings, "population")
    return read_population(settings.population, ids, source.names, source.timed, hints, settings.skip_unknown)


def _drawn_tasks(settings: TuneSettings, store: Store, shots: int, drawing: DrawConfig) -> TaskSource:
    def listed(level: Level) -> np.ndarray:
        hints = Hints.of(settings, "population")
        return read_population(settings.population, Ids(store, level), [], False, hints, settings.skip_unknown)[None]

    kind = LinkTasks if wants_links(store, settings.level, drawing.target) else DrawnTasks
    draw = (shots, settings.tasks or DEFAULT_TASKS, drawing, settings.seed, settings.regression)
    return kind(store, settings.level, *draw, None if settings.population is None else listed)


class TuningRunner(FolderRunner[DataFrame]):
    RECORD = PromptsRecord
    gpus = GPU_SHARE
    settings: TuneSettings

    def __init__(self, settings: TuneSettings, pretraining: Pretraining, job: TuningJob | None = None) -> None:
        """Without a `job`, the settings describe it."""
        self._began = time.perf_counter()
        if job is None:
            check_tune(settings)
        super().__init__(settings)
        self.pretraining = pretraining
        self.job = job = job or TuningJob.of(settings)
        self.options = job.options
        source = job.source
        self.store = source.population.store
        self.stores = [without_edges(self.store, source.hidden.edges)]
        self._check_time()
        self.guard = None
        if job.start:
            job.start.check(source, self.store)
            self.guard = job.start.protect(source, self.store)
        if job.model and not (RELATIONAL.is_built_in(job.method) or job.method == "linear"):
            job.model.check_plain(job.method)
        check_method(job.method, source)
        self.chunks = source.chunks(TUNERS[job.method].CHUNK)
        fans_out = is_slow(job.method, source) and len(self.chunks) > 1
        self.large = fans_out or molecules.is_large(self.store.manifest)
        self.identity = self._identity(self.options)
        former, _ = tune_options(settings, job.method, job.start.options if job.start else {}, as_floor=False)
        if TUNERS[job.method].PLAIN and self.resumes_version_1(self._identity(former)):
            self.options = former

    def useful_workers(self, device: str) -> int:
        return max(super().useful_workers(device), len(self.chunks))

    def _identity(self, options: dict[str, Any]) -> dict[str, Any]:
        job = self.job
        identity = {
            "method": job.method,
            **options,
            "seed": self.settings.seed,
            "tasks": job.source.fingerprint,
            "store": self.store.manifest.fingerprint,
            "model": job.model.record.fingerprint if job.model else None,
            "start": job.start.fingerprint if job.start else None,
        }
        if job.prevalences:
            identity["prevalence"] = digest(list(job.prevalences.items()))
        if listed := [(task, one.name) for task, one in job.source.populations.items() if one.name]:
            identity["population"] = digest(listed)
        structure = job.model.structure_for(self.store.manifest) if job.model else None
        if structure and TUNERS[job.method].READS_STRUCTURE:
            identity["structure"] = structure.fingerprint
        return identity

    def _check_time(self) -> None:
        job = self.job
        if not job.source.timed:
            return
        if job.start or not RELATIONAL.is_built_in(job.method):
            culprit = "--start" if job.start else job.method
            raise InputError(
                f"The labels have times, but {culprit} knows no time, and would read rows from after a label's. "
                "Use --method auto without --start; or remove the labels' column of times."
            )
        if job.model and not job.model.record.layout:
            raise InputError(
                f"The labels have times, but the encoder of {self.settings.model} knows no time, and would read rows "
                "from after a label's. Pretrain with the default method and encoder."
            )

    def run(self, output: Output, executor: Executor, graph: Graph) -> DataFrame:
        """Returns the scores."""
        executor.check_shared(output.scratch)
        job = self.job
        source = job.source
        TUNERS[job.method].precompute(graph, source.level, executor)
        model, given_model = self._blinded_model(graph, output, executor)
        model = self._with_structure(model, graph, output, executor)
        setting = (graph, source.level, executor.device, self.settings.seed, job.start.tensors if job.start else None)
        spec = TunerSpec(job.method, self.options, model, *setting, timed=source.timed, tables=source.tables)
        spec.reads_before = source.hidden.reads_before
        spec, notes = executor.once(TunerSpec.prepared, spec)
        tuner, on_baseline = chunk_tuner(spec, source, output.folder, job.prevalences, self.guard, executor)
        notes = [*source.notes, *notes, *on_baseline]
        log_notes(notes)
        tasks = tune_chunks(tuner, self.chunks, executor)
        found = findings(tasks, job.prevalences)
        log_notes(found)
        if self.settings.model and (curves := Location.of(self.settings.model) / METRICS).exists():  # for the report
            curves.copy_to(output.folder / MODEL / METRICS)
        return save_prompts(
            output,
            self.target,
            spec,
            tasks,
            len(self.chunks),
            save_items(output.folder, source),
            links="held-out" if source.of_links else None,
            notes=[*notes, *found],
            reading=job.reading,
            given_model=given_model,
            seconds=time.perf_counter() - self._began,
        )

    def _blinded_model(self, graph: Graph, output: Output, executor: Executor) -> tuple[Model, GivenModel | None]:
        """Return the model to tune on, and a description of the user's if that had to be pretrained again."""
        job = self.job
        if job.model is None:
            until = job.source.hidden.until
            if until is None and graph.manifest.tables and job.method == "floor":
                until = graph.manifest.latest
            return executor.once(partial(self.pretraining.blank, seed=self.settings.seed, until=until), graph), None
        if not (TUNERS[job.method].NEEDS_MODEL or job.source.timed):
            return job.model.transferred(graph, executor), None
        given = job.given_model or job.model.description
        model = blinded(job.model, given, graph, job.source, self.pretraining, output.scratch / MODEL, executor)
        return model.transferred(graph, executor), job.given_model if model is job.model else given

    def _with_structure(self, model: Model, graph: Graph, output: Output, executor: Executor) -> Model:
        """Keep only the structure vectors that the tuner reads, and put them in the output, where workers see them."""
        kept = {}
        if TUNERS[self.job.method].READS_STRUCTURE and not self.job.source.timed:
            model = with_structure(model, graph, output.folder / MODEL, output.scratch, executor)
            kept = {one.record.store: one for one in filter(None, [model.structure_for(graph.manifest)])}
        return dataclasses.replace(model, structures=kept)
