"""The fused sum and product, against a dense matrix and against the layers' plain way."""

import dataclasses

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from distgp.nn import fused, fused_kernel
from distgp.nn.config import EncoderConfig
from distgp.nn.encoder import Encoder
from distgp.sampling.batches import Block, SparsityPattern
from distgp.store.feature_store import TensorFeatureStore
from distgp.tuning.maml import _one_thread
from tests.graphs import awkward_graph, sampler_of


@settings(max_examples=80, deadline=None, derandomize=True)
@given(st.integers(0, 1000), st.integers(0, 80), st.integers(0, 900), st.integers(16, 70), st.integers(1, 3))
def test_any_shape_equals_the_dense_product(seed, targets, edges, width, panels):
    torch.manual_seed(seed)
    edges *= targets > 0
    table, matrix = torch.randn(50, width), torch.randn(16 * panels, width, requires_grad=True)
    dst = (targets * torch.rand(edges) ** 3).long()  # a hub, and targets without edges
    pattern = SparsityPattern.from_edges(torch.randint(50, (edges,)), dst, 50, targets)[0]
    block, weight, diagonal = (
        Block(pattern, own=torch.randint(50, (targets,))),
        torch.randn(edges),
        torch.randn(targets),
    )
    mix = torch.zeros(targets, 50).index_put((pattern.row, pattern.col), weight, accumulate=True)
    own, grad = torch.eye(50)[block.own], torch.randn(targets, len(matrix))
    for found, dense in (
        (fused.mix_linear(table, block, weight, None, matrix), mix),
        (fused.mix_linear(table, block, weight, diagonal, matrix), mix + diagonal[:, None] * own),
        (fused.own_linear(table, block, matrix), own),
    ):
        expected = dense @ table @ matrix.T
        assert_close(found, expected, atol=1e-3, rtol=1e-4)
        assert_close(*(torch.autograd.grad(out, matrix, grad) for out in (found, expected)), atol=1e-3, rtol=1e-4)


def test_a_row_outside_the_table_is_refused():
    block = Block(SparsityPattern(torch.tensor([0, 1]), torch.tensor([4]), 4))
    with pytest.raises(IndexError, match="must lie in"):
        fused.mix_linear(torch.zeros(4, 16), block, None, None, torch.zeros(16, 16))


@pytest.mark.parametrize("learned", ["nothing else", "features", "edges"])
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("name", ["gcn", "sage", "gin"])
def test_layers_give_the_same_outputs_and_gradients(tmp_path, monkeypatch, name, weighted, learned):
    torch.manual_seed(0)
    graph, encoder = awkward_graph(tmp_path, weighted), Encoder(EncoderConfig(encoder=name, hidden=32), 300)
    inputs, x = list(encoder.parameters()), torch.randn(40, 300, requires_grad=learned == "features")
    batch = sampler_of(graph, [3, 3]).tree(torch.arange(40), 0).attach(TensorFeatureStore("", x))
    if learned != "nothing else":
        inputs.append(x if learned == "features" else torch.rand(len(batch.blocks[0].pattern.col), requires_grad=True))
    if learned == "edges":
        first = dataclasses.replace(batch.blocks[0], weight=inputs[-1])
        batch = dataclasses.replace(batch, blocks=[first, batch.blocks[1]])

    @_one_thread()
    def step():
        z = encoder(batch)
        return z, torch.autograd.grad(z.square().mean(), inputs)

    plain, calls, kernel = step(), [], fused_kernel.sum_and_multiply
    monkeypatch.setattr(fused, "MIN_TABLE_BYTES", 0)
    monkeypatch.setattr(fused_kernel, "SUITS_PROCESSOR", True)
    monkeypatch.setattr(fused_kernel, "sum_and_multiply", lambda *arrays: calls.append(kernel(*arrays)))
    assert_close(step(), plain, atol=1e-4, rtol=1e-4)
    assert len(calls) == (learned == "nothing else") + (name == "sage" and learned != "features")
