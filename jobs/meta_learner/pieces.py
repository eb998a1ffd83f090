"""Random pieces of real graphs. They vary in size and difficulty as generated graphs do, and keep what is real."""

from pathlib import Path

import numpy as np
import pandas as pd
from board.peers import adjacency
from generated import Generated, log_uniform

from distgp.store.reader import Store

#: The most feature columns of a piece, and the chance that it has none although its graph has.
MAX_COLUMNS = 600
FEATURELESS = 0.3
#: The number of nodes from which a piece grows.
SEEDS = 30


def piece_of(store: Path, labels: list[np.ndarray], random: np.random.Generator) -> Generated:
    """Return a connected part of a real graph, with some of its edges and columns. `labels` has its labellings."""
    edges = adjacency(store)
    size = int(min(random.uniform(1200, 3500), 0.9 * edges.shape[0]))
    is_chosen = np.zeros(edges.shape[0], bool)
    is_chosen[random.choice(len(is_chosen), SEEDS)] = True
    closeness = random.uniform(0.5, 2)
    while (missing := size - is_chosen.sum()) > 0:  # Nodes join by their links into the piece.
        chances = ((edges @ is_chosen) ** closeness + 1e-6) * ~is_chosen
        is_chosen[
            random.choice(len(chances), min(missing, is_chosen.sum() // 3 + 1), False, chances / chances.sum())
        ] = True
    links = edges[is_chosen][:, is_chosen].tocoo()
    is_kept = (links.row < links.col) & (random.random(links.nnz) < log_uniform(random, 0.4, 1.3))
    nodes = pd.DataFrame({"id": np.arange(size)})
    if Store.open(str(store)).manifest.node_features.origin != "degree" and random.random() > FEATURELESS:
        x = np.stack(pd.read_parquet(store / "nodes", columns=["x"]).x[is_chosen])
        use = np.count_nonzero(x, 0) * random.lognormal(size=x.shape[1])
        nodes["x"] = list(x[:, np.argsort(-use)[:MAX_COLUMNS]])
    source = {"edges": pd.DataFrame({"src": links.row[is_kept], "dst": links.col[is_kept]}), "nodes": nodes}
    return Generated(source, [(1.0, own[is_chosen]) for own in labels])
