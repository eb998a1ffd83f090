"""What AD-GCL's protocols share: labelled collections, their splits, pretraining in this process, and probes.

A probe standardises its input, searches its penalty and fits, all on the training rows alone.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any

import numpy as np
import torch
from pydantic import AfterValidator, Field, PositiveInt
from sklearn.linear_model import RidgeCV
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.model_selection import GridSearchCV, KFold, StratifiedKFold, train_test_split
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC
from torch import Tensor

from distgp.errors import InputError
from distgp.experiments.context import Experiment, ExperimentContext, check_pretrain, tune_and_score, tuner_options
from distgp.nn.model import Model
from distgp.ops.products import pool
from distgp.pretraining.collectives import World
from distgp.pretraining.spec import PretrainSpec
from distgp.pretraining.trainer import Trainer
from distgp.sampling import keys
from distgp.sampling.graph import Graph
from distgp.tasks.drawn import StoredLabels, stored_labels
from distgp.tasks.items import Items
from distgp.tasks.metrics import TestSet
from distgp.tasks.task import make_task
from distgp.tuning.base import TunerSpec
from distgp.tuning.scores import SHARES

#: The share of a fold's training part that validates.
VALIDATION_SHARE = 0.2
GRAPHS_PER_BATCH = 256

PLACE = "experiment.pretrain"
#: Settings of `distgp pretrain --method adgcl`.
PretrainOptions = Annotated[
    dict[str, Any], AfterValidator(partial(check_pretrain, "adgcl")), Field({"preset": "paper"})
]

#: The values that are searched for the SVMs' C, and for the ridge penalty.
GRID = tuple(10.0**power for power in range(-3, 4))
INNER_FOLDS = 5
#: Newton's method stops after this many steps, or at a step that is only `TOLERANCE` times as long as the weights.
MAX_STEPS = 100
TOLERANCE = 1e-5
#: The line search of Newton's method tries this many step lengths: 1, 1/2, 1/4 and so on.
STEP_LENGTHS = 12


@dataclass(frozen=True)
class Split:
    """Disjoint positions among the labelled graphs."""

    train: np.ndarray
    validation: np.ndarray
    test: np.ndarray


def has_classes(labels: np.ndarray) -> bool:
    return labels.dtype.kind == "i"


def score(y_pred: np.ndarray | np.number, y_true: np.ndarray) -> float:
    """Return the accuracy for classes, or the RMSE for values."""
    return float((y_pred == y_true).mean() if has_classes(y_true) else np.sqrt(np.square(y_pred - y_true).mean()))


def k_folds(labels: np.ndarray, count: int, seed: int, validation_share: float = VALIDATION_SHARE) -> list[Split]:
    """Return `count` stratified splits. Each fold is the test part once, and a share of the rest validates."""
    state = keys.subkey(seed, "folds") % 2**32
    splitter = StratifiedKFold if has_classes(labels) else KFold
    splits = []
    for rest, test in splitter(count, shuffle=True, random_state=state).split(labels, labels):
        strata = labels[rest] if has_classes(labels) else None
        train, validation = train_test_split(rest, test_size=validation_share, stratify=strata, random_state=state)
        splits.append(Split(train, validation, test))
    return splits


def group_split(groups: np.ndarray) -> Split:
    """Return the 80/10/10 scaffold split: whole groups, largest first, go to the first part that has room for them.

    Of equally large groups, the one that begins later in the store goes first.
    """
    _, first, index, sizes = np.unique(groups, return_index=True, return_inverse=True, return_counts=True)
    part = np.full(len(sizes), 2)
    taken = [0, 0]
    for group in np.lexsort((first, sizes))[::-1]:
        for candidate, tenths in enumerate((8, 9)):
            if 10 * (sum(taken[: candidate + 1]) + sizes[group]) <= tenths * len(groups):
                part[group] = candidate
                taken[candidate] += sizes[group]
                break
    return Split(*(np.flatnonzero(part[index] == number) for number in range(3)))


@dataclass(frozen=True)
class Collection(StoredLabels):
    """A store's labelled graphs."""

    graph: Graph
    device: str

    @property
    def metric(self) -> str:
        return "accuracy" if has_classes(self.labels) else "rmse"

    def folds(self, count: int, seed: int, validation_share: float = VALIDATION_SHARE) -> list[Split]:
        try:
            return k_folds(self.labels, count, seed, validation_share)
        except ValueError as error:
            raise InputError(
                f"{self.graph.store.location}: too few labelled graphs for these splits ({str(error).rstrip('.')}). "
                "Use fewer folds, or a larger collection."
            ) from None

    def scaffold_split(self) -> Split:
        store = self.graph.store
        if not store.manifest.grouped:
            raise InputError(f"{store.location} has no groups to split by. Shard molecules, whose scaffolds are those.")
        split = group_split(store.table("graphs", ["group"])["group"].to_numpy()[self.items])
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
        """Return the labelled graphs' summed node vectors, from the trainer's present encoder in eval mode."""
        encoder = trainer.objective.encoder.eval()
        items = torch.from_numpy(self.items).to(self.graph.device)
        batches = map(trainer.loader.samplers[0].graphs, items.split(GRAPHS_PER_BATCH))
        vectors = torch.cat([pool(encoder(batch), batch.ptr) for batch in batches])
        encoder.train()
        return vectors.cpu().numpy()

    def test_scores(self, model: Model, method: str, options: Mapping, split: Split, seed: int) -> dict[str, float]:
        """Return the test scores of a tuning method, which is given only the training and validation labels."""
        rows = np.concatenate([split.train, split.validation])
        task = make_task(
            self.name, self.classes, Items("graph", self.items[rows]), self.labels[rows], np.isin(rows, split.train)
        )
        test_set = TestSet(Items("graph", self.items[split.test]), torch.tensor(self.labels[None, split.test]))
        spec = TunerSpec(method, tuner_options(method, options, "tune"), model, self.graph, "graph", self.device, seed)
        return tune_and_score(spec, [task], test_set)[0]

    def constant_score(self, split: Split) -> float:
        """Return the score of always answering the test part's largest class, or the mean training value."""
        y_true = self.labels[split.test]
        return score(np.bincount(y_true).argmax() if has_classes(y_true) else self.labels[split.train].mean(), y_true)


class Protocol(Experiment):
    """An experiment that scores labelled collections over several seeds."""

    #: The names of the stores to score. By default all are scored.
    stores: list[str] | None = None
    #: How many seeds, counting from the job's. Rows hold the mean and the standard deviation over them.
    seeds: PositiveInt = 3

    def graphs(self, context: ExperimentContext) -> dict[str, Graph]:
        return {name: context.graph(name) for name in self.stores or context.stores}

    def collections(self, context: ExperimentContext) -> dict[str, Collection]:
        collections = {}
        for name, graph in self.graphs(context).items():
            if not graph.manifest.labels.get("graph"):
                raise InputError(f'experiment: the store "{name}" has no graph labels. Name others under "stores".')
            labels = stored_labels(graph.store, "graph")
            collections[name] = Collection(**vars(labels), graph=graph, device=context.executor.device)
        return collections

    def seed_range(self, context: ExperimentContext) -> range:
        return range(context.seed, context.seed + self.seeds)


def result_row(store: str, variant: str, metric: str, values: Sequence[float], **more: float | str) -> dict[str, Any]:
    """Return a row with the mean and standard deviation of one value for each seed. Shares are given in per cent."""
    scaled = np.array(values) * (100 if metric in SHARES else 1)
    spread = {"mean": float(scaled.mean()), "std": float(scaled.std())}
    return {"store": store, "variant": variant, **more, "metric": metric, **spread}


def pretrain_spec(options: dict[str, Any], graph: Graph, seed: int) -> PretrainSpec:
    return PretrainSpec.resolve("adgcl", options, seed, [graph], PLACE)


def new_trainer(options: dict[str, Any], graph: Graph, device: str, seed: int) -> Trainer:
    """Return the trainer of an AD-GCL run at step 0."""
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


def standardised(x: np.ndarray, train: np.ndarray) -> np.ndarray:
    x = x.astype(np.float64)
    return StandardScaler().fit(x[train]).transform(x)


def svm_weights(x: Tensor, signs: Tensor, cost: float, w: Tensor) -> Tensor:
    """Return for each row y of the [problems, n] `signs` the w that minimises ½‖w‖² + C Σ_i max(0, 1 − y_i w·x_i)².

    A sign of 0 leaves the item out. This is LinearSVC's problem; Newton's method solves all folds together and starts
    from the previous C's solution `w`, which a search at every checkpoint needs to cost less than the training.
    """
    lengths = 0.5 ** torch.arange(STEP_LENGTHS, dtype=x.dtype)[:, None, None]
    for _ in range(MAX_STEPS):
        slack = signs.abs() - signs * (w @ x.T)
        in_margin = x.T * (slack > 0)[:, None]
        hessian = 2 * cost * in_margin @ x + torch.eye(x.shape[1], dtype=x.dtype)
        step = torch.linalg.solve(hessian, 2 * cost * (signs * slack.relu()) @ x - w)
        if step.norm(dim=1).le(TOLERANCE * w.norm(dim=1) + 1e-12).all():
            break
        losses = (slack - lengths * (signs * (step @ x.T))).relu().square().sum(2)
        w = w + lengths[:, 0][((w + lengths * step).square().sum(2) / 2 + cost * losses).argmin(0)] * step
    return w


def linear_svm(x: np.ndarray, train: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return a class for every row of `x`, from one-against-the-rest SVMs on the `labels` of the rows `train`."""
    if (np.bincount(labels) >= INNER_FOLDS).sum() < 2:
        raise InputError(
            f"experiment: a training part of {len(labels)} graphs is too small for the SVM's search, which needs "
            f"{INNER_FOLDS} of each of two classes. Use more folds, or a larger collection."
        )
    rows = torch.nn.functional.pad(torch.from_numpy(standardised(x, train)), (0, 1), value=1.0)
    classes, index = torch.from_numpy(labels).unique(return_inverse=True)
    held_out = torch.zeros(INNER_FOLDS + 1, len(train), dtype=torch.bool)  # the last fit takes all
    for fold, (_, test) in enumerate(StratifiedKFold(INNER_FOLDS).split(labels, labels)):
        held_out[fold, test] = True
    positives = torch.tensor([1]) if len(classes) == 2 else torch.arange(len(classes))
    signs = (torch.where(index == positives[:, None], 1, -1) * ~held_out[:, None]).flatten(0, 1).double()
    w = rows.new_zeros(len(signs), rows.shape[1])
    predictions = []
    for cost in GRID:
        w = svm_weights(rows[train], signs, cost, w)
        margins = (w @ rows.T).unflatten(0, (len(held_out), len(positives)))
        predictions.append((margins[:, 0] > 0).long() if len(classes) == 2 else margins.argmax(1))
    best = max(predictions, key=lambda y_pred: int(((y_pred[:, train] == index) & held_out).sum()))
    return classes[best[-1]].numpy()


def kernel_svm(x: np.ndarray, train: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return a class for every row of `x`, from an SVM with the kernel exp(−‖a − b‖² / width) on the rows `train`."""
    x = standardised(x, train)
    gram = rbf_kernel(x, x[train])
    search = GridSearchCV(SVC(kernel="precomputed", random_state=0), {"C": GRID}, cv=INNER_FOLDS)
    return search.fit(gram[train], labels).predict(gram)


def ridge(x: np.ndarray, train: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return a value for every row of `x`, by ridge regression. The penalty is chosen by leave-one-out."""
    x = standardised(x, train)
    return RidgeCV(GRID).fit(x[train], labels).predict(x)
