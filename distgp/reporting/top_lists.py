"""The first top lists of saved prompts, as `predict --top` gives them."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import groupby

import numpy as np
import pyarrow as pa

from distgp.executor import Executor
from distgp.prediction.answers import AnswerLabels, Answers, AnswerTable
from distgp.prediction.selection import PromptReader, SavedTask, saved_tasks
from distgp.prediction.top_items import TopItems
from distgp.prediction.top_links import TopLinks
from distgp.reporting.page import Cell, Element, HtmlTable, Note, Section, clipped, formatted
from distgp.reporting.task_order import in_order, is_unreliable
from distgp.sampling.graph import LocalGraph
from distgp.store.reader import Store
from distgp.tasks.items import Ids
from distgp.tasks.population import Population
from distgp.tasks.task import positive_class
from distgp.tuning.links.index import Links
from distgp.tuning.methods import TUNERS
from distgp.tuning.saved import SavedPrompts
from distgp.tuning.spec import TunerSpec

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


def top_lists_section(saved: SavedPrompts, store: Store) -> Section:
    manifest = store.manifest
    record = saved.record
    command = f"`distgp predict --top {LENGTH}` writes them all."
    if manifest.decoded_bytes > MAX_BYTES or (record.links and (manifest.graphs or manifest.edges > MAX_LINKS)):
        return Section("Top lists", "", [Note(f"This store is too large to rank here. {command}")])
    by_record = {id(task.record): task for task in saved_tasks(saved, None)}
    chosen = in_order([task.record for task in by_record.values()])[: 1 if record.links else TASKS]
    chosen = [task for task in chosen if task.kind == chosen[0].kind]
    tasks = [_with_listed_classes(by_record[id(task)]) for task in chosen]
    spec, _ = saved.prepared(LocalGraph(store), Executor())
    ids = Ids(store, record.level)
    if record.links:
        answers, caption = _of_links(spec, PromptReader(saved.folder), tasks)
    else:
        answers, caption = _of_items(spec, PromptReader(saved.folder), tasks, ids)
    table = AnswerTable(ids, AnswerLabels(tasks, chosen), ranked=True)
    lists = pa.concat_tables([table.schema.empty_table(), *map(table.of, answers)]).to_pylist()
    return Section("Top lists", "", [_as_table(lists, tasks, bool(record.links), f"{caption} {command}")])


def _with_listed_classes(task: SavedTask) -> SavedTask:
    positive = positive_class(task.record.classes)
    first = range(min(CLASSES, len(task.record.classes or [None])))
    return replace(task, classes=tuple(first) if positive is None else (positive,))


def _of_links(spec: TunerSpec, reader: PromptReader, tasks: Sequence[SavedTask]) -> tuple[Iterable[Answers], str]:
    sources = np.random.default_rng(0).permutation(Links(spec.graph.store).of_kind(0))[:SOURCES]
    return TopLinks(spec, reader, tasks, LENGTH).answers(sources, Executor()), "The best new links of random sources."


def _of_items(
    spec: TunerSpec, reader: PromptReader, tasks: Sequence[SavedTask], ids: Ids
) -> tuple[Iterable[Answers], str]:
    population = Population(spec.graph.store, spec.level)
    caption = "The best items that each of the first tasks has no label for."
    if spec.level == "edge" or TUNERS[spec.method].COST > TUNERS["auto"].COST:
        items = population.sample(np.zeros(0, np.int64))[0][:COSTLY_SAMPLE]
        caption = f"{caption[:-1]}, among {len(items):,} random ones."
    elif ids.rows:
        items = ids.rows.index.nodes_of(ids.rows.names.index(str(tasks[0].record.kind)))
    else:
        items = np.arange(spec.graph.graphs if spec.level == "graph" else spec.graph.nodes)
    if spec.timed:
        items = ids.at_latest(items)
        caption += " They are as of the store's latest time."
    top = TopItems(spec, reader, tasks, LENGTH, population)
    return top.answers(lambda: iter([items]), len(items), Executor()), caption


def _as_table(lists: list[dict], tasks: Sequence[SavedTask], of_links: bool, caption: str) -> Element:
    unreliable = {str(task.record.name) for task in tasks if is_unreliable(task.record)}

    def subject(row: dict) -> tuple[str, object]:
        if of_links:
            return str(row["task"]), row["src"]
        return str(row["task"]), "highest values" if row["score"] is None else row["label"]

    def entry(row: dict) -> str:
        ids = [row["dst"]] if of_links else [row[name] for name in ("id", "graph", "src", "dst") if name in row]
        value = formatted(row["label"]) if row["score"] is None else f"{row['score']:.0%}"
        return f"{' – '.join(clipped(one, ID_CHARACTERS) for one in ids)} ({value})"

    rows: list[list[str | Cell]] = []
    for (task, about), entries in groupby(lists, subject):
        name = Cell(f"{clipped(task)} (unreliable)", "bad") if task in unreliable else clipped(task)
        rows.append([name, clipped(about), ", ".join(map(entry, entries))])
    header = ["for task", "source" if of_links else "class", f"top {LENGTH}, with scores"]
    return HtmlTable("", header, rows, text_columns=(0, 1, 2), caption=caption, visible_rows=len(rows))
