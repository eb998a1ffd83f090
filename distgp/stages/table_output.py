"""The output of a stage whose result is one table."""

import tempfile
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from distgp.io.location import Location
from distgp.io.output import open_file
from distgp.io.table_writer import check_format, write_tables
from distgp.log import logger


@dataclass(frozen=True)
class TableOutput:
    target: Location | None
    stream: pa.NativeFile | None
    #: Space that every worker can see, beside the output.
    scratch: Location

    def deliver(self, schema: pa.Schema, tables: Iterable[pa.Table], what: str) -> Any:
        """Stream to the file and return its path; or, without a file, return a DataFrame."""
        if self.target is None:
            return pa.concat_tables([schema.empty_table(), *tables]).to_pandas()
        logger.info(f"Wrote {write_tables(self.target, self.stream, schema, tables):,} {what} to {self.target}.")
        return self.target.uri


@contextmanager
def open_table(out: str | None, overwrite: bool) -> Iterator[TableOutput]:
    if out is None:
        with tempfile.TemporaryDirectory() as folder:
            yield TableOutput(None, None, Location.of(folder))
        return
    target = Location.of(out)
    check_format(target)
    scratch = target.parent / f".{uuid.uuid4().hex}.scratch"
    try:
        with open_file(target, overwrite) as stream:
            yield TableOutput(target, stream, scratch)
    finally:
        scratch.delete()
