import pytest
import torch
import torch_geometric.nn as pyg
from torch.testing import assert_close

import distgp
from distgp.nn.inference import context_sums, embed
from distgp.nn.layers import BatchNorm
from distgp.sampling.trees import EdgeFilter
from tests.graphs import awkward_graph, edge_list, limit_spans, make_graph, padded_trees, sampler_of
from tests.models import make_encoder

ENCODERS = ["gcn", "sage", "gin", "gat", "transformer"]


def encoder_of(name, edge_width=0, **settings):
    """The first layer narrows and the second does not, so that both orders of work are used."""
    torch.manual_seed(0)
    encoder = make_encoder(5, edge_width, encoder=name, hidden=4, heads=2, **settings).eval()
    for parameter in encoder.parameters():
        parameter.data.normal_(0, 0.4)
    return encoder


def in_pyg(name, layer, width):
    """PyG's own layer, with our weights."""
    ours = layer.state_dict()
    if name == "gcn":
        theirs, weights = pyg.GCNConv(width, 4), {"lin.weight": ours["linear.weight"], "bias": ours["bias"]}
    elif name == "sage":
        theirs = pyg.SAGEConv(width, 4)
        weights = {
            "lin_l.weight": ours["linear.weight"],
            "lin_l.bias": ours["bias"],
            "lin_r.weight": ours["root.weight"],
        }
    elif name == "gin":
        mlp = torch.nn.Sequential(torch.nn.Linear(width, 4), torch.nn.ReLU(), torch.nn.Linear(4, 4))
        theirs = pyg.GINEConv(mlp, edge_dim=3) if "edge.weight" in ours else pyg.GINConv(mlp)
        names = {
            "nn.0.weight": "linear.weight",
            "nn.0.bias": "bias",
            "nn.2.weight": "output.weight",
            "nn.2.bias": "output.bias",
        }
        weights = {"eps": torch.zeros(1), **{key: ours[own] for key, own in names.items()}}
        if "edge.weight" in ours:
            weights |= {"lin.weight": ours["edge.weight"], "lin.bias": torch.zeros(width)}
    elif name == "gat":
        theirs = pyg.GATConv(width, 2, heads=2)
        attention = {"att_src": ours["as_source"][None], "att_dst": ours["as_target"][None]}
        weights = {"lin.weight": ours["linear.weight"], "bias": ours["bias"], **attention}
    else:
        theirs = pyg.TransformerConv(width, 2, heads=2, edge_dim=3 if "edge.weight" in ours else None)
        weights = {f"lin_{key}": value for key, value in ours.items()}
    theirs.load_state_dict(weights)
    return theirs


def all_paths(graph, encoder):
    """Every node's embedding through trees, compact trees, padded trees, a graph batch and layer-wise inference."""
    sampler, nodes = sampler_of(graph, [-1, -1]), torch.arange(graph.nodes)
    return [
        encoder(sampler.trees(nodes, 0)),
        torch.cat([encoder(sampler.trees(part, 0, compact=True)) for part in nodes.split(7)]),
        encoder(padded_trees(graph, nodes, [40, 40]).attach(graph.features)),
        encoder(sampler.subgraphs(nodes, torch.tensor([0, graph.nodes]))),
        embed(graph, encoder, graph.features).table,
    ]


@pytest.mark.parametrize("directed", [False, True])
@pytest.mark.parametrize(
    ("name", "weighted", "edge_width"),
    [*((name, False, 0) for name in ENCODERS), ("gcn", True, 0), ("gin", False, 3), ("transformer", False, 3)],
)
def test_every_path_equals_pygs_layers_on_the_full_graph(tmp_path, monkeypatch, name, weighted, edge_width, directed):
    limit_spans(monkeypatch, 20)  # many spans, and a hub that exceeds one
    graph, encoder = awkward_graph(tmp_path, weighted, edge_width, directed), encoder_of(name, edge_width)
    edge_index, weight, attr = edge_list(graph)
    extra = [values for values in (weight, attr) if values is not None]
    first, second = (in_pyg(name, layer, width) for layer, width in zip(encoder.layers, (5, 4), strict=True))
    expected = second(first(graph.features.table, edge_index, *extra).relu(), edge_index, *extra)
    for output in all_paths(graph, encoder):
        assert_close(output, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", ENCODERS)
def test_paths_agree_with_weights_edge_features_norms_and_concatenation(tmp_path, name):
    encoder = encoder_of(name, 3, norm="batch", concat=True, activation="prelu", activate_last=True)
    first, *others = all_paths(awkward_graph(tmp_path, True, 3), encoder)
    assert first.shape == (40, 8)
    for output in others:
        assert_close(output, first, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", ENCODERS)
def test_an_edge_of_weight_zero_is_absent_and_weights_get_exact_gradients(tmp_path, name):
    graph, encoder = awkward_graph(tmp_path), encoder_of(name, activation="elu").double()
    x, edge_index = graph.features.table.double(), edge_list(graph)[0]
    keep = (torch.arange(edge_index.shape[1]) % 3 > 0) | (edge_index[0] == edge_index[1])
    assert_close(encoder.on_edges(x, edge_index, keep.double()), encoder.on_edges(x, edge_index[:, keep]))
    inputs = (x.requires_grad_(), (torch.rand(len(keep), dtype=torch.double) + 0.5).requires_grad_())
    for check in (torch.autograd.gradcheck, torch.autograd.gradgradcheck):
        assert check(lambda x, weight: encoder.on_edges(x, edge_index, weight), inputs, fast_mode=True)


@pytest.mark.parametrize("name", ["gcn", "sage", "gin"])
def test_a_sampled_tree_is_the_same_padded_alone_and_in_a_batch(tmp_path, name):
    graph, encoder, nodes = awkward_graph(tmp_path, True), encoder_of(name), torch.arange(40)
    dropping = EdgeFilter.dropping(0.3, 4)
    padded = padded_trees(graph, nodes, [3, 3], 9, dropping).attach(graph.features)
    for size in (1, 40):
        trees = (sampler_of(graph, [3, 3]).trees(roots, 9, dropping) for roots in nodes.split(size))
        assert_close(torch.cat([encoder(batch) for batch in trees]), encoder(padded))


def test_a_sampled_sum_is_unbiased(tmp_path):
    graph, encoder, hub = awkward_graph(tmp_path), encoder_of("gcn", layers=1), torch.tensor([0])
    samples = torch.cat([encoder(sampler_of(graph, [4]).trees(hub, key)) for key in range(400)])
    error = samples.mean(0) - encoder(sampler_of(graph, [-1]).trees(hub, 0))[0]
    assert (error.abs() < 4 * samples.std(0) / 20).all()


def test_half_precision_features_are_widened_before_they_are_summed(tmp_path):
    x = torch.full((30, 5), 60000.0) + 32 * torch.arange(30)[:, None]
    edges, encoder = [(0, n) for n in range(1, 30)], encoder_of("gin")
    half, full = (make_graph(tmp_path / dtype, edges, 30, x, dtype=dtype) for dtype in ("float16", "float32"))
    for output, expected in zip(all_paths(half, encoder), all_paths(full, encoder), strict=True):
        assert_close(output, expected, atol=1, rtol=1e-4)


def test_other_weights_never_hit_the_cached_embedding(tmp_path):
    graph, encoder = awkward_graph(tmp_path), encoder_of("gcn")
    before = embed(graph, encoder, graph.features).table
    encoder.layers[1].bias.data += 1
    assert_close(embed(graph, encoder, graph.features).table, before + 1)


@pytest.mark.parametrize("hops", [1, 2, 3])
def test_a_context_is_a_set_and_not_a_count_of_walks(tmp_path, hops):
    graph = awkward_graph(tmp_path, weighted=True)
    adjacency = torch.eye(40).index_put(tuple(edge_list(graph)[0]), torch.ones(()))
    within = (adjacency.matrix_power(hops) > 0).float()
    assert_close(context_sums(graph, graph.features, hops).table, within @ graph.features.table)
    assert_close(
        context_sums(graph, graph.features, hops, "mean").table, within @ graph.features.table / within.sum(1, True)
    )


def test_batch_norm_on_a_sample_of_rows_equals_torchs_on_those_rows():
    ours, theirs, x, sample = BatchNorm(3), torch.nn.BatchNorm1d(3), torch.randn(9, 3), torch.tensor([1, 4, 4, 7])
    assert_close(ours(x, sample)[sample], theirs(x[sample]))
    assert_close(ours.eval()(x), theirs.eval()(x))


@pytest.mark.parametrize("name", ["gcn", "sage", "gin", "gat"])
def test_trees_that_share_a_few_rows_are_encoded_as_if_each_node_had_its_copy(tmp_path, name):
    graph = awkward_graph(tmp_path, weighted=True)
    encoder = make_encoder(5, encoder=name, hidden=4)
    tree = sampler_of(graph, [3, 3]).tree(torch.arange(20), 0)
    few = graph.features.table[:3]
    results = []
    for batch in (
        tree.with_table(few, lambda nodes: nodes % 3),
        tree.with_table(few[torch.arange(40) % 3], lambda v: v),
    ):
        z = encoder(batch)
        results.append((z, torch.autograd.grad(z.square().sum(), list(encoder.parameters()))))
    assert_close(*results, atol=1e-4, rtol=1e-4)


def test_gin_with_its_defaults_learns_on_a_dense_graph(tmp_path):
    store = distgp.shard(
        dataset="synthetic:reddit,nodes=3000,edges=300000,features=32,classes=8", out=tmp_path / "store", workers=1
    )
    settings = {"method": "dgi", "encoder": "gin", "structure": "off", "batch_size": 64, "workers": 1}
    model = distgp.pretrain(store, out=tmp_path / "model", steps=30, **settings)
    scores = distgp.tune(store, model=model, method="linear", shots=5, tasks=3, out=tmp_path / "prompts", workers=1)
    assert scores.accuracy.mean() > 0.97
    plain = distgp.pretrain(store, out=tmp_path / "plain", steps=0, norm="none", **settings)
    assert not [name for name in distgp.load_encoder(plain).state_dict() if "norms" in name]
