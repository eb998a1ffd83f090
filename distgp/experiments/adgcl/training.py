"""Pretrain with AD-GCL in this process."""

from collections.abc import Iterator
from functools import partial
from typing import Annotated, Any

import torch
from pydantic import AfterValidator, Field

from distgp.errors import InputError
from distgp.experiments.context import check_pretrain
from distgp.pretraining.collectives import World
from distgp.pretraining.spec import PretrainSpec
from distgp.pretraining.trainer import Trainer
from distgp.sampling.graph import Graph

PLACE = "experiment.pretrain"
#: Settings of `distgp pretrain --method adgcl`.
PretrainOptions = Annotated[
    dict[str, Any], AfterValidator(partial(check_pretrain, "adgcl")), Field({"preset": "paper"})
]


def pretrain_spec(options: dict[str, Any], graph: Graph, seed: int) -> PretrainSpec:
    return PretrainSpec.resolve("adgcl", options, seed, [graph], PLACE)


def new_trainer(options: dict[str, Any], graph: Graph, device: str, seed: int) -> Trainer:
    """A run at step 0."""
    spec = pretrain_spec(options, graph, seed)
    return spec.trainer(spec.untrained([graph]), [graph], World(), device)


def train(trainer: Trainer, every: int = 1) -> Iterator[float]:
    """Train, and pause after each `every` epochs and at the end to yield the latest epoch's mean drop ratio."""
    if not trainer.schedule.steps:
        raise InputError(f"{PLACE}: steps is 0, so there is nothing to compare. Give it steps or epochs.")
    graph = trainer.loader.samplers[0].graph
    steps_per_epoch = max(1, (graph.graphs or graph.nodes) // trainer.schedule.batch_size)
    ratios = []
    for step in range(trainer.schedule.steps):
        losses = trainer.step(step, trainer.loader.batch(step))
        ratios.append(trainer.objective.logs["drop_ratio"])
        if (step + 1) % (every * steps_per_epoch) == 0 or step + 1 == trainer.schedule.steps:
            if not losses.isfinite().all():
                raise InputError(f"{PLACE}: the loss stopped being finite by step {step + 1}. Lower lr.")
            yield float(torch.stack(ratios[-steps_per_epoch:]).mean())
