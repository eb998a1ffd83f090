"""The tasks of `tune --questions`, whose labels are measured in the store's own history at many past times."""

from collections.abc import Iterator, Mapping
from functools import cache, partial
from typing import Any, Self

import numpy as np
import pyarrow as pa
from pydantic import Field, model_validator

from distgp.errors import InputError
from distgp.formats.manifest import Label
from distgp.formats.prompts import Asked, Measure
from distgp.io.yaml_file import read_yaml
from distgp.log import counted
from distgp.sampling.graph import LocalGraph
from distgp.settings import Time
from distgp.store.cache import release_pages
from distgp.store.reader import Store
from distgp.tables.hashing import mix_hashes
from distgp.tables.names import MAX_LISTED, abridged
from distgp.tables.times import read_time
from distgp.tasks.events import Events, Measurer, duration
from distgp.tasks.ids import Ids
from distgp.tasks.items import Items
from distgp.tasks.label_columns import TRAIN
from distgp.tasks.label_table import EarlierLabels
from distgp.tasks.table import TableTasks
from distgp.tasks.task import GivenLabels, check_precision

#: By default a task gets about this many labels, or fewer if all tasks together would get more than the second number.
TASK_LABELS, RUN_LABELS = 30_000, 3_200_000
#: The labels are spread over at least this many times if the history has them, and over at most the second number.
MIN_TIMES, MAX_TIMES = 10, 2000
#: The most values of the column that `each` names.
MAX_VALUES = 1000


class Question(Asked):
    """One question, as the user writes it."""

    predict: Measure
    each: str | None = None
    #: The first and the last time at which labels are built, and about how many a task gets.
    since: Time | None = None
    until: Time | None = None
    labels: int | None = Field(None, ge=MIN_TIMES, le=10_000_000)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not self.predict.next or self.predict.last:
            raise ValueError('"predict" looks ahead, so it needs "next", such as "next: 30d", and no "last"')
        if any(condition.next or not condition.is_comparison for condition in self.where):
            raise ValueError('"where" looks back, so it takes no "next", and needs "above", "below" or "equals"')
        return self


def read_questions(source: Any) -> dict[str, tuple[Question, str]]:
    """Read a YAML file or a mapping. Return each question by its name, with the place that messages call it."""
    file = read_yaml(source, "questions", "churn") if isinstance(source, str) else None
    content = file.content if file else source
    if not (content and isinstance(content, Mapping) and all(isinstance(one, Mapping) for one in content.values())):
        raise InputError(
            f'{source if file else "--questions"}: must map each name to a question, with "for" and "predict".'
        )
    questions = {}
    for name, values in content.items():
        place = f'{file.file} line {file.lines.get((name,), 1)}, question "{name}"' if file else f'question "{name}"'
        questions[str(name)] = Question.parse(values, place), place
    return questions


def _past_times(question: Question, measurer: Measurer) -> range:
    """Return the times whose windows are complete, latest first. The windows do not overlap."""
    span = measurer.span
    window = duration(str(question.predict.next), span)
    rows = measurer.events(question.predict)
    first, last = int(rows.times[0]), rows.last_time(window)
    since = first if question.since is None else read_time(question.since, "since", span)
    until = last if question.until is None else read_time(question.until, "until", span)
    if question.since and question.until and since > until:
        raise InputError('"since" is later than "until". Exchange them.')
    times = range(min(last - window, until, measurer.latest_time(question.where)), max(first, since) - 1, -window)
    if len(times) < 2:
        limits = ' within "since" and "until"' * bool(question.since or question.until)
        raise InputError(
            f'its window of {question.predict.next} is too long for the history. "{question.predict.rows}" runs from '
            f"{span.show(first)} to {span.show(last)}, and two whole windows must fit{limits}. Shorten it."
        )
    return times[:MAX_TIMES]


def _measured(
    question: Question, measurer: Measurer, events: Events, groups: int, count: int
) -> tuple[Items, np.ndarray]:
    """Return about `count` items at past times, in the order of time, and their [groups, items] labels.

    Where there are more, they are chosen by their hashes. That depends neither on a label nor on the export.
    """
    times = _past_times(question, measurer)
    parts: list[tuple[Items, np.ndarray]] = []
    for time in times:
        items = measurer.population(question.where, time)
        draws = mix_hashes(measurer.graph.node_hashes[measurer.nodes[items]], time % 2**63)
        items = items[draws.argsort()[: count // min(len(times), MIN_TIMES)]]
        labels = measurer.measure(question.predict, events, time, items, groups).astype(np.float32)
        parts.insert(0, (Items("node", measurer.nodes[items]).at(time), labels))
        if sum(len(items) for items, _ in parts) >= count:
            break
    return Items.concat([items for items, _ in parts]), np.hstack([labels for _, labels in parts])


def _tasks(name: str, question: Question, names: list[str], items: Items, labels: np.ndarray) -> Iterator[GivenLabels]:
    """Yield a question's task for each of the `names` whose labels are not all the same."""
    is_comparison = question.predict.is_comparison
    for value, own in zip(names, labels, strict=True):
        is_known = ~np.isnan(own)
        own = own[is_known]
        if len(own) and np.ptp(own):
            task = f"{name}/{value}" if question.each else name
            check_precision(own[: 0 if is_comparison else None], f'task "{task}"')
            about = items if is_known.all() else items[is_known]
            own = own.astype(np.int64) if is_comparison else own
            yield GivenLabels(task, [0, 1] if is_comparison else None, about, own, np.full(len(own), TRAIN, np.int8))


def _why_nothing(question: Question, labels: np.ndarray) -> str:
    if not labels.size:
        return 'no item exists and meets "where" at any past time'
    if np.isnan(labels).all():
        return f"no item has a row to take the {question.predict.function} of, at any past time"
    if not question.predict.is_comparison:
        return "its value is the same for all items at all past times"
    return f"it has no {'negatives' if np.nanmin(labels) else 'positives'} among {counted(labels.shape[1], 'label')}"


class QuestionTasks(TableTasks):
    """The tasks of some questions. Each is about the items that meet its `where`, which `predict` measures again."""

    def __init__(self, source: Any, store: Store) -> None:
        questions = read_questions(source)
        measurer_of = cache(partial(Measurer, LocalGraph(store)))
        tasks: dict[str, GivenLabels] = {}
        self._asked: dict[Label, Asked] = {}
        notes = []
        for name, (question, place) in questions.items():
            try:
                own, note = self._build(name, question, measurer_of(question.table), len(questions))
            except InputError as error:
                raise InputError(f"{place}: {error}") from None
            if repeated := tasks.keys() & {task.name for task in own}:
                raise InputError(f'{place}: another question has a task "{repeated.pop()}" too. Rename one of them.')
            tasks |= {str(task.name): task for task in own}
            asked = Asked.model_validate({"for": question.table, "where": question.where})
            self._asked |= dict.fromkeys((task.name for task in own), asked)
            notes.append(note)
        super().__init__(
            None, store, earlier=EarlierLabels(dict.fromkeys(tasks), tasks.__getitem__, True, tasks.keys())
        )
        self.notes = notes + self.notes
        release_pages()
        self._hide_later_rows()

    @staticmethod
    def _build(name: str, question: Question, measurer: Measurer, questions: int) -> tuple[list[GivenLabels], str]:
        """Return one question's tasks, and a note on their labels.

        `questions` is the number of questions in the run, which share its budget of labels equally.
        """
        events, names = measurer.events(question.predict), [name]
        if question.each:
            events, names = measurer.grouped(question.predict, question.each)
        if not 0 < len(names) <= MAX_VALUES:
            raise InputError(f'"{question.each}" has {len(names):,} values, and "each" takes 1 to {MAX_VALUES:,}.')
        count = question.labels or min(TASK_LABELS, max(RUN_LABELS // questions // len(names), TASK_LABELS // 10))
        items, labels = _measured(question, measurer, events, len(names), count)
        if not (tasks := list(_tasks(name, question, names, items, labels))):
            raise InputError(f"{_why_nothing(question, labels)}, so there is nothing to learn. Change the question.")
        first, last = map(measurer.span.show, items.times[[0, -1]].tolist())
        note = f'Question "{name}": {counted(len(tasks), "task")} with up to {len(items):,} labels, at '
        note += f"{counted(len(np.unique(items.times)), 'time')} from {first} to {last}."
        if left_out := sorted({f"{name}/{value}" for value in names if question.each} - {task.name for task in tasks}):
            note += f" Left out {abridged(left_out, MAX_LISTED)}, whose labels are all the same."
        return tasks, note

    def given(self, index: int) -> None:
        return None

    def asked(self, name: Label) -> Asked:
        return self._asked[name]

    def exported(self) -> Iterator[pa.Table]:
        """Yield each task's labels as a labels table. Its column `split` says which of them were scored."""
        ids = Ids(self.population.store, "node", self.tables)
        ids.show_times(np.concatenate([np.unique(task.items.times) for task in self._tasks]))
        label_type = np.int64 if all(task.classes for task in self._tasks) else np.float64
        for task, is_tested in zip(self._tasks, self._tested, strict=True):
            columns = {"task": pa.repeat(task.name, len(is_tested)), **ids.columns(task.items)}
            split = pa.array(["train", "test"]).take(is_tested.astype(np.int8))
            yield pa.table(columns | {"label": task.labels.astype(label_type), "split": split})
