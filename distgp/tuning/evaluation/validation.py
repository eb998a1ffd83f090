"""What a task's training labels show of its prompt, out of sample."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from distgp.errors import TaskError
from distgp.sampling import keys
from distgp.tasks.evidence import CAUTIOUS_ODDS, Evidence, cross_validated
from distgp.tasks.metrics import log_odds
from distgp.tasks.task import Examples, Task
from distgp.tuning.base import Prompt, ValidatedPrompt
from distgp.tuning.methods.auto.prompt import MIN_SPREAD
from distgp.tuning.methods.auto.stacking import weigh_classifiers
from distgp.tuning.spec import TunerSpec

#: Each fold costs a fit, so there are as few as can be.
FOLDS = 2
#: The slope's prior gives the log odds a standard deviation of 1, and counts about as much as one label.
SLOPE_STRENGTH = 1.0


@dataclass(frozen=True)
class Validation:
    evidence: Evidence = field(default_factory=Evidence)
    #: For two classes: the factor on the tuner's log odds that the labels bear out.
    slope: float = 1.0

    @staticmethod
    def of(prompt: Prompt) -> "Validation":
        """What the tuner has found by itself. Its log odds are already shrunk by the usual probability of a signal."""
        if not (isinstance(prompt, ValidatedPrompt) and prompt.evidence.information):
            return Validation()
        return Validation(prompt.evidence, prompt.evidence.signal(CAUTIOUS_ODDS) / prompt.evidence.signal())


def cross_validate(spec: TunerSpec, tasks: Sequence[Task]) -> list[Validation]:
    """A task that cannot spare a label, or that the tuner refuses without it, shows nothing."""
    try:
        return _cross_validate(spec, tasks)
    except TaskError:
        return [Validation()] if len(tasks) == 1 else [cross_validate(spec, [task])[0] for task in tasks]


def _cross_validate(spec: TunerSpec, tasks: Sequence[Task]) -> list[Validation]:
    folds = list(map(_folds, tasks))
    outputs = [torch.zeros(len(task.train.labels), task.outputs) for task in tasks]
    for fold in range(FOLDS):
        fitted = [n for n in range(len(tasks)) if (folds[n] == fold).any()]
        parts = [replace(tasks[n], train=tasks[n].train.subset(folds[n] != fold)) for n in fitted]
        for n, prompt in zip(fitted, spec.tuner.fit(parts) if parts else [], strict=True):
            is_held_out = folds[n] == fold
            predicted = spec.predict([prompt.tensors], tasks[n].train.items[is_held_out])
            outputs[n][is_held_out] = predicted[0, :, : tasks[n].outputs].float()
    results = zip(tasks, outputs, folds, strict=True)
    return [_validation(task.train.subset(fold >= 0), found[fold >= 0]) for task, found, fold in results]


def _folds(task: Task) -> Tensor:
    """Each training item's fold, by class; -1 for the only item of a class, and in a regression that is too small."""
    labels = task.train.labels
    classes = torch.zeros(len(labels), dtype=torch.long) if task.classes is None else labels
    order = torch.randperm(len(labels), generator=keys.generator("folds"))
    folds = torch.empty_like(order)
    folds[order[classes[order].argsort(stable=True)]] = torch.arange(len(labels)) % FOLDS
    fewest = 2 * FOLDS if task.classes is None else FOLDS
    return folds.where(classes.bincount()[classes] >= fewest, -1)


def _validation(held_out: Examples, outputs: Tensor) -> Validation:
    labels = held_out.labels
    if not len(labels) or not outputs.isfinite().all():
        return Validation()
    if labels.is_floating_point():
        return Validation(cross_validated(outputs[..., None], labels))
    evidence = cross_validated(outputs.clamp(min=torch.finfo().tiny).log()[..., None], labels)
    if outputs.shape[1] != 2 or not evidence.information:
        return Validation(evidence)
    return Validation(evidence, _slope(log_odds(outputs), labels) * evidence.signal(CAUTIOUS_ODDS))


def _slope(scores: Tensor, labels: Tensor) -> float:
    """Of logistic regression, whose second input is the log odds among the labels."""
    spread, mean = torch.std_mean(scores)
    if spread < MIN_SPREAD:
        return 1.0
    inputs = torch.stack([(scores - mean) / spread, labels.float().mean().logit().expand(len(scores))], 1)
    logits = torch.stack([torch.zeros_like(inputs), inputs], 1)
    return float(weigh_classifiers(logits, labels, torch.ones(2), SLOPE_STRENGTH)[0] / spread)
