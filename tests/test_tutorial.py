"""The commands of docs/tutorial.md run on its sample files, and print what it shows."""

import doctest
import re
import shutil
import subprocess

import pytest

from tests.test_manual import ROOT, blocks, run

PAGE = "docs/tutorial.md"
NUMBER = re.compile(r"(\d+\.\d+)")


def agrees(shown, printed):
    """Return whether two lines have the same words, and the same fractions up to the noise of another processor."""
    ours, theirs = (NUMBER.split(" ".join(line.split())) for line in (shown, printed))
    if ours[::2] != theirs[::2]:
        return False
    # One test row of a task is worth 3.3 points. Numbers above 1 are percentages.
    pairs = zip(map(float, ours[1::2]), map(float, theirs[1::2]), strict=True)
    return all(abs(one - other) <= (4 if max(one, other) > 1 else 0.04) for one, other in pairs)


def assert_shown(shown, printed):
    """Check that the lines of a listing were printed, in their order."""
    lines = iter(printed.splitlines())
    for line in shown.splitlines():
        assert line == "..." or any(agrees(line, other) for other in lines), f"{line!r} is not in:\n{printed}"


def test_the_tutorial_shows_real_output(tmp_path, monkeypatch, capfd):
    pytest.importorskip("pyg_lib", reason="the other sampler draws other neighbours, and so gives other numbers")
    monkeypatch.chdir(shutil.copytree(ROOT / "docs/tutorial", tmp_path / "club"))
    monkeypatch.setenv("COLUMNS", "120")
    steps = re.findall(r"^\$ (.*)\n((?:[^$].*\n)*)", "".join(blocks(PAGE, "console")), re.MULTILINE)
    assert {command.split()[1] for command, _ in steps} >= {"shard", "pretrain", "tune", "predict"}
    for command, shown in steps:
        if command.startswith("distgp "):
            run(command)
        else:
            subprocess.run(command.split(), check=True)
        printed = capfd.readouterr()
        assert_shown(shown, printed.err + printed.out)

    names = {}
    for example in doctest.DocTestParser().get_examples(*blocks(PAGE, "pycon")):
        exec(example.source, names)
        assert_shown(example.want, capfd.readouterr().out)
