"""Folders and tables that appear whole or not at all. An interrupted job can resume its folder."""

import json
import os
import re
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

from distgp.allocator import release_freed_memory
from distgp.errors import InputError
from distgp.io.document import Document
from distgp.io.location import DRAFT, Location
from distgp.io.lock import exclusive
from distgp.log import logger

UNFINISHED = "unfinished.json"
#: The folders that only serve to resume a job, and that a commit removes.
SCRATCH = "scratch"
CHECKPOINTS = "checkpoints"
#: What `UNFINISHED` holds in place of a job's settings while the folder is being emptied.
DISCARDED = b"{}"
_DELIMITERS = {".csv": ",", ".tsv": "\t"}
#: What the writer keeps of each table splits up the heap, so that large freed blocks are not used again. They are given
#: back to the system after this many tables.
TABLES_PER_RELEASE = 16
#: Cells that a spreadsheet would run as formulas, and the signed numbers among them that it would not.
_FORMULA, _NUMBER = r"^(\s*[=+\-@]|[\t\r])", r"^[+\-]\d+(\.\d+)?$"


def _exists(target: Location) -> InputError:
    return InputError(f"{target} already exists. Pass --overwrite to replace it, or choose another --out.")


@dataclass(frozen=True)
class Output:
    """A folder that is being written. It becomes a result when `commit` writes its document."""

    target: Location
    #: Where to write: the target itself, or a folder beside it while an earlier result is still in place.
    folder: Location
    #: Whether `folder` holds the work of an interrupted job with the same settings.
    resumed: bool

    @property
    def scratch(self) -> Location:
        """A folder that every worker can see. It outlives an interruption, and `commit` removes it."""
        return self.folder / SCRATCH

    def commit(self, document: Document) -> None:
        document.write(self.folder)
        finish_commit(self.target, type(document))


def _is_draft(name: str) -> bool:
    return bool(re.search(rf"(^|/)\.[0-9a-f]{{32}}{re.escape(DRAFT)}$", name))


def remove_drafts(folder: Location, in_subfolders: bool = True) -> None:
    """Remove the drafts of the files that a killed process was writing."""
    for name in filter(_is_draft, folder.files() if folder.is_folder() else ()):
        if in_subfolders or "/" not in name:
            (folder / name).delete()


def _is_committing(folder: Location, record: type[Document]) -> bool:
    return record.found_in(folder) and (folder / UNFINISHED).exists()


def _discard(folder: Location, record: type[Document]) -> None:
    """Empty a folder, except for a mark that shows it to be distgp's and that no job resumes."""
    if _is_committing(folder, record):
        (folder / record.FILE).delete()
    (folder / UNFINISHED).write(DISCARDED)
    for name in sorted({name.partition("/")[0] for name in folder.files()} - {UNFINISHED}, key=record.FILE.__ne__):
        (folder / name).delete()


def finish_commit(target: Location, record: type[Document]) -> None:
    """Move a folder that has its document into place, and tidy it. This can be repeated after any kill."""
    partial = target.with_ending(".partial")
    replaced = target.beside(".replaced")
    if _is_committing(partial, record) and target.is_local:
        if target.exists():
            replaced.delete()
            os.rename(target.path, replaced.path)
        os.rename(partial.path, target.path)
    elif _is_committing(partial, record):  # Object storage cannot move a folder.
        (partial / SCRATCH).delete()
        _discard(target, record)
        for name in sorted(partial.files(), key=record.FILE.__eq__):
            (partial / name).copy_within_storage(target / name)
        _discard(partial, record)
        partial.delete()
    replaced.delete()
    if _is_committing(target, record):
        (target / SCRATCH).delete()
        (target / CHECKPOINTS).delete()
        remove_drafts(target)
        (target / UNFINISHED).delete()


def _is_unused_or_unfinished(folder: Location) -> bool:
    return (folder / UNFINISHED).exists() or all(map(_is_draft, folder.files()))


def check_target(target: Location, record: type[Document], overwrite: bool) -> None:
    """Refuse a target that holds something which this job may not replace."""
    if record.found_in(target):
        if not overwrite and not (target / UNFINISHED).exists():
            raise _exists(target)
        if f'"distgp-{record.KIND}"'.encode() in (target / record.FILE).read():
            return
    elif not target.exists() or (target.is_folder() and _is_unused_or_unfinished(target)):
        return
    raise InputError(
        f"{target} already exists and is not a distgp {record.KIND}, so not even --overwrite replaces it. "
        "Remove it, or choose another --out."
    )


@contextmanager
def open_output(
    target: Location, record: type[Document], settings: Mapping[str, Any], overwrite: bool
) -> Iterator[Output]:
    """Claim `target` for a result, and resume interrupted work there if its settings were the same.

    New work that fails on bad input is removed, so that the corrected command starts clean.

    Args:
        target: The folder of the result.
        record: The class of the result's document.
        settings: All that the result depends on, as JSON values.
        overwrite: Whether to replace a finished result, or unfinished work with other settings.
    """
    settings = json.loads(json.dumps(settings))
    with exclusive(target):
        check_target(target, record, overwrite)
        if not overwrite and _is_committing(target, record) and _read_settings(target) == settings:
            (target / SCRATCH).delete()  # The job is repeated to its end, so that it returns what it would have.
            (target / record.FILE).delete()
        finish_commit(target, record)
        check_target(target, record, overwrite)
        folder = _work_folder(target, record)
        if folder != target:
            check_target(folder, record, overwrite)
        resumed = _resumable(folder, settings, overwrite)
        if not resumed:
            _discard(folder, record)
            (folder / UNFINISHED).write(json.dumps(settings).encode())
        try:
            yield Output(target, folder, resumed)
        except BaseException as error:
            is_useless = folder.files() == [UNFINISHED] or (isinstance(error, InputError) and not resumed)
            if is_useless and not record.found_in(folder) and folder.exists():
                _discard(folder, record)
                folder.delete()
            raise


@contextmanager
def amending(target: Location, document: Document) -> Iterator[Output]:
    """Claim a finished result, in order to add files and rewrite its `document`, which must be current."""
    with exclusive(target):
        finish_commit(target, type(document))
        if type(document).read(target).files != document.files:
            raise InputError(f"{target}: another job has just changed it. Repeat the command.")
        output = Output(target, target, resumed=False)
        output.scratch.delete()  # A killed job may have left it.
        remove_drafts(target, in_subfolders=False)
        try:
            yield output
        finally:
            output.scratch.delete()


def _work_folder(target: Location, record: type[Document]) -> Location:
    return target.with_ending(".partial") if record.found_in(target) else target


def unfinished_settings(target: Location, record: type[Document]) -> dict[str, Any]:
    """Return the settings of an interrupted job for `target`, or {} if there are no readable ones."""
    return _read_settings(_work_folder(target, record))


def _read_settings(folder: Location) -> dict[str, Any]:
    if not (folder / UNFINISHED).exists():
        return {}
    try:
        return dict(json.loads((folder / UNFINISHED).read()))
    except (ValueError, TypeError):
        return {}


def _resumable(folder: Location, settings: dict[str, Any], overwrite: bool) -> bool:
    if not (folder / UNFINISHED).exists():
        return False
    if (folder / UNFINISHED).read() == DISCARDED:
        return False
    earlier = _read_settings(folder)
    changed = [key for key in {**earlier, **settings} if earlier.get(key) != settings.get(key)]
    if changed and not overwrite:
        detail = "; ".join(f"{key} was {earlier.get(key)!r}, now {settings.get(key)!r}" for key in changed[:3])
        raise InputError(
            f"{folder} holds an unfinished job with other settings or data ({detail}). "
            "Repeat the earlier command to resume it, or pass --overwrite to start again."
        )
    return not changed


@contextmanager
def open_file(target: Location, overwrite: bool) -> Iterator[pa.NativeFile]:
    """Claim `target` for a single file, which appears when the block ends."""
    with exclusive(target):
        if target.is_folder():
            raise InputError(f"{target} is a folder. Give --out the name of a file.")
        if target.exists() and not overwrite:
            raise _exists(target)
        with target.writer(target.beside(DRAFT)) as stream:
            yield stream


@dataclass(frozen=True)
class TableOutput:
    """The destination of a table: a file with its stream, or neither if the caller wants a DataFrame."""

    target: Location | None
    stream: pa.NativeFile | None
    #: A folder beside the output that every worker can see.
    scratch: Location

    @property
    def is_text(self) -> bool:
        return self.target is not None and self.target.name.lower().endswith(tuple(_DELIMITERS))

    def write(self, schema: pa.Schema, tables: Iterable[pa.Table], what: str) -> Any:
        """Stream `tables` to the file and return its path, or return a DataFrame. `what` names the rows."""
        if self.target is None:
            return pa.concat_tables([schema.empty_table(), *tables]).to_pandas()
        delimiter = _DELIMITERS.get(self.target.name.lower()[-4:])
        rows = escaped = 0
        with _table_writer(self.stream, schema, delimiter) as writer:
            for number, table in enumerate(tables, 1):
                if number % TABLES_PER_RELEASE == 0:
                    release_freed_memory()
                if delimiter:
                    columns = [_as_cells(column) for column in table.columns]
                    table = pa.table([cells for cells, _ in columns], table.column_names)
                    escaped += sum(count for _, count in columns)
                writer.write_table(table)
                rows += len(table)
        if escaped:
            logger.info(
                f"{escaped:,} cells would run as formulas in a spreadsheet, so they begin with '. "
                "Parquet keeps them exact."
            )
        logger.info(f"Wrote {rows:,} {what} to {self.target}.")
        return self.target.uri


@contextmanager
def open_table(out: str | None, overwrite: bool) -> Iterator[TableOutput]:
    """Claim the Parquet, CSV or TSV file `out`. Without one, the table is gathered in memory."""
    if out is None:
        with tempfile.TemporaryDirectory() as folder:
            yield TableOutput(None, None, Location.of(folder))
        return
    target = Location.of(out)
    if not target.name.lower().endswith((".parquet", ".pq", *_DELIMITERS)):
        raise InputError(f"{target}: the name of --out must end in .parquet, .csv or .tsv.")
    scratch = target.beside(".scratch")
    with open_file(target, overwrite) as stream:
        scratch.delete()  # A killed job may have left it.
        try:
            yield TableOutput(target, stream, scratch)
        finally:
            scratch.delete()


def _table_writer(stream: pa.NativeFile, schema: pa.Schema, delimiter: str | None) -> Any:
    if delimiter is None:
        repeating = [field.name for field in schema if pa.types.is_integer(field.type) or field.type == pa.string()]
        return pq.ParquetWriter(stream, schema, use_dictionary=repeating)
    text = pa.schema(field.with_type(pa.string()) if pa.types.is_nested(field.type) else field for field in schema)
    return pyarrow.csv.CSVWriter(stream, text, write_options=pyarrow.csv.WriteOptions(delimiter=delimiter))


def _as_cells(column: pa.ChunkedArray) -> tuple[pa.ChunkedArray, int]:
    """Return a column as CSV can hold it, and how many of its cells were escaped as possible formulas."""
    if pa.types.is_nested(column.type) and pa.types.is_struct(column.type.value_type):
        return pa.chunked_array([[json.dumps(cell, ensure_ascii=False) for cell in column.to_pylist()]], pa.string()), 0
    if pa.types.is_nested(column.type):
        return pc.binary_join_element_wise("[", pc.binary_join(column.cast(pa.list_(pa.string())), ", "), "]", ""), 0
    if not pa.types.is_string(column.type):
        return column, 0
    risky = pc.and_not(pc.match_substring_regex(column, _FORMULA), pc.match_substring_regex(column, _NUMBER))
    return pc.if_else(risky, pc.binary_join_element_wise("'", column, ""), column), pc.sum(risky).as_py() or 0
