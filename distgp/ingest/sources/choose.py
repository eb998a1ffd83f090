"""Choose the reader for a request."""

import hashlib
import pickle
from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from distgp.config import digest
from distgp.errors import InputError
from distgp.ingest.outline import Shape, StagedGraph
from distgp.ingest.request import INPUTS, ReadOptions, Request
from distgp.ingest.sources.arrays import stage_arrays
from distgp.ingest.sources.datasets import MOLECULE_SETS, Dataset
from distgp.ingest.sources.generated import BlockModelConfig, parse_config, stage_synthetic
from distgp.ingest.sources.objects import is_networkx, is_pyg, networkx_tables, pyg_arrays
from distgp.ingest.steps import Steps, Worker
from distgp.io.location import Location
from distgp.tables.table import is_path

#: Input of this size takes one process long enough to repay Ray's start-up.
LARGE_BYTES = 1 << 30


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
    pickler = pickle.Pickler(
        SimpleNamespace(write=checksum.update), 5, buffer_callback=lambda buffer: checksum.update(buffer.raw())
    )
    pickler.dump(value)
    return checksum.hexdigest()[:32]


def _refuse_table_settings(request: Request, name: str, allowed: tuple[str, ...]) -> None:
    for key, field in Request.model_fields.items():
        value = getattr(request, key)
        if (
            key not in ("dataset", "text_model", *allowed)
            and value is not None
            and (key in INPUTS or value != field.default)
        ):
            hint = "Give --hold-out a fraction." if key == "hold_out" else "Leave it out."
            raise InputError(f"--{key.replace('_', '-')} does not apply to {name}. {hint}")


def _stage_dataset(worker: Worker, dataset: Dataset, options: ReadOptions, shape: Shape) -> StagedGraph:
    return stage_arrays(worker, dataset.arrays(options.directed), shape.dtype, options.missing, options.label_type)


def _named(request: Request, shape: Shape) -> Source:
    name, options = request.dataset, request.options
    family, _, rest = name.partition(":")
    if family.lower() == "synthetic":
        _refuse_table_settings(request, "a generated graph", ("root",))
        config = parse_config(rest)
        size = 4 * config.nodes * config.features + 16 * config.edges if isinstance(config, BlockModelConfig) else 0
        return Source({"dataset": name}, lambda steps: stage_synthetic(steps, name, config, shape), size > LARGE_BYTES)
    dataset = Dataset.named(name, request.root)
    if dataset.family == "moleculenet":
        file, label = MOLECULE_SETS[dataset.name]
        table = {"graphs": (dataset.raw_folder() / file).uri, "label": request.label or [label]}
        return _tables(request.model_copy(update=table), shape, str(dataset))
    _refuse_table_settings(request, str(dataset), ("root", "directed", "missing", "label_type"))
    identity = {"dataset": str(dataset), "root": dataset.root.uri, **options.model_dump(mode="json")}
    return Source(
        identity, lambda steps: steps.here(_stage_dataset, dataset, options, shape), dataset.family == "reddit"
    )


def _tables(request: Request, shape: Shape, name: str | None = None) -> Source:
    from distgp.ingest.sources.tables import Tables  # DuckDB takes a while to import.

    tables = Tables(request, shape.dtype, name)
    files = [(file.uri, (info := file.info()).size, info.mtime_ns) for file in tables.files]
    in_memory = [piece for table in tables.inputs if not table.files for piece in table.pieces]
    matrix = None if is_path(tables.matrix) else tables.matrix
    identity = {"input": digest(files, content_hash([in_memory, matrix])), **request.options.model_dump(mode="json")}
    # Tables are slower to read than arrays are, and SMILES and text to embed far slower.
    size = sum(size for _, size, _ in files) * (200 if tables.embeds or "smiles" in tables.roles[0].columns else 4)
    return Source(identity, tables.stage, size > LARGE_BYTES, tables.embeds, tuple(tables.files))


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
        tables = {key: table for key, table in tables.items() if getattr(request, key) is None}
        update = {**tables, "directed": directed if request.directed is None else request.directed}
        return _tables(request.model_copy(update=update), shape, "NetworkX")
    if not is_pyg(given):
        raise InputError(
            f"The dataset is a {type(given).__name__}, but must be a name, a PyG Data or dataset, or a NetworkX graph. "
            "Give a table as `edges`."
        )
    _refuse_table_settings(request, "PyG data", ("directed", "missing", "label_type"))
    arrays = pyg_arrays(given, f"PyG {type(given).__name__}", request.directed)
    return Source(
        {"data": digest(content_hash(arrays), request.missing, request.label_type)},
        lambda steps: steps.here(stage_arrays, arrays, shape.dtype, request.missing, request.label_type),
    )
