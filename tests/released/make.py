"""Write an archive of everything that distgp saves, in today's formats: `python -m tests.released.make v2.zip`.

Add an archive whenever a format changes. Never make an old one again: it stands for what users have on their disks.
"""

import contextlib
import shutil
import sys
import tempfile
from pathlib import Path
from unittest import mock

import pandas as pd

import distgp
from distgp.pretraining.objectives import OBJECTIVES
from distgp.store.checkpoints import Checkpoints
from distgp.tuning.methods import TUNERS

SMALL = {"hidden": 4, "fanout": [3, 3], "batch_size": 8, "steps": 4, "svd": 3, "sampler": "keyed", "workers": 1}


def make():
    distgp.shard(dataset="synthetic:small,nodes=60,edges=240,features=6,classes=3", parts=2, out="store", workers=1)
    embeddings, predictions = {}, {}
    for method in OBJECTIVES.names():
        own = {"codes": 4, "codebooks": 2} if method == "gft" else {}
        model = distgp.pretrain("store", out=f"models/{method}", method=method, **SMALL, **own)
        shutil.rmtree(f"{model}/tensorboard")
        embeddings[method] = distgp.embed("store", model=model)
    distgp.meta("store", model="models/auto", out="start", steps=1, shots=1, queries=1, test_episodes=2, workers=1)
    shutil.rmtree("start/tensorboard")
    for method in TUNERS.names():
        short = {"steps": 2} if "steps" in TUNERS[method].Config.model_fields else {}
        model = "models/gft" if method == "gft" else "models/auto"
        distgp.tune("store", model=model, out=f"prompts/{method}", method=method, shots=2, tasks=1, workers=1, **short)
        predictions[method] = distgp.predict(f"prompts/{method}")
    for name, tables in (("embeddings", embeddings), ("predictions", predictions)):
        pd.concat(tables, names=["method"]).reset_index("method").to_parquet(f"{name}.parquet", index=False)

    save = Checkpoints.save

    def save_and_stop(checkpoints, step, state):
        save(checkpoints, step, state)
        if step == 2:
            raise KeyboardInterrupt

    with mock.patch.object(Checkpoints, "save", save_and_stop), contextlib.suppress(KeyboardInterrupt):
        distgp.pretrain("store", out="unfinished", method="dgi", **SMALL)
    shutil.rmtree("unfinished/tensorboard")


if __name__ == "__main__":
    archive = Path(__file__).with_name(sys.argv[1]).with_suffix("").resolve()
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        make()
        shutil.make_archive(str(archive), "zip")
