import pytest
import torch
from sklearn.cluster import KMeans
from torch.testing import assert_close

import distgp
from distgp import InputError
from distgp.tuning.methods.gppt import kmeans
from tests.examples import as_items, task_of
from tests.graphs import awkward_graph, edge_list
from tests.trainers import untrained_model
from tests.tuners import tuner_spec


def test_kmeans_equals_scikit_learns():
    rows = torch.randn(200, 3, generator=torch.Generator().manual_seed(0))
    theirs = KMeans(4, init=rows[:4].numpy(), n_init=1, max_iter=25, tol=0).fit(rows.numpy())
    assert_close(kmeans(rows, 4), torch.from_numpy(theirs.cluster_centers_), atol=1e-4, rtol=0)


def test_it_equals_the_formula_node_by_node(tmp_path):
    graph = awkward_graph(tmp_path)
    model = untrained_model("edgepred", graph, {"hidden": 6, "inputs": "raw"})
    spec, labels = tuner_spec("gppt", model, graph, steps=8, lr=0.02), torch.arange(15) % 3
    (prompt,) = spec.tuner.fit([task_of([0, 1, 2], torch.arange(15), labels)])

    edges, near = edge_list(graph)[0], torch.eye(40)
    near[edges[1], edges[0]] = 1
    h = near @ model.encoder().on_edges(graph.features.span(0, 40), edges) / near.sum(1, keepdim=True)
    cluster = torch.cdist(h, prompt.tensors["centres"]).argmin(1)
    assert_close(prompt.tensors["centres"], torch.stack([h[cluster == k].mean(0) for k in range(3)]))
    means = torch.stack([h[:15][labels == label].mean(0) for label in range(3)])
    tokens = [means.clone().requires_grad_() for _ in range(3)]
    optimiser = torch.optim.Adam(tokens, 0.02)

    def logits():
        return torch.stack([tokens[k] @ row for k, row in zip(cluster, h, strict=True)])

    for _ in range(8):
        optimiser.zero_grad()
        skew = sum((own @ own.T - torch.eye(3)).square().sum().sqrt() for own in tokens) / 3
        (torch.nn.functional.cross_entropy(logits()[:15], labels) + 0.001 * skew).backward()
        optimiser.step()
    assert_close(spec.predict([prompt.tensors], as_items(torch.arange(40)))[0], logits().softmax(1), atol=1e-4, rtol=0)


def test_other_levels_are_refused(small_store, small_model, tmp_path):
    with pytest.raises(InputError, match="gppt tunes node tasks, not edge tasks"):
        distgp.tune(small_store, model=small_model, out=tmp_path / "p", method="gppt", level="edge", shots=1, workers=1)
