"""Tune, score and save tasks chunk by chunk. Each chunk is one Ray task."""

import dataclasses
import math
from collections.abc import Callable, Collection, Container, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, cast

from torch.nn.utils import get_total_norm

from distgp.errors import DistgpError, InputError, TaskError
from distgp.executor import Executor
from distgp.formats.manifest import Label
from distgp.formats.prompts import (
    ChunkRecord,
    GivenRecord,
    TaskRecord,
    TaskType,
)
from distgp.io.location import Location
from distgp.io.tensors import Tensors
from distgp.log import counted, logger, progress
from distgp.ops.grouping import slices_of
from distgp.tasks.metrics import RARER, Evidence, TaskScores, TestSet
from distgp.tasks.source import TaskSource
from distgp.tasks.task import Task
from distgp.tuning.base import Prompt, TunerSpec, ValidatedPrompt
from distgp.tuning.calibration import (
    Calibrator,
    Correction,
    Prevalence,
    Validation,
    assumed_shares,
    corrected,
    cross_validate,
)
from distgp.tuning.methods import baseline, tuner_class
from distgp.tuning.names import NameMatcher
from distgp.tuning.prompt_set import (
    GIVEN,
    LABELLED,
    PROMPTS,
    TunedTask,
    chunk_folder,
    given_tensors,
    labelled_tensors,
    save_chunk,
)
from distgp.tuning.scores import chosen_views, suspicious_columns, unreliable
from distgp.tuning.start import (
    LeakGuard,
)

#: The key of the note that counts a task's test items which were not scored.
WITHHELD = "test_items_read_by_start"
#: The CPU seconds from which tuning is worth starting Ray for.
LARGE_SECONDS = 60
#: The number of edges from which tasks that propagate their labels take that long too.
LARGE_GRAPH = 10**8
#: The most failed tasks that get a warning of their own.
NAMED_FAILURES = 5
#: The most probabilities that are held at once while scoring.
SCORING_VALUES = 1 << 23
#: The pseudo-labels that a class without labels gets, for a tuner that does not read names.
PSEUDO_LABELS = 20


class Scored(NamedTuple):
    result: TaskScores
    #: The number of test items that were not scored, because a start has read their labels.
    withheld: int = 0
    #: Whether the saved prompt has learned from the scored labels, so that any cross-validation has counted them.
    is_trial: bool = False


@dataclass(frozen=True)
class Scorer:
    """Scores prompts on their test labels, beside the floor, the baseline and a constant answer."""

    calibrator: Calibrator
    #: The floor and the baseline, on the same graph.
    floor: TunerSpec
    baseline: TunerSpec
    #: The tasks that are compared with the baseline.
    compared: Collection[Label]
    guard: LeakGuard | None = None

    def score(
        self,
        spec: TunerSpec,
        fit: Callable[[list[Task]], list[Prompt]],
        tasks: list[Task],
        prompts: list[Prompt],
        corrections: list[Correction],
        test_set: TestSet,
    ) -> list[Scored]:
        """Return each task's scores.

        A task that has learned from some of its test items is given to `fit` again without them.
        """
        trials = test_set.hidden_from(tasks)
        refitted = [n for n, task in enumerate(tasks) if trials[n] is not task]
        prompts = list(prompts)
        for n, prompt in zip(refitted, fit([trials[n] for n in refitted]) if refitted else [], strict=True):
            prompts[n] = prompt
        withheld = [0] * len(tasks)
        if self.guard:
            test_set, withheld = self.guard.cleared(tasks, test_set)
        own = self._score(spec, trials, prompts, corrections, test_set)
        scores = [dict(result.scores) for result in own]
        labelled = [n for n, task in enumerate(trials) if not task.classes_without_labels]
        reads_names = not spec.graph.manifest.tables
        compared = [n for n, task in enumerate(tasks) if task.name in self.compared and (reads_names or n in labelled)]
        for reference, chosen in ((self.floor, labelled), (self.baseline, compared)):
            results = [own[n] for n in chosen]
            if chosen and reference is not spec:
                results = self._fit_and_score(reference, [trials[n] for n in chosen], test_set.select(chosen))
            for n, result in zip(chosen, results, strict=True):
                scores[n] |= {f"{reference.method}_{metric}": value for metric, value in result.scores.items()}
        constants = test_set.constant_scores([task.train.labels for task in tasks])
        for of_task, constant in zip(scores, constants, strict=True):
            of_task |= constant
            if "brier" in of_task:
                of_task["constant_brier"] = constant["majority"] * (1 - constant["majority"])
        return [
            Scored(replace(own[n], scores=scores[n]), withheld[n], len(trials[n].labelled) < len(tasks[n].labelled))
            for n in range(len(tasks))
        ]

    def _fit_and_score(self, spec: TunerSpec, tasks: list[Task], test_set: TestSet) -> list[TaskScores]:
        prompts = spec.tuner.fit(tasks)
        corrections: list[Correction] = [None] * len(tasks)
        if tasks[0].type is not TaskType.RANKING:  # No correction changes the scores of a ranking.
            corrections = self.calibrator.corrections(spec, tasks, prompts, [1.0] * len(tasks))
        return self._score(spec, tasks, prompts, corrections, test_set)

    def _score(
        self,
        spec: TunerSpec,
        tasks: Sequence[Task],
        prompts: Sequence[Prompt],
        corrections: Sequence[Correction],
        test_set: TestSet,
    ) -> list[TaskScores]:
        size = max(1, SCORING_VALUES // (len(test_set.items) * max(task.outputs for task in tasks)))
        scores = []
        for group in slices_of(list(range(len(tasks))), size):
            outputs = spec.predict([prompts[n].tensors for n in group], test_set.items)
            outputs = corrected(outputs, [corrections[n] for n in group])
            scores += test_set.select(group).score(outputs, [self._looked_for(tasks[n]) for n in group])
        return scores

    def _looked_for(self, task: Task) -> int | None:
        positive = self.calibrator.positive(task)
        return RARER if positive is None and task.outputs == 2 else positive


@dataclass(frozen=True)
class ChunkTuner:
    """All that a worker needs to tune, calibrate, score and save any chunk of a run."""

    spec: TunerSpec
    source: TaskSource
    folder: Location
    calibrator: Calibrator
    #: The scorer, or None if no task is scored.
    scorer: Scorer | None = None
    #: The baseline, if its texts must give the tuner pseudo-labels for the classes that only their names define.
    reader: TunerSpec | None = None

    def run(self, chunk: tuple[int, Sequence[int]]) -> ChunkRecord:
        """Tune and save one chunk, given its number and its tasks' indices. A chunk that is already saved is kept."""
        number, indices = chunk
        folder = chunk_folder(self.folder, number)
        with suppress(InputError):
            record = ChunkRecord.read(folder)
            record.verified(folder, PROMPTS)
            if record.is_resumable:
                return record
        return save_chunk(folder, self.tuned(indices))

    def tuned(self, indices: Sequence[int]) -> list[TunedTask]:
        """Return all that is saved of the tasks with these indices."""
        tasks, test_set = self.source.chunk(indices)
        results = zip(indices, tasks, self._attempt(tasks, test_set), strict=True)
        return [self._with_labels(index, task, *result) for index, task, result in results]

    def _with_labels(self, index: int, task: Task, record: TaskRecord, prompt: Tensors) -> TunedTask:
        tensors = {PROMPTS: prompt, LABELLED: labelled_tensors(task, self.source.unused(index))}
        if (given := self.source.given(index)) is None:
            return TunedTask(record, tensors)
        wanted = self.calibrator.given.get(task.name)
        prevalence = (task.classes[wanted.positive], wanted.share) if wanted and task.classes else None
        described = GivenRecord(
            classes=given.classes, group=given.group, prevalence=prevalence, descriptions=dict(given.descriptions)
        )
        return TunedTask(record, tensors | {GIVEN: given_tensors(given)}, described)

    def _attempt(self, tasks: list[Task], test_set: TestSet | None) -> list[tuple[TaskRecord, Tensors]]:
        """Tune the tasks. If they fail, split them in halves until the failing tasks are isolated."""
        try:
            return self._tune(tasks, test_set)
        except TaskError as error:
            if len(tasks) == 1:
                return [(self._record(tasks[0], Evidence(), error=str(error)), {})]
        results = []
        for half in (range(len(tasks) // 2), range(len(tasks) // 2, len(tasks))):
            results += self._attempt([tasks[n] for n in half], test_set.select(list(half)) if test_set else None)
        return results

    def _fit(self, tasks: list[Task]) -> list[Prompt]:
        if self.reader:
            matcher = NameMatcher(cast(baseline.Baseline, self.reader.tuner).texts)
            tasks = [matcher.completed(task, PSEUDO_LABELS) for task in tasks]
        return self.spec.tuner.fit(tasks)

    def _tune(self, tasks: list[Task], test_set: TestSet | None) -> list[tuple[TaskRecord, Tensors]]:
        prompts = self._fit(tasks)
        tensors = [tensor for prompt in prompts for tensor in prompt.tensors.values() if tensor.is_floating_point()]
        if get_total_norm(tensors).isnan():
            raise TaskError("the prompt is not finite; try a lower --set lr=VALUE")
        validations = self._validate(tasks, prompts, test_set)
        corrections = self.calibrator.corrections(self.spec, tasks, prompts, [one.slope for one in validations])
        results = [Scored(one.tested if isinstance(one, ValidatedPrompt) else TaskScores({})) for one in prompts]
        if test_set is not None and self.scorer is not None:
            results = self.scorer.score(self.spec, self._fit, tasks, prompts, corrections, test_set)
        records = []
        for n, (task, prompt) in enumerate(zip(tasks, prompts, strict=True)):
            tested, withheld, is_trial = results[n]
            evidence = validations[n].evidence
            population = self.source.population_of(task.name)
            record = self._record(
                task,
                evidence if is_trial and evidence.information else evidence + tested.evidence,
                notes=prompt.notes | ({WITHHELD: withheld} if withheld else {}),
                scores=tested.scores,
                confusion=tested.confusion,
                calibration=tested.calibration,
                kind=population.table_of(task.some_items),
                population=population.name,
                idle_limits=None if population.limits is None else population.limits.tolist(),
                question=self.source.asked(task.name),
                importance=prompt.importance if isinstance(prompt, ValidatedPrompt) else [],
                portable=self._is_portable(prompt),
                prevalence=self.calibrator.share(task, prompt),
                correction=corrections[n],
            )
            records.append((record, prompt.tensors))
        return records

    def _is_portable(self, prompt: Prompt) -> bool | None:
        """Return `TaskRecord.portable`. No prompt is portable whose encoder reads its own store's structure vectors."""
        if isinstance(prompt, ValidatedPrompt):
            return prompt.portable
        spec = self.spec
        return False if spec.tuner.reads_structure(spec.model, spec.graph.manifest) else None

    def _validate(self, tasks: list[Task], prompts: list[Prompt], test_set: TestSet | None) -> list[Validation]:
        """Return each task's validation.

        Extra fits are spent only on tasks without test labels or with a prevalence.
        """
        validations = list(map(Validation.of, prompts))
        is_tested = test_set.is_scored.any(1).tolist() if test_set else [False] * len(tasks)
        unchecked = [
            n
            for n, task in enumerate(tasks)
            if not (isinstance(prompts[n], ValidatedPrompt) or task.classes_without_labels)
            and (not is_tested[n] or self.calibrator.wanted(task))
        ]
        for n, validation in zip(unchecked, cross_validate(self.spec, [tasks[n] for n in unchecked]), strict=True):
            validations[n] = validation
        return validations

    def _record(self, task: Task, evidence: Evidence, **fields: Any) -> TaskRecord:
        return TaskRecord(
            name=task.name,
            classes=task.classes[1:] if task.classes and task.type is TaskType.RANKING else task.classes,
            labelled=self.source.labelled(task),
            reliable=evidence.reliable,
            deviations=evidence.deviations,
            **fields,
        )


def is_slow(method: str, source: TaskSource) -> bool:
    """Return whether tuning these tasks takes long enough to be worth starting Ray for."""
    edges = source.population.store.manifest.edges
    return tuner_class(method).COST * sum(source.sizes) > LARGE_SECONDS or edges > LARGE_GRAPH


def check_method(method: str, source: TaskSource) -> None:
    """Refuse a method that cannot tune the level or the type of these tasks."""
    tuner = tuner_class(method)
    if source.level not in tuner.LEVELS:
        raise InputError(
            f"{method} tunes {' and '.join(tuner.LEVELS)} tasks, not {source.level} tasks. Use another --method."
        )
    if TaskType.REGRESSION in source.types and not tuner.REGRESSION:
        name = source.names[source.types.index(TaskType.REGRESSION)]
        raise InputError(
            f'{method} compares classes, but task "{name}" has numeric values. '
            "Use --method auto or linear; or pass --no-regression if they are classes."
        )


def chunk_tuner(
    spec: TunerSpec,
    source: TaskSource,
    folder: Location,
    prevalences: Mapping[Label, Prevalence],
    guard: LeakGuard | None,
    executor: Executor,
) -> tuple[ChunkTuner, list[str]]:
    """Return the run's `ChunkTuner` and, if any task is scored, a note that describes the baseline."""
    calibrator = Calibrator(source, prevalences)
    reader = (
        _reference("baseline", spec, executor)
        if source.lacks_labels and not tuner_class(spec.method).READS_NAMES
        else None
    )
    if not source.scored:
        return ChunkTuner(spec, source, folder, calibrator, reader=reader), []
    seconds = math.inf if spec.method == "baseline" else tuner_class(spec.method).COST * sum(source.sizes)
    compared, note = baseline.comparison(source, spec.graph.manifest, seconds)
    floor, simple = (_reference(method, spec, executor) for method in ("floor", "baseline"))
    scorer = Scorer(calibrator, floor, simple, set(source.names[:compared]), guard)
    return ChunkTuner(spec, source, folder, calibrator, scorer, reader), [note]


def _reference(method: str, spec: TunerSpec, executor: Executor) -> TunerSpec:
    """Return the prepared floor or baseline on the same model and graph as `spec`."""
    if method == spec.method:
        return spec
    tuner_class(method).precompute(spec.graph, spec.level, executor)
    other = dataclasses.replace(spec, method=method, options={}, start=None, state=None)
    return executor.once(TunerSpec.prepared, other)[0]


def findings(tasks: list[TaskRecord], given_prevalence: Container[Label]) -> list[str]:
    """Return the notes for the user that follow from the tasks' records."""
    return [
        *chosen_views(tasks),
        *_leak_warnings(tasks),
        *suspicious_columns(tasks),
        *unreliable(tasks),
        *assumed_shares(tasks, given_prevalence),
    ]


def _leak_warnings(tasks: list[TaskRecord]) -> list[str]:
    repeats = [task for task in tasks if WITHHELD in task.notes]
    if not repeats:
        return []
    return [
        f'Warning: --start has read test labels of {counted(len(repeats), "task")}, such as "{repeats[0].name}", '
        "as those of an earlier task. Those items are not scored."
    ]


def tune_chunks(tuner: ChunkTuner, chunks: list[list[int]], executor: Executor) -> list[TaskRecord]:
    """Tune all chunks on the executor's workers, and return every task's record in the source's order."""
    done: dict[int, TaskRecord] = {}
    with progress("tune", sum(map(len, chunks))) as update:
        for chunk, record in zip(chunks, executor.map(ChunkTuner.run, tuner, enumerate(chunks)), strict=True):
            done |= zip(chunk, record.tasks, strict=True)
            update(len(done))
    tasks = [done[index] for index in sorted(done)]
    failed = [task for task in tasks if task.error]
    if len(failed) == len(tasks):
        (tuner.folder / "chunks").delete()
        raise DistgpError(f'Every task failed. The first, "{failed[0].name}", because {failed[0].error}')
    for task in failed[:NAMED_FAILURES]:
        logger.warning(f'task "{task.name}" failed and has no prompt: {task.error}')
    if len(failed) > NAMED_FAILURES:
        logger.warning(f"{len(failed):,} tasks failed in all; scores.parquet lists them.")
    return tasks
