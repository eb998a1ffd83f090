"""The code behind each verb. It is imported on demand, so that a command loads only the libraries that it needs."""

import importlib
from collections.abc import Callable
from functools import partial
from typing import Any

#: The verbs that have a module of their own here, with a function `run(settings)`. Each other verb is a `Runner`.
MODULES = ("cache", "doctor", "info", "report", "run", "schema", "serve")


def load_stage(verb: str) -> Callable[[Any], Any]:
    """Import the code of a verb, and return the function that runs it on validated settings."""
    if verb in MODULES:
        return importlib.import_module(f"{__name__}.{verb}").run
    from distgp.cluster.session import execute

    return partial(execute, _runner_factory(verb))


def _runner_factory(verb: str) -> Callable[[Any], Any]:
    """Return the function that makes a verb's `Runner` from its settings."""
    if verb == "shard":
        from distgp.ingest.runner import AppendRunner, ShardRunner

        return lambda settings: AppendRunner(settings) if settings.append else ShardRunner(settings)
    if verb == "predict":
        from distgp.prediction.runner import PredictRunner

        return PredictRunner
    if verb == "embed":
        from distgp.prediction.embedder import Embedder

        return Embedder
    if verb == "suggest":
        from distgp.prediction.suggester import Suggester

        return Suggester
    from distgp.pretraining.runner import PretrainingRunner, pretrain_again

    if verb == "pretrain":
        return PretrainingRunner
    from distgp.pretraining.relational import blank_model
    from distgp.tuning.retraining import Pretraining

    pretraining = Pretraining(blank_model, pretrain_again)
    if verb == "tune":
        from distgp.tuning.runner import TuningRunner

        return partial(TuningRunner, pretraining=pretraining)
    from distgp.tuning.meta import HistoryRunner, MamlRunner

    return lambda settings: HistoryRunner(settings) if settings.method == "auto" else MamlRunner(settings, pretraining)
