"""The second day: accuracy on appended nodes, the cost of an append and of an update, and the server under load."""

import argparse
import contextlib
import http.client
import json
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import harness
import numpy as np
import pandas as pd
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
from board import tables_sets

import distgp
from distgp.store.reader import list_column

TASKS = harness.sized(30, 2)
NEW_SHARE = 0.2
APPENDED_SHARE = 0.01
REQUESTS = harness.sized(2000, 5)
CLIENTS = harness.sized(32, 2)
LOAD_MINUTES = 10
MINUTE = harness.sized(60, 0.5)
DATASETS = ("planetoid:Cora", "planetoid:CiteSeer", "planetoid:PubMed", "amazon:Photo", "amazon:Computers")
PRETRAINING = harness.sized({}, {"steps": 2, "structure": 8})
ALONE = {"workers": 1, "overwrite": True}


def as_tables(store: str) -> tuple[pa.Table, pd.DataFrame, np.ndarray]:
    """A store's nodes and edges as a user would export them, and the nodes' classes."""
    data = distgp.to_pyg(store)
    src, dst = data.edge_index.numpy()
    nodes = pa.table({"id": np.arange(data.num_nodes), "x": list_column(data.x.numpy())})
    return nodes, pd.DataFrame({"src": src[src < dst], "dst": dst[src < dst]}), data.y.numpy()


def divide(nodes: pa.Table, edges: pd.DataFrame, share: float) -> tuple[dict[str, Any], dict[str, Any], np.ndarray]:
    """The earlier rows, the later ones, and which nodes are later. An edge comes with the later of its ends."""
    is_new = np.random.default_rng(0).random(len(nodes)) < share
    is_later = is_new[edges.src] | is_new[edges.dst]
    earlier = {"nodes": nodes.filter(~is_new), "edges": edges[~is_later]}
    return earlier, {"nodes": nodes.filter(is_new), "edges": edges[is_later]}, is_new


def tags(classes: np.ndarray, among: np.ndarray, tasks: int, labels: int = 10) -> pd.DataFrame:
    """Tasks of one class against the others, with so many labels on each side."""
    rng = np.random.default_rng(0)
    found = []
    for task in range(tasks):
        is_member = classes[among] == task % (classes.max() + 1)
        ids = np.r_[rng.choice(among[is_member], labels, False), rng.choice(among[~is_member], labels, False)]
        found.append(pd.DataFrame({"task": f"tag{task}", "id": ids, "label": [1] * labels + [0] * labels}))
    return pd.concat(found)


def appended_nodes(folder: Path, options: argparse.Namespace) -> None:
    print(f"\nAccuracy with 5 labels a class, after a fifth of the nodes is appended: mean of {TASKS} tasks")
    print(f"  {'':<24}{'old nodes':>12}{'new nodes':>12}{'new nodes, all redone':>24}")
    for name in DATASETS[: harness.sized(None, 1)]:
        with harness.quietly():
            nodes, edges, classes = as_tables(
                distgp.shard(dataset=name, root=options.data, out=folder / "all", **ALONE)
            )
        for title, columns in ((name, ["id", "x"]), (f"{name} edges", ["id"])):
            earlier, later, is_new = divide(nodes.select(columns), edges, NEW_SHARE)
            old = pd.DataFrame({"id": np.flatnonzero(~is_new), "label": classes[~is_new]})
            draws = [old.groupby("label").sample(5, random_state=task).assign(task=task) for task in range(TASKS)]
            labels = pd.concat(draws)
            found = []
            for rows, more in ((earlier, later), ({"nodes": nodes.select(columns), "edges": edges}, None)):
                with harness.quietly():
                    store = distgp.shard(**rows, id="id", out=folder / "store", **ALONE)
                    model = distgp.pretrain(store, out=folder / "model", **PRETRAINING, **ALONE)
                    distgp.tune(store, model=model, labels=labels, out=folder / "prompts", **ALONE)
                    if more:
                        distgp.shard(**more, out=store, append=True, workers=1)
                    answers = distgp.predict(folder / "prompts", workers=1)
                answers = answers.merge(labels, how="left", on=["task", "id"]).query("label_y.isna()")
                found.append(100 * (answers.label_x == classes[answers.id]).groupby(is_new[answers.id]).mean())
            (of_old, of_new), (_, redone) = found
            print(f"  {title.partition(':')[2]:<24}{of_old:>12.1f}{of_new:>12.1f}{redone:>24.1f}", flush=True)


def cpu_seconds(work: Callable[[], Any]) -> float:
    start = time.process_time()
    with harness.quietly():
        work()
    return time.process_time() - start


def append_cost(folder: Path, options: argparse.Namespace) -> None:
    """The edges of 1% of the nodes are 2% of all. The other case has 1% of each, with old pairs to look up."""
    with harness.quietly():
        nodes, edges, _ = as_tables(harness.store_of(options.work, options.dataset))
    earlier, later, _ = divide(nodes, edges, APPENDED_SHARE)
    drawn = np.random.default_rng(1).random(len(earlier["edges"])) < APPENDED_SHARE
    files = {"nodes": earlier["nodes"], "edges": earlier["edges"][~drawn], "new-nodes": later["nodes"]}
    files |= {"of-new-nodes": later["edges"], "between-old-nodes": earlier["edges"][drawn]}
    for name, table in files.items():
        pq.write_table(
            table if isinstance(table, pa.Table) else pa.table(table.to_dict("series")), folder / f"{name}.parquet"
        )
    del nodes, edges, earlier, later, files
    shares: dict[str, list[tuple[float, float]]] = {}
    for _ in range(options.rounds):
        base = {"edges": folder / "edges.parquet", "nodes": folder / "nodes.parquet"}
        called = cpu_seconds(lambda base=base: distgp.shard(**base, out=folder / "store", **ALONE))
        command, _ = harness.cost(folder, "shard --edges edges.parquet --nodes nodes.parquet --out store")
        for name in ("of-new-nodes", "between-old-nodes")[: harness.sized(None, 1)]:
            rows = {"edges": folder / f"{name}.parquet", "nodes": folder / "new-nodes.parquet"}
            for copy in ("called", "command"):
                shutil.rmtree(folder / copy, ignore_errors=True)
                shutil.copytree(folder / "store", folder / copy)
            own = cpu_seconds(lambda rows=rows: distgp.shard(**rows, out=folder / "called", append=True, workers=1))
            whole, _ = harness.cost(
                folder, f"shard --edges {name}.parquet --nodes new-nodes.parquet --out command --append"
            )
            shares.setdefault(name, []).append((own / called, whole / command))
    print(f"\nAppending 1% to {options.dataset}, against sharding it: {called:.1f} s, or {command:.1f} s as a command")
    for name, found in shares.items():
        in_python, as_command = 100 * np.median(found, axis=0)
        print(
            f"  edges {name.replace('-', ' '):<24}{in_python:>6.1f}% in Python {as_command:>6.1f}% with start-up",
            flush=True,
        )


def tuned(folder: Path, store: str, tasks: int, share: float = 0.0) -> tuple[dict[str, Any], pd.DataFrame]:
    """Makes `store` and `prompts` in the folder. Returns the rows that were left for later, and ten further labels."""
    with harness.quietly():
        nodes, edges, classes = as_tables(store)
        earlier, later, is_new = divide(nodes, edges, share)
        store = distgp.shard(**earlier, out=folder / "store", **ALONE)
        model = distgp.pretrain(store, out=folder / "model", **PRETRAINING, **ALONE)
        distgp.tune(
            store, model=model, labels=tags(classes, np.flatnonzero(~is_new), tasks), out=folder / "prompts", **ALONE
        )
    return later, tags(classes, np.flatnonzero(~is_new)[::-1], 1, 5)


def graphs(folder: Path, options: argparse.Namespace) -> dict[str, str]:
    with harness.quietly():
        cora = distgp.shard(dataset="planetoid:Cora", root=options.data, out=folder / "cora", **ALONE)
        return {"Cora": cora, options.dataset: harness.store_of(options.work, options.dataset)}


@contextlib.contextmanager
def serving(prompts: Path, *flags: str) -> Iterator[tuple[psutil.Process, int]]:
    command = [sys.executable, "-m", "distgp", "serve", str(prompts), "--port", "0", *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            port = next(found[1] for line in server.stderr or () if (found := re.search(r"Serving on \S+:(\d+)", line)))
            yield psutil.Process(server.pid), int(port)
        finally:
            server.terminate()


def ask(connection: http.client.HTTPConnection, route: str, body: dict | None = None) -> tuple[int, float]:
    """The status, and the milliseconds until the whole answer has come."""
    sent = body and json.dumps(body).encode()
    start = time.perf_counter()
    connection.request("POST" if body else "GET", route, sent, {"Content-Type": "application/json"})
    response = connection.getresponse()
    response.read()
    return response.status, 1000 * (time.perf_counter() - start)


def show_latency(title: str, prompts: Path, items: list[dict], tasks: list[str] | None = None) -> None:
    """One client, which asks for an answer and for the health route in turn."""
    found: dict[str, list[float]] = {"one item and 100 tasks": [], "the health route": []}
    with serving(prompts) as (_, port):
        connection = http.client.HTTPConnection("127.0.0.1", port)
        for number in range(REQUESTS):
            body = {"items": [items[number % len(items)]], "tasks": tasks}
            for times, request in zip(found.values(), (("/predict", body), ("/health",)), strict=True):
                status, milliseconds = ask(connection, *request)
                assert status == 200
                times.append(milliseconds)
    for name, times in found.items():
        print(
            f"  {f'{title}: {name}':<52}{np.median(times):>6.1f} ms, 99th percentile {np.percentile(times, 99):.1f} ms",
            flush=True,
        )


def update_and_latency(folder: Path, options: argparse.Namespace) -> None:
    print("\n1,000 tasks of 20 labels: updating one, as a command; and serving 100 of them")
    for name, store in list(graphs(folder, options).items())[: harness.sized(None, 1)]:
        _, further = tuned(folder, store, harness.sized(1000, 100))
        seconds = []
        for number in range(options.rounds):
            further.assign(task=f"tag{number}").to_csv(folder / "further.csv", index=False)
            line = ["tune", "store", "--labels", "further.csv", "--out", "prompts", "--update"]
            start = time.perf_counter()
            subprocess.run([sys.executable, "-m", "distgp", *line], cwd=folder, check=True, capture_output=True)
            seconds.append(time.perf_counter() - start)
        print(f"  {f'{name}: the update':<52}{statistics.median(seconds):>6.1f} s", flush=True)
        ids = np.random.default_rng(0).integers(distgp.info(store)["nodes"], size=REQUESTS).tolist()
        show_latency(name, folder / "prompts", [{"id": one} for one in ids], [f"tag{task}" for task in range(100)])


def timed_latency(folder: Path, options: argparse.Namespace) -> None:
    tables = tables_sets.shop(harness.sized(120_000, 20_000))
    orders = tables["orders"].rename(columns={"placed": "when"})
    rows = tables_sets.churn_labels(orders, "customer", pd.date_range("2023-06-01", "2024-10-01", freq="60D"), 60, 60)
    labels = pd.concat(
        rows.sample(40, random_state=task).assign(task=task, kind="customers") for task in range(harness.sized(100, 2))
    )
    with harness.quietly():
        store = distgp.shard(schema=tables_sets.shop_schema(tables), out=folder / "store", **ALONE)
        model = distgp.pretrain(store, out=folder / "model", **PRETRAINING, **ALONE)
        distgp.tune(store, model=model, labels=labels, out=folder / "prompts", **ALONE)
    print("\nServing 100 timed tasks of 40 labels")
    items = rows[["id", "time"]].sample(REQUESTS, random_state=0).astype(str).to_dict("records")
    show_latency("generated shop", folder / "prompts", items)


def under_load(folder: Path, options: argparse.Namespace) -> None:
    with harness.quietly():
        store = distgp.shard(
            dataset=harness.sized("planetoid:PubMed", "planetoid:Cora"), root=options.data, out=folder / "all", **ALONE
        )
    later, further = tuned(folder, store, 100, APPENDED_SHARE)
    known = distgp.to_pyg(folder / "store").id.tolist()
    newcomer = {"items": [{"id": later["nodes"]["id"][0].as_py()}], "tasks": ["later"]}
    statuses: Counter[object] = Counter()
    done = threading.Event()

    def client(seed: int, port: int) -> None:
        connection = http.client.HTTPConnection("127.0.0.1", port)
        rng = np.random.default_rng(seed)
        while not done.is_set():
            try:
                status: object = ask(connection, "/predict", {"items": [{"id": known[rng.integers(len(known))]}]})[0]
            except (OSError, http.client.HTTPException) as error:
                status = repr(error)
                connection.close()
            statuses.update([status])

    memory = []
    with serving(folder / "prompts") as (server, port):
        clients = [threading.Thread(target=client, args=(seed, port)) for seed in range(CLIENTS)]
        for thread in clients:
            thread.start()
        for minute in range(LOAD_MINUTES):
            ends = time.monotonic() + MINUTE
            with harness.quietly():
                if minute == 3:
                    distgp.shard(**later, out=folder / "store", append=True, workers=1)
                if minute == 6:
                    distgp.tune(
                        folder / "store", labels=further.assign(task="later"), out=folder / "prompts", update=True
                    )
            time.sleep(max(0, ends - time.monotonic()))
            memory.append(round(server.memory_info().rss / 1e6))
        done.set()
        for thread in clients:
            thread.join()
        deadline = time.monotonic() + 60
        while ask(http.client.HTTPConnection("127.0.0.1", port), "/predict", newcomer)[0] != 200:
            assert time.monotonic() < deadline, "the server has not taken up the append and the update"
            time.sleep(0.5)
    print(
        f"\n{CLIENTS} clients on PubMed for {LOAD_MINUTES} minutes, with an append in the 4th and an update in the 7th"
    )
    print(f"  requests by status: {dict(statuses)}\n  resident MB after each minute: {memory}", flush=True)


if __name__ == "__main__":
    given = harness.arguments(__doc__)
    benchmarks: list[Callable] = [appended_nodes, append_cost, update_and_latency, timed_latency, under_load]
    for benchmark in benchmarks:
        if given.only in benchmark.__name__:
            with tempfile.TemporaryDirectory() as scratch:
                benchmark(Path(scratch), given)
