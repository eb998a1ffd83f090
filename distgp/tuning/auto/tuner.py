"""The default tuner, for plain, typed and timed graphs."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from distgp.errors import InputError, TaskError
from distgp.executor import Executor
from distgp.formats.manifest import Level
from distgp.formats.prompts import TaskType
from distgp.formats.records import ModelRecord
from distgp.io.tensors import Tensors, prefixed, under
from distgp.log import logger
from distgp.ops.grouping import in_groups
from distgp.representation import molecules
from distgp.representation.context import ModelOnGraph
from distgp.representation.graphs import Graphs
from distgp.representation.history import ColumnGroup, SummarisedItems, node_type_of, scaled
from distgp.representation.items import POOL, Representation
from distgp.representation.nodes import Nodes
from distgp.representation.statistics import Vectors
from distgp.sampling.graph import Graph
from distgp.store.cache import release_pages
from distgp.tasks.classes import sentences
from distgp.tasks.items import Items
from distgp.tasks.task import Examples, Task
from distgp.tuning.auto.adapting import WEIGHTS, adapted
from distgp.tuning.auto.earlier import earlier_graph_views, earlier_node_views
from distgp.tuning.auto.importance import CHANGED_ITEMS, UserColumns
from distgp.tuning.auto.kernel import ExactKernel
from distgp.tuning.auto.labels import NearbyPositives, PropagatedLabels
from distgp.tuning.auto.learner import fit_tasks
from distgp.tuning.auto.linear import LinearView, summed_weights
from distgp.tuning.auto.names import NAMES_PRIOR, NamesView
from distgp.tuning.auto.network import Network, network_view
from distgp.tuning.auto.prompt import HERE, RANKING, Explanation, bind_scores, explain, views_in
from distgp.tuning.auto.rankings import fit_ranking
from distgp.tuning.auto.screened import ScreenedRidge, ScreenedTrees
from distgp.tuning.auto.trees import BoostedTrees, TableScorer
from distgp.tuning.auto.view import AddScores, Experts, View
from distgp.tuning.base import Prompt, Tuner, TunerConfig, probabilities
from distgp.tuning.names import NameMatcher
from distgp.tuning.propagation import LabelPropagator

#: The state keeps what `meta` has learned of earlier tasks under this name.
EARLIER = "history"
#: The names, in a prompt that reads histories, of its items' node type and of the scaler of each group of columns.
NODE_TYPE, SCALERS = "kind", "scalers"
#: The most labelled items × history columns in one task. Labels beyond that are left out.
MAX_VALUES = 1 << 26
#: A run with more labels than this grows no trees on histories, because those take nine tenths of the time.
MAX_LABELS_FOR_TREES = 500_000
#: The most tasks × items × columns that are scaled at once.
SCALED_VALUES = 1 << 20
#: A population with fewer items is too small to standardise experts on.
MIN_POPULATION = 32
#: After predicting for at most this many items, the cache's mapped pages are not worth releasing.
FEW_ITEMS = 256
NETWORK_SECONDS = 120.0


class AutoConfig(TunerConfig):
    #: Whether unlabelled items may move the prototypes and set the classes' shares.
    unlabelled: bool = True
    #: The nominal CPU seconds in which a run trains networks, shared equally by its node tasks with many labels. The
    #: default is not saved, so that prompts from before this setting have the same options.
    network_seconds: float = Field(NETWORK_SECONDS, ge=0, exclude_if=NETWORK_SECONDS.__eq__)


class Auto(Tuner[AutoConfig]):
    """Mixes views of the items' `Representation` and of the task's own labels, weighed by cross-validation."""

    Config = AutoConfig
    REGRESSION = True
    TAKES_START = True
    HAS_VIEWS = True
    KNOWS_TIME = True
    READS_NAMES = True
    CHUNK = 1024
    COST = 5e-4

    def __init__(self, config: AutoConfig, context: ModelOnGraph, state: Tensors | None = None) -> None:
        super().__init__(config, context, state)
        self._of_node_type = cache(self._build)
        #: Whether the text model, which embeds the names of classes, has loaded whenever it was needed.
        self._reads_names = True

    @classmethod
    def reads_history(cls, model: ModelRecord, timed: bool) -> bool:
        return model.layout is not None

    @classmethod
    def precompute(cls, graph: Graph, level: Level, executor: Executor) -> None:
        molecules.precompute(graph, level, executor)

    def survey(self) -> Tensors:
        """Return the state to begin with. Building the views adds their statistics to it."""
        return prefixed(EARLIER, self.context.start or {}) | Representation.initial_state(self.context)

    def prepare(self) -> list[str]:
        node_types = len(self.context.graph.manifest.tables) if self.context.model.record.layout else 0
        for node_type in range(node_types or 1):
            representation, views = self._of_node_type(node_type)
        if representation.reads_history or representation.source is None:
            return []
        if representation.is_own_store:
            if not any(isinstance(view, Network) and view.seconds and not view.is_affordable for view in views):
                return representation.source.notes()
            lacking = (
                "Tasks with many labels get no network, because their share of --set network_seconds is too small."
            )
            return [*representation.source.notes(), lacking]
        if self.context.level == "graph" and not under(EARLIER, self.state):
            return []
        return [
            "This is no export of the graph that the prompts were tuned on. That one's structure vectors and labels "
            "say nothing about this one, so they are left out, and the answers come from the other views."
        ]

    def _build(self, node_type: int) -> tuple[Representation, list[View]]:
        """Return the representation of one node type, and its views of the whole graph, which ignore time."""
        representation = Representation(self.context, self.state, node_type)
        views = list(map(view_of, representation.whole_graph))
        source = representation.source
        graph = self.context.graph
        if isinstance(source, Nodes) and self.context.level == "node":
            if representation.is_own_store and graph.manifest.edges:
                standing = partial(representation.standing, prior=source.prior("labels"), portable=False)
                propagator = LabelPropagator(graph)
                views.append(
                    PropagatedLabels(**standing("labels"), propagator=propagator, has_features=source.has_features)
                )
                views.append(NearbyPositives(**standing("labels_nearby"), graph=graph))
                if not representation.reads_history:
                    views.append(network_view(source, representation.whole_graph, self.config.network_seconds))
            if earlier := under(EARLIER, self.state):
                views += earlier_node_views(source, earlier)
        if texts := representation.texts:
            of_names = representation.standing("names", NAMES_PRIOR, True)
            views.append(NamesView(**of_names, vectors=texts.both, matcher=NameMatcher(texts)))
        if isinstance(source, Graphs) and (earlier := under(EARLIER, self.state)):
            views += earlier_graph_views(source, earlier)
        return representation, views

    def views_of(self, items: Items) -> tuple[Representation, list[View]]:
        """Return the representation of items of one node type, and the views of the whole graph that they may use."""
        node_type = node_type_of(self.context.graph, items) if self.context.model.record.layout else 0
        representation, views = self._of_node_type(node_type)
        return representation, [] if items.is_timed else views

    def fit(self, tasks: Sequence[Task]) -> list[Prompt]:
        return in_groups(tasks, self._kin, self._fit_group)

    def _kin(self, task: Task) -> Hashable:
        """Return what is equal for tasks that have the same views and the same unlabelled items."""
        representation, _ = self.views_of(task.some_items)
        has_names = task.descriptions or (representation.texts and any(sentences(task)))
        if has_names or representation.reads_history or task.type is TaskType.RANKING:
            return id(task)
        return None if task.unlabelled is None else task.unlabelled[:POOL].ids.tobytes()

    def _names(self, task: Task, views: Sequence[View]) -> NamesView | None:
        """Return the view of the task's names, if it has any and its items have text."""
        view = next((view for view in views if isinstance(view, NamesView)), None)
        if view is None and task.descriptions:
            raise InputError(
                f'Task "{task.name}" is defined in words, but its items have no text that these prompts read. '
                "Tune afresh, on items with text."
            )
        if view is None or not (task.descriptions or self._reads_names):
            return None
        try:
            return view.of(task)
        except InputError as error:
            if task.descriptions:
                raise
            logger.warning(f"the names of the classes are not used. {error}")
            self._reads_names = False
            return None

    def _fit_group(self, tasks: list[Task]) -> list[Prompt]:
        """Fit tasks of one `_kin`. A ranking comes alone, as does a task that has names or reads histories."""
        first = tasks[0]
        representation, whole_graph = self.views_of(first.some_items)
        if names := self._names(first, whole_graph):
            if not len(first.labelled):
                return [_with_node_type(names.prompt_without_labels(first), representation)]
            # A single label of a class is never held out.
            tasks = [first := names.matcher.completed(first, 1, names.match)]
            whole_graph = [*whole_graph, names]
        if representation.reads_history:
            train = _affordable(first, representation)
            tasks = [first := replace(first, train=Examples(representation.prepared(train.about), train.labels))]
        others, is_sample = _unlabelled(first, representation)
        groups = representation.history(first.type is TaskType.REGRESSION)
        if sum(self.context.task_sizes) > MAX_LABELS_FOR_TREES:
            groups = [group for group in groups if group.suits != "screened trees"]
        scalers = representation.fit_scalers(groups, others)
        views = [view_of(group.vectors(scalers[group.name], others.is_timed, self.device)) for group in groups]
        if representation.reads_history and not views:
            raise TaskError("its items have no column and no link to learn from")
        views += whole_graph
        if first.type is TaskType.RANKING:
            prompts = [fit_ranking(replace(first, candidates=others), views, self.device)]
        else:  # The sampled pairs are not like those that a task will be asked about, so they refine nothing.
            refine = self.config.unlabelled and is_sample and self.context.level != "edge"
            if first.type is TaskType.CLASSIFICATION:
                views = adapted(views, under(f"{EARLIER}.{WEIGHTS}", self.state))
            prompts = fit_tasks(tasks, views, others, refine, self.device)
        if not representation.reads_history:
            return list(prompts)
        tensors = _with_node_type(prompts[0], representation).tensors
        for name in views_in(tensors) & scalers.keys():
            tensors |= prefixed(f"{SCALERS}.{name}", scalers[name])
        importance = _user_columns(representation).weights(self.bind_prompts([tensors]), first.train)
        release_pages()
        return [replace(prompts[0], tensors=tensors, importance=importance)]

    def predict(self, prompts: Sequence[Tensors], items: Tensor) -> Tensor:
        return self.bind_prompts(prompts)(Items(self.context.level, items.numpy()))

    def bind_prompts(self, prompts: Sequence[Tensors]) -> Callable[[Items], Tensor]:
        representation, whole_graph = self._of_node_type(int(prompts[0].get(NODE_TYPE, 0)))
        scalers = [under(SCALERS, prompt) for prompt in prompts if representation.reads_history]
        history = [
            _ScaledByTask(group.name, group.prior, True, group, [under(group.name, own) for own in scalers])
            for group in representation.history()
        ]
        bound = cache(partial(bind_scores, prompts, [*history, *whole_graph]))
        outputs = [len(prompt[f"{HERE}.bias"]) for prompt in prompts]

        def predict(items: Items) -> Tensor:
            scores = bound(representation.is_own_store and not items.is_timed)(representation.prepared(items))
            if history and len(items) > FEW_ITEMS:
                release_pages()
            if RANKING in prompts[0]:
                return torch.cat([-scores, scores], 1).sigmoid_().mT
            return scores.mT if outputs[0] == 1 else probabilities(scores, outputs)

        return predict

    def explain(self, prompt: Tensors, examples: Examples | None, items: Items, columns: Tensor) -> Explanation:
        """Explain one output column for each of the items, by the views and by the task's labelled examples."""
        representation, whole_graph = self.views_of(items)
        labelled = examples.about if examples else items[:0]
        if items.is_timed and not labelled.is_timed:  # Labels without times hold as of the store's latest.
            labelled = labelled.at(self.context.graph.manifest.latest)
        labelled = representation.prepared(labelled)
        scalers = under(SCALERS, prompt)
        history = [
            group.vectors(under(group.name, scalers), items.is_timed, self.device) for group in representation.history()
        ]
        asked = representation.prepared(items)
        found = explain(
            prompt,
            [*map(view_of, history), *whole_graph],
            representation.is_own_store and not items.is_timed,
            examples and Examples(labelled, examples.labels),
            representation.pool if whole_graph else labelled,
            asked,
            columns,
        )
        others = labelled[:: len(labelled) // CHANGED_ITEMS + 1]
        if not (isinstance(asked, SummarisedItems) and isinstance(others, SummarisedItems) and len(others)):
            return found
        user_columns = _user_columns(representation)
        effects = user_columns.effects(self.bind_prompts([prompt]), asked, others.table().mean(1, keepdim=True))
        own = effects[:, torch.arange(len(items)), columns + (RANKING in prompt)]
        return found._replace(columns=dict(zip(user_columns.names, own, strict=True)))

    def values_kept(self, prompt: Tensors) -> int:
        columns = len(prompt.get("labels.propagated.means", ())) + int(prompt.get("network.residual.outputs", 0))
        return self.context.graph.nodes * columns


def _user_columns(representation: Representation) -> UserColumns:
    return UserColumns(representation.context.summariser, representation.node_type)


def _with_node_type(prompt: Prompt, representation: Representation) -> Prompt:
    node_type = {NODE_TYPE: torch.tensor(representation.node_type)} if representation.reads_history else {}
    return replace(prompt, tensors=prompt.tensors | node_type)


def view_of(vectors: Vectors) -> View:
    """Return the view whose experts suit these vectors."""
    standing = (vectors.name, vectors.prior, vectors.portable, vectors.rows)
    if vectors.suits == "forest":
        from distgp.tuning.auto.forest import Forest  # Its libraries take a second to import.

        return Forest(*standing)
    if vectors.suits == "kernel":
        return ExactKernel(*standing)
    if vectors.suits in ("trees", "screened trees"):
        return (BoostedTrees if vectors.suits == "trees" else ScreenedTrees)(*standing)
    linear = LinearView if vectors.suits == "linear" else ScreenedRidge
    traits = (vectors.clustered, vectors.discriminates, vectors.projection)
    return linear(*standing, *traits, knows_outcomes=vectors.knows_outcomes)


def _unlabelled(task: Task, representation: Representation) -> tuple[Items, bool]:
    """Return the other items to fit a task with, and whether they are a sample of the task's population."""
    if task.candidates is not None:
        return representation.prepared(task.candidates), True
    if task.train.about.is_timed:  # Most other nodes are inactive or not yet created, so use the latest labels.
        return task.train.about[::-1], False
    if task.unlabelled is None or len(task.unlabelled) < MIN_POPULATION:
        return representation.pool, task.unlabelled is None
    return representation.prepared(task.unlabelled[:POOL]), True


def _affordable(task: Task, representation: Representation) -> Examples:
    """Return as many training examples as `MAX_VALUES` allows: the latest if they have times, or else random ones.

    Each class keeps its share of the examples, and at least two of them.
    """
    train = task.train
    count = len(train.labels)
    width = representation.context.summariser.width(representation.node_type) if representation.reads_history else 0
    if not width or (share := MAX_VALUES / (count * (width + 1))) >= 1:
        return train
    order = np.arange(count)[::-1] if train.about.is_timed else np.random.default_rng(0).permutation(count)
    classes = np.zeros(count) if task.type is TaskType.REGRESSION else train.labels.numpy()[order]
    kept = [rows[: max(2, int(share * len(rows)))] for rows in (order[classes == one] for one in np.unique(classes))]
    return train.subset(torch.from_numpy(np.sort(np.concatenate(kept))))


@dataclass
class _ScaledByTask(View):
    """A group of a history's columns, for predicting with several tasks that each scale it in their own way."""

    group: ColumnGroup
    #: Each task's scaler, which is empty where the task does not use the group.
    scalers: list[Tensors]

    def _read(self, items: Items, device: torch.device) -> Tensor:
        assert isinstance(items, SummarisedItems)
        return self.group.read(items.summaries).to(device)

    def bind(self, experts: Experts, outputs: int) -> AddScores:
        tasks = [task for task, own in enumerate(experts) if own]
        if self.group.suits == "screened trees":
            scorers = [(task, factor, ScreenedTrees.scorer(own)) for task in tasks for factor, own in experts[task]]
            return partial(self._add_trees, scorers)
        stacked = {
            name: torch.stack([self.scalers[task][name] for task in tasks])[:, None] for name in self.scalers[tasks[0]]
        }
        weights = summed_weights([experts[task] for task in tasks], outputs)
        index = torch.tensor(tasks, device=weights.device)

        def add_scores(total: Tensor, items: Items) -> None:
            x = self._read(items, total.device)
            size = max(1, SCALED_VALUES // x.numel())
            for part in (slice(first, first + size) for first in range(0, len(tasks), size)):
                tables = scaled({name: values[part] for name, values in stacked.items()}, x)
                total.index_add_(0, index[part], weights[part, :, -1:].baddbmm(weights[part, :, :-1], tables.mT))

        return add_scores

    def _add_trees(self, scorers: list[tuple[int, Tensor, TableScorer]], total: Tensor, items: Items) -> None:
        x = self._read(items, total.device)
        for task, factor, scorer in scorers:
            scores = scorer(scaled(self.scalers[task], x).cpu().numpy())
            total[task, : scores.shape[1]].addcmul_(factor, scores.T.to(total.device))
