"""Train the meta-learner on episodes, which are small tasks that are drawn from tasks with many known labels."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from distgp.executor import Executor
from distgp.nn import optim
from distgp.tasks.items import Items, positions_by_code
from distgp.tasks.task import Examples, target_rows
from distgp.tuning.auto.classes import classify
from distgp.tuning.auto.learner import members_of
from distgp.tuning.auto.meta_learner import MetaLearner
from distgp.tuning.auto.mixture import Member
from distgp.tuning.auto.panel import TINY, Panel, centred, logit_spread
from distgp.tuning.auto.view import Folds, View, family_of

#: The number of tasks in an episode, and of episodes in one step of training.
TASKS = 3
EPISODES = 6
#: The labels per class that an episode may have.
SHOTS = (1, 1, 1, 2, 2, 3, 5, 5, 5, 8, 10, 20, 20, 40)
MAX_LABELS = 400
#: The share of episodes with as many labels of each class, and of those whose labels are a random sample. The others
#: have arbitrary numbers of labels.
BALANCED = 0.65
SAMPLED = 0.2
#: The chance that a step leaves out a family of views, and that it does not use the unlabelled items.
MISSING_VIEW = 0.06
UNREFINED = 0.1
#: The factor on standardised logits at which a probability is a smooth count of right answers.
DECISIVE = 8.0
#: The weight of the cross-entropy, beside 1 for each of the smooth errors of accuracy and of AUROC.
CROSS_ENTROPY = 0.5
#: The gradient of each episode is cut off at this length, so that a few lucky draws do not decide a step.
MAX_GRADIENT = 0.5
WEIGHT_DECAY = 0.05
WARM_UP = 0.05


@dataclass(frozen=True)
class Episode:
    """A batch of small tasks, with their fitted experts. It holds only tensors, so it can be saved and sent."""

    folds: Folds
    members: list[Member]
    #: The [tasks, unlabelled] true classes of the unlabelled items, which are -1 where they are not to be scored.
    truth: Tensor
    refine: bool

    def logits(self, meta_learner: MetaLearner) -> Tensor:
        """Return the [tasks, classes, unlabelled] logits that the default tuner gives with this network."""
        return classify(Panel.of(self.folds, self.members), self.refine, meta_learner)[1]

    def losses(self, meta_learner: MetaLearner) -> Tensor:
        """Return each task's loss, which rewards right answers, right orders and honest probabilities."""
        logits = self.logits(meta_learner)
        members = target_rows(self.truth.clamp(min=0), self.folds.outputs).mT * (self.truth >= 0)[:, None]
        shares = members / members.sum((1, 2), keepdim=True).clamp(min=1)
        logs = logits.log_softmax(1)
        cross_entropy = -(shares * logs).sum((1, 2)) / np.log(self.folds.outputs)
        standardised = logits / (logit_spread(centred(logits))[:, None, None] + TINY)
        error = 1 - (shares * (DECISIVE * standardised).softmax(1)).sum((1, 2))
        return CROSS_ENTROPY * cross_entropy + error + _misordered(centred(standardised), members)


def _misordered(scores: Tensor, members: Tensor) -> Tensor:
    """Return 1 − AUROC, if the [tasks, classes, items] scores are normal within and outside each class's `members`."""
    sides = torch.stack([members, members.sum(1, keepdim=True) - members])
    sides = sides / sides.sum(3, keepdim=True).clamp(min=1)
    means = (sides * scores).sum(3, keepdim=True)
    variance = (sides * (scores - means).square()).sum((0, 3))
    return torch.special.ndtr((means[1] - means[0])[..., 0] / (variance + TINY**2).sqrt()).mean(1)


def draw_sizes(available: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Return how many labels of each class an episode gets. At least half of the `available` are left to score it."""
    shots = min(random.choice(SHOTS), max(1, MAX_LABELS // len(available)))
    sizes = np.full(len(available), shots)
    if (kind := random.random()) > BALANCED:
        shares = available / available.sum() if kind < BALANCED + SAMPLED else random.dirichlet(sizes * 0 + 2)
        sizes = 1 + random.multinomial(sizes.sum(), shares)
    return np.minimum(sizes, available // 2)


def draw_episode(
    known: Examples,
    sizes: np.ndarray,
    views: Sequence[View],
    pool: Items,
    refine: bool,
    random: np.random.Generator,
    tasks: int = TASKS,
) -> Episode:
    """Draw some tasks, and fit their experts.

    Args:
        known: The labels to draw from, on the device that fits. Those of the `pool` score the tasks.
        sizes: The [classes] number of labels that each task gets.
        views: The views whose experts are fitted.
        pool: The unlabelled items.
        refine: Whether those may refine the tasks.
        random: The source of the draws.
        tasks: The number of tasks.
    """
    classes = list(zip(positions_by_code(known.labels.cpu().numpy()), sizes, strict=True))
    drawn = [np.concatenate([random.choice(own, size, False) for own, size in classes]) for _ in range(tasks)]
    folds = Folds.stack([Folds.of(known.about[rows], known.labels[rows], len(sizes)) for rows in drawn])
    positions = pool.positions_in(known.about)
    is_scored = torch.tensor(np.stack([(positions >= 0) & ~np.isin(positions, rows) for rows in drawn]))
    truth = known.labels[positions.copy()].where(is_scored.to(known.labels.device), -1)
    with torch.no_grad():
        return Episode(folds, members_of(folds, views, pool), truth, refine)


@dataclass
class _Learner:
    """What a worker needs to compute gradients."""

    episodes: Sequence[Episode]
    device: torch.device

    @cached_property
    def network(self) -> MetaLearner:
        return MetaLearner().to(self.device)

    def gradient(self, work: tuple[Tensor, np.ndarray]) -> tuple[Tensor, float]:
        """Return the summed gradient and loss, given the network's weights as one vector and some episodes' seeds."""
        weights, seeds = work
        parameters = list(self.network.parameters())
        vector_to_parameters(weights, parameters)
        losses = [self._varied(seed).losses(self.network).mean() for seed in seeds]
        gradients = [
            parameters_to_vector(torch.autograd.grad(one, parameters, materialize_grads=True)) for one in losses
        ]
        return torch.stack(gradients).detach().renorm(2, 0, MAX_GRADIENT).sum(0), sum(loss.item() for loss in losses)

    def _varied(self, seed: int) -> Episode:
        random = np.random.default_rng(seed)
        episode = self.episodes[int(random.integers(len(self.episodes)))]
        families = sorted({family_of(member.view) for member in episode.members})
        missing = {family for family in families if random.random() < MISSING_VIEW}
        members = [member for member in episode.members if family_of(member.view) not in missing] or episode.members
        return replace(episode, members=members, refine=episode.refine and random.random() > UNREFINED)


def train(
    network: MetaLearner, episodes: Sequence[Episode], steps: int, lr: float, seed: int, executor: Executor
) -> Iterator[float]:
    """Train the network in place, and yield the loss of each step. The workers divide a step's episodes."""
    weights = parameters_to_vector(network.parameters()).detach().requires_grad_()
    optimiser = optim.adamw([weights], lr, WEIGHT_DECAY)
    gradients = executor.mapper(_Learner.gradient, _Learner(episodes, network.device))
    random = np.random.default_rng(seed)
    for step in range(steps):
        optimiser.param_groups[0]["lr"] = lr * min((step + 1) / (WARM_UP * steps), 1 - step / steps)
        shares = np.array_split(random.integers(1 << 62, size=EPISODES), min(executor.workers, EPISODES))
        parts, losses = zip(*gradients((weights.detach(), seeds) for seeds in shares), strict=True)
        weights.grad = torch.stack(parts).sum(0) / EPISODES
        assert weights.grad.isfinite().all()
        optimiser.step()
        vector_to_parameters(weights.detach().clone(), network.parameters())
        yield sum(losses) / EPISODES
