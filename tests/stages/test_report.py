import html
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import distgp
from distgp.formats.records import RunRecord
from distgp.io.location import Location
from tests.graphs import write_store
from tests.reporting.helpers import AWKWARD, Page, drawn_text


@pytest.fixture(scope="module")
def run(tmp_path_factory, private_cache):
    """A real run of 1,000 tasks on a graph whose classes, and whose own folder, have awkward names."""
    folder, rng = tmp_path_factory.mktemp("report"), np.random.default_rng(0)
    ids = np.arange(80)
    pd.DataFrame({"src": ids, "dst": (ids + 4) % 80}).to_parquet(folder / "edges.parquet")
    x = np.eye(4)[ids % 4] + rng.normal(size=(80, 4))
    pd.DataFrame({"id": ids, "x": list(x), "label": AWKWARD * 20}).to_parquet(folder / "nodes.parquet")
    job = {
        "workers": 1,
        "shard": {"edges": "edges.parquet", "nodes": "nodes.parquet", "parts": 2},
        "pretrain": {"method": "graphprompt", "hidden": 8, "steps": 3, "batch_size": 16},
        "tune": {"method": "graphprompt", "shots": 1, "tasks": 1000, "steps": 2},
    }
    (folder / "job.yaml").write_text(json.dumps(job))
    return Path(distgp.run(folder / "job.yaml", out=folder / "<b>run & co"))


def test_a_run_ends_with_a_page_that_has_every_part(run):
    page = Page.read(run / "report.html")
    assert page.texts["h1"] == ["<b>run & co"]
    assert page.texts["h2"] == ["Results", "Top lists", "Tasks", "Pretraining", "Graph", "Time"]
    wanted = {"Against the floor", "Confusion", "Map of the embeddings", "Prompts", "Loss", "Throughput", "Partitions"}
    assert wanted | {"Calibration"} <= page.pictures.keys()
    assert {"sample", "compute"} <= set(drawn_text(page.pictures["Where the time went"]))
    assert {"shard", "pretrain", "tune", "predict"} <= set(drawn_text(page.pictures["Where the run's time went"]))
    assert AWKWARD[1] in drawn_text(page.pictures["Map of the embeddings"])
    assert not page.tags & {"script", "b"}
    assert not re.search(r"https?:|url\(|@import", (run / "report.html").read_text())


def test_the_table_agrees_with_the_saved_scores(run):
    scores = pd.read_parquet(run / "prompts/scores.parquet").sort_values("accuracy", ascending=False, kind="stable")
    expected = [(str(t.task), f"{t.accuracy:.1%}", f"{t.floor_accuracy:.1%}") for t in scores.itertuples()]
    rows = Page.read(run / "report.html").table("task")
    assert len(rows) == 1000
    assert [(row["task"], row["accuracy"], row["floor"]) for row in rows] == expected


PROBE = """<iframe src="report.html" width="1200"></iframe><pre></pre><script>
onload = () => {
  const frame = document.querySelector("iframe"), page = frame.contentDocument, root = page.documentElement;
  const rows = () => [...page.querySelector("input ~ div table").tBodies].map(b => b.offsetHeight && b.rows.length);
  const seen = {drawn: [...page.images].map(image => image.naturalWidth > 0 && image.height > 150), folded: rows()};
  page.querySelector("label").click();
  seen.unfolded = rows();
  seen.requests = frame.contentWindow.performance.getEntriesByType("resource").length;
  seen.targets = [...page.links].every(link => page.querySelector(link.hash));
  seen.overflow = [1200, 380].map(width => (frame.width = width, root.scrollWidth - root.clientWidth));
  document.querySelector("pre").textContent = JSON.stringify(seen);
};
</script>"""


def test_chromium_draws_every_picture_and_unfolds_all_tasks(run, tmp_path):
    browser = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    if browser is None:
        pytest.skip("chromium is not on the PATH")
    shutil.copy(run / "report.html", tmp_path)  # alone, so that it can lean on no file beside it
    (tmp_path / "probe.html").write_text(PROBE)
    flags = (
        "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
        "--disable-component-update --disable-sync --allow-file-access-from-files --dump-dom"
    )
    command = [browser, *flags.split(), "--host-resolver-rules=MAP * ~NOTFOUND", f"--user-data-dir={tmp_path}/profile"]
    command += ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    dom = subprocess.run([*command, (tmp_path / "probe.html").as_uri()], capture_output=True, text=True, timeout=120)
    assert json.loads(html.unescape(re.search(r"<pre>(.*?)</pre>", dom.stdout)[1])) == {
        "drawn": [True] * len(Page.read(run / "report.html").pictures),
        "folded": [12, 0],
        "unfolded": [12, 988],
        "requests": 0,
        "targets": True,
        "overflow": [0, 0],
    }


def test_prompts_whose_store_and_model_are_gone_keep_their_tasks_and_curves(small_store, tmp_path):
    store = shutil.copytree(small_store, tmp_path / "store")
    model = distgp.pretrain(store, out=tmp_path / "model", method="dgi", hidden=8, steps=2, workers=1)
    ids = pd.read_parquet(store / "nodes")["id"][:4]
    labels = pd.concat(pd.DataFrame({"task": name, "id": ids, "label": ["y", "n"] * 2}) for name in AWKWARD[:3])
    prompts = tmp_path / "prompts"
    distgp.tune(store, model=model, out=prompts, labels=labels, method="all-in-one", steps=1, workers=1)
    shutil.rmtree(store)
    shutil.rmtree(model)
    page = Page.read(distgp.report(prompts))
    assert sorted(row["task"] for row in page.table("task")) == sorted(AWKWARD[:3])
    assert "script" not in page.tags
    assert {"Prompt graph", "Loss"} <= page.pictures.keys()
    assert "Map of the embeddings" not in page.pictures
    assert any("has moved or changed" in text for text in page.texts["p"])
    assert any("3 of 3 tasks had no test labels" in text for text in page.texts["p"])


def test_a_model_leads_to_its_store_and_shows_its_methods_picture(tmp_path):
    store = distgp.shard(dataset="synthetic:graphs,graphs=24", out=tmp_path / "store", workers=1)
    model = distgp.pretrain(store, out=tmp_path / "model", method="gft", hidden=8, steps=2, batch_size=8, workers=1)
    page = Page.read(distgp.report(model))
    assert page.texts["h2"] == ["Pretraining", "Graph"]
    assert {"Code usage", "Vocabulary", "Map of the embeddings", "Graph sizes"} <= page.pictures.keys()
    assert any(text.startswith("24 of 24 graphs, coloured by") for text in page.texts["figcaption"])


def test_a_sweep_is_a_table_over_seeds_and_a_lost_output_is_a_note(tmp_path):
    RunRecord(outputs={"tune": ["variants/one", "variants/two"]}).write(Location.of(tmp_path))
    rows = {"variant": ["<i>", "<i>", "b", "b"], "seed": [0, 1, 0, 1], "accuracy": [0.5, 0.7, 0.25, 0.25]}
    pd.DataFrame(rows).to_parquet(tmp_path / "results.parquet")
    page = Page.read(distgp.report(tmp_path))
    assert page.tables == [[["variant", "accuracy"], ["<i>", "0.6 ± 0.1"], ["b", "0.25 ± 0"]]]
    assert any("one variant only: variants/one." in text for text in page.texts["p"])
    assert any("variants/one: no prompts here" in text for text in page.texts["p"])


def test_a_page_is_replaced_only_on_request_and_comes_out_the_same(tmp_path):
    store = write_store(tmp_path / "store", edge_index=np.zeros((2, 0), int), nodes=1).location.uri
    page = Path(distgp.report(store))
    assert page == tmp_path / "store/report.html"
    first = page.read_bytes()
    page.write_text("mine")
    with pytest.raises(distgp.InputError, match="--overwrite"):
        distgp.report(store)
    assert page.read_text() == "mine"
    distgp.report(store, overwrite=True)
    assert page.read_bytes() == first


def test_wrong_places_are_refused_and_leave_nothing(small_store, tmp_path):
    with pytest.raises(distgp.InputError, match=r"nothing to report on \(not found"):
        distgp.report(tmp_path / "typo")
    with pytest.raises(distgp.InputError, match="unfinished, or something else"):
        distgp.report(tmp_path)
    with pytest.raises(distgp.InputError, match=r"must end in \.html"):
        distgp.report(small_store, out=tmp_path / "manifest.json")
    (tmp_path / "model.json").write_text("{")
    with pytest.raises(distgp.InputError, match=r"model\.json: damaged"):
        distgp.report(tmp_path)
    assert os.listdir(tmp_path) == ["model.json"]
