"""Learn a prompt for each task, and score it where test labels are at hand."""

import dataclasses
import os
import time
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, ClassVar

from pydantic import Field, PositiveInt

from distgp.config import split_options
from distgp.errors import DistgpError, InputError
from distgp.io.document import Checksum
from distgp.io.location import Location
from distgp.io.output import check_target, open_output
from distgp.log import logger, progress
from distgp.stages.base import GraphSettings, PathText, TableSource
from distgp.store.manifest import Level
from distgp.store.metrics import METRICS
from distgp.store.records import ChunkRecord, PromptsRecord, StoreReference, TaskRecord

if TYPE_CHECKING:
    from distgp.cluster.pool import Executor
    from distgp.nn.model import Model
    from distgp.store.reader import Store
    from distgp.tasks.drawn import DrawConfig
    from distgp.tasks.source import TaskSource
    from distgp.tuning.chunks import Tuning
    from distgp.tuning.start import Start

#: Seconds of one core from which tuning repays Ray's start-up.
LARGE_SECONDS = 60
#: Tuning fills little of a GPU, so several tasks share one.
GPU_SHARE = 0.25


class Settings(GraphSettings):
    POSITIONAL: ClassVar[tuple[str, ...]] = ("store",)
    INPUTS: ClassVar[tuple[str, ...]] = ("labels",)

    store: PathText = Field(description="The store whose items are labelled.")
    model: PathText | None = Field(None, description="A pretrained model. Only floor and supervised do without.")
    out: PathText = Field(description="The prompts' folder. Repeating an interrupted command resumes it.")
    method: str = Field(
        "auto",
        description="auto, graphprompt, all-in-one, gft, gpf, gpf-plus, gppt, linear, finetune, supervised or floor.",
    )
    preset: str | None = Field(None, description="paper: the settings of the method's paper.")
    start: PathText | None = Field(None, description="Begin from the result of `distgp meta`, or from earlier prompts.")
    labels: TableSource = Field(None, description="A table of labels: task, the item, label, and optionally split.")
    shots: PositiveInt | None = Field(
        None, description="Or draw tasks from the store's labels, with this many a class."
    )
    tasks: int | None = Field(None, gt=0, le=1_000_000, description="How many tasks to draw. Default: 10.")
    level: Level | None = Field(None, description="Default: that of the labels.")
    regression: bool | None = Field(None, description="Whether labels are values. Default: if they have fractions.")
    skip_unknown: bool = Field(False, description="Leave out rows whose ids are not in the store.")
    options: dict[str, Any] = Field(default_factory=dict)

    def resolved(self, place: str = "tune", start: "Start | None" = None) -> "tuple[dict[str, Any], DrawConfig]":
        """The method's options in full, and how tasks are drawn. A start brings options of its own."""
        from distgp.tasks.drawn import DrawConfig
        from distgp.tuning.methods import TUNERS

        kind = TUNERS[start.method if start else self.method]
        values = {
            **kind.DEFAULTS,
            **(start.options if start else {}),
            **kind.preset(self.preset, place),
            **self.options,
        }
        own, drawing = split_options(
            values, (kind.Config, DrawConfig), place, type(self).model_fields.keys() - {"options"}
        )
        return kind.Config.parse(own, place).model_dump(mode="json"), DrawConfig.parse(drawing, place)

    def check(self, place: str) -> None:
        from distgp.tuning.methods import TUNERS

        if self.start is None or self.method != "auto":  # else only the start says whose options they are
            self.resolved(place)
        if (self.labels is None) == (self.shots is None) or (self.labels is not None and self.tasks):
            raise InputError(f"{place}: give either --labels FILE, or --shots K with --tasks N.")
        if self.model is None and TUNERS[self.method].NEEDS_MODEL:
            raise InputError(f"{place}: {self.method} needs --model. Make one with `distgp pretrain`.")

    def source(self, store: "Store") -> "TaskSource":
        from distgp.tasks.drawn import DrawnTasks
        from distgp.tasks.links import LinkTasks, wants_links
        from distgp.tasks.table import TableTasks

        if self.shots is None:
            return TableTasks(self.labels, store, self.level, self.skip_unknown, self.regression)
        drawing = self.resolved()[1]
        kind = LinkTasks if wants_links(store, self.level, drawing.target) else DrawnTasks
        return kind(store, self.level, self.shots, self.tasks or 10, drawing, self.seed, self.regression)


def execute(settings: Settings) -> Any:
    """Learn a prompt for each task. Returns a DataFrame with one row per task, and its scores where it has any."""
    import pyarrow.parquet as pq

    from distgp.cluster.placement import open_graph
    from distgp.cluster.pool import open_executor
    from distgp.io.tensors import save_tensors
    from distgp.pretraining.spec import PretrainSpec
    from distgp.stages.applying import adapt, load_model
    from distgp.store.reader import Store
    from distgp.tuning.chunks import Tuning
    from distgp.tuning.methods import TUNERS
    from distgp.tuning.saved import MODEL, STATE
    from distgp.tuning.scores import SCORES, aligned, score_table, summarise, summary_rows
    from distgp.tuning.spec import TunerSpec

    began = time.perf_counter()
    store, target = Store.open(settings.store), Location.of(settings.out)
    check_target(target, PromptsRecord, settings.overwrite)
    model = load_model(settings.model, store) if settings.model else None
    method, options, start = _method(settings, model)
    kind, source = TUNERS[method], settings.model_copy(update={"method": method}).source(store)
    if start:
        start.protect(source, store)
    if source.level not in kind.LEVELS:
        raise InputError(
            f"{method} tunes {' and '.join(kind.LEVELS)} tasks, not {source.level} tasks. Use another --method."
        )
    if 0 in source.class_counts and not kind.REGRESSION:
        raise InputError(
            f'{method} compares classes, but task "{source.names[source.class_counts.index(0)]}" has numeric values. '
            "Use --method auto or linear; or pass --no-regression if they are classes."
        )
    identity = {
        **{"method": method, **options, "seed": settings.seed, "tasks": source.fingerprint},
        **{"store": store.manifest.fingerprint, "model": model and model.record.fingerprint},
        "start": start and start.fingerprint,
    }
    large = kind.COST * sum(source.sizes) > LARGE_SECONDS

    with ExitStack() as stack:
        output = stack.enter_context(open_output(target, PromptsRecord, identity, settings.overwrite))
        pool = stack.enter_context(
            open_executor(settings.workers, settings.address, large=large, device=settings.device, gpus=GPU_SHARE)
        )
        pool.check_shared(output.scratch)
        graph = stack.enter_context(open_graph(store, settings.placement, pool, output.scratch))
        if model is None:
            model = pool.once(PretrainSpec.resolve("dgi", {"steps": 0}, settings.seed).untrained, [graph])
        model = adapt(model, graph, pool)
        learned = start.tensors if start else None
        spec = TunerSpec(method, options, model, graph, source.level, pool.device, settings.seed, learned)
        spec, notes = pool.once(TunerSpec.prepared, spec)
        floor = spec if method == "floor" and source.scored else None
        if source.scored and floor is None:
            floor = pool.once(TunerSpec.prepared, dataclasses.replace(spec, method="floor", options={}, state=None))[0]
        doubts = source.doubts(model.record.stores) if kind.NEEDS_MODEL else []
        for note in (notes := [*source.notes, *notes, *doubts]):
            logger.info(note)
        folder, chunks = output.folder, source.chunks(kind.CHUNK)
        tasks, files = _run_chunks(Tuning(spec, floor, source, folder), chunks, pool)
        model.save(folder / MODEL).write(folder / MODEL)
        if settings.model and (curves := Location.of(settings.model) / METRICS).exists():  # for the report
            curves.copy_to(folder / MODEL / METRICS)
        scores = score_table(tasks)
        with (folder / SCORES).writer() as stream:
            pq.write_table(scores, stream)
        local = store.location.is_local and target.is_local
        record = PromptsRecord(
            files=files | save_tensors(folder, STATE, spec.state or {}),
            method=method,
            options=options,
            level=source.level,
            seed=settings.seed,
            store=StoreReference(
                path=store.location.uri,
                relative=os.path.relpath(store.location.uri, target.uri) if local else None,
                fingerprint=store.manifest.fingerprint,
                source=store.manifest.source,
            ),
            features=store.manifest.node_features,
            tasks=len(tasks),
            failed=sum(task.error is not None for task in tasks),
            chunks=len(chunks),
            summary=summarise(tasks),
            notes=notes,
            seconds=time.perf_counter() - began,
        )
        output.commit(record)
    if record.summary:
        print(aligned(summary_rows(method, record.summary)), flush=True)
    logger.info(f"Wrote {record.tasks - record.failed:,} {source.level}-level prompts to {target}.")
    return scores.to_pandas()


def _method(settings: Settings, model: "Model | None") -> "tuple[str, dict[str, Any], Start | None]":
    """The method, its options and its start. A start brings its own method and options."""
    from distgp.tuning.start import Start

    if settings.start is None:
        return settings.method, settings.resolved()[0], None
    start = Start.load(settings.start, model)
    if settings.method not in ("auto", start.method):
        raise InputError(
            f"{settings.start} is a start for {start.method}, not for {settings.method}. Leave out --method."
        )
    return start.method, settings.resolved(start=start)[0], start


def _run_chunks(
    tuning: "Tuning", chunks: list[list[int]], pool: "Executor"
) -> tuple[list[TaskRecord], dict[str, Checksum]]:
    """Every task's record in the source's order, and the checksums of the chunks' records."""
    done: dict[int, TaskRecord] = {}
    files = {}
    with progress("tune", len(tuning.source.names)) as update:
        for number, record in enumerate(pool.map(type(tuning).run_chunk, tuning, enumerate(chunks))):
            done |= zip(chunks[number], record.tasks, strict=True)
            name = f"chunks/{number}/{ChunkRecord.FILE}"
            files[name] = Checksum.of(tuning.folder / name)
            update(len(done))
    tasks = [done[index] for index in sorted(done)]
    failed = [task for task in tasks if task.error]
    if len(failed) == len(tasks):
        (tuning.folder / "chunks").delete()
        raise DistgpError(f'Every task failed. The first, "{failed[0].name}", with {failed[0].error}')
    for task in failed[:5]:
        logger.info(f'Warning: task "{task.name}" failed and has no prompt: {task.error}')
    if len(failed) > 5:
        logger.warning(f"{len(failed):,} tasks failed in all; scores.parquet lists them.")
    return tasks, files
