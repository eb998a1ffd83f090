"""Write the encoder's exact embedding of every node, or of every graph of a collection."""

from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from pydantic import Field

from distgp.stages.base import GraphSettings, PathText

if TYPE_CHECKING:
    import numpy as np

    from distgp.tuning.base import TunerContext


class Settings(GraphSettings):
    POSITIONAL: ClassVar[tuple[str, ...]] = ("store",)
    FLAGS_REQUIRED: ClassVar[tuple[str, ...]] = ("out",)

    store: PathText = Field(description="The store to embed.")
    model: PathText = Field(description="A pretrained model.")
    out: PathText | None = Field(None, description="A .parquet, .csv or .tsv file.")
    level: Literal["node", "graph"] | None = Field(None, description="Default: graph for a collection, else node.")
    pooling: Literal["sum", "mean"] = Field("sum", description="How a graph's vector comes from its nodes'.")


def execute(settings: Settings) -> Any:
    """Embed a store, exactly and layer by layer. Returns the path of `out`, or without it a DataFrame."""
    import pyarrow as pa
    import torch

    from distgp.cluster.placement import open_graph
    from distgp.cluster.pool import open_executor
    from distgp.stages.applying import adapt, load_model
    from distgp.stages.table_output import open_table
    from distgp.store.reader import Store, list_column
    from distgp.tasks.items import Ids
    from distgp.tuning.base import TunerContext

    store = Store.open(settings.store)
    model = load_model(settings.model, store)
    ids = Ids(store, settings.level or ("graph" if store.manifest.graphs else "node"))
    names = [(name, column.type) for name, column in ids.columns(next(ids.every(1))).items()]
    schema = pa.schema([*names, ("z", pa.list_(pa.float32(), model.record.width))])
    with ExitStack() as stack:
        output = stack.enter_context(open_table(settings.out, settings.overwrite))
        pool = stack.enter_context(
            open_executor(settings.workers, settings.address, large=False, device=settings.device)
        )
        graph = stack.enter_context(open_graph(store, settings.placement, pool, output.scratch))
        job = TunerContext(adapt(model, graph, pool), graph, ids.level, torch.device(pool.device)), settings.pooling
        pool.once(lambda job: job[0].embeddings.key, job)
        blocks = pool.map(_vectors, job, ids.every(max(1, graph.SPAN_VALUES // model.record.width)))
        tables = (pa.table([*ids.columns(items).values(), list_column(z)], schema=schema) for items, z in blocks)
        return output.deliver(schema, tables, f"{ids.level} embeddings")


def _vectors(job: "tuple[TunerContext, str]", items: "np.ndarray") -> "tuple[np.ndarray, np.ndarray]":
    import torch

    context, pooling = job
    return items, context.vectors(context.embeddings, torch.from_numpy(items), pooling).cpu().numpy()
