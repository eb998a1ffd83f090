"""Turn a job file into validated steps: one list of them for each variant of its sweep."""

import itertools
import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from distgp.config import did_you_mean, digest, with_nested
from distgp.errors import InputError
from distgp.experiments import EXPERIMENTS
from distgp.formats.manifest import Manifest
from distgp.formats.prompts import PromptsRecord, StartRecord
from distgp.formats.records import ModelRecord
from distgp.ingest.schema.spec import read_schema, with_paths
from distgp.io.document import Document
from distgp.io.location import Location
from distgp.io.yaml_file import YamlFile, read_yaml
from distgp.pretraining.relational import check_options
from distgp.settings import (
    EmbedSettings,
    GraphSettings,
    MetaSettings,
    PredictSettings,
    PretrainSettings,
    RunSettings,
    ServeSettings,
    ShardSettings,
    StageSettings,
    SuggestSettings,
    TuneSettings,
    as_number,
)
from distgp.tuning.options import check_meta, check_tune
from distgp.tuning.scores import Row

#: Top-level keys that every section inherits.
SHARED = ("workers", "address", "device", "seed", "placement", "stall_timeout")
#: For each setting that names another stage's output, the verb of that stage.
_REFERENCES = {
    "store": "shard",
    "stores": "shard",
    "model": "pretrain",
    "start": "meta",
    "prompts": "tune",
    "like": "shard",
}
#: Settings that do not change a result.
_INCIDENTAL = {"workers", "address", "device", "placement", "stall_timeout", "memory", "overwrite", "out"}
MAX_VARIANTS = 10_000


def overridden(job: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Return a job with changes such as {"tune.shots": 5}. None removes a key, and "shard.*" changes every store."""
    result = dict(job)
    for path, value in changes.items():
        result = with_nested(result, path, value, remove=value is None)
    return result


def variants(job: Mapping[str, Any]) -> list[tuple[Row, dict[str, Any]]]:
    """Return each point of a job's sweep, as its value on every axis and its whole job. No sweep gives one point."""
    axes = job.get("sweep") or {}
    if not isinstance(axes, dict):
        raise InputError('"sweep" must map each setting to its values, such as "tune.shots: [1, 5]".')
    choices = []
    for name, axis in axes.items():
        if isinstance(axis, list) and axis:
            choices.append([(_cell(value), {name: value}) for value in axis])
        elif isinstance(axis, dict) and axis and all(isinstance(changes or {}, dict) for changes in axis.values()):
            choices.append([(label, changes or {}) for label, changes in axis.items()])
        else:
            raise InputError(f'sweep: "{name}" needs a list of values, or names that each have their own settings.')
    if math.prod(map(len, choices)) > MAX_VARIANTS:
        raise InputError(f"sweep: has more than {MAX_VARIANTS:,} variants.")
    found = []
    for point in itertools.product(*choices):
        variant = {key: value for key, value in job.items() if key != "sweep"}
        for _, changes in point:
            variant = overridden(variant, changes)
        found.append(({name: label for name, (label, _) in zip(axes, point, strict=True)}, variant))
    return found


def _cell(value: Any) -> Any:
    return value if isinstance(value, int | str) else str(value)  # In a table of results, only scores are floats.


class ExperimentSettings(StageSettings):
    """The settings of a job's `experiment` section."""

    name: str
    #: The `Experiment` object, which holds its own settings.
    own: Any
    #: The paths of the job's stores by their names, and of its other outputs by their verbs.
    stores: dict[str, str]
    outputs: dict[str, str]


class Section(NamedTuple):
    """What the planner needs to know about one section of a job file."""

    settings: type[StageSettings]
    #: The output's name in the run's folder, and the class of its record if it is a folder.
    output: str
    document: type[Document] | None = None
    #: A function that refuses a method's unknown or invalid options, without reading any data.
    check: Callable[[Any], object] | None = None


#: The sections of a job, in the order in which they run.
SECTIONS = {
    "shard": Section(ShardSettings, "store", Manifest),
    "pretrain": Section(PretrainSettings, "model", ModelRecord, check_options),
    "meta": Section(MetaSettings, "start", StartRecord, check_meta),
    "tune": Section(TuneSettings, "prompts", PromptsRecord, check_tune),
    "predict": Section(PredictSettings, "predictions.parquet"),
    "suggest": Section(SuggestSettings, "suggestions.csv"),
    "embed": Section(EmbedSettings, "embeddings.parquet"),
    "experiment": Section(ExperimentSettings, "experiment.json"),
}


@dataclass
class Dependencies:
    """What a step reads: the job's earlier steps, input files, and saved results as (verb, path)."""

    steps: list["Step"] = field(default_factory=list)
    files: list[str] = field(default_factory=list)
    saved: list[tuple[str, str]] = field(default_factory=list)


@dataclass(frozen=True)
class Step:
    """One call of a verb, with its validated settings and the place of its output."""

    verb: str
    out: Location
    settings: Any
    #: The settings that decide the step's result, as text.
    description: str
    reads: Dependencies

    @property
    def amends(self) -> str | None:
        """The setting that makes this step add to an existing output: "append", "update" or None."""
        return next((name for name in ("append", "update") if getattr(self.settings, name, False)), None)

    def exists(self) -> bool:
        document = SECTIONS[self.verb].document
        return document.found_in(self.out) if document else self.out.exists()


@dataclass(frozen=True)
class Plan:
    """All steps of a job, and the folder that they write to."""

    job: Location
    folder: Location
    #: For each variant of the sweep, its values on the axes and its steps. A job without a sweep has one variant.
    variants: list[tuple[Row, list[Step]]]
    shared: dict[str, Any]
    #: The server's settings, if the job ends by serving its prompts.
    serve: ServeSettings | None = None

    def shared_settings(self) -> GraphSettings:
        return GraphSettings.parse(self.shared, str(self.job))


def plan_job(settings: RunSettings) -> Plan:
    """Validate a whole job and return its plan, without reading any data."""
    source = read_yaml(settings.job, "job", "shard")
    flags = {name: getattr(settings, name) for name in SHARED if name in settings.model_fields_set}
    try:
        job = overridden(source.content, flags | settings.options)
        points = variants(job)
    except InputError as error:
        raise source.located(error, "sweep") from None
    folder = Location.of(settings.out or f"runs/{source.file.name.rsplit('.', 1)[0]}")
    if "out" in job and not settings.out:
        folder = Location(source.path(str(job["out"])))
    if "serve" in job and job.get("sweep"):
        raise source.located(InputError("serve: a sweep has no single prompts to serve. Leave one out."), "serve")
    planned = []
    for axes, variant in points:
        planner = _Planner(source, folder, sweep=bool(job.get("sweep")))
        planned.append((axes, planner.plan(variant, shard_seed=job.get("seed", 0))))
    return Plan(source.file, folder, planned, {name: job[name] for name in SHARED if name in job}, planner.serve)


@dataclass
class _Planner:
    """The planner of one variant. A sweep names outputs after their settings, so that variants share equal steps."""

    source: YamlFile
    folder: Location
    sweep: bool
    steps: list[Step] = field(default_factory=list)
    stores: dict[str, Step] = field(default_factory=dict)
    serve: ServeSettings | None = None

    def plan(self, job: Mapping[str, Any], shard_seed: int) -> list[Step]:
        """Return the steps of one variant's job.

        Stores always use `shard_seed`, so a swept seed does not change them.
        """
        verb = None
        try:
            for key in job.keys() - {*SECTIONS, *SHARED, "out", "serve"}:
                hint = did_you_mean(key, [*SECTIONS, *SHARED, "out", "serve", "sweep"])
                raise InputError(f'unknown section "{key}". {hint}')
            if not job.keys() & SECTIONS.keys():
                raise InputError(f"has no stage to run. Add some of: {', '.join(SECTIONS)}.")
            if "tune" in job and not self.sweep:
                job = {"predict": {}, **job}
            for verb in (verb for verb in SECTIONS if verb in job):
                known = SECTIONS[verb].settings.model_fields
                shared = {name: job[name] for name in SHARED if name in job and name in known}
                several = verb == "shard" and isinstance(job[verb], list)
                for section in job[verb] if several else [job[verb] or {}]:
                    if not isinstance(section, dict):
                        raise InputError(f'{verb}: must hold settings, such as "key: value".')
                    values = {key.replace("-", "_"): value for key, value in section.items()}
                    if verb == "experiment":
                        self._add_experiment(shared | values)
                    elif verb == "shard":
                        self._add_store(shared | {"seed": shard_seed} | values, several)
                    else:
                        self._add(verb, shared | values, SECTIONS[verb].output)
            if "serve" in job:
                verb = "serve"
                self._add_server(job[verb] or {}, job.get("address"))
        except InputError as error:
            raise self.source.located(error, verb) from None
        return self.steps

    def _add_server(self, section: Any, address: str | None) -> None:
        if not isinstance(section, dict):
            raise InputError('serve: must hold settings, such as "key: value".')
        values = {"address": address, **section}
        for key in ("prompts", "store"):
            self._link("serve", key, values, Dependencies())
        self.serve = ServeSettings.gather(values, "serve")

    def _place(self, name: str, description: str, earlier: list[Step]) -> Location:
        if not self.sweep:
            return self.folder / name
        prefix = digest(description, [step.out.name for step in earlier])[:12]
        return self.folder / "variants" / f"{prefix}-{name.split('/')[-1]}"

    def _add_store(self, values: dict[str, Any], several: bool) -> None:
        name = str(values.pop("name", len(self.stores)))
        if not re.fullmatch(r"[\w-]+", name) or name in self.stores:
            raise InputError(f'shard: "name" is {name!r}, but each store needs its own, of letters, digits, - and _.')
        self.stores[name] = self._add("shard", values, f"stores/{name}" if several else SECTIONS["shard"].output)

    def _add(self, verb: str, values: dict[str, Any], name: str) -> Step:
        section = SECTIONS[verb]
        reads = Dependencies()
        references = section.settings.model_fields.keys() & _REFERENCES.keys()
        for key in sorted(references):
            self._link(verb, key, values, reads)
        files = {key for key in section.settings.INPUTS if key in values and self._locate(key, values, reads)}
        if verb == "shard" and values.get("schema") is not None:
            self._locate_schema(values, reads)
        settings: Any = section.settings.gather({"out": "-"} | values, verb)
        if section.check:
            section.check(settings)
        # Only stated settings count, so that a release with a new setting does not make old results look stale.
        # Paths are left out, because `RunState` hashes the files' content instead.
        stated = sorted(settings.model_fields_set - _INCIDENTAL)
        description = repr([(key, "" if key in references | files else getattr(settings, key)) for key in stated])
        if "out" in values and not self.sweep:
            out = Location(self.source.path(settings.out))
        else:
            out = self._place(name, description + repr([reads.files, reads.saved]), reads.steps)
        self.steps.append(Step(verb, out, settings.model_copy(update={"out": out.uri}), description, reads))
        return self.steps[-1]

    def _locate(self, key: str, values: dict[str, Any], reads: Dependencies) -> bool:
        """Make the paths of the input `key` absolute, and return whether that input is given by paths at all."""
        if key == "prevalence" and as_number(values[key]) is not None:
            return False
        given = values[key].split(",") if key == "hold_out" and isinstance(values[key], str) else values[key]
        paths = [given] if isinstance(given, str) else given
        if not isinstance(paths, list) or not all(isinstance(path, str) for path in paths):
            return False
        located = [self.source.path(path) for path in paths]
        values[key] = located[0] if isinstance(given, str) else list(map(Location.of, located))
        if key != "root":
            reads.files += located
        return True

    def _locate_schema(self, values: dict[str, Any], reads: Dependencies) -> None:
        """Make the paths of a schema absolute, and add its file and its tables to the step's input files."""
        if isinstance(values["schema"], str):
            values["schema"] = self.source.path(values["schema"])
            reads.files.append(values["schema"])
        else:
            values["schema"] = with_paths(values["schema"], self.source.path)
        reads.files += read_schema(values["schema"], checks_links=False).paths

    def _link(self, verb: str, key: str, values: dict[str, Any], reads: Dependencies) -> None:
        """Resolve a setting such as "model" to an earlier step of this job, or to the saved result that it names."""
        made = [step for step in self.steps if step.verb == _REFERENCES[key]]
        if key in values:
            if values[key] is None:
                return
            wanted = values[key] if isinstance(values[key], list) else [values[key]]
        elif made and (verb, key) not in (("predict", "store"), ("serve", "store"), ("shard", "like")):
            wanted = made if key == "stores" else made[:1]
        else:
            return
        paths = []
        for one in wanted:
            if _REFERENCES[key] == "shard" and not isinstance(one, Step):
                one = self.stores.get(str(one), one)
            if isinstance(one, Step):
                reads.steps.append(one)
                paths.append(one.out.uri)
            else:
                paths.append(self.source.path(str(one)))
                reads.saved.append((_REFERENCES[key], paths[-1]))
        values[key] = paths if key == "stores" else next(iter(paths), None)

    def _add_experiment(self, values: dict[str, Any]) -> None:
        name = str(values.pop("name", ""))
        values.pop("placement", None)
        common = {key: values.pop(key) for key in SHARED if key in values}
        own = EXPERIMENTS[name].parse(values, "experiment")
        stores = {key: step.out.uri for key, step in self.stores.items()}
        outputs = {step.verb: step.out.uri for step in self.steps if step.verb != "shard"}
        given = common | {"name": name, "own": own, "stores": stores, "outputs": outputs}
        settings = ExperimentSettings.parse(given, "experiment")
        description = repr([name, own.model_dump(mode="json"), settings.seed, list(stores)])
        out = self._place(SECTIONS["experiment"].output, description, self.steps)
        self.steps.append(Step("experiment", out, settings, description, Dependencies(list(self.steps))))
