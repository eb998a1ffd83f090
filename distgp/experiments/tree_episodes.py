"""GFT's few-shot protocol: fine-tune once on a few items of each class, then answer episodes by prototypes alone.

An episode draws its own classes and support items, and is scored on items that neither it nor the fine-tuning drew.
"""

from dataclasses import dataclass
from typing import Any, cast

import numpy as np
import torch
from pydantic import Field, PositiveInt

from distgp.config import Config
from distgp.errors import InputError
from distgp.experiments._context import ExperimentContext
from distgp.experiments._gft_options import Tuning
from distgp.nn.model import Model
from distgp.sampling import keys
from distgp.sampling.graph import LocalGraph
from distgp.store.reader import Store
from distgp.tasks.drawn import DrawConfig, DrawnTasks
from distgp.tasks.metrics import TestSet
from distgp.tasks.task import Examples, Task, distinct
from distgp.tuning.methods.gft import Gft, class_prototypes, prototype_logits
from distgp.tuning.methods.networks import fixed_batches
from distgp.tuning.spec import TunerSpec


class Settings(Config):
    tune: Tuning
    #: Items of each class for the fine-tuning. Classes with too few are left out.
    tuning_shots: PositiveInt = 5
    #: An episode has up to `ways` classes, with `shots` support items each.
    episodes: PositiveInt = 20
    ways: int = Field(5, ge=2)
    shots: PositiveInt = 3
    test_items: PositiveInt = 1000


def _without(test_set: TestSet, seen: Examples) -> TestSet:
    index = distinct(torch.cat([test_set.items, seen.items]))[1]
    unseen = ~torch.isin(index[: len(test_set.items)], index[len(test_set.items) :])
    return TestSet(test_set.items[unseen], test_set.truth[:, unseen])


@dataclass(frozen=True)
class _Protocol:
    settings: Settings
    model: Model
    device: str
    seed: int

    def _draw(
        self, store: Store, shots: int, count: int, ways: int | None, purpose: str
    ) -> tuple[DrawnTasks, list[Task], TestSet]:
        seed, config = keys.subkey(self.seed, purpose), DrawConfig(ways=2, test_items=self.settings.test_items)
        most = len(DrawnTasks(store, None, shots, count, config, seed).eligible)
        source = DrawnTasks(
            store, None, shots, count, config.model_copy(update={"ways": min(ways or most, most)}), seed
        )
        if source.classes is None:
            raise InputError(f"{store.location}: its labels are values, but GFT needs classes. Leave it out.")
        return source, *source.chunk(range(count))

    @torch.no_grad()
    def score(self, store: Store) -> dict[str, Any]:
        settings, graph = self.settings, LocalGraph(store, self.device)
        self.model.check(store)
        model = self.model.adapted(graph)
        source, (tuning,), _ = self._draw(store, settings.tuning_shots, 1, None, "tuning")
        _, episodes, test_set = self._draw(store, settings.shots, settings.episodes, settings.ways, "episodes")
        test_set = _without(test_set, tuning.train)
        tuner = cast(Gft, TunerSpec("gft", settings.tune, model, graph, source.level, self.device, self.seed).tuner)
        classifier = tuner.restored(tuner.fit([tuning])[0].tensors)

        def vectors(items: torch.Tensor) -> torch.Tensor:
            return torch.cat([classifier.vectors(batch) for batch in fixed_batches(tuner.context, items)])

        queries, answers = vectors(test_set.items), []
        for episode in episodes:
            support = classifier.codes(vectors(episode.train.items))
            prototypes = class_prototypes(support, episode.train.labels.to(self.device), episode.outputs)
            answers.append(prototype_logits(queries, prototypes, tuner.config.temperature).mean(2).softmax(1))
        floor = TunerSpec("floor", {}, model, graph, source.level, self.device, self.seed)
        floors = floor.predict([prompt.tensors for prompt in floor.tuner.fit(episodes)], test_set.items)
        scored = {
            "accuracy": [mark.scores.get("accuracy") for mark in test_set.score(torch.stack(answers))],
            "floor_accuracy": [mark.scores.get("accuracy") for mark in test_set.score(floors)],
            "majority": [
                one.get("majority") for one in test_set.baseline([episode.train.labels for episode in episodes])
            ],
        }
        means = {name: float(np.nanmean(np.array(values, float))) for name, values in scored.items()}
        return {"level": source.level, "ways": episodes[0].outputs, **means}


def run(settings: Settings, context: ExperimentContext) -> list[dict[str, Any]]:
    if "pretrain" not in context.outputs:
        raise InputError('experiment: tree-episodes tunes the job\'s model. Add a "pretrain" section.')
    protocol = _Protocol(settings, Model.load(context.outputs["pretrain"]), context.executor.device, context.seed)
    scores = context.executor.map(_Protocol.score, protocol, context.stores.values())
    return [{"store": name, **row} for name, row in zip(context.stores, scores, strict=True)]
