"""Open a schema's tables, and find the columns that it names."""

from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from distgp.config import did_you_mean
from distgp.errors import InputError
from distgp.formats.manifest import Manifest
from distgp.ingest.columns.roles import Roles
from distgp.ingest.inputs import InputTable, MemoryTable, Piece
from distgp.ingest.like import saved
from distgp.ingest.schema.spec import TableSpec
from distgp.settings import TableSettings
from distgp.tables import names
from distgp.tables.dialect import Hints
from distgp.tables.reader import arrow_table, name_of, no_rows, paths_of, table_files, unclear_header


@dataclass(frozen=True)
class OpenedTable:
    name: str
    input: InputTable
    #: With each column's name as the table spells it.
    spec: TableSpec
    #: The columns that may become features. Under `--like`, those of the earlier store, in its order.
    others: list[str]

    @property
    def roles(self) -> Roles:
        """What is copied into the scratch space."""
        own = [*filter(None, (self.spec.key, self.spec.time)), *self.spec.links]
        columns = {"time": self.spec.time} if self.spec.time else {}
        return Roles(columns, labels=self.spec.label, features=list(dict.fromkeys([*own, *self.others])))


def _open(name: str, spec: TableSpec, settings: TableSettings) -> InputTable:
    """A table whose columns the schema names has a header."""
    what = f'"{name}"'
    named = [*spec.named_columns, *spec.types]
    words = tuple(column for column in named if not column.isdecimal() and not names.is_unnamed(column))
    header = settings.header if isinstance(settings.header, bool) else None
    needed = (*filter(None, (spec.key, spec.time)), *spec.links)
    hints = Hints(bool(words) or header, settings.encoding, settings.separator, words, needed)
    pieces: Sequence[Piece]
    if paths := paths_of(spec.path):
        pieces = table_files(paths, what, hints)
    else:
        pieces = [MemoryTable(arrow_table(spec.path, what), what)]
    head = None
    for head in (chunk for piece in pieces for chunk in piece.chunks()):
        if len(head.data):
            break
    if head is None:
        raise no_rows(name_of(spec.path, what), what)
    dialect = getattr(pieces[0], "dialect", None)
    if dialect and dialect.doubtful:
        raise unclear_header(head)
    return InputTable(what, name_of(spec.path, what), pieces, head, dialect)


def open_table(name: str, spec: TableSpec, settings: TableSettings, like: Manifest | None) -> OpenedTable:
    try:
        table = _open(name, spec, settings)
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

    def find_all(patterns: list[str], purpose: str) -> list[str]:
        matches = ([column for column in columns if fnmatchcase(column, pattern)] for pattern in patterns)
        found = (some or [find(pattern, purpose)] for pattern, some in zip(patterns, matches, strict=True))
        return [column for some in found for column in some]

    spelled = TableSpec(
        path=None,
        key=spec.key and find(spec.key, "for its key"),
        time=spec.time and find(spec.time, "for its time"),
        links={find(column, f'to link to "{target}"'): target for column, target in spec.links.items()},
        text=find_all(spec.text, "of text"),
        label=find_all(spec.label, "of labels"),
        ignore=find_all(spec.ignore, "to ignore"),
        types={
            column: kind for pattern, kind in spec.types.items() for column in find_all([pattern], "to give a type")
        },
    )
    if taken := [column for column in spelled.types if column in spelled.named_columns]:
        raise InputError(f'table "{name}": the column "{taken[0]}" has another role. Take it out of "types".')
    if like:
        (earlier,) = (one for one in like.tables if one.name == name)
        stored = {names.plain(column.name): column.type for column in earlier.columns}
        for column, declared in spelled.types.items():
            if stored.get(names.plain(column)) not in (declared, "blank"):
                raise InputError(
                    f'table "{name}": the earlier store has no {declared} column "{column}". Take it out of "types", '
                    "or shard the whole export afresh, without --like or --append."
                )
        labels = [column for column in saved(like, "tables", name, "labels") or () if column in columns]
        spelled = spelled.model_copy(update={"label": spelled.label or labels})
        return OpenedTable(name, table, spelled, [find(one.name, "as in the earlier store") for one in earlier.columns])
    free = [column for column in columns if column not in spelled.named_columns]
    if not spelled.label:
        spelled = spelled.model_copy(update={"label": [column for column in free if names.plain(column) == "label"]})
    return OpenedTable(name, table, spelled, [column for column in free if column not in spelled.label] + spelled.text)
