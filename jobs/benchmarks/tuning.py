"""What one more five-shot task on Cora costs in `distgp tune`, against a plain loop on cached embeddings.

distgp's cost is the CPU time of 3,000 tasks less that of 100. It includes drawing the tasks, every metric, the floor
and saving the prompts. The loop tunes the same tasks by the same formula, and computes only their accuracy.
"""

import tempfile
import time
from collections.abc import Callable

import harness
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, normalize, one_hot

import distgp
from distgp.nn.model import Model
from distgp.representation.context import ModelOnGraph
from distgp.sampling.graph import LocalGraph
from distgp.store.reader import Store
from distgp.tasks.drawn import DrawConfig, DrawnTasks
from distgp.tasks.task import Task
from distgp.tuning.methods.graphprompt import GraphPrompt

MANY, FEW, LOOPED = harness.sized((3000, 100, 30), (100, 3, 3))


def plain_prompt(shots: Tensor, labels: Tensor) -> Callable[[Tensor], Tensor]:
    """Tune one prompt on the vectors of some labelled items, and return the function from vectors to logits."""
    members = one_hot(labels).T.float()
    prompt = torch.ones(shots.shape[1], requires_grad=True)
    optimiser = torch.optim.Adam([prompt], lr=GraphPrompt.Config().lr, fused=True)

    def logits(vectors: Tensor) -> Tensor:
        return normalize(vectors * prompt) @ normalize(members @ (shots * prompt)).T / 0.1

    for _ in range(100):
        optimiser.zero_grad()
        cross_entropy(logits(shots), labels).backward()
        optimiser.step()
    return logits


def plain_task(s: Tensor, task: Task, truth: Tensor) -> float:
    logits = plain_prompt(s[task.train.items], task.train.labels)
    with torch.no_grad():
        return float((logits(s).argmax(1) == truth)[truth >= 0].float().mean())


def main() -> None:
    options = harness.arguments(__doc__)
    if options.only not in "Added GraphPrompt tasks":
        return
    store = harness.store_of(options.work, "planetoid:Cora", root=options.data)
    with tempfile.TemporaryDirectory() as folder:
        with harness.quietly():
            model = distgp.pretrain(store, out=f"{folder}/model", method="graphprompt", workers=1)
        context = ModelOnGraph(Model.load(model), LocalGraph(Store.open(store)), "node", torch.device("cpu"))
        s = context.embeddings.span(0, context.graph.nodes)
        s = s - s.mean(0)
        tasks, test_set = DrawnTasks(context.graph.store, "node", 5, LOOPED, DrawConfig(), 0).chunk(range(LOOPED))
        accuracies = {}

        def seconds(count: int) -> float:
            start = time.process_time()
            with harness.quietly():
                settings = {"method": "graphprompt", "shots": 5, "tasks": count, "workers": 1, "overwrite": True}
                accuracies["distgp"] = distgp.tune(store, model=model, out=f"{folder}/prompts", **settings).accuracy[
                    :LOOPED
                ]
            return time.process_time() - start

        def loop() -> int:
            accuracies["loop"] = [plain_task(s, task, truth) for task, truth in zip(tasks, test_set.truth, strict=True)]
            return LOOPED

        seconds(FEW), loop()
        rates = {
            "distgp tune": lambda: (MANY - FEW) / (seconds(MANY) - seconds(FEW)),
            "a plain loop": harness.timed(loop),
        }
        harness.compare("Added GraphPrompt tasks", "tasks/s", rates, min(options.rounds, 3), warm=False)
    assert (accuracies["distgp"] - accuracies["loop"]).abs().max() < 0.002


if __name__ == "__main__":
    main()
