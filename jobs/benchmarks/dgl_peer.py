"""DGL's side of pretrain.py. It runs in DGL's own environment, and answers one line for each line of input.

micromamba create -p .venv-dgl -c conda-forge python=3.11 dgl=2.3 'pytorch=*=*cpu*' pandas pydantic pyyaml pip
.venv-dgl/bin/pip install --no-deps torchdata==0.7.1
"""

import itertools
import os
import sys
import time
from collections.abc import Iterator

os.environ["DGLBACKEND"] = "pytorch"

import dgl
import dgl.graphbolt as gb
import numpy as np
import torch


def main(folder: str, batch_size: int, steps: int) -> None:
    saved = {name: torch.from_numpy(array) for name, array in np.load(f"{folder}/inputs.npz").items()}
    x, y, nodes = saved["x"], saved["y"], torch.arange(len(saved["x"]), dtype=torch.int32)
    graph = dgl.graph(("csc", (saved["ptr"], saved["col"], torch.zeros(0, dtype=torch.int32))), num_nodes=len(x))
    layers = torch.nn.ModuleList(dgl.nn.SAGEConv(*saved[f"{n}.root.weight"].shape[::-1], "mean") for n in range(2))
    for n, layer in enumerate(layers):
        weights = {"fc_neigh.weight": "linear.weight", "fc_self.weight": "root.weight", "fc_self.bias": "bias"}
        layer.load_state_dict({name: saved[f"{n}.{own}"] for name, own in weights.items()})

    def encode(blocks: list, h: torch.Tensor) -> torch.Tensor:
        return layers[1](blocks[1], layers[0](blocks[0], h).relu())

    inputs, _, blocks = dgl.dataloading.NeighborSampler([-1, -1]).sample(graph, saved["roots"].int())
    torch.testing.assert_close(encode(blocks, x[inputs]), saved["expected"], atol=1e-3, rtol=1e-3)

    def classic() -> Iterator[tuple]:
        sampler = dgl.dataloading.NeighborSampler([10, 10])
        while True:
            for inputs, roots, blocks in dgl.dataloading.DataLoader(
                graph, nodes, sampler, batch_size=batch_size, shuffle=True
            ):
                yield blocks, x.index_select(0, inputs), roots

    def graphbolt() -> Iterator[tuple]:
        fused = gb.fused_csc_sampling_graph(saved["ptr"], saved["col"])
        while True:
            for batch in gb.ItemSampler(gb.ItemSet(nodes, names="seeds"), batch_size, shuffle=True).sample_neighbor(
                fused, [10, 10]
            ):
                yield batch.blocks, x.index_select(0, batch.input_nodes), batch.seeds

    head = torch.nn.Linear(layers[1].fc_self.out_features, int(y.max()) + 1)
    optimiser = torch.optim.Adam([*layers.parameters(), *head.parameters()], foreach=True)
    loaders = {"DataLoader": classic(), "GraphBolt": graphbolt()}
    print("ready", flush=True)
    for line in sys.stdin:
        start, done = time.process_time(), 0
        for blocks, h, roots in itertools.islice(loaders[line.strip()], steps):
            optimiser.zero_grad()
            torch.nn.functional.cross_entropy(head(encode(blocks, h)), y[roots]).backward()
            optimiser.step()
            done += len(roots)
        print(done / (time.process_time() - start), flush=True)


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
