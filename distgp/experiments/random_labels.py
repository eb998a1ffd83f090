"""AD-GCL's second diagnostic: contrast joined with true or with random labels, then probed on the true ones.

Contrast alone is satisfied by any features that tell graphs apart, so an encoder can reach the same contrastive loss
while it learns useless labels. Only the training part's labels, true or shuffled, reach the encoder.
"""

import dataclasses
from typing import Any, Literal

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from distgp.errors import InputError
from distgp.experiments._collection import Collection, Pretraining, ProtocolSettings, adgcl_recipe, row, start, train
from distgp.experiments._context import ExperimentContext
from distgp.experiments._probes import linear_svm
from distgp.nn.sparse import pool
from distgp.pretraining.objectives.adgcl import AdGcl, Noisy
from distgp.pretraining.trainer import Trainer
from distgp.sampling import keys

#: infomax contrasts each graph with itself, unchanged.
CHANGES: dict[str, dict[str, Any]] = {"infomax": {"uniform_drop": 0.0}, "fix": {}}


class Settings(ProtocolSettings):
    pretrain: Pretraining
    variants: list[Literal["infomax", "fix"]] = Field(default=["infomax", "fix"], min_length=1)


class Joined(AdGcl):
    """The encoder descends L plus the cross-entropy of a linear head on the graphs that have a label."""

    labels: Tensor

    def __init__(self, plain: Any, labels: Tensor, classes: int) -> None:
        """From the same weights as `plain`. `labels` holds, for each node, its graph's class or -1."""
        weights = {name: tensor.clone() for name, tensor in plain.state_dict().items()}
        super().__init__(plain.config, plain.encoder, plain.world, plain.schedule)
        self.load_state_dict(weights)
        self.register_buffer("labels", labels)
        self.classifier = nn.Linear(self.encoder.width, classes, bias=False)
        nn.init.zeros_(self.classifier.weight)
        self.contrasts: list[float] = []

    def loss(self, batch: Noisy) -> Tensor:
        contrast, graphs = super().loss(batch), batch.graphs
        self.contrasts.append(float(contrast.detach()))
        labels = self.labels[graphs.nodes[graphs.ptr[:-1]]]
        logits = self.classifier(pool(self.encoder(graphs), graphs.ptr))
        return contrast + self.world.mean(cross_entropy(logits[labels >= 0], labels[labels >= 0], reduction="none"))


def _trial(shared: tuple[Collection, dict[str, Any]], item: tuple[str, str, int]) -> tuple[float, float | None]:
    """The test accuracy, and the mean contrastive loss over the last tenth of the steps."""
    (data, options), (variant, joined, seed) = shared, item
    graph, split = data.graph, data.folds(5, seed)[0]
    recipe, contrast = adgcl_recipe(options | CHANGES.get(variant, {}), graph, seed), None
    split = dataclasses.replace(split, train=np.concatenate([split.train, split.validation]))  # nothing is selected
    if variant == "floor":
        return data.tuned("floor", {}, recipe.untrained([graph]), split, seed)["accuracy"], None
    if variant == "constant answer":
        return data.constant(split), None
    trainer = start(recipe, graph, data.device)
    if variant in CHANGES:
        shown, labels = torch.tensor(data.labels[split.train]), torch.full((graph.graphs,), -1)
        if joined == "random":
            shown = shown[torch.randperm(len(shown), generator=keys.generator(seed, "labels"))]
        labels[data.stored.items[split.train]] = shown
        per_node = labels.repeat_interleave(graph.graph_ptr.diff().cpu())
        objective = Joined(trainer.objective, per_node, len(data.stored.classes or ()))
        trainer = Trainer(objective, trainer.loader.samplers, [1.0], seed)
        list(train(trainer))
        contrast = float(np.mean(objective.contrasts[recipe.schedule.steps * 9 // 10 :]))
    said = linear_svm(data.embeddings(trainer), split.train, data.labels[split.train])
    return float((said == data.labels)[split.test].mean()), contrast


def run(settings: Settings, context: ExperimentContext) -> list[dict[str, Any]]:
    rows, seeds, collections = [], settings.seed_range(context), settings.collections(context)
    for data in collections.values():
        if data.stored.classes is None:
            raise InputError(f'{data.graph.store.location}: its label is a number. Name others under "stores".')
    trials = [(str(variant), joined) for variant in settings.variants for joined in ("true", "random")]
    trials += [(control, "none") for control in ("untrained", "floor", "constant answer")]
    for store, data in collections.items():
        results = context.executor.map(
            _trial, (data, settings.pretrain), [(*trial, s) for trial in trials for s in seeds]
        )
        for variant, joined in trials:
            accuracies, contrasts = zip(*(next(results) for _ in seeds), strict=True)
            rows.append(row(store, variant, "accuracy", accuracies, labels=joined))
            if variant in CHANGES:
                rows[-1]["contrastive_loss"] = float(np.mean(contrasts))
    return rows
