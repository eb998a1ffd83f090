"""Comparing the arrays that two models have saved."""

import numpy as np

from distgp.nn.model import Model
from distgp.ops import pagerank
from distgp.representation import structure


def treat_every_graph_as_large(monkeypatch):
    for module in (pagerank, structure):
        monkeypatch.setattr(module, "IN_MEMORY_EDGES", 0)


def saved_arrays(model):
    model = Model.load(model)
    (saved,) = model.representations.values()
    arrays = {name: saved.array(name) for name in saved.record.arrays} | model.structures
    return {name: array.read(np.arange(array.record.nodes)).astype(float) for name, array in arrays.items()}


def assert_equal_products(ours, theirs, tolerance=2e-3):
    """Rounding may rotate eigenvectors and principal components, but not change the products of rows."""
    assert ours.keys() == theirs.keys()
    for name, rows in ours.items():
        expected = theirs[name] @ theirs[name][:1000].T
        error = np.linalg.norm(rows @ rows[:1000].T - expected) / (np.linalg.norm(expected) or 1)
        assert error < tolerance, name
