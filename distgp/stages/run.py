"""Run a job file's stages in order, skipping those already done with the same inputs and settings."""

import dataclasses
import json
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, ClassVar

from pydantic import Field

from distgp.errors import InputError
from distgp.io.location import Location
from distgp.io.lock import exclusive
from distgp.log import logger
from distgp.reporting.comparison import RESULTS, Row, in_brief, over_seeds
from distgp.stages import stage
from distgp.stages.base import GraphSettings, PathText
from distgp.store.records import PromptsRecord

if TYPE_CHECKING:
    from distgp.pipeline.planner import Step


class Settings(GraphSettings):
    """Flags that are given replace the job's top-level keys, and `--set tune.shots=5` replaces a section's."""

    POSITIONAL: ClassVar[tuple[str, ...]] = ("job",)

    job: PathText = Field(description="A YAML job file.")
    out: PathText | None = Field(None, description="The run's folder. Default: the job's `out`, or runs/NAME.")
    overwrite: bool = Field(False, description="Redo the stages whose inputs or settings have changed.")
    options: dict[str, Any] = Field(default_factory=dict)


def plan(settings: Settings) -> "tuple[Location, list[tuple[Row, list[Step]]], dict[str, Any]]":
    """Validate the whole job, reading no data. Returns its folder, each variant's steps, and its top-level keys."""
    from distgp.pipeline.job_file import read_job
    from distgp.pipeline.planner import SHARED, Planner
    from distgp.pipeline.sweep import overridden, variants

    source = read_job(settings.job)
    flags = {key: getattr(settings, key) for key in SHARED if key in settings.model_fields_set}
    try:
        job = overridden(source.content, flags | settings.options)
        points = variants(job)
    except InputError as error:
        raise source.located(error, "sweep") from None
    folder = Location.of(settings.out or f"runs/{source.file.name.rsplit('.', 1)[0]}")
    if "out" in job and not settings.out:
        folder = Location(source.path(str(job["out"])))
    sweep = bool(job.get("sweep"))
    plans = [(axes, Planner(source, folder, sweep).plan(variant, job.get("seed", 0))) for axes, variant in points]
    return folder, plans, {key: job[key] for key in SHARED if key in job}


def execute(settings: Settings) -> str:
    """Run a job file's stages, skipping those already done. Returns the run's folder."""
    from distgp.cluster.runtime import keep_alive
    from distgp.pipeline.planner import SECTIONS, content
    from distgp.pipeline.run_state import RunState

    folder, plans, shared = plan(settings)
    steps = {step.out: step for _, variant in plans for step in variant}
    content.cache_clear()
    with exclusive(folder), keep_alive():
        state = RunState(folder, settings.job, list(steps.values()))
        todo = state.outstanding(settings.overwrite)
        for verb in SECTIONS:
            wave = [step for step in todo if step.verb == verb]
            if len(wave) > 1 and len(plans) > 1 and verb != "shard":
                state.record(wave, _fan_out(wave, GraphSettings.parse(shared, settings.job), settings.overwrite))
            elif wave:
                state.record(wave, (_perform(settings.overwrite, step) for step in wave))
        state.save()
        if plans[0][0] or any(step.verb == "experiment" for step in steps.values()):
            _tabulate(folder, plans)
        if todo or not (folder / "report.html").exists():
            report = stage("report")
            report.execute(report.Settings.gather({"folder": folder.uri, "overwrite": True}, "report"))
    return folder.uri


def _perform(overwrite: bool, step: "Step") -> Location:
    logger.info(f"== {step.verb}")
    if step.verb != "experiment":
        stage(step.verb).execute(step.settings.model_copy(update={"overwrite": overwrite}))
        return step.out

    from distgp.cluster.pool import open_executor
    from distgp.experiments import experiment
    from distgp.experiments._context import ExperimentContext
    from distgp.store.reader import Store

    settings, scratch = step.settings, Location(f"{step.out.uri}.scratch")
    common, stores = settings.common, {name: Store.open(path) for name, path in settings.stores.items()}
    try:
        with open_executor(common.workers, common.address, large=True, device=common.device) as pool:
            pool.check_shared(scratch)
            rows = experiment(settings.name, "experiment").run(
                settings.own, ExperimentContext(stores, settings.outputs, pool, common.seed, scratch)
            )
    finally:
        scratch.delete()
    step.out.write(json.dumps(rows, indent=1, default=float).encode())
    return step.out


def _fan_out(wave: "list[Step]", shared: GraphSettings, overwrite: bool) -> Iterator[Location]:
    """One Ray task for each variant's step, which has that one worker to itself."""
    from distgp.cluster.pool import open_executor

    alone = {"workers": 1, "address": None}

    def confined(step: "Step") -> "Step":
        if step.verb != "experiment":
            return dataclasses.replace(step, settings=step.settings.model_copy(update=alone))
        common = step.settings.common.model_copy(update=alone)
        return dataclasses.replace(step, settings=dataclasses.replace(step.settings, common=common))

    with open_executor(shared.workers, shared.address, large=True, device=shared.device) as pool:
        pool.check_shared(wave[0].out.parent / "scratch")
        for done, out in enumerate(pool.map(_perform, overwrite, map(confined, wave)), 1):
            yield out
            logger.info(f"== {wave[0].verb}: {done} of {len(wave)} variants done")


def _tabulate(folder: Location, plans: "list[tuple[Row, list[Step]]]") -> None:
    """One row for each variant's tuning, or its experiment's rows."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    from distgp.tuning.scores import aligned

    rows: list[Row] = []
    for axes, steps in plans:
        outputs = {step.verb: step.out for step in steps}
        if "experiment" in outputs:
            rows += [axes | row for row in json.loads(outputs["experiment"].read())]
        elif "tune" in outputs:
            rows.append(
                axes | {name: spread.mean for name, spread in PromptsRecord.read(outputs["tune"]).summary.items()}
            )
    if not rows:
        return
    columns = {}
    for name in dict.fromkeys(name for row in rows for name in row):
        values = [row.get(name) for row in rows]
        kinds = {type(value) for value in values if value is not None}
        columns[name] = (
            values if len(kinds) < 2 or kinds == {int, float} else [v if v is None else str(v) for v in values]
        )
    with (folder / RESULTS).writer() as stream:
        pq.write_table(pa.table(columns), stream)
    print(aligned(over_seeds(in_brief(rows))), flush=True)
