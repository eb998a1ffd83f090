"""What the leaderboard runs of the papers' methods, and on which sets."""

from dataclasses import dataclass
from typing import Any

from board.jobs import EDGE_SETS, GRAPH_SETS, NODE_SETS, TABULAR_SETS

SHOTS = (5, 20)
TEST_ITEMS = 1000


@dataclass(frozen=True)
class Pairing:
    """The arguments of `pretrain`, and those of `tune`."""

    title: str
    pretrain: dict[str, Any]
    tune: dict[str, Any]


#: With no settings. AD-GCL has no tuner of its own: its paper fits a linear model.
METHODS = [
    Pairing("GraphPrompt", {"method": "graphprompt"}, {"method": "graphprompt"}),
    Pairing("All in One", {"method": "graphcl"}, {"method": "all-in-one"}),
    Pairing("AD-GCL", {"method": "adgcl"}, {"method": "linear"}),
    Pairing("GFT", {"method": "gft"}, {"method": "gft"}),
]
METHOD_SETS = [*NODE_SETS, *TABULAR_SETS, *EDGE_SETS, *GRAPH_SETS, "BACE", "BBBP"]

PAPER = {"preset": "paper"}
#: The presets, at the reduced sizes that docs/results-methods.md states.
PRESETS = [
    Pairing("GraphPrompt, paper", PAPER | {"method": "graphprompt", "steps": 100}, PAPER | {"method": "graphprompt"}),
    Pairing("All in One, paper", PAPER | {"method": "graphcl", "steps": 500}, PAPER | {"method": "all-in-one"}),
    Pairing(
        "All in One, paper-head-free",
        PAPER | {"method": "simgrace", "steps": 500},
        {"method": "all-in-one", "preset": "paper-head-free", "steps": 50},
    ),
    Pairing(
        "AD-GCL, paper",
        PAPER | {"method": "adgcl", "steps": 150},
        {"method": "linear", "normalise": False, "penalty": 1},
    ),
    Pairing(
        "GFT, paper",
        PAPER | {"method": "gft", "hidden": 128, "steps": 50},
        PAPER | {"method": "gft", "steps": 30},
    ),
]
PRESET_SETS = ["Cora", "Wisconsin", "MUTAG", "PROTEINS"]
PRESET_TASKS = 5

#: All in One from a MAML start. Each of these has classes enough to keep some out of `meta`.
META_SETS = ["Cora", "CiteSeer", "blogcatalog", "ENZYMES", "Computers", "flickr"]
META_SHOTS = 5

#: Runs that are followed check by check, for several times their default length.
STOPPING_SETS = ["Cora", "Photo", "Facebook", "Wisconsin", "PROTEINS", "PubMed", "Computers", "Texas", "flickr", "BZR"]
STOPPING_STEPS = 500

SETS_BY_JOB = {"methods": METHOD_SETS, "presets": PRESET_SETS, "meta": META_SETS, "stopping": STOPPING_SETS}
