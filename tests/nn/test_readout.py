import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from distgp.nn.features import Normaliser, signed_log


def test_sums_are_logged_and_each_column_gets_its_own_scale():
    """The logs are (0, 0, 1) and (2, 4, 1): variances 1, 4 and 0, each raised by a tenth of 2.5."""
    sums = torch.tensor([[0.0, 0, 1], [2, 4, 1]]).expm1()
    second = torch.tensor([1 / 1.25**0.5, 2 / 4.25**0.5, 0])
    second /= second.square().mean().sqrt()
    assert_close(Normaliser.fit(sums, sums=True)(sums), torch.stack([-second, second]))


@given(st.integers(0, 2**31), st.integers(2, 30), st.integers(1, 9), st.booleans())
def test_vectors_come_out_centred_with_entries_of_about_one(seed, count, width, sums):
    vectors = 50 * torch.randn(count, width, generator=torch.Generator().manual_seed(seed)) + 7
    found = Normaliser.fit(vectors, sums)(vectors)
    assert found.mean(0).abs().max() < 1e-3 and found.square().mean() == pytest.approx(1, abs=1e-3)


@pytest.mark.parametrize("sums", [False, True])
def test_equal_vectors_give_zeros(sums):
    vectors = torch.full((7, 3), 0.1)
    assert not Normaliser.fit(vectors, sums)(vectors).any()


def test_a_column_of_zeros_can_learn_through_the_log():
    x = torch.tensor([-1.0, 0, 3], requires_grad=True)
    assert torch.autograd.grad(signed_log(x).sum(), x)[0].tolist() == [0.5, 1, 0.25]
