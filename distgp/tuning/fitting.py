"""What tuning afresh and updating share: check the tasks, fit them in chunks, and say what was found."""

import dataclasses
from collections.abc import Container, Mapping

from distgp.errors import DistgpError, InputError
from distgp.executor import Executor
from distgp.formats.manifest import Label
from distgp.formats.prompts import TaskRecord
from distgp.io.location import Location
from distgp.log import counted, logger, progress
from distgp.tasks.labels.prevalence import Prevalence
from distgp.tasks.source import TaskSource
from distgp.tuning.chunks import WITHHELD, ChunkTuner
from distgp.tuning.evaluation.calibration import Calibrator, assumed_shares
from distgp.tuning.evaluation.leakage import LeakGuard
from distgp.tuning.evaluation.scoring import Scorer
from distgp.tuning.methods import TUNERS, baseline
from distgp.tuning.scores import chosen_views, unreliable
from distgp.tuning.spec import TunerSpec

#: Seconds of one core from which tuning repays Ray's start-up.
LARGE_SECONDS = 60
#: From so many edges, tasks that spread their labels over the graph take that long too.
LARGE_GRAPH = 10**8
#: Failed tasks that get a warning of their own.
NAMED_FAILURES = 5


def is_slow(method: str, source: TaskSource) -> bool:
    edges = source.population.store.manifest.edges
    return TUNERS[method].COST * sum(source.sizes) > LARGE_SECONDS or edges > LARGE_GRAPH


def check_method(method: str, source: TaskSource) -> None:
    kind = TUNERS[method]
    if source.level not in kind.LEVELS:
        raise InputError(
            f"{method} tunes {' and '.join(kind.LEVELS)} tasks, not {source.level} tasks. Use another --method."
        )
    if 0 in source.class_counts and not kind.REGRESSION:
        name = source.names[source.class_counts.index(0)]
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
    """With the yardsticks, if any task is scored; and then a note on the baseline."""
    calibrator = Calibrator(source, prevalences)
    if not source.scored:
        return ChunkTuner(spec, source, folder, calibrator), []
    manifest = spec.graph.manifest
    compared = baseline.affordable_tasks(source, manifest)
    note = _baseline_note(baseline.description(manifest, source.level, source.timed), compared, len(source.names))
    floor, competent = (_yardstick(method, spec, executor) for method in ("floor", "baseline"))
    scorer = Scorer(calibrator, floor, competent, set(source.names[:compared]), guard)
    return ChunkTuner(spec, source, folder, calibrator, scorer), [note]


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


def findings(tasks: list[TaskRecord], given_prevalence: Container[Label]) -> list[str]:
    return [*chosen_views(tasks), *_leak_warnings(tasks), *unreliable(tasks), *assumed_shares(tasks, given_prevalence)]


def _leak_warnings(tasks: list[TaskRecord]) -> list[str]:
    repeats = [task for task in tasks if WITHHELD in task.notes]
    if not repeats:
        return []
    return [
        f'Warning: --start has read test labels of {counted(len(repeats), "task")}, such as "{repeats[0].name}", '
        "as those of an earlier task. Those items are not scored."
    ]


def tune_chunks(tuner: ChunkTuner, chunks: list[list[int]], executor: Executor) -> list[TaskRecord]:
    """Every task's record, in the source's order."""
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
