"""The experts of a batch of tasks with their weights, and the prompts that are saved of them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from distgp.io.tensors import Tensors
from distgp.tasks.metrics import Evidence, evidence_of_experts
from distgp.tuning.auto.prompt import ELSEWHERE, HERE
from distgp.tuning.auto.view import Expert, View
from distgp.tuning.base import ValidatedPrompt

#: An expert with less than this share of the weight is not worth saving.
NEGLIGIBLE = 0.015
#: The strength of the prior on the overall confidence. That is a single number, so a weak prior is enough.
CONFIDENCE_STRENGTH = 1.0


class Member(NamedTuple):
    """One expert in a mixture, with the view that has fitted it."""

    view: View
    expert: Expert


@dataclass(frozen=True)
class Mixture:
    """The models of a batch of tasks. Each task adds up the experts' scores with its own weights, and adds its bias."""

    members: Sequence[Member]
    #: The [tasks, members] weights, and the factors on the experts' scores that make those weights comparable.
    weights: Tensor
    scale: Tensor
    #: The [tasks, outputs] bias.
    bias: Tensor

    @cached_property
    def unlabelled(self) -> Tensor:
        """The [tasks, outputs, unlabelled] scores of the unlabelled items, without the bias."""
        total = torch.zeros_like(self.members[0].expert.unlabelled)
        for member, factors in zip(self.members, (self.weights * self.scale).T[..., None, None], strict=True):
            total.addcmul_(factors, member.expert.unlabelled)
        return total

    def tensors(self, name: str) -> list[Tensors]:
        """Return each task's tensors for the mixture of this name. Experts without weight are left out."""
        prompts = [{f"{name}.bias": bias} for bias in self.bias]
        parts = zip(self.members, (self.weights * self.scale).T, (self.weights > 0).T.tolist(), strict=True)
        for member, factors, is_kept in parts:
            expert = f"{member.view.name}.{member.expert.name}"
            own = {f"{expert}.{key}": tensors for key, tensors in member.expert.tensors.items()}
            for key, tensors in ({f"{name}.{expert}": factors} | own).items():
                for prompt, tensor, kept in zip(prompts, tensors, is_kept, strict=True):
                    if kept:
                        prompt[key] = tensor
        return prompts

    def notes(self, views: Sequence[View]) -> list[dict[str, float]]:
        """Return each task's `weight_*` notes, which give each family of views its share of the weight."""
        families = list(dict.fromkeys(view.family for view in views))
        belongs = torch.tensor([[one.view.family == family for family in families] for one in self.members])
        weights = self.weights.cpu().double()
        shares = (weights @ belongs.double() / weights.sum(1, keepdim=True)).round(decimals=2)
        names = [f"weight_{family}" for family in families]
        return [dict(zip(names, own, strict=True)) for own in shares.tolist()]


def priors(members: Sequence[Member], device: torch.device) -> Tensor:
    """Return the members' shares of the weight before any label is seen."""
    prior = torch.tensor([member.view.prior * member.expert.share for member in members], device=device)
    return prior / prior.sum()


def pruned(weights: Tensor) -> Tensor:
    """Return [tasks, members] weights with zeros for the negligible ones."""
    return weights * (weights >= NEGLIGIBLE * weights.sum(-1, keepdim=True))


def evidence_of(members: Sequence[Member], scores: Tensor, labels: Tensor) -> list[Evidence]:
    """Return each task's evidence in [tasks, n, outputs, members] out-of-sample scores of [tasks, n] labels."""
    counted = [index for index, member in enumerate(members) if member.view.is_evidence]
    if not (counted and labels.numel()):
        return [Evidence()] * len(labels)
    return evidence_of_experts(scores[..., counted], labels, priors([members[n] for n in counted], scores.device))


def signals(members: Sequence[Member], evidence: Sequence[Evidence]) -> list[float]:
    """Return the probability that each task has a signal."""
    known = max(member.expert.signal for member in members)
    return [max(own.signal(), known) for own in evidence]


def prompts_of(
    mixture: Mixture,
    evidence: Sequence[Evidence],
    among: Callable[[list[int]], tuple[Mixture, Sequence[Evidence]]],
    views: Sequence[View],
    notes: Sequence[Mapping[str, float]] = (),
) -> list[ValidatedPrompt]:
    """Return each task's prompt.

    Args:
        mixture: The mixture for the tasks' own store.
        evidence: What cross-validation has shown of each task.
        among: Returns the mixture and the evidence of only the members with these indices, for other stores.
        views: All views that the tasks were offered.
        notes: Further notes for each task, if any.
    """
    portable = [index for index, member in enumerate(mixture.members) if member.view.portable]
    weights = mixture.weights.cpu()
    local = weights.index_fill(1, torch.tensor(portable, dtype=torch.long), 0).sum(1)
    local_shares = (local / weights.sum(1)).tolist()
    tensors = mixture.tensors(HERE)
    holds_elsewhere = [True] * len(tensors)
    if any(local_shares):
        elsewhere, alone = among(portable)
        for task, others in enumerate(elsewhere.tensors(ELSEWHERE)):
            if local_shares[task]:
                tensors[task] = others | tensors[task]  # Of an expert that both have, the refined one is saved.
                holds_elsewhere[task] = _holds_elsewhere(local_shares[task], evidence[task], alone[task])
    all_notes = [own | dict(notes[task] if notes else {}) for task, own in enumerate(mixture.notes(views))]
    parts = zip(tensors, all_notes, evidence, holds_elsewhere, strict=True)
    return [ValidatedPrompt(own, noted, found, portable=holds) for own, noted, found, holds in parts]


def _holds_elsewhere(local_share: float, evidence: Evidence, alone: Evidence) -> bool:
    """Return whether a task can be expected to beat chance with only the views that hold on any store.

    Args:
        local_share: The share of its weight that the other views have.
        evidence: What cross-validation has shown of all views.
        alone: The same for the portable views alone.
    """
    loses_signal = evidence.reliable and alone.deviations < evidence.deviations / 2
    return alone.reliable or (local_share <= 0.5 and not loses_signal)
