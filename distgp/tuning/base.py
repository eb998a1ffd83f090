"""What a tuning method is, and the form in which it travels to workers with all that it needs."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar, Generic, TypeVar, cast

import torch
from torch import Tensor

from distgp.config import Config, MethodDefaults
from distgp.executor import Executor, pause
from distgp.formats.manifest import Level
from distgp.formats.records import ModelRecord
from distgp.io.tensors import Tensors, under
from distgp.nn.features import Normaliser
from distgp.nn.model import Model
from distgp.representation.context import NORMALISER, ModelOnGraph, PicklesFieldsOnly
from distgp.sampling.batches import to_device
from distgp.sampling.graph import Graph
from distgp.tasks.items import Items
from distgp.tasks.metrics import Evidence, TaskScores
from distgp.tasks.task import Task
from distgp.tuning.methods import tuner_class

#: Items per call of `Tuner.predict`.
BLOCK = 8192
#: Tuning fills little of a GPU, so up to four workers may share one.
GPU_SHARE = 0.25
#: Stands for the model of link prompts, which have none and never read it.
NO_MODEL = cast(Model, None)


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
    #: Its scores, if the tuner has held out test items of its own.
    tested: TaskScores = field(default_factory=lambda: TaskScores({}))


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
    #: Whether it takes labels with times. It must then read nothing that is later than an item's time.
    KNOWS_TIME: ClassVar[bool] = False
    #: Padded training examples per chunk.
    CHUNK: ClassVar[int] = 4096
    #: Rough seconds of one core per training example, from which `--workers auto` decides.
    COST: ClassVar[float] = 1e-4

    def __init__(self, config: C, context: ModelOnGraph, state: Tensors | None = None) -> None:
        self.config = config
        self.context = context
        self.device = context.device
        #: Shared by all tasks of a run and saved with them.
        self.state: Tensors = to_device(self.survey() if state is None else state, self.device)

    @classmethod
    def reads_history(cls, model: ModelRecord, timed: bool) -> bool:
        """Return whether it answers from each item's history, given its model and whether its labels have times."""
        return False

    @classmethod
    def precompute(cls, graph: Graph, level: Level, executor: Executor) -> None:
        """Fan out any costly work that depends on the store alone, into the host cache. Runs on the driver, first."""

    @cached_property
    def normaliser(self) -> Normaliser:
        """What `ModelOnGraph.fit_normaliser` has put in `state`; without that, it changes nothing."""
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

    def bind_prompts(self, prompts: Sequence[Tensors]) -> Callable[[Items], Tensor]:
        """Return `predict` for these prompts, for one block of items after another. Only this is given any times."""
        return lambda items: self.predict(prompts, items.tensor)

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


@dataclass
class TunerSpec(PicklesFieldsOnly):
    method: str
    options: Mapping[str, Any]
    model: Model
    graph: Graph
    level: Level
    device: str = "cpu"
    seed: int = 0
    start: Tensors | None = None
    #: The tuner's `state`; None until `prepared` has surveyed the graph.
    state: Tensors | None = None
    #: Whether the labels have times.
    timed: bool = False
    #: In a typed graph: the tables that the tasks are about.
    tables: Sequence[str] = ()
    #: Whether timed items are read just before their times; see `Hidden.reads_before`.
    reads_before: bool = False
    #: Whether only a few items will be asked about, so that arrays which the cache lacks are not worth building.
    few_items: bool = False

    @cached_property
    def tuner(self) -> Tuner:
        tuner = tuner_class(self.method)
        device = torch.device(self.device)
        tasks = (self.start, self.timed, self.tables, self.reads_before, self.few_items)
        context = ModelOnGraph(self.model, self.graph, self.level, device, self.seed, *tasks)
        return tuner(tuner.Config.parse(self.options, "tune"), context, self.state)

    def prepared(self) -> tuple["TunerSpec", list[str]]:
        """This spec with its state fitted and its shared arrays cached, and the tuner's notes for the user."""
        notes = self.tuner.prepare()
        self.state = {name: tensor.cpu() for name, tensor in self.tuner.state.items()}
        return self, notes

    @torch.no_grad()
    def bind_prompts(self, prompts: Sequence[Tensors]) -> Callable[[Items], Tensor]:
        """`Tuner.bind_prompts`, from and to the CPU."""
        placed = [{name: tensor.to(self.device) for name, tensor in prompt.items()} for prompt in prompts]
        predict = torch.no_grad()(self.tuner.bind_prompts(placed))

        def on_block(items: Items) -> Tensor:
            pause()
            outputs = predict(items).cpu()
            pause()
            return outputs

        return on_block

    def predict(self, prompts: Sequence[Tensors], items: Items) -> Tensor:
        """`Tuner.predict` for any number of items, from and to the CPU."""
        blocks = list(map(self.bind_prompts(prompts), items.blocks(BLOCK) if len(items) else [items]))
        return blocks[0] if len(blocks) == 1 else torch.cat([block.mT for block in blocks], 2).mT
