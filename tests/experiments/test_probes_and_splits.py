import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.datasets import make_classification
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC, LinearSVC

from distgp import InputError
from distgp.experiments.adgcl import Outcome, best_of, probe_checkpoints
from distgp.experiments.collection import GRID, Split, group_split, k_folds, kernel_svm, linear_svm, svm_weights


def problem(classes):
    x, y = make_classification(200, 8, n_informative=4, n_classes=classes, flip_y=0.1, random_state=0)
    return x * np.arange(1, 9) + 3, 2 * y  # classes need not be consecutive


@pytest.mark.parametrize("cost", [1e-3, 1.0, 1e3])
def test_the_solver_finds_liblinears_weights(cost):
    x, y = problem(2)
    signs = torch.tensor(np.stack([y - 1, (y - 1) * (np.arange(200) < 12)])).double()  # the second is separable
    found = svm_weights(torch.tensor(x), signs, cost, torch.zeros(2, 8).double())
    for weights, count in zip(found, (200, 12), strict=True):
        expected = LinearSVC(C=cost, dual=False, fit_intercept=False, tol=1e-10).fit(x[:count], y[:count]).coef_[0]
        assert weights.numpy() == pytest.approx(expected, rel=1e-3, abs=1e-5)


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize(("probe", "plain"), [(linear_svm, LinearSVC(dual=False, tol=1e-8)), (kernel_svm, SVC())])
def test_a_probe_predicts_as_scikit_learns_search_does(probe, plain, classes):
    (x, y), train = problem(classes), np.arange(100)
    search = make_pipeline(StandardScaler(), GridSearchCV(plain, {"C": GRID})).fit(x[train], y[train])
    assert np.array_equal(probe(x, train, y[train]), search.predict(x))


def test_too_few_graphs_for_the_search_are_refused():
    with pytest.raises(InputError, match="part of 8 graphs is too small"):
        linear_svm(np.eye(8), np.arange(8), np.arange(8) % 2)


@pytest.mark.parametrize("values", [False, True])
def test_the_epoch_is_picked_by_validation_labels_alone(values):
    """One checkpoint is right on the validation part and wrong on the test part; the other is the reverse."""
    y = np.arange(60) % 2
    split, labels = Split(*np.split(np.arange(60), [30, 45])), y.astype(np.float32) if values else y
    fools, flatters = (
        np.where(np.isin(np.arange(60), part), 1 - y, y)[:, None] for part in (split.test, split.validation)
    )
    for checks in ([fools, flatters], [flatters, fools]):
        scores = probe_checkpoints(checks, labels, [split], kernel=True).scores
        expected = {"ridge": 1} if values else {"linear SVM": 0, "kernel SVM": 0}
        assert {name: score[0] for name, score in scores.items()} == pytest.approx(expected, abs=0.01)


def test_each_fold_picks_its_own_candidate():
    one = Outcome(np.array([0.9, 0.1]), {"probe": np.array([0.1, 0.8])}, 0.2)
    other = Outcome(np.array([0.5, 0.5]), {"probe": np.array([0.7, 0.3])}, 0.4)
    best = best_of([one, other])
    assert best.scores["probe"].tolist() == [0.1, 0.3] and best.drop_ratio == pytest.approx(0.3)


@given(st.integers(0, 2**63 - 1), st.integers(2, 10))
def test_folds_are_disjoint_stratified_and_test_everything_once(seed, count):
    labels = (np.arange(120) % 4 == 0).astype(np.int64)
    splits = k_folds(labels, count, seed)
    assert sorted(np.concatenate([split.test for split in splits])) == list(range(120))
    for split in splits:
        assert sorted(np.concatenate([split.train, split.validation, split.test])) == list(range(120))
        assert all(abs(labels[part].sum() - len(part) / 4) <= 1 for part in vars(split).values())


@given(st.lists(st.integers(0, 30), min_size=1, max_size=80))
def test_a_scaffold_split_keeps_groups_whole(groups):
    split, groups = group_split(np.array(groups)), np.array(groups)
    assert sorted(np.concatenate([*vars(split).values()])) == list(range(len(groups)))
    assert sum(len(set(groups[part])) for part in vars(split).values()) == len(set(groups))
    assert len(split.train) <= 0.8 * len(groups) + 1e-9


def test_the_rarest_scaffolds_are_tested():
    split = group_split(np.array([7, 5, 5, 5, 9, 5, 5, 2, 2, 4]))
    assert (split.validation.tolist(), split.test.tolist()) == ([4], [0])
