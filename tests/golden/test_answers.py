"""Typed and timed stores, rankings, links and updates give the recorded figures, up to another processor's rounding."""

import contextlib
import json

import pytest

from tests.golden.answers import ANSWERS, CASES, Cases

RECORDED = json.loads(ANSWERS.read_text())


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    with contextlib.chdir(tmp_path_factory.mktemp("answers")):
        yield Cases()


@pytest.mark.parametrize("name", CASES)
def test_scores_and_answers(cases, name):
    figures = cases.figures(name)
    assert figures.keys() == RECORDED[name].keys()
    for key, expected in RECORDED[name].items():
        assert figures[key] == pytest.approx(expected, rel=5e-3, abs=5e-3), key
