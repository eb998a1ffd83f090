"""Learn a prompt for each task, and score it where test labels are at hand."""

from functools import partial

from pandas import DataFrame

from distgp.cluster.session import execute
from distgp.pretraining.relational import blank_model
from distgp.pretraining.runner import pretrain_again
from distgp.settings import TuneSettings
from distgp.tuning.blinding import Pretraining
from distgp.tuning.runner import TuningRunner

PRETRAINING = Pretraining(blank_model, pretrain_again)


def run(settings: TuneSettings) -> DataFrame:
    return execute(partial(TuningRunner, pretraining=PRETRAINING), settings)
