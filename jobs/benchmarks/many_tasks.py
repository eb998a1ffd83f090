"""What one more task of 20 labels from a table costs on Cora, and what one item's answers to 10,000 such tasks cost.

The cost of a task is the CPU time of `tune` for many tasks, less that for a few. It includes reading the labels,
cross-validating and saving. The plain loop tunes GraphPrompt on cached embeddings, and does none of those.
"""

import tempfile
import time
from functools import partial
from pathlib import Path

import harness
import numpy as np
import pandas as pd
import torch
from tuning import plain_prompt

import distgp

MANY, FEW, LOOPED, ASKED = harness.sized((1000, 50, 30, 10_000), (40, 2, 2, 5))
LABELS = 20


def labels_of(classes: pd.Series, tasks: int) -> pd.DataFrame:
    """Return tasks that each ask for one class, with as many labels inside it as outside."""
    random = np.random.default_rng(0)
    sides = [[classes.index[(classes == one) == label] for label in (0, 1)] for one in classes.unique()]
    ids = [random.choice(side, LABELS // 2, False) for task in range(tasks) for side in sides[task % len(sides)]]
    rows = np.arange(tasks * LABELS)
    return pd.DataFrame({"task": rows // LABELS, "id": np.concatenate(ids), "label": rows // (LABELS // 2) % 2})


def main() -> None:
    options = harness.arguments(__doc__)
    if options.only not in "Added tasks from a table":
        return
    store = harness.store_of(options.work, "planetoid:Cora", root=options.data)
    classes = pd.read_parquet(f"{store}/nodes", columns=["id", "label_0"]).set_index("id").label_0
    with tempfile.TemporaryDirectory() as folder:
        with harness.quietly():
            model = distgp.pretrain(store, out=f"{folder}/model", workers=1)
            vectors = distgp.embed(store, model=model, workers=1).set_index("id").z

        def seconds(method: str, tasks: int) -> float:
            settings = {"labels": labels_of(classes, tasks), "out": f"{folder}/prompts", "overwrite": True}
            start = time.process_time()
            with harness.quietly():
                distgp.tune(store, model=model, method=method, workers=1, **settings)
            return time.process_time() - start

        def rate(method: str) -> float:
            return (MANY - FEW) / (seconds(method, MANY) - seconds(method, FEW))

        looped = [
            (torch.tensor(np.stack(vectors[rows.id])), torch.tensor(rows.label.to_numpy()))
            for _, rows in labels_of(classes, LOOPED).groupby("task")
        ]
        rates = {f"distgp tune, {method}": partial(rate, method) for method in ("graphprompt", "auto")}
        rates["a plain loop of GraphPrompt"] = harness.timed(lambda: len([plain_prompt(*task) for task in looped]))
        harness.compare("Added tasks from a table", "tasks/s", rates, min(options.rounds, 3))
        seconds("auto", ASKED)
        Path(folder, "item.csv").write_text("id\n17\n")
        spent, gigabytes = harness.cost(Path(folder), "predict prompts --items item.csv --out answers.parquet")
        print(f"One item's answers to {ASKED:,} tasks, by the command: {spent:.1f} CPU seconds and {gigabytes:.1f} GB")


if __name__ == "__main__":
    main()
