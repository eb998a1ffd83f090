"""GraphMAE and edge prediction against their formulas on the whole graph."""

import pytest
import torch
from torch.nn.functional import binary_cross_entropy_with_logits, cosine_similarity
from torch.testing import assert_close

from distgp.pretraining.objectives.edgepred import EdgePred
from distgp.pretraining.objectives.graphmae import GraphMae
from distgp.sampling import keys
from distgp.sampling.batches import Block, SparsityPattern
from tests.graphs import awkward_graph, edge_list, sampler_of
from tests.models import ENCODER_NAMES, make_encoder
from tests.trainers import first_draw, make_objective


@pytest.mark.parametrize("name", ENCODER_NAMES)
def test_graphmae_equals_masking_the_whole_graph(tmp_path, name):
    torch.manual_seed(0)
    graph, draw = awkward_graph(tmp_path, weighted=True, edge_width=2), first_draw(40)
    encoder = make_encoder(5, 2, encoder=name, hidden=8)
    objective = make_objective(GraphMae, encoder)
    for parameter in objective.parameters():
        parameter.data.normal_()
    (edges, weight, attr), x = edge_list(graph), graph.features.span(0, 40)
    masked = keys.uniform(draw.key("mask"), torch.arange(40)) < 0.75
    h = encoder.on_edges(torch.where(masked[:, None], objective.token, x), edges, weight, attr) * ~masked[:, None]
    pattern, order = SparsityPattern.from_edges(*edges, 40, 40)
    rebuilt = objective.decoder(h, Block(pattern, weight[order], attr[order]))
    expected = (1 - cosine_similarity(rebuilt, x))[masked].square().mean()
    assert_close(objective.loss(objective.sample(sampler_of(graph, [-1, -1]), draw)), expected, atol=1e-3, rtol=0)


def test_edge_prediction_scores_edges_that_carry_no_message(tmp_path):
    graph = awkward_graph(tmp_path)
    encoder = make_encoder(5, encoder="sage", hidden=8)
    objective = make_objective(EdgePred, encoder)
    batch = objective.sample(sampler_of(graph, [-1, -1]), first_draw(12))
    anchor, linked, unlinked = batch.blocks[0].own[batch.roots].view(3, -1).tolist()
    stored = {tuple(edge) for edge in edge_list(graph)[0].T.tolist()}
    positives = {*zip(anchor, linked, strict=True), *zip(linked, anchor, strict=True)}
    assert len(anchor) > 6 and positives <= stored and not stored & {*zip(anchor, unlinked, strict=True)}
    h = encoder.on_edges(graph.features.span(0, 40), torch.tensor(sorted(stored - positives)).T)
    logits = (h[anchor * 2] * h[linked + unlinked]).sum(1)
    expected = binary_cross_entropy_with_logits(logits, torch.tensor([1.0, 0]).repeat_interleave(len(anchor)))
    assert_close(objective.loss(batch), expected)
