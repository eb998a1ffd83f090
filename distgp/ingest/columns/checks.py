"""Second thoughts on a table's first row and its labels, from its size and from all that its columns hold."""

from collections.abc import Sequence
from dataclasses import replace

import pyarrow as pa
import pyarrow.compute as pc

from distgp.ingest.columns.chunks import StagedTable
from distgp.ingest.columns.features import check_categories
from distgp.ingest.columns.labels import infer_label, label_values, why_no_label
from distgp.ingest.columns.roles import Roles
from distgp.ingest.inputs import EDGE_INPUTS, InputTable, doubt
from distgp.settings import LabelType
from distgp.tables.limits import MAX_CLASSES


def check_limits(table: InputTable, roles: Roles, label_type: LabelType) -> None:
    """Refuse too many classes or categories as soon as the first chunk shows them."""
    head = table.head
    if len(head.data) <= MAX_CLASSES:
        return
    for name in () if roles.found_labels else roles.labels:
        infer_label(table.name, name, [label_values(head, name)], label_type, may_be_amounts=False)
    for name in roles.features if roles.named else ():
        if head.array(name).type == pa.string() and head.type_of(name) == "text":
            words = pc.split_pattern(head.array(name), "|").flatten()
            check_categories(table.name, name, pc.count_distinct(words).as_py())


def without_false_labels(tables: Sequence[StagedTable]) -> list[StagedTable]:
    """Leave out the label columns that hold none. Held-out edges have the label columns of the edges, or none."""
    kept = []
    for staged in tables:
        on_edges = staged.what in EDGE_INPUTS
        count = len(staged.roles.labels)
        alike = [t for t in tables if t.what in EDGE_INPUTS and len(t.roles.labels) == count] if on_edges else [staged]
        roles = replace(staged.roles, labels=[], notes=list(staged.roles.notes))
        values = []
        for index, name in enumerate(staged.roles.labels):
            seen = [part for table in alike for part in table.label_values[index]]
            if roles.found_labels and (reason := why_no_label(seen, sum(table.rows for table in alike), on_edges)):
                roles.notes.append(f'Not a label: "{name}" of {staged.name} ({reason}). --label overrides this.')
            else:
                roles.labels.append(name)
                values.append(staged.label_values[index])
        kept.append(replace(staged, roles=roles, label_values=values))
    return kept


def _starts_with_counts(table: InputTable, edges: StagedTable) -> bool:
    """Whether the first row could hold the numbers of nodes and of edges."""
    if table.head.has_header or table.banner.startswith("%"):
        return False
    src, dst = (table.head.written(name) for name in edges.roles.id_columns)
    if src.type != pa.int64() or dst.type != pa.int64() or len(src) < 3:
        return False
    return dst[0].as_py() == edges.rows - 1 and src[0].as_py() >= pc.max(pa.concat_arrays([src[1:], dst[1:]])).as_py()


def late_headers(tables: Sequence[InputTable], staged: Sequence[StagedTable], header: object) -> list[str]:
    """Under --header, the tables without ids whose first row is one too many. Without a flag, those are refused."""
    nodes = 1 + max(chunk.highest_id for table in staged for chunk in table.chunks) - tables[0].first_id
    nodes = next((table.rows for table in staged if table.what == "nodes" and table.roles.id_columns), nodes)
    pairs = zip(tables, staged, strict=True)
    late = [
        table for table, own in pairs if table.may_have_header and not own.roles.id_columns and own.rows == nodes + 1
    ]
    if header is None and _starts_with_counts(tables[0], staged[0]):
        raise doubt(tables[0], tables, ", or the numbers of nodes and edges, which --header skips")
    if header is None and late:
        raise doubt(late[0], tables, f": there are {nodes + 1:,} rows for {nodes:,} nodes")
    return [table.what for table in late if header is True]
