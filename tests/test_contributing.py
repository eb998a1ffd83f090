"""The two examples of CONTRIBUTING.md work when they are added to a copy of the package as the page says."""

import os
import re
import shutil
import subprocess
import sys

from tests.test_manual import ROOT, blocks

PAGE = "CONTRIBUTING.md"
PROGRAM = """
import sys, distgp
store, model = sys.argv[1:]
drawn = dict(model=model, shots=5, tasks=2, workers=1)
assert distgp.tune(store, out="auto", **drawn).notes.astype(str).str.contains("weight_contrast").all()
scores = distgp.tune(store, out="protonet", method="protonet", temperature=0.5, **drawn)
assert (scores.accuracy > scores.majority).all(), scores
for prompts in ("auto", "protonet"):
    assert distgp.predict(prompts, workers=1).score.between(0, 1).all()
"""


def replace_line(file, pattern, replacement):
    text, count = re.subn(pattern, replacement, file.read_text(), flags=re.MULTILINE)
    assert count == 1, f"{file} has no line like {pattern}"
    file.write_text(text)


def test_a_view_and_a_method_take_one_file_and_one_registration_each(small_store, small_model, tmp_path):
    package = shutil.copytree(ROOT / "distgp", tmp_path / "distgp")
    view, tuner = blocks(PAGE, "python")
    for source in (view, tuner):
        (tmp_path / source.splitlines()[0].removeprefix("# ")).write_text(source)
    view_line, tuner_line = blocks(PAGE, "text")
    replace_line(package / "representation/items.py", r"^(?=.*:structure_vectors)", view_line)
    replace_line(package / "tuning/methods/__init__.py", r'^(?= +"auto": )', tuner_line)
    command = [sys.executable, "-c", PROGRAM, small_store, small_model]
    subprocess.run(command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(tmp_path)}, check=True)
