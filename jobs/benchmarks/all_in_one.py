"""All in One's tasks a second, against a plain loop over tasks and graphs that computes the same prompts with PyG.

python jobs/benchmarks/all_in_one.py --root DATA [--tasks 28] [--shots 5] [--readout targets|mean]

`--padding` instead measures what the reference code's padding is worth: it fills small induced graphs with nodes of
the centre's own class, which writes the label into the input.
"""

import argparse
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor
from torch_geometric.nn import GCNConv

import distgp
from distgp.nn.model import Model
from distgp.ops.products import pool
from distgp.sampling import keys
from distgp.sampling.graph import LocalGraph
from distgp.sampling.induced import SubgraphConfig, induced_nodes
from distgp.store.graph_store import to_ptr
from distgp.store.reader import Store
from distgp.tasks.drawn import DrawConfig, DrawnTasks
from distgp.tasks.task import PaddedTasks, Task
from distgp.tuning.base import TunerSpec
from distgp.tuning.methods.all_in_one import AllInOne
from distgp.tuning.methods.descent import HEAD_PARAMS, Head, apply_head
from distgp.tuning.methods.linear import LinearConfig, affine_outputs, fit_linear

CPU = torch.device("cpu")
#: A graph's features, its edges as PyG takes them, and the row of its centre.
Plain = tuple[Tensor, Tensor, int]


def plain_graphs(tuner: AllInOne, task: Task) -> list[Plain]:
    graphs = [next(tuner.graphs.batches(item[None], 1)) for item in task.train.items]
    return [
        (tuner.context.sampler.x.take(g.nodes), torch.stack([g.block.pattern.col, g.block.pattern.row]), int(g.roots))
        for g in graphs
    ]


def plain_fit(tuner: AllInOne, task: Task, graphs: Sequence[Plain]) -> dict[str, Tensor]:
    """Each step builds each prompted graph, with its own copy of the tokens, and sends it through two GCN layers."""
    config, encoder, start = tuner.config, tuner.context.encoder, tuner.initial(task.outputs)
    first, second = layers = [GCNConv(*reversed(layer.linear.weight.shape)) for layer in encoder.layers]
    for ours, layer in zip(encoder.layers, layers, strict=True):
        layer.requires_grad_(False).load_state_dict({"lin.weight": ours.linear.weight, "bias": ours.bias})
    tokens, count = start["tokens"].requires_grad_(), config.tokens
    optimiser, untrained = torch.optim.Adam([tokens], tuner.lr), {name: start[name][None] for name in HEAD_PARAMS}
    head = Head(untrained, PaddedTasks.of([task], CPU), config.head_lr, config.penalty)
    for step in range(config.steps):
        among = ((tokens @ tokens.T).sigmoid() > config.structure_threshold).fill_diagonal_(False).nonzero().T
        vectors = []
        for x, edges, centre in graphs:
            links = ((tokens @ x.T).sigmoid() > config.insert_threshold).nonzero().T + torch.tensor([[0], [count]])
            joined = torch.cat([among, links, edges + count], 1)
            h = second(encoder.activations[0](first(torch.cat([tokens, x]), joined)), joined)
            vectors.append(h.mean(0) if config.readout == "mean" else h[count + centre])
        z = torch.stack(vectors)[None]
        trained = head.train(z, config.head_steps)
        if step + 1 == config.steps:
            break
        optimiser.zero_grad()
        torch.nn.functional.cross_entropy(apply_head(trained, z)[0], task.train.labels).backward()
        optimiser.step()
    return {"tokens": tokens.detach(), **{name: tensor[0].detach() for name, tensor in trained.items()}}


def speed(model: Model, graph: LocalGraph, source: DrawnTasks, readout: str) -> None:
    """CPU time. Ours includes sampling the graphs; the loop is given them."""
    tasks, test_set = source.chunk(range(len(source.names)))
    warm, spec = (TunerSpec("all-in-one", AllInOne.PLAIN | {"readout": readout}, model, graph, "node") for _ in "ab")
    warm.tuner.fit(tasks[:1])
    graphs = plain_graphs(warm.tuner, tasks[0])
    plain_fit(warm.tuner, tasks[0], graphs)  # both are timed on their second run
    began = time.process_time()
    prompts = [p.tensors for chunk in source.chunks(AllInOne.CHUNK) for p in spec.tuner.fit([tasks[n] for n in chunk])]
    ours, began = len(tasks) / (time.process_time() - began), time.process_time()
    looped = plain_fit(warm.tuner, tasks[0], graphs)
    theirs = 1 / (time.process_time() - began)
    one, other = (spec.predict([prompt], test_set.items)[0].argmax(1) for prompt in (prompts[0], looped))
    print(f"batched: {ours:.2f} tasks a second\nloop:    {theirs:.2f} tasks a second\nratio:   {ours / theirs:.1f}")
    print(f"The two prompts for the first task agree on {(one == other).float().mean():.1%} of {len(one):,} nodes.")


def padding(model: Model, graph: LocalGraph, source: DrawnTasks) -> None:
    """The paper's induced graphs, mean-pooled, under a linear head: as they are, and padded to 100 nodes."""
    tasks, test_set = source.chunk(range(len(source.names)))
    sampler, encoder, config = model.sampler(graph), model.encoder(), SubgraphConfig(min_nodes=100, max_nodes=300)
    items = source.items.tensor
    nodes, ptr = induced_nodes(graph.topology, items, config, 0)
    honest, padded = nodes.split(ptr.diff().tolist()), []
    for number, (own, label) in enumerate(zip(honest, source.labels, strict=True)):
        alike = items[source.members[label]]
        extra = alike[torch.randperm(len(alike), generator=keys.generator(number))[: max(0, 100 - len(own))]]
        padded.append(torch.cat([own, extra]).unique())
    print(f"{(ptr.diff() < 100).float().mean():.1%} of the induced graphs have fewer than 100 nodes.")
    for name, groups in (("as they are", honest), ("padded with the centre's class", padded)):
        z = torch.zeros(graph.nodes, encoder.width)
        for first in range(0, len(groups), 256):
            some = groups[first : first + 256]
            batch = sampler.subgraphs(torch.cat(some), to_ptr(torch.tensor([len(group) for group in some])))
            z[items[first : first + 256]] = pool(encoder(batch), batch.ptr, "mean")
        heads = [prompt.tensors for prompt in fit_linear(tasks, z.__getitem__, LinearConfig(penalty=1.0), CPU)]
        scores = torch.tensor(
            [result.scores["accuracy"] for result in test_set.score(affine_outputs(heads, z[test_set.items.tensor]))]
        )
        print(f"{name}: {100 * scores.mean():.1f} ± {100 * scores.std(correction=0):.1f}%")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--root", type=Path, required=True)
    parser.add_argument("--dataset", default="planetoid:Cora")
    parser.add_argument("--tasks", type=int, default=28)
    parser.add_argument("--shots", type=int, default=5)
    parser.add_argument("--readout", choices=["targets", "mean"], default="targets")
    parser.add_argument("--padding", action="store_true")
    asked = parser.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as work:
        store = Store.open(distgp.shard(dataset=asked.dataset, root=asked.root, out=f"{work}/store", workers=1))
        model = Model.load(
            distgp.pretrain(f"{work}/store", out=f"{work}/model", preset="walks", workers=1, device="cpu")
        )
        source = DrawnTasks(store, "node", asked.shots, asked.tasks, DrawConfig(), 0)
        if asked.padding:
            padding(model, LocalGraph(store), source)
        else:
            speed(model, LocalGraph(store), source, asked.readout)


if __name__ == "__main__":
    main()
