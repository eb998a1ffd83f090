"""Find the columns that flags such as --src and --label name."""

from collections.abc import Sequence
from fnmatch import fnmatchcase

from distgp.config import did_you_mean
from distgp.errors import InputError
from distgp.ingest.inputs import EDGE_INPUTS, NODE_INPUTS, InputTable
from distgp.settings import InputSettings
from distgp.tables import names

#: The tables in which each flag looks for its columns. A bare number means the first of them that was given.
FLAGS = {
    "src": EDGE_INPUTS,
    "dst": EDGE_INPUTS,
    "weight": EDGE_INPUTS,
    "time": EDGE_INPUTS,
    "id": NODE_INPUTS,
    "smiles": ("graphs",),
    "graph": (*NODE_INPUTS, *EDGE_INPUTS, "graphs"),
    "text": ("texts", "nodes", *EDGE_INPUTS),
    "label": ("labels", "nodes", "features", *EDGE_INPUTS, "graphs"),
    "feature_columns": ("features", "nodes", *EDGE_INPUTS),
    "ignore": (*NODE_INPUTS, *EDGE_INPUTS, "graphs"),
}


def flag_names(settings: InputSettings) -> tuple[str, ...]:
    """The column names in flags, which help to tell a header from data."""
    given = [pattern for flag in FLAGS for pattern in _patterns(settings, flag)]
    return tuple(pattern for pattern in given if not pattern.rpartition(":")[2].isdecimal())


def _patterns(settings: InputSettings, flag: str) -> list[str]:
    value = getattr(settings, flag)
    return [value] if isinstance(value, str) else value or []


def _matching(pattern: str, table: InputTable, by_number: bool) -> list[str]:
    """The columns that `pattern` means: a name, a glob or a number, maybe after "edges:" or another table's flag."""
    columns = table.head.data.column_names
    if pattern in columns:
        return [pattern]
    prefix, colon, rest = pattern.partition(":")
    if colon and prefix in FLAGS["graph"]:
        return _matching(rest, table, True) if prefix == table.what.replace("hold_out", "edges") else []
    if pattern.isdecimal():
        return columns[int(pattern) - 1 : int(pattern)] if by_number else []
    if "*" in pattern:
        usual = {table.head.find(role) for role in ("id", "src", "dst", "graph", "smiles")}
        found = [name for name in columns if fnmatchcase(name.casefold(), pattern.casefold()) and name not in usual]
        return [name for name in found if pattern != "*" or not names.bookkeeping(name)]
    return [name for name in columns if names.plain(name) == names.plain(pattern)][:1]


def is_found(pattern: str, flag: str, tables: Sequence[InputTable]) -> bool:
    return any(_matching(pattern, table, True) for table in tables if table.what in FLAGS[flag])


def flagged_columns(settings: InputSettings, tables: Sequence[InputTable]) -> list[dict[str, list[str]]]:
    """For each table, the columns that each flag names."""
    found: list[dict[str, list[str]]] = [{} for _ in tables]
    for flag, places in FLAGS.items():
        searched = [(table, own) for table, own in zip(tables, found, strict=True) if table.what in places]
        first = next((what for what in places if any(table.what == what for table in tables)), None)
        for pattern in _patterns(settings, flag):
            if not searched:
                hint = "Name the id of a molecule or a graph with --graph." if flag == "id" else "Leave it out."
                raise InputError(f"There is no --{places[0]} table for --{flag.replace('_', '-')}. {hint}")
            matched = False
            for table, own in searched:
                by_number = table.what.replace("hold_out", "edges") == first or flag == "id"
                if columns := _matching(pattern, table, by_number):
                    own[flag] = list(dict.fromkeys([*own.get(flag, []), *columns]))
                    matched = True
            if not matched:
                where = " or ".join(table.name for table, _ in searched)
                hint = did_you_mean(
                    pattern, [name for table, _ in searched for name in table.head.data.column_names][:50]
                )
                raise InputError(f'{where}: has no column "{pattern}" for --{flag.replace("_", "-")}. {hint}')
    return found
