"""Write the embedding of every node, or of every graph of a collection."""

from pandas import DataFrame

from distgp.cluster.session import Session
from distgp.io.table_writer import open_table
from distgp.settings import EmbedSettings
from distgp.tuning.embedder import Embedder


def run(settings: EmbedSettings) -> DataFrame | str:
    embedder = Embedder(settings)
    with open_table(settings.out, settings.overwrite) as output, Session(settings) as session:
        graph = session.open_graph(embedder.store, output.scratch)
        tables = embedder.tables(graph, session.executor)
        return output.write(embedder.schema, tables, f"{embedder.ids.level} embeddings")
