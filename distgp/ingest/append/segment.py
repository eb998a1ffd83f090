"""The files of a segment that is being written."""

from collections import Counter
from contextlib import ExitStack

import pyarrow as pa

from distgp.formats.manifest import Segment, TableName
from distgp.ingest.build.parts import RowGroupWriter
from distgp.io.document import Checksum
from distgp.store.reader import Store


class SegmentWriter(ExitStack):
    """A table that gets no row has no file. The others appear when the block ends without an error."""

    def __init__(self, store: Store, name: str) -> None:
        super().__init__()
        self.store = store
        self.rows: Counter[TableName] = Counter()
        self._segment = Segment(name=name)
        self._writers: dict[TableName, tuple[RowGroupWriter, pa.Schema]] = {}

    def add(self, table: TableName, rows: pa.Table) -> None:
        if not len(rows):
            return
        if table not in self._writers:
            widest = max((kind.width for kind in self.store.manifest.tables), default=0)
            writer = RowGroupWriter(self.store.location / self._segment.file(table), self, widest)
            self._writers[table] = writer, self.store.schema(table)
        writer, schema = self._writers[table]
        writer.add(rows.select(schema.names).cast(schema))
        self.rows[table] += len(rows)

    @property
    def segment(self) -> Segment:
        return self._segment.model_copy(update={"nodes": self.rows["nodes"], "graphs": self.rows["graphs"]})

    def files(self) -> dict[str, Checksum]:
        """Once the block has ended."""
        return {name: Checksum.of(self.store.location / name) for name in map(self._segment.file, self._writers)}
