"""docs/recipes.md runs as it is written, and each recipe answers its question."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import distgp
from tests import communities
from tests.communities import COMMUNITY, IDS, members
from tests.test_manual import blocks, run

PAGE = "docs/recipes.md"
TAGS = np.array(["chess", "jazz", "golf", "film"])


def recipe(output):
    """The commands that end by writing this."""
    (block,) = (block for block in blocks(PAGE, "sh") if block.split()[-1] == output)
    return block


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recipes")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        communities.edges().to_csv("edges.csv", index=False)
        pd.DataFrame({"id": members(1, 20)}).to_csv("known.csv", index=False)
        by_chance = np.where(np.random.default_rng(0).random(60) < 0.5, ";luck", "")
        cells = np.char.add(TAGS[COMMUNITY.iloc[:60]], by_chance)
        pd.DataFrame({"id": IDS[:60], "label": cells}).to_csv("tags.csv", index=False)
        run(recipe("model"))
    return folder


@pytest.fixture(autouse=True)
def in_folder(folder, monkeypatch):
    monkeypatch.chdir(folder)


def test_the_accounts_most_like_these():
    run(recipe("alike.csv"))
    found = pd.read_csv("alike.csv")
    assert len(found) == 200 and found.id.isin(members(1, 150)).sum() > 125 and not found.id.isin(members(1, 20)).any()


def test_with_earlier_lists():
    lists = {"near": members(1, 60), "far": members(2, 60)}
    pd.concat(pd.DataFrame({"task": name, "id": ids}) for name, ids in lists.items()).to_csv("earlier.csv", index=False)
    run(recipe("informed.csv"))
    assert pd.read_csv("informed.csv").id[:40].isin(lists["near"]).mean() > 0.9


def test_ten_films_for_each_viewer():
    views = communities.edges().set_axis(["viewer", "film"], axis=1)
    views.to_csv("views.csv", index=False)
    run(recipe("films.csv"))
    films = pd.read_csv("films.csv")
    assert films.src.value_counts().to_dict() == dict.fromkeys(views.viewer, 10)
    assert (COMMUNITY[films.src].to_numpy() == COMMUNITY[films.dst].to_numpy()).mean() > 0.7
    page = Path(distgp.report("films")).read_text()
    assert all(words in page for words in ("Top lists", "precision@10", "the baseline", "Calibration"))


def test_which_tags_can_be_trusted():
    Path("shares.csv").write_text("task,prevalence\nchess,25%\nluck,0.5\n")
    run(recipe("chess.csv"))
    reliable = pd.read_parquet("tags/scores.parquet").set_index("task").reliable
    assert reliable.to_dict() == dict.fromkeys(TAGS, True) | {"luck": False}
    chess = pd.read_csv("chess.csv").set_index("id").score[IDS]
    assert ((chess - COMMUNITY.eq(0)) ** 2).mean() < 0.05
    lists = Path("tags/report.html").read_text().split("<h2>Top lists")[1].split("</section>")[0]
    assert re.findall(r"<tr><td[^>]*>([^<]*)", lists)[-1] == "luck (unreliable)"
    best = distgp.predict("tags", task="chess", label=1, top=1)
    assert f"{best.id[0]} ({best.score[0]:.0%})" in lists


def test_what_to_label_first_and_next():
    for name in ("labels/first.csv", "labels/second.csv"):
        run(recipe(name))
        table = pd.read_csv(name)
        table.assign(label=[*TAGS[COMMUNITY[table.id[:-1]]], None]).to_csv(name, index=False)
    run(recipe("final.csv"))
    assert pd.read_parquet("topics/scores.parquet").labelled[0] == 22
    answers = pd.read_csv("final.csv").sort_values("score").groupby("id").label.last()
    assert (answers[IDS] == TAGS[COMMUNITY]).mean() > 0.9


def test_the_job_file_and_python():
    Path("job.yaml").write_text(blocks(PAGE, "yaml")[0])
    distgp.run("job.yaml", out="run")
    assert pd.read_parquet("run/predictions.parquet").groupby("task").size().tolist() == [50] * 5
    assert pd.read_csv("run/suggestions.csv").task.value_counts().tolist() == [4] * 5
    names = {}
    exec(blocks(PAGE, "python")[0], names)
    assert set(names["best"].task) == set(TAGS)
