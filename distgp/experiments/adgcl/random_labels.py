"""AD-GCL's second diagnostic: contrast together with true or with random labels, then probed on the true ones.

Contrast alone is satisfied by any features that tell graphs apart, so an encoder can reach the same contrastive loss
while it learns useless labels. Only the training part's labels, true or shuffled, reach the encoder.
"""

from functools import partial
from typing import Any, Literal

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from distgp.errors import InputError
from distgp.experiments.adgcl.collection import Collection, ProtocolSettings, Split, result_row, score
from distgp.experiments.adgcl.probes import linear_svm
from distgp.experiments.adgcl.training import PretrainOptions, new_trainer, pretrain_spec, train
from distgp.experiments.context import ExperimentContext, Rows
from distgp.ops.products import pool
from distgp.pretraining.objectives.adgcl import AdGcl, AdGclBatch
from distgp.pretraining.trainer import Trainer
from distgp.sampling import keys

#: infomax contrasts each graph with itself, unchanged.
VARIANTS: dict[str, dict[str, Any]] = {"infomax": {"uniform_drop": 0.0}, "fix": {}}
#: The first of so many folds is the test part.
FOLDS = 5


class Settings(ProtocolSettings):
    pretrain: PretrainOptions
    variants: list[Literal["infomax", "fix"]] = Field(default=["infomax", "fix"], min_length=1)


class SupervisedAdGcl(AdGcl):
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
        self.contrastive_losses: list[float] = []

    def loss(self, batch: AdGclBatch) -> Tensor:
        contrastive = super().loss(batch)
        self.contrastive_losses.append(float(contrastive.detach()))
        labels = self.labels[batch.graphs.nodes[batch.graphs.ptr[:-1]]]
        logits = self.classifier(pool(self.encoder(batch.graphs), batch.graphs.ptr))
        return contrastive + self.world.mean(cross_entropy(logits[labels >= 0], labels[labels >= 0], reduction="none"))


def _trial(data: Collection, options: dict[str, Any], variant: str, labels: str, seed: int) -> tuple[float, Any]:
    """The test accuracy, and the mean contrastive loss over the last tenth of the steps, or None without training."""
    fold = data.folds(FOLDS, seed)[0]
    split = Split(np.concatenate([fold.train, fold.validation]), fold.validation[:0], fold.test)  # nothing is selected
    if variant == "floor":
        model = pretrain_spec(options, data.graph, seed).untrained([data.graph])
        return data.test_scores(model, "floor", {}, split, seed)["accuracy"], None
    if variant == "constant answer":
        return data.constant_score(split), None
    trainer = new_trainer(options | VARIANTS.get(variant, {}), data.graph, data.device, seed)
    loss = None
    if variant in VARIANTS:
        y_train = torch.tensor(data.labels[split.train])
        if labels == "random":
            y_train = y_train[torch.randperm(len(y_train), generator=keys.generator(seed, "labels"))]
        per_graph = torch.full((data.graph.graphs,), -1)
        per_graph[data.items[split.train]] = y_train
        per_node = per_graph.repeat_interleave(data.graph.graph_ptr.diff().cpu())
        with keys.seeded(seed):  # its layers draw weights, which are then replaced
            objective = SupervisedAdGcl(trainer.objective, per_node, len(data.classes or ()))
        trainer = Trainer(objective, trainer.loader.samplers, [1.0], seed)
        list(train(trainer))
        loss = float(np.mean(objective.contrastive_losses[trainer.schedule.steps * 9 // 10 :]))
    y_pred = linear_svm(data.embeddings(trainer), split.train, data.labels[split.train])
    return score(y_pred[split.test], data.labels[split.test]), loss


def run(settings: Settings, context: ExperimentContext) -> Rows:
    collections = settings.collections(context)
    for data in collections.values():
        if data.classes is None:
            raise InputError(f'{data.graph.store.location}: its label is a number. Name others under "stores".')
    seeds = settings.seed_range(context)
    trials = [(str(variant), labels) for variant in settings.variants for labels in ("true", "random")]
    trials += [(control, "none") for control in ("untrained", "floor", "constant answer")]
    cases = [(*trial, seed) for trial in trials for seed in seeds]
    rows = []
    for store, data in collections.items():
        results = context.starmap(partial(_trial, data, settings.pretrain), cases)
        for variant, labels in trials:
            accuracies, losses = zip(*(next(results) for _ in seeds), strict=True)
            rows.append(result_row(store, variant, "accuracy", accuracies, labels=labels))
            if variant in VARIANTS:
                rows[-1]["contrastive_loss"] = float(np.mean(losses))
    return rows
