"""Mix the experts of a batch of classifications: weigh them, refine them on unlabelled items, and calibrate the result.

Each step has a plain rule, which the meta-learner corrects for every task. All of it is differentiable, so the same
code trains the meta-learner.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from distgp.ops.stacking import weigh_classifiers
from distgp.tuning.auto.linear import PROTOTYPES, pulled
from distgp.tuning.auto.meta_learner import MetaLearner
from distgp.tuning.auto.mixture import Mixture, pruned, signals
from distgp.tuning.auto.panel import TINY, Panel, centred, decisiveness, logit_spread, standing, successes
from distgp.tuning.auto.view import Folds

#: The prior standard deviation of an item's logits over the classes.
CONFIDENCE = 1.2
#: The strength of the prior on the experts' weights, which `Folds.prior_strength` scales.
STRENGTH = 2.0
#: Held-out labels may overrule an expert that needs no labels only if they are of this share of the classes. Otherwise
#: a view could win by favouring the few classes that have several labels.
MIN_HELD_OUT_CLASSES = 0.75
#: The strength of the prior on the overall confidence. That is a single number, so a weak prior is enough.
CONFIDENCE_STRENGTH = 1.0
#: The factor on the logits that pseudo-label the unlabelled items.
SHARPNESS = 3.0
#: The share that a prototype of one label takes from unlabelled items. With `PULL_LABELS` more labels, it takes half.
PULL = 0.8
PULL_LABELS = 30
#: With more labels per class than this, the prototypes would move too little for that to be worth its cost.
MAX_PULLED_LABELS = 211
#: What a unit of the meta-learner's corrections adds: to the log of an expert's prior, and to the powers by which
#: prototypes are whitened and are lengthened by their class's size. The first is small, because a few labels say
#: little against the prior, and a network that was trained on other graphs can be confidently wrong.
PRIOR_STEP = 0.3
WHITENING_STEP = 0.4
SIZE_STEP = 0.1
#: Labels count as deliberately balanced if no class has this many times the labels of another.
BALANCED = 1.5
#: The estimate of class shares: its rounds of EM; the labels per class at which it is half trusted; and its smoothing,
#: as a fraction of an even share, which bounds the correction.
SHARE_ROUNDS = 5
SHARE_LABELS = 0.7
SHARE_SMOOTHING = 0.1
#: The size of the largest class at which the labels' class shares are half trusted. Fewer must not overrule the views.
LARGEST_CLASS_LABELS = 10


def classify(panel: Panel, refine: bool, meta_learner: MetaLearner) -> tuple[Mixture, Tensor]:
    """Return the mixture of a batch's experts, and its [tasks, classes, unlabelled] logits.

    `refine` says whether the unlabelled items move the prototypes and set the class shares.
    """
    mixer = _Mixer(panel, refine, meta_learner)
    mixer.weigh()
    mixer.rescore()
    folds = panel.folds
    if refine and folds.size <= MAX_PULLED_LABELS * folds.outputs:
        mixer.self_train()
    mixer.calibrate()
    if folds.held_out:  # The mixture shrinks towards the labels' class shares, as far as the labels may be noise.
        signal = panel.scale.new_tensor(signals(panel.members, panel.evidence))[:, None]
        mixer.scale_by(signal)
        mixer.bias = _log_shares(folds).lerp(mixer.bias, signal)
    return Mixture(mixer.members, mixer.weights, panel.scale, mixer.bias), mixer.scores + mixer.bias[..., None]


def _log_shares(folds: Folds) -> Tensor:
    trust = 1 / (1 + (LARGEST_CLASS_LABELS / folds.sizes.amax(1, keepdim=True)) ** 2)
    return trust * (folds.sizes.log() - folds.sizes.log().mean(1, keepdim=True))


@dataclass
class _Mixer:
    """A mixture while it is being fitted."""

    panel: Panel
    refine: bool
    meta_learner: MetaLearner

    def __post_init__(self) -> None:
        panel = self.panel
        self.members = list(panel.members)
        self.unlabelled = panel.unlabelled
        self.weights = CONFIDENCE * panel.prior
        self.bias = _log_shares(panel.folds)
        self.tokens = self.meta_learner.begin(panel.members, panel.folds.size)
        self.task_traits = panel.task_traits(self.refine)

    def rescore(self) -> None:
        """Compute the [tasks, classes, unlabelled] `scores`, which leave out the bias."""
        self.scores = (self.weights[:, None] @ self.unlabelled.flatten(2)).view_as(self.unlabelled[:, 0])

    def scale_by(self, factors: Tensor) -> None:
        """Multiply the confidence by [tasks, 1] factors."""
        self.weights = self.weights * factors
        self.scores = self.scores * factors[..., None]

    def _corrections(self, step: str) -> tuple[Tensor, Tensor]:
        """Show the meta-learner the mixture as it is now, and return its corrections for the experts and the tasks."""
        panel = self.panel
        with torch.no_grad():
            shared = [self.task_traits]
            if step == "weigh":
                traits = [panel.own_traits, panel.agreement()]
            else:
                spread = logit_spread(self.scores)[:, None, None] + TINY
                held_out = successes((panel.mixed(self.weights) / spread)[..., None], panel.folds)[:, 0, :2]
                shared += [spread[:, 0].log(), decisiveness(self.scores / spread), held_out]
                traits = [standing(self.unlabelled, self.scores, self.weights)]
            traits.append(torch.cat(shared, 1)[:, None].expand(-1, len(self.members), -1))
        self.tokens, *corrections = self.meta_learner(step, self.tokens, torch.cat(traits, 2), self.weights)
        return corrections[0], corrections[1]

    def weigh(self) -> None:
        """Weigh the experts out of sample. The log of the labels' class shares is one more expert, and is the bias."""
        panel, folds = self.panel, self.panel.folds
        (prior,), (strength, confidence) = self._corrections("weigh")
        # Weight moves only among the experts that the meta-learner knows.
        is_known = self.tokens.expert_trust > 0
        moved = self.weights * (PRIOR_STEP * prior).exp()
        before, after = ((weights * is_known).sum(1, keepdim=True) + TINY for weights in (self.weights, moved))
        self.weights = (moved * before / after).where(is_known, self.weights) * (confidence / 2).exp()
        needs_no_labels = any(member.expert.signal for member in self.members)
        if not folds.held_out or (needs_no_labels and (folds.sizes > 1).float().mean() < MIN_HELD_OUT_CLASSES):
            self.weights = pruned(self.weights)
            return
        offset = self.bias[:, None].expand(-1, folds.held_out, -1)
        one = torch.ones_like(strength)
        scores = torch.cat([panel.held_out, offset[..., None]], 3)
        strength = STRENGTH * folds.prior_strength * strength.exp()
        weights = weigh_classifiers(scores, panel.labels, torch.cat([self.weights, one], 1), strength)
        weights, offset_factor = pruned(weights[:, :-1]), weights[:, -1:]
        # The prior has held the weights' sum back too, so the confidence is fitted again by itself.
        scores = torch.stack([panel.mixed(weights), offset_factor[..., None] * offset], 3)
        factors = weigh_classifiers(scores, panel.labels, one.expand(-1, 2), CONFIDENCE_STRENGTH)
        self.weights = factors[:, :1] * weights
        self.bias = factors[:, 1:] * offset_factor * self.bias

    def self_train(self) -> None:
        """Pseudo-label the unlabelled items, and move the prototypes towards them, in two rounds."""
        panel = self.panel
        moving = [n for n, member in enumerate(panel.members) if member.expert.name == PROTOTYPES]
        if not moving:
            return
        index = torch.tensor(moving, device=panel.scale.device)
        plain_pull = (PULL * PULL_LABELS / (PULL_LABELS + panel.folds.sizes - 1)).logit()
        spread = logit_spread(self.scores)
        for step in ("pull", "pull_again"):
            (pull, whitening, by_size), (sharpness, balance) = self._corrections(step)
            logits = SHARPNESS * (sharpness[..., None] / 2).exp() * (self.scores + self.bias[..., None])
            shares = logits.softmax(1).mean(2, keepdim=True) + SHARE_SMOOTHING / panel.folds.outputs
            soft_labels = (logits - balance[..., None] * shares.log()).softmax(1)
            for n in moving:
                how = (
                    (plain_pull + pull[:, n, None]).sigmoid(),
                    WHITENING_STEP * whitening[:, n],
                    SIZE_STEP * by_size[:, n],
                )
                self.members[n] = panel.members[n]._replace(expert=pulled(panel.members[n].expert, soft_labels, *how))
            moved = centred(torch.stack([self.members[n].expert.unlabelled_scores() for n in moving], 1))
            self.unlabelled = self.unlabelled.index_copy(1, index, moved * panel.scale[:, index, None, None])
            self.rescore()
        # Prototypes that have moved to the items score them higher, which is no reason for more confidence.
        self.scale_by(((spread + TINY) / (logit_spread(self.scores) + TINY)).clamp(max=1)[:, None])

    def calibrate(self) -> None:
        """Correct the bias for the classes' shares in the population, and set the final confidence."""
        _, (confidence, trust) = self._corrections("calibrate")
        if self.refine:
            self.bias = self.bias + self._class_shifts(trust)
        self.scale_by((confidence / 2).exp())

    def _class_shifts(self, trust_correction: Tensor) -> Tensor:
        """Estimate the class shares on the unlabelled items by EM, and return what they add to the bias.

        Unbalanced labels are more likely a random sample, whose shares the bias already reflects.
        """
        sizes = self.panel.folds.sizes
        labelled = sizes / sizes.sum(1, keepdim=True)
        scores = self.scores
        trust = ((sizes.mean(1, keepdim=True) / SHARE_LABELS).log() + trust_correction).sigmoid()
        smoothing = SHARE_SMOOTHING / sizes.shape[1]
        shift = torch.zeros_like(sizes)
        for _ in range(SHARE_ROUNDS):
            shares = (scores + (self.bias + shift)[..., None]).softmax(1).mean(2)
            shift = trust * ((shares + smoothing) / (labelled + smoothing)).log()
        spread, mean = torch.std_mean(scores.detach(), 2, correction=0)
        traits = [shift, (labelled * sizes.shape[1]).log(), self.bias, mean, (spread + TINY).log()]
        is_balanced = sizes.amax(1, keepdim=True) < BALANCED * sizes.amin(1, keepdim=True)
        return is_balanced * shift + self.meta_learner.class_shifts(self.tokens, torch.stack(traits, 2).detach())
