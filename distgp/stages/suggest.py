"""Choose the items to label next."""

from pandas import DataFrame

from distgp.cluster.session import execute
from distgp.prediction.suggester import Suggester
from distgp.settings import SuggestSettings


def run(settings: SuggestSettings) -> DataFrame | str:
    return execute(Suggester, settings)
