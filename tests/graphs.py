"""Small graphs for tests, written through the real store."""

import numpy as np
import torch
from hypothesis import strategies as st

from distgp.formats.manifest import Manifest
from distgp.ingest.arrays import Arrays, stage_arrays
from distgp.ingest.builder import build_store
from distgp.ingest.labels import LabelTyping
from distgp.ingest.steps import StepRunner, StepWorker, StoreOptions
from distgp.io.location import Location
from distgp.io.output import open_output
from distgp.sampling.graph import Graph, LocalGraph
from distgp.sampling.sampler import Sampler
from distgp.sampling.trees import sample_padded_trees
from distgp.store.reader import Store


def _node_count(given):
    y = given.get("y")
    if isinstance(y, dict):
        y = next(iter(y.values()), None)
    for values in (given.get("x"), given.get("ids"), given.get("graph"), y):
        if values is not None:
            return len(values)
    return 1 + max(int(np.max(ends, initial=-1)) for ends in given["edge_index"])


def write_store(out, *, parts=1, memory=2 * 10**9, **given):
    """Write a store in this process. `given` holds fields of `Arrays`, and of `StoreOptions` such as `hold_out`.

    With one part, nodes keep their order; in a collection, they keep it within each graph.
    """
    shape = StoreOptions(
        parts=parts, **{key: given.pop(key) for key in list(given) if key in StoreOptions.model_fields}
    )
    given.setdefault("nodes", _node_count(given))
    with open_output(Location.of(out), Manifest, {}, overwrite=False) as output:
        output.scratch.delete()
        steps = StepRunner(StepWorker(output.scratch, memory))
        build_store(
            steps, output, stage_arrays(steps.local, Arrays(**given), shape.dtype, "error", LabelTyping()), shape
        )
    return Store.open(out)


def open_graph(store):
    """Open the store at a path as the graph that samplers, trainers and tuners take."""
    return LocalGraph(Store.open(store))


def limit_spans(monkeypatch, edges):
    """Make passes over a whole graph take about `edges` edges at a time, so that a small graph needs several spans."""
    monkeypatch.setattr(Graph, "SPAN_EDGES", edges)


def make_graph(folder, edges, nodes, x=None, **settings):
    """`edges` is a list of pairs. With one part, internal ids are the given ones."""
    x = np.random.default_rng(0).normal(size=(nodes, 5)) if x is None else x
    edge_index = np.array(edges, np.int64).reshape(-1, 2).T
    return LocalGraph(write_store(folder / "store", edge_index=edge_index, x=np.asarray(x, np.float32), **settings))


def awkward_graph(folder, weighted=False, edge_width=0, directed=False):
    """40 nodes with a hub, self-loops, repeated edges and isolated nodes."""
    random = np.random.default_rng(1)
    edges = [*random.integers(0, 35, (70, 2)).tolist(), *([0, n] for n in range(1, 25)), [3, 3], [7, 7], [1, 2], [1, 2]]
    return make_graph(
        folder,
        edges,
        40,
        directed=directed,
        edge_weight=random.uniform(0.2, 2, len(edges)) if weighted else None,
        edge_x=random.normal(size=(len(edges), edge_width)) if edge_width else None,
    )


def edge_list(graph):
    """The stored edges as PyG takes them, read from Parquet and not through the sampler."""
    columns = ["src", "dst"] + ["weight"] * graph.manifest.weighted + ["x"] * bool(graph.manifest.edge_features)
    table = graph.store.table("edges", columns).to_pydict()
    values = (torch.tensor(table[name]) if name in table else None for name in ("weight", "x"))
    return torch.tensor([table["src"], table["dst"]], dtype=torch.long), *values


def sampler_of(graph, fanout, backend="keyed"):
    return Sampler(graph, graph.features, fanout, torch.device("cpu"), backend)


def padded_trees(graph, roots, fanout, key=0, edges=None):
    """As a GPU samples them."""
    return next(sample_padded_trees(graph.topology, roots[None], fanout, key, edges))


@st.composite
def small_graphs(draw):
    """(edges, nodes), from edgeless to complete."""
    nodes = draw(st.integers(1, 9))
    every = [(u, v) for u in range(nodes) for v in range(nodes)]
    return draw(st.one_of(st.lists(st.sampled_from(every), max_size=30), st.just(every))), nodes
