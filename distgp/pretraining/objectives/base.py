"""The interface of a pretraining method, and the schedule and randomness that it is given."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, Literal, TypeVar

import torch
from pydantic import Field
from torch import Tensor, nn

from distgp.config import Config, MethodDefaults
from distgp.nn.encoder import Encoder
from distgp.pretraining.collectives import World
from distgp.sampling import keys
from distgp.sampling.batches import to_device
from distgp.sampling.graph import Graph
from distgp.sampling.sampler import Sampler

#: Under this name in `logs`, an objective may give the loss that guessing would get.
CHANCE = "chance"
#: The encoder that starts as the floor. Its inputs have already travelled along the edges, so one layer is enough.
FLOOR_ENCODER = {"residual": True, "encoder": "sage", "layers": 1, "hidden": 128, "norm": "none", "activate_last": True}
#: A graph's vector sums the corrections of all its nodes, so on collections they are scaled down. A loss on nodes needs
#: the smaller scale, because it does not see what it does to that sum.
GRAPH_LOSS_SCALE = 0.02
NODE_LOSS_SCALE = 0.004


class Schedule(Config):
    """The settings of how long and how fast a run trains."""

    steps: int = Field(300, ge=0)
    #: If set, `steps` becomes this many passes over the nodes or graphs that the method draws.
    epochs: float | None = Field(None, gt=0)
    batch_size: int = Field(512, gt=0)
    lr: float = Field(1e-3, gt=0)
    weight_decay: float = Field(0.0, ge=0)
    #: The largest gradient norm.
    clip: float | None = Field(None, gt=0)
    decay: Literal["none", "cosine"] = "none"
    #: bf16 keeps the input features in bfloat16, and runs the dense products in it where the hardware can.
    precision: Literal["fp32", "bf16"] = "fp32"
    #: Whether the model gets the last step's weights, or those that `Selection` finds best without labels.
    keep: Literal["last", "best"] = "last"
    #: Whether a GPU replays each step's forward and backward passes as one CUDA graph.
    cuda_graph: bool = False

    def lr_factor(self, step: int) -> float:
        return (1 + math.cos(math.pi * step / self.steps)) / 2 if self.decay == "cosine" else 1.0


@dataclass(frozen=True)
class Draw:
    """The randomness of one step. It follows from the seed and the step, whatever the number of workers."""

    seed: int
    step: int
    batch_size: int
    world: World
    #: How many earlier steps drew from the same store.
    turn: int

    def key(self, purpose: str = "") -> int:
        """Return this step's key for one purpose, which is the same on all workers.

        Pass it to a sampler, or hash it with ids through `distgp.sampling.keys`.
        """
        return keys.subkey(self.seed, self.step, purpose)

    def items(self, population: int, device: torch.device) -> Tensor:
        """Return this worker's part of the step's batch of distinct ids below `population`."""
        batch = keys.epoch_batch(self.seed, self.turn, population, self.batch_size)
        return to_device(batch[self.world.part(len(batch))], device)


def items_of(draws: Sequence[Draw], population: int, device: torch.device) -> Tensor:
    """Return the [steps, n] `items` of several draws, with one copy to the device."""
    return to_device(torch.stack([draw.items(population, torch.device("cpu")) for draw in draws]), device)


def keys_of(draws: Sequence[Draw], purpose: str = "") -> Tensor:
    """Return the [steps] keys of several draws for one purpose."""
    return torch.tensor([draw.key(purpose) for draw in draws])


def starting_as_floor(collection: bool, collection_scale: float = NODE_LOSS_SCALE) -> dict[str, Any]:
    """Return the settings of an encoder that starts as the floor, and is stopped before it loses what that knows."""
    inputs = {"inputs": "counts", "correction_scale": collection_scale} if collection else {"inputs": "propagated"}
    return FLOOR_ENCODER | inputs | {"steps": 160, "lr": 1e-3, "keep": "best"}


class ObjectiveConfig(Config):
    """A method's own settings. Users give them with `--set`."""


C = TypeVar("C", bound=ObjectiveConfig)


@dataclass(frozen=True)
class Phase:
    """A set of parameters with an optimiser of their own, and the loss that they descend in every step."""

    name: str
    parameters: list[nn.Parameter]
    loss: Callable[[Any], Tensor]


class Objective(nn.Module, MethodDefaults, ABC, Generic[C]):
    """A pretraining method. All its state must be parameters or buffers, because only those are saved.

    Subclasses write `sample` and `loss`. `DEFAULTS` and `PRESETS` may name any field of `Schedule`, `EncoderConfig` and
    `InputConfig`, and `PRESETS` also those of the method's own `Config`.
    """

    Config: ClassVar[type[ObjectiveConfig]] = ObjectiveConfig
    #: Its defaults for the settings that all methods share, such as `steps`. Those of its own are in `Config`.
    DEFAULTS: ClassVar[Mapping[str, Any]] = {}
    ALTERNATIVES = (("steps", "epochs"), ("fanout", "layers"), ("layers", "fanout"))
    #: Whether a batch counts graphs when the store is a collection. Otherwise it counts nodes, and so does an epoch.
    DRAWS_GRAPHS: ClassVar[bool] = False
    #: Whether a padded sampler gives it batches of one shape, and its loss reads no value on the host.
    FIXED_SHAPES: ClassVar[bool] = False
    #: Whether the first layer may read all neighbours in `sampler.trees`, unless those are `compact` or filtered.
    EXACT_FIRST_LAYER: ClassVar[bool] = False

    def __init__(self, config: C, encoder: Encoder, world: World, schedule: Schedule) -> None:
        super().__init__()
        self.config = config
        self.encoder = encoder
        self.world = world
        self.schedule = schedule
        #: Values for metrics.jsonl, set during a step. The first worker's are logged, so make them global.
        self.logs: dict[str, Tensor] = {}
        self.build()

    def build(self) -> None:
        """Add the method's own modules."""

    @classmethod
    def defaults_for(cls, graphs: list[Graph]) -> dict[str, Any]:
        """Return the defaults that depend on the stores' manifests. Raise `InputError` for unsuitable stores."""
        return {}

    @classmethod
    def floor_defaults(cls, collection: bool) -> dict[str, Any]:
        """Return further defaults under which the method starts as the floor, or none if it never does.

        They build on `starting_as_floor`. `collection` says whether all stores are collections of graphs.
        """
        return {}

    @classmethod
    def with_grown_batch(cls, config: Any, batch_size: int) -> ObjectiveConfig:
        """Return the method's settings for a run in which each of several GPUs has a batch of this size."""
        return config

    @abstractmethod
    def sample(self, sampler: Sampler, draw: Draw) -> Any:
        """Return this worker's part of a step's batch: tensors and batches, in tuples or dataclasses.

        It may run ahead in another thread, and take turns with other steps' calls wherever it reads the graph. So it
        uses no weights, collectives or global generator, and keeps nothing on `self`.
        """

    def sample_steps(self, sampler: Sampler, draws: Sequence[Draw]) -> Iterator[Any]:
        """Yield the batch of each draw. It is called if `sampler.is_padded`, so a GPU can sample many steps at once."""
        return (self.sample(sampler, draw) for draw in draws)

    @abstractmethod
    def loss(self, batch: Any) -> Tensor:
        """Return this worker's share of the global batch's loss, as `self.world.mean` computes it."""

    def phases(self) -> list[Phase]:
        """Return the phases, which run in order on the same batch. The one called "loss" is reported to the user."""
        return [Phase("loss", [parameter for parameter in self.parameters() if parameter.requires_grad], self.loss)]

    def after_step(self, step: int) -> None:
        """Update any further state. It runs without gradients, once all phases of `step` have updated their weights."""
