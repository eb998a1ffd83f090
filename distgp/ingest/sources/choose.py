"""Choose the reader for an input."""

import hashlib
import pickle
from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from distgp.config import digest
from distgp.errors import InputError
from distgp.ingest.columns.chunks import stage_table
from distgp.ingest.columns.flags import flag_names
from distgp.ingest.columns.roles import assign_roles
from distgp.ingest.inputs import MemoryTable, open_inputs
from distgp.ingest.sources.arrays import stage_arrays
from distgp.ingest.sources.datasets import MOLECULE_SETS, Dataset
from distgp.ingest.sources.generated import BlockModelConfig, parse_config, stage_synthetic
from distgp.ingest.sources.matrices import matrix_source
from distgp.ingest.sources.objects import is_networkx, is_pyg, networkx_tables, pyg_arrays
from distgp.ingest.sources.text import model_source
from distgp.ingest.spec import INPUTS, InputSpec
from distgp.ingest.staged import StagedGraph, StoreOptions
from distgp.ingest.steps import StepRunner, StepWorker
from distgp.io.location import Location
from distgp.tables.sniff import Hints

#: Input of this size takes one process long enough to repay Ray's start-up.
LARGE_BYTES = 1 << 30
#: Tables are slower to read than arrays are, and SMILES and text to embed far slower.
TABLE_COST = 4
TEXT_COST = 200


@dataclass(frozen=True)
class Source:
    #: All that the store depends on, as JSON values. An interrupted run is resumed only if it is the same.
    identity: dict[str, Any]
    stage: Callable[[StepRunner], StagedGraph]
    large: bool = False
    #: Whether text is embedded, which a GPU speeds up.
    embeds: bool = False
    #: The input files that workers read.
    files: tuple[Location, ...] = ()


def content_hash(value: object) -> str:
    """Of an object in memory. Large arrays are hashed where they lie."""
    checksum = hashlib.sha256()
    stream = SimpleNamespace(write=checksum.update)
    pickle.dump(value, stream, protocol=5, buffer_callback=lambda buffer: checksum.update(buffer.raw()))
    return checksum.hexdigest()[:32]


def _refuse_table_settings(spec: InputSpec, name: str, allowed: tuple[str, ...]) -> None:
    for setting, field in InputSpec.model_fields.items():
        value = getattr(spec, setting)
        is_given = value is not None and (setting in INPUTS or value != field.default)
        if is_given and setting not in ("dataset", "text_model", *allowed):
            hint = "Give --hold-out a fraction." if setting == "hold_out" else "Leave it out."
            raise InputError(f"--{setting.replace('_', '-')} does not apply to {name}. {hint}")


def _stage_dataset(worker: StepWorker, dataset: Dataset, spec: InputSpec, options: StoreOptions) -> StagedGraph:
    return stage_arrays(worker, dataset.arrays(spec.directed), options.dtype, spec.missing, spec.label_type)


def _named(spec: InputSpec, options: StoreOptions) -> Source:
    name = spec.dataset
    family, _, rest = name.partition(":")
    if family.lower() == "synthetic":
        _refuse_table_settings(spec, "a generated graph", ("root",))
        config = parse_config(rest)
        large = False
        if isinstance(config, BlockModelConfig):
            large = 4 * config.nodes * config.features + 16 * config.edges > LARGE_BYTES
        return Source({"dataset": name}, lambda steps: stage_synthetic(steps, name, config, options), large)
    dataset = Dataset.named(name, spec.root)
    if dataset.family == "moleculenet":
        file, label = MOLECULE_SETS[dataset.name]
        table = {"graphs": (dataset.raw_folder() / file).uri, "label": spec.label or [label]}
        return _tables(spec.model_copy(update=table), options, str(dataset))
    _refuse_table_settings(spec, str(dataset), ("root", "directed", "missing", "label_type"))
    identity = {"dataset": str(dataset), "root": dataset.root.uri, **spec.read_options()}
    large = dataset.family == "reddit"
    return Source(identity, lambda steps: steps.here(_stage_dataset, dataset, spec, options), large)


def _tables(spec: InputSpec, options: StoreOptions, name: str | None = None) -> Source:
    # DuckDB takes a while to import.
    from distgp.ingest.sources.molecules import stage_molecules
    from distgp.ingest.sources.tables import TableConverter

    matrix = matrix_source(spec.features)
    given = {what: [getattr(spec, what)] for what in INPUTS if getattr(spec, what) is not None}
    other = [what for what in given if what != "graphs"]
    if other and spec.edges is None:
        raise InputError(f"--{other[0].replace('_', '-')} needs --edges.")
    if spec.hold_out is not None:
        given["hold_out"] = spec.hold_out
    if matrix is not None:
        del given["features"]
    sources = [(source, what) for what in given for source in given[what] if source is not None]
    tables = open_inputs(sources, Hints(spec.header, spec.encoding, flag_names(spec)))
    roles = assign_roles(spec, tables)
    source = name or tables[0].name
    embeds = any("text" in own.columns for own in roles)
    text_model = model_source(spec.text_model) if embeds else ""
    if spec.edges is None and "smiles" not in roles[0].columns:
        raise InputError(f'{source}: has no column "smiles". Name it with --smiles, or give --edges too.')

    def stage(steps: StepRunner) -> StagedGraph:
        staged = [stage_table(steps, f"table{index}", table, roles[index]) for index, table in enumerate(tables)]
        if spec.edges is None:
            return stage_molecules(steps, source, staged[0], options.dtype, spec.label_type)
        return TableConverter(steps, staged, spec, options.dtype, text_model).run(source, matrix)

    pieces = [piece for table in tables for piece in table.pieces]
    files = [piece.file for piece in pieces if not isinstance(piece, MemoryTable)]
    if isinstance(matrix, Location):
        files.append(matrix)
    infos = [file.info() for file in files]
    versions = [(file.uri, info.size, info.mtime_ns) for file, info in zip(files, infos, strict=True)]
    in_memory = [piece for piece in pieces if isinstance(piece, MemoryTable)]
    contents = content_hash([in_memory, None if isinstance(matrix, Location) else matrix])
    identity = {"input": digest(versions, contents), **spec.read_options()}
    cost = TEXT_COST if embeds or "smiles" in roles[0].columns else TABLE_COST
    return Source(identity, stage, cost * sum(info.size for info in infos) > LARGE_BYTES, embeds, tuple(files))


def open_source(spec: InputSpec, options: StoreOptions) -> Source:
    """Check the input, without reading more than the start of each file."""
    if is_pyg(spec.edges) or is_networkx(spec.edges):
        spec = spec.model_copy(update={"dataset": spec.edges, "edges": None})
    given = spec.dataset
    if given is None:
        return _tables(spec, options)
    if isinstance(given, str):
        return _named(spec, options)
    if is_networkx(given):
        tables, directed = networkx_tables(given)
        tables = {what: table for what, table in tables.items() if getattr(spec, what) is None}
        update = {**tables, "directed": directed if spec.directed is None else spec.directed}
        return _tables(spec.model_copy(update=update), options, "NetworkX")
    if not is_pyg(given):
        raise InputError(
            f"The dataset is a {type(given).__name__}, but must be a name, a PyG Data or dataset, or a NetworkX graph. "
            "Give a table as `edges`."
        )
    _refuse_table_settings(spec, "PyG data", ("directed", "missing", "label_type"))
    arrays = pyg_arrays(given, f"PyG {type(given).__name__}", spec.directed)
    reading = spec.missing, spec.label_type
    identity = {"data": digest(content_hash(arrays), *reading)}
    return Source(identity, lambda steps: steps.here(stage_arrays, arrays, options.dtype, *reading))
