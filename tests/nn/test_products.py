import pytest
import torch
from torch.testing import assert_close

from distgp.ops import products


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
