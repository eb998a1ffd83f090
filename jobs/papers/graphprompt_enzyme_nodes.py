"""GraphPrompt's node classification on ENZYMES: 10 one-shot tasks inside each graph of more than 50 nodes.

    python jobs/papers/graphprompt_enzyme_nodes.py DATA

The node labels are the targets here, so the store is built from the attributes alone. Each task has one training and
one validation node for every class with at least three nodes in its graph, and is tested on their other nodes.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

import distgp


def tasks(nodes: pd.DataFrame) -> pd.DataFrame:
    """The labels table, from one with id, graph and label."""
    nodes = nodes[nodes.groupby("graph").id.transform("size") > 50]
    nodes = nodes[nodes.groupby(["graph", "label"]).id.transform("size") >= 3]
    nodes = nodes[nodes.groupby("graph").label.transform("nunique") >= 2]
    frames = []
    for repeat in range(10):
        drawn = nodes.sample(frac=1, random_state=repeat)
        split = np.array(["train", "validation", "test"])[drawn.groupby(["graph", "label"]).cumcount().clip(upper=2)]
        frames.append(drawn[["id", "label"]].assign(task=10 * drawn.graph + repeat, split=split))
    return pd.concat(frames)


def main(root: Path, work: Path) -> None:
    def read(name: str) -> pd.DataFrame:
        return pd.read_csv(root / f"tu/ENZYMES/raw/ENZYMES_{name}.txt", header=None)

    nodes = read("node_attributes").add_prefix("x").assign(graph=read("graph_indicator")[0])
    nodes["id"] = nodes.index + 1
    nodes.to_parquet(work / "nodes.parquet")
    read("A").set_axis(["src", "dst"], axis=1).to_parquet(work / "edges.parquet")
    tasks(nodes.assign(label=read("node_labels")[0])).to_parquet(work / "labels.parquet", index=False)
    store = distgp.shard(edges=work / "edges.parquet", nodes=work / "nodes.parquet", out=work / "store", workers=1)
    paper = {"method": "graphprompt", "preset": "paper", "workers": 1}
    model = distgp.pretrain(store, out=work / "model", steps=100, **paper)
    for prompt in ("vector", "none"):
        print(f"prompt={prompt}")
        distgp.tune(store, model=model, out=work / prompt, labels=work / "labels.parquet", prompt=prompt, **paper)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as folder:
        main(Path(sys.argv[1]), Path(folder))
