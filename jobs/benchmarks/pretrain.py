"""Training steps against PyG, DGL and the bare matrix products, in root nodes per CPU-second on one thread.

A step samples, gathers, runs forward and backward, and applies Adam: 2 × 128, fan-out 10,10, 512 roots. distgp's side
is the loop that `distgp pretrain` runs. Before any timing, the peers must give distgp's embeddings at full fan-out.
"""

import argparse
import contextlib
import itertools
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import harness
import numpy as np
import peers
import torch
import torch_geometric.nn as pyg
from torch import Tensor
from torch.nn.functional import cross_entropy
from torch_geometric.data import Data
from torch_geometric.loader import NeighborLoader

import distgp
from distgp.pretraining.collectives import World
from distgp.pretraining.schedule import Draw
from distgp.pretraining.spec import PretrainSpec
from distgp.pretraining.trainer import Trainer
from distgp.sampling.batches import TreeBatch
from distgp.sampling.graph import Graph, LocalGraph
from distgp.sampling.sampler import Sampler
from distgp.store.reader import Store

BATCH, STEPS, CLASSES = 512, 24, 41


class Classify(distgp.Objective):
    """The peers' usual step. The labels are arbitrary, which costs the same."""

    def build(self) -> None:
        self.head = torch.nn.Linear(self.encoder.width, CLASSES)

    def sample(self, sampler: Sampler, draw: Draw) -> tuple[TreeBatch, Tensor]:
        roots = draw.items(sampler.graph.nodes, sampler.graph.device)
        return sampler.trees(roots, draw.key()), roots % CLASSES

    def loss(self, batch: tuple[TreeBatch, Tensor]) -> Tensor:
        return self.world.mean(cross_entropy(self.head(self.encoder(batch[0])), batch[1], reduction="none"))


def trainer_of(graph: Graph, method: str, encoder: str, device: str = "cpu", **settings: object) -> Trainer:
    distgp.register_objective("classify", Classify)
    given = {"encoder": encoder, "hidden": 128, "svd": "off", "inputs": "raw", "batch_size": BATCH, "steps": 10_000}
    spec = PretrainSpec.resolve(method, given | {"activation": "relu"} | settings, graphs=[graph])
    return spec.trainer(spec.untrained([graph]), [graph], World(), device)


def our_steps(trainer: Trainer, steps: int = STEPS) -> Callable[[], float]:
    batches = enumerate(trainer.loader.batches(0))

    def work() -> float:
        for step, batch in itertools.islice(batches, steps):
            trainer.step(step, batch)
        return steps * trainer.schedule.batch_size

    return work


def exact_embeddings(trainer: Trainer) -> tuple[Tensor, Tensor]:
    """A few roots with small neighbourhoods, and their embeddings with every neighbour."""
    graph = trainer.loader.samplers[0].graph
    roots = graph.topology.degree.where(graph.topology.degree > 1, graph.nodes).argsort()[:4]
    with torch.no_grad():
        return roots, trainer.objective.encoder(
            Sampler(graph, graph.features, [-1, -1], trainer.device).trees(roots, 0)
        )


def matrix_products(trainer: Trainer) -> Callable[[], float]:
    """The first SAGE layer's two products and their weight gradients, on as many rows as a real step has."""
    rows, layer = trainer.loader.batch(0)[0].blocks[0].pattern.targets, trainer.objective.encoder.layers[0]
    weights = [layer.linear.weight.detach(), layer.root.weight.detach()]
    inputs, gradient = [torch.randn(rows, weight.shape[1]) for weight in weights], torch.randn(rows, 128)

    def work() -> float:
        for _, (x, weight) in itertools.product(range(STEPS), zip(inputs, weights, strict=True)):
            torch.mm(x, weight.T), torch.mm(gradient.T, x)
        return STEPS * BATCH

    return work


@contextlib.contextmanager
def dgl_rates(python: str | None, trainer: Trainer) -> Iterator[dict[str, Callable[[], float]]]:
    if python is None:
        print("\nDGL is left out: pass --dgl-python; dgl_peer.py says how to make its environment.")
        yield {}
        return
    graph, (roots, expected) = trainer.loader.samplers[0].graph, exact_embeddings(trainer)
    inputs = {"ptr": graph.topology.ptr, "col": graph.topology.col, "x": graph.features.table, "roots": roots}
    inputs |= {
        "y": torch.arange(graph.nodes) % CLASSES,
        "expected": expected,
        **trainer.objective.encoder.layers.state_dict(),
    }
    with tempfile.TemporaryDirectory() as folder:
        np.savez(f"{folder}/inputs.npz", **{name: tensor.numpy() for name, tensor in inputs.items()})
        command = [python, str(Path(__file__).with_name("dgl_peer.py")), folder, str(BATCH), str(STEPS)]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as peer:
            if "ready\n" not in peer.stdout:
                raise SystemExit("DGL's side failed; see above.")

            def rate(loader: str) -> float:
                print(loader, file=peer.stdin, flush=True)
                return float(peer.stdout.readline())

            yield {f"DGL {loader}": lambda loader=loader: rate(loader) for loader in ("DataLoader", "GraphBolt")}


def checked_peer(trainer: Trainer) -> tuple[torch.nn.Module, NeighborLoader]:
    encoder = trainer.objective.encoder
    data, model = (
        peers.as_data(trainer.loader.samplers[0].graph, encoder.config.encoder == "gcn"),
        peers.as_pyg(encoder),
    )
    roots, expected = exact_embeddings(trainer)
    theirs = peers.exactly(model, data, roots)
    assert (theirs.relu() if encoder.config.activate_last else theirs).sub(expected).norm() < 1e-3 * expected.norm()
    return model, NeighborLoader(data, [10, 10], batch_size=BATCH, shuffle=True, is_sorted=True)


def classifier(title: str, graph: Graph, encoder: str, options: argparse.Namespace) -> None:
    trainer, head = trainer_of(graph, "classify", encoder), torch.nn.Linear(128, CLASSES)
    model, loader = checked_peer(trainer)

    def loss(batch: Data) -> Tensor:
        return cross_entropy(head(peers.bipartite(model, batch, batch.x)), batch.n_id[: batch.batch_size] % CLASSES)

    theirs = peers.training_steps(torch.nn.ModuleList([model, head]), loader, loss, STEPS)
    rates = {"distgp": harness.timed(our_steps(trainer)), "PyG, bipartite CSR layers": harness.timed(theirs)}
    if encoder == "sage":
        keyed = trainer_of(graph, "classify", encoder, sampler="keyed")
        rates["distgp, sampler=keyed"] = harness.timed(our_steps(keyed))
    with dgl_rates(options.dgl_python, trainer) if encoder == "sage" else contextlib.nullcontext({}) as dgl:
        limit = (
            {"the first layer's products alone": harness.timed(matrix_products(trainer))} if encoder == "sage" else {}
        )
        harness.compare(title, "roots/s", rates | dgl | limit, options.rounds)


def infomax(title: str, graph: Graph, encoder: str, options: argparse.Namespace) -> None:
    trainer = trainer_of(graph, "dgi", encoder)
    model, loader = checked_peer(trainer)

    class Bipartite(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def forward(self, x: Tensor, batch: Data) -> Tensor:
            return peers.bipartite(self.model, batch, x).relu()

    def shuffled(x: Tensor, batch: Data) -> tuple[Tensor, Data]:
        return x.index_select(0, torch.randperm(len(x))), batch

    dgi = pyg.DeepGraphInfomax(128, Bipartite(), lambda z, *_: z.mean(0).sigmoid(), shuffled)
    theirs = peers.training_steps(dgi, loader, lambda batch: dgi.loss(*dgi(batch.x, batch)), STEPS)
    rates = {
        "distgp": harness.timed(our_steps(trainer)),
        "PyG DeepGraphInfomax, bipartite": harness.timed(theirs),
    }
    harness.compare(title, "roots/s", rates, options.rounds)


def main() -> None:
    options = harness.arguments(__doc__)
    narrow = f"{options.dataset},features=100"
    for title, run, dataset, encoder in (
        ("SAGE step, all features", classifier, options.dataset, "sage"),
        ("SAGE step, 100 features", classifier, narrow, "sage"),
        ("DGI step, SAGE", infomax, options.dataset, "sage"),
        ("GCN step", classifier, options.dataset, "gcn"),
        ("GIN step", classifier, options.dataset, "gin"),
    ):
        if options.only in title:
            run(title, LocalGraph(Store.open(harness.store_of(options.work, dataset))), encoder, options)


if __name__ == "__main__":
    main()
