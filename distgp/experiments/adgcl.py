"""AD-GCL's protocols and diagnostics, on labelled collections of graphs."""

from collections.abc import Callable, Iterable
from functools import partial
from itertools import product
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
import torch
from pydantic import AfterValidator, Field, NonNegativeFloat, PositiveInt
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from distgp.errors import InputError
from distgp.experiments.collection import (
    Collection,
    PretrainOptions,
    Protocol,
    Split,
    has_classes,
    kernel_svm,
    linear_svm,
    new_trainer,
    pretrain_spec,
    result_row,
    ridge,
    score,
    train,
)
from distgp.experiments.context import ExperimentContext, Rows, tuner_options
from distgp.log import progress
from distgp.ops.products import pool
from distgp.pretraining.objectives.adgcl import PENALTIES, AdGcl, AdGclBatch
from distgp.pretraining.trainer import Trainer
from distgp.sampling import keys
from distgp.sampling.graph import Graph

#: Returns a collection's splits for a seed.
Splitter = Callable[[Collection, int], list[Split]]
TuneOptions = Annotated[dict[str, Any], AfterValidator(partial(tuner_options, "finetune"))]

#: The variants of `RandomLabels`. infomax contrasts each graph with an unchanged copy of itself.
VARIANTS: dict[str, dict[str, Any]] = {"infomax": {"uniform_drop": 0.0}, "fix": {}}
#: `RandomLabels` tests on the first of this many folds.
FOLDS = 5


class Run(NamedTuple):
    """One pretraining run of the unsupervised protocol."""

    store: str
    seed: int
    #: The name of one setting that `value` overrides. Without one, the encoder stays untrained.
    setting: str | None = None
    value: float = 0.0


class Outcome(NamedTuple):
    #: For each fold at its best epoch: the validation score, where higher is better, and each probe's test score.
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
    """Return an outcome that takes, for each fold, the candidate that validates best."""
    validation = np.stack([outcome.validation for outcome in outcomes])
    best = [outcomes[index] for index in validation.argmax(0)]
    scores = {probe: np.array([one.scores[probe][fold] for fold, one in enumerate(best)]) for probe in best[0].scores}
    return Outcome(validation.max(0), scores, float(np.mean([one.drop_ratio for one in best])))


class Unsupervised(Protocol):
    """AD-GCL's unsupervised protocol: pretrain on all graphs, then probe the embeddings by cross-validation.

    Each fold picks its epoch, and under OPT its λ or ratio, by the linear probe on its own validation part. One choice
    for all folds would be made on labels that are other folds' test labels.
    """

    pretrain: PretrainOptions
    #: The variants to score beside the untrained encoder and the floor. nad-fix also runs fix, listed or not.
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

    def run(self, context: ExperimentContext) -> Rows:
        collections = self.collections(context)
        seeds = self.seed_range(context)
        splits = {store: [data.folds(self.folds, seed) for seed in seeds] for store, data in collections.items()}
        specs = {store: pretrain_spec(self.pretrain, data.graph, context.seed) for store, data in collections.items()}
        done: dict[Run, Outcome] = {}

        def candidates(store: str, variant: str, seed: int) -> list[Run]:
            fix = Run(store, seed, "penalty", specs[store].flat()["penalty"])
            if variant == "nad-fix":
                return [Run(store, seed, "uniform_drop", done[fix].drop_ratio)]
            if variant == "opt":
                return [Run(store, seed, "penalty", penalty) for penalty in self.penalties]
            if variant == "nad-opt":
                return [Run(store, seed, "uniform_drop", ratio) for ratio in self.ratios]
            return [fix] if variant == "fix" else [Run(store, seed)]

        methods = ["floor"] if self.supervised is None else ["supervised", "floor"]
        cases = list(product(collections, methods, seeds))
        controls = dict(zip(cases, context.starmap(partial(self._control, collections), cases), strict=True))
        variants = [*dict.fromkeys(self.variants), "untrained"]
        # Two rounds, because nad-fix drops as many edges as fix turned out to.
        for names in ([name.replace("nad-fix", "fix") for name in variants], variants):
            runs = (one for case in product(collections, names, seeds) for one in candidates(*case))
            if todo := [one for one in dict.fromkeys(runs) if one not in done]:
                outcomes = context.executor.map(self._pretrain_and_probe, collections, todo)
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

    def _pretrain_and_probe(self, collections: dict[str, Collection], run: Run) -> Outcome:
        data = collections[run.store]
        change = {run.setting: run.value} if run.setting else {}
        trainer = new_trainer(self.pretrain | change, data.graph, data.device, run.seed)
        ratios = []

        def embeddings() -> Iterable[np.ndarray]:
            for ratio in train(trainer, self.every) if change else [0.0]:
                ratios.append(ratio)
                yield data.embeddings(trainer)

        outcome = probe_checkpoints(embeddings(), data.labels, data.folds(self.folds, run.seed), self.kernel)
        return outcome._replace(drop_ratio=ratios[-1])

    def _control(self, collections: dict[str, Collection], store: str, method: str, seed: int) -> float:
        data = collections[store]
        options = self.supervised if method == "supervised" else None
        model = pretrain_spec(self.pretrain, data.graph, seed).untrained([data.graph])
        scores = [data.test_scores(model, method, options or {}, split, seed) for split in data.folds(self.folds, seed)]
        return float(np.mean([fold[data.metric] for fold in scores]))


class Transfer(Protocol):
    """AD-GCL's transfer protocol: fine-tune the job's model on other molecules, split by scaffold, and score AUROC."""

    #: Settings of `distgp tune --method finetune`. The untrained encoder gets the same.
    tune: TuneOptions = Field({}, validate_default=True)

    def run(self, context: ExperimentContext) -> Rows:
        return self.compare(context, lambda data, _: [data.scaffold_split()], auroc=True)

    def compare(self, context: ExperimentContext, splitter: Splitter, auroc: bool = False) -> Rows:
        """Score the job's model fine-tuned, the same encoder untrained, and the floor.

        Classes are scored by accuracy, or by AUROC if `auroc` is set.
        """
        model = context.model()
        collections = self.collections(context)
        for data in collections.values():
            model.check(data.graph.store)
        seeds = self.seed_range(context)
        splits = {store: [(one, s) for s in seeds for one in splitter(data, s)] for store, data in collections.items()}
        tuners = {
            "pretrained": ("finetune", self.tune),
            "untrained": ("supervised", self.tune),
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


class SemiSupervised(Transfer):
    """AD-GCL's semi-supervised protocol: fine-tune the job's model on a small share of each fold's labels."""

    folds: int = Field(10, ge=2)
    #: The share of each training part whose labels are used. There are no validation labels on top.
    share: float = Field(0.1, gt=0, lt=1)

    def run(self, context: ExperimentContext) -> Rows:
        def splits(data: Collection, seed: int) -> list[Split]:
            folds = data.folds(self.folds, seed, validation_share=self.share)
            return [Split(fold.validation, fold.validation[:0], fold.test) for fold in folds]

        return self.compare(context, splits)


class DropRatio(Protocol):
    """AD-GCL's first diagnostic: the share of edges that the augmenter ends up dropping, against λ."""

    pretrain: PretrainOptions
    penalties: list[NonNegativeFloat] = Field(default=list(PENALTIES), min_length=1)

    def run(self, context: ExperimentContext) -> Rows:
        seeds = self.seed_range(context)
        rows = []
        for store, graph in self.graphs(context).items():
            final_ratio = partial(self._final_ratio, graph, context.executor.device)
            ratios = context.starmap(final_ratio, product(self.penalties, seeds))
            for penalty in self.penalties:
                rows.append(result_row(store, "fix", "drop_ratio", [next(ratios) for _ in seeds], penalty=penalty))
        return rows

    def _final_ratio(self, graph: Graph, device: str, penalty: float, seed: int) -> float:
        return list(train(new_trainer(self.pretrain | {"penalty": penalty}, graph, device, seed)))[-1]


class SupervisedAdGcl(AdGcl):
    """The encoder descends L plus the cross-entropy of a linear head on the graphs that have a label."""

    labels: Tensor

    def __init__(self, plain: Any, labels: Tensor, classes: int) -> None:
        """Start from the weights of the objective `plain`. `labels` holds, for each node, its graph's class or -1."""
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
    """Return the test accuracy, and the mean contrastive loss over the last tenth of the steps (None if untrained)."""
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


class RandomLabels(Protocol):
    """AD-GCL's second diagnostic: train by contrast with true or with random labels, then probe on the true ones.

    Contrast alone is satisfied by any features that tell graphs apart, so an encoder can reach the same contrastive
    loss while it learns useless labels. Only the training part's labels, true or shuffled, reach the encoder.
    """

    pretrain: PretrainOptions
    variants: list[Literal["infomax", "fix"]] = Field(default=["infomax", "fix"], min_length=1)

    def run(self, context: ExperimentContext) -> Rows:
        collections = self.collections(context)
        for data in collections.values():
            if data.classes is None:
                raise InputError(f'{data.graph.store.location}: its label is a number. Name others under "stores".')
        seeds = self.seed_range(context)
        trials = [(str(variant), labels) for variant in self.variants for labels in ("true", "random")]
        trials += [(control, "none") for control in ("untrained", "floor", "constant answer")]
        cases = [(*trial, seed) for trial in trials for seed in seeds]
        rows = []
        for store, data in collections.items():
            results = context.starmap(partial(_trial, data, self.pretrain), cases)
            for variant, labels in trials:
                accuracies, losses = zip(*(next(results) for _ in seeds), strict=True)
                rows.append(result_row(store, variant, "accuracy", accuracies, labels=labels))
                if variant in VARIANTS:
                    rows[-1]["contrastive_loss"] = float(np.mean(losses))
        return rows
