"""What an edge list gains under `--time`."""

from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from distgp.errors import InputError
from distgp.formats.schema import NO_TIME, UNKNOWN_TIME, TimeFormat, TimeRange
from distgp.ingest.columns.chunks import Chunk, StagedTable
from distgp.ingest.steps import StepRunner, StepWorker
from distgp.log import counted
from distgp.settings import InputSettings
from distgp.tables.cells import as_array
from distgp.tables.keys import hash_keys, mix_hashes
from distgp.tables.table import Table
from distgp.tables.time_window import TimeSample, TimeWindow, find_window, sample_times
from distgp.tables.times import TimeClues, read_time, read_times, time_clues, time_format


@dataclass(frozen=True)
class EdgeTimes:
    written: TimeFormat
    window: TimeWindow = field(default_factory=TimeWindow)
    #: Later edges are held out.
    cutoff: int = UNKNOWN_TIME
    notes: tuple[str, ...] = ()

    def columns(self, table: Table, column: str) -> dict[str, np.ndarray]:
        """Return the columns that the times add to an edge slice."""
        times = self.window.apply(read_times(table, column, self.written))
        problem = "{} is no real time, so the edge may be from before or after --hold-out-after. Correct or remove it."
        table.refuse((times == UNKNOWN_TIME) & (self.cutoff != UNKNOWN_TIME), column, problem)
        return {"held": times > self.cutoff, "edge_type": np.zeros(len(times), np.int16), "time": times}


def chunk_clues(worker: StepWorker, chunk: Chunk, column: str) -> TimeClues:
    return time_clues(chunk.load(worker), column)


def _sample_chunk(worker: StepWorker, chunk: Chunk, column: str, written: TimeFormat) -> tuple[TimeSample, int]:
    """Return a sample of a chunk's times, and how many are blank."""
    times = read_times(chunk.load(worker), column, written)
    return sample_times(times), int(np.sum(times == NO_TIME))


def edge_times(
    steps: StepRunner, edges: StagedTable, settings: InputSettings, earlier: TimeFormat | None, stored: TimeRange | None
) -> EdgeTimes:
    """Find how an edge list writes its times, which of them are real, and after which its edges are held out.

    `earlier` is the format of the store that the input is read like, and `stored` the range of the one appended to.
    """
    column = edges.roles.columns["time"]
    if earlier and not edges.rows:
        return EdgeTimes(earlier)
    written = time_format(steps.map("Reading times", chunk_clues, edges.chunks, column), earlier)
    dated = written.style != "numbers"
    samples, blanks = zip(*steps.map("Reading times", _sample_chunk, edges.chunks, column, written), strict=True)
    window = find_window(edges.name, samples, dated, settings.time_range, stored)
    notes = window.notes
    if count := sum(blanks):
        notes += (f'Warning: kept {counted(count, "edge")} with a blank "{column}", which no answer at a time sees.',)
    span = window.span(samples, dated)
    if settings.hold_out_after is None or not span:
        return EdgeTimes(written, window, notes=notes)
    cutoff = read_time(settings.hold_out_after, "--hold-out-after", span)
    if not span.first <= cutoff < span.last:
        raise InputError(
            f"{edges.name}: its times run from {span.show(span.first)} to {span.show(span.last)}. "
            "Give --hold-out-after a time between those."
        )
    return EdgeTimes(written, window, cutoff, notes)


def hash_nodes(worker: StepWorker, name: str) -> str:
    """From a slice of ids. The nodes of an edge list have always existed."""
    ids = worker.get(name)
    hashes = hash_keys(as_array(ids["id"]))
    if "kind" in ids.column_names:
        hashes = mix_hashes(hashes, hash_keys(as_array(ids["kind"])))
    columns = {"node": ids["node"], "time": np.full(len(ids), NO_TIME), "hash": hashes}
    return worker.put(f"{name}-hashes", pa.table(columns))
