"""AD-GCL's unsupervised protocol: pretrain on all graphs, then probe the embeddings by cross-validation.

Each fold picks its epoch, and under OPT its λ or ratio, by the linear probe on its own validation part. One choice for
all folds would be made on labels that are other folds' test labels.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
from pydantic import Field, NonNegativeFloat, PositiveInt

from distgp.experiments._collection import Collection, Pretraining, ProtocolSettings, adgcl_recipe, row, start, train
from distgp.experiments._context import ExperimentContext
from distgp.experiments._probes import kernel_svm, linear_svm, ridge
from distgp.experiments._splits import Split, has_classes
from distgp.log import progress
from distgp.pretraining.objectives.adgcl import PENALTIES


class Settings(ProtocolSettings):
    pretrain: Pretraining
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
    #: One setting laid over `pretrain`, as (name, value). None leaves the encoder untrained.
    change: tuple[str, float] | None


@dataclass(frozen=True)
class Outcome:
    #: Per fold, at its best epoch: the validation merit (higher is better), and each probe's test score.
    merit: np.ndarray
    scores: dict[str, np.ndarray]
    drop_ratio: float = 0.0


def score(said: np.ndarray, truth: np.ndarray) -> float:
    """Accuracy, or RMSE."""
    return float((said == truth).mean() if has_classes(truth) else np.sqrt(np.square(said - truth).mean()))


def probed(checks: Iterable[np.ndarray], labels: np.ndarray, splits: list[Split], kernel: bool) -> Outcome:
    """Score each split at the embeddings that validate best, and the latest of equally good ones."""
    name, probe, sign = ("linear SVM", linear_svm, 1) if has_classes(labels) else ("ridge", ridge, -1)
    merit, scores, chosen = np.full(len(splits), -np.inf), {name: np.zeros(len(splits))}, {}
    for x in checks:
        for fold, split in enumerate(splits):
            said = probe(x, split.train, labels[split.train])
            if (now := sign * score(said[split.validation], labels[split.validation])) >= merit[fold]:
                merit[fold], scores[name][fold], chosen[fold] = now, score(said[split.test], labels[split.test]), x
    if kernel and has_classes(labels):
        scores["kernel SVM"] = np.array(
            [
                score(kernel_svm(chosen[fold], split.train, labels[split.train])[split.test], labels[split.test])
                for fold, split in enumerate(splits)
            ]
        )
    return Outcome(merit, scores)


def best_of(outcomes: list[Outcome]) -> Outcome:
    """For each fold, the candidate that validates best."""
    merits = np.stack([outcome.merit for outcome in outcomes])
    best = merits.argmax(0)
    scores = {
        probe: np.array([outcomes[choice].scores[probe][fold] for fold, choice in enumerate(best)])
        for probe in outcomes[0].scores
    }
    return Outcome(merits.max(0), scores, float(np.mean([outcomes[choice].drop_ratio for choice in best])))


def _outcome(shared: tuple[Settings, dict[str, Collection]], run: Run) -> Outcome:
    settings, data = shared[0], shared[1][run.store]
    options = settings.pretrain | dict([run.change] if run.change else [])
    trainer, ratios = start(adgcl_recipe(options, data.graph, run.seed), data.graph, data.device), [0.0]

    def checks() -> Iterable[np.ndarray]:
        for ratio in train(trainer, settings.every) if run.change else [0.0]:
            ratios.append(ratio)
            yield data.embeddings(trainer)

    outcome = probed(checks(), data.labels, data.folds(settings.folds, run.seed), settings.kernel)
    return Outcome(outcome.merit, outcome.scores, ratios[-1])


def _control(shared: tuple[Settings, dict[str, Collection]], item: tuple[str, str, int]) -> float:
    (store, method, seed), settings = item, shared[0]
    data, options = shared[1][store], settings.supervised or {} if method == "supervised" else {}
    model = adgcl_recipe(settings.pretrain, data.graph, seed).untrained([data.graph])
    scores = [data.tuned(method, options, model, split, seed) for split in data.folds(settings.folds, seed)]
    return float(np.mean([fold[data.metric] for fold in scores]))


def run(settings: Settings, context: ExperimentContext) -> list[dict[str, Any]]:
    collections, seeds = settings.collections(context), settings.seed_range(context)
    shared, done = (settings, collections), dict[Run, Outcome]()
    splits = {store: [data.folds(settings.folds, seed) for seed in seeds] for store, data in collections.items()}
    fixed = {
        store: ("penalty", adgcl_recipe(settings.pretrain, data.graph, context.seed).flat()["penalty"])
        for store, data in collections.items()
    }

    def candidates(variant: str, store: str, seed: int) -> list[Run]:
        if variant == "nad-fix":
            return [Run(store, seed, ("uniform_drop", done[Run(store, seed, fixed[store])].drop_ratio))]
        changes: dict[str, list[Any]] = {
            "untrained": [None],
            "fix": [fixed[store]],
            "opt": [("penalty", penalty) for penalty in settings.penalties],
            "nad-opt": [("uniform_drop", ratio) for ratio in settings.ratios],
        }
        return [Run(store, seed, change) for change in changes[variant]]

    methods = ["supervised"] * (settings.supervised is not None) + ["floor"]
    wanted = [(store, method, seed) for store in collections for method in methods for seed in seeds]
    controls = dict(zip(wanted, context.executor.map(_control, shared, wanted), strict=True))
    variants = [*dict.fromkeys(settings.variants), "untrained"]
    for wave in ([name.replace("nad-fix", "fix") for name in variants], variants):
        runs = (one for store in collections for name in wave for s in seeds for one in candidates(name, store, s))
        if todo := [one for one in dict.fromkeys(runs) if one not in done]:
            with progress("runs", len(todo)) as update:
                for number, outcome in enumerate(context.executor.map(_outcome, shared, todo)):
                    done[todo[number]] = outcome
                    update(number + 1)

    rows = []
    for store, data in collections.items():
        for variant in variants:
            best = [best_of([done[one] for one in candidates(variant, store, seed)]) for seed in seeds]
            for probe in best[0].scores:
                rows.append(row(store, variant, data.metric, [one.scores[probe].mean() for one in best], probe=probe))
                if variant != "untrained":
                    rows[-1]["drop_ratio"] = float(np.mean([one.drop_ratio for one in best]))
        rows += [row(store, name, data.metric, [controls[store, name, s] for s in seeds], probe="") for name in methods]
        constant = [float(np.mean([data.constant(split) for split in folds])) for folds in splits[store]]
        rows.append(row(store, "constant answer", data.metric, constant, probe=""))
    return rows
