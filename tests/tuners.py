"""Tuners, for the tests that fit prompts without `distgp.tune`."""

import os

from distgp.nn.model import Model
from distgp.tuning.base import TunerSpec
from distgp.tuning.methods import TUNERS


def tuner_spec(method, model, graph, level="node", start=None, **options):
    """Return the spec of a tuner on an open graph. `model` is a saved model's path, or a model in memory."""
    loaded = Model.load(model) if isinstance(model, str | os.PathLike) else model
    return TunerSpec(method, options, loaded, graph, level, start=start)


def plain_spec(method, model, graph, level="node", **options):
    """Return the spec of a tuner without the defaults that make it start as the floor."""
    return tuner_spec(method, model, graph, level, **{**TUNERS[method].PLAIN, **options})
