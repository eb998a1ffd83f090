"""What the protocols on labelled collections of graphs share: data, pretraining runs, tuned scores and result rows."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
import torch
from pydantic import AfterValidator, Field, PositiveInt

from distgp.config import Config, did_you_mean
from distgp.errors import InputError
from distgp.experiments._context import ExperimentContext
from distgp.experiments._splits import Split, by_group, folds, has_classes
from distgp.nn.model import Model
from distgp.nn.sparse import pool
from distgp.pretraining.collectives import World
from distgp.pretraining.spec import PretrainSpec
from distgp.pretraining.trainer import Trainer
from distgp.sampling.graph import Graph, LocalGraph
from distgp.tasks.metrics import TestSet
from distgp.tasks.stored import StoredLabels, stored_labels
from distgp.tasks.task import Examples, Task
from distgp.tuning.methods import TUNERS
from distgp.tuning.scores import SHARES
from distgp.tuning.spec import TunerSpec

PLACE = "experiment.pretrain"


def _checked(options: dict[str, Any]) -> dict[str, Any]:
    PretrainSpec.resolve("adgcl", options, place=PLACE)
    return options


#: Settings of `distgp pretrain --method adgcl`, for a protocol that makes many runs.
Pretraining = Annotated[dict[str, Any], AfterValidator(_checked), Field(default={"preset": "paper"})]


class ProtocolSettings(Config):
    #: The stores to score, by name; by default all.
    stores: list[str] | None = None
    #: How many seeds, counting from the job's. Rows hold the mean and the standard deviation over them.
    seeds: PositiveInt = 3

    def graphs(self, context: ExperimentContext) -> dict[str, Graph]:
        for name in (names := self.stores or list(context.stores)):
            if name not in context.stores:
                raise InputError(f'experiment: the job has no store "{name}". {did_you_mean(name, context.stores)}')
        return {name: LocalGraph(context.stores[name], context.executor.device) for name in names}

    def collections(self, context: ExperimentContext) -> "dict[str, Collection]":
        graphs = self.graphs(context).items()
        for name, graph in graphs:
            if not graph.manifest.labels.get("graph"):
                raise InputError(f'experiment: the store "{name}" has no graph labels. Name others under "stores".')
        return {
            name: Collection(graph, stored_labels(graph.store, "graph"), context.executor.device)
            for name, graph in graphs
        }

    def seed_range(self, context: ExperimentContext) -> range:
        return range(context.seed, context.seed + self.seeds)


@dataclass(frozen=True)
class Collection:
    graph: Graph
    stored: StoredLabels
    device: str

    @property
    def labels(self) -> np.ndarray:
        return self.stored.labels

    @property
    def metric(self) -> str:
        return "accuracy" if has_classes(self.labels) else "rmse"

    def folds(self, count: int, seed: int, held: float = 0.2) -> list[Split]:
        try:
            return folds(self.labels, count, seed, held)
        except ValueError as error:
            raise InputError(
                f"{self.graph.store.location}: too few labelled graphs for these splits ({str(error).rstrip('.')}). "
                "Use fewer folds, or a larger collection."
            ) from None

    def scaffold_split(self) -> Split:
        store = self.graph.store
        if not store.manifest.grouped:
            raise InputError(f"{store.location} has no groups to split by. Shard molecules, whose scaffolds are those.")
        split = by_group(store.table("graphs", ["group"])["group"].to_numpy()[self.stored.items])
        fewest = 2 if has_classes(self.labels) else 1
        for name, part in vars(split).items():
            if len(np.unique(self.labels[part])) < fewest:
                raise InputError(
                    f"{store.location}: the {name} part of its scaffold split is empty or holds one class. "
                    "Use a collection with more scaffolds."
                )
        return split

    @torch.no_grad()
    def embeddings(self, trainer: Trainer) -> np.ndarray:
        """The labelled graphs' summed node vectors, from the encoder as it now is, in eval mode."""
        encoder, blocks = trainer.objective.encoder.eval(), torch.from_numpy(self.stored.items).split(256)
        batches = (trainer.loader.samplers[0].graphs(block.to(self.graph.device)) for block in blocks)
        vectors = torch.cat([pool(encoder(batch), batch.ptr) for batch in batches])
        encoder.train()
        return vectors.cpu().numpy()

    def tuned(self, method: str, options: Mapping[str, Any], model: Model, split: Split, seed: int) -> dict[str, float]:
        """The test scores of a tuning method, which is given the training and validation labels only."""
        items, labels = torch.tensor(self.stored.items), torch.tensor(self.labels)
        train, validation = (Examples(items[part], labels[part]) for part in (split.train, split.validation))
        task = Task(self.stored.name, self.stored.classes, train, validation if len(split.validation) else None)
        spec = TunerSpec(method, {**TUNERS[method].DEFAULTS, **options}, model, self.graph, "graph", self.device, seed)
        test_set = TestSet(items[split.test], labels[None, split.test])
        scores = test_set.score(spec.predict([spec.tuner.fit([task])[0].tensors], test_set.items))[0].scores
        return scores | ({"rmse": scores["mse"] ** 0.5} if "mse" in scores else {})

    def constant(self, split: Split) -> float:
        """The share of the test part's largest class, or the RMSE of the mean training value."""
        truth = self.labels[split.test]
        if has_classes(truth):
            return float(np.bincount(truth).max() / len(truth))
        return float(np.sqrt(np.square(truth - self.labels[split.train].mean()).mean()))


def adgcl_recipe(options: Mapping[str, Any], graph: Graph, seed: int) -> PretrainSpec:
    return PretrainSpec.resolve("adgcl", options, seed, [graph], PLACE)


def start(recipe: PretrainSpec, graph: Graph, device: str) -> Trainer:
    """A run in this process, at step 0."""
    return recipe.trainer(recipe.untrained([graph]), [graph], World(), device)


def train(trainer: Trainer, every: int = 1) -> Iterator[float]:
    """Train, and pause after each `every` epochs and at the end to yield the latest epoch's mean drop ratio."""
    graph, schedule, ratios = trainer.loader.samplers[0].graph, trainer.schedule, []
    epoch = max(1, (graph.graphs or graph.nodes) // schedule.batch_size)
    if not schedule.steps:
        raise InputError(f"{PLACE}: steps is 0, so there is nothing to compare. Give it steps or epochs.")
    for step in range(schedule.steps):
        losses = trainer.step(step, trainer.loader.batch(step))
        ratios.append(trainer.objective.logs["drop_ratio"])
        if (step + 1) % (every * epoch) == 0 or step + 1 == schedule.steps:
            if not losses.isfinite().all():
                raise InputError(f"{PLACE}: the loss stopped being finite by step {step + 1}. Lower lr.")
            yield float(torch.stack(ratios[-epoch:]).mean())


def row(store: str, variant: str, metric: str, values: Sequence[float], **more: float | str) -> dict[str, Any]:
    """The mean and standard deviation of one value per seed. Shares are in per cent."""
    scaled = np.array(values) * (100 if metric in SHARES else 1)
    spread = {"mean": float(scaled.mean()), "std": float(scaled.std())}
    return {"store": store, "variant": variant, **more, "metric": metric, **spread}
