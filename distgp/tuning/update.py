"""`tune --update`: add new labels to those of saved prompts, and replace the prompts of the tasks that have changed."""

import itertools
from dataclasses import replace
from functools import cache, cached_property, lru_cache, partial
from typing import Any

import numpy as np
import pyarrow.parquet as pq

from distgp.errors import InputError
from distgp.executor import Executor
from distgp.formats.manifest import Label
from distgp.formats.prompts import HIDDEN, IDENTITIES, STATE, ChunkRecord, LabelReading, PromptsRecord, TaskRecord
from distgp.io.document import Checksum
from distgp.io.location import Location
from distgp.io.tensors import save_tensors
from distgp.log import logger
from distgp.nn.model import Model
from distgp.sampling.graph import Graph
from distgp.settings import TuneSettings
from distgp.store.reader import Store
from distgp.tables.delimited import Hints
from distgp.tasks.items import Items
from distgp.tasks.label_table import EarlierLabels
from distgp.tasks.table import TableTasks
from distgp.tasks.task import GivenLabels, find_label
from distgp.tuning.base import TunerSpec
from distgp.tuning.calibration import Prevalence, default_positive, read_prevalences
from distgp.tuning.chunks import findings
from distgp.tuning.job import TuningJob, listed_items, with_classes
from distgp.tuning.options import tune_options
from distgp.tuning.prompt_set import (
    MODEL,
    PromptSet,
    TunedTask,
    chunk_file,
    chunk_folder,
    given_labels,
    load_chunk,
    save_chunk,
    save_items,
)
from distgp.tuning.retraining import allowed_until
from distgp.tuning.scores import SCORES, families, summarise
from distgp.tuning.start import Start

#: The option that an update may change, because it only limits the update's own time.
BUDGET = {"network_seconds": None}


class Update:
    """Saved prompts that are given new labels. Changed chunks get new numbers, and prompts.json is replaced last."""

    def __init__(self, settings: TuneSettings) -> None:
        self.settings = settings
        self.target = Location.of(settings.out)
        if not PromptsRecord.found_in(self.target):
            raise InputError(f"{self.target}: no prompts here to update. Make them first, without --update.")
        self.saved = PromptSet.open(self.target)
        record = self.saved.record
        if record.reading is None:
            cause = "were not tuned on --labels" if record.keeps_labels else "are of format version 1"
            raise InputError(f"{self.target}: these prompts {cause}, and keep none. Tune afresh on all labels.")
        self.store = Store.open(settings.store)
        self.model = Model.load(self.target / MODEL)
        self.given_model = record.given_model or self.model.description
        self.start = Start.load(settings.start, self.given_model) if settings.start else None
        self._check_settings(record.reading)
        #: Each saved task's chunk and its position in that chunk, by the task's name as text.
        self._places = {
            str(task.name): (number, position)
            for number, chunk in self.saved.chunks.items()
            for position, task in enumerate(chunk.tasks)
        }
        self._chunk = lru_cache(1)(partial(load_chunk, self.target))
        self._given = {name: self.saved.chunks[number].given[at] for name, (number, at) in self._places.items()}
        self.source = self._read_labels(record.reading)
        self.job = self._job(record.reading)

    def _read_labels(self, reading: LabelReading) -> TableTasks:
        """Return the tasks that the new table names, each with its earlier labels and its new ones."""
        settings = self.settings
        record = self.saved.record
        # What is hidden follows from all tasks' labels, and a prevalence or a population may be that of any task.
        concerns_all = settings.prevalence is not None or settings.population is not None
        keeps_all = concerns_all or record.timed or record.level == "edge"
        groups = {name: one.group for name, one in self._given.items()}
        if settings.classes is not None and (record.timed or record.level != "node"):
            raise InputError(f"{self.target}: --classes is for tasks about nodes, without times. Tune them apart.")
        saved = EarlierLabels(groups, self._labels, record.timed, groups.keys() if keeps_all else ())
        earlier = with_classes(settings, self.store, saved)
        regression = reading.regression if settings.regression is None else settings.regression
        multi_label = reading.multi_label if settings.multi_label is None else settings.multi_label
        how = (record.level, settings.skip_unknown, regression, multi_label, Hints.of(settings, "labels"))
        source = TableTasks(settings.labels, self.store, *how, earlier)
        listed = listed_items(settings, source)
        source.confine(listed if None in listed else self._kept_populations(source, reading) | listed)
        return source

    def _job(self, reading: LabelReading) -> TuningJob:
        """Return the job of refitting the changed tasks, or all tasks if the new labels change what must be hidden."""
        settings = self.settings
        source = self.source
        record = self.saved.record
        kept = {name: one for n, name in enumerate(source.names) if (one := self._kept_prevalence(n, reading))}
        prevalences = kept | read_prevalences(settings.prevalence, source, settings.encoding)
        for_later_tasks = {
            "prevalence": settings.prevalence if isinstance(settings.prevalence, float) else reading.prevalence,
            "population": source.shared_population and source.shared_population.name,
        }
        model = self.model if self.model.record.stores else None
        inputs = (prevalences, model, self.start, reading.model_copy(update=for_later_tasks), record.given_model)
        job = TuningJob(record.method, self._options, record.seed, source, *inputs)
        if not self._hides_the_same():
            logger.info("The new labels change which rows the scores may rest on, so every task is tuned again.")
            return job
        changed = {
            index
            for index, name in enumerate(source.names)
            if prevalences.get(name) != kept.get(name) or not self._is_unchanged(source.given(index))
        }
        return replace(job, changed=changed)

    def _hides_the_same(self) -> bool:
        """Return whether the prompts' graph and model are still those that tuning afresh on all labels would use."""
        hidden = self.source.hidden
        record = self.saved.record
        until = allowed_until(self.given_model, self.source) if self.model.record.stores else hidden.until
        is_same_time = not record.timed or (until, hidden.reads_before) == (
            self.model.record.until,
            record.reads_before,
        )
        return is_same_time and np.array_equal(hidden.edges, self.saved.hidden_edges)

    def _check_settings(self, reading: LabelReading) -> None:
        """Refuse any given setting that differs from the one that the prompts were tuned with."""
        settings = self.settings
        record = self.saved.record
        is_same = {
            "store": self.saved.is_own(self.store),
            "--model": not settings.model or Model.load(settings.model).description.encoder == self.given_model.encoder,
            "--method": "method" not in settings.model_fields_set or settings.method == record.method,
            "--level": settings.level in (None, record.level),
            "--seed": "seed" not in settings.model_fields_set or settings.seed == record.seed,
            "--start": reading.start == (self.start.fingerprint if self.start else None),
        }
        if is_same["--method"]:
            is_same["--set or --preset"] = self._options | BUDGET == record.options | BUDGET
        for what, same in is_same.items():
            if not same:
                way_out = "Give the one that they had, or tune afresh on all labels"
                raise InputError(f"{self.target}: these prompts were tuned with another {what}. {way_out}.")

    @cached_property
    def _options(self) -> dict[str, Any]:
        return tune_options(self.settings, self.saved.record.method, self.saved.record.options)[0]

    def _labels(self, name: str) -> GivenLabels:
        number, position = self._places[name]
        return given_labels(self._chunk(number)[position], self.saved.record.level)

    def _is_unchanged(self, given: GivenLabels | None) -> bool:
        """Return whether a saved task has these labels, and the population that it has now."""
        if given is None or (place := self._places.get(str(given.name))) is None:
            return False
        population = self.saved.chunks[place[0]].tasks[place[1]].population
        return population == self.source.population_of(given.name).name and given.equals(self._labels(str(given.name)))

    def _kept_populations(self, source: TableTasks, reading: LabelReading) -> dict[str | None, Items]:
        """Return the listed items of the saved tasks in the source, and under None those for any new task."""
        wanted = set(map(str, source.names))
        names: dict[str | None, str | None] = {str(task.name): task.population for task in self.saved.tasks}
        names = {task: name for task, name in names.items() if task in wanted} | {None: reading.population}
        load = cache(self.saved.population)
        return {task: load(name) for task, name in names.items() if name}

    def _kept_prevalence(self, index: int, reading: LabelReading) -> Prevalence | None:
        """Return a task's saved prevalence, or else the one that was given for all tasks."""
        classes = self.source.classes_of(index) or []
        earlier = self._given.get(str(self.source.names[index]))
        if earlier and earlier.prevalence and len(classes) in (1, 2):
            label, share = earlier.prevalence
            positive = 1 if len(classes) == 1 else find_label(label, classes)
            return None if positive is None else Prevalence(positive, share)
        positive = default_positive(classes)
        return Prevalence(positive, reading.prevalence) if reading.prevalence and positive is not None else None

    def spec(self, graph: Graph, executor: Executor) -> TunerSpec:
        """Return the prompts' own tuner. A task about a further table adds that table's statistics to its state."""
        spec = replace(self.saved.spec(graph, executor.device), options=self._options)
        spec.start = self.start.tensors if self.start else None
        if self._further_tables:
            surveyed, _ = executor.once(TunerSpec.prepared, replace(spec, state=None, tables=self._further_tables))
            spec.state = (surveyed.state or {}) | (spec.state or {})
        return spec

    @property
    def _further_tables(self) -> list[str]:
        return [table for table in self.source.tables if all(task.kind != table for task in self.saved.tasks)]

    def commit(
        self, scratch: Location, spec: TunerSpec, refitted: list[TaskRecord], chunk_count: int
    ) -> list[TaskRecord]:
        """Put the refitted tasks, whose chunks lie in `scratch`, among the saved ones. Return all tasks' records."""
        for task in refitted:
            if task.error and str(task.name) in self._places:
                raise InputError(f'Task "{task.name}" failed with these labels, so no prompt has changed.')
        chunks = self._rewritten_chunks(scratch, chunk_count)
        tasks = self.in_order([task for chunk in chunks.values() for task in chunk.tasks])
        files = save_items(self.target, self.source, f"{max(chunks)}-")
        if self._further_tables:
            files |= save_tensors(self.target, f"{max(chunks)}-{STATE}", spec.state or {})
        self._write_record(chunks, tasks, files)
        return tasks

    def _rewritten_chunks(self, scratch: Location, count: int) -> dict[int, ChunkRecord]:
        """Write the changed chunks, and return all chunks in order.

        A task keeps its place unless its type has changed.
        """
        for folder in (self.target / "chunks").children():  # Delete what an earlier update has replaced.
            if folder.name not in map(str, self.saved.chunks):
                folder.delete()
        for file in self.target.children():
            if file.name.endswith((IDENTITIES, HIDDEN)) and file.name not in self.saved.record.files:
                file.delete()
        replacements: dict[int, dict[int, TunedTask | None]] = {}
        added: list[list[TunedTask]] = []
        for number in range(count):
            added.append([])
            for task in load_chunk(scratch, number):
                stays = False
                if place := self._places.get(str(task.record.name)):
                    before = self.saved.chunks[place[0]].tasks[place[1]]
                    stays = (task.record.type, task.record.kind) == (before.type, before.kind)
                    replacements.setdefault(place[0], {})[place[1]] = task if stays else None
                if not stays:
                    added[-1].append(task)

        chunks = {}
        free = itertools.count(max(self.saved.chunks) + 1)

        def write(tasks: list[TunedTask]) -> None:
            if tasks:
                number = next(free)
                chunks[number] = save_chunk(chunk_folder(self.target, number), tasks)

        for number, chunk in self.saved.chunks.items():
            if number in replacements:
                now = (replacements[number].get(position, task) for position, task in enumerate(self._chunk(number)))
                write(list(filter(None, now)))
            else:
                chunks[number] = chunk
        for tasks in added:
            write(tasks)
        return chunks

    def in_order(self, tasks: list[TaskRecord]) -> list[TaskRecord]:
        """Sort tasks into the order of the existing scores, followed by new tasks in the order of the labels."""
        names: list[Label] = []
        if (self.target / SCORES).exists():
            with (self.target / SCORES).open() as stream:
                names = pq.read_table(stream, columns=["task"])["task"].to_pylist()
        order = {name: rank for rank, name in enumerate(dict.fromkeys(map(str, [*names, *self.source.names])))}
        return sorted(tasks, key=lambda task: order.get(str(task.name), len(order)))

    def _write_record(
        self, chunks: dict[int, ChunkRecord], tasks: list[TaskRecord], files: dict[str, Checksum]
    ) -> None:
        record = self.saved.record
        replaced = tuple(kind for kind in (STATE, IDENTITIES, HIDDEN) if any(name.endswith(kind) for name in files))
        kept = {name: one for name, one in record.files.items() if not name.endswith((*replaced, ChunkRecord.FILE))}
        listed = {name: record.files.get(name) or Checksum.of(self.target / name) for name in map(chunk_file, chunks)}
        outdated = findings(self.in_order(self.saved.tasks), _with_prevalence(self.saved.chunks))
        update = {
            "files": listed | kept | files,
            "reading": self.job.reading,
            "store": self.store.reference(seen_from=self.target),
            "tasks": len(tasks),
            "failed": sum(task.error is not None for task in tasks),
            "chunks": len(chunks),
            "summary": summarise(tasks),
            "are_related": len(families(tasks)) < 2,
            "notes": [note for note in record.notes if note not in outdated]
            + findings(tasks, _with_prevalence(chunks)),
        }
        record.model_copy(update=update).write(self.target)


def _with_prevalence(chunks: dict[int, ChunkRecord]) -> set[Label]:
    pairs = (pair for chunk in chunks.values() for pair in zip(chunk.tasks, chunk.given, strict=True))
    return {task.name for task, given in pairs if given.prevalence}
