"""The validated settings of each verb. `api.py` explains every field, as an argument of the verb's function."""

import contextlib
import numbers
import os
import re
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ByteSize,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from distgp.config import Config, with_nested
from distgp.errors import InputError

Device = Literal["auto", "cpu", "cuda"]
Placement = Literal["auto", "local", "sharded", "sharded-features"]
LabelType = Literal["auto", "class", "number"]
#: The types that a user can declare for a column.
DeclaredType = Literal["number", "category", "tags", "date", "vector"]
TableName = Literal[
    "edges", "hold_out", "nodes", "features", "labels", "texts", "graphs", "items", "population", "classes"
]
#: What to do with a feature value that is blank or NaN.
Missing = Literal["error", "mean", "zero"]

#: The seconds for which a worker may be silent. A healthy worker pauses for longer only while it computes.
STALL_TIMEOUT = 120.0
TEXT_MODEL = "sentence-transformers/all-mpnet-base-v2"
MAX_PARTS = 10_000
MAX_TASKS = 1_000_000
#: The widest structure vectors. The cost of their dense algebra grows with the square of the width.
MAX_STRUCTURE = 1024
MIN_MEMORY = 128 * 10**6


def _path_as_text(value: object) -> object:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _as_list(value: object) -> object:
    return value if isinstance(value, list | tuple) or value is None else [value]


def _as_names(value: Any) -> object:
    return _as_list(value.tolist() if hasattr(value, "tolist") else value)


def _split_at_commas(value: object) -> object:
    """Return a list for a single value, or for text such as "a,b,c"."""
    return [word.strip() for word in value.split(",")] if isinstance(value, str) else _as_list(value)


def _as_mapping(value: object) -> object:
    """Return a mapping for text such as "zip=category,genres=tags"."""
    if not isinstance(value, str):
        return value
    if not all("=" in pair for pair in value.split(",")):
        raise ValueError("write each as COLUMN=TYPE, as in zip=category,genres=tags")
    return {name.strip(): word.strip() for name, _, word in (pair.rpartition("=") for pair in value.split(","))}


def _fraction_or_tables(value: Any) -> object:
    """Parse `--hold-out`, which is either a fraction or a list of tables."""
    values = _split_at_commas(value)
    if not isinstance(values, list | tuple):
        return values
    if len(values) == 1 and isinstance(values[0], str | int | float):
        with contextlib.suppress(ValueError):
            value = float(values[0])
    if not isinstance(value, float):
        return [_path_as_text(table) for table in values]
    if not 0 < value < 1:
        raise ValueError("a fraction must lie between 0 and 1")
    return value


def as_number(value: object) -> float | None:
    """Parse a number that is written like 0.05, "0,05" or "5%". Return None for anything else."""
    if not isinstance(value, str | numbers.Real):
        return None
    text = str(value).strip().replace(",", ".")
    with contextlib.suppress(ValueError):
        return float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    return None


def _share_or_table(value: object) -> object:
    """Parse `--prevalence`, which is either a share or a table."""
    share = as_number(value)
    if isinstance(value, bool) or (share is not None and not 0 < share < 1):
        raise ValueError("give a share between 0 and 1, such as 0.05 or 5%, or a table of task and prevalence")
    return _path_as_text(value) if share is None else share


def _name_as_text(value: object) -> object:
    """Return a task's name or a label as text, even if YAML or pandas has read it as a number or a boolean."""
    if isinstance(value, numbers.Real) and not isinstance(value, numbers.Integral) and float(value).is_integer():
        return str(int(float(value)))
    return str(value) if isinstance(value, numbers.Real) or hasattr(value, "dtype") else value


def _known_encoding(name: str) -> str:
    try:
        "a".encode(name)
    except (LookupError, ValueError):
        raise ValueError(f'unknown --encoding "{name}". Try one such as cp1251') from None
    return name


def _separator(value: object) -> object:
    separator = {"tab": "\t", "\\t": "\t", "space": " "}.get(str(value), value)
    if not (isinstance(separator, str) and separator.isascii() and re.fullmatch('[^"\r\n\0]|::', separator)):
        raise ValueError("--separator takes one character, or tab, or space, or ::")
    return separator


CommaSeparated = BeforeValidator(_split_at_commas)
#: A local path or a URI.
PathText = Annotated[str, BeforeValidator(_path_as_text), Field(min_length=1)]
#: A path to a table or, in Python, a pandas or Arrow table.
TableSource = Annotated[Any, BeforeValidator(_path_as_text)]
#: A column's name, or its number from 1.
Column = Annotated[str, BeforeValidator(lambda value: str(value) if isinstance(value, int) else value)]
Columns = Annotated[list[Column], CommaSeparated]
#: A task's name or a label.
Name = Annotated[str, BeforeValidator(_name_as_text)]
#: A date, a Unix time or a plain number. It stays text until the form of the store's own times is known.
Time = Annotated[str, BeforeValidator(lambda value: value if value is None else str(value))]
Names = Annotated[list[Name], BeforeValidator(_as_names), Field(min_length=1)]
#: Restores the word "off", which YAML reads as false.
_FalseAsOff = BeforeValidator(lambda value: "off" if value is False else value)
SvdWidth = Annotated[PositiveInt | Literal["auto", "off"], _FalseAsOff]
StructureWidth = Annotated[Annotated[PositiveInt, Field(le=MAX_STRUCTURE)] | Literal["off"], _FalseAsOff]


class VerbSettings(Config):
    """The base class of every verb's settings."""

    #: The fields that name input files. A job file gives them relative to itself, and redoes a stage if they change.
    INPUTS: ClassVar[tuple[str, ...]] = ()

    @classmethod
    def gather(cls, values: Mapping[str, Any], place: str) -> Self:
        """Validate a user's values, including those under "set". Keys that are no fields go to `options`."""
        further = values.get("set") or {}
        if not isinstance(further, Mapping):
            raise InputError(f'{place}: "set" takes a mapping of keys to values.')
        given = {str(key).replace("-", "_"): value for key, value in {**values, **further}.items() if key != "set"}
        if "options" in cls.model_fields:
            others = {key: given.pop(key) for key in list(given) if key not in cls.model_fields or key == "options"}
            given["options"] = cls._as_options(others)
        return cls.parse(given, place)

    @classmethod
    def _as_options(cls, values: dict[str, Any]) -> dict[str, Any]:
        """Return a method's options, with dotted keys turned into nested mappings.

        A key under "options" belongs to the method even if the verb has a setting of the same name.
        """
        nested: dict[str, Any] = {}
        for path, value in values.items():
            nested = with_nested(nested, path, value)
        explicit = nested.pop("options") if isinstance(nested.get("options"), Mapping) else {}
        return nested | explicit


class StageSettings(VerbSettings):
    workers: PositiveInt | Literal["auto"] = "auto"
    address: str | None = None
    device: Device = "auto"
    stall_timeout: float = Field(STALL_TIMEOUT, ge=1)
    seed: int = Field(0, ge=0, lt=2**63)
    overwrite: bool = False


class GraphSettings(StageSettings):
    """The settings of the verbs that compute on a store."""

    placement: Placement = "auto"


class TableSettings(Config):
    """How to read text tables whose format cannot be detected."""

    #: Whether all tables have a header, or the names of those that have one.
    header: bool | Annotated[list[TableName], CommaSeparated] | None = None
    encoding: Annotated[str, AfterValidator(_known_encoding)] | None = None
    separator: Annotated[str, BeforeValidator(_separator)] | None = None


class InputSettings(TableSettings):
    """What `shard` reads, and how. The inputs may be large objects, so these settings are never sent to workers."""

    edges: TableSource = None
    nodes: TableSource = None
    graphs: TableSource = None
    dataset: TableSource = None
    #: Users call this "schema", which pydantic reserves as an attribute name.
    tables: TableSource = Field(None, alias="schema")
    like: PathText | None = None
    root: PathText | None = None
    features: TableSource = None
    labels: TableSource = None
    texts: TableSource = None
    hold_out: Annotated[Any, BeforeValidator(_fraction_or_tables)] = None
    directed: bool | None = None
    kinds: Annotated[list[str], CommaSeparated, Field(min_length=2, max_length=2)] | None = None
    src: Column | None = None
    dst: Column | None = None
    id: Column | None = None
    graph: Column | None = None
    weight: Column | None = None
    time: Column | None = None
    hold_out_after: Time | None = None
    time_range: Annotated[list[Time], CommaSeparated, Field(min_length=2, max_length=2)] | None = None
    text: Column | None = None
    smiles: Column | None = None
    label: Columns | None = None
    feature_columns: Columns | None = None
    ignore: Columns | None = None
    types: Annotated[dict[Column, DeclaredType], BeforeValidator(_as_mapping)] | None = None
    label_type: LabelType = "auto"
    missing: Missing = "error"
    unknown: Literal["error", "skip", "add"] = "error"
    text_model: str = TEXT_MODEL


class ShardSettings(InputSettings, StageSettings):
    TABLES: ClassVar[tuple[str, ...]] = ("edges", "nodes", "graphs", "features", "labels", "texts")
    INPUTS = (*TABLES, "hold_out", "root")

    out: PathText
    parts: int | None = Field(None, ge=1, le=MAX_PARTS)
    partitioner: Literal["stream", "metis"] = "stream"
    memory: ByteSize = Field("2GB", validate_default=True)  # type: ignore[assignment]
    dtype: Literal["float32", "float16"] = "float32"
    append: bool = False
    overlap: Literal["add", "replace"] | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        tables = [name for name in self.TABLES if getattr(self, name) is not None]
        for name in ("like", "overwrite", "hold_out", "hold_out_after") if self.append else ():
            if getattr(self, name):
                raise ValueError(f"--append and --{name.replace('_', '-')} cannot be combined. Give one of them")
        if self.dataset is not None and tables:
            raise ValueError(f"--dataset and --{tables[0]} cannot be combined. Give one of them")
        if self.tables is not None and (self.dataset is not None or tables):
            raise ValueError(f"--schema and --{(tables or ['dataset'])[0]} cannot be combined. Give one of them")
        if all(given is None for given in (self.dataset, self.edges, self.graphs, self.tables)) and not (
            self.append and tables
        ):
            raise ValueError(
                "give the graph as --edges FILE or --dataset NAME, linked tables as --schema FILE, or SMILES as "
                "--graphs FILE"
            )
        if self.root is not None and self.dataset is None:
            raise ValueError("--root goes with --dataset. Give tables by their own paths")
        if self.memory < MIN_MEMORY:
            raise ValueError("--memory must be at least 128MB. Write it with a unit, such as 2GB")
        if self.kinds and self.kinds[0] == self.kinds[1]:
            raise ValueError("--kinds needs two different names, such as user,movie")
        return self


class SchemaSettings(VerbSettings, TableSettings):
    paths: Annotated[list[PathText], BeforeValidator(_as_list)] = Field(min_length=1)
    out: PathText
    overwrite: bool = False


class MethodSettings(GraphSettings):
    """The settings of the verbs that run a method: `pretrain`, `meta` and `tune`."""

    out: PathText
    method: str = "auto"
    preset: str | None = None
    options: dict[str, Any] = Field(default_factory=dict)

    @classmethod
    def names(cls) -> set[str]:
        """Return the names of the verb's own settings, which are suggested in place of a mistyped option."""
        return cls.model_fields.keys() - {"options"}


class PretrainSettings(MethodSettings):
    stores: Annotated[list[PathText], BeforeValidator(_as_list)] = Field(min_length=1)
    encoder: str | None = None
    hidden: PositiveInt | None = None
    fanout: Annotated[list[int] | None, CommaSeparated] = None
    svd: SvdWidth | None = None
    batch_size: PositiveInt | None = None
    steps: NonNegativeInt | None = None
    weights: Annotated[list[PositiveFloat] | None, CommaSeparated] = None
    until: Time | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.weights and len(self.weights) != len(self.stores):
            raise ValueError(f"there are {len(self.stores)} stores but {len(self.weights)} weights")
        return self


class MetaSettings(MethodSettings, TableSettings):
    INPUTS = ("labels",)

    store: PathText
    model: PathText
    method: str = "all-in-one"
    labels: TableSource = None
    multi_label: bool | None = None
    steps: NonNegativeInt | None = None
    skip_unknown: bool = False


class TuneSettings(MethodSettings, TableSettings):
    INPUTS = ("labels", "classes", "questions", "prevalence", "population")

    store: PathText
    model: PathText | None = None
    start: PathText | None = None
    labels: TableSource = None
    classes: TableSource = None
    questions: TableSource = None
    shots: PositiveInt | None = None
    tasks: int | None = Field(None, gt=0, le=MAX_TASKS)
    level: Literal["node", "edge", "graph"] | None = None
    regression: bool | None = None
    links: bool = False
    multi_label: bool | None = None
    prevalence: Annotated[Any, BeforeValidator(_share_or_table)] = None
    population: TableSource = None
    update: bool = False
    skip_unknown: bool = False


class Question(Config):
    """The settings that decide which rows `predict` gives for each item."""

    task: Names | None = None
    label: Name | None = None
    all_classes: bool = False
    top: PositiveInt | None = None
    explain: bool = False
    skip_unknown: bool = False

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.all_classes and self.label is not None:
            raise ValueError("--label and --all-classes cannot be combined. Give one of them")
        return self


class PredictSettings(GraphSettings, TableSettings, Question):
    INPUTS = ("items",)

    prompts: PathText
    out: PathText | None = None
    store: PathText | None = None
    items: TableSource = None


class SuggestSettings(GraphSettings):
    store: PathText
    model: PathText
    count: PositiveInt
    out: PathText | None = None
    prompts: PathText | None = None
    task: Names | None = None


class EmbedSettings(GraphSettings):
    store: PathText
    model: PathText
    out: PathText | None = None
    level: Literal["node", "graph"] | None = None
    pooling: Literal["sum", "mean"] = "sum"
    representation: bool = False


class RunSettings(GraphSettings):
    """The settings of `run`. Its fields override the job's top-level keys, and its `options` those of sections."""

    job: PathText
    out: PathText | None = None
    options: dict[str, Any] = Field(default_factory=dict)

    @classmethod
    def _as_options(cls, values: dict[str, Any]) -> dict[str, Any]:
        return values  # Dotted keys such as "tune.shots" are applied to the job later.


class ReportSettings(VerbSettings):
    folder: PathText
    out: PathText | None = None
    overwrite: bool = False

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.out and not self.out.lower().endswith((".html", ".htm")):
            raise ValueError(f"the name of --out must end in .html, and {self.out} does not")
        return self


class ServeSettings(VerbSettings):
    prompts: PathText
    store: PathText | None = None
    host: str = Field("127.0.0.1", min_length=1)
    port: int = Field(8000, ge=0, lt=2**16)
    token: str | None = Field(None, repr=False)
    address: str | None = None
    replicas: PositiveInt | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.address is not None and not self.port:
            raise ValueError("Ray Serve cannot choose a free port. Name one with --port")
        return self


class CacheSettings(VerbSettings):
    clear: bool = False
    as_json: bool = Field(False, alias="json")


class InfoSettings(VerbSettings):
    path: PathText
    as_json: bool = Field(False, alias="json")
