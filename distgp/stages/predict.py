"""Apply saved prompts."""

from pandas import DataFrame

from distgp.cluster.session import execute
from distgp.settings import PredictSettings
from distgp.tuning.predictor import Predictor


def run(settings: PredictSettings) -> DataFrame | str:
    return execute(Predictor, settings)
