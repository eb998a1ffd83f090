import json
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import load_file

import distgp
from distgp.errors import InputError
from distgp.nn.model import Model
from distgp.sampling.graph import LocalGraph
from distgp.store.reader import Store
from distgp.tasks.drawn import DrawConfig, DrawnTasks
from distgp.tasks.episodes import EpisodeConfig, Episodes, labels_of_store, with_derived
from distgp.tuning.base import TunerSpec
from distgp.tuning.maml import Maml, MamlConfig, meta_gradient
from distgp.tuning.methods import TUNERS
from distgp.tuning.prompt_set import PromptSet
from distgp.tuning.start import Start

QUICK = {"steps": 4, "episodes": 6, "test_episodes": 2, "max_nodes": 8, "tokens": 3, "shots": 2, "queries": 3}


@pytest.mark.parametrize(("first_order", "wanted"), [(False, -3.52), (True, -4.4)])
def test_the_worked_example(first_order, wanted):
    config, start = MamlConfig(inner_lr=0.1, inner_steps=1, first_order=first_order), {"u": torch.ones(())}
    gradient, loss = meta_gradient(start, 1, lambda p: p["u"] ** 2, lambda p: (p["u"] - 3) ** 2, config)
    assert (float(gradient["u"]), loss) == pytest.approx((wanted, 2.2**2))


@pytest.fixture(scope="module")
def graph(small_store):
    return LocalGraph(Store.open(small_store))


@pytest.fixture(scope="module")
def episodes(graph):
    labels = [with_derived(graph, one, "pairs", 0) for one in labels_of_store(graph, 0.5, 0)]
    return Episodes(*labels, EpisodeConfig(shots=2, queries=3), 0, "store")


@pytest.mark.parametrize(
    "options",
    [{"structure": "learnable"}, {"insert": "add"}, {"insert": "add", "prototypes": True}, {"answer": "inserted"}],
    ids=str,
)
def test_the_meta_gradient_matches_finite_differences(graph, small_model, episodes, options):
    options = {**TUNERS["all-in-one"].PLAIN, "max_nodes": 8, "tokens": 3, **options}
    spec = TunerSpec("all-in-one", options, Model.load(small_model), graph, "node")
    maml, start = Maml(spec, episodes, MamlConfig(inner_lr=0.1)).prepared()
    for tuner in maml._tuners.values():
        tuner.context.encoder.double()
    torch.manual_seed(0)
    start = {name: tensor.double() + 0.1 * torch.randn_like(tensor) for name, tensor in start.items()}

    def at(parameters):
        return maml.total_gradient(parameters, [range(2)], partial(map, maml.gradient), 1)

    gradient = at(start)[0]
    maml.config = MamlConfig(inner_lr=0.1, first_order=True)
    rough = at(start)[0]
    for name, tensor in start.items():
        hessian_term = gradient[name] - rough[name]  # a purely random direction may all but miss it
        way = torch.randn_like(tensor) + 2 * hessian_term / hessian_term.square().mean().sqrt()
        ahead, behind = (at(start | {name: tensor + step * way})[1] for step in (1e-6, -1e-6))
        assert float((gradient[name] * way).sum()) == pytest.approx((ahead - behind) / 2e-6, rel=1e-4)
        assert float((rough[name] * way).sum()) != pytest.approx((ahead - behind) / 2e-6, rel=1e-3)


def test_episodes_mix_levels_and_keep_support_and_query_apart(episodes):
    names, nodes = {}, {}
    for split in ("train", "test"):
        drawn = episodes.tasks(split, range(60))
        assert set(drawn) == {"node", "edge", "subgraph"}
        names[split] = {(kind, task.name) for kind, tasks in drawn.items() for task in tasks}
        nodes[split] = set()
        for task in (task for tasks in drawn.values() for task in tasks):
            items = torch.cat([task.train.items, task.validation.items])
            nodes[split].update(items.flatten().tolist())
            assert len({frozenset(item.flatten().tolist()) for item in items}) == len(items)
            assert task.train.labels.tolist() == [0, 0, 1, 1] and task.validation.labels.float().mean() == 0.5
    assert not names["train"] & names["test"] and not nodes["train"] & nodes["test"]


def learn(store, model, out, **settings):
    distgp.meta(store, model=model, out=out, **{"workers": 1, **QUICK, **settings})
    return (out / "start.safetensors").read_bytes()


@pytest.fixture(scope="module")
def start(small_store, small_model, tmp_path_factory):
    learn(small_store, small_model, out := tmp_path_factory.mktemp("meta") / "start")
    return out


@pytest.mark.parametrize("placement", ["local", "sharded"])
def test_two_workers_learn_what_one_does(small_store, small_model, start, ray_executor, tmp_path, placement):
    found = learn(small_store, small_model, tmp_path / "start", workers=2, placement=placement)
    assert found == (start / "start.safetensors").read_bytes()


def test_an_interrupted_run_resumes_to_the_same_start(small_store, small_model, start, tmp_path, monkeypatch):
    gradient, asked = Maml.gradient, []

    def failing_once(self, work):
        if "node" in work[1]:
            asked.append(work[2].start)
            if len(asked) == 6:
                raise KeyboardInterrupt
        return gradient(self, work)

    monkeypatch.setattr(Maml, "gradient", failing_once)
    with pytest.raises(KeyboardInterrupt):
        learn(small_store, small_model, tmp_path / "start")
    with pytest.raises(InputError, match="no start here"):
        Start.load(str(tmp_path / "start"), None)
    assert learn(small_store, small_model, tmp_path / "start") == (start / "start.safetensors").read_bytes()
    assert asked[6:] == [12, 16, 18, 22]  # steps 3 and 4 alone


def test_tuning_begins_from_the_start(small_store, small_model, collection_model, start, tmp_path):
    settings = {"start": start, "shots": 3, "tasks": 1, "ways": 2, "steps": 0, "workers": 1}
    distgp.tune(small_store, model=small_model, out=tmp_path / "prompts", **settings)
    tuned, learned = (
        load_file(tmp_path / "prompts/chunks/0/prompts.safetensors"),
        load_file(start / "start.safetensors"),
    )
    assert torch.equal(tuned["0.tokens"], learned["tokens"])
    assert torch.equal(tuned["0.weight"], learned["weight"][:, :16]) and learned["weight"].any()
    with pytest.raises(InputError, match="a start for all-in-one"):
        distgp.tune(small_store, model=small_model, out=tmp_path / "other", method="gpf", **settings)
    with pytest.raises(InputError, match="another model"):
        Start.load(str(start), Model.load(collection_model).description)


@pytest.mark.parametrize("level", ["node", "edge", "graph"])
def test_no_item_that_meta_learning_used_is_scored(graph, small_model, episodes, start, level):
    source = DrawnTasks(graph.store, level, 2, 1, DrawConfig(), 0)
    Start.load(str(start), Model.load(small_model).description).protect(source, graph.store)
    used = np.concatenate([c.labels.items.ravel() for found in episodes.problems["train"].values() for c in found])
    scored = source.chunk([0])[1].items.ids
    assert len(scored) > 100 and not np.isin(scored, used).any()


def test_a_labels_file_gives_its_training_rows_alone(small_store, small_model, graph, start, tmp_path):
    ids = graph.store.table("nodes", ["id"])["id"].to_pylist()[:60]
    labels = pd.DataFrame({"id": ids, "label": np.arange(60) % 3, "split": ["train"] * 40 + ["test"] * 20})
    first = learn(small_store, small_model, tmp_path / "one", labels=labels, steps=1)
    labels.loc[40:, "label"] = 0
    assert learn(small_store, small_model, tmp_path / "other", labels=labels, steps=1) == first
    assert load_file(tmp_path / "one/seen.safetensors")["nodes"].tolist() == list(range(40))
    settings = {"model": small_model, "labels": labels, "steps": 0, "out": tmp_path / "p", "overwrite": True}
    for folder, scored in ((tmp_path / "one", [20]), (start, range(1, 20))):  # the second has read the store's labels
        distgp.tune(small_store, start=folder, workers=1, **settings)
        assert np.sum(PromptSet.open(settings["out"]).tasks[0].confusion) in scored
    with pytest.raises(InputError, match="more than 30 labelled items"):
        learn(small_store, small_model, tmp_path / "few", labels=labels, shots=30)
    assert not (tmp_path / "few").exists()


def test_a_collection_gives_graph_tasks(collection_store, collection_model, tmp_path):
    settings = {key: value for key, value in QUICK.items() if key != "tokens"}
    distgp.meta(collection_store, model=collection_model, out=tmp_path / "start", method="gpf", workers=1, **settings)
    assert json.loads((tmp_path / "start/start.json").read_text())["schedule"]["scored_tasks"] >= 2
    assert len(load_file(tmp_path / "start/seen.safetensors")["graphs"]) == pytest.approx(300, abs=50)


def test_its_scores_stand_beside_both_yardsticks_unless_the_graph_is_too_large(
    small_store, small_model, start, tmp_path, monkeypatch, capsys
):
    summary = distgp.info(start)["summary"]
    assert summary["accuracy_baseline"]["mean"] > 0.5 and summary["accuracy_floor"]["mean"] > 0.5
    monkeypatch.setattr("distgp.tuning.methods.baseline.COMPARISON_WORK", 0)
    monkeypatch.setattr("distgp.tuning.methods.baseline.COMPARISON_WORK_PER_SECOND", 0)
    learn(small_store, small_model, tmp_path / "start")
    shown = capsys.readouterr()
    assert "floor" in shown.out and "baseline" not in shown.out and "The baseline is left out" in shown.err
