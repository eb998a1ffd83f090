"""Tuning methods: one file and one line here for each."""

from typing import TYPE_CHECKING

from distgp.config import Registry
from distgp.formats.records import ModelRecord

if TYPE_CHECKING:
    from distgp.tuning.base import Tuner

TUNERS: "Registry[type[Tuner]]" = Registry(
    "tuning method",
    {
        "auto": "distgp.tuning.methods.auto.tuner:Auto",
        "graphprompt": "distgp.tuning.methods.graphprompt:GraphPrompt",
        "all-in-one": "distgp.tuning.methods.all_in_one:AllInOne",
        "gft": "distgp.tuning.methods.gft:Gft",
        "gpf": "distgp.tuning.methods.gpf:Gpf",
        "gpf-plus": "distgp.tuning.methods.gpf:GpfPlus",
        "gppt": "distgp.tuning.methods.gppt:Gppt",
        "linear": "distgp.tuning.methods.linear:Linear",
        "finetune": "distgp.tuning.methods.finetune:FineTune",
        "supervised": "distgp.tuning.methods.finetune:Supervised",
        "floor": "distgp.tuning.methods.floor:Floor",
        "baseline": "distgp.tuning.methods.baseline:Baseline",
    },
)

#: What these methods are with a model that knows kinds and times. They alone honour times.
RELATIONAL: "Registry[type[Tuner]]" = Registry(
    "relational method",
    {
        "auto": "distgp.tuning.methods.relational.tuner:RelationalAuto",
        "floor": "distgp.tuning.methods.relational.yardsticks:RelationalFloor",
        "baseline": "distgp.tuning.methods.relational.yardsticks:TimedBaseline",
    },
)


def honours_time(method: str, model: ModelRecord, timed: bool) -> bool:
    """`timed` says that its labels have times. Without those, a yardstick is mostly the plain one."""
    if model.layout is None or not RELATIONAL.is_built_in(method):
        return False
    return timed or method == "auto" or (method == "floor" and model.spaces[0].origin == "table")


def tuner_class(method: str, model: ModelRecord, timed: bool) -> "type[Tuner]":
    return (RELATIONAL if honours_time(method, model, timed) else TUNERS)[method]
