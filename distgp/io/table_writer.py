"""Stream a table to Parquet or CSV, or gather it for a caller in Python."""

import json
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

from distgp.errors import InputError
from distgp.io.location import Location
from distgp.io.output import open_file
from distgp.log import logger

_DELIMITERS = {".csv": ",", ".tsv": "\t"}
#: What a spreadsheet would run, and the plain signed numbers among it that it would not.
_FORMULA, _NUMBER = r"^(\s*[=+\-@]|[\t\r])", r"^[+\-]\d+(\.\d+)?$"


@dataclass(frozen=True)
class TableOutput:
    """A file and its stream; or neither, for a caller in Python who wants a DataFrame."""

    target: Location | None
    stream: pa.NativeFile | None
    #: Space that every worker can see, beside the output.
    scratch: Location

    @property
    def is_text(self) -> bool:
        return self.target is not None and self.target.name.lower().endswith(tuple(_DELIMITERS))

    def write(self, schema: pa.Schema, tables: Iterable[pa.Table], what: str) -> Any:
        """Stream to the file, in the format of its name, and return its path; or return a DataFrame."""
        if self.target is None:
            return pa.concat_tables([schema.empty_table(), *tables]).to_pandas()
        delimiter = _DELIMITERS.get(self.target.name.lower()[-4:])
        rows = escaped = 0
        with _writer(self.stream, schema, delimiter) as writer:
            for table in tables:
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
    if out is None:
        with tempfile.TemporaryDirectory() as folder:
            yield TableOutput(None, None, Location.of(folder))
        return
    target = Location.of(out)
    if not target.name.lower().endswith((".parquet", ".pq", *_DELIMITERS)):
        raise InputError(f"{target}: the name of --out must end in .parquet, .csv or .tsv.")
    scratch = target.beside(".scratch")
    with open_file(target, overwrite) as stream:
        scratch.delete()  # a killed job's
        try:
            yield TableOutput(target, stream, scratch)
        finally:
            scratch.delete()


def _writer(stream: pa.NativeFile, schema: pa.Schema, delimiter: str | None) -> Any:
    if delimiter is None:
        repeating = [field.name for field in schema if pa.types.is_integer(field.type) or field.type == pa.string()]
        return pq.ParquetWriter(stream, schema, use_dictionary=repeating)
    text = pa.schema(field.with_type(pa.string()) if pa.types.is_nested(field.type) else field for field in schema)
    return pyarrow.csv.CSVWriter(stream, text, write_options=pyarrow.csv.WriteOptions(delimiter=delimiter))


def _as_cells(column: pa.ChunkedArray) -> tuple[pa.ChunkedArray, int]:
    """A column fit for CSV, and how many of its cells had to be disarmed."""
    if pa.types.is_nested(column.type) and pa.types.is_struct(column.type.value_type):
        return pa.chunked_array([[json.dumps(cell, ensure_ascii=False) for cell in column.to_pylist()]], pa.string()), 0
    if pa.types.is_nested(column.type):
        return pc.binary_join_element_wise("[", pc.binary_join(column.cast(pa.list_(pa.string())), ", "), "]", ""), 0
    if not pa.types.is_string(column.type):
        return column, 0
    risky = pc.and_not(pc.match_substring_regex(column, _FORMULA), pc.match_substring_regex(column, _NUMBER))
    return pc.if_else(risky, pc.binary_join_element_wise("'", column, ""), column), pc.sum(risky).as_py() or 0
