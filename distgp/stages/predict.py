"""Apply saved prompts."""

from pandas import DataFrame

from distgp.cluster.session import execute
from distgp.prediction.runner import PredictRunner
from distgp.settings import PredictSettings


def run(settings: PredictSettings) -> DataFrame | str:
    return execute(PredictRunner, settings)
