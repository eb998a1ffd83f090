"""Evidence and ranking scores against SciPy and scikit-learn."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import integrate, stats
from sklearn import metrics

from distgp.tasks.metrics import SIGNAL_ODDS, TYPICAL_EFFECT, Evidence, TestSet, cross_validated
from distgp.tasks.trials import PositivesTestSet
from tests.examples import as_items


def two_classes(scores):
    return torch.tensor(np.stack([1 - scores, scores], 1), dtype=torch.float32)[None]


@given(st.integers(0, 1000))
def test_test_labels_give_the_mann_whitney_statistic(seed):
    rng = np.random.default_rng(seed)
    truth = np.arange(150) < 40
    stated = rng.beta(1 + truth, 2)
    (result,) = TestSet(as_items(torch.arange(150)), torch.tensor(truth).long()[None]).score(two_classes(stated), [1])
    test = stats.mannwhitneyu(stated[truth], stated[~truth], False, "greater", method="asymptotic")
    assert result.evidence.deviations == pytest.approx(stats.norm.isf(test.pvalue), abs=1e-4)
    assert result.scores["brier"] == pytest.approx(metrics.brier_score_loss(truth, stated), abs=1e-6)
    assert result.scores["precision_10"] == pytest.approx(truth[np.argsort(-stated)[:10]].mean())
    assert np.sum(result.calibration, 0) == pytest.approx([150, stated.sum(), 40], abs=1e-3)


@given(st.integers(0, 1000), st.integers(2, 4))
def test_one_models_effect_is_its_auroc(seed, classes):
    labels = torch.arange(30) % classes
    scores = torch.randn(30, classes, generator=torch.manual_seed(seed)).round()
    centred = scores - scores.mean(1, keepdim=True)
    auroc = np.mean([metrics.roc_auc_score(labels == one, centred[:, one]) for one in range(classes)])
    assert cross_validated(scores[None, ..., None], labels[None])[0].effect == pytest.approx(auroc - 0.5, abs=1e-5)


@given(st.integers(0, 1000))
def test_tasks_with_other_class_sizes_get_their_own_effects(seed):
    generator = torch.manual_seed(seed)
    labels = torch.stack([torch.arange(24) % 4, (torch.arange(24) < 3) * 3, torch.arange(24) * 0])
    scores = torch.randn(3, 24, 4, 1, generator=generator).round()
    centred = (scores - scores.mean(2, keepdim=True))[..., 0]
    found = cross_validated(scores, labels)
    for task, classes in enumerate([range(4), (0, 3)]):
        auroc = np.mean([metrics.roc_auc_score(labels[task] == one, centred[task, :, one]) for one in classes])
        assert found[task].effect == pytest.approx(auroc - 0.5, abs=1e-5)
    assert found[2] == Evidence()


def test_constant_scores_show_nothing_even_if_the_labels_are_in_order():
    (evidence,) = cross_validated(torch.zeros(1, 40, 2, 3), torch.arange(40)[None] // 20)
    assert evidence.effect == pytest.approx(0, abs=1e-6)


def test_the_best_of_many_models_of_noise_is_seldom_reliable():
    """Each model scores an item by the labels of the others, through a kernel on its own noisy copy of the inputs."""
    generator = torch.manual_seed(0)
    labels = torch.arange(20) % 2
    found = []
    for _ in range(400):
        x = torch.randn(20, 16, generator=generator) + 0.5 * torch.randn(30, 20, 16, generator=generator)
        kernels = x @ x.mT * (1 - torch.eye(20))
        found += cross_validated((kernels @ torch.eye(2)[labels]).permute(1, 2, 0)[None], labels[None], torch.ones(30))
    assert 0.01 < np.mean([one.reliable for one in found]) <= 0.1


@pytest.mark.parametrize(("effect", "information"), [(0.0, 30), (0.3, 30), (-0.2, 100), (0.02, 1e4)])
def test_the_probability_of_a_signal_equals_its_integral(effect, information):
    noise = stats.norm(scale=information**-0.5)
    prior = stats.halfnorm(scale=TYPICAL_EFFECT)
    likelihood, _ = integrate.quad(lambda true: prior.pdf(true) * noise.pdf(effect - true), 0, 2, points=[abs(effect)])
    odds = SIGNAL_ODDS * likelihood / noise.pdf(effect)
    assert Evidence(effect, information).signal() == pytest.approx(odds / (1 + odds), abs=1e-4)


def test_two_sets_of_labels_add_up():
    assert Evidence(0.1, 100) + Evidence(0.4, 50) == Evidence(pytest.approx(0.2), 150)
    assert not Evidence(0.1, 100).reliable and (Evidence(0.1, 200) + Evidence(0.1, 200)).reliable
    assert not (Evidence() + Evidence()).reliable


@given(st.integers(0, 1000))
def test_ranking_scores_equal_scikit_learns(seed):
    truth = np.arange(300) < 25
    stated = np.random.default_rng(seed).beta(1 + 2 * truth, 3)
    test_set = PositivesTestSet(as_items(torch.arange(300)), torch.tensor(truth).long()[None], torch.ones(1), [])
    (result,) = test_set.score(two_classes(stated))
    best = truth[np.argsort(-stated)]
    expected = {"precision_10": best[:10].mean(), "recall_100": best[:100].sum() / 25}
    expected["average_precision"] = metrics.average_precision_score(truth, stated)
    expected["auroc"] = metrics.roc_auc_score(truth, stated)
    assert {name: result.scores[name] for name in expected} == pytest.approx(expected)


def test_a_sample_of_other_items_stands_for_all_of_them():
    """One of the others is above the positive, and it stands for 50."""
    test_set = PositivesTestSet(as_items(torch.arange(4)), torch.tensor([[0, 1, 0, 0]]), torch.tensor([50.0]), [])
    (result,) = test_set.score(two_classes(np.array([0.9, 0.8, 0.2, 0.1])))
    assert (result.scores["recall_10"], result.scores["recall_100"]) == (0, 1)
    assert result.scores["average_precision"] == pytest.approx(1 / 51)
