"""AD-GCL's transfer protocol: fine-tune the job's model on other molecules, split by scaffold and scored by AUROC."""

from collections.abc import Callable
from functools import partial
from typing import Annotated, Any

import numpy as np
from pydantic import AfterValidator, Field

from distgp.errors import InputError
from distgp.experiments.adgcl.collection import Collection, ProtocolSettings, Split, result_row
from distgp.experiments.context import ExperimentContext, Rows, tuner_options
from distgp.log import progress
from distgp.nn.model import Model

#: A collection's splits for a seed.
Splitter = Callable[[Collection, int], list[Split]]
TuneOptions = Annotated[dict[str, Any], AfterValidator(partial(tuner_options, "finetune"))]


class Settings(ProtocolSettings):
    #: Settings of `distgp tune --method finetune`. The untrained encoder gets the same.
    tune: TuneOptions = Field({}, validate_default=True)


def compare(settings: Settings, context: ExperimentContext, splitter: Splitter, auroc: bool = False) -> Rows:
    """The job's model fine-tuned, beside it untrained and the floor. Classes are scored by accuracy, or by `auroc`."""
    if "pretrain" not in context.outputs:
        raise InputError('experiment: it fine-tunes the job\'s model, so the job needs a "pretrain" section.')
    model = Model.load(context.outputs["pretrain"])
    collections = settings.collections(context)
    for data in collections.values():
        model.check(data.graph.store)
    seeds = settings.seed_range(context)
    splits = {store: [(one, s) for s in seeds for one in splitter(data, s)] for store, data in collections.items()}
    tuners = {
        "pretrained": ("finetune", settings.tune),
        "untrained": ("supervised", settings.tune),
        "floor": ("floor", {}),
    }
    rows = []
    for store, data in collections.items():
        metric = "auroc" if auroc and data.classes else data.metric
        cases = [(*tuner, split, seed) for tuner in tuners.values() for split, seed in splits[store]]
        values = []
        with progress(store, len(cases)) as update:
            for scores in context.starmap(partial(data.test_scores, model.adapted(data.graph)), cases):
                values.append(scores[metric])
                update(len(values))
        values += [0.5 if metric == "auroc" else data.constant_score(split) for split, _ in splits[store]]
        names = [*tuners, "constant answer"]
        means = np.reshape(values, (len(names), len(seeds), -1)).mean(2)
        rows += [result_row(store, name, metric, per_seed) for name, per_seed in zip(names, means, strict=True)]
    return rows


def run(settings: Settings, context: ExperimentContext) -> Rows:
    return compare(settings, context, lambda data, _: [data.scaffold_split()], auroc=True)
