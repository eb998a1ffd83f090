"""Fine-tune the job's pretrained model on given splits, beside the same encoder untrained and the floor."""

from collections.abc import Callable
from typing import Any

import numpy as np
from pydantic import Field, field_validator

from distgp.errors import InputError
from distgp.experiments._collection import Collection, ProtocolSettings, row
from distgp.experiments._context import ExperimentContext
from distgp.experiments._splits import Split
from distgp.log import progress
from distgp.nn.model import Model
from distgp.tuning.methods.finetune import FineTune

#: Each row's tuning method.
VARIANTS = {"pretrained": "finetune", "untrained": "supervised", "floor": "floor"}


class FineTuningSettings(ProtocolSettings):
    #: Settings of `distgp tune --method finetune`. The untrained encoder gets the same.
    tune: dict[str, Any] = Field(default_factory=dict, validate_default=True)

    @field_validator("tune")
    @classmethod
    def _complete(cls, options: dict[str, Any]) -> dict[str, Any]:
        return FineTune.Config.parse({**FineTune.DEFAULTS, **options}, "experiment.tune").model_dump()


def _scores(shared: tuple[Collection, Model, dict[str, Any]], item: tuple[str, int, Split]) -> dict[str, float]:
    (data, model, options), (method, seed, split) = shared, item
    return data.tuned(method, {} if method == "floor" else options, model, split, seed)


def compare(
    settings: FineTuningSettings,
    context: ExperimentContext,
    splits_of: Callable[[Collection, int], list[Split]],
    auroc: bool = False,
) -> list[dict[str, Any]]:
    """Rows for each store, from `splits_of(collection, seed)`. Classes are scored by accuracy, or by `auroc`."""
    if "pretrain" not in context.outputs:
        raise InputError('experiment: it fine-tunes the job\'s model, so the job needs a "pretrain" section.')
    model, seeds, rows = Model.load(context.outputs["pretrain"]), settings.seed_range(context), []
    collections = settings.collections(context)
    for data in collections.values():
        model.check(data.graph.store)
    splits = {store: [(s, one) for s in seeds for one in splits_of(data, s)] for store, data in collections.items()}
    for store, data in collections.items():
        metric = "auroc" if auroc and data.stored.classes else data.metric
        work, values = [(method, *pair) for method in VARIANTS.values() for pair in splits[store]], []
        with progress(store, len(work)) as update:
            for scores in context.executor.map(_scores, (data, model.adapted(data.graph), settings.tune), work):
                values.append(scores[metric])
                update(len(values))
        values += [0.5 if metric == "auroc" else data.constant(split) for _, split in splits[store]]
        names = [*VARIANTS, "constant answer"]
        means = np.reshape(values, (len(names), len(seeds), -1)).mean(2)
        rows += [row(store, name, metric, per_seed) for name, per_seed in zip(names, means, strict=True)]
    return rows
