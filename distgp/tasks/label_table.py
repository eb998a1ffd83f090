"""Read and check a labels table, and merge it with the labels that saved prompts already have.

The table may have one row per task and item, or one column per task, or list positives alone.
"""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from distgp.config import choices
from distgp.errors import InputError
from distgp.formats.manifest import Label, Level
from distgp.formats.prompts import TaskType
from distgp.log import counted
from distgp.settings import MAX_TASKS
from distgp.store.reader import Store
from distgp.tables.columns import summary
from distgp.tables.delimited import Hints
from distgp.tables.labels import find_list
from distgp.tables.limits import MAX_TASK_CLASSES
from distgp.tables.names import MAX_LISTED, abridged, is_unnamed
from distgp.tables.reader import read_table
from distgp.tables.table import Table, as_written, lookalikes
from distgp.tasks.classes import Classes
from distgp.tasks.ids import Ids, item_columns
from distgp.tasks.items import Items, positions_by_code
from distgp.tasks.label_columns import TEST, TRAIN, UNUSED, LabelColumn, LabelRoles, is_blank
from distgp.tasks.task import NEGATIVE_WORDS, POSITIVE_WORDS, UNNAMED, GivenLabels, find_label
from distgp.tasks.times import refuse_periods, time_column

#: The limit on labels × items under `--multi-label`, where every task holds 8 bytes for every item.
MAX_MULTI_LABELS = 500_000_000
_SEVERAL = "If an item may have several labels, pass --multi-label"


@dataclass(frozen=True)
class EarlierLabels:
    """The labels of the saved prompts that are being updated. Tasks are identified by their names as text."""

    #: The `GivenLabels.group` of each task.
    groups: Mapping[str, str | None]
    load: Callable[[str], GivenLabels]
    #: Whether the labels had times, or None if there are no labels yet.
    timed: bool | None
    #: The tasks that are to be included even if the new table does not name them.
    included: Collection[str] = ()

    def get(self, name: Label) -> GivenLabels | None:
        return self.load(str(name)) if str(name) in self.groups else None

    def with_classes(self, defined: Classes) -> "EarlierLabels":
        """Return these labels with the tasks of `--classes` added. A saved task of the same name keeps its labels."""
        tasks = {}
        if list(defined) == [UNNAMED] and list(self.groups.values()) == [None]:
            defined = dict.fromkeys(self.groups, defined[UNNAMED])  # A table that names no task means the only one.
        for name, classes in defined.items():
            nothing = np.zeros(0, np.int64)
            given = GivenLabels(name, sorted(classes), Items.none("node"), nothing, nothing.astype(np.int8))
            given = given._replace(descriptions={str(label): text for label, text in classes.items()})
            if saved := self.get(name):
                if saved.classes is None or saved.group is not None:
                    raise InputError(f'--classes: task "{name}" is a regression or a task of --multi-label. Rename it.')
                given, _ = merged(given, saved, has_split=True)
                if lost := [one for one in saved.descriptions if find_label(one, list(classes)) is None]:
                    raise InputError(
                        f'--classes: lacks the class "{lost[0]}" of the saved task "{name}". List all of its classes; '
                        "or to add a task, give it a new name in a column task."
                    )
            tasks[str(name)] = given
        groups = {**self.groups, **dict.fromkeys(tasks)}
        return EarlierLabels(
            groups, lambda name: tasks.get(name) or self.load(name), self.timed, {*self.included, *tasks}
        )


NO_EARLIER_LABELS = EarlierLabels({}, dict[str, GivenLabels]().__getitem__, None)


def _values(given: GivenLabels) -> np.ndarray:
    return given.labels if given.classes is None else np.array(given.classes, np.float32)[given.labels]


def _spelled_like(label: Label, earlier: GivenLabels) -> Label:
    """Return a new label as a task's earlier classes spell it. In a ranking from words, "yes" means its one class."""
    classes = earlier.classes or []
    if len(earlier.descriptions) == 1 and str(label).strip().casefold() in POSITIVE_WORDS:
        (label,) = earlier.descriptions
    if (index := find_label(label, classes)) is not None:
        return classes[index]
    is_integer = str(label).removeprefix("-").isdecimal() and str(int(label)) == str(label)
    return int(label) if is_integer and isinstance(classes[0], int) else str(label)


def _labels_of_both(earlier: GivenLabels, new: GivenLabels) -> tuple[list[Label] | None, np.ndarray]:
    """Return the classes and the labels of the earlier rows followed by the new ones.

    Whole numbers become values if the other rows have fractions, and text if the other rows have words.
    """
    if earlier.classes is None or new.classes is None:
        return None, np.concatenate([_values(earlier), _values(new)])
    spelled = [*earlier.classes, *(_spelled_like(label, earlier) for label in new.classes)]
    if any(isinstance(label, str) for label in spelled):
        spelled = list(map(str, spelled))
    classes = sorted(set(spelled))
    index_of = {label: index for index, label in enumerate(classes)}
    indices = np.array([index_of[label] for label in spelled])
    return classes, indices[np.concatenate([earlier.labels, new.labels + len(earlier.classes)])]


def _defined(given: GivenLabels) -> np.ndarray:
    """Return the indices of the classes that `--classes` has defined."""
    return np.flatnonzero([str(label) in given.descriptions for label in given.classes or ()])


def merged(earlier: GivenLabels, new: GivenLabels, has_split: bool) -> tuple[GivenLabels, np.ndarray]:
    """Merge a task's new labels into its earlier ones.

    A new row replaces the earlier row of the same item, and keeps that row's split unless the new table `has_split`.

    Returns:
        The merged labels, and each merged row's position among the new rows, or -1.
    """
    classes, labels = _labels_of_both(earlier, new)
    count = len(earlier.items)
    replaced = new.items.positions_in(earlier.items)
    split = new.split if has_split else np.where(replaced >= 0, np.r_[earlier.split, new.split][replaced], new.split)
    items = Items.concat([earlier.items, new.items])
    rows = np.r_[np.arange(count), count + np.flatnonzero(replaced < 0)]
    rows[replaced[replaced >= 0]] = count + np.flatnonzero(replaced >= 0)
    rows = rows[(items.times[rows] if items.is_timed else items[rows].codes()).argsort(kind="stable")]
    both = earlier._replace(classes=classes, items=items, labels=labels, split=np.concatenate([earlier.split, split]))
    both = both.take(rows)
    if classes is not None and both.group is None:  # A correction may have emptied a class.
        used = np.union1d(both.labels, _defined(both))
        both = both._replace(classes=[classes[index] for index in used], labels=used.searchsorted(both.labels))
    return both, np.maximum(rows - count, -1)


class TaskRows(NamedTuple):
    """One task's checked rows, with its classes numbered as a tuner sees them."""

    name: Label
    #: The classes, or None for a regression. A ranking has one class, with the label 1, and any other has the label 0.
    classes: list[Label] | None
    items: Items
    labels: np.ndarray
    split: np.ndarray
    given: GivenLabels

    @property
    def type(self) -> TaskType:
        return TaskType.of(self.classes)

    def subset(self, rows: np.ndarray) -> "TaskRows":
        """Return the task with only some of its rows. Its `given` labels stay complete."""
        return self._replace(items=self.items[rows], labels=self.labels[rows], split=self.split[rows])


class LabelTable:
    """The checked tasks of a labels table. Rows without any label are left out, whatever else they hold."""

    def __init__(
        self,
        source: Any,
        store: Store,
        level: Level | None,
        skip_unknown: bool,
        regression: bool | None,
        multi_label: bool | None,
        hints: Hints | None = None,
        earlier: EarlierLabels = NO_EARLIER_LABELS,
    ) -> None:
        """Read the table `source`. If that is None, the only tasks are those that `earlier` has `included`."""
        self._earlier = earlier
        self._multi_label = multi_label
        self.name = "--classes"
        self.level: Level = "node"
        self.timed = bool(earlier.timed)
        self.tasks: list[TaskRows] = []
        #: Lines that tell the user how the table was read. Unlike the `notes`, they are not saved.
        self.summary: list[str] = []
        self.notes: list[str] = []
        if source is not None:
            self._read(read_table(source, "labels", hints), store, level, skip_unknown, regression)
        named = {str(task.name) for task in self.tasks}
        for given in (earlier.load(name) for name in earlier.groups if name in earlier.included and name not in named):
            is_one_label = given.group is not None
            self.tasks.append(_as_one_label(given) if is_one_label else _checked(given, lambda _: self.name))
        shown = [_described(task) for task in self.tasks if str(task.name) in named or task.given.descriptions]
        self.summary += [f"Tasks: {abridged(shown, MAX_LISTED)}."] if shown else []

    def _read(
        self, table: Table, store: Store, level: Level | None, skip_unknown: bool, regression: bool | None
    ) -> None:
        self.level, id_columns = item_columns(table, store, level)
        self._roles = roles = LabelRoles.of(table, id_columns, time_column(table, store.manifest, id_columns, True))
        self.timed = roles.time is not None
        if self._earlier.timed not in (None, self.timed):
            had = "had" if self._earlier.timed else "had no"
            raise InputError(f"{table.name}: the prompts' labels {had} times. Give these in the same form.")
        if (self.timed or self.level != "node") and any(
            self._earlier.load(name).descriptions for name in list(self._earlier.included)[:1]
        ):
            raise InputError(f"{table.name}: --classes is for labels of nodes, without times. Leave it out.")
        self.summary = [summary(table, table.has_header), roles.described(table)]
        if (span := store.manifest.time) and not self.timed:
            refuse_periods(table, span, roles.left_out, roles.labels)
            self.summary.append(
                f"The labels have no times, so they hold as of {span.show(span.last)}, the store's latest."
            )
        self.name = table.name
        self.notes += [table.warning] if table.warning else []
        table, headers = roles.with_labels(table)
        self._table = table = self._filled_rows(table, headers)
        self._items, known = Ids(store, self.level).resolve(table, id_columns, skip_unknown, roles.time)
        if not known.all():
            self.notes.append(f"Skipped {(~known).sum():,} rows of {table.name} with unknown ids.")
        self._split = roles.splits(table)
        if unused := int((self._split == UNUSED).sum()):
            self.notes.append(f"Skipped {counted(unused, 'row')} of {table.name} that no mask marks.")
        is_used = known & (self._split != UNUSED)
        unlabelled = []
        is_only_group = len(headers) == 1 and roles.task is None
        for name, rows, column in _find_tasks(table, roles.task, headers, regression):
            rows = rows[is_used[rows] & (column.codes[rows] >= 0)]
            names_none = name == UNNAMED or UNNAMED in self._earlier.included
            if is_only_group and names_none and list(self._earlier.groups.values()) == [None]:
                (name,) = self._earlier.groups  # If either side names no task, both mean the only one.
            if len(rows) and self._multi_label and not self._is_one_question(column, rows):
                is_bare = is_only_group and f"{name}/" not in self._earlier.groups.values()
                self.tasks += self._one_task_per_label("" if is_bare else f"{name}/", column, rows)
            elif len(rows) and (task := self._read_task(name, column, rows)):
                self.tasks.append(task)
            else:
                unlabelled.append(name)
        if not self.tasks:
            raise InputError(f"{table.name}: has no label for any item of the store. Fill some in.")
        if unlabelled:
            self.notes.append(f'Left out {counted(len(unlabelled), "task")} without labels, such as "{unlabelled[0]}".')
        self.notes += lookalikes([task.name for task in self.tasks], "the tasks")

    def _is_one_question(self, column: LabelColumn, rows: np.ndarray) -> bool:
        """Return whether the rows are yes-or-no answers to one named task, which `--multi-label` leaves as it is."""
        is_named = self._roles.task is not None or column.table.find("label") is None
        answers = {column.cells[code].casefold() for code in np.unique(column.codes[rows])}
        return is_named and not column.holds_lists and answers <= {*POSITIVE_WORDS, *NEGATIVE_WORDS}

    def _filled_rows(self, table: Table, headers: list[str]) -> Table:
        filled = np.zeros(len(table.data), bool)
        for header in headers:
            filled |= ~is_blank(table, header)
        if not filled.any():
            raise InputError(f'{table.name}: the column "{headers[0]}" has no label. Fill some in.')
        if filled.all():
            return table
        self.notes.append(f"Skipped {counted(int((~filled).sum()), 'row')} of {table.name} without a label.")
        return table.take(np.flatnonzero(filled))

    def _distinct(self, name: Label, rows: np.ndarray, labels: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
        """Find the distinct items among `rows`, and refuse an item whose rows disagree.

        Returns:
            The position in `rows` of each distinct item's first row, and the index of each row's item among those.
        """
        items = self._items[rows]
        _, first, group = np.unique(items.codes(), return_index=True, return_inverse=True)
        if items.is_timed:  # Sort by time, and then by row. Internal ids would differ between exports.
            order = np.lexsort((first, items.times[first]))
            first = first[order]
            group = order.argsort()[group]
        split = self._split[rows]
        other_label = np.zeros(len(rows), bool) if labels is None else labels != labels[first][group]
        conflicts = other_label | (split != split[first][group])
        if conflicts.any():
            row = conflicts.argmax()
            raise InputError(
                f'{self._table.place(rows[row])}: task "{name}" has this item at '
                f"{self._table.place(rows[first[group[row]]])} too, with another label or split. Keep one of them."
                + f" {_SEVERAL}."
                * bool(other_label[row] and not self._multi_label)
            )
        return first, group

    def _read_task(self, name: Label, column: LabelColumn, rows: np.ndarray) -> TaskRows | None:
        """Return one checked task with its repeated rows merged, or None if none of its rows has a label."""
        earlier = self._earlier.get(name)
        rows, labels, found = column.read(rows, earlier)
        if not len(rows):
            return None
        if found is not None:
            self._refuse_lists(column, rows)
        first, _ = self._distinct(name, rows, labels)
        rows = rows[first]
        given = GivenLabels(name, found, self._items[rows], labels[first], self._split[rows])
        if earlier:
            given, positions = merged(earlier, given, bool(self._roles.split))
            rows = np.r_[rows, rows.min()][positions]
        if given.group is not None:
            return _as_one_label(given)
        return _checked(given, lambda row: self._table.place(rows.min() if row is None else rows[row]))

    def _refuse_lists(self, column: LabelColumn, rows: np.ndarray) -> None:
        """Refuse cells that hold lists of labels, since each combination would become a class of its own."""
        if column.holds_lists:
            raise InputError(f'{self.name}: column "{column.name}" holds lists. {_SEVERAL}.')
        if self._multi_label is not None:
            return
        codes, first = np.unique(column.codes[rows], return_index=True)
        if (position := find_list([column.cells[code] for code in codes])) is not None:
            raise InputError(
                f'{self._table.place(rows[first[position]])}: "{column.cells[codes[position]][:60]}" looks like a list '
                f"of labels. {_SEVERAL}; if it names one class, pass --no-multi-label."
            )

    def _one_task_per_label(self, prefix: str, column: LabelColumn, rows: np.ndarray) -> Iterator[TaskRows]:
        """Yield a binary task for each label. Its class is 1 for the items with that label, and 0 for the others."""
        first, item_of_row = self._distinct(prefix.removesuffix("/") or column.name, rows, None)
        codes, cell_of_row = np.unique(column.codes[rows], return_inverse=True)
        items_of_cell = [item_of_row[found] for found in positions_by_code(cell_of_row)]
        members: dict[str, list[np.ndarray]] = {}
        for labels, found in zip(column.lists(codes), items_of_cell, strict=True):
            for label in labels:
                members.setdefault(label, []).append(found)
        if len(members) * len(first) > MAX_MULTI_LABELS:
            raise InputError(
                f"{self.name}: {len(members):,} labels on {len(first):,} items are more than the "
                f"{MAX_MULTI_LABELS:,} pairs that --multi-label takes. Give positives alone, as task and id."
            )
        nobody = np.zeros(len(first), np.int64)
        blank = GivenLabels("", [0, 1], self._items[rows[first]], nobody, self._split[rows[first]], prefix)
        siblings = [name for name, group in self._earlier.groups.items() if group == prefix]
        for name in siblings:
            members.setdefault(name.removeprefix(prefix), [nobody[:0]])
        untrained = []
        for name, label in sorted(zip(_task_names(prefix, list(members)), members, strict=True)):
            has_it = nobody.copy()
            has_it[np.concatenate(members[label])] = 1
            given = blank._replace(name=name, labels=has_it)
            if (earlier := self._earlier.get(name)) is None and siblings:  # No earlier item had this label.
                earlier = self._earlier.load(siblings[0])
                earlier = earlier._replace(name=name, labels=np.zeros_like(earlier.labels))
            if earlier:
                given, _ = merged(earlier, given, bool(self._roles.split))
            if given.labels[given.split == TRAIN].any() or str(name) in siblings:
                yield _as_one_label(given)
            else:
                untrained.append(name)
        if untrained:
            self.notes.append(
                f'Left out {counted(len(untrained), "label")} that no training item has, such as "{untrained[0]}".'
            )


def _checked(given: GivenLabels, place: Callable[[int | None], str]) -> TaskRows:
    """Check a task's labels and number its classes. `place` says where a label was given, or with None the first."""
    name, found, items, labels, split, *_ = given
    if found is None:
        if (split == TRAIN).sum() < 2:
            raise InputError(f'{place(None)}: task "{name}" has fewer than two training items. Label more.')
        return TaskRows(name, None, items, labels, split, given)
    defined = _defined(given)
    is_known = np.isin(labels, defined)
    if len(defined) == 1:  # A ranking may be told "no", and be tested against any other class.
        is_known |= np.isin([str(label).casefold() for label in found], NEGATIVE_WORDS)[labels] | (split == TEST)
    if len(defined) and not is_known.all():
        row = int(is_known.argmin())
        known = choices(given.descriptions if len(defined) > 1 else ["yes", "no"], found[labels[row]])
        raise InputError(
            f'{place(row)}: "{found[labels[row]]}" is none of the --classes of task "{name}". Add it there, or choose '
            f"from: {known}."
        )
    trained = np.union1d(labels[split == TRAIN], defined)
    if not 1 <= len(trained) <= MAX_TASK_CLASSES:
        raise InputError(
            f'{place(None)}: task "{name}" trains on {len(trained):,} classes. The limit is 1 to {MAX_TASK_CLASSES:,}.'
        )
    numbered = np.where(np.isin(labels, trained), np.searchsorted(trained, labels), -1)
    unseen = numbered < 0
    if len(trained) == 1:
        numbered += 1
        unseen &= split != TEST
    if unseen.any():
        row = int(unseen.argmax())
        raise InputError(
            f'{place(row)}: class "{found[labels[row]]}" of task "{name}" has no training item. Label one, or remove '
            "the class."
        )
    numbered = labels if np.array_equal(numbered, labels) else numbered
    return TaskRows(name, [found[index] for index in trained], items, numbered, split, given)


def _as_one_label(given: GivenLabels) -> TaskRows:
    """Return the binary task for one label of `--multi-label`. It is a ranking if all training items have the label."""
    name, _, items, labels, split, *_ = given
    classes = np.unique(labels[split == TRAIN]).tolist()
    if given.classes != [0, 1] or 1 not in classes:
        raise InputError(f'Task "{name}" says which items have that label. Give it only 1 and 0, and keep some 1.')
    kept = (labels == 1) | (split == TEST) if len(classes) == 1 else slice(None)
    return TaskRows(name, classes, items[kept], labels[kept], split[kept], given)


def _task_names(prefix: str, labels: list[str]) -> list[Any]:
    """Return the task name for each label of `--multi-label`. Without a prefix, integer labels stay integers."""
    if prefix:
        return [prefix + label for label in labels]
    return as_written(pa.array(labels, pa.string())).to_pylist()


def _described(task: TaskRows) -> str:
    holds = "numbers" if task.classes is None else counted(len(task.classes), "class")
    return f'"{task.name}" ({holds})'


def _find_tasks(
    table: Table, task: str | None, headers: list[str], regression: bool | None
) -> Iterator[tuple[Label, np.ndarray, LabelColumn]]:
    """Yield each task's name, its rows, and the column that holds its labels."""
    for header in headers:
        column = LabelColumn(table, header, regression)
        if task is None:
            is_nameless = len(headers) == 1 and is_unnamed(header)
            yield UNNAMED if is_nameless else header, np.arange(len(table.data)), column
            continue
        names = table.written(task)
        table.refuse(names.is_null().to_numpy(False), task, "{} names no task. Fill it in.")
        encoded = names.dictionary_encode()
        if len(encoded.dictionary) > MAX_TASKS:
            raise InputError(
                f'{table.name}: column "{task}" names more tasks than the limit of {MAX_TASKS:,}. Split it.'
            )
        rows_by_task = positions_by_code(encoded.indices.to_numpy())
        for name, rows in zip(encoded.dictionary.to_pylist(), rows_by_task, strict=True):
            yield name, rows, column
