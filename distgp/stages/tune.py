"""Learn a prompt for each task, and score it where test labels are at hand."""

from functools import partial

from pandas import DataFrame

from distgp.cluster.session import execute
from distgp.pretraining.relational import blank_model
from distgp.settings import TuneSettings
from distgp.tuning.links.runner import LinkRunner
from distgp.tuning.runner import TuningRunner
from distgp.tuning.update import UpdateRunner


def run(settings: TuneSettings) -> DataFrame:
    if settings.update:
        return execute(UpdateRunner, settings)
    runner = LinkRunner if settings.links else TuningRunner
    return execute(partial(runner, blank_model=blank_model), settings)
