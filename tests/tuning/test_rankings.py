"""Tasks of positives alone."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.optimize import minimize
from scipy.sparse import csr_array

import distgp
from distgp.ops.stacking import weigh_rankers
from distgp.tuning.auto import labels as labels_view
from tests.communities import ALONE, COMMUNITY, IDS, members
from tests.graphs import awkward_graph, edge_list

POSITIVES = pd.DataFrame({"id": members(1, 20)})


def precision(prompts, wanted, count=100):
    return distgp.predict(prompts, top=count).id.isin(wanted).mean()


@pytest.mark.parametrize("large", [False, True], ids=["small", "large"])
def test_twenty_positives_find_their_community(tune_communities, tmp_path, large, monkeypatch, capsys):
    monkeypatch.setattr(labels_view, "RANKING_WORK", 0 if large else 1e12)
    (task,) = tune_communities(labels=POSITIVES, out=tmp_path / "prompts").itertuples()
    assert (task.classes, task.labelled, task.reliable) == (1, 20, True)
    assert task.auroc > 0.8 and 0.5 < task.baseline_auroc < 1  # a quarter of the other nodes are positives too
    assert "will rank all other items" in capsys.readouterr().err
    assert precision(tmp_path / "prompts", members(1, 150)) > 0.95
    answers = distgp.predict(tmp_path / "prompts")
    assert set(answers.label) == {1} and answers.score.mean() == pytest.approx(task.prevalence, abs=1e-3)


@pytest.mark.parametrize("method", ["auto", "baseline", "linear"])
def test_the_held_out_positives_of_noise_come_nowhere(tune_communities, tmp_path, method):
    """They would come first if the trial had learned from them."""
    rng = np.random.default_rng(0)
    labels = pd.concat(pd.DataFrame({"task": n, "id": rng.choice(IDS, 24, replace=False)}) for n in range(12))
    scores = tune_communities(labels=labels, method=method, out=tmp_path / "prompts")
    assert scores.auroc.mean() == pytest.approx(0.5, abs=0.12) and scores.reliable.sum() <= 2


def test_test_rows_are_scored_and_change_no_answer(tune_communities, tmp_path):
    tune_communities(labels=POSITIVES, out=tmp_path / "alone")
    tested = pd.DataFrame(
        {"id": IDS[200:], "label": COMMUNITY.iloc[200:].eq(1).astype(int).to_numpy(), "split": "test"}
    )
    for name, rows, least in (("open", tested[tested.label == 1], 0.6), ("closed", tested, 0.95)):
        scores = tune_communities(labels=pd.concat([POSITIVES.assign(label=1), rows]), out=tmp_path / name)
        assert scores.precision_100[0] > least
        pd.testing.assert_frame_equal(distgp.predict(tmp_path / name), distgp.predict(tmp_path / "alone"))


def test_one_positive_ranks_without_a_score(tune_communities, tmp_path):
    scores = tune_communities(labels=POSITIVES[:1], out=tmp_path / "prompts")
    assert "auroc" not in scores and not scores.reliable[0]
    assert precision(tmp_path / "prompts", members(1, 150), 20) > 0.7


def test_earlier_tasks_find_what_the_graph_cannot(tune_communities, tmp_path, ray_executor):
    rng = np.random.default_rng(0)
    groups = [rng.choice(IDS, 40, replace=False) for _ in range(10)]
    earlier = pd.concat(pd.DataFrame({"task": f"old {n}", "id": ids}) for n, ids in enumerate(groups))
    model = tune_communities.keywords["model"]
    start = distgp.meta(*tune_communities.args, model=model, method="auto", labels=earlier, out=tmp_path / "s", **ALONE)
    new = pd.DataFrame({"task": "new", "id": groups[3][:15]})
    for name, given in {"cold": {}, "warm": {"start": start}, "two": {"start": start, "workers": 2}}.items():
        tune_communities(labels=new, out=tmp_path / name, **given)
    assert precision(tmp_path / "cold", groups[3], 25) < 0.3 and precision(tmp_path / "warm", groups[3], 25) > 0.9
    pd.testing.assert_frame_equal(distgp.predict(tmp_path / "two"), distgp.predict(tmp_path / "warm"))
    repeat = tune_communities(labels=new.assign(task="old 3"), start=start, out=tmp_path / "repeat")
    assert "auroc" not in repeat and "test_items_read_by_start" in repeat.notes[0]


def test_graphs_are_ranked_too(collection_store, collection_model, tmp_path):
    graphs = pd.read_parquet(f"{collection_store}/graphs").set_index("graph").label_0
    positives = pd.DataFrame({"graph": graphs.index[graphs == 0][:15]})
    distgp.tune(collection_store, model=collection_model, labels=positives, out=tmp_path / "prompts", **ALONE)
    assert (graphs[distgp.predict(tmp_path / "prompts", top=20).graph] == 0).mean() > 1.5 * (graphs == 0).mean()


def test_the_weights_minimise_their_objective():
    generator = torch.manual_seed(0)
    others = torch.randn(200, 3, generator=generator)
    positives = torch.randn(15, 3, generator=generator) + torch.tensor([1.5, 0, -1])
    prior = torch.tensor([0.2, 0.5, 0.3])

    def objective(weights):
        own = positives.numpy() @ weights
        loss = np.log(np.exp(own) + np.exp(others.numpy() @ weights).sum()) - own
        return loss.sum() + 2 * (weights - prior.numpy() * np.log(weights)).sum()

    best = minimize(objective, prior.numpy().astype(float), bounds=[(1e-4, None)] * 3)
    assert objective(weigh_rankers(positives, others, prior, 2).numpy()) == pytest.approx(best.fun, abs=0.02)


@pytest.mark.parametrize("weighted", [False, True])
def test_local_pagerank_is_the_dense_series_and_never_exceeds_it(tmp_path, weighted):
    graph = awkward_graph(tmp_path, weighted)
    (src, dst), weight, _ = edge_list(graph)
    adjacency = np.zeros((40, 40))
    adjacency[src, dst] = 1 if weight is None else weight
    scale = (adjacency.sum(1) + 1) ** -0.5
    step = 0.9 * scale[:, None] * adjacency * scale
    seeds = np.eye(40, dtype=np.float32)[[2, 39]] + np.eye(40, dtype=np.float32)[[5, 0]]
    expected = sum(seeds @ np.linalg.matrix_power(step, power) for power in range(labels_view.STEPS + 1))
    np.testing.assert_allclose(
        labels_view.local_pagerank(graph, csr_array(seeds), 10**6).toarray(), expected, atol=1e-5
    )
    cheap = labels_view.local_pagerank(graph, csr_array(seeds), 10).toarray()
    assert (cheap <= expected + 1e-5).all() and cheap.sum() < expected.sum()


def test_on_github_it_beats_pagerank_by_far(data_dir, tmp_path):
    files = data_dir / "csv/github"
    store = distgp.shard(edges=files / "git_edges.csv", out=tmp_path / "store", **ALONE)
    model = distgp.pretrain(store, out=tmp_path / "model", **ALONE)
    wanted = pd.read_csv(files / "git_target.csv").query("ml_target == 1").id
    labels = pd.concat(pd.DataFrame({"task": n, "id": wanted.sample(20, random_state=n)}) for n in range(5))
    distgp.tune(store, model=model, labels=labels, out=tmp_path / "prompts", **ALONE)
    assert precision(tmp_path / "prompts", wanted, 200) > 0.8
