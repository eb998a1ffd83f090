"""Tables and time: accuracy beside hand-made features, and the cost of ten million rows."""

import argparse
import statistics
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import harness
import numpy as np
import pandas as pd
import yaml
from board import tables_sets as sets
from board.tables_peers import by_hand, fit_and_answer, lags, top_targets
from sklearn.metrics import roc_auc_score

import distgp

FEW_LABELS = 40
DRAWS = harness.sized(20, 2)
#: The generator gives about nine tenths of what it is asked for.
ROWS = harness.sized(11_200_000, 20_000)
PREDICTIONS = harness.sized(100_000, 100)
CATEGORIES = harness.sized(200, 2)
TOP = 10
PRETRAINING = harness.sized({}, {"steps": 2, "structure": 8})


def score(truth: np.ndarray, answers: np.ndarray) -> float:
    """MAE, or AUROC in per cent."""
    return float(np.abs(answers - truth).mean() if truth.dtype.kind == "f" else 100 * roc_auc_score(truth, answers))


def spread(values: list[float]) -> str:
    """The mean, and half of its 95% interval."""
    error = f" ± {1.96 * statistics.stdev(values) / len(values) ** 0.5:.2f}" if len(values) > 1 else ""
    return f"{statistics.fmean(values):.3f}{error}"


def prepare(folder: Path, name: str, until: Any = None, **source: Any) -> tuple[str, str]:
    with harness.quietly():
        store = distgp.shard(out=folder / name, **source)
        return store, distgp.pretrain(store, out=folder / f"{name}-model", until=until, **PRETRAINING)


def answers(store: str, model: str, draws: list[pd.DataFrame], test: pd.DataFrame) -> list[np.ndarray]:
    """For each table of training labels. The test labels are never handed over."""
    labels = pd.concat([draw.assign(task=number) for number, draw in enumerate(draws)]).drop(columns="split")
    items = test.drop(columns=["label", "split"])
    is_regression = test.label.dtype.kind == "f"
    with harness.quietly():
        distgp.tune(store, model=model, labels=labels, out=f"{store}-prompts", overwrite=True)
        found = distgp.predict(f"{store}-prompts", items=items, label=None if is_regression else 1)
    column = "label" if is_regression else "score"
    return [items.merge(own, on=["id", "time"])[column].to_numpy() for _, own in found.groupby("task")]


def few_labels(train: pd.DataFrame) -> list[pd.DataFrame]:
    """Random draws that have two labels of each class."""
    drawn = (train.sample(FEW_LABELS, random_state=seed) for seed in range(10 * DRAWS))
    is_regression = train.label.dtype.kind == "f"
    return [one for one in drawn if is_regression or 2 <= one.label.sum() <= FEW_LABELS - 2][:DRAWS]


def compare(title: str, store: str, model: str, labels: pd.DataFrame, peers: dict[str, np.ndarray]) -> None:
    """`peers` has each one's features, with a row for each label."""
    train, test = (labels[labels.split == name].tail(harness.sized(len(labels), 300)) for name in ("train", "test"))
    truth = test.label.to_numpy()
    for draws in ([train], few_labels(train)):
        print(f"\n{title}: {len(draws[0]):,} labels, {len(test):,} tested")
        print(f"  {'distgp':<44}{spread([score(truth, one) for one in answers(store, model, draws, test)])}")
        for name, x in peers.items():
            found = [
                fit_and_answer(x[one.index], one.label.to_numpy(), x[test.index], "trees" in name) for one in draws
            ]
            print(f"  {name:<44}{spread([score(truth, one) for one in found])}", flush=True)


def formula_1(folder: Path, options: argparse.Namespace) -> None:
    data = Path(options.data)
    store, model = prepare(folder, "f1", sets.F1_VALIDATION, schema=sets.f1_schema(data))
    results = sets.f1_table(data, "results").assign(finished=lambda rows: 1.0 * (rows.statusId == 1))
    chosen = {
        "results": (results, ["grid", "positionOrder", "points", "laps", "finished"]),
        "qualifying": (sets.f1_table(data, "qualifying"), ["position"]),
        "standings": (sets.f1_table(data, "driver_standings"), ["points", "position", "wins"]),
    }
    for task in list(sets.F1_TASKS)[: harness.sized(None, 1)]:
        labels = sets.f1_labels(data, task)
        x = np.hstack([by_hand(labels, events, "driverId", columns) for events, columns in chosen.values()])
        compare(f"f1 {task}", store, model, labels, {"linear, on chosen columns' decayed means": x})


def lahman(folder: Path, options: argparse.Namespace) -> None:
    """The drafted schema without edits, and labels from questions."""
    source = Path(options.data) / "relational/lahman"
    with harness.quietly():
        schema = distgp.schema(source, out=folder / "schema.yaml")
    store, model = prepare(folder, "lahman", sets.LAHMAN_TEST, schema=schema)
    tables = [
        pd.read_parquet(source / f"{name}.parquet") for name in ("Batting", "Pitching", "Salaries", "AllstarFull")
    ]
    born = pd.read_parquet(source / "People.parquet").set_index("playerID").birthYear
    for name, predict in list(sets.LAHMAN_TASKS.items())[: harness.sized(None, 1)]:
        question = {"for": "People", "where": {"count": "Batting", "last": 1, "above": 0}, "predict": predict}
        years = {"since": harness.sized(1995, 2010), "until": harness.sized(2015, 2011)}
        with harness.quietly():
            distgp.tune(store, method="floor", questions={name: question | years}, out=folder / name)
        labels = pd.read_parquet(folder / name / "labels.parquet").drop(columns="task")
        labels["split"] = np.where(labels.time < sets.LAHMAN_TEST, "train", "test")
        age = labels.time - labels.id.map(born).astype(float)
        x = np.column_stack([labels.time, age.fillna(age.mean()), *(lags(labels, table) for table in tables)])
        compare(
            f"lahman {name}", store, model, labels, {"trees, on three seasons' totals": x, "linear, on the same": x}
        )


def churn(folder: Path, options: argparse.Namespace) -> None:
    def run(name: str, events: pd.DataFrame, key: str, labels: pd.DataFrame, cutoff: str, **source: Any) -> None:
        labels["split"] = np.where(labels.time < cutoff, "train", "test")
        store, model = prepare(folder, name, cutoff, **source)
        x = by_hand(labels, events, key)
        compare(
            f"churn, {name}", store, model, labels, {"linear, on recency and frequency": x, "trees, on the same": x}
        )

    edges = sets.bitcoin(Path(options.data))
    labels = sets.churn_labels(edges, "src", pd.date_range("2011-06-01", "2015-06-01", freq="60D"), 60, 120)
    run("bitcoin", edges, "src", labels, "2014-01-01", edges=edges, time="when", directed=True)

    if harness.TINY:
        return
    ratings, schema = sets.movielens(Path(options.data))
    labels = sets.churn_labels(ratings, "userId", pd.date_range("2000-01-01", "2018-03-01", freq="90D"), 90, 365)
    run("movielens", ratings, "userId", labels.assign(kind="users"), "2013-01-01", schema=schema)

    tables = sets.shop(120_000, seed=2)
    orders = tables["orders"].rename(columns={"placed": "when"})
    labels = sets.churn_labels(orders, "customer", pd.date_range("2023-06-01", "2024-10-01", freq="60D"), 60, 60)
    run(
        "generated shop",
        orders,
        "customer",
        labels.assign(kind="customers"),
        "2024-07-01",
        schema=sets.shop_schema(tables),
    )


def kinds(folder: Path, options: argparse.Namespace) -> None:
    schema, plain, classes = sets.acm(Path(options.data))
    papers = pd.DataFrame({"id": np.arange(len(classes)), "label": classes})
    ways = {
        "with kinds": (prepare(folder, "acm", schema=schema), papers.assign(kind="papers")),
        "without": (prepare(folder, "acm-plain", **plain), papers.assign(id="papers" + papers.id.astype(str))),
    }
    for shots in harness.sized((1, 5, 20), (1,)):
        drawn = [papers.groupby("label").sample(shots, random_state=seed).index for seed in range(DRAWS)]
        splits = [np.where(papers.index.isin(rows), "train", "test") for rows in drawn]
        found = {}
        for name, ((store, model), rows) in ways.items():
            labels = pd.concat([rows.assign(task=task, split=split) for task, split in enumerate(splits)])
            with harness.quietly():
                scores = distgp.tune(store, model=model, labels=labels, out=f"{store}-prompts", overwrite=True)
            found[name] = 100 * scores.accuracy
        found["without, the floor"] = 100 * scores.floor_accuracy
        found["gain over without"] = found["with kinds"] - found["without"]
        print(f"\nacm, accuracy with {shots} a class")
        for name, accuracies in found.items():
            print(f"  {name:<44}{spread(accuracies.tolist())}", flush=True)


def later_links(folder: Path, options: argparse.Namespace) -> None:
    edges = sets.bitcoin(Path(options.data))
    for share in harness.sized((0.7, 0.85), (0.1,)):
        cutoff = edges.when.quantile(share).floor("D")
        earlier = edges[edges.when <= cutoff]
        later = edges[(edges.when > cutoff) & edges.src.isin(earlier.src)]
        sources = later.src.unique()
        days = (cutoff - earlier.when) / sets.DAY
        rules = {"popularity": earlier.dst.value_counts(), "recency": -days.groupby(earlier.dst).min()}
        rules |= {f"popularity over {n} days": np.exp(-days / n).groupby(earlier.dst).sum() for n in (7, 30, 180)}
        lists = {name: top_targets(scores, earlier, sources, TOP) for name, scores in rules.items()}
        timed = {"edges": edges, "time": "when", "hold_out_after": cutoff}
        for name, source in {"distgp without --time": {"edges": earlier}, "distgp": timed}.items():
            with harness.quietly():
                store = distgp.shard(out=folder / "links", directed=True, overwrite=True, **source)
                distgp.tune(store, links=True, out=folder / "links-prompt", overwrite=True)
                lists[name] = distgp.predict(folder / "links-prompt", items=pd.DataFrame({"src": sources}), top=TOP)
        print(f"\nbitcoin, links after {cutoff:%Y-%m-%d}: recall at {TOP} in per cent, for {len(sources):,} sources")
        for name, pairs in reversed(lists.items()):
            hits = later.merge(pairs[["src", "dst"]]).src.value_counts().reindex(sources, fill_value=0)
            print(f"  {name:<44}{spread((100 * hits / later.src.value_counts()).tolist())}", flush=True)


def ten_million_rows(folder: Path, options: argparse.Namespace) -> None:
    tables = sets.shop(ROWS)
    tables["products"]["category"] = [f"c{number % CATEGORIES}" for number in tables["products"].index]
    for name, table in tables.items():
        table.to_csv(folder / f"{name}.csv", index=False)
    (folder / "schema.yaml").write_text(yaml.safe_dump(sets.shop_schema({name: f"{name}.csv" for name in tables})))
    orders = tables["orders"].rename(columns={"placed": "when"})
    labels = sets.churn_labels(orders, "customer", pd.date_range("2024-01-01", periods=3, freq="60D"), 60, 60)
    labels.sample(harness.sized(20_000, 100), random_state=0).assign(kind="customers").to_csv(
        folder / "labels.csv", index=False
    )
    asked = orders[orders.when > "2024-07-01"].sample(PREDICTIONS, random_state=0)
    items = pd.DataFrame({"id": asked.customer, "time": asked.when + 10 * sets.DAY})
    items.to_csv(folder / "items.csv", index=False)
    (folder / "questions.yaml").write_text(yaml.safe_dump({"buys": sets.SHOP_QUESTION}))
    print(f"\n{sum(map(len, tables.values())):,} generated rows, and {PREDICTIONS:,} items, each at a time of its own")
    del tables, orders, asked
    for line in (
        "shard --schema schema.yaml --out store",
        "pretrain store --until 2024-04-30 --out model",
        "tune store --model model --labels labels.csv --out prompts",
        "predict prompts --items items.csv --out answers.parquet",
        "tune store --model model --questions questions.yaml --out asked",
        "predict asked --label 1 --top 100 --out lists.parquet",
    ):
        seconds, gigabytes = harness.cost(folder, line)
        print(f"  {line.partition(' --out')[0]:<56}{seconds:>6.0f} CPU seconds {gigabytes:>6.2f} GB", flush=True)


if __name__ == "__main__":
    given = harness.arguments(__doc__)
    benchmarks: list[Callable] = [formula_1, lahman, churn, kinds, later_links, ten_million_rows]
    for benchmark in benchmarks:
        if given.only in benchmark.__name__:
            with tempfile.TemporaryDirectory() as scratch:
                benchmark(Path(scratch), given)
