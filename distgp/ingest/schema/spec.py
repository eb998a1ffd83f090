"""Check a user's schema, open its tables, and find the columns that it names."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Annotated, Any, Literal

import pyarrow as pa
import pyarrow.compute as pc
from pydantic import BeforeValidator, Field, TypeAdapter, model_validator

from distgp.config import Config, did_you_mean
from distgp.errors import InputError
from distgp.formats.manifest import Manifest, TableReading
from distgp.ingest.inputs import InputTable, open_input
from distgp.ingest.roles import Roles
from distgp.io.location import Location
from distgp.io.yaml_file import read_yaml
from distgp.settings import Column, Columns, DeclaredType, TableSettings, TableSource
from distgp.tables import names
from distgp.tables.delimited import Hints
from distgp.tables.hashing import read_keys
from distgp.tables.reader import unclear_header
from distgp.tables.table import as_written

#: Edge types are numbered in 16 bits.
MAX_TABLES, MAX_RELATIONS = 1000, 10_000
_ROLES = ("text", "label", "ignore")
#: One column, or several that are joined by commas.
Key = Annotated[
    Column, BeforeValidator(lambda value: ",".join(map(str, value)) if isinstance(value, list | tuple) else value)
]


class TableSpec(Config):
    """What a schema says about one table."""

    #: A path, a glob or a list of those. In Python it may also be a table.
    path: TableSource
    key: Key | None = None
    time: Column | None = None
    #: For each link column, the table whose keys it holds.
    links: dict[Key, Column] = Field(default_factory=dict)
    text: Columns = Field(default_factory=list)
    label: Columns = Field(default_factory=list)
    ignore: Annotated[Columns, BeforeValidator(lambda value: value or [])] = Field(default_factory=list)
    #: Types that overrule the guesses. A date is a feature only if it is declared here.
    types: dict[Column, DeclaredType] = Field(default_factory=dict)
    #: Whether the rows are only the distinct values of `key` in the files, which belong to other tables.
    distinct: bool = Field(False, exclude_if=lambda distinct: not distinct)
    #: Whether this table's links to missing rows are dropped, whatever `--unknown` says.
    unknown: Literal["skip"] | None = Field(None, exclude_if=lambda value: value is None)

    @model_validator(mode="before")
    @classmethod
    def _roles_among_types(cls, values: dict[str, Any]) -> dict[str, Any]:
        """Move the columns whose type is given as text, label or ignore into the lists of those names."""
        if not isinstance(types := values.get("types"), Mapping):
            return values
        values = values | {"types": {name: one for name, one in types.items() if one not in _ROLES}}
        for role in _ROLES:
            if columns := [name for name, one in types.items() if one == role]:
                values[role] = TypeAdapter(Columns).validate_python(values.get(role) or []) + columns
        return values

    @property
    def structural_columns(self) -> list[str]:
        """The columns of the key, the time and the links. A name with commas counts both whole and in its parts."""
        given = [*filter(None, (self.key, self.time)), *self.links]
        return list(dict.fromkeys([*given, *(part.strip() for name in given for part in name.split(","))]))

    @property
    def named_columns(self) -> list[str]:
        return [*self.structural_columns, *self.text, *self.label, *self.ignore]


@dataclass(frozen=True)
class Schema:
    """A checked schema."""

    #: What messages call the schema.
    name: str
    tables: dict[str, TableSpec]

    @property
    def paths(self) -> list[str]:
        given = [spec.path if isinstance(spec.path, list) else [spec.path] for spec in self.tables.values()]
        return [path for paths in given for path in paths if isinstance(path, str)]


def with_paths(content: Any, locate: Callable[[str], str]) -> Any:
    """Return a schema's content with `locate` applied to its tables' paths. Malformed content stays as it is."""

    def located(path: Any) -> Any:
        if isinstance(path, list):
            return list(map(located, path))
        return locate(path) if isinstance(path, str) else path

    if not (isinstance(content, Mapping) and isinstance(content.get("tables"), Mapping)):
        return content
    tables = {}
    for name, table in content["tables"].items():
        values = dict(table) if isinstance(table, Mapping) else {"path": table}
        tables[name] = {key: located(value) if key == "path" else value for key, value in values.items()}
    return {**content, "tables": tables}


def read_schema(
    source: Any, like: Manifest | None = None, checks_links: bool = True, may_lack_tables: bool = False
) -> Schema:
    """Read and check a schema, without opening its tables.

    Args:
        source: A YAML file, whose paths are relative to it, or a mapping.
        like: An earlier store's manifest, which supplies the keys, times and links.
        checks_links: Whether to check that every link leads to a table with a key.
        may_lack_tables: Whether some of the earlier store's tables may be absent, as in an append.
    """
    lines: dict[tuple[str, ...], int] = {}
    if isinstance(source, str | Location):
        file = read_yaml(str(source), "schema", "tables")
        name = str(file.file)
        content = with_paths(file.content, file.path)
        lines = file.lines
    else:
        name = "the schema"
        content = with_paths(source, str)
    listed = content.get("tables") if isinstance(content, Mapping) else None
    if not (isinstance(listed, Mapping) and listed and len(content) == 1):
        raise InputError(f'{name}: must have the one section "tables", as in "tables: {{users: {{path: users.csv}}}}".')

    def place(table: str) -> str:
        line = f" line {lines['tables', table]}" if ("tables", table) in lines else ""
        return f'{name}{line}, table "{table}"'

    tables = {str(table): TableSpec.parse(values, place(table)) for table, values in listed.items()}
    if like:
        tables = _like(name, tables, like, place, may_lack_tables)
    if len(tables) > MAX_TABLES or sum(len(spec.links) for spec in tables.values()) > MAX_RELATIONS:
        raise InputError(f"{name}: has more than the limit of {MAX_TABLES:,} tables or {MAX_RELATIONS:,} links.")
    for table, spec in tables.items() if checks_links and not like else ():
        links = (_checked_link(place(table), column, target, tables) for column, target in spec.links.items())
        tables[table] = spec.model_copy(update={"links": dict(links)})
    return Schema(name, tables)


def _checked_link(place: str, column: str, target: str, tables: Mapping[str, TableSpec]) -> tuple[str, str]:
    """Return a link's columns in the order of its target's key, and that table. The target may be "users.id"."""
    target, _, named = (target, "", "") if target in tables or "." not in target else target.rpartition(".")
    link = f'{place}: column "{column}" links to table "{target}"'
    if target not in tables:
        raise InputError(f"{link}, which the schema lacks. {did_you_mean(target, tables)}")
    if (key := tables[target].key) is None:
        raise InputError(f'{link}, which has no key. Name its column of ids, as in "key: id".')
    own, theirs = ([part.strip() for part in name.split(",")] for name in (column, key))
    if named not in ("", key) or len(theirs) != len(own):
        raise InputError(f'{link}, whose key is "{key}". A link leads to a whole key, so change one of the two.')
    return key if sorted(own) == sorted(theirs) else column, target


def _like(
    name: str, tables: dict[str, TableSpec], like: Manifest, place: Callable[[str], str], may_lack_tables: bool
) -> dict[str, TableSpec]:
    """Complete the tables from the earlier store, and put them in its order. The schema need only give paths."""
    earlier = [table.name for table in like.tables]
    if set(tables) - set(earlier) or (len(tables) < len(earlier) and not may_lack_tables):
        theirs = f"has {', '.join(earlier)}" if earlier else "was not made from a schema"
        raise InputError(f"{name}: has the tables {', '.join(tables)}, but the earlier store {theirs}.")
    completed = {}
    for node_type, table in enumerate(like.tables):
        if table.name not in tables:
            continue
        links = {relation.name: earlier[relation.target] for relation in like.relations if relation.source == node_type}
        saved: dict[str, Any] = {"key": table.key, "time": table.time, "links": links}
        saved["unknown"] = "skip" if like.reading.tables.get(table.name, TableReading()).skips_unknown else None
        given = {setting: getattr(tables[table.name], setting) or saved[setting] for setting in saved}
        if bool(given["time"]) != bool(table.time) or sorted(given["links"].values()) != sorted(links.values()):
            raise InputError(
                f"{place(table.name)}: has another time or other links than in the earlier store. Leave them out."
            )
        completed[table.name] = tables[table.name].model_copy(update=given)
    return completed


@dataclass(frozen=True)
class OpenedTable:
    """One of a schema's tables, of which the first chunk has been read."""

    name: str
    input: InputTable
    #: The schema's entry, with each column's name as the table spells it.
    spec: TableSpec
    #: The columns that may become features. Under `--like`, those of the earlier store, in its order.
    others: list[str]

    @property
    def roles(self) -> Roles:
        """The columns that are copied into the scratch space."""
        own = [name for name in self.spec.structural_columns if name in self.input.head.data.column_names]
        columns = {"time": self.spec.time} if self.spec.time else {}
        features = list(dict.fromkeys([*own, *self.others]))
        return Roles(columns, labels=self.spec.label, features=features, skips_unknown=bool(self.spec.unknown))


def _open_with_header(name: str, spec: TableSpec, settings: TableSettings, earlier: TableReading) -> InputTable:
    """Open one of a schema's tables. If the schema names any of its columns, it must have a header."""
    named = [*spec.named_columns, *spec.types, *earlier.columns]
    words = tuple(column for column in named if not column.isdecimal() and not names.is_unnamed(column))
    header = settings.header if isinstance(settings.header, bool) else None
    needed = tuple(spec.structural_columns)
    hints = Hints(bool(words) or header, settings.encoding, settings.separator, words, needed, decimal=earlier.decimal)
    if spec.distinct:
        return open_input(_distinct_keys(name, spec, hints), f'"{name}"', hints, may_be_empty=True)
    table = open_input(spec.path, f'"{name}"', hints, may_be_empty=True)
    if table.dialect and table.dialect.doubtful:
        raise unclear_header(table.head)
    return table


def _distinct_keys(name: str, spec: TableSpec, hints: Hints) -> pa.Table:
    """Return the distinct values of a key. Each path is a table of its own, which may spell the key differently."""
    found = []
    for path in spec.path if isinstance(spec.path, list) else [spec.path]:
        table = open_input(path, f'"{name}"', hints, may_be_empty=True)
        column = next(
            (one for one in table.head.data.column_names if names.plain(one) == names.plain(spec.key or "")), None
        )
        if column is None:
            raise InputError(f'"distinct" needs one of the columns of {table.name} as "key".')
        chunks = (chunk for piece in table.pieces for chunk in piece.chunks())
        found += [pc.unique(read_keys(chunk, column)).cast(pa.string()) for chunk in chunks]
    return pa.table({spec.key: as_written(pc.unique(pa.concat_arrays(found)).drop_null())})


def open_table(name: str, spec: TableSpec, settings: TableSettings, like: Manifest | None) -> OpenedTable:
    """Open one of a schema's tables, and match the names and patterns in `spec` to its columns."""
    reading = like.reading.tables.get(name, TableReading()) if like else TableReading()
    try:
        table = _open_with_header(name, spec, settings, reading)
    except InputError as error:
        raise InputError(f'table "{name}": {error}') from None
    columns = table.head.data.column_names

    def find(wanted: str, purpose: str) -> str:
        if wanted in columns:
            return wanted
        if wanted.isdecimal() and 0 < int(wanted) <= len(columns):
            return columns[int(wanted) - 1]
        if alike := [column for column in columns if names.plain(column) == names.plain(wanted)]:
            return alike[0]
        hint = did_you_mean(wanted, columns[:50])
        raise InputError(f'table "{name}": {table.name} has no column "{wanted}" {purpose}. {hint}')

    def find_key(wanted: str, purpose: str) -> str:
        return ",".join(find(part.strip(), purpose) for part in table.head.parts(wanted))

    def find_all(patterns: list[str], purpose: str) -> list[str]:
        matches = ([column for column in columns if fnmatchcase(column, pattern)] for pattern in patterns)
        found = (some or [find(pattern, purpose)] for pattern, some in zip(patterns, matches, strict=True))
        return [column for some in found for column in some]

    spelled = TableSpec(
        path=None,
        key=spec.key and find_key(spec.key, "for its key"),
        time=spec.time and find(spec.time, "for its time"),
        unknown=spec.unknown,
        links={find_key(column, f'to link to "{target}"'): target for column, target in spec.links.items()},
        text=find_all(spec.text, "of text"),
        label=find_all(spec.label, "of labels"),
        ignore=find_all(spec.ignore, "to ignore"),
        types={
            column: declared
            for pattern, declared in spec.types.items()
            for column in find_all([pattern], "to give a type")
        },
    )
    if clashing := [column for column in spelled.types if column in spelled.named_columns]:
        raise InputError(f'table "{name}": the column "{clashing[0]}" has another role. Take it out of "types".')
    if like:
        (earlier,) = (one for one in like.tables if one.name == name)
        stored = {names.plain(column.name): column.type for column in earlier.columns}
        for column, declared in spelled.types.items():
            if stored.get(names.plain(column)) not in (declared, "blank"):
                raise InputError(
                    f'table "{name}": the earlier store has no {declared} column "{column}". Take it out of "types", '
                    "or shard the whole export afresh, without --like or --append."
                )
        labels = [column for column in reading.labels if column in columns]
        spelled = spelled.model_copy(update={"label": spelled.label or labels})
        return OpenedTable(name, table, spelled, [find(one.name, "as in the earlier store") for one in earlier.columns])
    free = [column for column in columns if column not in spelled.named_columns]
    if not spelled.label:
        spelled = spelled.model_copy(update={"label": [column for column in free if names.plain(column) == "label"]})
    return OpenedTable(name, table, spelled, [column for column in free if column not in spelled.label] + spelled.text)
