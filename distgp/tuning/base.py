"""What a tuning method is, and what it has to work with."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property, partial
from typing import Any, ClassVar, Generic, TypeVar

import torch
from torch import Tensor

from distgp.config import Config, MethodDefaults
from distgp.executor import Executor
from distgp.formats.manifest import Level
from distgp.io.tensors import Tensors, prefixed, under
from distgp.nn.encoder import Encoder, RelationalEncoder
from distgp.nn.features import UNCHANGED, Normaliser, unit
from distgp.nn.inference import embed, pool_graphs
from distgp.nn.model import INPUTS, Model
from distgp.ops.derived import LazyRows
from distgp.representation.summaries import LatestEmbeddings, Summariser
from distgp.sampling import keys
from distgp.sampling.batches import to_device
from distgp.sampling.graph import Graph
from distgp.sampling.sampler import Sampler
from distgp.store.feature_store import FeatureStore
from distgp.tasks.evidence import Evidence
from distgp.tasks.task import Task

#: Statistics without labels come from at most this many items.
SAMPLE = 8192
NORMALISER = "normaliser"


class TunerConfig(Config):
    """A method's own settings. Users give them with `--set`."""


C = TypeVar("C", bound=TunerConfig)


@dataclass(frozen=True)
class Prompt:
    """All that one task learned. With the model and the tuner's `state`, it scores any item of any like store."""

    tensors: Tensors
    #: JSON values for the user, such as what the tuner chose.
    notes: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class ValidatedPrompt(Prompt):
    """From a tuner that has cross-validated the task, and calibrated it on that. Others are fitted again for this."""

    evidence: Evidence = field(default_factory=Evidence)
    #: The classes' shares that its probabilities rest on, if it has estimated them.
    shares: list[float] | None = None
    #: See `TaskRecord.portable`.
    portable: bool | None = None


class PicklesFieldsOnly:
    """A dataclass that pickles as its fields alone. What it has cached, each process works out again."""

    def __getstate__(self: Any) -> dict[str, Any]:
        return {one.name: getattr(self, one.name) for one in fields(self)}


@dataclass
class TunerContext(PicklesFieldsOnly):
    """A model on a graph. Each property is computed when first used, once per process."""

    model: Model
    graph: Graph
    level: Level
    device: torch.device
    seed: int = 0
    #: What `distgp meta` learned, if tuning starts from it.
    start: Tensors | None = None
    #: Whether the labels have times.
    timed: bool = False
    #: In a typed graph: the tables that the tasks are about.
    tables: Sequence[str] = ()
    #: Whether timed items are read just before their times; see `Hidden.reads_before`.
    reads_before: bool = False
    #: Whether only a few items will be asked about, so that arrays which the cache lacks are not worth building.
    few_items: bool = False

    def keep(self, rows: LazyRows, half: bool = False) -> FeatureStore:
        """Return an array that will be read again and again. It is built now, unless only a few items are wanted."""
        return rows.stored_if_cached(half) if self.few_items else rows.stored(half)

    @cached_property
    def encoder(self) -> Encoder:
        """Frozen. `model.encoder()` makes a copy to train."""
        return self.model.encoder(self.device)

    @cached_property
    def sampler(self) -> Sampler:
        return self.model.sampler(self.graph, self.device, keep=self.keep)

    @cached_property
    def embeddings(self) -> FeatureStore:
        """The encoder's exact output for every node."""
        if self.model.record.layout:
            return LatestEmbeddings(self.summariser, self.relational_encoder, self.model.record.fingerprint)
        return embed(self.graph, self.encoder, self.sampler.x, self.keep)

    @cached_property
    def summariser(self) -> Summariser:
        """Only for a model that knows kinds and times, like the next."""
        return Summariser(self.graph, under(INPUTS, self.model.tensors))

    @cached_property
    def relational_encoder(self) -> RelationalEncoder:
        kinds = len(self.graph.manifest.tables) or 1
        return RelationalEncoder.frozen(self.model.tensors, kinds, self.model.record.width)

    def vectors(
        self,
        rows: FeatureStore,
        items: Tensor,
        pooling: str = "sum",
        joined: bool = False,
        normaliser: Normaliser = UNCHANGED,
    ) -> Tensor:
        """[items, width] on `device`: a node's row, the mean of a pair's rows, or a graph's rows pooled.

        If `joined`, a pair gets the twice as wide vector of `join_ends`, which link tasks need. The `normaliser` acts
        on a graph's vector, and on each end of a pair.
        """
        items = items.to(self.graph.device)
        if self.level == "graph":
            return normaliser(pool_graphs(self.graph, rows, items, pooling).to(self.device))
        found = normaliser(rows.take(items.flatten()).to(self.device))
        if self.level != "edge":
            return found
        ends = found.unflatten(0, items.shape)
        return join_ends(ends) if joined else ends.mean(1)

    def sample_vectors(self, rows: FeatureStore, pooling: str, purpose: str) -> Tensor:
        """[at most SAMPLE, width]: the vectors of random graphs at that level, and otherwise of random nodes."""
        population = self.graph.graphs if self.level == "graph" else self.graph.nodes
        items = torch.randperm(population, generator=keys.generator(self.seed, purpose))[:SAMPLE]
        return self.vectors(rows, items[:, None] if self.level == "edge" else items, pooling)

    def fit_normaliser(self, rows: FeatureStore, pooling: str) -> Tensors:
        """The part of a tuner's `state` that becomes its `normaliser`."""
        sums = self.level == "graph" and pooling == "sum"
        return prefixed(NORMALISER, Normaliser.fit(self.sample_vectors(rows, pooling, NORMALISER), sums).tensors)


def join_ends(ends: Tensor) -> Tensor:
    """[..., 2, width] to [..., 2 · width]: what a pair's ends are, and how alike they are.

    The first half is their mean, at unit length. The second is √width · û ⊙ v̂ for the unit-length ends: about as long,
    and its entries sum to a multiple of their cosine, which no linear function of the mean can express.
    """
    one, other = unit(ends).unbind(-2)
    return torch.cat([unit(ends.mean(-2)), one * other * ends.shape[-1] ** 0.5], -1)


class Tuner(MethodDefaults, ABC, Generic[C]):
    """Fits a chunk of tasks at once. A task's result must not depend on the other tasks of its chunk."""

    Config: ClassVar[type[TunerConfig]] = TunerConfig
    LEVELS: ClassVar[tuple[Level, ...]] = ("node", "edge", "graph")
    REGRESSION: ClassVar[bool] = False
    #: Whether it needs a pretrained model, and whether it can begin from `distgp meta`'s result.
    NEEDS_MODEL: ClassVar[bool] = True
    TAKES_START: ClassVar[bool] = False
    #: Whether it reads the model's structure vectors. Only then are they computed for it and saved with its prompts.
    READS_STRUCTURE: ClassVar[bool] = False
    #: Padded training examples per chunk.
    CHUNK: ClassVar[int] = 4096
    #: Rough seconds of one core per training example, from which `--workers auto` decides.
    COST: ClassVar[float] = 1e-4

    def __init__(self, config: C, context: TunerContext, state: Tensors | None = None) -> None:
        self.config = config
        self.context = context
        self.device = context.device
        #: Shared by all tasks of a run and saved with them.
        self.state: Tensors = to_device(self.survey() if state is None else state, self.device)

    @classmethod
    def precompute(cls, graph: Graph, level: Level, executor: Executor) -> None:
        """Fan out any costly work that depends on the store alone, into the host cache. Runs on the driver, first."""

    @cached_property
    def normaliser(self) -> Normaliser:
        """What `TunerContext.fit_normaliser` has put in `state`; without that, it changes nothing."""
        return Normaliser(under(NORMALISER, self.state))

    def survey(self) -> Tensors:
        """Fit `state` to the graph, without labels. Runs once per run, and not again when prompts predict."""
        return {}

    def prepare(self) -> list[str]:
        """Derive the arrays that all chunks read, before the work fans out. Returns what to tell the user."""
        return []

    @abstractmethod
    def fit(self, tasks: Sequence[Task]) -> list[Prompt]:
        """The tasks are all classifications, with differing classes and sizes, or all regressions.

        To fail one task and let the others go on, raise `TaskError` whenever it is among `tasks`. Any other
        error stops the run.
        """

    @abstractmethod
    def predict(self, prompts: Sequence[Tensors], items: Tensor) -> Tensor:
        """[prompts, items, classes] probabilities, zero past a task's own classes; or [prompts, items, 1] values.

        Runs without gradients. The prompts are on `device` and of one kind; `items` is on the CPU.
        """

    def bind_prompts(self, prompts: Sequence[Tensors]) -> Callable[[Tensor], Tensor]:
        """`predict` with these prompts, for one block of items after another."""
        return partial(self.predict, prompts)

    def values_kept(self, prompt: Tensors) -> int:
        """How many numbers it keeps for a prompt from one block to the next, if they grow with the graph."""
        return 0


def stack(prompts: Sequence[Tensors], name: str, padding: float = 0.0) -> Tensor:
    """One tensor of every prompt, padded along its first axis."""
    return torch.nn.utils.rnn.pad_sequence([prompt[name] for prompt in prompts], True, padding)


def probabilities(logits: Tensor, counts: Sequence[int]) -> Tensor:
    """The softmax of [tasks, classes, items] logits over each task's own classes, as `predict` returns it."""
    padded = torch.arange(logits.shape[1]) >= torch.tensor(counts)[:, None]
    if padded.any():
        logits = logits.masked_fill(padded[..., None].to(logits.device), -torch.inf)
    return logits.softmax(1).mT
