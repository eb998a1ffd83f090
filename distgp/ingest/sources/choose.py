"""Choose the reader for an input, and check the input before any work starts."""

import hashlib
import pickle
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from types import SimpleNamespace
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from distgp.config import digest
from distgp.errors import InputError
from distgp.executor import Executor
from distgp.formats.manifest import Level
from distgp.ingest import like as earlier
from distgp.ingest.arrays import (
    has_node_times,
    is_networkx,
    is_pyg,
    networkx_tables,
    pyg_arrays,
    stage_arrays,
    timed_tables,
)
from distgp.ingest.chunks import StagedTable, stage_table
from distgp.ingest.features import check_categories
from distgp.ingest.inputs import (
    EDGE_INPUTS,
    INPUTS,
    InputTable,
    MemoryTable,
    flag_names,
    flagged_columns,
    header_in_doubt,
    open_inputs,
    with_header,
)
from distgp.ingest.labels import LabelTyping, label_values, why_no_label
from distgp.ingest.like import ShardJob
from distgp.ingest.matrices import matrix_source
from distgp.ingest.roles import Roles, assign_roles
from distgp.ingest.schema.convert import SchemaConverter
from distgp.ingest.schema.hetero import as_hetero, hetero_arrays, stage_hetero
from distgp.ingest.schema.spec import open_table, read_schema
from distgp.ingest.sources.datasets import MOLECULE_SETS, BlockModelConfig, Dataset, parse_config, stage_synthetic
from distgp.ingest.steps import StagedGraph, StepRunner, StepWorker
from distgp.io.location import Location
from distgp.io.output import Output
from distgp.log import logger
from distgp.settings import InputSettings
from distgp.store.cache import CODE_VERSION
from distgp.tables.columns import summary, type_of
from distgp.tables.delimited import Hints
from distgp.tables.limits import MAX_CLASSES
from distgp.text import model_source

#: Input of this size takes one process long enough to repay Ray's start-up.
LARGE_BYTES = 1 << 30
#: The cost of a byte of tables, and of SMILES or text to embed, relative to a byte of arrays.
TABLE_COST = 4
TEXT_COST = 200

Stage = Callable[[StepRunner], StagedGraph]


@dataclass(frozen=True)
class Source:
    """An input that has been checked, and the function that stages it."""

    #: All that the store depends on, as JSON values. An interrupted run is resumed only if it is the same.
    identity: dict[str, Any]
    stage: Stage
    large: bool = False
    #: Whether text is embedded, which a GPU speeds up.
    embeds: bool = False
    #: The input files that workers read.
    files: tuple[Location, ...] = ()
    #: Whether its tables have no rows at all.
    is_empty: bool = False

    @contextmanager
    def steps(self, output: Output, executor: Executor, memory: int) -> Iterator[StepRunner]:
        """Check that all workers can read the input and write the output, and yield a runner of steps on them."""
        executor.check_shared(output.scratch)
        for file in {file.parent: file for file in self.files}.values():  # Check one file of each folder.
            executor.check_readable(file)
        scratch = output.scratch / CODE_VERSION  # Other code may have other steps, so its results are not reused.
        with executor.actors(partial(StepWorker, scratch, memory, executor.device), "run") as map_calls:
            yield StepRunner(StepWorker(scratch, memory), map_calls)


def content_hash(value: object) -> str:
    """Return a hash of an object in memory. Large arrays are hashed without a copy."""
    checksum = hashlib.sha256()
    stream = SimpleNamespace(write=checksum.update)
    pickle.dump(value, stream, protocol=5, buffer_callback=lambda buffer: checksum.update(buffer.raw()))
    return checksum.hexdigest()[:32]


def _read_options(settings: InputSettings) -> dict[str, Any]:
    """Return the settings that say how the input is read, as JSON values."""
    left_out = {"dataset", "root", "tables", "like", *INPUTS}
    return settings.model_dump(mode="json", include=InputSettings.model_fields.keys() - left_out)


def _refuse_table_settings(settings: InputSettings, name: str, allowed: tuple[str, ...]) -> None:
    """Refuse the settings that do not apply to the input called `name`, which are all but the `allowed` ones."""
    for setting, field in InputSettings.model_fields.items():
        value = getattr(settings, setting)
        is_given = value is not None and (setting in INPUTS or value != field.default)
        if is_given and setting not in ("dataset", "text_model", "like", *allowed):
            hint = "Give --hold-out a fraction." if setting == "hold_out" else "Leave it out."
            raise InputError(f"--{setting.replace('_', '-')} does not apply to {name}. {hint}")


def _named(job: ShardJob) -> Source:
    """Return the source for a generated graph, or for one of PyG's datasets."""
    settings = job.settings
    name = settings.dataset
    family, _, rest = name.partition(":")
    if family.lower() == "synthetic":
        _refuse_table_settings(settings, "a generated graph", ("root",))
        config = parse_config(rest)
        size = 4 * config.nodes * config.features + 16 * config.edges if isinstance(config, BlockModelConfig) else 0
        stage = partial(stage_synthetic, source=name, config=config, options=job.options)
        return Source({"dataset": name}, stage, size > LARGE_BYTES)
    dataset = Dataset.named(name, settings.root)
    if dataset.family == "moleculenet":
        file, label = MOLECULE_SETS[dataset.name]
        job = job.with_settings(graphs=(dataset.raw_folder() / file).uri, label=settings.label or [label])
        return _tables(ShardJob(job.settings, job.options), str(dataset))
    _refuse_table_settings(settings, str(dataset), ("root", "directed", "missing", "label_type"))

    def stage_dataset(worker: StepWorker) -> StagedGraph:
        arrays = dataset.arrays(settings.directed)
        return stage_arrays(worker, arrays, job.options.dtype, settings.missing, job.label_typing)

    identity = {"dataset": str(dataset), "root": dataset.root.uri, **_read_options(settings)}
    return Source(identity, lambda steps: steps.here(stage_dataset), dataset.family == "reddit")


def _from_files(
    settings: InputSettings, tables: Sequence[InputTable], stage: Stage, embeds: bool, matrix: Any = None
) -> Source:
    """Return a source whose identity covers the sizes and times of its files, and the content of tables in memory."""
    pieces = [piece for table in tables for piece in table.pieces]
    files = [piece.file for piece in pieces if not isinstance(piece, MemoryTable)]
    if isinstance(matrix, Location):
        files.append(matrix)
    infos = [file.info() for file in files]
    versions = [(file.uri, info.size, info.mtime_ns) for file, info in zip(files, infos, strict=True)]
    in_memory = [piece for piece in pieces if isinstance(piece, MemoryTable)]
    contents = content_hash([in_memory, None if isinstance(matrix, Location) else matrix])
    identity = {"input": digest(versions, contents), **_read_options(settings)}
    cost = TEXT_COST if embeds or tables[0].what == "graphs" else TABLE_COST
    is_empty = matrix is None and not any(len(table.head.data) for table in tables)
    return Source(
        identity, stage, cost * sum(info.size for info in infos) > LARGE_BYTES, embeds, tuple(files), is_empty
    )


def _schema(job: ShardJob) -> Source:
    """Return the source for the linked tables of `--schema`."""
    settings, like = job.settings, job.like
    allowed = ("tables", "unknown", "label_type", "header", "encoding", "separator", "time_range")
    _refuse_table_settings(settings, "--schema, which says what each table's columns are", allowed)
    if settings.unknown == "add":
        raise InputError("--unknown add does not apply to --schema. Add the missing rows, or pass --unknown skip.")
    schema = read_schema(settings.tables, like, may_lack_tables=job.appends_to is not None)
    opened = [open_table(name, spec, settings, like) for name, spec in schema.tables.items()]
    if job.stored:
        for table in opened:
            earlier.refuse_further_columns(job.stored, table.name, table.input, table.spec.named_columns)
    embeds = any(table.spec.text for table in opened) or bool(like and like.node_features.text_model)

    def stage(steps: StepRunner) -> StagedGraph:
        graph = SchemaConverter(steps, schema.name, job).run(opened)
        return earlier.with_reading(graph, settings, {table.name: (table.input, table.roles) for table in opened})

    source = _from_files(settings, [table.input for table in opened], stage, embeds)
    source.identity["schema"] = digest([(table.name, table.spec.model_dump()) for table in opened])
    return source


def _open_tables(job: ShardJob, has_matrix: bool) -> list[InputTable]:
    """Open the tables of `--edges`, `--nodes` and the like. The edge table, if there is one, comes first."""
    settings = job.settings
    given = {what: [getattr(settings, what)] for what in INPUTS if getattr(settings, what) is not None}
    other = [what for what in given if what != "graphs"]
    if other and settings.edges is None:
        raise InputError(f"--{other[0].replace('_', '-')} needs --edges.")
    if settings.hold_out is not None:
        given["hold_out"] = settings.hold_out
    if has_matrix:
        del given["features"]
    sources = [(source, what) for what in given for source in given[what] if source is not None]
    marks = (table.decimal for table in job.like.reading.tables.values()) if job.like else ()
    hints = Hints(
        None, settings.encoding, settings.separator, flag_names(settings), decimal=next(filter(None, marks), None)
    )
    return open_inputs(sources, hints, settings.header, job.stored is not None)


def _tables(job: ShardJob, name: str | None = None) -> Source:
    """Return the source for an edge list with its node and graph tables, or for a table of SMILES."""
    # DuckDB is slow to import.
    from distgp.ingest.sources.molecules import stage_molecules
    from distgp.ingest.sources.tables import TableConverter

    stored = job.stored
    if stored and job.settings.edges is None and stored.node_features.origin != "atoms":
        job = job.with_settings(edges=earlier.no_edges(stored))
    matrix = matrix_source(job.settings.features)
    tables = _open_tables(job, matrix is not None)
    if job.like:
        job = job.with_settings(**earlier.earlier_columns(job.settings, job.like, tables))
    settings = job.settings
    roles = assign_roles(settings, tables)
    has_identities = True
    if roles[0].columns.keys() & {"weight", "time", "smiles"}:  # Other rows do no harm if they come twice.
        roles[0].identity, has_identities = earlier.identity_columns(stored, tables[0].what, tables[0], roles[0])
    for table, own, flagged in zip(tables, roles, flagged_columns(settings, tables), strict=True):
        if job.like:
            earlier.reuse_encoder(job.like, table, own)
        if stored:
            known = [*own.columns.values(), *flagged.get("ignore", [])]
            earlier.refuse_further_columns(stored, table.what, table, known)
        if len(table.head.data) or not stored:
            logger.info(summary(table.head, table.what in with_header(tables), own.types))
        check_limits(table, own, job.label_typing)
    source = name or tables[0].name
    if stored and not name:
        source = " and ".join(table.name for table in tables if len(table.head.data))
    if embeds := any("text" in own.columns for own in roles):
        job = job.with_settings(text_model=model_source(settings.text_model))
    if settings.edges is None and "smiles" not in roles[0].columns:
        raise InputError(f'{source}: has no column "smiles". Name it with --smiles, or give --edges too.')

    def stage(steps: StepRunner) -> StagedGraph:
        staged = [stage_table(steps, f"table{at}", table, roles[at], stored) for at, table in enumerate(tables)]
        if settings.edges is None:
            graph = stage_molecules(steps, source, staged[0], job.options.dtype, job.label_typing)
        elif late := late_headers(tables, staged, settings.header):
            again = job.with_settings(header=with_header(tables) + late, text_model=settings.text_model)
            return _tables(again, name).stage(steps)
        else:
            staged = without_false_labels(staged)
            graph = TableConverter(steps, staged, job, tables[0].first_id).run(source, matrix)
        graph = graph.model_copy(update={"files": staged[0].files, "has_identities": has_identities})
        read = {table.what: (table, own.roles) for table, own in zip(tables, staged, strict=True)}
        return earlier.with_reading(graph, settings, read)

    result = _from_files(settings, tables, stage, embeds, matrix)
    if roles[0].identity:
        result.identity["rows"] = roles[0].identity
    return result


def _pyg(job: ShardJob) -> Source:
    """Return the source for PyG objects. Their hash lets a store recognise them if they are appended again."""
    settings, given = job.settings, job.settings.dataset
    missing, label_type = settings.missing, settings.label_type
    if hasattr(given, "node_types"):
        _refuse_table_settings(settings, "HeteroData", ("missing", "label_type", "time_range"))
        typed = hetero_arrays(given)
        content = digest(content_hash(typed), missing, label_type, settings.time_range)
        call: tuple = (stage_hetero, typed, job)
    else:
        _refuse_table_settings(settings, "PyG data", ("directed", "missing", "label_type"))
        arrays = pyg_arrays(given, f"PyG {type(given).__name__}", settings.directed)
        content = digest(content_hash(arrays), missing, label_type)
        call = (stage_arrays, arrays, job.options.dtype, missing, job.label_typing)
    return Source({"data": content}, lambda steps: steps.here(*call).model_copy(update={"content": content}))


def open_source(job: ShardJob) -> Source:
    """Choose the reader for a job's input, and check the input without reading more than the start of each file."""
    given = job.settings.dataset
    if job.stored and not job.stored.tables and job.settings.directed is None and (is_pyg(given) or is_networkx(given)):
        job = job.with_settings(directed=job.stored.directed)  # A few new edges may not show it.
    if job.like and given is None and bool(job.like.tables) == (job.settings.tables is not None):
        job = job.with_settings(**earlier.earlier_flags(job.settings, job.like))
    settings = job.settings
    if settings.hold_out_after is not None and settings.time is None:
        raise InputError("--hold-out-after needs an edge list, and its column of times as --time COLUMN.")
    if settings.time_range and settings.time is None and settings.tables is None and given is None:
        raise InputError("--time-range needs times. Name the edge list's column of times with --time COLUMN.")
    if settings.time is not None and (settings.hold_out is not None or job.options.hold_out):
        raise InputError("--hold-out would keep later edges in the graph. With --time, use --hold-out-after TIME.")
    if is_pyg(settings.edges) or is_networkx(settings.edges):
        given = settings.edges
        job = job.with_settings(dataset=given, edges=None)
    if is_pyg(given) and has_node_times(given) and (job.like is None or job.like.tables):
        given = as_hetero(given, job.like.relations if job.like else [])  # Only a typed graph's nodes can have times.
        job = job.with_settings(dataset=given, directed=None)
    if job.options.dtype != "float32" and (settings.tables is not None or hasattr(given, "node_types")):
        raise InputError("A typed graph's columns are kept in float32. Leave out --dtype.")
    if settings.tables is not None:
        return _schema(job)
    if given is None:
        return _tables(job)
    if isinstance(given, str):
        return _named(job)
    if is_networkx(given):
        tables, directed = networkx_tables(given)
        tables = {what: table for what, table in tables.items() if getattr(job.settings, what) is None}
        directed = directed if settings.directed is None else settings.directed
        return _tables(job.with_settings(**tables, directed=directed), "NetworkX")
    may_be_timed = job.like is None or job.like.time
    if is_pyg(given) and may_be_timed and (timed := timed_tables(given, job.settings.directed)):
        return _tables(job.with_settings(**timed), f"PyG {type(given).__name__}")
    if is_pyg(given):
        return _pyg(job)
    raise InputError(
        f"The dataset is a {type(given).__name__}, but must be a name, a PyG Data or dataset, or a NetworkX graph. "
        "Give a table as `edges`."
    )


def check_limits(table: InputTable, roles: Roles, typing: LabelTyping) -> None:
    """Refuse too many classes or categories as soon as the first chunk shows them."""
    head = table.head
    if len(head.data) <= MAX_CLASSES:
        return
    for name in () if roles.found_labels else roles.labels:
        level: Level = "edge" if table.what in EDGE_INPUTS else "graph" if table.what == "graphs" else "node"
        typing.column(table.name, level, name, [label_values(head, name)], are_indices=True)
    for name in roles.features if roles.named else roles.types:
        if head.array(name).type == pa.string() and (roles.types.get(name) or type_of(head.head(), name)) == "category":
            words = pc.split_pattern(head.array(name), "|").flatten()
            check_categories(table.name, name, pc.count_distinct(words).as_py())


def without_false_labels(tables: Sequence[StagedTable]) -> list[StagedTable]:
    """Drop the columns that are only named like labels. Held-out edges are judged together with the edges."""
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
    """Return whether the first row of an edge list could hold the numbers of nodes and of edges."""
    if table.head.has_header or table.banner.startswith("%"):
        return False
    src, dst = (table.head.written(name) for name in edges.roles.id_columns)
    if src.type != pa.int64() or dst.type != pa.int64() or len(src) < 3:
        return False
    return dst[0].as_py() == edges.rows - 1 and src[0].as_py() >= pc.max(pa.concat_arrays([src[1:], dst[1:]])).as_py()


def late_headers(tables: Sequence[InputTable], staged: Sequence[StagedTable], header: object) -> list[str]:
    """Return the tables without ids that have one row too many, which `--header` then takes for a header.

    If the user has said nothing about headers, such tables are refused.
    """
    nodes = 1 + max(chunk.highest_id for table in staged for chunk in table.chunks) - tables[0].first_id
    nodes = next((table.rows for table in staged if table.what == "nodes" and table.roles.id_columns), nodes)
    pairs = zip(tables, staged, strict=True)
    late = [
        table for table, own in pairs if table.may_have_header and not own.roles.id_columns and own.rows == nodes + 1
    ]
    if header is None and _starts_with_counts(tables[0], staged[0]):
        raise header_in_doubt(tables[0], tables, ", or the numbers of nodes and edges, which --header skips")
    if header is None and late:
        raise header_in_doubt(late[0], tables, f": there are {nodes + 1:,} rows for {nodes:,} nodes")
    return [table.what for table in late if header is True]
