"""Run the papers' methods on one set, through the public API."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from harness import quietly

import distgp
from board import methods_jobs as jobs
from board import peers
from board import tasks as tables
from board.jobs import TABULAR_SETS
from board.methods_stopping import follow
from board.runs import RUN, Run


class MethodRun(Run):
    """Its `job` is a key of `SETS_BY_JOB`."""

    def measure(self) -> pd.DataFrame:
        """One row for each method, number of labels and task; or for each check of a run that is followed."""
        rows = {
            "methods": self._methods,
            "presets": self._presets,
            "meta": self._from_starts,
            "stopping": self._stopping,
        }
        with quietly():
            return pd.concat(rows[self.job]()).assign(job=self.job, data=self.name, metric=self.metric)

    @property
    def metric(self) -> str:
        """As for the defaults: the rare classes of the tabular sets call for AUROC."""
        return "auroc" if self.name in TABULAR_SETS else "accuracy"

    def _methods(self) -> Iterator[pd.DataFrame]:
        default = self._pretrain("default", {})
        rivals = {shots: self._rivals(self._tasks(self.labels, shots, self.tasks), default) for shots in jobs.SHOTS}
        for pairing in jobs.METHODS:
            for shots, scores in zip(jobs.SHOTS, self._beside_untrained(pairing, self.tasks), strict=True):
                yield scores.join(rivals[shots])

    def _rivals(self, tasks: pd.DataFrame, default: str) -> pd.DataFrame:
        """Return the scores of the default recipe and, on nodes, of label propagation."""
        rivals = pd.DataFrame({"Default": self._tune(tasks, default, {}).Score})
        if "graph" in tasks:
            return rivals
        return rivals.assign(Propagation=peers.label_propagation(self.store, tasks, self.metric))

    def _presets(self) -> Iterator[pd.DataFrame]:
        for pairing in jobs.PRESETS:
            yield from self._beside_untrained(pairing, min(self.tasks, jobs.PRESET_TASKS))

    def _stopping(self) -> Iterator[pd.DataFrame]:
        for pairing in jobs.METHODS:
            checks = follow(self.store, pairing.pretrain["method"], jobs.STOPPING_STEPS, self.seed)
            yield checks.assign(method=pairing.title)

    def _pretrain(self, title: str, settings: dict[str, Any]) -> str:
        out = self.store.parent / title
        return distgp.pretrain(self.store, out=out, seed=self.seed, **settings, **RUN)

    def _tune(self, tasks: pd.DataFrame, model: str, settings: dict[str, Any]) -> pd.DataFrame:
        out = self.store.parent / "prompts"
        scores = distgp.tune(self.store, model=model, labels=tasks, out=out, **settings, **RUN).set_index("task")
        return 100 * scores[[self.metric, f"floor_{self.metric}"]].set_axis(["Score", "Floor"], axis=1)

    def _tasks(self, labels: pd.DataFrame, shots: int, count: int) -> pd.DataFrame:
        return tables.few_shot(labels, shots, count, self.seed, jobs.TEST_ITEMS)

    def _beside_untrained(self, pairing: jobs.Pairing, count: int) -> Iterator[pd.DataFrame]:
        trained = self._pretrain("trained", pairing.pretrain)
        untrained = self._pretrain("untrained", pairing.pretrain | {"steps": 0})
        for shots in jobs.SHOTS:
            tasks = self._tasks(self.labels, shots, count)
            scores = self._tune(tasks, trained, pairing.tune)
            scores["Untrained"] = self._tune(tasks, untrained, pairing.tune).Score
            yield scores.assign(method=pairing.title, labels=str(shots))

    def _from_starts(self) -> Iterator[pd.DataFrame]:
        """`meta` reads the labels of half of the items, or of every other class. The tasks come from the rest."""
        model = self._pretrain("trained", {"method": "graphcl"})
        labels = self.labels.dropna().astype(int)
        splits = {
            "New items": np.random.default_rng(self.seed).random(len(labels)) < 0.5,
            "New classes": (labels.iloc[:, 0] % 2 == 0).to_numpy(),
        }
        for title, is_read in splits.items():
            earlier = tables.as_table(labels[is_read])
            out = self.store.parent / "start"
            start = distgp.meta(self.store, model=model, labels=earlier, out=out, seed=self.seed, **RUN)
            tasks = self._tasks(labels[~is_read], jobs.META_SHOTS, self.tasks)
            scores = self._tune(tasks, model, {"start": start})
            scores["Cold"] = self._tune(tasks, model, {"method": "all-in-one"}).Score
            yield scores.assign(method=title, labels=str(jobs.META_SHOTS))
