"""Choose the reader for a request."""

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
from distgp.ingest.outline import Shape, StagedGraph
from distgp.ingest.request import INPUTS, Request
from distgp.ingest.sources.arrays import stage_arrays
from distgp.ingest.sources.datasets import MOLECULE_SETS, Dataset
from distgp.ingest.sources.generated import BlockModelConfig, parse_config, stage_synthetic
from distgp.ingest.sources.matrices import matrix_source
from distgp.ingest.sources.objects import is_networkx, is_pyg, networkx_tables, pyg_arrays
from distgp.ingest.sources.text import model_source
from distgp.ingest.steps import Steps, Worker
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
    stage: Callable[[Steps], StagedGraph]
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


def _refuse_table_settings(request: Request, name: str, allowed: tuple[str, ...]) -> None:
    for setting, field in Request.model_fields.items():
        value = getattr(request, setting)
        is_given = value is not None and (setting in INPUTS or value != field.default)
        if is_given and setting not in ("dataset", "text_model", *allowed):
            hint = "Give --hold-out a fraction." if setting == "hold_out" else "Leave it out."
            raise InputError(f"--{setting.replace('_', '-')} does not apply to {name}. {hint}")


def _stage_dataset(worker: Worker, dataset: Dataset, request: Request, shape: Shape) -> StagedGraph:
    return stage_arrays(worker, dataset.arrays(request.directed), shape.dtype, request.missing, request.label_type)


def _named(request: Request, shape: Shape) -> Source:
    name = request.dataset
    family, _, rest = name.partition(":")
    if family.lower() == "synthetic":
        _refuse_table_settings(request, "a generated graph", ("root",))
        config = parse_config(rest)
        large = False
        if isinstance(config, BlockModelConfig):
            large = 4 * config.nodes * config.features + 16 * config.edges > LARGE_BYTES
        return Source({"dataset": name}, lambda steps: stage_synthetic(steps, name, config, shape), large)
    dataset = Dataset.named(name, request.root)
    if dataset.family == "moleculenet":
        file, label = MOLECULE_SETS[dataset.name]
        table = {"graphs": (dataset.raw_folder() / file).uri, "label": request.label or [label]}
        return _tables(request.model_copy(update=table), shape, str(dataset))
    _refuse_table_settings(request, str(dataset), ("root", "directed", "missing", "label_type"))
    identity = {"dataset": str(dataset), "root": dataset.root.uri, **request.read_options()}
    large = dataset.family == "reddit"
    return Source(identity, lambda steps: steps.here(_stage_dataset, dataset, request, shape), large)


def _tables(request: Request, shape: Shape, name: str | None = None) -> Source:
    # DuckDB takes a while to import.
    from distgp.ingest.sources.molecules import stage_molecules
    from distgp.ingest.sources.tables import TableConverter

    matrix = matrix_source(request.features)
    given = {what: [getattr(request, what)] for what in INPUTS if getattr(request, what) is not None}
    other = [what for what in given if what != "graphs"]
    if other and request.edges is None:
        raise InputError(f"--{other[0].replace('_', '-')} needs --edges.")
    if request.hold_out is not None:
        given["hold_out"] = request.hold_out
    if matrix is not None:
        del given["features"]
    sources = [(source, what) for what in given for source in given[what] if source is not None]
    tables = open_inputs(sources, Hints(request.header, request.encoding, flag_names(request)))
    roles = assign_roles(request, tables)
    source = name or tables[0].name
    embeds = any("text" in own.columns for own in roles)
    text_model = model_source(request.text_model) if embeds else ""
    if request.edges is None and "smiles" not in roles[0].columns:
        raise InputError(f'{source}: has no column "smiles". Name it with --smiles, or give --edges too.')

    def stage(steps: Steps) -> StagedGraph:
        staged = [stage_table(steps, f"table{index}", table, roles[index]) for index, table in enumerate(tables)]
        if request.edges is None:
            return stage_molecules(steps, source, staged[0], shape.dtype, request.label_type)
        return TableConverter(steps, staged, request, shape.dtype, text_model).run(source, matrix)

    pieces = [piece for table in tables for piece in table.pieces]
    files = [piece.file for piece in pieces if not isinstance(piece, MemoryTable)]
    if isinstance(matrix, Location):
        files.append(matrix)
    infos = [file.info() for file in files]
    versions = [(file.uri, info.size, info.mtime_ns) for file, info in zip(files, infos, strict=True)]
    in_memory = [piece for piece in pieces if isinstance(piece, MemoryTable)]
    contents = content_hash([in_memory, None if isinstance(matrix, Location) else matrix])
    identity = {"input": digest(versions, contents), **request.read_options()}
    cost = TEXT_COST if embeds or "smiles" in roles[0].columns else TABLE_COST
    return Source(identity, stage, cost * sum(info.size for info in infos) > LARGE_BYTES, embeds, tuple(files))


def open_source(request: Request, shape: Shape) -> Source:
    """Check the request, without reading more than the start of each file."""
    if is_pyg(request.edges) or is_networkx(request.edges):
        request = request.model_copy(update={"dataset": request.edges, "edges": None})
    given = request.dataset
    if given is None:
        return _tables(request, shape)
    if isinstance(given, str):
        return _named(request, shape)
    if is_networkx(given):
        tables, directed = networkx_tables(given)
        tables = {what: table for what, table in tables.items() if getattr(request, what) is None}
        update = {**tables, "directed": directed if request.directed is None else request.directed}
        return _tables(request.model_copy(update=update), shape, "NetworkX")
    if not is_pyg(given):
        raise InputError(
            f"The dataset is a {type(given).__name__}, but must be a name, a PyG Data or dataset, or a NetworkX graph. "
            "Give a table as `edges`."
        )
    _refuse_table_settings(request, "PyG data", ("directed", "missing", "label_type"))
    arrays = pyg_arrays(given, f"PyG {type(given).__name__}", request.directed)
    options = request.missing, request.label_type
    identity = {"data": digest(content_hash(arrays), *options)}
    return Source(identity, lambda steps: steps.here(stage_arrays, arrays, shape.dtype, *options))
