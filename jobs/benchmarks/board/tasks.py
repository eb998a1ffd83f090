"""The leaderboard's tasks, as labels tables. They follow from the seed, so every column is scored on the same ones."""

from pathlib import Path

import numpy as np
import pandas as pd

import distgp

#: A task is scored on at most this many of the labelled items that it does not train on.
TEST_ITEMS = 4000
#: A tag or an assay is drawn only if it has this many items to spare in each class.
SPARE = 10
#: The tags or assays that count as new; the others are the earlier ones.
NEW_ONE_IN = 3


def stored_labels(store: Path) -> pd.DataFrame:
    """One column for each of the store's labels, blank where unlabelled, under the items' own ids."""
    info = distgp.info(store)
    table, key = ("graphs", "graph") if info["collection"] else ("nodes", "id")
    columns = [f"label_{index}" for index in range(len(info["labels"]))]
    return pd.read_parquet(store / table, columns=[key, *columns]).set_index(key)


def _rows(task: int, labels: pd.Series, train: np.ndarray, tested: pd.Index) -> pd.DataFrame:
    are_classes = (labels % 1 == 0).all()
    test = labels[labels.index.isin(tested)].drop(train, errors="ignore")
    if are_classes:
        test = test[test.isin(labels[train])]
    parts = [labels[train].to_frame("label").assign(split="train"), test.to_frame("label").assign(split="test")]
    return pd.concat(parts).reset_index().assign(task=task).astype({"label": int if are_classes else float})


def few_shot(labels: pd.DataFrame, shots: int, count: int, seed: int, test_items: int = TEST_ITEMS) -> pd.DataFrame:
    """So many labels of each class that has more. Where there are several columns, they take turns."""
    rng = np.random.default_rng([seed, shots])
    tested = pd.Index(rng.permutation(labels.index)[:test_items])
    if labels.shape[1] > 1:
        rarest = np.minimum((labels.loc[tested] == 0).sum(), (labels.loc[tested] == 1).sum())
        labels = labels[rng.permutation(labels.columns[rarest >= shots + SPARE])]
    tasks = []
    for task in range(count):
        column = labels.iloc[:, task % labels.shape[1]].dropna()
        classes = [members.index for _, members in column.groupby(column) if len(members) > shots]
        train = np.concatenate([rng.choice(members, shots, replace=False) for members in classes])
        tasks.append(_rows(task, column, train, tested))
    return pd.concat(tasks)


def sampled(labels: pd.DataFrame, size: int, count: int, seed: int) -> pd.DataFrame:
    """So many labels at random, in the classes' own shares."""
    rng = np.random.default_rng([seed, size])
    column = labels.iloc[:, 0].dropna()
    tested = pd.Index(rng.permutation(column.index)[: 2 * TEST_ITEMS])
    return pd.concat(
        _rows(task, column, rng.choice(column.index, size, replace=False), tested) for task in range(count)
    )


def arxiv_split(labels: pd.DataFrame, root: Path) -> pd.DataFrame:
    """OGB's: papers up to 2017 train, and those from 2019 are the test."""
    split = pd.read_parquet(root / "edges_only/arxiv/nodes.parquet").set_index("id").split
    return _rows(0, labels.iloc[:, 0], split.index[split == "train"], split.index[split == "test"])


def potency_split(labels: pd.DataFrame, root: Path, name: str) -> pd.DataFrame:
    """MoleculeACE's, in which a fifth of each cluster of molecules is the test."""
    split = pd.read_csv(root / f"moleculeace/{name}_Ki.csv").rename_axis("graph").split
    return _rows(0, labels.iloc[:, 0], split.index[split == "train"], split.index[split == "test"])


def earlier_and_new(labels: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    is_new = np.arange(labels.shape[1]) % NEW_ONE_IN == 0
    return labels.loc[:, ~is_new], labels.loc[:, is_new]


def as_table(labels: pd.DataFrame) -> pd.DataFrame:
    """A wide labels table of the columns that have two classes."""
    return labels.loc[:, labels.nunique() > 1].dropna(how="all").reset_index()


def shuffled(labels: pd.DataFrame, seed: int) -> pd.DataFrame:
    """Each item gets another's labels. The tasks still agree with each other, but not with the store."""
    return labels.set_axis(pd.Index(np.random.default_rng(seed).permutation(labels.index), name=labels.index.name))
