"""What an earlier release saved must open, and give the answers that it gave then."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import distgp
from tests.released.make import SMALL


@pytest.fixture(scope="module", params=["v1"])
def saved(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    shutil.unpack_archive(Path(__file__).with_name(f"{request.param}.zip"), folder)
    return folder


def test_the_store_and_every_model_open(saved):
    assert distgp.info(saved / "store")["nodes"] == 60
    then = pd.read_parquet(saved / "embeddings.parquet").groupby("method")
    assert len(then) >= 9
    for method, expected in then:
        found = distgp.embed(saved / "store", model=saved / "models" / method)
        assert found.id.tolist() == expected.id.tolist()
        np.testing.assert_allclose(np.stack(found.z), np.stack(expected.z), atol=1e-4, err_msg=method)


def test_every_tuners_prompts_predict(saved):
    then = pd.read_parquet(saved / "predictions.parquet").groupby("method")
    assert len(then) >= 11
    for method, expected in then:
        expected = expected.drop(columns="method").reset_index(drop=True)
        pd.testing.assert_frame_equal(distgp.predict(saved / "prompts" / method), expected, atol=1e-3, obj=method)


def test_the_store_takes_an_append_and_its_prompts_answer_for_the_new_node(saved, tmp_path):
    store = shutil.copytree(saved / "store", tmp_path / "store")
    data = distgp.to_pyg(store)
    nodes = pd.DataFrame({"id": [1000], "x": [data.x[0].numpy()]})
    distgp.shard(edges=pd.DataFrame({"src": 1000, "dst": data.id[:2]}), nodes=nodes, out=store, append=True, workers=1)
    grown = distgp.to_pyg(store)
    assert grown.x[:-1].equal(data.x) and grown.num_edges == data.num_edges + 4
    assert distgp.predict(saved / "prompts/auto", store=store, items=nodes[["id"]]).score.between(0, 1).all()


def test_the_start_tunes(saved, tmp_path):
    given = {"model": saved / "models/auto", "start": saved / "start", "shots": 1, "tasks": 1, "steps": 1}
    assert distgp.tune(saved / "store", out=tmp_path / "prompts", **given).accuracy.notna().all()


def test_the_checkpoint_resumes_to_the_model_of_an_unbroken_run(saved, capsys):
    distgp.pretrain(saved / "store", out=saved / "unfinished", method="dgi", **SMALL)
    assert "resuming after step 2" in capsys.readouterr().err
    resumed, unbroken = (distgp.embed(saved / "store", model=saved / model).z for model in ("unfinished", "models/dgi"))
    np.testing.assert_allclose(np.stack(resumed), np.stack(unbroken), atol=1e-4)


def test_options_that_were_added_later_have_the_values_of_that_time(saved):
    assert distgp.info(saved / "models/gft")["options"]["project"] is True
    assert distgp.info(saved / "models/adgcl")["options"]["drop_target"] == 0
    assert distgp.info(saved / "prompts/all-in-one")["options"]["normalise"] is False
