"""What a skilled user writes with scikit-learn. Each peer scores the tasks of a labels table, shares in per cent."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score, root_mean_squared_error
from sklearn.model_selection import GridSearchCV, KFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVR

from distgp.representation import molecules
from distgp.representation.statistics import tanimoto
from distgp.sampling.graph import LocalGraph
from distgp.store.reader import Store

#: A forest gains nothing from more.
FOREST_TREES = 300
#: The steps of label spreading, and the share of the labels that each adds back.
SPREADING_STEPS = 20
RESTART = 0.1


def degree(store: Path, tasks: pd.DataFrame, metric: str) -> pd.Series:
    """Logistic regression on the log of a node's degree."""
    columns = np.log1p(adjacency(store).sum(1))[:, None]
    return _scores(lambda: make_pipeline(StandardScaler(), LogisticRegression()), store, columns, tasks, metric)


def label_propagation(store: Path, tasks: pd.DataFrame, metric: str) -> pd.Series:
    """Label spreading (Zhou and others, 2004), with each class's scores divided by their sum over all nodes."""
    edges = adjacency(store)
    scale = edges.sum(1).clip(1) ** -0.5
    spread = edges.multiply(scale).multiply(scale[:, None]).tocsr()
    ids = pd.Index(pd.read_parquet(store / "nodes", columns=["id"]).id)
    scores = {}
    for task, rows in tasks.groupby("task"):
        train, test = (rows[rows.split == split] for split in ("train", "test"))
        classes, labels = np.unique(train.label, return_inverse=True)
        z = seeds = np.zeros((len(ids), len(classes)))
        seeds[ids.get_indexer(train.id), labels] = 1
        for _ in range(SPREADING_STEPS):
            z = (1 - RESTART) * (spread @ z) + RESTART * seeds
        z = (z / z.sum(0))[ids.get_indexer(test.id)]
        if metric == "auroc":
            scores[task] = roc_auc_score(test.label, (z[:, 1] - z[:, 0]) / z.sum(1).clip(1e-300))
        else:
            scores[task] = (classes[z.argmax(1)] == test.label).mean()
    return 100 * pd.Series(scores)


def boosted_trees(store: Path, tasks: pd.DataFrame, metric: str) -> pd.Series:
    """On a node's features and log degree, their means over its neighbours, and the features' two-hop means."""
    edges = adjacency(store)
    degrees = edges.sum(1)[:, None]
    mean = edges.multiply(1 / degrees.clip(1)).tocsr()
    x = np.stack(pd.read_parquet(store / "nodes", columns=["x"]).x)
    columns = np.hstack([x, mean @ x, mean @ (mean @ x), np.log1p(degrees), mean @ np.log1p(degrees)])
    return _scores(lambda: HistGradientBoostingClassifier(random_state=0), store, columns, tasks, metric)


def forest(store: Path, tasks: pd.DataFrame, metric: str) -> pd.Series:
    """On the same Morgan counts and descriptors that distgp reads."""
    rows = molecules.molecule_rows(LocalGraph(Store.open(store))).float().numpy()
    columns = np.hstack([rows[:, molecules.MORGAN], rows[:, molecules.DESCRIPTORS]])
    return _scores(lambda: RandomForestClassifier(FOREST_TREES, random_state=0), store, columns, tasks, metric)


def svr(store: Path, tasks: pd.DataFrame, metric: str) -> pd.Series:
    """The RMSE of support vector regression on the Tanimoto kernel of Morgan bits, with C chosen in five folds."""
    bits = (molecules.molecule_rows(LocalGraph(Store.open(store)))[:, molecules.MORGAN] > 0).float()
    kernel = tanimoto(bits, bits).double().numpy()
    ids = pd.Index(pd.read_parquet(store / "graphs", columns=["graph"]).graph)
    scores = {}
    for task, rows in tasks.groupby("task"):
        train, test = (rows[rows.split == split] for split in ("train", "test"))
        known, asked = (ids.get_indexer(part.graph) for part in (train, test))
        search = GridSearchCV(SVR(kernel="precomputed"), {"C": [1, 10, 100]}, cv=KFold(shuffle=True, random_state=0))
        search.fit(kernel[np.ix_(known, known)], train.label)
        scores[task] = root_mean_squared_error(test.label, search.predict(kernel[np.ix_(asked, known)]))
    return pd.Series(scores)


def adjacency(store: Path) -> scipy.sparse.csr_array:
    edges = pd.read_parquet(store / "edges", columns=["src", "dst"])
    nodes = Store.open(store).manifest.nodes
    directed = scipy.sparse.csr_array((np.ones(len(edges)), (edges.dst, edges.src)), (nodes, nodes))
    return (directed + directed.T).sign()


def _scores(model: Callable[[], Any], store: Path, columns: np.ndarray, tasks: pd.DataFrame, metric: str) -> pd.Series:
    """`columns` has the store's items in the store's order."""
    table, key = ("graphs", "graph") if "graph" in tasks else ("nodes", "id")
    ids = pd.Index(pd.read_parquet(store / table, columns=[key])[key])
    scores = {}
    for task, rows in tasks.groupby("task"):
        train, test = (rows[rows.split == split] for split in ("train", "test"))
        fitted = model().fit(columns[ids.get_indexer(train[key])], train.label)
        x = columns[ids.get_indexer(test[key])]
        if metric == "auroc":
            scores[task] = roc_auc_score(test.label, fitted.predict_proba(x)[:, 1])
        else:
            scores[task] = fitted.score(x, test.label)
    return 100 * pd.Series(scores)
