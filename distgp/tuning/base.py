"""The interface of a tuning method, and the `TunerSpec` from which each worker builds its own tuner."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar, Generic, TypeVar, cast

import torch
from torch import Tensor

from distgp.config import Config, MethodDefaults
from distgp.executor import Executor, pause
from distgp.formats.manifest import Level, Manifest
from distgp.formats.prompts import ColumnWeight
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

#: The most items in one call of `Tuner.predict`.
BLOCK = 8192
#: The share of a GPU that a worker needs. Tuning uses little of one, so up to four workers may share it.
GPU_SHARE = 0.25
#: The placeholder for the model of link prompts, which have none and never read it.
NO_MODEL = cast(Model, None)


class TunerConfig(Config):
    """A method's own settings. Users give them with `--set`."""


C = TypeVar("C", bound=TunerConfig)


@dataclass(frozen=True)
class Prompt:
    """All that one task has learned. With the model and the tuner's `state`, it can score any item."""

    tensors: Tensors
    #: JSON values for the user, such as what the tuner chose.
    notes: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class ValidatedPrompt(Prompt):
    """A prompt that its tuner has cross-validated and calibrated. For any other prompt, the runner does that."""

    evidence: Evidence = field(default_factory=Evidence)
    #: The class shares that its probabilities assume, if the tuner has estimated them.
    shares: list[float] | None = None
    #: Whether it beats chance on another store, as `TaskRecord.portable` describes.
    portable: bool | None = None
    #: The user's columns that it relies on, if the tuner can tell.
    importance: list[ColumnWeight] = field(default_factory=list)
    #: Its scores, if the tuner has held out test items of its own.
    tested: TaskScores = field(default_factory=lambda: TaskScores({}))


class Tuner(MethodDefaults, ABC, Generic[C]):
    """A tuning method, which fits a chunk of tasks at once. No task's result may depend on the rest of its chunk."""

    Config: ClassVar[type[TunerConfig]] = TunerConfig
    #: The levels of the tasks that it can tune.
    LEVELS: ClassVar[tuple[Level, ...]] = ("node", "edge", "graph")
    #: Whether it can predict values as well as classes.
    REGRESSION: ClassVar[bool] = False
    #: Whether it needs a pretrained model.
    NEEDS_MODEL: ClassVar[bool] = True
    #: Whether it can begin from the result of `distgp meta`.
    TAKES_START: ClassVar[bool] = False
    #: Whether it reads the views of a representation, which are then computed for a store that the model lacks.
    HAS_VIEWS: ClassVar[bool] = False
    #: Whether it accepts labels with times. Only built-in tuners can, because only they read an item's history.
    KNOWS_TIME: ClassVar[bool] = False
    #: Whether it takes classes that only their names define. Any other tuner is given pseudo-labels for those.
    READS_NAMES: ClassVar[bool] = False
    #: The most padded training examples in one chunk.
    CHUNK: ClassVar[int] = 4096
    #: The approximate CPU seconds per training example, which `--workers auto` uses to size a job.
    COST: ClassVar[float] = 1e-4

    def __init__(self, config: C, context: ModelOnGraph, state: Tensors | None = None) -> None:
        self.config = config
        self.context = context
        self.device = context.device
        #: The tensors that all tasks of a run share. They are saved with the prompts.
        self.state: Tensors = to_device(self.survey() if state is None else state, self.device)

    @classmethod
    def reads_history(cls, model: ModelRecord, timed: bool) -> bool:
        """Return whether it answers from each item's history, given its model and whether its labels have times."""
        return False

    @classmethod
    def reads_structure(cls, model: Model, manifest: Manifest) -> bool:
        """Return whether it needs a store's structure vectors. Only then are they saved with its prompts."""
        return cls.HAS_VIEWS or model.reads_structure(manifest)

    @classmethod
    def precompute(cls, graph: Graph, level: Level, executor: Executor) -> None:
        """Fill the host cache with costly results that depend only on the store. The driver calls this first."""

    @cached_property
    def normaliser(self) -> Normaliser:
        """The normaliser that `ModelOnGraph.fit_normaliser` has put in `state`, or else one that changes nothing."""
        return Normaliser(under(NORMALISER, self.state))

    def survey(self) -> Tensors:
        """Return the `state`, fitted to the graph without labels. It runs once for tuning, and never for predicting."""
        return {}

    def prepare(self) -> list[str]:
        """Compute the arrays that all chunks read, before workers start on them. Return any notes for the user."""
        return []

    @abstractmethod
    def fit(self, tasks: Sequence[Task]) -> list[Prompt]:
        """Return a prompt for each task.

        The tasks are either all regressions, or all classifications, which may differ in their classes and sizes. To
        fail one task and let the others go on, raise `TaskError` whenever it is among `tasks`. Any other error stops
        the run.
        """

    @abstractmethod
    def predict(self, prompts: Sequence[Tensors], items: Tensor) -> Tensor:
        """Score items with several prompts. It runs without gradients.

        Args:
            prompts: The prompts' tensors, on `device`. Their tasks are all of one type.
            items: The [n] nodes or graphs, or [n, 2] pairs, on the CPU.

        Returns:
            The [prompts, n, classes] probabilities, which are zero past a task's own classes; or [prompts, n, 1]
            values.
        """

    def bind_prompts(self, prompts: Sequence[Tensors]) -> Callable[[Items], Tensor]:
        """Return a function that predicts with these prompts, block by block. Only that function sees items' times."""
        return lambda items: self.predict(prompts, items.tensor)

    def values_kept(self, prompt: Tensors) -> int:
        """Return how many numbers it caches for a prompt between blocks, if that grows with the graph."""
        return 0


def stack(prompts: Sequence[Tensors], name: str, padding: float = 0.0) -> Tensor:
    """Stack the tensor `name` of every prompt, padding each along its first axis."""
    return torch.nn.utils.rnn.pad_sequence([prompt[name] for prompt in prompts], True, padding)


def probabilities(logits: Tensor, counts: Sequence[int]) -> Tensor:
    """Turn [tasks, classes, items] logits into what `predict` returns, given each task's number of classes."""
    padded = torch.arange(logits.shape[1]) >= torch.tensor(counts)[:, None]
    if padded.any():
        logits = logits.masked_fill(padded[..., None].to(logits.device), -torch.inf)
    return logits.softmax(1).mT


@dataclass
class TunerSpec(PicklesFieldsOnly):
    """All that is needed to build a tuner, in a form that can be sent to workers.

    The fields other than `method`, `options` and `state` are explained in `ModelOnGraph`.
    """

    method: str
    options: Mapping[str, Any]
    model: Model
    graph: Graph
    level: Level
    device: str = "cpu"
    seed: int = 0
    start: Tensors | None = None
    #: The tuner's `state`, or None until `prepared` has fitted it.
    state: Tensors | None = None
    timed: bool = False
    tables: Sequence[str] = ()
    reads_before: bool = False
    few_items: bool = False
    resident: bool = False
    task_sizes: Sequence[int] = ()

    @cached_property
    def tuner(self) -> Tuner:
        tuner = tuner_class(self.method)
        device = torch.device(self.device)
        tasks = (self.start, self.timed, self.tables, self.reads_before, self.few_items, self.resident)
        context = ModelOnGraph(self.model, self.graph, self.level, device, self.seed, *tasks, self.task_sizes)
        return tuner(tuner.Config.parse(self.options, "tune"), context, self.state)

    def prepared(self) -> tuple["TunerSpec", list[str]]:
        """Fit the state and cache the shared arrays. Return this spec, and the tuner's notes for the user."""
        notes = self.tuner.prepare()
        self.state = {name: tensor.cpu() for name, tensor in self.tuner.state.items()}
        return self, notes

    @torch.no_grad()
    def bind_prompts(self, prompts: Sequence[Tensors]) -> Callable[[Items], Tensor]:
        """Call `Tuner.bind_prompts` with prompts that are on the CPU. The outputs come back to the CPU."""
        if self.device != "cpu":
            prompts = [to_device(prompt, torch.device(self.device)) for prompt in prompts]
        predict = torch.no_grad()(self.tuner.bind_prompts(prompts))

        def on_block(items: Items) -> Tensor:
            pause()
            outputs = predict(items).cpu()
            pause()
            return outputs

        return on_block

    def predict(self, prompts: Sequence[Tensors], items: Items) -> Tensor:
        """Return the outputs of `Tuner.predict` for any number of items. Prompts and outputs are on the CPU."""
        blocks = list(map(self.bind_prompts(prompts), items.blocks(BLOCK) if len(items) else [items]))
        return blocks[0] if len(blocks) == 1 else torch.cat([block.mT for block in blocks], 2).mT
