"""The tensors of a prompt of the default tuner, and how they score and explain items.

    score(item) = bias + Σ_e factor_e · score_e(item)

`MIXTURE.bias` is the bias. For each expert of a mixture, `MIXTURE.VIEW.EXPERT` is its factor, and `VIEW.EXPERT.*` are
its tensors. A classification's scores are logits, and a ranking's are log odds.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from distgp.io.tensors import Tensors, under
from distgp.tasks.items import Items
from distgp.tasks.task import Examples
from distgp.tuning.auto.linear import LinearView, bind_jointly
from distgp.tuning.auto.view import Folds, View

#: A prompt has two mixtures: one of all its experts for its own store, and one of the portable experts for any other.
HERE = "here"
ELSEWHERE = "elsewhere"
#: A ranking's prompt has a tensor of this name.
RANKING = "ranking"
#: Scores with a smaller standard deviation than this count as constant.
MIN_SPREAD = 1e-4


def views_in(prompt: Tensors) -> set[str]:
    """Return the names of the views that either of a prompt's mixtures uses."""
    return {name.partition(".")[0] for mixture in (HERE, ELSEWHERE) for name in under(mixture, prompt)}


def mixture_of(prompt: Tensors, same_store: bool) -> tuple[list[tuple[str, str, Tensor, Tensors]], Tensor]:
    """Return the mixture for the same store or for another: each expert's view, name, factor and tensors; the bias."""
    mixture = HERE if same_store or f"{ELSEWHERE}.bias" not in prompt else ELSEWHERE
    tree: dict[str, Tensors] = defaultdict(dict)
    for name, tensor in prompt.items():
        owner, _, last = name.rpartition(".")
        tree[owner][last] = tensor
    experts = [
        (view, expert, factor, tree[f"{view}.{expert}"])
        for view in [owner[len(mixture) + 1 :] for owner in tree if owner.startswith(f"{mixture}.")]
        for expert, factor in tree[f"{mixture}.{view}"].items()
    ]
    return experts, tree[mixture]["bias"]


def bind_scores(prompts: Sequence[Tensors], views: Sequence[View], same_store: bool) -> Callable[[Items], Tensor]:
    """Return a function from items to their [tasks, outputs, items] scores, which are zero past a task's outputs."""
    biases = []
    experts: dict[str, list[list[tuple[Tensor, Tensors]]]] = {view.name: [[] for _ in prompts] for view in views}
    for task, prompt in enumerate(prompts):
        members, bias = mixture_of(prompt, same_store)
        biases.append(bias)
        for name, _, factor, tensors in members:
            experts[name][task].append((factor, tensors))
    bias = pad_sequence(biases, batch_first=True)
    used = [view for view in views if any(experts[view.name])]
    joint = {view.name: (view, experts[view.name]) for view in used if isinstance(view, LinearView) and view.projection}
    bound = [view.bind(experts[view.name], bias.shape[1]) for view in used if view.name not in joint]
    if joint:
        bound.append(bind_jointly(list(joint.values()), bias.shape[1]))

    def scores(items: Items) -> Tensor:
        total = bias[..., None].repeat(1, 1, len(items))
        for add_scores in bound:
            add_scores(total, items)
        return total

    return scores


class Explanation(NamedTuple):
    """Why a prompt gives its answers: each view's part of their scores, and what each labelled item adds to those.

    Both are in the log odds of the answer's class against the others, or for a regression in the units of its values.
    """

    #: For each family of views, its [answers] parts. With the log odds of the bias, they add up to each answer's.
    views: dict[str, Tensor]
    #: The [answers, examples] estimates of how much lower each score would be without each example.
    examples: Tensor
    #: In a typed or timed graph, the [answers] effects of each of the user's columns, by its table and its name.
    columns: Mapping[tuple[str, str], Tensor] = {}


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
    if labels.is_floating_point():  # The experts have learned standardised values.
        labels = (labels - labels.mean()) / labels.std(correction=0).clamp(min=torch.finfo().tiny)
    return Folds(examples.about, labels, outputs, torch.zeros(0, dtype=torch.long, device=device), 0)


def explain(
    prompt: Tensors,
    views: Sequence[View],
    same_store: bool,
    examples: Examples | None,
    unlabelled: Items,
    items: Items,
    columns: Tensor,
) -> Explanation:
    """Explain a prompt's answers by its views and by its labelled examples.

    Args:
        prompt: The task's tensors.
        views: All views that the prompt may use.
        same_store: Whether to use the mixture for the prompt's own store.
        examples: The task's training examples, or None to explain by the views alone.
        unlabelled: Random items, like those that the experts were fitted with.
        items: The item of each answer.
        columns: The [answers] output column of each answer.
    """
    experts, bias = mixture_of(prompt, same_store)
    by_name = {view.name: view for view in views}
    totals = {by_name[name].family: bias.new_zeros(1, len(bias), len(items)) for name, *_ in experts}
    for name in dict.fromkeys(name for name, *_ in experts):
        own = [(factor, tensors) for view, _, factor, tensors in experts if view == name]
        by_name[name].bind([own], len(bias))(totals[by_name[name].family], items)
    scores = sum((total[0].T for total in totals.values()), bias.expand(len(items), -1))
    contrasts = _contrasts(scores, bias, columns.to(bias.device))

    weights = bias.new_zeros(len(items), len(examples.labels) if examples else 0)
    if examples:
        folds = _as_one_fit(examples, len(bias), bias.device)
        for name, expert, factor, tensors in experts:
            if found := by_name[name].influence(expert, tensors, folds, unlabelled, items):
                weights += factor * found.likeness * (contrasts @ found.effect.T)
    return Explanation(
        {family: (total[0].T * contrasts).sum(1).cpu() for family, total in totals.items()}, weights.cpu()
    )
