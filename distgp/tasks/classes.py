"""Tasks that are defined in words: the table of `--classes`, and the sentence that stands for each class."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from distgp.errors import InputError
from distgp.formats.manifest import Label, Manifest
from distgp.formats.prompts import TaskType
from distgp.log import logger
from distgp.settings import MAX_TASKS
from distgp.tables import names
from distgp.tables.delimited import Hints
from distgp.tables.labels import spelling
from distgp.tables.limits import MAX_TASK_CLASSES
from distgp.tables.reader import read_table
from distgp.tables.table import Table, as_written
from distgp.tasks.items import positions_by_code
from distgp.tasks.label_columns import is_blank
from distgp.tasks.task import NEGATIVE_WORDS, POSITIVE_WORDS, UNNAMED, Task

#: The sentence that stands for a class. Any description follows it.
TEMPLATE = "This is about {}."
#: A name such as 7, B or x12 is a code, which says nothing of its class.
_CODE = re.compile(r"[-+]?[A-Za-z]?[- ]?[\d.,]*|\W*")
_FILE = re.compile(r"\.(csv|tsv|txt|parquet)(\.\w+)?$", re.IGNORECASE)
#: Each task's classes, with their descriptions, by the task's name. A class without a description has "".
Classes = dict[Label, dict[Label, str]]


def check_has_text(manifest: Manifest, place: object) -> None:
    """Refuse to define tasks in words on a store whose nodes have no text."""
    if not manifest.node_features.text_model:
        raise InputError(
            f"{place}: its nodes have no text to compare the names of classes with. Shard it again with a column "
            '"text" in --nodes, or name that column with --text, or give the texts as --texts FILE.'
        )


def tables_with_text(manifest: Manifest) -> list[str]:
    return [table.name for table in manifest.tables if any(column.type == "text" for column in table.columns)]


def type_with_text(manifest: Manifest) -> int | None:
    """Return the node type that has text, if there are several types and only one of them does."""
    if manifest.kinds and manifest.node_features.text_model and len(manifest.reading.open_kinds) == 1:
        return 1 - manifest.kinds.index(manifest.reading.open_kinds[0])
    found = tables_with_text(manifest)
    return [table.name for table in manifest.tables].index(found[0]) if len(found) == 1 else None


def _words(name: Label) -> str:
    """Return a name as words, or "" if it is a code, or means only yes or no."""
    words = " ".join(str(name).replace("_", " ").split())
    is_answer = words.casefold() in (*POSITIVE_WORDS, *NEGATIVE_WORDS, UNNAMED)
    return "" if is_answer or _CODE.fullmatch(words) else words


def _sentence(task: Label, label: Label, description: str) -> str:
    words = _words(task if str(label).strip().casefold() in POSITIVE_WORDS and not description else label)
    return f"{TEMPLATE.format(words) if words else ''} {description}".strip()


def sentences(task: Task) -> list[str]:
    """Return the sentence for each of a task's classes, or "" where there are no words. A ranking has one.

    The class "yes" of a ranking or of a binary task takes the task's name.
    """
    classes = (task.classes or [])[task.type is TaskType.RANKING :]
    name = task.name if len(classes) <= 2 else ""
    return [_sentence(name, label, task.descriptions.get(str(label), "")) for label in classes]


def classes_table(classes: Sequence[str] | Mapping[str, str]) -> pa.Table:
    """Return the table of a list of names, or of a mapping from names to descriptions."""
    descriptions = classes.values() if isinstance(classes, Mapping) else [""] * len(classes)
    columns = {"label": classes, "description": (one or "" for one in descriptions)}
    return pa.table({name: pa.array(map(str, cells), pa.string()) for name, cells in columns.items()})


def _as_table(source: Any, hints: Hints) -> Table:
    """Read the classes. They may also be a mapping, or a list of strings that are not the names of table files."""
    is_list = isinstance(source, list | tuple) and all(isinstance(one, str) for one in source)
    if isinstance(source, Mapping) or (is_list and not any(map(_FILE.search, source))):
        source = classes_table(source)
    return read_table(source, "classes", replace(hints, has_words=True))


def read_classes(source: Any, hints: Hints) -> Classes:
    """Read and check a table with the column label, and optionally task and description."""
    table = _as_table(source, hints)
    task, described = table.find("task"), table.find("description")
    others = [name for name in table.data.column_names if name not in (task, described) and not table.is_index(name)]
    column = table.find("label") or (others[0] if len(others) == 1 else described if not others else None)
    if column is None:
        raise InputError(
            f'{table.name}: has the columns {names.listing(table.data.column_names)}, but none is "label". Give it a '
            "header with label, and optionally task and description."
        )
    described = None if described == column else described
    roles = {"task": task, "label": column, "description": described}
    said = "; ".join(f'{role} = "{name}"' for role, name in roles.items() if name)
    left_out = [name for name in others if name != column]
    logger.info(f"{table.name}: {said}{f'; left out {names.listing(left_out)}' if left_out else ''}.")
    table.refuse(is_blank(table, column), column, "{} names no class. Fill it in, or remove the row.")
    if task is None:
        return {UNNAMED: _of_task(table, column, described, UNNAMED)}
    table.refuse(is_blank(table, task), task, "{} names no task. Fill it in.")
    tasks = table.written(task).dictionary_encode()
    if len(tasks.dictionary) > MAX_TASKS:
        raise InputError(f"{table.name}: names more tasks than the limit of {MAX_TASKS:,}. Split it.")
    rows = zip(tasks.dictionary.to_pylist(), positions_by_code(tasks.indices.to_numpy()), strict=True)
    return {name: _of_task(table.take(own), column, described, name) for name, own in rows}


def _of_task(table: Table, column: str, described: str | None, task: Label) -> dict[Label, str]:
    """Return one task's classes with their descriptions, given its rows."""
    count = len(table.data)
    if count > MAX_TASK_CLASSES:
        raise InputError(f'{table.name}: task "{task}" has {count:,} classes. The limit is {MAX_TASK_CLASSES:,}.')
    written = [name.strip() for name in table.strings(column).to_pylist()]
    _, first, same = np.unique(list(map(spelling, written)), return_index=True, return_inverse=True)
    table.refuse(first[same] != np.arange(count), column, "{} repeats a class of its task. Keep one of the two rows.")
    descriptions = table.strings(described).fill_null("").to_pylist() if described else [""] * count
    found = dict(zip(as_written(pa.array(written)).to_pylist(), map(str.strip, descriptions), strict=True))
    is_mute = np.array([not _sentence(task if count <= 2 else "", *one) for one in found.items()])
    if count == 2 and not is_mute.all():  # The class "no" of a binary task needs no words.
        is_mute &= [name.casefold() not in NEGATIVE_WORDS for name in written]
    table.refuse(is_mute, column, "{} does not say what the class is about. Name it in words, or describe it.")
    return found
