"""The default tuner, for a model that knows kinds, relations and time.

It mixes its views as `Auto` does. They read summaries at each item's own time. Labels without times also get the views
of the plain graph, which know no time, and so are left out wherever an item has one.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, cached_property

import numpy as np
import torch
from torch import Tensor

from distgp.errors import TaskError
from distgp.formats.manifest import trained_node_types
from distgp.io.tensors import Tensors, prefixed, under
from distgp.sampling.relational import draw_nodes
from distgp.store.cache import release_pages
from distgp.store.reader import NodeTypeIndex
from distgp.tasks.task import Examples, Task
from distgp.tasks.times import with_times
from distgp.tuning.base import C, Prompt, Tuner, probabilities
from distgp.tuning.methods.auto.explanation import Explanation, explain
from distgp.tuning.methods.auto.learner import POOL, fit_task, unlabelled_pool
from distgp.tuning.methods.auto.prompt import ELSEWHERE, HERE, RANKING, bind_scores
from distgp.tuning.methods.auto.ranking import fit_ranking
from distgp.tuning.methods.auto.tuner import LEVELS, AutoConfig, LevelViews
from distgp.tuning.methods.auto.views.base import View
from distgp.tuning.methods.auto.views.linear import LinearView
from distgp.tuning.methods.auto.views.survey import SAMPLE, Survey, continues
from distgp.tuning.methods.relational.described import Described
from distgp.tuning.methods.relational.groups import ColumnGroup, column_groups
from distgp.tuning.methods.relational.kind_views import KindViews
from distgp.tuning.methods.relational.views import GroupScorer, OnRows, PlainScorer, fit_scaler, group_view, scaled

#: Bounds a task's labelled items times their columns. Beyond it, the latest or else random labels are kept.
MAX_VALUES = 1 << 26
#: Multiplies the priors of the plain graph's views, which add up to about as much as the others'.
PLAIN_PRIOR = 3.0
PLAIN_PRIOR_BESIDE_COLUMNS = 0.3
#: The pages of the cache that so many items have read are not worth handing back.
FEW_ITEMS = 256
#: In a prompt: the kind of its items, and each view's scaler.
KIND, SCALERS = "kind", "scalers"


class DescribingTuner(Tuner[C]):
    """Reads items of one kind at a time through the model's summaries."""

    REGRESSION = True

    def kind_of(self, items: Tensor) -> int:
        return int(NodeTypeIndex(self.context.graph.manifest).type_of(items.numpy().ravel()[:1])[0])

    def describe(self, kind: int, items: Tensor) -> Described:
        context = self.context
        if context.reads_before:
            items = torch.column_stack([items[:, :-1], items[:, -1] - 1])
        return Described(context.summariser, context.relational_encoder, context.level, kind, items)


class RelationalAuto(DescribingTuner[AutoConfig]):
    Config = AutoConfig
    CHUNK = 1024
    COST = 5e-4

    def survey(self) -> Tensors:
        state: Tensors = {}
        names = [table.name for table in self.context.graph.manifest.tables]
        for kind in () if self.context.timed else map(names.index, self.context.tables) if names else [0]:
            of_kind: Tensors = {}
            self._plain_level(kind, of_kind).all()
            state |= prefixed(str(kind), of_kind)
        return state

    def _plain_level(self, kind: int, state: Tensors) -> LevelViews:
        context = self.context
        if not context.graph.manifest.tables:
            return LEVELS[context.level](Survey(context, state))
        sample = draw_nodes(context.graph, kind, context.graph.manifest.latest, SAMPLE)
        return KindViews(Survey(context, state, torch.from_numpy(sample)), kind)

    @cached_property
    def _plain(self) -> dict[int, tuple[Tensor, list[View]]]:
        """For each kind with labels without times: unlabelled items, and the plain views. None on another store."""
        found = {}
        for kind in range(len(self.context.graph.manifest.tables) or 1):
            state = under(str(kind), self.state)
            if state and continues(self.context.graph, state["store"]):
                level = self._plain_level(kind, state)
                found[kind] = level.survey.sample[:POOL], level.all()
        return found

    @cached_property
    def _unlabelled(self) -> Callable[[int], Described]:
        return cache(lambda kind: self.describe(kind, self._plain[kind][0]))

    def prepare(self) -> list[str]:
        _ = self._plain
        return []

    def _groups(self, kind: int, regression: bool = False) -> list[ColumnGroup]:
        context = self.context
        is_trained = bool(context.model.record.schedule["steps"]) and kind in trained_node_types(context.graph.manifest)
        encoder = context.relational_encoder.of_type(kind) if is_trained else None
        return column_groups(context.summariser.segments(kind), context.level, encoder, regression)

    def _plain_views(self, items: Described) -> list[View]:
        if items.is_timed or items.kind not in self._plain:
            return []
        _, views = self._plain[items.kind]
        weight = PLAIN_PRIOR_BESIDE_COLUMNS if self._is_tabular(items.kind) else PLAIN_PRIOR
        return [OnRows(f"{view.name}_plain", weight * view.prior, False, view, items.items) for view in views]

    def _is_tabular(self, kind: int) -> bool:
        """Whether its paths lead to numbers, categories or dates, and it is no text or embedding itself."""
        tables = self.context.graph.manifest.tables
        segments = self.context.summariser.segments(kind)
        if not tables or any(segment.part == "vectors" and not segment.path for segment in segments):
            return False
        met = {segment.path[-1].end if segment.path else kind for segment in segments if segment.part == "attributes"}
        return any(tables[other].columns for other in met)

    def fit(self, tasks: Sequence[Task]) -> list[Prompt]:
        return list(map(self._fit, tasks))

    def _fit(self, task: Task) -> Prompt:
        kind = self.kind_of(task.train.items)
        train = self._affordable(task, kind)
        count = len(train.items)
        refine = False
        if task.candidates is not None:
            items = self.describe(kind, torch.cat([train.items, task.candidates]))
        elif task.timed:  # other nodes, most of them long gone or not yet there, are no sample of its items
            items = self.describe(kind, train.items)
        else:
            pool, is_sample = unlabelled_pool(task, self._plain[kind][0])
            unlabelled = self.describe(kind, pool) if pool is task.unlabelled else self._unlabelled(kind)
            items = self.describe(kind, train.items).followed_by(unlabelled)
            refine = self.config.unlabelled and is_sample and self.context.level == "node"
        others = torch.arange(count, len(items)) if len(items) > count else torch.arange(count).flip(0)

        groups = self._groups(kind, task.classes is None)
        scalers = {group.name: fit_scaler(group, group.read(items)[others].to(self.device)) for group in groups}
        views = [group_view(group, items, scalers[group.name], self.device) for group in groups]
        if not views:
            raise TaskError("its items have no column and no link to learn from")
        views += self._plain_views(items)
        on_rows = replace(task, train=Examples(torch.arange(count), train.labels))
        if task.is_ranking:
            prompt = fit_ranking(replace(on_rows, candidates=others), views, self.device)
        else:
            prompt = fit_task(on_rows, views, others, refine, self.device)
        tensors = prompt.tensors | {KIND: torch.tensor(kind)}
        for name in _views_in(prompt.tensors) & scalers.keys():
            tensors |= prefixed(f"{SCALERS}.{name}", scalers[name])
        release_pages()
        return replace(prompt, tensors=tensors)

    def _affordable(self, task: Task, kind: int) -> Examples:
        """Timed labels stand in the order of their times. Each class keeps its share, and at least two labels."""
        train = task.train
        share = MAX_VALUES / (len(train.items) * (self.context.summariser.width(kind) + 1))
        if share >= 1:
            return train
        order = (
            np.arange(len(train.items))[::-1] if task.timed else np.random.default_rng(0).permutation(len(train.items))
        )
        classes = np.zeros(len(order)) if task.classes is None else train.labels.numpy()[order]
        kept = [
            rows[: max(2, int(share * len(rows)))] for rows in (order[classes == one] for one in np.unique(classes))
        ]
        return train.subset(torch.from_numpy(np.sort(np.concatenate(kept))))

    def predict(self, prompts: Sequence[Tensors], items: Tensor) -> Tensor:
        return self.bind_prompts(prompts)(items)

    def bind_prompts(self, prompts: Sequence[Tensors]) -> Callable[[Tensor], Tensor]:
        """The prompts and the items are all of one kind."""
        kind = int(prompts[0][KIND])
        outputs = [len(prompt[f"{HERE}.bias"]) for prompt in prompts]
        scalers = [under(SCALERS, prompt) for prompt in prompts]
        groups = [GroupScorer(one.name, one, [under(one.name, own) for own in scalers]) for one in self._groups(kind)]
        plain = [PlainScorer(f"{view.name}_plain", view) for view in self._plain.get(kind, (None, []))[1]]

        @cache
        def bound(with_plain: bool) -> Callable[[Described], Tensor]:
            return bind_scores(prompts, [*groups, *plain], with_plain)

        def predict(items: Tensor) -> Tensor:
            described = self.describe(kind, items)
            scores = bound(bool(plain) and not described.is_timed)(described)
            if len(items) > FEW_ITEMS:
                release_pages()
            if RANKING in prompts[0]:
                return torch.cat([-scores, scores], 1).sigmoid_().mT
            return scores.mT if outputs[0] == 1 else probabilities(scores, outputs)

        return predict

    def explain(self, prompt: Tensors, examples: Examples | None, items: Tensor, columns: Tensor) -> Explanation:
        """As `Auto.explain`. The views are of one table: the items, the examples, and any unlabelled items."""
        kind = int(prompt[KIND])
        labelled = items[:0] if examples is None else examples.items
        if labelled.shape[1:] != items.shape[1:]:  # labels without times hold as of the store's latest
            labelled = torch.from_numpy(with_times(labelled.numpy(), self.context.graph.manifest.latest))
        described = self.describe(kind, torch.cat([items, labelled]))
        rows = others = torch.arange(len(items), len(described))
        if not described.is_timed and kind in self._plain:
            others = len(described) + torch.arange(len(self._unlabelled(kind)))
            described = described.followed_by(self._unlabelled(kind))
        scalers = under(SCALERS, prompt)
        views = [group_view(group, described, under(group.name, scalers), self.device) for group in self._groups(kind)]
        plain = self._plain_views(described)
        on_rows = examples and Examples(rows, examples.labels)
        return explain(prompt, [*views, *plain], bool(plain), on_rows, others, torch.arange(len(items)), columns)

    def vectors(self, nodes: Tensor) -> Tensor:
        """[nodes, width]: as `Auto.vectors`, for nodes of one kind that the run is about."""
        items = self.describe(self.kind_of(nodes), nodes)
        pool = self._unlabelled(items.kind)
        groups = [group for group in self._groups(items.kind) if group.name != "trees"]
        own = [scaled(fit_scaler(group, group.read(pool)), group.read(items)) * group.prior**0.5 for group in groups]
        plain = [(view.view, view.prior) for view in self._plain_views(items) if isinstance(view, OnRows)]
        more = [view.vectors(nodes).cpu() * prior**0.5 for view, prior in plain if isinstance(view, LinearView)]
        return torch.cat([*own, *more], 1)


def _views_in(prompt: Tensors) -> set[str]:
    return {name.partition(".")[0] for mixture in (HERE, ELSEWHERE) for name in under(mixture, prompt)}
