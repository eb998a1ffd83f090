import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import cosine_similarity
from torch.testing import assert_close

from distgp.nn.quantiser import Quantiser, fit_quantiser, perplexity, sum_by_code, usage
from tests.vocabulary import TREES, example_quantiser


def test_the_worked_example():
    quantiser = example_quantiser()
    found = quantiser(TREES)
    counts = sum_by_code(torch.ones_like(found.index), found.index, 3)
    assert found.index.flatten().tolist() == [0, 2, 1, 2] and counts.tolist() == [[1, 1, 2]]
    assert quantiser.orthogonality() == pytest.approx(0.2222, abs=1e-4)
    assert perplexity(counts) == pytest.approx(2.8284, abs=1e-4)


def test_usage_and_perplexity_are_means_over_heads():
    counts = torch.tensor([[5, 5, 5, 5], [0, 0, 9, 0]])
    assert usage(counts) == 5 / 8 and perplexity(counts) == pytest.approx(2.5)


@given(st.integers(0, 6), st.integers(2, 5), st.integers(1, 3), st.integers(1, 7), st.integers(0, 99))
def test_each_head_gives_its_nearest_code_and_passes_the_gradient_straight_through(count, width, heads, size, seed):
    torch.manual_seed(seed)
    quantiser, z = Quantiser(width, heads, size), torch.randn(count, width, requires_grad=True)
    found, projected = quantiser(z), quantiser.project(z).view(count, heads, width)
    for head, book in enumerate(quantiser.codes):
        nearest = cosine_similarity(projected[:, head, None], book, 2).argmax(1)
        assert_close(found.straight_through[:, head], book[nearest])
    pull = torch.randn(count, heads, width)
    through, to_codes = torch.autograd.grad(found.straight_through, [z, quantiser.codes], pull, allow_unused=True)
    assert_close(through, torch.autograd.grad(projected / projected.norm(dim=2, keepdim=True), z, pull)[0])
    assert to_codes is None


def test_a_fitted_vocabulary_is_a_fixed_point_of_spherical_k_means():
    generator = torch.Generator().manual_seed(0)
    z = torch.eye(6).repeat(20, 1) * 3 + 0.3 * torch.randn(120, 6, generator=generator)
    quantiser = Quantiser.from_state(fit_quantiser(z, 2, 4, generator, rounds=30))
    directions = z / z.norm(dim=1, keepdim=True)
    for book, index in zip(quantiser.codes, quantiser(z).index.T, strict=True):
        for code in index.unique():
            total = directions[index == code].sum(0)
            assert_close(book[code], total / total.norm())
    assert fit_quantiser(z[:3], 2, 4, generator)["codes"].shape == (2, 3, 6)
