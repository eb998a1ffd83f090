"""Tuning methods: one file and one line here for each."""

from typing import TYPE_CHECKING

from distgp.config import Registry
from distgp.errors import InputError
from distgp.formats.prompts import FIRST_AUTO, LINKS

if TYPE_CHECKING:
    from distgp.tuning.base import Tuner

TUNERS: "Registry[type[Tuner]]" = Registry(
    "tuning method",
    {
        "auto": "distgp.tuning.auto.tuner:Auto",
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
#: The tuners that no user chooses by name.
_UNNAMED: "Registry[type[Tuner]]" = Registry(
    "tuner", {LINKS: "distgp.tuning.links.tuner:LinkTuner", FIRST_AUTO: "distgp.tuning.auto.version1:AutoVersion1"}
)


def tuner_class(method: str) -> "type[Tuner]":
    """Return the class of a tuning method, or of a tuner that only saved prompts name."""
    return (_UNNAMED if _UNNAMED.is_built_in(method) else TUNERS)[method]


def register(name: str, tuner: "type[Tuner]", base: type) -> None:
    """Add a user's tuner, which must be a subclass of `base`."""
    if getattr(tuner, "KNOWS_TIME", False):
        raise InputError(
            f'"{name}" sets KNOWS_TIME, but its embeddings would hold rows from after a label\'s time. Remove that '
            "attribute, and tune labels with times by the default method."
        )
    (_UNNAMED if _UNNAMED.is_built_in(name) else TUNERS).add(name, tuner, base)
