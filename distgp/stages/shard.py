"""Turn tables, a named dataset or a Python graph into a store."""

import codecs
import contextlib
import os
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, ByteSize, Field

from distgp.errors import InputError
from distgp.log import counted, logger
from distgp.stages.base import PathText, StageSettings, TableSource, listed
from distgp.tables.limits import MAX_PARTS

MIN_MEMORY = 128 * 10**6


def _column(value: object) -> object:
    return str(value) if isinstance(value, int) else value


def _hold_out(value: Any) -> object:
    """A fraction, or else a list of tables."""
    values = listed(value)
    if not isinstance(values, list | tuple):
        return values
    if len(values) == 1 and isinstance(values[0], str | int | float):
        with contextlib.suppress(ValueError):
            value = float(values[0])
    if isinstance(value, float):
        if not 0 < value < 1:
            raise ValueError("a fraction must lie between 0 and 1")
        return value
    return [os.fspath(table) if isinstance(table, os.PathLike) else table for table in values]


#: A column's name, or its number from 1.
Column = Annotated[str, BeforeValidator(_column)]
Columns = Annotated[list[Column], BeforeValidator(listed)]


class Settings(StageSettings):
    """Turn tables or a named dataset into a store."""

    INPUTS: ClassVar[tuple[str, ...]] = ("edges", "nodes", "graphs", "features", "labels", "texts", "hold_out", "root")

    edges: TableSource = Field(None, description="The edge table: a CSV or Parquet file, a folder or a glob.")
    nodes: TableSource = Field(None, description="The node table: ids, and any features, labels and text.")
    graphs: TableSource = Field(None, description="The graph table of a collection, or a table of SMILES.")
    dataset: TableSource = Field(
        None, description="In place of tables: planetoid:Cora, tu:MUTAG, moleculenet:ESOL, reddit, synthetic:small ..."
    )
    root: PathText | None = Field(None, description="The folder that holds the dataset's raw files.")
    out: PathText = Field(description="The store to write: a folder or an s3:// URI.")
    features: TableSource = Field(None, description="Node features kept apart: .npy, .npz, a JSON map, or a table.")
    labels: TableSource = Field(None, description="Node labels kept apart: a table, or one label per line.")
    texts: TableSource = Field(None, description="Node texts kept apart: a table, or one text per line.")
    hold_out: Annotated[Any, BeforeValidator(_hold_out)] = Field(
        None, description="Edges to keep out of the graph for link tasks: a fraction, or edge files."
    )
    directed: bool | None = Field(None, description="Keep directions. Tables are undirected without it.")
    kinds: Annotated[list[str], BeforeValidator(listed), Field(min_length=2, max_length=2)] | None = Field(
        None, description="What an edge's ends are, such as user,movie, where equal ids are different nodes."
    )
    parts: int | None = Field(None, ge=1, le=MAX_PARTS, description="By default one for each 128 MB of data.")
    partitioner: Literal["stream", "metis"] = Field("stream", description="metis needs the graph to fit --memory.")
    memory: ByteSize = Field("2GB", validate_default=True, description="What each worker may hold.")  # type: ignore[assignment]
    dtype: Literal["float32", "float16"] = Field("float32", description="How features are stored.")

    src: Column | None = Field(None, description="The column of an edge's source, by name or number.")
    dst: Column | None = Field(None, description="The column of an edge's target.")
    id: Column | None = Field(None, description="The column of a node's id.")
    graph: Column | None = Field(None, description="The column that says which graph a row belongs to.")
    weight: Column | None = Field(None, description="The column of an edge's weight.")
    text: Column | None = Field(None, description="The column of text to embed.")
    smiles: Column | None = Field(None, description="The column of SMILES in the graph table.")
    label: Columns | None = Field(None, description="The label columns, one per task. Patterns such as task_* work.")
    feature_columns: Columns | None = Field(None, description="The feature columns, in place of all that qualify.")
    ignore: Columns | None = Field(None, description="Columns to leave out.")
    label_type: Literal["auto", "class", "number"] = Field("auto", description="number makes a regression target.")
    missing: Literal["error", "mean", "zero"] = Field("error", description="What replaces a missing feature value.")
    unknown: Literal["error", "skip", "add"] = Field("error", description="What to do with ids that --nodes lacks.")
    header: bool | None = Field(None, description="Whether text tables start with column names, where that is unclear.")
    encoding: str | None = Field(None, description="Of text tables that are not Unicode or Windows-1252.")
    text_model: str = Field(
        "sentence-transformers/all-mpnet-base-v2", description="The sentence-transformers model: a hub id or a folder."
    )

    def check(self, place: str) -> None:
        tables = [key for key in self.INPUTS[:6] if getattr(self, key) is not None]
        if self.dataset is not None and tables:
            raise InputError(f"{place}: --dataset and --{tables[0]} cannot be combined. Give one of them.")
        if self.dataset is None and self.edges is None and self.graphs is None:
            raise InputError(f"{place}: give the graph as --edges FILE or --dataset NAME, or SMILES as --graphs FILE.")
        if self.root is not None and self.dataset is None:
            raise InputError(f"{place}: --root goes with --dataset. Give tables by their own paths.")
        if self.memory < MIN_MEMORY:
            raise InputError(f"{place}: --memory must be at least 128MB. Write it with a unit, such as 2GB.")
        if self.kinds and self.kinds[0] == self.kinds[1]:
            raise InputError(f"{place}: --kinds needs two different names, such as user,movie.")
        try:
            codecs.encode("", self.encoding or "utf-8")
        except (LookupError, TypeError):
            raise InputError(f'{place}: unknown --encoding "{self.encoding}". Try one such as cp1251.') from None


def execute(settings: Settings) -> str:
    """Write the store, and return its location."""
    from distgp.cluster.pool import open_executor
    from distgp.ingest.build.builder import begin, build_store
    from distgp.ingest.outline import Shape
    from distgp.ingest.request import Request
    from distgp.ingest.sources.choose import open_source
    from distgp.ingest.steps import Steps, Worker
    from distgp.io.location import Location
    from distgp.io.output import check_target, open_output
    from distgp.store.manifest import Manifest

    target, values = Location.of(settings.out), dict(settings)
    check_target(target, Manifest, settings.overwrite)
    fraction = settings.hold_out if isinstance(settings.hold_out, float) else 0.0
    shape = Shape.model_validate({key: values[key] for key in Shape.model_fields} | {"hold_out": fraction})
    values["hold_out"] = None if fraction else settings.hold_out
    request = Request.model_validate({key: values[key] for key in Request.model_fields})
    source = open_source(request, shape)
    device = settings.device if source.embeds else "cpu"
    with (
        open_output(target, Manifest, source.identity | shape.model_dump(), settings.overwrite) as output,
        open_executor(settings.workers, settings.address, large=source.large, device=device) as pool,
        pool.actors(Worker, output.scratch, int(settings.memory), pool.device) as crew,
    ):
        pool.check_shared(output.scratch)
        for file in {file.parent: file for file in source.files}.values():  # one of each folder
            pool.check_readable(file)
        if output.resumed:
            logger.info(f"Resuming the unfinished store {target}.")
        begin(output)
        steps = Steps(Worker(output.scratch, settings.memory), lambda calls: crew.map("run", calls))
        manifest = build_store(steps, output, source.stage(steps), shape, holds_out=bool(request.hold_out))

    for note in manifest.notes:
        logger.info(note)
    counts = {"graph": manifest.graphs, "node": manifest.nodes, "edge": manifest.edges}
    counts |= {"feature": manifest.node_features.width, "part": len(manifest.parts)}
    shown = [counted(count, what) for what, count in counts.items() if count or what != "graph"]
    logger.info(f"Wrote {target}: {', '.join(shown)}.")
    return target.uri
