"""Training the text encoder on links."""

import copy
import shutil
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch

import distgp
from distgp import InputError
from distgp.io.tensors import under
from distgp.nn.model import Model
from distgp.nn.text import trained_rows
from distgp.ops.derived import NodeRows
from distgp.pretraining import text
from distgp.pretraining.collectives import World
from distgp.representation.context import ModelOnGraph
from distgp.representation.text import TRAINED
from distgp.sampling.graph import LocalGraph
from distgp.store.reader import Store
from tests.text.articles import ARTICLES, MODEL, TOPICS, TRUTH, accuracy, labels

SETTINGS = {"steps": 0, "structure": 8, "hidden": 32, "text_steps": 2, "precision": "fp32"}


@pytest.fixture(scope="module")
def trained(store, tmp_path_factory):
    return distgp.pretrain(store, out=tmp_path_factory.mktemp("trained") / "model", workers=1, **SETTINGS)


def test_the_loss_is_that_of_sentence_transformers(store, network):
    trainer = text.text_trainer([LocalGraph(Store.open(store))], 1, "fp32", 0, World(), "cpu")
    batch = trainer.loader.batch(0)
    topic = dict(zip(ARTICLES.text, TRUTH, strict=True))
    assert np.mean([topic[root] == topic[end] for root, end in zip(batch.roots, batch.ends, strict=True)]) > 0.8
    roots, ends = (network.encode(texts, convert_to_tensor=True) for texts in (batch.roots, batch.ends))
    logits, pairs = roots @ ends.T / 0.1, torch.arange(len(roots))
    expected = sum(torch.nn.functional.cross_entropy(one, pairs) for one in (logits, logits.T)) / 2
    assert trainer.step(0, batch).item() == pytest.approx(expected.item(), abs=1e-4)
    assert trainer.objective.loss(batch) < expected


def test_appended_nodes_are_embedded_by_the_trained_weights(store, trained, network, tmp_path):
    assert '"weight_text"' in distgp.tune(store, model=trained, labels=labels(3), out=tmp_path / "prompts").notes.item()
    grown = shutil.copytree(store, tmp_path / "store")
    new = pd.DataFrame({"id": ["new"], "text": ["Baking a lemon cake"]})
    distgp.shard(nodes=new, edges=pd.DataFrame({"src": ["new"], "dst": ["a1"]}), out=grown, append=True)
    assert distgp.predict(tmp_path / "prompts", store=grown, items=new[["id"]]).label.item() == "cooking"

    model = Model.load(trained)
    reference = copy.deepcopy(network)
    reference[0].auto_model.encoder.layer[3:].load_state_dict(under("text", model.tensors))
    texts = Store.open(grown).table("nodes", ["text"])["text"].to_pylist()
    expected = reference.encode(texts)
    assert np.abs(expected - network.encode(texts)).max() > 0.02
    graph = LocalGraph(Store.open(grown))
    rows = text_rows(model, graph)
    np.testing.assert_allclose(rows.take(torch.arange(49)), expected, atol=5e-3)


def text_rows(model, graph):
    """The trained embeddings, as a tuner reads them: from the saved array, but computed for appended nodes."""
    rows = NodeRows(graph, "test", 384, partial(trained_rows, under("text", model.tensors)))
    return ModelOnGraph(model, graph, "node", torch.device("cpu")).keep(rows.named(f"{TRAINED}_own"))


def test_names_and_new_texts_work_with_a_trained_encoder(trained):
    predictor = distgp.Predictor(trained)
    assert accuracy(predictor.predict(classes=TOPICS)) > 0.95
    assert predictor.predict([{"text": "A supernova in Orion"}], classes=TOPICS).label.item() == "astronomy"


@pytest.mark.cluster
def test_an_interrupted_run_resumes_and_two_workers_agree_with_one(
    ray_executor, store, trained, tmp_path, monkeypatch, capfd
):
    step = text.Trainer.step

    def interrupted(self, number, *arguments):
        if number == 1:
            raise KeyboardInterrupt
        return step(self, number, *arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(text.Trainer, "step", interrupted)
        distgp.pretrain(store, out=tmp_path / "model", workers=1, **SETTINGS)
    resumed = distgp.pretrain(store, out=tmp_path / "model", workers=2, **SETTINGS)
    assert "2 steps, resuming after step 1" in capfd.readouterr().err
    ours, theirs = (Model.load(one).representations.popitem()[1].array(f"{TRAINED}_own") for one in (resumed, trained))
    np.testing.assert_allclose(ours.read(np.arange(48)), theirs.read(np.arange(48)), atol=2e-3)


@pytest.mark.parametrize(("kept", "told", "pays"), [(0.97, 0.7, True), (0.55, 1, False), (1, 1, False)])
def test_the_default_trains_where_links_keep_to_topics_that_the_text_only_hints_at(network, tmp_path, kept, told, pays):
    """A share `kept` of the links stays within a topic, and a share `told` of the texts names its topic."""
    topics = np.array(
        ["apples", "rivers", "tigers", "clouds", "metals", "chairs", "winter", "violins", "taxes", "robots"]
    )
    rng, count, kinds = np.random.default_rng(0), text.MIN_NODES, len(topics)
    about = np.where(rng.random(count) < told, np.arange(count) % kinds, rng.integers(kinds, size=count))
    nodes = pd.DataFrame({"id": range(count), "text": topics[about]})
    nodes["text"] += " " + rng.choice(["news", "notes", "club", "today"], count)
    src = rng.integers(count, size=4 * count)
    step = np.where(rng.random(len(src)) < kept, 0, rng.integers(kinds, size=len(src)))
    edges = pd.DataFrame({"src": src, "dst": (src + kinds * rng.integers(count, size=len(src)) + step) % count})
    graph = LocalGraph(Store.open(distgp.shard(edges=edges, nodes=nodes, text_model=MODEL, out=tmp_path / "store")))
    assert text.default_steps([graph], "cpu")[0] == text.DEFAULT_STEPS * pays


def test_a_store_without_texts_is_refused(small_store, tmp_path):
    with pytest.raises(InputError, match="does not keep its nodes' texts"):
        distgp.pretrain(small_store, text_steps=5, out=tmp_path / "model")
