"""One run of `tune --links`, from a store's edges to a saved prompt."""

import time
from collections.abc import Callable
from functools import partial

import torch
from pandas import DataFrame

from distgp.errors import InputError
from distgp.executor import Executor
from distgp.formats.prompts import PromptsRecord, TaskRecord
from distgp.io.output import Output
from distgp.log import log_notes
from distgp.nn.model import Model
from distgp.runner import FolderRunner
from distgp.sampling.graph import Graph
from distgp.settings import TuneSettings
from distgp.store.reader import Store
from distgp.tasks.links import LINK
from distgp.tuning.chunk_files import LABELLED, PROMPTS, TunedTask, chunk_folder, save_chunk
from distgp.tuning.links.trial import HIDDEN_SHARE, TOP, learn_and_score
from distgp.tuning.methods import baseline
from distgp.tuning.options import check_tune
from distgp.tuning.saved import save_prompts
from distgp.tuning.scores import unreliable
from distgp.tuning.spec import TunerSpec


class LinkRunner(FolderRunner[DataFrame]):
    RECORD = PromptsRecord
    on_host = True
    settings: TuneSettings

    def __init__(self, settings: TuneSettings, blank_model: Callable[..., Model]) -> None:
        """`blank_model(graph, seed)` gives the model that every folder of prompts has."""
        self._began = time.perf_counter()
        check_tune(settings)
        super().__init__(settings)
        self.blank_model = partial(blank_model, seed=settings.seed)
        self.store = Store.open(settings.store)
        self.stores = [self.store]
        check_linkable(self.store)
        self.identity = {"links": True, "seed": settings.seed, "store": self.store.manifest.fingerprint}

    def run(self, output: Output, executor: Executor, graph: Graph) -> DataFrame:
        manifest = self.store.manifest
        tested = f"{'the latest' if manifest.time else 'a random'} {HIDDEN_SHARE:.0%} of the edges"
        if manifest.held_out:
            tested = "the store's held-out edges"
        trending = ", or recent popularity" if manifest.time else ""
        notes = [
            f"Each source's top {TOP} is scored on {tested}, which nothing has learned from.",
            f"The baseline is {baseline.description(manifest, 'edge')}{trending}.",
        ]
        if self.settings.model:
            notes.append("--links does not read the model, which has seen the edges that it learns from.")
        log_notes(notes)
        weights, tested_scores = executor.once(partial(learn_and_score, seed=self.settings.seed), self.store)
        task = TaskRecord(
            name=LINK,
            classes=[0, 1],
            labelled=manifest.edges if manifest.directed else manifest.edges // 2,
            scores=tested_scores.scores,
            calibration=tested_scores.calibration,
            reliable=tested_scores.evidence.reliable,
            deviations=tested_scores.evidence.deviations,
        )
        log_notes(unreliable([task]))
        labelled = {"items": torch.zeros(0, 2, dtype=torch.int32)}
        save_chunk(chunk_folder(output.folder, 0), [TunedTask(task, {PROMPTS: weights, LABELLED: labelled})])
        model = executor.once(self.blank_model, graph)
        spec = TunerSpec("auto", {}, model, graph, "edge", seed=self.settings.seed, timed=bool(manifest.time))
        seconds = time.perf_counter() - self._began
        return save_prompts(output, self.target, spec, [task], 1, {}, links="edges", notes=notes, seconds=seconds)


def check_linkable(store: Store) -> None:
    if store.manifest.tables:
        raise InputError(
            f"{store.location} has several kinds of link. To recommend those of one table, shard it as an edge list: "
            "--edges FILE --src COLUMN --dst COLUMN --kinds A,B --time COLUMN."
        )
    if store.manifest.graphs:
        raise InputError(f"{store.location} is a collection of graphs, and links are recommended within a single one.")
    if not store.manifest.edges:
        raise InputError(f"{store.location} has no edges to recommend links from.")
