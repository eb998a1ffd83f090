"""Row operations against dense NumPy."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from scipy.sparse import csr_array

from distgp.ops import csr


def random_table(seed, density):
    """With many ties, and negative values."""
    rng = np.random.default_rng(seed)
    return (rng.choice([-2, -1, 1, 2, 3], (6, 9)) * (rng.random((6, 9)) < density)).astype(np.float32)


tables = st.builds(random_table, st.integers(0, 1000), st.sampled_from([0, 0.3, 1]))


def columns_by_row(matrix):
    return [part.tolist() for part in np.split(matrix.indices, matrix.indptr[1:-1])]


@given(tables, tables, st.integers(1, 12))
def test_largest_is_a_stable_sort_without_the_refused_entries(table, refused, count):
    found = csr.largest(csr_array(table), count, csr_array(refused))
    allowed = (table != 0) & (refused == 0)
    order = np.argsort(-table, 1, kind="stable")
    assert columns_by_row(found) == [row[mask[row]][:count].tolist() for row, mask in zip(order, allowed, strict=True)]
    assert (found.data == table[csr.row_numbers(found), found.indices]).all()


@given(tables, tables)
def test_values_at_reads_a_product_whose_columns_are_unsorted(table, pattern):
    square = random_table(0, 0.5).T @ random_table(1, 0.5)
    found = csr.values_at(csr_array(table) @ csr_array(square), csr_array(pattern))
    assert (found == (table @ square)[pattern != 0]).all()


@given(tables, st.permutations(range(9)), st.integers(1, 12))
def test_first_free_skips_what_is_taken(taken, order, count):
    found = csr.first_free(np.array(order), count, csr_array(taken))
    assert columns_by_row(found) == [[column for column in order if not row[column]][:count] for row in taken]


@given(tables, st.integers(1, 5))
def test_a_sample_keeps_each_rows_sum(table, count):
    ones = csr_array((table != 0).astype(np.float32))
    found = csr.sampled(ones, count, np.random.default_rng(0))
    np.testing.assert_allclose(found.sum(1), ones.sum(1), rtol=1e-6)
    assert (np.diff(found.indptr) <= count).all() and not found.toarray()[table == 0].any()
