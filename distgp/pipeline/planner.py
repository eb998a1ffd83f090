"""Turn one job into validated steps, each with its output's place and a hash of all that it is made from."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from distgp.config import did_you_mean, digest
from distgp.errors import InputError
from distgp.experiments import experiment
from distgp.io.document import Document
from distgp.io.location import Location
from distgp.pipeline.job_file import JobFile
from distgp.stages import stage
from distgp.stages.base import StageSettings
from distgp.store.manifest import Manifest
from distgp.store.records import ModelRecord, PromptsRecord, StartRecord

#: In the order in which they run, with their outputs' names.
SECTIONS = {
    "shard": "store",
    "pretrain": "model",
    "meta": "start",
    "tune": "prompts",
    "predict": "predictions.parquet",
    "embed": "embeddings.parquet",
    "experiment": "experiment.json",
}
DOCUMENTS: dict[str, type[Document]] = {
    "shard": Manifest,
    "pretrain": ModelRecord,
    "meta": StartRecord,
    "tune": PromptsRecord,
}
#: Top-level keys that every section inherits.
SHARED = ("workers", "address", "device", "seed", "placement")
#: Settings that name another stage's output, and that stage.
_REFERENCES = {"store": "shard", "stores": "shard", "model": "pretrain", "start": "meta", "prompts": "tune"}
#: Settings that do not change a result.
_INCIDENTAL = {"workers", "address", "device", "placement", "memory", "overwrite", "out"}


@dataclass(frozen=True)
class Step:
    verb: str
    out: Location
    settings: Any
    #: The settings as text, and the steps and files that it reads.
    recipe: str
    earlier: tuple["Step", ...] = ()
    files: tuple[str, ...] = ()
    saved: tuple[tuple[str, str], ...] = ()

    def exists(self) -> bool:
        return DOCUMENTS[self.verb].found_in(self.out) if self.verb in DOCUMENTS else self.out.exists()

    def signature(self) -> str:
        """Reads the input files, so it is not part of validating a job."""
        saved = [DOCUMENTS[verb].read(Location.of(path)).model_dump(mode="json")["files"] for verb, path in self.saved]
        return digest(
            self.recipe, [step.signature() for step in self.earlier], [content(path) for path in self.files], saved
        )


@cache
def content(path: str) -> list[str]:
    """Checksums of an input's local files; for object storage, their sizes and times."""
    from distgp.tables.files import find_files

    files = find_files(path, "input")
    return [file.sha256() if file.is_local else f"{file.info().size} {file.info().mtime_ns}" for file in files]


@dataclass(frozen=True)
class ExperimentSettings:
    name: str
    own: Any
    common: StageSettings
    stores: dict[str, str]
    outputs: dict[str, Location]


@dataclass
class Planner:
    """In a `sweep`, outputs are named after their settings, so that variants share their common steps."""

    source: JobFile
    folder: Location
    sweep: bool
    steps: list[Step] = field(default_factory=list)
    stores: dict[str, Step] = field(default_factory=dict)

    def plan(self, job: Mapping[str, Any], shard_seed: int) -> list[Step]:
        """A swept seed leaves the stores as they are: they take `shard_seed`."""
        verb = None
        try:
            for key in job.keys() - {*SECTIONS, *SHARED, "out"}:
                raise InputError(f'unknown section "{key}". {did_you_mean(key, [*SECTIONS, *SHARED, "out", "sweep"])}')
            if not job.keys() & SECTIONS.keys():
                raise InputError(f"has no stage to run. Add some of: {', '.join(SECTIONS)}.")
            shared = {key: job[key] for key in SHARED if key in job}
            if "tune" in job and not self.sweep:
                job = {"predict": {}, **job}
            for verb in (verb for verb in SECTIONS if verb in job):
                several = verb == "shard" and isinstance(job[verb], list)
                for section in job[verb] if several else [job[verb] or {}]:
                    if not isinstance(section, dict):
                        raise InputError(f'{verb}: must hold settings, such as "key: value".')
                    values = {key.replace("-", "_"): value for key, value in section.items()}
                    if verb == "experiment":
                        self._add_experiment(shared | values)
                    elif verb == "shard":
                        self._add_store(values, shared | {"seed": shard_seed}, several)
                    else:
                        self._add(verb, values, shared, SECTIONS[verb])
        except InputError as error:
            raise self.source.located(error, verb) from None
        return self.steps

    def _place(self, name: str, recipe: str, earlier: list[Step]) -> Location:
        if not self.sweep:
            return self.folder / name
        return (
            self.folder
            / "variants"
            / f"{digest(recipe, [step.out.name for step in earlier])[:12]}-{name.split('/')[-1]}"
        )

    def _add_store(self, values: dict[str, Any], shared: dict[str, Any], several: bool) -> None:
        name = str(values.pop("name", len(self.stores)))
        if not re.fullmatch(r"[\w-]+", name) or name in self.stores:
            raise InputError(f'shard: "name" is {name!r}, but each store needs its own, of letters, digits, - and _.')
        self.stores[name] = self._add("shard", values, shared, f"stores/{name}" if several else SECTIONS["shard"])

    def _add(self, verb: str, values: dict[str, Any], shared: dict[str, Any], name: str) -> Step:
        kind = stage(verb).Settings
        values = {key: value for key, value in shared.items() if key in kind.model_fields} | values
        references = kind.model_fields.keys() & _REFERENCES.keys()
        earlier, saved = self._link(verb, values, references)
        files: list[str] = []
        for key in (key for key in kind.INPUTS if key in values):
            paths = values[key].split(",") if key == "hold_out" and isinstance(values[key], str) else values[key]
            if isinstance(paths, str) or (isinstance(paths, list) and all(isinstance(path, str) for path in paths)):
                found = [self.source.path(path) for path in ([paths] if isinstance(paths, str) else paths)]
                values[key] = found[0] if isinstance(paths, str) else found
                files += found * (key != "root")
                references.add(key)
        settings = kind.gather({"out": "-"} | values, verb)
        # Only what the job states, so that a release with a new setting does not make old results look stale.
        # Paths count by their content, which `Step.signature` adds.
        stated = sorted(settings.model_fields_set - _INCIDENTAL)
        recipe = repr([(key, "" if key in references else getattr(settings, key)) for key in stated])
        own = self.source.path(settings.out) if "out" in values and not self.sweep else None
        out = Location(own) if own else self._place(name, recipe + repr([files, saved]), earlier)
        self.steps.append(
            Step(verb, out, settings.model_copy(update={"out": out.uri}), recipe, (*earlier,), (*files,), (*saved,))
        )
        return self.steps[-1]

    def _link(self, verb: str, values: dict[str, Any], keys: set[str]) -> tuple[list[Step], list[tuple[str, str]]]:
        """Point each reference at a step of this job, or at a saved result where the job names a path."""
        earlier, saved = [], []
        for key in sorted(keys):
            made = [step for step in self.steps if step.verb == _REFERENCES[key]]
            if key not in values and (not made or (verb, key) == ("predict", "store")):
                continue
            given = values.get(key, made if key == "stores" else made[:1])
            paths = []
            for one in [] if given is None else given if isinstance(given, list) else [given]:
                step = one if isinstance(one, Step) else self.stores.get(str(one)) if key.startswith("store") else None
                earlier += [step] if step else []
                saved += [] if step else [(_REFERENCES[key], self.source.path(str(one)))]
                paths.append(step.out.uri if step else saved[-1][1])
            values[key] = paths if key == "stores" else paths[0] if paths else None
        return earlier, saved

    def _add_experiment(self, values: dict[str, Any]) -> None:
        name = str(values.pop("name", ""))
        common = {key: values.pop(key) for key in SHARED if key in values}
        common.pop("placement", None)
        settings = ExperimentSettings(
            name,
            experiment(name, "experiment").Settings.parse(values, "experiment"),
            StageSettings.parse(common, "experiment"),
            {key: step.out.uri for key, step in self.stores.items()},
            {step.verb: step.out for step in self.steps if step.verb != "shard"},
        )
        recipe = repr([name, settings.own.model_dump(mode="json"), settings.common.seed, list(self.stores)])
        out = self._place(SECTIONS["experiment"], recipe, self.steps)
        self.steps.append(Step("experiment", out, settings, recipe, (*self.steps,)))
