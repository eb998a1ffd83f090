import numpy as np
import pandas as pd
import pytest

from distgp import InputError
from distgp import text as embedding
from tests.ingest.helpers import features, notes, run_shard, shard_files

MODEL = "sentence-transformers/all-MiniLM-L6-v2"


@pytest.fixture(scope="module")
def encode():
    library = pytest.importorskip("sentence_transformers")
    try:
        model = library.SentenceTransformer(MODEL, device="cpu")
    except OSError as error:
        pytest.skip(f"{MODEL} cannot be fetched: {error}")
    return lambda *texts: model.encode(list(texts), normalize_embeddings=True)


def test_node_and_edge_text(tmp_path, encode):
    files = {
        "edges": "src,dst,text\n0,1,cites\n1,2,reviews\n",
        "nodes": 'id,age,text\n0,7,"a cat, asleep"\n1,8,\n2,9,tax\n',
    }
    store = shard_files(tmp_path, **files, text_model="all-MiniLM-L6-v2", directed=True)
    x = features(store)
    assert x[:, 0].tolist() == [7, 8, 9]
    np.testing.assert_allclose(x[[0, 2], 1:], encode("a cat, asleep", "tax"), atol=1e-5)
    assert not x[1, 1:].any()
    np.testing.assert_allclose(features(store, "edges"), encode("cites", "reviews"), atol=1e-5)
    assert store.manifest.node_features.text_model == store.manifest.edge_features.text_model == MODEL


@pytest.mark.parametrize("content", ['a cat, asleep\n"tax\n', "1\ttax\n0\ta cat, asleep\n"])
def test_text_files(tmp_path, encode, content):
    (tmp_path / "texts.txt").write_text(content)
    store = shard_files(tmp_path, edges="0 1\n", nodes="id\n0\n1\n", texts=tmp_path / "texts.txt", text_model=MODEL)
    np.testing.assert_allclose(features(store)[:1], encode("a cat, asleep"), atol=1e-5)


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
