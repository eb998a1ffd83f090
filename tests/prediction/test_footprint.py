"""What the commands leave in the host cache, and what a few items cost when it is empty."""

import shutil

import pandas as pd
import pytest
from pandas.testing import assert_frame_equal

import distgp

ALONE = {"workers": 1, "device": "cpu"}


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("DISTGP_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("distgp.ops.pagerank.IN_MEMORY_EDGES", 0)
    return tmp_path / "cache"


def check_few_items_from_an_empty_cache(prompts, items, cache):
    warm = distgp.predict(prompts, items=items, **ALONE)
    shutil.rmtree(cache)
    cold = distgp.predict(prompts, items=items, **ALONE)
    assert_frame_equal(cold, warm, atol=1e-3)
    columns = sum(file.stat().st_size for file in cache.glob("*/*/*-cpu/*")) / 4 / 400
    assert not list(cache.glob("*/*/graphs-*")) and not list(cache.glob("*/*/molecules-*"))
    return columns


@pytest.mark.parametrize("method", ["auto", "graphprompt", "floor"])
def test_the_cache_stays_small_and_a_few_nodes_do_not_rebuild_it(tmp_path, cache, method):
    dataset = "synthetic:small,nodes=400,edges=3000,features=128"
    store = distgp.shard(dataset=dataset, out=tmp_path / "store", workers=1)
    model = distgp.pretrain(store, out=tmp_path / "model", steps=2, **ALONE)
    distgp.tune(store, model=model, method=method, shots=5, tasks=2, out=tmp_path / "prompts", **ALONE)
    assert sum(file.stat().st_size for file in cache.rglob("*.npy")) < 8 * (400 * 128 * 4)
    assert check_few_items_from_an_empty_cache(tmp_path / "prompts", pd.DataFrame({"id": [7, 300]}), cache) < 2


def test_a_few_molecules_are_described_by_themselves(tmp_path, cache):
    pytest.importorskip("rdkit")
    smiles = ["C" * length + end for length in range(1, 9) for end in ("O", "N", "Cl", "c1ccccc1")]
    table = pd.DataFrame({"id": range(len(smiles)), "smiles": smiles})
    store = distgp.shard(graphs=table, smiles="smiles", out=tmp_path / "store", workers=1)
    model = distgp.pretrain(store, out=tmp_path / "model", **ALONE)
    labels = pd.DataFrame({"graph": range(12), "label": [int(one.endswith("O")) for one in smiles[:12]]})
    distgp.tune(store, model=model, labels=labels, out=tmp_path / "prompts", **ALONE)
    assert not check_few_items_from_an_empty_cache(tmp_path / "prompts", pd.DataFrame({"graph": [30, 16]}), cache)
