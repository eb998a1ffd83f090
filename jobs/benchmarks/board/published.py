"""The default beside published GNNs that were tuned for each dataset, with one task in each run."""

import time
from typing import NamedTuple

import numpy as np
import pandas as pd
from harness import quietly
from torch_geometric.io import read_planetoid_data

import distgp
from board import tasks as tables
from board.markdown import table
from board.runs import RUN, Run

PUBLIC = "public split"


class Setting(NamedTuple):
    #: The name of a fixed split, or the share of the nodes that is drawn at random.
    labels: str | float
    #: The best of GCN, GraphSAGE and GAT in Luo et al., "Classic GNNs are Strong Baselines" (NeurIPS 2024).
    published: float | None
    #: Whether the network's settings were chosen without it.
    is_set_aside: bool = False


SETS = {
    "Cora": Setting(PUBLIC, 85.1),
    "CiteSeer": Setting(PUBLIC, 73.1),
    "PubMed": Setting(PUBLIC, 81.1),
    "Photo": Setting(0.6, 96.8, is_set_aside=True),
    "Computers": Setting(0.6, 94.1, is_set_aside=True),
    "minesweeper": Setting(0.5, 97.9),
    "Facebook": Setting(0.6, None),
    "arxiv": Setting("OGB's split", None),
}


class PublishedRun(Run):
    def measure(self) -> pd.DataFrame:
        """One row for each split."""
        with quietly():
            model = distgp.pretrain(self.store, out=self.store.parent / "model", seed=self.seed, **RUN)
            return pd.DataFrame([self._row(model, task) for _, task in self._tasks().groupby("task")])

    def _tasks(self) -> pd.DataFrame:
        labels = SETS[self.name].labels
        if isinstance(labels, float):
            return tables.sampled(self.labels, int(labels * len(self.labels)), self.tasks, self.seed)
        if labels != PUBLIC:
            return tables.arxiv_split(self.labels, self.root)
        data = read_planetoid_data(str(self.root / "planetoid" / self.name / "raw"), self.name)
        split = np.where(data.train_mask, "train", "test")
        rows = pd.DataFrame({"task": 0, "id": range(len(split)), "label": data.y, "split": split})
        return rows[(data.train_mask | data.test_mask).numpy()]

    def _row(self, model: str, task: pd.DataFrame) -> dict[str, object]:
        metric = "auroc" if task.label.nunique() == 2 else "accuracy"

        def score(**options: float) -> float:
            out = self.store.parent / "prompts"
            return 100 * distgp.tune(self.store, model=model, labels=task, out=out, **RUN, **options)[metric].item()

        began = time.process_time()
        default = {"Default": score(), "CPU seconds": time.process_time() - began}
        return {"data": self.name, "metric": metric, "Without a network": score(network_seconds=0), **default}


def published_leaderboard(results: pd.DataFrame) -> str:
    lines = []
    for name, rows in results.groupby("data", sort=False):
        labels, published, is_set_aside = SETS[str(name)]
        lines.append(
            {
                "Data": f"{name}{' †' * is_set_aside}",
                "Labels": labels if isinstance(labels, str) else f"{labels:.0%} at random",
                "Score": "AUROC" if rows.metric.iloc[0] == "auroc" else "accuracy",
                **{column: f"{rows[column].mean():.1f}" for column in ("Default", "Without a network")},
                "Published": published or "",
                "CPU seconds": f"{rows['CPU seconds'].mean():.0f}" if rows["CPU seconds"].mean() > 0.5 else "<1",
            }
        )
    return table(lines)
