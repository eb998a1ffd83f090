"""A graph whose right answers are known: four communities, under ids that are not the store's own numbers."""

import numpy as np
import pandas as pd

import distgp

NODES = 600
COMMUNITIES = 4
IDS = np.array([f"n{number}" for number in np.random.default_rng(0).permutation(NODES)])
COMMUNITY = pd.Series(np.arange(NODES) % COMMUNITIES, IDS)
ALONE = {"workers": 1, "overwrite": True}


def edges():
    rng = np.random.default_rng(1)
    src = rng.integers(0, NODES, 5 * NODES)
    step = COMMUNITIES * rng.integers(1, NODES // COMMUNITIES, len(src)) + (rng.random(len(src)) < 0.1)
    return pd.DataFrame({"src": IDS[src], "dst": IDS[(src + step) % NODES]})


def build(folder):
    """The store and the model."""
    store = distgp.shard(edges=edges(), out=folder / "store", parts=2, **ALONE)
    return store, distgp.pretrain(store, out=folder / "model", structure=16, hidden=8, **ALONE)


def members(community, count):
    return COMMUNITY.index[COMMUNITY.eq(community)][:count]


def tag(task, community, count=10):
    """Balanced labels of one community against the others."""
    others = COMMUNITY.index[COMMUNITY.ne(community)][-count:]
    return pd.DataFrame({"task": task, "id": [*members(community, count), *others], "label": [1] * count + [0] * count})


def noise(task, seed, count=10):
    ids = np.random.default_rng(seed).choice(IDS, 2 * count, replace=False)
    return pd.DataFrame({"task": task, "id": ids, "label": [1, 0] * count})
