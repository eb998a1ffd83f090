import numpy as np
import pytest
import torch

from distgp import InputError
from distgp.tasks.drawn import DrawConfig, DrawnTasks
from tests.graphs import make_graph


@pytest.fixture
def store(tmp_path):
    """Classes of 20, 20 and 3 nodes, and 7 unlabelled nodes."""
    y = np.array(["a", "b"] * 20 + ["c"] * 3 + [None] * 7, object)
    return make_graph(tmp_path, [(n, n + step) for n in range(45) for step in (1, 2)], 50, y=y).store


def test_training_validation_and_test_items_are_disjoint_and_labelled(store):
    source = DrawnTasks(store, None, 1, 5, DrawConfig(validation_shots=1), seed=0)
    tasks, test_set = source.chunk(range(5))
    for task, truth in zip(tasks, test_set.truth, strict=True):
        items = torch.cat([task.train.items, task.validation.items, test_set.items[truth >= 0].tensor])
        assert sorted(items.tolist()) == list(range(43))
        assert task.train.labels.tolist() == [0, 1, 2] == [n % 2 if n < 40 else 2 for n in task.train.items.tolist()]
    assert torch.equal(source.chunk([3])[0][0].train.items, tasks[3].train.items)
    assert len({tuple(task.train.items.tolist()) for task in tasks}) == 5


def test_a_class_with_too_few_items_is_named_and_ways_gets_past_it(store):
    with pytest.raises(InputError, match=r'class "c" has only 3 labelled nodes, but --shots 3 needs 4.*ways=2'):
        DrawnTasks(store, None, 3, 1, DrawConfig(), seed=0)
    (task,), test_set = DrawnTasks(store, None, 3, 1, DrawConfig(ways=2), seed=0).chunk([0])
    assert task.classes == ["a", "b"] and (test_set.truth >= 0).sum() == 34


@pytest.mark.parametrize(("rule", "classes"), [("pairs", ["a+a", "a+b", "b+b"]), ("same", ["a", "b"])])
def test_edges_take_their_labels_from_their_ends(store, rule, classes):
    (task,), _ = DrawnTasks(store, "edge", 4, 1, DrawConfig(edge_rule=rule), seed=0).chunk([0])
    assert task.classes == classes
    for pair, label in zip(task.train.items.tolist(), task.train.labels.tolist(), strict=True):
        assert {"ab"[node % 2] for node in pair} == set(classes[label].split("+"))
