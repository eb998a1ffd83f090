import numpy as np
import pytest
import torch
from torch.testing import assert_close

import distgp
from distgp import InputError
from distgp.tuning.methods.gft import GftConfig, TreeClassifier, class_prototypes, prototype_logits
from tests.examples import task_of
from tests.graphs import edge_list, open_graph
from tests.models import make_encoder, saved_weights
from tests.tuners import plain_spec
from tests.vocabulary import TREES, example_quantiser

SMALL = {"method": "gft", "hidden": 16, "codebooks": 2, "codes": 16, "batch_size": 64, "workers": 1}


@pytest.fixture(scope="module")
def model(tmp_path_factory, small_store, collection_store):
    """One model for a graph and a collection."""
    out = tmp_path_factory.mktemp("gft") / "model"
    return distgp.pretrain(
        small_store, collection_store, out=out, steps=20, svd=16, fanout=[-1, -1], norm="batch", **SMALL
    )


def tuner_of(model, store, level="node", **options):
    return plain_spec("gft", model, open_graph(store), level, **options).tuner


def two_classes(items):
    return task_of([0, 1], items, torch.arange(len(items)) % 2)


def test_the_worked_example():
    encoder = make_encoder(2, hidden=2)
    classifier = TreeClassifier(
        encoder,
        example_quantiser(),
        GftConfig(mix=0.1, temperature=1, linear_weight=3, normalise=False, prototype_start=False),
        2,
        False,
    )
    prototypes = class_prototypes(classifier.codes(TREES), torch.tensor([0, 0, 1, 1]), 2)
    assert_close(prototypes[:, 0], torch.tensor([[0.8, 0.4], [0.3, 0.9]]))
    query = torch.tensor([[1.0, 0]])
    assert prototype_logits(query, prototypes, 1)[0, :, 0].softmax(0).tolist() == pytest.approx(
        [0.7607, 0.2393], abs=1e-4
    )
    with torch.no_grad():
        classifier.prototypes.copy_(prototypes)
        classifier.linear.weight.zero_()
        classifier.linear.bias.copy_(torch.tensor([0.2, 0.8]).log())
        assert classifier(query)[0].tolist() == pytest.approx([0.7046, 0.2954], abs=1e-4)
        assert classifier.loss(query, torch.tensor([0])) == pytest.approx(-np.log(0.7607) - 3 * np.log(0.2), abs=1e-4)


@pytest.mark.parametrize("level", ["node", "edge", "graph"])
def test_the_encoder_trains_and_prototypes_are_means_of_its_pooled_then_quantised_trees(
    model, small_store, collection_store, level
):
    tuner = tuner_of(model, collection_store if level == "graph" else small_store, level, steps=3, lr=0.02)
    graph, saved = tuner.context.graph, saved_weights(model)
    edges = edge_list(graph)[0]
    items = torch.arange(40).view(-1, 2) if level == "edge" else torch.arange(8)
    if level == "edge":
        items = items[~graph.topology.has_edges(*items.unbind(1))]
    task = two_classes(items)
    prompt = tuner.fit([task])[0].tensors
    assert not torch.equal(prompt["encoder.layers.0.linear.weight"], saved["encoder.layers.0.linear.weight"])

    h = tuner.load_classifier(prompt).encoder.on_edges(tuner.context.sampler.x.span(0, graph.nodes), edges)
    if level == "graph":
        z = torch.stack([rows.mean(0) for rows in h.tensor_split(graph.graph_ptr[1:-1])])[items]
    else:
        z = h[items].mean(1) if level == "edge" else h[items]
    views = (z @ saved["quantiser.project.weight"].T + saved["quantiser.project.bias"]).view(len(z), 2, 16)
    for head, book in enumerate(saved["quantiser.codes"]):  # the model's own, so tuning has left them as they were
        codes = book[(views[:, head] @ book.T).argmax(1)]
        assert_close(prompt["prototypes"][:, head], torch.stack([codes[0::2].mean(0), codes[1::2].mean(0)]))


@pytest.mark.parametrize(
    "options",
    [{}, {"prototype_weight": 0, "mix": 1}, {"linear_weight": 0, "mix": 0}, {"quantise": False}, {"batch_size": 6}],
)
def test_each_classifier_can_learn_arbitrary_labels(model, small_store, options):
    tuner = tuner_of(model, small_store, steps=30, lr=0.02, drop_norm=True, **options)
    task = two_classes(torch.arange(12))
    prompt = tuner.fit([task])[0].tensors
    assert torch.equal(tuner.predict([prompt], task.train.items)[0].argmax(1), task.train.labels)


def test_a_capped_bank_holds_that_many_items_of_each_class(model, small_store):
    task = two_classes(torch.arange(40))
    one, every = (tuner_of(model, small_store, steps=0, bank=bank).fit([task])[0].tensors for bank in (1, None))
    assert_close(one["prototypes"].norm(dim=2), torch.ones(2, 2))  # single codes
    assert (every["prototypes"].norm(dim=2) < 0.999).all()


@pytest.mark.parametrize(("level", "kept"), [("node", False), ("edge", True)])
def test_only_node_tasks_drop_batch_norm(model, small_store, level, kept):
    items = torch.arange(8).view(-1, 2) if level == "edge" else torch.arange(4)
    prompt = tuner_of(model, small_store, level, steps=1, drop_norm=True).fit([two_classes(items)])[0].tensors
    assert ("encoder.norms.0.running_mean" in prompt) == kept


def test_a_model_without_a_vocabulary_gets_one_and_the_user_is_told(model, small_model, small_store, tmp_path, capsys):
    untrained = distgp.pretrain(small_store, out=tmp_path / "untrained", steps=0, **SMALL)
    for number, (path, fitted) in enumerate([(small_model, True), (untrained, True), (model, False)]):
        capsys.readouterr()
        settings = {"method": "gft", "shots": 5, "tasks": 2, "steps": 10, "codes": 12, "workers": 1}
        scores = distgp.tune(small_store, model=path, out=tmp_path / str(number), **settings)
        assert ("no vocabulary, so one of 4 × 12 codes was fitted" in capsys.readouterr().err) == fitted
        assert scores["auroc"].mean() > 0.6


@pytest.mark.parametrize("options", [{"linear_weight": 0}, {"linear_weight": 0, "prototype_weight": 0, "mix": 0}])
def test_settings_that_leave_a_classifier_untrained_are_refused(model, small_store, tmp_path, options):
    with pytest.raises(InputError, match=r"linear_weight (is|are both) 0"):
        distgp.tune(small_store, model=model, out=tmp_path / "prompts", method="gft", shots=1, **options)
