"""The first top lists of saved prompts, as `predict --top` gives them."""

from collections.abc import Sequence
from itertools import groupby

import numpy as np
import pyarrow as pa

from distgp.executor import Executor
from distgp.formats.prompts import TaskRecord
from distgp.log import muted
from distgp.prediction.query import Query
from distgp.prediction.selection import PromptsOnStore, SavedTask, saved_tasks
from distgp.reporting.page import Cell, Element, HtmlTable, Note, Section, clipped, formatted
from distgp.reporting.task_order import in_order, is_unreliable
from distgp.sampling.graph import LocalGraph
from distgp.settings import Question
from distgp.store.reader import Store
from distgp.tables.delimited import Hints
from distgp.tasks.ids import Ids
from distgp.tasks.items import Items
from distgp.tasks.population import Population
from distgp.tasks.task import positive_class
from distgp.tuning.links.index import Links
from distgp.tuning.methods import TUNERS
from distgp.tuning.prompt_set import PromptSet

LENGTH = 10
#: The tasks that get lists, the classes of each, and for links the sources.
TASKS = 6
CLASSES = 3
SOURCES = 8
#: Lists may take the tuner's arrays to be worked out again, so a larger store gets none.
MAX_BYTES = 128 << 20
MAX_LINKS = 2_000_000
#: A tuner that costs more than the default one ranks only a sample of so many items.
COSTLY_SAMPLE = 500
ID_CHARACTERS = 40


def top_lists_section(saved: PromptSet, store: Store) -> Section:
    manifest = store.manifest
    record = saved.record
    command = f"`distgp predict --top {LENGTH}` writes them all."
    if manifest.decoded_bytes > MAX_BYTES or (record.links and (manifest.graphs or manifest.edges > MAX_LINKS)):
        return Section("Top lists", "", [Note(f"This store is too large to rank here. {command}")])
    by_record = {id(task.record): task for task in saved_tasks(saved, None)}
    chosen = in_order([task.record for task in by_record.values()])[: 1 if record.links else TASKS]
    chosen = [task for task in chosen if task.kind == chosen[0].kind]
    tasks = [by_record[id(task)] for task in chosen]
    items, caption = _asked_items(saved, store, [task.record for task in tasks])
    with muted():
        prompts = PromptsOnStore(saved, saved.visible(store))
        question = Question(task=[str(task.name) for task in chosen], top=LENGTH, label="1" if record.links else None)
        spec, _ = saved.prepared(LocalGraph(prompts.store), Executor())
        tables = Query(prompts, question, items, Hints()).tables(spec, Executor())
        rows = [row for table in tables for row in table.to_pylist()]
    lists = [row for task in tasks for row in rows if _is_listed(row, task.record)]
    return Section("Top lists", "", [_as_table(lists, tasks, bool(record.links), f"{caption} {command}")])


def _is_listed(row: dict, task: TaskRecord) -> bool:
    """Return whether a row belongs to a list that is shown for the task: its positive class, or else its first ones."""
    if str(row["task"]) != str(task.name) or task.classes is None:
        return str(row["task"]) == str(task.name)
    positive = positive_class(task.classes)
    listed = task.classes[:CLASSES] if positive is None else [task.classes[positive]]
    return row["label"] in listed or row["label"] in map(str, listed)


def _asked_items(saved: PromptSet, store: Store, tasks: Sequence[TaskRecord]) -> tuple[pa.Table | None, str]:
    """Return a table of the items to rank, or None for the tasks' own populations; and a caption that says which."""
    record = saved.record
    ids = Ids(store, record.level)
    if record.links:
        sources = np.random.default_rng(0).permutation(Links(store).of_kind(0))[:SOURCES]
        return pa.table(ids.columns(Items("edge", np.stack([sources] * 2, 1)))).select(
            ["src"]
        ), "The best new links of random sources."
    caption = "The best items that each of the first tasks has no label for"
    as_of = " They are as of the store's latest time." * record.timed
    is_costly = record.level == "edge" or saved.tuner_class.COST > TUNERS["auto"].COST
    if not is_costly or all(task.population for task in tasks):
        return None, f"{caption}.{as_of}"
    items = Population(store, record.level).sample(Items.none(record.level))[0][:COSTLY_SAMPLE]
    return pa.table(ids.columns(items)), f"{caption}, among {len(items):,} random ones.{as_of}"


def _as_table(lists: list[dict], tasks: Sequence[SavedTask], of_links: bool, caption: str) -> Element:
    unreliable = {str(task.record.name) for task in tasks if is_unreliable(task.record)}

    def subject(row: dict) -> tuple[str, object]:
        if of_links:
            return str(row["task"]), row["src"]
        return str(row["task"]), "highest values" if row["score"] is None else row["label"]

    def entry(row: dict) -> str:
        ids = [row["dst"]] if of_links else [row[name] for name in ("id", "graph", "src", "dst") if name in row]
        value = formatted(row.get("value", row["label"])) if row["score"] is None else f"{row['score']:.0%}"
        return f"{' – '.join(clipped(one, ID_CHARACTERS) for one in ids)} ({value})"

    rows: list[list[str | Cell]] = []
    for (task, about), entries in groupby(lists, subject):
        name = Cell(f"{clipped(task)} (unreliable)", "bad") if task in unreliable else clipped(task)
        rows.append([name, clipped(about), ", ".join(map(entry, entries))])
    header = ["for task", "source" if of_links else "class", f"top {LENGTH}, with scores"]
    return HtmlTable("", header, rows, text_columns=(0, 1, 2), caption=caption, visible_rows=len(rows))
