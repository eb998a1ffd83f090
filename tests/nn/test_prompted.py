import pytest
import torch
from torch.testing import assert_close

from distgp.nn import prompted
from distgp.nn.prompted import PromptedGraphs
from distgp.sampling.induced import ItemGraphs, SubgraphConfig
from distgp.tuning.methods.all_in_one import encode_alone, inserting_weights, learned_structure, similarity_structure
from tests.graphs import awkward_graph
from tests.models import ENCODER_NAMES, make_encoder


def test_the_worked_example():
    x, tokens = torch.tensor([[1.0, 0], [0, 1], [-1, 1]]), torch.tensor([[1.0, -1], [0, 2]])
    weights = inserting_weights(x, tokens, 0.5)
    assert weights.nonzero().tolist() == [[0, 0], [1, 1], [2, 1]]
    assert_close(x + weights @ tokens, torch.tensor([[1.7311, -0.7311], [0, 2.7616], [-1, 2.7616]]), atol=1e-4, rtol=0)
    assert not similarity_structure(tokens, 0.3).any()
    assert similarity_structure(tokens, 0.1).tolist() == [[0, 1], [1, 0]]  # σ(−2) = 0.1192


def test_each_pair_of_tokens_has_one_weight():
    a, b, c = (pairs := torch.tensor([0.0, 1, -2])).sigmoid().tolist()
    assert_close(learned_structure(pairs, 3), torch.tensor([[0, a, b], [a, 0, c], [b, c, 0]]))


@pytest.fixture(scope="module")
def graphs(tmp_path_factory):
    rich = {"weighted": True, "edge_width": 2, "directed": True}
    return [awkward_graph(tmp_path_factory.mktemp("graph"), **settings) for settings in ({}, rich)]


def one_graph(encoder, x, one, tokens, structure, pooled):
    """The prompted graph built in full, with its own copy of the tokens and only the edges that exist."""
    block, count = one.block, len(tokens)
    among, links = structure.nonzero().T, inserting_weights(x, tokens, 0.4).T.nonzero().T
    stored = torch.stack([block.pattern.col, block.pattern.row]) + count
    edges = torch.cat([stored, among, links + torch.tensor([[0], [count]])], 1)
    given = torch.ones(stored.shape[1]) if block.weight is None else block.weight
    weight = torch.cat([given, structure[*among], torch.ones(links.shape[1])])
    attr = None if block.attr is None else torch.cat([block.attr, torch.zeros(len(weight) - len(given), 2)])
    h = encoder.on_edges(torch.cat([tokens, x]), edges, weight, attr)
    return h.mean(0) if pooled else h[one.roots[0] + count].mean(0)


@pytest.mark.parametrize("pooled", [False, True], ids=["targets", "mean"])
@pytest.mark.parametrize("rich", [False, True], ids=["nodes", "pairs with edge features"])
@pytest.mark.parametrize("name", ENCODER_NAMES)
def test_a_batch_equals_each_prompted_graph_built_alone(graphs, name, rich, pooled):
    torch.manual_seed(0)
    graph = graphs[rich]
    encoder = make_encoder(5, 2 * rich, encoder=name, hidden=4, layers=2 + rich, concat=rich, activation="elu")
    encoder.eval().requires_grad_(False)
    items = torch.tensor([[0, 1], [3, 39], [7, 30], [0, 1]]) if rich else torch.tensor([30, 3, 39, 30])
    task, kept = torch.tensor([0, 0, 1, 1]), ItemGraphs(graph, "edge" if rich else "node", SubgraphConfig(radius=4), 0)
    readout = None if pooled else lambda own: own.mean(1)
    batch = PromptedGraphs(encoder, graph.features, next(kept.batches(items, 1000)), task, 2, 3, readout)
    tokens, pairs = torch.randn(2, 3, 5, requires_grad=True), torch.randn(2, 3, requires_grad=True)
    structure = learned_structure(pairs, 3)
    found = batch.encode_linked(tokens, structure, inserting_weights(batch.x, tokens.detach(), 0.4).sign())
    alone = [(graph.features.take(one.nodes), one) for one in kept.batches(items, 1)]
    wanted = torch.stack(
        [one_graph(encoder, *g, tokens[t], structure[t], pooled) for g, t in zip(alone, task, strict=True)]
    )
    assert_close(found, wanted, atol=1e-4, rtol=1e-4)
    grads = [torch.autograd.grad(z.sin().sum(), [tokens, pairs], retain_graph=True) for z in (found, wanted)]
    assert_close(*grads, atol=1e-3, rtol=1e-3)
    assert grads[0][1].any()  # a learnable structure does learn
    bare = [one_graph(encoder, *g, tokens[0, :0], structure[0, :0, :0], pooled) for g in alone]
    assert_close(batch.unprompted, torch.stack(bare), atol=1e-4, rtol=1e-4)


def test_groups_of_tokens_are_encoded_apart():
    torch.manual_seed(0)
    encoder, tokens = make_encoder(5, hidden=4), torch.randn(3, 4, 5)
    structure = similarity_structure(tokens, 0.5)
    wanted = [encoder.on_edges(own, edges.nonzero().T).mean(0) for own, edges in zip(tokens, structure, strict=True)]
    assert_close(encode_alone(encoder, tokens, structure), torch.stack(wanted))


@pytest.mark.parametrize("rich", [False, True], ids=["undirected", "weighted and directed"])
def test_the_pooled_gcn_equals_the_general_route_to_second_order(graphs, monkeypatch, rich):
    torch.manual_seed(0)
    graph = graphs[rich]
    encoder = make_encoder(5, hidden=6).eval().requires_grad_(False)
    for layer in encoder.layers:
        layer.bias.normal_()
    kept = next(ItemGraphs(graph, "node", SubgraphConfig(radius=3), 0).batches(torch.tensor([30, 3, 39, 7]), 1000))
    tokens, pairs = torch.randn(3, 3, 5, requires_grad=True), torch.randn(3, 3, requires_grad=True)
    results = []
    for general in (False, True):
        if general:
            monkeypatch.setattr(prompted, "can_pool", lambda *_: False)
        batch = PromptedGraphs(encoder, graph.features, kept, torch.tensor([0, 0, 2, 2]), 3, 3, None)
        assert batch.stores_activations == general
        links = inserting_weights(batch.x, tokens.detach(), 0.4).sign()
        z = batch.encode_linked(tokens, learned_structure(pairs, 3), links)
        first = torch.autograd.grad(z.sin().sum(), [tokens, pairs], create_graph=True)
        second = torch.autograd.grad(sum(grad.square().sum() for grad in first), [tokens, pairs])
        results.append((z, first, second))
    assert_close(*results, atol=1e-5, rtol=1e-4)
