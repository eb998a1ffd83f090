"""The leaderboard's datasets: how each is read, and whether it was used to choose the defaults."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import distgp

#: These were set aside before the defaults were chosen, with and without their features.
SET_ASIDE = {
    "PubMed",
    "Computers",
    "Texas",
    "flickr",
    "tolokers",
    "ppi",
    "COX2",
    "BZR",
    "DD",
    "BBBP",
    "ToxCast",
    "Lipo",
    "bitcoin",
    "CHEMBL244",
}
#: After a name, asks for the graph without its features.
EDGES_ONLY = " edges"
POTENCIES = ["CHEMBL2034", "CHEMBL4792", "CHEMBL244"]

NAMED = {
    **{name: f"planetoid:{name}" for name in ("Cora", "CiteSeer", "PubMed")},
    **{name: f"amazon:{name}" for name in ("Photo", "Computers")},
    **{name: f"webkb:{name}" for name in ("Wisconsin", "Texas")},
    **{name: f"tu:{name}" for name in ("MUTAG", "PROTEINS", "ENZYMES", "NCI1", "IMDB-BINARY", "COX2", "BZR", "DD")},
    **{name: f"moleculenet:{name}" for name in ("BACE", "BBBP", "ESOL", "Lipo")},
}
#: For each set of tables: its folder, its files, and further arguments of `shard`.
TABLES: dict[str, tuple[str, dict[str, str], dict[str, Any]]] = {
    "Facebook": (
        "csv/facebook",
        {"edges": "facebook_edges.csv", "nodes": "facebook_target.csv", "features": "facebook.json"},
        {"label": "page_type"},
    ),
    "github": ("csv/github", {"edges": "git_edges.csv", "labels": "git_target.csv"}, {}),
    "lastfm": ("edges_only/lastfm", {"edges": "edges.csv", "labels": "target.csv"}, {}),
    "diseases": ("edges_only/diseases", {"edges": "bio-pathways-network.csv"}, {}),
    "airports": ("edges_only/airports", {"edges": "usa-airports.edgelist", "labels": "labels-usa-airports.txt"}, {}),
    "arxiv": ("edges_only/arxiv", {"edges": "edges.parquet", "nodes": "nodes.parquet"}, {"ignore": ["year", "split"]}),
    **{
        name: (f"edges_only/{name}", {"edges": "edges.csv.gz", "labels": "tags.csv.gz"}, {"unknown": "add"})
        for name in ("blogcatalog3", "ppi")
    },
    **{
        name: (f"attributed/{name}", {"edges": "edges.csv.gz", "nodes": "nodes.csv", "features": "features.npz"}, {})
        for name in ("blogcatalog", "flickr")
    },
    **{
        name: (f"attributed/{name}", {"edges": "edges.csv.gz", "nodes": "nodes.csv.gz"}, {})
        for name in ("minesweeper", "tolokers")
    },
    "Tox21": ("moleculenet/tox21/raw", {"graphs": "tox21.csv"}, {"graph": "mol_id"}),
    "ToxCast": ("moleculenet/toxcast", {"graphs": "toxcast_data.csv.gz"}, {}),
    **{name: ("moleculeace", {"graphs": f"{name}_Ki.csv"}, {"label": "y"}) for name in POTENCIES},
}


def is_set_aside(name: str) -> bool:
    return name.removesuffix(EDGES_ONLY) in SET_ASIDE


def make_store(name: str, root: Path, work: Path) -> Path:
    """The set's store in `work`, made from the files under `root` unless it is there."""
    store = work / name / "store"
    if (store / "manifest.json").exists():
        return store
    if name.endswith(EDGES_ONLY):
        source = _without_features(make_store(name.removesuffix(EDGES_ONLY), root, work))
    elif name in NAMED:
        source = {"dataset": NAMED[name], "root": root}
    else:
        folder, files, arguments = TABLES[name]
        source = {role: root / folder / file for role, file in files.items()} | arguments
    distgp.shard(out=store, workers=1, overwrite=True, **source)
    return store


def _without_features(store: Path) -> dict[str, pd.DataFrame]:
    labels = pd.read_parquet(store / "nodes", columns=["label_0"]).label_0
    edges = pd.read_parquet(store / "edges", columns=["src", "dst"])
    return {"edges": edges, "nodes": pd.DataFrame({"id": np.arange(len(labels)), "label": labels})}
