from types import SimpleNamespace

import pytest
import torch
from torch.testing import assert_close

from distgp.ops import products
from distgp.sampling.batches import SparsityPattern


@pytest.mark.parametrize("has_bias", [False, True])
def test_onednn_gives_torchs_product_and_both_its_derivatives(monkeypatch, has_bias):
    monkeypatch.setattr(products, "prefers_onednn", lambda: True)
    monkeypatch.setattr(products, "MIN_MULTIPLICATIONS", 1)
    generator = torch.Generator().manual_seed(0)
    shapes = [(37, 19), (5, 19), (5,)][: 2 + has_bias]
    inputs = [torch.randn(shape, generator=generator).requires_grad_() for shape in shapes]
    results = []
    for linear in (products.linear, torch.nn.functional.linear):
        y = linear(*inputs)
        first = torch.autograd.grad(y.sin().sum(), inputs, create_graph=True)
        second = torch.autograd.grad(sum(grad.square().sum() for grad in first), inputs)
        results.append((y, first, second))
    assert "OneDnn" in results[0][0].grad_fn.name()
    assert_close(*results, atol=2e-2, rtol=1e-4)
    assert_close(results[0][:2], results[1][:2], atol=1e-4, rtol=1e-4)


@pytest.fixture
def without_private_operators(monkeypatch):
    """A torch that has dropped both, on a processor that would use oneDNN."""
    monkeypatch.setattr(torch, "ops", SimpleNamespace(aten=SimpleNamespace(), mkldnn=SimpleNamespace()))
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX512")
    monkeypatch.setattr(products, "MIN_MULTIPLICATIONS", 1)
    for probe in ("has_fused_edge_dot", "prefers_onednn"):
        monkeypatch.setattr(products, probe, getattr(products, probe).__wrapped__)


def test_products_do_without_torchs_private_operators(without_private_operators):
    left, right = torch.randn(2, 4), torch.randn(3, 4)
    pattern = SparsityPattern(torch.tensor([0, 2, 3]), torch.tensor([0, 2, 1]), 3)
    torch.testing.assert_close(products.edge_dot(left, right, pattern), (left @ right.T)[pattern.row, pattern.col])
    torch.testing.assert_close(products.linear(left, right), left @ right.T)


def test_this_torch_has_the_private_operator_that_saves_a_row_for_each_edge():
    assert products.has_fused_edge_dot()
