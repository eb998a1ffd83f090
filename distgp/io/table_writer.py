"""Stream a table to Parquet or CSV, or gather it for a caller in Python."""

from collections.abc import Iterable

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

from distgp.errors import InputError
from distgp.io.location import Location
from distgp.log import logger

_DELIMITERS = {".csv": ",", ".tsv": "\t"}
#: What a spreadsheet would run, and the plain signed numbers among it that it would not.
_FORMULA, _NUMBER = r"^(\s*[=+\-@]|[\t\r])", r"^[+\-]\d+(\.\d+)?$"


def check_format(target: Location) -> None:
    if not target.name.lower().endswith((".parquet", ".pq", *_DELIMITERS)):
        raise InputError(f"{target}: the name of --out must end in .parquet, .csv or .tsv.")


def write_tables(target: Location, stream: pa.NativeFile, schema: pa.Schema, tables: Iterable[pa.Table]) -> int:
    """Write in the format of the target's name, and return the number of rows."""
    delimiter, rows, escaped = _DELIMITERS.get(target.name.lower()[-4:]), 0, 0
    if delimiter is None:
        plain = [
            field.name
            for field in schema
            if not pa.types.is_floating(field.type) and not pa.types.is_nested(field.type)
        ]
        writer = pq.ParquetWriter(stream, schema, use_dictionary=plain)
    else:
        text = pa.schema(field.with_type(pa.string()) if pa.types.is_nested(field.type) else field for field in schema)
        writer = pyarrow.csv.CSVWriter(stream, text, write_options=pyarrow.csv.WriteOptions(delimiter=delimiter))
    with writer:
        for table in tables:
            if delimiter:
                columns = [_as_cells(column) for column in table.columns]
                table = pa.table([cells for cells, _ in columns], table.column_names)
                escaped += sum(count for _, count in columns)
            writer.write_table(table)
            rows += len(table)
    if escaped:
        logger.info(
            f"{escaped:,} cells would run as formulas in a spreadsheet, so they begin with '. Parquet keeps them exact."
        )
    return rows


def _as_cells(column: pa.ChunkedArray) -> tuple[pa.ChunkedArray, int]:
    """A column fit for CSV, and how many of its cells had to be disarmed."""
    if pa.types.is_nested(column.type):
        return pc.binary_join_element_wise("[", pc.binary_join(column.cast(pa.list_(pa.string())), ", "), "]", ""), 0
    if not pa.types.is_string(column.type):
        return column, 0
    risky = pc.and_not(pc.match_substring_regex(column, _FORMULA), pc.match_substring_regex(column, _NUMBER))
    return pc.if_else(risky, pc.binary_join_element_wise("'", column, ""), column), pc.sum(risky).as_py() or 0
