"""On labels that nothing can predict, every tuner scores at chance and calls almost no task reliable.

Each data set has traps planted in it, through which a careless tuner would read the labels themselves.
"""

import numpy as np
import pandas as pd
import pytest

import distgp
from distgp.tuning.methods import TUNERS

ALONE = {"workers": 1, "overwrite": True}
#: The tasks of each type that each tuner gets.
TASKS = 4
NODES = 600
#: Of each task's items, this many train and the others are scored.
TRAIN, ITEMS = 24, 96
SPLIT = np.where(np.arange(ITEMS) < TRAIN, "train", "test")
IN_TURN = np.arange(ITEMS) % 2
TIME_AWARE = ["auto", "floor", "baseline"]
START = pd.Timestamp("2024-01-01")


def methods(level):
    return [name for name in TUNERS.names() if TUNERS.is_built_in(name) and level in TUNERS[name].LEVELS]


def labels_of_every_type(draw, types):
    """`draw(number)` gives the rows of one task with labels of 0 and 1, which become classes, values or positives."""
    tasks = []
    for number, kind in enumerate(types * TASKS):
        rows = draw(number).assign(task=f"{kind}{number}", split=SPLIT)
        rows = rows[rows.label == 1] if kind == "ranking" else rows
        tasks.append(rows.assign(label=(rows.label + 0.5 if kind == "values" else rows.label).astype(str)))
    return pd.concat(tasks)


def assert_chance(folder, methods, draw, rankings=True, **settings):
    """Tune each method on tasks of its own. An AUROC over 72 labels strays by 0.07, and a mean of four by half that."""
    found = []
    for seed, method in enumerate(methods):
        rng = np.random.default_rng(seed)
        types = ["classes", *["values"] * TUNERS[method].REGRESSION, *["ranking"] * rankings]
        labels_of_every_type(lambda number, rng=rng: draw(rng, number), types).to_csv(folder / "l.csv", index=False)
        short = {"steps": 3} if "steps" in TUNERS[method].Config.model_fields else {}
        scores = distgp.tune(labels=folder / "l.csv", method=method, out=folder / "p", **short, **settings, **ALONE)
        found.append(scores.assign(method=method, type=scores.task.str.rstrip("0123456789")))
    scores = pd.concat(found)
    assert scores.error.isna().all() and set(scores.type) == {"classes", "values", *["ranking"] * rankings}
    by_type = scores.groupby(["method", "type"])
    assert (by_type.auroc.mean().dropna() - 0.5).abs().max() < 0.12
    assert (by_type.mse.mean() / by_type.mean_mse.mean()).min() > 0.9
    assert scores.auroc.mean() == pytest.approx(0.5, abs=0.04)
    assert scores.reliable.mean() < 0.13  # by design, one task in twenty passes by chance


@pytest.fixture(scope="module")
def random_graph(tmp_path_factory):
    """A store with a model that has had the time to learn its edges by heart; its edges; and some other pairs."""
    rng = np.random.default_rng(0)
    folder = tmp_path_factory.mktemp("null")
    pairs = pd.DataFrame(np.sort(rng.integers(0, NODES, (6000, 2))), columns=["src", "dst"])
    pairs = pairs.drop_duplicates().query("src != dst")
    edges = pairs[:1800].assign(weight=rng.choice([0.1, 10], 1800))
    nodes = pd.DataFrame({"id": range(NODES), "x": list(rng.normal(size=(NODES, 96)).astype("f"))})
    store = distgp.shard(edges=edges, nodes=nodes, out=folder / "store", parts=2, **ALONE)
    settings = {"hidden": 64, "steps": 60, "fanout": [5], "lr": 0.01, "structure": 32}
    model = distgp.pretrain(store, out=folder / "model", **settings, **ALONE)
    return {"store": store, "model": model}, edges, pairs[1800:]


def coin_flips(column, count):
    return lambda rng, _: pd.DataFrame({column: rng.choice(count, ITEMS, replace=False), "label": IN_TURN})


def in_turn(zeros, ones):
    """The pairs of two tables, one from each in turn."""
    return pd.concat([zeros, ones]).iloc[np.arange(ITEMS).reshape(2, -1).T.ravel()].assign(label=IN_TURN)


def test_nodes(random_graph, tmp_path):
    assert_chance(tmp_path, methods("node"), coin_flips("id", NODES), **random_graph[0])


def test_graphs(collection_store, collection_model, tmp_path):
    assert_chance(tmp_path, methods("graph"), coin_flips("graph", 600), store=collection_store, model=collection_model)


def test_pairs_whose_label_is_their_own_edge_or_its_weight(random_graph, tmp_path):
    given, edges, others = random_graph

    def draw(rng, number):
        sides = (edges[edges.weight < 1], edges[edges.weight > 1]) if number == 0 else (others[1000:], edges)
        return in_turn(*(side.sample(ITEMS // 2, random_state=rng)[["src", "dst"]] for side in sides))

    assert_chance(tmp_path, methods("edge"), draw, population=others[:1000], **given)


def test_links(random_graph, tmp_path):
    scores = distgp.tune(random_graph[0]["store"], links=True, out=tmp_path / "prompts", **ALONE)
    assert scores.recall_10[0] < 3 * 10 / NODES and not scores.reliable[0]


def test_timed_rows(tmp_path):
    """Customers order in a month if a coin says so, and the model has seen every month.

    The traps are a date of the last order, later orders without a time, a table of visits whose dates are not
    declared, and a mistyped year.
    """
    rng = np.random.default_rng(0)
    is_active = rng.random((NODES, 6)) < 0.5
    customer, month = (np.repeat(one, 2) for one in is_active.nonzero())
    placed = START + pd.to_timedelta(30 * month + rng.uniform(1, 29, len(month)), "D").round("s")
    orders = pd.DataFrame({"customer": customer, "placed": placed, "amount": rng.random(len(month))})
    customers = pd.DataFrame(rng.normal(size=(NODES, 8))).add_prefix("f").rename_axis("id").reset_index()
    customers = customers.assign(joined=START, last_order=orders.groupby("customer").placed.max())
    visits = orders[["customer", "placed"]].rename(columns={"placed": "day"})
    orders.loc[(month == 5) & (rng.random(len(month)) < 0.5), "placed"] = pd.NaT
    orders.loc[0, "placed"] = pd.Timestamp("2204-01-01")
    links = {"links": {"customer": "customers"}}
    tables = {
        "customers": {"path": customers, "key": "id", "time": "joined"},
        "orders": {"path": orders, "time": "placed", **links},
        "visits": {"path": visits, **links},
    }
    store = distgp.shard(schema={"tables": tables}, out=tmp_path / "store", **ALONE)
    model = distgp.pretrain(store, out=tmp_path / "model", steps=100, examples=2048, **ALONE)

    def draw(rng, _):
        ids = rng.choice(NODES, ITEMS, replace=False)
        month = np.where(SPLIT == "train", 4, 5)
        time = START + pd.to_timedelta(30 * month, "D")
        return pd.DataFrame({"id": ids, "time": time, "label": is_active[ids, month].astype(int)})

    assert_chance(tmp_path, TIME_AWARE, draw, store=store, model=model)


@pytest.mark.parametrize("columns", [["src", "dst", "time"], ["src", "dst"]], ids=["timed", "untimed"])
def test_pairs_of_a_timed_graph(random_graph, tmp_path, columns):
    """A pair is labelled 1 at the very time of its link, and another pair is labelled 0 then."""
    _, edges, others = random_graph
    events = edges[["src", "dst"]].assign(time=np.arange(len(edges)))
    store = distgp.shard(
        edges=events, nodes=pd.DataFrame({"id": range(NODES)}), time="time", out=tmp_path / "s", **ALONE
    )
    model = distgp.pretrain(store, out=tmp_path / "model", steps=5, examples=256, structure=16, **ALONE)

    def draw(rng, _):
        linked = events[900:].sample(ITEMS // 2, random_state=rng).sort_values("time")
        return in_turn(others.sample(ITEMS // 2, random_state=rng).assign(time=linked.time.to_numpy()), linked)[
            [*columns, "label"]
        ]

    assert_chance(tmp_path, TIME_AWARE, draw, rankings=False, store=store, model=model)
