"""Stage a schema's tables: the order of the steps, and the notes on them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from distgp.config import Config
from distgp.formats.manifest import Column, LabelColumn, Manifest, NodeTable, Relation, TimeFormat, TimeRange
from distgp.ingest.chunks import Chunk, StagedTable, infer_labels, stage_table
from distgp.ingest.features import check_installed, embed_texts, model_identity, model_source
from distgp.ingest.labels import describe_labels, encode_labels
from distgp.ingest.like import ShardJob, identity_columns
from distgp.ingest.schema.columns import (
    ColumnChoice,
    ColumnReading,
    choose_column,
    given_rows,
    late_column,
    stored_columns,
)
from distgp.ingest.schema.links import (
    EXISTS_FROM,
    LINKED_ROWS,
    TIMES,
    LinkedTable,
    check_alike,
    content_hashes,
    find_linked_rows,
    flat_space,
    index_keys,
    link_columns,
    node_hashes,
    ragged,
    read_keys_and_times,
    resolve_links,
    settle_times,
    undeclared_times,
)
from distgp.ingest.schema.spec import DeclaredType, OpenedTable
from distgp.ingest.steps import StagedGraph, StepRunner, StepWorker, check_size
from distgp.log import counted
from distgp.tables.hashing import hash_keys, mix_hashes, read_keys
from distgp.tables.limits import row_slices, rows_per_slice
from distgp.tables.names import listing
from distgp.tables.table import concat_chunks
from distgp.tables.times import TimeSample, TimeWindow, find_window

_PLURALS = {"number": "numbers", "category": "categories", "date": "dates", "vector": "vectors", "text": "text"}
_PLURALS["blank"] = "no values yet in"


class _Slices(Config):
    """The slices that one chunk has become."""

    nodes: list[str]
    edges: str
    links: int
    #: Warnings about stray cells, by column.
    warnings: dict[str, str]


@dataclass(frozen=True)
class _SlicePlan:
    """What one table's slices hold."""

    linked: LinkedTable
    #: The relation of each of the table's link columns.
    relations: list[int]
    #: The names of the table's own label columns, and the labels of all tables.
    label_names: list[str]
    labels: list[LabelColumn]
    integer_ids: bool
    reading: ColumnReading


def _choose_columns(
    worker: StepWorker, staged: StagedTable, types: dict[str, DeclaredType | None], has_steps: bool
) -> list[ColumnChoice]:
    sample = concat_chunks(staged.name, [chunk.load(worker).take(rows) for chunk, rows in staged.sample()])
    choices = []
    for name, declared in types.items():
        choice = choose_column(sample, name, declared, has_steps)
        if choice.column and choice.column.type == "blank":  # The sample may have missed a few values.
            found = (given_rows(chunk.load(worker), name) for chunk in staged.chunks)
            if rows := next((rows for rows in found if len(rows.data)), None):
                choice = choose_column(rows, name, declared, has_steps).model_copy(update={"may_be_time": False})
        choices.append(choice)
    return choices


def _text_width(worker: StepWorker, model: str) -> int:
    return embed_texts(pa.array([""]), model, worker.device).shape[1]


def _write_slices(worker: StepWorker, chunk: Chunk, plan: _SlicePlan) -> _Slices:
    """Write the node slices and the edge slice of one chunk."""
    table = plan.linked.table
    rows = chunk.load(worker)
    span = plan.linked.nodes(chunk)
    nodes = np.arange(span.start, span.stop)
    times = worker.array(TIMES, np.int64)
    exists_from = worker.array(EXISTS_FROM, np.int64)
    targets = worker.get(f"staged/links-{chunk.key}")
    ids = read_keys(rows, table.key) if table.key else pa.array(nodes - plan.linked.first)
    columns = {"node": nodes, "id": ids.cast(pa.int64() if plan.integer_ids else pa.string()), "time": times[span]}
    for index, name in zip(table.labels, plan.label_names, strict=True):
        columns[f"label_{index}"] = encode_labels(rows, name, plan.labels[index])
    keys = worker.get(f"staged/keys-{chunk.key}")
    columns["row"] = keys["row"] if "row" in keys.column_names else np.zeros(chunk.rows, np.int64)
    columns["seen"] = rows.lines <= chunk.seen_until
    hashes = (keys if table.key else targets)["hash"].to_numpy()
    texts = [column for column in table.columns if column.type == "text"]
    for column in () if table.key else texts:  # Hash the text, because its embedding varies between batches.
        hashes = mix_hashes(hashes, hash_keys(rows.strings(column.name)))
    exact = table.width - sum(column.width for column in texts)

    warnings: dict[str, str] = {}
    node_slices = []
    for part in row_slices(chunk.rows, rows_per_slice(table.width)):
        x = stored_columns(rows.rows(part), table.columns, plan.reading, worker.device, warnings)
        own = hashes[part] if table.key else content_hashes(hashes[part], times[span][part], x[:, :exact])
        values = {name: column[part] for name, column in columns.items()}
        values |= {"hash": node_hashes(table.name, own), "x": ragged(x)}
        node_slices.append(worker.put(f"staged/nodes-{chunk.key}-{part.start}", pa.table(values)))

    edges = [pa.table(link_columns(nodes[:0], nodes[:0], 0, times))]
    for relation, column in zip(plan.relations, targets.columns, strict=False):
        dst = column.to_numpy()
        edges.append(pa.table(link_columns(nodes[dst >= 0], dst[dst >= 0], relation, exists_from)))
    name = worker.put(f"staged/edges-{chunk.key}", pa.concat_tables(edges))
    return _Slices(nodes=node_slices, edges=name, links=sum(map(len, edges)), warnings=warnings)


class SchemaConverter:
    """Turns a schema's opened tables into slices."""

    def __init__(self, steps: StepRunner, opened: Sequence[OpenedTable], job: ShardJob) -> None:
        self.steps = steps
        self.job = job
        self.settings = job.settings
        self.like = job.like
        self.table_names = [table.name for table in (job.like.tables if job.like else opened)]
        #: The tables that were given, by their node type. An append may lack some.
        self.opened = {self.table_names.index(table.name): table for table in opened}
        self.has_identities = True
        self.text_model = ""
        self.labels: list[LabelColumn] = []
        self.notes: list[str] = []
        self.time_samples: list[TimeSample] = []

    def run(self, source: str) -> StagedGraph:
        staged = {node_type: self._stage(node_type) for node_type in self.opened}
        formats = [self._time_format(node_type, staged[node_type]) for node_type in self.opened]
        has_steps = any(written and written.style == "numbers" for written in formats)
        choices = {node_type: self._choose(node_type, staged[node_type], has_steps) for node_type in self.opened}
        guessed = {} if self.like else self._guess_times(source, choices)
        tables: list[LinkedTable] = []
        for node_type, name in enumerate(self.table_names):
            first = sum(linked.rows for linked in tables)
            if name in guessed:
                staged[node_type] = self._stage(node_type)
            if node_type in self.opened:
                tables.append(self._read(node_type, first, staged[node_type]))
            else:
                tables.append(self._without_rows(node_type, first))
        dated = check_alike(source, tables)
        if self.like and self.like.time and not self.time_samples:
            dated = self.like.time.dated
        window = find_window(source, self.time_samples, dated, self.settings.time_range, self.job.stored_times)
        if span := (self.like.time if self.like else window.span(self.time_samples, dated)):
            self._leave_out_periods(source, choices, span)
        for node_type in self.opened:
            columns = self._columns(node_type, staged[node_type], choices[node_type])
            tables[node_type] = replace(
                tables[node_type], table=tables[node_type].table.model_copy(update={"columns": columns})
            )
        nodes = sum(linked.rows for linked in tables)
        check_size(source, nodes, max(linked.table.width for linked in tables))
        self._link(tables)
        self._settle_times(tables, window, list(guessed))

        relations = [
            Relation(name=name, source=node_type, target=linked.links[name], to_one=True)
            for node_type, linked in enumerate(tables)
            for name in linked.links
        ]
        written: list[_Slices] = []
        for node_type in self.opened:
            written += self._write(
                node_type, tables[node_type], relations, all(other.table.integer_ids for other in tables)
            )
        typed = [linked.table.model_copy(update={"rows": [linked.rows]}) for linked in tables]
        if self.like:
            typed, relations = _named_like(typed, relations, self.like)
        text_model = self.like.node_features.text_model if self.like else None
        return StagedGraph(
            source=source,
            nodes=nodes,
            edges=sum(one.links for one in written),
            node_slices=[name for one in written for name in one.nodes],
            edge_slices=[one.edges for one in written],
            node_features=flat_space(typed, model_identity(self.text_model) if self.text_model else text_model),
            labels={"node": self.labels},
            tables=typed,
            relations=relations,
            dated=dated if any(table.time for table in typed) else None,
            notes=self.notes + describe_labels({"node": self.labels}),
            files=[file for table in staged.values() for file in table.files],
            has_identities=self.has_identities,
            linked_rows=LINKED_ROWS if self.job.appends_to else None,
        )

    def _without_rows(self, node_type: int, first: int) -> LinkedTable:
        """Return one of the store's tables that an append does not give."""
        assert self.like
        own = {relation.name: relation.target for relation in self.like.relations if relation.source == node_type}
        return LinkedTable(self.like.tables[node_type].model_copy(update={"labels": []}), first, [], own)

    def _stage(self, node_type: int) -> StagedTable:
        opened = self.opened[node_type]
        roles = opened.roles
        if not opened.spec.key:
            roles.identity, is_whole = identity_columns(self.job.stored, opened.name, opened.input, roles)
            self.has_identities &= is_whole
        staged = stage_table(self.steps, f"table{node_type}", opened.input, roles, self.job.stored)
        if staged.name != f"the {opened.input.what} table":
            named = [one.model_copy(update={"origin": f'table "{opened.name}": {one.origin}'}) for one in staged.chunks]
            staged = replace(staged, chunks=named)
        return staged

    def _time_format(self, node_type: int, staged: StagedTable) -> TimeFormat | None:
        return staged.time_format(self.like.tables[node_type].time_format if self.like else None)

    def _choose(self, node_type: int, staged: StagedTable, has_steps: bool) -> list[ColumnChoice]:
        """Decide how to store the columns that have no role. An earlier store leaves only its blank ones open."""
        opened = self.opened[node_type]
        names = [name for name in opened.others if name not in (*opened.spec.text, *opened.spec.ignore)]
        if self.like:
            earlier = zip(self.like.tables[node_type].columns, opened.others, strict=True)
            names = [name for column, name in earlier if column.type == "blank" and name in names]
        return self.steps.one(_choose_columns, staged, {name: opened.spec.types.get(name) for name in names}, has_steps)

    def _guess_times(self, source: str, choices: dict[int, list[ColumnChoice]]) -> dict[str, str]:
        """Give a time column to each table of events that names none, and return those columns by table."""
        specs = {opened.name: opened.spec for opened in self.opened.values()}
        guessed = undeclared_times(
            source, specs, {self.table_names[node_type]: choices[node_type] for node_type in choices}
        )
        for table, column in guessed.items():
            node_type = self.table_names.index(table)
            self.opened[node_type] = replace(
                self.opened[node_type], spec=specs[table].model_copy(update={"time": column})
            )
            choices[node_type] = [choice for choice in choices[node_type] if choice.name != column]
            self.notes.append(
                f'Table "{table}" has no "time", so "{column}", its one column of dates, is taken for it. If its rows '
                'did not come to be then, list the column under "ignore" or "types".'
            )
        return guessed

    def _leave_out_periods(self, source: str, choices: dict[int, list[ColumnChoice]], span: TimeRange) -> None:
        """Leave out the years and months that reach into the store's times, and refuse events that only they date."""
        for node_type, opened in self.opened.items():
            choices[node_type] = [choice.within(span, bool(opened.spec.time)) for choice in choices[node_type]]
        if not self.like:
            self._guess_times(source, choices)

    def _read(self, node_type: int, first: int, staged: StagedTable) -> LinkedTable:
        """Read a table's labels, keys and times. `first` is the node of its first row."""
        opened = self.opened[node_type]
        spec = opened.spec
        self.notes += staged.notes
        table = NodeTable(
            name=opened.name,
            key=spec.key,
            time=spec.time,
            time_format=self._time_format(node_type, staged),
            labels=self._labels(node_type, staged),
        )
        read = self.steps.map("Reading keys", read_keys_and_times, staged.chunks, table)
        self.time_samples += [sample for _, sample in read if sample]
        table = table.model_copy(update={"integer_ids": all(is_integer for is_integer, _ in read)})
        columns = sorted(spec.links, key=str.casefold)  # The schema's order of links must not change the store.
        return LinkedTable(
            table, first, staged.chunks, {name: self.table_names.index(spec.links[name]) for name in columns}
        )

    def _settle_times(self, tables: list[LinkedTable], window: TimeWindow, guessed: list[str]) -> None:
        blanks = self.steps.one(settle_times, tables, window, guessed, self.job.appends_to)
        self.notes += window.notes
        for linked, count in zip(tables, blanks, strict=True):
            if count:
                blank = f'a blank "{linked.table.time}"' if linked.table.time else "no link that gives a time"
                self.notes.append(
                    f'Warning: table "{linked.table.name}" has {counted(count, "row")} with {blank}. '
                    "Such a row is kept, but no answer sees it before a timed row links to it."
                )

    def _labels(self, node_type: int, staged: StagedTable) -> list[int]:
        """Add a table's label columns to those of the graph, and return their indices."""
        first = len(self.labels)
        table = self.table_names[node_type]
        earlier = {label.name for label in self.like.labels.get("node", [])} if self.like else set()
        for label in infer_labels([staged], self.settings.label_type):
            is_taken = f"{table}.{label.name}" in earlier or any(label.name == other.name for other in self.labels)
            self.labels.append(label.model_copy(update={"name": f"{table}.{label.name}"}) if is_taken else label)
        return list(range(first, len(self.labels)))

    def _columns(self, node_type: int, staged: StagedTable, choices: list[ColumnChoice]) -> list[Column]:
        """Return a table's stored columns, and note what they hold."""
        opened = self.opened[node_type]
        if self.like:
            earlier = zip(self.like.tables[node_type].columns, opened.others, strict=True)
            late = {choice.name: late_column(staged.name, choice) for choice in choices}
            columns = [late.get(name) or column.model_copy(update={"name": name}) for column, name in earlier]
            self.notes += _summary(opened, [column for column in late.values() if column.type != "blank"], choices)
        else:
            columns = [choice.column for choice in choices if choice.column]
            columns += [Column(name=name, type="text") for name in opened.spec.text]
            self.notes += _summary(opened, columns, choices)
        for index, column in enumerate(columns):
            if column.type == "text":
                check_installed(staged.name, column.name)
                self.text_model = model_source(self.settings.text_model)
                columns[index] = column.model_copy(update={"width": self.steps.one(_text_width, self.text_model)})
        return columns

    def _link(self, tables: list[LinkedTable]) -> None:
        """Index all keys, and look every link column up in them."""
        self.steps.map("Indexing keys", index_keys, [one for one in tables if one.table.key and one.rows])
        if self.job.appends_to:
            self.steps.one(find_linked_rows, tables, self.job.appends_to)
        rules = (self.settings.unknown == "error", self.job.appends_to is not None)
        for linked in (tables[node_type] for node_type in self.opened):
            missing = self.steps.map("Following links", resolve_links, linked.chunks, linked, tables, *rules)
            for column, count in zip(linked.links, map(sum, zip(*missing, strict=True)), strict=True):
                if count:
                    place = f'column "{column}" of table "{linked.table.name}"'
                    self.notes.append(
                        f"Dropped {counted(count, 'link')} to missing rows in {place}. If those rows arrive later, "
                        "append this table's file again to fill the links in."
                    )

    def _write(
        self, node_type: int, linked: LinkedTable, relations: list[Relation], integer_ids: bool
    ) -> list[_Slices]:
        own = {relation.name: number for number, relation in enumerate(relations) if relation.source == node_type}
        numbers = [own[name] for name in linked.links]
        spec = self.opened[node_type].spec
        reading = ColumnReading(self.text_model, self.job.stored is not None, set(spec.types))
        plan = _SlicePlan(linked, numbers, spec.label, self.labels, integer_ids, reading)
        written = self.steps.map(f"Converting {linked.table.name}", _write_slices, linked.chunks, plan)
        self.notes += {name: warning for one in reversed(written) for name, warning in one.warnings.items()}.values()
        return written


def _named_like(
    tables: list[NodeTable], relations: list[Relation], like: Manifest
) -> tuple[list[NodeTable], list[Relation]]:
    """Return tables and relations with the earlier store's names for columns that the new export spells otherwise."""
    renamed = []
    for table, earlier in zip(tables, like.tables, strict=True):
        pairs = zip(table.columns, earlier.columns, strict=True)
        columns = [column.model_copy(update={"name": other.name}) for column, other in pairs]
        renamed.append(table.model_copy(update={"columns": columns}))
    links = zip(relations, like.relations, strict=True)
    return renamed, [relation.model_copy(update={"name": other.name}) for relation, other in links]


def _summary(opened: OpenedTable, columns: list[Column], choices: list[ColumnChoice]) -> list[str]:
    said = []
    for holds, plural in _PLURALS.items():
        if names := [column.name for column in columns if column.type == holds]:
            said.append(f"{plural} {listing(names)}")
    said += [f'left out "{choice.name}", which {choice.reason}' for choice in choices if choice.reason]
    notes = [f'Table "{opened.name}": {"; ".join(said)}.'] if said else []
    if dates := [choice for choice in choices if choice.is_unused_date]:
        left_out = listing([choice.name for choice in dates])
        declared = f"types: {{{dates[0].name}: {dates[0].kept_as}}}"
        notes.append(
            f'Table "{opened.name}": left out the dates in {left_out}, because a date that was overwritten later '
            f'would give the future away. To keep one that never changes, add "{declared}".'
        )
    return notes
