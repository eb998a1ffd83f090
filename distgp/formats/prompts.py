"""The JSON records of saved prompts and of meta-learned starts."""

import re
import statistics
from collections.abc import Sequence
from enum import IntEnum
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, ConfigDict, Field, model_validator

from distgp.config import Config
from distgp.formats.manifest import FeatureSpace, Label, Level
from distgp.formats.records import StoreReference, with_added_options
from distgp.io.document import Document, Fingerprint

STATE = "state.safetensors"
#: The files, in a folder of prompts, of the hidden edges and of the hashes that identify its items in a new export.
HIDDEN = "hidden.safetensors"
IDENTITIES = "identities.safetensors"
#: For each method, the options that were added after format version 1, with the values that older prompts imply.
ADDED_TUNING_OPTIONS: dict[str, dict[str, Any]] = {
    "all-in-one": {"neutral_start": False, "normalise": False, "prototypes": False},
    "gft": {"normalise": False, "prototype_start": False},
    "graphprompt": {"normalise": False},
    "linear": {"normalise": False},
}
#: The method of `tune --links`, and the tuner that reads the `auto` prompts of format version 1.
LINKS = "links"
FIRST_AUTO = "auto-1"
FUNCTIONS = ("count", "sum", "mean", "min", "max")


class TaskType(IntEnum):
    """What a task predicts. Only tasks of one type are fitted or predicted together, and chunks follow this order."""

    CLASSIFICATION = 0
    REGRESSION = 1
    #: The user has given only positives, and all other items are ranked by their similarity to those.
    RANKING = 2

    @staticmethod
    def of(classes: Sequence[Label] | None) -> "TaskType":
        """Return the type of a task with these classes. A regression has None, and a ranking has one class."""
        if classes is None:
            return TaskType.REGRESSION
        return TaskType.RANKING if len(classes) == 1 else TaskType.CLASSIFICATION


class Measure(Config):
    """What a question computes from each item's rows in a window of time, as the user writes it."""

    #: Exactly one of these names a table, or a table's column such as "orders.amount".
    count: str | None = None
    sum: str | None = None
    mean: str | None = None
    min: str | None = None
    max: str | None = None
    #: The length of the window before the time, or after it. Without either, the window is the whole past.
    last: Annotated[str | None, Field(coerce_numbers_to_str=True)] = None
    next: Annotated[str | None, Field(coerce_numbers_to_str=True)] = None
    #: The link column to follow, if several lead from those rows to the items.
    via: str | None = None
    #: The comparisons that must all hold. Without any, the result is a number, whose logarithm `log` takes.
    above: float | None = None
    below: float | None = None
    equals: float | None = None
    log: bool = False

    @model_validator(mode="after")
    def _check(self) -> Self:
        if sum(getattr(self, name) is not None for name in FUNCTIONS) != 1:
            raise ValueError(f"it needs exactly one of {', '.join(FUNCTIONS)}")
        if self.log and self.is_comparison:
            raise ValueError('"log" is for a number, and not for a comparison')
        return self

    @property
    def function(self) -> str:
        return next(name for name in FUNCTIONS if getattr(self, name) is not None)

    @property
    def rows(self) -> str:
        return getattr(self, self.function)

    @property
    def is_comparison(self) -> bool:
        return (self.above, self.below, self.equals) != (None, None, None)


class Asked(Config):
    """The items that a question is about: those of one table or node type that meet all its conditions."""

    table: Annotated[str, Field(alias="for", coerce_numbers_to_str=True)]
    where: Annotated[tuple[Measure, ...], BeforeValidator(lambda one: [one] if isinstance(one, dict) else one)] = ()
    model_config = ConfigDict(serialize_by_alias=True)


class ColumnWeight(Config):
    """How much a task relies on one of the user's columns."""

    table: str
    column: str
    #: Its share of the effects that all columns have on the answers.
    weight: float
    #: How well it orders the labels by itself, from 0 to 1, and whether that suggests that it gives them away.
    alone: float
    suspicious: bool


class TaskRecord(Config):
    """What is saved about one tuned task, apart from its tensors."""

    name: Label
    #: The classes, or None for a regression. A ranking has one class.
    classes: list[Label] | None
    #: The number of training items.
    labelled: int
    #: What the tuner chose or observed.
    notes: dict[str, Any] = Field(default_factory=dict)
    #: The metrics by name, also as `floor_*` and `baseline_*`. Those of a constant answer are `majority` or `mean_*`.
    scores: dict[str, float] = Field(default_factory=dict)
    #: Test counts by true class (rows) and predicted class.
    confusion: list[list[int]] | None = None
    #: For each tenth of the predicted probability: the number of test items, the sum of their probabilities, and the
    #: number that were correct. The probability is that of the positive class, or else of the predicted class.
    calibration: list[tuple[int, float, int]] | None = None
    #: Whether the labels show that the task beats chance, and by how many standard deviations. Version 1 has neither.
    reliable: bool | None = None
    deviations: float | None = None
    #: The share of the positive class that the task's probabilities assume.
    prevalence: float | None = None
    #: The slope and the shift that are applied to the tuner's log odds of class 1.
    correction: tuple[float, float] | None = None
    #: In linked tables, the name of the table that the task is about.
    kind: str | None = None
    #: The name of the population that the user has listed. Its items are in populations/NAME.safetensors.
    population: Fingerprint | None = None
    #: For a timed task without a listed population, how long its items may be idle, as `idle_limits` gives it.
    idle_limits: list[float] | None = None
    #: For the task of a question, which items it is about.
    question: Asked | None = None
    #: Whether the task beats chance without the views that hold only on its own store, or None if that is unknown.
    portable: bool | None = None
    #: In a typed or timed graph, the user's columns, with the most important one first.
    importance: list[ColumnWeight] = Field(default_factory=list)
    #: Why this task has no prompt.
    error: str | None = None

    @property
    def type(self) -> TaskType:
        return TaskType.of(self.classes)


class GivenRecord(Config):
    """What `tune --update` needs to know about a task from a labels table, apart from its rows. See `GivenLabels`."""

    classes: list[Label] | None
    group: str | None = None
    #: The positive class and its share, if the user gave a prevalence.
    prevalence: tuple[Label, float] | None = None
    descriptions: dict[str, str] = Field(default_factory=dict)


class ChunkRecord(Document):
    """The record of one chunk of tasks, in chunks/N/. `tuning/prompt_set.py` describes the files beside it."""

    KIND: ClassVar[str] = "chunk"
    FILE: ClassVar[str] = "chunk.json"
    VERSION: ClassVar[int] = 3

    tasks: list[TaskRecord]
    #: One record for each task, or none if the tasks did not come from a table.
    given: list[GivenRecord] = Field(default_factory=list)
    #: Whether a resumed run may keep this chunk. The prompts of an earlier release may have another form.
    is_resumable: bool = Field(True, exclude=True)

    @classmethod
    def migrated(cls, content: dict[str, Any], version: int) -> dict[str, Any]:
        return content | {"is_resumable": version == cls.VERSION}


class Spread(Config):
    """The mean and the standard deviation of a metric over tasks."""

    mean: float
    std: float

    @staticmethod
    def of(values: Sequence[float]) -> "Spread":
        return Spread(mean=statistics.fmean(values), std=statistics.pstdev(values))


class LabelReading(Config):
    """The flags with which a labels table was tuned on, which `tune --update` repeats."""

    regression: bool | None = None
    multi_label: bool | None = None
    #: The prevalence, if one was given for all tasks.
    prevalence: float | None = None
    start: Fingerprint | None = None
    #: The name of the population, if one was given for all tasks.
    population: Fingerprint | None = None


class GivenModel(Config):
    """The model that the user gave to `tune`, if the prompts hold one that was pretrained again in its place."""

    fingerprint: Fingerprint
    #: A hash of the encoder's weights alone, which stays the same when the model gains a feature map.
    encoder: Fingerprint
    until: int | None = None


class PromptsRecord(Document):
    """The record of a folder of prompts.

    Beside it lie chunks/, scores.parquet, a copy of the model in model/, and the tasks' shared state in
    state.safetensors.
    """

    KIND: ClassVar[str] = "prompts"
    FILE: ClassVar[str] = "prompts.json"
    VERSION: ClassVar[int] = 3

    method: str
    options: dict[str, Any]
    level: Level
    #: For link tasks, whether they were learned from the store's own "edges", or drawn from its "held-out" edges.
    links: Literal["edges", "held-out"] | None = None
    #: Whether the labels had times. Under `--links`, it says whether the store has times.
    timed: bool = False
    #: Whether timed pairs are read just before their times, because they were labelled at the times of their own links.
    reads_before: bool = False
    given_model: GivenModel | None = None
    seed: int
    store: StoreReference
    features: FeatureSpace
    tasks: int
    failed: int
    chunks: int
    #: The mean and spread of each metric over the scored tasks.
    summary: dict[str, Spread] = Field(default_factory=dict)
    #: Whether the tasks are so alike that those means say something. A sweep compares them in any case.
    are_related: bool = True
    notes: list[str] = Field(default_factory=list)
    seconds: float = 0.0
    #: How the labels table was read. It is None if there was no table, and in format version 1.
    reading: LabelReading | None = None
    #: Whether the chunks say which items each task has learned from. Those of version 1 do not.
    keeps_labels: bool = Field(True, exclude=True)

    @property
    def tuner(self) -> str:
        """The name of the tuner that predicts with these prompts."""
        return FIRST_AUTO if self.method == "auto" and not self.keeps_labels else self.method

    @classmethod
    def migrated(cls, content: dict[str, Any], version: int) -> dict[str, Any]:
        method = LINKS if content.get("links") == "edges" else content.get("method")
        return with_added_options(content, ADDED_TUNING_OPTIONS) | {"method": method, "keeps_labels": version > 1}

    def file_named(self, name: str) -> str | None:
        """Return the listed file of this name, if there is one. An update that replaces it puts a number in front."""
        return next((listed for listed in self.files if listed.endswith(name)), None)

    @property
    def chunk_numbers(self) -> list[int]:
        """The numbers of the chunks, in order. An update writes a changed chunk under a number that was never used."""
        return [int(found[1]) for name in self.files if (found := re.fullmatch(r"chunks/(\d+)/chunk\.json", name))]


class StartRecord(Document):
    """A meta-learned starting point for tuning. Beside it, start.safetensors holds its tensors."""

    KIND: ClassVar[str] = "start"
    FILE: ClassVar[str] = "start.json"
    VERSION: ClassVar[int] = 2

    method: str
    options: dict[str, Any]
    #: The fingerprint of the model that it was learned on.
    model: Fingerprint
    #: For the method auto, the level of the earlier tasks and the features of their store.
    level: Level | None = None
    features: FeatureSpace | None = None
    schedule: dict[str, Any] = Field(default_factory=dict)
    summary: dict[str, Spread] = Field(default_factory=dict)

    @classmethod
    def migrated(cls, content: dict[str, Any], version: int) -> dict[str, Any]:
        return with_added_options(content, ADDED_TUNING_OPTIONS)
