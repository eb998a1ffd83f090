"""One run of `predict`: apply saved prompts, and stream their answers under the user's own ids."""

from typing import Any

from distgp.executor import Executor
from distgp.io.output import TableOutput
from distgp.log import log_notes
from distgp.ops.pagerank import few_nodes
from distgp.prediction.opened import PromptsOnStore
from distgp.prediction.query import Query
from distgp.runner import TableRunner
from distgp.sampling.graph import Graph
from distgp.settings import PredictSettings
from distgp.tables.delimited import Hints
from distgp.tuning.methods import TUNERS
from distgp.tuning.saved import SavedPrompts
from distgp.tuning.spec import BLOCK, GPU_SHARE

#: Predictions from which a job repays Ray's start-up, for a tuner as cheap as GraphPrompt.
LARGE_ROWS = 3e8
#: A worker has to open the graph and the prompts, which fewer blocks of items do not repay.
MIN_BLOCKS_PER_WORKER = 16
#: `LARGE_ROWS` in nodes that get new links.
LARGE_SOURCES = 100_000


class PredictRunner(TableRunner):
    gpus = GPU_SHARE
    settings: PredictSettings

    def __init__(self, settings: PredictSettings) -> None:
        self.settings = settings
        self.saved = SavedPrompts.open(settings.prompts)
        self.stores = [self.saved.store(settings.store)]
        is_text = str(settings.out).lower().endswith((".csv", ".tsv"))
        prompts = PromptsOnStore(self.saved, self.stores[0])
        self.query = query = Query(prompts, settings, settings.items, Hints.of(settings, "items"), is_text)
        cost = TUNERS[self.saved.record.method].COST / TUNERS["graphprompt"].COST
        self.large = (
            query.count > LARGE_SOURCES if query.lists_links else len(query.tasks) * query.count * cost > LARGE_ROWS
        )

    def useful_workers(self, device: str) -> int:
        return max(super().useful_workers(device), self.query.count // BLOCK // MIN_BLOCKS_PER_WORKER)

    def run(self, output: TableOutput, executor: Executor, graph: Graph) -> Any:
        query = self.query
        executor.check_readable(self.saved.folder)
        is_few = query.items is not None and query.items.size <= few_nodes(graph)
        spec, notes = self.saved.prepared(graph, executor, is_few and query.top is None and not query.explains)
        log_notes(note for note in notes if note not in self.saved.record.notes)
        return output.write(query.table.schema, query.tables(spec, executor), "predictions")
