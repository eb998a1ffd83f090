"""Three linked tables whose right answers are known: a customer orders until a late delivery drives them off."""

import numpy as np
import pandas as pd

import distgp

START = pd.Timestamp("2024-01-01")
DAY = pd.Timedelta(days=1)
DAYS = 300
#: Models and labels know nothing later.
CUTOFF = START + 200 * DAY
ALONE = {"workers": 1, "overwrite": True}
QUICK = {"steps": 10, "hidden": 8, "examples": 256, "structure": 8}


def tables(customers=200, seed=0):
    rng = np.random.default_rng(seed)
    joined = rng.integers(0, DAYS - 30, customers)
    people = pd.DataFrame(
        {
            "id": [f"c{number}" for number in range(customers)],
            "joined": START + joined * DAY,
            "plan": rng.choice(["basic", "plus"], customers),
            "age": rng.integers(18, 80, customers),
        }
    )
    products = pd.DataFrame({"sku": np.arange(12) * 7, "price": rng.uniform(5, 50, 12).round(2)})
    orders = []
    for name, day in zip(people.id, joined, strict=True):
        is_late = False
        while day < DAYS and not is_late:
            is_late = rng.random() < 0.12
            orders.append(
                (name, rng.choice(products.sku), START + day * DAY, rng.integers(1, 9), ["fast", "late"][is_late])
            )
            day += rng.integers(3, 20)
    orders = pd.DataFrame(orders, columns=["customer", "sku", "placed", "amount", "delivery"])
    return {"customers": people, "products": products, "orders": orders}


def schema(given):
    links = {"customer": "customers", "sku": "products"}
    return {
        "tables": {
            "customers": {"path": given["customers"], "key": "id", "time": "joined"},
            "products": {"path": given["products"], "key": "sku"},
            "orders": {"path": given["orders"], "time": "placed", "links": links},
        }
    }


def edges(given):
    """The orders as an edge list."""
    orders = given["orders"]
    return pd.DataFrame({"src": orders.customer, "dst": "p" + orders.sku.astype(str), "placed": orders.placed})


def churn(given, days):
    """For those who have ordered in the last 25 days: whether they do not in the next 25."""
    orders = given["orders"]
    found = []
    for time in (START + day * DAY for day in days):
        active = orders.customer[orders.placed.between(time - 25 * DAY, time)].unique()
        staying = orders.customer[orders.placed.between(time + DAY, time + 25 * DAY)]
        found.append(pd.DataFrame({"id": active, "time": time, "label": 1 - np.isin(active, staying)}))
    return pd.concat(found, ignore_index=True)


def labels(given):
    """A task of classes, one of values and a ranking, all known by the cutoff."""
    rows = churn(given, range(25, 176, 25))
    ages = rows.id.map(given["customers"].set_index("id").age)
    tasks = {"churn": rows, "age": rows.assign(label=ages + 0.5), "gone": rows[rows.label == 1]}
    return pd.concat([one.assign(task=name, label=one.label.astype(str)) for name, one in tasks.items()])


def build(folder, given, **source):
    """The store, the model and the prompts."""
    store = distgp.shard(out=folder / "store", parts=2, **source, **ALONE)
    model = distgp.pretrain(store, out=folder / "model", until=CUTOFF, **QUICK, **ALONE)
    distgp.tune(store, model=model, labels=labels(given), out=folder / "prompts", **ALONE)
    return store, model, str(folder / "prompts")
