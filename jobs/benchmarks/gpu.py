"""All that is measured on one GPU, by the wall clock and without Ray, as a table for docs/gpus.md.

It runs the whole default job against one CPU thread, the steps of the four papers' methods, and the training step of
pretrain.py against PyG on the same GPU.

For that last step, PyG gets two paths. One is its NeighborLoader with the features on the GPU, where pyg-lib is
installed. The other is its layers on batches that already lie on the GPU, so that its sampling costs nothing.
"""

import os
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from unittest import mock

import harness
import methods
import peers
import pretrain
import torch
import torch_geometric.typing
from torch import Tensor
from torch.nn.functional import cross_entropy
from torch_geometric.data import Data
from torch_geometric.loader import NeighborLoader

import distgp
from distgp.cluster import runtime
from distgp.sampling.graph import Graph, LocalGraph
from distgp.sampling.sampler import Sampler
from distgp.store.reader import Store

STEPS = harness.sized(50, 2)
TASKS = harness.sized(100, 2)


class Ready:
    """Batches as NeighborLoader lays them out. Their features are gathered in each step, as they would have to be."""

    def __init__(self, graph: Graph, x: Tensor, batch_size: int) -> None:
        self.x, self.batches = x, []
        sampler = Sampler(graph, graph.features, [10, 10], graph.device)
        for key in range(8):
            first, last = sampler.tree(torch.randperm(graph.nodes)[:batch_size], key).blocks
            leaves = first.pattern.col.unique()
            nodes = torch.cat([first.own, leaves[~torch.isin(leaves, first.own)]])
            row = torch.empty(graph.nodes, dtype=torch.long).index_put((nodes,), torch.arange(len(nodes)))
            batch = Data(edge_index=torch.stack([row[first.pattern.col], first.pattern.row]), n_id=nodes).to(x.device)
            batch.batch_size = last.pattern.targets
            batch.num_sampled_nodes = [batch.batch_size, len(first.own) - batch.batch_size, len(nodes) - len(first.own)]
            batch.num_sampled_edges = [len(last.pattern.col), len(first.pattern.col) - len(last.pattern.col)]
            self.batches.append(batch)

    def __iter__(self) -> Iterator[Data]:
        return iter(self.batches)


def clock() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def compare(store: Store, batch_size: int, rounds: int, device: str) -> None:
    host, graph = LocalGraph(store), LocalGraph(store, device)
    settings = {"batch_size": batch_size, "sampler": "keyed"}
    variants = {"fp32": {}, "fp32, CUDA graph": {"cuda_graph": True}, "bf16": {"precision": "bf16"}}
    ours = {
        name: pretrain.trainer_of(graph, "classify", "sage", device, **own, **settings)
        for name, own in variants.items()
    }
    labels = pretrain.training_labels(host).to(device)
    x, head = graph.features.table.to(device), torch.nn.Linear(128, pretrain.CLASSES).to(device)
    model = peers.as_pyg(ours["fp32"].objective.encoder).to(device)

    def loss(batch: Data) -> Tensor:
        batch = batch.to(device, non_blocking=True)
        z = peers.bipartite(model, batch, x[batch.n_id])
        return cross_entropy(head(z), labels[batch.n_id[: batch.batch_size]])

    loaders = {"PyG layers, sampling left out": Ready(host, x, batch_size)}
    batch = loaders["PyG layers, sampling left out"].batches[0]
    trees = Sampler(host, host.features, [10, 10], torch.device(device)).trees(batch.n_id[:batch_size].cpu(), 0)
    torch.testing.assert_close(
        peers.bipartite(model, batch, x[batch.n_id]), ours["fp32"].objective.encoder(trees), atol=1e-2, rtol=1e-2
    )
    if torch_geometric.typing.WITH_PYG_LIB:
        data = Data(edge_index=peers.as_data(host).edge_index, num_nodes=host.nodes)
        workers = {
            "num_workers": len(os.sched_getaffinity(0)) // 2 + 1,
            "persistent_workers": True,
            "pin_memory": device == "cuda",
        }
        loaders["PyG NeighborLoader, features on the GPU"] = NeighborLoader(
            data, [10, 10], batch_size=batch_size, shuffle=True, is_sorted=True, **workers
        )
    work = {f"distgp {name}": pretrain.our_steps(trainer, STEPS) for name, trainer in ours.items()}
    both = torch.nn.ModuleList([model, head])
    work |= {name: peers.training_steps(both, loader, loss, STEPS) for name, loader in loaders.items()}
    rates = {name: harness.timed(steps, clock) for name, steps in work.items()}
    harness.compare(f"SAGE step on {device}, {batch_size} roots", "roots/s", rates, rounds)


def whole_job(store: str, device: str) -> dict[str, float]:
    """Return the seconds of each verb of the default job, from an empty cache. On a CPU it gets one thread."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1 if device == "cpu" else threads)
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, DISTGP_CACHE=f"{folder}/cache"):
        model, prompts = f"{folder}/model", f"{folder}/prompts"
        seconds = {}
        for verb, call in {
            "pretrain": partial(distgp.pretrain, store, out=model),
            "tune": partial(distgp.tune, store, model=model, shots=5, tasks=TASKS, out=prompts),
            "predict": partial(distgp.predict, prompts, out=f"{folder}/answers.parquet"),
        }.items():
            start = clock()
            with harness.quietly():
                call(device=device, workers=1)
            seconds[f"`{verb}`"] = clock() - start
    torch.set_num_threads(threads)
    return seconds | {"All three": sum(seconds.values())}


def main() -> None:
    options = harness.arguments(__doc__, pinned=False)
    if not torch.cuda.is_available():
        print("\nThe GPU benchmark is skipped: torch finds no CUDA GPU.")
        return
    runtime.prepare_cublas()
    path = harness.store_of(options.work, options.dataset, workers=1)
    on_gpu, on_cpu = (whole_job(path, device) for device in ("cuda", "cpu"))
    rows = [(f"{verb}, in seconds", on_gpu[verb], "one CPU thread", on_cpu[verb] / on_gpu[verb]) for verb in on_gpu]
    methods.compare(Store.open(path), options.rounds, "cuda", clock)
    for batch_size in harness.sized((512, 8192), (512,)):
        compare(Store.open(path), batch_size, options.rounds, "cuda")
    print(f"\n| Work on {torch.cuda.get_device_name()} | distgp | Against | Ratio |\n|---|---|---|---|")
    for work, own, other, ratio in [*rows, *harness.RATIOS]:
        print(f"| {work} | {own:,.1f} | {other} | {ratio:.2f} |")


if __name__ == "__main__":
    main()
