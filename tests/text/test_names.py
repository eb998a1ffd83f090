"""Tasks that are defined in words, and the names in a labels table."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import logit

import distgp
from distgp import InputError
from distgp.cli import main
from distgp.tuning.auto.names import trust_in_names
from tests.serving.servers import serving
from tests.test_manual import blocks, run
from tests.text.articles import ARTICLES, FOLDER, MODEL, TOPICS, TRUTH, accuracy, labels


@pytest.fixture
def tune(store, model, tmp_path):
    def tuned(**settings):
        return distgp.tune(store, **{"model": model, "out": tmp_path / "prompts", "overwrite": True} | settings)

    return tuned


def test_the_manual_labels_a_graph_from_a_list_of_topics(network, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(shutil.copytree(FOLDER, tmp_path / "articles"))
    run(blocks("docs/text.md", "sh")[0])
    assert accuracy(pd.read_csv("labelled.csv")) == 1
    assert "Nothing has checked 1 of 1 task" in capfd.readouterr().err
    names = {}
    exec(blocks("docs/text.md", "python")[0], names)
    assert set(TRUTH[names["best"].id]) == {"astronomy"} and names["answer"].label.item() == "cooking"


def test_many_tasks_in_words_within_a_population(tune, tmp_path):
    classes = pd.DataFrame(
        [("topic", name, None) for name in TOPICS] + [("sky", "x1", "Stars and planets."), ("food", "yes", None)],
        columns=["task", "label", "description"],
    )
    scores = tune(classes=classes, population=ARTICLES[["id"]][:40])
    assert scores.labelled.tolist() == [0] * 3 and not scores.reliable.any()
    prompts = tmp_path / "prompts"
    answers = distgp.predict(prompts, task="topic")
    assert set(answers.id) == set(ARTICLES.id[:40]) and accuracy(answers) > 0.95
    lists = distgp.predict(prompts, task=["sky", "food"], top=8)
    assert set(zip(lists.task, TRUTH[lists.id], strict=True)) == {("sky", "astronomy"), ("food", "cooking")}
    assert "names" in Path(distgp.report(prompts)).read_text()


def test_the_names_explain_the_whole_of_an_answer(tune, tmp_path):
    tune(classes=["cooking", "astronomy"])
    answers = distgp.predict(tmp_path / "prompts", label="cooking", explain=True)
    assert {view["view"] for views in answers.views for view in views} == {"names"}
    np.testing.assert_allclose([views[0]["weight"] for views in answers.views], logit(answers.score), atol=1e-3)


def test_suggested_labels_are_added_even_if_some_class_gets_none(store, model, tune, tmp_path):
    prompts = tmp_path / "prompts"
    tune(classes=pd.DataFrame({"task": ["topic"] * 3 + ["ball"], "label": [*TOPICS, "football"]}))
    asked = distgp.suggest(store, model=model, prompts=prompts, count=12)
    truth = TRUTH[asked.id].to_numpy()
    asked["label"] = np.where(asked.task == "ball", np.where(truth == "football", "yes", "no"), truth)
    asked = asked[asked.label != "cooking"]
    scores = distgp.tune(store, out=prompts, labels=asked, update=True).set_index("task")
    assert scores.labelled.to_dict() == asked.task.value_counts().to_dict()
    assert accuracy(distgp.predict(prompts, task="topic", explain=True)) > 0.9
    assert set(TRUTH[distgp.predict(prompts, task="ball", label="football", top=5).id]) == {"football"}

    distgp.tune(store, out=prompts, classes=pd.DataFrame({"task": ["sky"], "label": ["planets"]}), update=True)
    assert set(TRUTH[distgp.predict(prompts, task="sky", top=5).id]) == {"astronomy"}
    with pytest.raises(InputError, match='"tennis" is none of the --classes of task "topic"'):
        distgp.tune(store, out=prompts, labels=asked.query("task == 'topic'").assign(label="tennis"), update=True)
    with pytest.raises(InputError, match='"y" is none of the --classes of task "sky"'):
        distgp.tune(store, out=prompts, labels=asked[:1].assign(task="sky", label="y"), update=True)
    with pytest.raises(InputError, match='lacks the class "astronomy"'):
        distgp.tune(store, out=prompts, classes=pd.DataFrame({"task": ["topic"], "label": ["cooking"]}), update=True)


def test_right_names_count_and_other_names_change_nothing(tune, tmp_path):
    def answers(names):
        notes = tune(labels=labels(1, names)).notes.item()
        found = distgp.predict(tmp_path / "prompts", label=names[0])
        return '"weight_names": 0.0' not in notes, found.score

    has_names, plain = answers([0, 1, 2])
    assert answers(TOPICS)[0] and not has_names
    for names in (["A", "B", "C"], TOPICS[1:] + TOPICS[:1], ["football", "cooking", "astronomy"]):
        has_names, scores = answers(names)
        assert not has_names
        np.testing.assert_allclose(scores, plain, atol=1e-3)


@given(st.permutations(range(4)), st.integers(1, 50))
def test_labels_that_fit_another_order_of_the_names_withdraw_the_trust(order, labels_a_class):
    agreement = labels_a_class * (torch.eye(4)[list(order)] * 3.9 + 0.03).log()
    assert (trust_in_names(agreement) > 0.5) == (list(order) == [0, 1, 2, 3])


def test_the_baseline_reads_the_text(network, tmp_path):
    edges = pd.DataFrame({"src": ["a1"], "dst": ["a3"]})
    store = distgp.shard(edges=edges, nodes=ARTICLES, text_model=MODEL, out=tmp_path / "store")
    assert (
        distgp.tune(store, method="baseline", labels=labels(8, [0, 1, 2]), out=tmp_path / "some").accuracy.item() > 0.7
    )

    distgp.tune(store, method="baseline", classes=TOPICS, out=tmp_path / "none")
    texts, names = (network.encode(one) for one in (ARTICLES.text.tolist(), [f"This is about {t}." for t in TOPICS]))
    answers = distgp.predict(tmp_path / "none").set_index("id").label[ARTICLES.id]
    assert answers.tolist() == [TOPICS[best] for best in (texts @ names.T).argmax(1)]


def test_gft_answers_from_names_on_a_graph_that_it_has_not_seen(store, tmp_path):
    others = pd.DataFrame({"id": range(30), "text": [f"song number {n} for {n % 4} voices" for n in range(30)]})
    ring = pd.DataFrame({"src": range(30), "dst": np.roll(range(30), 1)})
    other = distgp.shard(edges=ring, nodes=others, text_model=MODEL, out=tmp_path / "other")
    model = distgp.pretrain(other, method="gft", steps=2, svd="off", structure="off", out=tmp_path / "model", workers=1)
    scores = distgp.tune(store, model=model, method="gft", classes=TOPICS, labels=labels(0), out=tmp_path / "prompts")
    assert scores.labelled.item() == 0 and scores.accuracy.item() > 0.8


def test_the_table_with_text_among_linked_tables(network, tmp_path):
    ARTICLES.to_csv(tmp_path / "articles.csv", index=False)
    pd.DataFrame({"article": ARTICLES.id.repeat(2), "seconds": range(96)}).to_csv(tmp_path / "visits.csv", index=False)
    (tmp_path / "schema.yaml").write_text(
        "tables:\n  visits: {path: visits.csv, links: {article: articles}}\n"
        "  articles: {path: articles.csv, key: id, text: [text]}\n"
    )
    store = distgp.shard(schema=tmp_path / "schema.yaml", text_model=MODEL, out=tmp_path / "store")
    model = distgp.pretrain(store, steps=0, structure=8, out=tmp_path / "model", workers=1)
    distgp.tune(store, model=model, classes=TOPICS, out=tmp_path / "prompts")
    answers = distgp.predict(tmp_path / "prompts")
    assert len(answers) == 48 and accuracy(answers) > 0.75
    assert set(TRUTH[distgp.Predictor(model).predict(classes=["stars and planets"], top=3).id]) == {"astronomy"}
    pd.DataFrame({"id": ["new"], "text": ["Comets"]}).to_csv(tmp_path / "articles.csv", index=False)
    distgp.shard(schema=tmp_path / "schema.yaml", out=store, append=True)
    assert "new" in set(distgp.predict(tmp_path / "prompts").id)


def test_a_ranking_is_about_the_kind_that_has_text(network, tmp_path):
    reads = pd.DataFrame({"src": "u" + TRUTH.to_numpy(), "dst": TRUTH.index})
    nodes = ARTICLES.assign(kind="article")
    store = distgp.shard(edges=reads, nodes=nodes, kinds="user,article", text_model=MODEL, out=tmp_path / "store")
    model = distgp.pretrain(store, steps=0, structure="off", out=tmp_path / "model", workers=1)
    assert set(distgp.Predictor(model).predict(classes=["football"], top=20).kind) == {"article"}


def test_a_few_labels_of_one_class_do_not_overrule_the_names(tune, tmp_path):
    scores = tune(classes=TOPICS, labels=labels(3).query("label == 'cooking' and split == 'train'"))
    assert json.loads(scores.notes.item())["weight_names"] > 0.6
    assert accuracy(distgp.predict(tmp_path / "prompts")) > 0.95


@pytest.mark.parametrize(
    ("content", "header", "names"),
    [
        ("home cooking\nouter space\n", False, {"home cooking", "outer space"}),
        ("\ufeffLabel\r\nC++\r\nR&D\r\nखेल\r\n3D\r\n", None, {"C++", "R&D", "खेल", "3D"}),
        ("description\npages about football\n", None, {"pages about football"}),
    ],
)
def test_classes_as_people_type_them(tune, tmp_path, content, header, names):
    (tmp_path / "classes.csv").write_text(content)
    tune(classes=[str(tmp_path / "classes.csv")], header=header)
    assert set(distgp.predict(tmp_path / "prompts", all_classes=True).label) == names


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("label,description\ncooking,\n,Stars.\n", "line 3.*names no class"),
        ("label\ncooking\nfootball\nCooking\n", "line 4.*repeats a class"),
        ("label\n1\n2\n3\n", "line 2.*does not say what the class is about"),
        ("task,label\n,cooking\n", "line 2.*names no task"),
        ("task,colour,size\na,red,big\n", 'none is "label"'),
    ],
)
def test_bad_classes_are_refused_with_their_place(tune, tmp_path, content, message):
    (tmp_path / "classes.csv").write_text(content)
    with pytest.raises(InputError, match=message):
        tune(classes=tmp_path / "classes.csv")


def test_a_store_without_text_says_how_to_add_it(small_store, small_model, tmp_path, capfd):
    with pytest.raises(SystemExit) as ended:
        main(
            [
                "tune",
                small_store,
                "--model",
                small_model,
                "--classes",
                str(FOLDER / "topics.csv"),
                "--out",
                str(tmp_path / "out"),
            ]
        )
    assert ended.value.code == 2 and "--texts FILE" in capfd.readouterr().err


def test_a_question_in_words_gets_the_answer_of_tune(model, tune, tmp_path):
    tune(classes=TOPICS)
    expected = distgp.predict(tmp_path / "prompts", all_classes=True)
    for folder in (model, tmp_path / "prompts"):
        found = distgp.Predictor(folder).predict(classes=TOPICS, all_classes=True)
        pd.testing.assert_frame_equal(found, expected, atol=1e-4)
    with pytest.raises(InputError, match="has no tasks of its own"):
        distgp.Predictor(model).predict([{"id": "a1"}])


def test_a_new_text_is_answered_as_a_node_without_edges_is(tune, tmp_path):
    texts = ["Grilling fish with lemon", "A supernova in Orion", "Grilling fish with lemon"]
    tune(labels=labels(3))
    nodes = pd.DataFrame({"id": ["x", "y", "z"], "text": texts})
    loop = pd.DataFrame({"src": ["z"], "dst": ["z"]})
    other = distgp.shard(edges=loop, nodes=nodes, text_model=MODEL, out=tmp_path / "other")
    expected = distgp.predict(tmp_path / "prompts", store=other, items=nodes[["id"]][:2])
    found = distgp.Predictor(tmp_path / "prompts").predict([{"text": text} for text in texts])
    assert found.text.tolist() == texts and found.label.tolist() == ["cooking", "astronomy", "cooking"]
    np.testing.assert_allclose(found.score[:2], expected.score, atol=0.01)


@pytest.mark.cluster
def test_the_server_answers_in_words_from_a_model(model):
    pytest.importorskip("fastapi")
    with serving(model, "--port", "0") as server:
        assert set(TRUTH[server.predict(classes={"sky": "Stars and planets."}, top=5).id]) == {"astronomy"}
        assert server.predict(classes=TOPICS, items=[{"text": "A hat-trick in the derby"}]).label.item() == "football"
        for body, status in [
            ({"classes": ["a b", "A b"], "top": 1}, 400),
            ({"classes": TOPICS, "items": [{"text": "soup"}, {"id": "a1"}]}, 400),
            ({"classes": TOPICS, "items": [{"text": "soup"}] * 257}, 413),
        ]:
            assert server.request("/predict", body)[0] == status
