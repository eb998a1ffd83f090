"""`reliable`, `--prevalence`, and confidence that follows the evidence."""

import json

import numpy as np
import pandas as pd
import pytest

import distgp
from distgp.cli import main
from tests.communities import COMMUNITY, IDS, noise, tag

REAL = pd.concat(tag(f"real {n}", n) for n in range(4))
NOISE = pd.concat(noise(f"noise {n}", n) for n in range(40))


def chances(prompts, label=1):
    return distgp.predict(prompts, label=label).pivot(index="id", columns="task", values="score").loc[IDS]


@pytest.mark.parametrize("method", ["auto", "baseline"])
def test_real_tasks_are_reliable_and_noise_seldom_is(tune_communities, tmp_path, method):
    scores = tune_communities(labels=pd.concat([REAL, NOISE]), method=method, prevalence=0.25, out=tmp_path / "prompts")
    is_real = scores.task.str.startswith("real")
    assert scores.reliable.dtype == bool and scores.reliable[is_real].all() and scores.reliable[~is_real].sum() <= 4
    stated = chances(tmp_path / "prompts")
    np.testing.assert_allclose(stated.mean(), 0.25, atol=1e-3)
    constant = 0.25 * 0.75
    assert np.mean([(stated[f"real {n}"] - COMMUNITY.eq(n)) ** 2 for n in range(4)]) < 0.6 * constant
    # Against any labels that are independent of the scores, the Brier score is the constant's plus their variance.
    assert stated.filter(like="noise").var().mean() < 0.1 * constant


def test_on_noise_the_default_tuner_claims_nothing(tune_communities, tmp_path, capsys):
    scores = tune_communities(labels=NOISE, out=tmp_path / "prompts")
    assert np.mean([json.loads(notes)["expected_accuracy"] for notes in scores.notes]) < 0.62
    assert (distgp.predict(tmp_path / "prompts").score > 0.8).mean() < 0.05
    assert "assume that the positive class has a share of" in capsys.readouterr().err
    np.testing.assert_allclose(chances(tmp_path / "prompts").mean()[scores.task], scores.prevalence, atol=1e-3)


def test_test_rows_and_values_count_as_evidence(tune_communities, tmp_path):
    rng = np.random.default_rng(0)
    split = np.where(np.arange(len(IDS)) < 4, "train", "test")
    tables = [
        pd.DataFrame({"task": "one each", "id": IDS[:4], "label": range(4)}),
        pd.DataFrame({"task": "tested", "id": IDS, "label": COMMUNITY.to_numpy(), "split": split}),
        pd.DataFrame({"task": "values", "id": IDS[:40], "label": COMMUNITY.to_numpy()[:40] + 0.5}),
        pd.DataFrame({"task": "random values", "id": IDS[:40], "label": rng.normal(size=40)}),
    ]
    assert tune_communities(labels=pd.concat(tables), out=tmp_path / "p").reliable.tolist() == [
        False,
        True,
        True,
        False,
    ]


def test_a_table_gives_each_task_its_share_and_keeps_its_order(tune_communities, tmp_path):
    words = pd.concat(
        [tag("a", 0).replace({"label": {1: "Yes", 0: "no"}}), tag("b", 1).replace({"label": {1: "fraud", 0: "ok"}})]
    )
    (tmp_path / "shares.csv").write_text("Task;Label;Prevalence\na;;2,5 %\nb;fraud;0,4\n")
    tune_communities(labels=words, out=tmp_path / "plain")
    scores = tune_communities(labels=words, prevalence=tmp_path / "shares.csv", out=tmp_path / "prompts")
    assert scores.prevalence.tolist() == [0.025, 0.4]
    for task, label, share in (("a", "Yes", 0.025), ("b", "fraud", 0.4)):
        before, after = (chances(tmp_path / name, label)[task] for name in ("plain", "prompts"))
        assert after.mean() == pytest.approx(share, rel=1e-2) and after.corr(before, "spearman") > 0.9999


def test_for_pairs_the_odds_move_by_bayes_rule(tune_communities, tmp_path):
    pairs = pd.DataFrame({"src": IDS[:40], "dst": IDS[np.arange(40) + 4 + np.arange(40) % 2], "label": [1, 0] * 20})
    odds = []
    for name, share in (("plain", None), ("rare", 0.1)):
        tune_communities(labels=pairs, prevalence=share, out=tmp_path / name)
        stated = distgp.predict(tmp_path / name, label=1, items=pairs).score
        odds.append(stated / (1 - stated))
    assert np.polyfit(*np.log(odds), 1) == pytest.approx([1, np.log(1 / 9)], abs=0.02)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        *((share, "between 0 and 1") for share in ("0", "1", "1.5", "-0.1", "nan", "150%")),
        ("task,prevalence\nfirst,0.1\nfrist,0.2\n", 'line 3: there is no task "frist". Choose from: "first", "words"'),
        ("task,prevalence\nfirst,5\n", 'line 2, column "prevalence": "5" is not a share between 0 and 1'),
        ("task,prevalence\nwords,0.1\n", 'line 2: task "words" has the classes "a", "b"'),
        ("task,prevalence\nfirst,0.1\nfirst,0.2\n", 'line 3: task "first" has another prevalence'),
        ("task,part\nfirst,0.1\n", "needs a header with task and prevalence"),
    ],
)
def test_a_bad_prevalence_exits_with_2(tune_communities, tmp_path, capsys, given, message):
    labels = pd.concat([tag("first", 0), tag("words", 1).replace({"label": {1: "a", 0: "b"}})])
    labels.to_csv(tmp_path / "labels.csv", index=False)
    if "\n" in given:
        (tmp_path / "shares.csv").write_text(given)
        given = tmp_path / "shares.csv"
    flags = [
        "--method",
        "floor",
        "--labels",
        tmp_path / "labels.csv",
        f"--prevalence={given}",
        "--out",
        tmp_path / "out",
    ]
    with pytest.raises(SystemExit) as ended:
        main(["tune", *tune_communities.args, *map(str, flags)])
    assert ended.value.code == 2 and message in capsys.readouterr().err and not (tmp_path / "out").exists()


def test_a_share_that_fits_no_task_is_refused(small_store, tmp_path):
    with pytest.raises(distgp.InputError, match=r'fits no task: task "0" has the classes "0", "1", "2"'):
        distgp.tune(small_store, method="floor", shots=2, prevalence=0.1, out=tmp_path / "prompts")
