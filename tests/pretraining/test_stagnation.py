import numpy as np
import pytest

import distgp
from distgp.pretraining.runner import stagnation_warning
from tests.graphs import write_store

NOISE = np.random.default_rng(0).normal(size=100) / 100


@pytest.mark.parametrize(
    ("losses", "extra", "wanted"),
    [
        (5.545 + NOISE, {"chance": 5.545}, "where guessing gives 5.545"),
        (np.r_[9, 7, 5.545 + NOISE], {"chance": 5.545}, "where guessing gives 5.545"),
        (5.3 + NOISE, {"chance": 5.545}, None),
        (np.r_[2, 2 + NOISE], {}, "did not move"),
        (np.r_[3, 2 + NOISE], {}, None),
        (np.linspace(2, 1.8, 100) + NOISE, {}, None),
        ([2.0] * 5, {}, None),
    ],
)
def test_a_loss_is_judged_against_chance_or_else_against_its_start(losses, extra, wanted):
    warning = stagnation_warning([{"loss": loss} | extra for loss in losses])
    assert warning is None if wanted is None else wanted in warning


@pytest.mark.parametrize("informative", [False, True])
def test_pretraining_warns_where_there_is_nothing_to_learn(tmp_path, capsys, informative):
    random, y = np.random.default_rng(0), np.arange(200) % 4
    src, dst = random.integers(0, 200, (2, 800))
    x = np.eye(4)[y].repeat(2, 1) if informative else np.ones((200, 8))
    write_store(tmp_path / "store", edge_index=np.stack([src, dst // 4 * 4 + y[src]]), x=x)
    distgp.pretrain(tmp_path / "store", out=tmp_path / "model", hidden=8, batch_size=32, structure="off", workers=1)
    assert ("probably learned nothing" in capsys.readouterr().err) != informative


def test_no_time_goes_into_an_encoder_that_would_add_nothing(collection_store, tmp_path, capsys):
    write_store(tmp_path / "bare", edge_index=np.array([[0, 1], [1, 2]]))
    for name, store in (("graphs", collection_store), ("edges", tmp_path / "bare")):
        assert distgp.info(distgp.pretrain(store, out=tmp_path / name, workers=1))["schedule"]["steps"] == 0
        assert "The encoder is left untrained" in capsys.readouterr().err
