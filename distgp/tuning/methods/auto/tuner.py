"""The default tuner."""

from collections.abc import Callable, Sequence
from functools import cached_property

import torch
from torch import Tensor

from distgp.executor import Executor
from distgp.formats.manifest import Level
from distgp.io.tensors import Tensors, prefixed, under
from distgp.representation import molecules
from distgp.sampling.batches import to_device
from distgp.sampling.graph import Graph
from distgp.tasks.task import Examples, Task
from distgp.tuning.base import Prompt, Tuner, TunerConfig, probabilities
from distgp.tuning.methods.auto.explanation import Explanation, explain
from distgp.tuning.methods.auto.learner import POOL, fit_task, unlabelled_pool
from distgp.tuning.methods.auto.prompt import HERE, RANKING, bind_scores
from distgp.tuning.methods.auto.ranking import fit_ranking
from distgp.tuning.methods.auto.views.base import View
from distgp.tuning.methods.auto.views.earlier import earlier_graph_views, earlier_node_views
from distgp.tuning.methods.auto.views.graphs import GraphViews
from distgp.tuning.methods.auto.views.linear import LinearView
from distgp.tuning.methods.auto.views.nodes import NodeViews
from distgp.tuning.methods.auto.views.pairs import PairViews
from distgp.tuning.methods.auto.views.survey import Survey

LevelViews = NodeViews | PairViews | GraphViews
LEVELS: dict[str, type[LevelViews]] = {"node": NodeViews, "edge": PairViews, "graph": GraphViews}
#: Where the state keeps what `meta` has learned.
HISTORY = "history"


class AutoConfig(TunerConfig):
    #: Whether unlabelled items may move the prototypes and set the classes' shares.
    unlabelled: bool = True


class Auto(Tuner[AutoConfig]):
    Config = AutoConfig
    REGRESSION = True
    TAKES_START = True
    READS_STRUCTURE = True
    CHUNK = 1024
    COST = 5e-4

    @classmethod
    def precompute(cls, graph: Graph, level: Level, executor: Executor) -> None:
        molecules.precompute(graph, level, executor)

    def survey(self) -> Tensors:
        state = prefixed(HISTORY, to_device(self.context.start or {}, self.device))
        _all_views(LEVELS[self.context.level](Survey(self.context, state)), state)
        return state

    @cached_property
    def _level(self) -> LevelViews:
        return LEVELS[self.context.level](Survey(self.context, self.state))

    @cached_property
    def _views(self) -> list[View]:
        return _all_views(self._level, self.state)

    def prepare(self) -> list[str]:
        _ = self._views
        if self._level.survey.same_store:
            return self._level.notes()
        if self.context.level == "graph" and not under(HISTORY, self.state):
            return []
        return [
            "This is no export of the graph that the prompts were tuned on. That one's structure vectors and labels "
            "say nothing about this one, so they are left out, and the answers come from the other views."
        ]

    def fit(self, tasks: Sequence[Task]) -> list[Prompt]:
        if tasks[0].is_ranking:
            return [fit_ranking(task, self._views, self.device) for task in tasks]
        # The sample of pairs is no sample of what a task will be asked about.
        refine = self.config.unlabelled and self.context.level != "edge"
        pools = (unlabelled_pool(task, self._level.survey.sample) for task in tasks)
        return [
            fit_task(task, self._views, pool, refine and is_sample, self.device)
            for task, (pool, is_sample) in zip(tasks, pools, strict=True)
        ]

    def predict(self, prompts: Sequence[Tensors], items: Tensor) -> Tensor:
        return self.bind_prompts(prompts)(items)

    def bind_prompts(self, prompts: Sequence[Tensors]) -> Callable[[Tensor], Tensor]:
        scores = bind_scores(prompts, self._views, self._level.survey.same_store)
        outputs = [len(prompt[f"{HERE}.bias"]) for prompt in prompts]

        def predict(items: Tensor) -> Tensor:
            found = scores(items)
            if RANKING in prompts[0]:
                return torch.cat([-found, found], 1).sigmoid_().mT
            return found.mT if outputs[0] == 1 else probabilities(found, outputs)

        return predict

    def explain(self, prompt: Tensors, examples: Examples | None, items: Tensor, columns: Tensor) -> Explanation:
        """Of one output column for each of the items."""
        survey = self._level.survey
        return explain(prompt, self._views, survey.same_store, examples, survey.sample[:POOL], items, columns)

    def vectors(self, items: Tensor) -> Tensor:
        """[items, width]: the views' vectors side by side, so that each one's products count by its prior."""
        views = [view for view in self._views if isinstance(view, LinearView)]
        return torch.cat([view.vectors(items) * view.prior**0.5 for view in views], 1)

    def values_kept(self, prompt: Tensors) -> int:
        return self.context.graph.nodes * len(prompt.get("labels.propagated.means", ()))


def _all_views(level: LevelViews, state: Tensors) -> list[View]:
    views = level.all()
    history = under(HISTORY, state)
    if history and isinstance(level, NodeViews):
        views += earlier_node_views(level, history)
    if history and isinstance(level, GraphViews):
        views += earlier_graph_views(level, history)
    return views
