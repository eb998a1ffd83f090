"""The JSON records of saved prompts and of meta-learned starts."""

import re
import statistics
from collections.abc import Sequence
from typing import Any, ClassVar, Literal

from pydantic import Field

from distgp.config import Config
from distgp.formats.manifest import FeatureSpace, Label, Level
from distgp.formats.records import StoreReference, with_added_options
from distgp.io.document import Document, Fingerprint

STATE = "state.safetensors"
#: In a folder of prompts: the edges that its tasks do not see, and what its items are recognised by in a new export.
HIDDEN = "hidden.safetensors"
IDENTITIES = "identities.safetensors"
#: By method: the options that were added after format version 1, with the values that prompts without them had.
ADDED_TUNING_OPTIONS: dict[str, dict[str, Any]] = {
    "all-in-one": {"neutral_start": False, "normalise": False, "prototypes": False},
    "gft": {"normalise": False, "prototype_start": False},
    "graphprompt": {"normalise": False},
    "linear": {"normalise": False},
}


class TaskRecord(Config):
    name: Label
    #: None for regression. A ranking has one.
    classes: list[Label] | None
    #: The number of training items.
    labelled: int
    #: What the tuner chose or observed.
    notes: dict[str, Any] = Field(default_factory=dict)
    #: Each metric, also as `floor_*` and `baseline_*`; and those of the constant answer as `majority` or `mean_*`.
    scores: dict[str, float] = Field(default_factory=dict)
    #: Test counts by true class (rows) and predicted class.
    confusion: list[list[int]] | None = None
    #: Test counts by tenths of the stated probability: the items, the sum of their probabilities, and those for which
    #: it came true. It is that of the class that the task looks for, or else of the predicted one.
    calibration: list[tuple[int, float, int]] | None = None
    #: Whether its labels show that it beats chance, and by how many standard deviations. Version 1 has neither.
    reliable: bool | None = None
    deviations: float | None = None
    #: The share of the positive class that its probabilities rest on.
    prevalence: float | None = None
    #: A factor on the tuner's log odds of class 1, and what is then added to them.
    correction: tuple[float, float] | None = None
    #: In a typed graph: the kind of node that it is about.
    kind: str | None = None
    #: The name of the items that the user gave as its population; they are in populations/NAME.safetensors.
    population: Fingerprint | None = None
    #: For a timed task without those: how long its items may be idle, as `idle_limits` gives it.
    idle_limits: list[float] | None = None
    #: Whether it beats chance without the views that belong to its own store. None where that is not known.
    portable: bool | None = None
    #: Why this task has no prompt.
    error: str | None = None

    @property
    def is_ranking(self) -> bool:
        return self.classes is not None and len(self.classes) == 1

    @property
    def form(self) -> Literal["values", "ranking", "classes"]:
        """Only tasks of one form are fitted or predicted together."""
        if self.classes is None:
            return "values"
        return "ranking" if self.is_ranking else "classes"


class GivenRecord(Config):
    """What `tune --update` needs of a task from a labels table, beside its rows. See `GivenLabels`."""

    classes: list[Label] | None
    group: str | None = None
    #: If the user gave one: the positive class, and its share.
    prevalence: tuple[Label, float] | None = None


class ChunkRecord(Document):
    """In chunks/N/. Beside it lie the tasks' prompts and, from version 2, their labels; see `tuning/chunk_files.py`."""

    KIND: ClassVar[str] = "chunk"
    FILE: ClassVar[str] = "chunk.json"
    VERSION: ClassVar[int] = 3

    tasks: list[TaskRecord]
    #: One for each task, or none.
    given: list[GivenRecord] = Field(default_factory=list)


class Spread(Config):
    mean: float
    std: float

    @staticmethod
    def of(values: Sequence[float]) -> "Spread":
        return Spread(mean=statistics.fmean(values), std=statistics.pstdev(values))


class LabelReading(Config):
    """The flags with which a labels table was tuned on, which `tune --update` repeats."""

    regression: bool | None = None
    multi_label: bool | None = None
    #: If one was given for all tasks.
    prevalence: float | None = None
    start: Fingerprint | None = None
    #: The name of the population, if one was given for all tasks.
    population: Fingerprint | None = None


class GivenModel(Config):
    """The model that the user gave to `tune`, where the prompts hold one that was pretrained again in its place."""

    fingerprint: Fingerprint
    #: A hash of the encoder's weights alone, which stays the same when the model gains a feature map.
    encoder: Fingerprint
    until: int | None = None


class PromptsRecord(Document):
    """Beside it: model/, a copy of the model; state.safetensors, what all tasks share; chunks/; scores.parquet."""

    KIND: ClassVar[str] = "prompts"
    FILE: ClassVar[str] = "prompts.json"
    VERSION: ClassVar[int] = 3

    method: str
    options: dict[str, Any]
    level: Level
    #: For link tasks: whether they were learned from the store's own "edges", or drawn from its "held-out" ones.
    links: Literal["edges", "held-out"] | None = None
    #: Whether its labels had times; or under `--links`, its store.
    timed: bool = False
    #: Whether timed pairs are read just before their times, because they were labelled at those of their own links.
    reads_before: bool = False
    given_model: GivenModel | None = None
    seed: int
    store: StoreReference
    features: FeatureSpace
    tasks: int
    failed: int
    chunks: int
    #: Over the scored tasks.
    summary: dict[str, Spread] = Field(default_factory=dict)
    notes: list[str] = Field(default_factory=list)
    seconds: float = 0.0
    #: None unless the labels came from a table, and in version 1.
    reading: LabelReading | None = None

    @classmethod
    def migrated(cls, content: dict[str, Any], version: int) -> dict[str, Any]:
        return with_added_options(content, ADDED_TUNING_OPTIONS)

    def file_named(self, name: str) -> str | None:
        """Return the listed file of this name, if there is one. An update that replaces it puts a number in front."""
        return next((listed for listed in self.files if listed.endswith(name)), None)

    @property
    def chunk_numbers(self) -> list[int]:
        """In order. An update writes a chunk anew, under a number that none has had."""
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
    #: For auto: the level of the earlier tasks, and the features of their store.
    level: Level | None = None
    features: FeatureSpace | None = None
    schedule: dict[str, Any] = Field(default_factory=dict)
    summary: dict[str, Spread] = Field(default_factory=dict)

    @classmethod
    def migrated(cls, content: dict[str, Any], version: int) -> dict[str, Any]:
        return with_added_options(content, ADDED_TUNING_OPTIONS)
