"""Short runs whose figures are pinned in figures.json. `python -m tests.golden.runs` records them again.

Record them only after a change that is meant to move them, and show on real data that the accuracy holds.
"""

import json
import tempfile
from pathlib import Path

import distgp

FIGURES = Path(__file__).with_name("figures.json")
DATASETS = {"single": "synthetic:small,nodes=400,edges=3000", "collection": "synthetic:graphs"}
#: "walks" is that preset of auto.
OBJECTIVES = ["auto", "walks", "graphprompt", "adgcl", "gft", "graphcl", "simgrace", "dgi", "graphmae", "edgepred"]
TUNERS = ["auto", "graphprompt", "all-in-one", "gft", "gpf", "gpf-plus", "linear", "finetune", "supervised", "floor"]
#: Small enough that most nodes have more neighbours than are sampled; with dropout, so that its seeding is pinned too.
PRETRAINING = {"hidden": 16, "fanout": [3, 3], "batch_size": 32, "steps": 10, "dropout": 0.1, "workers": 1}
#: Tuners that train by steps take only these few, so that rounding has no time to grow.
TUNING_STEPS = 5

CURVES = [
    f"{method}/{data}/{sampler}" for method in OBJECTIVES for data in DATASETS for sampler in ("keyed", "pyg-lib")
]
#: Only an encoder this wide starts as the floor.
FLOOR_WIDTH = 32
CURVES += [f"{method}/{data}/keyed/floor" for method in ("graphprompt", "adgcl", "gft", "graphcl") for data in DATASETS]
SCORES = [*(f"{method}/{level}" for method in TUNERS for level in ("node", "edge", "graph")), "gppt/node"]


def losses(folder):
    return [json.loads(line)["loss"] for line in Path(folder, "metrics.jsonl").read_text().splitlines()]


class Runs:
    def __init__(self, folder):
        self.folder = folder
        self.stores = {}
        self.models = {}
        for data, dataset in DATASETS.items():
            store = distgp.shard(dataset=dataset, out=folder / data, parts=2, workers=1)
            self.stores[data] = store
            out = folder / f"{data}-model"
            self.models[data] = distgp.pretrain(store, out=out, preset="walks", sampler="keyed", **PRETRAINING)

    def curve(self, name):
        method, data, sampler, *floor = name.split("/")
        out = self.folder / "curves" / name.replace("/", "-")
        settings = PRETRAINING | {"hidden": FLOOR_WIDTH} if floor else PRETRAINING
        chosen = {"preset": method} if method == "walks" else {"method": method}
        return losses(distgp.pretrain(self.stores[data], out=out, sampler=sampler, **chosen, **settings))

    def scores(self, name):
        method, level = name.split("/")
        data = "collection" if level == "graph" else "single"
        settings = {"method": method, "level": level, "shots": 3, "tasks": 2, "test_items": 300, "workers": 1}
        if method not in ("auto", "floor"):
            settings["steps"] = TUNING_STEPS
        table = distgp.tune(self.stores[data], model=self.models[data], out=self.folder / "scores" / name, **settings)
        return {metric: table[metric].mean() for metric in ("accuracy", "auroc", "calibration_error")}

    def meta_curve(self):
        settings = {"steps": 4, "episodes": 2, "test_episodes": 1, "max_nodes": 20, "workers": 1}
        return losses(
            distgp.meta(self.stores["single"], model=self.models["single"], out=self.folder / "start", **settings)
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        runs = Runs(Path(scratch))
        figures = {name: runs.curve(name) for name in CURVES}
        figures |= {name: runs.scores(name) for name in SCORES}
        figures["meta"] = runs.meta_curve()
    rounded = json.loads(json.dumps(figures), parse_float=lambda text: float(f"{float(text):.6g}"))
    lines = [f" {json.dumps(name)}: {json.dumps(value)}" for name, value in rounded.items()]
    FIGURES.write_text("{\n" + ",\n".join(lines) + "\n}\n")
