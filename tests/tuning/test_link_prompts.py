"""`tune --links`, and the top lists of link tasks."""

import numpy as np
import pandas as pd
import pytest

import distgp
from distgp.formats.prompts import PromptsRecord
from distgp.io.location import Location
from distgp.io.output import open_output
from distgp.ops import csr
from distgp.store.reader import Store
from distgp.tuning.links import index, tuner
from distgp.tuning.links.index import FEATURES, LinkIndex, Links
from tests.communities import ALONE

SHAPES = {"two kinds": {"kinds": "user,film"}, "undirected": {}, "directed": {"directed": True}}


@pytest.fixture(autouse=True)
def short_training(monkeypatch):
    monkeypatch.setattr(tuner, "STEPS", 150)


def tastes(count=1500, nodes=200, loyalty=0.95):
    """Most edges join ids that are equal modulo 5."""
    rng = np.random.default_rng(0)
    src = rng.integers(0, nodes, count)
    dst = np.where(rng.random(count) < loyalty, src % 5, rng.integers(0, 5, count)) + 5 * rng.integers(
        0, nodes // 5, count
    )
    return pd.DataFrame({"src": src, "dst": dst})


def tuned(folder, edges, **shape):
    store = distgp.shard(edges=edges, out=folder / "store", parts=2, **shape, **ALONE)
    return distgp.tune(store, links=True, out=folder / "prompts", **ALONE).iloc[0]


@pytest.mark.parametrize("shape", SHAPES)
def test_each_source_gets_new_links_of_its_taste(tmp_path, shape, ray_executor):
    edges = tastes()
    scores = tuned(tmp_path, edges, **SHAPES[shape])
    assert scores.task == "link" and scores.reliable and 0 < scores.baseline_precision_10 < 1
    top = distgp.predict(tmp_path / "prompts", top=5)
    assert list(top.columns) == ["task", "src", "dst", "label", "score", "rank"] and set(top.label) == {1}
    assert top.groupby("src")["rank"].agg(tuple).to_dict() == dict.fromkeys(edges.src, (1, 2, 3, 4, 5))
    assert top.groupby("src").score.is_monotonic_decreasing.all() and (top.src % 5 == top.dst % 5).mean() > 0.9
    assert top.merge(edges).empty and (shape == "two kinds" or (top.src != top.dst).all())
    assert top.merge(edges, left_on=["src", "dst"], right_on=["dst", "src"]).empty == (shape == "undirected")
    pairs = top.sample(frac=0.2, random_state=0)
    again = distgp.predict(tmp_path / "prompts", items=pairs[["src", "dst"]], label=1)
    np.testing.assert_allclose(again.score, pairs.score, atol=1e-5)
    if shape == "two kinds":
        pd.testing.assert_frame_equal(distgp.predict(tmp_path / "prompts", top=5, workers=2), top)


def test_on_random_edges_it_scores_chance(tmp_path):
    """It would score far higher if the scored edges had reached the index."""
    scores = tuned(tmp_path, tastes(2000, 300, loyalty=0), kinds="user,film")
    assert scores.recall_10 == pytest.approx(10 / 300, abs=0.03) and not scores.reliable


def test_held_out_edges_are_scored_and_change_no_answer(tmp_path):
    edges = tastes().drop_duplicates()
    hidden = edges[:200]
    scores = tuned(tmp_path / "a", edges, hold_out=hidden, kinds="user,film")
    top = distgp.predict(tmp_path / "a/prompts")
    assert scores.precision_10 == pytest.approx(len(top.merge(hidden)) / 10 / hidden.src.nunique())
    others = hidden.assign(dst=(hidden.dst + 1) % 200).merge(edges, "left", indicator=True)
    others = others[others._merge == "left_only"][["src", "dst"]]
    tuned(tmp_path / "b", pd.concat([edges[200:], others]), hold_out=others, kinds="user,film")
    assert len(distgp.predict(tmp_path / "b/prompts").merge(others)) < 0.2 * len(top.merge(hidden))


def test_lists_can_be_asked_for_some_sources_or_from_some_pairs(tmp_path):
    edges = pd.DataFrame({"src": ["a", "a", "b", "b", "b", "c"], "dst": ["x", "y", "x", "y", "z", "w"]})
    tuned(tmp_path, edges, kinds="user,film")
    of_a = distgp.predict(tmp_path / "prompts", items=pd.DataFrame({"id": ["a"]}), top=1000)
    assert of_a.dst.tolist() == ["z", "w"]
    allowed = pd.DataFrame({"src": ["a", "a", "c"], "dst": ["x", "w", "w"]})
    assert distgp.predict(tmp_path / "prompts", items=allowed, top=3)[["src", "dst"]].values.tolist() == [["a", "w"]]
    with pytest.raises(distgp.InputError, match='whose label is "1"'):
        distgp.predict(tmp_path / "prompts", top=3, label=0)


def test_few_shot_link_prompts_recommend_too(tmp_path):
    store = distgp.shard(edges=tastes(), hold_out=0.2, out=tmp_path / "store", **ALONE)
    distgp.tune(store, method="baseline", shots=30, tasks=1, test_items=2000, out=tmp_path / "prompts", **ALONE)
    top = distgp.predict(tmp_path / "prompts", top=3)
    assert len(top) == 600 and (top.src % 5 == top.dst % 5).mean() > 0.8


def test_the_features_equal_their_dense_formulas(tmp_path, monkeypatch):
    monkeypatch.setattr(csr, "BLOCK_WORK", 5000)
    store = distgp.shard(edges=tastes(150, 40), directed=True, out=tmp_path / "store", **ALONE)
    links = Links(Store.open(store))
    matrix = links.matrix(links.pairs("edges"))
    a = matrix.toarray().astype(float)

    def cosines(rows):
        unit = rows / np.sqrt(rows.sum(1, keepdims=True).clip(1))
        return (unit / np.sqrt(rows.sum(0).clip(1))) @ unit.T * (1 - np.eye(len(rows)))

    both = np.maximum(a, a.T)
    expected = {"like_targets": a @ cosines(a.T), "like_sources": cosines(a) @ a, "reverse": a.T}
    expected["common"] = both / both.sum(1).clip(1) @ both
    blocks = list(LinkIndex(links, links.known()).blocks(np.arange(len(a))))
    assert len(blocks) > 1
    for block in blocks:
        pattern = block.candidates(len(a))
        assert ((pattern.toarray() > 0) == ((a + np.eye(len(a)))[block.sources] == 0)).all()
        row, column = pattern.nonzero()
        features = dict(zip(FEATURES, block.features(pattern).T.numpy(), strict=True))
        for name, product in expected.items():
            wanted = np.log(product[block.sources[row], column] + index.SMOOTHING)
            np.testing.assert_allclose(features[f"{name}_log"], wanted, atol=1e-4, err_msg=name)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"shots": 5}, "Leave out --shots"),
        ({"method": "gft"}, "Leave out --method"),
        ({"lr": 1}, 'unknown setting "lr"'),
    ],
)
def test_settings_that_do_not_go_with_links_are_refused(small_store, tmp_path, given, message):
    with pytest.raises(distgp.InputError, match=message):
        distgp.tune(small_store, links=True, out=tmp_path / "prompts", **given)


def test_a_collection_is_refused(collection_store, tmp_path):
    with pytest.raises(distgp.InputError, match="is a collection of graphs"):
        distgp.tune(collection_store, links=True, out=tmp_path / "prompts")


def test_on_movielens_it_beats_item_to_item_similarity(data_dir, tmp_path, monkeypatch):
    monkeypatch.undo()
    ratings = pd.read_csv(data_dir / "movielens/raw/ml-latest-small/ratings.csv")
    is_late = ratings.groupby("userId").timestamp.rank(method="first", pct=True) > 0.8
    edges = ratings[["userId", "movieId"]].set_axis(["src", "dst"], axis=1)
    tuned(tmp_path, edges[~is_late], kinds="user,film")
    assert len(distgp.predict(tmp_path / "prompts", top=10).merge(edges[is_late])) / 6100 > 0.105


def test_an_interrupted_run_of_format_version_2_resumes(tmp_path):
    store = distgp.shard(edges=tastes(300, 50), out=tmp_path / "store", **ALONE)
    begun = {"links": True, "seed": 0, "store": distgp.info(store)["fingerprint"]}
    with (
        pytest.raises(KeyboardInterrupt),
        open_output(Location.of(tmp_path / "prompts"), PromptsRecord, begun, False) as output,
    ):
        (output.folder / "scores.parquet").write(b"")
        raise KeyboardInterrupt
    assert list(distgp.tune(store, links=True, out=tmp_path / "prompts", **ALONE).task) == ["link"]


def test_info_says_how_the_store_has_grown_since_a_link_prompt_was_tuned(tmp_path):
    ring = pd.DataFrame({"src": range(20), "dst": np.arange(1, 21) % 20})
    store = distgp.shard(edges=ring, out=tmp_path / "store", workers=1)
    distgp.tune(store, links=True, out=tmp_path / "links", workers=1)
    distgp.shard(edges=pd.DataFrame({"src": [20], "dst": [0]}), out=store, append=True, workers=1)
    assert distgp.info(tmp_path / "links")["since_tuning"]["nodes"] == 1
