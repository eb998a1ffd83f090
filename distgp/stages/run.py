"""The `run` verb, which runs a job's stages in order and skips those already done with the same inputs and settings."""

import dataclasses
from collections.abc import Iterator

from distgp.cluster.runtime import keep_alive
from distgp.cluster.session import Session
from distgp.io.location import Location
from distgp.io.lock import exclusive
from distgp.log import logger
from distgp.pipeline.planner import SECTIONS, Step, plan_job
from distgp.pipeline.run_state import RunState, run_experiment, write_results
from distgp.settings import ReportSettings, RunSettings, StageSettings
from distgp.stages import load_stage


def run(settings: RunSettings) -> str:
    plan = plan_job(settings)
    with exclusive(plan.folder), keep_alive():
        state = RunState(plan)
        state.tidy()
        todo = state.outstanding(settings.overwrite)
        for verb in SECTIONS:
            steps = [step for step in todo if step.verb == verb]
            if len(steps) > 1 and len(plan.variants) > 1 and verb != "shard":
                state.record(steps, _fan_out(steps, plan.shared_settings(), settings.overwrite))
            elif steps:
                state.record(steps, (_run_step(settings.overwrite, step) for step in steps))
        state.save()
        write_results(plan)
        if todo or state.is_newer_than(plan.folder / "report.html"):
            load_stage("report")(ReportSettings(folder=plan.folder.uri, overwrite=True))
    if plan.serve:
        load_stage("serve")(plan.serve)
    return plan.folder.uri


def _run_step(overwrite: bool, step: Step) -> Location:
    logger.info(f"== {step.verb}")
    if step.verb == "experiment":
        run_experiment(step.settings, step.out)
    elif step.amends:  # On the first run there is no output yet to append to or to update.
        load_stage(step.verb)(step.settings.model_copy(update={step.amends: step.exists()}))
    else:
        load_stage(step.verb)(step.settings.model_copy(update={"overwrite": overwrite}))
    return step.out


def _fan_out(steps: list[Step], shared: StageSettings, overwrite: bool) -> Iterator[Location]:
    """Run the steps of a sweep's variants in parallel, each on one Ray worker, and yield their outputs."""
    alone = {"workers": 1, "address": None}
    confined = [dataclasses.replace(step, settings=step.settings.model_copy(update=alone)) for step in steps]
    with Session(shared, large=True) as session:
        session.executor.check_shared(steps[0].out.parent / "scratch")
        for done, out in enumerate(session.executor.map(_run_step, overwrite, confined), 1):
            yield out
            logger.info(f"== {steps[0].verb}: {done} of {len(steps)} variants done")
