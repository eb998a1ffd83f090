import json
import shutil

import pytest
import torch

import distgp
from tests.trainers import stopped_after

SETTINGS = {"method": "dgi", "hidden": 8, "steps": 10, "batch_size": 8, "workers": 1}


def interrupt(store, out, **settings):
    with stopped_after(5):
        distgp.pretrain(store, out=out, **SETTINGS | settings)


def test_an_unfinished_run_is_no_model_and_resumes_under_no_other_settings_or_data(
    small_store, collection_store, tmp_path
):
    interrupt(small_store, tmp_path / "model")
    with pytest.raises(distgp.InputError, match="is unfinished"):
        distgp.info(tmp_path / "model")
    with pytest.raises(distgp.InputError, match=r"other settings or data \(lr was 0.001, now 0.5\)"):
        distgp.pretrain(small_store, out=tmp_path / "model", lr=0.5, **SETTINGS)
    with pytest.raises(distgp.InputError, match="stores was"):
        distgp.pretrain(collection_store, out=tmp_path / "model", **SETTINGS)
    assert (tmp_path / "model/checkpoints/step-5").exists()
    model = distgp.pretrain(small_store, out=tmp_path / "model", lr=0.5, overwrite=True, **SETTINGS)
    assert distgp.info(model)["schedule"]["lr"] == 0.5


@pytest.mark.parametrize("placement", ["local", "sharded-features"])
def test_pyg_lib_samples_by_default_also_ahead_of_the_step(ray_executor, small_store, tmp_path, monkeypatch, placement):
    pytest.importorskip("pyg_lib")
    calls, sample = [], torch.ops.pyg.dist_neighbor_sample
    monkeypatch.setattr(torch.ops.pyg, "dist_neighbor_sample", lambda *given: calls.append(1) or sample(*given))
    settings = SETTINGS | {"placement": placement, "dropout": 0.5}
    models = [distgp.info(distgp.pretrain(small_store, out=tmp_path / name, **settings)) for name in "ab"]
    assert len(calls) == 2 * 10 * 2 and models[0]["sampler"] == "pyg-lib"
    assert models[0]["fingerprint"] == models[1]["fingerprint"]
    keyed = distgp.info(distgp.pretrain(small_store, out=tmp_path / "keyed", sampler="keyed", **settings))
    assert len(calls) == 2 * 10 * 2 and keyed["sampler"] == "keyed"


def test_without_pyg_lib_the_default_is_keyed_but_no_run_changes_its_sampler(small_store, tmp_path, monkeypatch):
    pytest.importorskip("pyg_lib")
    interrupt(small_store, tmp_path / "begun")
    monkeypatch.setattr("distgp.sampling.backends.has_pyg_lib", lambda: False)
    assert distgp.info(distgp.pretrain(small_store, out=tmp_path / "new", **SETTINGS))["sampler"] == "keyed"
    with pytest.raises(distgp.InputError, match="samples with pyg-lib, which this host lacks"):
        distgp.pretrain(small_store, out=tmp_path / "begun", **SETTINGS)
    assert (tmp_path / "begun/checkpoints/step-5").exists()


def test_the_old_model_stays_whole_until_its_replacement_is(small_store, tmp_path):
    old = distgp.info(distgp.pretrain(small_store, out=tmp_path / "model", **SETTINGS))
    interrupt(small_store, tmp_path / "model", seed=1, overwrite=True)
    assert distgp.info(tmp_path / "model") == old
    new = distgp.info(distgp.pretrain(small_store, out=tmp_path / "model", seed=1, overwrite=True, **SETTINGS))
    assert new["fingerprint"] != old["fingerprint"] and [path.name for path in tmp_path.iterdir()] == ["model"]
    assert set(new["seconds"]) == {"sample", "fetch", "compute", "synchronise"}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 4}, "format version 4 is newer than this distgp reads"),
        ({"width_in": 10**9}, "does not fit model.json"),
        ({"files": {"../../secret": {"bytes": 1, "sha256": ""}}}, '"files" is'),
        ({"encoder": {"encoder": "os:system"}}, 'Unknown encoder "os:system"'),
    ],
)
def test_a_newer_or_altered_model_is_refused(small_store, small_model, tmp_path, change, message):
    record = shutil.copytree(small_model, tmp_path / "model") / "model.json"
    record.write_text(json.dumps(json.loads(record.read_text()) | change))
    with pytest.raises(distgp.InputError, match=message):
        distgp.embed(small_store, model=tmp_path / "model")
