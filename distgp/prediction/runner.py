"""The run of `predict`, which streams answers under the user's own ids."""

from typing import Any

from distgp.executor import Executor
from distgp.io.output import TableOutput
from distgp.log import log_notes
from distgp.prediction.query import Query
from distgp.prediction.selection import PromptsOnStore
from distgp.runner import TableRunner
from distgp.sampling.graph import Graph
from distgp.settings import PredictSettings
from distgp.tables.delimited import Hints
from distgp.tuning.base import BLOCK, GPU_SHARE
from distgp.tuning.methods import TUNERS
from distgp.tuning.prompt_set import PromptSet

#: The number of predictions from which a job is worth starting Ray for, with a tuner as cheap as GraphPrompt.
LARGE_ROWS = 3e8
#: The fewest blocks of items for which it pays that another worker opens the graph and the prompts.
MIN_BLOCKS_PER_WORKER = 16
#: For up to this many items, arrays that neither the model nor the cache has are computed only where they are needed.
FEW_ITEMS = 256
#: The number of sources from which recommending links is worth starting Ray for.
LARGE_SOURCES = 100_000


class PredictRunner(TableRunner):
    """The runner of `predict`."""

    gpus = GPU_SHARE
    settings: PredictSettings

    def __init__(self, settings: PredictSettings) -> None:
        self.settings = settings
        self.saved = PromptSet.open(settings.prompts)
        self.stores = [self.saved.store(settings.store)]
        is_text = str(settings.out).lower().endswith((".csv", ".tsv"))
        prompts = PromptsOnStore(self.saved, self.stores[0])
        self.query = query = Query(prompts, settings, settings.items, Hints.of(settings, "items"), is_text)
        cost = self.saved.tuner_class.COST / TUNERS["graphprompt"].COST
        self.large = (
            query.count > LARGE_SOURCES if query.lists_links else len(query.tasks) * query.count * cost > LARGE_ROWS
        )

    def useful_workers(self, device: str) -> int:
        return max(super().useful_workers(device), self.query.count // BLOCK // MIN_BLOCKS_PER_WORKER)

    def run(self, output: TableOutput, executor: Executor, graph: Graph) -> Any:
        query = self.query
        executor.check_readable(self.saved.folder)
        is_few = query.items is not None and query.items.ids.size <= FEW_ITEMS
        spec, notes = self.saved.prepared(graph, executor, is_few and query.top is None and not query.explains)
        log_notes(note for note in notes if note not in self.saved.record.notes)
        return output.write(query.table.schema, query.tables(spec, executor), "predictions")
