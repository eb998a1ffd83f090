"""The task's own labels, propagated along the edges."""

from dataclasses import dataclass

import torch
from torch import Tensor

from distgp.formats.manifest import Manifest
from distgp.io.tensors import Tensors
from distgp.tasks.items import Items
from distgp.tuning import propagation
from distgp.tuning.auto.view import MAX_FOLDS, AddScores, Expert, Experts, Folds, Influence, Ranker, View
from distgp.tuning.propagation import LabelPropagator, saved_labels, seed_rows

#: This view alone costs each task a pass over the whole graph. It may take so many multiplications for each label:
#: about 2 ms where features say much the same, and 75 ms without them. A large graph gets it only with many labels.
WORK_WITH_FEATURES = 4e6
WORK_WITHOUT_FEATURES = 1.5e8
#: Added to what reaches a node, as a share of the mean over all nodes. Less than this tells nothing.
SMOOTHING = 0.01
#: A ranking leans on this view, so it may take so many multiplications: about 0.3 s. Beyond that, nearby.py steps in.
RANKING_WORK = 6e8


def ranks_whole_graph(manifest: Manifest) -> bool:
    return propagation.work(manifest, MAX_FOLDS + 1) <= RANKING_WORK


@dataclass
class PropagatedLabels(View):
    propagator: LabelPropagator
    has_features: bool

    def fit(self, folds: Folds, unlabelled: Items) -> list[Expert]:
        graph = self.propagator.graph
        columns = (folds.count + 1) * max(folds.outputs, 2)
        work_per_label = WORK_WITH_FEATURES if self.has_features else WORK_WITHOUT_FEATURES
        too_slow = propagation.work(graph.manifest, columns) > work_per_label * len(folds.items)
        if too_slow or graph.nodes * columns > propagation.MAX_VALUES:
            return []
        seeds = folds.used.T[..., None] * seed_rows(folds.labels, folds.outputs)[:, None]
        reached = self.propagator.propagate(folds.items.tensor, seeds.flatten(1)).unflatten(1, seeds.shape[1:])
        means = reached.mean(0)
        saved = saved_labels(folds.items.tensor, folds.labels, folds.outputs)
        self.propagator.keep(saved, reached[:, -1].clone())
        held_out = _scores(reached[folds.items.tensor[: folds.held_out]], means, folds.regression).to(seeds.device)
        pool = _scores(reached[unlabelled.tensor, -1], means[-1], folds.regression).to(seeds.device)
        return [
            Expert("propagated", 1.0, folds.out_of_sample(held_out.transpose(0, 1)), pool, saved | {"means": means[-1]})
        ]

    def rank(self, folds: Folds, candidates: Items) -> list[Ranker]:
        """Personalised PageRank from the positives."""
        if not ranks_whole_graph(self.propagator.graph.manifest):
            return []
        reached = self.propagator.propagate(folds.items.tensor, folds.used.T.float())
        means = reached.mean(0)
        saved = saved_labels(folds.items.tensor, folds.labels, 1)
        self.propagator.keep(saved, reached[:, -1:].clone())
        scores = _scores(reached[folds.with_held_out(candidates).tensor], means, False).T.to(folds.labels.device)
        return [Ranker("propagated", 1.0, scores, saved | {"means": means[-1:]})]

    def bind(self, experts: Experts, outputs: int) -> AddScores:
        """A task has at most one such expert. The tasks are all of values, or none is."""
        parts = [(task, factor, tensors) for task, own in enumerate(experts) for factor, tensors in own]
        results = [self.propagator.result_of(_saved(tensors)) for _, _, tensors in parts]
        means = torch.cat([tensors["means"] for _, _, tensors in parts])
        regression = parts[0][2]["labels"].is_floating_point()
        widths = [1 if regression else len(tensors["means"]) for _, _, tensors in parts]
        rows = [
            task * outputs + column
            for (task, _, _), width in zip(parts, widths, strict=True)
            for column in range(width)
        ]
        index = torch.tensor(rows, device=means.device)
        factors = torch.cat([factor.expand(width) for (_, factor, _), width in zip(parts, widths, strict=True)])

        def add_scores(total: Tensor, items: Items) -> None:
            nodes = items.tensor.to(self.propagator.graph.device)
            reached = torch.cat([result().index_select(0, nodes) for result in results], 1).to(total.device)
            if regression:
                scores = _scores(reached.unflatten(1, (-1, 2)), means.view(-1, 2), True)[..., 0]
            else:
                scores = _scores(reached, means, False)
            total.flatten(0, 1).index_add_(0, index, (factors * scores).T)

        return add_scores

    def influence(self, expert: str, tensors: Tensors, folds: Folds, unlabelled: Items, items: Items) -> Influence:
        device = folds.labels.device
        means = tensors["means"]
        shares = self.propagator.between(items.tensor, folds.items.tensor, len(tensors["items"])).to(device)
        reached = self.propagator.of_prompt(_saved(tensors))[items.tensor].to(device)
        if folds.regression:
            others = reached[:, None] - shares[..., None] * seed_rows(folds.labels, 1)
            change = _scores(reached[:, None], means, True) - _scores(others, means, True)
            return Influence(change[..., 0], torch.ones_like(folds.targets()))
        own = reached[:, folds.labels]
        others = (own - shares).clamp(min=0)
        scores = [_scores(amounts, means[folds.labels], False) for amounts in (own, others)]
        return Influence(scores[0] - scores[1], folds.targets())


def _saved(tensors: Tensors) -> Tensors:
    return {name: tensor for name, tensor in tensors.items() if name != "means"}


def _scores(reached: Tensor, means: Tensor, regression: bool) -> Tensor:
    """The mean of the values that reach a node; or for each class, the log of its amount over its mean in the graph."""
    if regression:
        return reached[..., :1] / (reached[..., 1:] + SMOOTHING * means[..., 1:])
    return torch.log(reached / means + SMOOTHING)
