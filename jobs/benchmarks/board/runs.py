"""Run the leaderboard's jobs on one set, through the public API and with no settings."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from harness import quietly

import distgp
from board import tasks as tables
from board.jobs import ERRORS, HALF, JOBS, OWN_SPLIT, WITHOUT_EARLIER, Job
from board.sets import make_store

RUN: dict[str, Any] = {"workers": 1, "overwrite": True}
#: Tasks with hundreds of labels, or on a graph of more nodes than this, are slow and vary little. They are fewer.
MANY_LABELS = 100
LARGE_GRAPH = 100_000
FEWER = 5
#: What `pretrain` takes where it trains by default.
STEPS = 300


@dataclass(frozen=True)
class Run(ABC):
    """One job of the leaderboard on one set."""

    job: str
    name: str
    root: Path
    work: Path
    tasks: int
    seed: int

    @abstractmethod
    def measure(self) -> pd.DataFrame: ...

    @cached_property
    def store(self) -> Path:
        """Each job has its own, because its models and prompts are written beside it."""
        return make_store(self.name, self.root, self.work / self.job)

    @cached_property
    def labels(self) -> pd.DataFrame:
        return tables.stored_labels(self.store)


class SetRun(Run):
    def measure(self) -> pd.DataFrame:
        """One row for each job, number of labels and task. All its columns are scores on that one task."""
        with quietly():
            return pd.concat(row for job in JOBS if self.name in job.sets for row in self._rows(job))

    @cached_property
    def models(self) -> dict[str, str]:
        """The default; and beside it the untrained one or, if it is that itself, a trained one."""
        folder = self.store.parent
        default = distgp.pretrain(self.store, out=folder / "default", seed=self.seed, **RUN)
        other, steps = ("Untrained", 0) if (Path(default) / "metrics.jsonl").exists() else ("Trained", STEPS)
        return {
            "Default": default,
            other: distgp.pretrain(self.store, out=folder / other, seed=self.seed, steps=steps, **RUN),
        }

    def _rows(self, job: Job) -> Iterator[pd.DataFrame]:
        earlier, labels = tables.earlier_and_new(self.labels) if job.earlier else (None, self.labels)
        starts = {} if earlier is None else self._starts(earlier)
        for size in job.sizes:
            tasks = self._tasks(job, labels, size)
            metric = self._metric(job, tasks)
            scores = self._tune(tasks, self.models["Default"], starts.get("all"))
            columns = {"Default": scores[metric], "Floor": scores[f"floor_{metric}"]}
            columns["Baseline"] = self._baseline(tasks, scores, metric)
            columns["Untrained"] = columns["Default"]
            if starts:
                columns |= self._with_other_histories(tasks, starts, metric)
            else:
                other = next(title for title in self.models if title != "Default")
                columns[other] = self._tune(tasks, self.models[other])[metric]
            row = pd.DataFrame(columns) * (1 if metric in ERRORS else 100)
            if job.peer:
                row[job.peer[0]] = job.peer[1](self.store, tasks, metric)
            yield row.assign(job=job.title, data=self.name, labels=str(size), metric=metric)

    def _baseline(self, tasks: pd.DataFrame, scores: pd.DataFrame, metric: str) -> pd.Series:
        """Return the baseline's scores. Those that `tune` has left out to save time are computed here."""
        found = scores.reindex(columns=[f"baseline_{metric}"]).iloc[:, 0]
        if found.notna().all():
            return found
        out = self.store.parent / "prompts"
        return distgp.tune(self.store, method="baseline", labels=tasks, out=out, **RUN).set_index("task")[metric]

    def _tasks(self, job: Job, labels: pd.DataFrame, size: int | str) -> pd.DataFrame:
        if size == OWN_SPLIT:
            is_arxiv = self.name == "arxiv"
            return (
                tables.arxiv_split(labels, self.root)
                if is_arxiv
                else tables.potency_split(labels, self.root, self.name)
            )
        count = len(labels.dropna()) // 2 if size == HALF else int(size)
        is_slow = count >= MANY_LABELS or len(labels) > LARGE_GRAPH
        draw = tables.few_shot if job.balanced else tables.sampled
        return draw(labels, count, min(FEWER, self.tasks) if is_slow else self.tasks, self.seed)

    def _metric(self, job: Job, tasks: pd.DataFrame) -> str:
        if tasks.label.dtype.kind == "f":
            return job.error
        return "auroc" if job.auroc and tasks.label.nunique() == 2 else "accuracy"

    def _tune(self, tasks: pd.DataFrame, model: str, start: str | None = None) -> pd.DataFrame:
        out = self.store.parent / "prompts"
        # Five tasks would share the time for networks, so those have a table of their own, with one task in each run.
        settings = RUN | {"network_seconds": 0}
        return distgp.tune(self.store, model=model, labels=tasks, start=start, out=out, **settings).set_index("task")

    @cached_property
    def _known(self) -> pd.Index:
        """A random half of the items."""
        return self.labels.index[np.random.default_rng(self.seed).random(len(self.labels)) < 0.5]

    def _starts(self, earlier: pd.DataFrame) -> dict[str, str]:
        histories = {"all": earlier, "shuffled": tables.shuffled(earlier, self.seed), "half": earlier.loc[self._known]}
        settings = {"model": self.models["Default"], "method": "auto", "seed": self.seed} | RUN
        return {
            name: distgp.meta(self.store, labels=tables.as_table(labels), out=self.store.parent / name, **settings)
            for name, labels in histories.items()
        }

    def _with_other_histories(self, tasks: pd.DataFrame, starts: dict[str, str], metric: str) -> dict[str, pd.Series]:
        """The unseen items are the half that one of the histories knows nothing of."""
        model = self.models["Default"]
        unseen = tasks[(tasks.split == "train") | ~tasks[self._known.name].isin(self._known)]
        return {
            WITHOUT_EARLIER: self._tune(tasks, model)[metric],
            "Shuffled": self._tune(tasks, model, starts["shuffled"])[metric],
            "Unseen": self._tune(unseen, model, starts["half"])[metric],
            "Unseen without": self._tune(unseen, model)[metric],
        }
