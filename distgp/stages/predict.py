"""Apply saved prompts."""

from pandas import DataFrame

from distgp.cluster.session import Session
from distgp.io.table_writer import open_table
from distgp.settings import PredictSettings
from distgp.tuning.predictor import Predictor
from distgp.tuning.spec import GPU_SHARE


def run(settings: PredictSettings) -> DataFrame | str:
    predictor = Predictor(settings)
    with (
        open_table(settings.out, settings.overwrite) as output,
        Session(settings, predictor.large, GPU_SHARE) as session,
    ):
        graph = session.open_graph(predictor.store, output.scratch)
        return output.write(predictor.schema, predictor.tables(graph, session.executor), "predictions")
