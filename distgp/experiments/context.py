"""The base class of experiments, the context that a job gives them, and helpers for their options and scores."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from distgp.config import Config, did_you_mean, resolve_settings
from distgp.errors import InputError
from distgp.executor import Executor
from distgp.io.location import Location
from distgp.nn.model import Model
from distgp.pretraining.spec import PretrainSpec
from distgp.sampling.graph import Graph, LocalGraph
from distgp.store.reader import Store
from distgp.tasks.metrics import TestSet
from distgp.tasks.task import Task
from distgp.tuning.base import TunerSpec
from distgp.tuning.methods import TUNERS

Rows = list[dict[str, Any]]


@dataclass(frozen=True)
class ExperimentContext:
    #: The job's stores by name, in its order.
    stores: dict[str, Store]
    #: The results of the job's "pretrain", "meta" and "tune" sections, where it has them.
    outputs: dict[str, Location]
    executor: Executor
    seed: int

    def graph(self, store: str) -> Graph:
        if store not in self.stores:
            raise InputError(f'experiment: the job has no store "{store}". {did_you_mean(store, self.stores)}')
        return LocalGraph(self.stores[store], self.executor.device)

    def model(self) -> Model:
        """Return the model of the job's "pretrain" section."""
        if "pretrain" not in self.outputs:
            raise InputError('experiment: it uses the job\'s model, so the job needs a "pretrain" section.')
        return Model.load(self.outputs["pretrain"])

    def starmap(self, function: Callable[..., Any], items: Iterable[tuple]) -> Iterator[Any]:
        """Yield `function(*item)` for each item, in order. What a `partial` binds is sent to each worker only once."""
        return self.executor.map(lambda call, item: call(*item), function, items)


class Experiment(Config, ABC):
    """One protocol or diagnostic. Its fields are the settings of a job's `experiment` section."""

    @abstractmethod
    def run(self, context: ExperimentContext) -> Rows:
        """Return the rows of the results table, as dictionaries of numbers and strings."""


def check_pretrain(method: str, options: dict[str, Any]) -> dict[str, Any]:
    PretrainSpec.resolve(method, options, place="experiment.pretrain")
    return options


def tuner_options(method: str, options: Mapping[str, Any], place: str = "experiment.tune") -> dict[str, Any]:
    """Validate a tuner's options, which may name a preset, and return them in full as JSON values."""
    (own,) = resolve_settings(TUNERS[method], options, place)
    return own.model_dump(mode="json")


def tune_and_score(spec: TunerSpec, tasks: list[Task], test_set: TestSet) -> list[dict[str, float]]:
    """Fit the tasks, and return each one's scores on the test set."""
    prompts = [prompt.tensors for prompt in spec.tuner.fit(tasks)]
    return [task.scores for task in test_set.score(spec.predict(prompts, test_set.items))]
