import pytest

import distgp
from distgp import InputError
from distgp.experiments import EXPERIMENTS
from tests.experiments.helpers import context_of


@pytest.fixture
def run(small_store, small_model):
    context = context_of({"small": small_store}, pretrain=small_model)
    return lambda name, **settings: EXPERIMENTS[name](**settings).run(context)


def test_parameter_counts_follow_the_formulas(run, small_store):
    rows = {row["method"]: row for row in run("parameters", tokens=5, classes=3)}
    width = distgp.info(small_store)["features"]
    assert (rows["all-in-one"]["prompt"], rows["all-in-one"]["head"]) == (5 * width, 3 * 17)
    assert rows["all-in-one, learnable structure"]["prompt"] == 5 * width + 10
    assert (rows["all-in-one, head-free"]["prompt"], rows["all-in-one, head-free"]["head"]) == (15 * width, 0)
    assert rows["gpf"]["prompt"] == width


def test_a_prompt_removes_much_of_an_operations_error(run):
    none, *prompted = run("error-bound", graphs=3, tokens=[3], steps=20)
    assert [row["prompt"] for row in prompted] == ["one vector", "3 tokens"]
    for row in prompted:
        assert all(0 < row[name] < none[name] for name in ("drop nodes", "drop edges", "mask features"))
        assert 0.2 < row["reduction"] < 1


def test_a_prompt_for_nodes_answers_for_edges_of_the_same_classes(run):
    settings = {
        "target_level": "edge",
        "shots": 10,
        "test_items": 30,
        "tasks": 2,
        "tune": {"steps": 8, "max_nodes": 20},
    }
    rows = {row["way"]: row["accuracy"] for row in run("prompt-transfer", **settings)}
    assert list(rows) == ["hard", "fine-tune", "prompt", "no transfer", "floor"] and min(rows.values()) > 0.65
    with pytest.raises(InputError, match="Lower shots"):
        run("prompt-transfer", shots=300)
    with pytest.raises(InputError, match='no store "smal"'):
        run("prompt-transfer", target="smal")
