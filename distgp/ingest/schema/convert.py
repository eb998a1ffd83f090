"""Stage a schema's tables: the order of the steps, and the notes on them."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa

from distgp.config import Config, digest
from distgp.formats.manifest import (
    Column,
    LabelColumn,
    Manifest,
    NodeTable,
    Reading,
    Relation,
    TextModel,
    TimeFormat,
    TimeRange,
)
from distgp.ingest.chunks import Chunk, StagedTable, infer_labels, stage_table
from distgp.ingest.labels import describe_labels, encode_labels
from distgp.ingest.like import ShardJob, identity_columns
from distgp.ingest.schema import links
from distgp.ingest.schema.columns import (
    ColumnChoice,
    category_words,
    choose_column,
    late_column,
    stored_columns,
    with_words,
)
from distgp.ingest.schema.links import LinkedTable
from distgp.ingest.schema.spec import OpenedTable
from distgp.ingest.steps import StagedGraph, StepRunner, StepWorker, check_size
from distgp.log import counted
from distgp.settings import DeclaredType
from distgp.tables.columns import PLURALS, CellReader, given_rows
from distgp.tables.hashing import hash_keys, mix_hashes, read_keys
from distgp.tables.limits import row_slices, rows_per_slice
from distgp.tables.names import listing
from distgp.tables.table import concat_chunks
from distgp.tables.times import TimeSample, TimeWindow, find_window
from distgp.text import check_installed


class _Slices(Config):
    """The slices that one chunk has become."""

    nodes: list[str]
    edges: str
    links: int
    #: Warnings about stray cells, by column.
    warnings: dict[str, str]
    #: For each stored column, what `category_words` gives.
    words: list[dict[str, int]]


@dataclass(frozen=True)
class _SlicePlan:
    """What one table's slices hold."""

    linked: LinkedTable
    #: The relation of the table's first link column. Those of the others follow it.
    first_relation: int
    #: The names of the table's own label columns, and the labels of all tables.
    label_names: list[str]
    labels: list[LabelColumn]
    integer_ids: bool
    reader: CellReader
    text_model: TextModel | None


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


def _write_slices(worker: StepWorker, chunk: Chunk, plan: _SlicePlan) -> _Slices:
    """Write the node slices and the edge slice of one chunk."""
    table = plan.linked.table
    rows = chunk.load(worker)
    span = plan.linked.nodes(chunk)
    nodes = np.arange(span.start, span.stop)
    times = worker.array(links.TIMES, np.int64)
    exists_from = worker.array(links.EXISTS_FROM, np.int64)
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

    reader = replace(plan.reader, warnings={})
    node_slices = []
    for part in row_slices(chunk.rows, rows_per_slice(table.width)):
        x = stored_columns(rows.rows(part), table.columns, reader, plan.text_model, worker.device)
        own = hashes[part] if table.key else links.content_hashes(hashes[part], times[span][part], x[:, :exact])
        values = {name: column[part] for name, column in columns.items()}
        values |= {"hash": links.node_hashes(table.name, own), "x": links.ragged(x)}
        node_slices.append(worker.put(f"staged/nodes-{chunk.key}-{part.start}", pa.table(values)))

    edges = [pa.table(links.link_columns(nodes[:0], nodes[:0], 0, times))]
    for relation, column in enumerate(targets.drop_columns("hash").columns, plan.first_relation):
        dst = column.to_numpy()
        edges.append(pa.table(links.link_columns(nodes[dst >= 0], dst[dst >= 0], relation, exists_from)))
    name = worker.put(f"staged/edges-{chunk.key}", pa.concat_tables(edges))
    words = [category_words(rows, column) for column in table.columns]
    return _Slices(nodes=node_slices, edges=name, links=sum(map(len, edges)), warnings=reader.warnings, words=words)


@dataclass
class _GivenTable:
    """A table that the input gives, and what has been decided about it so far."""

    opened: OpenedTable
    staged: StagedTable
    #: The same table in the store under `--like` or `--append`.
    earlier: NodeTable | None
    choices: list[ColumnChoice] = field(default_factory=list)

    @property
    def time_format(self) -> TimeFormat | None:
        return self.staged.time_format(self.earlier.time_format if self.earlier else None)


class SchemaConverter:
    """Turns a schema's opened tables into slices."""

    def __init__(self, steps: StepRunner, source: str, job: ShardJob) -> None:
        self.steps = steps
        self.source = source
        self.job = job
        self.settings = job.settings
        self.like = job.like
        #: The input's tables by name. An append may lack some of the store's.
        self.given: dict[str, _GivenTable] = {}
        self.has_identities = True
        self.text_model: TextModel | None = None
        self.labels: list[LabelColumn] = []
        self.notes: list[str] = []
        self.time_samples: list[TimeSample] = []

    def run(self, opened: Sequence[OpenedTable]) -> StagedGraph:
        """Decide on every table's times and columns, follow the links, and write all slices."""
        earlier = {table.name: table for table in self.like.tables} if self.like else {}
        table_names = list(earlier) or [table.name for table in opened]
        for table in opened:
            self.given[table.name] = _GivenTable(table, self._stage(table), earlier.get(table.name))
        self._choose_columns()
        guessed = [] if self.like else self._guess_times()
        tables: list[LinkedTable] = []
        for name in table_names:
            tables.append(self._read(name, table_names, first=sum(linked.rows for linked in tables)))
        own = [linked for linked in tables if linked.table.name in self.given]

        dated = links.check_alike(self.source, tables)
        if self.like and self.like.time and not self.time_samples:
            dated = self.like.time.dated
        window = find_window(self.source, self.time_samples, dated, self.settings.time_range, self.job.stored_times)
        if span := (self.like.time if self.like else window.span(self.time_samples, dated)):
            self._leave_out_periods(span)
        for linked in own:
            linked.table = linked.table.model_copy(update={"columns": self._columns(self.given[linked.table.name])})
        nodes = sum(linked.rows for linked in tables)
        check_size(self.source, nodes, max(linked.table.width for linked in tables))
        self._link(own, tables)
        self._settle_times(tables, window, guessed)

        relations: list[Relation] = []
        written: list[_Slices] = []
        integer_ids = all(linked.table.integer_ids for linked in tables)
        for node_type, linked in enumerate(tables):
            if linked.table.name in self.given:
                written += self._write(linked, len(relations), integer_ids)
            for column, target in linked.links.items():
                relations.append(Relation(name=column, source=node_type, target=target, to_one=True))
        typed = [linked.table.model_copy(update={"rows": [linked.rows]}) for linked in tables]
        if self.like:
            typed, relations = _named_like(typed, relations, self.like)
        text_model = self.like.node_features.text_model if self.like else None
        return StagedGraph(
            source=self.source,
            nodes=nodes,
            edges=sum(one.links for one in written),
            node_slices=[name for one in written for name in one.nodes],
            edge_slices=[one.edges for one in written],
            node_features=links.flat_space(typed, str(self.text_model) if self.text_model else text_model),
            labels={"node": self.labels},
            tables=typed,
            relations=relations,
            dated=dated if any(table.time for table in typed) else None,
            notes=self.notes + describe_labels({"node": self.labels}),
            files=[file for given in self.given.values() for file in given.staged.files],
            reading=Reading(text_model=self.text_model),
            has_identities=self.has_identities,
            linked_rows=links.LINKED_ROWS if self.job.appends_to else None,
        )

    def _stage(self, opened: OpenedTable) -> StagedTable:
        """Copy a table into the scratch space, with its name in front of the places that messages cite."""
        roles = opened.roles
        if not opened.spec.key:
            roles.identity, is_whole = identity_columns(self.job.stored, opened.name, opened.input, roles)
            self.has_identities &= is_whole
        staged = stage_table(self.steps, f"table-{digest(opened.name)}", opened.input, roles, self.job.stored)
        if staged.name != f"the {opened.input.what} table":
            named = [one.model_copy(update={"origin": f'table "{opened.name}": {one.origin}'}) for one in staged.chunks]
            staged = replace(staged, chunks=named)
        return staged

    def _choose_columns(self) -> None:
        """Decide how to store the columns that have no role. An earlier store leaves only its blank ones open."""
        has_steps = any(given.time_format and given.time_format.style == "numbers" for given in self.given.values())
        for given in self.given.values():
            spec = given.opened.spec
            names = [name for name in given.opened.others if name not in (*spec.text, *spec.ignore)]
            if given.earlier:
                pairs = zip(given.earlier.columns, given.opened.others, strict=True)
                names = [name for column, name in pairs if column.type == "blank" and name in names]
            declared = {name: spec.types.get(name) for name in names}
            given.choices = self.steps.one(_choose_columns, given.staged, declared, has_steps)

    def _guess_times(self) -> list[str]:
        """Give a time column to each table of events that names none, and return those tables."""
        specs = {name: given.opened.spec for name, given in self.given.items()}
        guessed = links.undeclared_times(self.source, specs, {name: one.choices for name, one in self.given.items()})
        for name, column in guessed.items():
            given = self.given[name]
            given.opened = replace(given.opened, spec=specs[name].model_copy(update={"time": column}))
            given.staged = self._stage(given.opened)
            given.choices = [choice for choice in given.choices if choice.name != column]
            self.notes.append(
                f'Table "{name}" has no "time", so "{column}", its one column of dates, is taken for it. If its rows '
                'did not come to be then, list the column under "ignore" or "types".'
            )
        return list(guessed)

    def _leave_out_periods(self, span: TimeRange) -> None:
        """Leave out the years and months that reach into the store's times, and refuse events that only they date."""
        for given in self.given.values():
            given.choices = [choice.within(span, bool(given.opened.spec.time)) for choice in given.choices]
        if not self.like:
            self._guess_times()

    def _read(self, name: str, table_names: list[str], first: int) -> LinkedTable:
        """Read a table's labels, keys and times. `first` is the node of its first row."""
        if (given := self.given.get(name)) is None:  # An append does not give this one of the store's tables.
            assert self.like
            node_type = table_names.index(name)
            targets = {one.name: one.target for one in self.like.relations if one.source == node_type}
            return LinkedTable(self.like.tables[node_type].model_copy(update={"labels": []}), first, [], targets)
        spec = given.opened.spec
        self.notes += given.staged.notes
        labels = self._labels(name, given.staged)
        table = NodeTable(name=name, key=spec.key, time=spec.time, time_format=given.time_format, labels=labels)
        read = self.steps.map("Reading keys", links.read_keys_and_times, given.staged.chunks, table)
        self.time_samples += [sample for _, sample in read if sample]
        table = table.model_copy(update={"integer_ids": all(is_integer for is_integer, _ in read)})
        # The schema's order of links must not change the store.
        targets = {column: table_names.index(spec.links[column]) for column in sorted(spec.links, key=str.casefold)}
        return LinkedTable(table, first, given.staged.chunks, targets)

    def _labels(self, table: str, staged: StagedTable) -> list[int]:
        """Add a table's label columns to those of the graph, and return their indices."""
        first = len(self.labels)
        earlier = {label.name for label in self.like.labels.get("node", [])} if self.like else set()
        for label in infer_labels([staged], self.job.label_typing, "node", table):
            is_taken = f"{table}.{label.name}" in earlier or any(label.name == other.name for other in self.labels)
            self.labels.append(label.model_copy(update={"name": f"{table}.{label.name}"}) if is_taken else label)
        return list(range(first, len(self.labels)))

    def _columns(self, given: _GivenTable) -> list[Column]:
        """Return a table's stored columns, and note what they hold."""
        opened, choices = given.opened, given.choices
        if given.earlier:
            pairs = zip(given.earlier.columns, opened.others, strict=True)
            late = {choice.name: late_column(given.staged.name, choice) for choice in choices}
            columns = [late.get(name) or column.model_copy(update={"name": name}) for column, name in pairs]
            self.notes += _summary(opened, [column for column in late.values() if column.type != "blank"], choices)
        else:
            columns = [choice.column for choice in choices if choice.column]
            columns += [Column(name=name, type="text") for name in opened.spec.text]
            self.notes += _summary(opened, columns, choices)
        for index, column in enumerate(columns):
            if column.type == "text":
                check_installed(given.staged.name, column.name)
                self.text_model = self.text_model or self.job.text_model(self.steps)
                columns[index] = column.model_copy(update={"width": self.text_model.width})
        return columns

    def _link(self, own: list[LinkedTable], tables: list[LinkedTable]) -> None:
        """Index the keys of all `tables`, and look up the link columns of the input's `own` ones."""
        self.steps.map("Indexing keys", links.index_keys, [one for one in tables if one.table.key and one.rows])
        if self.job.appends_to:
            self.steps.one(links.find_linked_rows, tables, self.job.appends_to)
        for linked in own:
            is_strict = self.settings.unknown == "error" and not self.given[linked.table.name].opened.spec.unknown
            rules = (is_strict, self.job.appends_to is not None)
            missing = self.steps.map("Following links", links.resolve_links, linked.chunks, linked, tables, *rules)
            for column, count in zip(linked.links, map(sum, zip(*missing, strict=True)), strict=True):
                if count:
                    place = f'column "{column}" of table "{linked.table.name}"'
                    self.notes.append(
                        f"Dropped {counted(count, 'link')} to missing rows in {place}. If those rows arrive later, "
                        "append this table's file again to fill the links in."
                    )

    def _settle_times(self, tables: list[LinkedTable], window: TimeWindow, guessed: list[str]) -> None:
        blanks = self.steps.one(links.settle_times, tables, window, guessed, self.job.appends_to)
        self.notes += window.notes
        for linked, count in zip(tables, blanks, strict=True):
            if count:
                blank = f'a blank "{linked.table.time}"' if linked.table.time else "no link that gives a time"
                self.notes.append(
                    f'Warning: table "{linked.table.name}" has {counted(count, "row")} with {blank}. '
                    "Such a row is kept, but no answer sees it before a timed row links to it."
                )

    def _write(self, linked: LinkedTable, first_relation: int, integer_ids: bool) -> list[_Slices]:
        spec = self.given[linked.table.name].opened.spec
        reader = CellReader(self.job.appends_to is not None, spec.types, 'add "types: {{}: number}"')
        plan = _SlicePlan(linked, first_relation, spec.label, self.labels, integer_ids, reader, self.text_model)
        written = self.steps.map(f"Converting {linked.table.name}", _write_slices, linked.chunks, plan)
        self.notes += {name: warning for one in reversed(written) for name, warning in one.warnings.items()}.values()
        columns = [
            with_words(column, (one.words[at] for one in written)) for at, column in enumerate(linked.table.columns)
        ]
        linked.table = linked.table.model_copy(update={"columns": columns})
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
    alike = zip(relations, like.relations, strict=True)
    return renamed, [relation.model_copy(update={"name": other.name}) for relation, other in alike]


def _summary(opened: OpenedTable, columns: list[Column], choices: list[ColumnChoice]) -> list[str]:
    said = []
    for holds, plural in PLURALS.items():
        if names := [column.name for column in columns if column.type == holds]:
            said.append(f"{plural} {listing(names, whole=True)}")
    said += [f'left out "{choice.name}", which {choice.reason}' for choice in choices if choice.reason]
    notes = [f'Table "{opened.name}": {"; ".join(said)}.'] if said else []
    if dates := [choice for choice in choices if choice.is_unused_date]:
        left_out = listing([choice.name for choice in dates], whole=True)
        declared = f"types: {{{dates[0].name}: {dates[0].kept_as}}}"
        notes.append(
            f'Table "{opened.name}": left out the dates in {left_out}, because a date that was overwritten later '
            f'would give the future away. To keep one that never changes, add "{declared}".'
        )
    return notes
