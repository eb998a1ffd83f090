"""The papers' methods with their defaults: they start as the floor, and on real graphs they do not fall below it."""

import json

import pytest
import torch
from torch.nn.functional import cosine_similarity
from torch.testing import assert_close

import distgp
from distgp import InputError
from distgp.config import Registry
from distgp.experiments.context import tuner_options
from distgp.pretraining.spec import PretrainSpec
from distgp.tasks.drawn import DrawConfig, DrawnTasks
from distgp.tasks.task import PaddedTasks
from distgp.tuning.chunks import ChunkTuner
from distgp.tuning.methods.descent import PROTOTYPE_TEMPERATURE, held_out_loss
from distgp.tuning.methods.input_prompt import stack_params
from tests.examples import task_of
from tests.graphs import awkward_graph, open_graph
from tests.models import saved_weights
from tests.released.cases import Summing
from tests.trainers import stopped_after
from tests.tuners import tuner_spec

PAIRINGS = {"graphprompt": "graphprompt", "graphcl": "all-in-one", "adgcl": "linear", "gft": "gft"}
RUN = {"workers": 1, "overwrite": True}


@pytest.mark.parametrize("method", PAIRINGS)
@pytest.mark.parametrize(
    ("given", "as_floor"),
    [
        ({}, True),
        ({"hidden": 32, "encoder": "gat"}, True),
        ({"preset": "paper"}, False),
        ({"inputs": "scaled"}, False),
        ({"svd": "off"}, False),
        ({"hidden": 16}, False),
    ],
    ids=str,
)
def test_a_method_starts_as_the_floor_unless_its_settings_leave_no_room(method, given, as_floor):
    spec = PretrainSpec.resolve(method, given)
    assert (spec.encoder.residual, spec.input.inputs == "propagated", spec.schedule.keep == "best") == (as_floor,) * 3


def test_a_users_own_encoder_is_taken_as_it_is(monkeypatch):
    monkeypatch.setattr(Registry, "ADDED", {})
    distgp.register_encoder("summing", Summing)
    encoder = PretrainSpec.resolve("graphprompt", {"encoder": "summing"}).encoder
    assert (encoder.residual, encoder.layers) == (False, 2)


def test_a_small_graph_gets_fewer_steps(tmp_path):
    graph = awkward_graph(tmp_path)
    steps = [PretrainSpec.resolve("gft", given, 0, [graph]).schedule.steps for given in ({}, {"steps": 50})]
    assert steps == [3, 50]  # 40 nodes


@pytest.fixture(scope="module")
def mutag_store(tmp_path_factory, data_dir):
    return distgp.shard(dataset="tu:MUTAG", root=data_dir, out=tmp_path_factory.mktemp("mutag") / "store", workers=1)


@pytest.mark.parametrize("data", ["cora_store", "mutag_store"])
def test_untrained_and_unstretched_it_answers_as_the_floor_does(request, tmp_path, monkeypatch, data):
    monkeypatch.setattr("distgp.nn.inputs.shared_directions", lambda one, other: torch.eye(one.shape[1]))
    store = request.getfixturevalue(data)
    model = distgp.pretrain(store, out=tmp_path / "model", method="graphprompt", steps=0, structure="off", **RUN)
    answers = []
    for settings in ({"method": "floor"}, {"method": "graphprompt", "steps": 0}):
        distgp.tune(store, model=model, out=tmp_path / "prompts", shots=5, tasks=3, **settings, **RUN)
        answers.append(distgp.predict(tmp_path / "prompts", workers=1).label)
    assert (answers[0] == answers[1]).mean() > 0.93


def test_stretching_what_linked_nodes_share_beats_the_floor_without_any_training(cora_store, tmp_path):
    model = distgp.pretrain(cora_store, out=tmp_path / "model", method="graphprompt", steps=0, structure="off", **RUN)
    settings = {"method": "graphprompt", "steps": 0, "shots": 5, "tasks": 20}
    scores = distgp.tune(cora_store, model=model, out=tmp_path / "prompts", **settings, **RUN)
    assert (scores.accuracy - scores.floor_accuracy).mean() > 0.015


@pytest.mark.parametrize(("data", "tasks"), [("cora_store", 8), ("mutag_store", 50)])
@pytest.mark.parametrize(("method", "tuner"), PAIRINGS.items())
def test_with_its_defaults_each_method_keeps_up_with_the_floor(request, tmp_path, data, tasks, method, tuner):
    """There are tasks enough for a standard error below one point."""
    store = request.getfixturevalue(data)
    model = distgp.pretrain(store, out=tmp_path / "model", method=method, structure="off", **RUN)
    scores = distgp.tune(store, model=model, out=tmp_path / "prompts", method=tuner, shots=5, tasks=tasks, **RUN)
    assert (scores.accuracy - scores.floor_accuracy).mean() > -0.025


def test_fine_tuning_reads_a_graphs_counts_as_the_floor_does(data_dir, tmp_path):
    """On raw sums its error is a quarter above the floor's."""
    store = distgp.shard(dataset="moleculenet:ESOL", root=data_dir, out=tmp_path / "store", workers=1)
    model = distgp.pretrain(store, out=tmp_path / "model", method="graphcl", steps=0, **RUN)
    scores = distgp.tune(store, model=model, out=tmp_path / "prompts", method="finetune", shots=100, tasks=2, **RUN)
    assert scores.mae.mean() < 1.05 * scores.floor_mae.mean()


@pytest.fixture(scope="module")
def floor_model(small_store, tmp_path_factory):
    out = tmp_path_factory.mktemp("floor") / "model"
    return distgp.pretrain(small_store, out=out, method="graphcl", hidden=32, steps=5, **RUN)


def test_all_in_ones_tokens_start_as_next_to_no_change(small_store, floor_model):
    graph = open_graph(small_store)
    batch = PaddedTasks.of(DrawnTasks(graph.store, "node", 5, 1, DrawConfig(), 0).chunk([0])[0], torch.device("cpu"))
    changes = []
    for neutral in (True, False):
        options = tuner_options("all-in-one", {"neutral_start": neutral})
        tuner = tuner_spec("all-in-one", floor_model, graph, **options).tuner
        (graphs,) = tuner.minibatches(batch)
        changes.append((tuner.encode(stack_params([tuner.initial(2)]), graphs) - graphs.unprompted).abs().mean())
    assert changes[0] < 0.01 and changes[1] > 0.1


def test_the_held_out_loss_equals_a_loop_that_leaves_each_example_out():
    labels = [torch.tensor([0, 0, 1, 1, 1, 2]), torch.tensor([0, 1, 0]), torch.tensor([0, 1])]
    tasks = [task_of(y.unique().tolist(), torch.arange(len(y)), y) for y in labels]
    batch = PaddedTasks.of(tasks, torch.device("cpu"))
    z = torch.randn(6, 4, generator=torch.Generator().manual_seed(0))
    wanted = []
    for y in labels:
        losses = []
        for left_out in (row for row in range(len(y)) if (y == y[row]).sum() > 1):
            others = torch.arange(len(y)) != left_out
            means = torch.stack([z[: len(y)][others & (y == c)].mean(0) for c in y.unique()])
            logits = cosine_similarity(z[left_out], means) / PROTOTYPE_TEMPERATURE
            losses.append(-float(logits.log_softmax(0)[y[left_out]]))
        wanted.append(sum(losses) / max(1, len(losses)))
    assert_close(held_out_loss(batch.gather(z), batch), torch.tensor(wanted))


def test_a_task_declines_a_start_that_drowns_its_classes(small_store, floor_model):
    graph = open_graph(small_store)
    tasks, _ = DrawnTasks(graph.store, "node", 5, 1, DrawConfig(), 0).chunk([0])
    token = torch.randn(1, distgp.info(floor_model)["width_in"], generator=torch.Generator().manual_seed(0))
    noise = {"tokens": 30 * token.expand(10, -1)}
    options = tuner_options("all-in-one", {"steps": 3})
    specs = [tuner_spec("all-in-one", floor_model, graph, start=start, **options) for start in (None, noise)]
    (cold,), (warm,) = (spec.tuner.fit(tasks) for spec in specs)
    assert warm.notes["used_start"] is False
    assert_close(warm.tensors, cold.tensors)


def test_on_cora_a_maml_start_beats_a_cold_one_on_items_that_it_never_saw(cora_store, tmp_path):
    model = distgp.pretrain(cora_store, out=tmp_path / "model", method="graphcl", steps=20, structure="off", **RUN)
    quick = {"steps": 100, "episodes": 4, "test_episodes": 1, "max_nodes": 12}
    start = distgp.meta(cora_store, model=model, out=tmp_path / "start", **quick, **RUN)
    gains = []
    for settings in ({"start": start}, {"method": "all-in-one"}):
        scores = distgp.tune(cora_store, model=model, out=tmp_path / "prompts", shots=5, tasks=10, **settings, **RUN)
        gains.append((scores.accuracy - scores.floor_accuracy).mean())
    assert gains[0] > gains[1] + 0.01


def as_version_1(folder, added):
    """Make an interrupted job look as that release left it, which did not know the `added` settings."""
    file = folder / "unfinished.json"
    file.write_text(json.dumps({key: value for key, value in json.loads(file.read_text()).items() if key not in added}))


def test_pretraining_begun_under_version_1_goes_on_with_its_defaults(small_store, tmp_path, capsys):
    settings = {"method": "graphcl", "steps": 10, "batch_size": 8, "structure": "off", "workers": 1}
    unbroken = distgp.pretrain(small_store, out=tmp_path / "unbroken", inputs="scaled", **settings)
    with stopped_after(6):
        distgp.pretrain(small_store, out=tmp_path / "model", inputs="scaled", **settings)
    with pytest.raises(InputError, match="other settings"):  # it was begun today, by another command
        distgp.pretrain(small_store, out=tmp_path / "model", **settings)
    as_version_1(tmp_path / "model", ("residual", "correction_scale", "keep", "projection"))
    with pytest.raises(InputError, match="other settings"):
        distgp.pretrain(small_store, out=tmp_path / "model", keep="best", **settings)
    resumed = distgp.pretrain(small_store, out=tmp_path / "model", **settings)
    assert "resuming after step 6" in capsys.readouterr().err
    assert_close(saved_weights(resumed), saved_weights(unbroken))


def test_tuning_begun_under_version_1_goes_on_with_its_defaults(small_store, small_model, tmp_path, monkeypatch):
    settings = {"model": small_model, "out": tmp_path / "prompts", "method": "graphprompt", "shots": 2, "workers": 1}
    run = ChunkTuner.run

    def run_and_stop(tuner, chunk):
        run(tuner, chunk)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(ChunkTuner, "run", run_and_stop)
        distgp.tune(small_store, hops=1, normalise=False, **settings)
    as_version_1(tmp_path / "prompts", ("normalise",))
    distgp.tune(small_store, **settings)
    assert distgp.info(tmp_path / "prompts")["options"]["normalise"] is False
