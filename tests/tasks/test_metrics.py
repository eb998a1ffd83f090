import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics

from distgp.tasks.metrics import TestSet
from tests.examples import as_items


@given(seed=st.integers(0, 1000), classes=st.integers(2, 5), levels=st.sampled_from([2, 5, 10**6]))
def test_scores_equal_scikit_learns_also_under_ties(seed, classes, levels):
    random = np.random.default_rng(seed)
    weights = random.integers(0, levels, (40, classes)) + np.eye(classes)[random.integers(0, classes, 40)]
    probabilities = (weights / weights.sum(1, keepdims=True)).astype(np.float32)
    truth = np.concatenate([[0, 1], random.integers(-1, classes, 38)])
    padded = torch.tensor(np.pad(probabilities, ((0, 0), (0, 2))))
    test_set = TestSet(as_items(torch.arange(40)), torch.tensor(truth)[None])
    (result,) = test_set.score(padded[None])
    true, scored = truth[truth >= 0], probabilities[truth >= 0]
    predicted = scored.argmax(1)
    assert result.scores["accuracy"] == pytest.approx(metrics.accuracy_score(true, predicted))
    assert result.scores["macro_f1"] == pytest.approx(metrics.f1_score(true, predicted, average="macro"))
    assert result.scores["auroc"] == pytest.approx(
        np.mean([metrics.roc_auc_score(true == c, scored[:, c]) for c in set(true)])
    )
    assert result.confusion == metrics.confusion_matrix(true, predicted, labels=range(len(result.confusion))).tolist()
    assert test_set.constant_scores([torch.zeros(1)]) == [
        {"majority": pytest.approx(np.bincount(true).max() / len(true))}
    ]


def test_calibration_error_and_regression_errors_by_hand():
    probabilities = torch.tensor([[[0.95, 0.05], [0.95, 0.05], [0.35, 0.65], [0.35, 0.65]]])
    (result,) = TestSet(as_items(torch.arange(4)), torch.tensor([[0, 1, 1, 1]])).score(probabilities)
    assert result.scores["calibration_error"] == pytest.approx((0.45 + 0.35) / 2)
    test_set = TestSet(as_items(torch.arange(3)), torch.tensor([[1.0, torch.nan, 5.0]]))
    assert test_set.score(torch.tensor([[[2.0], [99.0], [2.0]]]))[0].scores == {
        "mae": 2.0,
        "mse": 5.0,
        "rmse": 5**0.5,
        "r2": -0.25,
    }
    of_mean = {"mean_mae": 2.0, "mean_mse": 8.0, "mean_rmse": 8**0.5, "mean_r2": -1.0}
    assert test_set.constant_scores([torch.tensor([0.0, 2.0])]) == [of_mean]


def test_equal_test_values_have_no_r2():
    test_set = TestSet(as_items(torch.arange(3)), torch.full((1, 3), 0.1))
    assert test_set.score(torch.zeros(1, 3, 1))[0].scores.keys() == {"mae", "mse", "rmse"}
