from pathlib import Path

import pandas as pd
import pytest

import distgp
from distgp.pipeline.planner import plan_job
from distgp.settings import RunSettings

JOB = """
workers: 1
shard: {edges: edges.csv}
pretrain: {method: dgi, steps: 2, hidden: 8, svd: off, fanout: "3,3", lr: 1e-3}
tune:
  method: linear
  labels: labels.csv
"""


@pytest.fixture
def job(tmp_path, monkeypatch):
    monkeypatch.setattr("distgp.stages.report.run", lambda settings: None)  # tests/reporting covers the page
    (tmp_path / "edges.csv").write_text("src,dst\na,b\na,c\na,d\ne,f\n")
    (tmp_path / "labels.csv").write_text("id,label,split\na,hub,train\ne,leaf,train\nf,leaf,test\n")
    (tmp_path / "job.yaml").write_text(JOB)
    return tmp_path / "job.yaml"


def stages_run(job, capsys, **flags):
    capsys.readouterr()
    distgp.run(job, out=job.parent / "run", **flags)
    return [line[3:] for line in capsys.readouterr().err.splitlines() if line.startswith("== ") and ":" not in line]


def test_only_stages_whose_inputs_or_settings_changed_are_redone(job, capsys):
    assert stages_run(job, capsys) == ["shard", "pretrain", "tune", "predict"]
    (job.parent / "edges.csv").touch()
    assert stages_run(job, capsys, device="cpu") == []
    (job.parent / "run/predictions.parquet").unlink()
    assert stages_run(job, capsys) == ["predict"]
    (job.parent / "labels.csv").write_text("id,label\na,x\ne,y\n")
    with pytest.raises(distgp.InputError, match=r"prompts already exists, made from other inputs.*--overwrite"):
        stages_run(job, capsys)
    assert set(pd.read_parquet(job.parent / "run/predictions.parquet").label) == {"hub", "leaf"}
    assert stages_run(job, capsys, overwrite=True) == ["tune", "predict"]
    assert set(pd.read_parquet(job.parent / "run/predictions.parquet").label) == {"x", "y"}
    assert stages_run(job, capsys, overwrite=True, set={"pretrain.steps": 3}) == ["pretrain", "tune", "predict"]


def test_a_failed_replacement_leaves_the_old_results_done(job, capsys):
    stages_run(job, capsys)
    labels = (job.parent / "labels.csv").read_text()
    (job.parent / "labels.csv").write_text("id,label\nnobody,x\n")
    with pytest.raises(distgp.InputError, match="nobody"):
        stages_run(job, capsys, overwrite=True)
    (job.parent / "labels.csv").write_text(labels)
    assert stages_run(job, capsys) == []


@pytest.mark.parametrize("workers", [1, 2])
def test_a_sweep_shares_stages_and_makes_one_table(job, request, capsys, workers):
    if workers == 2:
        request.getfixturevalue("ray_executor")
    job.write_text(JOB + "sweep:\n  seed: [0, 1]\n  how: {probe: , floor: {tune.method: floor}}\n")
    folder = Path(distgp.run(job, out=job.parent / "run", workers=workers, set={"shard.workers": 1}))
    results = pd.read_parquet(folder / "results.parquet")
    assert results[["seed", "how"]].values.tolist() == [[0, "probe"], [0, "floor"], [1, "probe"], [1, "floor"]]
    assert results.accuracy.tolist() == results.floor_accuracy.tolist() == [1.0] * 4
    assert [len(list(folder.glob(f"variants/*-{kind}"))) for kind in ("store", "model", "prompts")] == [1, 2, 4]
    assert "probe" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            JOB.replace("  labels:", "  lables:"),
            'job.yaml line 7: tune: unknown setting "lables". Did you mean "labels"',
        ),
        (JOB.replace("hidden", "hiden"), 'line 4: pretrain: unknown setting "hiden". Did you mean "hidden"'),
        (JOB.replace("pretrain", "pretrian"), 'line 4: unknown section "pretrian". Did you mean "pretrain"'),
        (JOB.replace("edges:", "edgs:"), 'line 3: shard: unknown setting "edgs". Did you mean "edges"'),
        (JOB.replace("linear", "liner"), 'Unknown tuning method "liner". Did you mean "linear"'),
        (JOB.replace("steps: 2", "steps: many"), 'line 4: pretrain: "steps" is .many.'),
        (JOB.replace("edges.csv", "lost.csv"), "lost.csv: .* not found"),
        (JOB.replace("edges.csv", "'${NO_SUCH_VARIABLE}'"), "environment variable NO_SUCH_VARIABLE"),
        (JOB + "workers: 2\n", 'line 8: "workers" is given twice'),
        (JOB + "sweep: {tune.stps: [1]}\n", 'unknown setting "stps". Did you mean "steps"'),
        (JOB + "sweep: {seed: 3}\n", '"seed" needs a list of values'),
        (JOB + "\tembed: {}\n", "line 8: not valid YAML"),
        (JOB + "embed: !!python/object/apply:os.getcwd []\n", "line 8: not valid YAML"),
        ("", "is empty"),
        ("shard: 3", "shard: must hold settings"),
        ("shard: " + "[" * 5000, "nested more than 20 deep"),
        ("a: &a [*a]", "expands to more than"),
        (
            "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(12)),
            "expands to more than",
        ),
        ("#" * (2 << 20), "at most 1 MB"),
    ],
    ids=lambda value: value[-30:],
)
def test_a_bad_job_is_refused_before_any_stage_runs(job, text, message):
    job.write_text(text)
    with pytest.raises(distgp.InputError, match=message):
        distgp.run(job, out=job.parent / "run")
    assert not (job.parent / "run").exists()


@pytest.mark.parametrize(
    "file", sorted((Path(__file__).parents[2] / "jobs").rglob("*.yaml")), ids=lambda file: file.name
)
def test_every_shipped_job_is_valid(file):
    plans = plan_job(RunSettings(job=file)).variants
    assert all(len(steps) >= 2 for _, steps in plans) and plans
