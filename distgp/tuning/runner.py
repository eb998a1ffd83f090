"""One run of `tune`, from new, updated or link tasks to saved prompts."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from pandas import DataFrame

from distgp.config import digest
from distgp.errors import InputError
from distgp.executor import Executor
from distgp.formats.prompts import LINKS, GivenModel, PromptsRecord, TaskType
from distgp.io.location import Location
from distgp.io.output import Output, amending
from distgp.log import counted, log_notes, logger
from distgp.nn.model import REPRESENTATION, Model
from distgp.representation import molecules
from distgp.representation.saving import with_representation
from distgp.representation.structure import with_structure
from distgp.runner import FolderRunner
from distgp.sampling.graph import Graph
from distgp.settings import TuneSettings
from distgp.store.metrics import METRICS
from distgp.store.reader import without_edges
from distgp.tuning.base import GPU_SHARE, NO_MODEL, TunerSpec
from distgp.tuning.chunks import check_method, chunk_tuner, findings, is_slow, tune_chunks
from distgp.tuning.job import TuningJob
from distgp.tuning.methods import tuner_class
from distgp.tuning.options import check_tune, tune_options
from distgp.tuning.prompt_set import MODEL, PromptSet, save_scores
from distgp.tuning.retraining import Pretraining, retrained_if_needed
from distgp.tuning.scores import aligned, score_rows
from distgp.tuning.update import Update


class TuningRunner(FolderRunner[DataFrame]):
    """The runner of `tune`, including `--update` and `--links`."""

    RECORD = PromptsRecord
    gpus = GPU_SHARE
    settings: TuneSettings

    def __init__(self, settings: TuneSettings, pretraining: Pretraining) -> None:
        self._began = time.perf_counter()
        check_tune(settings)
        self.update = Update(settings) if settings.update else None
        if self.update:
            settings = settings.model_copy(update={"overwrite": True, "model": (self.update.target / MODEL).uri})
        super().__init__(settings)
        self.pretraining = pretraining
        self.job = job = self.update.job if self.update else TuningJob.of(settings)
        self.tuner = tuner_class(job.method)
        self.options = job.options
        self.on_host = job.method == LINKS
        source = job.source
        self.store = source.population.store
        self.stores = [without_edges(self.store, source.hidden.edges)]
        self._check_time()
        self.guard = None
        if job.start:
            job.start.check(source, self.store)
            self.guard = job.start.protect(source, self.store)
        if job.model and not (self.tuner.KNOWS_TIME or job.method == "linear"):
            job.model.check_plain(job.method)
        check_method(job.method, source)
        chunks = (
            [task for task in chunk if job.changed is None or task in job.changed]
            for chunk in source.chunks(self.tuner.CHUNK)
        )
        self.chunks = list(filter(None, chunks))
        fans_out = is_slow(job.method, source) and len(self.chunks) > 1
        self.large = fans_out or (job.changed is None and molecules.is_large(self.store.manifest))
        self.identity = self._identity(self.options)
        if self.tuner.PLAIN and not self.update:
            former, _ = tune_options(settings, job.method, job.start.options if job.start else {}, as_floor=False)
            if self.resumes_version_1(self._identity(former)):
                self.options = former

    @contextmanager
    def open_output(self) -> Iterator[Output]:
        if self.update and self.job.changed is not None:
            with amending(self.target, self.update.saved.record) as output:
                yield output
            return
        with super().open_output() as output:
            if self.update and PromptsRecord.read(self.target).files != self.update.saved.record.files:
                raise InputError(f"{self.target}: another job has just changed it. Repeat the command.")
            yield output

    def useful_workers(self, device: str) -> int:
        return max(super().useful_workers(device), len(self.chunks))

    def _identity(self, options: dict[str, Any]) -> dict[str, Any]:
        """Return all that the result depends on. An interrupted run is resumed only if this is unchanged."""
        job = self.job
        if job.method == LINKS:
            return {"links": True, "seed": job.seed, "store": self.store.manifest.fingerprint}
        identity = {
            "method": job.method,
            **options,
            "seed": job.seed,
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
        if job.model and structure and self.tuner.reads_structure(job.model, self.store.manifest):
            identity["structure"] = structure.record.fingerprint
        return identity

    def _check_time(self) -> None:
        """Refuse labels with times if the method, the start or the model would read rows later than a label."""
        job = self.job
        if not job.source.timed:
            return
        if job.start or not self.tuner.KNOWS_TIME:
            culprit = "--start" if job.start else job.method
            raise InputError(
                f"The labels have times, but {culprit} cannot use times, and would read rows from after a label's. "
                "Use --method auto without --start; or remove the labels' column of times."
            )
        if job.model and not job.model.record.layout:
            raise InputError(
                f"The labels have times, but the encoder of {self.settings.model} cannot use times, and would read "
                "rows from after a label's. Pretrain with the default method and encoder."
            )

    def run(self, output: Output, executor: Executor, graph: Graph) -> DataFrame:
        """Tune the tasks, save their prompts, print a summary, and return all tasks' scores."""
        job = self.job
        source = job.source
        amended = None if job.changed is None else self.update
        log_notes(source.notes)
        if amended and not self.chunks:
            logger.info(f"No label is new, so the prompts in {self.target} stay as they are.")
            return save_scores(self.target, amended.in_order(amended.saved.tasks))
        executor.check_shared(output.scratch)
        self.tuner.precompute(graph, source.level, executor)
        if amended:
            spec, given_model = amended.spec(graph, executor), None
        else:
            spec, given_model = self._new_spec(graph, output, executor)
        spec, notes = executor.once(TunerSpec.prepared, replace(spec, task_sizes=self._task_sizes()))
        folder = output.scratch if amended else output.folder
        tuner, on_baseline = chunk_tuner(spec, source, folder, job.prevalences, self.guard, executor)
        log_notes([] if amended else [*notes, *on_baseline])
        tasks = tune_chunks(tuner, self.chunks, executor)
        found = findings(tasks, job.prevalences)
        log_notes(found)
        if amended:
            scores = save_scores(self.target, amended.commit(folder, spec, tasks, len(self.chunks)))
            done = f"Refitted {len(tasks):,} of {counted(len(scores), 'task')} in {self.target}."
        else:
            scores = save_scores(folder, tasks)
            curves = Location.of(str(self.settings.model)) / METRICS  # The report plots them.
            if job.model and curves.exists():
                curves.copy_to(folder / MODEL / METRICS)
            fields = {
                "chunks": len(self.chunks),
                "reading": job.reading,
                "given_model": given_model,
                "notes": [*source.notes, *notes, *on_baseline, *found],
                "seconds": time.perf_counter() - self._began,
            }
            PromptSet.commit(output, self.target, spec, source, tasks, **fields)
            written = counted(sum(task.error is None for task in tasks), f"{source.level}-level prompt")
            done = f"Wrote {written} to {self.target}."
        if rows := score_rows(job.method, tasks):
            print(aligned(rows), flush=True)
        logger.info(done)
        return scores

    def _task_sizes(self) -> list[int]:
        """Return the number of labels of each task that the prompts will hold, except for rankings."""
        source = self.job.source
        sizes = {str(task.name): (task.labelled, task.type) for task in self.update.saved.tasks} if self.update else {}
        sizes |= zip(map(str, source.names), zip(source.sizes, source.types, strict=True), strict=True)
        return [size for size, task_type in sizes.values() if task_type is not TaskType.RANKING]

    def _new_spec(self, graph: Graph, output: Output, executor: Executor) -> tuple[TunerSpec, GivenModel | None]:
        """Return the tuner before anything is fitted, and the user's model if that had to be pretrained again."""
        job = self.job
        source = job.source
        model, given_model = NO_MODEL, None
        if job.method != LINKS:
            model, given_model = self._model_to_tune(graph, output, executor)
            model = self._with_representation(model, graph, output, executor)
        start = job.start.tensors if job.start else None
        spec = TunerSpec(job.method, self.options, model, graph, source.level, executor.device, job.seed, start)
        spec = replace(spec, timed=source.timed, tables=source.tables, reads_before=source.hidden.reads_before)
        return spec, given_model

    def _model_to_tune(self, graph: Graph, output: Output, executor: Executor) -> tuple[Model, GivenModel | None]:
        """Return the model to tune on, and a description of the user's if that had to be pretrained again."""
        job = self.job
        if job.model is None:
            until = job.source.hidden.until
            if until is None and graph.manifest.tables and job.method == "floor":
                until = graph.manifest.latest
            return executor.once(partial(self.pretraining.blank, seed=job.seed, until=until), graph), None
        if not (self.tuner.NEEDS_MODEL or job.source.timed):
            return job.model.transferred(graph, executor), None
        given = job.given_model or job.model.description
        model = retrained_if_needed(
            job.model, given, graph, job.source, self.pretraining, output.scratch / MODEL, executor
        )
        return model.transferred(graph, executor), job.given_model if model is job.model else given

    def _with_representation(self, model: Model, graph: Graph, output: Output, executor: Executor) -> Model:
        """Return the model with only what the tuner reads of this store, in places where all workers see it.

        The prompts get a copy of the representation only if the model's cannot be relied on: if it lies in the prompts
        that this run replaces, or if some worker cannot read it.
        """
        folder = output.folder / MODEL
        structure = None
        if self.tuner.reads_structure(model, graph.manifest) and not self.job.source.timed:
            completed = with_representation if self.tuner.HAS_VIEWS else with_structure
            model = completed(model, graph, folder, output.scratch, executor)
            structure = model.structure_for(graph.manifest)
        if saved := model.representation_for(graph.manifest):
            own = folder / REPRESENTATION / saved.record.store
            is_replaced = saved.folder == self.target / MODEL / REPRESENTATION / saved.record.store
            if saved.folder != own and (is_replaced or not executor.can_read(saved.folder)):
                saved = saved.copy_to(own)
        structures = {structure.record.store: structure} if structure else {}
        return replace(model, structures=structures, representations={saved.record.store: saved} if saved else {})
