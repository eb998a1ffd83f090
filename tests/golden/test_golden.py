"""Every objective's loss curve and every tuner's scores are the recorded ones, up to another processor's rounding."""

import json

import pytest

from tests.golden.runs import CURVES, FIGURES, SCORES, Runs

RECORDED = json.loads(FIGURES.read_text())


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    return Runs(tmp_path_factory.mktemp("golden"))


@pytest.mark.parametrize("name", CURVES)
def test_loss_curve(runs, name):
    if name.endswith("pyg-lib"):
        pytest.importorskip("pyg_lib")
    assert runs.curve(name) == pytest.approx(RECORDED[name], rel=2e-3)


@pytest.mark.parametrize("name", SCORES)
def test_tuners_scores(runs, name):
    assert runs.scores(name) == pytest.approx(RECORDED[name], abs=5e-3)


def test_meta_learning_curve(runs):
    assert runs.meta_curve() == pytest.approx(RECORDED["meta"], rel=2e-3)
