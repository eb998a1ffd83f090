"""One run of `tune`, from its labels to saved prompts."""

import dataclasses
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from pandas import DataFrame

from distgp.config import digest
from distgp.errors import InputError
from distgp.executor import Executor
from distgp.io.location import Location
from distgp.io.output import Output
from distgp.log import log_notes
from distgp.nn.model import Model
from distgp.runner import FolderRunner
from distgp.sampling.graph import Graph
from distgp.settings import TuneSettings
from distgp.store.metrics import METRICS
from distgp.store.reader import Store
from distgp.store.records import LabelReading, PromptsRecord
from distgp.tables.dialect import Hints
from distgp.tasks.drawn import DrawConfig, DrawnTasks
from distgp.tasks.labels.prevalence import read_prevalences
from distgp.tasks.links import LinkTasks, wants_links
from distgp.tasks.source import TaskSource
from distgp.tasks.table import TableTasks
from distgp.tuning import molecules
from distgp.tuning.fitting import check_method, chunk_tuner, findings, is_slow, tune_chunks
from distgp.tuning.methods import RELATIONAL, TUNERS
from distgp.tuning.options import check_tune, tune_options
from distgp.tuning.saved import MODEL, save_prompts
from distgp.tuning.spec import GPU_SHARE, TunerSpec
from distgp.tuning.start import Start

DEFAULT_TASKS = 10


class TuningRunner(FolderRunner[DataFrame]):
    RECORD = PromptsRecord
    gpus = GPU_SHARE
    settings: TuneSettings

    def __init__(self, settings: TuneSettings, blank_model: Callable[..., Model]) -> None:
        """`blank_model(graph, seed, until)` stands in where no model was given."""
        self._began = time.perf_counter()
        check_tune(settings)
        super().__init__(settings)
        self.blank_model = partial(blank_model, seed=settings.seed)
        self.store = Store.open(settings.store)
        self.stores = [self.store]
        self.model = Model.load_for(settings.model, self.store) if settings.model else None
        self.start = start = Start.load(settings.start, self.model) if settings.start else None
        self.method = start.method if start else settings.method
        if settings.method not in ("auto", self.method):
            raise InputError(
                f"{settings.start} is a start for {self.method}, not for {settings.method}. Leave out --method."
            )
        self.options, drawing = tune_options(settings, self.method, start.options if start else {})
        self.source = self._load_tasks(drawing)
        self.prevalences = read_prevalences(settings.prevalence, self.source, settings.encoding)
        self._check_time()
        self.guard = None
        if start:
            start.check(self.source, self.store)
            self.guard = start.protect(self.source, self.store)
        if self.model and not (RELATIONAL.is_built_in(self.method) or self.method == "linear"):
            self.model.check_plain(self.method)
        check_method(self.method, self.source)
        self.chunks = self.source.chunks(TUNERS[self.method].CHUNK)
        fans_out = is_slow(self.method, self.source) and len(self.chunks) > 1
        self.large = fans_out or molecules.is_large(self.store.manifest)
        self.identity = self._identity(self.options)
        former, _ = tune_options(settings, self.method, start.options if start else {}, as_floor=False)
        if TUNERS[self.method].FLOOR_DEFAULTS and self.resumes_version_1(self._identity(former)):
            self.options = former

    def useful_workers(self, device: str) -> int:
        return max(super().useful_workers(device), len(self.chunks))

    def _identity(self, options: dict[str, Any]) -> dict[str, Any]:
        identity = {
            "method": self.method,
            **options,
            "seed": self.settings.seed,
            "tasks": self.source.fingerprint,
            "store": self.store.manifest.fingerprint,
            "model": self.model.record.fingerprint if self.model else None,
            "start": self.start.fingerprint if self.start else None,
        }
        if self.prevalences:
            identity["prevalence"] = digest(list(self.prevalences.items()))
        structure = self.model.structure_for(self.store.manifest) if self.model else None
        if structure and TUNERS[self.method].READS_STRUCTURE:
            identity["structure"] = structure.fingerprint
        return identity

    def _load_tasks(self, drawing: DrawConfig) -> TaskSource:
        settings = self.settings
        if settings.shots is None:
            reading = (settings.level, settings.skip_unknown, settings.regression, settings.multi_label)
            table = TableTasks(settings.labels, self.store, *reading, Hints.of(settings, "labels"))
            table.check_rankings(self.store)
            return table
        kind = LinkTasks if wants_links(self.store, settings.level, drawing.target) else DrawnTasks
        count = settings.tasks or DEFAULT_TASKS
        return kind(self.store, settings.level, settings.shots, count, drawing, settings.seed, settings.regression)

    def _check_time(self) -> None:
        if not self.source.timed:
            return
        if self.start or not RELATIONAL.is_built_in(self.method):
            culprit = "--start" if self.start else self.method
            raise InputError(
                f"The labels have times, but {culprit} knows no time, and would read rows from after a label's. "
                "Use --method auto without --start; or remove the labels' column of times."
            )
        if self.model and not self.model.record.layout:
            raise InputError(
                f"The labels have times, but the encoder of {self.settings.model} knows no time, and would read rows "
                "from after a label's. Pretrain with the default method and encoder."
            )

    def run(self, output: Output, executor: Executor, graph: Graph) -> DataFrame:
        """Returns the scores."""
        executor.check_shared(output.scratch)
        source = self.source
        kind = TUNERS[self.method]
        kind.precompute(graph, source.level, executor)
        model = self._model_for(graph, output, executor)
        start = self.start.tensors if self.start else None
        tables = sorted(set(filter(None, map(source.table_of, range(len(source.names))))))
        setting = (graph, source.level, executor.device, self.settings.seed, start)
        spec = TunerSpec(self.method, self.options, model, *setting, timed=source.timed, tables=tables)
        spec, notes = executor.once(TunerSpec.prepared, spec)
        notes = [*source.notes, *notes, *(source.leakage_warnings(model.record.stores) if kind.NEEDS_MODEL else [])]
        notes += source.time_warnings(model.record.until) if self.model else []
        tuner, on_baseline = chunk_tuner(spec, source, output.folder, self.prevalences, self.guard, executor)
        notes += on_baseline
        log_notes(notes)
        tasks = tune_chunks(tuner, self.chunks, executor)
        found = findings(tasks, self.prevalences)
        log_notes(found)
        if self.settings.model and (curves := Location.of(self.settings.model) / METRICS).exists():  # for the report
            curves.copy_to(output.folder / MODEL / METRICS)
        return save_prompts(
            output,
            self.target,
            spec,
            tasks,
            len(self.chunks),
            links="held-out" if source.of_links else None,
            notes=[*notes, *found],
            reading=self._reading(),
            seconds=time.perf_counter() - self._began,
        )

    def _reading(self) -> LabelReading | None:
        settings = self.settings
        if settings.labels is None:
            return None
        return LabelReading(
            regression=settings.regression,
            multi_label=settings.multi_label,
            prevalence=settings.prevalence if isinstance(settings.prevalence, float) else None,
            start=self.start.fingerprint if self.start else None,
        )

    def _model_for(self, graph: Graph, output: Output, executor: Executor) -> Model:
        """Of all structure vectors it keeps only those that the tuner reads, in the output, where workers see them."""
        if self.model is None:
            until = self.source.learned_until
            if until is None and graph.manifest.tables and self.method == "floor":
                until = graph.manifest.latest
            return executor.once(partial(self.blank_model, until=until), graph)
        model = self.model.transferred(graph, executor)
        kept = {}
        if TUNERS[self.method].READS_STRUCTURE and not self.source.timed:
            model = model.with_structure(graph, output.folder / MODEL, output.scratch, executor)
            kept = {one.record.store: one for one in filter(None, [model.structure_for(graph.manifest)])}
        return dataclasses.replace(model, structures=kept)
