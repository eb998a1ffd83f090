"""The report on tuned prompts: scores beside their yardsticks, every task from the weakest, and confusions."""

import math
from collections.abc import Sequence

import numpy as np
import torch

from distgp.io.tensors import Tensors
from distgp.log import counted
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
from distgp.store.records import PromptsRecord, TaskRecord
from distgp.tuning.scores import ORDER, SCORES, SHARES, summary_rows, title

#: A task is judged by the first of these that it has.
MAIN_METRICS = ("mrr", "accuracy", "mae")
#: The score of a constant answer that stands beside a metric, and its title.
CONSTANTS = {"accuracy": ("majority", "majority class"), "mae": ("mean_mae", "training mean")}
MAX_ROWS = 2000
MAX_NOTES = 12
#: One row of pictures: those of the prompts, and the weakest tasks' confusion matrices in the places left.
PICTURES = 3
#: Of a larger prompt graph, this many tokens are drawn.
MAX_TOKENS = 100


def _main_metric(task: TaskRecord) -> str | None:
    return next((metric for metric in MAIN_METRICS if metric in task.scores), None)


def _strength(task: TaskRecord) -> float:
    """Higher is better. Targets have different scales, so an error counts relative to that of the training mean."""
    metric = _main_metric(task)
    if metric is None:
        expected = task.notes.get("expected_accuracy")
        return expected if isinstance(expected, float) else math.inf
    if metric != "mae":
        return task.scores[metric]
    if constant := task.scores.get("mean_mae", 1.0):
        return -task.scores["mae"] / constant
    return -math.inf if task.scores["mae"] else 0.0


def weakest_first(tasks: Sequence[TaskRecord]) -> dict[str | None, list[TaskRecord]]:
    """The tasks that have a prompt, by main metric; the unscored ones under None."""
    ranked = sorted((task for task in tasks if task.error is None), key=_strength)
    groups = {metric: [task for task in ranked if _main_metric(task) == metric] for metric in (*MAIN_METRICS, None)}
    return {metric: group for metric, group in groups.items() if group}


def _score(metric: str, value: float | None) -> str:
    if value is None:
        return "–"
    if metric.startswith(SHARES):
        return f"{value:.1%}"
    return f"{value:.3f}" if 0.01 <= abs(value) < 1000 else formatted(value)


def _difference(metric: str, score: float, floor: float | None, unit: str = "") -> Cell:
    if floor is None:
        return Cell("–")
    gap = score - floor
    text = _score(metric, abs(gap))
    if metric.startswith(SHARES):
        text = f"{100 * abs(gap):.1f}{unit}"
        gap = round(gap, 3)
    if not gap:
        return Cell(text)
    sign = "+" if gap > 0 else "−"
    return Cell(sign + text, "good" if (gap < 0) == (metric == "mae") else "bad")


def _against_floor(method: str, metric: str, tasks: Sequence[TaskRecord]) -> tuple[Tiles, Picture | None]:
    own = np.array([task.scores[metric] for task in tasks])
    tiles: dict[str, str | Cell] = {f"mean {title(metric)}": _score(metric, own.mean())}
    floor = np.array([task.scores.get(f"floor_{metric}", np.nan) for task in tasks])
    if method == "floor" or np.isnan(floor).any():
        return Tiles(tiles | {"scored tasks": f"{len(tasks):,}"}), None
    better = own < floor if metric == "mae" else own > floor
    tiles["the floor: no training"] = _score(metric, floor.mean())
    tiles["difference"] = _difference(metric, own.mean(), floor.mean(), " points")
    tiles["tasks that beat the floor"] = f"{better.sum():,} of {len(tasks):,}"
    compared = [task.scores for task in tasks if f"baseline_{metric}" in task.scores]
    if compared and method != "baseline":
        paired, baseline = (float(np.mean([one[name] for one in compared])) for name in (metric, f"baseline_{metric}"))
        tiles["the baseline"] = _score(metric, baseline)
        tiles["difference to the baseline"] = _difference(metric, paired, baseline, " points")
    names = (f"{title(metric)} of the floor", f"{title(metric)} of {method}")
    side = "below" if metric == "mae" else "above"
    image = charts.parity_plot(floor, own, better, names, metric.startswith(SHARES))
    return Tiles(tiles), Picture("Against the floor", image, f"One dot per task. Those {side} the line beat the floor.")


def _confusion(heading: str, tasks: Sequence[TaskRecord], caption: str) -> Picture:
    """The tasks have the same classes. A matrix may stop short of them, or go on to classes that only tests have."""
    matrices = [task.confusion or [] for task in tasks]
    size = max(map(len, matrices))
    total = np.zeros((size, size), np.int64)
    for counts in matrices:
        total[: len(counts), : len(counts)] += counts
    classes = tasks[0].classes or []
    names = [*classes, *["(unseen)"] * (size - len(classes))]
    return Picture(heading, charts.confusion(total, names), f"{caption} In per cent of each true class.")


def _summed_confusion(tasks: Sequence[TaskRecord]) -> list[Element]:
    by_classes: dict[tuple, list[TaskRecord]] = {}
    for task in tasks:
        if task.confusion:
            by_classes.setdefault(tuple(task.classes or ()), []).append(task)
    if not by_classes:
        return []
    most = max(by_classes.values(), key=len)
    if len(most) == 1:
        return [_confusion("Confusion", most, f"Of task {quoted(most[0].name)}.")]
    return [_confusion("Confusion", most, f"Summed over the {len(most):,} tasks with these classes.")]


def results_section(record: PromptsRecord, tasks: Sequence[TaskRecord], embeddings: Sequence[Element]) -> Section:
    groups = weakest_first(tasks)
    compared = [_against_floor(record.method, metric, group) for metric, group in groups.items() if metric]
    elements: list[Element] = [tiles for tiles, _ in compared]
    total = counted(record.tasks, "task")
    if record.failed:
        elements.append(Note(f"{record.failed:,} of {total} failed; see Tasks.", warning=True))
    if None in groups:
        way_out = 'To get one, give the labels a "split" column and mark some rows "test".'
        elements.append(Note(f"{len(groups[None]):,} of {total} had no test labels, and so no score. {way_out}"))
    elements += [*(picture for _, picture in compared if picture), *_summed_confusion(tasks), *embeddings]
    if record.summary:
        header, *rows = summary_rows(record.method, record.summary)
        elements.append(HtmlTable("", header, rows, caption="Mean ± standard deviation over the tasks."))
    subtitle = f"{record.method} · {counted(record.tasks, f'{record.level} task')} · {clipped(record.store.source)}"
    return Section("Results", subtitle.removesuffix(" · "), [*elements, *notes(record.notes)])


def _note_cells(name: str, values: Sequence[object]) -> list[str]:
    """Numbers that the tuner has rounded keep their decimals in line."""
    if all(value is None or (isinstance(value, float) and value == round(value, 2)) for value in values):
        form = ".0%" if name == "expected_accuracy" else ".2f"
        return ["–" if value is None else format(value, form) for value in values]
    return list(map(formatted, values))


def _task_table(method: str, metric: str | None, tasks: Sequence[TaskRecord]) -> HtmlTable:
    listed = tasks[:MAX_ROWS]
    # Each column's heading, and then its cells.
    columns: list[list] = [["task", *(clipped(task.name) for task in listed)]]
    columns.append(["labelled", *(f"{task.labelled:,}" for task in listed)])

    def add_scores(name: str, heading: str) -> None:
        if any(name in task.scores for task in listed):
            kind = name.removeprefix("floor_").removeprefix("baseline_")
            columns.append([heading, *(_score(kind, task.scores.get(name)) for task in listed)])

    if metric:
        add_scores(metric, title(metric))
        if method != "floor":
            add_scores(f"floor_{metric}", "floor")
            cells = [_difference(metric, task.scores[metric], task.scores.get(f"floor_{metric}")) for task in listed]
            columns.append(["difference", *cells])
        if method != "baseline":
            add_scores(f"baseline_{metric}", "baseline")
        if metric in CONSTANTS:
            add_scores(*CONSTANTS[metric])
        for other in ORDER:
            if other != metric:
                add_scores(other, title(other))
    for name in list(dict.fromkeys(name for task in listed for name in task.notes))[:MAX_NOTES]:
        columns.append([clipped(title(name), 40), *_note_cells(name, [task.notes.get(name) for task in listed])])
    header, *rows = map(list, zip(*columns, strict=True))
    heading = f"By {title(metric)}, weakest first" if metric else "Without a score"
    caption = "Ordered by the error relative to that of the training mean. " if metric == "mae" else ""
    if len(tasks) > len(listed):
        caption += f"The first {len(listed):,} of {len(tasks):,}; {SCORES} has them all."
    return HtmlTable(heading, header, rows, caption=caption)


def prompt_pictures(record: PromptsRecord, prompts: Sequence[tuple[TaskRecord, Tensors]]) -> list[Element]:
    """From some tasks' prompts: All in One's prompt graph, or GraphPrompt's reweighting."""
    if not prompts:
        return []
    task, first = prompts[0]
    owner = f"task {quoted(task.name)}"
    if "tokens" in first and record.method in ("all-in-one", "gpf", "gpf-plus"):
        if first["tokens"].dim() == 3:  # without a head, each class has a prompt of its own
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
    """`prompts` are pictures of what the tasks learned."""
    groups = weakest_first(tasks)
    elements: list[Element] = []
    if failed := [(clipped(task.name), clipped(task.error)) for task in tasks if task.error is not None]:
        heading = "Failed, and without a prompt"
        elements.append(HtmlTable(heading, ["task", "cause"], failed[:MAX_ROWS], text_columns=(0, 1)))
    elements += [_task_table(record.method, metric, group) for metric, group in groups.items()]
    weakest = [task for task in groups.get("accuracy", []) if task.confusion]
    if len(weakest) > 1:
        for task in weakest[: PICTURES - len(prompts)]:
            caption = f"Accuracy {task.scores['accuracy']:.1%}."
            elements.append(_confusion(f"Weak: task {quoted(task.name)}", [task], caption))
    settings = Listing({"method": record.method, "seed": record.seed} | record.options)
    return Section("Tasks", "", [*elements, *prompts, settings])
