"""What a prompt of auto holds, and how it scores items.

    score(item) = bias + Σ_e factor_e · score_e(item)

`MIXTURE.bias` is the bias. For each expert of a mixture, `MIXTURE.VIEW.EXPERT` is its factor, and `VIEW.EXPERT.*` are
its tensors. A classification's scores are logits, and a ranking's are log odds.
"""

from collections.abc import Callable, Mapping, Sequence, Sized
from typing import Any, NamedTuple, Protocol

from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from distgp.io.tensors import Tensors, prefixed, under
from distgp.tasks.evidence import Evidence
from distgp.tuning.methods.auto.views.base import Expert, Experts, Ranker, View

#: A prompt mixes its experts twice: all of them for its own store, and the portable ones for any other.
HERE = "here"
ELSEWHERE = "elsewhere"
#: A ranking's prompt has a tensor of this name.
RANKING = "ranking"
#: An expert with less than this share of the weight is not worth refining or saving.
NEGLIGIBLE = 0.015
#: The prior's strength is given for this many held-out labels. It grows with their root, as does what chance shows.
STRENGTH_LABELS = 10
#: Scores with less spread than this are constant.
MIN_SPREAD = 1e-4


class Member(NamedTuple):
    view: View
    expert: Expert | Ranker
    weight: Tensor
    factor: Tensor


def strength_growth(held_out: int) -> float:
    return (held_out / STRENGTH_LABELS) ** 0.5


def prompt_tensors(mixtures: Mapping[str, tuple[Sequence[Member], Tensor]]) -> Tensors:
    """From each mixture's members and bias. Where an expert differs between them, that of the first stays."""
    tensors: Tensors = {}
    for name, (members, bias) in reversed(list(mixtures.items())):
        tensors[f"{name}.bias"] = bias
        for member in members:
            expert = f"{member.view.name}.{member.expert.name}"
            tensors |= {f"{name}.{expert}": member.factor} | prefixed(expert, member.expert.tensors)
    return tensors


def weight_notes(members: Sequence[Member], views: Sequence[View]) -> dict[str, float]:
    """Each family's share of the weight."""
    weights = {view.family: 0.0 for view in views}
    for member in members:
        weights[member.view.family] += float(member.weight)
    return {f"weight_{family}": round(weight / sum(weights.values()), 2) for family, weight in weights.items()}


def is_portable(members: Sequence[Member], evidence: Evidence, of_portable_views: Callable[[], Evidence]) -> bool:
    """Return whether a task can be expected to beat chance with only the views that hold on any store.

    Args:
        members: The task's mixture for its own store.
        evidence: What cross-validation has shown of all views.
        of_portable_views: Computes the same for the portable views alone.
    """
    if all(member.view.portable for member in members):
        return True
    alone = of_portable_views()
    if alone.reliable:
        return True
    has_most_weight = sum(float(one.weight) * (1 if one.view.portable else -1) for one in members) >= 0
    return has_most_weight and not (evidence.reliable and alone.deviations < evidence.deviations / 2)


def mixture_of(prompt: Tensors, same_store: bool) -> tuple[Tensors, Tensor]:
    """The factor of each `VIEW.EXPERT`, and the bias."""
    factors = under(HERE if same_store or f"{ELSEWHERE}.bias" not in prompt else ELSEWHERE, prompt)
    return factors, factors.pop("bias")


class Bindable(Protocol):
    """What predicting needs of a view. Its items may be of any kind that has a length."""

    name: str

    def bind(self, experts: Experts, outputs: int) -> Callable[[Tensor, Any], None]: ...


def bind_scores(prompts: Sequence[Tensors], views: Sequence[Bindable], same_store: bool) -> Callable[[Any], Tensor]:
    """From items to their [tasks, outputs, items] scores; zero past a task's own outputs."""
    biases = []
    experts: dict[str, list[list[tuple[Tensor, Tensors]]]] = {view.name: [[] for _ in prompts] for view in views}
    for task, prompt in enumerate(prompts):
        factors, bias = mixture_of(prompt, same_store)
        biases.append(bias)
        for expert, factor in factors.items():
            experts[expert.partition(".")[0]][task].append((factor, under(expert, prompt)))
    bias = pad_sequence(biases, batch_first=True)
    bound = [view.bind(experts[view.name], bias.shape[1]) for view in views if any(experts[view.name])]

    def scores(items: Sized) -> Tensor:
        total = bias[..., None].repeat(1, 1, len(items))
        for add_scores in bound:
            add_scores(total, items)
        return total

    return scores
