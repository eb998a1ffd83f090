"""Linked tables and timed labels: Formula 1, ACM, MovieLens, Bitcoin OTC, and a generated shop."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse

DAY = pd.Timedelta(days=1)
#: RelBench's split of Formula 1.
F1_VALIDATION = pd.Timestamp("2005-01-01")
F1_TEST = pd.Timestamp("2010-01-01")
F1_TEST_WINDOWS = 40
#: The first season whose labels are tested, and what is asked about the season after a label's.
LAHMAN_TEST = 2011
LAHMAN_TASKS = {
    "plays": {"count": "Batting", "next": 1, "above": 0},
    "star": {"count": "AllstarFull", "next": 1, "above": 0},
    "salary": {"max": "Salaries.salary", "next": 1, "log": True},
}
#: One task for each category of a generated shop's products.
SHOP_QUESTION = {
    "for": "customers",
    "where": {"count": "orders", "last": "90d", "above": 0},
    "predict": {"count": "orders", "next": "30d", "above": 0},
    "each": "products.category",
}
SHOP_START = pd.Timestamp("2023-01-01")
SHOP_DAYS = 730


def f1_table(data: Path, name: str) -> pd.DataFrame:
    """With its race's date as `when`; for qualifying, the day before."""
    table = pd.read_csv(data / f"relational/f1/{name}.csv", na_values="\\N")
    dates = pd.read_csv(data / "relational/f1/races.csv", index_col="raceId", parse_dates=["date"]).date
    return table.assign(when=table.raceId.map(dates) - DAY * int(name == "qualifying"))


def f1_schema(data: Path) -> dict[str, Any]:
    """All ten files as they are. Only races and qualifying have times of their own."""
    links = {"raceId": "races", "driverId": "drivers", "constructorId": "constructors", "statusId": "status"}

    def linked(*columns: str) -> dict[str, Any]:
        return {"links": {column: links[column] for column in columns}}

    tables: dict[str, dict[str, Any]] = {
        "drivers": {"key": "driverId"},
        "constructors": {"key": "constructorId"},
        "circuits": {"key": "circuitId"},
        "status": {"key": "statusId"},
        "races": {"key": "raceId", "time": "date", "links": {"circuitId": "circuits"}},
        "results": {"ignore": "resultId", **linked("raceId", "driverId", "constructorId", "statusId")},
        "qualifying": {"ignore": "qualifyId", "time": "when", **linked("raceId", "driverId", "constructorId")},
        "driver_standings": {"ignore": "driverStandingsId", **linked("raceId", "driverId")},
        "constructor_standings": {"ignore": "constructorStandingsId", **linked("raceId", "constructorId")},
        "constructor_results": {"ignore": "constructorResultsId", **linked("raceId", "constructorId")},
    }
    for name, table in tables.items():
        table["path"] = f1_table(data, name) if name == "qualifying" else str(data / f"relational/f1/{name}.csv")
    return {"tables": tables}


def window_labels(
    events: pd.DataFrame, key: str, times: pd.DatetimeIndex, days: int, label: Callable[[Any], pd.Series]
) -> pd.DataFrame:
    """A row for each id and time that has events in the window after it. `label` takes those, grouped by id."""
    found = []
    for time in times:
        following = events[(events.when > time) & (events.when <= time + days * DAY)]
        if len(following):
            found.append(
                label(following.groupby(key)).rename("label").rename_axis("id").reset_index().assign(time=time)
            )
    return pd.concat(found).sort_values(["time", "id"], ignore_index=True)


F1_TASKS: dict[str, tuple[str, int, Callable[[Any], pd.Series]]] = {
    "dnf": ("results", 30, lambda rows: (rows.statusId.max() > 1).astype(int)),
    "top3": ("qualifying", 30, lambda rows: (rows.position.min() <= 3).astype(int)),
    "position": ("results", 60, lambda rows: rows.positionOrder.mean()),
}


def f1_labels(data: Path, task: str, key: str = "driverId") -> pd.DataFrame:
    """With RelBench's split."""
    table, days, label = F1_TASKS[task]
    events = f1_table(data, table)
    window = days * DAY
    times = {
        "train": pd.date_range(F1_VALIDATION - window, events.when.min(), freq=-window),
        "validation": pd.date_range(F1_VALIDATION, F1_TEST - window, freq=window),
        "test": pd.date_range(F1_TEST, periods=F1_TEST_WINDOWS, freq=window),
    }
    parts = [window_labels(events, key, own, days, label).assign(split=split) for split, own in times.items()]
    return pd.concat(parts, ignore_index=True).assign(kind=key.removesuffix("Id") + "s")


def churn_labels(events: pd.DataFrame, key: str, times: pd.DatetimeIndex, days: int, active_days: int) -> pd.DataFrame:
    """For each id with an event in the last `active_days`: 1 if it has none in the next `days`."""
    found = []
    for time in times:
        active = np.unique(events[key][(events.when <= time) & (events.when > time - active_days * DAY)])
        staying = events[key][(events.when > time) & (events.when <= time + days * DAY)]
        found.append(pd.DataFrame({"id": active, "time": time, "label": 1 - np.isin(active, staying)}))
    return pd.concat(found, ignore_index=True)


def bitcoin(data: Path) -> pd.DataFrame:
    edges = pd.read_csv(data / "relational/bitcoin/soc-sign-bitcoinotc.csv.gz", names=["src", "dst", "trust", "when"])
    return edges.assign(when=pd.to_datetime(edges.when, unit="s").dt.floor("us"))


def movielens(data: Path) -> tuple[pd.DataFrame, dict[str, Any]]:
    """The ratings, and a schema of them."""
    folder = data / "movielens/raw/ml-latest-small"
    ratings = pd.read_csv(folder / "ratings.csv")
    tables = {
        "users": {"path": ratings[["userId"]].drop_duplicates(ignore_index=True), "key": "userId"},
        "movies": {"path": str(folder / "movies.csv"), "key": "movieId"},
        "ratings": {"path": ratings, "time": "timestamp", "links": {"userId": "users", "movieId": "movies"}},
    }
    return ratings.assign(when=pd.to_datetime(ratings.timestamp, unit="s")), {"tables": tables}


def acm(data: Path) -> tuple[dict[str, Any], dict[str, pd.DataFrame], np.ndarray]:
    """Its schema; the same as the edges and nodes of a plain graph; and the papers' classes."""
    folder = data / "relational/acm"
    words = scipy.sparse.load_npz(folder / "p_feat.npz").toarray().astype(np.float32)
    papers = pd.DataFrame({"id": np.arange(len(words)), "words": list(words)})
    tables: dict[str, Any] = {"papers": {"path": papers, "key": "id"}}
    edges = []
    nodes = [papers.assign(id="papers" + papers.id.astype(str))]
    for name, file in (("authors", "pa.txt"), ("subjects", "ps.txt")):
        pairs = pd.read_csv(folder / file, sep="\t", names=["paper", "other"])
        ids = np.unique(pairs.other)
        tables[name] = {"path": pd.DataFrame({"id": ids}), "key": "id"}
        tables[f"paper_{name}"] = {"path": pairs, "links": {"paper": "papers", "other": name}}
        edges.append(pd.DataFrame({"src": "papers" + pairs.paper.astype(str), "dst": name + pairs.other.astype(str)}))
        nodes.append(pd.DataFrame({"id": [f"{name}{one}" for one in ids], "words": [words[0] * 0] * len(ids)}))
    plain = {"edges": pd.concat(edges, ignore_index=True), "nodes": pd.concat(nodes, ignore_index=True)}
    return {"tables": tables}, plain, np.load(folder / "labels.npy")


def shop(rows: int, seed: int = 0) -> dict[str, pd.DataFrame]:
    """Generated customers, products and orders, about so many rows in all.

    A customer orders at a rate of their own until they leave. Most leave at random, sooner on the basic plan; a late
    delivery may drive them off, and so may a product of poor quality, which only other customers' stars reveal.
    """
    rng = np.random.default_rng(seed)
    count = rows // 12
    products = pd.DataFrame({"sku": [f"P{number}" for number in range(max(50, rows // 200))]})
    products["price"] = rng.lognormal(3, 0.8, len(products)).round(2)
    products["department"] = rng.choice(["food", "garden", "toys", "books", "tools"], len(products))
    is_poor = rng.random(len(products)) < 0.15
    is_basic = rng.random(count) < 0.5
    joined = rng.uniform(0, SHOP_DAYS - 30, count)
    lifetime = np.minimum(rng.exponential(np.where(is_basic, 500, 1200)), SHOP_DAYS - joined)
    sizes = 1 + rng.poisson(rng.gamma(2, 0.0325, count) * lifetime)
    customer = np.arange(count).repeat(sizes)
    days = joined[customer] + rng.random(len(customer)) * lifetime[customer]
    product = (len(products) * rng.random(len(customer)) ** 2).astype(int)
    is_late = rng.random(len(customer)) < 0.08
    drives_off = rng.random(len(customer)) < 0.25 * is_late + 0.2 * is_poor[product]
    left = np.full(count, np.inf)
    np.minimum.at(left, customer[drives_off], days[drives_off])
    orders = pd.DataFrame(
        {
            "customer": customer,
            "sku": products.sku.to_numpy()[product],
            "placed": SHOP_START + pd.to_timedelta((days * 86400).astype(int), "s"),
            "amount": (products.price.to_numpy()[product] * rng.integers(1, 4, len(customer))).round(2),
            "delivery": np.where(is_late, "late", "on time"),
            "stars": (rng.normal(4 - 0.8 * is_poor[product], 1.2)).round().clip(1, 5).astype(int),
        }
    )[days <= left[customer]]
    customers = pd.DataFrame(
        {
            "id": np.arange(count),
            "joined": SHOP_START + pd.to_timedelta(joined.astype(int), "D"),
            "plan": np.where(is_basic, "basic", "plus"),
            "age": rng.integers(18, 80, count),
        }
    )
    return {"customers": customers, "products": products, "orders": orders.sort_values("placed", ignore_index=True)}


def shop_schema(tables: dict[str, Any]) -> dict[str, Any]:
    links = {"customer": "customers", "sku": "products"}
    return {
        "tables": {
            "customers": {"path": tables["customers"], "key": "id", "time": "joined"},
            "products": {"path": tables["products"], "key": "sku"},
            "orders": {"path": tables["orders"], "time": "placed", "links": links},
        }
    }
