"""Apply a saved model to a store, which need not be one that it was pretrained on."""

from distgp.cluster.pool import Executor
from distgp.log import logger
from distgp.nn.model import Model, describe
from distgp.sampling.graph import Graph
from distgp.store.reader import Store


def load_model(path: str, store: Store) -> Model:
    model = Model.load(path)
    model.check(store)
    return model


def adapt(model: Model, graph: Graph, pool: Executor) -> Model:
    """The model with a feature map for this graph. Fitting a new one is worth a warning."""
    space = graph.manifest.node_features
    if model.feature_map(space):
        return model
    logger.info(
        f"{graph.store.location} has {describe(space)}, and the model knows {describe(model.record.spaces[0])}. "
        f"Transferring through this store's own SVD to {model.record.svd}; equal width does not align the two."
    )
    return pool.once(model.adapted, graph)
