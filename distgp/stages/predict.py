"""Apply saved prompts."""

from pandas import DataFrame

from distgp.cluster.session import execute
from distgp.prediction.predictor import Predictor
from distgp.settings import PredictSettings


def run(settings: PredictSettings) -> DataFrame | str:
    return execute(Predictor, settings)
