"""Induced ego subgraphs and whole-graph embedding against PyG, per CPU-second on one thread."""

import argparse
import itertools
import os
import shutil
import tempfile

import harness
import numpy as np
import peers
import pyarrow.parquet as pq
import torch
from torch_geometric.data import Data
from torch_geometric.loader import NeighborLoader, ShaDowKHopSampler
from torch_sparse import SparseTensor

import distgp
from distgp.nn.model import Model
from distgp.sampling.graph import Graph, LocalGraph
from distgp.sampling.sampler import Sampler
from distgp.store.cache import cache_root
from distgp.store.reader import Store, matrix

BATCH = 256


def egos(graph: Graph, options: argparse.Namespace) -> None:
    """Both take two hops of ten neighbours. Rates count subgraph nodes, so that a difference in size cannot help."""
    sampler = Sampler(graph, graph.features, [10, 10], torch.device("cpu"), "pyg-lib")
    data = peers.as_data(graph)
    data.n_id = torch.arange(graph.nodes)
    loader = ShaDowKHopSampler(data, 2, 10, batch_size=BATCH, shuffle=True)
    batches, keys = itertools.chain.from_iterable(itertools.repeat(loader)), itertools.count()
    theirs = next(batches)
    ours = sampler.subgraphs(theirs.n_id, theirs.ptr)  # on PyG's nodes, distgp must find PyG's edges
    found = torch.stack([ours.block.pattern.col, ours.block.pattern.row])
    assert torch.equal(found.unique(dim=1), theirs.edge_index.unique(dim=1)) and torch.equal(ours.x, theirs.x)

    def sample() -> int:
        return len(sampler.egos(torch.randint(graph.nodes, (BATCH,)), next(keys)).x)

    title = (
        f"Ego subgraphs with features: {sample() / BATCH:.0f} nodes each in distgp, {len(theirs.x) / BATCH:.0f} in PyG"
    )
    rates = {
        "distgp": harness.timed(lambda: sum(sample() for _ in range(12))),
        "PyG ShaDowKHopSampler": harness.timed(lambda: sum(len(next(batches).x) for _ in range(4))),
    }
    harness.compare(title, "nodes/s", rates, options.rounds)


def embedding(graph: Graph, options: argparse.Namespace) -> None:
    """distgp's side is the whole command, with its Parquet output. PyG gets sparse products and large batches."""
    store, csr = graph.store.location.uri, graph.topology
    with tempfile.TemporaryDirectory() as folder:
        settings = {"method": "dgi", "encoder": "sage", "activation": "relu", "activate_last": False, "svd": "off"}
        with harness.quietly():
            model = distgp.pretrain(store, out=f"{folder}/model", steps=0, inputs="raw", structure="off", **settings)
        theirs, results = peers.as_pyg(Model.load(model).encoder()).eval(), []
        adjacency = SparseTensor(
            rowptr=csr.ptr.long(), col=csr.col.long(), sparse_sizes=(graph.nodes,) * 2, is_sorted=True
        )
        loader = NeighborLoader(Data(x=graph.features.table.clone(), adj_t=adjacency), [-1], batch_size=32768)
        cache = cache_root() / graph.manifest.fingerprint
        kept = set(os.listdir(cache))

        def ours() -> int:
            with harness.quietly():
                distgp.embed(store, model=model, out=f"{folder}/z.parquet", workers=1, overwrite=True)
            for name in set(os.listdir(cache)) - kept:  # or the next round would find its layers in the host cache
                shutil.rmtree(cache / name, ignore_errors=True)
            return graph.nodes

        def layer_wise() -> int:
            results[:] = [theirs.inference(loader)]
            return graph.nodes

        rates = {"distgp embed": harness.timed(ours), "PyG inference, NeighborLoader": harness.timed(layer_wise)}
        harness.compare("Embedding every node, SAGE 2 × 128", "nodes/s", rates, min(options.rounds, 3), warm=False)
        z = matrix(pq.read_table(f"{folder}/z.parquet")["z"].combine_chunks())
        np.testing.assert_allclose(z, results[0], atol=1e-3)


def main() -> None:
    options = harness.arguments(__doc__)
    graph = LocalGraph(Store.open(harness.store_of(options.work, options.dataset)))
    for title, run in (("Ego subgraphs", egos), ("Embedding", embedding)):
        if options.only in title:
            run(graph, options)


if __name__ == "__main__":
    main()
