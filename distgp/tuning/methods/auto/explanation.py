"""Why a prompt of auto gives an answer: each view's part of its score, and what each labelled item adds to that.

Both are in the log odds of the answer's class against the others, or for a regression in the units of its values.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from distgp.io.tensors import Tensors, under
from distgp.tasks.task import Examples
from distgp.tuning.methods.auto.folds import Folds
from distgp.tuning.methods.auto.prompt import mixture_of
from distgp.tuning.methods.auto.views.base import View


class Explanation(NamedTuple):
    #: [answers] for each family of views. With the log odds of the bias alone, they add up to the answer's.
    views: dict[str, Tensor]
    #: [answers, examples]: about how much lower the score would be without each.
    examples: Tensor


def _contrasts(scores: Tensor, bias: Tensor, columns: Tensor) -> Tensor:
    """Return [answers, outputs] factors that turn the views' logits into their parts of each answer's log odds.

    The log odds are the class's own logit less the log-sum-exp of the others', which is not linear. Between the bias
    and the scores it rises by no less than its slope at the bias predicts, and by no more than its slope at the scores
    does. One mixture of those two slopes gives the rise exactly, so that the views' parts add up.

    Args:
        scores: The [answers, outputs] logits.
        bias: The [outputs] logits that the task gives without any view.
        columns: The [answers] class of each answer.
    """
    if scores.shape[1] == 1:
        return torch.ones_like(scores)
    is_own = columns[:, None] == torch.arange(scores.shape[1], device=scores.device)
    ends = torch.stack([bias.expand_as(scores), scores]).masked_fill(is_own, -torch.inf)
    slopes = ends.softmax(2)
    least, most = (slopes * (scores - bias)).sum(2)
    rise = ends.logsumexp(2).diff(dim=0)[0]
    share = ((rise - least) / (most - least)).nan_to_num().clamp(0, 1)
    return is_own.float() - slopes[0].lerp(slopes[1], share[:, None])


def _as_one_fit(examples: Examples, outputs: int, device: torch.device) -> Folds:
    labels = examples.labels.to(device)
    if labels.is_floating_point():  # as its experts have learned them
        labels = (labels - labels.mean()) / labels.std(correction=0).clamp(min=torch.finfo().tiny)
    return Folds(examples.items, labels, outputs, torch.zeros(0, dtype=torch.long, device=device), 0)


def explain(
    prompt: Tensors,
    views: Sequence[View],
    same_store: bool,
    examples: Examples | None,
    unlabelled: Tensor,
    items: Tensor,
    columns: Tensor,
) -> Explanation:
    """Answer a is about `items[a]`, and its class is `columns[a]`."""
    factors, bias = mixture_of(prompt, same_store)
    by_name = {view.name: view for view in views}
    experts = [(by_name[name.partition(".")[0]], name.partition(".")[2], factor) for name, factor in factors.items()]
    totals = {view.family: bias.new_zeros(1, len(bias), len(items)) for view, _, _ in experts}
    for name in dict.fromkeys(view.name for view, _, _ in experts):
        own = [(factor, under(f"{name}.{expert}", prompt)) for view, expert, factor in experts if view.name == name]
        by_name[name].bind([own], len(bias))(totals[by_name[name].family], items)
    scores = sum((total[0].T for total in totals.values()), bias.expand(len(items), -1))
    contrasts = _contrasts(scores, bias, columns.to(bias.device))

    weights = bias.new_zeros(len(items), len(examples.items) if examples else 0)
    if examples:
        folds = _as_one_fit(examples, len(bias), bias.device)
        for view, expert, factor in experts:
            if found := view.influence(expert, under(f"{view.name}.{expert}", prompt), folds, unlabelled, items):
                weights += factor * found.likeness * (contrasts @ found.effect.T)
    return Explanation(
        {family: (total[0].T * contrasts).sum(1).cpu() for family, total in totals.items()}, weights.cpu()
    )
