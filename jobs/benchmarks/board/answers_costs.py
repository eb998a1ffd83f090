"""What top lists cost on large generated graphs, each as a command of its own."""

from pathlib import Path

import numpy as np
import pandas as pd
from harness import quietly

import distgp
from board.costs import cost
from board.runs import RUN
from board.tasks import stored_labels

NODES = "synthetic:reddit,nodes=1000000,edges=20000000,features=128"
TASKS = 1000
SHOTS = 10
USERS = ITEMS = 100_000
RATINGS = 5_000_000
#: Users and items fall into so many tastes, and this share of a user's ratings is in their own.
TASTES = 200
LOYALTY = 0.7


def measure_answer_costs(work: Path) -> pd.DataFrame:
    return pd.DataFrame([*_top_links(work / "ratings"), *_top_items(work / "million")])


def _top_items(work: Path) -> list[dict[str, object]]:
    """`predict` finds the cache as `tune` has left it."""
    with quietly():
        store = distgp.shard(dataset=NODES, out=work / "store", **RUN)
        model = distgp.pretrain(store, out=work / "model", **RUN)
    classes = stored_labels(Path(store)).label_0
    members = list(classes.groupby(classes).groups.values())
    rng = np.random.default_rng(0)
    tables = []
    for task in range(TASKS):
        items = [*rng.choice(members[task % len(members)], SHOTS, replace=False), *rng.choice(classes.index, SHOTS)]
        tables.append(
            pd.DataFrame({"task": task, "id": items, "label": [1] * SHOTS + [0] * SHOTS}).drop_duplicates("id")
        )
    labels = pd.concat(tables)
    rows = []
    for title, table in (("of two classes", labels), ("of positives alone", labels[labels.label == 1])):
        with quietly():
            distgp.tune(store, model=model, labels=table, out=work / "prompts", **RUN)
        job = f"`predict --top 100` for {TASKS:,} tasks {title}, on a million nodes"
        rows.append(
            {"Job": job} | cost("predict", work / "prompts", "--top", 100, out="top.parquet", empty_cache=False)
        )
    return rows


def _top_links(work: Path) -> list[dict[str, object]]:
    """Users' and items' degrees have heavy tails."""
    rng = np.random.default_rng(0)
    users = np.concatenate([np.arange(USERS), (USERS * rng.random(RATINGS - USERS) ** 2).astype(int)])
    taste = np.where(rng.random(RATINGS) < LOYALTY, users % TASTES, (TASTES * rng.random(RATINGS) ** 2).astype(int))
    items = taste + TASTES * (ITEMS // TASTES * rng.random(RATINGS) ** 3).astype(int)
    with quietly():
        store = distgp.shard(
            edges=pd.DataFrame({"src": users, "dst": items}), kinds="user,item", out=work / "store", **RUN
        )
    tuning = cost("tune", store, "--links", "--overwrite", out=work / "prompts")
    listing = cost("predict", work / "prompts", "--top", 10, out="top.parquet")
    size = f"{USERS:,} users, {ITEMS:,} items and {RATINGS:,} ratings"
    return [
        {"Job": f"`tune --links` on {size}"} | tuning,
        {"Job": "`predict --top 10` for all of those users"} | listing,
    ]
