"""One run of `tune`, from its labels to saved prompts."""

import dataclasses
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from pandas import DataFrame

from distgp.config import digest
from distgp.errors import DistgpError, InputError
from distgp.executor import Executor
from distgp.io.location import Location
from distgp.io.output import Output
from distgp.log import counted, log_notes, logger, progress
from distgp.nn.model import Model
from distgp.runner import FolderRunner
from distgp.sampling.graph import Graph
from distgp.settings import TuneSettings
from distgp.store.metrics import METRICS
from distgp.store.reader import Store
from distgp.store.records import PromptsRecord, TaskRecord
from distgp.tables.dialect import Hints
from distgp.tasks.drawn import DrawConfig, DrawnTasks
from distgp.tasks.labels.prevalence import read_prevalences
from distgp.tasks.links import LinkTasks, wants_links
from distgp.tasks.source import TaskSource
from distgp.tasks.table import TableTasks
from distgp.tuning import molecules
from distgp.tuning.chunks import WITHHELD, ChunkTuner
from distgp.tuning.evaluation.calibration import Calibrator, assumed_shares
from distgp.tuning.evaluation.scoring import Scorer
from distgp.tuning.methods import RELATIONAL, TUNERS, baseline
from distgp.tuning.options import check_tune, tune_options
from distgp.tuning.saved import MODEL, save_prompts
from distgp.tuning.scores import chosen_views, unreliable
from distgp.tuning.spec import GPU_SHARE, TunerSpec
from distgp.tuning.start import Start

#: Seconds of one core from which tuning repays Ray's start-up.
LARGE_SECONDS = 60
#: From so many edges, tasks that spread their labels over the graph take that long too.
LARGE_GRAPH = 10**8
DEFAULT_TASKS = 10
#: Failed tasks that get a warning of their own.
NAMED_FAILURES = 5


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
        self._check_method()
        kind = TUNERS[self.method]
        self.chunks = self.source.chunks(kind.CHUNK)
        is_slow = kind.COST * sum(self.source.sizes) > LARGE_SECONDS or self.store.manifest.edges > LARGE_GRAPH
        self.large = (is_slow and len(self.chunks) > 1) or molecules.is_large(self.store.manifest)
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
        structure = self.model.structures.get(self.store.manifest.fingerprint) if self.model else None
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

    def _check_method(self) -> None:
        kind = TUNERS[self.method]
        if self.model and not (RELATIONAL.is_built_in(self.method) or self.method == "linear"):
            self.model.check_plain(self.method)
        if self.source.level not in kind.LEVELS:
            raise InputError(
                f"{self.method} tunes {' and '.join(kind.LEVELS)} tasks, not {self.source.level} tasks. "
                "Use another --method."
            )
        if 0 in self.source.class_counts and not kind.REGRESSION:
            name = self.source.names[self.source.class_counts.index(0)]
            raise InputError(
                f'{self.method} compares classes, but task "{name}" has numeric values. '
                "Use --method auto or linear; or pass --no-regression if they are classes."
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
        calibrator = Calibrator(source.population, self.prevalences)
        tuner = ChunkTuner(spec, source, output.folder, calibrator)
        if source.scored:
            scorer, note = self._scorer(spec, calibrator, executor)
            tuner = dataclasses.replace(tuner, scorer=scorer)
            notes.append(note)
        log_notes(notes)
        tasks = _tune_chunks(tuner, self.chunks, executor)
        findings = [*chosen_views(tasks), *_leak_warnings(tasks), *unreliable(tasks)]
        findings += assumed_shares(tasks, self.prevalences)
        log_notes(findings)
        if self.settings.model and (curves := Location.of(self.settings.model) / METRICS).exists():  # for the report
            curves.copy_to(output.folder / MODEL / METRICS)
        return save_prompts(
            output,
            self.target,
            spec,
            tasks,
            len(self.chunks),
            links="held-out" if source.of_links else None,
            notes=[*notes, *findings],
            seconds=time.perf_counter() - self._began,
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
            kept = {store: one for store, one in model.structures.items() if store == graph.manifest.fingerprint}
        return dataclasses.replace(model, structures=kept)

    def _scorer(self, spec: TunerSpec, calibrator: Calibrator, executor: Executor) -> tuple[Scorer, str]:
        """And a note on the baseline."""
        source = self.source
        manifest = spec.graph.manifest
        compared = baseline.affordable_tasks(source, manifest)
        note = _baseline_note(baseline.description(manifest, source.level, source.timed), compared, len(source.names))
        floor, competent = (_yardstick(method, spec, executor) for method in ("floor", "baseline"))
        return Scorer(calibrator, floor, competent, set(source.names[:compared]), self.guard), note


def _yardstick(method: str, spec: TunerSpec, executor: Executor) -> TunerSpec:
    if method == spec.method:
        return spec
    TUNERS[method].precompute(spec.graph, spec.level, executor)
    other = dataclasses.replace(spec, method=method, options={}, start=None, state=None)
    return executor.once(TunerSpec.prepared, other)[0]


def _baseline_note(description: str, compared: int, tasks: int) -> str:
    if compared == tasks:
        return f"The baseline is {description}."
    extent = f"scored on the first {counted(compared, 'task')} only" if compared else "left out"
    return f"The baseline, {description}, is {extent}: each task costs it a pass over this large graph."


def _leak_warnings(tasks: list[TaskRecord]) -> list[str]:
    repeats = [task for task in tasks if WITHHELD in task.notes]
    if not repeats:
        return []
    return [
        f'Warning: --start has read test labels of {counted(len(repeats), "task")}, such as "{repeats[0].name}", '
        "as those of an earlier task. Those items are not scored."
    ]


def _tune_chunks(tuner: ChunkTuner, chunks: list[list[int]], executor: Executor) -> list[TaskRecord]:
    """Every task's record, in the source's order."""
    done: dict[int, TaskRecord] = {}
    with progress("tune", len(tuner.source.names)) as update:
        for chunk, record in zip(chunks, executor.map(ChunkTuner.run, tuner, enumerate(chunks)), strict=True):
            done |= zip(chunk, record.tasks, strict=True)
            update(len(done))
    tasks = [done[index] for index in sorted(done)]
    failed = [task for task in tasks if task.error]
    if len(failed) == len(tasks):
        (tuner.folder / "chunks").delete()
        raise DistgpError(f'Every task failed. The first, "{failed[0].name}", with {failed[0].error}')
    for task in failed[:NAMED_FAILURES]:
        logger.warning(f'task "{task.name}" failed and has no prompt: {task.error}')
    if len(failed) > NAMED_FAILURES:
        logger.warning(f"{len(failed):,} tasks failed in all; scores.parquet lists them.")
    return tasks
