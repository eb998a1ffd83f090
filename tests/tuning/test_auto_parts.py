"""The parts of the default tuner, each against a reference or a worked example."""

import numpy as np
import pytest
import scipy.optimize
import scipy.special
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import Ridge
from sklearn.metrics.pairwise import rbf_kernel
from torch.testing import assert_close

from distgp.nn.features import unit
from distgp.nn.smoothness import shared_directions, trust_in_neighbours
from distgp.ops.stacking import weigh_classifiers, weigh_regressors
from distgp.representation.context import ModelOnGraph
from distgp.representation.statistics import Statistics, gaussian, tanimoto
from distgp.tasks.task import Task
from distgp.tuning.auto import classes, forest, learner, linear, mixture
from distgp.tuning.auto.discriminant import discriminant
from distgp.tuning.auto.linear import LinearView
from distgp.tuning.auto.prompt import bind_scores
from distgp.tuning.auto.view import ENOUGH_HELD_OUT, Folds, Pool
from tests.examples import as_items, examples_of
from tests.graphs import make_graph

CPU = torch.device("cpu")


def normal(seed, *shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def task_of(labels, items=None):
    classes = None if labels.is_floating_point() else list(range(int(labels.max()) + 1))
    return Task("task", classes, examples_of(torch.arange(len(labels)) if items is None else items, labels))


def folds_of(labels, items=None):
    task = task_of(labels, items)
    return Folds.of(task.train.about, labels, task.outputs)


def view_of(name, table, prior=1.0):
    return LinearView(name, prior, True, lambda items: table[items.ids])


def fitted(task, views, population, refine=False):
    """Every item's [classes] probabilities, and the prompt's notes."""
    items = as_items(torch.arange(population))
    sample = items[torch.randperm(population, generator=torch.manual_seed(0))]
    (prompt,) = learner.fit_tasks([task], views, sample, refine, CPU)
    return bind_scores([prompt.tensors], views, True)(items)[0].T.softmax(1), prompt.notes


@given(sizes=st.lists(st.integers(1, 30), min_size=2, max_size=6))
def test_every_fit_sees_every_class_and_none_of_its_own_fold(sizes):
    labels = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
    folds = folds_of(labels)
    assert sorted(folds.items.tensor.tolist()) == list(range(len(labels))) and folds.labels.equal(
        labels[folds.items.tensor]
    )
    assert folds.held_out == sum(size for size in sizes if size > 1)
    assert all(folds.labels[used].unique().numel() == len(sizes) for used in folds.used)
    assert not folds.used[folds.fold, torch.arange(folds.held_out)].any() and folds.used[-1].all()


def test_many_labels_hold_out_only_enough():
    labels = torch.arange(100_000) % 3
    folds = folds_of(labels)
    assert ENOUGH_HELD_OUT <= folds.held_out < 2 * ENOUGH_HELD_OUT and folds.count == 1


@pytest.mark.parametrize("regression", [False, True])
@pytest.mark.parametrize("count", [9, 60], ids=["dual", "primal"])
def test_ridge_experts_equal_scikit_learn_refitted_without_each_fold(count, regression):
    table = normal(0, 80, 12) / 3
    labels = normal(1, count) if regression else torch.arange(count) % 3
    folds = folds_of(labels)
    expert = next(one for one in view_of("a", table).fit(folds, as_items(torch.arange(80))) if one.name == "ridge")
    x = np.column_stack([table, np.ones(80)])
    targets = folds.targets().numpy() - (0 if regression else 1 / 3)
    for fold, used in enumerate(folds.used.numpy()):
        reference = Ridge(linear.PENALTY, fit_intercept=False).fit(x[folds.items.tensor[used]], targets[used])
        expected = reference.predict(x).reshape(80, -1)
        if used.all():
            np.testing.assert_allclose(expert.unlabelled.T, expected, atol=1e-4)
        else:
            held_out = folds.items.tensor[folds.fold == fold].numpy()
            np.testing.assert_allclose(expert.out_of_sample[folds.fold == fold], expected[held_out], atol=1e-4)


def test_labels_that_are_read_in_blocks_give_the_ridge_of_all():
    count = 2 * linear.BLOCK + 100
    table, values = normal(0, count, 4), normal(1, count)
    expert = view_of("a", table).fit(folds_of(values), as_items(torch.arange(10)))[0]
    reference = Ridge(linear.PENALTY, fit_intercept=False).fit(np.column_stack([table, np.ones(count)]), values)
    np.testing.assert_allclose(expert.tensors["weight"][:, 0], reference.coef_, atol=1e-5)


@given(seed=st.integers(0, 1000), count=st.integers(2, 200), strength=st.floats(0.5, 10))
def test_stacking_reaches_the_minimum_that_scipy_finds(seed, count, strength):
    labels = torch.arange(count) % 3
    scores = normal(seed, count, 3, 4) + torch.eye(3)[labels, :, None] * torch.tensor([1.5, 0.5, 0.0, -1.0])
    prior = torch.tensor([0.1, 0.4, 0.3, 0.2])

    def objective(log_weights):
        logits = scores.double().numpy() @ np.exp(log_weights)
        loss = -scipy.special.log_softmax(logits, 1)[np.arange(count), labels].sum()
        return loss + strength * (np.exp(log_weights) - prior.numpy() * log_weights).sum()

    ours = weigh_classifiers(scores, labels, prior, strength)
    assert objective(ours.log().double().numpy()) < scipy.optimize.minimize(objective, np.zeros(4)).fun + 0.1


def test_stacking_finds_the_mixture_that_made_the_values():
    predictions = normal(0, 500, 3)
    values = predictions @ torch.tensor([0.7, 0.3, 0.0]) + normal(1, 500) / 20
    assert weigh_regressors(predictions, values, torch.ones(3) / 3, 2.0).tolist() == pytest.approx(
        [0.7, 0.3, 0.0], abs=0.02
    )


@pytest.mark.parametrize("shots", [1, 3, 20])
def test_copies_of_a_view_do_not_outvote_another(shots, monkeypatch):
    monkeypatch.setattr(mixture, "NEGLIGIBLE", 0)  # or the copies would be too light to be kept at all
    truth = torch.arange(300) % 3
    right, wrong = unit(torch.eye(8)[truth] + normal(0, 300, 8) / 2), unit(normal(1, 300, 8))
    task = task_of(truth[: 3 * shots])
    once, _ = fitted(task, [view_of("right", right), view_of("wrong", wrong)], 300)
    copies = [view_of(f"wrong_{copy}", wrong, 1 / 4) for copy in range(4)]
    repeated, _ = fitted(task, [view_of("right", right), *copies], 300)
    assert_close(repeated, once, atol=0.005, rtol=0)


@pytest.mark.parametrize("regression", [False, True])
def test_the_labels_choose_the_view_that_tells_them_against_the_prior(regression):
    truth = torch.arange(300) % 2
    right = torch.cat([truth[:, None] - 0.5 + normal(0, 300, 1) / 8, normal(1, 300, 3) / 4], 1)
    views = [view_of("right", right, 0.1), view_of("wrong", normal(2, 300, 4) / 2, 0.9)]
    _, notes = fitted(task_of(right[:60, 0] if regression else truth[:60]), views, 300)
    assert notes["weight_right"] > 0.75


def two_shot_accuracy(positives, refine):
    """Over 30 tasks, on 1,000 items of two classes."""
    truth = (torch.arange(1000) < positives).long()
    table = torch.eye(32)[truth] + normal(0, 1000, 32) / 3
    views = [view_of("a", unit(table - table.mean(0)))]
    chosen = torch.cat([torch.arange(60).view(30, 2), torch.arange(900, 960).view(30, 2)], 1)
    scores = torch.stack([fitted(task_of(truth[items], items), views, 1000, refine)[0] for items in chosen])
    return (scores.argmax(2) == truth).float().mean()


def test_unlabelled_items_mend_poor_examples():
    assert two_shot_accuracy(500, True) > two_shot_accuracy(500, False) + 0.03


def test_unlabelled_items_show_the_larger_class(monkeypatch):
    with_shares = two_shot_accuracy(100, True)
    monkeypatch.setattr(classes, "SHARE_ROUNDS", 0)
    assert with_shares > two_shot_accuracy(100, True) + 0.01


@pytest.mark.parametrize("count", [60, 600, 6000])
def test_more_labels_in_uneven_classes_stay_near_the_best_possible(count):
    random = np.random.default_rng(0)
    shares = 0.6 ** np.arange(8) / (0.6 ** np.arange(8)).sum()
    truth = torch.from_numpy(np.concatenate([np.arange(8), random.choice(8, 9992, p=shares)]))
    table = torch.eye(8)[truth] + normal(0, 10_000, 8) / 2
    bayes = (4 * table + torch.from_numpy(shares).log()).argmax(1)
    probabilities, _ = fitted(task_of(truth[:count]), [view_of("a", (table - table.mean(0)) / 1.7)], 10_000, True)
    shortfall = (bayes == truth).float().mean() - (probabilities.argmax(1) == truth).float().mean()
    assert shortfall < (0.07 if count == 60 else 0.02)


def discriminant_cosines(labels_from):
    """With the true direction, over 40 tasks: the discriminant's, and that of the difference of the labels' means."""
    truth = (torch.arange(8000) % 20 == 0).long()
    table = normal(0, 8000, 64) / 8 + truth[:, None] * torch.eye(64)[0] / 4
    table -= table.mean(0)
    pool = Pool(as_items(torch.arange(8000)), torch.nn.functional.pad(table, (0, 1), value=1.0))
    random, cosines = np.random.default_rng(0), []
    for _ in range(40):
        candidates = [np.flatnonzero((truth == label) & labels_from(table)) for label in (0, 1)]
        items = torch.from_numpy(np.concatenate([random.choice(members, 24, False) for members in candidates]))
        folds = folds_of(truth[items], items)
        ours = discriminant(pool, folds, table[folds.items.tensor])[-1, :-1, 1]
        cosines.append([unit(ours)[0], unit((2 * truth[items] - 1.0) @ table[items])[0]])
    return np.mean(cosines, 0)


def test_the_discriminant_gains_from_a_rare_class():
    """With 24 labels a class, the cosines are (1 + 63 / 96)^-½ = 0.78 if the share is known, and 0.66 without it."""
    ours, plain = discriminant_cosines(lambda table: True)
    assert plain == pytest.approx(0.66, abs=0.03) and plain + 0.04 < ours < 0.8


def test_the_discriminant_is_not_misled_by_labels_from_one_corner_of_the_store():
    ours, plain = discriminant_cosines(lambda table: table[:, 1] > 0.12)
    assert ours > plain - 0.04


@given(seed=st.integers(0, 100), outputs=st.integers(1, 3))
def test_a_packed_forest_answers_as_scikit_learns_trees_do(seed, outputs):
    table = normal(seed, 90, 30).half().float().numpy()
    trees = forest._grow(table[:40], normal(seed + 1, 40, outputs).numpy(), 5, np.random.RandomState(seed))
    expected = np.mean([tree.predict(table).reshape(90, outputs) for tree in trees], 0)
    np.testing.assert_allclose(forest.Forest.scorer(forest._packed(trees))(table), expected, atol=2e-3)


def test_kernel_features_multiply_to_the_centred_kernel(tmp_path):
    table = normal(0, 100, 2)
    items = as_items(torch.arange(100))
    statistics = Statistics(ModelOnGraph(None, make_graph(tmp_path, [], 100), "node", CPU, 0), {}, items)
    features = statistics.kernel_features("a", lambda items: table[items.ids], gaussian, 40)(items)
    centring = np.eye(100) - 1 / 100
    kernel = centring @ rbf_kernel(table, gamma=1 / 4) @ centring
    np.testing.assert_allclose(features @ features.T, kernel / kernel.diagonal().mean(), atol=0.01)


def test_tanimoto_is_the_share_of_common_bits():
    bits = torch.tensor([[1.0, 1, 0, 0], [1, 0, 1, 1], [0, 0, 0, 0]])
    assert_close(tanimoto(bits, bits), torch.tensor([[1, 1 / 4, 0], [1 / 4, 1, 0], [0, 0, 0]]))


@pytest.mark.parametrize("signal", [0.25, 1.0])
@pytest.mark.parametrize(("links", "trust"), [("alike", 1), ("random", 0), ("opposite", 0)])
def test_neighbours_are_trusted_only_where_links_join_like_nodes(tmp_path, links, trust, signal):
    random, y = np.random.default_rng(0), np.arange(2000) % 2
    src, dst = random.integers(0, 2000, (2, 8000))
    planted = {"alike": dst // 2 * 2 + y[src], "random": dst, "opposite": dst // 2 * 2 + 1 - y[src]}[links]
    edges = np.column_stack([src, np.where(random.random(8000) < 0.8, planted, dst)])
    graph = make_graph(tmp_path, edges, 2000, normal(0, 2, 64)[y] * signal + normal(1, 2000, 64))
    assert trust_in_neighbours(graph, graph.features, torch.arange(2000)).item() == pytest.approx(trust, abs=0.1)


def test_shared_directions_keep_a_small_shared_column_and_drop_a_large_private_one():
    """The variances are 9 and 1, and 5 is added to each. The shared column is scaled by 6^-½ · (1/6)^½ = 1/6."""
    one = torch.tensor([[3.0, 1], [3, -1], [-3, 1], [-3, -1]])
    other = torch.tensor([[3.0, 1], [-3, -1], [-3, 1], [3, -1]]).repeat(2, 1)
    other[4:, 0] *= -1
    assert shared_directions(one.repeat(2, 1), other).norm(dim=1).tolist() == pytest.approx([0, 1 / 6], abs=0.003)
