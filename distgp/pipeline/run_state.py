"""The state of a run: which steps are done, and the table of their results."""

import json
import time
from collections.abc import Iterable
from functools import cache

import pyarrow as pa
import pyarrow.parquet as pq

from distgp.cluster.session import Session
from distgp.config import digest
from distgp.errors import DistgpError, InputError
from distgp.experiments.context import ExperimentContext
from distgp.formats.prompts import PromptsRecord
from distgp.formats.records import RunRecord
from distgp.io.location import Location
from distgp.io.lock import exclusive, remove_stale_lock
from distgp.io.output import finish_commit, remove_drafts
from distgp.log import logger
from distgp.pipeline.planner import SECTIONS, ExperimentSettings, Plan, Step
from distgp.store.reader import Store
from distgp.tables.files import find_files
from distgp.tuning.scores import RESULTS, Row, aggregate_seeds, aligned, main_columns


def _content(path: str) -> list[str]:
    """Return a checksum for each local file of an input, or the size and time of each file in object storage."""
    files = find_files(path, "input")
    return [file.sha256() if file.is_local else f"{file.info().size} {file.info().mtime_ns}" for file in files]


def _saved_files(verb: str, path: str) -> dict:
    document = SECTIONS[verb].document
    assert document is not None
    return document.read(Location.of(path)).model_dump(mode="json")["files"]


class RunState:
    """The content of run.json. A step is done if its output exists and was begun with the step's current signature."""

    def __init__(self, plan: Plan) -> None:
        self.folder = folder = plan.folder
        self.job = plan.job.name
        self.steps = list({step.out: step for _, steps in plan.variants for step in steps}.values())
        earlier = RunRecord.read(folder) if RunRecord.found_in(folder) else RunRecord()
        self.recorded = dict(earlier.signatures)
        self.seconds = dict(earlier.seconds)
        self._content = cache(_content)
        self.wanted = {step.out: self._signature(step) for step in self.steps}
        if (folder / "report.html").exists() and not RunRecord.found_in(folder):
            raise InputError(f"{folder} holds a report.html that no run wrote. Move it, or choose another --out.")

    def _signature(self, step: Step, is_for_table: bool = False) -> str:
        """Return a hash of everything that a step's output is made from.

        Appending rows to a store changes the hash of tables such as predictions, but not that of models or prompts.
        """
        is_for_table = is_for_table or SECTIONS[step.verb].document is None
        earlier = [
            self._name(other) if other.amends == "append" and not is_for_table else self._signature(other, is_for_table)
            for other in step.reads.steps
        ]
        files = [self._content(path) for path in step.reads.files]
        return digest(step.description, earlier, files, [_saved_files(*saved) for saved in step.reads.saved])

    def _name(self, step: Step) -> str:
        return step.out.plain.removeprefix(f"{self.folder.plain}/")

    def tidy(self) -> None:
        """Finish the commits that a killed run left half done, and remove its stale locks and temporary files."""
        for step in self.steps:
            if (document := SECTIONS[step.verb].document) is None:
                remove_stale_lock(step.out)
                remove_drafts(step.out)
            elif step.out.parent.exists():
                with exclusive(step.out):
                    finish_commit(step.out, document)
        remove_stale_lock(self.folder / "report.html")
        remove_drafts(self.folder, in_subfolders=False)

    def is_newer_than(self, file: Location) -> bool:
        """Return whether `file` is missing, or older than some output of the run."""
        documents = [step.out / kind.FILE for step in self.steps if (kind := SECTIONS[step.verb].document)]
        written = file.info().mtime_ns
        return written is None or any((document.info().mtime_ns or 0) > written for document in documents)

    def outstanding(self, overwrite: bool) -> list[Step]:
        """Return the steps that still have to run. Without `overwrite`, refuse any that would replace a result."""
        todo: list[Step] = []
        for step in self.steps:
            if step.exists() and self.recorded.get(self._name(step)) == self.wanted[step.out]:
                logger.info(f"== {step.verb}: already done in {step.out}")
            elif step.exists() and not (overwrite or step.amends):
                raise InputError(
                    f"{step.out} already exists, made from other inputs or settings. "
                    "Pass --overwrite to redo the stages that have changed, or choose another --out."
                )
            else:
                todo.append(step)
        return todo

    def record(self, steps: list[Step], finishing: Iterable[Location]) -> None:
        """Record the progress of one verb's steps. Iterating over `finishing` runs them and yields their outputs."""
        began = time.perf_counter()
        names = {step.out: self._name(step) for step in steps}
        replaced = {step.out: self.recorded.get(names[step.out], "") for step in steps if step.exists()}
        # While an output is being replaced, a crash could leave either the old one or the new one in its place.
        self.recorded |= {name: "" if out in replaced else self.wanted[out] for out, name in names.items()}
        self.save()
        try:
            for out in finishing:
                replaced.pop(out, None)
                self.recorded[names[out]] = self.wanted[out]
                self.seconds[steps[0].verb] = time.perf_counter() - began
                self.save()
        except DistgpError:
            if (
                len(steps) == 1
            ):  # A failed step has kept its old output. Among several, another may have replaced its own.
                self.recorded |= {names[out]: signature for out, signature in replaced.items()}
                self.save()
            raise

    def save(self) -> None:
        outputs: dict[str, list[str]] = {}
        for step in self.steps:
            outputs.setdefault(step.verb, []).append(self._name(step))
        seconds = {verb: self.seconds[verb] for verb in outputs if verb in self.seconds}
        RunRecord(job=self.job, outputs=outputs, signatures=self.recorded, seconds=seconds).write(self.folder)


def write_results(plan: Plan) -> None:
    """Save and print one table of results: the rows of each variant's experiment, or its mean tuning scores."""
    rows: list[Row] = []
    for axes, steps in plan.variants:
        outputs = {step.verb: step.out for step in steps}
        if "experiment" in outputs:
            rows += [axes | row for row in json.loads(outputs["experiment"].read())]
        elif axes and "tune" in outputs:
            summary = PromptsRecord.read(outputs["tune"]).summary
            rows.append(axes | {name: spread.mean for name, spread in summary.items()})
    if not rows:
        return
    columns = {}
    for name in dict.fromkeys(name for row in rows for name in row):
        values = [row.get(name) for row in rows]
        kinds = {type(value) for value in values if value is not None}
        if len(kinds) > 1 and kinds != {int, float}:
            values = [None if value is None else str(value) for value in values]
        columns[name] = values
    with (plan.folder / RESULTS).writer() as stream:
        pq.write_table(pa.table(columns), stream)
    print(aligned(aggregate_seeds(main_columns(rows))), flush=True)


def run_experiment(settings: ExperimentSettings, out: Location) -> None:
    """Run a job's experiment, and write its rows to `out` as JSON."""
    stores = {name: Store.open(path) for name, path in settings.stores.items()}
    outputs = {verb: Location(path) for verb, path in settings.outputs.items()}
    scratch = out.with_ending(".scratch")
    try:
        with Session(settings, large=True) as session:
            session.executor.check_shared(scratch)
            context = ExperimentContext(stores, outputs, session.executor, settings.seed)
            rows = settings.own.run(context)
    finally:
        scratch.delete()
    out.write(json.dumps(rows, indent=1, default=float).encode())
