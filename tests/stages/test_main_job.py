"""The main job from end to end, on real Ray and real data."""

import json
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

import distgp

JOBS = Path(__file__).parents[2] / "jobs"


@pytest.mark.parametrize(
    ("job", "items", "column", "over_floor", "over_majority"),
    [("cora", 2708, "id", 0.04, 0.45), pytest.param("proteins", 1113, "graph", 0.005, 0.05, marks=pytest.mark.cluster)],
)
def test_the_dataset_jobs_beat_the_floor_and_the_majority_class_on_two_workers(
    ray_executor, data_dir, tmp_path, capsys, job, items, column, over_floor, over_majority
):
    """Cora's is the job of `make run`. The steps are its default, and make the other train too."""
    pytest.importorskip("pyg_lib")
    distgp.run(JOBS / f"{job}.yaml", out=tmp_path, set={"pretrain.steps": 300})
    printed = capsys.readouterr().out
    assert all(word in printed for word in ("auto", "floor", "majority", "macro-F1", "AUROC", "±"))
    model, prompts = (distgp.info(tmp_path / name) for name in ("model", "prompts"))
    assert (model["workers"], model["sampler"]) == (2, "pyg-lib") and prompts["chunks"] > 1
    accuracy, floor, majority = (
        prompts["summary"][name]["mean"] for name in ("accuracy", "floor_accuracy", "majority")
    )
    assert accuracy >= floor + over_floor and accuracy >= majority + over_majority
    predictions = pd.read_parquet(tmp_path / "predictions.parquet")
    assert list(predictions) == ["task", column, "label", "score"]
    assert len(predictions.drop_duplicates(["task", column])) == len(predictions) == prompts["tasks"] * items
    losses = [json.loads(line)["loss"] for line in (tmp_path / "model/metrics.jsonl").read_text().splitlines()]
    assert sum(losses[-10:]) < sum(losses[:10])
    assert any(b"loss" in file.read_bytes() for file in (tmp_path / "model/tensorboard").glob("events.*"))
    assert (tmp_path / "report.html").stat().st_size


@pytest.mark.cluster
def test_the_facebook_csv_comes_back_under_its_own_ids_in_another_process(data_dir, tmp_path):
    folder = data_dir / "csv/facebook"
    pages = pd.read_csv(folder / "facebook_target.csv")
    pages.groupby("page_type").head(20).rename(columns={"page_type": "label"})[["id", "label"]].to_csv(
        tmp_path / "labels.csv", index=False
    )
    store = distgp.shard(
        edges=folder / "facebook_edges.csv",
        features=folder / "facebook.json",
        out=tmp_path / "store",
        parts=3,
        workers=1,
    )
    model = distgp.pretrain(store, out=tmp_path / "model", method="graphprompt", steps=20, workers=1)
    distgp.tune(
        store, model=model, labels=tmp_path / "labels.csv", method="graphprompt", out=tmp_path / "prompts", workers=1
    )
    subprocess.run(
        [sys.executable, "-m", "distgp", "predict", "prompts", "--out", "answers.csv"], cwd=tmp_path, check=True
    )
    both = pd.read_csv(tmp_path / "answers.csv").merge(pages, on="id", validate="1:1")
    assert len(both) == 22_470 and (both.label == both.page_type).mean() > 0.55  # the largest class has 31%


def test_two_workers_tune_predict_and_embed_as_one_does(ray_executor, small_store, small_model, tmp_path):
    results = []
    for workers in (1, 2):
        out = tmp_path / str(workers)
        scores = distgp.tune(
            small_store, model=small_model, out=out, method="graphprompt", shots=5, tasks=400, steps=5, workers=workers
        )
        assert distgp.info(out)["chunks"] > 2
        results.append(
            (
                scores,
                distgp.predict(out, workers=workers),
                distgp.embed(small_store, model=small_model, workers=workers),
            )
        )
    for one, two in zip(*results, strict=True):
        pd.testing.assert_frame_equal(one, two, atol=1e-5)


def test_a_job_that_does_not_fit_the_cluster_is_refused_at_once(ray_executor, small_store, tmp_path):
    with pytest.raises(distgp.InputError, match=r"--workers 5000 needs 5000 CPUs, but the cluster has \d+ CPUs"):
        distgp.pretrain(small_store, out=tmp_path / "model", workers=5000)
    assert not list(tmp_path.iterdir())
