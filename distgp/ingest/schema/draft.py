"""Draft a schema from a folder of tables: read them, guess their times and their columns' types, and write YAML."""

import json
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pyarrow.compute as pc

from distgp.errors import InputError
from distgp.formats.manifest import NO_TIME, TimeRange
from distgp.ingest.chunks import SAMPLE_ROWS
from distgp.ingest.inputs import open_input
from distgp.ingest.schema.columns import ColumnChoice, choose_column
from distgp.ingest.schema.keys import DraftTable, Guess, with_keys_and_links
from distgp.ingest.schema.spec import MAX_TABLES
from distgp.io.location import Location
from distgp.log import logger
from distgp.settings import SchemaSettings
from distgp.tables import dates, names
from distgp.tables.columns import given_rows
from distgp.tables.delimited import Hints
from distgp.tables.reader import table_files
from distgp.tables.table import Table, concat_chunks, to_numbers
from distgp.tables.times import find_window, read_times, sample_times, time_clues, time_format

#: Keys and links are judged by about this many bytes from the start of each table.
MAX_BYTES = 128 << 20
#: The names of the files in a folder that are tables, and the endings that are no part of a table's name.
_TABLE_FILE = re.compile(r"(?i)(?<!readme)(?<!license)\.(csv|tsv|tab|txt|dat|psv|parquet|pq)(\.(gz|bz2|xz|zst))?$")
#: The files into which Spark and similar tools divide one table.
_PART_FILE = re.compile(r"part[-_.]?\d|\w+=")
#: A name that YAML reads as it stands.
_PLAIN = re.compile(r"(?i)(?!(null|true|false|yes|no|on|off)$)([a-z_/]|\.\./)[\w./-]*")
_HEADING = "# A draft. Read each guess, above all those marked CHECK, and then run: distgp shard --schema THIS_FILE\n"
#: The number of a column's values that its comment shows.
EXAMPLES = 3


def _places(paths: Sequence[str], out: Location) -> dict[str, Location]:
    """Return the file or the folder of each table, by the table's name."""
    found: list[Location] = []
    for place in map(Location.of, paths):
        inside = [one for one in (place.children() if place.is_folder() else []) if one.name[0] not in "._"]
        tables = [one for one in inside if _TABLE_FILE.search(one.name) or one.is_folder()]
        is_one_table = not tables or all(_PART_FILE.match(one.name) for one in tables)
        found += [place] if is_one_table else sorted(tables, key=lambda one: one.name)
        if not is_one_table and (others := [one.name for one in inside if one not in (*tables, out)]):
            logger.info(
                f"{place}: left out {names.listing(sorted(others), whole=True)}, by the endings of their names."
            )
    places: dict[str, Location] = {}
    for place in found:
        if places.setdefault(name := _TABLE_FILE.sub("", place.name), place) != place:
            raise InputError(f'{places[name]} and {place} would both be the table "{name}". Give only one of them.')
    if len(places) > MAX_TABLES:
        raise InputError(f"{paths[0]}: has more tables than the limit of {MAX_TABLES:,}.")
    return places


def _read(name: str, place: Location, settings: SchemaSettings) -> DraftTable:
    hints = Hints(settings.header is not False, settings.encoding, settings.separator, has_words=True)
    if dialect := table_files([place], f'"{name}"', hints)[0].dialect:  # Rows may end early, as `shard` allows.
        hints = replace(hints, needed=dialect.names[:1])
    chunks: list[Table] = []
    for chunk in (chunk for piece in open_input(place, f'"{name}"', hints, True).pieces for chunk in piece.chunks()):
        if sum(one.data.nbytes for one in chunks) > MAX_BYTES:
            break
        chunks.append(chunk)
    return DraftTable(name, [place], concat_chunks(str(place), chunks), is_whole=chunk is chunks[-1])


def _sample(table: DraftTable) -> Table:
    return table.rows.take(np.sort(np.random.default_rng(0).permutation(len(table.rows.data))[:SAMPLE_ROWS]))


def _holds_years(sample: Table, column: str) -> bool:
    values = to_numbers(sample.array(column), sample.decimal)[0]
    values = values[~np.isnan(values)]
    return bool(len(values) and np.all((values >= dates.YEARS[0]) & (values <= dates.YEARS[1]) & (values % 1 == 0)))


def _times(sample: Table, column: str) -> np.ndarray:
    """Return the times in a column that are not blank."""
    times = read_times(sample, column, time_format([time_clues(sample, column)]), strict=False)
    return times[times != NO_TIME]


def _guess_time(table: DraftTable, choices: Sequence[ColumnChoice], in_years: bool) -> Guess | None:
    """Return the column that says when a table's rows came to exist. `in_years` asks for a column of years."""
    sample = _sample(table)
    if in_years:
        years = (name for name in sample.data.column_names if dates.names_own_year(name) and _holds_years(sample, name))
        evidence = "no table of events has dates, so each year is one step, and its rows are known at its end"
        return next((Guess(name, evidence) for name in years), None)
    found = [one.name for one in choices if one.may_be_time and not dates.is_birth_date(one.name)]
    if not found:
        return None
    name = min(found, key=lambda name: ("created" not in names.words(name), np.median(_times(sample, name))))
    others = f"; it could also be {names.listing([one for one in found if one != name], whole=True)}" * (len(found) > 1)
    return Guess(name, f"it holds dates, and must say when each row came to exist{others}", len(found) > 1)


def _span(tables: Sequence[DraftTable], dated: bool) -> TimeRange | None:
    """Return the range of the tables' real times, as `shard` will find it."""
    samples = [sample_times(_times(_sample(table), table.time.value)) for table in tables if table.time]
    with suppress(InputError):  # `shard` will say what is wrong with them.
        return find_window("", samples, dated, None, None).span(samples, dated)
    return None


def _guess_type(choice: ColumnChoice, sample: Table, in_years: bool, has_time: bool) -> Guess:
    """Return a column's entry under `types`. Its value is empty if the column is to have none."""
    name = choice.name
    is_birth = dates.is_birth_date(name) and (_holds_years(sample, name) if in_years else choice.is_unused_date)
    if is_birth:
        return Guess("date", "a birth never changes, so it is read as an age")
    if choice.is_unused_date and not has_time:  # Under "ignore", `shard` would no longer ask for the table's time.
        return Guess("", "if this says when each row came to exist, make it the time; otherwise write ignore", True)
    if choice.is_unused_date:
        evidence = f"{choice.unit or 'dates'} may be overwritten later, and would then give the future away"
        return Guess("ignore", f"{evidence}; if these never change, write {choice.kept_as}")
    if choice.column is None:
        return Guess("ignore", f"it {choice.reason}")
    if choice.column.type == "blank":
        return Guess("", "it is blank, and will get its type from its first values")
    if names.plain(name) == "label":
        return Guess("label", "it is named so, and is therefore no feature")
    cells = given_rows(sample, name).array(name)
    distinct = cells if choice.column.type in ("vector", "tags") else pc.unique(cells)
    shown = ", ".join(str(cell)[:24] for cell in distinct[:EXAMPLES].to_pylist())
    evidence = f"{len(distinct):,} distinct in {len(sample.data):,} rows" if distinct is not cells else "lists"
    is_lone_id = names.why_no_feature(name) == "looks like an id"
    return Guess(choice.column.type, f"{evidence}, such as {shown}" + "; it links to no table" * is_lone_id, is_lone_id)


def _scalar(text: str) -> str:
    """Return a name as YAML, in quotes unless it is plain."""
    return text if _PLAIN.fullmatch(text) else json.dumps(text, ensure_ascii=not text.isprintable())


def _line(depth: int, name: str, value: str, guess: Guess) -> str:
    evidence = "".join(char if char.isprintable() else " " for char in guess.evidence)
    entry = f"{name}: {value}" if value else f"# {name}"
    return f"{'  ' * depth + entry:<40}  # {'CHECK: ' * guess.is_doubtful}{evidence}"


def _path(place: Location, out: Location) -> str:
    """Return a table's path as YAML, relative to the schema if the two lie near each other."""
    relative = os.path.relpath(place.uri, out.parent.uri) if place.is_local and out.is_local else place.uri
    return _scalar(place.uri if relative.startswith("../../") else relative)


def _lines(table: DraftTable, out: Location, types: dict[str, Guess]) -> Iterator[str]:
    def key(name: str) -> str:
        parts = list(map(_scalar, table.rows.parts(name)))
        return f"[{', '.join(parts)}]" if parts[1:] else parts[0]

    yield f"  {_scalar(table.name)}:"
    paths = ", ".join(_path(place, out) for place in table.places)
    yield f"    path: [{paths}]" if table.places[1:] else f"    path: {paths}"
    if table.is_implied:
        yield _line(2, "distinct", "true", Guess("", "no file lists these ids, so each value becomes a row", True))
    for name, guess in (("key", table.key), ("time", table.time)):
        yield from [_line(2, name, key(guess.value), guess)] if guess else []
    if table.has_broken_links:
        yield _line(2, "unknown", "skip", Guess("", "some links lead to missing rows, and are dropped", True))
    for section, entries in (("links", table.links), ("types", types)):
        yield from [f"    {section}:"] if any(guess.value for guess in entries.values()) else []
        yield from (_line(3, key(name), guess.value and _scalar(guess.value), guess) for name, guess in entries.items())


def draft_schema(settings: SchemaSettings, out: Location) -> tuple[str, int]:
    """Return the text of a schema that is to be saved at `out`, and its number of tables."""
    tables = with_keys_and_links([_read(name, place, settings) for name, place in _places(settings.paths, out).items()])
    choices: dict[str, list[ColumnChoice]] = {}
    for table in tables:
        sample = _sample(table)
        choices[table.name] = [choose_column(sample, name, None, False) for name in sample.data.column_names]
    events = [table for table in tables if table.links]
    has_dates = any(_guess_time(table, choices[table.name], False) for table in events)
    in_years = not has_dates and any(_guess_time(table, [], True) for table in events)
    for table in tables:
        table.time = _guess_time(table, choices[table.name], in_years)
    span = _span(tables, not in_years)

    lines = [_HEADING + "tables:"]
    for table in tables:
        keys = [*table.links, *(guess.value for guess in (table.key, table.time) if guess)]
        used = {part for name in keys for part in table.rows.parts(name)}
        own = (one.within(span, bool(table.time)) if span else one for one in choices[table.name])
        sample = _sample(table)
        types = {one.name: _guess_type(one, sample, in_years, bool(table.time)) for one in own if one.name not in used}
        lines += _lines(table, out, types)
    return "\n".join(lines) + "\n", len(tables)
