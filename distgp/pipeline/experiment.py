"""A job's `experiment` section."""

import json
from typing import Any

from distgp.cluster.session import Session
from distgp.experiments.context import ExperimentContext
from distgp.io.location import Location
from distgp.settings import StageSettings
from distgp.store.reader import Store


class ExperimentSettings(StageSettings):
    name: str
    #: The `Experiment`, with its own settings.
    own: Any
    #: The paths of the job's stores by name, and of its other outputs by stage.
    stores: dict[str, str]
    outputs: dict[str, str]


def run_experiment(settings: ExperimentSettings, out: Location) -> None:
    stores = {name: Store.open(path) for name, path in settings.stores.items()}
    outputs = {verb: Location(path) for verb, path in settings.outputs.items()}
    scratch = out.with_ending(".scratch")
    try:
        with Session(settings, large=True) as session:
            session.executor.check_shared(scratch)
            context = ExperimentContext(stores, outputs, session.executor, settings.seed)
            rows = settings.own.run(context)
    finally:
        scratch.delete()
    out.write(json.dumps(rows, indent=1, default=float).encode())
