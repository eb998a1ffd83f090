"""Score nodes by how well their texts match the names of a task's classes, without any label.

The first scores are the cosines to each class's sentence, standardised over the task's population. They then serve as
soft labels for that population, on which a ridge regression learns which words really tell the classes apart. All of it
is linear in the texts' vectors, so the result is one matrix of weights.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from distgp.formats.prompts import TaskType
from distgp.ops.standardising import inverse_spread
from distgp.representation.text import Texts
from distgp.tasks.classes import TEMPLATE, sentences
from distgp.tasks.items import Items
from distgp.tasks.task import Examples, Task

#: The most items that scores are standardised and trained on, and the fewest that a population needs for that.
POPULATION = 4096
MIN_POPULATION = 32
#: Classes that exclude each other: the rounds of self-training, the factor on the scores that gives the soft labels,
#: the ridge penalty on the covariance, and the share that the cosines keep in each round's scores.
ROUNDS = 4
SHARPNESS = 4.0
PENALTY = 0.004
KEPT_SHARE = 0.15
#: Least squares weighs a class by its share of the soft labels, which would let large classes swallow small ones. So
#: that share counts only to this power.
SHARE_POWER = 0.75
#: The same settings for the single round of a class that stands alone, as in a ranking.
RANKING_SHARPNESS = 1.5
RANKING_PENALTY = 0.01
RANKING_KEPT_SHARE = 0.4
#: The factor that turns the standardised scores into logits.
CONFIDENCE = 1.25
#: Names that have nothing to do with each other, which show how far any names divide a population by chance.
UNRELATED = "apple river window blue tiger seven cloud paper north metal chair winter bread stone lamp shadow"


@dataclass(frozen=True)
class _Sample:
    """The centred [items, width] vectors of a population, and the eigenvalues and eigenvectors of their covariance."""

    items: Items
    mean: Tensor
    x: Tensor
    variances: Tensor
    directions: Tensor

    @staticmethod
    def of(items: Items, vectors: Tensor) -> "_Sample":
        x = vectors - vectors.mean(0)
        return _Sample(items, vectors.mean(0), x, *torch.linalg.eigh(x.T @ x / len(x)))

    def regressed(self, soft_labels: Tensor, penalty: float) -> Tensor:
        """Return the [width, classes] whitened means of the classes that these [items, classes] soft labels give."""
        means = self.x.T @ soft_labels / soft_labels.sum(0).clamp(min=torch.finfo().tiny)
        return self.directions @ (self.directions.T @ means / (self.variances[:, None] + penalty))

    def scores(self, weight: Tensor) -> Tensor:
        """Return the items' scores under [width + 1, classes] weights, whose last row is the intercept."""
        return self.x @ weight[:-1] + weight[-1]

    def standardised(self, directions: Tensor) -> Tensor:
        """Return the weights that give each of the [width, classes] directions scores with a variance of 1."""
        return pad(directions * inverse_spread((self.x @ directions).square().mean(0).sqrt()), (0, 0, 0, 1))

    def contrasted(self, weight: Tensor) -> Tensor:
        """Return the weights under which an item's scores have a mean of 0, and typically a variance of 1."""
        weight = weight - weight.mean(1, keepdim=True)
        return weight * inverse_spread(self.scores(weight).var(1).mean().sqrt())

    def spread(self, directions: Tensor) -> float:
        """Return how much an item's cosines to these [width, classes] directions typically differ."""
        return float((self.x @ directions).var(1).mean().sqrt())


def _competing(sample: _Sample, directions: Tensor) -> Tensor:
    first = weight = sample.contrasted(sample.standardised(directions))
    for _ in range(ROUNDS):
        soft_labels = (SHARPNESS * sample.scores(weight)).T.softmax(0).T
        learned = pad(sample.regressed(soft_labels, PENALTY), (0, 0, 0, 1), value=1.0)
        learned = sample.contrasted(learned * soft_labels.mean(0) ** SHARE_POWER)
        weight = sample.contrasted(learned.lerp(first, KEPT_SHARE))
    return weight


def _each_alone(sample: _Sample, directions: Tensor) -> Tensor:
    first = sample.standardised(directions)
    soft_labels = (RANKING_SHARPNESS * sample.scores(first)).softmax(0)
    learned = sample.standardised(sample.regressed(soft_labels, RANKING_PENALTY) * directions.any(0))
    return sample.standardised(learned.lerp(first, RANKING_KEPT_SHARE)[:-1])


class Match(NamedTuple):
    """What follows from a task's names alone."""

    #: The [width + 1, outputs] weights that turn `Texts.both` and a one into logits. A ranking has one output.
    weight: Tensor
    #: How sharply the names divide the population, as a multiple of how sharply unrelated words do. It is None unless
    #: several classes all have names.
    distinctness: float | None


class NameMatcher:
    """Matches the texts of a store's nodes with the sentences of any task's classes."""

    def __init__(self, texts: Texts) -> None:
        self.texts = texts
        #: The population of the last task. Most tasks of a run have the same one.
        self._sample: _Sample | None = None

    def _sample_of(self, task: Task) -> _Sample:
        items = task.unlabelled if task.candidates is None else task.candidates
        items = (self.texts.sample if items is None or len(items) < MIN_POPULATION else items)[:POPULATION]
        if self._sample is None or not self._sample.items.same_as(items):
            self._sample = _Sample.of(items, self.texts.both(items))
        return self._sample

    @cached_property
    def _unrelated(self) -> Tensor:
        return self.texts.directions(list(map(TEMPLATE.format, UNRELATED.split()))).T

    def match(self, task: Task) -> Match | None:
        """Match a task's names with its population, or return None if none of its classes is named in words."""
        if not any(named := sentences(task)):
            return None
        sample = self._sample_of(task)
        directions = self.texts.directions(named).T
        if len(named) > 1 and all(named):
            weight = _competing(sample, directions)
            distinctness = sample.spread(directions) / max(sample.spread(self._unrelated), torch.finfo().tiny)
        else:
            weight, distinctness = _each_alone(sample, directions), None
        return Match(CONFIDENCE * torch.cat([weight[:-1], weight[-1:] - sample.mean @ weight[:-1]]), distinctness)

    def completed(self, task: Task, count: int, match: Match | None = None) -> Task:
        """Return the task with up to `count` pseudo-labels for each class that has no label: its surest items."""
        missing = task.classes_without_labels
        if not missing or not (match := match or self.match(task)):
            return task
        items = self._sample_of(task).items
        scores = (self.texts.both(items) @ match.weight[:-1] + match.weight[-1]).cpu()
        scores = scores.expand(-1, 2).clone() if task.type is TaskType.RANKING else scores.log_softmax(1)
        scores[items.isin(task.train.about)] = -torch.inf
        count = max(1, min(count, len(items) // (2 * task.outputs)))
        surest = []
        for label in missing:
            surest.append(scores[:, label].topk(count).indices)
            scores[surest[-1]] = -torch.inf
        about = Items.concat([task.train.about, items[torch.cat(surest)]])
        labels = torch.cat([task.train.labels, torch.tensor(missing).repeat_interleave(count)])
        return replace(task, train=Examples(about, labels))
