import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import distgp
from distgp import InputError
from distgp.store.reader import Store
from distgp.tasks.drawn import DrawConfig
from distgp.tasks.links import LinkTasks, RankingTestSet, wants_links
from distgp.tuning.methods import TUNERS
from tests.examples import as_items
from tests.graphs import write_store
from tests.ingest.helpers import run_shard


def test_ranks_count_half_of_the_ties():
    edge = torch.zeros(3, 101)
    edge[:, 0] = 0.5
    edge[1, 1:4], edge[1, 4:6] = 0.9, 0.5  # rank 1 + 3 + 2 / 2
    edge[2, 1:] = 0.5  # rank 51
    outputs = torch.stack([1 - edge.flatten(), edge.flatten()], 1)[None]
    (result,) = RankingTestSet(as_items(torch.zeros(303, 2)), torch.zeros(1, 303)).score(outputs)
    expected = {"mrr": (1 + 1 / 5 + 1 / 51) / 3, "hits_1": 1 / 3, "hits_5": 2 / 3, "hits_10": 2 / 3}
    assert result.scores == pytest.approx(expected)


def test_probabilities_that_round_to_one_still_rank():
    logits = torch.stack([torch.zeros(101), torch.tensor([60.0] + [40.0] * 100)], 1)
    (result,) = RankingTestSet(as_items(torch.zeros(101, 2)), torch.zeros(1, 101)).score(logits.softmax(1)[None])
    assert result.scores["mrr"] == 1


def unordered(pairs):
    return {frozenset(pair) for pair in pairs.tolist()}


def stored(store, table):
    return unordered(store.table(table, ["src", "dst"]).to_pandas().to_numpy())


@pytest.fixture(scope="module")
def dense_stores(tmp_path_factory):
    """Each with every node's group. Over a third of the possible pairs are edges, so that careless draws hit one."""
    folder, random = tmp_path_factory.mktemp("dense"), np.random.default_rng(0)
    ends = random.integers(0, 20, (2, 220))
    ratings = pd.DataFrame({"src": [*ends[0], *[0] * 20], "dst": [*ends[1], *range(20)]})  # user 0 has seen every film
    kinds = run_shard(folder, edges=ratings, kinds=["user", "film"], hold_out=0.4, parts=2)
    graph = np.arange(40) // 20
    edge_index = ends + 20 * (np.arange(220) % 2)
    return [
        (kinds, kinds.table("nodes", ["kind"])["kind"].to_numpy()),
        (write_store(folder / "directed", edge_index=ends[:, :120], directed=True, hold_out=0.4), np.zeros(20)),
        (write_store(folder / "graphs", edge_index=edge_index, graph=graph, hold_out=0.4), graph),
    ]


@given(st.integers(0, 2), st.integers(0, 1000))
def test_negatives_are_no_known_edge_and_the_splits_are_disjoint(dense_stores, which, seed):
    store, group = dense_stores[which]
    source = LinkTasks(store, None, 4, 3, DrawConfig(validation_shots=2), seed)
    (task, other), test_set = source.chunk([0, 1])
    held, edges = stored(store, "held-out"), stored(store, "edges")
    splits = [(task.train.items, task.train.labels), (task.validation.items, task.validation.labels)]
    splits.append((test_set.items.tensor, test_set.truth[0]))
    for (items, labels), run in zip(splits, (2, 2, 101), strict=True):
        assert unordered(items[labels == 1]) <= held and not unordered(items[labels == 0]) & (held | edges)
        assert (items[:, 0] != items[:, 1]).all()
        sources, targets = items.view(-1, run, 2).numpy().transpose(2, 0, 1)
        assert (sources == sources[:, :1]).all() and (group[targets] == group[targets[:, :1]]).all()
    assert task.train.labels.bincount().tolist() == [4, 4] and task.validation.labels.bincount().tolist() == [2, 2]
    sets = [unordered(items) for items, _ in splits]
    assert sum(map(len, sets)) == len(set.union(*sets))
    assert torch.equal(source.chunk([1])[0][0].train.items, other.train.items)


def communities(folder, linked_alike=True, **settings):
    """300 nodes with the features of their 15 groups. Edges stay within a group, or join any two nodes."""
    random, group = np.random.default_rng(0), np.arange(300) % 15
    src = random.integers(0, 300, 1200)
    dst = random.integers(0, 20, 1200) * 15 + (group[src] if linked_alike else random.integers(0, 15, 1200))
    x = random.normal(size=(15, 16))[group] + 0.3 * random.normal(size=(300, 16))
    write_store(folder / "store", edge_index=np.stack([src, dst]), x=x, **settings)
    distgp.pretrain(folder / "store", out=folder / "model", method="edgepred", hidden=32, steps=15, workers=1)
    return {"store": folder / "store", "model": folder / "model", "workers": 1}


@pytest.fixture(scope="module")
def alike(tmp_path_factory):
    return communities(tmp_path_factory.mktemp("alike"), hold_out=0.3)


@pytest.mark.parametrize("method", ["auto", "linear", "graphprompt", "finetune", "supervised"])
def test_tuners_learn_that_alike_nodes_link(alike, tmp_path, capsys, method):
    short = {"steps": 20} if "steps" in TUNERS[method].Config.model_fields else {}
    scores = distgp.tune(**alike, out=tmp_path / "p", method=method, shots=60, tasks=1, test_items=6060, **short)
    assert scores.hits_10[0] > 0.85 and scores.floor_hits_10[0] < 0.3
    assert scores.hits_1[0] < scores.mrr[0] < scores.hits_10[0]
    printed = capsys.readouterr()
    assert "MRR" in printed.out and "Hits@5" in printed.out and "Warning" not in printed.err


def test_random_links_rank_at_chance(tmp_path):
    inputs = communities(tmp_path, linked_alike=False, hold_out=0.4)
    scores = distgp.tune(**inputs, out=tmp_path / "p", method="linear", shots=100, tasks=2)
    assert scores.hits_10.mean() == pytest.approx(0.1, abs=0.05)


def test_predict_scores_pairs_that_are_no_edges(alike, tmp_path):
    distgp.tune(**alike, out=tmp_path / "p", method="linear", shots=60, tasks=1, test_items=101)
    store = Store.open(alike["store"])
    known = stored(store, "edges") | stored(store, "held-out")
    pairs = [(u, v) for u in range(30) for v in range(30, 90) if frozenset((u, v)) not in known]
    predicted = distgp.predict(tmp_path / "p", items=pd.DataFrame(pairs, columns=["src", "dst"]), workers=1)
    assert list(zip(predicted.src, predicted.dst, strict=True)) == pairs
    together = (predicted.src - predicted.dst) % 15 == 0
    assert predicted.label[together].mean() > 0.9 and predicted.label[~together].mean() < 0.2


def test_links_that_cannot_be_scored_are_refused(alike, tmp_path):
    whole, settings = communities(tmp_path), {"out": tmp_path / "p", "method": "linear", "target": "link", "shots": 5}
    with pytest.raises(InputError, match=r"no held-out edges.*--hold-out 0.2"):
        distgp.tune(**whole, **settings)
    with pytest.raises(InputError, match=r"needs 500 and 1\. Lower --shots"):
        distgp.tune(**alike, **settings | {"shots": 500})
    with pytest.raises(InputError, match="Leave out --level"):
        distgp.tune(**alike, **settings, level="node")


def test_labels_come_before_links(tmp_path):
    arrays = {"edge_index": np.stack([np.arange(30), np.arange(30) + 1]), "hold_out": 0.5}
    labelled = write_store(tmp_path / "labelled", y=np.arange(31) % 2, **arrays)
    named = write_store(tmp_path / "named", edge_y={"link": np.arange(30) % 2}, **arrays)
    assert not wants_links(labelled, "edge", None) and wants_links(labelled, "edge", "link")
    assert not wants_links(named, "edge", "link")
