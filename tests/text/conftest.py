"""The manual's 48 articles, embedded by the real text model."""

import pytest

import distgp
from tests.text.articles import FOLDER, MODEL


@pytest.fixture(scope="session")
def network():
    library = pytest.importorskip("sentence_transformers")
    try:
        return library.SentenceTransformer(MODEL, device="cpu")
    except OSError as error:
        pytest.skip(f"{MODEL} cannot be fetched: {error}")


@pytest.fixture(scope="session")
def store(network, tmp_path_factory, private_cache):
    out = tmp_path_factory.mktemp("articles") / "store"
    return distgp.shard(edges=FOLDER / "links.csv", nodes=FOLDER / "articles.csv", text_model=MODEL, out=out, parts=2)


@pytest.fixture(scope="session")
def model(store):
    return distgp.pretrain(store, out=f"{store}-model", steps=10, structure=8, hidden=32, workers=1)
