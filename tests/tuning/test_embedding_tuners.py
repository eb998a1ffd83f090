"""GraphPrompt, the linear probe and the floor, each against an independent computation."""

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression, Ridge
from torch.nn.functional import cosine_similarity, cross_entropy, normalize
from torch.testing import assert_close

import distgp
from distgp.nn.inference import context_sums
from distgp.tasks.task import PaddedTasks, Task
from distgp.tuning.methods.graphprompt import cosines
from tests.examples import as_items, examples_of
from tests.graphs import edge_list, make_graph, open_graph
from tests.models import unsaved
from tests.tuners import plain_spec

CPU = torch.device("cpu")
TASK = Task(0, [0, 1, 2], examples_of(torch.arange(0, 120, 10), torch.arange(12) % 3))
ITEMS = torch.arange(200, 240)


def tuned(method, store, model, task=TASK, **options):
    spec = plain_spec(method, model, open_graph(store), **options).prepared()[0]
    return spec.tuner.context, spec.predict([spec.tuner.fit([task])[0].tensors], as_items(ITEMS))[0]


def test_graphprompts_worked_example(tmp_path):
    graph = make_graph(tmp_path, [(0, 1), (1, 2), (2, 3)], 4, [[1, 0], [2, 1], [0, 1], [0, 3]])
    s = context_sums(graph, graph.features, 1).table
    assert s.tolist() == [[3, 1], [3, 2], [2, 5], [0, 4]]
    batch = PaddedTasks.of([Task(0, ["A", "B"], examples_of(torch.tensor([0, 3]), torch.tensor([0, 1])))], CPU)
    found = cosines(torch.tensor([[2.0, 1.0]]), s, batch.class_means(batch.gather(s[batch.items]))).mT
    assert_close(found[0, 1:3], torch.tensor([[0.9878, 0.3162], [0.7446, 0.7809]]), atol=1e-4, rtol=0)
    assert batch.loss(found[:, [0, 3]] / 0.5).item() == pytest.approx(0.1723, abs=1e-4)


@pytest.mark.parametrize("variant", ["vector", "matrix", "none"])
def test_graphprompt_equals_a_plain_loop_over_the_formula(small_store, small_model, variant):
    context, outputs = tuned("graphprompt", small_store, small_model, prompt=variant, steps=15, lr=0.02)
    s = context_sums(context.graph, context.embeddings, 1).table
    p = (torch.eye(16) if variant == "matrix" else torch.ones(16)).requires_grad_()
    optimiser = torch.optim.Adam([p], lr=0.02)

    def logits(items):
        prompted = s @ p if variant == "matrix" else s * p
        prototypes = torch.stack([prompted[TASK.train.items[TASK.train.labels == c]].mean(0) for c in range(3)])
        return cosine_similarity(prompted[items, None], prototypes, 2) / 0.1

    for _ in range(0 if variant == "none" else 15):
        optimiser.zero_grad()
        cross_entropy(logits(TASK.train.items), TASK.train.labels).backward()
        optimiser.step()
    assert_close(outputs, logits(ITEMS).softmax(1).detach(), atol=1e-3, rtol=0)


def test_validation_labels_choose_the_step(small_store, small_model):
    """Validation that contradicts the training labels is best served by less training."""
    contrary = Task(0, TASK.classes, TASK.train, examples_of(TASK.train.items, (TASK.train.labels + 1) % 3))
    assert_close(tuned("linear", small_store, small_model, contrary, lr=0.1)[1], torch.full((40, 3), 1 / 3))
    assert tuned("linear", small_store, small_model, lr=0.1)[1].max() > 0.6


def test_linear_equals_scikit_learn(small_store, small_model):
    context, outputs = tuned("linear", small_store, small_model, steps=1500, lr=0.02)
    z = context.embeddings.span(0, 400).numpy().astype(np.float64)
    z = z - z[TASK.train.items].mean(0)
    z /= np.sqrt((z[TASK.train.items] ** 2).mean())
    expected = LogisticRegression(tol=1e-8).fit(z[TASK.train.items], TASK.train.labels).predict_proba(z[ITEMS])
    np.testing.assert_allclose(outputs, expected, atol=5e-3)
    values = examples_of(TASK.train.items, torch.linspace(-1, 4, 12))
    expected = Ridge(alpha=z.shape[1]).fit(z[values.items], values.labels).predict(z[ITEMS])
    np.testing.assert_allclose(
        tuned("linear", small_store, small_model, Task(0, None, values))[1][:, 0], expected, atol=1e-4
    )


@pytest.mark.parametrize(("is_saved", "tolerance"), [(False, 1e-4), (True, 1e-3)], ids=["derived", "in 16 bits"])
def test_the_floor_equals_its_dense_definition(small_store, small_model, tmp_path, is_saved, tolerance):
    context, outputs = tuned("floor", small_store, small_model if is_saved else unsaved(small_model, tmp_path))
    adjacency = torch.eye(400).index_put(tuple(edge_list(context.graph)[0]), torch.ones(()))
    root = adjacency.sum(1).rsqrt()
    z = x = normalize(context.graph.features.table)
    for _ in range(10):
        z = 0.9 * (root[:, None] * adjacency * root) @ z + 0.1 * x
    z = normalize(normalize(z) - normalize(z).mean(0))
    means = torch.stack([z[TASK.train.items[TASK.train.labels == c]].mean(0) for c in range(3)])
    assert_close(outputs, (z[ITEMS] @ normalize(means).T / 0.1).softmax(1), atol=tolerance, rtol=0)


@pytest.mark.parametrize(
    ("dataset", "options", "expected"),
    [
        ("planetoid:Cora", {}, 73.2),
        ("webkb:Wisconsin", {}, 41.8),
        ("webkb:Wisconsin", {"propagation": 0}, 66.8),
        ("tu:PROTEINS", {}, 65.4),
        ("tu:IMDB-BINARY", {}, 58.9),
    ],
)
def test_the_floor_matches_an_independent_implementation_on_real_data(data_dir, tmp_path, dataset, options, expected):
    store = distgp.shard(dataset=dataset, root=data_dir, out=tmp_path / "store", workers=1)
    scores = distgp.tune(store, out=tmp_path / "prompts", method="floor", shots=5, tasks=300, workers=1, **options)
    assert 100 * scores.accuracy.mean() == pytest.approx(expected, abs=1)
