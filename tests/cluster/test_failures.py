"""A failure costs time and not results, or else ends in an error that names it."""

import os
import shutil
import subprocess
from pathlib import Path

import pandas as pd
import pytest
import torch

import distgp
from distgp.cluster.session import Session
from distgp.cluster.worker import RETRIES
from distgp.io.location import Location
from distgp.settings import StageSettings
from distgp.store.checkpoints import Checkpoints
from distgp.store.metrics import read_metrics
from distgp.tuning.methods import TUNERS
from tests.cluster.helpers import QUICK, die, first_time, flip_a_byte, interrupted_at, weights
from tests.models import unsaved


@pytest.fixture(scope="module")
def unbroken(small_store, tmp_path_factory):
    out = tmp_path_factory.mktemp("unbroken") / "model"
    return weights(distgp.pretrain(small_store, out=out, method="graphprompt", workers=1, **QUICK))


def pretrain_with(action, store, out, **settings):
    """GraphPrompt for 20 steps, with a checkpoint after every second one, and `action(world)` after the 11th."""
    distgp.register_objective("interrupted", interrupted_at(11, action))
    return distgp.pretrain(store, out=out, method="interrupted", **{"workers": 1, **QUICK, **settings})


@pytest.mark.cluster
def test_a_killed_trainer_is_replaced_and_its_own_error_is_not_repeated(
    ray_executor, small_store, unbroken, tmp_path, capsys
):
    def fail(world):
        with (tmp_path / f"rank-{world.rank}-of-{world.size}").open("a") as visits:
            visits.write("+")
        if world.rank == 1:
            if first_time(tmp_path / "killed"):
                die()
            raise OSError("the cable came off")

    with pytest.raises(OSError, match=r"^the cable came off$"):
        pretrain_with(fail, small_store, tmp_path / "model", workers=2)
    assert (tmp_path / "rank-1-of-2").read_text() == "++"
    assert capsys.readouterr().err.count("Resuming from the last checkpoint, on 2 of 2 workers") == 1

    model = pretrain_with(lambda _: None, small_store, tmp_path / "model")
    assert "resuming after step 10" in capsys.readouterr().err
    torch.testing.assert_close(weights(model), unbroken, atol=1e-4, rtol=0)
    assert [line["step"] for line in read_metrics(Location(model))] == list(range(1, 21))


@pytest.mark.cluster
def test_training_gives_up_on_a_worker_that_keeps_dying(ray_executor, small_store, tmp_path, monkeypatch):
    def crash(world):
        if world.rank == 1:
            (tmp_path / f"life-{os.getpid()}").touch()
            die()

    monkeypatch.setattr("distgp.cluster.group.RETRIES", 1)
    with pytest.raises(distgp.DistgpError, match="The job lost a worker 2 times in a row"):
        pretrain_with(crash, small_store, tmp_path / "model", workers=2)
    assert len(list(tmp_path.glob("life-*"))) == 2
    assert Checkpoints(Location.of(tmp_path / "model"), 20).newest()[0] == 10


@pytest.mark.cluster
def test_a_killed_tuning_task_runs_again(ray_executor, small_store, small_model, tmp_path):
    class Mortal(TUNERS["graphprompt"]):
        def fit(self, tasks):
            if first_time(tmp_path / "killed"):
                die()
            return super().fit(tasks)

    distgp.register_tuner("mortal", Mortal)
    settings = {"model": small_model, "shots": 3, "tasks": 4}
    survived = distgp.tune(small_store, out=tmp_path / "a", method="mortal", workers=2, **settings)
    assert (tmp_path / "killed").exists()
    expected = distgp.tune(small_store, out=tmp_path / "b", method="graphprompt", workers=1, **settings)
    pd.testing.assert_frame_equal(survived, expected)


@pytest.mark.cluster
def test_a_killed_actor_is_started_again(ray_executor, tmp_path):
    class Doubler:
        def double(self, number):
            if number == 3 and not (tmp_path / "killed").exists():
                (tmp_path / "killed").touch()
                os._exit(1)
            return 2 * number

    with ray_executor.actors(Doubler, "double") as map_double:
        assert list(map_double(range(6))) == [0, 2, 4, 6, 8, 10]
    assert (tmp_path / "killed").exists()


@pytest.mark.cluster
def test_retries_are_bounded(ray_executor, tmp_path):
    def crash(folder, _):
        (folder / str(os.getpid())).touch()
        os._exit(1)

    with pytest.raises(distgp.DistgpError, match="lost too many times"):
        list(ray_executor.map(crash, tmp_path, [None]))
    assert len(list(tmp_path.iterdir())) == 1 + RETRIES


def test_a_job_that_cannot_fit_is_refused(ray_executor):
    with (
        pytest.raises(distgp.InputError, match="--workers 4096 needs 4096 CPUs"),
        Session(StageSettings(workers=4096)),
    ):
        pass


def interrupt(_):
    raise KeyboardInterrupt


@pytest.mark.parametrize("damage", [flip_a_byte, lambda file: os.truncate(file, 100)], ids=["altered", "truncated"])
def test_a_bad_checkpoint_is_named_and_the_one_before_is_used(small_store, unbroken, tmp_path, capsys, damage):
    with pytest.raises(KeyboardInterrupt):
        pretrain_with(interrupt, small_store, tmp_path / "model")
    damage(tmp_path / "model/checkpoints/step-10/state.safetensors")
    model = pretrain_with(lambda _: None, small_store, tmp_path / "model")
    said = capsys.readouterr().err
    assert "step-10/state.safetensors is damaged" in said
    assert "resuming after step 8" in said
    torch.testing.assert_close(weights(model), unbroken, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("part", "damage"), [("nodes/part-1.parquet", flip_a_byte), ("edges/part-0.parquet", lambda f: os.truncate(f, 99))]
)
def test_a_damaged_part_is_named(small_store, tmp_path, monkeypatch, part, damage):
    monkeypatch.setenv("DISTGP_CACHE", str(tmp_path / "cache"))
    damage(shutil.copytree(small_store, tmp_path / "store") / part)
    with pytest.raises(distgp.InputError, match=f"{part} is damaged"):
        distgp.pretrain(tmp_path / "store", out=tmp_path / "model", workers=1, **QUICK)
    assert not (tmp_path / "model").exists()


def test_a_shard_actor_names_a_damaged_part(ray_executor, tmp_path):
    store = distgp.shard(dataset="synthetic:small,nodes=51,edges=200", out=tmp_path / "store", parts=2, workers=1)
    flip_a_byte(tmp_path / "store/edges/part-1.parquet")
    with pytest.raises(distgp.InputError, match=r"edges/part-1\.parquet is damaged"):
        distgp.pretrain(store, out=tmp_path / "model", placement="sharded", workers=1, **QUICK)


def test_a_second_job_on_the_same_output_is_refused_and_harms_nothing(small_store, unbroken, tmp_path):
    refusals = []

    def intrude(_):
        with pytest.raises(distgp.InputError, match="another job is writing here") as refusal:
            distgp.pretrain(small_store, out=tmp_path / "model", workers=1, overwrite=True, **QUICK)
        refusals.append(refusal)

    model = pretrain_with(intrude, small_store, tmp_path / "model")
    assert refusals
    torch.testing.assert_close(weights(model), unbroken, atol=0, rtol=0)


def test_a_loss_that_is_not_finite_stops_at_the_last_good_checkpoint(small_store, tmp_path):
    spoiled = []

    class Diverging(interrupted_at(11, spoiled.append)):
        def loss(self, batch):
            return super().loss(batch) * (torch.nan if spoiled else 1)

    distgp.register_objective("diverging", Diverging)
    with pytest.raises(distgp.DistgpError, match="stopped being finite by step 12"):
        distgp.pretrain(small_store, out=tmp_path / "model", method="diverging", workers=1, **QUICK)
    step, state = Checkpoints(Location.of(tmp_path / "model"), 20).newest()
    assert step == 10
    assert all(tensor.isfinite().all() for tensor in state.values())
    assert not (tmp_path / "model/model.json").exists()


@pytest.fixture
def small_disk(tmp_path):
    """A file system of 4 MB, mounted only in the namespace of a child process and reached through /proc."""
    script = f"mount -t tmpfs -o size=4m none {tmp_path} && echo mounted && read line"
    if not shutil.which("unshare"):
        pytest.skip("needs Linux")
    command = ["unshare", "--map-root-user", "--mount", "sh", "-c", script]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        if not holder.stdout.readline():
            pytest.skip("needs user namespaces")
        yield Path(f"/proc/{holder.pid}/root{tmp_path}")


def fill(disk):
    with (disk / "ballast").open("wb", buffering=0) as ballast:
        ballast.write(bytes(shutil.disk_usage(disk).free))


def test_a_full_disk_is_named_and_the_run_resumes_once_there_is_room(small_store, unbroken, small_disk, capsys):
    with pytest.raises(distgp.DistgpError, match=f"{small_disk}/model/.*the disk is full"):
        pretrain_with(lambda _: fill(small_disk), small_store, small_disk / "model")
    (small_disk / "ballast").unlink()
    model = pretrain_with(lambda _: None, small_store, small_disk / "model")
    assert "resuming after step 10" in capsys.readouterr().err
    torch.testing.assert_close(weights(model), unbroken, atol=0, rtol=0)


def test_a_full_disk_spares_the_result_that_was_to_be_replaced(small_store, small_model, small_disk):
    settings = {"model": small_model, "out": small_disk / "z.parquet", "workers": 1}
    earlier = Path(distgp.embed(small_store, **settings)).read_bytes()
    fill(small_disk)
    with pytest.raises(distgp.DistgpError, match=r"z\.parquet: cannot be written, the disk is full"):
        distgp.embed(small_store, overwrite=True, **settings)
    assert sorted(file.name for file in small_disk.iterdir()) == ["ballast", "z.parquet"]
    assert (small_disk / "z.parquet").read_bytes() == earlier


def test_a_full_cache_disk_is_named(small_store, small_model, small_disk, monkeypatch, tmp_path):
    model = unsaved(small_model, tmp_path)
    monkeypatch.setenv("DISTGP_CACHE", str(small_disk))
    fill(small_disk)
    with pytest.raises(distgp.DistgpError, match=r"disk is full\. Make room or set DISTGP_CACHE"):
        distgp.embed(small_store, model=model, workers=1)
    (small_disk / "ballast").unlink()
    assert len(distgp.embed(small_store, model=model, workers=1)) == 400
