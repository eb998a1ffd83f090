"""AD-GCL's unsupervised protocol: pretrain on all graphs, then probe the embeddings by cross-validation.

Each fold picks its epoch, and under OPT its λ or ratio, by the linear probe on its own validation part. One choice for
all folds would be made on labels that are other folds' test labels.
"""

from collections.abc import Iterable
from functools import partial
from itertools import product
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
from pydantic import Field, NonNegativeFloat, PositiveInt

from distgp.experiments.adgcl.collection import Collection, ProtocolSettings, Split, has_classes, result_row, score
from distgp.experiments.adgcl.probes import kernel_svm, linear_svm, ridge
from distgp.experiments.adgcl.training import PretrainOptions, new_trainer, pretrain_spec, train
from distgp.experiments.context import ExperimentContext, Rows
from distgp.log import progress
from distgp.pretraining.objectives.adgcl import PENALTIES


class Settings(ProtocolSettings):
    pretrain: PretrainOptions
    #: Scored beside the untrained encoder and the floor. nad-fix needs a run of fix, whether or not that is listed.
    variants: list[Literal["fix", "opt", "nad-fix", "nad-opt"]] = Field(default=["fix", "nad-fix"])
    penalties: list[NonNegativeFloat] = Field(default=list(PENALTIES), min_length=1)
    ratios: list[Annotated[float, Field(ge=0, lt=1)]] = Field(default=[n / 10 for n in range(1, 10)], min_length=1)
    folds: int = Field(10, ge=2)
    #: Epochs between checks of the validation score.
    every: PositiveInt = 5
    #: Whether to fit a kernel SVM too, at the epochs that the linear one picked.
    kernel: bool = True
    #: If set, the same encoder is also trained on each fold's labels alone, with these settings of that tuning method.
    supervised: dict[str, Any] | None = None


class Run(NamedTuple):
    store: str
    seed: int
    #: One setting laid over `pretrain`. Without one, the encoder stays untrained.
    setting: str | None = None
    value: float = 0.0


class Outcome(NamedTuple):
    #: Per fold, at its best epoch: the validation score (higher is better), and each probe's test score.
    validation: np.ndarray
    scores: dict[str, np.ndarray]
    drop_ratio: float = 0.0


def probe_checkpoints(embeddings: Iterable[np.ndarray], y: np.ndarray, splits: list[Split], kernel: bool) -> Outcome:
    """Score each split at the embeddings that validate best, and the latest of equally good ones."""
    name, probe, sign = ("linear SVM", linear_svm, 1) if has_classes(y) else ("ridge", ridge, -1)
    best = np.full(len(splits), -np.inf)
    scores = {name: np.zeros(len(splits))}
    chosen = {}
    for x in embeddings:
        for fold, split in enumerate(splits):
            y_pred = probe(x, split.train, y[split.train])
            validation = sign * score(y_pred[split.validation], y[split.validation])
            if validation >= best[fold]:
                best[fold] = validation
                scores[name][fold] = score(y_pred[split.test], y[split.test])
                chosen[fold] = x
    if kernel and has_classes(y):
        scores["kernel SVM"] = np.zeros(len(splits))
        for fold, split in enumerate(splits):
            y_pred = kernel_svm(chosen[fold], split.train, y[split.train])
            scores["kernel SVM"][fold] = score(y_pred[split.test], y[split.test])
    return Outcome(best, scores)


def best_of(outcomes: list[Outcome]) -> Outcome:
    """For each fold, the candidate that validates best."""
    validation = np.stack([outcome.validation for outcome in outcomes])
    best = [outcomes[index] for index in validation.argmax(0)]
    scores = {probe: np.array([one.scores[probe][fold] for fold, one in enumerate(best)]) for probe in best[0].scores}
    return Outcome(validation.max(0), scores, float(np.mean([one.drop_ratio for one in best])))


def _pretrain_and_probe(settings: Settings, collections: dict[str, Collection], run: Run) -> Outcome:
    data = collections[run.store]
    change = {run.setting: run.value} if run.setting else {}
    trainer = new_trainer(settings.pretrain | change, data.graph, data.device, run.seed)
    ratios = []

    def embeddings() -> Iterable[np.ndarray]:
        for ratio in train(trainer, settings.every) if change else [0.0]:
            ratios.append(ratio)
            yield data.embeddings(trainer)

    outcome = probe_checkpoints(embeddings(), data.labels, data.folds(settings.folds, run.seed), settings.kernel)
    return outcome._replace(drop_ratio=ratios[-1])


def _control(settings: Settings, collections: dict[str, Collection], store: str, method: str, seed: int) -> float:
    data = collections[store]
    options = settings.supervised if method == "supervised" else None
    model = pretrain_spec(settings.pretrain, data.graph, seed).untrained([data.graph])
    scores = [data.test_scores(model, method, options or {}, split, seed) for split in data.folds(settings.folds, seed)]
    return float(np.mean([fold[data.metric] for fold in scores]))


def run(settings: Settings, context: ExperimentContext) -> Rows:
    collections = settings.collections(context)
    seeds = settings.seed_range(context)
    splits = {store: [data.folds(settings.folds, seed) for seed in seeds] for store, data in collections.items()}
    specs = {store: pretrain_spec(settings.pretrain, data.graph, context.seed) for store, data in collections.items()}
    done: dict[Run, Outcome] = {}

    def candidates(store: str, variant: str, seed: int) -> list[Run]:
        fix = Run(store, seed, "penalty", specs[store].flat()["penalty"])
        if variant == "nad-fix":
            return [Run(store, seed, "uniform_drop", done[fix].drop_ratio)]
        if variant == "opt":
            return [Run(store, seed, "penalty", penalty) for penalty in settings.penalties]
        if variant == "nad-opt":
            return [Run(store, seed, "uniform_drop", ratio) for ratio in settings.ratios]
        return [fix] if variant == "fix" else [Run(store, seed)]

    methods = ["floor"] if settings.supervised is None else ["supervised", "floor"]
    cases = list(product(collections, methods, seeds))
    controls = dict(zip(cases, context.starmap(partial(_control, settings, collections), cases), strict=True))
    variants = [*dict.fromkeys(settings.variants), "untrained"]
    # Two rounds, because nad-fix drops as many edges as fix turned out to.
    for names in ([name.replace("nad-fix", "fix") for name in variants], variants):
        runs = (one for case in product(collections, names, seeds) for one in candidates(*case))
        if todo := [one for one in dict.fromkeys(runs) if one not in done]:
            outcomes = context.executor.map(partial(_pretrain_and_probe, settings), collections, todo)
            with progress("runs", len(todo)) as update:
                for number, outcome in enumerate(outcomes):
                    done[todo[number]] = outcome
                    update(number + 1)

    rows = []
    for store, data in collections.items():
        row = partial(result_row, store)
        for variant in variants:
            best = [best_of([done[one] for one in candidates(store, variant, seed)]) for seed in seeds]
            for probe in best[0].scores:
                rows.append(row(variant, data.metric, [one.scores[probe].mean() for one in best], probe=probe))
                if variant != "untrained":
                    rows[-1]["drop_ratio"] = float(np.mean([one.drop_ratio for one in best]))
        rows += [row(name, data.metric, [controls[store, name, s] for s in seeds], probe="") for name in methods]
        constant = [float(np.mean([data.constant_score(split) for split in folds])) for folds in splits[store]]
        rows.append(row("constant answer", data.metric, constant, probe=""))
    return rows
