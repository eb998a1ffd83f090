import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

import distgp
from distgp import InputError
from distgp.tasks.drawn import DrawConfig, DrawnTasks
from distgp.tasks.task import PaddedTasks, Task
from distgp.tuning.methods import input_prompt
from distgp.tuning.methods.input_prompt import stack_params
from tests.examples import as_items, examples_of
from tests.graphs import open_graph
from tests.tuners import plain_spec

VARIANTS = [
    {"insert": "link", "structure": "learnable"},
    {"insert": "add"},
    {"structure": "none", "readout": "mean"},
    {"answer": "match", "structure": "learnable"},
    {"answer": "inserted"},
]


@pytest.fixture(scope="module")
def spec_of(small_store, small_model):
    graph = open_graph(small_store)

    def spec(method="all-in-one", **options):
        return plain_spec(method, small_model, graph, **{"max_nodes": 12, **options})

    return spec


@pytest.fixture(scope="module")
def tasks(small_store):
    store = open_graph(small_store).store
    return [DrawnTasks(store, "node", 4, 1, DrawConfig(ways=ways), ways).chunk([0])[0][0] for ways in (2, 3)]


@pytest.fixture(scope="module")
def regressions(tasks):
    return [Task(t.name, None, examples_of(t.train.items, 10 * t.train.labels - 50.0)) for t in tasks]


def fitted(spec, tasks, items):
    return spec.predict([prompt.tensors for prompt in spec.tuner.fit(tasks)], as_items(items))


@pytest.mark.parametrize("options", VARIANTS, ids=str)
def test_each_variant_learns(spec_of, tasks, regressions, options):
    before, after = (spec_of(steps=steps, lr=0.02, tokens=3, **options) for steps in (0, 8))
    for some in (tasks, regressions):
        items, labels = some[0].train.items, some[0].train.labels
        untrained, trained = (fitted(spec, some[:1], items)[0] for spec in (before, after))
        if some is tasks:
            assert trained.gather(1, labels[:, None]).log().mean() > untrained.gather(1, labels[:, None]).log().mean()
        else:  # and in the labels' own units
            assert (trained[:, 0] - labels).square().mean() < (untrained[:, 0] - labels).square().mean() <= 100


@pytest.mark.parametrize("options", VARIANTS, ids=str)
def test_a_chunk_equals_one_task_alone(spec_of, tasks, regressions, options, monkeypatch):
    # In float32, some processors round a ReLU's input to either side of zero, and the two runs part from that step on.
    spec = spec_of(steps=8, lr=0.02, tokens=3, **options)
    spec.tuner.context.encoder.double()
    initial = spec.tuner.initial
    monkeypatch.setattr(spec.tuner, "initial", lambda outputs: {k: v.double() for k, v in initial(outputs).items()})
    for some in (tasks, regressions):
        items = some[0].train.items
        together, alone = fitted(spec, some, items)[0], fitted(spec, some[:1], items)[0]
        assert_close(together[:, : some[0].outputs], alone, atol=1e-6, rtol=1e-6)


@pytest.mark.parametrize("method", ["gpf", "gpf-plus", "all-in-one"])
def test_added_prompts_follow_their_formulas(spec_of, tasks, method):
    torch.manual_seed(0)
    tuner = spec_of(method, readout="mean", **({"insert": "add"} if method == "all-in-one" else {})).tuner
    p = {name: torch.randn_like(tensor) for name, tensor in tuner.initial(2).items()}
    batch = PaddedTasks.of(tasks[:1], tuner.device)
    found = tuner.vectors(stack_params([p]), tuner.minibatches(batch), batch)[0]
    for vector, graph in zip(found, tuner.graphs.batches(tasks[0].train.items, 1), strict=True):
        x = tuner.context.sampler.x.take(graph.nodes)
        if method == "gpf":
            added = p["vector"]
        elif method == "gpf-plus":
            added = (x @ p["gate"].T + p["gate_bias"]).softmax(1) @ p["vectors"]
        else:
            added = torch.nn.functional.threshold((x @ p["tokens"].T).sigmoid(), 0.1, 0) @ p["tokens"]
        assert_close(vector, tuner.context.encoder(graph.with_features(x + added)).mean(0), atol=1e-4, rtol=1e-4)


def test_a_chunk_too_large_for_one_pass_gives_the_same(spec_of, tasks, monkeypatch):
    whole = fitted(spec_of(steps=3), tasks, torch.arange(20))
    monkeypatch.setattr(input_prompt, "MINIBATCH_NODES", 70)
    assert_close(fitted(spec_of(steps=3), tasks, torch.arange(20)), whole, atol=1e-4, rtol=1e-3)


def test_the_link_density_is_noted(spec_of, tasks):
    densities = [spec_of(steps=1, insert_threshold=t).tuner.fit(tasks)[0].notes["link_density"] for t in (0, 0.5, 1)]
    assert densities[0] == 1 and 0.2 < densities[1] < 0.8 and densities[2] == 0


def test_prompts_transfer_from_nodes_to_edges(small_store, small_model, tmp_path):
    def tune(name, **settings):
        common = {"model": small_model, "shots": 5, "tasks": 1, "ways": 2, "test_items": 40, "workers": 1, "steps": 3}
        distgp.tune(small_store, out=tmp_path / name, **common | settings)
        return load_file(tmp_path / name / "chunks/0/prompts.safetensors")

    source = tune("source", method="all-in-one", tokens=4, max_nodes=10)
    ways = {"hard": {"steps": 0}, "head": {"frozen": "prompt"}, "prompt": {"frozen": "head"}}
    for way, settings in ways.items():
        found = tune(way, start=tmp_path / "source", level="edge", **settings)
        assert torch.equal(found["0.tokens"], source["0.tokens"]) == (way != "prompt")
        assert torch.equal(found["0.weight"][:, :16], source["0.weight"]) == (way != "head")
    with pytest.raises(InputError, match="none with the 3 outputs"):
        tune("wider", start=tmp_path / "source", frozen="head", ways=3)
    with pytest.raises(InputError, match="no tokens of the shape"):
        tune("more", start=tmp_path / "source", tokens=5)


@pytest.mark.parametrize("shots", [5, 20])
def test_on_cora_it_is_within_five_points_of_the_floor(cora_store, cora_model, tmp_path, shots):
    settings = {"method": "all-in-one", "shots": shots, "tasks": 3, "test_items": 1000, "workers": 1}
    scores = distgp.tune(cora_store, model=cora_model, out=tmp_path / "prompts", **settings)
    assert np.mean(scores.accuracy - scores.floor_accuracy) > -0.05


@pytest.fixture(scope="module")
def cora_model(cora_store, tmp_path_factory):
    return distgp.pretrain(cora_store, out=tmp_path_factory.mktemp("cora") / "model", steps=100, workers=1)
