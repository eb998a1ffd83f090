import pytest
import torch
from torch.testing import assert_close

from distgp.ops import products
from distgp.sampling.batches import SparsityPattern


@pytest.mark.parametrize("width", [1, 7, 64, 602])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("compiled", [True, False])
def test_products_equal_dense_ones(monkeypatch, width, dtype, compiled):
    if not compiled:
        monkeypatch.setattr(products, "kernels", lambda tensor: None)
    torch.manual_seed(0)
    dense = torch.rand(30, 50) * (torch.rand(30, 50) < torch.linspace(0, 0.6, 30)[:, None])
    dst, src = dense.nonzero().T
    pattern, table, targets = (
        SparsityPattern.from_edges(src, dst, 50, 30)[0],
        torch.randn(50, width).to(dtype),
        torch.randn(30, width),
    )
    assert_close(products.aggregate(table, dense[dst, src], pattern), dense @ table.float())
    assert_close(products.aggregate(table, None, pattern), (dense > 0).float() @ table.float())
    assert_close(
        products.edge_dot(targets, table, pattern), (targets @ table.float().T)[dst, src], atol=1e-4, rtol=1e-4
    )
