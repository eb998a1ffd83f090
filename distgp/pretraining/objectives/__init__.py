"""Pretraining methods: one file and one line here for each."""

from typing import TYPE_CHECKING

from distgp.config import Registry

if TYPE_CHECKING:
    from distgp.pretraining.objectives.base import Objective

OBJECTIVES: "Registry[type[Objective]]" = Registry(
    "pretraining method",
    {
        "auto": "distgp.pretraining.objectives.auto:Auto",
        "graphprompt": "distgp.pretraining.objectives.graphprompt:GraphPrompt",
        "adgcl": "distgp.pretraining.objectives.adgcl:AdGcl",
        "gft": "distgp.pretraining.objectives.gft:Gft",
        "graphcl": "distgp.pretraining.objectives.graphcl:GraphCl",
        "simgrace": "distgp.pretraining.objectives.simgrace:SimGrace",
        "dgi": "distgp.pretraining.objectives.dgi:Dgi",
        "graphmae": "distgp.pretraining.objectives.graphmae:GraphMae",
        "edgepred": "distgp.pretraining.objectives.edgepred:EdgePred",
    },
)
