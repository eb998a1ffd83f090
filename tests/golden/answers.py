"""The scores and answers of the default recipe on every kind of store, which are pinned in answers.json.

`python -m tests.golden.answers` records them again. Do that only after a change that is meant to move them.
"""

import contextlib
import json
import shutil
import tempfile
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd

import distgp
from tests import shop
from tests.released import version2

ANSWERS = Path(__file__).with_name("answers.json")
ALONE = {"workers": 1}
SHOP = shop.tables()
SENDERS, GAPS = np.random.default_rng(0).integers([[0], [1]], [[300], [30]], (2, 3000))
MESSAGES = pd.DataFrame({"src": SENDERS, "dst": (SENDERS + GAPS) % 300, "sent": np.arange(3000)})
STORES = version2.STORES | {
    "shop": ({"schema": shop.schema(SHOP)}, shop.QUICK | {"until": shop.CUTOFF}),
    "messages": ({"edges": MESSAGES, "time": "sent"}, shop.QUICK),
    "orders": ({"edges": shop.edges(SHOP), "time": "placed"}, shop.QUICK | {"until": shop.CUTOFF}),
}
PLANS = SHOP["customers"].assign(label=SHOP["customers"].plan, split=["train"] * 150 + ["test"] * 50)
CHURN = shop.labels(SHOP).astype({"label": float})
CHURN = CHURN.assign(split=lambda rows: np.where(rows.time == rows.time.max(), "test", "train"))
#: Each case's store and settings. With `then`, its prompts are updated with those labels.
CASES = {name: case for name, case in version2.PROMPTS.items() if "appended" not in name} | {
    "plain-updated": (
        "plain",
        {"labels": "labels.csv", "then": pd.DataFrame({"task": ["side"], "id": "u21", "label": "right"})},
    ),
    "pairs-updated": (
        "plain",
        {"labels": "pairs.csv", "then": pd.DataFrame({"src": ["u30"], "dst": "u31", "label": 0})},
    ),
    "pairs-baseline": ("plain", {"labels": "pairs.csv", "method": "baseline"}),
    "plain-floor": ("plain", {"labels": "labels.csv", "method": "floor"}),
    "plain-baseline": ("plain", {"labels": "labels.csv", "method": "baseline"}),
    "plain-graphprompt": ("plain", {"labels": "earlier.csv", "method": "graphprompt", "steps": 2}),
    "graphs-baseline": ("graphs", {"shots": 2, "tasks": 2, "method": "baseline"}),
    "typed-floor": ("typed", {"labels": "customer-labels.csv", "method": "floor"}),
    "timed-floor": ("timed", {"labels": "timed-labels.csv", "method": "floor"}),
    "shop": ("shop", {"labels": CHURN}),
    "shop-updated": ("shop", {"labels": CHURN[CHURN.task != "age"], "then": CHURN[CHURN.task == "age"]}),
    "shop-without-times": ("shop", {"labels": PLANS[["id", "label", "split"]]}),
    "orders": ("orders", {"labels": CHURN}),
    "timed-links": ("messages", {"links": True}),
}
#: Of each column of numbers, this many evenly spaced values are pinned beside the mean.
PINNED = 12


def spaced(values):
    values = np.asarray(values, float)
    values = values[np.isfinite(values)]
    return [values.mean(), *values[np.linspace(0, len(values) - 1, PINNED).astype(int)]] if len(values) else []


class Cases:
    """Runs the cases in a folder, which must be the working directory."""

    def __init__(self):
        version2.write_tables()
        self.trained = cache(self._trained)

    def _trained(self, name):
        source, settings = STORES[name]
        store = distgp.shard(out=f"stores/{name}", **source, **ALONE)
        return store, distgp.pretrain(store, out=f"models/{name}", sampler="keyed", **settings, **ALONE)

    def figures(self, name):
        store, settings = CASES[name]
        store, model = self.trained(store)
        settings = dict(settings)
        later = settings.pop("then", None)
        if start := settings.get("start"):
            learn = (
                {"labels": "earlier.csv"}
                if "auto" in start
                else {"steps": 1, "shots": 1, "queries": 1, "test_episodes": 1}
            )
            distgp.meta(store, model=model, out=start, method=Path(start).name, **learn, **ALONE)
        prompts = f"prompts/{name}"
        scores = distgp.tune(store, model=model, out=prompts, **settings, **ALONE)
        if later is not None:
            scores = distgp.tune(store, labels=later, out=prompts, update=True, **ALONE)
        figures = {column: [values.mean()] for column, values in scores.select_dtypes(["number", "bool"]).items()}
        explains = settings.get("method", "auto") == "auto" and "links" not in settings
        top = distgp.predict(prompts, top=3, explain=explains, **ALONE)
        for kind, answers in (("answers", distgp.predict(prompts, **ALONE)), ("top", top)):
            figures[f"{kind}/rows"] = [len(answers)]
            figures |= {
                f"{kind}/{column}": spaced(answers[column]) for column in ("score", "value") if column in answers
            }
        if explains:
            figures["top/views"] = spaced([sum(abs(view["weight"]) for view in views) for views in top.views])
        shutil.rmtree(prompts)
        return {key: values for key, values in figures.items() if np.isfinite(values).all()}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        cases = Cases()
        found = {name: cases.figures(name) for name in CASES}
    rounded = {
        name: {key: [float(f"{one:.5g}") for one in values] for key, values in case.items()}
        for name, case in found.items()
    }
    ANSWERS.write_text(
        "{\n" + ",\n".join(f" {json.dumps(name)}: {json.dumps(case)}" for name, case in rounded.items()) + "\n}\n"
    )
