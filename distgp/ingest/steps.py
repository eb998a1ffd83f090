"""Sharding as steps that workers run. A step's files and result are kept, so that a killed run goes on."""

import itertools
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal, TypeVar, get_type_hints

import numpy as np
import pyarrow as pa
from pydantic import Field, TypeAdapter

from distgp.config import Config
from distgp.errors import InputError
from distgp.formats.manifest import Dtype, FeatureSpace, GraphDescription, Level
from distgp.ingest.inputs import InputFile
from distgp.io.location import Location
from distgp.log import progress
from distgp.tables.limits import MAX_FEATURES, MAX_NODES

R = TypeVar("R")
#: A step that ends sooner shows no progress bar, which would only bury what shard has to say.
QUIET_SECONDS = 3
GRAPHS = "staged/graphs"
MEMBERSHIP = "staged/membership"


@dataclass(frozen=True)
class Call:
    name: str
    step: Callable[..., Any]
    arguments: tuple


@cache
def _result_type(step: Callable[..., Any]) -> TypeAdapter:
    return TypeAdapter(get_type_hints(step)["return"])


class StepWorker:
    """Runs steps, and gives them the scratch space that all workers share."""

    def __init__(self, scratch: Location, memory: int, device: str = "cpu") -> None:
        self.scratch = scratch
        self.memory = memory
        self.device = device
        self._arrays: dict[str, np.ndarray] = {}

    def run(self, call: Call) -> Any:
        done = self.scratch / "done" / f"{call.name}.json"
        result_type = _result_type(call.step)
        if done.exists():
            return result_type.validate_json(done.read())
        result = call.step(self, *call.arguments)
        done.write(result_type.dump_json(result))
        pa.default_memory_pool().release_unused()
        return result

    def put(self, name: str, table: pa.Table) -> str:
        self.put_batches(name, table.schema, table.to_batches())
        return name

    def put_batches(self, name: str, schema: pa.Schema, batches: Iterable[pa.RecordBatch]) -> None:
        with (self.scratch / name).writer() as stream, pa.ipc.new_file(stream, schema) as writer:
            for batch in batches:
                writer.write_batch(batch)

    def get(self, name: str, batch: int | None = None) -> pa.Table:
        """A table, or one batch of it. On a local disk, only the columns that are used are read."""
        file = self.scratch / name
        with pa.memory_map(file.path) if file.is_local else file.open() as stream:
            reader = pa.ipc.open_file(stream)
            return reader.read_all() if batch is None else pa.table(reader.get_batch(batch))

    def put_array(self, name: str, array: np.ndarray) -> None:
        with (self.scratch / name).writer() as stream:
            stream.write(np.ascontiguousarray(array).data.cast("B"))

    def array(self, name: str, dtype: type) -> np.ndarray:
        """Return an array that `put_array` has saved, mapped from disk."""
        if name not in self._arrays:
            with (self.scratch / name).on_disk() as path:
                self._arrays[name] = np.memmap(path, dtype, "r")
        return np.asarray(self._arrays[name])


class StepRunner:
    """The driver's side. A step is a function of a `StepWorker` and more, whose result is small and JSON-like."""

    def __init__(self, local: StepWorker, map_calls: Callable[[list[Call]], Iterable[Any]] | None = None) -> None:
        """`map_calls` runs calls on the workers, and yields their results in order. Without it, `local` runs them."""
        self.local = local
        self._map_calls = map_calls or (lambda calls: map(local.run, calls))
        self._counter = itertools.count(1)

    def _name(self, step: Callable[..., Any]) -> str:
        """What a result is saved under. An unfinished store resumes only if its steps keep their names and order."""
        return f"{next(self._counter)}-{step.__name__}"

    def map(self, title: str, step: Callable[..., R], items: Sequence[Any], *shared: Any) -> list[R]:
        """`step(worker, item, *shared)` for each item."""
        name = self._name(step)
        calls = [Call(f"{name}-{index}", step, (item, *shared)) for index, item in enumerate(items)]
        results = []
        update = None
        started = time.monotonic()
        with ExitStack() as stack:
            for result in self._map_calls(calls):
                results.append(result)
                if update is None and len(results) < len(calls) and time.monotonic() - started > QUIET_SECONDS:
                    update = stack.enter_context(progress(title, len(calls)))
                if update is not None:
                    update(len(results))
        return results

    def one(self, step: Callable[..., R], *arguments: Any) -> R:
        """`step(worker, *arguments)` on one worker."""
        (result,) = self._map_calls([Call(self._name(step), step, arguments)])
        return result

    def here(self, step: Callable[..., R], *arguments: Any) -> R:
        """`step(worker, *arguments)` in this process, for input that only this process has."""
        return self.local.run(Call(self._name(step), step, arguments))


class StagedGraph(GraphDescription):
    nodes: int
    #: Rows of the edge slices.
    edges: int
    graphs: int = 0
    node_slices: list[str]
    edge_slices: list[str]
    #: None asks for degree features.
    node_features: FeatureSpace | None = None
    #: None without times; else whether they are dates.
    dated: bool | None = None

    #: Whether the input itself says which edges to hold out, by a table of them or by a time.
    marks_held_out: bool = False
    #: The files whose rows would count twice if they were applied again, or else the hash of an object in memory.
    files: list[InputFile] = Field(default_factory=list)
    content: str | None = None

    #: For an append. The nodes from this one on are only named, and have no features of their own.
    listed: int | None = None
    #: The table of the store's rows that are linked to, whose `node` column continues the staged numbers.
    linked_rows: str | None = None
    #: Whether the input has all the columns that the identities of the store's rows cover.
    has_identities: bool = True
    #: Whether a collection's ids only count its nodes, and its graphs.
    numbered_nodes: bool = False
    numbered_graphs: bool = False

    @property
    def inputs(self) -> list[str]:
        """The hashes by which a store knows this input if it comes again."""
        return [self.content] if self.content else [file.content for file in self.files]

    def label_names(self, level: Level) -> list[str]:
        return [f"label_{index}" for index in range(len(self.labels.get(level, [])))]


class StoreOptions(Config):
    """The user's wishes for the store, whatever the input."""

    parts: int | None = None
    partitioner: Literal["stream", "metis"] = "stream"
    dtype: Dtype = "float32"
    #: The fraction of edges to hold out.
    hold_out: float = 0.0
    seed: int = 0


def check_size(source: str, nodes: int, width: int) -> None:
    if not 0 < nodes <= MAX_NODES:
        raise InputError(f"{source}: has {nodes:,} nodes, but a store takes from 1 to {MAX_NODES:,}.")
    if width > MAX_FEATURES:
        raise InputError(f"{source}: has {width:,} features, more than the limit of {MAX_FEATURES:,}. Reduce them.")
