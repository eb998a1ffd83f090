"""Distributed graph pretraining and prompt tuning. The names in `__all__` are the public API; nothing else is."""

import importlib
from typing import TYPE_CHECKING, Any

from distgp.errors import DistgpError, InputError, TaskError

if TYPE_CHECKING:  # for editors; at run time these load on first use, so that importing distgp costs nothing
    from distgp.api import (
        cache,
        doctor,
        embed,
        info,
        load_encoder,
        meta,
        predict,
        pretrain,
        pyg_encoder,
        pyg_stores,
        register_encoder,
        register_objective,
        register_tuner,
        report,
        run,
        schema,
        serve,
        shard,
        suggest,
        to_pyg,
        tune,
    )
    from distgp.nn.layers import Layer
    from distgp.ops.products import aggregate
    from distgp.prediction.predictor import Predictor
    from distgp.pretraining.objectives.base import Objective, ObjectiveConfig
    from distgp.tuning.base import Prompt, Tuner, TunerConfig

__version__ = "0.1.0"
__all__ = ["DistgpError", "InputError", "TaskError"]
__all__ += ["doctor", "embed", "info", "meta", "predict", "pretrain", "report", "run", "shard", "suggest", "tune"]
__all__ += ["Predictor", "cache", "schema", "serve"]
__all__ += ["load_encoder", "pyg_encoder", "pyg_stores", "to_pyg"]
__all__ += ["Layer", "aggregate", "register_encoder"]
__all__ += ["Objective", "ObjectiveConfig", "register_objective"]
__all__ += ["Prompt", "Tuner", "TunerConfig", "register_tuner"]

_MODULES = {"Layer": "nn.layers", "aggregate": "ops.products", "Predictor": "prediction.predictor"}
_MODULES |= dict.fromkeys(["Objective", "ObjectiveConfig"], "pretraining.objectives.base")
_MODULES |= dict.fromkeys(["Prompt", "Tuner", "TunerConfig"], "tuning.base")


def __getattr__(name: str) -> Any:
    if name == "api":
        return importlib.import_module("distgp.api")
    if name not in __all__:
        raise AttributeError(f"module 'distgp' has no attribute '{name}'")
    return getattr(importlib.import_module(f"distgp.{_MODULES.get(name, 'api')}"), name)


def __dir__() -> list[str]:
    return sorted(__all__)
