"""Run sharding as steps on workers. Each step's files and result are kept, so that a killed run can resume.

Every input is first staged: it becomes slices in the scratch space, which a `StagedGraph` lists. Nodes are numbered
from 0 in the input's order. The slices are Arrow tables:

    node slices   `node`, and any of `id`, `kind`, `label_J` and `x_K`, which has the features from position K on.
                  Several slices may hold different columns of one node.
    edge slices   `src` and `dst`, and in all slices or none `weight`, `x` and `label_J`. `held` marks held-out edges.
    GRAPHS        in a collection, one row per graph with `graph`, and perhaps `group` and `label_J`.
    MEMBERSHIP    in a collection, an int32 array with each node's row in GRAPHS.

In a typed or timed graph, nodes also have `time` and `hash`, and edges have `time` and the even `edge_type` of their
relation. In a typed graph, the nodes are numbered type by type, and have their columns as the list `x`.

The nodes of a typed graph and the edges of a timed list have their identity as `row`. Those nodes and any edges may
have `seen`, which marks the rows of a file that the store has ingested before.
"""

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

from distgp.allocator import release_freed_memory
from distgp.config import Config
from distgp.errors import InputError
from distgp.formats.manifest import Dtype, FeatureSpace, GraphDescription, Level
from distgp.ingest.inputs import InputFile
from distgp.io.location import Location
from distgp.log import progress
from distgp.tables.limits import MAX_FEATURES, MAX_NODES

R = TypeVar("R")
#: A step shows a progress bar only after this long, so that short steps do not bury the notes.
QUIET_SECONDS = 3
GRAPHS = "staged/graphs"
MEMBERSHIP = "staged/membership"


@dataclass(frozen=True)
class Call:
    """One call of a step, with the name under which its result is saved."""

    name: str
    step: Callable[..., Any]
    arguments: tuple


@cache
def _result_type(step: Callable[..., Any]) -> TypeAdapter:
    return TypeAdapter(get_type_hints(step)["return"])


class StepWorker:
    """Runs steps, and gives them access to the scratch space that all workers share."""

    def __init__(self, scratch: Location, memory: int, device: str = "cpu") -> None:
        self.scratch = scratch
        self.memory = memory
        self.device = device
        self._arrays: dict[str, np.ndarray] = {}

    def run(self, call: Call) -> Any:
        """Return the saved result of a call if there is one. Otherwise run the call and save its result."""
        done = self.scratch / "done" / f"{call.name}.json"
        result_type = _result_type(call.step)
        if done.exists():
            return result_type.validate_json(done.read())
        result = call.step(self, *call.arguments)
        done.write(result_type.dump_json(result))
        pa.default_memory_pool().release_unused()
        release_freed_memory()
        return result

    def put(self, name: str, table: pa.Table) -> str:
        """Save a table in the scratch space, and return its name."""
        self.put_batches(name, table.schema, table.to_batches())
        return name

    def put_batches(self, name: str, schema: pa.Schema, batches: Iterable[pa.RecordBatch]) -> None:
        with (self.scratch / name).writer() as stream, pa.ipc.new_file(stream, schema) as writer:
            for batch in batches:
                writer.write_batch(batch)

    def get(self, name: str, batch: int | None = None) -> pa.Table:
        """Return a saved table, or one batch of it. On a local disk, only the columns that are used are read."""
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
    """Hands steps to the workers. A step takes a `StepWorker` first, and returns a small JSON-like result."""

    def __init__(self, local: StepWorker, map_calls: Callable[[list[Call]], Iterable[Any]] | None = None) -> None:
        """Run steps through `map_calls`, which must yield their results in order, or else on the `local` worker."""
        self.local = local
        self._map_calls = map_calls or (lambda calls: map(local.run, calls))
        self._counter = itertools.count(1)

    def _name(self, step: Callable[..., Any]) -> str:
        """Return the name under which a step's result is saved.

        A resumed run takes the same steps in the same order.
        """
        return f"{next(self._counter)}-{step.__name__}"

    def map(self, title: str, step: Callable[..., R], items: Sequence[Any], *shared: Any) -> list[R]:
        """Return `step(worker, item, *shared)` for each item. `title` labels the progress bar."""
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
        """Return `step(worker, *arguments)`, computed on one worker."""
        (result,) = self._map_calls([Call(self._name(step), step, arguments)])
        return result

    def here(self, step: Callable[..., R], *arguments: Any) -> R:
        """Return `step(worker, *arguments)`, computed in this process, for input that no other process has."""
        return self.local.run(Call(self._name(step), step, arguments))


class StagedGraph(GraphDescription):
    """An input that has been turned into slices in the scratch space. Its tables each list their rows as one part."""

    nodes: int
    #: The number of rows in all edge slices.
    edges: int
    graphs: int = 0
    node_slices: list[str]
    edge_slices: list[str]
    #: None if the input has no node features, in which case the store gets degree features.
    node_features: FeatureSpace | None = None
    #: Whether the times are dates, or None if there are no times.
    dated: bool | None = None

    #: Whether the input itself says which edges to hold out, by a table of them or by a time.
    marks_held_out: bool = False
    #: The files whose rows would count twice if they were applied again. An object in memory has a `content` hash.
    files: list[InputFile] = Field(default_factory=list)
    content: str | None = None

    #: The number of nodes that a table lists. Later nodes are only mentioned by edges, and bring no features.
    listed: int | None = None
    #: Under `--append`, the scratch table of the stored rows that new rows link to. They are numbered after the nodes.
    linked_rows: str | None = None
    #: Whether the input has all the columns that the identities of the store's rows cover.
    has_identities: bool = True
    #: Whether the ids of a collection's nodes, and of its graphs, merely count them.
    numbered_nodes: bool = False
    numbered_graphs: bool = False

    @property
    def inputs(self) -> list[str]:
        """The hashes by which a store knows this input if it comes again."""
        return [self.content] if self.content else [file.content for file in self.files]

    def label_names(self, level: Level) -> list[str]:
        return [f"label_{index}" for index in range(len(self.labels.get(level, [])))]


class StoreOptions(Config):
    """The settings that shape a store, whatever its input is."""

    parts: int | None = None
    partitioner: Literal["stream", "metis"] = "stream"
    dtype: Dtype = "float32"
    #: The fraction of edges to hold out.
    hold_out: float = 0.0
    seed: int = 0


def check_size(source: str, nodes: int, width: int) -> None:
    """Refuse a graph with no nodes, too many nodes, or too many features."""
    if not 0 < nodes <= MAX_NODES:
        raise InputError(f"{source}: has {nodes:,} nodes, but a store takes from 1 to {MAX_NODES:,}.")
    if width > MAX_FEATURES:
        raise InputError(f"{source}: has {width:,} features, more than the limit of {MAX_FEATURES:,}. Reduce them.")
