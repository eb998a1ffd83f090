"""The steps that turn chunks of the user's node and edge tables into slices."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from distgp.errors import InputError
from distgp.ingest.columns import leaks
from distgp.ingest.columns.chunks import Chunk, StagedTable
from distgp.ingest.columns.features import Feature, FeatureEncoder, choose_features
from distgp.ingest.columns.labels import encode_labels
from distgp.ingest.columns.vectors import weight_column
from distgp.ingest.outline import GRAPHS, MEMBERSHIP, Dtype
from distgp.ingest.request import ReadOptions
from distgp.ingest.sources.ids import NodeIndex, refuse_unknown
from distgp.ingest.sources.text import TEXTS_PER_SLICE
from distgp.ingest.steps import Worker
from distgp.store.manifest import LabelColumn
from distgp.store.reader import list_column
from distgp.tables.cells import as_array
from distgp.tables.limits import rows_per_slice
from distgp.tables.table import Table, concat_chunks

#: Features are checked against this many label columns of each level.
MAX_CHECKED_LABELS = 20


@dataclass(frozen=True)
class Context:
    """What the steps share."""

    options: ReadOptions
    dtype: Dtype
    index: NodeIndex
    #: The name of the table that lists the nodes.
    node_list: str
    collection: bool = False

    def numbers(self, worker: Worker, chunk: Chunk, staged: StagedTable) -> tuple[Table, list[np.ndarray]]:
        """A chunk's rows without those that are skipped, and their nodes."""
        table = chunk.load(worker)
        numbers = self.index.numbers(worker, table, staged, chunk)
        if self.options.unknown == "error":
            refuse_unknown(table, staged, numbers, self.index, self.node_list)
        known = np.logical_and.reduce([(found >= 0) & (found < self.index.nodes) for found in numbers])
        if known.all():
            return table, numbers
        return table.take(np.flatnonzero(known)), [found[known] for found in numbers]


def check_rows(worker: Worker, staged: StagedTable, context: Context, listed: int) -> int:
    """Refuse a node table that lists a node twice, or has no ids and not `listed` rows. Returns the nodes covered."""
    if not staged.roles.id_columns:
        # Blank lines at the end of a file mean nothing.
        table = staged.chunks[-1].load(worker).data
        surplus = table.slice(max(0, listed - staged.chunks[-1].start))
        if staged.rows < listed or any(column.null_count < len(column) for column in surplus.columns):
            raise InputError(
                f"{staged.name}: has no ids and {staged.rows:,} rows, but {context.node_list} has {listed:,} nodes. "
                'Give it one row for each node, or a column "id".'
            )
        return listed
    seen = np.zeros(context.index.nodes, bool)
    for chunk in staged.chunks:
        table, (nodes,) = context.numbers(worker, chunk, staged)
        repeated = np.ones(len(nodes), bool)
        repeated[np.unique(nodes, return_index=True)[1]] = False
        problem = "node {} is listed a second time. Keep one row for each node."
        table.refuse(repeated | seen[nodes], staged.roles.id_columns[0], problem)
        seen[nodes] = True
    return int(seen.sum())


def _label_columns(table: Table, staged: StagedTable, labels: Sequence[LabelColumn], first: int) -> dict[str, pa.Array]:
    pairs = enumerate(zip(staged.roles.labels, labels, strict=True), first)
    return {f"label_{index}": encode_labels(table, name, label) for index, (name, label) in pairs}


def label_nodes(
    worker: Worker, chunk: Chunk, staged: StagedTable, context: Context, labels: Sequence[LabelColumn], first: int
) -> str:
    table, (nodes,) = context.numbers(worker, chunk, staged)
    return worker.put(
        f"staged/labels-{chunk.key}", pa.table({"node": nodes, **_label_columns(table, staged, labels, first)})
    )


def _floats(column: pa.Array | pa.ChunkedArray) -> np.ndarray:
    return as_array(column).cast(pa.float64()).to_numpy(zero_copy_only=False)


def _node_targets(
    worker: Worker, nodes: np.ndarray, slices: Sequence[str], labels: Sequence[LabelColumn]
) -> list[leaks.Target]:
    targets = [leaks.Target(label, np.full(len(nodes), np.nan)) for label in labels[:MAX_CHECKED_LABELS]]
    order = np.argsort(nodes)
    for name in slices if len(nodes) else []:
        rows = worker.get(name)
        labelled = rows["node"].to_numpy()
        at = order[np.minimum(np.searchsorted(nodes[order], labelled), len(nodes) - 1)]
        hit = nodes[at] == labelled
        for index, target in enumerate(targets):
            if f"label_{index}" in rows.column_names:
                target.values[at[hit]] = _floats(rows[f"label_{index}"])[hit]
    return targets


def review_columns(
    worker: Worker,
    staged: StagedTable,
    context: Context,
    labels: Sequence[LabelColumn],
    label_slices: Sequence[str] = (),
    graph_labels: Sequence[LabelColumn] = (),
) -> tuple[list[Feature], bool, list[str]]:
    """From a sample: the columns that become features, whether the text is embedded, and notes."""
    tables, firsts = [], []
    for chunk, rows in staged.sample():
        table, numbers = context.numbers(worker, chunk, staged)
        rows = rows[rows < len(table.data)]
        tables.append(table.take(rows))
        firsts.append(numbers[0][rows])
    sample, nodes = concat_chunks(staged.name, tables), np.concatenate(firsts)
    if "src" in staged.roles.columns:
        encoded = [_label_columns(table, staged, labels, 0) for table in tables]
        targets = [
            leaks.Target(label, np.concatenate([_floats(columns[f"label_{index}"]) for columns in encoded]))
            for index, label in enumerate(labels[:MAX_CHECKED_LABELS])
        ]
    else:
        targets = _node_targets(worker, nodes, label_slices, labels)
    for index, label in enumerate(graph_labels[:MAX_CHECKED_LABELS]):
        of_graphs = _floats(worker.get(GRAPHS)[f"label_{index}"])
        targets.append(leaks.Target(label, of_graphs[worker.array(MEMBERSHIP, np.int32)[nodes]]))

    features, notes = choose_features(sample, staged, targets)
    if column := staged.roles.columns.get("weight"):
        weights = sample.numbers(column)
        given_away = [t.column.name for t in targets if leaks.determines(weights, t) or leaks.copies(weights, t)]
        notes += [f'Warning: the weight gives the label "{name}" away. Pass --ignore {column}.' for name in given_away]
    if (column := staged.roles.columns.get("text")) is None:
        return features, False, notes
    texts = sample.written(column).cast(pa.string())
    for target in targets:
        on_edges = "src" in staged.roles.columns
        if leaks.determines(leaks.codes(texts), target, 0.3 if on_edges else 1e-4) or (
            on_edges and leaks.spells_out(texts.to_pylist(), target)
        ):
            return features, False, [*notes, f'Not embedded: "{column}" gives the label "{target.column.name}" away.']
    return features, True, notes


def _runs(rows: int, size: int) -> list[tuple[int, int]]:
    return [(start, min(start + size, rows)) for start in range(0, max(rows, 1), size)]


def _text(table: Table, staged: StagedTable) -> pa.Array:
    return table.written(staged.roles.columns["text"]).cast(pa.string())


def feature_nodes(
    worker: Worker, chunk: Chunk, staged: StagedTable, context: Context, encoding: FeatureEncoder, offset: int
) -> list[str]:
    table, (nodes,) = context.numbers(worker, chunk, staged)
    return [
        worker.put(
            f"staged/features-{chunk.key}-{start}",
            pa.table(
                {"node": nodes[start:stop], f"x_{offset}": encoding.column(table.rows(start, stop), context.dtype)}
            ),
        )
        for start, stop in _runs(len(nodes), rows_per_slice(encoding.width))
    ]


def text_nodes(worker: Worker, chunk: Chunk, staged: StagedTable, context: Context) -> list[str]:
    table, (nodes,) = context.numbers(worker, chunk, staged)
    texts = pa.table({"node": nodes, "text": _text(table, staged)})
    runs = _runs(len(nodes), TEXTS_PER_SLICE)
    return [worker.put(f"staged/texts-{chunk.key}-{start}", texts[start:stop]) for start, stop in runs]


def mark_kinds(worker: Worker, name: str, context: Context, offset: int) -> str:
    """Two features that tell the kinds apart, so that a kind without features is not all zero."""
    ids = worker.get(name)
    is_second = ids["kind"].to_numpy() == (context.options.kinds or "  ")[1]
    x = list_column(np.stack([~is_second, is_second], axis=1).astype(context.dtype))
    return worker.put(f"{name}-kinds", pa.table({"node": ids["node"], f"x_{offset}": x}))


@dataclass(frozen=True)
class EdgeColumns:
    """What every edge slice holds besides its ends."""

    weighted: bool
    encoding: FeatureEncoder
    text: bool
    labels: Sequence[LabelColumn]


def convert_edges(
    worker: Worker, chunk: Chunk, staged: StagedTable, context: Context, plan: EdgeColumns
) -> list[tuple[str, int]]:
    """Slices and their rows. Edges of a hold-out table need only their ends and labels; the rest is filler."""
    whole_table, (src, dst) = context.numbers(worker, chunk, staged)
    if context.collection:
        membership = worker.array(MEMBERSHIP, np.int32)
        problem = "the edge from {} joins two graphs. Correct its ids, or the graphs of its nodes."
        whole_table.refuse(membership[src] != membership[dst], staged.roles.columns["src"], problem)
    held, slices = staged.what == "hold_out", []
    for start, stop in _runs(len(src), TEXTS_PER_SLICE if plan.text else rows_per_slice(plan.encoding.width)):
        table, count = whole_table.rows(start, stop), stop - start
        columns = {"src": src[start:stop], "dst": dst[start:stop], "held": np.full(count, held)}
        if plan.weighted:
            weights = np.zeros(count) if held else table.numbers(staged.roles.columns["weight"])
            columns["weight"] = weight_column(weights, table.place)
        if plan.encoding.width:
            filler = np.zeros((count * held, plan.encoding.width), context.dtype)
            columns["x"] = list_column(filler) if held else plan.encoding.column(table, context.dtype)
        if plan.text:
            columns["text"] = pa.nulls(count, pa.string()) if held else _text(table, staged)
        if staged.roles.labels:
            columns |= _label_columns(table, staged, plan.labels, 0)
        else:
            types = [pa.float64() if label.classes is None else pa.int32() for label in plan.labels]
            columns |= {f"label_{index}": pa.nulls(count, kind) for index, kind in enumerate(types)}
        slices.append((worker.put(f"staged/edges-{chunk.key}-{start}", pa.table(columns)), count))
    return slices
