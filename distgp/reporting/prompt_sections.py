"""The report's sections on tuned prompts: the headline results, the first top lists, and each task's scores."""

import math
from collections.abc import Sequence
from itertools import groupby

import numpy as np
import pyarrow as pa
import torch

from distgp.executor import Executor
from distgp.formats.prompts import PromptsRecord, TaskRecord
from distgp.io.tensors import Tensors
from distgp.log import counted, muted
from distgp.prediction.query import Query
from distgp.prediction.selection import PromptsOnStore, SavedTask, saved_tasks
from distgp.reporting import charts
from distgp.reporting.page import (
    Cell,
    Element,
    HtmlTable,
    Listing,
    Note,
    Picture,
    Section,
    Tiles,
    clipped,
    formatted,
    notes,
    quoted,
)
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
from distgp.tuning.scores import (
    IMPORTANCE,
    MAIN_METRICS,
    ORDER,
    SCORES,
    SHARES,
    families,
    main_metric,
    score_rows,
    title,
)

#: For a metric, the name and the title of the constant answer's score that is shown beside it.
CONSTANTS = {"accuracy": ("majority", "majority class"), "mae": ("mean_mae", "training mean")}
MAX_ROWS = 2000
MAX_NOTES = 12
LISTED_COLUMNS = 5
#: The number of pictures in one row. The prompts come first, and the weakest tasks' confusion matrices fill the rest.
PICTURES = 3
#: The most tokens of a prompt graph that are drawn.
MAX_TOKENS = 100
LIST_LENGTH = 10
#: The most tasks that get top lists, the most classes of each, and the number of sources for link prompts.
LIST_TASKS = 6
LIST_CLASSES = 3
LIST_SOURCES = 8
#: The largest store that gets top lists, since those may need the tuner's arrays to be computed again.
MAX_BYTES = 128 << 20
MAX_LINKS = 2_000_000
#: The size of the sample that is ranked if the tuner costs more than the default one.
COSTLY_SAMPLE = 500
ID_CHARACTERS = 40


def is_unreliable(task: TaskRecord) -> bool:
    """Return whether a task is known to be unreliable. Prompts of format version 1 did not record that."""
    return task.reliable is False


def _strength(task: TaskRecord) -> float:
    """Return the key by which tasks are sorted, where higher is better. An error is relative to the training mean's."""
    metric = main_metric(task)
    if metric is None:
        return task.deviations or 0.0
    if metric != "mae":
        return task.scores[metric]
    if constant := task.scores.get("mean_mae", 1.0):
        return -task.scores["mae"] / constant
    return -math.inf if task.scores["mae"] else 0.0


def by_metric(tasks: Sequence[TaskRecord]) -> dict[str | None, list[TaskRecord]]:
    """Group the tasks that have a prompt by their main metric, strongest first. Unscored tasks have the key None."""
    ranked = sorted((task for task in tasks if task.error is None), key=_strength, reverse=True)
    groups = {metric: [task for task in ranked if main_metric(task) == metric] for metric in (*MAIN_METRICS, None)}
    return {metric: group for metric, group in groups.items() if group}


def in_order(tasks: Sequence[TaskRecord]) -> list[TaskRecord]:
    """Return the tasks in the report's order: the reliable ones first, and among those the strongest."""
    return sorted((task for group in by_metric(tasks).values() for task in group), key=is_unreliable)


def score_text(metric: str, value: float | None) -> str:
    if value is None:
        return "–"
    if metric.startswith(SHARES):
        return f"{value:.1%}"
    return f"{value:.3f}" if 0.01 <= abs(value) < 1000 else formatted(value)


def difference(metric: str, score: float, floor: float | None, unit: str = "") -> Cell:
    if floor is None:
        return Cell("–")
    gap = score - floor
    text = score_text(metric, abs(gap))
    if metric.startswith(SHARES):
        text = f"{100 * abs(gap):.1f}{unit}"
        gap = round(gap, 3)
    if not gap:
        return Cell(text)
    sign = "+" if gap > 0 else "−"
    return Cell(sign + text, "good" if (gap < 0) == (metric == "mae") else "bad")


def confusion_picture(heading: str, tasks: Sequence[TaskRecord], caption: str) -> Picture:
    """Return the summed confusion matrix of tasks that have the same classes.

    A task's matrix may lack the last classes, or have further ones that only its test items have.
    """
    matrices = [task.confusion or [] for task in tasks]
    size = max(map(len, matrices))
    total = np.zeros((size, size), np.int64)
    for counts in matrices:
        total[: len(counts), : len(counts)] += counts
    classes = tasks[0].classes or []
    names = [*classes, *["(unseen)"] * (size - len(classes))]
    return Picture(heading, charts.confusion(total, names), f"{caption} In per cent of each true class.")


def calibration_picture(tasks: Sequence[TaskRecord]) -> list[Element]:
    counts = [task.calibration for task in tasks if task.calibration]
    if not counts:
        return []
    bins = np.sum(counts, 0)
    items, stated, true = bins[bins[:, 0] > 0].T
    caption = (
        f"The test items of {counted(len(counts), 'task')}, by tenths of their score; larger dots hold more. Below the "
        "line, scores promise too much. With two classes the score is that of the positive or rarer one."
    )
    return [Picture("Calibration", charts.calibration(stated / items, true / items, items), caption)]


def _against_references(method: str, metric: str, tasks: Sequence[TaskRecord]) -> tuple[Tiles, Picture | None]:
    own = np.array([task.scores[metric] for task in tasks])
    tiles: dict[str, str | Cell] = {f"mean {title(metric)}": score_text(metric, own.mean())}
    floor = np.array([task.scores.get(f"floor_{metric}", np.nan) for task in tasks])
    picture = None
    if method == "floor" or np.isnan(floor).any():
        tiles["scored tasks"] = f"{len(tasks):,}"
    else:
        better = own < floor if metric == "mae" else own > floor
        tiles["the floor: no training"] = score_text(metric, floor.mean())
        tiles["difference"] = difference(metric, own.mean(), floor.mean(), " points")
        tiles["tasks that beat the floor"] = f"{better.sum():,} of {len(tasks):,}"
        names = (f"{title(metric)} of the floor", f"{title(metric)} of {method}")
        side = "below" if metric == "mae" else "above"
        image = charts.parity_plot(floor, own, better, names, metric.startswith(SHARES))
        picture = Picture("Against the floor", image, f"One dot per task. Those {side} the line beat the floor.")
    compared = [task.scores for task in tasks if f"baseline_{metric}" in task.scores]
    if compared and method != "baseline":
        paired, baseline = (float(np.mean([one[name] for one in compared])) for name in (metric, f"baseline_{metric}"))
        tiles["the baseline"] = score_text(metric, baseline)
        tiles["difference to the baseline"] = difference(metric, paired, baseline, " points")
    return Tiles(tiles), picture


def _summed_confusion(tasks: Sequence[TaskRecord]) -> list[Element]:
    by_classes: dict[tuple, list[TaskRecord]] = {}
    for task in tasks:
        if task.confusion:
            by_classes.setdefault(tuple(task.classes or ()), []).append(task)
    if not by_classes:
        return []
    most = max(by_classes.values(), key=len)
    if len(most) == 1:
        return [confusion_picture("Confusion", most, f"Of task {quoted(most[0].name)}.")]
    return [confusion_picture("Confusion", most, f"Summed over the {len(most):,} tasks with these classes.")]


def results_section(record: PromptsRecord, tasks: Sequence[TaskRecord], embeddings: Sequence[Element]) -> Section:
    """Return the headline section, which shows the tasks' scores beside those of the floor and the baseline."""
    groups = by_metric(tasks)
    related = {metric: own for metric, own in groups.items() if len(families(own)) == 1}  # Others are not averaged.
    compared = [_against_references(record.method, metric, own) for metric, own in related.items() if metric]
    elements: list[Element] = [tiles for tiles, _ in compared]
    total = counted(record.tasks, "task")
    if record.failed:
        elements.append(Note(f"{record.failed:,} of {total} failed; see Tasks.", warning=True))
    if None in groups:
        way_out = 'To get one, and a plot of calibration, give the labels a "split" column and mark some rows "test".'
        elements.append(Note(f"{len(groups[None]):,} of {total} had no test labels, and so no score. {way_out}"))
    elements += [*(picture for _, picture in compared if picture), *calibration_picture(tasks)]
    elements += [*_summed_confusion(tasks), *embeddings]
    if rows := score_rows(record.method, tasks):
        elements.append(HtmlTable("", rows[0], rows[1:], caption="Mean ± standard deviation over related tasks."))
    facts = [record.method, counted(record.tasks, f"{record.level} task")]
    if any(task.reliable is not None for task in tasks):
        facts.append(f"{sum(bool(task.reliable) for task in tasks):,} reliable")
    subtitle = " · ".join(filter(None, [*facts, clipped(record.store.source)]))
    return Section("Results", subtitle, [*elements, *notes(record.notes)])


def _note_cells(name: str, values: Sequence[object]) -> list[str]:
    """Return the cells for one of the tasks' notes. Numbers that the tuner has rounded all show two decimals."""
    if all(value is None or (isinstance(value, float) and value == round(value, 2)) for value in values):
        form = ".0%" if name == "expected_accuracy" else ".2f"
        return ["–" if value is None else format(value, form) for value in values]
    return list(map(formatted, values))


def _task_table(method: str, metric: str | None, tasks: Sequence[TaskRecord]) -> HtmlTable:
    listed = tasks[:MAX_ROWS]
    # Each column's heading, and then its cells.
    columns: list[list] = [["task", *(clipped(task.name) for task in listed)]]
    columns.append(["labelled", *(f"{task.labelled:,}" for task in listed)])

    def add_scores(name: str, heading: str, kind: str) -> None:
        if any(name in task.scores for task in listed):
            columns.append([heading, *(score_text(kind, task.scores.get(name)) for task in listed)])

    def beside_baseline(name: str, task: TaskRecord) -> str:
        baseline = None if method == "baseline" else task.scores.get(f"baseline_{name}")
        return score_text(name, task.scores.get(name)) + (
            "" if baseline is None else f" ({score_text(name, baseline)})"
        )

    if metric:
        add_scores(metric, title(metric), metric)
        if method != "floor" and any(f"floor_{metric}" in task.scores for task in listed):
            add_scores(f"floor_{metric}", "floor", metric)
            cells = [difference(metric, task.scores[metric], task.scores.get(f"floor_{metric}")) for task in listed]
            columns.append(["difference", *cells])
        if method != "baseline":
            add_scores(f"baseline_{metric}", "baseline", metric)
        if metric in CONSTANTS:
            add_scores(*CONSTANTS[metric], metric)
    others = [name for name in ORDER if name != metric and any(name in task.scores for task in listed)]
    columns += [[title(name), *(beside_baseline(name, task) for task in listed)] for name in others]
    if any(task.prevalence is not None for task in listed):
        columns.append(
            ["prevalence", *("–" if task.prevalence is None else f"{task.prevalence:.1%}" for task in listed)]
        )
    for name in list(dict.fromkeys(name for task in listed for name in task.notes))[:MAX_NOTES]:
        columns.append([clipped(title(name), 40), *_note_cells(name, [task.notes.get(name) for task in listed])])
    header, *rows = map(list, zip(*columns, strict=True))
    heading = f"by {title(metric)}, best first" if metric else "without test labels, best evidence first"
    captions = {
        "Their labels do not show that they beat chance, so do not act on their answers.": is_unreliable(tasks[0]),
        "Ordered by the error relative to that of the training mean.": metric == "mae",
        "The baseline's score is in brackets.": method != "baseline"
        and any(f"baseline_{name}" in listed[0].scores for name in others),
        f"The first {len(listed):,} of {len(tasks):,}; {SCORES} has them all.": len(tasks) > len(listed),
    }
    status = {True: "Reliable", False: "Unreliable", None: "Tasks"}[tasks[0].reliable]
    return HtmlTable(f"{status}: {heading}", header, rows, caption=" ".join(filter(captions.__getitem__, captions)))


def _importance_table(tasks: Sequence[TaskRecord]) -> list[Element]:
    """Return the table of the columns that each task relies on most, if any task says so."""
    rows: list[list[str | Cell]] = []
    for task in [task for task in tasks if task.importance][:MAX_ROWS]:
        best = (
            f"{one.table}.{one.column} ({one.weight:.0%})" for one in task.importance[:LISTED_COLUMNS] if one.weight
        )
        odd = ", ".join(f"{one.table}.{one.column}" for one in task.importance if one.suspicious)
        rows.append([clipped(task.name), ", ".join(best), Cell(odd, "bad")])
    header = ["task", "columns, with their shares of the effects on its answers", "suspiciously good alone"]
    caption = f"(rows) stands for how many rows there are, and how recent. {IMPORTANCE} has all columns."
    return (
        [HtmlTable("What the answers rest on", header, rows, text_columns=(0, 1, 2), caption=caption)] if rows else []
    )


def prompt_pictures(record: PromptsRecord, prompts: Sequence[tuple[TaskRecord, Tensors]]) -> list[Element]:
    """Return pictures of what some tasks have learned: All in One's prompt graph, or GraphPrompt's weights."""
    if not prompts:
        return []
    task, first = prompts[0]
    owner = f"task {quoted(task.name)}"
    if "tokens" in first and record.method in ("all-in-one", "gpf", "gpf-plus"):
        if first["tokens"].dim() == 3:  # Without a head, each class has a prompt of its own.
            first = {name: first[name][0] for name in ("tokens", "structure")}
            owner = f"class {quoted((task.classes or [0])[0])} of {owner}"
        tokens = first["tokens"]
        image = charts.heatmap(tokens.numpy(), "input feature", "token", 0.0)
        values = Picture("Prompt tokens", image, f"What {owner} learned.")
        if (structure := first.get("structure")) is None:
            return [values]
        image = charts.network(structure[:MAX_TOKENS, :MAX_TOKENS].numpy(), tokens[:MAX_TOKENS].norm(dim=1).numpy())
        edges = counted(int(structure.triu(1).count_nonzero()), "edge")
        caption = f"{counted(len(tokens), 'token')} of {owner}, sized by their length, and {edges} among them."
        return [Picture("Prompt graph", image, caption), values]
    if record.method != "graphprompt" or "prompt" not in first:
        return []
    if first["prompt"].dim() == 2:
        image = charts.heatmap((first["prompt"] - torch.eye(len(first["prompt"]))).numpy(), "output", "input", 0.0)
        return [Picture("Prompt", image, f"How far the matrix of {owner} has moved from the identity.")]
    vectors = torch.stack([tensors["prompt"] for _, tensors in prompts])
    image = charts.heatmap(vectors.numpy(), "dimension of the embedding", "task", 1.0)
    return [Picture("Prompts", image, f"The weights that {counted(len(vectors), 'task')} learned. All began at 1.")]


def tasks_section(record: PromptsRecord, tasks: Sequence[TaskRecord], prompts: Sequence[Element]) -> Section:
    """Return the section with a row for each task. `prompts` are pictures of what the tasks have learned."""
    elements: list[Element] = []
    for unreliable in (False, True):
        groups = by_metric([task for task in tasks if is_unreliable(task) == unreliable])
        elements += [_task_table(record.method, metric, group) for metric, group in groups.items()]
    elements += _importance_table(in_order(tasks))
    if failed := [(clipped(task.name), clipped(task.error)) for task in tasks if task.error is not None]:
        heading = "Failed, and without a prompt"
        elements.append(HtmlTable(heading, ["task", "cause"], failed[:MAX_ROWS], text_columns=(0, 1)))
    weakest = sorted((task for task in tasks if task.confusion), key=lambda task: task.scores["accuracy"])
    if len(weakest) > 1:
        for task in weakest[: PICTURES - len(prompts)]:
            caption = f"Accuracy {task.scores['accuracy']:.1%}."
            elements.append(confusion_picture(f"Weak: task {quoted(task.name)}", [task], caption))
    settings = Listing({"method": record.method, "seed": record.seed} | record.options)
    return Section("Tasks", "", [*elements, *prompts, settings])


def top_lists_section(saved: PromptSet, store: Store) -> Section:
    """Return the section with the first few top lists, as `predict --top` would give them."""
    manifest = store.manifest
    record = saved.record
    command = f"`distgp predict --top {LIST_LENGTH}` writes them all."
    if manifest.decoded_bytes > MAX_BYTES or (record.links and (manifest.graphs or manifest.edges > MAX_LINKS)):
        return Section("Top lists", "", [Note(f"This store is too large to rank here. {command}")])
    by_record = {id(task.record): task for task in saved_tasks(saved, None)}
    chosen = in_order([task.record for task in by_record.values()])[: 1 if record.links else LIST_TASKS]
    chosen = [task for task in chosen if task.kind == chosen[0].kind]
    tasks = [by_record[id(task)] for task in chosen]
    items, caption = _asked_items(saved, store, [task.record for task in tasks])
    with muted():
        prompts = PromptsOnStore(saved, saved.visible(store))
        question = Question(
            task=[str(task.name) for task in chosen], top=LIST_LENGTH, label="1" if record.links else None
        )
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
    listed = task.classes[:LIST_CLASSES] if positive is None else [task.classes[positive]]
    return row["label"] in listed or row["label"] in map(str, listed)


def _asked_items(saved: PromptSet, store: Store, tasks: Sequence[TaskRecord]) -> tuple[pa.Table | None, str]:
    """Return a table of the items to rank, or None for the tasks' own populations; and a caption that says which."""
    record = saved.record
    ids = Ids(store, record.level)
    if record.links:
        sources = np.random.default_rng(0).permutation(Links(store).of_type(0))[:LIST_SOURCES]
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
    header = ["for task", "source" if of_links else "class", f"top {LIST_LENGTH}, with scores"]
    return HtmlTable("", header, rows, text_columns=(0, 1, 2), caption=caption, visible_rows=len(rows))
