import shutil

import numpy as np
import pandas as pd
import pytest

import distgp
from distgp import InputError
from distgp import text as embedding
from distgp.hardware import multiplies_bfloat16
from distgp.ingest.append.fit import TEXT_TOLERANCE
from distgp.store.reader import Store
from tests.ingest.helpers import features, notes, run_shard, shard_files
from tests.text.articles import ARTICLES, MODEL

#: A processor that multiplies bfloat16 embeds in that.
TOLERANCE = 5e-3 if multiplies_bfloat16("cpu") else 1e-5


@pytest.fixture
def encode(network):
    return lambda *texts: network.encode(list(texts), normalize_embeddings=True)


def test_node_and_edge_text(tmp_path, encode):
    files = {
        "edges": "src,dst,text\n0,1,cites\n1,2,reviews\n",
        "nodes": 'id,age,text\n0,7,"a cat, asleep"\n1,8,\n2,9,tax\n',
    }
    store = shard_files(tmp_path, **files, text_model="all-MiniLM-L6-v2", directed=True)
    x = features(store)
    assert x[:, 0].tolist() == [7, 8, 9]
    np.testing.assert_allclose(x[[0, 2], 1:], encode("a cat, asleep", "tax"), atol=TOLERANCE)
    assert not x[1, 1:].any()
    np.testing.assert_allclose(features(store, "edges"), encode("cites", "reviews"), atol=TOLERANCE)
    assert store.manifest.node_features.text_model == store.manifest.edge_features.text_model == MODEL


@pytest.mark.parametrize("content", ['a cat, asleep\n"tax\n', "1\ttax\n0\ta cat, asleep\n"])
def test_text_files(tmp_path, encode, content):
    (tmp_path / "texts.txt").write_text(content)
    store = shard_files(tmp_path, edges="0 1\n", nodes="id\n0\n1\n", texts=tmp_path / "texts.txt", text_model=MODEL)
    np.testing.assert_allclose(features(store)[:1], encode("a cat, asleep"), atol=TOLERANCE)


@pytest.mark.parametrize(
    "wording", [["is a kind of", "is made of"] * 10, [f"{n} {w}" for n in range(10) for w in ("is a", "has part")]]
)
def test_edge_text_that_gives_the_label_away_is_not_embedded(tmp_path, wording):
    edges = pd.DataFrame({"src": range(20), "dst": 99, "label": ["_is_a", "_has_part"] * 10, "text": wording})
    store = run_shard(tmp_path, edges=edges, text_model=MODEL)
    assert store.manifest.edge_features is None
    assert 'Not embedded: "text" gives the label' in notes(store)


def test_a_model_folder_is_known_by_its_content(tmp_path):
    for name, weights in [("a", "1"), ("b", "1"), ("c", "2")]:
        (tmp_path / name / "model").mkdir(parents=True)
        (tmp_path / name / "model/weights").write_text(weights)
    a, b, c = (embedding.model_name(embedding.model_source(str(tmp_path / name / "model"))) for name in "abc")
    assert a == b != c


def test_a_folder_without_a_model_is_refused(tmp_path, encode):
    (tmp_path / "model").mkdir()
    with pytest.raises(InputError, match="cannot be loaded"):
        shard_files(tmp_path, edges="src,dst,text\n0,1,hello\n", text_model=str(tmp_path / "model"))


def test_texts_of_any_length_keep_their_order_and_long_ones_are_reported(tmp_path, encode):
    texts = [" ".join(["word", "Wörter"] * (7 * n % 23 + 1)) for n in range(23)] + ["long " * 300]
    nodes = pd.DataFrame({"id": range(24), "text": texts})
    store = run_shard(tmp_path, edges=pd.DataFrame({"src": [0], "dst": [1]}), nodes=nodes, text_model=MODEL)
    np.testing.assert_allclose(features(store), encode(*texts), atol=TOLERANCE)
    assert store.table("nodes", ["text"])["text"].to_pylist()[:23] == texts[:23]
    assert "read only the beginning of 1 text" in notes(store)


def test_16_bits_stay_within_what_an_append_tolerates(network, encode, monkeypatch):
    monkeypatch.setattr(embedding, "multiplies_bfloat16", lambda _: True)
    texts = ARTICLES.text.tolist()[:8]
    assert 0 < np.abs(embedding.embed_texts(network, texts)[0] - encode(*texts)).max() < TEXT_TOLERANCE


def test_an_e5_model_gets_its_prefix_and_so_does_an_append(tmp_path, network, encode):
    network.save(str(tmp_path / "e5-small-v2"), create_model_card=False)
    files = {"edges": "src,dst\n0,1\n", "nodes": "id,text\n0,cats\n1,dogs\n"}
    store = shard_files(tmp_path, **files, text_model=str(tmp_path / "e5-small-v2"))
    distgp.shard(nodes=pd.DataFrame({"id": [2], "text": ["tax"]}), out=store.location.uri, append=True)
    expected = encode("passage: cats", "passage: dogs", "passage: tax")
    np.testing.assert_allclose(features(Store.open(store.location)), expected, atol=TOLERANCE)


def test_an_append_loads_the_recorded_revision_and_notices_a_changed_text(store, tmp_path, monkeypatch):
    store = shutil.copytree(store, tmp_path / "store")
    load_network, revisions = embedding.load_network, []

    def noting(source, revision, device):
        revisions.append(revision)
        return load_network(source, revision, device)

    monkeypatch.setattr(embedding, "load_network", noting)
    embedding.frozen_network.cache_clear()
    changed = ARTICLES[:1].assign(text=ARTICLES.text[0].upper())  # which this model embeds alike
    with pytest.raises(InputError, match='"a1"'):
        distgp.shard(nodes=changed, out=store, append=True)
    assert [len(revision) for revision in revisions] == [40]
