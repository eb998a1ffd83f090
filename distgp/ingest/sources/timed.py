"""What an edge list gains under `--time`."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from distgp.errors import InputError
from distgp.ingest.columns.chunks import Chunk, StagedTable
from distgp.ingest.steps import StepRunner, StepWorker
from distgp.store.schema import ALWAYS, NEVER, TimeFormat, TimeRange
from distgp.tables.cells import as_array
from distgp.tables.keys import hash_keys, mixed
from distgp.tables.table import Table
from distgp.tables.times import TimeClues, read_time, read_times, time_clues, time_format


@dataclass(frozen=True)
class EdgeTimes:
    written: TimeFormat
    #: Later edges are held out.
    cutoff: int = NEVER

    def columns(self, table: Table, column: str) -> dict[str, np.ndarray]:
        """Of an edge slice."""
        times = read_times(table, column, self.written)
        table.refuse(times == ALWAYS, column, "the time is missing. Fill it in, or remove the row.")
        return {"held": times > self.cutoff, "edge_type": np.zeros(len(times), np.int16), "time": times}


def chunk_clues(worker: StepWorker, chunk: Chunk, column: str) -> TimeClues:
    return time_clues(chunk.load(worker), column)


def _extremes(worker: StepWorker, chunk: Chunk, column: str, times: EdgeTimes) -> tuple[int, int]:
    found = times.columns(chunk.load(worker), column)["time"]
    return int(found.min(initial=NEVER)), int(found.max(initial=ALWAYS))


def edge_times(
    steps: StepRunner, edges: StagedTable, hold_out_after: str | None, earlier: TimeFormat | None
) -> EdgeTimes:
    column = edges.roles.columns["time"]
    if earlier and not edges.rows:
        return EdgeTimes(earlier)
    times = EdgeTimes(time_format(steps.map("Reading times", chunk_clues, edges.chunks, column), earlier))
    if hold_out_after is None or not edges.rows:
        return times
    firsts, lasts = zip(*steps.map("Reading times", _extremes, edges.chunks, column, times), strict=True)
    span = TimeRange(first=min(firsts), last=max(lasts), dated=times.written.style != "numbers")
    cutoff = read_time(hold_out_after, "--hold-out-after", span)
    if not span.first <= cutoff < span.last:
        raise InputError(
            f"{edges.name}: its times run from {span.show(span.first)} to {span.show(span.last)}. "
            "Give --hold-out-after a time between those."
        )
    return EdgeTimes(times.written, cutoff)


def hash_nodes(worker: StepWorker, name: str) -> str:
    """From a slice of ids. The nodes of an edge list have always existed."""
    ids = worker.get(name)
    hashes = hash_keys(as_array(ids["id"]))
    if "kind" in ids.column_names:
        hashes = mixed(hashes, hash_keys(as_array(ids["kind"])))
    columns = {"node": ids["node"], "time": np.full(len(ids), ALWAYS), "hash": hashes}
    return worker.put(f"{name}-hashes", pa.table(columns))
