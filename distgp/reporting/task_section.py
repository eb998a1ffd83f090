"""The report on tuned prompts: scores beside the floor, every task with the weakest first, and confusion matrices."""

import math
from collections.abc import Sequence

import numpy as np

from distgp.log import counted
from distgp.reporting import charts
from distgp.reporting.blocks import Block, Cell, Note, Picture, Section, Table, Tiles, clipped, listing, notes, written
from distgp.store.records import PromptsRecord, TaskRecord
from distgp.tuning.scores import ORDER, SCORES, SHARES, summary_rows, title

#: A task is judged by the first of these that it has. Beside each stands the constant answer's score.
HEADLINES = {"mrr": None, "accuracy": "majority", "mae": "mean_mae"}
CONSTANTS = {"majority": "majority class", "mean_mae": "training mean"}
MAX_ROWS, MAX_NOTES = 2000, 8
#: One row of pictures: those of the prompts, and the weakest tasks' confusion matrices in the places left.
PICTURES = 3


def headline(task: TaskRecord) -> str | None:
    return next((metric for metric in HEADLINES if metric in task.scores), None)


def strength(task: TaskRecord) -> float:
    """Higher is better. Targets have different scales, so an error counts relative to that of the training mean."""
    metric = headline(task)
    if metric == "mae":
        error, constant = task.scores["mae"], task.scores.get("mean_mae", 1.0)
        return -error / constant if constant else -math.inf if error else 0.0
    expected = task.notes.get("expected_accuracy")
    return task.scores[metric] if metric else expected if isinstance(expected, float) else math.inf


def weakest_first(tasks: Sequence[TaskRecord]) -> dict[str | None, list[TaskRecord]]:
    """The tasks that have a prompt, by headline metric; the unscored ones under None."""
    ranked = sorted((task for task in tasks if task.error is None), key=strength)
    groups = {metric: [task for task in ranked if headline(task) == metric] for metric in (*HEADLINES, None)}
    return {metric: group for metric, group in groups.items() if group}


def _score(metric: str, value: float | None) -> str:
    if value is None:
        return "–"
    if metric.startswith(SHARES):
        return f"{value:.1%}"
    return f"{value:.3f}" if 0.01 <= abs(value) < 1000 else written(value)


def _lead(metric: str, score: float, floor: float | None, unit: str = "") -> Cell:
    if floor is None:
        return Cell("–")
    gap = score - floor
    text = f"{100 * abs(gap):.1f}{unit}" if metric.startswith(SHARES) else _score(metric, abs(gap))
    if round(gap, 3) == 0 if metric.startswith(SHARES) else not gap:
        return Cell(text)
    return Cell(f"{'+' if gap > 0 else '−'}{text}", "good" if (gap < 0) == (metric == "mae") else "bad")


def _against_floor(method: str, metric: str, tasks: Sequence[TaskRecord]) -> tuple[Tiles, list[Block]]:
    own = np.array([task.scores[metric] for task in tasks])
    tiles: dict[str, str | Cell] = {f"mean {title(metric)}": _score(metric, own.mean())}
    floor = np.array([task.scores.get(f"floor_{metric}", np.nan) for task in tasks])
    if method == "floor" or np.isnan(floor).any():
        return Tiles(tiles | {"scored tasks": f"{len(tasks):,}"}), []
    ahead = own < floor if metric == "mae" else own > floor
    tiles["the floor: no training"] = _score(metric, floor.mean())
    tiles["difference"] = _lead(metric, own.mean(), floor.mean(), " points")
    tiles["tasks that beat the floor"] = f"{ahead.sum():,} of {len(tasks):,}"
    names = (f"{title(metric)} of the floor", f"{title(metric)} of {method}")
    side = "below" if metric == "mae" else "above"
    image = charts.versus(floor, own, ahead, names, metric.startswith(SHARES))
    return Tiles(tiles), [
        Picture("Against the floor", image, f"One dot per task. Those {side} the line beat the floor.")
    ]


def _confusion(heading: str, tasks: Sequence[TaskRecord], caption: str) -> Picture:
    """The tasks have the same classes. A matrix may stop short of them, or go on to classes that only tests have."""
    classes = tasks[0].classes or []
    size = max(len(task.confusion or []) for task in tasks)
    total = np.zeros((size, size), np.int64)
    for counts in (task.confusion or [] for task in tasks):
        total[: len(counts), : len(counts)] += counts
    names = [*classes, *["(unseen)"] * (size - len(classes))]
    return Picture(heading, charts.confusion(total, names), f"{caption} In per cent of each true class.")


def _summed_confusion(tasks: Sequence[TaskRecord]) -> list[Block]:
    alike: dict[tuple, list[TaskRecord]] = {}
    for task in tasks:
        if task.confusion:
            alike.setdefault(tuple(task.classes or ()), []).append(task)
    if not alike:
        return []
    most = max(alike.values(), key=len)
    scope = f"Summed over the {len(most):,} tasks with these classes." if len(most) > 1 else f"Of {_named(most[0])}."
    return [_confusion("Confusion", most, scope)]


def _named(task: TaskRecord) -> str:
    return f'task "{clipped(task.name, 60)}"'


def results_section(record: PromptsRecord, tasks: Sequence[TaskRecord], embeddings: Sequence[Block]) -> Section:
    groups = weakest_first(tasks)
    compared = [_against_floor(record.method, metric, group) for metric, group in groups.items() if metric]
    blocks: list[Block] = [tiles for tiles, _ in compared]
    if record.failed:
        blocks.append(Note(f"{record.failed:,} of {counted(record.tasks, 'task')} failed; see Tasks.", warning=True))
    if None in groups:
        blocks.append(
            Note(
                f"{len(groups[None]):,} of {counted(record.tasks, 'task')} had no test labels, and so no score. To get "
                'one, give the labels a "split" column and mark some rows "test".'
            )
        )
    blocks += [*(picture for _, own in compared for picture in own), *_summed_confusion(tasks), *embeddings]
    if record.summary:
        header, *rows = summary_rows(record.method, record.summary)
        blocks.append(Table("", header, rows, caption="Mean ± standard deviation over the tasks."))
    subtitle = f"{record.method} · {counted(record.tasks, f'{record.level} task')} · {clipped(record.store.source)}"
    return Section("Results", subtitle.removesuffix(" · "), [*blocks, *notes(record.notes)])


def _note_cells(key: str, values: Sequence[object]) -> list[str]:
    """Numbers that the tuner has rounded keep their decimals in line."""
    if all(value is None or (isinstance(value, float) and value == round(value, 2)) for value in values):
        form = ".0%" if key == "expected_accuracy" else ".2f"
        return ["–" if value is None else format(value, form) for value in values]
    return list(map(written, values))


def _task_table(method: str, metric: str | None, tasks: Sequence[TaskRecord]) -> Table:
    listed = tasks[:MAX_ROWS]
    header = ["task", "labelled"]
    rows: list[list[str | Cell]] = [[clipped(task.name), f"{task.labelled:,}"] for task in listed]

    def add(name: str, cells: Sequence[str | Cell]) -> None:
        header.append(name)
        for row, cell in zip(rows, cells, strict=True):
            row.append(cell)

    def add_score(name: str, key: str) -> None:
        if any(key in task.scores for task in listed):
            add(name, [_score(key.removeprefix("floor_"), task.scores.get(key)) for task in listed])

    if metric:
        add_score(title(metric), metric)
        if method != "floor":
            add_score("floor", f"floor_{metric}")
            add("difference", [_lead(metric, t.scores[metric], t.scores.get(f"floor_{metric}")) for t in listed])
        if constant := HEADLINES[metric]:
            add_score(CONSTANTS[constant], constant)
        for other in ORDER:
            if other != metric:
                add_score(title(other), other)
    for key in list(dict.fromkeys(key for task in listed for key in task.notes))[:MAX_NOTES]:
        add(clipped(title(key), 40), _note_cells(key, [task.notes.get(key) for task in listed]))
    heading = f"By {title(metric)}, weakest first" if metric else "Without a score"
    caption = {"mae": "Ordered by the error relative to that of the training mean. "}.get(metric or "", "")
    if len(tasks) > len(listed):
        caption += f"The first {len(listed):,} of {len(tasks):,}; {SCORES} has them all."
    return Table(heading, header, rows, caption=caption)


def tasks_section(record: PromptsRecord, tasks: Sequence[TaskRecord], prompts: Sequence[Block]) -> Section:
    """`prompts` are pictures of what the tasks learned."""
    groups = weakest_first(tasks)
    blocks: list[Block] = []
    if failed := [(clipped(task.name), clipped(task.error)) for task in tasks if task.error is not None]:
        blocks.append(Table("Failed, and without a prompt", ["task", "cause"], failed[:MAX_ROWS], worded=(0, 1)))
    blocks += [_task_table(record.method, metric, group) for metric, group in groups.items()]
    confused = [task for task in groups.get("accuracy", []) if task.confusion]
    for task in confused[: PICTURES - len(prompts)] if len(confused) > 1 else ():
        blocks.append(_confusion(f"Weak: {_named(task)}", [task], f"Accuracy {task.scores['accuracy']:.1%}."))
    settings = listing("Settings", {"method": record.method, "seed": record.seed}, record.options)
    return Section("Tasks", "", [*blocks, *prompts, settings])
