"""Follow a pretraining run: at each check, its label-free cluster accuracy beside its accuracy on real tasks."""

from pathlib import Path

import pandas as pd

from distgp.experiments.context import tune_and_score, tuner_options
from distgp.nn.model import Model
from distgp.pretraining.collectives import World
from distgp.pretraining.selection import Selection
from distgp.pretraining.spec import PretrainSpec
from distgp.sampling.graph import LocalGraph
from distgp.store.reader import Store
from distgp.tasks.drawn import DrawConfig, DrawnTasks
from distgp.tuning.base import TunerSpec

SHOTS = 5
TASKS = 30
TEST_ITEMS = 1000


def follow(path: Path, method: str, steps: int, seed: int) -> pd.DataFrame:
    """One row for each check. Accuracy is that of the nearest class mean, in per cent."""
    store = Store.open(path)
    graph = LocalGraph(store)
    spec = PretrainSpec.resolve(method, {"steps": steps}, seed, [graph])
    untrained = spec.untrained([graph])
    trainer = spec.trainer(untrained, [graph], World())
    selection = Selection(trainer.objective, trainer.loader.samplers)
    ways = len(DrawnTasks(store, None, SHOTS, 1, DrawConfig(ways=2), seed).eligible)
    source = DrawnTasks(store, None, SHOTS, TASKS, DrawConfig(ways=ways, test_items=TEST_ITEMS), seed)
    tasks, test_set = source.chunk(range(TASKS))
    options = tuner_options("graphprompt", {"prompt": "none"})

    def accuracy() -> float:
        model = Model(untrained.record, untrained.tensors | trainer.objective.state_dict())
        scores = tune_and_score(TunerSpec("graphprompt", options, model, graph, source.level), tasks, test_set)
        return 100 * sum(task["accuracy"] for task in scores) / len(scores)

    rows = [{"step": 0, "Clusters": 100 * float(selection.state["peak"]), "Score": accuracy()}]
    for step in range(steps):
        trainer.step(step, trainer.loader.batch(step))
        if step + 1 in selection.steps:
            rows.append({"step": step + 1, "Clusters": 100 * selection.check(step + 1), "Score": accuracy()})
    return pd.DataFrame(rows).assign(kept_step=int(selection.state["step"]))
