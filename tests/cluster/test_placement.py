"""Every stage gives the same results wherever the store is kept."""

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import load_file

import distgp
from distgp.cluster.session import choose_placement
from distgp.formats.manifest import FeatureSpace, Manifest, Part
from distgp.tuning.start import START
from tests.cluster.helpers import QUICK, weights

GB = 10**9


@pytest.mark.parametrize(
    ("memories", "expected"),
    [
        ([200 * GB, 300 * GB], "local"),
        ([8 * GB], "local"),
        ([300 * GB] * 7 + [64 * GB], "sharded-features"),
        ([16 * GB] * 16, "sharded"),
    ],
)
def test_auto_goes_by_the_smallest_host(memories, expected):
    """40 GB of features and 9.6 GB of edges."""
    manifest = Manifest(parts=[Part(nodes=10**8, edges=2 * 10**9)], node_features=FeatureSpace(width=100))
    placement, reason = choose_placement(manifest, memories)
    assert placement == expected
    assert "49.6 GB" in reason


def test_auto_says_what_it_chose(small_store, small_model, capsys):
    distgp.embed(small_store, model=small_model, workers=1)
    assert "Placement is local: the store takes" in capsys.readouterr().err


@pytest.mark.parametrize("placement", ["sharded", "sharded-features"])
def test_one_worker_pretrains_the_same_model(ray_executor, small_store, tmp_path, placement):
    settings = {**QUICK, "method": "graphprompt", "fanout": [4, 4], "sampler": "keyed", "workers": 1}
    models = [
        distgp.pretrain(small_store, out=tmp_path / where, placement=where, **settings)
        for where in ("local", placement)
    ]
    torch.testing.assert_close(*map(weights, models), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("kind", ["small", "collection"])
def test_embeddings_are_equal(ray_executor, request, kind):
    store, model = (request.getfixturevalue(f"{kind}_{what}") for what in ("store", "model"))
    local = distgp.embed(store, model=model, placement="local", workers=1)
    sharded = distgp.embed(store, model=model, placement="sharded", workers=2)
    assert sharded.iloc[:, 0].equals(local.iloc[:, 0])
    np.testing.assert_allclose(np.stack(sharded.z), np.stack(local.z), atol=1e-5)


@pytest.mark.cluster
@pytest.mark.parametrize("method", [{"method": "auto"}, {"method": "gpf", "steps": 3}], ids=["after", "before"])
def test_predictions_are_equal_with_the_prompt_on_either_side_of_the_encoder(
    ray_executor, small_store, small_model, tmp_path, method
):
    tables = []
    for where in ({"placement": "local", "workers": 1}, {"placement": "sharded", "workers": 2}):
        out = tmp_path / where["placement"]
        distgp.tune(small_store, model=small_model, out=out, shots=3, tasks=2, **method, **where)
        tables.append(distgp.predict(out, **where))
    pd.testing.assert_frame_equal(*tables, atol=1e-4)


@pytest.mark.cluster
def test_meta_learns_the_same_start(ray_executor, small_store, small_model, tmp_path):
    for placement in ("local", "sharded"):
        distgp.meta(small_store, model=small_model, out=tmp_path / placement, steps=2, placement=placement, workers=1)
    torch.testing.assert_close(*(load_file(tmp_path / where / START) for where in ("local", "sharded")))
