"""What v1-cases.zip holds, as the calls that made it under release 86c3838. They use the public API alone.

The archive also has the code blocks and job files of that release's manual, and its `surface`.
"""

import contextlib
import inspect
import io
import re

import numpy as np
import pandas as pd
import torch

import distgp
from distgp.cli import main

TINY = {"hidden": 4, "fanout": [3, 3], "batch_size": 8, "steps": 4, "workers": 1}
STORES = {
    "social": {"edges": "edges.csv", "nodes": "nodes.csv", "hold_out": 0.2, "parts": 2, "dtype": "float16"},
    "collection": {"dataset": "synthetic:graphs,graphs=24", "parts": 2},
}
#: Each model's store and settings.
MODELS = {
    "sage": ("social", {"encoder": "sage", "norm": "layer"}),
    "gat": ("social", {"encoder": "gat", "method": "dgi"}),
    "transformer": ("social", {"encoder": "transformer", "concat": True}),
    "own-layer": ("social", {"encoder": "summing"}),
    "gin": ("collection", {"encoder": "gin", "method": "adgcl", "norm": "batch"}),
}
DRAWN = {"shots": 2, "tasks": 2}
#: Each set of prompts' model and settings.
PROMPTS = {
    "table": ("sage", {"labels": "labels.csv"}),
    "table-gpf": ("own-layer", {"labels": "labels.csv", "method": "gpf", "steps": 2}),
    "links": ("gat", {"target": "link", **DRAWN}),
    "links-gft": ("transformer", {"target": "link", "method": "gft", "steps": 2, "codes": 4, **DRAWN}),
    "graphs": ("gin", DRAWN),
    "graphs-all-in-one": ("gin", {"method": "all-in-one", "steps": 2, "answer": "match", **DRAWN}),
    "graphs-finetune": ("gin", {"method": "finetune", "steps": 2, **DRAWN}),
}
ON_SOCIAL = {"store": "stores/social", "model": "models/sage", "workers": 1}
#: Each was run to its end, and once more until it was interrupted.
RESUMABLE = {
    "shard": lambda out: distgp.shard(dataset="synthetic:small,nodes=60,edges=240,features=4", out=out, workers=1),
    "pretrain": lambda out: distgp.pretrain("stores/social", out=out, method="adgcl", **TINY),
    "meta": lambda out: distgp.meta(out=out, steps=2, shots=1, queries=1, episodes=1, test_episodes=1, **ON_SOCIAL),
    "tune": lambda out: distgp.tune(out=out, labels="labels.csv", method="linear", steps=2, **ON_SOCIAL),
}
JOB = """
workers: 1
shard: {edges: edges.csv, nodes: nodes.csv}
pretrain: {hidden: 4, fanout: [3, 3], steps: 2, lr: 0.01}
tune: {labels: labels.csv, method: linear, steps: 2}
embed: {}
"""
VERBS = ["run", "shard", "pretrain", "meta", "tune", "predict", "embed", "report", "info", "doctor"]


class Summing(distgp.Layer):
    def __init__(self, width_in, width_out, edge_width, config):
        super().__init__()
        self.linear = torch.nn.Linear(width_in, width_out)

    def combine(self, own, messages, block):
        return self.linear(own + distgp.aggregate(messages, block.weight, block.pattern))


def write_tables():
    """A weighted graph with text ids, and one task each with classes and with numbers."""
    random = np.random.default_rng(0)
    ids = np.array([f"u{number}" for number in range(40)])
    side = np.arange(40) % 2
    src, dst = random.choice(ids, (2, 150))
    pd.DataFrame({"src": src, "dst": dst, "weight": random.uniform(0.5, 2, 150)}).to_csv("edges.csv", index=False)
    nodes = {"id": ids, "age": random.normal(side), "spend": random.normal(-side), "label": side}
    pd.DataFrame(nodes).to_csv("nodes.csv", index=False)
    labels = {"id": ids[:8], "fraud": np.array(["no", "yes"])[side[:8]], "value": random.normal(size=8)}
    pd.DataFrame(labels).to_csv("labels.csv", index=False)


def flags_of(verb):
    with contextlib.redirect_stdout(io.StringIO()) as printed, contextlib.suppress(SystemExit):
        main([verb, "--help"])
    return sorted(set(re.findall(r"(?:^  | / )(--[a-z-]+)", printed.getvalue(), re.MULTILINE)))


def surface():
    """Return the public names, and each verb's arguments and flags."""
    return {
        "names": sorted(distgp.__all__),
        "arguments": {verb: list(inspect.signature(getattr(distgp, verb)).parameters) for verb in VERBS},
        "flags": {verb: flags_of(verb) for verb in VERBS},
    }
