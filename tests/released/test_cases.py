"""Release 86c3838's documented names, saved results and interrupted jobs all work today."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import load_file

import distgp
from distgp.config import Registry
from tests.released import cases


@pytest.fixture(autouse=True)
def archive(tmp_path, monkeypatch):
    shutil.unpack_archive(Path(__file__).with_name("v1-cases.zip"), tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Registry, "ADDED", {})
    distgp.register_encoder("summing", cases.Summing)


@pytest.mark.parametrize("name", cases.STORES)
def test_the_same_input_gives_the_same_store(name):
    again = distgp.shard(out="again", workers=1, **cases.STORES[name])
    then, now = (distgp.info(store) for store in (f"stores/{name}", again))
    for varying in ("fingerprint", "bytes"):  # with the version of the Parquet writer
        del then[varying], now[varying]
    assert now == then | {"version": 3}
    for part in Path("stores", name).rglob("*.parquet"):
        now, then = pd.read_parquet("again" / part.relative_to("stores", name)), pd.read_parquet(part)
        if "weight" in then:  # the weights of both directions now add up, where the larger sum was kept
            ids = pd.read_parquet(Path("stores", name, "nodes")).id.to_numpy()
            rows = pd.read_csv("edges.csv")
            sums = rows.weight.groupby(list(map(frozenset, zip(rows.src, rows.dst, strict=True)))).sum().to_dict()
            then["weight"] = np.float32(
                [sums[frozenset(ids[[*pair]])] for pair in zip(then.src, then.dst, strict=True)]
            )
        pd.testing.assert_frame_equal(now, then)


@pytest.mark.parametrize("name", cases.MODELS)
def test_a_model_gives_the_same_embeddings(name):
    then = pd.read_parquet(f"answers/model-{name}.parquet")
    now = distgp.embed(f"stores/{cases.MODELS[name][0]}", model=f"models/{name}")
    pd.testing.assert_frame_equal(now.drop(columns="z"), then.drop(columns="z"))
    np.testing.assert_allclose(np.stack(now.z), np.stack(then.z), atol=1e-4)


def numbers_apart(predictions):
    """Beside text classes, regression values are text too. Their last digit depends on the CPU."""
    is_value = predictions.score.isna()
    predictions = predictions.drop(columns="value", errors="ignore")  # added since
    classes, values = predictions[~is_value], predictions[is_value]
    return classes, values.astype({"label": float})


@pytest.mark.parametrize("name", cases.PROMPTS)
def test_prompts_give_the_same_predictions(name):
    classes_then, values_then = numbers_apart(pd.read_parquet(f"answers/prompts-{name}.parquet"))
    classes_now, values_now = numbers_apart(distgp.predict(f"prompts/{name}"))
    pd.testing.assert_frame_equal(classes_now, classes_then, atol=1e-3)
    pd.testing.assert_frame_equal(values_now, values_then, atol=1e-5)


@pytest.mark.parametrize("verb", cases.RESUMABLE)
def test_an_interrupted_job_ends_as_its_unbroken_run_did(verb, capsys):
    cases.RESUMABLE[verb](f"unfinished/{verb}")
    assert verb == "tune" or "resuming" in capsys.readouterr().err.lower()
    results = [file for file in Path("finished", verb).rglob("*") if file.suffix in (".parquet", ".safetensors")]
    assert results
    for file in results:
        resumed = "unfinished" / file.relative_to("finished")
        if file.suffix == ".parquet":
            then = pd.read_parquet(file)
            now = pd.read_parquet(resumed).drop(columns=["reliable", "prevalence"], errors="ignore")  # added since
            pd.testing.assert_frame_equal(now, then)
        else:
            torch.testing.assert_close(load_file(resumed), load_file(file), atol=1e-4, rtol=0)


def test_a_finished_run_counts_as_done(capsys):
    distgp.run("job.yaml", out="run")
    assert capsys.readouterr().err.count("already done") == 5
    assert distgp.info("run")["outputs"]["tune"] == ["prompts"]


def test_no_name_argument_or_flag_is_gone():
    then = json.loads(Path("surface.json").read_text())
    now = cases.surface()
    assert set(then["names"]) <= set(now["names"])
    for verb in cases.VERBS:
        assert set(then["flags"][verb]) <= set(now["flags"][verb]), verb
        assert set(then["arguments"][verb]) - {"options"} <= set(now["arguments"][verb]), verb


def test_the_manuals_example_of_an_own_objective_runs():
    """With `cases.Summing`, it uses every member of a sampler, a draw or a block that the manual shows."""
    shutil.copytree("stores/social", "store")
    exec(Path("manual/architecture-0.python").read_text(), {})
    assert distgp.info("smooth")["options"] == {"weight": 2}
