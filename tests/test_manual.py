"""The manual's examples run as they are written, and its links lead somewhere."""

import re
import runpy
import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml

import distgp
from distgp.cli import main
from distgp.config import Registry
from distgp.pipeline.planner import plan_job
from distgp.settings import RunSettings
from tests import shop

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def run(block):
    for line in block.splitlines():
        with pytest.raises(SystemExit) as ended:
            main(shlex.split(line, comments=True)[1:])
        assert ended.value.code == 0, line


@pytest.fixture
def own_graph(tmp_path, monkeypatch):
    """Two communities of users, in the files that the README names. Returns each user's community."""
    monkeypatch.chdir(tmp_path)
    random, side = np.random.default_rng(0), np.arange(60) % 2
    ids, kind = np.array([f"u{n}" for n in range(60)]), np.array(["fraud", "honest"])[side]
    src = random.integers(0, 60, 200)
    pd.DataFrame({"src": ids[src], "dst": ids[(src + 2 * random.integers(1, 30, 200)) % 60]}).to_csv(
        "edges.csv", index=False
    )
    pd.DataFrame({"id": ids, "age": random.normal(3 * side), "spend": random.normal(-side)}).to_csv(
        "nodes.csv", index=False
    )
    pd.DataFrame({"task": "fraud", "id": ids[:8], "label": kind[:8]}).to_csv("labels.csv", index=False)
    return pd.Series(kind, ids)


def test_the_readmes_commands_and_python(own_graph):
    lines = [line for block in blocks("README.md", "sh") for line in block.splitlines() if line.startswith("distgp ")]
    assert len(lines) == 4
    run("\n".join(lines))
    names = {}
    exec(blocks("README.md", "python")[0], names)
    for answers in (pd.read_csv("predictions.csv"), names["predictions"]):
        assert (answers.set_index("id").label[own_graph.index] == own_graph).mean() > 0.9


def test_from_three_files_to_a_churn_list(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tables = shop.tables(100)
    Path("export").mkdir()
    for name, table in tables.items():
        table.to_csv(f"export/{name}.csv", index=False)
    shown, questions = blocks("docs/tables.md", "yaml")
    Path("questions.yaml").write_text(questions)
    shop.edges(tables).rename(columns={"placed": "when"}).to_csv("ratings.csv", index=False)
    for block in blocks("docs/tables.md", "sh"):
        run(block)
    drafted = yaml.safe_load(Path("schema.yaml").read_text())["tables"]
    assert {name: entry | {"types": None} for name, entry in drafted.items()} == {
        name: entry | {"types": None} for name, entry in yaml.safe_load(shown)["tables"].items()
    }
    orders = tables["orders"]
    last = orders.groupby("customer").last()
    listed = last.loc[pd.read_csv("leaving.csv").id]
    assert (orders.placed.max() - listed.placed).max() <= 26 * shop.DAY
    leaving = (listed.delivery == "late").tolist()
    assert any(leaving) and leaving == sorted(leaving, reverse=True)
    assert distgp.info("links")["links"] == "edges"


def test_the_second_day(own_graph):
    run(blocks("README.md", "sh")[1])
    pd.DataFrame({"src": "new", "dst": ["u0", "u2", "u4"]}).to_csv("new-edges.csv", index=False)
    pd.DataFrame({"id": ["new"], "age": -2.0, "spend": 2.0}).to_csv("new-nodes.csv", index=False)
    pd.DataFrame({"task": "fraud", "id": ["u10", "u11"], "label": ["fraud", "honest"]}).to_csv("new-labels.csv")
    run(blocks("docs/daily.md", "sh")[0])
    suspects = pd.read_csv("suspects.csv")
    assert "new" in set(suspects.id) and suspects.examples.str.contains('"u10"').any()
    names = {}
    exec(blocks("docs/serving.md", "python")[0], names)
    assert names["answer"].score.item() < 0.5


def test_the_example_of_a_users_own_method(own_graph, monkeypatch):
    monkeypatch.setattr(Registry, "ADDED", {})
    distgp.shard(edges="edges.csv", nodes="nodes.csv", out="store")
    exec(blocks("docs/extending.md", "python")[0], {})
    assert distgp.info("smooth")["options"] == {"weight": 2}


def test_the_example_of_pyg_in_and_out(own_graph, monkeypatch):
    pytest.importorskip("pyg_lib")
    monkeypatch.setattr(Registry, "ADDED", {})
    distgp.shard(edges="edges.csv", nodes="nodes.csv", out="store")
    names = {}
    exec(blocks("docs/commands.md", "python")[0], names)
    assert distgp.info("gatv2")["encoder"]["encoder"] == "gatv2"
    assert sorted(names["data"].id) == sorted(own_graph.index)
    assert sum(batch.batch_size for batch in names["loader"]) == 50


def test_the_api_reference_is_current():
    generated = runpy.run_path(str(ROOT / "docs/generate_api.py"))["page"]()
    assert (ROOT / "docs/api.md").read_text() == generated, "Run `python docs/generate_api.py`."


def test_the_example_job_with_its_sweep(own_graph):
    Path("job.yaml").write_text("".join(blocks("docs/commands.md", "yaml")))
    assert len(plan_job(RunSettings(job="job.yaml")).variants) == 12


def anchors(page):
    """Return the anchors that GitHub gives to a page's headings."""
    headings = re.findall(r"^#+ (.*)", without_code(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def without_code(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_a_file_and_a_heading(page):
    broken = []
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", without_code(page)):
        target = page.parent / file if file else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(f"{file}#{anchor}")
    assert broken == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_named_files_exist(page):
    text = re.sub(r"^# distgp/.*", "", page.read_text(), flags=re.MULTILINE)  # files that the reader is to write
    named = re.findall(r"(?<![\w/])(?:distgp|docs|jobs|deploy|tests)/[\w/-]+(?:\.(?:py|yaml|yml|sh)\b|/(?=`))", text)
    assert [name for name in named if not (ROOT / name).exists()] == []


def test_the_readme_lists_every_page():
    listed = re.findall(r"\]\(([^)#]+)", (ROOT / "README.md").read_text())
    listed += [f"docs/{name}" for name in re.findall(r"\]\(([^)#]+)", (ROOT / "docs/results.md").read_text())]
    assert {str(page.relative_to(ROOT)) for page in PAGES} - set(listed) == {"README.md"}
