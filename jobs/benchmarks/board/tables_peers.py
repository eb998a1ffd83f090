"""What a skilled user writes for timed questions: features by hand, and scikit-learn on those."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

SCALES_IN_DAYS = (30, 180, 1000)
TREES = {"learning_rate": 0.05, "max_leaf_nodes": 12, "random_state": 0}


def by_hand(labels: pd.DataFrame, events: pd.DataFrame, key: str, columns: Sequence[str] = ()) -> np.ndarray:
    """For each label: the logs of recency, frequency, tenure and decayed counts, and the columns' decayed means."""
    pairs = (
        labels[["id", "time"]]
        .assign(row=np.arange(len(labels)))
        .merge(events, left_on="id", right_on=key, suffixes=("", "_event"))
    )
    pairs = pairs[pairs.when <= pairs.time]
    days = (pairs.time - pairs.when) / pd.Timedelta(days=1)

    def total(values: pd.Series) -> np.ndarray:
        return np.bincount(pairs.row, values, len(labels))

    ages = days.groupby(pairs.row).agg(["min", "max", "size"]).reindex(range(len(labels)))
    features = [*np.log1p(ages.fillna({"min": days.max(), "max": 0, "size": 0}).to_numpy().T)]
    for scale in SCALES_IN_DAYS:
        weights = np.exp(-days / scale)
        features.append(np.log1p(total(weights)))
        for column in columns:
            values = (pairs[column] - pairs[column].mean()).fillna(0)
            features.append(total(weights * values) / (total(weights) + 1e-9))
    return np.stack(features, 1)


def lags(labels: pd.DataFrame, seasons: pd.DataFrame) -> np.ndarray:
    """For each label: the logs of a player's totals in that season and in the two before it."""
    totals = seasons.assign(rows=1).groupby(["playerID", "yearID"]).sum(numeric_only=True).astype(float)
    found = [totals.reindex(pd.MultiIndex.from_arrays([labels.id, labels.time - lag])) for lag in range(3)]
    return np.log1p(np.nan_to_num(np.hstack(found), posinf=0))


def fit_and_answer(x: np.ndarray, y: np.ndarray, asked: np.ndarray, trees: bool = False) -> np.ndarray:
    """Values, or the probabilities of class 1."""
    if y.dtype.kind == "f":
        ridge = make_pipeline(StandardScaler(), Ridge(10))
        return (HistGradientBoostingRegressor(**TREES) if trees else ridge).fit(x, y).predict(asked)
    linear = make_pipeline(StandardScaler(), LogisticRegression(C=0.1, max_iter=1000))
    model = HistGradientBoostingClassifier(**TREES) if trees else linear
    return model.fit(x, y).predict_proba(asked)[:, 1]


def top_targets(scores: pd.Series, earlier: pd.DataFrame, sources: np.ndarray, count: int) -> pd.DataFrame:
    """For each source, the best targets that it has not linked to."""
    ranked = scores.sort_values(ascending=False, kind="stable").index
    linked = earlier.groupby("src").dst.agg(set)
    rows = []
    for source in sources:
        taken = linked.get(source, set()) | {source}
        rows += [(source, target) for target in ranked[: count + len(taken)] if target not in taken][:count]
    return pd.DataFrame(rows, columns=["src", "dst"])
