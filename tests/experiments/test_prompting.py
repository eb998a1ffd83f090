import pytest

from distgp.errors import InputError
from distgp.executor import Executor
from distgp.experiments import EXPERIMENTS
from distgp.experiments.context import ExperimentContext
from distgp.io.location import Location
from distgp.store.reader import Store


@pytest.fixture
def run(small_store, small_model):
    context = ExperimentContext(
        {"small": Store.open(small_store)}, {"pretrain": Location.of(small_model)}, Executor(), 0
    )
    return lambda name, **settings: EXPERIMENTS[name](**settings).run(context)


def test_parameter_counts_follow_the_formulas(run, small_store):
    rows = {row["method"]: row for row in run("parameters", tokens=5, classes=3)}
    width = Store.open(small_store).manifest.node_features.width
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
