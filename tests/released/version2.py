"""What v2.zip holds, as the calls that made it under release d5b9b03. They use the public API alone.

Each entry of `PROMPTS` has its answers in answers/NAME.parquet, and its top lists in answers/NAME-top.parquet. The
archive was written by running this file under that release. Never write it again: it stands for users' disks.
"""

import contextlib
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

import distgp

ALONE = {"workers": 1}
PLAIN = {"hidden": 8, "fanout": [3, 3], "batch_size": 8, "steps": 4, "structure": 8}
RELATIONAL = {"hidden": 4, "batch_size": 8, "steps": 4, "examples": 64, "structure": 8}
SCHEMA = """tables:
  customers: {path: customers.csv, key: id%s}
  orders: {path: %s, links: {customer: customers}%s}
"""
#: Each store's input, and the settings of its model.
STORES = {
    "plain": ({"edges": "edges.csv", "nodes": "nodes.csv", "parts": 2}, PLAIN),
    "bare": ({"edges": "edges.csv", "hold_out": 0.2}, PLAIN),
    "appended": ({"edges": "edges.csv", "nodes": "nodes.csv"}, PLAIN),
    "typed": ({"schema": "typed.yaml"}, RELATIONAL),
    "timed": ({"schema": "timed.yaml", "parts": 2}, RELATIONAL),
    "timed-appended": ({"schema": "timed.yaml"}, RELATIONAL),
    "timed-edges": ({"edges": "events.csv", "time": "when"}, RELATIONAL),
    "graphs": ({"dataset": "synthetic:graphs,graphs=24"}, PLAIN),
}
#: Each set of prompts' store and settings. The label files have a task of classes, one of values and a ranking.
PROMPTS = {
    "plain": ("plain", {"labels": "labels.csv"}),
    "plain-started": ("plain", {"labels": "labels.csv", "start": "starts/auto"}),
    "plain-gpf": ("plain", {"labels": "labels.csv", "method": "gpf", "start": "starts/gpf", "steps": 2}),
    "pairs": ("plain", {"labels": "pairs.csv"}),
    "bare": ("bare", {"labels": "labels.csv"}),
    "links": ("bare", {"links": True}),
    "links-drawn": ("bare", {"target": "link", "shots": 2, "tasks": 2}),
    "appended": ("appended", {"labels": "labels.csv"}),
    "typed": ("typed", {"labels": "customer-labels.csv"}),
    "timed": ("timed", {"labels": "timed-labels.csv"}),
    "timed-baseline": ("timed", {"labels": "timed-labels.csv", "method": "baseline"}),
    "timed-appended": ("timed-appended", {"labels": "timed-labels.csv"}),
    "timed-pairs": ("timed-edges", {"labels": "timed-pairs.csv"}),
    "timed-links": ("timed-edges", {"links": True}),
    "graphs": ("graphs", {"shots": 2, "tasks": 2}),
}


def three_tasks(items, side, random):
    tasks = {
        "side": items.assign(label=np.array(["left", "right"])[side]),
        "size": items.assign(label=random.normal(side).round(2) + 0.001),
        "alike": items[side == 1].assign(label="right"),
    }
    return pd.concat(rows.assign(task=name) for name, rows in tasks.items())


def write_tables():
    random = np.random.default_rng(0)
    ids = np.array([f"u{number}" for number in range(60)])
    side = np.arange(60) % 2
    src = random.integers(0, 60, 240)
    edges = pd.DataFrame({"src": ids[src], "dst": ids[(src + 2 * random.integers(1, 30, 240)) % 60]})
    day = pd.date_range("2024-01-01", periods=200)
    events = edges.assign(when=np.sort(random.choice(day[:120], 240)))
    buyers = random.integers(0, 60, 300)
    orders = pd.DataFrame({"customer": ids[buyers], "placed": random.choice(day[10:120], 300), "amount": buyers % 7})
    at_two_times = pd.DataFrame({"id": np.tile(ids[:16], 2), "time": day[[60, 90]].repeat(16)})
    strangers = pd.DataFrame({"src": ids[:8], "dst": ids[1:9], "label": 0})
    pairs = pd.concat([edges[:8].assign(label=1), strangers])
    tables = {
        "edges": edges.assign(weight=random.uniform(0.5, 2, 240).round(2)),
        "nodes": pd.DataFrame({"id": ids, "age": random.normal(side), "spend": random.normal(-side), "label": side}),
        "labels": three_tasks(pd.DataFrame({"id": ids[:12]}), side[:12], random),
        "earlier": pd.DataFrame({"id": ids[20:], "old": side[20:], "older": np.arange(40) % 3}),
        "pairs": pairs,
        "new-edges": pd.DataFrame({"src": "new", "dst": ids[[0, 2, 4]], "weight": 1.5}),
        "new-nodes": pd.DataFrame({"id": ["new"], "age": 0.1, "spend": 0.2, "label": 0}),
        "new-labels": pd.DataFrame({"task": "side", "id": ["new", "u21"], "label": ["left", "right"]}),
        "customers": pd.DataFrame(
            {"id": ids, "joined": day[side], "born": day[:60] - pd.Timedelta(days=9000), "plan": ["a", "b", "c"] * 20}
        ),
        "orders": orders,
        "new-orders": pd.DataFrame({"customer": ids[:5], "placed": day[121], "amount": 3}),
        "customer-labels": three_tasks(pd.DataFrame({"id": ids[:12], "kind": "customers"}), side[:12], random),
        "timed-labels": three_tasks(at_two_times, np.tile(side[:16], 2), random),
        "events": events,
        "timed-pairs": pairs.assign(time=day[100]),
    }
    for name, table in tables.items():
        table.to_csv(f"{name}.csv", index=False)
    Path("typed.yaml").write_text(SCHEMA % (", ignore: [joined, born]", "orders.csv", ", ignore: [placed]"))
    Path("timed.yaml").write_text(SCHEMA % (", time: joined", "orders.csv", ", time: placed"))
    Path("next.yaml").write_text("tables:\n  orders: {path: new-orders.csv}\n")


def make():
    write_tables()
    Path("answers").mkdir()
    for name, (source, settings) in STORES.items():
        distgp.shard(out=f"stores/{name}", **source, **ALONE)
        distgp.pretrain(f"stores/{name}", out=f"models/{name}", **settings, **ALONE)
    on_plain = {"store": "stores/plain", "model": "models/plain", **ALONE}
    distgp.meta(out="starts/auto", method="auto", labels="earlier.csv", **on_plain)
    distgp.meta(out="starts/gpf", method="gpf", steps=1, shots=1, queries=1, test_episodes=1, **on_plain)
    for name, (store, settings) in PROMPTS.items():
        distgp.tune(f"stores/{store}", model=f"models/{store}", out=f"prompts/{name}", **settings, **ALONE)
    distgp.shard(edges="new-edges.csv", nodes="new-nodes.csv", out="stores/appended", append=True, **ALONE)
    distgp.tune("stores/appended", labels="new-labels.csv", out="prompts/appended", update=True, **ALONE)
    distgp.shard(schema="next.yaml", out="stores/timed-appended", append=True, **ALONE)
    for name in STORES:
        distgp.embed(f"stores/{name}", model=f"models/{name}", out=f"answers/model-{name}.parquet", **ALONE)
    for name in PROMPTS:
        distgp.predict(f"prompts/{name}", out=f"answers/{name}.parquet", **ALONE)
        distgp.predict(f"prompts/{name}", top=3, out=f"answers/{name}-top.parquet", **ALONE)
    for folder in list(Path().rglob("tensorboard")):
        shutil.rmtree(folder)


if __name__ == "__main__":
    archive = Path(sys.argv[1]).with_suffix("").resolve()
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        make()
        shutil.make_archive(str(archive), "zip")
