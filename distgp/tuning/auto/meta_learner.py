"""The network that has learned, on many graphs, how to weigh, refine and calibrate the experts of a classification.

Each expert is a token, which holds its traits and the names of its view and of its model. A token is updated from
itself and from the weighted mean of all, so the experts may be in any order, and any may be missing.

Every output is a correction to a plain rule. It is bounded, and it is zero in a network that has not been trained.
"""

from collections.abc import Sequence
from importlib.resources import files
from typing import NamedTuple

import safetensors.torch
import torch
from torch import Tensor, nn

from distgp.io.tensors import Tensors
from distgp.tuning.auto.mixture import Member

WEIGHTS = files(__package__) / "meta_learner.safetensors"
WIDTH = 32
#: The views that it was trained with. It leaves the weights of any others alone, and corrects less where they dominate.
VIEWS = (
    *("own", "own_kernel", "neighbours", "neighbourhood", "neighbourhood_near", "embedding", "labels", "trees"),
    *("degree", "degree_around", "structure", "structure_fine", "structure_coarse"),
    *("affinity", "affinity_kernel", "affinity_structure", "affinity_structure_kernel"),
    *("overlap", "overlap_popularity", "counts", "counts_kernel", "composition"),
    *("fingerprint", "fingerprint_pairs", "descriptors", "descriptors_linear", "forest"),
)
MODELS = ("ridge", "prototypes", "discriminant")
#: The corrections are halved at this many labels, which is more than it was trained with. The labels then decide.
FADING_LABELS = 1000
#: The bound on every correction. Most are the logarithms of factors.
LIMIT = 4.0
#: The numbers of traits that each step reads, and of corrections that it gives for each expert and for each task.
STEPS = {"weigh": (28, 1, 2), "pull": (22, 3, 2), "pull_again": (22, 3, 2), "calibrate": (22, 1, 2)}
CLASS_TRAITS = 5


class Tokens(NamedTuple):
    """What the meta-learner has made of the experts of a batch so far."""

    #: The [tasks, members, width] state of each expert, and the [tasks, width] state of each task.
    experts: Tensor
    tasks: Tensor
    #: How far the corrections count: [members] factors for the experts', and one factor for the tasks'.
    expert_trust: Tensor
    task_trust: float


def _layers(inputs: int, outputs: int) -> nn.Sequential:
    """Return two layers whose output is zero until they are trained."""
    last = nn.Linear(WIDTH, outputs)
    nn.init.zeros_(last.weight)
    nn.init.zeros_(last.bias)
    return nn.Sequential(nn.Linear(inputs, WIDTH), nn.GELU(), last)


def _bounded(corrections: Tensor) -> Tensor:
    return LIMIT * (corrections / LIMIT).tanh()


class _Step(nn.Module):
    def __init__(self, traits: int, per_expert: int, per_task: int) -> None:
        super().__init__()
        self.read = nn.Linear(traits, WIDTH)
        self.alone = _layers(WIDTH, WIDTH)
        self.together = _layers(3 * WIDTH, WIDTH)
        self.per_expert = _layers(WIDTH, per_expert)
        self.per_task = _layers(WIDTH, per_task)

    def forward(self, tokens: Tokens, traits: Tensor, weights: Tensor) -> tuple[Tokens, Tensor, Tensor]:
        shares = (weights / weights.sum(1, keepdim=True))[..., None]
        state = tokens.experts + self.read(traits)
        state = state + self.alone(state)
        others = torch.cat([(shares * state).sum(1), state.amax(1)], 1)[:, None].expand(-1, state.shape[1], -1)
        state = nn.functional.layer_norm(state + self.together(torch.cat([state, others], 2)), [WIDTH])
        tokens = tokens._replace(experts=state, tasks=(shares * state).sum(1))
        per_expert = _bounded(self.per_expert(state)).permute(2, 0, 1) * tokens.expert_trust
        return tokens, per_expert, _bounded(self.per_task(tokens.tasks)).T[..., None] * tokens.task_trust


class MetaLearner(nn.Module):
    """The network. `classes.classify` gives it traits, and applies its corrections."""

    def __init__(self) -> None:
        super().__init__()
        # The last row of each is for the names that it does not know.
        self.views = nn.Parameter(torch.zeros(len(VIEWS) + 1, WIDTH))
        self.models = nn.Parameter(torch.zeros(len(MODELS) + 1, WIDTH))
        self.steps = nn.ModuleDict({name: _Step(*sizes) for name, sizes in STEPS.items()})
        self.per_class = _layers(WIDTH + CLASS_TRAITS, 1)

    @staticmethod
    def load(tensors: Tensors | None = None) -> "MetaLearner":
        """Return the network with these weights, or else with those that ship with distgp."""
        with torch.random.fork_rng([]):
            network = MetaLearner()
        network.load_state_dict(tensors or safetensors.torch.load(WEIGHTS.read_bytes()))
        return network

    @property
    def device(self) -> torch.device:
        return self.views.device

    def begin(self, members: Sequence[Member], labels: int) -> Tokens:
        """Return the first tokens of these experts, for tasks with this many labels."""
        views = [_index(member.view, VIEWS) for member in members]
        experts = self.views[views] + self.models[[_index(member.expert.name, MODELS) for member in members]]
        trust = [(member.view in VIEWS) / (1 + (labels / FADING_LABELS) ** 2) for member in members]
        priors = [member.prior for member in members]
        task_trust = sum(own * prior for own, prior in zip(trust, priors, strict=True)) / sum(priors)
        return Tokens(experts, experts[0], experts.new_tensor(trust), task_trust)

    def forward(self, step: str, tokens: Tokens, traits: Tensor, weights: Tensor) -> tuple[Tokens, Tensor, Tensor]:
        """Take one of the `STEPS`.

        Args:
            step: Its name.
            tokens: The result of the step before.
            traits: The [tasks, members, traits] measures that are new.
            weights: The [tasks, members] weights of the experts so far.

        Returns:
            The new tokens, the [k, tasks, members] corrections for the experts, and the [k, tasks, 1] for the tasks.
        """
        return self.steps[step](tokens, traits, weights)

    def class_shifts(self, tokens: Tokens, traits: Tensor) -> Tensor:
        """Return the [tasks, classes] corrections of the bias, given [tasks, classes, traits] measures."""
        tasks = tokens.tasks[:, None].expand(-1, traits.shape[1], -1)
        return _bounded(self.per_class(torch.cat([tasks, traits], 2)))[..., 0] * tokens.task_trust


def _index(name: str, known: Sequence[str]) -> int:
    return known.index(name) if name in known else -1
