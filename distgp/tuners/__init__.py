"""Tuning methods: one file and one line here for each."""

from typing import TYPE_CHECKING

from distgp.config import Registry

if TYPE_CHECKING:
    from distgp.tuners.base import Tuner

TUNERS: "Registry[type[Tuner]]" = Registry(
    "tuning method",
    {
        "auto": "distgp.tuners.auto:Auto",
        "graphprompt": "distgp.tuners.graphprompt:GraphPrompt",
        "all-in-one": "distgp.tuners.all_in_one:AllInOne",
        "gft": "distgp.tuners.gft:Gft",
        "gpf": "distgp.tuners.gpf:Gpf",
        "gpf-plus": "distgp.tuners.gpf:GpfPlus",
        "gppt": "distgp.tuners.gppt:Gppt",
        "linear": "distgp.tuners.linear:Linear",
        "finetune": "distgp.tuners.finetune:FineTune",
        "supervised": "distgp.tuners.finetune:Supervised",
        "floor": "distgp.tuners.floor:Floor",
    },
)
