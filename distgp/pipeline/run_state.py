"""What a run has already done."""

import time
from collections.abc import Iterable

from distgp.errors import DistgpError, InputError
from distgp.io.location import Location
from distgp.log import logger
from distgp.pipeline.planner import Step
from distgp.store.records import RunRecord


class RunState:
    """Keeps run.json. An output counts as done if it exists and was begun with today's signature."""

    def __init__(self, folder: Location, job: str, steps: list[Step]) -> None:
        self.folder, self.job, self.steps = folder, Location.of(job).name, steps
        earlier = RunRecord.read(folder) if RunRecord.found_in(folder) else RunRecord()
        self.recorded, self.seconds = dict(earlier.signatures), dict(earlier.seconds)
        self.wanted = {step.out: step.signature() for step in steps}
        if (folder / "report.html").exists() and not RunRecord.found_in(folder):
            raise InputError(f"{folder} holds a report.html that no run wrote. Move it, or choose another --out.")

    def _name(self, step: Step) -> str:
        return step.out.uri.removeprefix(f"{self.folder.uri}/")

    def outstanding(self, overwrite: bool) -> list[Step]:
        """The steps to run. Refuses, before any of them runs, to replace a result without `overwrite`."""
        todo: list[Step] = []
        for step in self.steps:
            if step.exists() and self.recorded.get(self._name(step)) == self.wanted[step.out]:
                logger.info(f"== {step.verb}: already done in {step.out}")
            elif step.exists() and not overwrite:
                raise InputError(
                    f"{step.out} already exists, made from other inputs or settings. "
                    "Pass --overwrite to redo the stages that have changed, or choose another --out."
                )
            else:
                todo.append(step)
        return todo

    def record(self, steps: list[Step], finishing: Iterable[Location]) -> None:
        """Follow one stage's steps. `finishing` runs them, and gives each one's output in turn."""
        names, began = {step.out: self._name(step) for step in steps}, time.perf_counter()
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
            if len(steps) == 1:  # it has not replaced its output; of several, another may have
                self.recorded |= {names[out]: signature for out, signature in replaced.items()}
                self.save()
            raise

    def save(self) -> None:
        outputs: dict[str, list[str]] = {}
        for step in self.steps:
            outputs.setdefault(step.verb, []).append(self._name(step))
        seconds = {verb: self.seconds[verb] for verb in outputs if verb in self.seconds}
        RunRecord(job=self.job, outputs=outputs, signatures=self.recorded, seconds=seconds).write(self.folder)
