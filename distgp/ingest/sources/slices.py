"""The steps that turn chunks of an edge list and of its node tables into slices."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distgp.errors import InputError
from distgp.formats.manifest import (
    NO_TIME,
    UNKNOWN_TIME,
    Column,
    Dtype,
    FeatureEncoder,
    LabelColumn,
    Labels,
    TimeFormat,
)
from distgp.ingest.chunks import IDENTITY, Chunk, StagedTable
from distgp.ingest.features import TEXTS_PER_SLICE, choose_features, encode_features
from distgp.ingest.labels import Target, copies_label, determines_label, encode_labels, spells_out_label, value_codes
from distgp.ingest.like import ShardJob
from distgp.ingest.matrices import weight_column
from distgp.ingest.roles import Roles
from distgp.ingest.sources.ids import NodeIndex
from distgp.ingest.steps import GRAPHS, MEMBERSHIP, StepRunner, StepWorker
from distgp.log import counted
from distgp.store.reader import list_column
from distgp.tables.hashing import hash_keys, mix_hashes
from distgp.tables.limits import row_slices, rows_per_slice
from distgp.tables.table import Table, as_array, concat_chunks
from distgp.tables.times import (
    TimeSample,
    TimeWindow,
    find_window,
    read_time,
    read_times,
    sample_times,
)

#: Features are checked against this many label columns of each level.
MAX_CHECKED_LABELS = 20
#: The `chance` below which an edge's text counts as determining its label.
EDGE_TEXT_CHANCE = 0.3


@dataclass(frozen=True)
class EdgeTimes:
    """How the times of an edge list are read under `--time`."""

    written: TimeFormat
    window: TimeWindow = field(default_factory=TimeWindow)
    #: Edges after this time are held out.
    cutoff: int = UNKNOWN_TIME
    notes: tuple[str, ...] = ()

    def columns(self, table: Table, column: str) -> dict[str, np.ndarray]:
        """Return the columns that the times add to an edge slice."""
        times = self.window.apply(read_times(table, column, self.written))
        problem = "{} is no real time, so the edge may be from before or after --hold-out-after. Correct or remove it."
        table.refuse((times == UNKNOWN_TIME) & (self.cutoff != UNKNOWN_TIME), column, problem)
        return {"held": times > self.cutoff, "edge_type": np.zeros(len(times), np.int16), "time": times}


def _sample_chunk(worker: StepWorker, chunk: Chunk, column: str, written: TimeFormat) -> tuple[TimeSample, int]:
    """Return a sample of a chunk's times, and how many are blank."""
    times = read_times(chunk.load(worker), column, written)
    return sample_times(times), int(np.sum(times == NO_TIME))


def edge_times(steps: StepRunner, edges: StagedTable, job: ShardJob) -> EdgeTimes | None:
    """Find how an edge list writes its times, which of them are real, and after which its edges are held out."""
    settings = job.settings
    earlier = job.like.reading.time_format if job.like else None
    if (written := edges.time_format(earlier)) is None:
        return None
    if earlier and not edges.rows:
        return EdgeTimes(earlier)
    column = edges.roles.columns["time"]
    dated = written.style != "numbers"
    samples, blanks = zip(*steps.map("Reading times", _sample_chunk, edges.chunks, column, written), strict=True)
    window = find_window(edges.name, samples, dated, settings.time_range, job.stored_times)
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
    """Write the hashes and the times for a slice of ids. The nodes of an edge list have `NO_TIME`."""
    ids = worker.get(name)
    hashes = hash_keys(as_array(ids["id"]))
    if "kind" in ids.column_names:
        hashes = mix_hashes(hashes, hash_keys(as_array(ids["kind"])))
    columns = {"node": ids["node"], "time": np.full(len(ids), NO_TIME), "hash": hashes}
    return worker.put(f"{name}-hashes", pa.table(columns))


def check_rows(worker: StepWorker, staged: StagedTable, index: NodeIndex, listed: int) -> int:
    """Return how many nodes a node table covers. Refuse a repeated node, or without ids, other than `listed` rows."""
    if not staged.roles.id_columns:
        # Blank lines at the end of a file mean nothing.
        surplus = staged.chunks[-1].load(worker).data.slice(max(0, listed - staged.chunks[-1].start))
        if staged.rows < listed or any(column.null_count < len(column) for column in surplus.columns):
            raise InputError(
                f"{staged.name}: has no ids and {staged.rows:,} rows, but {index.node_list} has {listed:,} nodes. "
                'Give it one row for each node, or a column "id"; or if it has a header, pass --header.'
            )
        return listed
    seen = np.zeros(index.nodes, bool)
    for chunk in staged.chunks:
        table, (nodes,) = index.load(worker, chunk, staged.roles)
        repeated = np.ones(len(nodes), bool)
        repeated[np.unique(nodes, return_index=True)[1]] = False
        problem = "node {} is listed a second time. Keep one row for each node."
        table.refuse(repeated | seen[nodes], staged.roles.id_columns[0], problem)
        seen[nodes] = True
    return int(seen.sum())


def _label_columns(table: Table, roles: Roles, labels: Sequence[LabelColumn], first: int = 0) -> dict[str, pa.Array]:
    pairs = enumerate(zip(roles.labels, labels, strict=True), first)
    return {f"label_{index}": encode_labels(table, name, label) for index, (name, label) in pairs}


def label_nodes(
    worker: StepWorker, chunk: Chunk, roles: Roles, index: NodeIndex, labels: Sequence[LabelColumn], first: int
) -> str:
    """Write a slice with a chunk's node labels, whose columns are numbered from `first`."""
    table, (nodes,) = index.load(worker, chunk, roles)
    columns = {"node": nodes} | _label_columns(table, roles, labels, first)
    return worker.put(f"staged/labels-{chunk.key}", pa.table(columns))


def _node_labels(worker: StepWorker, nodes: np.ndarray, slices: Sequence[str]) -> dict[str, np.ndarray]:
    """Return the columns `label_J` of some distinct nodes, with NaN where the slices give no label."""
    columns: dict[str, np.ndarray] = defaultdict(lambda: np.full(len(nodes), np.nan))
    for rows in map(worker.get, slices):
        at = pc.index_in(rows["node"], pa.array(nodes)).fill_null(-1).to_numpy()
        for name in {f"label_{index}" for index in range(MAX_CHECKED_LABELS)} & set(rows.column_names):
            columns[name][at[at >= 0]] = np.asarray(rows[name])[at >= 0]
    return columns


def review_columns(
    worker: StepWorker,
    staged: StagedTable,
    index: NodeIndex,
    labels: Labels,
    label_slices: Sequence[str],
    is_timed: bool,
) -> tuple[list[Column], bool, list[str]]:
    """Check a sample of a table for columns that give a label away or are no features.

    Returns:
        The columns that become features, whether the text is embedded, and notes on what was left out.
    """
    tables, firsts = [], []
    for chunk, rows in staged.sample():
        table, ends = index.load(worker, chunk, staged.roles)
        rows = rows[rows < len(table.data)]
        tables.append(table.take(rows))
        firsts.append(ends[0, rows])
    sample = concat_chunks(staged.name, tables)
    nodes = np.concatenate(firsts)
    on_edges = "src" in staged.roles.columns
    if on_edges:
        values = pa.concat_tables(pa.table(_label_columns(table, staged.roles, labels["edge"])) for table in tables)
    else:
        values = _node_labels(worker, nodes, label_slices)
    targets = []
    for number, label in enumerate(labels["edge" if on_edges else "node"][:MAX_CHECKED_LABELS]):
        targets.append(Target(label, np.asarray(values[f"label_{number}"], np.float64)))
    for number, label in enumerate(labels["graph"][:MAX_CHECKED_LABELS]):
        of_graphs = np.asarray(worker.get(GRAPHS)[f"label_{number}"], np.float64)
        targets.append(Target(label, of_graphs[worker.array(MEMBERSHIP, np.int32)[nodes]]))

    features, notes = choose_features(sample, staged, targets, is_timed)
    if (column := staged.roles.columns.get("weight")) and not staged.roles.named_weight:
        weights = sample.numbers(column)
        for target in targets:
            if determines_label(weights, target) or copies_label(weights, target):
                raise InputError(
                    f'{staged.name}: the weight gives the label "{target.column.name}" away. Pass --ignore {column}; '
                    f"or --weight {column}, if it is known for the edges that you will ask about."
                )
    if (column := staged.roles.columns.get("text")) is None:
        return features, False, notes
    texts = sample.strings(column)
    codes = value_codes(texts)
    for target in targets:
        if on_edges:
            leaked = determines_label(codes, target, EDGE_TEXT_CHANCE) or spells_out_label(texts.to_pylist(), target)
        else:
            leaked = determines_label(codes, target)
        if leaked:
            return features, False, [*notes, f'Not embedded: "{column}" gives the label "{target.column.name}" away.']
    return features, True, notes


def feature_nodes(
    worker: StepWorker, chunk: Chunk, roles: Roles, index: NodeIndex, encoder: FeatureEncoder, dtype: Dtype, offset: int
) -> list[str]:
    """Write slices with a chunk's node features, which start at position `offset` of the feature vector."""
    table, (nodes,) = index.load(worker, chunk, roles)
    slices = []
    for rows in row_slices(len(nodes), rows_per_slice(encoder.width)):
        columns = {"node": nodes[rows], f"x_{offset}": encode_features(table.rows(rows), roles, encoder, dtype)}
        slices.append(worker.put(f"staged/features-{chunk.key}-{rows.start}", pa.table(columns)))
    return slices


def text_nodes(worker: StepWorker, chunk: Chunk, roles: Roles, index: NodeIndex) -> list[str]:
    table, (nodes,) = index.load(worker, chunk, roles)
    texts = pa.table({"node": nodes, "text": table.strings(roles.columns["text"])})
    slices = row_slices(len(nodes), TEXTS_PER_SLICE)
    return [worker.put(f"staged/texts-{chunk.key}-{rows.start}", texts[rows]) for rows in slices]


def mark_kinds(worker: StepWorker, name: str, kinds: list[str], dtype: Dtype, offset: int) -> str:
    """Write two features that tell the `--kinds` apart, so that a node type without features is not all zero."""
    ids = worker.get(name)
    is_second = ids["kind"].to_numpy() == kinds[1]
    x = list_column(np.stack([~is_second, is_second], axis=1).astype(dtype))
    return worker.put(f"{name}-kinds", pa.table({"node": ids["node"], f"x_{offset}": x}))


@dataclass(frozen=True)
class EdgeColumns:
    """What every edge slice holds besides its ends, and whether those must lie in one graph of a collection."""

    weighted: bool
    encoder: FeatureEncoder
    dtype: Dtype
    text: bool
    labels: Sequence[LabelColumn]
    collection: bool
    times: EdgeTimes | None = None
    #: Whether the store has ingested some of the input's rows before.
    has_seen_rows: bool = False


def convert_edges(
    worker: StepWorker, chunk: Chunk, roles: Roles, index: NodeIndex, plan: EdgeColumns, held: bool
) -> list[tuple[str, int]]:
    """Write a chunk's edge slices, and return their names and sizes. `held` edges need only their ends and labels."""
    edges, (src, dst) = index.load(worker, chunk, roles)
    if plan.collection:
        membership = worker.array(MEMBERSHIP, np.int32)
        problem = "the edge from {} joins two graphs. Correct its ids, or the graphs of its nodes."
        edges.refuse(membership[src] != membership[dst], roles.columns["src"], problem)
    slices = []
    for rows in row_slices(len(src), TEXTS_PER_SLICE if plan.text else rows_per_slice(plan.encoder.width)):
        table = edges.rows(rows)
        count = len(table.data)
        columns = {"src": src[rows], "dst": dst[rows], "held": np.full(count, held)}
        if plan.times:
            columns |= plan.times.columns(table, roles.columns["time"])
            columns["row"] = table.data[IDENTITY]
        if plan.has_seen_rows:
            columns["seen"] = table.lines <= chunk.seen_until
        if plan.weighted:
            weights = np.zeros(count) if held else table.numbers(roles.columns["weight"])
            columns["weight"] = weight_column(weights, table.place)
        if plan.encoder.width and held:
            columns["x"] = list_column(np.zeros((count, plan.encoder.width), plan.dtype))
        elif plan.encoder.width:
            columns["x"] = encode_features(table, roles, plan.encoder, plan.dtype)
        if plan.text:
            columns["text"] = pa.nulls(count, pa.string()) if held else table.strings(roles.columns["text"])
        if roles.labels:
            columns |= _label_columns(table, roles, plan.labels)
        else:
            types = [pa.float64() if label.classes is None else pa.int32() for label in plan.labels]
            columns |= {f"label_{index}": pa.nulls(count, arrow_type) for index, arrow_type in enumerate(types)}
        slices.append((worker.put(f"staged/edges-{chunk.key}-{rows.start}", pa.table(columns)), count))
    return slices
