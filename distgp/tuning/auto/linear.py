"""A view of vectors, and its linear experts: class prototypes, ridge regression and a discriminant."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial, reduce

import torch
from torch import Tensor
from torch.nn.functional import pad

from distgp.io.tensors import Tensors
from distgp.nn.features import unit
from distgp.ops.products import linear
from distgp.ops.ridge import gram_matrix, ridge_likeness, solve
from distgp.representation.statistics import Projection, Rows
from distgp.tasks.items import Items
from distgp.tuning.auto.view import MAX_SCORES, AddScores, Expert, Experts, Folds, Influence, Ranker, View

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
#: The class shares π over which the discriminant averages.
SHARES = (0.03, 0.15, 0.3, 0.5, 0.7, 0.85, 0.97)
#: The factor that turns an estimate's squared length, in standard deviations of noise, into a log likelihood.
EVIDENCE = 0.5
#: The log prior, relative to each π, that the labels come from one corner of the store, so that no π fits.
CORNER_PRIOR = -1.0
#: A lower bound that avoids dividing by zero in a view where all items are equal.
MIN_NOISE = 1e-12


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
    #: The unlabelled items of the last task, and their inputs. Most tasks of a run have the same ones.
    _unlabelled: tuple[Items, Tensor] | None = field(default=None, repr=False)
    _discriminant: "Discriminant | None" = field(default=None, repr=False)
    _background: _Background | None = field(default=None, repr=False)

    def _inputs(self, items: Items) -> Tensor:
        """Return the items' vectors, with a last column of ones for the intercept."""
        return pad(self.vectors(items), (0, 1), value=1.0)

    def fit(self, folds: Folds, unlabelled: Items) -> list[Expert]:
        if self._unlabelled is None or not self._unlabelled[0].same_as(unlabelled):
            self._unlabelled = unlabelled, self._inputs(unlabelled).T.contiguous().T
            self._discriminant = None
        moments = _Moments(folds, self._inputs)
        pool = self._unlabelled[1]

        def expert(name: str, share: float, weight: Tensor) -> Expert:
            scores = folds.out_of_sample((weight.mT @ moments.held_out.T).mT)
            return Expert(name, share, scores, _product(pool, weight[-1]), {"weight": weight[-1]})

        if folds.regression:
            return [expert("ridge", 0.5, moments.ridge(PENALTY)), expert("light", 0.5, moments.ridge(LIGHT_PENALTY))]
        experts = [expert("ridge", RIDGE_SHARE if self.clustered else 1.0, moments.ridge(PENALTY))]
        if self.clustered:
            prototypes = expert("prototypes", 1 - RIDGE_SHARE, _directions(moments.sums))
            experts.append(replace(prototypes, refit=partial(_pulled, prototypes, pool)))
        if self.discriminates and folds.outputs == 2 and len(folds.items) <= DISCRIMINANT_LABELS:
            self._discriminant = self._discriminant or Discriminant.of(pool[:, :-1])
            weight = self._discriminant.fit(folds, moments.first[:, :-1])
            experts = [replace(one, share=one.share * (1 - DISCRIMINANT_SHARE)) for one in experts]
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
        if expert == "prototypes":
            sums = (folds.targets().T @ labelled)[folds.labels]
            return Influence(asked @ (unit(sums) - unit(sums - labelled)).T, folds.targets())
        if expert == "discriminant":
            self._discriminant = self._discriminant or Discriminant.of(self.vectors(unlabelled))
            return self._discriminant.influence(folds, labelled, asked)
        count = len(labelled)
        shifts = (labelled - (labelled.sum(0) - labelled) / max(count - 1, 1)).T / count
        if expert == "whitened":
            covariance = _Background.of(unlabelled, self.vectors(unlabelled)).covariance
            shifts = solve(covariance, shifts, WHITENING_PENALTY / count)
        return Influence(asked @ shifts, folds.targets())


def bind_jointly(views: Sequence[tuple[LinearView, Experts]], outputs: int) -> AddScores:
    """Return a function that adds the scores of several views of one joint projection, by a single product."""
    folded = []
    for view, experts in views:
        assert view.projection is not None
        rows, restore = view.projection
        weights = summed_weights(experts, outputs)
        folded.append(torch.cat([weights[..., :-1] @ restore.T, weights[..., -1:]], 2))
    return _linear_scores(reduce(torch.add, folded), rows)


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
    example = next(tensors["weight"] for own in experts for _, tensors in own)
    weights = example.new_zeros(len(experts), outputs, len(example))
    for of_task, own in zip(weights, experts, strict=True):
        for factor, tensors in own:
            of_task[: tensors["weight"].shape[1]] += factor * tensors["weight"].T
    return weights


def _product(tall: Tensor, narrow: Tensor) -> Tensor:
    """Return tall @ narrow in column-major order, which is several times faster when there are few columns."""
    return (narrow.T.contiguous() @ tall.T).T


def _directions(sums: Tensor) -> Tensor:
    """Turn [..., width + 1, classes] class sums into prototypes of length 1 with no intercept."""
    return pad(unit(sums[..., :-1, :].mT).mT, (0, 0, 0, 1))


def _pulled(prototypes: Expert, pool: Tensor, members: Tensor, pull: Tensor) -> Expert:
    """Return the prototypes, moved towards the mean of their soft members by the [classes] shares `pull`."""
    means = _product(pool.T, members) / members.sum(0).clamp(min=MIN_MEMBERS)
    weight = _directions(prototypes.tensors["weight"].lerp(means, pull))
    return replace(prototypes, unlabelled=_product(pool, weight), tensors={"weight": weight})


class _Moments:
    """The products of a task's inputs X and targets Y that all its fits need. Their size is bounded."""

    def __init__(self, folds: Folds, inputs: Rows) -> None:
        self.folds = folds
        size = max(folds.held_out, min(BLOCK, MAX_SCORES // folds.outputs), 1)
        #: The first block of X.
        self.first = first = inputs(folds.items[:size])
        self.held_out = first[: folds.held_out]
        #: All of X, if its rows are fewer than its columns. Ridge regression is then cheaper in its dual form.
        self.all = first if len(folds.items) <= min(size, first.shape[1]) else None
        #: Each fit's XᵀY, as [fits, width + 1, outputs]. Without `all`, `gram` likewise holds each fit's XᵀX.
        self.sums = ((folds.used[:, None, :size] * folds.targets(slice(size)).T) @ first).mT
        if self.all is not None:
            return
        always_used = gram_matrix(first[folds.held_out :])
        for start in range(size, len(folds.items), size):
            rows = inputs(folds.items[start : start + size])
            self.sums += _product(rows.T, folds.targets(slice(start, start + size)))
            always_used += gram_matrix(rows)
        of_folds = [gram_matrix(self.held_out[folds.fold == fold]) for fold in range(folds.count)]
        gram = sum(of_folds, always_used)
        self.gram = torch.stack([*(gram - left_out for left_out in of_folds), gram])

    def ridge(self, penalty: float) -> Tensor:
        """Return the [fits, width + 1, outputs] ridge weights. The targets of classes are centred one-hot rows."""
        folds = self.folds
        if self.all is None:
            sums = self.sums if folds.regression else self.sums - self.sums.mean(2, keepdim=True)
            return solve(self.gram, sums, penalty)
        targets = folds.targets() if folds.regression else folds.targets() - 1 / folds.outputs
        kernel = gram_matrix(self.all.T) * (folds.used[:, :, None] & folds.used[:, None])  # One product for all folds.
        return self.all.T @ solve(kernel, folds.used[..., None] * targets, penalty)


@dataclass(frozen=True)
class Discriminant:
    """A linear discriminant for two classes, which estimates from unlabelled items what few labels cannot show.

    It uses the store's covariance. The vectors are centred on the store, so if a share π of it is in class 1, the
    classes' means are −π δ and (1 − π) δ. Labels of the commoner class then say little of δ, and its best estimate is

        δ ∝ (1 − π) · S₁ − π · S₀,      with S the sum of a class's labelled vectors.

    π is unknown, so δ is averaged over several values, each by how far its estimate stands out from noise.
    """

    #: The eigenvalues and eigenvectors of the store's covariance.
    variances: Tensor
    directions: Tensor

    @staticmethod
    def of(unlabelled: Tensor) -> "Discriminant":
        variances, directions = torch.linalg.eigh(unlabelled.T @ unlabelled / len(unlabelled))
        return Discriminant(variances.clamp(min=0), directions)

    def _moments(self, folds: Folds, vectors: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
        """Return the whitening factors, and each fit's class sizes, whitened class sums, their products and factors."""
        whiten = (len(vectors) * self.variances + PENALTY).rsqrt()
        z = vectors @ self.directions * whiten
        members = folds.used[:, None] * folds.targets().T  # [fits, 2, labels]
        sizes = members.sum(2)
        sums = members @ z
        # The products are [fits, 2, 2]. An item's product with itself says nothing of its class, so it is removed.
        products = sums @ sums.mT - (members @ z.square().sum(1)).diag_embed()
        noise = (self.variances * whiten.square()).norm().clamp(min=MIN_NOISE)
        return whiten, sizes, sums, products, _class_factors(products / noise, sizes)

    def influence(self, folds: Folds, vectors: Tensor, asked: Tensor) -> Influence:
        whiten, *_, factors = self._moments(folds, vectors)
        likeness = (asked @ self.directions * whiten.square()) @ (vectors @ self.directions).T
        line = factors[-1, folds.labels]
        return Influence(likeness, torch.stack([-line, line], 1))

    def fit(self, folds: Folds, vectors: Tensor) -> Tensor:
        """Return the [fits, width + 1, 2] weights for the labelled items' vectors. The last row is the intercept."""
        whiten, sizes, sums, products, factors = self._moments(folds, vectors)
        weight = ((factors[:, None] @ sums)[:, 0] * whiten) @ self.directions.T
        # The boundary between the classes lies at (½ − π) δ, and the factors are in the ratio of −π to 1 − π.
        gap = ((products @ factors[..., None])[..., 0] / sizes).diff().clamp(min=0)
        threshold = gap * factors.sum(1, keepdim=True) / (2 * factors.diff())
        line = torch.cat([weight, -threshold], 1)
        return torch.stack([-line, line], 2)


def _class_factors(products: Tensor, sizes: Tensor) -> Tensor:
    """Return the [fits, 2] factors on the class sums. For labels from a corner, δ is the difference of the means."""
    shares = products.new_tensor(SHARES)
    for_shares = torch.stack([-shares, 1 - shares], 1).expand(len(sizes), -1, -1)
    for_corner = (products.new_tensor([-1, 1]) / sizes)[:, None]
    factors = torch.cat([for_shares, for_corner], 1)
    factors = factors / (factors.square() @ sizes[..., None]).sqrt()  # Give all estimates the same noise.
    evidence = EVIDENCE * ((factors @ products) * factors).sum(2)
    evidence[:, -1] = EVIDENCE * (products.diagonal(0, 1, 2) / sizes).sum(1) + CORNER_PRIOR
    return (evidence.softmax(1)[:, None] @ factors)[:, 0]
