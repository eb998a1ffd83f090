"""The report on each task: its scores and notes, what it has learned, and the weakest ones' confusions."""

from collections.abc import Sequence

import torch

from distgp.formats.prompts import PromptsRecord, TaskRecord
from distgp.io.tensors import Tensors
from distgp.log import counted
from distgp.reporting import charts
from distgp.reporting.page import Element, HtmlTable, Listing, Picture, Section, clipped, formatted, quoted
from distgp.reporting.score_elements import confusion_picture, difference, score_text
from distgp.reporting.task_order import by_metric, is_unreliable
from distgp.tuning.scores import ORDER, SCORES, title

#: The score of a constant answer that stands beside a metric, and its title.
CONSTANTS = {"accuracy": ("majority", "majority class"), "mae": ("mean_mae", "training mean")}
MAX_ROWS = 2000
MAX_NOTES = 12
#: One row of pictures: those of the prompts, and the weakest tasks' confusion matrices in the places left.
PICTURES = 3
#: Of a larger prompt graph, this many tokens are drawn.
MAX_TOKENS = 100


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
    elements: list[Element] = []
    for unreliable in (False, True):
        groups = by_metric([task for task in tasks if is_unreliable(task) == unreliable])
        elements += [_task_table(record.method, metric, group) for metric, group in groups.items()]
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
