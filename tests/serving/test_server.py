"""A real server, alone and on Ray Serve."""

import json
import os
import re
import shutil
import signal
import socket
import threading
import time
from unittest import mock

import pandas as pd
import pytest

import distgp
from distgp.errors import InputError
from tests import shop
from tests.communities import ALONE, IDS, members, tag
from tests.serving.servers import serving

pytest.importorskip("fastapi")
ONE = {"items": [{"id": IDS[0]}]}


def tuned(tune_communities, folder):
    store = shutil.copytree(tune_communities.args[0], folder / "store")
    labels = pd.concat([tag(f"t{number}", number % 4) for number in range(6)])
    distgp.tune(store, model=tune_communities.keywords["model"], labels=labels, out=folder / "prompts", **ALONE)
    return folder / "prompts"


@pytest.fixture(scope="module")
def prompts(tune_communities, tmp_path_factory):
    return tuned(tune_communities, tmp_path_factory.mktemp("served"))


@pytest.fixture(scope="module")
def server(prompts):
    with serving(prompts, "--port", 0) as server:
        yield server


def check_rows(server, prompts):
    items = pd.DataFrame({"id": IDS[:4]})
    for body in ({}, {"tasks": ["t1", "t4"], "label": 1}, {"all_classes": True}, {"top": 2}):
        expected = distgp.predict(prompts, items=items, **{key.replace("tasks", "task"): body[key] for key in body})
        found = server.predict(items=items.to_dict("records"), **body)
        pd.testing.assert_frame_equal(found, expected, check_dtype=False, atol=1e-5)
    expected = distgp.predict(prompts, top=2, task="t0", label=1, explain=True)
    found = server.predict(top=2, tasks=["t0"], label=True, explain=True)
    assert found.id.tolist() == expected.id.tolist()
    for name in ("views", "examples"):
        pd.testing.assert_frame_equal(pd.DataFrame(found[name][0]), pd.DataFrame(list(expected[name][0])), atol=1e-4)


def check_changes(server, prompts):
    store = prompts.parent / "store"
    with server.clients(4, ONE) as statuses:
        distgp.shard(edges=pd.DataFrame({"src": "newcomer", "dst": members(1, 3)}), out=store, append=True, workers=1)
        distgp.tune(store, labels=tag("later", 1), out=prompts, update=True, workers=1)
        body = {"items": [{"id": "newcomer"}], "tasks": ["later"]}
        server.wait_for(lambda: all(server.request("/predict", body)[0] == 200 for _ in range(12)))  # each replica
    assert server.predict(**body).label.tolist() == [1] and set(statuses) == {200}


def check_sigterm(server):
    """A request that has begun before the signal gets its whole answer."""
    body = json.dumps({"items": [{"id": name} for name in IDS[:70]], "explain": True}).encode()
    results = []

    def slowly():
        yield body[:10]
        time.sleep(1)
        server.process.send_signal(signal.SIGTERM)
        time.sleep(1)
        yield body[10:]

    thread = threading.Thread(target=lambda: results.append(server.request("/predict", slowly())))
    thread.start()
    thread.join()
    assert results[0][0] == 200 and len(results[0][1]["predictions"]) == 490
    assert server.process.wait(60) == 0


def test_it_gives_the_rows_of_predict(server, prompts):
    check_rows(server, prompts)
    assert server.request("/predict", {"items": []}) == (200, {"predictions": []})


def test_tasks_health_metrics_and_the_page(server):
    first = {"task": "t0", "level": "node", "kind": None, "classes": [0, 1], "labelled": 20, "reliable": True}
    assert server.request("/tasks")[1]["tasks"][0] == first
    assert server.request("/health")[1]["status"] == "ok"
    assert server.request("/a/" + "b" * 50)[0] == 404
    metrics = server.request("/metrics")[1]
    assert 'route="/tasks",status="200"} 1.0' in metrics and 'route="other",status="404"} 1.0' in metrics
    assert server.request("/docs")[0] == 200 and "/predict" in server.request("/openapi.json")[1]["paths"]


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        ({"items": [{"id": "nobody"}]}, 400, 'node "nobody" is not in the store'),
        ({"items": [{"id": 10**30}]}, 400, "is not in the store"),
        (ONE | {"tasks": ["t9"]}, 400, 'no task "t9"'),
        (ONE | {"label": "maybe"}, 400, 'has the label "maybe"'),
        (ONE | {"label": 1, "all_classes": True}, 400, "cannot be combined"),
        ({}, 400, 'Name the "items"'),
        ({"items": [{}]}, 400, 'needs "id"'),
        ({"items": [{"id": IDS[0]}, {}]}, 400, "row 2: the node id is blank"),
        ({"items": [{"kind": "user"}]}, 400, "needs a header with id"),
        (b'{"items": [', 400, "not valid JSON"),
        (b"\xff\xfe{", 400, "pars"),
        (b"[" * 100_000, 400, "pars"),
        (b"", 400, "must be a JSON object"),
        ([1], 400, "must be a JSON object"),
        ({"items": "items.csv"}, 422, "items: Input should be a valid list"),
        ({"items": ["items.csv"]}, 422, "items.0"),
        (ONE | {"store": "another"}, 422, "store: Extra inputs"),
        ({"items": [{"id": ["a"]}]}, 422, "items.0.id"),
        (b'{"items": [{"id": "\\ud800"}]}', 422, "items.0.id"),
        (b'{"items": [{"id": "a", "time": NaN}]}', 422, "items.0.time"),
        ({"top": 0}, 422, "top"),
        ({"items": ONE["items"] * 5001}, 413, "at most 5000 items"),
        ({"items": [{"id": name} for name in IDS[:100]], "explain": True}, 413, "600 rows, more than the limit of 500"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_bad_request_is_told_its_cause(server, prompts, body, status, cause):
    found, answer = server.request("/predict", body)
    assert found == status and cause in answer["detail"]
    assert str(prompts.parent) not in answer["detail"] and "Traceback" not in answer["detail"]


def test_a_large_body_is_refused_before_it_has_come(server):
    assert server.request("/predict", b"", **{"Content-Length": str(10**9)})[0] == 413
    assert server.request("/predict", iter([b" " * (1 << 20), b"{}"]))[0] == 413


def test_it_listens_on_loopback_and_refuses_another_name(server, prompts, monkeypatch):
    import psutil

    assert {one.laddr.ip for one in psutil.Process(server.process.pid).net_connections()} == {"127.0.0.1"}
    assert server.request("/predict", ONE, Host="rebound.example")[0] == 403
    monkeypatch.delenv("DISTGP_TOKEN", raising=False)
    with pytest.raises(InputError, match="needs a bearer token"):
        distgp.serve(prompts, host="0.0.0.0")
    with pytest.raises(InputError, match="Address already in use"):
        distgp.serve(prompts, port=server.port)


def test_a_token_and_timed_rows(typed_shop):
    items = shop.churn(shop.tables(), [220])[["id", "time"]][:3]
    body = {"items": items.astype(str).to_dict("records"), "tasks": ["churn"]}
    with serving(typed_shop[2], "--port", 0, env=os.environ | {"DISTGP_TOKEN": "s3cret"}) as server:
        for route, sent in (("/predict", body), ("/tasks", None), ("/metrics", None)):
            for wrong in (
                {},
                {"Authorization": "Bearer s3cre"},
                {"Authorization": "Basic s3cret"},
                {"Authorization": "Bearer é"},
            ):
                assert server.request(route, sent, **wrong)[0] == 401
        assert server.request("/health")[0] == 200
        found = server.request("/predict", body, Authorization="Bearer s3cret", Host="distgp.example")[1]
    found = pd.DataFrame(found["predictions"]).astype({"time": "datetime64[us]"})
    expected = distgp.predict(typed_shop[2], items=items, task="churn")
    pd.testing.assert_frame_equal(found, expected, check_dtype=False, atol=1e-5)


def test_appends_updates_a_damaged_change_and_sigterm(tune_communities, tmp_path):
    prompts = tuned(tune_communities, tmp_path)
    with serving(prompts, "--port", 0) as server:
        check_changes(server, prompts)
        (prompts / "prompts.json").write_text("{")
        distgp.cache(clear=True)
        server.wait_for(lambda: server.request("/health")[1]["outdated"])
        assert len(server.predict(**ONE, explain=True)) == 7
        check_sigterm(server)
    with pytest.raises(ConnectionRefusedError):
        server.request("/health")


@pytest.mark.cluster
def test_a_job_ends_by_serving_its_prompts(tune_communities, tmp_path):
    tag("tag", 1).to_csv(tmp_path / "labels.csv", index=False)
    tune = f"{{store: {tune_communities.args[0]}, method: floor, labels: labels.csv}}"
    (tmp_path / "job.yaml").write_text(f"workers: 1\ntune: {tune}\nserve: {{port: 0}}\n")
    with serving(tmp_path / "job.yaml", "--out", tmp_path / "run", verb="run") as server:
        expected = distgp.predict(tmp_path / "run/prompts", items=pd.DataFrame(ONE["items"]))
        pd.testing.assert_frame_equal(server.predict(**ONE), expected, check_dtype=False, atol=1e-5)
    assert server.process.returncode == 0


def test_a_failure_reaches_the_client_without_its_text(prompts, monkeypatch, capsys):
    from starlette.testclient import TestClient

    from distgp.prediction.predictor import LivePrompts
    from distgp.serving.app import build_app

    live = LivePrompts(prompts, None)
    monkeypatch.setattr(live.snapshot, "spec", None)
    client = TestClient(build_app(live, "t"), headers={"Authorization": "Bearer t"})
    response = client.post("/predict", json=ONE | {"tasks": ["t2"]})
    assert (response.status_code, response.json()) == (500, {"detail": "The server has failed. Its log has the cause."})
    assert "AttributeError" in capsys.readouterr().err


@pytest.mark.cluster
def test_on_ray_serve(tune_communities, tmp_path, ray_executor):
    import ray
    from ray import serve

    from distgp.cluster import runtime

    prompts = tuned(tune_communities, tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    address = f"{runtime.LOOPBACK}:{ray.get_runtime_context().gcs_address.rpartition(':')[2]}"
    environment = os.environ | runtime.PRIVATE | {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": runtime._token()}
    with serving(prompts, "--port", port, "--address", address, env=environment) as server:
        check_rows(server, prompts)
        assert server.request("/predict", {"items": [{"id": "nobody"}]})[0] == 400
        assert server.request("/predict", b"{")[0] == 400
        assert server.request("/predict", b" " * (2 << 20))[0] == 413
        assert server.request("/predict", ONE, Host="rebound.example")[0] == 403
        pages = "".join(server.request("/metrics")[1] for _ in range(40))
        assert len(set(re.findall(r'replica="([^"]+)"', pages))) == 2
        check_changes(server, prompts)
        with server.sent(b"POST /predict HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n{") as slow:
            neighbour = serve.deployment(lambda request: "still here", name="N", ray_actor_options={"num_cpus": 0})
            serve.run(neighbour.bind(), name="neighbour", route_prefix="/neighbour")
            assert slow.recv(12) == b"HTTP/1.1 408"
        try:
            check_sigterm(server)
            assert list(serve.status().applications) == ["neighbour"]
            assert server.request("/neighbour") == (200, "still here")
        finally:
            serve.shutdown()


def asked_together(prompts, bodies):
    """The answers to requests that all wait while the worker is busy, and the number of queries that they took."""
    import asyncio

    from distgp.prediction import predictor
    from distgp.serving.messages import PredictRequest
    from distgp.serving.questions import Asked
    from distgp.serving.worker import Worker

    snapshot = predictor.LivePrompts(prompts, None).snapshot
    requests = [Asked(snapshot, PredictRequest(**body)) for body in bodies]
    worker = Worker()

    async def ask():
        gate = threading.Event()
        worker.thread.submit(gate.wait)
        waits = [worker.answer(one, asyncio.Event().wait) for one in requests]
        answers = asyncio.gather(*waits, return_exceptions=True)
        while len(worker.waiting) < len(requests):
            await asyncio.sleep(0)
        gate.set()
        return await answers

    with worker.thread, mock.patch.object(predictor, "Query", wraps=predictor.Query) as queries:
        answers = asyncio.run(ask())
    for one, answer in zip(requests, answers, strict=True):
        if not isinstance(answer, Exception):
            found, alone = (pd.DataFrame(json.loads(body)["predictions"]) for body in (answer, one.alone()))
            pd.testing.assert_frame_equal(found, alone, atol=1e-5)
    return answers, queries.call_count


def about(*ids, **more):
    return {"items": [{"id": one} for one in ids], **more}


def test_waiting_requests_of_one_kind_are_one_query_and_get_what_they_would_alone(prompts):
    a, b, c = IDS[:3]
    plain = [about(a, b), about(b, a), about(c, c, a), about(b)]
    by_class = [about(c, a, all_classes=True), about(a, b, all_classes=True)]
    answers, queries = asked_together(prompts, [*plain, *by_class, about(a, b, top=1), about(a, tasks=["t1"])])
    assert queries == 4 and all(isinstance(answer, bytes) for answer in answers)


def test_a_bad_request_fails_alone(prompts):
    (first, bad, last), _ = asked_together(prompts, [about(IDS[0]), about("nobody"), about(IDS[1])])
    assert isinstance(first, bytes) and isinstance(last, bytes) and 'row 1: node "nobody"' in str(bad)


def test_timed_requests_share_a_query_only_if_their_times_are_the_same(typed_shop):
    rows = shop.churn(shop.tables(), [200, 220])[["id", "time"]].astype(str).groupby("time").head(2)
    bodies = [{"items": [item], "tasks": ["churn"]} for item in rows.to_dict("records")]
    answers, queries = asked_together(typed_shop[2], bodies)
    assert (len(answers), queries) == (4, 2) and all(isinstance(answer, bytes) for answer in answers)


@pytest.mark.parametrize("ending", [signal.SIGTERM, pytest.param(signal.SIGKILL, marks=pytest.mark.cluster)])
def test_replicas_on_this_machine_share_the_port_and_end_with_the_first(prompts, ending):
    import psutil

    with serving(prompts, "--port", 0, "--replicas", 2) as server:
        (replica,) = psutil.Process(server.process.pid).children()
        pages = [server.request("/metrics")[1] for _ in range(30)]
        series = [line for page in pages for line in page.splitlines() if not line.startswith("#")]
        processes = {int(re.search(r'replica="[^"]*:(\d+)"', line)[1]) for line in series}
        assert processes == {server.process.pid, replica.pid}
        assert len(server.predict(**ONE)) == 6
        server.process.send_signal(ending)
        server.wait_for(lambda: not replica.is_running() or replica.status() == psutil.STATUS_ZOMBIE)
