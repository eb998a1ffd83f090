"""GFT's few-shot protocol: fine-tune once on a few items of each class, then answer episodes by prototypes alone.

An episode draws its own classes and support items, and is scored on items that neither it nor the fine-tuning drew.
"""

from functools import partial
from typing import Annotated, Any, cast

import numpy as np
import torch
from pydantic import AfterValidator, Field, PositiveInt

from distgp.config import Config
from distgp.errors import InputError
from distgp.experiments.context import ExperimentContext, Rows, tune_and_score, tuner_options
from distgp.nn.model import Model
from distgp.sampling import keys
from distgp.sampling.graph import LocalGraph
from distgp.store.reader import Store
from distgp.tasks.drawn import DrawConfig, DrawnTasks
from distgp.tasks.metrics import TestSet
from distgp.tasks.task import Examples, distinct
from distgp.tuning.methods.gft import Gft, class_prototypes, prototype_logits
from distgp.tuning.methods.networks import fixed_batches
from distgp.tuning.spec import TunerSpec

#: Options of `distgp tune --method gft`.
TuneOptions = Annotated[dict[str, Any], AfterValidator(partial(tuner_options, "gft")), Field({}, validate_default=True)]


class Settings(Config):
    tune: TuneOptions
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


def _draw(store: Store, shots: int, count: int, ways: int | None, test_items: int, seed: int) -> DrawnTasks:
    """Tasks with up to `ways` classes; with None, all that have enough items."""
    source = DrawnTasks(store, None, shots, count, DrawConfig(ways=2), seed)
    if source.classes is None:
        raise InputError(f"{store.location}: its labels are values, but GFT needs classes. Leave it out.")
    most = len(source.eligible)
    return DrawnTasks(store, None, shots, count, DrawConfig(ways=min(ways or most, most), test_items=test_items), seed)


@torch.no_grad()
def _score(settings: Settings, device: str, seed: int, model: Model, store: Store) -> dict[str, Any]:
    graph = LocalGraph(store, device)
    model.check(store)
    model = model.adapted(graph)
    tuning = _draw(store, settings.tuning_shots, 1, None, settings.test_items, keys.subkey(seed, "tuning"))
    (task,), _ = tuning.chunk([0])
    key = keys.subkey(seed, "episodes")
    source = _draw(store, settings.shots, settings.episodes, settings.ways, settings.test_items, key)
    episodes, test_set = source.chunk(range(settings.episodes))
    test_set = _without(test_set, task.train)
    tuner = cast(Gft, TunerSpec("gft", settings.tune, model, graph, source.level, device, seed).tuner)
    classifier = tuner.load_classifier(tuner.fit([task])[0].tensors)

    def vectors(items: torch.Tensor) -> torch.Tensor:
        return torch.cat([classifier.vectors(batch) for batch in fixed_batches(tuner.context, items)])

    queries = vectors(test_set.items)
    outputs = []
    for episode in episodes:
        support = classifier.codes(vectors(episode.train.items))
        prototypes = class_prototypes(support, episode.train.labels.to(device), episode.outputs)
        outputs.append(prototype_logits(queries, prototypes, tuner.config.temperature).mean(2).softmax(1))
    floor = TunerSpec("floor", {}, model, graph, source.level, device, seed)
    columns = {
        "accuracy": [result.scores.get("accuracy") for result in test_set.score(torch.stack(outputs))],
        "floor_accuracy": [scores.get("accuracy") for scores in tune_and_score(floor, episodes, test_set)],
        "majority": [
            scores.get("majority") for scores in test_set.constant_scores([one.train.labels for one in episodes])
        ],
    }
    means = {name: float(np.nanmean(np.array(values, float))) for name, values in columns.items()}
    return {"level": source.level, "ways": source.ways, **means}


def run(settings: Settings, context: ExperimentContext) -> Rows:
    if "pretrain" not in context.outputs:
        raise InputError('experiment: tree-episodes tunes the job\'s model. Add a "pretrain" section.')
    score = partial(_score, settings, context.executor.device, context.seed)
    rows = context.executor.map(score, Model.load(context.outputs["pretrain"]), context.stores.values())
    return [{"store": name, **row} for name, row in zip(context.stores, rows, strict=True)]
