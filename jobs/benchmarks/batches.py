"""Whether the batch that several GPUs get reaches the accuracy of the default one, in its fewer steps.

The larger batches train on two workers over gloo, with the settings that so many GPUs would get. The score is that of
a linear probe on the encoder's output, which the structure vectors cannot help.
"""

import tempfile

import harness
import pandas as pd

import distgp
from distgp.cluster.runtime import keep_alive
from distgp.pretraining.spec import PretrainSpec

DATASETS = harness.sized(("planetoid:PubMed", "amazon:Computers"), (harness.TINY_GRAPH,))
GPUS = harness.sized((1, 2, 4, 8), (1,))
TASKS = harness.sized(50, 2)


def accuracy(store: str, **settings: object) -> float:
    with tempfile.TemporaryDirectory() as folder, harness.quietly():
        model = distgp.pretrain(store, out=f"{folder}/model", structure="off", device="cpu", **settings)
        tasks = {"method": "linear", "shots": 5, "tasks": TASKS, "workers": 1}
        return 100 * distgp.tune(store, model=model, out=f"{folder}/prompts", **tasks).accuracy.mean()


def main() -> None:
    options = harness.arguments(__doc__)
    if options.only not in "Larger batches":
        return
    stores = {name: harness.store_of(options.work, name, root=options.data) for name in DATASETS}
    rows = {"untrained": {name: accuracy(store, steps=0, workers=1) for name, store in stores.items()}}
    with keep_alive():
        for gpus in GPUS:
            spec = PretrainSpec.resolve("auto", {}).grown(gpus)
            settings = {name: spec.flat()[name] for name in ("batch_size", "steps", "lr", "group_size")}
            found = {name: accuracy(store, workers=min(gpus, 2), **settings) for name, store in stores.items()}
            rows[f"as on {gpus}"] = settings | found
    print(f"\nLarger batches\n{pd.DataFrame(rows).T.to_string()}")


if __name__ == "__main__":
    main()
