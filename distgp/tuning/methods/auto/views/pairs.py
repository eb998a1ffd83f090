"""The views of a pair of nodes: what its ends are, and how alike they are."""

from functools import partial

import torch
from torch import Tensor

from distgp.sampling import keys
from distgp.sampling.sampler import draw_linked
from distgp.tuning.methods.auto.views.base import View
from distgp.tuning.methods.auto.views.linear import LinearView
from distgp.tuning.methods.auto.views.nodes import NodeViews
from distgp.tuning.methods.auto.views.survey import Survey, gaussian
from distgp.tuning.overlap import popularity_and_similarity

#: The prior of how far the ends' neighbours overlap, beside 1 for the other views.
OVERLAP_PRIOR = 0.3
#: The share of that 1 which goes to how alike the ends are.
AFFINITY_SHARE = 0.3
#: Dimensions that are kept of its kernel.
AFFINITY_WIDTH = 48


class PairViews:
    def __init__(self, survey: Survey) -> None:
        self.nodes = NodeViews(survey)
        self.survey = Survey(survey.context, survey.state, _sample_pairs(survey))
        #: Whether the ends stand side by side, or are averaged.
        self._ordered = bool(survey.fitted("ordered", lambda: torch.tensor(survey.graph.manifest.directed)))

    def all(self) -> list[View]:
        of_ends = [view for view in self.nodes.all() if isinstance(view, LinearView)]
        total = sum(view.prior for view in of_ends)
        views: list[View] = [
            LinearView(view.name, (1 - AFFINITY_SHARE) * view.prior / total, view.portable, partial(self._ends, view))
            for view in of_ends
        ]
        for name, portable in (("affinity", True), ("affinity_structure", False)):
            if compared := [view for view in of_ends if view.portable == portable]:
                gaps = self.survey.standardised(name, partial(_gaps, compared))
                curved = self.survey.kernel_features(f"{name}_kernel", gaps, gaussian, AFFINITY_WIDTH)
                views.append(LinearView(name, AFFINITY_SHARE / 4, portable, self.survey.scaled(name, gaps)))
                views.append(LinearView(f"{name}_kernel", AFFINITY_SHARE / 4, portable, curved))
        return [*views, *self._overlap()]

    def _overlap(self) -> list[View]:
        """By itself, and beside the ends' popularity."""
        survey = self.survey

        def statistics(pairs: Tensor) -> Tensor:
            return popularity_and_similarity(survey.graph, pairs).to(survey.context.device)

        both = survey.standardised("overlap", statistics)
        columns = {"overlap": lambda pairs: both(pairs)[:, 1:], "overlap_popularity": both}
        return [LinearView(name, OVERLAP_PRIOR / 2, True, survey.scaled(name, rows)) for name, rows in columns.items()]

    def notes(self) -> list[str]:
        return self.nodes.notes()

    def _ends(self, view: LinearView, pairs: Tensor) -> Tensor:
        ends = _both(view, pairs)
        return (ends.flatten(1) if self._ordered else ends.sum(1)) / 2**0.5


def _both(view: LinearView, pairs: Tensor) -> Tensor:
    """[pairs, 2, width]."""
    nodes, index = pairs.unique(return_inverse=True)
    vectors = view.vectors(nodes)
    return vectors[index.to(vectors.device)]


def _gaps(views: list[LinearView], pairs: Tensor) -> Tensor:
    """[pairs, views]: how far apart the ends are."""
    return torch.cat([_both(view, pairs).diff(dim=1).norm(dim=2) for view in views], 1)


def _sample_pairs(survey: Survey) -> Tensor:
    """Edges and random pairs in turn."""
    nodes = survey.sample
    linked = draw_linked(survey.graph, nodes.to(survey.graph.device), keys.subkey("auto")).cpu()
    is_edge = (linked >= 0) & (torch.arange(len(nodes)) % 2 == 0)
    return torch.stack([torch.where(is_edge, linked, nodes.roll(1)), nodes], 1)
