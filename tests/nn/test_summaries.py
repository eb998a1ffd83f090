"""Histories against pyg-lib's temporal sampler, and summaries against pandas."""

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import distgp
from distgp.formats.manifest import DAY, SECOND
from distgp.io.tensors import under
from distgp.representation.summaries import AGE_UNIT, UNSEEN_ROWS, Summariser
from distgp.sampling.relational import paths_from
from distgp.tasks.ids import RowIds
from tests import shop
from tests.graphs import open_graph
from tests.models import saved_weights

FIRST = shop.START.value // 1000


@pytest.fixture(scope="module")
def timed(timed_shop):
    return open_graph(timed_shop[0]), distgp.to_pyg(timed_shop[0])


@given(st.lists(st.tuples(st.integers(0, 200), st.integers(-1, shop.DAYS)), min_size=1, max_size=6))
def test_the_history_is_what_pyg_libs_temporal_sampler_finds(timed, asked):
    pyg_lib = pytest.importorskip("pyg_lib")
    graph, data = timed
    nodes, days = np.array(asked).T.copy()
    times = FIRST + days * DAY
    links = graph.history.up_to(nodes, times, 0, 10_000)

    order = np.lexsort((data.time, data.edge_index[1]))
    src, dst = data.edge_index[:, order]
    ptr = torch.searchsorted(dst, torch.arange(graph.nodes + 1))
    timing = {"edge_time": data.time[order], "seed_time": torch.from_numpy(times // SECOND), "disjoint": True}
    seeds, _, _, edges, *_ = pyg_lib.sampler.neighbor_sample(ptr, src, torch.from_numpy(nodes), [-1], **timing)
    expected = zip(seeds.tolist(), src[edges].tolist(), data.time[order][edges].tolist(), strict=True)
    assert sorted(zip(links.owners(), links.src, links.time // SECOND, strict=True)) == sorted(expected)


@given(st.integers(1, 40), st.integers(0, shop.DAYS))
def test_a_limited_history_stands_for_all_of_it(timed, limit, day):
    graph, _ = timed
    nodes = np.arange(graph.nodes)
    times = np.full(graph.nodes, FIRST + day * DAY)
    whole, some = (graph.history.up_to(nodes, times, 0, count) for count in (10_000, limit))
    assert np.diff(some.ptr).tolist() == whole.degree.clip(max=limit).tolist()
    assert np.bincount(some.owners(), some.weight, graph.nodes).tolist() == whole.degree.tolist()
    assert set(zip(some.owners(), some.src, some.time, strict=True)) <= set(
        zip(whole.owners(), whole.src, whole.time, strict=True)
    )


def test_a_customers_summary_is_what_pandas_computes(typed_shop):
    graph, weights = open_graph(typed_shop[0]), saved_weights(typed_shop[1])
    summariser = Summariser(graph, under("inputs", weights))
    rows = RowIds(graph.store)
    (path,) = (path for path in paths_from(graph.manifest, 0) if len(path) == 1)
    scales = summariser.scales[path[0].number] / DAY

    orders = shop.tables()["orders"].query("placed <= @shop.CUTOFF")
    age = (shop.CUTOFF - orders.placed) / shop.DAY
    ages = age.groupby(orders.customer)
    decayed = [np.exp(-age / scale).groupby(orders.customer).sum() for scale in scales]
    unit = AGE_UNIT * scales[0]
    expected = np.log1p(pd.concat([ages.size(), ages.min() / unit, ages.max() / unit, *decayed], axis=1))

    nodes = pd.Series(rows.index.nodes_of(0), rows.of_type(0).ids.to_pylist())[expected.index].to_numpy()
    summary = summariser.along(0, path, nodes, np.full(len(nodes), shop.CUTOFF.value // 1000))
    np.testing.assert_allclose(summary.counts, expected, atol=1e-5)

    inputs = under("inputs.kind.2", weights)
    amount = (orders.amount - float(inputs["mean"][0])) * float(inputs["scale"][0])
    weight = np.exp(-(age - ages.transform("min")) / scales[-1])
    means = (weight * amount).groupby(orders.customer).sum() / (weight.groupby(orders.customer).sum() + UNSEEN_ROWS)
    np.testing.assert_allclose(np.hsplit(summary.attributes, len(scales))[-1][:, 0], means, atol=1e-5)
