"""Apply saved prompts, and stream their answers under the user's own ids."""

from collections.abc import Iterator
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, ClassVar

from pydantic import Field

from distgp.log import logger
from distgp.stages.base import GraphSettings, PathText, TableSource
from distgp.store.records import TaskRecord

if TYPE_CHECKING:
    import numpy as np
    import pyarrow as pa

    from distgp.tasks.items import Ids
    from distgp.tuning.predictor import PredictRequest

#: Probabilities per question, which bounds a worker's memory.
VALUES = 1 << 22
#: Predictions from which a job repays Ray's start-up, for a tuner as cheap as GraphPrompt.
LARGE_ROWS = 3e8


class Settings(GraphSettings):
    POSITIONAL: ClassVar[tuple[str, ...]] = ("prompts",)
    INPUTS: ClassVar[tuple[str, ...]] = ("items",)
    FLAGS_REQUIRED: ClassVar[tuple[str, ...]] = ("out",)

    prompts: PathText = Field(description="The result of `distgp tune`.")
    out: PathText | None = Field(None, description="A .parquet, .csv or .tsv file.")
    store: PathText | None = Field(None, description="Another store with the same features. Default: the one tuned on.")
    items: TableSource = Field(None, description="A table of the nodes, pairs or graphs to score. Default: all.")
    skip_unknown: bool = Field(False, description="Leave out rows whose ids are not in the store.")


def execute(settings: Settings) -> Any:
    """Predict with saved prompts. Returns the path of `out`, or without it a DataFrame."""
    from distgp.cluster.placement import open_graph
    from distgp.cluster.pool import open_executor
    from distgp.stages.table_output import open_table
    from distgp.stages.tune import GPU_SHARE
    from distgp.tasks.items import Ids
    from distgp.tuning.methods import TUNERS
    from distgp.tuning.predictor import Predicting
    from distgp.tuning.saved import SavedPrompts
    from distgp.tuning.spec import TunerSpec

    saved = SavedPrompts.open(settings.prompts)
    record, store = saved.record, saved.store(settings.store)
    ids = Ids(store, record.level)
    items = None if settings.items is None else _read_items(settings, ids)
    chunks = [saved.tasks(number) for number in range(record.chunks)]
    if record.failed:
        logger.warning(f"{record.failed:,} tasks failed in tuning, and have no predictions.")
    counts = {"node": store.manifest.nodes, "edge": store.manifest.edges, "graph": store.manifest.graphs}
    rows = record.tasks * (counts[record.level] if items is None else len(items))
    large = rows * TUNERS[record.method].COST / TUNERS["graphprompt"].COST > LARGE_ROWS
    layout = _Layout(chunks, ids)
    with ExitStack() as stack:
        output = stack.enter_context(open_table(settings.out, settings.overwrite))
        pool = stack.enter_context(
            open_executor(settings.workers, settings.address, large=large, device=settings.device, gpus=GPU_SHARE)
        )
        pool.check_readable(saved.folder)
        graph = stack.enter_context(open_graph(store, settings.placement, pool, output.scratch))
        spec, _ = pool.once(TunerSpec.prepared, saved.spec(graph, pool.device))
        answers = pool.map(Predicting.answer, Predicting(spec, saved.folder), _questions(chunks, ids, items))
        return output.deliver(layout.schema, (layout.table(*answer) for answer in answers), "predictions")


def _read_items(settings: Settings, ids: "Ids") -> "np.ndarray":
    """The distinct items, in the order of their first rows."""
    import numpy as np

    from distgp.tables.table import read_table
    from distgp.tasks.items import item_columns

    table = read_table(settings.items, "items")
    items, known = ids.resolve(table, item_columns(table, ids.level)[1], settings.skip_unknown)
    if not known.all():
        logger.info(f"Skipped {(~known).sum():,} rows of {table.name} with unknown ids.")
    return items[known][np.sort(np.unique(items[known], axis=0, return_index=True)[1])]


def _questions(chunks: list[list[TaskRecord]], ids: "Ids", items: "np.ndarray | None") -> "Iterator[PredictRequest]":
    from distgp.tuning.predictor import PredictRequest
    from distgp.tuning.spec import BLOCK

    for number, tasks in enumerate(chunks):
        sound = [position for position, task in enumerate(tasks) if task.error is None]
        outputs = max(len(task.classes) if task.classes else 1 for task in tasks)
        blocks = ids.every(BLOCK) if items is None else (items[n : n + BLOCK] for n in range(0, len(items), BLOCK))
        for block in blocks if sound else ():
            size = max(1, VALUES // (len(block) * outputs))
            yield from (PredictRequest(number, sound[n : n + size], block) for n in range(0, len(sound), size))


class _Layout:
    """The predictions table. `label` is an integer, a float or a string, whichever holds every task's answers."""

    def __init__(self, chunks: list[list[TaskRecord]], ids: "Ids") -> None:
        import numpy as np
        import pyarrow as pa

        from distgp.tuning.scores import label_type

        self.chunks, self.ids = chunks, ids
        tasks = [task for chunk in chunks for task in chunk]
        label = label_type([label for task in tasks for label in task.classes or ()])
        if label == pa.int64() and any(task.classes is None for task in tasks):
            label = pa.float64()
        item = ids.columns(np.zeros((0, 2) if ids.level == "edge" else 0, np.int64))
        names = [("task", label_type([task.name for task in tasks])), *((k, v.type) for k, v in item.items())]
        self.schema = pa.schema([*names, ("label", label), ("score", pa.float32())])

    def table(self, question: "PredictRequest", answers: "np.ndarray", scores: "np.ndarray | None") -> "pa.Table":
        import numpy as np
        import pyarrow as pa

        from distgp.tuning.scores import label_array

        tasks = [self.chunks[question.chunk][position] for position in question.tasks]
        count, kind = len(question.items), self.schema.field("label").type
        names = label_array([task.name for task in tasks], self.schema.field("task").type)
        if scores is None:
            label, score = pa.array(answers.ravel()).cast(kind), pa.nulls(answers.size, pa.float32())
        else:
            first = np.cumsum([0, *(len(task.classes or ()) for task in tasks[:-1])])
            classes = label_array([label for task in tasks for label in task.classes or ()], kind)
            label, score = classes.take((answers + first[:, None]).ravel()), pa.array(scores.ravel())
        item = self.ids.columns(np.concatenate([question.items] * len(tasks)))
        return pa.table(
            [names.take(np.arange(len(tasks)).repeat(count)), *item.values(), label, score], schema=self.schema
        )
