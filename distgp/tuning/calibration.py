"""Calibrate any tuner's probabilities, by cross-validation and by the true shares of the positive classes."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from scipy.special import expit, logit
from torch import Tensor

from distgp.config import choices
from distgp.errors import InputError, TaskError
from distgp.formats.manifest import Label
from distgp.formats.prompts import TaskRecord, TaskType
from distgp.log import counted
from distgp.ops.folds import stratified_folds
from distgp.ops.grouping import in_groups, slices_of
from distgp.ops.stacking import weigh_classifiers
from distgp.tables.delimited import Hints
from distgp.tables.reader import read_table
from distgp.tables.table import Table
from distgp.tasks.items import Items
from distgp.tasks.label_columns import is_blank
from distgp.tasks.metrics import CAUTIOUS_ODDS, Evidence, cross_validated, log_odds
from distgp.tasks.source import TaskSource
from distgp.tasks.task import Task, find_label, positive_class
from distgp.tuning.auto.prompt import MIN_SPREAD
from distgp.tuning.base import Prompt, TunerSpec, ValidatedPrompt

#: The slope and the shift that are applied to a tuner's log odds of class 1, or None.
Correction: TypeAlias = tuple[float, float] | None

#: The number of random items whose mean probability is matched to the true share.
SAMPLE = 8192
#: The share of positives that a ranking assumes, or that of twice its labelled ones if larger, up to a half.
RANKING_SHARE = 0.01
#: The number of folds. Each costs a fit, so it is as small as possible.
FOLDS = 2
#: The highest `Tuner.COST` at which cross-validation asks for several tasks' answers in one call.
CHEAP_COST = 1e-4
#: The most labels that those tasks have together.
TOGETHER_LABELS = 256
#: The weight of the slope's prior, which is about that of one label. The prior gives the log odds a spread of 1.
SLOPE_STRENGTH = 1.0
_NEEDS = "A prevalence needs positives alone, or two classes of which one is 1, true or yes"


class Prevalence(NamedTuple):
    """The true share of a task's positive class."""

    #: The positive class, as an index into the classes that a tuner sees.
    positive: int
    share: float


def read_prevalences(given: Any, source: TaskSource, encoding: str | None = None) -> dict[Label, Prevalence]:
    """Return each task's prevalence, from one share for all tasks or from a table. It may add to `source.notes`."""
    if given is None:
        return {}
    if isinstance(given, float):
        positives = (default_positive(source.classes_of(index)) for index in range(len(source.names)))
        found = {name: Prevalence(p, given) for name, p in zip(source.names, positives, strict=True) if p is not None}
        if not found:
            raise InputError(
                f"tune: --prevalence fits no task: {_task_text(source, 0)}. {_NEEDS}. To name another positive class, "
                "give a table with the columns task, label and prevalence."
            )
    else:
        found = _prevalences_of_table(read_table(given, "prevalences", Hints(encoding=encoding)), source)
    if others := [name for name in source.names if name not in found]:
        source.notes.append(f'--prevalence leaves {counted(len(others), "task")} unchanged, such as "{others[0]}".')
    return found


def default_positive(classes: list[Label] | None) -> int | None:
    return 1 if classes and len(classes) == 1 else positive_class(classes)


def _task_text(source: TaskSource, index: int) -> str:
    classes = source.classes_of(index)
    kind = "is a regression" if classes is None else f"has the classes {choices(classes)}"
    return f'task "{source.names[index]}" {kind}'


def _prevalences_of_table(table: Table, source: TaskSource) -> dict[Label, Prevalence]:
    task_column = table.find("task")
    share_column = table.find("prevalence")
    if task_column is None or share_column is None:
        raise InputError(
            f"{table.name}: has the columns {', '.join(table.data.column_names)[:200]}, but needs a header with task "
            "and prevalence."
        )
    table = table.take(np.flatnonzero(~is_blank(table, share_column)))
    shares = table.numbers(share_column)
    table.refuse(~((shares > 0) & (shares < 1)), share_column, "{} is not a share between 0 and 1, such as 0.05 or 5%.")
    label_column = table.find("label")
    labels = table.written(label_column).to_pylist() if label_column else [None] * len(shares)
    index_of = {str(name): index for index, name in enumerate(source.names)}
    found: dict[Label, Prevalence] = {}
    for row, name in enumerate(table.strings(task_column).to_pylist()):
        place = table.place(row)
        if name not in index_of:
            raise InputError(f'{place}: there is no task "{name or ""}". Choose from: {choices(source.names, name)}.')
        index = index_of[name]
        classes = source.classes_of(index) or []
        positive = default_positive(classes)
        if labels[row] is not None and len(classes) == 2:
            positive = find_label(labels[row], classes)
        if positive is None:
            raise InputError(f'{place}: {_task_text(source, index)}. {_NEEDS}, or is named in a column "label".')
        prevalence = Prevalence(positive, float(shares[row]))
        if found.setdefault(source.names[index], prevalence) != prevalence:
            raise InputError(f'{place}: task "{name}" has another prevalence in an earlier row. Keep one of them.')
    return found


@dataclass(frozen=True)
class Calibrator:
    """Corrects tasks' probabilities to the prevalences that the user has `given`, or to a ranking's default."""

    source: TaskSource
    given: Mapping[Label, Prevalence]

    def wanted(self, task: Task) -> Prevalence | None:
        """Return the prevalence that a task's probabilities are corrected to, if any."""
        if task.name in self.given or task.type is not TaskType.RANKING:
            return self.given.get(task.name)
        _, population = self.source.population_of(task.name).sample(task.labelled)
        return Prevalence(1, min(max(RANKING_SHARE, 2 * len(task.labelled) / population), 0.5))

    def positive(self, task: Task) -> int | None:
        wanted = self.wanted(task)
        return wanted.positive if wanted else positive_class(task.classes)

    def share(self, task: Task, prompt: Prompt) -> float | None:
        """Return the share of the positive class that a task's probabilities assume, if it has such a class."""
        if wanted := self.wanted(task):
            return wanted.share
        if (positive := self.positive(task)) is None or not len(task.train.labels):
            return None
        if isinstance(prompt, ValidatedPrompt) and prompt.shares:
            return prompt.shares[positive]
        return float((task.train.labels == positive).double().mean())

    def corrections(
        self, spec: TunerSpec, tasks: Sequence[Task], prompts: Sequence[Prompt], slopes: Sequence[float]
    ) -> list[Correction]:
        """Return for each task the correction that makes its mean probability over its population equal its share.

        A classification of pairs has no known population. Its correction instead replaces the share among its labels by
        the true share, through Bayes' rule.
        """
        corrections: list[Correction] = [None] * len(tasks)
        by_sample: dict[object, dict[int, float]] = {}
        for n, task in enumerate(tasks):
            if (wanted := self.wanted(task)) is None:
                continue
            share = wanted.share if wanted.positive else 1 - wanted.share
            if spec.level == "edge" and task.type is not TaskType.RANKING:
                corrections[n] = (
                    slopes[n],
                    float(logit(share) - slopes[n] * logit(float(task.train.labels.float().mean()))),
                )
            elif task.train.about.is_timed:  # A timed task has a sample of its own, drawn at its labels' times.
                by_sample[task.name,] = {n: share}
            else:
                population = self.source.population_of(task.name)
                by_sample.setdefault((population.name, population.node_type_of(task.labelled)), {})[n] = share
        for shares in by_sample.values():
            first = tasks[next(iter(shares))]
            sample, _ = self.source.population_of(first.name).sample(first.labelled)
            outputs = spec.predict([prompts[n].tensors for n in shares], sample[:SAMPLE])
            for (n, share), scores in zip(shares.items(), log_odds(outputs.float()), strict=True):
                corrections[n] = (slopes[n], _shift_to(share, slopes[n] * scores.double().numpy()))
        return corrections


def _shift_to(share: float, scores: np.ndarray) -> float:
    """Return what must be added to these log odds for their mean probability to be the share."""
    from scipy.optimize import brentq  # Few runs need it, and it is slow to import.

    low, high = logit(share) - scores.max() - 1, logit(share) - scores.min() + 1
    return float(brentq(lambda shift: expit(scores + shift).mean() - share, low, high))


def corrected(outputs: Tensor, corrections: Sequence[Correction]) -> Tensor:
    """Apply each task's correction to [tasks, items, classes] probabilities, in place, and return them."""
    if tasks := [task for task, correction in enumerate(corrections) if correction is not None]:
        slopes, shifts = outputs.new_tensor([corrections[task] for task in tasks]).T[..., None]
        index = torch.tensor(tasks)
        scores = log_odds(outputs[index, :, :2]).mul_(slopes).add_(shifts)
        outputs[index, :, 1] = scores.sigmoid()
        outputs[index, :, 0] = scores.neg_().sigmoid_()
    return outputs


def assumed_shares(tasks: Sequence[TaskRecord], given: Container[Label]) -> list[str]:
    """Return a note on the share of positives that is assumed by the tasks for which the user gave none."""
    shares = [task.prevalence for task in tasks if task.prevalence is not None and task.name not in given]
    if not shares:
        return []
    low, high = (f"{share:.0%}" if share >= 0.01 else f"{share:.2%}" for share in (min(shares), max(shares)))
    extent = low if low == high else f"{low} to {high}"
    return [
        f"The probabilities of {counted(len(shares), 'task')} assume that the positive class has a share of {extent}. "
        "If its true share differs, give that as --prevalence."
    ]


@dataclass(frozen=True)
class Validation:
    """What cross-validation has shown about one task."""

    evidence: Evidence = field(default_factory=Evidence)
    #: For a binary task, the factor on the tuner's log odds that the labels support.
    slope: float = 1.0

    @staticmethod
    def of(prompt: Prompt) -> "Validation":
        """Return what a tuner's own cross-validation found. Its log odds are already shrunk under the usual prior."""
        if not (isinstance(prompt, ValidatedPrompt) and prompt.evidence.information):
            return Validation()
        return Validation(prompt.evidence, prompt.evidence.signal(CAUTIOUS_ODDS) / prompt.evidence.signal())


def cross_validate(spec: TunerSpec, tasks: Sequence[Task]) -> list[Validation]:
    """Cross-validate each task. One that cannot spare a label, or fails without it, gets no evidence."""
    try:
        return _cross_validate(spec, tasks)
    except TaskError:
        return [Validation()] if len(tasks) == 1 else [cross_validate(spec, [task])[0] for task in tasks]


def _cross_validate(spec: TunerSpec, tasks: Sequence[Task]) -> list[Validation]:
    folds = list(map(_folds, tasks))
    outputs = [torch.zeros(len(task.train.labels), task.outputs) for task in tasks]
    # Where answers are cheap, several tasks answer for each other's items too, which saves most of the calls.
    labels = max([1, *(len(task.train.labels) for task in tasks)])
    together = TOGETHER_LABELS // labels if spec.tuner.COST <= CHEAP_COST else 1
    for fold in range(FOLDS):
        held_out = {n: own == fold for n, own in enumerate(folds) if (own == fold).any()}
        parts = [replace(tasks[n], train=tasks[n].train.subset(~is_held)) for n, is_held in held_out.items()]
        prompts = dict(zip(held_out, spec.tuner.fit(parts) if parts else [], strict=True))
        for group in slices_of(list(held_out), together):
            items = [tasks[n].train.about[held_out[n]] for n in group]
            predicted = spec.predict([prompts[n].tensors for n in group], Items.concat(items)).float()
            for row, (n, block) in enumerate(zip(group, predicted.split(list(map(len, items)), 1), strict=True)):
                outputs[n][held_out[n]] = block[row, :, : tasks[n].outputs]
    scored = [
        (task.train.labels[own >= 0], found[own >= 0]) for task, found, own in zip(tasks, outputs, folds, strict=True)
    ]
    return in_groups(scored, lambda pair: (pair[1].shape, pair[0].dtype), _validations)


def _folds(task: Task) -> Tensor:
    """Return each training item's fold, stratified by class. Items of a class that is too small to split get -1."""
    labels = task.train.labels
    classes = torch.zeros(len(labels), dtype=torch.long) if task.classes is None else labels
    order, in_order = stratified_folds(classes, FOLDS)
    folds = in_order[order.argsort()]
    fewest = 2 * FOLDS if task.classes is None else FOLDS
    return folds.where(classes.bincount()[classes] >= fewest, -1)


def _validations(tasks: Sequence[tuple[Tensor, Tensor]]) -> list[Validation]:
    """Validate tasks of one shape, each by its [n] held-out labels and their [n, outputs] out-of-sample answers."""
    labels, outputs = (torch.stack(parts) for parts in zip(*tasks, strict=True))
    if not labels.numel():
        return [Validation()] * len(tasks)
    # A task whose answers are not finite gets equal ones, which show nothing.
    outputs = outputs.where(outputs.isfinite().flatten(1).all(1)[:, None, None], 1)
    if labels.is_floating_point():
        return list(map(Validation, cross_validated(outputs[..., None], labels)))
    evidence = cross_validated(outputs.clamp(min=torch.finfo().tiny).log()[..., None], labels)
    if outputs.shape[2] != 2:
        return list(map(Validation, evidence))
    slopes = zip(evidence, _slopes(log_odds(outputs), labels).tolist(), strict=True)
    return [Validation(own, slope * own.signal(CAUTIOUS_ODDS) if own.information else 1.0) for own, slope in slopes]


def _slopes(scores: Tensor, labels: Tensor) -> Tensor:
    """Return the slopes of logistic regressions on [tasks, n] scores, with the labels' log odds as a second input."""
    spread, mean = torch.std_mean(scores, 1, keepdim=True)
    odds = labels.float().mean(1, keepdim=True).logit(MIN_SPREAD)
    inputs = torch.stack([(scores - mean) / spread.clamp(min=MIN_SPREAD), odds.expand_as(scores)], 2)
    logits = torch.stack([torch.zeros_like(inputs), inputs], 2)
    slopes = weigh_classifiers(logits, labels, torch.ones(len(scores), 2), SLOPE_STRENGTH)[:, :1] / spread
    return slopes.where(spread >= MIN_SPREAD, 1)[:, 0]
