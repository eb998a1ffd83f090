"""A view of vectors, and its linear experts: class prototypes, ridge regression and a discriminant."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from distgp.io.tensors import Tensors
from distgp.nn.features import unit
from distgp.ops.products import linear
from distgp.ops.ridge import gram_matrix, ridge_likeness, solve
from distgp.representation.statistics import Projection, Rows
from distgp.tasks.items import Items
from distgp.tuning.auto.discriminant import discriminant, discriminant_influence
from distgp.tuning.auto.view import MAX_SCORES, AddScores, Expert, Experts, Folds, Influence, Pool, Ranker, View

PROTOTYPES = "prototypes"
#: The ridge penalty for vectors of length 1. It matches a Gaussian process in which half of a label's variance is
#: noise.
PENALTY = 1.0
#: Measured values are less noisy than classes, so a regression also gets an expert with this penalty.
LIGHT_PENALTY = 0.03
#: Ridge regression's share of the prior. The prototypes have the rest.
RIDGE_SHARE = 0.35
#: In a binary task with at most this many labels, the discriminant takes this share from the other two experts.
DISCRIMINANT_LABELS = 512
DISCRIMINANT_SHARE = 0.5
#: The penalty on the covariance that whitens the positives' mean. It is divided by the number of positives.
WHITENING_PENALTY = 0.5
#: The most labelled items whose vectors are held at once.
BLOCK = 8192
#: A lower bound that avoids dividing by zero for a class to which no unlabelled item belongs.
MIN_MEMBERS = 1e-3


@dataclass(frozen=True)
class _Background:
    """The items that positives are ranked against. Most tasks of a run have the same ones."""

    items: Items
    inputs: Tensor
    mean: Tensor
    covariance: Tensor

    @staticmethod
    def of(items: Items, inputs: Tensor) -> "_Background":
        mean = inputs.mean(0)
        return _Background(items, inputs, mean, gram_matrix(inputs - mean) / len(inputs))


@dataclass
class LinearView(View):
    """A view whose experts are linear in some vectors of the items."""

    #: Returns the [items, width] vectors, which are centred on the store and have a length of about 1.
    vectors: Rows
    #: Whether a class tends to be one cluster of the vectors. If not, as for assays, prototypes only mislead.
    clustered: bool = True
    #: Whether it fits a discriminant. That pays where one class is rare, and the vectors have many directions.
    discriminates: bool = True
    #: The joint projection that the vectors are restored from, if any.
    projection: Projection | None = None
    #: The unlabelled items of the latest tasks, and the candidates of the latest ranking, with their vectors.
    _pool: Pool | None = field(default=None, repr=False)
    _background: _Background | None = field(default=None, repr=False)

    def _inputs(self, items: Items) -> Tensor:
        """Return the items' vectors, with a last column of ones for the intercept."""
        return pad(self.vectors(items), (0, 1), value=1.0)

    def pool(self, unlabelled: Items) -> Pool:
        if self._pool is None or not self._pool.items.same_as(unlabelled):
            self._pool = Pool(unlabelled, self._inputs(unlabelled))
        return self._pool

    def fit(self, folds: Folds, unlabelled: Items) -> list[Expert]:
        moments = _Moments(folds, self._inputs)
        pool = self.pool(unlabelled)

        def expert(name: str, share: float, weight: Tensor) -> Expert:
            scores = (weight.mT.flatten(-3, -2) @ moments.held_out.mT).unflatten(-2, (-1, folds.outputs))
            last = weight[..., -1, :, :]
            return Expert(name, share, folds.out_of_sample(scores.mT), pool.scores(last), {"weight": last}, pool=pool)

        if folds.regression:
            return [expert("ridge", 0.5, moments.ridge(PENALTY)), expert("light", 0.5, moments.ridge(LIGHT_PENALTY))]
        experts = [expert("ridge", RIDGE_SHARE if self.clustered else 1.0, moments.ridge(PENALTY))]
        if self.clustered:
            experts.append(expert(PROTOTYPES, 1 - RIDGE_SHARE, _directions(moments.sums)))
        if self.discriminates and folds.outputs == 2 and folds.size <= DISCRIMINANT_LABELS:
            experts = [replace(one, share=one.share * (1 - DISCRIMINANT_SHARE)) for one in experts]
            weight = discriminant(pool, folds, moments.first[..., :-1])
            experts.append(expert("discriminant", DISCRIMINANT_SHARE, weight))
        return experts

    def rank(self, folds: Folds, candidates: Items) -> list[Ranker]:
        """Return two rankers: the positives' mean, and that mean whitened to discount directions of high variance."""
        if self._background is None or not self._background.items.same_as(candidates):
            self._background = _Background.of(candidates, self._inputs(candidates))
        background = self._background
        moments = _Moments(folds, self._inputs)
        # The positives count towards the centre too. Otherwise held-out ones would outscore the candidates by chance.
        centre = (len(candidates) * background.mean + moments.sums[-1, :, 0]) / (len(candidates) + len(folds.items))
        means = moments.sums[..., 0] / folds.used.sum(1, keepdim=True) - centre
        whitened = solve(background.covariance, means.T, WHITENING_PENALTY / len(folds.items)).T
        rows = torch.cat([moments.held_out, background.inputs])
        return [
            Ranker(name, 0.5, weight @ rows.T, {"weight": weight[-1, :, None]})
            for name, weight in (("mean", means), ("whitened", whitened))
        ]

    def bind(self, experts: Experts, outputs: int) -> AddScores:
        return _linear_scores(summed_weights(experts, outputs), self.vectors)

    def influence(self, expert: str, tensors: Tensors, folds: Folds, unlabelled: Items, items: Items) -> Influence:
        """Return the influence of each label. It is exact for ridge regression and for unrefined prototypes."""
        labelled = self._inputs(folds.items)
        asked = self._inputs(items)
        targets = folds.targets() if folds.regression else folds.targets() - 1 / folds.outputs
        if expert in ("ridge", "light"):
            likeness = ridge_likeness(labelled, asked, PENALTY if expert == "ridge" else LIGHT_PENALTY)
            return Influence(likeness, targets - labelled @ tensors["weight"])
        labelled = labelled[:, :-1]
        asked = asked[:, :-1]
        if expert == PROTOTYPES:
            sums = (folds.targets().T @ labelled)[folds.labels]
            return Influence(asked @ (unit(sums) - unit(sums - labelled)).T, folds.targets())
        if expert == "discriminant":
            return discriminant_influence(self.pool(unlabelled), folds, labelled, asked)
        count = len(labelled)
        shifts = (labelled - (labelled.sum(0) - labelled) / max(count - 1, 1)).T / count
        if expert == "whitened":
            covariance = _Background.of(unlabelled, self.vectors(unlabelled)).covariance
            shifts = solve(covariance, shifts, WHITENING_PENALTY / count)
        return Influence(asked @ shifts, folds.targets())


def bind_jointly(views: Sequence[tuple[LinearView, Experts]], outputs: int) -> AddScores:
    """Return a function that adds the scores of several views of one joint projection, by a single product."""
    projections = [view.projection for view, _ in views if view.projection]
    weights = [summed_weights(experts, outputs) for _, experts in views]
    factors = torch.cat([own[..., :-1] for own in weights], 2)
    restore = torch.cat([projection.restore for projection in projections], 1)
    folded = linear(factors.flatten(0, 1), restore).unflatten(0, factors.shape[:2])
    intercepts = torch.stack([own[..., -1:] for own in weights]).sum(0)
    return _linear_scores(torch.cat([folded, intercepts], 2), projections[0].rows)


def _linear_scores(weights: Tensor, vectors: Rows) -> AddScores:
    """Return a function that adds the scores that [tasks, outputs, width + 1] weights give to the items' vectors."""
    is_binary = weights.shape[1] == 2  # Only the difference of two logits matters, which takes half of the products.
    weights = weights[:, 1] - weights[:, 0] if is_binary else weights.flatten(0, 1)
    factors, intercepts = weights[:, :-1].contiguous(), weights[:, -1:]

    def add_scores(total: Tensor, items: Items) -> None:
        scores = total[:, 1] if is_binary else total.flatten(0, 1)
        scores.add_(linear(factors, vectors(items))).add_(intercepts)

    return add_scores


def summed_weights(experts: Experts, outputs: int) -> Tensor:
    """Return the [tasks, outputs, width + 1] weights of each task's linear experts, summed into one."""
    alike: dict[torch.Size, list[tuple[int, Tensor, Tensor]]] = defaultdict(list)
    for task, own in enumerate(experts):
        for factor, tensors in own:
            alike[tensors["weight"].shape].append((task, factor, tensors["weight"]))
    example = next(iter(alike.values()))[0][2]
    total = example.new_zeros(len(experts), outputs, len(example))
    for (_, width), parts in alike.items():
        tasks, factors, weights = zip(*parts, strict=True)
        scaled = torch.stack(weights).mT * torch.stack(factors)[:, None, None]
        total[:, :width].index_add_(0, torch.tensor(tasks, device=total.device), scaled)
    return total


def _directions(sums: Tensor) -> Tensor:
    """Turn [..., width + 1, classes] class sums into prototypes of length 1 with no intercept."""
    return pad(unit(sums[..., :-1, :].mT).mT, (0, 0, 0, 1))


def pulled(prototypes: Expert, members: Tensor, pull: Tensor) -> Expert:
    """Return a batch's prototypes, moved towards the means of their soft members among the unlabelled items.

    Args:
        prototypes: The expert, as the labels alone have fitted it.
        members: The [tasks, classes, unlabelled] soft labels.
        pull: The [tasks, classes] share that each prototype takes from its members.
    """
    pool = prototypes.pool
    assert pool
    sums = linear(members.flatten(0, 1), pool.inputs.T).unflatten(0, pull.shape)
    means = sums / sums[..., -1:].clamp(min=MIN_MEMBERS)
    weight = _directions(prototypes.tensors["weight"].mT.lerp(means, pull[..., None]).mT)
    return replace(prototypes, unlabelled=pool.scores(weight), tensors={"weight": weight})


class _Moments:
    """The products of a task's inputs X and targets Y that all its fits need. Their size is bounded."""

    def __init__(self, folds: Folds, inputs: Rows) -> None:
        self.folds = folds
        size = max(folds.held_out, min(BLOCK, MAX_SCORES // folds.outputs), 1)
        #: The first block of X.
        self.first = first = folds.rows(inputs, slice(size))
        self.held_out = first[..., : folds.held_out, :]
        #: All of X, if its rows are fewer than its columns. Ridge regression is then cheaper in its dual form.
        self.all = first if folds.size <= min(size, first.shape[-1]) else None
        #: Each fit's XᵀY, as [fits, width + 1, outputs]. Without `all`, `gram` likewise holds each fit's XᵀX.
        self.sums = (folds.members(slice(size)).flatten(-3, -2) @ first).unflatten(-2, (-1, folds.outputs)).mT
        if self.all is not None:
            return
        always_used = gram_matrix(first[..., folds.held_out :, :])
        for block in (slice(start, start + size) for start in range(size, folds.size, size)):
            rows = folds.rows(inputs, block)
            self.sums += (folds.targets(block).mT @ rows).mT[..., None, :, :]
            always_used += gram_matrix(rows)
        of_folds = [gram_matrix(self.held_out[..., folds.fold == fold, :]) for fold in range(folds.count)]
        gram = sum(of_folds, always_used)
        self.gram = torch.stack([*(gram - left_out for left_out in of_folds), gram], -3)

    def ridge(self, penalty: float) -> Tensor:
        """Return the [fits, width + 1, outputs] ridge weights. The targets of classes are centred one-hot rows."""
        folds = self.folds
        if self.all is None:
            sums = self.sums if folds.regression else self.sums - self.sums.mean(-1, keepdim=True)
            return solve(self.gram, sums, penalty)
        targets = folds.targets() if folds.regression else folds.targets() - 1 / folds.outputs
        kernels = gram_matrix(self.all.mT)[..., None, :, :] * (folds.used[:, :, None] & folds.used[:, None])
        factors = solve(kernels, folds.used[..., None] * targets[..., None, :, :], penalty)
        return (factors.mT.flatten(-3, -2) @ self.all).unflatten(-2, (-1, folds.outputs)).mT
