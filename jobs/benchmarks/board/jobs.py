"""The leaderboard's jobs: which sets each runs on, with how many labels, and what the default is held against."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from board import peers
from board.sets import EDGES_ONLY, POTENCIES

#: Besides a number of labels: half of all items, or the set's own split.
HALF = "half"
OWN_SPLIT = "own split"


@dataclass(frozen=True)
class Job:
    title: str
    sets: Sequence[str]
    #: Labels for each class if `balanced`, and in all otherwise.
    sizes: Sequence[int | str]
    #: The gain is over whichever of these columns has the better mean in that row.
    rivals: Sequence[str]
    balanced: bool = True
    #: A further column: its title, and what fills it.
    peer: tuple[str, Callable[[Path, pd.DataFrame, str], pd.Series]] | None = None
    #: Whether two thirds of the set's tasks are a history for the others.
    earlier: bool = False
    #: Whether tasks of two classes are scored by AUROC. All others are scored by accuracy, and numbers by `error`.
    auroc: bool = True
    error: str = "mae"


def _stripped(*names: str) -> list[str]:
    return [name + EDGES_ONLY for name in names]


EDGE_SETS = ["lastfm", "github", "airports", *_stripped("Cora", "Photo", "Facebook", "PubMed", "Computers", "flickr")]
TAG_SETS = ["blogcatalog3", "ppi"]
TABULAR_SETS = ["minesweeper", "tolokers"]
NODE_SETS = [
    "Cora",
    "CiteSeer",
    "Photo",
    "Facebook",
    "Wisconsin",
    "blogcatalog",
    "PubMed",
    "Computers",
    "Texas",
    "flickr",
]
GRAPH_SETS = ["MUTAG", "PROTEINS", "ENZYMES", "NCI1", "IMDB-BINARY", "COX2", "BZR", "DD"]
WITHOUT_EARLIER = "Without"
#: The scores that are errors, in the labels' own unit.
ERRORS = ("mae", "rmse")

JOBS = [
    Job(
        "Edges only",
        [*EDGE_SETS, *_stripped("tolokers"), *TAG_SETS, "arxiv"],
        (2, 5, 20),
        ("Baseline", "Degree"),
        peer=("Degree", peers.degree),
    ),
    Job("Many labels", [*EDGE_SETS, "Cora", "blogcatalog", "PubMed", "flickr"], [HALF], ["Baseline"], balanced=False),
    Job("Many labels", ["arxiv"], [OWN_SPLIT], ["Baseline"], balanced=False),
    Job("Tabular features", TABULAR_SETS, (100, 1000), ["Trees"], balanced=False, peer=("Trees", peers.boosted_trees)),
    Job("Nodes with features", [*NODE_SETS, *TABULAR_SETS], (1, 5), ["Floor"]),
    Job("Graphs", GRAPH_SETS, (1, 5), ["Floor"], auroc=False),
    Job("Assays", ["BACE", "Tox21", "BBBP", "ToxCast"], (8, 32), ["Forest"], peer=("Forest", peers.forest)),
    Job("Earlier tasks", [*TAG_SETS, "Tox21", "ToxCast"], (8, 32), [WITHOUT_EARLIER], earlier=True),
    Job("Numbers", ["ESOL", "Lipo"], (16, 64, 512), ["Baseline"], balanced=False),
    Job("Potencies", POTENCIES, [OWN_SPLIT], ["SVR"], balanced=False, peer=("SVR", peers.svr), error="rmse"),
]
#: Every set, in the order of its first job.
SETS = list(dict.fromkeys(name for job in JOBS for name in job.sets))
