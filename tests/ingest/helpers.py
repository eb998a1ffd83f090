"""Shard, and read a store back in the user's terms."""

import itertools

import numpy as np

import distgp
from distgp.store.reader import Store, matrix

_numbers = itertools.count()


def run_shard(folder, **settings):
    settings = {"out": folder / f"store{next(_numbers)}", "workers": 1, **settings}
    return Store.open(distgp.shard(**settings))


def shard_files(folder, **settings):
    """Settings that are bytes, or text of several lines, are written to files such as edges.csv first."""
    for key, value in settings.items():
        if isinstance(value, bytes) or (isinstance(value, str) and "\n" in value):
            settings[key] = folder / f"{key}.csv"
            settings[key].write_bytes(value if isinstance(value, bytes) else value.encode())
    return run_shard(folder, **settings)


def ids(store):
    return store.table("nodes", ["id"])["id"].to_pylist()


def features(store, table="nodes"):
    return matrix(store.table(table, ["x"])["x"].combine_chunks())


def labels(store, level="node", index=0, table=None):
    values = store.table(table or f"{level}s", [f"label_{index}"]).column(0).to_pylist()
    classes = store.manifest.labels[level][index].classes
    return [value if value is None or classes is None else classes[value] for value in values]


def pairs(store, table="edges"):
    """Every row's (source id, target id)."""
    names, rows = np.array(ids(store), object), store.table(table, ["src", "dst"])
    return list(zip(names[rows["src"].to_numpy()], names[rows["dst"].to_numpy()], strict=True))


def given_pairs(store):
    return sorted(itertools.compress(pairs(store), store.table("edges", ["given"])["given"].to_pylist()))


def notes(store):
    return "\n".join(store.manifest.notes)
