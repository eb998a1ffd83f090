"""A job that does not fit at once asks an autoscaler for hosts, or says that it waits for other jobs."""

import threading
from contextlib import ExitStack

import pytest
import ray

import distgp
from distgp.cluster import hosts
from distgp.cluster.session import Session
from distgp.settings import StageSettings


@pytest.fixture
def autoscaler(ray_executor, monkeypatch):
    """The cluster may grow to 4,096 CPUs, and grows once something that it cannot place has been asked for."""
    present = hosts.alive()
    monkeypatch.setattr(ray._private.state.state, "get_max_resources_from_cluster_config", lambda: {"CPU": 4096})

    def alive():
        pending = [group for group in ray.util.placement_group_table().values() if group["state"] == "PENDING"]
        present.extend({"Resources": bundle} for group in pending for bundle in group["bundles"].values())
        return present

    monkeypatch.setattr(hosts, "alive", alive)


def test_an_autoscaler_is_asked_for_what_is_missing(autoscaler, capsys):
    with Session(StageSettings(workers=300, device="cpu")) as session:
        assert session.executor.workers == 300
    assert "for the cluster to grow to 300 CPUs" in capsys.readouterr().err


def test_a_job_beyond_the_autoscalers_limit_is_refused_at_once(autoscaler):
    with pytest.raises(distgp.InputError, match="needs 4097 CPUs"), Session(StageSettings(workers=4097, device="cpu")):
        pass


@pytest.mark.cluster
def test_a_job_says_that_it_waits_for_other_jobs(ray_executor, monkeypatch, capsys):
    monkeypatch.setattr(hosts, "FIRST_NOTICE_SECONDS", 1)
    with ExitStack() as other_job, Session(StageSettings(workers=2, device="cpu")) as session:
        assert other_job.enter_context(hosts.reserved(hosts.slots(0), 0, "PACK")).wait(60)
        threading.Timer(3, other_job.close).start()
        session.executor.run_ranks(lambda rank: None)
    assert "Waiting until other jobs leave 2 CPUs free." in capsys.readouterr().err
