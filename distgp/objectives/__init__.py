"""Pretraining methods: one file and one line here for each."""

from typing import TYPE_CHECKING

from distgp.config import Registry

if TYPE_CHECKING:
    from distgp.training.objective import Objective

OBJECTIVES: "Registry[type[Objective]]" = Registry(
    "pretraining method",
    {
        "auto": "distgp.objectives.auto:Auto",
        "graphprompt": "distgp.objectives.graphprompt:GraphPrompt",
        "adgcl": "distgp.objectives.adgcl:AdGcl",
        "gft": "distgp.objectives.gft:Gft",
        "graphcl": "distgp.objectives.graphcl:GraphCl",
        "simgrace": "distgp.objectives.simgrace:SimGrace",
        "dgi": "distgp.objectives.dgi:Dgi",
        "graphmae": "distgp.objectives.graphmae:GraphMae",
        "edgepred": "distgp.objectives.edgepred:EdgePred",
    },
)
