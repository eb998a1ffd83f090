"""Write the embedding of every node, or of every graph of a collection."""

from pandas import DataFrame

from distgp.cluster.session import execute
from distgp.prediction.runner import Embedder
from distgp.settings import EmbedSettings


def run(settings: EmbedSettings) -> DataFrame | str:
    return execute(Embedder, settings)
