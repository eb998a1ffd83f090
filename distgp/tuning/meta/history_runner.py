"""One run of `meta --method auto`, from a table of earlier tasks to a saved start."""

import torch

from distgp.errors import InputError
from distgp.executor import Executor
from distgp.formats.prompts import StartRecord
from distgp.io.output import Output
from distgp.io.tensors import save_tensors
from distgp.log import counted, log_notes, logger
from distgp.nn.model import Model
from distgp.representation import molecules
from distgp.representation.context import ModelOnGraph
from distgp.runner import FolderRunner
from distgp.sampling.graph import Graph
from distgp.settings import MetaSettings
from distgp.store.reader import Store
from distgp.tables.delimited import Hints
from distgp.tasks.table import TableTasks
from distgp.tuning.auto.earlier_tasks import learn_history
from distgp.tuning.auto.earlier_views import LOW_TRUST
from distgp.tuning.base import GPU_SHARE
from distgp.tuning.options import history_options
from distgp.tuning.scoring import read_labels
from distgp.tuning.start import SEEN, START


class HistoryRunner(FolderRunner[str]):
    RECORD = StartRecord
    gpus = GPU_SHARE
    settings: MetaSettings

    def __init__(self, settings: MetaSettings) -> None:
        self.options = history_options(settings)
        super().__init__(settings)
        self.store = Store.open(settings.store)
        self.stores = [self.store]
        self.model = Model.load_for(settings.model, self.store)
        self.model.check_plain("meta")
        reading = (settings.skip_unknown, None, settings.multi_label, Hints.of(settings, "labels"))
        self.table = TableTasks(settings.labels, self.store, None, *reading)
        self.table.refuse_times("meta")
        if self.table.level == "edge":
            raise InputError("meta: auto learns from the labels of nodes or of graphs, and these are of edges.")
        self.large = molecules.is_large(self.store.manifest)
        self.schedule = {"seed": settings.seed, "steps": settings.steps, "store": self.store.manifest.fingerprint}
        self.identity = self.schedule | {"model": self.model.record.fingerprint, "labels": self.table.fingerprint}

    def run(self, output: Output, executor: Executor, graph: Graph) -> str:
        level = self.table.level
        log_notes(self.table.notes)
        tasks = self.table.without_test_rows()
        labels = sum(len(task.train.labels) for task in tasks)
        logger.info(f"Learning from {counted(labels, 'label')} of {counted(len(tasks), f'earlier {level} task')}.")
        molecules.precompute(graph, level, executor)
        model = self.model.transferred(graph, executor)
        context = ModelOnGraph(model, graph, level, torch.device(executor.device), self.settings.seed)
        steps = self.settings.steps
        history = executor.once(lambda context: learn_history(context, tasks, steps), context)
        trust = round(float(history["trust"]), 2)
        if trust < LOW_TRUST:
            logger.warning(
                "the earlier labels can hardly be predicted from this store, so new tasks will give them little "
                "weight. Check that their ids are this store's."
            )
        read = read_labels(tasks, graph.graphs if level == "graph" else graph.nodes)
        record = StartRecord(
            files=save_tensors(output.folder, START, history) | save_tensors(output.folder, SEEN, read),
            method="auto",
            options=self.options,
            model=self.model.record.fingerprint,
            level=level,
            features=self.store.manifest.node_features,
            schedule=self.schedule | {"tasks": len(tasks), "labels": labels, "trust": trust},
        )
        output.commit(record)
        logger.info(f"Wrote the start {self.target}.")
        return self.target.uri
