import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from distgp.formats.prompts import TaskRecord
from distgp.reporting import charts, prompt_sections
from distgp.reporting.model_sections import curve_pictures, model_pictures
from distgp.reporting.page import Cell, HtmlTable, Note, Picture, Tiles, clipped
from distgp.reporting.prompt_sections import prompt_pictures, results_section, tasks_section
from tests.reporting.helpers import AWKWARD, drawn_text, prompts_record


def task(name, classes=("a", "b"), **fields):
    return TaskRecord(name=name, classes=classes and list(classes), labelled=4, **fields)


def only(section, kind):
    return [element for element in section.elements if isinstance(element, kind)]


MIXED = [
    task("good", scores={"accuracy": 0.9, "floor_accuracy": 0.8, "majority": 0.5}),
    task("poor", scores={"accuracy": 0.6, "floor_accuracy": 0.75, "majority": 0.5}),
    task("price", None, scores={"mae": 100.0, "floor_mae": 150.0, "mean_mae": 400.0, "mse": 2e4}),
    task("stars", None, scores={"mae": 0.9, "floor_mae": 0.8, "mean_mae": 1.0, "mse": 1.2}),
    task("links", scores={"mrr": 0.25, "floor_mrr": 0.2, "hits_10": 0.5}),
    task("unsure", notes={"expected_accuracy": 0.55, "weight_own": 0.25}, deviations=2.0),
    task("sure", notes={"expected_accuracy": 0.95, "weight_own": 0.5}, deviations=4.0),
    task("broken", error="FloatingPointError: not finite"),
]


def test_each_kind_of_task_has_its_table_with_the_best_first():
    links, classes, values, unscored, failed = only(tasks_section(prompts_record("auto"), MIXED, []), HtmlTable)
    assert failed.rows == [("broken", "FloatingPointError: not finite")]
    assert links.header == ["task", "labelled", "MRR", "floor", "difference", "Hits@10"]
    assert links.rows == [["links", "4", "0.250", "0.200", Cell("+0.050", "good"), "50.0%"]]
    assert classes.rows == [
        ["good", "4", "90.0%", "80.0%", Cell("+10.0", "good"), "50.0%"],
        ["poor", "4", "60.0%", "75.0%", Cell("−15.0", "bad"), "50.0%"],
    ]
    # "stars" has the smaller error, but is barely better than its training mean.
    assert [(row[0], row[4]) for row in values.rows] == [
        ("price", Cell("−50.000", "good")),
        ("stars", Cell("+0.100", "bad")),
    ]
    assert unscored.rows == [["sure", "4", "95%", "0.50"], ["unsure", "4", "55%", "0.25"]]


def test_unreliable_tasks_come_after_all_others_whatever_their_scores():
    lucky = task("lucky", scores={"accuracy": 1.0, "auroc": 0.9, "baseline_auroc": 0.7}, reliable=False)
    tasks = [lucky, task("untested", reliable=True), task("sound", scores={"accuracy": 0.7}, reliable=True)]
    tables = only(tasks_section(prompts_record("auto", 3), tasks, []), HtmlTable)
    assert [(table.title.split(":")[0], table.rows[0][0]) for table in tables] == [
        ("Reliable", "sound"),
        ("Reliable", "untested"),
        ("Unreliable", "lucky"),
    ]
    assert tables[2].rows[0][-1] == "90.0% (70.0%)"


def test_headline_figures_count_only_their_own_tasks():
    record = prompts_record("auto", len(MIXED), failed=1)
    (links,) = only(results_section(record, MIXED, []), Tiles)  # The others are unrelated, and are not averaged.
    assert links.values["mean MRR"] == "0.250"
    section = results_section(record, [one.model_copy(update={"name": f"sales/{one.name}"}) for one in MIXED], [])
    _, classes, values = (tiles.values for tiles in only(section, Tiles))
    assert list(classes.values()) == ["75.0%", "77.5%", Cell("−2.5 points", "bad"), "1 of 2"]
    assert (values["mean MAE"], values["tasks that beat the floor"]) == ("50.450", "1 of 2")
    failed, unscored = (note.text for note in only(section, Note))
    assert failed.startswith("1 of 8 tasks failed")
    assert unscored.startswith("2 of 8 tasks had no test labels")


def test_a_table_of_too_many_tasks_keeps_the_best_and_says_so(monkeypatch):
    monkeypatch.setattr(prompt_sections, "MAX_ROWS", 3)
    tasks = [task(n, scores={"accuracy": 1 - n / 10}) for n in range(10)]
    (table,) = only(tasks_section(prompts_record("floor"), tasks, []), HtmlTable)
    assert [row[0] for row in table.rows] == ["0", "1", "2"]
    assert "3 of 10" in table.caption


def test_confusion_sums_only_tasks_with_the_same_classes():
    tasks = [
        task(0, confusion=[[5, 1], [3, 1]]),
        task(1, confusion=[[4]]),  # its test items never reach the second class
        task(2, ("x", "y"), confusion=[[0, 50], [50, 0]]),
    ]
    (picture,) = only(results_section(prompts_record("auto", 3), tasks, []), Picture)
    assert [word for word in drawn_text(picture.image) if word.isdigit()] == ["90", "10", "75", "25"]


@pytest.mark.filterwarnings("error")
def test_awkward_names_are_drawn_as_typed():
    names = [name[:14].strip() for name in AWKWARD]
    for image in (charts.confusion(np.eye(4, dtype=int), names), charts.scatter(np.eye(4, 2), np.arange(4.0), names)):
        assert {name.replace("\x08", " ") for name in names} <= set(drawn_text(image))


@settings(max_examples=8)
@given(st.text(min_size=1, max_size=30))
def test_any_name_makes_a_well_formed_chart(name):
    assert clipped(name, 22).strip() in drawn_text(charts.bars([name], [1.0], ["1 s"]))


def test_logged_values_get_their_curves():
    line = {"loss": 1.0, "drop_ratio": 0.3, "augmenter_loss": -1.0, "topology_loss": 2.0, "seconds_fetch": 0.1}
    pictures = {p.title: p for p in curve_pictures([{"step": step, **line} for step in range(1, 61)])}
    assert list(pictures) == ["Loss", "Drop ratio", "Also logged"]
    assert {"augmenter loss", "topology loss"} <= set(drawn_text(pictures["Also logged"].image))


def test_the_vocabulary_counts_codes_that_were_chosen():
    (picture,) = model_pictures({"code_counts": torch.tensor([[5.0, 0, 1], [0, 0, 6]])})
    assert picture.caption.startswith("3 of 6 codes")
    assert model_pictures({"code_counts": torch.zeros(2, 3)}) == []


def test_a_prompt_graph_is_drawn_with_or_without_a_class_axis():
    path = torch.tensor([[0, 0.9, 0], [0.9, 0, 0.4], [0, 0.4, 0]])
    one = {"tokens": torch.ones(3, 5), "structure": path}
    for tensors in (one, {name: torch.stack([tensor, 0 * tensor]) for name, tensor in one.items()}):
        graph, _ = prompt_pictures(prompts_record("all-in-one"), [(task("t"), tensors)])
        assert drawn_text(graph.image) == ["0", "1", "2"]
        assert "2 edges" in graph.caption


def test_tags_go_by_auroc_and_not_by_how_rare_they_are():
    rare = task("rare", scores={"accuracy": 0.99, "auroc": 0.6}, prevalence=0.01)
    clear = task("clear", scores={"accuracy": 0.85, "auroc": 0.9}, prevalence=0.3)
    (table,) = only(tasks_section(prompts_record("auto", 2), [rare, clear], []), HtmlTable)
    assert [row[:3] for row in table.rows] == [["clear", "4", "90.0%"], ["rare", "4", "60.0%"]]
