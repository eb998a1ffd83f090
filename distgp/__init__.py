"""Distributed graph pretraining and prompt tuning. The names in `__all__` are the public API; nothing else is."""

import importlib
from typing import Any

from distgp.errors import DistgpError, InputError
from distgp.stages import VERBS, as_function

__version__ = "0.1.0"

_LAZY = {
    "load_encoder": "distgp.stages.library",
    "register_encoder": "distgp.stages.library",
    "register_objective": "distgp.stages.library",
    "register_tuner": "distgp.stages.library",
    "Layer": "distgp.nn.convolutions",
    "aggregate": "distgp.nn.sparse",
    "Objective": "distgp.pretraining.objectives.base",
    "ObjectiveConfig": "distgp.pretraining.objectives.base",
    "Prompt": "distgp.tuning.base",
    "Tuner": "distgp.tuning.base",
    "TunerConfig": "distgp.tuning.base",
}
__all__ = ["DistgpError", "InputError"]
__all__ += [*VERBS, *_LAZY]


def __getattr__(name: str) -> Any:
    """Load on first use, so that importing distgp imports neither torch nor Ray."""
    if name not in __all__:
        raise AttributeError(f"module 'distgp' has no attribute '{name}'")
    globals()[name] = as_function(name) if name in VERBS else getattr(importlib.import_module(_LAZY[name]), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted(__all__)
