"""Training steps against PyG, DGL and the bare matrix products, in root nodes per CPU-second on one thread.

A step samples, gathers, runs forward and backward, and applies Adam: 2 × 128, fan-out 10,10, 512 roots. distgp's side
is the loop that `distgp pretrain` runs. Before any timing, the peers must give distgp's embeddings at full fan-out.
Both sides begin with the same weights, and after the timed steps each is scored on nodes that neither trained on.
"""

import argparse
import contextlib
import copy
import itertools
import math
import os
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from unittest import mock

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
from distgp.hardware import multiplies_bfloat16
from distgp.ops.products import linear
from distgp.pretraining.collectives import World
from distgp.pretraining.objectives.base import Draw, items_of, keys_of
from distgp.pretraining.spec import PretrainSpec
from distgp.pretraining.trainer import Trainer, deterministic_sums
from distgp.sampling.batches import TreeBatch
from distgp.sampling.graph import Graph, LocalGraph
from distgp.sampling.sampler import Sampler
from distgp.store.reader import Store

BATCH, STEPS, CLASSES = 512, harness.sized(24, 1), 41
#: Every so many nodes one is kept out of the loss, and the first so many of those are scored.
TEST_EVERY, SCORED = 10, 4096
#: A run of the command has so many steps, beside which its start and its checkpoints count too.
COMMAND_STEPS = harness.sized(100, 2)
EPOCHS = 3
IGNORED = -100


def labels_of(graph: Graph) -> Tensor:
    return torch.tensor(graph.store.table("nodes", ["label_0"])["label_0"].to_numpy()).long()


def training_labels(graph: Graph) -> Tensor:
    labels = labels_of(graph)
    labels[::TEST_EVERY] = IGNORED
    return labels


class Classify(distgp.Objective):
    """The peers' usual step. Its `labels` are set from outside."""

    FIXED_SHAPES = True
    labels: Tensor

    def build(self) -> None:
        self.head = torch.nn.Linear(self.encoder.width, CLASSES)

    def sample(self, sampler: Sampler, draw: Draw) -> tuple[TreeBatch, Tensor]:
        roots = draw.items(sampler.graph.nodes, sampler.graph.device)
        return sampler.trees(roots, draw.key()), self.labels[roots]

    def sample_steps(self, sampler: Sampler, draws: Sequence[Draw]) -> Iterator[tuple[TreeBatch, Tensor]]:
        roots = items_of(draws, sampler.graph.nodes, sampler.graph.device)
        return zip(map(sampler.attach, sampler.trees_of_steps(roots, keys_of(draws))), self.labels[roots], strict=True)

    def loss(self, batch: tuple[TreeBatch, Tensor]) -> Tensor:
        return cross_entropy(self.head(self.encoder(batch[0])), batch[1], ignore_index=IGNORED)


class ExactClassify(Classify):
    """The same, but its first layer reads each node's exact sum over its neighbours."""

    EXACT_FIRST_LAYER = True
    sample_steps = distgp.Objective.sample_steps


def model_settings(encoder: str) -> dict[str, object]:
    return {"encoder": encoder, "hidden": 128, "svd": "off", "inputs": "raw", "activation": "relu", "batch_size": BATCH}


def trainer_of(graph: Graph, method: str, encoder: str, device: str = "cpu", **settings: object) -> Trainer:
    distgp.register_objective("classify", Classify)
    distgp.register_objective("exact", ExactClassify)
    spec = PretrainSpec.resolve(method, model_settings(encoder) | {"steps": 10_000} | settings, graphs=[graph])
    trainer = spec.trainer(spec.untrained([graph]), [graph], World(), device)
    trainer.objective.labels = training_labels(graph).to(graph.device)
    return trainer


def our_steps(trainer: Trainer, steps: int = STEPS) -> Callable[[], float]:
    batches = enumerate(trainer.loader.batches(0))

    def work() -> float:
        with deterministic_sums() if trainer.device.type == "cuda" else contextlib.nullcontext():  # as in `pretrain`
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
    rows = trainer.loader.batch(0)[0].blocks[0].pattern.targets
    weight = trainer.objective.encoder.layers[0].linear.weight.detach().requires_grad_()
    x = torch.randn(rows, weight.shape[1])
    gradient = torch.randn(rows, len(weight))

    def work() -> float:
        for _ in range(2 * STEPS):
            linear(x, weight).backward(gradient)
        return STEPS * BATCH

    work()
    start = time.process_time()
    work()
    operations = 2 * STEPS * 2 * (2 * rows * weight.numel())
    print(f"\nThe processor multiplies at {operations / (time.process_time() - start) / 1e9:.0f} GFLOP/s.")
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
        "y": training_labels(graph),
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


def peer_classifier(trainer: Trainer, autocast: bool = False) -> tuple[Callable[[], float], Callable[[Tensor], Tensor]]:
    """What takes the peer's steps, and what gives its logits for some nodes."""
    model, loader = checked_peer(trainer)
    head = copy.deepcopy(trainer.objective.head)
    labels = trainer.objective.labels

    def logits(batch: Data) -> Tensor:
        with torch.autocast("cpu", torch.bfloat16, autocast):
            return head(peers.bipartite(model, batch, batch.x)).float()

    def loss(batch: Data) -> Tensor:
        return cross_entropy(logits(batch), labels[batch.n_id[: batch.batch_size]], ignore_index=IGNORED)

    def logits_of(nodes: Tensor) -> Tensor:
        batches = NeighborLoader(loader.data, [10, 10], input_nodes=nodes, batch_size=BATCH, is_sorted=True)
        return torch.cat([logits(batch) for batch in batches])

    return peers.training_steps(torch.nn.ModuleList([model, head]), loader, loss, STEPS), logits_of


def our_logits(trainer: Trainer, nodes: Tensor) -> Tensor:
    objective = trainer.objective
    return objective.head(objective.encoder(trainer.loader.samplers[0].trees(nodes, 0)))


def classifier(title: str, graph: Graph, encoder: str, options: argparse.Namespace) -> None:
    variants: dict[str, dict[str, str]] = {"distgp, pyg-lib": {}, "distgp, keyed": {"sampler": "keyed"}}
    is_main = encoder == "sage"
    if is_main:
        variants["distgp, pyg-lib, 16 bits"] = {"precision": "bf16"}
    trainers = {name: trainer_of(graph, "classify", encoder, **settings) for name, settings in variants.items()}
    first = trainers["distgp, pyg-lib"]
    sides = {name: (our_steps(trainer), partial(our_logits, trainer)) for name, trainer in trainers.items()}
    sides["PyG, bipartite CSR layers"] = peer_classifier(first)
    if is_main and multiplies_bfloat16("cpu"):
        sides["PyG under autocast"] = peer_classifier(first, autocast=True)
    elif is_main:
        print("\nThis processor has no bfloat16 products: 16 bits means the features alone, and autocast is left out.")
    rates = {name: harness.timed(steps) for name, (steps, _) in sides.items()}
    if is_main:
        rates["the first layer's products alone"] = harness.timed(matrix_products(first))
    with dgl_rates(options.dgl_python, first) if is_main else contextlib.nullcontext({}) as dgl:
        harness.compare(title, "roots/s", rates | dgl, options.rounds)
    show_accuracies(graph, {name: logits for name, (_, logits) in sides.items()}, (options.rounds + 1) * STEPS)


def show_accuracies(graph: Graph, sides: dict[str, Callable[[Tensor], Tensor]], steps: int) -> None:
    nodes = torch.arange(0, graph.nodes, TEST_EVERY)
    nodes = nodes[:: max(1, len(nodes) // SCORED)]
    for name, logits in sides.items():
        with torch.no_grad():
            accuracy = (logits(nodes).argmax(1) == labels_of(graph)[nodes]).float().mean()
        print(f"  Accuracy after {steps} steps, {name}: {accuracy:.1%}")


def epochs(title: str, graph: Graph, encoder: str, options: argparse.Namespace) -> None:
    """Time whole runs once. distgp's includes the pass that computes the exact sums."""
    rounds = harness.sized(math.ceil(EPOCHS * graph.nodes / BATCH / STEPS), 20)
    theirs, their_logits = peer_classifier(trainer_of(graph, "classify", encoder))
    with tempfile.TemporaryDirectory() as cache, mock.patch.dict(os.environ, DISTGP_CACHE=cache):
        start = time.process_time()
        trainer = trainer_of(graph, "exact", encoder, steps=rounds * STEPS)
        our_steps(trainer, rounds * STEPS)()
        rates = {"distgp, exact first layer": [rounds * STEPS * BATCH / (time.process_time() - start)]}
        rates["PyG, bipartite CSR layers"] = [harness.timed(lambda: sum(theirs() for _ in range(rounds)))()]
        harness.show(title, "roots/s", rates)
        show_accuracies(graph, {"distgp": partial(our_logits, trainer), "PyG": their_logits}, rounds * STEPS)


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
    theirs = peers.training_steps(dgi, loader, lambda batch: dgi.loss(*dgi(batch.x, batch)), COMMAND_STEPS)

    def command() -> float:
        settings = model_settings(encoder) | {"steps": COMMAND_STEPS, "structure": "off"}
        with tempfile.TemporaryDirectory() as folder, harness.quietly():
            distgp.pretrain(graph.store.location.uri, out=f"{folder}/model", method="dgi", workers=1, **settings)
        return COMMAND_STEPS * BATCH

    # PyG's side only trains, so the command is also timed without the representation that it saves.
    training = mock.patch("distgp.pretraining.runner.with_representation", lambda model, *_: model)(command)
    rates = {"distgp pretrain": harness.timed(command), "distgp, without the representation": harness.timed(training)}
    rates["PyG DeepGraphInfomax, bipartite"] = harness.timed(theirs)
    harness.compare(title, "roots/s", rates, min(options.rounds, 3), warm=False)


def main() -> None:
    options = harness.arguments(__doc__)
    narrow = f"{options.dataset},features=100"
    for title, run, dataset, encoder in (
        ("SAGE step, all features", classifier, options.dataset, "sage"),
        ("SAGE step, 100 features", classifier, narrow, "sage"),
        ("SAGE over three epochs, all features", epochs, options.dataset, "sage"),
        ("SAGE over three epochs, 100 features", epochs, narrow, "sage"),
        ("DGI through the command, SAGE", infomax, options.dataset, "sage"),
        ("GCN step", classifier, options.dataset, "gcn"),
        ("GIN step", classifier, options.dataset, "gin"),
    ):
        if options.only in title:
            run(title, LocalGraph(Store.open(harness.store_of(options.work, dataset))), encoder, options)


if __name__ == "__main__":
    main()
